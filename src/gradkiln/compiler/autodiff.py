"""Reverse-mode differentiation. Gradients are ordinary nodes, so they can be differentiated again."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from gradkiln._dtypes import is_float
from gradkiln.compiler.loop_gradient import Seeds, loop_gradient
from gradkiln.graph.node import Node, Origin, ancestors, attributed_to
from gradkiln.graph.recurrence import End, Loop, Result, Scopes, states_of
from gradkiln.ops.concatenation import MAX_PARTS, concatenate_if_disjoint
from gradkiln.ops.elementwise import add
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import Embed
from gradkiln.sizes.dims import is_one, same_shape


def gradients(
    upstreams: Sequence[tuple[Node, Node]],
    targets: Sequence[Node],
    *,
    differentiable: bool = False,
    within: Callable[[Node], bool] | None = None,
    hooks: Mapping[Node, Callable[[Node], Node]] | None = None,
) -> list[Node | None]:
    """Return each target's gradient, or None, given `upstreams`: pairs of an output and that output's gradient.

    Gradients reach the nodes that are not `within`, but do not pass through them. A node's hook replaces its gradient.
    """
    nodes, scopes = ancestors((output for output, _ in upstreams), within), Scopes()
    affected = affected_by(nodes, set(targets))
    found = _propagate(affected, scopes, differentiable, hooks or {}, upstreams, nodes)
    return [found.get(target) for target in targets]


def _propagate(
    affected: set[Node],
    scopes: Scopes,
    differentiable: bool,
    hooks: Mapping[Node, Callable[[Node], Node]],
    seeds: Seeds,
    nodes: Sequence[Node],
) -> dict[Node, Node]:
    sums: dict[Node, _Sum] = defaultdict(_Sum)
    # For the `End` of each loop, the gradients of the loop's results.
    result_gradients: dict[Node, dict[Node, Node]] = defaultdict(dict)

    def collect(terms: Iterable[tuple[Node, Node | None]]) -> None:
        for node, term in terms:
            if term is not None and node in affected:
                if not same_shape(term.shape, node.shape):  # `Expand` leaves this sum to autodiff.
                    term = reduce("sum", term, [axis for axis, size in enumerate(node.shape) if is_one(size)])
                assert (term.shape, term.dtype) == (node.shape, node.dtype)
                sums[node].add(term)

    collect(seeds)
    for node in reversed(nodes):
        if node in hooks and node in sums:
            with attributed_to(Origin(node.origin.layer, backward=True)):
                collect([(node, hooks[node](sums.pop(node).total()))])
        if node in result_gradients:
            with attributed_to(Origin(node.origin.layer, backward=True)):
                loop = Loop(node, list(result_gradients[node]), scopes)
                propagate = functools.partial(_propagate, affected, scopes, differentiable, hooks)
                collect(loop_gradient(loop, result_gradients[node], affected, propagate))
        elif node in sums and any(operand in affected for operand in node.inputs):
            if isinstance(node.op, Result):
                result_gradients[node.inputs[1]][node] = sums[node].total()
                continue
            with attributed_to(Origin(node.origin.layer, backward=True)):
                rule = node.op.differentiable_gradient if differentiable else node.op.gradient
                collect(zip(node.inputs, rule(node, sums[node].total()), strict=True))
    return {node: each.total() for node, each in sums.items()}


class _Sum:
    """Adds up a node's gradient. Zero-padded terms, from slices, are collected so that they can be concatenated."""

    def __init__(self) -> None:
        self._total: Node | None = None
        self._padded: list[Node] = []

    def add(self, term: Node) -> None:
        if isinstance(term.op, Embed):
            self._padded.append(term)
        else:
            self._total = term if self._total is None else add(self._total, term)

    def total(self) -> Node:
        if self._padded:
            with attributed_to(self._padded[-1].origin):
                joined = concatenate_if_disjoint(self._padded) if len(self._padded) > MAX_PARTS else None
                terms = ([joined] if joined else self._padded) + ([self._total] if self._total else [])
                self._total, self._padded = functools.reduce(add, terms), []
        assert self._total is not None
        return self._total


def affected_by(nodes: Sequence[Node], targets: set[Node]) -> set[Node]:
    """Return the float nodes that depend on a target, directly or through an earlier step of a loop."""
    states = [pair for node in nodes if isinstance(node.op, End) for pair in states_of(node).items()]
    affected: set[Node] = set()
    while targets:
        affected.update(target for target in targets if is_float(target.dtype))
        for node in nodes:
            if is_float(node.dtype) and any(operand in affected for operand in node.inputs):
                affected.add(node)
        targets = {state for state, value in states if value in affected} - affected
    return affected
