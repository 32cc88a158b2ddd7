"""Depthwise convolution and its gradients. Channels never mix, so vectors run along them and taps are unrolled.

A task takes a block of positions, and sweeps it once for each vector of channels. Whatever belongs to a channel, such
as the weights and batch norm's factors and sums, then stays in registers. The sweeps pass values on in *planes* of
scratch, which hold one vector for each position. Hardware prefetchers miss such strided reads of the arrays, so each
sweep prefetches for the next vector.

The weight gradient reads the upstream gradient through the windows of the data gradient. So one kernel can compute
both, and memory, which limits the speed, is read once.

The same kernels serve groups of a few channels, whose `width` divides a vector. See `group_rotations.py`.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.block_grid import BlockGrid, even_length
from gradkiln.kernels.cpu.blocking import Blocking, CpuGemmProblem, Estimate, elapsed
from gradkiln.kernels.cpu.gemm import BlockedOp, MBlockedOp
from gradkiln.kernels.cpu.group_rotations import rotated
from gradkiln.kernels.cpu.loop_nest import Region, sweep_columns
from gradkiln.kernels.cpu.microkernel import RegisterTile
from gradkiln.kernels.cpu.pack_input import MBlocks, PackedInput
from gradkiln.kernels.cpu.streams import Streams
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import Tap, taps_by_phase
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, ravel
from gradkiln.loops.values import Value, index_value, literal, multiply_add, select

_CHAINS = 3  # More chains of multiply-adds would hide more latency, but each costs one more addition.
_SPARE_REGISTERS = 3  # The weight gradient's sums leave this many registers for their operands.
_PLANE_SHARE = 1 / 16  # A plane may cover this share of the L2 cache, which also holds the lines prefetched for it.
_MAX_WIDTHS = (16, 32, 64)  # A block of long rows would be mostly halo, so narrower blocks are tried too.
_TASK_POSITIONS = 2048  # A task takes enough vectors of channels to sweep about this many positions.
# These are the estimated cycles for a position of a plane, for starting a row of it, and for starting a sweep.
_POSITION_CYCLES, _ROW_CYCLES, _SWEEP_CYCLES = 12, 30, 300


def depthwise_blockings(p: CpuGemmProblem) -> Iterator[Estimate]:
    """Yield a depthwise convolution's blockings. In its problem, K is the number of channels and N is 1."""
    lanes, sizes = p.processor.lanes(p.dtype), tuple(axis.points for axis in p.axes)
    # However narrow a vector is, its position takes a whole cache line of each array.
    max_plane = max(int(p.lines(p.capacity(_PLANE_SHARE))), 4 * p.taps)
    strips = [(*sizes[:-1], even_length(sizes[-1], width)) for width in (sizes[-1], *_MAX_WIDTHS)]
    grids = (BlockGrid.of_about(x, blocks.grid.volume) for blocks in p.m_blockings(max_plane) for x in strips)
    for lengths in dict.fromkeys(grid.lengths for grid in grids):
        m_blocks = MBlocks(p.axes, BlockGrid(sizes, lengths))
        points, largest = m_blocks.grid.volume, max(m_blocks.packed_positions, m_blocks.results.volume)
        if largest > max_plane and points > 1:
            continue
        kc = even_length(p.K, lanes * ceil_div(_TASK_POSITIONS, largest), lanes)
        cycles = (m_blocks.packed_positions + m_blocks.results.volume) * _POSITION_CYCLES + points * p.taps
        cycles += points // lengths[-1] * _ROW_CYCLES + _SWEEP_CYCLES
        blocking = Blocking(m_blocks, RegisterTile(1, 1, lanes), kc, max_points=points * max_plane // largest)
        yield elapsed(m_blocks.grid.count * ceil_div(p.K, kc), cycles * ceil_div(kc, lanes)), blocking


@dataclass(frozen=True, kw_only=True)
class Depthwise(MBlockedOp):
    """`result[p, c] = sum over tap of source[p + tap, c] * weights[tap, 0, c]`

    With more diagonals than that one, each diagonal's sum is rotated within its group, and they are added.
    """

    def reads(self, node: Node, operand: int) -> float:
        m_blocks = self.blocking.m_blocks
        return self.passes_over(node, operand, m_blocks.grid.count if operand else m_blocks.rereads)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        task, companion = _DepthwiseTask(body, self.blocking, node.inputs[0]), body.fusion.companion
        results = k.scratch(node.dtype, task.results.volume * task.lanes)
        gradient = companion and _WeightGradientSums(task, companion)
        streams, width = Streams.of_epilogue(body), node.inputs[1].shape[-2]

        def rows(channel: Index) -> Iterator[Position]:
            for at in task.result_positions(streams, channel):
                if gradient:
                    gradient.keep_input(at, channel)
                yield at

        body.given[node] = lambda at: k.load(results, task.in_plane(at[:-1], at[-1].lanes))
        for channel in task.vectors():
            task.pack_source(channel)
            weights = {
                (diagonal, tap): body.value(node.inputs[1], (*map(Index, tap.position), Index(diagonal), channel))
                for diagonal, tap in itertools.product(range(width), itertools.chain(*task.taps))
            }
            for start, places in task.points(channel.lanes):
                for place, taps in zip(places, task.taps, strict=True):
                    sources = {tap: task.source_at(start, tap) for tap in taps}
                    k.store(results, place, _convolved(sources, weights, width) if taps else literal(0, node.dtype))
            region = Region(partial(rows, channel), task.result_corner, channel.first_lane, channel.lanes)
            sweep_columns(k, body, region, task.lanes, task.m_block)
            if gradient:
                gradient.store(channel)


@dataclass(frozen=True, kw_only=True)
class DepthwiseWeightGradient(BlockedOp):
    """`result[block, tap, 0, c] = sum over the block's p of upstream[p + tap, c] * input[p, c]`

    The blocking and the taps are those of the data gradient. For the other diagonals, the input is rotated.
    """

    registers: int

    takes_epilogue = False

    def reads(self, node: Node, operand: int) -> float:
        return self.passes_over(node, operand, 1 if operand else self.blocking.m_blocks.rereads)

    def can_accompany(self, node: Node, host: Node) -> bool:
        return isinstance(host.op, Depthwise) and host.op.blocking == self.blocking

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        task = _DepthwiseTask(body, self.blocking, node.inputs[0])
        gradient, streams = _WeightGradientSums(task, node), Streams.of_operand(body, node.inputs[1])
        for channel in task.vectors():
            task.pack_source(channel)
            for at in task.result_positions(streams, channel):
                gradient.keep_input(at, channel)
            gradient.store(channel)


def _convolved(sources: Mapping[Tap, Value], weights: Mapping[tuple[int, Tap], Value], width: int) -> Value:
    """Return one position's result. Unless it is short, it is summed in independent chains, which can overlap."""
    count, sums = ceil_div(_CHAINS, width) if len(sources) > 2 * _CHAINS else 1, []
    for diagonal, chain in itertools.product(range(width), range(count)):
        (a, b), *rest = [(source, weights[diagonal, tap]) for tap, source in sources.items()][chain::count]
        total = reduce(lambda total, pair: multiply_add(pair[0], pair[1], total), rest, a * b)
        sums.append(rotated(total, width, diagonal))
    return reduce(Value.__add__, sums)


class _DepthwiseTask:
    """The loops of one task, and the plane of its source."""

    def __init__(self, body: FusedBody, plan: Blocking, source: Node) -> None:
        k, m_blocks = body.k, plan.m_blocks
        self.body, self.lanes, self.axes, self.results = body, plan.tile.lanes, m_blocks.axes, m_blocks.results
        self._k, self._plan, self._source, self._channels = k, plan, source, source.shape[-1]
        self.m_block, self._block = k.parallel(m_blocks.grid.count, ceil_div(self._channels, plan.kc))
        self._corner = m_blocks.grid.corner(self.m_block)
        self.result_corner, self.taps = m_blocks.result_corner(self._corner), taps_by_phase(m_blocks.axes)
        self._packed = PackedInput(k, m_blocks, self.lanes, source.dtype)
        self._packed.clear(self.lanes)  # The padding is at the same places for every vector, so it is written once.

    def vectors(self) -> Iterator[Index]:
        k, each = self._k, ceil_div(self._plan.kc, self.lanes)
        whole, rest = divmod(self._channels, self.lanes)
        for number in k.serial(self._block * each, (self._block * each + each).at_most(whole)):
            yield number * self.lanes + lane(self.lanes)
        if rest:
            with k.when(index_value(self._block).equals(whole // each)):
                yield lane(rest) + whole * self.lanes

    def _to_next_vector(self, channel: Index, scales: Sequence[int], shape: Sequence[int]) -> Index:
        """Return the distance, in an array of `shape`, from a vector to the next of this or the following task."""
        grid, count = self._plan.m_blocks.grid, ceil_div(self._channels, self.lanes)
        following = channel.first_lane // self.lanes + 1
        corner = grid.corner((self.m_block + following // count).at_most(grid.count - 1))
        moves = [(new - old) * scale for new, old, scale in zip(corner, self._corner, scales, strict=True)]
        return ravel((*moves, following % count * self.lanes - channel.first_lane), shape)

    def pack_source(self, channel: Index) -> None:
        k, m_blocks, source = self._k, self._plan.m_blocks, self._source
        streams = Streams.of_operand(self.body, source)
        ahead = self._to_next_vector(channel, [axis.step for axis in m_blocks.axes], source.shape)
        for slots, at in self._packed.positions_inside(self._corner):
            streams.prefetch(ravel((*at, channel.first_lane), source.shape) + ahead)
            place = self._packed.offset_of_slots(slots) + lane(channel.lanes)
            k.store(self._packed.buffer, place, self.body.value(source, (*at, channel)))

    def source_at(self, start: Index, tap: Tap) -> Value:
        return self._k.load(self._packed.buffer, start + self._packed.offset_of_tap(tap))

    def points(self, width: int) -> Iterator[tuple[Index, list[Index]]]:
        """Loop over the block's points. Yield each one's offsets in the planes: of the source, and of each phase."""
        m_blocks = self._plan.m_blocks
        phases = list(itertools.product(*map(range, m_blocks.phase_counts)))
        for point in self._k.grid(m_blocks.grid.lengths):
            places = [m_blocks.result_row(point, phase) * self.lanes + lane(width) for phase in phases]
            yield self._packed.offset_of_point(point) + lane(width), places

    def result_positions(self, streams: Streams, channel: Index) -> Iterator[Position]:
        shape = (*self.results.sizes, self._channels)
        ahead = self._to_next_vector(channel, self._plan.m_blocks.phase_counts, shape)
        for at in self.results.points(self._k, self.result_corner):
            streams.prefetch(ravel((*at, channel.first_lane), shape) + ahead)
            yield at

    def in_plane(self, at: Position, width: int) -> Index:
        """Return where a plane of results holds a position."""
        # Along an axis of length 1, `at` may hold 0 rather than the loop's variable.
        along = zip(at, self.result_corner, self.results.sizes, strict=True)
        within = [i - start if size != 1 else ZERO for i, start, size in along]
        return ravel(within, self.results.lengths) * self.lanes + lane(width)


class _WeightGradientSums:
    """Keeps the convolution's input in a plane, and sums its products with the source's plane for each tap."""

    def __init__(self, task: _DepthwiseTask, node: Node) -> None:
        k = task.body.k
        self._k, self._task, self._node = k, task, node
        self._inputs = k.scratch(node.dtype, task.results.volume * task.lanes)
        # A block may reach past the input's edge, where it must add nothing.
        for position in k.serial(0, task.results.volume):
            k.store(self._inputs, position * task.lanes + lane(task.lanes), literal(0, node.dtype))

    def keep_input(self, at: Position, channel: Index) -> None:
        value = self._task.body.value(self._node.inputs[1], (*at, channel))
        for axis, position in zip(self._task.axes, at, strict=True):
            if not axis.always_reaches_source:  # A pixel that no window reads meets only zeros, but it may be NaN.
                value = select(axis.reaches_source(position), value, 0)
        self._k.store(self._inputs, self._task.in_plane(at, channel.lanes), value)

    def store(self, channel: Index) -> None:
        k, task, node = self._k, self._task, self._node
        assert isinstance(node.op, DepthwiseWeightGradient)
        width = node.shape[-2]
        taps = [(phase, r, tap) for phase, of_phase in enumerate(task.taps) for r in range(width) for tap in of_phase]
        at_once = even_length(len(taps), node.op.registers - _SPARE_REGISTERS)
        for first in range(0, len(taps), at_once):
            sums = {tap: k.register(literal(0, node.dtype, channel.lanes)) for tap in taps[first : first + at_once]}
            for start, places in task.points(channel.lanes):
                for (phase, diagonal, tap), total in sums.items():
                    factor = k.memoize((self, phase), partial(k.load, self._inputs, places[phase]))
                    factor = rotated(factor, width, -diagonal)
                    k.assign(total, multiply_add(task.source_at(start, tap), factor, k.read(total)))
            for (_, diagonal, tap), total in sums.items():
                at = (task.m_block, *map(Index, tap.position), Index(diagonal), channel)
                task.body.store(node, at, k.read(total))
