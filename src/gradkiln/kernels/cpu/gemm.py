"""The CPU's implicit GEMM, which computes a convolution and its data gradient without an im2col matrix.

M is the output positions and N the output channels. The sum runs over the K input channels and the taps, which are the
positions in the filter. A task owns a block of C, one M block by NC columns, and keeps it in scratch. As in BLIS:

    for each block of KC channels:  pack the input that the M block reads, once for all taps
      for each panel of NR columns: pack B as (taps, KC, NR), unless a separate kernel has done so for all tasks
        for each MR rows:           run the microkernel over the taps and KC, and add its tile to C

A tap is only an offset into packed A, whose elements are broadcast. A strided data gradient runs the last loop once for
each phase (see `Axis`). The fused element-wise work, or epilogue, then runs over C while that is still in cache.
The microkernel prefetches the next panel of B, the next block of the input, and the epilogue's operands.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu.block_grid import BlockGrid, WorkShare
from gradkiln.kernels.cpu.blocking import Blocking
from gradkiln.kernels.cpu.loop_nest import Region, sweep_columns
from gradkiln.kernels.cpu.microkernel import Microkernel
from gradkiln.kernels.cpu.pack_input import PackedInput
from gradkiln.kernels.cpu.pack_weights import pack_panel, queue_panel
from gradkiln.kernels.cpu.prefetch_queue import PrefetchQueue
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import taps_by_phase
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, ravel, unravel
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, index_value, select, shuffle
from gradkiln.sizes.dims import typical


def queue_epilogue(queue: PrefetchQueue, block: BlockGrid, corner: Position, share: WorkShare) -> None:
    """Queue a share of what the epilogue will touch in the block of the result at `corner`."""
    *rows, width = block.lengths
    start, count = share.bounds(math.prod(rows))

    def position(row: Index, column: Index) -> Position:
        along = zip(corner, (*unravel(start + row, rows), column.first_lane), block.sizes, strict=True)
        *outer, first = ((origin + within).at_most(size - 1) for origin, within, size in along)
        return *outer, first + lane(column.lanes)

    queue.add_epilogue(position, count, width)


@dataclass(frozen=True, kw_only=True)
class BlockedOp(KernelOp):
    """A kernel op whose tasks each compute one block of the result in scratch, then run the epilogue over it."""

    blocking: Blocking

    def result_at(self, k: Builder, results: Buffer, offset: Index) -> Value:
        return k.load(results, offset)

    def finish(
        self, body: FusedBody, results: Buffer, grid: BlockGrid, corner: Position, n_block: Index, slot: Index = ZERO
    ) -> None:
        """Run the epilogue over the block `results` at (`corner`, `n_block`). Reductions fill partial result `slot`."""
        k, anchor = body.k, body.fusion.anchor
        assert anchor is not None
        rows = BlockGrid(grid.sizes[:-1], grid.lengths[:-1])
        for first, width in k.block(n_block, grid.sizes[-1], grid.lengths[-1]):

            def result(at: Position, origin: Position = (*corner, first)) -> Value:
                # Along an axis of length 1, `at` holds 0 rather than the loop's variable.
                within = [i - start if size != 1 else 0 for i, start, size in zip(at, origin, grid.sizes, strict=True)]
                return self.result_at(k, results, ravel(within, grid.lengths))

            body.given[anchor] = result
            region = Region(partial(rows.points, k, corner), corner, first, width)
            sweep_columns(k, body, region, self.blocking.tile.lanes, slot)


@dataclass(frozen=True, kw_only=True)
class MBlockedOp(BlockedOp):
    """A kernel op whose result is (*groups, *axes, N), so that its epilogue can reduce over M, as batch norm does."""

    def partial_count(self, node: Node, reduced: tuple[int, ...]) -> int | None:
        axes = range(len(node.shape) - 1)[-len(self.blocking.m_blocks.axes) :]
        matches = set(reduced) == {axis for axis in axes if node.shape[axis] != 1}
        return self.blocking.m_blocks.grid.count if matches else None

    def reads(self, node: Node, operand: int) -> float:
        plan, m_blocks = self.blocking, self.blocking.m_blocks
        n_blocks = ceil_div(typical(node.shape[-1]) * plan.k_lanes, plan.nc)
        return self.passes_over(node, operand, m_blocks.grid.count if operand else m_blocks.rereads * n_blocks)


@dataclass(frozen=True, kw_only=True)
class CpuGemm(MBlockedOp):
    """`result[g, p, n] = sum over tap, c of source[g, p + tap, c] * weights[g, tap, c, n]`

    If `k_lanes` is over 1, the weights are (g, tap, K step, n * k_lanes + lane).
    """

    def result_at(self, k: Builder, results: Buffer, offset: Index) -> Value:
        """Load elements of C, adding up the `k_lanes` adjacent lanes that hold parts of each."""
        k_lanes = self.blocking.k_lanes
        if k_lanes == 1:
            return k.load(results, offset)
        sums = k.load(results, offset.first_lane * k_lanes + lane(offset.lanes * k_lanes))
        while sums.lanes > offset.lanes:
            sums = shuffle(sums, sums, range(0, sums.lanes, 2)) + shuffle(sums, sums, range(1, sums.lanes, 2))
        return sums

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, weights = node.inputs
        plan, m_blocks, tile = self.blocking, self.blocking.m_blocks, self.blocking.tile
        groups = node.shape[: -len(m_blocks.axes) - 1]
        K, N = source.shape[-1] // plan.k_lanes, node.shape[-1] * plan.k_lanes
        # Neighbouring tasks share the larger operand.
        if weights.typical_size > source.typical_size:
            *group, n_block, m_block = k.parallel(*groups, ceil_div(N, plan.nc), m_blocks.grid.count)
        elif node.layout[0] != 0:  # The groups are interleaved, and two cores should not write to one cache line.
            m_block, *group, n_block = k.parallel(m_blocks.grid.count, *groups, ceil_div(N, plan.nc))
        else:
            *group, m_block, n_block = k.parallel(*groups, m_blocks.grid.count, ceil_div(N, plan.nc))
        corner, first_panel = m_blocks.grid.corner(m_block), n_block * plan.panels
        k_blocks, panels = ceil_div(source.shape[-1], plan.channels), ceil_div(N, tile.nr)
        stop_panel, origin = (first_panel + plan.panels).at_most(panels), (*group, *m_blocks.result_corner(corner))
        grid = BlockGrid(node.shape, (*(1 for _ in groups), *m_blocks.results.lengths, plan.nc // plan.k_lanes))
        # With few channels, as in a stem, the microkernel's loop is too short to pace prefetches.
        queue, prefetches = PrefetchQueue(body, node.dtype), plan.k_lanes == 1 and typical(plan.kc) >= tile.lanes

        packed = PackedInput.like(k, m_blocks, plan.channels, source, plan.k_lanes)
        results = k.scratch(node.dtype, m_blocks.results.volume * plan.nc)
        panel_shape = (math.prod(m_blocks.kernel), plan.kc, tile.nr)
        own_panel = None if plan.shared_pack else k.scratch(node.dtype, math.prod(panel_shape))
        phases = taps_by_phase(m_blocks.axes)
        # These tables list the taps, phase after phase: each one's offset in packed A, and its number in packed B.
        first_taps = [0, *itertools.accumulate(map(len, phases))]
        tap_offsets = [packed.offset_of_tap(tap) for taps in phases for tap in taps]
        tap_numbers = [ravel(tap.position, m_blocks.kernel).constant for taps in phases for tap in taps]

        def b_row(panel: Index, tap: Index, k_block: Index, step: Index, column: Index) -> Value:
            if own_panel is None:
                return body.value(weights, (*group, panel, tap, k_block * plan.kc + step, column))
            return k.load(own_panel, ravel((tap, step, column), panel_shape))

        def a_element(point: Position, shift: Index, step: Index) -> Value:
            offset = packed.offset_of_point(point) + shift + plan.channels_of(step) * packed.channel_stride
            return k.load(packed.buffer, offset)

        def store_panel(tap: Index, step: Index, column: Index, value: Value) -> None:
            assert own_panel is not None
            k.store(own_panel, ravel((tap, step, column), panel_shape), value)

        def multiply(
            k_block: Index, panel: Index, phase: Index, rows: list[Index], prefetch: Callable[[], None] | None
        ) -> None:
            points = [unravel(row, m_blocks.grid.lengths) for row in rows]
            count = (K - k_block * plan.kc).at_most(plan.kc)
            places = [m_blocks.result_row(point, unravel(phase, m_blocks.phase_counts)) for point in points]
            left = (panel - first_panel) * tile.nr
            sums = Microkernel(k, tile, results, [place * plan.nc + left for place in places])
            for entry in k.serial(k.look_up(first_taps[:-1], phase), k.look_up(first_taps[1:], phase)):
                shift, tap = k.look_up(tap_offsets, entry), k.look_up(tap_numbers, entry)
                for step in tile.steps_calling(k, count, prefetch) if prefetch else tile.steps(k, count, K, plan.kc):
                    factors = (a_element(point, shift, step) for point in points)
                    sums.add_products(factors, partial(b_row, panel, tap, k_block, step))
            sums.accumulate(k_block)

        def read_source(at: Position) -> Value:
            return body.value(source, (*group, *at))

        def queue_next(k_block: Index, panel: Index) -> None:
            """A worker mostly takes tasks in order, so the next M block is assumed to follow the last K block."""
            share, next_k = WorkShare(panel - first_panel, plan.panels), (k_block + 1) % k_blocks
            is_last = index_value(panel + 1).equals(index_value(stop_panel))
            b_panel = select(is_last, index_value(first_panel), index_value(panel + 1)).as_index(0, panels - 1)
            b_step = select(is_last, index_value(next_k), index_value(k_block)).as_index(0, k_blocks - 1) * plan.kc
            if own_panel is None:
                length = (K - b_step).at_most(plan.kc) * tile.nr

                def in_panel(tap: Index, offset: Index) -> Value:
                    return body.value(weights, (*group, b_panel, tap, b_step + offset // tile.nr, offset % tile.nr))

                queue.add(in_panel, panel_shape[0], length)
            else:
                queue_panel(queue, body, weights, (*group, b_panel), (b_step, plan.kc), tile)
            next_corner = m_blocks.grid.corner((m_block + (k_block + 1) // k_blocks) % m_blocks.grid.count)
            top = next_k * plan.kc
            packed.prefetch(queue, read_source, next_corner, top, (K - top).at_most(plan.kc), share)
            with k.when(index_value(k_block).equals(k_blocks - 1)):
                queue_epilogue(queue, grid, (*origin, n_block * plan.nc), share)

        for k_block in k.serial(0, k_blocks):
            step_count = (K - k_block * plan.kc).at_most(plan.kc)
            for first, count in k.block(k_block, source.shape[-1], plan.channels):
                packed.fill(read_source, corner, first, count, tile.lanes)
            for panel in k.serial(first_panel, stop_panel):
                if own_panel is not None:
                    for steps in k.block(k_block, K, plan.kc):
                        pack_panel(body, weights, (*group, panel), steps, tile, store_panel)
                if prefetches:
                    queue_next(k_block, panel)
                calls = (Index(m_blocks.grid.volume // tile.mr * len(tap_numbers)), step_count // tile.steps_per_call)
                for _, prefetch in queue.outlined_loop(Index(1), *calls):
                    for phase in k.serial(0, len(phases)):
                        for rows in tile.row_groups(k, m_blocks.grid.volume):
                            is_paced = prefetches and len(rows) == tile.mr
                            multiply(k_block, panel, phase, rows, prefetch if is_paced else None)

        self.finish(body, results, grid, origin, n_block, slot=m_block)
