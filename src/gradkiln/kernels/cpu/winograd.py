"""Winograd convolution F(m x m, 3 x 3), for the forward pass and both gradients. m is 2 or 4.

The output is cut into m x m tiles, each of which reads an (m + 2) x (m + 2) patch of the input. Once patches and
filters are transformed, each position in a patch, called a place, is a GEMM of its own: (tiles, K) times (K, N).
For each KC channels, a task transforms a block of patches and runs the microkernel at every place. At the end it
transforms the sums back into tiles. All of that stays in its scratch, except for filters that many tasks share.

The data gradient is the same with flipped filters. The weight gradient transforms patches and the upstream gradient's
tiles, sums (K, tiles) times (tiles, N) at every place, split as in `weight_gradient.py`, and transforms that to 3 x 3.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gradkiln._dtypes import DType, Shape
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu.block_grid import BlockGrid, WorkShare, even_length
from gradkiln.kernels.cpu.gemm import MBlockedOp
from gradkiln.kernels.cpu.microkernel import Microkernel, RegisterTile
from gradkiln.kernels.cpu.pack_input import MBlocks, PackedInput
from gradkiln.kernels.cpu.pack_weights import pack_panel
from gradkiln.kernels.cpu.weight_gradient import SplitSumOp
from gradkiln.kernels.cpu.winograd_transforms import PatchReader, PatchWriter, Transform, Transform2d, WinogradScheme
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import Axis
from gradkiln.loops.builder import CACHE_LINE, Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, ravel
from gradkiln.loops.values import Value

_TRANSFORM_KC = 32  # A task transforms this many K steps of a panel of shared weights, which keeps its scratch small.
# This takes a row and a column of a matrix, and returns the writer of the transformed patch there.
PatchWriters = Callable[[Index, Index], PatchWriter]


class _Matrices:
    """Scratch for one matrix at each place of a transformed patch."""

    def __init__(self, k: Builder, dtype: DType, scheme: WinogradScheme, shape: Shape) -> None:
        self._k, self._shape, self._side = k, shape, scheme.patch
        # The matrices are an odd number of cache lines apart, so that they do not compete for one cache set.
        line = CACHE_LINE // dtype.itemsize
        self._stride = (ceil_div(math.prod(shape), line) // 2 * 2 + 1) * line
        self.size = scheme.patch**2 * self._stride
        self.buffer = k.scratch(dtype, self.size)

    def offset(self, place: Index, *at: Index) -> Index:
        return place * self._stride + ravel(at, self._shape)

    def load(self, place: Index, *at: Index) -> Value:
        return self._k.load(self.buffer, self.offset(place, *at))

    def microkernel(self, tile: RegisterTile, place: Index, rows: list[Index], left: Index) -> Microkernel:
        return Microkernel(self._k, tile, self.buffer, [self.offset(place, row, left) for row in rows])

    def reader(self, *at: Index) -> PatchReader:
        return lambda row, column: self.load(row * self._side + column, *at)

    def writer(self, *at: Index) -> PatchWriter:
        return lambda row, column, value: self._k.store(self.buffer, self.offset(row * self._side + column, *at), value)


class _Patches:
    """Packs some channels of a block of an image, and transforms each tile's patch."""

    def __init__(self, body: FusedBody, image: Node, m_blocks: MBlocks, channels: int, square: Transform2d) -> None:
        self._body, self._image, self._m_blocks, self._channels = body, image, m_blocks, channels
        self._square, self._lanes = square, square.lanes
        self._packed = PackedInput(body.k, m_blocks, channels, image.dtype)

    def transform(self, transform: Transform, group: Index, corner: Position, block: Index, to: PatchWriters) -> None:
        """Transform channel block `block` of the tiles at `corner`. `to` takes a tile's number and a channel."""
        k, packed, lengths = self._body.k, self._packed, self._m_blocks.grid.lengths
        side = self._m_blocks.axes[-1].kernel

        def read(start: Index, row: Index, column: Index) -> Value:
            return k.load(packed.buffer, start + packed.offset_of_slots((ZERO, row, column)))

        for first, count in k.block(block, self._image.shape[-1], self._channels):
            packed.fill(lambda at: self._body.value(self._image, (group, *at)), corner, first, count, self._lanes)
            for point in k.grid(lengths):
                for channel in k.vectors(count, self._lanes):
                    patch = partial(read, packed.offset_of_point(point) + channel)
                    self._square.apply(transform, side, patch, to(ravel(point, lengths), channel))


