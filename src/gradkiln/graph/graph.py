"""A whole computation: its inputs and outputs, the state that it writes, and the checks that it makes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from gradkiln._dtypes import DType, Shape
from gradkiln.graph.node import Node, Operator, Order, ancestors, substitute
from gradkiln.sizes.scope import SizeScope

Role: TypeAlias = Literal["parameter", "buffer", "gradient", "optimizer", "tensor"]


@dataclass(frozen=True, eq=False)
class Input(Operator):
    """An input of the graph. With a `role` it is state that outlives a run; without one, each run passes it in."""

    role: Role | None = None

    is_materialized = True

    def order(self, node: Node) -> Order | None:
        return node.order


def input_node(shape: Shape, dtype: DType, op: Input | None = None, order: Order | None = None) -> Node:
    return Node(op or Input(), (), shape, dtype, order)


def is_state(node: Node) -> bool:
    return isinstance(node.op, Input) and node.op.role is not None


@dataclass(frozen=True)
class Check:
    """If the scalar `failed` is true, a run raises `make_error(culprit)` before it writes any state."""

    failed: Node
    culprit: Node
    make_error: Callable[[int], Exception]


@dataclass
class Phase:
    """The work of one call. `writes` maps each state input to its new value."""

    outputs: list[Node] = field(default_factory=list)
    writes: dict[Node, Node] = field(default_factory=dict)

    @property
    def roots(self) -> list[Node]:
        return [*self.outputs, *self.writes.values()]


@dataclass
class Graph:
    """A sequence of phases. They run in order, in separate calls, and each may use values of earlier ones."""

    phases: list[Phase]
    checks: list[Check] = field(default_factory=list)
    # If false, each operator gets a kernel of its own.
    fused: bool = True
    # The state inputs that seldom change. Values computed from them alone, such as packed weights, are cached.
    frozen: frozenset[Node] = frozenset()
    # If true, the values that one phase leaves for a later one are kept outside the arena, and are never overwritten.
    # Other runs can then come between the phases, and a later phase can be repeated.
    saves: bool = False
    # The symbols of the graph's run-time sizes, if it has any.
    scope: SizeScope | None = None
    # The latest result of `nodes`, and the roots that it is for. Most passes ask several times.
    _listed: tuple[list[Node], list[Node]] | None = field(default=None, init=False, repr=False, compare=False)

    @property
    def check_roots(self) -> list[Node]:
        return [node for check in self.checks for node in (check.failed, check.culprit)]

    @property
    def roots(self) -> list[Node]:
        return self.check_roots + [node for phase in self.phases for node in phase.roots]

    def nodes(self) -> list[Node]:
        roots = self.roots
        if self._listed is None or self._listed[0] != roots:
            self._listed = roots, ancestors(roots)
        return self._listed[1].copy()

    def with_roots(self, new: Callable[[Node], Node]) -> Graph:
        """Return a graph with each root replaced by `new(root)`."""
        phases = [
            Phase([new(node) for node in phase.outputs], {state: new(node) for state, node in phase.writes.items()})
            for phase in self.phases
        ]
        checks = [replace(check, failed=new(check.failed), culprit=new(check.culprit)) for check in self.checks]
        return replace(self, phases=phases, checks=checks)

    def rewrite(self, rule: Callable[[Node, Node], Node]) -> Graph:
        """Return a graph with each node replaced by `rule(copy, original)`. The copy reads the replaced inputs."""
        roots, computed = self.roots, [node for node in self.nodes() if node.inputs or not isinstance(node.op, Input)]
        return self.with_roots(dict(zip(roots, substitute(roots, computed, rule), strict=True)).__getitem__)

    def __str__(self) -> str:
        return self.listing({})

    def names(self) -> dict[Node, str]:
        return {node: f"v{number}" for number, node in enumerate(self.nodes())}

    def listing(self, labels: Mapping[Node, str]) -> str:
        names = self.names()
        lines = []
        for node, name in names.items():
            arguments = labels.get(node) or ", ".join(names[x] for x in node.inputs) or node.op.literal
            layer = f"  # {node.origin.layer!r}" if node.origin.layer else ""
            lines.append(f"{name} = {node.op.name}({arguments})  {node.dtype}{list(node.shape)}{layer}")
        for phase in self.phases:
            lines += [f"{names.get(state, 'state')} <- {names[value]}" for state, value in phase.writes.items()]
            lines.append("return " + ", ".join(names[node] for node in phase.outputs))
        return "\n".join(lines)
