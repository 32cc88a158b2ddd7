"""Pooling over the last axes of an array."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from gradkiln._dtypes import Array, highest, int32, int64, is_float, lowest, uint8
from gradkiln.graph.node import Node, Operator, Reader
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Index, Position, ceil_div, lanes_of, ravel
from gradkiln.loops.values import Value, all_of, index_value, literal, minimum, select, within
from gradkiln.ops import elementwise as ew
from gradkiln.ops.indexing import gather, take
from gradkiln.ops.normalization import pth_root
from gradkiln.ops.reduction import mean
from gradkiln.ops.tables import Table, flat_positions
from gradkiln.ops.views import reshape
from gradkiln.ops.window import Window, numbers_of, taps_inside
from gradkiln.sizes.dims import is_always_at_most, is_one, same_shape, typical

# Windows of at least this length fill whole vectors, so a plain reduction suits them in any layout.
_MIN_LONG_WINDOW = 32
# Pooling one axis at a time costs about `_PASS_COST` more reads per axis, and must be `_MIN_GAIN` times cheaper.
_PASS_COST, _MIN_GAIN = 3, 1.2


@dataclass(frozen=True)
class Pooling(Operator):
    windows: tuple[Window, ...]

    is_materialized = True

    @property
    def numbers(self) -> Sequence[float]:
        return numbers_of(self.windows)

    @property
    def kernel(self) -> list[int]:
        return [window.kernel for window in self.windows]

    def reads(self, node: Node, operand: int) -> float:
        return typical(math.prod(self.kernel))

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return axis if axis < len(node.shape) - len(self.windows) else None

    def _source(self, at: Position, tap: Position) -> Position:
        spatial = zip(self.windows, at[-len(self.windows) :], tap, strict=True)
        return (*at[: -len(self.windows)], *(o * w.stride + t * w.dilation - w.before for w, o, t in spatial))

    def _node(self, x: Node, dtype: np.dtype) -> Node:
        return Node(self, [x], x.shape[: -len(self.windows)] + tuple(w.outputs for w in self.windows), dtype)


class SumPool(Pooling):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        y = np.zeros(node.shape, arrays[0].dtype)
        for _, outputs, inputs in taps_inside(self.windows):
            y[outputs] += arrays[0][inputs]
        return y

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [Node(Unpool(self.windows), [dy], node.inputs[0].shape, dy.dtype)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        def step(tap: Position, total: Sequence[Value]) -> Sequence[Value]:
            return [total[0] + k.padded(operands[0], self._source(at, tap), node.inputs[0].shape, 0)]

        return k.fold(self.kernel, [literal(0, node.dtype, lanes_of(at))], step)[0]


@dataclass(frozen=True)
class MaxPool(Pooling):
    """The maximum of each window or, with `winner`, its argmax: the index of the first tap that holds it."""

    winner: bool = False

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        no_tap = math.prod(self.kernel)
        best, winner = np.full(node.shape, lowest(arrays[0].dtype), arrays[0].dtype), np.full(node.shape, no_tap)
        for number, (_, outputs, inputs) in enumerate(taps_inside(self.windows)):
            value, so_far, winner_so_far = arrays[0][inputs], best[outputs], winner[outputs]
            better = (value > so_far) | (value != value) | (winner_so_far == no_tap)
            so_far[better], winner_so_far[better] = value[better], number
        return winner if self.winner else best

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, winners = node.inputs
        return [Node(Unpool(self.windows), [dy, winners], x.shape, dy.dtype), None]

    def decompose(self, node: Node) -> Node | None:
        return self._node(node.inputs[0], node.dtype) if len(node.inputs) > 1 else None

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        x = node.inputs[0]

        def candidate(tap: Position) -> tuple[Value, Value]:
            source = self._source(at, tap)
            inside = all_of([within(index, size) for index, size in zip(source, x.shape, strict=True)])
            return k.padded(operands[0], source, x.shape, lowest(x.dtype)), inside

        # Maxima and winners are usually computed in one kernel, which then searches only once.
        search = partial(search_maximum, k, self.kernel, candidate, literal(0, x.dtype, lanes_of(at)))
        best, winner = k.memoize((self.windows, x, at), search)
        return winner.astype(node.dtype) if self.winner else best


def search_maximum(
    k: Builder, kernel: Sequence[int], candidate: Callable[[Position], tuple[Value, Value]], like: Value
) -> tuple[Value, Value]:
    """Return the maximum, and the index of the first tap that holds it or of the last tap that holds NaN.

    `candidate` returns a tap's value and whether the tap is inside the input. A tap outside has the lowest value.
    """
    no_tap = math.prod(kernel)

    def step(tap: Position, carried: Sequence[Value]) -> Sequence[Value]:
        # Each accumulator depends only on itself and on `best`, so the processor can overlap the taps.
        (best, winner, last_nan, first), (value, is_inside) = carried, candidate(tap)
        number = index_value(ravel(tap, kernel)).astype(int32)
        return [
            select(value > best, value, best),
            select(value > best, number, winner),
            select(value.is_nan(), number, last_nan),
            minimum(first, select(is_inside, number, no_tap)),
        ]

    start = [literal(lowest(like.dtype), like.dtype, like.lanes), *[literal(no_tap, int32, like.lanes)] * 3]
    best, winner, last_nan, first = k.fold(kernel, start, step)
    winner = select(last_nan < no_tap, last_nan, select(winner < no_tap, winner, first))
    return select(last_nan < no_tap, literal(math.nan, like.dtype), best) if is_float(like.dtype) else best, winner


@dataclass(frozen=True)
class Unpool(Operator):
    """Pooling's gradient. Each input sums over the windows that cover it or, given winners, whose maximum it is."""

    windows: tuple[Window, ...]

    @property
    def numbers(self) -> Sequence[float]:
        return numbers_of(self.windows)

    @property
    def _covering_windows(self) -> list[int]:
        return [ceil_div(w.kernel, w.stride) if is_one(w.dilation) else w.kernel for w in self.windows]

    def reads(self, node: Node, operand: int) -> float:
        return typical(math.prod(self._covering_windows))

    def work(self, node: Node) -> float:
        return 3 * self.reads(node, 0)  # Each window costs about a test, a select and an addition.

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        dx = np.zeros(node.shape, arrays[0].dtype)
        for number, (_, outputs, inputs) in enumerate(taps_inside(self.windows)):
            won = arrays[1][outputs] == number if len(arrays) > 1 else True
            dx[inputs] += np.where(won, arrays[0][outputs], 0)
        return dx

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        if len(node.inputs) == 1:
            return [SumPool(self.windows)._node(dy, dy.dtype)]
        positions, rank = _positions_of(node.inputs[1], self.windows), len(self.windows)
        only_padding = ew.less(positions, 0)
        gathered = gather(merge_last(dy, rank), merge_last(positions, rank), len(dy.shape) - rank)
        return [ew.where(only_padding, 0, reshape(gathered, positions.shape)), None]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        rank, pooled_shape = len(self.windows), node.inputs[0].shape

        def step(candidate: Position, total: Sequence[Value]) -> Sequence[Value]:
            outputs, taps, exist = zip(*map(_window_over, self.windows, at[-rank:], candidate), strict=True)
            source = (*at[:-rank], *outputs)
            share = select(all_of(exist), k.padded(operands[0], source, pooled_shape, 0), 0)
            if len(operands) > 1:
                winner = k.padded(operands[1], source, pooled_shape, 0)
                number = index_value(ravel(taps, [window.kernel for window in self.windows]))
                share = select(winner.equals(number.astype(winner.dtype)), share, 0)
            return [total[0] + share]

        return k.fold(self._covering_windows, [literal(0, node.dtype, lanes_of(at))], step)[0]


