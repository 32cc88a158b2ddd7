"""Rules for operators that rearrange elements, and for gathers and scatters."""

from collections.abc import Sequence

import numpy as np

from gradkiln._dtypes import int64
from gradkiln.frontends.onnx.export.ir import OnnxValue, converted, emit, literal, vector, widened
from gradkiln.frontends.onnx.export.rules.common import (
    ValueMap,
    expanded,
    is_a,
    op_of,
    reshaped,
    rule,
    shape_of,
    shaped,
    skip_views,
    with_rank,
)
from gradkiln.graph.node import Node
from gradkiln.ops.concatenation import Concatenate
from gradkiln.ops.indexing import Gather, Scatter
from gradkiln.ops.views import Embed, Expand, Flip, Permute, Reshape, Slice
from gradkiln.sizes.dims import is_dynamic

# Slice clamps its bounds, so this one reaches the end of an axis of any length.
_END = int(np.iinfo(int64).max)


@rule(Expand)
def _expand(lowered: ValueMap, node: Node) -> OnnxValue:
    return lowered.compact[node.inputs[0]]


@rule(Reshape)
def _reshape(lowered: ValueMap, node: Node) -> OnnxValue:
    (x,) = node.inputs
    return lowered.compact[x] if with_rank(x.shape, len(node.shape)) == node.shape else reshaped(lowered[x], node.shape)


@rule(Permute)
def _permute(lowered: ValueMap, node: Node) -> OnnxValue:
    return emit("Transpose", lowered[node.inputs[0]], perm=op_of(node).axes)


@rule(Flip)
def _flip(lowered: ValueMap, node: Node) -> OnnxValue:
    axes = op_of(node).axes
    starts, stops, steps = (literal([number] * len(axes)) for number in (-1, -_END, -1))
    return emit("Slice", lowered[node.inputs[0]], starts, stops, literal(axes), steps)


def _bounds(size: int, start: int, count: int, step: int) -> tuple[int, int]:
    """Return a slice's bounds, as constants if possible. Slice counts from the end and clamps, as Python does."""

    def from_end(position: int) -> int:
        distance = position - size
        return distance if is_dynamic(position) and not is_dynamic(distance) else position

    reaches_end = not is_dynamic(step) and count == (size - start - 1) // step + 1
    return from_end(start), _END if reaches_end else from_end(start + (count - 1) * step + 1) or _END


@rule(Slice)
def _slice(lowered: ValueMap, node: Node) -> OnnxValue:
    (x,), op, columns = node.inputs, op_of(node), []
    for axis, (size, start, count, step) in enumerate(zip(x.shape, op.starts, node.shape, op.steps, strict=True)):
        if size != count:
            columns.append((*_bounds(size, start, count, step), axis, step))
    return emit("Slice", lowered[x], *map(vector, zip(*columns, strict=True))) if columns else lowered[x]


def pad(x: OnnxValue, before: Sequence[int], after: Sequence[int], value: OnnxValue | None = None) -> OnnxValue:
    if all(amount == 0 for amount in (*before, *after)):
        return x
    shape = [sum(parts) for parts in zip(shape_of(x), before, after, strict=True)]
    y = emit("Pad", widened(x), vector([*before, *after]), value and widened(value))
    return shaped(converted(y, x.dtype), shape)


@rule(Embed)
def _embed(lowered: ValueMap, node: Node) -> OnnxValue:
    x, before, after = lowered[node.inputs[0]], [], []
    for axis, size in enumerate(node.shape):
        start, step, shape = op_of(node).starts[axis], op_of(node).steps[axis], shape_of(x)
        if step != 1:  # insert zeros after each element; the last ones may be cropped below
            apart = reshaped(x, (*shape[: axis + 1], 1, *shape[axis + 1 :]))
            gaps = [step - 1 if other == axis + 1 else 0 for other in range(len(shape) + 1)]
            spread = pad(apart, [0] * len(gaps), gaps)
            x = reshaped(spread, (*shape[:axis], shape[axis] * step, *shape[axis + 1 :]))
        before.append(start)
        after.append(size - start - shape_of(x)[axis])
    return pad(x, before, after)


@rule(Concatenate)
def _concatenate(lowered: ValueMap, node: Node) -> OnnxValue:
    return emit("Concat", *(lowered[x] for x in node.inputs), axis=op_of(node).axis)


def _takes_slices(lowered: ValueMap, node: Node) -> bool:
    """Return whether a gather's index is constant along all other axes, so that it selects whole slices."""
    shape = with_rank(shape_of(lowered.compact[node.inputs[1]]), len(node.shape))
    return all(size == (node.shape[axis] if axis == op_of(node).axis else 1) for axis, size in enumerate(shape))


@rule(Gather)
def _gather(lowered: ValueMap, node: Node) -> OnnxValue:
    (x, index), axis = node.inputs, op_of(node).axis
    if not _takes_slices(lowered, node):
        return emit("GatherElements", lowered[x], lowered[index], axis=axis)
    source = skip_views(index)
    listed = lowered[source] if source.shape == (node.shape[axis],) else lowered.compact[index]
    return emit("Gather", lowered[x], reshaped(listed, [node.shape[axis]]), axis=axis)


@rule(Reshape, first=True)
def _take(lowered: ValueMap, node: Node) -> OnnxValue | None:
    """Match a gather whose index has several axes, as in an embedding."""
    (gather,) = node.inputs
    if not is_a(gather, Gather) or len(lowered.users[gather]) > 1 or not _takes_slices(lowered, gather):
        return None
    x, index, axis = gather.inputs[0], skip_views(gather.inputs[1]), op_of(gather).axis
    if node.shape != (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :]):
        return None
    return emit("Gather", lowered[x], lowered[index], axis=axis)


@rule(Scatter)
def _scatter(lowered: ValueMap, node: Node) -> OnnxValue:
    values, index = widened(lowered[node.inputs[0]]), lowered[node.inputs[1]]
    zeros = expanded(literal(0, values.dtype), node.shape)
    axis, kind = op_of(node).axis, op_of(node).kind
    y = emit("ScatterElements", zeros, index, values, axis=axis, reduction="add" if kind == "sum" else kind)
    return converted(y, node.dtype)
