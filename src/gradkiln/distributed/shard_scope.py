"""Turns the sizes of a trace on the global batch into those of one shard's program.

Python sees the global batch, so it branches as it would on one device. The batch's size is a symbol, and every axis
whose size has that symbol is a batch axis. In the program the symbol stands for the shard's rows, except in the floats
that the function computes from it. Those take a second symbol, the size of the global batch.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from gradkiln._dtypes import Shape
from gradkiln.graph.graph import Graph, Phase
from gradkiln.graph.node import Node, Operator, ancestors, attributed_to
from gradkiln.graph.recurrence import Carried
from gradkiln.ops.constants import SizeValue, fill
from gradkiln.ops.reduction import Reduce, reduce
from gradkiln.ops.scan import At
from gradkiln.sizes.dims import is_dynamic, is_one
from gradkiln.sizes.evaluation import with_numbers
from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.size import substituted
from gradkiln.sizes.symbolic import Symbolic, shown_as, traced_value


@dataclass(frozen=True)
class ShardSizes:
    """A shard has `rows` of the global batch's `total`, and is one of `count` shards that are not empty."""

    rows: int
    total: int
    count: int


class ShardScope(SizeScope):
    """The symbols of a shard's program. Those of the trace keep their names, and come first.

    Unless `batch_varies`, the program is only for these `sizes`. `shards` counts the devices of all ranks.
    """

    def __init__(self, traced: SizeScope, sizes: ShardSizes, shards: int, *, batch_varies: bool) -> None:
        super().__init__()
        assert traced.batch is not None
        self.traced, self._batch, self.fixed_sizes = traced, traced.batch, None if batch_varies else sizes
        self.rows, self.total, self.count = sizes.rows, sizes.total, sizes.count
        if batch_varies or len(traced.symbols) > 1:
            for name, symbol in traced.symbols.items():
                if name == self._batch:
                    self.symbol(sizes.rows, -(-symbol.typical // shards))
                else:
                    self.symbol(symbol.value, symbol.typical)
        if batch_varies:
            self.rows = self.symbols[self._batch]
            self.total = self.symbol(sizes.total, traced.symbols[self._batch].typical)
            self.count = self.symbol(sizes.count, shards)

    def take_ranges(self) -> None:
        """Copy the bounds that the trace's guards have set. Those on the global batch do not hold for a shard."""
        self.ranges |= {name: bounds for name, bounds in self.traced.ranges.items() if name != self._batch}
        self.revision += 1

    def in_shard(self, number: Any) -> Any:
        """Return a number of the trace, with the batch's size as the shard's rows."""
        return self._with_batch(number, self.rows)

    def in_global_batch(self, number: Any) -> Any:
        return self._with_batch(number, self.total)

    def _with_batch(self, number: Any, size: int) -> Any:
        is_traced = isinstance(number, Symbolic) and number.scope is self.traced
        return substituted(number, self.symbols | {self._batch: size}) if is_traced else number

    def values(self, traced_values: Sequence[int], sizes: ShardSizes) -> tuple[int, ...]:
        """Return the symbols' values for a run, given those of the trace's symbols."""
        if not self.symbols:
            return ()
        pairs = zip(self.traced.symbols, traced_values, strict=True)
        values = [sizes.rows if name == self._batch else value for name, value in pairs]
        return (*values,) if self.fixed_sizes else (*values, sizes.total, sizes.count)

    def batch_axes(self, shape: Shape) -> list[int]:
        return [axis for axis, size in enumerate(shape) if self.traced.has_batch(size)]

    def translate(self, graph: Graph, inputs: Sequence[Node]) -> tuple[Graph, dict[Node, Node]]:
        """Return a traced graph in terms of these symbols, and the copy of each of its nodes and of `inputs`."""
        self.take_ranges()
        copies: dict[Node, Node] = {}
        operators: dict[int, Operator] = {}  # Nodes that share an operator must go on sharing it.
        for node in ancestors([*graph.roots, *inputs, *(state for phase in graph.phases for state in phase.writes)]):
            if id(node.op) not in operators:
                operators[id(node.op)] = with_numbers(node.op, self.in_shard)
            operands, shape = [copies[x] for x in node.inputs], with_numbers(node.shape, self.in_shard)
            copies[node] = _rebuilt(node, operators[id(node.op)], operands, shape)
        graph = graph.with_roots(copies.__getitem__)
        phases = [Phase(x.outputs, {copies[state]: value for state, value in x.writes.items()}) for x in graph.phases]
        if self.symbols:
            return replace(graph, phases=phases, scope=self), copies
        checks = [replace(check, make_error=partial(_with_traced_sizes, check.make_error)) for check in graph.checks]
        return replace(graph, phases=phases, checks=checks, scope=None), copies


def _rebuilt(node: Node, op: Operator, operands: list[Node], shape: Shape) -> Node:
    if not operands and op is node.op and shape is node.shape:
        return node
    # Where a shard has one row, some nodes take the form that tracing gives them for a constant 1.
    if isinstance(op, Carried | At) and all(is_one(lengths.size) for lengths in operands[1].inputs):
        op = replace(op, rows=None)
    with attributed_to(node.origin):
        if isinstance(op, SizeValue) and not is_dynamic(op.value):
            return fill(op.value, shape, node.dtype)
        if isinstance(op, Reduce):
            return reduce(op.kind, operands[0], op.axes)
    return Node(op, operands, shape, node.dtype, node.order, node.origin)


def _with_traced_sizes(make_error: Any, culprit: int) -> Exception:
    with shown_as(traced_value):
        error: Exception = make_error(culprit)
    return error
