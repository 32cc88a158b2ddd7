"""Lets the backward pass recompute an activation that is a cheap function of values which it keeps anyway.

An activation function's gradient needs its input, and the next layer's weight gradient needs its output. Only the input
has to stay in memory. Matmuls, convolutions and reductions are never repeated.
"""

from dataclasses import replace
from typing import NamedTuple

from gradkiln.compiler.compilation import Compilation
from gradkiln.compiler.passes.materialize import choose_materialized
from gradkiln.compiler.passes.stages import is_frozen
from gradkiln.graph.graph import Graph, is_state
from gradkiln.graph.node import Node, ancestors
from gradkiln.graph.recurrence import Scopes

# A smaller activation is not worth a kernel launch, and may well still be in a cache when it is needed.
_MIN_BYTES = 1 << 20
# This many instructions for each element admit an activation function and dropout together.
_MAX_WORK = 80
# As multiples of the activation's size, these bound what recomputing loads, and what it keeps that was not kept before.
_MAX_LOADED, _MAX_NEWLY_KEPT = 2.5, 1 / 8


class _Recipe(NamedTuple):
    """The cost of computing a value from stored ones, its leaves."""

    work: float
    leaves: frozenset[Node]


def recompute(c: Compilation) -> Graph | None:
    nodes = c.graph.nodes()
    if c.has_loops or not any(node.origin.backward and node.typical_nbytes >= _MIN_BYTES for node in nodes):
        return None
    stored = choose_materialized(nodes, Scopes(), c.backend.library.max_arguments)
    dropped, leaves = _choose_dropped(c.graph, nodes, stored)
    if not dropped:
        return None
    repeated = set(ancestors(dropped, lambda node: node not in leaves))
    for node in nodes:  # Where the backward pass inlines a forward value, that must not load a dropped one either.
        if not node.origin.backward and node not in stored and not repeated.isdisjoint(node.inputs):
            repeated.add(node)
    return _with_clones(c, nodes, repeated)


def _choose_dropped(graph: Graph, nodes: list[Node], stored: set[Node]) -> tuple[list[Node], set[Node]]:
    """Return the activations to recompute, and the stored values at which recomputing stops."""
    operands = {x for node in nodes if node.origin.backward for x in node.inputs if not x.origin.backward}
    inlined = ancestors(operands, lambda node: node not in stored)
    kept = stored & operands.union(*(node.inputs for node in inlined))
    # A later phase would see the new value of such state.
    overwritten = {state for phase in graph.phases[:-1] for state in phase.writes}
    frozen, recipes, dropped, leaves = set(graph.frozen), dict[Node, _Recipe](), [], set[Node]()

    def is_cheap(node: Node, recipe: _Recipe) -> bool:
        loaded = sum(leaf.typical_nbytes for leaf in recipe.leaves) / node.typical_nbytes
        # State is in memory anyway. But if the graph saves, its caller may overwrite an input after the forward phase.
        added = (x for x in recipe.leaves if x not in kept and (graph.saves or not is_state(x)))
        new = sum(x.typical_nbytes for x in added) / node.typical_nbytes
        return loaded <= _MAX_LOADED and new <= _MAX_NEWLY_KEPT and overwritten.isdisjoint(recipe.leaves)

    for node in nodes:
        if is_frozen(node, frozen):
            frozen.add(node)
        if not (node.op.is_materialized or node.origin.backward):
            parts = {x: (recipes[x], node.op.reads(node, number)) for number, x in enumerate(node.inputs)}.values()
            work = node.op.work(node) + sum(part.work * times for part, times in parts)
            recipes[node] = recipe = _Recipe(work, frozenset().union(*(part.leaves for part, _ in parts)))
            is_candidate = node.typical_nbytes >= _MIN_BYTES and work <= _MAX_WORK and node not in frozen
            if node not in stored or (is_candidate and node not in kept):
                continue
            if is_candidate and is_cheap(node, recipe):
                dropped.append(node)
                continue
        recipes[node] = _Recipe(0, frozenset([node]))
        leaves.add(node)
    return dropped, leaves


def _with_clones(c: Compilation, nodes: list[Node], repeated: set[Node]) -> Graph:
    """Give the backward pass its own clones of the `repeated` nodes. Each comes just before its first reader."""
    new: dict[Node, Node] = {}
    clones: dict[Node, Node] = {}
    for node in nodes:
        if not node.origin.backward:
            new[node] = node.with_inputs([new[x] for x in node.inputs]) if node.inputs else node
            continue
        for x in ancestors(node.inputs, lambda x: x in repeated and x not in clones):
            inputs = [clones.get(operand) or new[operand] for operand in x.inputs]
            clones[x] = Node(x.op, inputs, x.shape, x.dtype, x.order, replace(x.origin, backward=True))
        new[node] = node.with_inputs([clones.get(x) or new[x] for x in node.inputs]) if node.inputs else node
    c.recomputed = set(clones.values())
    return c.graph.with_roots(new.__getitem__)