def _window_over(window: Window, position: Index, candidate: Index) -> tuple[Index, Index, Value]:
    """Return one window that may cover `position`: its index, the covering tap, and whether that tap exists."""
    padded = position + window.before
    if window.dilation == 1:
        tap = padded % window.stride + candidate * window.stride
        return padded // window.stride - candidate, tap, within(tap, window.kernel)
    start = padded - candidate * window.dilation
    return start // window.stride, candidate, within(start % window.stride, 1)


def _winners(x: Node, windows: tuple[Window, ...]) -> Node:
    search = MaxPool(windows, winner=True)
    return search._node(x, uint8 if is_always_at_most(math.prod(search.kernel), highest(uint8)) else int32)


def _positions_of(winners: Node, windows: tuple[Window, ...]) -> Node:
    """Return each winner's row-major index among the pooled axes, or -1 for a window that holds only padding."""
    sizes, no_tap = [w.size for w in windows], math.prod(w.kernel for w in windows)
    corners = flat_positions(sizes, [w.starts() for w in windows])
    offsets = flat_positions(sizes, [Table.arange(w.kernel) * w.dilation for w in windows]).reshape([no_tap])
    taps = ew.cast(winners, int64)
    return ew.where(ew.equal(taps, no_tap), -1, ew.add(take(offsets.node(), taps, 0), corners.node()))


