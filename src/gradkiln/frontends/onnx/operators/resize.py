"""Resize and Upsample, computed one axis at a time.

Coordinates and weights are arrays computed while tracing, unless a region of interest or a run-time size makes them
tensors. The formulas use only operations that arrays and tensors share.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from gradkiln._dtypes import arithmetic_type, float32, float64, is_float
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.onnx.operators.operands import distinct_axes, enum_attribute
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.ops.indexing import take
from gradkiln.ops.resizing import cubic_kernel, slices_at
from gradkiln.sizes.dims import is_dynamic, known_divisor, larger, same, smaller
from gradkiln.sizes.scaling import scaled_in_float32
from gradkiln.tensors.creation import arange, tensor
from gradkiln.tensors.functions import where
from gradkiln.tensors.tensor import Tensor, apply

Numbers: TypeAlias = Any  # an array or a tensor

# The values of coordinate_transformation_mode. Upsample and early opsets of Resize lack it, and use the first.
_TRANSFORMATIONS = ["asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
_TRANSFORMATIONS += ["tf_half_pixel_for_nn", "tf_crop_and_resize"]
# Up to this many taps are added as separate terms, which fuse with their neighbours. More are summed by a reduction.
_MAX_UNROLLED_TAPS = 4


@dataclass(frozen=True)
class _Axis:
    """A resized axis: its position, its length before and after, and its scale factor."""

    number: int
    old: int
    new: int
    scale: float


def _floor(x: Numbers) -> Numbers:
    return x.detach().floor() if isinstance(x, Tensor) else np.floor(x)


def _scale_between(old: int, new: int) -> float:
    """Return `new / old`. It is a plain number if that is the same at all run-time sizes."""
    if not old:
        return 1
    old_part, new_part = known_divisor(old), known_divisor(new)
    return new_part / old_part if same(old * new_part, new * old_part) else new / old


def _resized_axes(call: OpCall, x: Tensor, scales: Sequence[float], sizes: Sequence[int]) -> list[_Axis]:
    numbers = distinct_axes(call, call.get("axes") or range(x.ndim), x.ndim)
    olds, given = [x.shape[number] for number in numbers], scales or sizes
    if bool(scales) == bool(sizes):
        raise ArgumentError(f"{call.op_type} needs either scales or sizes, and not both.")
    if len(given) != len(numbers):
        raise ShapeError(f"{call.op_type} needs a scale or size for each of the axes {numbers}, but got {given}.")
    if not all(0 < scale < math.inf for scale in scales) or any(size < 0 for size in sizes):
        raise ArgumentError(f"{call.op_type} needs positive scales or sizes, but got {given}.")
    if scales:
        scales = list(map(float, scales))
        sizes = list(map(scaled_in_float32, olds, scales))
    else:
        if any(new and not old for old, new in zip(olds, sizes, strict=True)):
            raise ShapeError(f"{call.op_type} cannot make sizes of {sizes} from the empty {x.shape}.")
        scales = list(map(_scale_between, olds, sizes))
        policy = enum_attribute(call, "keep_aspect_ratio_policy", ("stretch", "not_larger", "not_smaller"))
        if policy != "stretch":
            scales = [min(scales) if policy == "not_larger" else max(scales)] * len(scales)
            sizes = [int(old * scales[0] + 0.5) for old in olds]
    return list(map(_Axis, numbers, olds, sizes, scales))


def _coordinates(transformation: str, axis: _Axis, dtype: np.dtype) -> Numbers:
    """Return the input coordinate of each output position."""
    outputs: Numbers
    if is_dynamic(axis.old, axis.new):
        outputs, scale = arange(axis.new).to(dtype), axis.scale
    else:
        outputs, scale = np.arange(axis.new, dtype=dtype), dtype.type(axis.scale)
    if transformation == "asymmetric":
        return outputs / scale
    if transformation == "align_corners":
        return outputs * (axis.old - 1) / larger(axis.new - 1, 1)
    centres = (outputs + 0.5) / scale
    if transformation == "pytorch_half_pixel":
        return (centres - 0.5) * smaller(axis.new - 1, 1)  # a single output reads the first input
    if transformation == "half_pixel_symmetric":
        centres = centres + (axis.old - axis.new / scale) / 2
    return centres if transformation == "tf_half_pixel_for_nn" else centres - 0.5


def _coordinates_in_region(axis: _Axis, start: Tensor, end: Tensor) -> Tensor:
    fractions = tensor(np.linspace(0, 1, axis.new) if axis.new > 1 else np.full(axis.new, 0.5))
    return (start * (1 - fractions) + end * fractions) * (axis.old - 1)


def _gather(x: Tensor, axis: int, positions: Numbers) -> Tensor:
    """Gather along `axis`. Positions beyond an edge are clamped to it."""
    if isinstance(positions, Tensor) or positions.ndim > 1:
        indices = positions.long() if isinstance(positions, Tensor) else positions.astype(np.int64)
        return apply(lambda x, indices: take(x, indices, axis), x, indices)
    return apply(lambda x: slices_at(x, axis, positions), x)


def _nearest(call: OpCall, axis: _Axis, coords: Numbers) -> Numbers:
    if call.version < 11:
        rounding = "ceil" if axis.scale < 1 else "floor"
    else:
        rounding = enum_attribute(call, "nearest_mode", ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil"))
    shift = 0.5 if rounding.startswith("round") else 0
    return _floor(coords + shift) if rounding in ("floor", "round_prefer_ceil") else -_floor(shift - coords)


def _repeats_inputs(call: OpCall, transformation: str, axis: _Axis) -> bool:
    """Return whether nearest mode repeats each input of a run-time axis equally often, which needs no indices."""
    if is_dynamic(axis.scale) or axis.scale % 1 or transformation == "align_corners" or not is_dynamic(axis.old):
        return False
    # These coordinates advance by one input every `scale` outputs, so an axis with one inner input shows the pattern.
    short = _Axis(axis.number, 3, 3 * int(axis.scale), axis.scale)
    positions = _nearest(call, short, _coordinates(transformation, short, float32))
    return np.array_equal(positions, np.arange(short.old).repeat(int(axis.scale)))


def _interpolated(call: OpCall, x: Tensor, axis: _Axis, coords: Numbers, cubic: bool) -> Tensor:
    shrink = min(axis.scale, 1) if call.get("antialias") else 1
    reach = math.ceil((2 if cubic else 1) / shrink)
    taps = _floor(coords)[:, None] + np.arange(1 - reach, reach + 1)
    distances = abs(taps - coords[:, None]) * shrink
    weights = cubic_kernel(distances, call["cubic_coeff_a"]) if cubic else (1 - distances).clip(0)
    if call.get("exclude_outside"):
        weights = weights * ((taps >= 0) & (taps < axis.old))
    totals = weights.sum(1)[:, None]
    weights = weights / (totals + (totals == 0))
    weights = weights.to(x.dtype) if isinstance(weights, Tensor) else weights.astype(x.dtype)
    trailing = (1,) * (x.ndim - axis.number - 1)
    if 2 * reach > _MAX_UNROLLED_TAPS:
        return (_gather(x, axis.number, taps) * weights.reshape(*weights.shape, *trailing)).sum(axis.number + 1)
    terms = [_gather(x, axis.number, taps[:, n]) * weights[:, n].reshape(-1, *trailing) for n in range(2 * reach)]
    return sum(terms[1:], terms[0])


def _resized(call: OpCall, x: Tensor, axes: Sequence[_Axis], region: Tensor | None = None) -> Tensor:
    mode = enum_attribute(call, "mode", ("nearest", "linear", "cubic") if call.version > 10 else ("nearest", "linear"))
    transformation = enum_attribute(call, "coordinate_transformation_mode", _TRANSFORMATIONS)
    if transformation != "tf_crop_and_resize":
        region = None
    elif region is None or region.shape != (2 * len(axes),):
        raise ShapeError(f"Resize needs a roi of {2 * len(axes)} numbers for tf_crop_and_resize.")
    sizes = {axis.number: axis.new for axis in axes}
    shape = [sizes.get(number, old) for number, old in enumerate(x.shape)]
    if 0 in shape:
        return x.new_zeros(shape)
    y = x if mode == "nearest" else x.to(arithmetic_type(x.dtype) if is_float(x.dtype) else float64)
    outside = []
    for n, axis in enumerate(axes):
        if region is not None:
            coords = _coordinates_in_region(axis, region[n].to(float64), region[len(axes) + n].to(float64))
            outside.append(((coords < 0) | (coords > axis.old - 1)).reshape(-1, *[1] * (x.ndim - axis.number - 1)))
        elif (not is_dynamic(axis.scale) or transformation == "tf_half_pixel_for_nn") and axis.scale == 1:
            continue  # The other transformations leave an axis as it is at this scale, so they need no guard.
        elif mode == "nearest" and _repeats_inputs(call, transformation, axis):
            y = y.repeat_interleave(int(axis.scale), axis.number)
            continue
        else:
            # Nearest mode uses float32, so that an output between two inputs picks the same one as other runtimes.
            coords = _coordinates(transformation, axis, float32 if mode == "nearest" else float64)
        if mode == "nearest":
            y = _gather(y, axis.number, _nearest(call, axis, coords))
        else:
            y = _interpolated(call, y, axis, coords, mode == "cubic")
    for beyond in outside:
        y = where(beyond, y.new_full((), call["extrapolation_value"]), y)
    if mode != "nearest" and x.dtype.kind in "iu":
        y = y.round().clamp(float(np.iinfo(x.dtype).min), float(np.iinfo(x.dtype).max))
    return y.to(x.dtype)


def _constant_list(call: OpCall, operand: Tensor | None) -> list[Any]:
    return [] if operand is None or not operand.numel() else call.numbers(operand)


@operator("Resize")
def resize(
    call: OpCall, x: Tensor, roi: Tensor | None = None, scales: Tensor | None = None, sizes: Tensor | None = None
) -> Tensor:
    if call.version < 11:  # before opset 11 there is no roi, so the second input holds the scales
        roi, scales = None, roi
    return _resized(call, x, _resized_axes(call, x, _constant_list(call, scales), _constant_list(call, sizes)), roi)


@operator("Upsample")
def upsample(call: OpCall, x: Tensor, scales: Tensor | None = None) -> Tensor:
    return _resized(call, x, _resized_axes(call, x, call.get("scales") or _constant_list(call, scales), []))
