"""Differentiates a loop. The gradient is a second loop over the same steps in the opposite direction."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence

from gradkiln.graph import recurrence
from gradkiln.graph.node import Node, ancestors, substitute
from gradkiln.graph.recurrence import Carried, Final, Loop, LoopStep, Result, Stacked, stacked
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import Pointwise
from gradkiln.ops.normalization import BatchNorm
from gradkiln.ops.scan import At, RowAxes, at_step, zero_where_not_run
from gradkiln.ops.views import Identity

# A seed is a node and its gradient. `Propagate` backpropagates seeds through the given nodes and returns all gradients.
Seeds = Iterable[tuple[Node, Node]]
Propagate = Callable[[Seeds, Sequence[Node]], dict[Node, Node]]

# An operator of at most this many instructions is cheaper to recompute in the backward loop than to save for it.
_MAX_RECOMPUTED_WORK = 2


def loop_gradient(
    loop: Loop, upstreams: Mapping[Node, Node], affected: Container[Node], propagate: Propagate
) -> list[tuple[Node, Node]]:
    """Return the gradient terms of the values that a loop reads, given the gradients of its results."""
    body = loop.body()
    rows = RowAxes(loop.step, body)
    back = Node(LoopStep(loop.count, not loop.reverse), loop.step.inputs, (), loop.step.dtype)

    def zeros(like: Node) -> Node:
        return fill(0, like.shape, like.dtype)

    def is_entry(node: Node) -> bool:
        """Return whether a value enters the step through this node, from a scanned input or the previous step."""
        return isinstance(node.op, At | Carried) and node.inputs[1] is loop.step

    # The backward loop carries the gradient of each state, starting from that of its final value.
    seeds, d_finals = [], {state: zeros(state) for state in loop.live_states(affected.__contains__)}
    for result, dy in upstreams.items():
        value = result.inputs[0]
        if isinstance(result.op, Final):
            d_finals[value] = dy
        else:
            seeds.append((value, at_step(dy, back, rows.axes.get(value)) if isinstance(result.op, Stacked) else dy))
    states = {state: recurrence.carried(dy, back, rows.axes.get(state)) for state, dy in d_finals.items()}
    seeds += [(loop.states[state], dy) for state, dy in states.items()]
    sums = propagate(seeds, [node for node in body if not is_entry(node)])

    # These gradients leave the step: towards an earlier step, a scanned input or a loop-invariant value.
    leaving = {node: dy for node, dy in sums.items() if is_entry(node) or node not in loop}
    roots = _use_saved(loop, back, [*(leaving.get(state) or zeros(state) for state in states), *leaving.values()])
    back_rows = RowAxes(back)
    if back.inputs:  # In a ragged loop, rows that are not running must add nothing to a sum over rows.
        kept = {back, *states.values()}
        inside = ancestors(roots, lambda node: back in loop.scopes.of(node) and node not in kept)
        for state in states.values():
            back_rows.add(state)
        roots = substitute(roots, inside, lambda node, _: back_rows.guarded(node))

    nexts = {
        state: value if back_rows.axes.get(value) == back_rows.axes.get(state) else back_rows.masked(value)
        for state, value in zip(states.values(), roots, strict=False)
    }
    rewritten = zip(leaving, roots[len(states) :], strict=True)
    leaving = {x: dy if x in loop else back_rows.masked(dy) for x, dy in rewritten}
    end = recurrence.end_of(back, nexts)
    terms = [(x.inputs[0], recurrence.final(dy, end)) for x, dy in states.items() if x in sums or back.inputs]
    for node, dy in leaving.items():
        if node not in loop:
            terms.append((node, recurrence.total(dy, end)))
        elif isinstance(node.op, At):
            terms.append((node.inputs[0], zero_where_not_run(stacked(dy, end), back, back_rows.axes.get(dy))))
    return terms


def _use_saved(loop: Loop, back: Node, roots: Sequence[Node]) -> list[Node]:
    """Return the roots, with each forward value read from its saved stack, or recomputed where that is cheaper."""

    def is_forward(node: Node) -> bool:
        return (node.inputs[1] if isinstance(node.op, Result) else node).serial < back.serial

    backward_nodes = ancestors(roots, lambda node: node in loop and not is_forward(node))
    wanted = {x for x in (*roots, *(x for node in backward_nodes for x in node.inputs)) if x in loop and is_forward(x)}
    body = loop.body(wanted)
    for node in reversed(body):
        # Save a view's operands instead of the view, unless they take more memory.
        if node in wanted and node.op.is_view and sum(x.typical_nbytes for x in node.inputs) <= node.typical_nbytes:
            wanted.update(operand for operand in node.inputs if operand in loop)
    rows, next_states = RowAxes(loop.step, body), set(loop.states.values())
    new = {loop.step: back}

    for node in body:
        if node is loop.step or loop.scopes.innermost(node) is not loop.step:
            continue
        is_free = node.op.is_view or isinstance(node.op, Identity)
        is_cheap = isinstance(node.op, Pointwise | BatchNorm) and node.op.work(node) <= _MAX_RECOMPUTED_WORK
        can_recompute = (is_free or is_cheap) and all(x in new or x not in loop for x in node.inputs)
        # The next value of a state is saved anyway, so it is not recomputed.
        if can_recompute and (node not in next_states or node.op.is_view):
            new[node] = node.with_inputs([new.get(x, x) for x in node.inputs])
        elif node in wanted or node in next_states or node in loop.states:
            new[node] = at_step(stacked(node, loop.end), back, rows.axes.get(node))
    return substitute(roots, backward_nodes, known=new)
