"""Pooling functions. Every `padding` argument also takes "same" and "valid"."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import PerAxis, paddings, per_axis, with_batch
from gradkiln.ops import pooling
from gradkiln.ops.adaptive_pooling import adaptive_average_pool, adaptive_max_pool, adaptive_max_pool_positions
from gradkiln.ops.window import Window, slide, span_of
from gradkiln.tensors.shapes import require_float
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

OutputSize: TypeAlias = int | Sequence[int | None]


@dataclass
class WindowPooling:
    """The options and the arithmetic of pooling with a fixed window, over any number of axes."""

    axes: int
    kernel_size: PerAxis
    stride: PerAxis | None
    padding: PerAxis | str
    dilation: PerAxis
    ceil_mode: bool

    def _windows(self, name: str, x: Node) -> tuple[Window, ...]:
        kernel = per_axis("kernel_size", self.kernel_size, self.axes)
        strides = kernel if self.stride in (None, (), []) else per_axis("stride", self.stride, self.axes)
        dilations, pads = per_axis("dilation", self.dilation, self.axes), paddings(self.padding, self.axes)
        settings = zip(x.shape[2:], kernel, strides, dilations, pads, strict=True)
        windows = tuple(slide(name, *axis, self.ceil_mode) for axis in settings)
        spans = tuple(map(span_of, kernel, dilations))
        if self.padding != "same" and any(
            window.before > span // 2 for window, span in zip(windows, spans, strict=True)
        ):
            raise ArgumentError(f"{name} can pad by at most half of its window {spans}, but the padding is {pads}.")
        return windows

    def _run(self, kind: str, input: TensorLike, pool: Callable[..., Node], *options: Any) -> Tensor:
        name = f"{kind}_pool{self.axes}d"

        def batched(x: Node) -> Node:
            return pool(x if kind == "max" else require_float(name, x), self._windows(name, x), *options)

        return apply(lambda x: with_batch(name, x, self.axes, batched), as_tensor(input))

    def maximum(self, input: TensorLike, return_indices: bool) -> Any:
        values = self._run("max", input, pooling.max_pool)
        return (values, self._run("max", input, pooling.max_pool_positions)) if return_indices else values

    def average(self, input: TensorLike, count_include_pad: bool, divisor_override: int | None) -> Tensor:
        if divisor_override == 0:
            raise ArgumentError("divisor_override cannot be 0.")
        return self._run("avg", input, pooling.average_pool, count_include_pad, divisor_override)

    def norm(self, input: TensorLike, norm_type: float) -> Tensor:
        if not float(norm_type) > 0:
            raise ArgumentError(f"lp_pool{self.axes}d needs a positive norm_type, but got {norm_type}.")
        return self._run("lp", input, pooling.power_pool, float(norm_type))


@dataclass
class AdaptivePooling:
    """The options and the arithmetic of pooling to a fixed output size, over any number of axes."""

    axes: int
    output_size: OutputSize

    def _run(self, kind: str, input: TensorLike, pool: Callable[[Node, Sequence[int]], Node]) -> Tensor:
        name = f"adaptive_{kind}_pool{self.axes}d"
        given = self.output_size if isinstance(self.output_size, Sequence) else [self.output_size] * self.axes
        if len(given) != self.axes:
            raise ArgumentError(f"output_size takes one number or {self.axes}, but got {self.output_size}.")

        def batched(x: Node) -> Node:
            filled = [old if new is None else new for old, new in zip(x.shape[2:], given, strict=True)]
            sizes = per_axis("output_size", filled, self.axes)
            if any(size < 1 for size in (*sizes, *x.shape[2:])):
                raise ShapeError(f"{name} cannot pool {x.shape} to {sizes}.")
            return pool(x if kind == "max" else require_float(name, x), sizes)

        return apply(lambda x: with_batch(name, x, self.axes, batched), as_tensor(input))

    def maximum(self, input: TensorLike, return_indices: bool) -> Any:
        values = self._run("max", input, adaptive_max_pool)
        return (values, self._run("max", input, adaptive_max_pool_positions)) if return_indices else values

    def average(self, input: TensorLike) -> Tensor:
        return self._run("avg", input, adaptive_average_pool)


def max_pool1d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window of (batch, channels, length). The first of equal maxima gets the gradient.

    With `return_indices`, also return each maximum's row-major position in its channel.
    """
    return WindowPooling(1, kernel_size, stride, padding, dilation, ceil_mode).maximum(input, return_indices)


