"""Decides which values are materialized (computed once, in a kernel) and which each reader recomputes."""

import math
from typing import NamedTuple

from gradkiln.graph.node import Node, users_of
from gradkiln.graph.recurrence import Scopes, step_operator
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.loops.builder import MAX_UNROLLED_STEPS
from gradkiln.ops.elementwise import Pointwise
from gradkiln.sizes.dims import typical

# Storing a vector and loading it again costs about as much as this many instructions.
_STORE_COST = 24
# These bounds on a recomputed expression keep compile time linear in the size of the graph.
_MAX_NODES = 64
_MAX_LEAVES = 16
# A cheap value, such as a mask, is recomputed if it exceeds both this size and this multiple of the bytes it loads.
_MIN_LARGE_BYTES, _MIN_EXPANSION = 1 << 18, 8
# A value that loads less than this multiple of its own size reads about one array, so storing it saves no loads.
_MAX_SINGLE_LOAD_RATIO = 1.5


class _Expression(NamedTuple):
    """The cost of reading a value: its instructions, its nodes, and its leaves (the stored values that it loads)."""

    work: float
    nodes: int
    leaves: frozenset[Node]


def choose_materialized(nodes: list[Node], scopes: Scopes, max_arguments: int) -> set[Node]:
    users = users_of(nodes)
    reads = _reads_of_each_element(nodes, users, scopes)
    materialized: set[Node] = set()
    expressions: dict[Node, _Expression] = {}
    # An epilogue is an unbranched chain of element-wise nodes after a `KernelOp`. Only its last value is stored.
    epilogues: set[Node] = set()

    def store(node: Node) -> None:
        materialized.add(node)
        expressions[node] = _Expression(0, 1, frozenset([node]))

    for node in nodes:
        if sum(len(expressions[x].leaves) for x in node.inputs) >= max_arguments and node.op.computes:
            for operand in node.inputs:
                if len(expressions[operand].leaves) > 1:
                    store(operand)
        expression = _expression_of(node, expressions)
        if isinstance(node.op, KernelOp):
            if node.op.takes_epilogue:
                epilogues.add(node)
        elif any(x in epilogues and _sole_elementwise_user(x, users) is node for x in node.inputs):
            epilogues.add(node)
        ends_epilogue = node in epilogues and expression.work > 0 and _sole_elementwise_user(node, users) is None

        if (
            node.op.is_materialized
            or ends_epilogue
            or not _worth_recomputing(node, expression, reads[node], users[node])
        ):
            store(node)
        else:
            expressions[node] = expression
    return materialized


def _expression_of(node: Node, expressions: dict[Node, _Expression]) -> _Expression:
    work, count, leaves = 0.0, 1, frozenset[Node]()
    for x, number in {x: number for number, x in enumerate(node.inputs)}.items():
        part, times = expressions[x], node.op.reads(node, number)
        work, count = work + part.work * times, count + part.nodes * min(int(times), MAX_UNROLLED_STEPS)
        leaves = leaves | part.leaves if leaves else part.leaves
    return _Expression(node.op.work(node) + work, count, leaves)


def _sole_elementwise_user(node: Node, users: dict[Node, list[Node]]) -> Node | None:
    """Return the node's only user, if it is element-wise. A view counts only if it leads to arithmetic."""
    if len(users[node]) != 1:
        return None
    (user,) = users[node]
    is_elementwise = isinstance(user.op, Pointwise) or user.op.axis_map(user, user.inputs.index(node)) is not None
    reaches_arithmetic = not user.op.is_view or (is_elementwise and _sole_elementwise_user(user, users) is not None)
    return user if is_elementwise and reaches_arithmetic and user.size == node.size else None


def _reads_of_each_element(nodes: list[Node], users: dict[Node, list[Node]], scopes: Scopes) -> dict[Node, float]:
    """Count how often each element of each node is read. Views are never stored, so the count passes through them."""
    reads: dict[Node, float] = {}
    for node in reversed(nodes):
        total, size = 0.0, max(node.typical_size, 1)
        for user in users[node]:
            if not _shares_reads(user, node, users[node]):
                times = (reads[user] if user.op.is_view else 1) * user.op.reads(user, user.inputs.index(node))
                loops = scopes.of(user) and scopes.of(user) - scopes.of(node)
                steps = math.prod(typical(step_operator(step).count) for step in loops) if loops else 1
                total += times * user.typical_size * steps / size
        reads[node] = total
    return reads


def _shares_reads(user: Node, node: Node, users: list[Node]) -> bool:
    """Return whether `user` will probably be the companion of another of the node's users, which reads it for both."""
    if not isinstance(user.op, KernelOp) or user.inputs[0] is not node:
        return False
    return any(x.inputs[0] is node and user.op.can_accompany(user, x) for x in users)


def _worth_recomputing(node: Node, expression: _Expression, reads: float, users: list[Node]) -> bool:
    if expression.nodes > _MAX_NODES or len(expression.leaves) > _MAX_LEAVES:
        return False
    if node.op.is_view or reads <= 1:
        return True
    loaded = sum(min(leaf.typical_nbytes, node.typical_size * leaf.dtype.itemsize) for leaf in expression.leaves)
    if expression.work <= _STORE_COST and node.typical_nbytes > max(_MIN_LARGE_BYTES, _MIN_EXPANSION * loaded):
        return True
    if expression.work * (reads - 1) > _STORE_COST:
        return False
    if loaded < _MAX_SINGLE_LOAD_RATIO * node.typical_nbytes:
        return True
    # Recomputing from several arrays in the backward pass would keep them all alive until then.
    read_in_backward = any(user.origin.backward != node.origin.backward for user in users)
    return not read_in_backward and loaded * (reads - 1) < node.typical_nbytes * (1 + reads)
