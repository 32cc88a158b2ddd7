"""Decides in which order each node's axes lie in memory. Convolutions ask for channels-last, and the rest follow."""

from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node, Order
from gradkiln.ops.elementwise import Pointwise
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.pooling import pooling_layout
from gradkiln.ops.views import Permute, Reshape, copy, keep


def assign_layouts(graph: Graph) -> Graph:
    wanted = _wanted_by_state(graph)

    def rule(node: Node, original: Node) -> Node:
        if isinstance(node.op, Reshape) and node.op.buries_innermost(node):
            # One strided copy is cheaper than every reader dividing in each lane.
            node = node.with_inputs([copy(node.inputs[0])])
        if order := pooling_layout(node):
            node = node.with_inputs([x if _lies_in(x, order) else with_own_layout(keep(x, order)) for x in node.inputs])
        return _laid_out(node, wanted.get(original)) if isinstance(node.op, Matmul) else with_own_layout(node)

    return graph.rewrite(rule)


def with_own_layout(node: Node) -> Node:
    return _laid_out(node, node.op.order(node))


def _laid_out(node: Node, order: Order | None) -> Node:
    node.order = None if order is None or _is_row_major(node, order) else order
    return node


def _lies_in(node: Node, order: Order) -> bool:
    return node.innermost == next((axis for axis in reversed(order) if node.shape[axis] != 1), None)


def _is_row_major(node: Node, order: Order) -> bool:
    """Row-major counts as no preference, so that it yields to channels-last."""
    long_axes = [axis for axis in order if node.shape[axis] != 1]
    return long_axes == sorted(long_axes)


def _wanted_by_state(graph: Graph) -> dict[Node, Order]:
    """A product can be made in either orientation, so a weight's gradient takes that of the weight."""
    wanted = {value: state.layout for phase in graph.phases for state, value in phase.writes.items()}
    for node in reversed(graph.nodes()):
        if node in wanted and isinstance(node.op, Pointwise):
            wanted.update(dict.fromkeys(node.inputs, wanted[node]))
        elif node in wanted and isinstance(node.op, Permute):
            wanted[node.inputs[0]] = tuple(node.op.axes[axis] for axis in wanted[node])
    return wanted
