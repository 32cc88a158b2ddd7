"""Packs, transforms and prefetches the operands of Winograd's kernel ops."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gradkiln._dtypes import DType, Shape
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu.block_grid import WorkShare, even_length
from gradkiln.kernels.cpu.microkernel import Microkernel, RegisterTile
from gradkiln.kernels.cpu.pack_input import MBlocks, PackedInput
from gradkiln.kernels.cpu.pack_weights import pack_panel
from gradkiln.kernels.cpu.prefetch_queue import PrefetchQueue
from gradkiln.kernels.cpu.winograd_transforms import PatchReader, PatchWriter, Transform, Transform2d, WinogradScheme
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import CACHE_LINE, Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, ravel
from gradkiln.loops.values import Value

_TRANSFORM_KC = 32  # A task transforms this many K steps of a panel of shared weights, which keeps its scratch small.
# This takes a row and a column of a matrix, and returns the writer of the transformed patch there.
PatchWriters = Callable[[Index, Index], PatchWriter]


class Matrices:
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


class Patches:
    """Transforms the patches in a block of an image. It packs one vector of channels at a time, which stays in L1."""

    def __init__(self, body: FusedBody, image: Node, m_blocks: MBlocks, channels: int, square: Transform2d) -> None:
        self._body, self._image, self._m_blocks, self._channels = body, image, m_blocks, channels
        self._square, self._lanes = square, square.lanes
        self._packed = PackedInput(body.k, m_blocks, square.lanes, image.dtype)

    def clear(self) -> None:
        """Write the padding, which is at the same places for all channels of a block."""
        self._packed.clear(self._lanes)

    def transform(self, transform: Transform, group: Index, corner: Position, block: Index, to: PatchWriters) -> None:
        """Transform channel block `block` of the tiles at `corner`. `to` takes a tile's number and a channel."""
        k, packed, lengths = self._body.k, self._packed, self._m_blocks.grid.lengths
        side = self._m_blocks.axes[-1].kernel

        def read(start: Index, row: Index, column: Index) -> Value:
            return k.load(packed.buffer, start + packed.offset_of_slots((ZERO, row, column)))

        for first, count in k.block(block, self._image.shape[-1], self._channels):
            for channel in k.vectors(count, self._lanes):
                for slots, at in packed.positions_inside(corner):
                    value = self._body.value(self._image, (group, *at, first + channel))
                    k.store(packed.buffer, packed.offset_of_slots(slots) + lane(channel.lanes), value)
                for point in k.grid(lengths):
                    patch = partial(read, packed.offset_of_point(point) + lane(channel.lanes))
                    self._square.apply(transform, side, patch, to(ravel(point, lengths), channel))

    def queue(self, queue: PrefetchQueue, group: Index, corner: Position, block: Index, share: WorkShare) -> None:
        """Queue a share of what `transform` will read."""
        first = block * self._channels
        count = (self._image.shape[-1] - first).at_most(self._channels)

        def read(at: Position) -> Value:
            return self._body.value(self._image, (group, *at))

        self._packed.prefetch(queue, read, corner, first, count, share)


@dataclass
class Filters:
    """Transforms weights of (groups, 3, 3, K, N), a panel of `kc` steps at a time. A data gradient's are `flipped`."""

    body: FusedBody
    weights: Node
    scheme: WinogradScheme
    tile: RegisterTile
    kc: int
    flipped: bool

    def transform(self, where: Position, to: PatchWriters) -> None:
        """Transform the panel at (group, panel, K block). `to` takes a K step and a column."""
        k, weights, tile, (group, panel, k_block) = self.body.k, self.weights, self.tile, where
        shape = (3 * 3, self.kc, tile.nr)
        packed = k.scratch(weights.dtype, math.prod(shape))
        square = Transform2d(k, weights.dtype, self.scheme, tile.lanes)

        def keep(tap: Index, step: Index, column: Index, value: Value) -> None:
            k.store(packed, ravel((shape[0] - 1 - tap if self.flipped else tap, step, column), shape), value)

        def read(step: Index, column: Index, row: Index, tap: Index) -> Value:
            return k.load(packed, ravel((row * 3 + tap, step, column), shape))

        for steps in k.block(k_block, weights.shape[-2], self.kc):
            pack_panel(self.body, weights, (group, panel), steps, tile, keep)
        for step in k.serial(0, (weights.shape[-2] - k_block * self.kc).at_most(self.kc)):
            for column in k.vectors(tile.nr, tile.lanes):
                square.apply(self.scheme.of_weights, 3, partial(read, step, column), to(step, column))


@dataclass(frozen=True, kw_only=True)
class TransformWeights(KernelOp):
    """Transforms and packs (groups, 3, 3, K, N) as (groups, panels, places, K, NR)."""

    scheme: WinogradScheme
    tile: RegisterTile
    flipped: bool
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

        Filters(body, node.inputs[0], self.scheme, self.tile, length, self.flipped).transform(where, writer)


def transformed_weights(weights: Node, scheme: WinogradScheme, tile: RegisterTile, flipped: bool, is_used: int) -> Node:
    groups, _, _, K, N = weights.shape
    shape = (groups, ceil_div(N, tile.nr), scheme.patch**2, K, tile.nr)
    op = TransformWeights(label="pack", scheme=scheme, tile=tile, flipped=flipped, is_used=is_used)
    return Node(op, [weights], shape, weights.dtype)
