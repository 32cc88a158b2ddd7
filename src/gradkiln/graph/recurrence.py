"""Loops in the graph. A loop's body is not a subgraph: it is whatever depends on the loop's `LoopStep` node.

So every pass sees into loops unchanged, and loop-invariant code is outside the loop by construction.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from gradkiln._dtypes import int64
from gradkiln.graph.graph import Graph, Input
from gradkiln.graph.node import Node, Operator, Order, ancestors, attributed_to, substitute


@dataclass(frozen=True, eq=False)
class Structural(Operator):
    """An operator that ties a loop together and computes nothing. It compares by identity, so it is never merged."""

    is_materialized = True
    computes = False


@dataclass(frozen=True, eq=False)
class LoopStep(Structural):
    """The loop's induction variable: the index of the current step.

    A *row* is one sequence of the batch. Given the rows' lengths as its operand, the loop is *ragged*: it runs to the
    longest length, and a row is *running* while the step is below its length. Values in other rows are undefined.
    """

    count: int
    reverse: bool

    name = "step"


@dataclass(frozen=True, eq=False)
class Carried(Structural):
    """Loop-carried state on entry to a step. The operands are its initial value and the `LoopStep`."""

    # In a ragged loop, the axis of rows (the batch axis). A row that is not running keeps its state.
    rows: int | None


class Closing(Structural):
    """An operator that closes the loop whose step is its first operand, and is itself outside that loop."""


class End(Closing):
    """The end of a loop. The operands are the step, then each state, then each state's next value."""


@dataclass(frozen=True)
class Result(Operator):
    """A value of the body as seen after the loop. The operands are that value and the loop's `End`."""

    is_materialized = True
    computes = False


class Final(Result):
    """A state after the last step."""


class Stacked(Result):
    """The values of all steps, stacked. They are undefined in the steps and rows that did not run."""

    def order(self, node: Node) -> Order | None:
        return with_steps_outermost(node.inputs[0].layout)


class Total(Result):
    """The sum over the steps."""


def with_steps_outermost(order: Order) -> Order:
    return (0, *(axis + 1 for axis in order))


def carried(first: Node, step: Node, rows: int | None) -> Node:
    return Node(Carried(rows), [first, step], first.shape, first.dtype)


def end_of(step: Node, states: Mapping[Node, Node]) -> Node:
    return Node(End(), [step, *states, *states.values()], (), int64)


def states_of(end: Node) -> dict[Node, Node]:
    count = len(end.inputs) // 2
    return dict(zip(end.inputs[1 : count + 1], end.inputs[count + 1 :], strict=True))


def step_operator(step: Node) -> LoopStep:
    assert isinstance(step.op, LoopStep)
    return step.op


def final(state: Node, end: Node) -> Node:
    return Node(Final(), [state, end], state.shape, state.dtype)


def stacked(value: Node, end: Node) -> Node:
    return Node(Stacked(), [value, end], (step_operator(end.inputs[0]).count, *value.shape), value.dtype)


def total(value: Node, end: Node) -> Node:
    return Node(Total(), [value, end], value.shape, value.dtype)


_OUTSIDE = frozenset[Node]()


class Scopes:
    """Finds the loops that enclose each node. A loop is identified by its step."""

    def __init__(self) -> None:
        self._steps: dict[Node, frozenset[Node]] = {}

    def of(self, node: Node) -> frozenset[Node]:
        steps = self._steps
        if (found := steps.get(node)) is not None:
            return found
        is_next = all(map(steps.__contains__, node.inputs))  # Most callers ask in topological order.
        for x in [node] if is_next else ancestors([node], lambda x: x not in steps):
            found = _OUTSIDE
            for operand in x.inputs:
                found = found | steps[operand] if found else steps[operand]
            if isinstance(x.op, LoopStep):
                found |= {x}
            elif isinstance(x.op, Closing):
                found -= {x.inputs[0]}
            elif isinstance(x.op, Result):
                found -= {x.inputs[1].inputs[0]}
            steps[x] = found
        return steps[node]

    def innermost(self, node: Node) -> Node | None:
        steps = self.of(node)
        return max(steps, key=lambda step: step.serial) if steps else None


@dataclass
class Loop:
    """One loop of a graph, and its `Result` nodes. `node in loop` says whether a node is in the body."""

    end: Node
    results: Sequence[Node]
    scopes: Scopes

    def __post_init__(self) -> None:
        self.step, self.states = self.end.inputs[0], states_of(self.end)
        self.count, self.reverse = step_operator(self.step).count, step_operator(self.step).reverse

    def __contains__(self, node: Node) -> bool:
        return self.step in self.scopes.of(node)

    @property
    def roots(self) -> list[Node]:
        return [*self.states, *self.states.values(), *(result.inputs[0] for result in self.results)]

    def body(self, roots: Iterable[Node] | None = None) -> list[Node]:
        return ancestors(self.roots if roots is None else roots, self.__contains__)

    def live_states(self, through: Callable[[Node], bool] = lambda node: True) -> dict[Node, Node]:
        """Return the states that some result depends on, by way of nodes that `through` accepts."""
        live: dict[Node, Node] = {}
        roots = [result.inputs[0] for result in self.results]
        while roots:
            reached = ancestors(roots, lambda node: node in self and (isinstance(node.op, End) or through(node)))
            found = {state: self.states[state] for state in reached if state in self.states and state not in live}
            live |= found
            roots = list(found.values())
        return live

    def rebuilt(
        self, rule: Callable[[Node, Node], Node], states: Mapping[Node, Node], results: Sequence[Node]
    ) -> list[Node]:
        """Rebuild the loop with `states`, rewrite its body by `rule`, and return the new nodes for `results`."""
        outside = ancestors(results, lambda node: node.serial > self.end.serial and node not in self)
        taken = [node.inputs[0] for node in outside if isinstance(node.op, Result) and node.inputs[1] is self.end]
        roots = [*states, *states.values(), *taken]
        # The step node is kept, so that its serial stays below those of the steps of inner loops.
        new = dict(zip(roots, substitute(roots, self.body(roots), rule, {self.step: self.step}), strict=True))
        new[self.end] = end_of(self.step, {new[state]: new[value] for state, value in states.items()})
        return substitute(results, outside, known=new)


def results_by_end(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    results = defaultdict(list)
    for node in nodes:
        if isinstance(node.op, Result):
            results[node.inputs[1]].append(node)
    return results


def rewrite_loops(graph: Graph, rule: Callable[[Loop], Sequence[Node]]) -> Graph:
    """Return a graph with the results of each loop replaced by `rule(loop)`. Inner loops come first."""
    nodes, scopes = graph.nodes(), Scopes()
    results, new = results_by_end(nodes), {node: node for node in nodes if isinstance(node.op, Input)}

    def copy(node: Node) -> Node:
        return node.with_inputs([new[operand] for operand in node.inputs])

    def visit(pending: Iterable[Node]) -> None:
        for node in pending:
            if node in new:
                continue
            taken = results.get(node, ())
            # Autodiff can add a result whose value is newer than the loop's end, so visit those values first.
            visit(ancestors([result.inputs[0] for result in taken], lambda x: x not in new))
            new[node] = copy(node)
            if taken:
                with attributed_to(node.origin):
                    new.update(zip(taken, rule(Loop(new[node], list(map(copy, taken)), scopes)), strict=True))

    if not results:
        return graph
    visit(nodes)
    return graph.with_roots(new.__getitem__)
