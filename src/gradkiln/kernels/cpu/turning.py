"""Copies that change which axis is contiguous. Both sides move whole vectors, and squares are turned in registers."""

import math
from collections.abc import Callable, Iterator, Sequence

from gradkiln._dtypes import float32
from gradkiln.kernels.cpu.boxes import Boxes, even_length
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.domain import merged_axes, position_in
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane
from gradkiln.loops.values import Value, shuffle, spread, transpose, widen

_TASK_ELEMENTS = 16384
_TALLEST_BLOCK = 128


def turned(rows: Sequence[Value], columns: int, lanes: int) -> list[Value]:
    """The columns of a matrix of at most `lanes` rows and columns."""
    square = [widen(spread(row, columns), lanes, 0) for row in rows]
    whole = transpose(square + square[:1] * (lanes - len(rows)))[:columns]
    return whole if len(rows) == lanes else [shuffle(value, value, range(len(rows))) for value in whole]


def copy_turned(
    k: Builder, rows: int, columns: int, lanes: int, read: Callable[[Index, Index], Value]
) -> Iterator[tuple[Index, Index, Value]]:
    """Reads a matrix in vectors along its rows, turns it in registers, and gives vectors down its columns.

    An element may be given twice.
    """
    for row in _overlapping_vectors(k, ZERO, rows, rows, lanes):
        for column in _overlapping_vectors(k, ZERO, columns, columns, lanes):
            square = [read(row.first_lane + n, column) for n in range(row.lanes)]
            for n, value in enumerate(turned(square, column.lanes, lanes)):
                yield row, column.first_lane + n, value


def _overlapping_vectors(k: Builder, block: Index, size: int, length: int, lanes: int) -> Iterator[Index]:
    """Covers one block of an axis. The axis's last vector is moved back, so that no narrower square needs code."""
    lanes = min(lanes, size)
    each = ceil_div(length, lanes)
    for number in k.serial(block * each, (block * each + each).at_most(ceil_div(size, lanes))):
        yield (number * lanes).at_most(size - lanes) + lane(lanes)


def emit_turning_copy(k: Builder, body: FusedBody, processor: Processor) -> None:
    fusion, lanes = body.fusion, processor.lanes(float32)
    (copy,), (*others, written) = fusion.members, merged_axes(fusion)
    (read,) = (run for run in others if fusion.turned_from in run)
    others.remove(read)
    runs = [*others, written, read]
    *sizes, rows, columns = (math.prod(fusion.shape[axis] for axis in run) for run in runs)
    height = even_length(rows, _TALLEST_BLOCK, lanes)
    width = even_length(columns, _TASK_ELEMENTS // height, lanes)
    matrices = Boxes.of_about(sizes, _TASK_ELEMENTS // (height * width))
    box, row_block, column_block = k.parallel(matrices.count, ceil_div(rows, height), ceil_div(columns, width))

    for matrix in matrices.points(k, matrices.corner(box)):

        def at(row: Index, column: Index, matrix: Position = matrix) -> Position:
            return position_in(fusion, runs, (*matrix, row, column))

        for row in _overlapping_vectors(k, row_block, rows, height, lanes):
            for column in _overlapping_vectors(k, column_block, columns, width, lanes):
                read_rows = [body.member(copy, at(row.first_lane + n, column)) for n in range(row.lanes)]
                for n, value in enumerate(turned(read_rows, column.lanes, lanes)):
                    body.store(copy, at(row, column.first_lane + n), value)
