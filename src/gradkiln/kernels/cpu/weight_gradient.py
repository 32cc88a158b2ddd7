"""The weight gradient of a convolution or a dense layer, as a split-K GEMM: C = A.T @ B, summed over all positions.

A is the input and B the upstream gradient. The names are the forward pass's, so the sum runs over M, and C has a row
for each tap and each of the K input channels. A task owns a block of C, (taps * KC) x NC, and a share of the M blocks.
For each of those it packs A once for all taps, packs B into panels of NR columns, and runs the microkernel with one
position as a step. Each share, or split, leaves a partial C. A later kernel adds these in a fixed order.

The microkernel prefetches the next M block, or else the packing would wait for memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.block_grid import BlockGrid, WorkShare
from gradkiln.kernels.cpu.gemm import BlockedOp
from gradkiln.kernels.cpu.microkernel import Microkernel
from gradkiln.kernels.cpu.pack_input import PackedInput
from gradkiln.kernels.cpu.prefetch_queue import PrefetchQueue
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import taps_by_phase
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, ravel, unravel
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

    def _blocks(self, node: Node, body: FusedBody, split: Index) -> Iterator[tuple[Index, Index]]:
        """Yield the number of each M block of a split, and that of the next one."""
        k, grid, splits = body.k, self.blocking.m_blocks.grid, self.blocking.splits
        if len(node.inputs) == 2:
            numbers, step = WorkShare(split, splits).numbers(k, grid.count), 1
        else:  # The splits interleave, so that all get a part of the leading positions.
            points = body.value(node.inputs[2], ()).as_index(0, grid.sizes[0])
            wanted = (points + (grid.volume - 1)) // grid.volume
            turns = k.serial(0, (wanted - split + (splits - 1)) // splits)
            numbers, step = ((turn * splits + split).at_most(grid.count - 1) for turn in turns), splits
        return ((number, (number + step).at_most(grid.count - 1)) for number in numbers)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, upstream = node.inputs[:2]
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
        offset_of_point, queue = packed.point_table(), PrefetchQueue(body, node.dtype)

        def in_panels(panel: Index, point: Index, column: Index) -> Index:
            return (panel * points + point) * tile.nr + column

        def b_row(panel: Index, point: Index, column: Index) -> Value:
            return k.load(panels, in_panels(panel, point, column))

        def read_source(at: Position) -> Value:
            return body.value(source, (group, *at))

        def queue_block(corner: Position) -> None:
            def read_upstream(point: Index, column: Index) -> Value:
                row = map(Index.__add__, corner, unravel(point, m_blocks.grid.lengths))
                return body.value(upstream, (group, *map(Index.clamp, row, m_blocks.grid.sizes), left + column))

            top, left = k_block * plan.kc, n_block * plan.nc
            packed.prefetch(queue, read_source, corner, top, (K - top).at_most(plan.kc))
            queue.add(read_upstream, points, (N - left).at_most(plan.nc))

        for block, following in self._blocks(node, body, split):
            corner = m_blocks.grid.corner(block)
            for first, count in k.block(k_block, source.shape[-1], plan.channels):
                packed.fill(read_source, corner, first, count, tile.lanes)
            for first, width in k.block(n_block, N, plan.nc):
                for within in k.grid(m_blocks.grid.lengths):
                    for column in k.vectors(width, tile.lanes):
                        at = (group, *map(Index.__add__, corner, within), first + column)
                        value = k.padded(partial(body.value, upstream), at, upstream.shape, 0)
                        point = ravel(within, m_blocks.grid.lengths)
                        k.store(panels, in_panels(column // tile.nr, point, column % tile.nr), value)
            if plan.k_lanes == 1:
                queue_block(m_blocks.grid.corner(following))
            calls = Index(ceil_div(row_count, tile.mr) * (points // tile.steps_per_call))
            for panel, prefetch in queue.outlined_loop(plan.panels_in(n_block, N), calls):
                for rows in tile.row_groups(k, row_count):
                    sums = Microkernel(k, tile, results, [row * plan.nc + panel * tile.nr for row in rows])
                    starts = [
                        k.look_up(tap_offsets, row // plan.kc) + plan.channels_of(row % plan.kc) * packed.channel_stride
                        for row in rows
                    ]
                    for point in tile.steps_calling(k, Index(points), prefetch):
                        shift = offset_of_point(point)
                        sums.add_outer_product(packed.buffer, [s + shift for s in starts], partial(b_row, panel, point))
                    sums.accumulate()

        grid = BlockGrid(node.shape, (1, 1, *kernel, plan.kc, plan.nc))
        corner = (split, group, *(ZERO for _ in kernel), k_block * plan.kc)
        self.finish(body, results, grid, corner, n_block)
