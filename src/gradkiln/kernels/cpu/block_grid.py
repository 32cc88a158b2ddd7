"""Cuts a grid of positions into blocks of equal size."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradkiln._dtypes import Shape
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, as_index, ceil_div, unravel
from gradkiln.sizes.dims import is_dynamic, larger, smaller

COPY_TASK_ELEMENTS = 16384  # A task that only moves data takes about this many elements, to amortise its dispatch.


def even_length(size: int, limit: int, multiple: int = 1) -> int:
    """Return the block length that covers `size` with the fewest blocks of about `limit`, as evenly as possible."""
    units = larger(limit // multiple, 1)
    length = ceil_div(ceil_div(size, ceil_div(size, units * multiple)), multiple)
    # A run-time length stays a multiple, and gets its bound again, since index arithmetic needs to know both.
    return smaller(length, units) * multiple if is_dynamic(length) else smaller(length * multiple, size)


@dataclass(frozen=True)
class WorkShare:
    """Part `number` of a range of work that is divided into `count` nearly equal parts."""

    number: Index
    count: int

    def numbers(self, k: Builder, total: int) -> Iterator[Index]:
        each = ceil_div(total, self.count)
        return k.serial(self.number * each, (self.number * each + each).at_most(total))

    def bounds(self, total: IndexLike) -> tuple[Index, Index]:
        """Return where the part starts, and its length. The last parts may be empty."""
        each = ceil_div(as_index(total).high, self.count)
        return self.number * each, (total - self.number * each).at_least(0).at_most(each)


WHOLE = WorkShare(ZERO, 1)


@dataclass(frozen=True)
class BlockGrid:
    """A grid of `sizes`, cut into blocks of `lengths`."""

    sizes: Shape
    lengths: Shape

    @staticmethod
    def of_about(sizes: Sequence[int], volume: int) -> BlockGrid:
        """Cut a grid into blocks of at most `volume` positions, which take the last axes whole as far as they fit."""
        lengths = []
        for size in reversed(sizes):
            lengths.append(even_length(size, volume))
            # At run time no cost model can choose the volume, so it is met as nearly as possible, from either side.
            volume = (volume + size // 3) // size if is_dynamic(size) else volume // size
        return BlockGrid(tuple(sizes), tuple(reversed(lengths)))

    @cached_property
    def counts(self) -> Shape:
        return tuple(map(ceil_div, self.sizes, self.lengths))

    @cached_property
    def count(self) -> int:
        return math.prod(self.counts)

    @cached_property
    def volume(self) -> int:
        return math.prod(self.lengths)

    def corner(self, block: Index) -> Position:
        return tuple(number * length for number, length in zip(unravel(block, self.counts), self.lengths, strict=True))

    def points(self, k: Builder, corner: Position) -> Iterator[Position]:
        """Loop over the positions of the block at `corner`, leaving out those beyond the grid's edge."""
        if not self.sizes:
            yield ()
            return
        for first in k.serial(corner[0], (corner[0] + self.lengths[0]).at_most(self.sizes[0])):
            for rest in BlockGrid(self.sizes[1:], self.lengths[1:]).points(k, corner[1:]):
                yield (first, *rest)
