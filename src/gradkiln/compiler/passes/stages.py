"""Splits a run into stages, and copies the values that outlive a stage. No kernel spans two stages.

The first stage computes derived values (packed or folded weights), and runs only when their sources change. Checks run
next, and all writes to state come after them. Phase `n` of the graph is stage `FIRST_PHASE + n`.
"""

from collections.abc import Container
from dataclasses import replace

from gradkiln._dtypes import int64
from gradkiln.graph.graph import Graph, Input, Phase, is_state
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops.elementwise import cast
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.indexing import Gather
from gradkiln.ops.views import Copy, copy

DERIVED, CHECKS, FIRST_PHASE = range(3)


def is_frozen(node: Node, frozen: Container[Node]) -> bool:
    """Return whether a node depends only on `frozen` nodes, and so is cached. Contractions and host calls never are."""
    if isinstance(node.op, Input):
        return node in frozen
    if not all(map(frozen.__contains__, node.inputs)):
        return False
    return node.op.computes and not (node.op.flops(node) or isinstance(node.op, HostCall) or node.uses_sizes)


def save_state(graph: Graph) -> Graph:
    """Copy state that the first phase overwrites, where a later phase still needs the old value.

    If the graph saves, its caller may overwrite state too. So the rows that were looked up in a table are copied.
    """
    needed = set(ancestors(root for phase in graph.phases[1:] for root in phase.roots))
    copies = {state: copy(state, state.order) for state in graph.phases[0].writes if state in needed}
    lookups = set(filter(_is_lookup, needed)) if graph.saves else set()

    def rule(node: Node, original: Node) -> Node:
        node = node.with_inputs([copies.get(x, x) for x in node.inputs])
        return copy(node, node.order) if original in lookups else node

    return graph.rewrite(rule) if copies or lookups else graph


def _is_lookup(node: Node) -> bool:
    if not isinstance(node.op, Gather) or node.origin.backward or node.typical_size >= node.inputs[0].typical_size:
        return False
    return any(map(is_state, ancestors(node.inputs[:1], lambda x: x.op.is_view or is_state(x))))


def copy_host_operands(graph: Graph) -> Graph:
    """Put the operands of host calls in memory, since Python cannot recompute them as a kernel does."""

    def in_memory(x: Node) -> Node:
        # Unlike `copy`, this gives the node the call's origin, so that it is computed in the call's phase.
        return x if x.op.is_materialized else Node(Copy(x.order), [x], x.shape, x.dtype, x.order)

    def rule(node: Node, _: Node) -> Node:
        return node.with_inputs(list(map(in_memory, node.inputs))) if isinstance(node.op, HostCall) else node

    return graph.rewrite(rule)


def copy_results(graph: Graph) -> Graph:
    """Give each result a node of its own: row-major for an output, and in the state's layout for a write."""
    phases = [
        Phase([copy(x) for x in phase.outputs], {state: copy(x, state.order) for state, x in phase.writes.items()})
        for phase in graph.phases
    ]
    # The CPU's native runner reads `failed` as a whole word.
    checks = [replace(x, failed=copy(cast(x.failed, int64)), culprit=copy(x.culprit)) for x in graph.checks]
    return replace(graph, phases=phases, checks=checks)


def assign_stages(graph: Graph) -> dict[Node, int]:
    stages: dict[Node, int] = {}
    for number, phase in reversed(list(enumerate(graph.phases))):
        stages.update(dict.fromkeys(ancestors(phase.roots), FIRST_PHASE + number))
    stages.update(dict.fromkeys(ancestors(graph.check_roots), CHECKS))

    roots, frozen = set(graph.roots), set(graph.frozen)
    for node in graph.nodes():
        if node in roots:
            continue
        if is_frozen(node, frozen):
            frozen.add(node)
            stages[node] = DERIVED
        elif graph.saves and is_state(node) and node not in graph.phases[0].writes:
            continue  # Such state, an upstream gradient for example, may not exist before the phase that needs it.
        elif node.op.computes and not node.origin.backward:
            # Forward work that only the gradient uses, such as max pooling's indices, is cheapest in the forward phase.
            stages[node] = min(stages[node], max([FIRST_PHASE, *(stages[x] for x in node.inputs)]))
    return stages