def max_pool2d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window of (batch, channels, height, width). See `max_pool1d` for the details."""
    return WindowPooling(2, kernel_size, stride, padding, dilation, ceil_mode).maximum(input, return_indices)


def max_pool3d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Take the maximum of each window of (batch, channels, depth, height, width). See `max_pool1d` for the details."""
    return WindowPooling(3, kernel_size, stride, padding, dilation, ceil_mode).maximum(input, return_indices)


def avg_pool1d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis | str = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """Take the mean of each window of (batch, channels, length)."""
    return WindowPooling(1, kernel_size, stride, padding, dilation, ceil_mode).average(input, count_include_pad, None)


def avg_pool2d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis | str = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """Take the mean of each window of (batch, channels, height, width)."""
    pool = WindowPooling(2, kernel_size, stride, padding, dilation, ceil_mode)
    return pool.average(input, count_include_pad, divisor_override)


def avg_pool3d(
    input: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis | str = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: PerAxis = 1,
) -> Tensor:
    """Take the mean of each window of (batch, channels, depth, height, width)."""
    pool = WindowPooling(3, kernel_size, stride, padding, dilation, ceil_mode)
    return pool.average(input, count_include_pad, divisor_override)


def lp_pool1d(
    input: TensorLike,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
    *,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
) -> Tensor:
    """Take `sum(x ** p) ** (1 / p)` over each window of (batch, channels, length), where p is `norm_type`.

    Where the result is 0, so is its gradient.
    """
    return WindowPooling(1, kernel_size, stride, padding, dilation, ceil_mode).norm(input, norm_type)


def lp_pool2d(
    input: TensorLike,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
    *,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
) -> Tensor:
    """Take the p-norm of each window of (batch, channels, height, width), as `lp_pool1d` defines it."""
    return WindowPooling(2, kernel_size, stride, padding, dilation, ceil_mode).norm(input, norm_type)


def lp_pool3d(
    input: TensorLike,
    norm_type: float,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    ceil_mode: bool = False,
    *,
    padding: PerAxis | str = 0,
    dilation: PerAxis = 1,
) -> Tensor:
    """Take the p-norm of each window of (batch, channels, depth, height, width), as `lp_pool1d` defines it."""
    return WindowPooling(3, kernel_size, stride, padding, dilation, ceil_mode).norm(input, norm_type)


def adaptive_avg_pool1d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Average-pool (batch, channels, length) to `output_size`. A size of None keeps the input's."""
    return AdaptivePooling(1, output_size).average(input)


def adaptive_avg_pool2d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Average-pool (batch, channels, height, width) to `output_size`. A size of None keeps the input's."""
    return AdaptivePooling(2, output_size).average(input)


def adaptive_avg_pool3d(input: TensorLike, output_size: OutputSize) -> Tensor:
    """Average-pool (batch, channels, depth, height, width) to `output_size`. A size of None keeps the input's."""
    return AdaptivePooling(3, output_size).average(input)


def adaptive_max_pool1d(input: TensorLike, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max-pool (batch, channels, length) to `output_size`. For `return_indices`, see `max_pool1d`."""
    return AdaptivePooling(1, output_size).maximum(input, return_indices)


def adaptive_max_pool2d(input: TensorLike, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max-pool (batch, channels, height, width) to `output_size`. For `return_indices`, see `max_pool1d`."""
    return AdaptivePooling(2, output_size).maximum(input, return_indices)


def adaptive_max_pool3d(input: TensorLike, output_size: OutputSize, return_indices: bool = False) -> Any:
    """Max-pool (batch, channels, depth, height, width) to `output_size`. For `return_indices`, see `max_pool1d`."""
    return AdaptivePooling(3, output_size).maximum(input, return_indices)
