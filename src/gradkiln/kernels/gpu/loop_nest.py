"""Element-wise work and reductions. Neighbouring threads take neighbouring elements, so that loads coalesce."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from gradkiln.graph.node import Node
from gradkiln.kernels.domain import constant_reader, identity_of, merged_axes, operator_of, plan_sweeps, position_in
from gradkiln.kernels.fusion import FusedBody, Fusion
from gradkiln.kernels.gpu.device_limits import LOAD_UNROLL, WARP, GpuLimits, generous, next_power_of_two, vector_width
from gradkiln.kernels.gpu.thread_team import ThreadTeam
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, unravel
from gradkiln.loops.kernel import Register
from gradkiln.loops.values import Value, fold_lanes, index_value, literal, splat, within
from gradkiln.sizes.dims import is_dynamic, is_one, larger, smaller, typical, upper_bound

# A thread reduces enough elements to be worth starting, and few enough for a float32 sum to stay accurate.
_MIN_STEPS, _MAX_STEPS = 4, 512
_LAUNCH_STEPS = 32  # A second kernel is estimated to cost as much as this many steps of a thread.
_MAX_PARTIALS = 1024  # One work group folds the partial results, so they must be few.

Totals = dict[Node, Register]


def keeps_rows_whole(fusion: Fusion, reduced: tuple[int, ...], limits: GpuLimits) -> bool:
    """Return whether one work group should finish each row: if rows are short, or there are enough for every unit."""
    innermost = next(axis for axis in reversed(fusion.order) if fusion.shape[axis] != 1)
    length = math.prod(fusion.shape[axis] for axis in reduced)
    rows = math.prod(size for axis, size in enumerate(fusion.shape) if axis not in reduced)
    side_by_side = 1 if innermost in reduced else min(typical(fusion.shape[innermost]), WARP)
    if typical(rows) // side_by_side >= limits.units:
        return typical(length) * side_by_side / limits.threads <= _MAX_STEPS
    # If the rows are always few, only partial results can spread a run-time length over the device.
    longest = typical(length) if is_dynamic(rows) else upper_bound(length)
    return longest * side_by_side <= _LAUNCH_STEPS * limits.threads


@dataclass
class GpuLoopNest:
    """A fusion's domain as kept (not reduced) and reduced items. An item is a vector along the innermost axis."""

    fusion: Fusion
    kept_runs: list[list[int]]
    reduced_runs: list[list[int]]
    reduces_innermost: bool
    lanes: int
    threads: int = 1
    # This many threads cooperate on one kept item, in each of `splits` work groups.
    team_size: int = 1
    splits: int = 1
    # A whole row of run-time length is reduced in this many rounds, so that no chain of additions grows long.
    rounds: int = 1

    @staticmethod
    def plan(fusion: Fusion, limits: GpuLimits) -> GpuLoopNest:
        runs, size = merged_axes(fusion), math.prod(fusion.shape)
        reduced = [run for run in runs if run and run[0] in fusion.reduced]
        width = math.prod(fusion.shape[axis] for axis in runs[-1])
        lanes = vector_width(width) if typical(size) >= limits.saturating_threads else 1
        nest = GpuLoopNest(fusion, [run for run in runs if run not in reduced], reduced, runs[-1] in reduced, lanes)

        # A kernel with no reductions of its own divides the partial results that it folds among its threads.
        partials = max((typical(x.inputs[0].shape[0]) for x in fusion.folds.values()), default=1)
        kept, terms = typical(nest.kept), typical(nest.reduced) if reduced else partials
        side_by_side = 1 if nest.reduces_innermost else min(next_power_of_two(kept), WARP // lanes, limits.threads)
        steps = _MIN_STEPS if kept * terms >= limits.saturating_threads * _MIN_STEPS or not reduced else 1
        nest.team_size = min(next_power_of_two(ceil_div(terms, steps)), limits.threads // side_by_side)
        # Work groups that are too small for a large batch would cost more than idle threads do in a small one.
        nest.threads = min(limits.threads, nest.team_size * next_power_of_two(generous(nest.kept)))
        if reduced and not fusion.whole_rows:
            wanted = smaller(ceil_div(limits.saturating_threads, nest.groups * nest.threads), _MAX_PARTIALS)
            # A split costs a partial result, so it must leave each thread twice the usual minimum.
            low, high = (ceil_div(nest.reduced, nest.team_size * steps) for steps in (_MAX_STEPS, 2 * _MIN_STEPS))
            nest.splits = larger(smaller(wanted, high), low)
        elif is_dynamic(nest.reduced):
            nest.rounds = ceil_div(nest.reduced, nest.team_size * _MAX_STEPS)
        return nest

    def _sizes(self, runs: list[list[int]], innermost: bool) -> list[int]:
        sizes = [math.prod(self.fusion.shape[axis] for axis in run) for run in runs]
        return [*sizes[:-1], sizes[-1] // self.lanes] if innermost else sizes

    @property
    def kept(self) -> int:
        return math.prod(self._sizes(self.kept_runs, not self.reduces_innermost))

    @property
    def reduced(self) -> int:
        return math.prod(self._sizes(self.reduced_runs, self.reduces_innermost))

    @property
    def groups(self) -> int:
        return ceil_div(self.kept, self.threads // self.team_size)

    def position(self, kept: Index, reduced: Index | None = None) -> Position:
        """Return an item's position. Without `reduced`, it is the start of the reduced axes, in a single lane there."""
        kept_loops = [*unravel(kept, self._sizes(self.kept_runs, not self.reduces_innermost))]
        reduced_loops = [*unravel(reduced or ZERO, self._sizes(self.reduced_runs, self.reduces_innermost))]
        if reduced is not None or not self.reduces_innermost:
            loops = reduced_loops if self.reduces_innermost else kept_loops
            loops[-1] = loops[-1] * self.lanes + lane(self.lanes)
        return position_in(self.fusion, self.kept_runs + self.reduced_runs, (*kept_loops, *reduced_loops))


def emit_loop_nest(k: Builder, body: FusedBody, limits: GpuLimits) -> None:
    nest = GpuLoopNest.plan(body.fusion, limits)
    split, group = k.parallel(nest.splits, nest.groups)
    team = ThreadTeam.of(k.threads(nest.threads), nest.threads, nest.team_size, adjacent=nest.reduces_innermost)
    number = group * team.count + team.number
    # Threads past the end must still reach every barrier.
    item, exists = number.at_most(nest.kept - 1), within(number, nest.kept)
    if nest.reduced_runs:
        _reduce(k, body, nest, team, item, exists, split)
        return
    at = nest.position(item)
    if team.size > 1:
        _fold_partials(k, body, team, at, nest.lanes)
    with k.when(exists & team.leads if team.size > 1 else exists):
        body.store_members({member: body.member(member, at) for member in body.fusion.members}, at)


def _thread_share(k: Builder, team: ThreadTeam, count: int, split: Index = ZERO, splits: int = 1) -> Iterator[Index]:
    """Loop over this thread's share of `count` elements."""
    stride, first = team.size * splits, split * team.size + team.member
    for step in k.serial(0, count // stride, unroll=LOAD_UNROLL):
        yield step * stride + first
    if is_dynamic(count % stride):
        last = first + count // stride * stride
        with k.when(within(last, count)):
            yield last
    elif count % stride:
        with k.when(index_value(first) < count % stride):
            yield first.at_most(count % stride - 1) + count // stride * stride


def _terms_in_rounds(
    k: Builder, nest: GpuLoopNest, team: ThreadTeam, split: Index, totals: Totals
) -> Iterator[tuple[Index, Totals]]:
    """Loop over this thread's reduced items. Yield each with the registers to add it to, which end up in `totals`."""
    if is_one(nest.rounds):
        yield from ((term, totals) for term in _thread_share(k, team, nest.reduced, split, nest.splits))
        return
    for round_ in k.serial(0, nest.rounds, unroll=1):
        subtotals = _identities(k, totals, nest.lanes)
        yield from ((term, subtotals) for term in _thread_share(k, team, nest.reduced, round_, nest.rounds))
        for reduction, total in totals.items():
            k.assign(total, operator_of(reduction).combine(k.read(total), k.read(subtotals[reduction])))


def _identities(k: Builder, reductions: Iterable[Node], lanes: int) -> Totals:
    return {r: k.register(literal(identity_of(r), r.dtype, lanes)) for r in reductions}


def _fold_partials(k: Builder, body: FusedBody, team: ThreadTeam, at: Position, lanes: int) -> None:
    for reduction, fold in body.fusion.folds.items():
        (partials,), combine = fold.inputs, operator_of(reduction).combine
        total = k.register(literal(identity_of(reduction), reduction.dtype, lanes))
        for slot in _thread_share(k, team, partials.shape[0]):
            k.assign(total, combine(k.read(total), body.value(partials, (slot, *body.position(reduction, at)))))
        body.given[reduction] = constant_reader(team.combined(k, k.read(total), combine))


def _reduce(
    k: Builder, body: FusedBody, nest: GpuLoopNest, team: ThreadTeam, item: Index, exists: Value, split: Index
) -> None:
    """Emit a cooperative reduction. That takes several sweeps if one reduction depends on another."""
    fusion, anywhere = body.fusion, nest.position(item)
    (sweeps, ready, full, narrow), reductions = plan_sweeps(fusion), fusion.reductions
    results: dict[Node, Value] = {}

    for done in range(sweeps):
        due = [r for r in reductions if ready[r] == done + 1]
        totals = _identities(k, due, nest.lanes)
        with k.when(exists):
            for term, running in _terms_in_rounds(k, nest, team, split, totals):
                at = nest.position(item, term)
                # An earlier sweep must not overwrite what a later one reads.
                values = {member: body.member(member, at) for member in full if done == sweeps - 1}
                for reduction, total in running.items():
                    value = splat(body.term(reduction, at), nest.lanes)
                    k.assign(total, operator_of(reduction).combine(k.read(total), value))
                body.store_members(values, at)
        for member in narrow:
            if member in totals:
                own, combine = k.read(totals[member]), operator_of(member).combine
                own = fold_lanes(own, combine, identity_of(member)) if nest.reduces_innermost else own
                results[member] = team.combined(k, own, combine)
                body.given[member] = constant_reader(results[member])
            elif ready[member] <= done + 1:
                results[member] = body.member(member, anywhere)

    if team.size > 1 and any(member in fusion.outputs and member not in reductions for member in narrow):
        k.barrier(all_memory=True)  # The store below may overwrite state that other threads still read.
    with k.when(exists & team.leads):
        if fusion.whole_rows:
            body.store_members(results, anywhere)
        else:
            for reduction in reductions:
                body.store_partial(reduction, split, anywhere, results[reduction])
