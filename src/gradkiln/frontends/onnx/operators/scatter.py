"""Scatter operators, which write at indices given by a tensor."""

import math
from collections.abc import Callable

from gradkiln._dtypes import boolean, int64
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln.frontends.onnx.operators.gather import flat_positions, spanned_ranges
from gradkiln.frontends.onnx.operators.operands import axis_within, enum_attribute
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.indexing import gather, scatter
from gradkiln.ops.remainder import div_rem
from gradkiln.ops.scatter_reduce import scatter_combined
from gradkiln.ops.views import expand, reshape
from gradkiln.sizes.ranges import length_of
from gradkiln.tensors.indexing import ParsedIndex, checked
from gradkiln.tensors.tensor import Tensor, apply

_COMBINATIONS: dict[str, Callable[[Node, Node], Node]] = {"mul": ew.mul, "max": ew.maximum, "min": ew.minimum}


def _scatter(call: OpCall, x: Node, index: Node, updates: Node, axis: int) -> Node:
    """Scatter `updates` into `x`. `index` has the rank of `updates`, and broadcasts to its shape."""
    reduction = enum_attribute(call, "reduction", ["none", "add", "mean", *_COMBINATIONS])
    if not updates.size:
        return x
    if reduction in _COMBINATIONS:
        return scatter_combined(x, index, updates, axis, _COMBINATIONS[reduction])
    if x.dtype == boolean and reduction != "none":
        if reduction == "mean":
            raise DTypeError(f"{call.op_type} cannot take the mean of bools.")
        return scatter_combined(x, index, updates, axis, ew.bitwise_or)
    index = expand(index, updates.shape)
    if reduction != "mean":
        return scatter(x, index, updates, axis, add=reduction == "add")
    wide = x.dtype if x.dtype.kind == "f" or x.dtype.itemsize == 8 else int64
    total = scatter(ew.cast(x, wide), index, ew.cast(updates, wide), axis, add=True)
    terms = scatter(fill(1, x.shape, wide), index, fill(1, index.shape, wide), axis, add=True)
    if wide.kind == "f":
        return ew.div(total, terms)
    return ew.cast(div_rem(total, terms, down=True)[0], x.dtype)


@operator("Scatter", "ScatterElements")
def scatter_elements(call: OpCall, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    axis = axis_within(call, call["axis"], x.ndim)
    if indices.shape != updates.shape:
        raise ShapeError(f"{call.op_type} has indices of shape {indices.shape}, but updates of shape {updates.shape}.")

    def write(x: Node, index: Node, updates: Node) -> Node:
        ranges = spanned_ranges(call, x, index, axis)
        part = ParsedIndex(ranges, tuple(map(length_of, ranges)))
        return part.write(x, _scatter(call, part.read(x), checked(index, x.shape[axis], wraps=True), updates, axis))

    return apply(write, x, indices, updates)


@operator("ScatterND")
def scatter_nd(call: OpCall, x: Tensor, indices: Tensor, updates: Tensor) -> Tensor:
    depth = indices.shape[-1] if indices.ndim else x.ndim + 1
    if depth > x.ndim or updates.shape != indices.shape[:-1] + x.shape[depth:]:
        raise ShapeError(f"ScatterND cannot write {updates.shape} into {x.shape} at indices of shape {indices.shape}.")
    places, width, count = (math.prod(part) for part in (x.shape[:depth], x.shape[depth:], indices.shape[:-1]))

    def write(x: Node, tuples: Node, updates: Node) -> Node:
        index = reshape(flat_positions(tuples, x.shape[:depth]), (count, 1))
        rows = _scatter(call, reshape(x, (places, width)), index, reshape(updates, (count, width)), 0)
        return reshape(rows, x.shape)

    return apply(write, x, indices, updates)


@operator("TensorScatter")
def tensor_scatter(call: OpCall, cache: Tensor, update: Tensor, starts: Tensor | None = None) -> Tensor:
    axis, mode = axis_within(call, call["axis"], cache.ndim), enum_attribute(call, "mode", ["linear", "circular"])
    if axis == 0:
        raise ArgumentError("TensorScatter cannot write along the batch axis.")
    capacity = cache.shape[axis]
    length = update.shape[axis] if update.ndim == cache.ndim else 0
    if update.shape != (*cache.shape[:axis], length, *cache.shape[axis + 1 :]) or length > capacity:
        raise ShapeError(f"TensorScatter cannot write {update.shape} into {cache.shape} along axis {axis}.")
    if starts is not None and starts.shape != cache.shape[:1]:
        raise ShapeError(f"TensorScatter needs an index for each of {len(cache)} samples, but got {starts.shape}.")

    def write(cache: Node, update: Node, starts: Node | None) -> Node:
        """Write by gathering: each position of the cache looks up the step of the update that lands on it."""
        steps = iota(cache.shape, axis)
        if starts is not None:
            starts = checked(starts, capacity - length + 1, wraps=False) if mode == "linear" else starts
            steps = ew.sub(steps, reshape(starts, starts.shape + (1,) * (len(cache.shape) - 1)))
        if mode == "circular":
            steps = div_rem(steps, capacity, down=True)[1]
        written = ew.bitwise_and(ew.less_equal(0, steps), ew.less(steps, length))
        return ew.where(written, gather(update, steps, axis), cache)

    return apply(write, cache, update, starts)
