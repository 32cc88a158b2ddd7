"""The geometry of a window that slides along an axis, shared by convolution and pooling."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Order
from gradkiln.ops.tables import Table
from gradkiln.sizes.dims import is_always_at_most, larger

# Padding is one amount for both sides, a (before, after) pair, or "same": enough for `ceil(size / stride)` outputs.
Padding: TypeAlias = int | tuple[int, int] | Literal["same"]


@dataclass(frozen=True)
class Window:
    """Of `size` inputs, output `o` reads `o * stride - before + tap * dilation`, for each tap below `kernel`."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    outputs: int
    # The padding requested after the input. It moves no window, and only an average's divisor depends on it.
    after: int = field(default=0, compare=False)

    def positions(self) -> Table:
        """Return the input position of each (output, tap). Positions outside `0..size - 1` are padding."""
        return self.starts().unsqueezed() + Table.arange(self.kernel) * self.dilation

    def starts(self) -> Table:
        return Table.arange(self.outputs) * self.stride - self.before

    def stays_within(self, low: int, high: int) -> bool:
        """Return whether every position is known to lie in `low..high - 1`."""
        last = (self.outputs - 1) * self.stride + self.shift(self.kernel - 1)
        return is_always_at_most(low, -self.before) and is_always_at_most(last, high - 1)

    def shift(self, tap: int) -> int:
        return tap * self.dilation - self.before

    def inside(self, tap: int) -> tuple[slice, slice]:
        """Return the outputs for which `tap` falls inside the input, and the inputs that they read."""
        first = max(0, -(self.shift(tap) // self.stride))
        count = max(0, min(self.outputs, (self.size - 1 - self.shift(tap)) // self.stride + 1) - first)
        start = first * self.stride + self.shift(tap)
        return slice(first, first + count), slice(start, start + count * self.stride, self.stride)


def numbers_of(windows: Sequence[Window]) -> list[int]:
    return [number for w in windows for number in (w.kernel, w.stride, w.dilation, w.before)]


def span_of(kernel: int, dilation: int) -> int:
    return (kernel - 1) * dilation + 1


def require_geometry(name: str, kernel: int, stride: int, dilation: int, padding: Padding) -> None:
    amounts = () if padding == "same" else padding if isinstance(padding, tuple) else (padding,)
    if any(number < 1 for number in (kernel, stride, dilation)) or any(amount < 0 for amount in amounts):
        raise ArgumentError(
            f"{name} needs a positive kernel size, stride and dilation and no negative padding, but got "
            f"kernel size {kernel}, stride {stride}, dilation {dilation} and padding {padding}."
        )


def margins(size: int, kernel: int, stride: int, dilation: int, padding: Padding) -> tuple[int, int]:
    """Return the padding before and after the input."""
    if padding != "same":
        return padding if isinstance(padding, tuple) else (padding, padding)
    total = larger((size - 1) // stride * stride + span_of(kernel, dilation) - size, 0)
    return total // 2, total - total // 2


def slide(
    name: str, size: int, kernel: int, stride: int, dilation: int, padding: Padding, ceil_mode: bool = False
) -> Window:
    require_geometry(name, kernel, stride, dilation, padding)
    span, (before, after) = span_of(kernel, dilation), margins(size, kernel, stride, dilation, padding)
    outputs = (size + before + after - span + (stride - 1 if ceil_mode else 0)) // stride + 1
    if padding == "same":
        outputs = (size - 1) // stride + 1
    elif ceil_mode and after - span + stride > 0:
        # No window may start in the padding after the input. At most one is dropped for that.
        outputs = (size + before + larger(-1, after - span - 1)) // stride + 1
    if size < 1:
        raise ShapeError(f"{name} needs at least one position along each axis of its input, but one has none.")
    if outputs < 1:
        raise ShapeError(f"{name} has a window of {span}, but the padded input is only {size + before + after} wide.")
    return Window(size, kernel, stride, dilation, before, outputs, after)


def slide_back(
    name: str, outputs: int, kernel: int, stride: int, dilation: int, padding: Padding, extra: int = 0
) -> Window:
    """Return the window of a transposed convolution whose input has `outputs` positions. `extra` is output padding."""
    require_geometry(name, kernel, stride, dilation, padding)
    if padding == "same" and extra:
        raise ArgumentError(f'{name} takes no output_padding with padding="same", which fixes the output size.')
    if not 0 <= extra < max(stride, dilation):
        raise ArgumentError(
            f"{name} needs an output_padding of at least 0 and below its stride {stride} or its dilation {dilation}, "
            f"but got {extra}."
        )
    full = (outputs - 1) * stride + span_of(kernel, dilation) + extra
    size = outputs * stride if padding == "same" else full - sum(margins(full, kernel, stride, dilation, padding))
    if outputs < 1 or size < 1:
        raise ShapeError(f"{name} has an empty output for an input {outputs} wide and a padding of {padding}.")
    before, after = margins(size, kernel, stride, dilation, padding)
    return Window(size, kernel, stride, dilation, before, outputs, after)


def axis_names(axes: int) -> str:
    return "length" if axes == 1 else ", ".join(("depth", "height", "width")[-axes:])


def taps_inside(windows: Sequence[Window]) -> Iterator[tuple[Any, Any, Any]]:
    """Yield three NumPy indices for each tap, in row-major order: into the kernel, the outputs and the inputs."""
    for tap in itertools.product(*(range(window.kernel) for window in windows)):
        outputs, inputs = zip(*(window.inside(t) for window, t in zip(windows, tap, strict=True)), strict=True)
        yield (..., *tap), (..., *outputs), (..., *inputs)


def channels_last(rank: int) -> Order:
    return (0, *range(2, rank), 1)


def outputs_last(rank: int) -> Order:
    """Return the layout that kernels want for a weight of shape (out, in, ...)."""
    return (*range(2, rank), 1, 0)