def merge_last(x: Node, axes: int) -> Node:
    return reshape(x, (*x.shape[:-axes], math.prod(x.shape[-axes:])))


def _is_worth_separating(windows: Sequence[Window]) -> bool:
    """Return whether pooling one axis at a time, from the last, takes fewer reads for each output."""
    reads = 0
    for window in reversed(windows):
        reads = reads * typical(window.stride) + (0 if is_one(window.kernel) else typical(window.kernel) + _PASS_COST)
    return 0 < reads * _MIN_GAIN < math.prod(typical(window.kernel) for window in windows)


def _tiles(w: Window) -> bool:
    """Return whether the windows are known to cover each input exactly once."""
    return same_shape((w.stride, w.dilation, w.before, w.size), (w.kernel, 1, 0, w.kernel * w.outputs))


def max_pool(x: Node, windows: tuple[Window, ...]) -> Node:
    if _is_worth_separating(windows):
        # Pooling the last axis first still breaks ties in favour of the first element in row-major order.
        for axis in reversed(range(len(windows))):
            plain = [Window(size, 1, 1, 1, 0, size) for size in x.shape[-len(windows) :]]
            if not (is_one(windows[axis].kernel) and _tiles(windows[axis])):
                x = max_pool(x, (*plain[:axis], windows[axis], *plain[axis + 1 :]))
        return x
    # The winners are an operand until `decompose`, so that the gradient finds them as part of the forward pass.
    winners = _winners(x, windows)
    return Node(MaxPool(windows), [x, winners], winners.shape, x.dtype)


def max_pool_positions(x: Node, windows: tuple[Window, ...]) -> Node:
    return _positions_of(_winners(x, windows), windows)


def average_pool(x: Node, windows: tuple[Window, ...], count_padding: bool, divisor: int | None) -> Node:
    if (
        all(map(_tiles, windows))
        and divisor is None
        and not is_always_at_most(windows[-1].kernel, _MIN_LONG_WINDOW - 1)
    ):
        leading = x.shape[: -len(windows)]
        split = reshape(x, (*leading, *(size for w in windows for size in (w.outputs, w.kernel))))
        means = mean(split, range(len(leading) + 1, len(split.shape), 2))
        return reshape(means, (*leading, *(w.outputs for w in windows)))
    total = SumPool(windows)._node(x, x.dtype)
    if divisor is not None:
        return ew.div(total, divisor)
    # Positions that ceil mode adds beyond the padding never count.
    counted = [(w, -w.before, w.size + w.after) if count_padding else (w, 0, w.size) for w in windows]
    if all(window.stays_within(low, high) for window, low, high in counted):
        return ew.div(total, math.prod(w.kernel for w in windows))
    counts = Table.of(1)
    for window, low, high in counted:
        positions = window.positions()
        # Dilated taps can all miss the input; their average is then zero.
        counts = counts.unsqueezed() * ((positions >= low) & (positions < high)).astype(int64).row_sums().at_least(1)
    return ew.div(total, counts.node(x.dtype))


def power_pool(x: Node, windows: tuple[Window, ...], p: float) -> Node:
    """Return `sum(x ** p) ** (1 / p)`. As in PyTorch, the sum of a window that ceil mode cuts short is scaled up."""
    if p == math.inf:
        return max_pool(ew.absolute(x), windows)
    powers = ew.power(x, p)
    if all(w.stays_within(-w.before, w.size + w.after) for w in windows):
        total = SumPool(windows)._node(powers, x.dtype)
    else:
        total = ew.mul(average_pool(powers, windows, True, None), math.prod(w.kernel for w in windows))
    # As in PyTorch, a window whose sum is zero passes no gradient, even where p is 1.
    return ew.where(ew.equal(total, 0), 0, total) if p == 1 else pth_root(total, p)