def _transform_panel(
    body: FusedBody, weights: Node, scheme: WinogradScheme, tile: RegisterTile, at: Position, kc: int, to: PatchWriters
) -> None:
    """Transform the weights at `at`, which is (group, panel, K block). `to` takes a K step and a column."""
    k, (group, panel, k_block), shape = body.k, at, (3 * 3, kc, tile.nr)
    packed, square = k.scratch(weights.dtype, math.prod(shape)), Transform2d(k, weights.dtype, scheme, tile.lanes)

    def keep(tap: Index, step: Index, column: Index, value: Value) -> None:
        k.store(packed, ravel((tap, step, column), shape), value)

    def read(step: Index, column: Index, row: Index, tap: Index) -> Value:
        return k.load(packed, ravel((row * 3 + tap, step, column), shape))

    for steps in k.block(k_block, weights.shape[-2], kc):
        pack_panel(body, weights, (group, panel), steps, tile, keep)
    for step in k.serial(0, (weights.shape[-2] - k_block * kc).at_most(kc)):
        for column in k.vectors(tile.nr, tile.lanes):
            square.apply(scheme.of_weights, 3, partial(read, step, column), to(step, column))


def _prefetch_panel(
    body: FusedBody, weights: Node, tile: RegisterTile, where: Position, kc: int, share: WorkShare
) -> None:
    """Prefetch part of what `_transform_panel` will read. Hardware prefetchers miss such short, scattered runs."""
    k, (group, panel, k_block), (K, N) = body.k, where, weights.shape[-2:]
    with k.prefetch_only():
        for *tap, step in share.points(k, (3, 3, kc)):
            for first, width in k.block(panel, N, tile.nr):
                for column in k.vectors(width, tile.lanes):
                    body.value(weights, (group, *tap, (k_block * kc + step).at_most(K - 1), first + column))


@dataclass(frozen=True, kw_only=True)
class TransformWeights(KernelOp):
    """Transforms and packs (groups, 3, 3, K, N) as (groups, panels, places, K, NR)."""

    scheme: WinogradScheme
    tile: RegisterTile
    is_used: int

    takes_epilogue = False

    @property
    def numbers(self) -> Sequence[float]:
        return [self.is_used]

    def reads(self, node: Node, operand: int) -> float:
        return self.passes_over(node, 0)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        groups, panels, _, K, _ = node.shape
        length = even_length(K, _TRANSFORM_KC, self.tile.lanes)
        group, panel, k_block = where = k.parallel(self.is_used, groups, panels, ceil_div(K, length))[1:]

        def writer(step: Index, column: Index) -> PatchWriter:
            return lambda i, j, value: body.store(
                node, (group, panel, i * self.scheme.patch + j, k_block * length + step, column), value
            )

        _transform_panel(body, node.inputs[0], self.scheme, self.tile, where, length, writer)


def transformed_weights(weights: Node, scheme: WinogradScheme, tile: RegisterTile, is_used: int) -> Node:
    groups, _, _, K, N = weights.shape
    shape = (groups, ceil_div(N, tile.nr), scheme.patch**2, K, tile.nr)
    return Node(
        TransformWeights(label="pack", scheme=scheme, tile=tile, is_used=is_used), [weights], shape, weights.dtype
    )


