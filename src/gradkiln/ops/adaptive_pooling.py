"""Pooling to a given output size. Where the windows are uneven, it pools one axis at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, Shape, int32, int64, lowest
from gradkiln.graph.node import AlongAxis, Node, Reader
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Index, Position, lanes_of
from gradkiln.loops.values import Value, index_value, literal, select
from gradkiln.ops import elementwise as ew
from gradkiln.ops.indexing import gather, take
from gradkiln.ops.pooling import average_pool, max_pool, max_pool_positions, merge_last, search_maximum
from gradkiln.ops.reduction import first_extreme, mean, reduce
from gradkiln.ops.tables import Table, flat_positions
from gradkiln.ops.views import expand, reshape
from gradkiln.ops.window import Window
from gradkiln.sizes.dims import is_dynamic, is_one, larger, same, typical


class Overlap(AlongAxis):
    """Adaptive pooling along one axis. Each output *cell* covers an equal share of the axis, rounded outwards."""

    is_materialized = True

    def cells(self, node: Node) -> tuple[Array, Array]:
        """Return `cell_members` for a node of fixed shape."""
        members, lengths = (x.array() for x in cell_members(node.inputs[0].shape[self.axis], node.shape[self.axis]))
        assert members is not None and lengths is not None
        return members, lengths

    def longest_cell(self, node: Node) -> int:
        return _longest_cell(node.inputs[0].shape[self.axis], node.shape[self.axis])

    def reads(self, node: Node, operand: int) -> float:
        return typical(self.longest_cell(node))

    def _member(self, node: Node, at: Position, number: Index) -> tuple[Position, Value]:
        """Return the position of a cell's member `number`, and whether the cell has that many members."""
        old, new, cell = node.inputs[0].shape[self.axis], node.shape[self.axis], at[self.axis]
        member = cell * old // new + number
        exists = index_value(member * new) < index_value((cell + 1) * old)
        return (*at[: self.axis], member.at_most(old - 1), *at[self.axis + 1 :]), exists


