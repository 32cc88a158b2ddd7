"""Slicing and padding, by amounts that are constants or run-time sizes."""

from collections.abc import Sequence
from typing import TypeAlias

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.onnx.operators.operands import (
    axis_within,
    constant_number,
    distinct_axes,
    enum_attribute,
    integer_list,
)
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import constant, fill, iota
from gradkiln.ops.indexing import take
from gradkiln.ops.padding import pad_constant
from gradkiln.ops.remainder import div_rem
from gradkiln.ops.views import reshape
from gradkiln.sizes.dims import is_dynamic, larger, same
from gradkiln.tensors.tensor import Tensor, apply

# For each padded axis, the amounts to add at its start and its end. Negative amounts crop.
Amounts: TypeAlias = dict[int, tuple[int, int]]
# No array has an axis as long as this.
_OPEN_END = 2**62


@operator("Slice")
def strided_slice(
    call: OpCall,
    x: Tensor,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    axes: Tensor | None = None,
    steps: Tensor | None = None,
) -> Tensor:
    firsts, stops = integer_list(call, "starts", starts) or [], integer_list(call, "ends", ends) or []
    along = distinct_axes(call, integer_list(call, "axes", axes) or range(len(firsts)), x.ndim)
    strides = integer_list(call, "steps", steps) or [1] * len(firsts)
    if not len(firsts) == len(stops) == len(along) == len(strides):
        raise ShapeError(f"Slice's starts {firsts}, ends {stops}, axes {along} and steps {strides} differ in length.")
    key = [slice(None)] * x.ndim
    for axis, first, stop, stride in zip(along, firsts, stops, strides, strict=True):
        # Exporters write an open end as the largest or smallest integer, which no run-time size is compared with.
        size, is_open = x.shape[axis], not is_dynamic(stop) and stop * stride > 0 and abs(stop) >= _OPEN_END
        if not is_dynamic(size) or abs(stride) >= _OPEN_END:
            stride = min(max(stride, -size - 1), size + 1)
        # With a negative step and a start before the axis, Python takes nothing but ONNX takes the first element.
        key[axis] = slice(max(first, -size) if stride < 0 else first, None if is_open else stop, stride)
    return x[tuple(key)]


@operator("Split")
def split(call: OpCall, x: Tensor, lengths: Tensor | None = None) -> Sequence[Tensor]:
    axis, count = axis_within(call, call["axis"], x.ndim), len(call.wanted)
    sizes, total = integer_list(call, "split", lengths), x.shape[axis]
    if not sizes:
        if call.version < 18 and total % count:
            raise ShapeError(f"Split cannot cut axis {axis} of {x.shape} into {count} equal parts.")
        longest = -(-total // count)
        sizes = [min(longest, max(total - part * longest, 0)) for part in range(count)]
    for parts in (len(sizes), call.get("num_outputs", count)):
        if parts != count:
            raise ArgumentError(f"Split is asked for {parts} parts, but has {count} outputs.")
    return x.split(sizes, axis)


@operator("Pad")
def pad(
    call: OpCall, x: Tensor, pads: Tensor | None = None, value: Tensor | None = None, axes: Tensor | None = None
) -> Tensor:
    mode = enum_attribute(call, "mode", ["constant", "reflect", "edge", "wrap"])
    numbers = integer_list(call, "pads", pads) or []
    along = distinct_axes(call, range(x.ndim) if axes is None else call.integers(axes), x.ndim)
    if len(numbers) != 2 * len(along):
        raise ShapeError(f"Pad needs two amounts for each of {len(along)} axes, but got {numbers}.")
    amounts = {axis: (numbers[place], numbers[place + len(along)]) for place, axis in enumerate(along)}
    if mode != "constant":
        return apply(lambda x: _pad_repeating(x, amounts, mode), x)

    def padded(x: Node, value: Node | None) -> Node:
        filler = fill(call.get("value", 0), (), x.dtype) if value is None or not value.size else reshape(value, ())
        # Cropping comes last, since it may remove padding that was added at the other end.
        grown = pad_constant(x, _padding(amounts), None if constant_number(filler) == 0 else filler)
        return pad_constant(grown, _cropping(amounts), None)

    return apply(padded, x, value)


def _padding(amounts: Amounts) -> Amounts:
    return {axis: (max(before, 0), max(after, 0)) for axis, (before, after) in amounts.items()}


def _cropping(amounts: Amounts) -> Amounts:
    return {axis: (before - max(before, 0), after - max(after, 0)) for axis, (before, after) in amounts.items()}


def _pad_repeating(x: Node, amounts: Amounts, mode: str) -> Node:
    """Pad by repeating elements. Unlike PyTorch, ONNX crops first, and reflects or wraps as often as needed."""
    x = pad_constant(x, _cropping(amounts), None)
    for axis, (before, after) in _padding(amounts).items():
        if same(before + after, 0):
            continue
        size = x.shape[axis]
        if not size:
            raise ShapeError(f"Pad in the mode {mode} has nothing to repeat along axis {axis} of {x.shape}.")
        sources = ew.sub(iota((before + size + after,), 0), before)  # `take` clamps them, which repeats the edges
        if mode == "wrap":
            sources = div_rem(sources, size, down=True)[1]
        elif mode == "reflect":
            phase = div_rem(sources, larger(2 * size - 2, 1), down=True)[1]
            sources = ew.minimum(phase, ew.sub(2 * size - 2, phase))
        x = take(x, sources if is_dynamic(sources.size, before, size) else constant(evaluate([sources], {})[0]), axis)
    return x


@operator("CenterCropPad")
def center_crop_pad(call: OpCall, x: Tensor, shape: Tensor) -> Tensor:
    sizes, along = call.integers(shape), distinct_axes(call, call.get("axes") or range(x.ndim), x.ndim)
    if len(sizes) != len(along) or any(size < 0 for size in sizes):
        raise ShapeError(f"CenterCropPad needs a size >= 0 for each of {len(along)} axes, but got {sizes}.")
    growth = {axis: size - x.shape[axis] for axis, size in zip(along, sizes, strict=True)}
    # If the change is odd, the extra element is added or removed at the end.
    halves = {axis: change // 2 if change >= 0 else -(-change // 2) for axis, change in growth.items()}
    amounts = {axis: (halves[axis], change - halves[axis]) for axis, change in growth.items()}
    return apply(lambda x: pad_constant(x, amounts, None), x)
