"""Matmuls over all steps of a ragged loop, with the running rows packed at the front as in a packed sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from gradkiln._dtypes import int64
from gradkiln.graph.node import Node, Operator, Reader
from gradkiln.graph.recurrence import step_operator
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value, index_value, select
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.indexing import Scatter
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.ordering import cumsum
from gradkiln.ops.reduction import reduce
from gradkiln.ops.scan import steps_per_element
from gradkiln.ops.views import copy, reshape, swap_axes


@dataclass(frozen=True)
class PickRows(Operator):
    """Permutes rows: row `i` is row `picks[i]` of a matrix if `i` is below a count, and zero otherwise."""

    is_view = True
    uses_position = True
    inherits_layout = False

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        matrix, picks, count = operands
        row = picks(at[:1]).as_index(0, node.shape[0] - 1)
        return select(index_value(at[0]) < count(()), matrix((row, at[1])), 0)

    def reads(self, node: Node, operand: int) -> float:
        return node.inputs[operand].typical_size / node.typical_size


@dataclass(frozen=True)
class RaggedMatmul(Matmul):
    """A matmul whose third operand is a run-time bound: on M if `counts` is "rows", and on K if it is "terms"."""

    counts: Literal["rows", "terms"]


class PackedRows:
    """A permutation of the (step, row) pairs of a loop that puts the running ones first."""

    def __init__(self, step: Node, batch: int, rows: int | None) -> None:
        shape = (step_operator(step).count, batch)
        running = reshape(ew.less(iota(shape, 0), steps_per_element(step, (batch,), rows)), (-1,))
        numbers, up_to_here = iota(running.shape, 0), cumsum(ew.cast(running, int64), 0)
        self._count = copy(reshape(reduce("sum", ew.cast(running, int64), [0]), ()))
        self._targets = copy(ew.where(running, ew.sub(up_to_here, 1), ew.add(self._count, ew.sub(numbers, up_to_here))))
        self._sources = Node(Scatter(0), [numbers, self._targets], numbers.shape, int64)

    def _packed(self, stack: Node) -> Node:
        matrix = reshape(stack, (-1, stack.shape[2]))
        return Node(PickRows(), [matrix, self._sources, self._count], matrix.shape, matrix.dtype)

    def matmul(self, stack: Node, weights: Node) -> Node:
        """Multiply (steps, batch, depth) by (depth, columns). Rows that are not running are undefined."""
        shape = (self._targets.size, weights.shape[1])
        product = Node(RaggedMatmul("rows"), [self._packed(stack), weights, self._count], shape, stack.dtype)
        spread = Node(PickRows(), [product, self._targets, fill(shape[0], (), int64)], shape, stack.dtype)
        return reshape(spread, (*stack.shape[:2], shape[1]))

    def weight_gradient(self, left: Node, right: Node) -> Node:
        """Return the sum of the outer products of the running rows of two stacks."""
        operands = [swap_axes(self._packed(left)), self._packed(right), self._count]
        return Node(RaggedMatmul("terms"), operands, (left.shape[2], right.shape[2]), left.dtype)
