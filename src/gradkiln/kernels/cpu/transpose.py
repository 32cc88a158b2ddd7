"""Transposes: copies that change the contiguous axis. They load and store whole vectors, and shuffle in registers."""

import math
from collections.abc import Callable, Iterator, Sequence

from gradkiln._dtypes import float32
from gradkiln.kernels.cpu.block_grid import COPY_TASK_ELEMENTS, BlockGrid, even_length
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.domain import merged_axes, position_in
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, as_index, ceil_div, lane
from gradkiln.loops.values import Value, index_value, pad_lanes, shuffle, splat, transpose
from gradkiln.sizes.dims import is_dynamic, typical

_MAX_BLOCK_ROWS = 128  # Each row of a block is a separate stream of loads, and their cache lines must all stay in L1.
# Columns shorter than a vector share their cache lines with the next matrix. That comes soon if a block has this few.
_SHORT_COLUMNS = 16


def transposed(rows: Sequence[Value], columns: int, lanes: int) -> list[Value]:
    """Return the columns of a matrix that has at most `lanes` rows and columns."""
    square = [pad_lanes(splat(row, columns), lanes, 0) for row in rows]
    whole = transpose(square + square[:1] * (lanes - len(rows)))[:columns]
    return whole if len(rows) == lanes else [shuffle(value, value, range(len(rows))) for value in whole]


def read_transposed(
    k: Builder, rows: IndexLike, columns: IndexLike, lanes: int, read: Callable[[Index, Index], Value]
) -> Iterator[tuple[Index, Index, Value]]:
    """Read a matrix along its rows, and yield (rows, column, vector) down its columns. The last vectors may overlap."""
    for row in _overlapping_vectors(k, ZERO, rows, as_index(rows).high, lanes):
        for column in _overlapping_vectors(k, ZERO, columns, as_index(columns).high, lanes):
            square = [read(row.first_lane + n, column) for n in range(row.lanes)]
            for n, value in enumerate(transposed(square, column.lanes, lanes)):
                yield row, column.first_lane + n, value


def _overlapping_vectors(k: Builder, block: Index, size: IndexLike, length: int, lanes: int) -> Iterator[Index]:
    """Yield the vectors of one block of an axis. The last overlaps its neighbour, so that all have one width."""
    size = as_index(size)

    def of_width(width: int) -> Iterator[Index]:
        each = ceil_div(length, width)
        for number in k.serial(block * each, (block * each + each).at_most((size + (width - 1)) // width)):
            yield (number * width if size % width == ZERO else (number * width).at_most(size - width)) + lane(width)

    if not (size.terms or is_dynamic(size.constant)):
        yield from of_width(min(lanes, size.constant))
    elif size % lanes == ZERO or size.is_at_least(lanes):
        yield from of_width(lanes)
    else:  # An axis that turns out to be shorter than a vector goes element by element.
        for width, applies in ((lanes, index_value(size) >= lanes), (1, index_value(size) < lanes)):
            with k.when(applies):
                yield from of_width(width)


def emit_transpose(k: Builder, body: FusedBody, processor: Processor) -> None:
    fusion, lanes = body.fusion, processor.lanes(float32)
    (copy,), (*others, written) = fusion.members, merged_axes(fusion)
    (read,) = (run for run in others if fusion.transposed_from in run)
    others.remove(read)
    runs = [*others, written, read]
    *sizes, rows, columns = (math.prod(fusion.shape[axis] for axis in run) for run in runs)
    height = even_length(rows, _MAX_BLOCK_ROWS, lanes)
    is_short = bool(sizes) and typical(rows) < lanes
    width = even_length(columns, _SHORT_COLUMNS if is_short else COPY_TASK_ELEMENTS // height, lanes)
    matrices = BlockGrid.of_about(sizes, COPY_TASK_ELEMENTS // (height * width))
    block, row_block, column_block = k.parallel(matrices.count, ceil_div(rows, height), ceil_div(columns, width))

    for matrix in matrices.points(k, matrices.corner(block)):

        def at(row: Index, column: Index, matrix: Position = matrix) -> Position:
            return position_in(fusion, runs, (*matrix, row, column))

        for row in _overlapping_vectors(k, row_block, rows, height, lanes):
            for column in _overlapping_vectors(k, column_block, columns, width, lanes):
                read_rows = [body.member(copy, at(row.first_lane + n, column)) for n in range(row.lanes)]
                for n, value in enumerate(transposed(read_rows, column.lanes, lanes)):
                    body.store(copy, at(row, column.first_lane + n), value)
