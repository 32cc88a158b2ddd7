"""The CPU's GEMM without a window: matmul, and a 1 x 1 convolution and its data gradient.

A task owns an M block by NC columns of C. As in Goto's algorithm, a block of B stays in the L2 cache while the other
two matrices stream past it, in strips of a few rows:

    for each block of KC:    pack B as (panels, KC, NR), unless a separate kernel has done so for all tasks
      for each strip:        pack its rows of A, unless they can be read in place
        for each tile:       run the microkernel over KC, and add its tile to C
        after the last KC:   run the epilogue over the strip

All the while, the microkernel prefetches the epilogue's operands, the next strip of A and a part of the next block of
B. So the packing and the epilogue find their data in cache, and memory works while the multiply-add units do.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.block_grid import WorkShare
from gradkiln.kernels.cpu.blocking import Blocking
from gradkiln.kernels.cpu.loop_nest import Region, sweep_columns
from gradkiln.kernels.cpu.microkernel import Microkernel
from gradkiln.kernels.cpu.pack_weights import pack_panel
from gradkiln.kernels.cpu.prefetch_queue import PrefetchQueue
from gradkiln.kernels.cpu.strip_blocking import COLUMN_MAJOR_ROWS
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.implicit_gemm import RaggedGemm
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, as_index, ceil_div, unravel
from gradkiln.loops.values import Value, index_value, literal, select
from gradkiln.ops.views import Permute, Reshape, Slice
from gradkiln.sizes.dims import known_divisor, typical

_MIN_STRIP_CYCLES = 6000  # A strip takes more rows until it has this much work, which hides the cost of starting it.
_MAX_STRIP_TILES = 8
_B_PREFETCH_STRIPS = 24  # Only this many last strips prefetch the next block of B, so that it is not evicted again.


@dataclass(frozen=True, kw_only=True)
class StripGemm(RaggedGemm):
    """`result[*g, *p, n] = sum over c of source[*g, *p, c] * weights[*g, 0, ..., c, n]`. M numbers the positions p."""

    blocking: Blocking
    group_rank: int
    # Whether A is contiguous along M, of which it then has a single axis, rather than along K.
    column_major: bool

    @property
    def strip_rows(self) -> int:
        plan, rows = self.blocking, self.blocking.tile.mr
        # A block has several strips, or rounding it up to whole ones would leave the last block too short.
        most = min(rows * _MAX_STRIP_TILES, typical(plan.m_blocks.grid.volume) // 4)
        while plan.tile.cycles(rows) * plan.panels * plan.kc < _MIN_STRIP_CYCLES and rows * 2 <= most:
            rows *= 2
        return rows

    @property
    def band_rows(self) -> int:
        """The rows of a *band*, which are the strips whose part of A is packed together."""
        return self.strip_rows * (ceil_div(COLUMN_MAJOR_ROWS, self.strip_rows) if self.column_major else 1)

    @property
    def block_bands(self) -> int:
        return ceil_div(self.blocking.m_blocks.grid.volume, self.band_rows)

    @property
    def m_blocks(self) -> int:
        return ceil_div(self.blocking.m_blocks.grid.sizes[0], self.block_bands * self.band_rows)

    def partial_count(self, node: Node, reduced: tuple[int, ...]) -> int | None:
        m_axes = {axis for axis in range(self.group_rank, len(node.shape) - 1) if node.shape[axis] != 1}
        return self.m_blocks if set(reduced) == m_axes else None

    def reads(self, node: Node, operand: int) -> float:
        n_blocks = ceil_div(typical(node.shape[-1]), self.blocking.nc)
        return self.passes_over(node, operand, self.m_blocks if operand else n_blocks)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        task = _StripTask(self, node, body)
        region = Region(task.finished_rows, task.position(task.block, ZERO), *task.columns(task.block))
        sweep_columns(k, body, region, self.blocking.tile.lanes, slot=task.block.m)


class _Block(NamedTuple):
    """A task's block of C, by its numbers along the groups, M and N."""

    group: Position
    m: Index
    n: Index


class _Stage(NamedTuple):
    """One K block of a task: `steps` terms from `first` on."""

    block: _Block
    first: Index
    steps: Index