class OverlapSums(Overlap):
    """Sums each cell's members. Given each member's argmax as operand 1, it sums those whose argmax is the cell."""

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        sums = []
        for cell, (members, length) in enumerate(zip(*self.cells(node), strict=True)):
            terms, *winners = (array.take(members[:length], self.axis) for array in arrays)
            sums.append(np.where(winners[0] == cell if winners else True, terms, 0).sum(self.axis))
        return np.stack(sums, self.axis)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, *winners = node.inputs
        if winners:
            return [gather(dy, ew.cast(winners[0], int64), self.axis), None]
        return [Node(self, [dy], x.shape, dy.dtype)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        def step(number: Position, total: Sequence[Value]) -> Sequence[Value]:
            member, included = self._member(node, at, number[0])
            if len(operands) > 1:
                included = included & operands[1](member).equals(index_value(at[self.axis]).astype(int32))
            return [total[0] + select(included, operands[0](member), 0)]

        return k.fold([self.longest_cell(node)], [literal(0, node.dtype, lanes_of(at))], step)[0]


@dataclass(frozen=True)
class OverlapMax(Overlap):
    """The largest member or, with `winner`, its position. Until `decompose`, operand 1 gives autodiff the winners."""

    winner: bool = False

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        members, x = self.cells(node)[0], np.moveaxis(arrays[0], self.axis, -1)
        best, winner = x[..., members[:, 0]], members[:, 0]
        for member in members.T:
            better = (x[..., member] > best) | (x[..., member] != x[..., member])
            best, winner = np.where(better, x[..., member], best), np.where(better, member, winner)
        return np.moveaxis(winner if self.winner else best, -1, self.axis)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, winners = node.inputs
        return [Node(OverlapSums(self.axis), [dy, winners], x.shape, dy.dtype), None]

    def decompose(self, node: Node) -> Node | None:
        return Node(self, node.inputs[:1], node.shape, node.dtype) if len(node.inputs) > 1 else None

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        x = node.inputs[0]

        def candidate(number: Position) -> tuple[Value, Value]:
            member, exists = self._member(node, at, number[0])
            return select(exists, operands[0](member), lowest(x.dtype)), exists

        search = partial(search_maximum, k, [self.longest_cell(node)], candidate, literal(0, x.dtype, lanes_of(at)))
        best, number = k.memoize((self.axis, node.shape, x, at), search)
        first = index_value(self._member(node, at, Index())[0][self.axis]).astype(int32)
        return first + number if self.winner else best


def _resized(x: Node, axis: int, size: int) -> Shape:
    return (*x.shape[:axis], size, *x.shape[axis + 1 :])


def _even_window(old: int, new: int) -> Window | None:
    """Return the window that pools an axis to `new` outputs, if they are known to have one length and one stride."""
    if is_dynamic(old, new):
        length = old // new
        is_even = is_one(new) or (not is_dynamic(length) and same(length * new, old))
        return Window(old, length, length, 1, 0, new) if is_even else None
    starts, stops = _cell_bounds(np.arange(new), old, new)
    stride, *others = set(np.diff(starts).tolist()) or {old}
    return None if others or stride == 0 or np.ptp(stops - starts) else Window(old, int(stops[0]), stride, 1, 0, new)


def _even_windows(x: Node, sizes: Sequence[int]) -> tuple[Window, ...] | None:
    windows = tuple(filter(None, map(_even_window, x.shape[-len(sizes) :], sizes)))
    return windows if len(windows) == len(sizes) else None


def _cell_bounds(cells: Any, old: int, new: int) -> tuple[Any, Any]:
    """Return where cells start and stop, given an array or a table of their numbers."""
    return cells * old // new, (cells * old + (old + new - 1)) // new


def _longest_cell(old: int, new: int) -> int:
    """Return the largest number of members. For run-time sizes this is an upper bound."""
    common = 1 if is_dynamic(old, new) else math.gcd(old, new)
    return larger((old + 2 * new - 1 - common) // new, 1)  # The maximum spares a guard that this is positive.


def cell_members(old: int, new: int) -> tuple[Table, Table]:
    """Return each cell's *members*, the positions that it reads, and their count. A short cell repeats its last."""
    starts, stops = _cell_bounds(Table.arange(new), old, new)
    members = (starts.unsqueezed() + Table.arange(_longest_cell(old, new))).at_most(stops.unsqueezed() - 1)
    return members, stops - starts


def adaptive_max_pool_positions(x: Node, sizes: Sequence[int]) -> Node:
    if windows := _even_windows(x, sizes):
        return max_pool_positions(x, windows)
    axes, olds = len(sizes), x.shape[-len(sizes) :]
    table = flat_positions(olds, [cell_members(old, new)[0] for old, new in zip(olds, sizes, strict=True)])
    members = table.permute([*range(0, 2 * axes, 2), *range(1, 2 * axes, 2)]).reshape([*sizes, -1]).node()
    candidates, last = take(merge_last(x, axes), members, len(x.shape) - axes), len(x.shape)
    members = expand(members, candidates.shape)
    # As in the gradient, the last NaN wins if there is one, and otherwise the first of equal maxima.
    last_nan = reduce("max", ew.where(ew.not_equal(candidates, candidates), members, -1), [last])
    first_largest = gather(members, first_extreme("max", candidates, last), last)
    positions = ew.where(ew.equal(last_nan, -1), first_largest, last_nan)
    return reshape(positions, positions.shape[:-1])


def adaptive_max_pool(x: Node, sizes: Sequence[int]) -> Node:
    if windows := _even_windows(x, sizes):
        return max_pool(x, windows)
    # Pooling the last axis first breaks ties in favour of the first element in row-major order.
    for axis, new in reversed(list(enumerate(sizes, len(x.shape) - len(sizes)))):
        if not same(new, x.shape[axis]):
            winners = Node(OverlapMax(axis, winner=True), [x], _resized(x, axis, new), int32)
            x = Node(OverlapMax(axis), [x, winners], winners.shape, x.dtype)
    return x


def adaptive_average_pool(x: Node, sizes: Sequence[int]) -> Node:
    axes = range(len(x.shape) - len(sizes), len(x.shape))
    if all(map(is_one, sizes)):
        return mean(x, axes)
    if windows := _even_windows(x, sizes):
        return average_pool(x, windows, True, None)
    for axis, new in zip(axes, sizes, strict=True):
        if is_one(new):
            x = mean(x, [axis])
        elif not same(new, x.shape[axis]):
            lengths = cell_members(x.shape[axis], new)[1].unsqueezed(len(x.shape) - axis - 1)
            sums = Node(OverlapSums(axis), [x], _resized(x, axis, new), x.dtype)
            x = ew.div(sums, lengths.node(x.dtype))
    return x
