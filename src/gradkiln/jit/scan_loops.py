"""The two ways in which `gk.scan` runs a cell: recorded as a loop in a trace, or eagerly."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeAlias

from gradkiln._dtypes import highest, int64
from gradkiln._errors import UsageError
from gradkiln.graph.graph import Check
from gradkiln.graph.node import Node, ancestors, substitute
from gradkiln.graph.recurrence import LoopStep, Scopes, carried, end_of, final, stacked
from gradkiln.jit.guards.conditions import Guards
from gradkiln.jit.guards.observer import Observer
from gradkiln.ops import elementwise as ew
from gradkiln.ops.batch_split import split_as
from gradkiln.ops.reduction import reduce
from gradkiln.ops.scan import RowAxes, at_step, zero_where_not_run
from gradkiln.ops.views import distinct, reshape
from gradkiln.sizes.dims import is_one
from gradkiln.tensors.context import active, recording
from gradkiln.tensors.creation import arange, zeros, zeros_like
from gradkiln.tensors.functions import stack, where
from gradkiln.tensors.operands import compute_requires_grad
from gradkiln.tensors.tensor import Tensor, as_result

# A cell's new states and outputs, or a loop's last states and stacked outputs.
Results: TypeAlias = tuple[list[Tensor], list[Tensor]]
# A cell on flat lists of states and inputs.
Cell: TypeAlias = Callable[[Sequence[Tensor], Sequence[Tensor]], Results]


def _masked(cell: Cell, lengths: Tensor) -> Cell:
    """Return a cell that takes the step as its last input. Finished rows see zeros, keep their state and emit zeros."""

    def masked(states: Sequence[Tensor], inputs: Sequence[Tensor]) -> Results:
        *xs, step = inputs

        def while_running(value: Tensor, otherwise: Tensor | None = None) -> Tensor:
            running = (step < lengths).view(*lengths.shape, *[1] * (value.ndim - 1))
            return where(running, value, zeros_like(value) if otherwise is None else otherwise)

        new, ys = cell([state.clone() for state in states], list(map(while_running, xs)))
        return list(map(while_running, new, states)), list(map(while_running, ys))

    return masked


def run_step_by_step(
    cell: Cell, states: list[Tensor], xs: list[Tensor], lengths: Tensor | None, reverse: bool
) -> Results:
    """Call the cell once for each step, so that its values can be inspected outside a compiled function."""
    count, states, emitted = xs[0].shape[0], [state.clone() for state in states], []
    if not count:
        _, ys = cell([state.clone() for state in states], [zeros(x.shape[1:], dtype=x.dtype) for x in xs])
        return states, [zeros(0, *y.shape, dtype=y.dtype) for y in ys]
    if lengths is not None:
        cell, xs = _masked(cell, lengths), [*xs, arange(count)]
    for step in reversed(range(count)) if reverse else range(count):
        new, ys = cell(states, [x[step].clone() for x in xs])
        states = [state.clone() for state in new]
        emitted.append([y.clone() for y in ys])
    return states, [stack(column[::-1] if reverse else column) for column in zip(*emitted, strict=True)]


def record_loop(cell: Cell, states: list[Tensor], xs: list[Tensor], lengths: Tensor | None, reverse: bool) -> Results:
    """Record a loop that skips finished rows. If the cell may mix rows, trace it again with masks instead."""
    results = _record(cell, states, xs, lengths if lengths is None or lengths.numel() else None, reverse)
    if results is None:
        assert lengths is not None
        # The batch then counts as a single row, whose length is that of the longest sequence.
        with split_as(None):
            longest = lengths.max().view(1)
        results = _record(_masked(cell, lengths), states, [*xs, arange(xs[0].shape[0])], longest, reverse)
    assert results is not None
    return results


def _call_once(cell: Cell, arguments: Callable[[], Results]) -> Results:
    """Trace the cell once for all steps. Raise if it changes Python state that it reads, since steps would differ."""
    trace = active()

    def observed() -> tuple[Results, Guards]:
        observer = Observer(cell)
        with observer.observing(trace), recording(trace):
            results = cell(*arguments())
        return results, observer.finish(undo=False)

    results, guards = observed()
    changed = guards.consumed_iterator or guards.changed_scalar()
    if changed is None and guards.changed():
        # The cell may only have filled a cache, in which case a second call changes nothing.
        known_checks = len(trace.checks)
        changed = observed()[1].changed()
        del trace.checks[known_checks:]
    if changed:
        raise UsageError(
            f"the cell of a scan changes {changed}, which it also reads. A compiled cell runs in Python only once.\n"
            "Carry the value as a state, or pass one value for each step among the inputs."
        )
    return results


def _record(
    cell: Cell, states: list[Tensor], xs: list[Tensor], lengths: Tensor | None, reverse: bool
) -> Results | None:
    """Record the loop, or return None if the cell mixes rows of different lengths."""
    trace, count, scopes = active(), xs[0].shape[0], Scopes()
    limits = [] if lengths is None else [ew.clamp(lengths._as_node(trace), 0, count)]
    initial, sequences = ([x._as_node(trace) for x in group] for group in (states, xs))
    step = Node(LoopStep(count, reverse), limits, (), int64)
    # A batch of one row needs no row axis, since the loop ends when that row does.
    row_axis = 0 if limits and not is_one(limits[0].size) else None
    carries = [carried(first, step, row_axis) for first in initial]
    known_checks = len(trace.checks)

    def as_tensors(nodes: Sequence[Node], sources: Sequence[Tensor]) -> list[Tensor]:
        tensors = [as_result(trace, distinct(node)) for node in nodes]
        for tensor in tensors:
            tensor._has_grad_fn = tensor.is_floating_point() and compute_requires_grad(sources)
        return tensors

    with trace.inside([*trace.loops, step]):
        inputs = [at_step(x, step, row_axis) for x in sequences]
        new, emitted = _call_once(cell, lambda: (as_tensors(carries, [*states, *xs]), as_tensors(inputs, xs)))
        nexts, ys = ([x._as_node(trace) for x in group] for group in (new, emitted))
    checks, trace.checks[known_checks:] = trace.checks[known_checks:], []

    def inside(node: Node) -> bool:
        return step in scopes.of(node)

    body = ancestors([*carries, *nexts, *ys], inside)
    rows = RowAxes(step, body)
    if rows.mixing or any(rows.axes.get(x) for x in (*nexts, *ys)):
        return None

    # The cell's checks must ignore finished rows, and are then reduced over the steps.
    check_nodes = [node for check in checks for node in (check.failed, check.culprit)]
    known = {node: node for node in (step, *carries, *body)}
    guarded = iter(substitute(check_nodes, ancestors(check_nodes, inside), lambda node, _: rows.guarded(node), known))
    checks = [replace(check, failed=next(guarded), culprit=next(guarded)) for check in checks]
    end = end_of(step, {state: value for state, value in zip(carries, nexts, strict=True) if state.size})
    trace.checks += [_in_any_step(check, end) if inside(check.failed) else check for check in checks]

    sources = [*states, *xs, *new, *emitted]
    return (
        as_tensors([final(state, end) if state.size else state.inputs[0] for state in carries], sources),
        as_tensors([zero_where_not_run(stacked(y, end), step, row_axis) for y in ys], sources),
    )


def _in_any_step(check: Check, end: Node) -> Check:
    """Return a check outside the loop that fails if `check` fails in any step."""
    failed = zero_where_not_run(stacked(check.failed, end), end.inputs[0], None)
    culprits = ew.where(ew.equal(failed, 0), highest(int64), stacked(check.culprit, end))
    return Check(reshape(reduce("max", failed, [0]), ()), reshape(reduce("min", culprits, [0]), ()), check.make_error)
