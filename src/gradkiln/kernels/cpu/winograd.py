"""Winograd convolution F(m x m, 3 x 3), for the forward pass and both gradients. m is 2 or 4.

The output is cut into m x m tiles, each of which reads an (m + 2) x (m + 2) patch of the input. Once patches and
filters are transformed, each position in a patch, called a place, is a GEMM of its own: (tiles, K) times (K, N).
For each KC channels, a task transforms a block of patches and runs the microkernel at every place. At the end it
transforms the sums back into tiles. All of that stays in its scratch, except for filters that many tasks share.
Meanwhile the microkernel prefetches what the next transforms and the epilogue will touch.

The data gradient is the same with flipped filters. The weight gradient transforms patches and the upstream gradient's
tiles, sums (K, tiles) times (tiles, N) at every place, split as in `weight_gradient.py`, and transforms that to 3 x 3.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.block_grid import BlockGrid, WorkShare
from gradkiln.kernels.cpu.gemm import MBlockedOp, queue_epilogue
from gradkiln.kernels.cpu.loop_nest import Region, sweep_columns
from gradkiln.kernels.cpu.pack_input import MBlocks
from gradkiln.kernels.cpu.pack_weights import queue_panel
from gradkiln.kernels.cpu.prefetch_queue import PrefetchQueue
from gradkiln.kernels.cpu.weight_gradient import SplitSumOp
from gradkiln.kernels.cpu.winograd_operands import Filters, Matrices, Patches
from gradkiln.kernels.cpu.winograd_transforms import Transform2d, WinogradScheme
from gradkiln.kernels.domain import constant_reader
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import Axis
from gradkiln.loops.builder import CACHE_LINE, Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, ravel
from gradkiln.loops.values import Value, index_value
from gradkiln.sizes.dims import typical


@dataclass(frozen=True, kw_only=True)
class WinogradGemm(MBlockedOp):
    """Computes the same as `CpuGemm`, but may flip the filters. The blocking's M points are tiles of the result."""

    scheme: WinogradScheme
    flipped: bool

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        _GemmTask(self, node, body).emit()


