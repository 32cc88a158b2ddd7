"""Matmuls that skip rows. The rows in use are ordered first, as in a packed sequence, and counted at run time."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln.graph.node import Node, Operator, Reader
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value, index_value, select
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.indexing import Scatter
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.ordering import cumsum
from gradkiln.ops.views import reshape, swap_axes, take_range
from gradkiln.sizes.ranges import counted


@dataclass(frozen=True)
class PickRows(Operator):
    """Permutes rows: row `i` is row `order[i]` of a matrix if `i` is below a count, and zero otherwise."""

    is_view = True
    uses_position = True
    inherits_layout = False

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        matrix, count, order = arrays
        return np.where(np.arange(len(order))[:, None] < count, matrix[order], 0)

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        matrix, count, order = operands
        row = order(at[:1]).as_index(0, node.shape[0] - 1)
        return select(index_value(at[0]) < count(()), matrix((row, at[1])), 0)

    def reads(self, node: Node, operand: int) -> float:
        return node.inputs[operand].typical_size / node.typical_size


@dataclass(frozen=True)
class RaggedMatmul(Matmul):
    """A matmul by one shared matrix, whose third operand is a run-time count.

    If it `counts` "terms", both operands are zero after that many positions along K. If it counts "rows", a fourth
    operand orders the rows of A, numbered across its leading axes. The first ones are multiplied, and the rest give 0.
    """

    counts: Literal["rows", "terms"]

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        a, b, count, *order = arrays
        if self.counts == "terms":
            return a @ b
        result, rows = np.zeros((order[0].size, b.shape[1]), a.dtype), order[0][:count]
        result[rows] = a.reshape(-1, b.shape[0])[rows] @ b
        return result.reshape(node.shape)

    def all_in_use(self, node: Node) -> list[Node]:
        """Return the operands after A and B with which nothing is skipped."""
        if self.counts == "terms":
            return [fill(node.inputs[1].shape[0], (), int64)]
        return [fill(node.inputs[3].size, (), int64), iota(node.inputs[3].shape, 0)]


class PackedRows:
    """A stable permutation of rows that puts those in use first. Equal masks give nodes that `simplify` merges."""

    def __init__(self, in_use: Node) -> None:
        in_use = reshape(in_use, (in_use.size,))
        numbers, up_to_here = iota(in_use.shape, 0), cumsum(ew.cast(in_use, int64), 0)
        self._count = reshape(take_range(up_to_here, 0, counted(in_use.size - 1, 1)), ())
        places = ew.where(in_use, ew.sub(up_to_here, 1), ew.add(self._count, ew.sub(numbers, up_to_here)))
        self._order = Node(Scatter(0), [numbers, places], numbers.shape, int64)

    def _packed(self, x: Node) -> Node:
        matrix = reshape(x, (self._order.size, x.shape[-1]))
        return Node(PickRows(), [matrix, self._count, self._order], matrix.shape, matrix.dtype)

    def matmul(self, x: Node, weights: Node) -> Node:
        """Multiply (*rows, depth) by (depth, columns). Rows that are not in use are not read, and give zeros."""
        shape = (*x.shape[:-1], weights.shape[1])
        return Node(RaggedMatmul("rows"), [x, weights, self._count, self._order], shape, x.dtype)

    def weight_gradient(self, left: Node, right: Node) -> Node:
        """Return the sum of the outer products of the rows in use of two arrays of (*rows, columns)."""
        operands = [swap_axes(self._packed(left)), self._packed(right), self._count]
        return Node(RaggedMatmul("terms"), operands, (left.shape[-1], right.shape[-1]), left.dtype)
