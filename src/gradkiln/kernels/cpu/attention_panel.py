"""Follows attention's masks on the CPU: which keys a panel of queries needs, and what happens to their scores.

Each query sees one range of keys. Keys outside all the ranges of a panel are skipped. If the bias does nothing but
hide the keys outside each range, as in causal, padding, window and document masks, it is never read.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from gradkiln._dtypes import boolean, int32
from gradkiln.graph.node import Node
from gradkiln.kernels.attention_masks import causal_lookahead, finished_score, unless_replaced
from gradkiln.kernels.cpu.attention_tiles import AttentionTiles, Matrix, round_up
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.index import ZERO, Index, Position
from gradkiln.loops.values import Value, index_value, literal, maximum, minimum, select
from gradkiln.ops.attention import AttentionOptions
from gradkiln.ops.constants import filled_with


@dataclass(frozen=True)
class Head:
    """The head that a task works on. `ranges` are the results of `visible_ranges`, if it gave any."""

    body: FusedBody
    tiles: AttentionTiles
    settings: AttentionOptions
    node: Node
    ranges: tuple[Node, ...]
    batch: Index
    number: Index

    @property
    def bias(self) -> Node:
        return self.node.inputs[3]

    def read(self, x: Node, row: Index, column: Index = ZERO) -> Value:
        return self.body.value(x, (self.batch, self.number, row, column))


@dataclass(frozen=True)
class Chunk:
    """Adjacent keys whose scores with a panel are in scratch memory together. `count` is at most `capacity`."""

    first: Index
    count: Index
    capacity: int


class Panel:
    """The queries from `first` on, and those keys of `start..stop` that any of them sees.

    Scores are stored as (keys, queries). Past the end of either sequence, its last position repeats.
    """

    def __init__(self, head: Head, first: Index, start: Index, stop: Index) -> None:
        self._head, self._k, self._tiles, self.first = head, head.body.k, head.tiles, first
        k, tiles, (self._queries, self._keys) = self._k, self._tiles, head.bias.shape[2:]
        self._ranges = tiles.matrix(2, tiles.panel, int32)
        zero, keys = literal(0, int32), literal(self._keys, int32)
        # Some query sees each end of `begin..end`, and all queries see all of `shared_begin..shared_end`.
        begin, end, shared_begin, shared_end, used = map(k.register, (keys, zero, zero, keys, zero))
        is_plain = k.register(literal(True, boolean))
        for row in k.serial(0, tiles.panel):
            low, high, is_row_plain = self._range_of(self.query(row))
            self._ranges[0, row], self._ranges[1, row] = low, high
            k.assign(begin, minimum(k.read(begin), low))
            k.assign(end, maximum(k.read(end), high))
            k.assign(shared_begin, maximum(k.read(shared_begin), low))
            k.assign(shared_end, minimum(k.read(shared_end), high))
            k.assign(used, select(low < high, _int32(row + 1), k.read(used)))
            k.assign(is_plain, k.read(is_plain) & is_row_plain)
        self._is_plain, self._shared = k.read(is_plain), (k.read(shared_begin), k.read(shared_end))
        low, high = maximum(k.read(begin), _int32(start)), minimum(k.read(end), _int32(stop))
        self.sees_keys = low < high
        # The remaining attributes are valid only if the panel sees keys.
        self.begin = low.as_index(0, self._keys - 1) // tiles.unit * tiles.unit
        self.end = self._whole_units(high.as_index(1, self._keys))
        rows = Index(tiles.panel)
        if head.ranges or self._queries % tiles.panel != 0:
            rows = minimum(k.read(used), _int32(self._queries - first)).as_index(1, tiles.panel)
        self.rows = self._whole_units(rows)
        self.vectors = ((self.rows + (tiles.lanes - 1)) // tiles.lanes).at_most(tiles.panel // tiles.lanes)

    def query(self, row: Index) -> Index:
        return (self.first + row).at_most(self._queries - 1)

    def existing_rows(self) -> Iterator[Index]:
        return self._k.serial(0, (self._queries - self.first).at_most(self._tiles.panel))

    def columns(self) -> Iterator[Index]:
        return self._k.vectors(self.vectors * self._tiles.lanes, self._tiles.lanes)

    def chunks(self, capacity: int) -> Iterator[Chunk]:
        unit = self._tiles.unit
        for number in self._k.serial(0, (self.end - self.begin + (capacity - 1)) // capacity):
            first = self.begin + number * capacity
            units = index_value(((self.end - first) // unit).at_most(capacity // unit)).as_index(1, capacity // unit)
            yield Chunk(index_value(first).as_index(0, self._keys - 1), units * unit, capacity)

    def mask(self, scores: Matrix, chunk: Chunk) -> None:
        """Turn the products of a chunk's keys and the queries into scores."""
        settings, bias = self._head.settings, self._head.bias
        has_bias = filled_with(bias) != 0
        if has_bias or settings.is_soft or settings.rounding is not None:
            with self._k.when(~self._is_plain):
                self.clear_replaced(scores, chunk)
                biases = self._transposed(bias, chunk) if has_bias else None
                for row, column in self._pairs(chunk):
                    score = scores[row, column] + biases[row, column] if biases else scores[row, column]
                    scores[row, column] = finished_score(settings, score, self.position(chunk, row, column))
        self._hide_outside_ranges(scores, chunk)

    def clear_replaced(self, matrix: Matrix, chunk: Chunk) -> None:
        """Zero the elements whose scores a bias replaces, and that may still have a weight."""
        settings = self._head.settings
        if not settings.replaces:
            return
        with self._k.when(~self._is_plain):
            mask = self._transposed(self._head.node.inputs[-1], chunk) if settings.has_mask else matrix
            for row, column in self._pairs(chunk):

                def read_mask(row: Index = row, column: Index = column) -> Value:
                    return mask[row, column] > 0

                at = self.position(chunk, row, column)
                matrix[row, column] = unless_replaced(settings, matrix[row, column], at, read_mask)

    def position(self, chunk: Chunk, row: Index, column: Index) -> Position:
        return self._head.batch, self._head.number, self.first + column, chunk.first + row

    def _pairs(self, chunk: Chunk) -> Iterator[tuple[Index, Index]]:
        return ((row, column) for column in self.columns() for row in self._k.serial(0, chunk.count))

    def _whole_units(self, count: Index) -> Index:
        return (count + (self._tiles.unit - 1)) // self._tiles.unit * self._tiles.unit

    def _range_of(self, query: Index) -> tuple[Value, Value, Value]:
        """Return the range of keys that a query sees, and whether their scores are just the products."""
        head, settings = self._head, self._head.settings
        if head.ranges:
            begin, end, is_plain = (head.read(x, query) for x in head.ranges)
        else:
            begin, end = literal(0, int32), literal(self._keys, int32)
            lookahead = causal_lookahead(settings, head.node, head.body, head.batch, head.number)
            is_plain = index_value(lookahead).equals(0) & (filled_with(head.bias) == 0)
            if settings.causal:
                end = _int32((query + 1 + lookahead).at_most(self._keys))
        return begin, end, is_plain & (settings.rounding is None)

    def _hide_outside_ranges(self, scores: Matrix, chunk: Chunk) -> None:
        k, zero, count = self._k, literal(0, int32), _int32(chunk.count)
        begin, end = (minimum(maximum(key - _int32(chunk.first), zero), count) for key in self._shared)
        edges = [(zero, begin)] * bool(self._head.ranges) + [(maximum(begin, end), count)]
        for start, stop in edges:
            for column in self.columns():
                low, high = self._ranges[0, column], self._ranges[1, column]
                for row in k.serial(start.as_index(0, chunk.capacity), stop.as_index(0, chunk.capacity)):
                    key = _int32(chunk.first + row)
                    is_seen = (key < high) & (key >= low) if self._head.ranges else key < high
                    scores[row, column] = select(is_seen, scores[row, column], -math.inf)

    def _transposed(self, x: Node, chunk: Chunk) -> Matrix:
        """Return the part of an operand of the scores' shape that lies over a chunk, laid out as the scores are."""
        k, tiles = self._k, self._tiles
        width = round_up(chunk.capacity, tiles.lanes)
        packed, transposed = tiles.matrix(tiles.panel, width), tiles.matrix(width, tiles.panel)
        count = index_value(chunk.count.at_most(self._keys - chunk.first)).as_index(1, chunk.capacity)
        for row in k.serial(0, self.vectors * tiles.lanes):
            for keys in k.vectors(count, tiles.lanes):
                packed[row, keys] = self._head.read(x, self.query(row), chunk.first + keys).astype(tiles.dtype)
        tiles.transpose(transposed, packed, self.vectors, count)
        return transposed


def _int32(index: Index) -> Value:
    return index_value(index).astype(int32)