def _part(number: Index, size: IndexLike, length: int) -> tuple[Index, Index]:
    """Cut `size` into parts of `length`, and return one's start and length. Short parts share the others' code."""
    size = as_index(size)
    unit = known_divisor(length, size.constant, *size.terms.values())  # It shows `vectors` that there is no rest.
    return number * length, (size // unit - number * (length // unit)).at_least(1).at_most(length // unit) * unit


def _either(condition: Value, chosen: Index, otherwise: Index, size: int) -> Index:
    return select(condition, index_value(chosen), index_value(otherwise)).as_index(0, size - 1)


def _is_stored(node: Node, body: FusedBody) -> bool:
    while node not in body.fusion.reads and isinstance(node.op, Permute | Reshape | Slice):
        node = node.inputs[0]
    return node in body.fusion.reads


class _StripTask:
    def __init__(self, op: StripGemm, node: Node, body: FusedBody) -> None:
        k, plan = body.k, op.blocking
        self._k, self._op, self._node, self._body, self._plan, self._tile = k, op, node, body, plan, plan.tile
        self._a, self._b = node.inputs[:2]
        self._anchor = body.fusion.anchor or node  # The epilogue reads that, of which this node may be one variant.
        self._groups, self._m_shape = node.shape[: op.group_rank], node.shape[op.group_rank : -1]
        self._M, self._K, self._N = math.prod(self._m_shape), self._a.shape[-1], node.shape[-1]
        self._tasks = math.prod(self._groups) * op.m_blocks * ceil_div(self._N, plan.nc)
        (self._task,) = k.parallel(self._tasks)
        self.block = self._block_of(self._task)

        self._rows_in_use, self._terms = Index(self._M), Index(self._K)
        if op.counts == "rows":
            self._rows_in_use = body.value(node.inputs[2], ()).as_index(0, self._M)
        elif op.counts == "terms":  # The operands are zero after the count, so it can be rounded up.
            unit = known_divisor(self._K, plan.kc, self._tile.lanes)
            count = body.value(node.inputs[2], ()).as_index(0, self._K).at_least(1)
            self._terms = (count + (unit - 1)) // unit * unit
        self._k_blocks = (self._terms + (plan.kc - 1)) // plan.kc

        reads_in_place = not op.column_major and _is_stored(self._a, body)
        self._packed_a = None if reads_in_place else k.scratch(node.dtype, op.band_rows * plan.kc)
        self._packed_b = None if plan.shared_pack else k.scratch(node.dtype, plan.kc * plan.nc)
        # With a single K block, a strip of C is finished at once, and all strips can share its memory.
        self._keeps_c = self._k_blocks != Index(1)
        self._c = k.scratch(node.dtype, (op.block_bands * op.band_rows if self._keeps_c else op.strip_rows) * plan.nc)
        self._queue = PrefetchQueue(body, node.dtype)

    def _block_of(self, task: Index) -> _Block:
        m_blocks, n_blocks = self._op.m_blocks, ceil_div(self._N, self._plan.nc)
        # Neighbouring tasks share the larger operand.
        if self._b.typical_size > self._a.typical_size:
            *group, n, m = unravel(task, (*self._groups, n_blocks, m_blocks))
        elif self._node.layout[0] != 0:  # The groups are interleaved, and two cores should not write to one cache line.
            m, *group, n = unravel(task, (m_blocks, *self._groups, n_blocks))
        else:
            *group, m, n = unravel(task, (*self._groups, m_blocks, n_blocks))
        return _Block(tuple(group), m, n)

    def _stage(self, block: _Block, number: Index) -> _Stage:
        """The short K block comes first, so that the last leaves time to prefetch the epilogue's operands."""
        k_block = (self._k_blocks - 1 - number).clamp(ceil_div(self._K, self._plan.kc))
        return _Stage(block, *_part(k_block, self._terms, self._plan.kc))

    def _stage_after(self, number: Index) -> _Stage:
        """A worker mostly takes tasks in order, so the next task's first stage is what follows the last."""
        is_last = index_value(number + 1).equals(index_value(self._k_blocks))
        task = _either(is_last, (self._task + 1).at_most(self._tasks - 1), self._task, self._tasks)
        return self._stage(self._block_of(task), _either(is_last, ZERO, number + 1, ceil_div(self._K, self._plan.kc)))

    def position(self, block: _Block, place: Index) -> Position:
        """Return the position of the row that takes a place along M. A place past the end repeats the last row."""
        row = self._op.row_at(self._node, self._body, place.at_most(self._M - 1))
        return (*block.group, *unravel(row, self._m_shape))

    def columns(self, block: _Block) -> tuple[Index, IndexLike]:
        first, width = _part(block.n, self._N, self._plan.nc)
        return first, width if width.terms else width.constant

    def _panels(self, block: _Block) -> Index:
        return self._plan.panels_in(block.n, self._N)

    def finished_rows(self) -> Iterator[Position]:
        """Emit all the multiplication, and yield each row of C to the epilogue as soon as its strip is finished."""
        k, op, block = self._k, self._op, self.block
        first_band, top = block.m * op.block_bands, block.m * (op.block_bands * op.band_rows)
        bottom = (top + op.block_bands * op.band_rows).at_most(self._M)
        bottom_in_use = bottom.at_most(self._rows_in_use)
        for number in k.serial(0, self._k_blocks):
            stage, following = self._stage(block, number), self._stage_after(number)
            is_last = index_value(number + 1).equals(index_value(self._k_blocks))
            with k.when(op.is_in_use(self._node, self._body, top)):
                self._pack_b(stage)
            for band in k.serial(first_band, (first_band + op.block_bands).at_most(ceil_div(self._M, op.band_rows))):
                band_top, band_rows = _part(band, self._M, op.band_rows)
                with k.when(op.is_in_use(self._node, self._body, band_top)):
                    self._pack_a(stage, band_top, band_rows)
                strips = (band_rows + (op.strip_rows - 1)) // op.strip_rows if op.band_rows > op.strip_rows else 1
                for strip in k.serial(0, strips):
                    strip_top = band_top + strip * op.strip_rows
                    rows = (bottom - strip_top).at_least(1).at_most(op.strip_rows)
                    c_row = strip_top - top if self._keeps_c else ZERO
                    with k.when(op.is_in_use(self._node, self._body, strip_top)):
                        with k.when(is_last):
                            self._queue_epilogue(strip_top, rows)
                        self._queue_a(stage, following, band + 1, bottom_in_use, strip)
                        self._queue_b(following, (bottom_in_use - strip_top - 1).at_least(0) // op.strip_rows)
                        self._multiply(stage, number, strip_top, strip * op.strip_rows, rows, c_row)
                    with k.when(is_last):
                        for row in k.serial(0, rows):
                            yield self._finished_row(strip_top + row, c_row + row)

    def _finished_row(self, place: Index, c_row: Index) -> Position:
        """Let the epilogue read a row of C, which is zero if it was skipped, and return its position."""
        k, start, (first, _) = self._k, c_row * self._plan.nc, self.columns(self.block)
        if self._op.counts == "rows":
            with k.when(~self._op.is_in_use(self._node, self._body, place)):
                for column in k.vectors(self._plan.nc, self._tile.lanes):
                    k.store(self._c, start + column, literal(0, self._node.dtype))
        self._body.given[self._anchor] = lambda at: k.load(self._c, start + at[-1] - first)
        return self.position(self.block, place)

    def _a_at(self, block: _Block, place: Index, term: Index) -> Value:
        if not self._op.column_major:
            return self._body.value(self._a, (*self.position(block, place), term))
        # Clamping or dividing a vector of places would turn its load into a gather.
        return self._body.value(self._a, (*block.group, place, term))

    def _in_packed_a(self, row: Index, step: Index) -> Index:
        return step * self._op.band_rows + row if self._op.column_major else row * self._plan.kc + step

    def _pack_a(self, stage: _Stage, top: Index, rows: Index) -> None:
        k, lanes = self._k, self._tile.lanes
        if self._packed_a is None:
            return
        if self._op.column_major:
            elements = ((row, step) for step in k.serial(0, stage.steps) for row in k.vectors(rows, lanes))
        else:
            elements = ((row, step) for row in k.serial(0, rows) for step in k.vectors(stage.steps, lanes))
        for row, step in elements:
            value = self._a_at(stage.block, top + row, stage.first + step)
            k.store(self._packed_a, self._in_packed_a(row, step), value)

    def _in_packed_b(self, panel: Index, step: Index, column: Index) -> Index:
        return (panel * self._plan.kc + step) * self._tile.nr + column

    def _pack_b(self, stage: _Stage) -> None:
        k, packed = self._k, self._packed_b
        if packed is None:
            return
        for panel in k.serial(0, self._panels(stage.block)):

            def store(tap: Index, step: Index, column: Index, value: Value, panel: Index = panel) -> None:
                k.store(packed, self._in_packed_b(panel, step, column), value)

            where = (*stage.block.group, stage.block.n * self._plan.panels + panel)
            pack_panel(self._body, self._b, where, (stage.first, stage.steps), self._tile, store)

    def _b_at(self, stage: _Stage, panel: Index, step: Index, column: Index) -> Value:
        if self._packed_b is not None:
            return self._k.load(self._packed_b, self._in_packed_b(panel, step, column))
        at = (*stage.block.group, stage.block.n * self._plan.panels + panel, ZERO, stage.first + step, column)
        return self._body.value(self._b, at)

    def _multiply(self, stage: _Stage, number: Index, top: Index, a_row: Index, rows: Index, c_row: Index) -> None:
        """Add a stage's products to the strip at `top`, which starts at `a_row` of packed A and `c_row` of C."""
        k, tile, plan = self._k, self._tile, self._plan
        row_groups, panels = (rows + (tile.mr - 1)) // tile.mr, self._panels(stage.block)

        def a_element(row: Index, step: Index) -> Value:
            if self._packed_a is None:
                return self._a_at(stage.block, top + row, stage.first + step)
            return k.load(self._packed_a, self._in_packed_a(a_row + row, step))

        for panel, prefetch in self._queue.outlined_loop(panels, row_groups, stage.steps // tile.steps_per_call):
            for group in k.serial(0, row_groups):
                tile_rows = [group * tile.mr + row for row in range(tile.mr)]
                sums = Microkernel(k, tile, self._c, [(c_row + row) * plan.nc + panel * tile.nr for row in tile_rows])
                for step in tile.steps_calling(k, stage.steps, prefetch):
                    factors = (a_element(row, step) for row in tile_rows)
                    sums.add_products(factors, partial(self._b_at, stage, panel, step))
                sums.accumulate(number)

    def _queue_epilogue(self, top: Index, rows: Index) -> None:
        first, width = self.columns(self.block)
        self._queue.add_epilogue(lambda row, at: (*self.position(self.block, top + row), first + at), rows, width)

    def _queue_a(self, stage: _Stage, following: _Stage, band: Index, bottom: Index, strip: Index) -> None:
        """Queue a strip's share of a band of A or, if that is past `bottom`, of the following stage's first."""
        op, kc = self._op, self._plan.kc
        stays = index_value(band * op.band_rows) < index_value(bottom)
        pairs = zip(stage.block.group, following.block.group, self._groups, strict=True)
        block = stage.block._replace(group=tuple(_either(stays, *pair) for pair in pairs))
        top = _either(stays, band, following.block.m * op.block_bands, ceil_div(self._M, op.band_rows)) * op.band_rows
        first = _either(stays, stage.first // kc, following.first // kc, ceil_div(self._K, kc)) * kc
        rows, steps = (self._M - top).at_most(op.band_rows), (self._K - first).at_most(kc)
        if op.column_major:
            start, count = WorkShare(strip, op.band_rows // op.strip_rows).bounds(steps)
            self._queue.add(lambda step, row: self._a_at(block, top + row, first + start + step), count, rows)
        else:
            self._queue.add(lambda row, step: self._a_at(block, top + row, first + step), rows, steps)

    def _queue_b(self, stage: _Stage, strips_left: Index) -> None:
        op, nr, (left, width) = self._op, self._tile.nr, self.columns(stage.block)
        strips = typical(op.block_bands) * op.band_rows // op.strip_rows
        share = WorkShare(strips_left, min(strips, _B_PREFETCH_STRIPS))

        def b_at(step: Index, column: Index) -> Value:
            taps = (ZERO for _ in self._m_shape)
            return self._body.value(self._b, (*stage.block.group, *taps, stage.first + step, left + column))

        if self._packed_b is None:
            start, count = share.bounds(stage.steps)

            def in_panel(panel: Index, offset: Index) -> Value:
                return self._b_at(stage, panel, start + offset // nr, offset % nr)

            self._queue.add(in_panel, self._panels(stage.block), count * nr)
        elif self._b.innermost == len(self._b.shape) - 2:
            start, count = share.bounds(width)
            self._queue.add(lambda column, step: b_at(step, start + column), count, stage.steps)
        else:
            start, count = share.bounds(stage.steps)
            self._queue.add(lambda step, column: b_at(start + step, column), count, width)