class _GemmTask:
    def __init__(self, op: WinogradGemm, node: Node, body: FusedBody) -> None:
        k, plan, scheme, (source, self._weights) = body.k, op.blocking, op.scheme, node.inputs
        self._k, self._body, self._node, self._plan, self._scheme = k, body, node, plan, scheme
        self._grid, self._K, self._N = plan.m_blocks.grid, source.shape[-1], node.shape[-1]
        # Neighbouring tasks share the weights, which are the larger part of what a task reads.
        counts = (node.shape[0], ceil_div(self._N, plan.nc), self._grid.count)
        self._group, self._n_block, self._m_block = k.parallel(*counts)
        self._corner = self._grid.corner(self._m_block)

        self._square = Transform2d(k, node.dtype, scheme, plan.tile.lanes)
        self._patches = Patches(body, source, plan.m_blocks, plan.kc, self._square)
        self._inputs = Matrices(k, node.dtype, scheme, (self._grid.volume, plan.kc))
        self._products = Matrices(k, node.dtype, scheme, (self._grid.volume, plan.nc))
        self._filters = Filters(body, self._weights, scheme, plan.tile, plan.kc, op.flipped)
        self._own_panel = None if plan.shared_pack else Matrices(k, node.dtype, scheme, (plan.kc, plan.tile.nr))
        self._queue = PrefetchQueue(body, node.dtype)

    def _in_result(self, tiles: Position) -> Position:
        batch, *others = tiles
        return batch, *(number * self._scheme.outputs for number in others)

    def emit(self) -> None:
        k, plan, group = self._k, self._plan, self._group
        first_panel = self._n_block * plan.panels
        self._patches.clear()
        for k_block in k.serial(0, ceil_div(self._K, plan.kc)):
            self._patches.transform(self._scheme.of_patch, group, self._corner, k_block, self._inputs.writer)
            for panel in k.serial(0, plan.panels_in(self._n_block, self._N)):
                if self._own_panel:
                    self._filters.transform((group, first_panel + panel, k_block), self._own_panel.writer)
                for place in k.serial(0, self._scheme.patch**2):
                    self._queue_next(k_block, panel, place)
                    self._multiply(k_block, panel, place)
        self._finish()

    def _queue_next(self, k_block: Index, panel: Index, place: Index) -> None:
        plan, places, k_blocks = self._plan, self._scheme.patch**2, ceil_div(self._K, self._plan.kc)
        share = WorkShare(panel * places + place, plan.panels * places)
        # A worker mostly takes tasks in order, so the next M block follows the last K block.
        corner = self._grid.corner((self._m_block + (k_block + 1) // k_blocks) % self._grid.count)
        self._patches.queue(self._queue, self._group, corner, (k_block + 1) % k_blocks, share)
        if self._own_panel:
            where = (self._group, self._n_block * plan.panels + panel)
            steps = ((k_block + 1) % k_blocks * plan.kc, plan.kc)
            queue_panel(self._queue, self._body, self._weights, where, steps, plan.tile, WorkShare(place, places))
        with self._k.when(index_value(k_block).equals(k_blocks - 1)):
            batch, *tiles = self._grid.lengths
            block = BlockGrid(self._node.shape, (1, batch, *(n * self._scheme.outputs for n in tiles), plan.nc))
            origin = (self._group, *self._in_result(self._corner), self._n_block * plan.nc)
            queue_epilogue(self._queue, block, origin, share)

    def _weight(self, k_block: Index, panel: Index, place: Index, step: Index, column: Index) -> Value:
        if self._own_panel:
            return self._own_panel.load(place, step, column)
        panel = self._n_block * self._plan.panels + panel
        return self._body.value(self._weights, (self._group, panel, place, k_block * self._plan.kc + step, column))

    def _prefetch_weights(self, k_block: Index, panel: Index, place: Index, step: Index, first_row: Index) -> None:
        """Prefetch shared weights for the next place. The groups of rows divide a step's cache lines among them."""
        tile, line = self._plan.tile, CACHE_LINE // self._node.dtype.itemsize
        lines = ceil_div(tile.nr, line)
        each = ceil_div(lines, max(typical(self._grid.volume) // tile.mr, 1))
        with self._k.prefetch_only():
            for number in range(each):
                column = (first_row // tile.mr * each + number) % lines * line
                self._weight(k_block, panel, place + 1, step, column + lane(2))

    def _multiply(self, k_block: Index, panel: Index, place: Index) -> None:
        k, plan, tile = self._k, self._plan, self._plan.tile
        steps, tiles = (self._K - k_block * plan.kc).at_most(plan.kc), self._grid.volume
        for _, prefetch in self._queue.outlined_loop(Index(1), Index(tiles // tile.mr), steps // tile.steps_per_call):
            for rows in tile.row_groups(k, tiles):
                sums = self._products.microkernel(tile, place, rows, panel * tile.nr)
                is_whole = len(rows) == tile.mr
                for step in tile.steps_calling(k, steps, prefetch if is_whole else lambda: None):
                    if is_whole and plan.shared_pack:
                        self._prefetch_weights(k_block, panel, place, step, rows[0])
                    offsets = [self._inputs.offset(place, row, step) for row in rows]
                    weights = partial(self._weight, k_block, panel, place, step)
                    sums.add_outer_product(self._inputs.buffer, offsets, weights)
                sums.accumulate(k_block)

    def _finish(self) -> None:
        """Transform the sums back, one vector of columns at a time, and run the epilogue over each tile in turn."""
        k, body, scheme, lanes = self._k, self._body, self._scheme, self._plan.tile.lanes
        outputs, anchor = k.scratch(self._node.dtype, scheme.outputs**2 * lanes), body.fusion.anchor
        assert anchor is not None
        pixels = BlockGrid(self._node.shape[2:4], (scheme.outputs,) * 2)

        def in_tile(i: Index, j: Index, width: int) -> Index:
            return (i * scheme.outputs + j) * lanes + lane(width)

        def keep(i: Index, j: Index, value: Value) -> None:
            k.store(outputs, in_tile(i, j, value.lanes), value)

        def rows(column: Index) -> Iterator[Position]:
            for point in self._grid.points(k, self._corner):
                number = ravel(list(map(Index.__sub__, point, self._corner)), self._grid.lengths)
                self._square.apply(scheme.to_outputs, scheme.patch, self._products.reader(number, column), keep)
                batch, top, left = self._in_result(point)
                for i, j in pixels.points(k, (top, left)):
                    place = in_tile(i - top, j - left, column.lanes)
                    body.given[anchor] = constant_reader(k.load(outputs, place))
                    yield self._group, batch, i, j

        origin = (self._group, *self._in_result(self._corner))
        for first, width in k.block(self._n_block, self._N, self._plan.nc):
            for column in k.vectors(width, lanes):
                region = Region(partial(rows, column), origin, first + column.first_lane, column.lanes)
                sweep_columns(k, body, region, lanes, self._m_block)


@dataclass(frozen=True, kw_only=True)
class WinogradWeightGradient(SplitSumOp):
    """Computes the same as `CpuWeightGradient`. The blocking's M points are tiles of the upstream gradient."""

    scheme: WinogradScheme

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (source, upstream), scheme, plan, tile = node.inputs, self.scheme, self.blocking, self.blocking.tile
        (splits, groups, *_, K, N), grid = node.shape, plan.m_blocks.grid
        blocks = ceil_div(K, plan.kc), ceil_div(N, plan.nc)
        split, group, k_block, n_block = k.parallel(splits, groups, *blocks)

        side, places, square = scheme.outputs, scheme.patch**2, Transform2d(k, node.dtype, scheme, tile.lanes)
        taps = (tuple((tap, tap) for tap in range(side)),)
        tiled = [Axis(ceil_div(size, side), size, side, side, taps) for size in upstream.shape[2:4]]
        patches = Patches(body, source, plan.m_blocks, plan.kc, square)
        tiles = Patches(body, upstream, MBlocks((plan.m_blocks.axes[0], *tiled), grid), plan.nc, square)
        inputs = Matrices(k, node.dtype, scheme, (grid.volume, plan.kc))
        gradients = Matrices(k, node.dtype, scheme, (grid.volume, plan.nc))
        products = Matrices(k, node.dtype, scheme, (plan.kc, plan.nc))
        self.clear(k, products.buffer, products.size)
        queue, block = PrefetchQueue(body, node.dtype), BlockGrid(node.shape, (1, 1, 1, 3, 3, plan.kc, plan.nc))
        origin = (split, group, ZERO, ZERO, ZERO, k_block * plan.kc)

        def factor(place: Index, point: Index, left: Index, column: Index) -> Value:
            return gradients.load(place, point, left + column)

        def multiply(place: Index) -> None:
            panels, points = plan.panels_in(n_block, N), Index(grid.volume)
            calls = (Index(plan.kc // tile.mr), points // tile.steps_per_call)
            for panel, prefetch in queue.outlined_loop(panels, *calls):
                for rows in tile.row_groups(k, plan.kc):
                    sums = products.microkernel(tile, place, rows, panel * tile.nr)
                    for point in tile.steps_calling(k, points, prefetch if len(rows) == tile.mr else lambda: None):
                        offsets = [inputs.offset(place, point, row) for row in rows]
                        sums.add_outer_product(inputs.buffer, offsets, partial(factor, place, point, panel * tile.nr))
                    sums.accumulate()

        first, count = WorkShare(split, plan.splits).bounds(grid.count)
        for number in k.serial(0, count):
            corner, following = (grid.corner((first + n).at_most(grid.count - 1)) for n in (number, number + 1))
            patches.clear()
            tiles.clear()
            patches.transform(scheme.of_patch, group, corner, k_block, inputs.writer)
            tiles.transform(scheme.evaluated, group, corner, n_block, gradients.writer)
            for place in k.serial(0, places):
                share, is_last = WorkShare(place, places), index_value(number + 1).equals(index_value(count))
                with k.when(~is_last):
                    patches.queue(queue, group, following, k_block, share)
                    tiles.queue(queue, group, following, n_block, share)
                with k.when(is_last):
                    queue_epilogue(queue, block, (*origin, n_block * plan.nc), share)
                multiply(place)

        results = k.scratch(node.dtype, block.volume)

        def write(row: Index, column: Index, i: Index, j: Index, value: Value) -> None:
            k.store(results, ravel((0, 0, 0, i, j, row, column), block.lengths), value)

        for row in k.serial(0, plan.kc):
            for column in k.vectors(plan.nc, tile.lanes):
                square.apply(scheme.to_weights, scheme.patch, products.reader(row, column), partial(write, row, column))
        self.finish(body, results, block, origin, n_block)
