"""Gather and scatter: reading and adding at indices that are known only at run time.

Kernels clamp each index, so they never access memory out of bounds. `out_of_range` reports a bad index.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, boolean, highest, int64
from gradkiln._errors import DTypeError
from gradkiln.graph.graph import Check
from gradkiln.graph.node import AlongAxis, AxisMap, Node, Operator, Order, Reader, same_axes
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value, literal, maximum, minimum
from gradkiln.ops import elementwise as ew
from gradkiln.ops.batch_split import split_as
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.reduction import Kind, reduce
from gradkiln.ops.views import expand, reshape


def redirect(at: Position, axis: int, index: Value, size: int) -> Position:
    """Return `at` with its entry for `axis` replaced by `index`, clamped to `size`."""
    safe = minimum(maximum(index, literal(0, int64)), literal(size - 1, int64))
    return (*at[:axis], safe.as_index(0, size - 1), *at[axis + 1 :])


@dataclass(frozen=True)
class Gather(Operator):
    """Computes `y[..., j, ...] = x[..., index[..., j, ...], ...]`."""

    axis: int

    cost = 4

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        x, index = arrays
        clamped = index.clip(0, x.shape[self.axis] - 1)
        return np.take_along_axis(x, clamped, self.axis) if x.size else np.zeros(node.shape)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, index = node.inputs
        return [Node(Scatter(self.axis), [dy, index], x.shape, dy.dtype), None]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return operands[0](redirect(at, self.axis, operands[1](at), node.inputs[0].shape[self.axis]))

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        return same_axes(node.shape) if operand == 1 else None

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if axis == self.axis and operand == 0 else axis


@dataclass(frozen=True)
class Scatter(AlongAxis):
    """Adds each `values[..., j, ...]` at `index[..., j, ...]` to an array of zeros, in the order of `j`.

    `kind` can select the maximum or minimum in place of the sum. Those have no gradient.
    """

    kind: Kind = "sum"

    is_materialized = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        values, index = arrays
        result = np.zeros(node.shape, values.dtype)
        where: list[Array] = list(np.indices(values.shape, sparse=True))
        where[self.axis] = index.clip(0, node.shape[self.axis] - 1)
        if result.size:
            {"sum": np.add, "max": np.maximum, "min": np.minimum}[self.kind].at(result, tuple(where), values)
        return result

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [gather(dy, node.inputs[1], self.axis), None]

    def order(self, node: Node) -> Order | None:
        return node.inputs[0].order


def as_indices(name: str, index: Node) -> Node:
    if index.dtype.kind not in "iu":
        raise DTypeError(f"{name} must be integers, but got {index.dtype}.")
    return ew.cast(index, int64)


def gather(x: Node, index: Node, axis: int) -> Node:
    """Gather from `x` along `axis`. `index` has the shape of `x` on every other axis."""
    return Node(Gather(axis), [x, index], index.shape, x.dtype)


def scatter(x: Node, index: Node, values: Node, axis: int, *, add: bool) -> Node:
    """Return `x` with `values` added or written at `index`. Of several writes to one element, the last wins."""
    if add and x.dtype == boolean:  # A kernel's one-bit sum would wrap around, so the true values are counted.
        return ew.not_equal(scatter(ew.cast(x, int64), index, ew.cast(values, int64), axis, add=True), 0)
    if add:
        return ew.add(x, Node(Scatter(axis), [values, index], x.shape, x.dtype))
    winners = Node(Scatter(axis, "max"), [ew.add(iota(index.shape, axis), 1), index], x.shape, int64)
    return ew.where(ew.equal(winners, 0), x, gather(values, ew.sub(winners, 1), axis))


def spread_index(x: Node, index: Node, axis: int) -> Node:
    """Return `index` flattened along `axis`, and broadcast along the other axes of `x`."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    return expand(reshape(index, (index.size,) + (1,) * len(after)), (*before, index.size, *after))


def take(x: Node, index: Node, axis: int) -> Node:
    """Return the slices of `x` along `axis` that `index` names. The shape of `index` replaces that axis."""
    return reshape(gather(x, spread_index(x, index, axis), axis), x.shape[:axis] + index.shape + x.shape[axis + 1 :])


def index_counts(index: Node, rows: int) -> Node:
    """Count how often each row occurs in `index`."""
    return Node(Scatter(0), [fill(1, (index.size,), int64), reshape(index, (index.size,))], (rows,), int64)


@split_as(None)  # Each shard checks its own indices.
def out_of_range(index: Node, low: int, high: int, make_error: Callable[[int], Exception]) -> Check:
    """Return a check that every index is in `low..high - 1`. It reports the smallest index that is not."""
    bad = ew.bitwise_or(ew.less(index, low), ew.less_equal(high, index))
    axes = range(len(index.shape))
    culprit = reduce("min", ew.where(bad, index, highest(int64)), axes)
    return Check(reshape(reduce("max", ew.cast(bad, int64), axes), ()), reshape(culprit, ()), make_error)
