"""Operators that create tensors: fills, ranges, identity and triangular matrices, and one-hot encodings."""

import math

import numpy as np

from gradkiln._dtypes import float32, float64, int64, is_float, is_half
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.onnx.operators.operands import axis_within, named_type, single_integer
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.views import reshape, take_range
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.tensor import Tensor, apply


@operator("ConstantOfShape")
def constant_of_shape(call: OpCall, shape: Tensor) -> Tensor:
    sizes, value = tuple(call.integers(shape)), call.get("value", np.zeros(1, float32))
    if value.size != 1 or any(size < 0 for size in sizes):
        raise ShapeError(f"ConstantOfShape cannot fill the shape {sizes} with a value of shape {value.shape}.")
    return apply(lambda: fill(value.item(), sizes, value.dtype))


@operator("Range")
def number_range(call: OpCall, start: Tensor, limit: Tensor, delta: Tensor) -> Tensor:
    bounds = start, limit, delta
    if any(bound.numel() != 1 for bound in bounds):
        raise ShapeError(f"Range needs three numbers, but got the shapes {[bound.shape for bound in bounds]}.")
    (first, stop, step), dtype = (call.numbers(bound)[0] for bound in bounds), start.dtype
    if step == 0 or not all(is_dynamic(x) or math.isfinite(x) for x in (first, stop, step)):
        raise ArgumentError(f"Range cannot count from {first} to {stop} in steps of {step}.")
    if is_dynamic(first, stop, step) and all(is_dynamic(x) or x % 1 == 0 for x in (first, stop, step)):
        first, stop, step = map(math.trunc, (first, stop, step))
    is_whole = all(isinstance(x, int) for x in (first, stop, step))
    count = max(-((first - stop) // step) if is_whole else math.ceil((stop - first) / step), 0)
    working = float64 if is_float(dtype) else int64
    if is_half(dtype) and named_type(call, call.get("stash_type", 1)) != float64:  # 1 is the code of float32
        working = float32
    return apply(lambda: ew.cast(ew.add(ew.mul(ew.cast(iota((count,), 0), working), step), first), dtype))


def _diagonal_offsets(shape: tuple[int, ...]) -> Node:
    """Return, for each element of the last two axes, the offset of its diagonal from the main one."""
    return ew.sub(iota(shape[-2:], 1), iota(shape[-2:], 0))


@operator("EyeLike")
def eye_like(call: OpCall, x: Tensor) -> Tensor:
    if x.ndim != 2:
        raise ShapeError(f"EyeLike needs a matrix, but got shape {x.shape}.")
    dtype = x.dtype if call.get("dtype") is None else named_type(call, call["dtype"])
    return apply(lambda: ew.cast(ew.equal(_diagonal_offsets(x.shape), call["k"]), dtype))


@operator("Trilu")
def trilu(call: OpCall, x: Tensor, diagonal: Tensor | None = None) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"Trilu needs at least 2 dimensions, but got shape {x.shape}.")

    def triangle(x: Node, diagonal: Node | None) -> Node:
        offsets, limit = _diagonal_offsets(x.shape), fill(0, (), int64) if diagonal is None else reshape(diagonal, ())
        kept = ew.less_equal(limit, offsets) if call["upper"] else ew.less_equal(offsets, limit)
        return ew.where(kept, x, fill(0, (), x.dtype))

    return apply(triangle, x, diagonal)


@operator("OneHot")
def one_hot(call: OpCall, indices: Tensor, depth: Tensor, values: Tensor) -> Tensor:
    classes, axis = single_integer(call, "depth", depth), axis_within(call, call["axis"], indices.ndim + 1)
    if classes < 0 or values.shape != (2,):
        raise ShapeError(f"OneHot needs a depth >= 0 and two values, but got {classes} and shape {values.shape}.")

    def encode(labels: Node, values: Node) -> Node:
        labels = ew.cast(labels, int64)
        if call.version >= 11:
            labels = ew.where(ew.less(labels, 0), ew.add(labels, classes), labels)
        hot = ew.equal(labels, iota((classes,) + (1,) * (indices.ndim - axis), 0))
        return ew.where(hot, take_range(values, 0, range(1, 2)), take_range(values, 0, range(1)))

    return apply(encode, indices.unsqueeze(axis), values)
