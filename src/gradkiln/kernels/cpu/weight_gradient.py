"""The weight gradient of a convolution or a dense layer, as a split-K GEMM: C = A.T @ B, summed over all positions.

A is the input and B the upstream gradient. The names are the forward pass's, so the sum runs over M, and C has a row
for each tap and each of the K input channels. A task owns a block of C, (taps * KC) x NC, and a share of the M blocks.
For each of those it packs A once for all taps, packs B into panels of NR columns, and runs the microkernel with one
position as a step. Each share, or split, leaves a partial C. A later kernel adds these in a fixed order.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.block_grid import BlockGrid, WorkShare
from gradkiln.kernels.cpu.gemm import BlockedOp
from gradkiln.kernels.cpu.microkernel import Microkernel
from gradkiln.kernels.cpu.pack_input import PackedInput
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import taps_by_phase
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, ravel
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, literal
from gradkiln.sizes.dims import typical


@dataclass(frozen=True, kw_only=True)
class SplitSumOp(BlockedOp):
    """A kernel op whose result's first axis holds partial sums, each over its own range of M blocks."""

    def reads(self, node: Node, operand: int) -> float:
        plan, (*_, K, N) = self.blocking, map(typical, node.shape)
        times = ceil_div(K, plan.kc) if operand else plan.m_blocks.rereads * ceil_div(N, plan.nc)
        return self.passes_over(node, operand, times)

    def corners(self, k: Builder, split: Index) -> Iterator[Position]:
        grid = self.blocking.m_blocks.grid
        return map(grid.corner, WorkShare(split, self.blocking.splits).numbers(k, grid.count))

    def ragged_corners(self, k: Builder, split: Index, points: Index) -> Iterator[Position]:
        """Yield this split's blocks among the first `points` rows. The splits interleave, so that all get work."""
        grid, splits = self.blocking.m_blocks.grid, self.blocking.splits
        wanted = (points + (grid.volume - 1)) // grid.volume
        for number in k.serial(0, (wanted - split + (splits - 1)) // splits):
            yield grid.corner((number * splits + split).at_most(grid.count - 1))

    def zeros(self, k: Builder, node: Node, count: int) -> Buffer:
        buffer = k.scratch(node.dtype, count)
        self.clear(k, buffer, count)
        return buffer

    def clear(self, k: Builder, buffer: Buffer, count: int) -> None:
        for offset in k.vectors(count, self.blocking.tile.lanes):
            k.store(buffer, offset, literal(0, buffer.dtype))


@dataclass(frozen=True, kw_only=True)
class CpuWeightGradient(SplitSumOp):
    """`result[split, g, tap, c, n] = sum over the split's p of source[g, p + tap, c] * upstream[g, p, n]`

    An optional third operand counts the leading positions; the operands are zero after those. If `k_lanes` is over 1,
    c counts K steps, and column n takes the source's channel `c * k_lanes + n % k_lanes`.
    """

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, upstream, *ragged = node.inputs
        plan, m_blocks, tile = self.blocking, self.blocking.m_blocks, self.blocking.tile
        splits, groups, *kernel, K, N = node.shape
        blocks = ceil_div(K, plan.kc), ceil_div(N, plan.nc)
        split, group, k_block, n_block = k.parallel(splits, groups, *blocks)

        (taps,) = taps_by_phase(m_blocks.axes)
        points, row_count = m_blocks.grid.volume, len(taps) * plan.kc
        packed = PackedInput.like(k, m_blocks, plan.channels, source, plan.k_lanes)
        panels = k.scratch(node.dtype, points * plan.nc)
        results = self.zeros(k, node, row_count * plan.nc)
        tap_offsets = [packed.offset_of_tap(tap) for tap in taps]
        offset_of_point = packed.point_table()

        def in_panels(panel: Index, point: Index, column: Index) -> Index:
            return (panel * points + point) * tile.nr + column

        def b_row(panel: Index, point: Index, column: Index) -> Value:
            return k.load(panels, in_panels(panel, point, column))

        counts = [body.value(count, ()).as_index(0, source.shape[1]) for count in ragged]
        for corner in self.ragged_corners(k, split, *counts) if counts else self.corners(k, split):
            for first, count in k.block(k_block, source.shape[-1], plan.channels):
                packed.fill(lambda at: body.value(source, (group, *at)), corner, first, count, tile.lanes)
            for first, width in k.block(n_block, N, plan.nc):
                for within in k.grid(m_blocks.grid.lengths):
                    for column in k.vectors(width, tile.lanes):
                        at = (group, *map(Index.__add__, corner, within), first + column)
                        value = k.padded(partial(body.value, upstream), at, upstream.shape, 0)
                        point = ravel(within, m_blocks.grid.lengths)
                        k.store(panels, in_panels(column // tile.nr, point, column % tile.nr), value)
            for panel in k.serial_outlined(0, plan.panels_in(n_block, N)):
                for rows in tile.row_groups(k, row_count):
                    sums = Microkernel(k, tile, results, [row * plan.nc + panel * tile.nr for row in rows])
                    starts = [
                        k.look_up(tap_offsets, row // plan.kc) + plan.channels_of(row % plan.kc) * packed.channel_stride
                        for row in rows
                    ]
                    for point in tile.steps(k, Index(points), points):
                        shift = offset_of_point(point)
                        sums.add_outer_product(packed.buffer, [s + shift for s in starts], partial(b_row, panel, point))
                    sums.accumulate()

        grid = BlockGrid(node.shape, (1, 1, *kernel, plan.kc, plan.nc))
        corner = (split, group, *(ZERO for _ in kernel), k_block * plan.kc)
        self.finish(body, results, grid, corner, n_block)
