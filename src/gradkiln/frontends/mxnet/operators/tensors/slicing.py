"""Operators that slice, crop and pad arrays."""

from collections.abc import Mapping
from typing import Literal

from gradkiln._errors import ArgumentError, RangeError, ShapeError
from gradkiln.frontends.mxnet.operators.conventions import cast_scalar, normalize_axes, normalize_axis
from gradkiln.frontends.mxnet.registry import Ints, SliceBounds, operator
from gradkiln.graph.node import Node
from gradkiln.ops.constants import fill
from gradkiln.ops.padding import pad_constant, pad_repeating
from gradkiln.sizes.ranges import between, counted, length_of, sliced, whole
from gradkiln.tensors.indexing import ParsedIndex
from gradkiln.tensors.tensor import Tensor, apply


def _subarray(data: Tensor, parts: Mapping[int, range]) -> Tensor:
    ranges = [parts.get(axis, whole(size)) for axis, size in enumerate(data.shape)]
    return apply(ParsedIndex(ranges, tuple(map(length_of, ranges))).read, data)


@operator("slice", "crop")
def slice_axes(data: Tensor, *, begin: SliceBounds, end: SliceBounds, step: SliceBounds = ()) -> Tensor:
    """Return `data[begin[0]:end[0]:step[0], ...]`, as in Python. The result may not be empty."""
    steps = step or (None,) * len(begin)
    if not len(begin) == len(end) == len(steps) <= data.ndim or 0 in steps:
        raise ArgumentError(
            f"slice needs one begin, end and nonzero step for each sliced axis of {data.shape}, "
            f"but got begin={begin}, end={end} and step={step}."
        )
    ranges = [sliced(size, slice(*bounds)) for size, *bounds in zip(data.shape, begin, end, steps, strict=False)]
    if not all(ranges):
        raise RangeError(f"the slice from {begin} to {end} leaves nothing of {data.shape}.")
    return _subarray(data, dict(enumerate(ranges)))


@operator("slice_axis")
def slice_axis(data: Tensor, *, axis: int, begin: int, end: int | None = None) -> Tensor:
    """Slice one axis from `begin` up to `end`. Negative bounds count from the end, and None is the end."""
    size = data.shape[normalize_axis(axis, data.ndim)]
    start, stop = (bound + size * (bound < 0) for bound in (begin, size if end is None else end))
    if not 0 <= start < stop <= size:
        raise RangeError(f"slice_axis cannot take {begin} to {end} from axis {axis} of {data.shape}.")
    return _subarray(data, {axis % data.ndim: between(start, stop)})


@operator("slice_like")
def slice_like(data: Tensor, shape_like: Tensor, *, axes: Ints | None = ()) -> Tensor:
    """Slice `data` from its start to the sizes of `shape_like` along `axes`, by default all."""
    chosen = normalize_axes(axes or range(data.ndim), data.ndim)
    too_large = any(axis >= shape_like.ndim or shape_like.shape[axis] > data.shape[axis] for axis in chosen)
    if too_large or (not axes and data.ndim != shape_like.ndim):
        raise ShapeError(f"slice_like cannot cut {data.shape} down to {shape_like.shape} along the axes {chosen}.")
    return _subarray(data, {axis: whole(shape_like.shape[axis]) for axis in chosen})


@operator("Crop")
def crop(*data: Tensor, offset: Ints = (0, 0), h_w: Ints = (0, 0), center_crop: bool = False) -> Tensor:
    """Crop images at `offset` or in the centre, to the size of a second input's images, or else to `h_w`."""
    if not data:
        raise ArgumentError("Crop needs at least one input.")
    if len(data) > 2 or any(x.ndim != 4 for x in data):
        raise ShapeError(f"Crop takes one or two 4-D inputs, but got {[x.shape for x in data]}.")
    if len(offset) != 2 or len(h_w) != 2:
        raise ArgumentError(f"Crop needs two numbers each in offset and h_w, but got {offset} and {h_w}.")
    image, window = data[0].shape[2:], data[1].shape[2:] if len(data) == 2 else h_w
    margins = [size - wanted for size, wanted in zip(image, window, strict=True)]
    starts = tuple(margin // 2 for margin in margins) if center_crop else offset
    fits = all(0 <= start <= margin for start, margin in zip(starts, margins, strict=True))
    if not fits or any(size < 1 for size in window):
        raise ShapeError(f"Crop cannot take a window of {window} at {starts} from images of {image}.")
    return _subarray(data[0], {2 + n: counted(starts[n], window[n]) for n in range(2)})


@operator("Pad", "pad")
def pad(
    data: Tensor, *, mode: Literal["constant", "edge", "reflect"], pad_width: Ints, constant_value: float = 0.0
) -> Tensor:
    """Pad each axis by the amounts in `pad_width`, before and after. Only the mode `constant` uses `constant_value`."""
    if len(pad_width) != 2 * data.ndim or min(pad_width) < 0:
        raise ShapeError(f"Pad needs two amounts, neither negative, for each axis of {data.shape}, not {pad_width}.")
    amounts = dict(enumerate(zip(pad_width[::2], pad_width[1::2], strict=True)))

    def padded(x: Node) -> Node:
        if mode != "constant":
            return pad_repeating(x, amounts, "replicate" if mode == "edge" else mode)
        value = fill(cast_scalar(x.dtype, constant_value), (), x.dtype) if constant_value else None
        return pad_constant(x, amounts, value)

    return apply(padded, data)
