"""Loop nests for element-wise work and reductions, on their own or as a kernel op's epilogue."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gradkiln._dtypes import float32
from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.block_grid import BlockGrid, even_length
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.domain import constant_reader, identity_of, merged_axes, operator_of, plan_sweeps, position_in
from gradkiln.kernels.fusion import FusedBody, Fusion
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, as_index, ceil_div, lane
from gradkiln.loops.kernel import Buffer, Register
from gradkiln.loops.values import Value, fold_lanes, index_value, literal, pad_lanes, splat
from gradkiln.ops.reduction import Reduce
from gradkiln.sizes.dims import is_dynamic, larger, smaller, typical, upper_bound

_MIN_TASK = 8192  # A task with fewer elements than this would be dominated by the cost of dispatching it.
_USUAL_ACCESSES = 4  # `_MIN_TASK` assumes this many memory accesses for each element. With more, a task may be smaller.
_MAX_TASKS = 128  # This gives two tasks to each of 64 cores. More would only add overhead.
_MAX_WHOLE_ROW = 32768  # Longer rows are summed in parts, for accuracy and so that one row can use several cores.
_MAX_GROWTH = 16  # A row of run-time length is kept whole only if it would still be short at this many times its usual.
_MAX_SUMMED_COLUMNS = 1024  # The running totals of this many columns stay in the L1 cache.
_MIN_SUMMED_ROWS = 64  # With fewer rows in a task, the partial results would be a large share of the memory traffic.
_MAX_SUMMED_ROWS = 2048  # This bounds a chain of additions, whose rounding error grows with its length.


def keeps_rows_whole(fusion: Fusion, reduced: tuple[int, ...]) -> bool:
    innermost = next(axis for axis in reversed(fusion.order) if fusion.shape[axis] != 1)
    length = math.prod(fusion.shape[axis] for axis in reduced)
    return innermost in reduced and min(typical(length) * _MAX_GROWTH, upper_bound(length)) <= _MAX_WHOLE_ROW


@dataclass
class CpuLoopNest:
    """A fusion's loops, each cut into blocks: the kept (not reduced) ones, the reduced ones, and a vectorised one."""

    fusion: Fusion
    runs: list[list[int]]  # the domain axes behind the kept loops, the reduced loops and the vectorised loop
    kept: BlockGrid
    reduced: BlockGrid
    columns: BlockGrid
    reduces_columns: bool

    @staticmethod
    def plan(fusion: Fusion, lanes: int) -> "CpuLoopNest":
        *outer, inner = merged_axes(fusion)
        kept = [run for run in outer if run[0] not in fusion.reduced]
        reduced = [run for run in outer if run[0] in fusion.reduced]
        reduces_columns = bool(inner) and inner[0] in fusion.reduced

        def sizes(runs: list[list[int]]) -> list[int]:
            return [math.prod(fusion.shape[axis] for axis in run) for run in runs]

        (width,) = sizes([inner])
        windows = [x.op.reads(x, 0) for x in fusion.members if x.inputs and not isinstance(x.op, Reduce)]
        accesses = max(len(fusion.reads) + len(fusion.outputs), *map(int, windows), _USUAL_ACCESSES)
        task = larger(max(_MIN_TASK * _USUAL_ACCESSES // accesses, 1), math.prod(fusion.shape) // _MAX_TASKS)
        if reduces_columns:  # `span` is the most columns that a task takes.
            span, min_rows = _MAX_WHOLE_ROW, 1
        else:
            span, min_rows = (_MAX_SUMMED_COLUMNS, _MIN_SUMMED_ROWS) if reduced else (task, 1)
        if fusion.whole_rows:
            columns, reduced_grid = (BlockGrid(tuple(x), tuple(x)) for x in ([width], sizes(reduced)))
        else:
            columns = BlockGrid((width,), (even_length(width, span if is_dynamic(width) else typical(span), lanes),))
            rows = larger((span if reduces_columns else task) // columns.volume, min_rows)
            reduced_grid = BlockGrid.of_about(sizes(reduced), smaller(rows, _MAX_SUMMED_ROWS))
        kept_grid = BlockGrid.of_about(sizes(kept), task // (columns.volume * reduced_grid.volume))
        return CpuLoopNest(fusion, [*kept, *reduced, inner], kept_grid, reduced_grid, columns, reduces_columns)

    @property
    def partial_count(self) -> int:
        return self.reduced.count * (self.columns.count if self.reduces_columns else 1)

    def position(self, loops: Position) -> Position:
        return position_in(self.fusion, self.runs, loops)


def emit_loop_nest(k: Builder, body: FusedBody, processor: Processor) -> None:
    lanes = processor.lanes(float32)  # A vector of wider elements takes two registers.
    nest = CpuLoopNest.plan(body.fusion, lanes)
    kept_block, reduced_block, column_block = k.parallel(nest.kept.count, nest.reduced.count, nest.columns.count)
    kept_corner, reduced_corner = nest.kept.corner(kept_block), nest.reduced.corner(reduced_block)

    def wanted_rows() -> Iterator[Position]:
        running = body.fusion.running
        if running is None or [running.axis] not in nest.runs[: len(kept_corner)]:
            yield from nest.kept.points(k, kept_corner)
            return
        loop, count = nest.runs.index([running.axis]), body.rows_to_compute(running.axis)
        for point in nest.kept.points(k, kept_corner):
            with k.when(index_value(point[loop]) < index_value(count)):
                yield (*point[:loop], body.row(running.axis, point[loop]), *point[loop + 1 :])

    def rows(kept: Position) -> Iterator[Position]:
        return ((*kept, *reduced) for reduced in nest.reduced.points(k, reduced_corner))

    for first, width in k.block(column_block, *nest.columns.sizes, *nest.columns.lengths):
        for kept in wanted_rows():
            region = Region(partial(rows, kept), (*kept, *reduced_corner), first, width, nest.position)
            if nest.reduces_columns:
                sweep_rows(k, body, region, lanes, slot=reduced_block * nest.columns.count + column_block)
            else:
                sweep_columns(k, body, region, lanes, slot=reduced_block)


@dataclass
class Region:
    """A part of a fusion's domain: `width` columns, starting at `first`, in each of some rows."""

    rows: Callable[[], Iterator[Position]]
    any_row: Position
    first: Index
    width: IndexLike
    position: Callable[[Position], Position] = lambda loops: loops

    def at(self, row: Position, column: Index) -> Position:
        return self.position((*row, self.first + column))


def sweep_columns(k: Builder, body: FusedBody, region: Region, lanes: int, slot: Index) -> None:
    """Compute every member over a region. Reductions run down its columns, and are stored as partial result `slot`."""
    reductions, members = body.fusion.reductions, [x for x in body.fusion.members if x is not body.fusion.companion]
    totals = {reduction: _ColumnTotals(k, reduction, region.width, lanes) for reduction in reductions}
    for row in region.rows():
        for column in k.vectors(region.width, lanes):
            at = region.at(row, column)
            values = {member: body.member(member, at) for member in members if member not in totals}
            for reduction, total in totals.items():
                total.add(column, body.term(reduction, at))
            body.store_members(values, at)
    for reduction, total in totals.items():
        for column in k.vectors(region.width, lanes):
            body.store_partial(reduction, slot, region.at(region.any_row, column), total.at(column))


class _ColumnTotals:
    """A reduction's running total for each column: in a register if one vector holds them all, or else in scratch."""

    def __init__(self, k: Builder, reduction: Node, width: IndexLike, lanes: int) -> None:
        self._k, self._combine, self._identity = k, operator_of(reduction).combine, identity_of(reduction)
        self._lanes, width = lanes, as_index(width)
        self._totals: Register | Buffer
        if not (width.terms or is_dynamic(width.constant)) and width.constant <= lanes:
            self._totals = k.register(literal(self._identity, reduction.dtype, width.constant))
            return
        # Totals are loaded and stored as whole vectors, since a partial store would stall the load that follows it.
        whole = ceil_div(width.high, lanes) * lanes
        self._totals = k.scratch(reduction.dtype, whole)
        for column in k.vectors(whole, lanes):
            k.store(self._totals, column, literal(self._identity, reduction.dtype))

    def add(self, column: Index, term: Value) -> None:
        if isinstance(self._totals, Register):
            self._k.assign(self._totals, self._combine(self.at(column), term))
            return
        place = column.first_lane + lane(self._lanes)
        term = pad_lanes(splat(term, column.lanes), self._lanes, self._identity)
        self._k.store(self._totals, place, self._combine(self.at(place), term))

    def at(self, column: Index) -> Value:
        return self._k.read(self._totals) if isinstance(self._totals, Register) else self._k.load(self._totals, column)


def sweep_rows(k: Builder, body: FusedBody, region: Region, lanes: int, slot: Index) -> None:
    """Reduce a whole region to one value. That takes several sweeps if one reduction depends on another."""
    fusion, anywhere = body.fusion, region.at(region.any_row, ZERO)
    (sweeps, ready, full, narrow), reductions = plan_sweeps(fusion), fusion.reductions
    widest = as_index(region.width).high
    lanes = lanes if isinstance(region.width, Index) or is_dynamic(widest) else min(lanes, widest)
    results: dict[Node, Value] = {}
    # If the region is a single row, one sweep keeps its values in scratch for the next.
    is_one_row = math.prod(fusion.shape[axis] for axis in fusion.reduced) == region.width
    saved = {x: k.scratch(x.dtype, widest) for x in full if ready[x] < sweeps - 1 and is_one_row}

    for done in range(sweeps):
        totals = {r: k.register(literal(identity_of(r), r.dtype, lanes)) for r in reductions if ready[r] == done + 1}
        for row in region.rows():
            for column in k.vectors(region.width, lanes):
                at = region.at(row, column)
                for member, buffer in saved.items():
                    if ready[member] < done:
                        body.given[member] = constant_reader(k.load(buffer, column))
                values = {member: body.member(member, at) for member in full if ready[member] <= done}
                for member, buffer in saved.items():
                    if ready[member] == done:
                        k.store(buffer, column, values[member])
                for reduction, total in totals.items():
                    term = pad_lanes(splat(body.term(reduction, at), column.lanes), lanes, identity_of(reduction))
                    term = k.active(term, identity_of(reduction))
                    k.assign(total, operator_of(reduction).combine(k.read(total), term))
                if done == sweeps - 1:  # An earlier sweep must not overwrite what a later one reads.
                    body.store_members(values, at)
        for member in narrow:
            if member in totals:
                results[member] = fold_lanes(k.read(totals[member]), operator_of(member).combine, identity_of(member))
                body.given[member] = constant_reader(results[member])
            elif ready[member] <= done + 1:
                results[member] = body.member(member, anywhere)

    if fusion.whole_rows:
        body.store_members(results, anywhere)
    else:
        for reduction, result in results.items():
            body.store_partial(reduction, slot, anywhere, result)
