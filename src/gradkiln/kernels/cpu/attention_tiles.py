"""The matrices in an attention task's scratch memory, and the GEMMs between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

from gradkiln._dtypes import DType
from gradkiln.kernels.cpu.microkernel import Microkernel, RegisterTile
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, as_index, ceil_div, lane
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, index_value, literal, transpose
from gradkiln.sizes.dims import is_dynamic, typical

# Tiles have 4 or 8 rows, which divide the usual lengths. So no GEMM needs code for leftover rows.
_SHORT, _TALL = 4, 8
_MAX_VECTORS = 4
# Masks are followed a panel at a time, so a wider panel would compute more hidden scores.
_MAX_PANEL = 32

# It is called before each tile of a GEMM, with the count of finished elements before it, after it, and in the end.
TileHook = Callable[[Value, Value, Value], None]


def round_up(size: int, multiple: int) -> int:
    return ceil_div(size, multiple) * multiple


@dataclass(frozen=True)
class Matrix:
    """A view of a matrix in scratch memory."""

    k: Builder
    buffer: Buffer
    strides: tuple[int, int]
    origin: Index = ZERO

    @property
    def T(self) -> Matrix:
        return replace(self, strides=self.strides[::-1])

    def offset(self, row: IndexLike, column: IndexLike) -> Index:
        return self.origin + row * self.strides[0] + column * self.strides[1]

    def starting_at(self, row: IndexLike, column: IndexLike = 0) -> Matrix:
        return replace(self, origin=self.offset(row, column))

    def load(self, row: IndexLike, column: IndexLike) -> Value:
        return self.k.load(self.buffer, self.offset(row, column))

    def __getitem__(self, at: tuple[IndexLike, IndexLike]) -> Value:
        return self.load(*at)

    def __setitem__(self, at: tuple[IndexLike, IndexLike], value: Value) -> None:
        self.k.store(self.buffer, self.offset(*at), value)


class AttentionTiles:
    """Emits the work on scratch matrices. Their columns are either the queries of a panel, or features."""

    def __init__(self, k: Builder, dtype: DType, processor: Processor) -> None:
        self.k, self.dtype, self.lanes = k, dtype, processor.lanes(dtype)
        self._registers = processor.registers
        self._max_vectors = min((processor.registers - 1) // (_SHORT + 1), _MAX_VECTORS)
        # The number of queries that are worked on together.
        self.panel = min(self._max_vectors * self.lanes, _MAX_PANEL)
        # Counts of queries and of keys are rounded up to a multiple of this, which every tile's height divides.
        self.unit = _SHORT if self.panel % _TALL else _TALL

    def matrix(self, rows: int, columns: int, dtype: DType | None = None) -> Matrix:
        return Matrix(self.k, self.k.scratch(dtype or self.dtype, rows * columns), (columns, 1))

    def padded(self, features: int) -> int:
        """Return the row length of a matrix of features. A run-time length is padded to whole tiles."""
        return round_up(features, self._feature_tile(features).nr if is_dynamic(features) else self.lanes)

    def clear(self, matrix: Matrix, rows: IndexLike) -> None:
        for row in self.k.serial(0, rows):
            for columns in self.k.vectors(matrix.strides[0], self.lanes):
                matrix[row, columns] = literal(0, self.dtype)

    def transpose(self, target: Matrix, source: Matrix, vectors: Index, columns: IndexLike) -> None:
        """Transpose `vectors` vectors' worth of rows of `source`. Both matrices must have room for whole vectors."""
        lanes = self.lanes
        for down, across in self.k.grid([vectors, (as_index(columns) + (lanes - 1)) // lanes]):
            square = [source[down * lanes + row, across * lanes + lane(lanes)] for row in range(lanes)]
            for row, value in enumerate(transpose(square)):
                target[across * lanes + row, down * lanes + lane(lanes)] = value

    def compare(self, c: Matrix, a: Matrix, b: Matrix, sizes: tuple[Index, int, Index], hook: TileHook) -> None:
        """Compute `c = a @ b`. `sizes` are the rows of `a`, its features, and the vectors of the panel `b` in use."""
        rows, features, vectors = sizes
        for tile, left in self._panel_tiles(vectors):
            for top in self._row_groups(tile, (rows, vectors * self.lanes), left, hook):
                self._product(tile, (c, a, b), (top, left), features).store()

    def accumulate(
        self,
        c: Matrix,
        a: Matrix,
        b: Matrix,
        sizes: tuple[Index, Index, int],
        hook: TileHook,
        kept: Index | None = None,
    ) -> None:
        """Compute `c += a @ b`. `sizes` are the rows of `a`, its columns, and the features of `b`.

        If `kept` is given, the rows of `c` from that one on are overwritten.
        """
        rows, steps, features = sizes
        for tile, left in self._feature_tiles(features):
            for top in self._row_groups(tile, (rows, Index(self.padded(features))), left, hook):
                self._product(tile, (c, a, b), (top, left), steps).accumulate(None if kept is None else kept - top)

    def _row_groups(self, tile: RegisterTile, shape: Position, left: Index, hook: TileHook) -> Iterator[Index]:
        """Yield the first row of each tile of a result's strip that begins at column `left`."""
        rows, columns = map(index_value, shape)
        for group in self.k.serial_outlined(0, shape[0] // tile.mr):
            done = index_value(left) * rows + index_value(group * tile.mr * tile.nr)
            hook(done, done + tile.mr * tile.nr, rows * columns)
            yield group * tile.mr

    def _product(self, tile: RegisterTile, matrices: Sequence[Matrix], at: Position, steps: IndexLike) -> Microkernel:
        k, (c, a, b), (top, left) = self.k, matrices, at
        sums = Microkernel(k, tile, c.buffer, [c.offset(top + row, left) for row in range(tile.mr)])
        for step in tile.steps(k, as_index(steps), self.unit if isinstance(steps, Index) else steps):
            offsets = [a.offset(top + row, step) for row in range(tile.mr)]
            sums.add_outer_product(a.buffer, offsets, partial(b.starting_at(0, left).load, step))
        return sums

    def _tile(self, vectors: int) -> RegisterTile:
        is_tall = vectors <= _MAX_VECTORS // 2 and (_TALL + 1) * vectors < self._registers
        return RegisterTile(self.unit if is_tall else _SHORT, vectors, self.lanes)

    def _feature_tile(self, features: int) -> RegisterTile:
        vectors = ceil_div(typical(features), self.lanes)
        return self._tile(ceil_div(vectors, ceil_div(vectors, self._max_vectors)))

    def _feature_tiles(self, features: int) -> Iterator[tuple[RegisterTile, Index]]:
        """Yield the tiles that cover the features, each with its first column."""
        tile, width = self._feature_tile(features), self.padded(features)
        for number in self.k.serial(0, width // tile.nr):
            yield tile, number * tile.nr
        if not is_dynamic(width) and (rest := width % tile.nr):
            yield self._tile(rest // self.lanes), Index(width - rest)

    def _panel_tiles(self, vectors: Index) -> Iterator[tuple[RegisterTile, Index]]:
        """Yield the tiles that cover the first `vectors` of a panel, each with its first column."""
        k, whole = self.k, self.panel // self.lanes
        with k.when(index_value(vectors).equals(whole)):
            yield self._tile(whole), ZERO
        if not vectors.is_at_least(whole):
            with k.when(index_value(vectors) < whole):
                for vector in k.serial(0, vectors):
                    yield self._tile(1), vector * self.lanes
