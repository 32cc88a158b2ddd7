"""Gather operators, which read at indices given by a tensor."""

import math

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln._errors import ArgumentError, RangeError, ShapeError
from gradkiln.frontends.onnx.operators.operands import axis_within, constant_number
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import constant, fill, iota
from gradkiln.ops.indexing import gather, take
from gradkiln.ops.views import expand, reshape, take_range, take_ranges
from gradkiln.sizes.ranges import counted, whole
from gradkiln.tensors.indexing import checked
from gradkiln.tensors.tensor import Tensor, apply


@operator("Gather")
def gather_slices(call: OpCall, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_within(call, call["axis"], x.ndim)
    size = x.shape[axis]

    def pick(x: Node, index: Node) -> Node:
        number = constant_number(index)
        if not isinstance(number, int) or not -size <= number < size:
            return take(x, checked(index, size, wraps=True), axis)
        part = take_range(x, axis, counted(number + size if number < 0 else number, 1))
        return reshape(part, x.shape[:axis] + index.shape + x.shape[axis + 1 :])

    return apply(pick, x, indices)


def spanned_ranges(call: OpCall, x: Node, index: Node, axis: int) -> list[range]:
    """Return the ranges of `x` that an element-wise index along `axis` can reach."""
    pairs = list(enumerate(zip(x.shape, index.shape, strict=False)))
    if len(index.shape) != len(x.shape) or any(used > size for other, (size, used) in pairs if other != axis):
        raise ShapeError(f"{call.op_type} along axis {axis} cannot use indices of shape {index.shape} on {x.shape}.")
    return [whole(size if other == axis else used) for other, (size, used) in pairs]


@operator("GatherElements")
def gather_elements(call: OpCall, x: Tensor, indices: Tensor) -> Tensor:
    axis = axis_within(call, call["axis"], x.ndim)

    def pick(x: Node, index: Node) -> Node:
        part = take_ranges(x, spanned_ranges(call, x, index, axis))
        return gather(part, checked(index, x.shape[axis], wraps=True), axis)

    return apply(pick, x, indices)


def flat_positions(tuples: Node, sizes: tuple[int, ...]) -> Node:
    """Convert each index tuple on the last axis to a checked row-major position in `sizes`, keeping that axis."""
    last = len(tuples.shape) - 1
    position = fill(0, (*tuples.shape[:-1], 1), int64)
    for place, size in enumerate(sizes):
        part = checked(take_range(tuples, last, range(place, place + 1)), size, wraps=True)
        position = ew.add(ew.mul(position, size), part)
    return position


@operator("GatherND")
def gather_nd(call: OpCall, x: Tensor, indices: Tensor) -> Tensor:
    shared = call.get("batch_dims", 0)
    ranks_fit = 0 <= shared < indices.ndim and shared + indices.shape[-1] <= x.ndim
    if not ranks_fit or x.shape[:shared] != indices.shape[:shared]:
        raise ShapeError(f"GatherND with {shared} batch_dims cannot use indices of shape {indices.shape} on {x.shape}.")
    end = shared + indices.shape[-1]
    batch, places, width = (math.prod(part) for part in (x.shape[:shared], x.shape[shared:end], x.shape[end:]))
    picks = math.prod(indices.shape[shared:-1])

    def pick(x: Node, tuples: Node) -> Node:
        index = expand(reshape(flat_positions(tuples, x.shape[shared:end]), (batch, picks, 1)), (batch, picks, width))
        return reshape(gather(reshape(x, (batch, places, width)), index, 1), tuples.shape[:-1] + x.shape[end:])

    return apply(pick, x, indices)


@operator("ReverseSequence")
def reverse_sequence(call: OpCall, x: Tensor, lengths: Tensor) -> Tensor:
    time, batch = call["time_axis"], call["batch_axis"]
    if {time, batch} != {0, 1}:
        raise ArgumentError(f"ReverseSequence needs 0 and 1 as its two axes, but got {time} and {batch}.")
    if x.ndim < 2 or lengths.shape != (x.shape[batch],):
        raise ShapeError(f"ReverseSequence cannot use lengths of shape {lengths.shape} on {x.shape}.")

    def reverse(x: Node, lengths: Node) -> Node:
        along_batch = (lengths.size,) + (1,) * (len(x.shape) - batch - 1)
        ends = reshape(checked(lengths, x.shape[time] + 1, wraps=False), along_batch)
        steps = iota(x.shape, time)
        return gather(x, ew.where(ew.less(steps, ends), ew.sub(ew.sub(ends, 1), steps), steps), time)

    return apply(reverse, x, lengths)


@operator("Compress")
def compress(call: OpCall, x: Tensor, condition: Tensor) -> Tensor:
    """Select slices. The condition decides the result's shape, so it must be constant; the data need not be."""
    source = x.view(x.numel()) if call.get("axis") is None else x
    axis, kept = axis_within(call, call.get("axis", 0), source.ndim), np.flatnonzero(call.constant_value(condition))
    if condition.ndim != 1:
        raise ShapeError(f"Compress needs a vector as its condition, but got shape {condition.shape}.")
    if kept.size and kept[-1] >= source.shape[axis]:
        raise RangeError(f"Compress selects slice {kept[-1]} along axis {axis} of {source.shape}.")
    return apply(lambda x: take(x, constant(kept), axis), source)


@operator("NonZero")
def non_zero(call: OpCall, x: Tensor) -> Array:
    """Return the indices of the non-zero values. They decide the result's shape, so `x` must be constant."""
    return np.argwhere(call.constant_value(x) != 0).T.astype(int64, order="C")
