"""The microkernel of every GEMM and convolution: an MR x NR tile of accumulators that stays in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import lru_cache, partial

from gradkiln._dtypes import DType
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Index, ceil_div, lane
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, index_value, literal, multiply_add
from gradkiln.sizes.dims import is_dynamic, known_divisor

_MAX_ROWS = 8  # Each row may need an address of its own, and x86 has few registers for those.
MAX_VECTORS = 4  # A wider tile would leave registers for too few rows to reuse each load of B.
SHORT_TILE = 2  # Leftover rows use one extra tile of this height, which adds little code and wastes little work.
_UNROLLED_SIZE = 48  # A loop body of this many multiply-adds hides the cost of the loop around it.
_MAX_STEPS_PER_CALL = 4
FMAS_PER_CYCLE, _FMA_LATENCY = 2, 4  # A usual core has two multiply-add units, whose results take four cycles.
_LOAD_CYCLES = 1 / 8  # Loads mostly overlap with multiply-adds. This small charge favours tiles that need fewer.


@dataclass(frozen=True)
class RegisterTile:
    """The microkernel's shape: MR rows of `vectors` vectors, which make NR columns."""

    mr: int
    vectors: int
    lanes: int

    @staticmethod
    @lru_cache(maxsize=1024)
    def for_n(N: int, dtype: DType, processor: Processor) -> RegisterTile:
        """Return the tile that covers N columns fastest. Registers hold its sums, a row of B and an element of A."""
        lanes, free = processor.lanes(dtype), processor.registers - 1
        shapes = [RegisterTile(min(free // n - 1, _MAX_ROWS), n, lanes) for n in range(MAX_VECTORS, 0, -1)]
        return min(shapes, key=lambda shape: ceil_div(N, shape.nr) * shape.cycles(shape.mr) / shape.mr)

    @property
    def nr(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int) -> float:
        """Estimate the cycles of one K step over `rows` rows."""
        whole, rest = divmod(rows, self.mr)
        return whole * self._step_cycles(self.mr) + (self._step_cycles(rest) if rest else 0)

    def _step_cycles(self, height: int) -> float:
        return max(height * self.vectors / FMAS_PER_CYCLE, _FMA_LATENCY) + (height + self.vectors) * _LOAD_CYCLES

    def row_groups(self, k: Builder, count: int) -> Iterator[list[Index]]:
        """Loop over `count` rows, a tile at a time."""
        for tile in k.serial(0, count // self.mr):
            yield [tile * self.mr + row for row in range(self.mr)]
        if is_dynamic(rest := count % self.mr):
            # The rest takes short tiles. A row past the end repeats the last one, and so stores the same sums again.
            for tile in k.serial(0, ceil_div(rest, SHORT_TILE)):
                yield [(tile * SHORT_TILE + row + (count - rest)).at_most(count - 1) for row in range(SHORT_TILE)]
        elif rest:
            yield [Index(count - rest + row) for row in range(rest)]

    @property
    def _max_unroll(self) -> int:
        # On NEON, LLVM loads A for two steps as a pair, for which a tile of 24 accumulators leaves no registers.
        size = _UNROLLED_SIZE // 2 if self.lanes <= 4 else _UNROLLED_SIZE
        return max(size // (self.mr * self.vectors), 1)

    @property
    def steps_per_call(self) -> int:
        """The K steps in one iteration of `steps_calling`: a small power of two, which most counts are multiples of."""
        return min(1 << (self._max_unroll.bit_length() - 1), _MAX_STEPS_PER_CALL)

    def steps_calling(self, k: Builder, count: Index, each_iteration: Callable[[], None]) -> Iterator[Index]:
        """Loop over `count` K steps, with some other work in each iteration. Leftover steps get a loop without it."""
        unroll = self.steps_per_call
        for block in k.serial(0, count // unroll):
            each_iteration()
            for step in range(unroll):
                yield block * unroll + step
        for leftover in k.serial(0, count % unroll):
            yield count // unroll * unroll + leftover

    def steps(self, k: Builder, count: Index, *multiples: int) -> Iterator[Index]:
        """Loop over `count` K steps, partly unrolled. What divides all `multiples` must also divide `count`."""
        # A loop of three steps, such as one over RGB channels, is unrolled whole.
        limit = max(self._max_unroll, 3 if count.high == 3 else 1)
        unroll = max(n for n in range(1, limit + 1) if known_divisor(*multiples) % n == 0)
        for block in k.serial(0, count // unroll):
            for step in range(unroll):
                yield block * unroll + step


class Microkernel:
    """A tile of accumulators, which start at zero. `c_rows` holds the offset in `memory` of each of its rows of C."""

    def __init__(self, k: Builder, shape: RegisterTile, memory: Buffer, c_rows: Sequence[Index]) -> None:
        self._k, self._memory = k, memory
        self._columns = [lane(shape.lanes) + vector * shape.lanes for vector in range(shape.vectors)]
        self._sums = [[k.register(literal(0, memory.dtype, shape.lanes)) for _ in self._columns] for _ in c_rows]
        self._c_offsets = [
            (total, place + column)
            for place, row in zip(c_rows, self._sums, strict=True)
            for column, total in zip(self._columns, row, strict=True)
        ]

    def accumulate(self, k_block: Index | None = None) -> None:
        """Add the accumulators to C, or overwrite C if `k_block` is 0.

        Adding C last, rather than starting from it, keeps each chain of additions short and its rounding error small.
        """
        with nullcontext() if k_block is None else self._k.when(index_value(k_block) > 0):
            for total, place in self._c_offsets:
                self._k.assign(total, self._k.read(total) + self._k.load(self._memory, place))
        self.store()

    def store(self) -> None:
        for total, place in self._c_offsets:
            self._k.store(self._memory, place, self._k.read(total))

    def add_outer_product(self, a: Buffer, rows: Sequence[Index], b: Callable[[Index], Value]) -> None:
        """`sums[i, column] += a[rows[i]] * b(column)`"""
        self.add_products(map(partial(self._k.load, a), rows), b)

    def add_products(self, factors: Iterable[Value], b: Callable[[Index], Value]) -> None:
        """`sums[i, column] += factors[i] * b(column)`"""
        k, vectors = self._k, [b(column) for column in self._columns]
        for factor, sums in zip(factors, self._sums, strict=True):
            for vector, total in zip(vectors, sums, strict=True):
                k.assign(total, multiply_add(factor, vector, k.read(total)))
