"""The two kinds of product in attention. Operands pass through local memory, and sums stay in registers.

A thread's four held positions lie along the lanes of every vector here, so softmax needs no work across lanes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce

from gradkiln._dtypes import DType
from gradkiln.kernels.gpu.attention_tiling import AttentionTiling, Sizes, spaced, whole_vectors
from gradkiln.kernels.gpu.limits import WIDEST_VECTOR, vector_width
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, ceil_div, lane, unravel
from gradkiln.loops.kernel import Buffer, Register
from gradkiln.loops.values import Value, all_of, gathered, literal, multiply_add, pick, select, spread, within

# Steps of the summing loop that are written out together: enough to hide local memory's latency.
_UNROLL = 8

# For each of a thread's vectors of features, a register for each feature.
Sums = list[list[Register]]


@dataclass(frozen=True)
class Rows:
    """One head of an operand, from position `first` on. `read(position, features)` counts from its beginning."""

    read: Callable[[Index, Index], Value]
    length: int
    width: int
    first: Index


@dataclass(frozen=True)
class _Matrix:
    k: Builder
    buffer: Buffer
    stride: int

    def vector(self, row: IndexLike, column: Index) -> Value:
        return self.k.load(self.buffer, column + row * self.stride + lane(WIDEST_VECTOR))

    def put(self, row: Index, column: Index, value: Value) -> None:
        self.k.store(self.buffer, column + row * self.stride + lane(value.lanes), value)


class Pieces:
    """Rows on their way into local memory, a piece of `shape` at a time. Past their ends there are zeros.

    Piece `n` lies `n` times `step` further on. It waits in registers, and the first is asked for at once.
    """

    def __init__(
        self, tile: AttentionTile, rows: Rows, target: _Matrix, shape: tuple[int, int], step: tuple[int, int]
    ) -> None:
        self._k, self._rows, self._step, self._lanes = tile.k, rows, step, vector_width(rows.width)
        self.target, self.shape, self._grid = target, shape, (shape[0], shape[1] // self._lanes)
        self._count, threads = self._grid[0] * self._grid[1], tile.tiling.threads
        self._items = [tile.thread + first for first in range(0, self._count, threads)]
        self._coming = [tile.k.register(self._read(item, ZERO)) for item in self._items]

    def _source(self, item: Index, piece: Index) -> tuple[Index, Index]:
        """A position, and the number of a vector in its row."""
        row, vector = unravel(item, self._grid)
        return self._rows.first + row + piece * self._step[0], vector + piece * (self._step[1] // self._lanes)

    def _read(self, item: Index, piece: Index) -> Value:
        (position, vector), rows, lanes = self._source(item, piece), self._rows, self._lanes
        features = vector.at_most(rows.width // lanes - 1) * lanes + lane(lanes)
        return spread(rows.read(position.at_most(rows.length - 1), features), lanes)

    def fetch(self, piece: Index) -> None:
        for item, register in zip(self._items, self._coming, strict=True):
            self._k.assign(register, self._read(item, piece))

    def keep(self, piece: Index, column: Index = ZERO) -> None:
        """Zeros are put in only here, since a thread stalls at the first use of what it loads."""
        for item, register in zip(self._items, self._coming, strict=True):
            (position, vector), (row, place) = self._source(item, piece), unravel(item, self._grid)
            exists = all_of([within(position, self._rows.length), within(vector, self._rows.width // self._lanes)])
            with self._k.when(within(item, self._count)):
                value = spread(select(exists, self._k.read(register), 0), self._lanes)
                self.target.put(row, column + place * self._lanes, value)


class AttentionTile:
    """A work group's held positions against one streamed block at a time. All its threads must make each call."""

    def __init__(self, k: Builder, tiling: AttentionTiling, sizes: Sizes, dtype: DType, held: Sequence[Rows]) -> None:
        self.k, self.tiling, self._sizes, self._dtype, self._held = k, tiling, sizes, dtype, held
        self.thread = k.threads(tiling.threads)
        down, self.across = unravel(self.thread, (tiling.down, tiling.across))
        # This thread's first held position in the tile, and its positions in a block.
        self.row = down * WIDEST_VECTOR
        self.columns = [self.across + number * tiling.across for number in range(tiling.own)]
        self._streamed = k.local(dtype, tiling.streamed_elements(sizes))
        buffers = [k.local(dtype, count) for count in tiling.held_elements(sizes)]
        self._homes = [
            _Matrix(k, buffers[number % len(buffers)], spaced(tiling.held_width(rows.width)))
            for number, rows in enumerate(held)
        ]
        self._weights = [self._by_held_position(tiling.block) for _ in sizes.summed]
        self._exchange: _Matrix | None = None
        for rows, home in zip(held, self._homes, strict=True) if tiling.resident else ():
            self._settle(rows, home)

    def _by_held_position(self, rows: int) -> _Matrix:
        stride = spaced(self.tiling.held)
        return _Matrix(self.k, self.k.local(self._dtype, rows * stride), stride)

    def _settle(self, rows: Rows, home: _Matrix) -> None:
        """The barrier before the first product comes soon enough for this too."""
        depth = self.tiling.features_at_once(rows.width)
        pieces = Pieces(self, rows, home, (self.tiling.held, depth), (0, depth))
        for piece in self.k.serial(0, ceil_div(rows.width, depth), unroll=1):
            pieces.keep(piece, piece * depth)
            self._fetch_next([pieces], piece, ceil_div(rows.width, depth))

    def _fetch_next(self, operands: Sequence[Pieces], piece: Index, count: int) -> None:
        if count > 1:
            with self.k.when(within(piece + 1, count)):
                for operand in operands:
                    operand.fetch((piece + 1).at_most(count - 1))

    def _in_turn(self, operands: Sequence[Pieces], count: int) -> Iterator[Index]:
        """A loop over pieces that are in local memory, while the next ones are on their way."""
        for piece in self.k.serial(0, count, unroll=1):
            for operand in operands:
                operand.keep(piece)
            self.k.barrier()
            self._fetch_next(operands, piece, count)
            yield piece
            self.k.barrier()

    def filled(self, number: float) -> Register:
        return self.k.register(literal(number, self._dtype, WIDEST_VECTOR))

    def compare(self, which: int, streamed: Rows) -> list[Value]:
        """For each of `columns`, the dot products of that streamed row with this thread's rows of a held operand."""
        k, tiling, home, depth = self.k, self.tiling, self._homes[which], self.tiling.features_at_once(streamed.width)
        block, totals = _Matrix(k, self._streamed, spaced(depth)), [self.filled(0) for _ in self.columns]
        operands = [Pieces(self, streamed, block, (tiling.block, depth), (0, depth))]
        if not tiling.resident:
            operands.append(Pieces(self, self._held[which], home, (tiling.held, depth), (0, depth)))
        for piece in self._in_turn(operands, ceil_div(streamed.width, depth)):
            # A step has work enough, and the operands of a second one would crowd out other registers.
            for step in k.serial(0, depth // WIDEST_VECTOR, unroll=1):
                feature = step * WIDEST_VECTOR
                at = feature + piece * depth if tiling.resident else feature
                factors = _turned([home.vector(self.row + row, at) for row in range(WIDEST_VECTOR)])
                for column, total in zip(self.columns, totals, strict=True):
                    vector = block.vector(column, feature)
                    for number, factor in enumerate(factors):
                        k.assign(total, multiply_add(factor, pick(vector, number), k.read(total)))
        return [k.read(total) for total in totals]

    def combined(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Over the threads that share held positions. A product must come between two calls, for its barriers."""
        exchange = self._exchange = self._exchange or self._by_held_position(self.tiling.across)
        exchange.put(self.across, self.row, value)
        self.k.barrier()
        return reduce(combine, (exchange.vector(other, self.row) for other in range(self.tiling.across)))

    def features(self, width: int) -> list[Index]:
        """Where this thread's vectors of a result's row begin. The last may lie past the end."""
        return [self.across * WIDEST_VECTOR + first for first in range(0, width, self.tiling.across * WIDEST_VECTOR)]

    def sums(self, width: int) -> Sums:
        return [[self.filled(0) for _ in range(WIDEST_VECTOR)] for _ in self.features(width)]

    def weigh(self, which: int, column: Index, weight: Value) -> None:
        """Hands in a weight for `accumulate`."""
        self._weights[which].put(column, self.row, weight)

    def summands(self, streamed: Rows) -> Pieces:
        """For `accumulate`. Whatever is computed between the two calls hides the wait for memory."""
        positions, width = self.tiling.positions_at_once(self._sizes, streamed.width), whole_vectors(streamed.width)
        return Pieces(self, streamed, _Matrix(self.k, self._streamed, width), (positions, width), (positions, 0))

    def accumulate(self, which: int, sums: Sums, summands: Pieces) -> None:
        """Adds the block's rows, each times its weight."""
        k, (positions, width) = self.k, summands.shape
        for piece in self._in_turn([summands], self.tiling.block // positions):
            for position in k.serial(0, positions, unroll=min(positions, _UNROLL)):
                weight = self._weights[which].vector(piece * positions + position, self.row)
                for first, totals in zip(self.features(width), sums, strict=True):
                    inside = (first // WIDEST_VECTOR).at_most(width // WIDEST_VECTOR - 1) * WIDEST_VECTOR
                    vector = summands.target.vector(position, inside)
                    for number, total in enumerate(totals):
                        k.assign(total, multiply_add(weight, pick(vector, number), k.read(total)))


def _turned(rows: Sequence[Value]) -> list[Value]:
    """Costs nothing, since each lane is a register of its own."""
    return [gathered([pick(row, number) for row in rows]) for number in range(WIDEST_VECTOR)]
