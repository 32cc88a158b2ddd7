"""The inner part of every product and convolution: operands pass through local memory, sums stay in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gradkiln._dtypes import DType
from gradkiln.kernels.gpu.limits import WIDEST_VECTOR
from gradkiln.kernels.gpu.tiling import Tiling, padded
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, ceil_div, lane, ravel, unravel
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, index_value, literal, multiply_add, pick, select, spread, within

# The loads of so many neighbouring threads are joined into one.
_COALESCED = 32


@dataclass(frozen=True)
class Operand:
    """`read(line, term)` gives an element; a line is a row of the left operand or a column of the right one."""

    read: Callable[[Index, Index], Value]
    lines: int
    # Which way it lies in memory, and the lanes of a vector that way.
    along_terms: bool
    lanes: int


class _Stage:
    """A work group's lines of an operand, a chunk of terms at a time. Local memory holds two, as (terms, lines)."""

    def __init__(self, tile: Tile, operand: Operand, block: Index, length: int) -> None:
        self._k, self._operand, self._first = tile.k, operand, block * length
        self._shape = (2, tile.tiling.depth, padded(length))
        self.buffer = tile.k.local(tile.dtype, 2 * tile.tiling.depth * padded(length))
        depth, lanes, threads = tile.tiling.depth, operand.lanes, tile.tiling.threads
        self._count = depth * length // lanes
        self._items = [tile.thread + round_ * threads for round_ in range(ceil_div(self._count, threads))]
        run = min(length // lanes, _COALESCED)
        self._grid = (length, depth // lanes) if operand.along_terms else (length // lanes // run, depth, run)

    def _place(self, item: Index) -> tuple[Index, Index]:
        """The line and term of an item's first lane.

        Lines go in short runs, which gives a thread several lines of few terms: a line's address is worked out once,
        but a term's anew for every chunk.
        """
        if self._operand.along_terms:
            line, vector = unravel(item, self._grid)
            return line, vector * self._operand.lanes
        run, term, vector = unravel(item, self._grid)
        return (run * self._grid[-1] + vector) * self._operand.lanes, term

    def fetch(self, chunk: Index, terms: Index) -> list[Value]:
        """Lines past the last repeat it, and their sums are never read. Terms past the last are zeros."""
        operand, values = self._operand, []
        line_lanes, term_lanes = (1, operand.lanes) if operand.along_terms else (operand.lanes, 1)
        for item in self._items:
            line, term = self._place(item)
            term += chunk * self._shape[1]
            lines = ((self._first + line) // line_lanes).at_most(operand.lines // line_lanes - 1) * line_lanes
            safe = (term // term_lanes).at_most(terms.high // term_lanes - 1) * term_lanes
            value = spread(operand.read(lines + lane(line_lanes), safe + lane(term_lanes)), operand.lanes)
            exists = index_value(term) < index_value(terms) if terms.terms else within(term, terms.constant)
            values.append(select(exists, value, 0))
        return values

    def keep(self, side: Index, values: Sequence[Value]) -> None:
        for item, value in zip(self._items, values, strict=True):
            (line, term), lanes = self._place(item), lane(value.lanes)
            with self._k.when(within(item, self._count)):
                at = (side, term + lanes, line) if self._operand.along_terms else (side, term, line + lanes)
                self._k.store(self.buffer, ravel(at, self._shape), value)

    def load(self, side: Index, term: Index, lines: Index) -> Value:
        return self._k.load(self.buffer, ravel((side, term, lines), self._shape))


class Tile:
    """A work group's sums. A thread's rows and columns come in vectors that lie a group's width apart."""

    def __init__(self, k: Builder, tiling: Tiling, dtype: DType, gates: int = 1) -> None:
        self.k, self.tiling, self.dtype, self.thread = k, tiling, dtype, k.threads(tiling.threads)
        self._high, self._wide = tiling.rows // tiling.own_rows, tiling.columns // tiling.own_columns
        self._slice, self._down, self._across = unravel(self.thread, (tiling.slices, self._high, self._wide))
        self._row_lanes = min(tiling.own_rows, WIDEST_VECTOR)
        vectors = range(tiling.own_columns // WIDEST_VECTOR)
        self._columns = [(self._across + n * self._wide) * WIDEST_VECTOR + lane(WIDEST_VECTOR) for n in vectors]
        zero = literal(0, dtype, WIDEST_VECTOR)
        # By gate, row and vector.
        self._sums = [[[k.register(zero) for _ in vectors] for _ in range(tiling.own_rows)] for _ in range(gates)]

    def _row(self, down: Index, own: Index) -> Index:
        return (own // self._row_lanes * self._high + down) * self._row_lanes + own % self._row_lanes

    def multiply(
        self,
        left: Operand,
        rights: Sequence[Operand],
        blocks: tuple[Index, Index],
        chunks: tuple[Index, Index],
        terms: Index,
    ) -> None:
        """Adds the products of some chunks of terms. The next chunk is on its way while one is multiplied."""
        k, tiling, (first, stop) = self.k, self.tiling, chunks
        stages = [_Stage(self, left, blocks[0], tiling.rows)]
        stages += [_Stage(self, right, blocks[1], tiling.columns) for right in rights]
        last = ceil_div(terms.high, tiling.depth) - 1
        for stage, values in [(stage, stage.fetch(first.at_most(last), terms)) for stage in stages]:
            stage.keep(ZERO, values)
        k.barrier()
        if stop - first == Index(1):
            self._add_products(stages, ZERO)
            return
        for done in k.serial(0, stop - first):
            coming = [stage.fetch((first + done + 1).at_most(last), terms) for stage in stages]
            self._add_products(stages, done % 2)
            for stage, values in zip(stages, coming, strict=True):
                stage.keep((done + 1) % 2, values)
            k.barrier()

    def _add_products(self, stages: Sequence[_Stage], side: Index) -> None:
        k, (left, *rights), steps = self.k, stages, self.tiling.depth // self.tiling.slices
        for step in k.serial(0, steps, unroll=steps):
            term, factors = self._slice * steps + step, []
            for own in range(0, self.tiling.own_rows, self._row_lanes):
                vector = left.load(side, term, self._row(self._down, Index(own)) + lane(self._row_lanes))
                factors += [pick(vector, number) for number in range(self._row_lanes)]
            for right, rows in zip(rights, self._sums, strict=True):
                vectors = [right.load(side, term, column) for column in self._columns]
                for factor, sums in zip(factors, rows, strict=True):
                    for vector, total in zip(vectors, sums, strict=True):
                        k.assign(total, multiply_add(factor, vector, k.read(total)))

    def results(self, lanes: int) -> Iterator[tuple[Value, Index, Index, list[Value]]]:
        """Loops over this thread's share: whether it has one, its row and first column, and each gate's sum.

        The sums are dealt out anew through local memory. That adds up the slices, makes stores coalesce, and needs the
        code of an epilogue only once. A thread keeps its columns, if there is a thread for each vector of a row.
        """
        k, tiling, at_once = self.k, self.tiling, self.tiling.rows_at_once
        k.release_local()
        shape = (tiling.slices, len(self._sums), self._high * at_once, tiling.columns)
        shared = k.local(self.dtype, tiling.finished_elements(len(self._sums)))
        items = shape[2] * tiling.columns // lanes
        for part in k.serial(0, tiling.own_rows // at_once, unroll=1):
            for number in range(tiling.own_rows // at_once):
                with k.when(index_value(part).equals(number)):
                    self._hand_in(shared, shape, range(number * at_once, (number + 1) * at_once))
            k.barrier()
            for round_ in k.serial(0, ceil_div(items, tiling.threads), unroll=1):
                item = round_ * tiling.threads + self.thread
                line, vector = unravel(item, (shape[2], tiling.columns // lanes))
                sums = []
                for gate in range(len(self._sums)):
                    at = [ravel((n, gate, line, vector * lanes + lane(lanes)), shape) for n in range(tiling.slices)]
                    sums.append(sum((k.load(shared, offset) for offset in at[1:]), k.load(shared, at[0])))
                row = self._row(line // at_once, part * at_once + line % at_once)
                yield within(item, items), row, vector * lanes, sums
            if tiling.own_rows > at_once:
                k.barrier()

    def _hand_in(self, shared: Buffer, shape: Sequence[int], own_rows: range) -> None:
        for gate, rows in enumerate(self._sums):
            for line, own in enumerate(own_rows):
                for column, total in zip(self._columns, rows[own], strict=True):
                    at = (self._slice, gate, self._down * len(own_rows) + line, column)
                    self.k.store(shared, ravel(at, shape), self.k.read(total))