@dataclass(frozen=True, kw_only=True)
class WinogradGemm(MBlockedOp):
    """Computes the same as `CpuGemm`. The blocking's M points are tiles of the result."""

    scheme: WinogradScheme

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (source, weights), scheme, plan = node.inputs, self.scheme, self.blocking
        tile, grid, K, N = plan.tile, plan.m_blocks.grid, source.shape[-1], node.shape[-1]
        # Neighbouring tasks share the weights, which are the larger part of what a task reads.
        group, n_block, m_block = k.parallel(node.shape[0], ceil_div(N, plan.nc), grid.count)
        corner, first_panel = grid.corner(m_block), n_block * plan.panels

        square = Transform2d(k, node.dtype, scheme, tile.lanes)
        patches = _Patches(body, source, plan.m_blocks, plan.kc, square)
        inputs = _Matrices(k, node.dtype, scheme, (grid.volume, plan.kc))
        products = _Matrices(k, node.dtype, scheme, (grid.volume, plan.nc))
        own_panel = None if plan.shared_pack else _Matrices(k, node.dtype, scheme, (plan.kc, tile.nr))

        def weight(panel: Index, place: Index, k_block: Index, step: Index, column: Index) -> Value:
            if own_panel is not None:
                return own_panel.load(place, step, column)
            return body.value(weights, (group, panel, place, k_block * plan.kc + step, column))

        side, places, k_blocks = scheme.outputs, scheme.patch**2, ceil_div(K, plan.kc)
        lengths = (1, grid.lengths[0], grid.lengths[1] * side, grid.lengths[2] * side, plan.nc)
        origin = (group, corner[0], corner[1] * side, corner[2] * side)

        for k_block in k.serial(0, k_blocks):
            patches.transform(scheme.of_patch, group, corner, k_block, inputs.writer)
            for panel in k.serial(first_panel, (first_panel + plan.panels).at_most(ceil_div(N, tile.nr))):
                if own_panel is not None:
                    _transform_panel(body, weights, scheme, tile, (group, panel, k_block), plan.kc, own_panel.writer)
                for place in k.serial_outlined(0, places):
                    if own_panel is not None:
                        following = (group, panel, k_block + 1)
                        _prefetch_panel(body, weights, tile, following, plan.kc, WorkShare(place, places))
                    for rows in tile.row_groups(k, grid.volume):
                        left = (panel - first_panel) * tile.nr
                        sums = products.microkernel(tile, place, rows, left)
                        steps = (K - k_block * plan.kc).at_most(plan.kc)
                        for step in tile.steps(k, steps, K, plan.kc):
                            offsets = [inputs.offset(place, row, step) for row in rows]
                            sums.add_outer_product(inputs.buffer, offsets, partial(weight, panel, place, k_block, step))
                        sums.accumulate(k_block)

        results = k.scratch(node.dtype, math.prod(lengths))

        def write(point: Position, column: Index, i: Index, j: Index, value: Value) -> None:
            k.store(results, ravel((0, point[0], point[1] * side + i, point[2] * side + j, column), lengths), value)

        for point in k.grid(grid.lengths):
            for column in k.vectors(plan.nc, tile.lanes):
                sums_of_tile = products.reader(ravel(point, grid.lengths), column)
                square.apply(scheme.to_outputs, scheme.patch, sums_of_tile, partial(write, point, column))
        self.finish(body, results, BlockGrid(node.shape, lengths), origin, n_block, slot=m_block)


@dataclass(frozen=True, kw_only=True)
class WinogradWeightGradient(SplitSumOp):
    """Computes the same as `CpuWeightGradient`. The blocking's M points are tiles of the upstream gradient."""

    scheme: WinogradScheme

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (source, upstream), scheme, plan, tile = node.inputs, self.scheme, self.blocking, self.blocking.tile
        (splits, groups, *_, K, N), grid = node.shape, plan.m_blocks.grid
        blocks = ceil_div(K, plan.kc), ceil_div(N, plan.nc)
        split, group, k_block, n_block = k.parallel(splits, groups, *blocks)

        side, square = scheme.outputs, Transform2d(k, node.dtype, scheme, tile.lanes)
        taps = (tuple((tap, tap) for tap in range(side)),)
        tiled = [Axis(ceil_div(size, side), size, side, side, taps) for size in upstream.shape[2:4]]
        patches = _Patches(body, source, plan.m_blocks, plan.kc, square)
        tiles = _Patches(body, upstream, MBlocks((plan.m_blocks.axes[0], *tiled), grid), plan.nc, square)
        inputs = _Matrices(k, node.dtype, scheme, (grid.volume, plan.kc))
        gradients = _Matrices(k, node.dtype, scheme, (grid.volume, plan.nc))
        products = _Matrices(k, node.dtype, scheme, (plan.kc, plan.nc))
        self.clear(k, products.buffer, products.size)

        def factor(place: Index, point: Index, left: Index, column: Index) -> Value:
            return gradients.load(place, point, left + column)

        for corner in self.corners(k, split):
            patches.transform(scheme.of_patch, group, corner, k_block, inputs.writer)
            tiles.transform(scheme.evaluated, group, corner, n_block, gradients.writer)
            for place in k.serial_outlined(0, scheme.patch**2):
                for panel in k.serial(0, plan.panels_in(n_block, N)):
                    left = panel * tile.nr
                    for rows in tile.row_groups(k, plan.kc):
                        sums = products.microkernel(tile, place, rows, left)
                        for point in tile.steps(k, Index(grid.volume), grid.volume):
                            offsets = [inputs.offset(place, point, row) for row in rows]
                            sums.add_outer_product(inputs.buffer, offsets, partial(factor, place, point, left))
                        sums.accumulate()

        lengths = (1, 1, 1, 3, 3, plan.kc, plan.nc)
        results = k.scratch(node.dtype, math.prod(lengths))

        def write(row: Index, column: Index, i: Index, j: Index, value: Value) -> None:
            k.store(results, ravel((0, 0, 0, i, j, row, column), lengths), value)

        for row in k.serial(0, plan.kc):
            for column in k.vectors(plan.nc, tile.lanes):
                square.apply(scheme.to_weights, scheme.patch, products.reader(row, column), partial(write, row, column))
        origin = (split, group, ZERO, ZERO, ZERO, k_block * plan.kc)
        self.finish(body, results, BlockGrid(node.shape, lengths), origin, n_block)
