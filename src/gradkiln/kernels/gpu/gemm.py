"""The GPU's GEMMs. The passes of convolution are implicit GEMMs, which read the im2col matrix without storing it.

A work group computes a BM x BN tile of C, and each thread keeps TM x TN of it in registers. For each block of BK steps,
the threads prefetch the next blocks of A and B into registers, add the outer products of the current ones from local
memory, and store the prefetched ones in a second buffer, so one barrier is enough. Where C has few tiles, K is divided
within a work group (sliced-K), or among work groups (split-K), whose partial results a later kernel adds. At the end
the sums pass through local memory to the fused epilogue. `gemm_tile.py` emits the loops; this file reads A and B.

In a convolution and its data gradient, M is the positions, K the filter's taps times the input channels, and N the
output channels. The weight gradient swaps M and K.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gradkiln._dtypes import boolean, int32
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.domain import constant_reader, identity_of, operator_of
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.gpu.device_limits import vector_width
from gradkiln.kernels.gpu.gemm_tile import GemmOperand, GemmTile, TileReader
from gradkiln.kernels.gpu.gemm_tiling import GemmTiling
from gradkiln.kernels.gpu.thread_team import ThreadTeam
from gradkiln.kernels.implicit_gemm import RaggedGemm, gate_numbers
from gradkiln.kernels.window_axes import Axes, Axis, taps_by_phase
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, unravel
from gradkiln.loops.values import Value, all_of, index_value, literal, minimum, select, splat, within
from gradkiln.sizes.dims import is_dynamic, is_one, known_divisor, typical

# This maps a row of the GEMM to its position in the result, without the column, and to whether that position exists.
LocateRow = Callable[[Index], tuple[Position, Value]]


@dataclass(frozen=True, kw_only=True)
class TiledGemm(KernelOp):
    tiling: GemmTiling

    def k_blocks(self, split: Index, K: Index) -> tuple[Index, Index]:
        """Return the first K block of a split, and the one after its last. A short K leaves the last splits empty."""
        count = (K + (self.tiling.bk - 1)) // self.tiling.bk
        each = ceil_div(count.high, self.tiling.splits)
        if not count.terms:
            return split * each, (split * each + each).at_most(count.constant)
        return split * each, minimum(index_value(split * each + each), index_value(count)).as_index(0, count.high)

    def finish(self, tile: GemmTile, body: FusedBody, place: LocateRow, blocks: Position, slot: Index = ZERO) -> None:
        """Run the epilogue. Its reductions run down the columns, and are stored as partial result `slot`."""
        k, tiling, fusion, N = tile.k, self.tiling, body.fusion, body.fusion.shape[-1]
        lanes, gates = self.lanes(N), gate_numbers(fusion)
        totals = {r: k.register(literal(identity_of(r), r.dtype, lanes)) for r in fusion.reductions}

        def vector(first: Index) -> tuple[Index, Value]:
            number = (blocks[1] * tiling.bn + first) // lanes
            return number.at_most(N // lanes - 1) * lanes + lane(lanes), within(number, N // lanes)

        for has_share, row, first, sums in tile.results(lanes):
            (outer, row_exists), (column, column_exists) = place(blocks[0] * tiling.bm + row), vector(first)
            with k.when(all_of([has_share, row_exists, column_exists])):
                at = (*outer, column)
                body.given.update({member: constant_reader(sums[gate]) for member, gate in gates.items()})
                values = {member: body.member(member, at) for member in fusion.members if member not in totals}
                for reduction, total in totals.items():
                    term = splat(body.term(reduction, at), lanes)
                    k.assign(total, operator_of(reduction).combine(k.read(total), term))
                body.store_members(values, at)

        for reduction, total in totals.items():
            team = ThreadTeam.of(tile.thread, tiling.threads, tiling.threads * lanes // tiling.bn, adjacent=False)
            result = team.combined(k, k.read(total), operator_of(reduction).combine)
            column, exists = vector(team.number * lanes)
            with k.when(exists & team.leads):
                body.store_partial(reduction, slot, (*place(ZERO)[0], column), result)

    def lanes(self, N: int) -> int:
        return vector_width(N)


def _operand(read: TileReader, extent: int, x: Node, k_axis: int, mn_axis: int | None) -> GemmOperand:
    """Describe `x`, whose fastest K axis is `k_axis`. `mn_axis` is its fastest M or N axis, if that has no window."""
    axis, rank = x.innermost, len(x.shape)
    if axis == k_axis % rank:
        return GemmOperand(read, extent, True, vector_width(x.shape[axis]))
    return GemmOperand(read, extent, False, vector_width(x.shape[axis]) if mn_axis and axis == mn_axis % rank else 1)


def _windowed(
    body: FusedBody, source: Node, group: Position, axes: Axes, point: Position, shifts: Position, channel: Index
) -> Value:
    position = (p * axis.step + shift for axis, p, shift in zip(axes, point, shifts, strict=True))
    return body.k.padded(partial(body.value, source), (*group, *position, channel), source.shape, 0)


def _taps_per_element(axes: Axes) -> float:
    """Return how many times the windows cover an element of their source, on average."""
    return math.prod(axis.kernel * typical(axis.points) / typical(axis.source) for axis in axes)


def _shifts(k: Builder, axes: Sequence[Axis], tap: Position) -> Position:
    return tuple(k.look_up([shift for _, shift in axis.phases[0]], t) for axis, t in zip(axes, tap, strict=True))


@dataclass(frozen=True, kw_only=True)
class GpuGemm(TiledGemm, RaggedGemm):
    """`result[split, g, p, n] = sum over the split's tap, c of source[g, p + tap, c] * weights[g, tap, c, n]`

    Each phase of a strided data gradient is a GEMM of its own, with only the taps that it needs.
    """

    axes: Axes

    @property
    def _m_blocks(self) -> int:
        return ceil_div(math.prod(axis.points for axis in self.axes), self.tiling.bm)

    @property
    def _phase_counts(self) -> list[int]:
        return [len(axis.phases) for axis in self.axes]

    def partial_count(self, node: Node, reduced: tuple[int, ...]) -> int | None:
        axes = range(len(node.shape) - 1)[-len(self.axes) :]
        matches = set(reduced) == {axis for axis in axes if not is_one(node.shape[axis])}
        side_by_side = self.tiling.bn // self.lanes(node.shape[-1]) <= self.tiling.threads
        return self._m_blocks * math.prod(self._phase_counts) if matches and side_by_side else None

    def reads(self, node: Node, operand: int) -> float:
        n_blocks = ceil_div(typical(node.shape[-1]), self.tiling.bn)
        return self.passes_over(node, operand, self._m_blocks if operand else _taps_per_element(self.axes) * n_blocks)

    @staticmethod
    def _terms(k: Builder, taps: Sequence[int], channels: int, phase: Index) -> Index:
        """Return the K of a phase. A run-time factor stays out of the table, whose bounds are constants."""
        return (
            k.look_up(taps, phase) * channels
            if is_dynamic(channels)
            else k.look_up([n * channels for n in taps], phase)
        )

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, weights = node.inputs[:2]
        axes, phases, points = self.axes, taps_by_phase(self.axes), [axis.points for axis in self.axes]
        outer, channels, N = node.shape[: -len(axes) - 1], source.shape[-1], node.shape[-1]
        grid = k.parallel(*outer, self._m_blocks, len(phases), ceil_div(N, self.tiling.bn))
        split, group, (m_block, phase, n_block) = grid[0], grid[1:-3], grid[-3:]
        K = self._terms(k, [len(taps) for taps in phases], channels, phase)
        wanted = body.value(node.inputs[2], ()).as_index(0, channels) if self.counts == "terms" else K
        if self.counts == "rows":
            wanted = self.is_in_use(node, body, m_block * self.tiling.bm).astype(int32).as_index(0, 1) * channels

        def tap_of(k_index: Index) -> tuple[Position, Position]:
            """Return the kernel position and the shifts of the tap that a K index belongs to."""
            if len(phases) == 1:
                tap = unravel(k_index // channels, [axis.kernel for axis in axes])
                return tap, _shifts(k, axes, tap)
            taps, firsts = [tap for taps in phases for tap in taps], [0, *itertools.accumulate(map(len, phases))]
            entry = (k.look_up(firsts[:-1], phase) + k_index // channels).at_most(len(taps) - 1)
            tables = zip(*(tap.position + tap.shifts for tap in taps), strict=True)
            found = tuple(k.look_up(table, entry) for table in tables)
            return found[: len(axes)], found[len(axes) :]

        def read_a(row: Index, k_index: Index) -> Value:
            point = unravel(self.row_at(node, body, row), points)
            value = _windowed(body, source, group, axes, point, tap_of(k_index)[1], k_index % channels)
            return select(self.is_in_use(node, body, row), value, 0)

        def read_b(column: Index, k_index: Index) -> Value:
            return body.value(weights, (*group, *tap_of(k_index)[0], k_index % channels, column))

        def place(row: Index) -> tuple[Position, Value]:
            position = unravel(self.row_at(node, body, row), points)
            parts = zip(position, self._phase_counts, unravel(phase, self._phase_counts), strict=True)
            pairs = [(point * count + own, axis.size) for (point, count, own), axis in zip(parts, axes, strict=True)]
            exists = all_of([within(row, math.prod(points)), *itertools.starmap(within, pairs)])
            return (split, *group, *(index.at_most(size - 1) for index, size in pairs)), exists

        tile, blocks = GemmTile(k, self.tiling, node.dtype), (m_block, n_block)
        has_adjacent_rows = axes[-1] == Axis.plain(axes[-1].size) and self.counts != "rows"
        a = _operand(read_a, math.prod(points), source, -1, -2 if has_adjacent_rows else None)
        tile.multiply(a, [_operand(read_b, N, weights, -2, -1)], blocks, self.k_blocks(split, wanted), K)
        self.finish(tile, body, place, blocks, slot=m_block * len(phases) + phase)


@dataclass(frozen=True, kw_only=True)
class GpuWeightGradient(TiledGemm):
    """`result[split, g, tap, c, n] = sum over the split's p of source[g, p + tap, c] * upstream[g, p, n]`"""

    axes: Axes

    def reads(self, node: Node, operand: int) -> float:
        m_blocks = ceil_div(math.prod(node.shape[2:-1]), self.tiling.bm)
        n_blocks = ceil_div(typical(node.shape[-1]), self.tiling.bn)
        return self.passes_over(node, operand, m_blocks if operand else _taps_per_element(self.axes) * n_blocks)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (source, upstream), tiling = node.inputs, self.tiling
        (splits, groups, *row_shape, N), points = node.shape, [axis.points for axis in self.axes]
        rows, K = math.prod(row_shape), Index(math.prod(points))
        split, group, *blocks = k.parallel(splits, groups, ceil_div(rows, tiling.bm), ceil_div(N, tiling.bn))

        def read_a(row: Index, k_index: Index) -> Value:
            *tap, channel = unravel(row, row_shape)
            shifts = _shifts(k, self.axes, tuple(tap))
            return _windowed(body, source, (group,), self.axes, unravel(k_index, points), shifts, channel)

        def read_b(column: Index, k_index: Index) -> Value:
            return body.value(upstream, (group, *unravel(k_index, points), column))

        def operand(read: TileReader, count: int, x: Node) -> GemmOperand:
            by_channel = x.innermost == len(x.shape) - 1
            return GemmOperand(read, count, not by_channel, vector_width(x.shape[-1]) if by_channel else 1)

        tile, corner = GemmTile(k, tiling, node.dtype), (blocks[0], blocks[1])
        a, b = operand(read_a, rows, source), operand(read_b, N, upstream)
        tile.multiply(a, [b], corner, self.k_blocks(split, K), K)
        self.finish(tile, body, lambda row: ((split, group, *unravel(row, row_shape)), within(row, rows)), corner)


@dataclass(frozen=True, kw_only=True)
class GpuGateGemm(TiledGemm):
    """Computes `Gates`. A thread holds the same columns of every gate, so that the cell can be the epilogue."""

    parts: int

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return 0 if operand < self.parts and axis == 0 else None

    def reads(self, node: Node, operand: int) -> float:
        lengths = (self.tiling.bm, self.tiling.bn)
        axis = int(operand < self.parts)
        return self.passes_over(node, operand, ceil_div(node.shape[axis], lengths[axis]))

    def lanes(self, N: int) -> int:
        """Give each element its own thread if there are enough, since a step has few elements and a long epilogue."""
        return 1 if self.tiling.slices > 1 else vector_width(N)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        parts, weights, (rows, N) = node.inputs[: self.parts], node.inputs[self.parts :], node.shape
        m_block, n_block = k.parallel(ceil_div(rows, self.tiling.bm), ceil_div(N, self.tiling.bn))
        wanted, K = body.rows_to_compute(0), Index(weights[0].shape[0])
        if wanted.terms:
            k.proceed_if(index_value(m_block * self.tiling.bm) < index_value(wanted))
        lanes = vector_width(known_divisor(*(part.shape[1] for part in parts)))

        def read_a(line: Index, k_index: Index) -> Value:
            row, vector = body.row(0, line), k_index // lanes
            first, value = 0, None
            for part in parts:
                width = part.shape[1] // lanes
                own = body.value(part, (row, (vector - first).clamp(width) * lanes + lane(lanes)))
                value = own if value is None else select(index_value(vector) < first, value, own)
                first += width
            assert value is not None
            return value

        def read_b(x: Node, column: Index, k_index: Index) -> Value:
            return body.value(x, (k_index, column))

        def place(line: Index) -> tuple[Position, Value]:
            exists = literal(True, boolean) if line.is_below(wanted.low) else index_value(line) < index_value(wanted)
            return (body.row(0, line.at_most(rows - 1)),), exists

        tile, blocks = GemmTile(k, self.tiling, node.dtype, len(weights)), (m_block, n_block)
        rights = [_operand(partial(read_b, x), N, x, 0, -1) for x in weights]
        tile.multiply(GemmOperand(read_a, rows, True, lanes), rights, blocks, self.k_blocks(ZERO, K), K)
        self.finish(tile, body, place, blocks)
