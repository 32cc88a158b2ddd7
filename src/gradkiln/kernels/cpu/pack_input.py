"""Packs the block of A, a GEMM's input, that a task needs into its scratch, where the microkernel finds it in cache.

The copy reads through the operand's reader. So padding, any layout and fused element-wise work are all paid for here,
once for each element, and the microkernel sees none of them.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from gradkiln._dtypes import DType, Shape, int64
from gradkiln.graph.node import Node, Reader
from gradkiln.kernels.cpu.block_grid import WHOLE, BlockGrid, WorkShare
from gradkiln.kernels.cpu.prefetch_queue import PrefetchQueue
from gradkiln.kernels.window_axes import Axes, Axis, Tap
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Index, IndexLike, Position, ceil_div, dense_strides, dot, ravel, unravel
from gradkiln.loops.values import Value, index_value, literal
from gradkiln.sizes.dims import is_dynamic, larger, smaller, typical

_MIN_POINTS = 24  # A block of fewer points reuses each load of the weights too little to be worth another core.


@dataclass(frozen=True)
class Span:
    """The source positions that `length` neighbouring points of an axis read.

    They are packed as one contiguous range or, where stride or dilation leaves gaps, as a run of `length` per shift.
    A slot is an index into the packed copy.
    """

    axis: Axis
    length: int

    @cached_property
    def _gap(self) -> int | None:
        """The distance between shifts if the positions are packed as runs, or None."""
        shifts = self.axis.shifts
        gaps = {b - a for a, b in itertools.pairwise(shifts)} or {0}
        is_shorter = typical(self.length) * len(shifts) < typical(self._range_length)
        return gaps.pop() if len(gaps) == 1 and is_shorter else None

    @property
    def _range_length(self) -> int:
        return (self.length - 1) * self.axis.step + self.axis.shifts[-1] - self.axis.shifts[0] + 1

    @property
    def extent(self) -> int:
        return self._range_length if self._gap is None else self.length * len(self.axis.shifts)

    def source(self, first_point: Index, slot: Index) -> Index:
        within = slot if self._gap is None else slot % self.length * self.axis.step + slot // self.length * self._gap
        return first_point * self.axis.step + self.axis.shifts[0] + within

    def inside(self, k: Builder, first_point: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over the slots that are not padding, and yield each with its source position."""
        length, step = (self.extent, 1) if self._gap is None else (self.length, self.axis.step)
        for run in k.serial(0, 1 if self._gap is None else len(self.axis.shifts)):
            start = self.source(first_point, run * length)
            first, stop = ((bound - start + (step - 1)) // step for bound in (0, self.axis.source))
            for number in k.serial(first.at_least(0), stop.at_most(length)):
                yield run * length + number, index_value(start + number * step).as_index(0, self.axis.source - 1)

    def slot_of_point(self, point: Index) -> Index:
        return point * self.axis.step if self._gap is None else point

    def slot_of_shift(self, shift: int) -> int:
        return shift - self.axis.shifts[0] if self._gap is None else self.axis.shifts.index(shift) * self.length


@dataclass(frozen=True)
class MBlocks:
    """The M dimension of an implicit GEMM: the axes over which the window slides, cut into blocks of points."""

    axes: Axes
    grid: BlockGrid

    @property
    def kernel(self) -> Shape:
        return tuple(axis.kernel for axis in self.axes)

    @property
    def phase_counts(self) -> Shape:
        return tuple(len(axis.phases) for axis in self.axes)

    @cached_property
    def spans(self) -> list[Span]:
        return [Span(axis, length) for axis, length in zip(self.axes, self.grid.lengths, strict=True)]

    @cached_property
    def packed_positions(self) -> int:
        return math.prod(span.extent for span in self.spans)

    @property
    def rereads(self) -> float:
        """How often each source position is packed, on average, over all blocks."""
        return typical(self.grid.count * self.packed_positions) / typical(math.prod(x.source for x in self.axes))

    @cached_property
    def results(self) -> BlockGrid:
        """The same blocks, measured in the result's positions. Each point has one such position for each phase."""
        lengths = (length * len(axis.phases) for axis, length in zip(self.axes, self.grid.lengths, strict=True))
        return BlockGrid(tuple(axis.size for axis in self.axes), tuple(lengths))

    def at_run_time(self, axes: Axes, max_points: int, min_count: int) -> MBlocks:
        """Return blocks like these, which are for the typical sizes, over axes whose sizes may differ in each run.

        A larger M keeps the number of blocks until they have `max_points`. A smaller M keeps their size until only
        `min_count` are left.
        """
        sizes = tuple(axis.points for axis in axes)
        outer = max((number + 1 for number, size in enumerate(sizes) if is_dynamic(size)), default=0)
        lengths = self.grid.lengths
        if outer and lengths[outer:] == sizes[outer:]:
            inner, total = math.prod(sizes[outer:]), math.prod(sizes[:outer])
            chosen = self.grid.volume // inner
            fewest = smaller(larger(ceil_div(total, min_count), ceil_div(_MIN_POINTS, inner)), chosen)
            limit = smaller(larger(ceil_div(total, self.grid.count), fewest), max(max_points // inner, chosen))
            lengths = BlockGrid.of_about(sizes[:outer], limit).lengths + lengths[outer:]
        return MBlocks(axes, BlockGrid(sizes, lengths))

    def without_windows(self) -> MBlocks:
        """Return the same blocks over an array of the result's shape."""
        return MBlocks(tuple(Axis.plain(axis.size) for axis in self.axes), self.grid)

    def result_corner(self, corner: Position) -> Position:
        return tuple(first * count for first, count in zip(corner, self.phase_counts, strict=True))

    def result_row(self, point: Position, phase: Sequence[IndexLike]) -> Index:
        """Return the row, within its block of C, of the result at a point and phase."""
        within = [p * count + f for p, count, f in zip(point, self.phase_counts, phase, strict=True)]
        return dot(within, dense_strides(self.results.lengths))


class PackedInput:
    """Scratch for some channels of the source positions that one M block reads."""

    def __init__(self, k: Builder, m_blocks: MBlocks, channels: int, dtype: DType, order: Sequence[int] = ()) -> None:
        self._k, self._spans = k, m_blocks.spans
        self._extents = [*(span.extent for span in self._spans), channels]
        self._order = list(order or range(len(self._extents)))
        *self._strides, self.channel_stride = dense_strides(self._extents, self._order)
        self.buffer = k.scratch(dtype, math.prod(self._extents))

    @staticmethod
    def like(k: Builder, m_blocks: MBlocks, channels: int, source: Node, k_lanes: int = 1) -> PackedInput:
        """Lay the block out like `source` (..., *axes, channels), or channels-last if `k_lanes` is over 1."""
        if k_lanes > 1:
            return PackedInput(k, m_blocks, channels, source.dtype)
        extents = [*(span.extent for span in m_blocks.spans), channels]
        skipped = len(source.shape) - len(extents)
        order = [axis - skipped for axis in source.layout if axis >= skipped]
        return PackedInput(k, m_blocks, channels, source.dtype, sorted(order, key=lambda axis: extents[axis] != 1))

    def fill(self, read: Reader, corner: Position, first_channel: Index, channels: IndexLike, lanes: int) -> None:
        """Pack the block at `corner`, with zeros for padding. `read` takes (*source position, channel)."""
        k, extents = self._k, (*self._extents[:-1], channels)
        sizes = [span.axis.source for span in self._spans]
        for outer in k.grid([extents[axis] for axis in self._order[:-1]]):
            for inner in k.vectors(extents[self._order[-1]], lanes):
                *slots, channel = (index for _, index in sorted(zip(self._order, (*outer, inner), strict=True)))
                source = tuple(map(Span.source, self._spans, corner, slots))
                at = (*source, first_channel + channel)
                value = k.padded(read, at, [*sizes, at[-1].high + 1], 0)
                k.store(self.buffer, dot(slots, self._strides) + channel * self.channel_stride, value)

    def clear(self, lanes: int) -> None:
        for offset in self._k.vectors(math.prod(self._extents), lanes):
            self._k.store(self.buffer, offset, literal(0, self.buffer.dtype))

    def positions_inside(self, corner: Position, axis: int = 0) -> Iterator[tuple[Position, Position]]:
        """Loop over the block at `corner`, without its padding. Yield the slots and the source position of each."""
        if axis == len(self._spans):
            yield (), ()
            return
        for slot, source in self._spans[axis].inside(self._k, corner[axis]):
            for slots, sources in self.positions_inside(corner, axis + 1):
                yield (slot, *slots), (source, *sources)

    def prefetch(
        self,
        queue: PrefetchQueue,
        read: Reader,
        corner: Position,
        first: Index,
        channels: IndexLike,
        share: WorkShare = WHOLE,
    ) -> None:
        """Queue a share of the memory that `fill` will read, if that is contiguous along the channels."""
        *extents, _ = self._extents
        skipped, count = share.bounds(math.prod(extents))

        def access(position: Index, channel: Index) -> Value:
            along = zip(self._spans, corner, unravel(skipped + position, extents), strict=True)
            return read((*(x.source(start, slot).clamp(x.axis.source) for x, start, slot in along), first + channel))

        if self._order[-1] == len(extents):
            queue.add(access, count, channels)

    def offset_of_point(self, point: Position) -> Index:
        return dot(list(map(Span.slot_of_point, self._spans, point)), self._strides)

    def offset_of_slots(self, slots: Position) -> Index:
        return dot(slots, self._strides)

    def point_table(self) -> Callable[[Index], Index]:
        """Return a function from a point's row-major number to its offset, which needs no division."""
        k, lengths = self._k, [span.length for span in self._spans]
        steps = [slot.constant for slot in map(Span.slot_of_point, self._spans, map(Index, self._strides))]
        if not is_dynamic(*lengths):
            along = [[n * step for n in range(length)] for length, step in zip(lengths, steps, strict=True)]
            return partial(k.look_up, list(map(sum, itertools.product(*along))))
        if steps == [stride * steps[-1] for stride in dense_strides(lengths)]:
            return lambda number: number * steps[-1]
        table = k.scratch(int64, math.prod(lengths))
        for point in k.grid(lengths):
            k.store(table, ravel(point, lengths), index_value(dot(point, steps)))
        return lambda number: k.load(table, number).as_index(0, math.prod(self._extents) - 1)

    def offset_of_tap(self, tap: Tap) -> int:
        return dot(list(map(Span.slot_of_shift, self._spans, tap.shifts)), self._strides).constant
