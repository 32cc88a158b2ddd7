"""A work group's tile of a GEMM. Operands pass through local memory, and accumulators stay in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gradkiln._dtypes import DType
from gradkiln.kernels.gpu.device_limits import MAX_LANES, WARP
from gradkiln.kernels.gpu.gemm_tiling import GemmTiling
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, ravel, unravel
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, index_value, literal, multiply_add, pick, select, splat, within

TileReader = Callable[[Index, Index], Value]  # It takes a line, which is a row of A or a column of B, and a K index.


@dataclass(frozen=True)
class GemmOperand:
    """A or B of a GEMM. `lines` is M for A, and N for B."""

    read: TileReader
    lines: int
    # Whether K is the contiguous axis in memory, and the lanes of a load along the contiguous axis.
    k_contiguous: bool
    lanes: int


class _LocalTile:
    """A work group's part of an operand in local memory, double-buffered as two K blocks of (K, lines)."""

    def __init__(self, tile: GemmTile, operand: GemmOperand, block: Index, length: int) -> None:
        self._k, self._operand, self._first = tile.k, operand, block * length
        self._bk, self._length, self._group_stride = tile.tiling.bk, length, tile.tiling.group_stride(length)
        self._buffer = tile.k.local(tile.dtype, 2 * self._bk // MAX_LANES * self._group_stride)
        bk, lanes, threads = tile.tiling.bk, operand.lanes, tile.tiling.threads
        self._count = bk * length // lanes
        self._items = [tile.thread + round_ * threads for round_ in range(ceil_div(self._count, threads))]
        run = min(length // lanes, WARP)
        self._grid = (length, bk // lanes) if operand.k_contiguous else (length // lanes // run, bk, run)

    def _place(self, item: Index) -> tuple[Index, Index]:
        """Return the line and the K index of an item's first lane.

        Lines come in short runs, so that a thread gets several lines but few K indices. A line's offset is computed
        once, whereas a K index's offset is recomputed for every K block.
        """
        if self._operand.k_contiguous:
            line, vector = unravel(item, self._grid)
            return line, vector * self._operand.lanes
        run, k_index, vector = unravel(item, self._grid)
        return (run * self._grid[-1] + vector) * self._operand.lanes, k_index

    def prefetch(self, k_block: Index, K: Index) -> list[Value]:
        """Load a K block into registers, with zeros past K. Lines past the edge repeat the last, and are unused."""
        operand, values = self._operand, []
        line_lanes, k_lanes = (1, operand.lanes) if operand.k_contiguous else (operand.lanes, 1)
        for item in self._items:
            line, k_index = self._place(item)
            k_index += k_block * self._bk
            lines = ((self._first + line) // line_lanes).at_most(operand.lines // line_lanes - 1) * line_lanes
            safe = (k_index // k_lanes).at_most(K.high // k_lanes - 1) * k_lanes
            value = splat(operand.read(lines + lane(line_lanes), safe + lane(k_lanes)), operand.lanes)
            exists = index_value(k_index) < index_value(K) if K.terms else within(k_index, K.constant)
            values.append(select(exists, value, 0))
        return values

    def store_local(self, stage: Index, values: Sequence[Value]) -> None:
        for item, value in zip(self._items, values, strict=True):
            (line, k_index), lanes = self._place(item), lane(value.lanes)
            with self._k.when(within(item, self._count)):
                at = (k_index + lanes, line) if self._operand.k_contiguous else (k_index, line + lanes)
                self._k.store(self._buffer, self._offset(stage, *at), value)

    def load(self, stage: Index, k_index: Index, lines: Index) -> Value:
        return self._k.load(self._buffer, self._offset(stage, k_index, lines))

    def _offset(self, stage: Index, k_index: Index, line: Index) -> Index:
        group = stage * (self._bk // MAX_LANES) + k_index // MAX_LANES
        return group * self._group_stride + k_index % MAX_LANES * self._length + line


class GemmTile:
    """A work group's accumulators. A thread's rows and columns come in vectors, interleaved with other threads'."""

    def __init__(self, k: Builder, tiling: GemmTiling, dtype: DType, gates: int = 1) -> None:
        self.k, self.tiling, self.dtype, self.thread = k, tiling, dtype, k.threads(tiling.threads)
        self._high, self._wide = tiling.bm // tiling.tm, tiling.bn // tiling.tn
        # Local memory serves a warp's vector loads twice as fast if each thread shares its address with one of the
        # next two. So neighbours take two rows of the same columns, and the next two the same rows of other columns.
        pair = min(self._high, 2) if self._wide > 2 else 1
        grid = (tiling.slices, self._high // pair, self._wide, pair)
        self._slice, pair_number, self._across, in_pair = unravel(self.thread, grid)
        self._down = pair_number * pair + in_pair
        self._row_lanes = min(tiling.tm, MAX_LANES)
        vectors = range(tiling.tn // MAX_LANES)
        self._columns = [(self._across + n * self._wide) * MAX_LANES + lane(MAX_LANES) for n in vectors]
        zero = literal(0, dtype, MAX_LANES)
        # The accumulators are indexed by gate, row and vector.
        self._sums = [[[k.register(zero) for _ in vectors] for _ in range(tiling.tm)] for _ in range(gates)]

    def _row(self, down: Index, own: Index) -> Index:
        return (own // self._row_lanes * self._high + down) * self._row_lanes + own % self._row_lanes

    def multiply(
        self, left: GemmOperand, rights: Sequence[GemmOperand], blocks: Position, k_blocks: Position, K: Index
    ) -> None:
        """Accumulate a range of K blocks for the tile at `blocks`, prefetching each block during the one before."""
        k, tiling, (first, stop) = self.k, self.tiling, k_blocks
        tiles = [_LocalTile(self, left, blocks[0], tiling.bm)]
        tiles += [_LocalTile(self, right, blocks[1], tiling.bn) for right in rights]
        last = ceil_div(K.high, tiling.bk) - 1
        for tile, values in [(tile, tile.prefetch(first.at_most(last), K)) for tile in tiles]:
            tile.store_local(ZERO, values)
        if stop - first == Index(1):
            k.barrier()
            self._add_products(tiles, ZERO)
            return
        for done in k.serial(0, stop - first):
            prefetched = [tile.prefetch((first + done + 1).at_most(last), K) for tile in tiles]
            k.barrier(pins_loads=True)
            self._add_products(tiles, done % 2)
            for tile, values in zip(tiles, prefetched, strict=True):
                tile.store_local((done + 1) % 2, values)

    def _add_products(self, tiles: Sequence[_LocalTile], stage: Index) -> None:
        k, (left, *rights), steps = self.k, tiles, self.tiling.bk // self.tiling.slices
        for step in k.serial(0, steps, unroll=steps):
            k_index, factors = self._slice * steps + step, []
            for own in range(0, self.tiling.tm, self._row_lanes):
                vector = left.load(stage, k_index, self._row(self._down, Index(own)) + lane(self._row_lanes))
                factors += [pick(vector, number) for number in range(self._row_lanes)]
            for right, rows in zip(rights, self._sums, strict=True):
                vectors = [right.load(stage, k_index, column) for column in self._columns]
                for factor, sums in zip(factors, rows, strict=True):
                    for vector, total in zip(vectors, sums, strict=True):
                        k.assign(total, multiply_add(factor, vector, k.read(total)))

    def results(self, lanes: int) -> Iterator[tuple[Value, Index, Index, list[Value]]]:
        """Loop over this thread's results. Yield whether one exists, its row and first column, and each gate's sum.

        The sums are redistributed through local memory. That adds up the slices, makes stores coalesce, and needs only
        one copy of the epilogue's code. With a thread for each vector of a row, a thread's columns never change.
        """
        k, tiling, at_once = self.k, self.tiling, self.tiling.rows_at_once
        k.release_local()
        shape = (tiling.slices, len(self._sums), self._high * at_once, tiling.bn)
        shared = k.local(self.dtype, tiling.epilogue_elements(len(self._sums)))
        items = shape[2] * tiling.bn // lanes
        for part in k.serial(0, tiling.tm // at_once, unroll=1):
            for number in range(tiling.tm // at_once):
                with k.when(index_value(part).equals(number)):
                    self._store_sums(shared, shape, range(number * at_once, (number + 1) * at_once))
            k.barrier()
            for round_ in k.serial(0, ceil_div(items, tiling.threads), unroll=1):
                item = round_ * tiling.threads + self.thread
                line, vector = unravel(item, (shape[2], tiling.bn // lanes))
                sums = []
                for gate in range(len(self._sums)):
                    at = [ravel((n, gate, line, vector * lanes + lane(lanes)), shape) for n in range(tiling.slices)]
                    sums.append(sum((k.load(shared, offset) for offset in at[1:]), k.load(shared, at[0])))
                row = self._row(line // at_once, part * at_once + line % at_once)
                yield within(item, items), row, vector * lanes, sums
            if tiling.tm > at_once:
                k.barrier()

    def _store_sums(self, shared: Buffer, shape: Sequence[int], rows_to_store: range) -> None:
        for gate, rows in enumerate(self._sums):
            for line, own in enumerate(rows_to_store):
                for column, total in zip(self._columns, rows[own], strict=True):
                    at = (self._slice, gate, self._down * len(rows_to_store) + line, column)
                    self.k.store(shared, ravel(at, shape), self.k.read(total))
