"""Pooling over the last axes of an array."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, int32, int64, is_float, lowest, uint8
from gradkiln.graph.node import AlongAxis, Node, Operator, Order, Reader
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Index, Position, lanes_of, ravel
from gradkiln.loops.values import Value, all_of, index_value, literal, minimum, select, within
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import constant
from gradkiln.ops.indexing import gather, take
from gradkiln.ops.normalization import pth_root
from gradkiln.ops.reduction import first_extreme, mean
from gradkiln.ops.views import expand, reshape
from gradkiln.ops.window import Window, taps_inside


@dataclass(frozen=True)
class _Pool(Operator):
    windows: tuple[Window, ...]

    stored = True

    @property
    def kernel(self) -> list[int]:
        return [window.kernel for window in self.windows]

    def reads(self, node: Node, operand: int) -> float:
        return math.prod(self.kernel)

    def keeps(self, node: Node, operand: int, axis: int) -> int | None:
        return axis if axis < len(node.shape) - len(self.windows) else None

    def _source(self, at: Position, tap: Position) -> Position:
        spatial = zip(self.windows, at[-len(self.windows) :], tap, strict=True)
        return (*at[: -len(self.windows)], *(o * w.stride + t * w.dilation - w.before for w, o, t in spatial))

    def _node(self, x: Node, dtype: np.dtype) -> Node:
        return Node(self, [x], x.shape[: -len(self.windows)] + tuple(w.outputs for w in self.windows), dtype)


@dataclass(frozen=True)
class SumPool(_Pool):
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
class MaxPool(_Pool):
    """The largest value in each window or, with `winner`, the number of the first tap that holds it."""

    winner: bool = False

    @property
    def tap_type(self) -> np.dtype:
        return uint8 if math.prod(self.kernel) < 256 else int32

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        none = math.prod(self.kernel)
        best, winner = np.full(node.shape, lowest(arrays[0].dtype), arrays[0].dtype), np.full(node.shape, none)
        for number, (_, outputs, inputs) in enumerate(taps_inside(self.windows)):
            value, so_far, winner_so_far = arrays[0][inputs], best[outputs], winner[outputs]
            better = (value > so_far) | (value != value) | (winner_so_far == none)
            so_far[better], winner_so_far[better] = value[better], number
        return winner if self.winner else best

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, winners = node.inputs
        return [Node(Unpool(self.windows), [dy, winners], x.shape, dy.dtype), None]

    def decompose(self, node: Node) -> Node | None:
        return self._node(node.inputs[0], node.dtype) if len(node.inputs) > 1 else None

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        x, none = node.inputs[0], math.prod(self.kernel)

        def step(tap: Position, carried: Sequence[Value]) -> Sequence[Value]:
            """Each of the four waits only for its own last value and the best one, so taps overlap."""
            (best, winner, last_nan, first_inside), source = carried, self._source(at, tap)
            value = k.padded(operands[0], source, x.shape, lowest(x.dtype))
            inside = all_of([within(index, size) for index, size in zip(source, x.shape, strict=True)])
            number = index_value(ravel(tap, self.kernel)).astype(int32)
            return [
                select(value > best, value, best),
                select(value > best, number, winner),
                select(value.is_nan(), number, last_nan),
                minimum(first_inside, select(inside, number, none)),
            ]

        def search() -> tuple[Value, Value]:
            start = [literal(lowest(x.dtype), x.dtype, lanes_of(at)), *[literal(none, int32, lanes_of(at))] * 3]
            best, winner, last_nan, first_inside = k.fold(self.kernel, start, step)
            winner = select(last_nan < none, last_nan, select(winner < none, winner, first_inside))
            return select(last_nan < none, literal(math.nan, x.dtype), best) if is_float(x.dtype) else best, winner

        # Values and winners are usually made in one kernel, which then searches once.
        best, winner = k.remember((self.windows, x, at), search)
        return winner.astype(node.dtype) if self.winner else best


@dataclass(frozen=True)
class Unpool(Operator):
    """Each input position collects from the windows over it: from all, or given their winners, from those it won."""

    windows: tuple[Window, ...]

    @property
    def _candidates(self) -> list[int]:
        return [-(-w.kernel // w.stride) if w.dilation == 1 else w.kernel for w in self.windows]

    def reads(self, node: Node, operand: int) -> float:
        return math.prod(self._candidates)

    def work(self, node: Node) -> float:
        return 3 * math.prod(self._candidates)

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        dx = np.zeros(node.shape, arrays[0].dtype)
        for number, (_, outputs, inputs) in enumerate(taps_inside(self.windows)):
            won = arrays[1][outputs] == number if len(arrays) > 1 else True
            dx[inputs] += np.where(won, arrays[0][outputs], 0)
        return dx

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        if len(node.inputs) == 1:
            return [SumPool(self.windows)._node(dy, dy.dtype)]
        positions = _positions_of(node.inputs[1], self.windows)
        return [ew.where(ew.less(positions, 0), 0, _pick(dy, positions, len(self.windows))), None]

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

        return k.fold(self._candidates, [literal(0, node.dtype, lanes_of(at))], step)[0]


@dataclass(frozen=True)
class OverlapSums(AlongAxis):
    """Along an axis, operand and result each cut one line into equal cells. A cell sums those that it overlaps."""

    stored = True

    def cells(self, node: Node) -> tuple[Array, Array]:
        """The members of each, and their number."""
        return _uneven_windows(node.inputs[0].shape[self.axis], node.shape[self.axis])

    def reads(self, node: Node, operand: int) -> float:
        return self.cells(node)[0].shape[1]

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        members, lengths = self.cells(node)
        cells = (arrays[0].take(cell[:length], self.axis) for cell, length in zip(members, lengths, strict=True))
        return np.stack([cell.sum(self.axis) for cell in cells], self.axis)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [_overlap_sums(dy, self.axis, node.inputs[0].shape[self.axis])]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        old, new, cell = node.inputs[0].shape[self.axis], node.shape[self.axis], at[self.axis]

        def step(number: Position, total: Sequence[Value]) -> Sequence[Value]:
            member = cell * old // new + number[0]
            value = operands[0]((*at[: self.axis], member.at_most(old - 1), *at[self.axis + 1 :]))
            return [total[0] + select(index_value(member * new) < index_value((cell + 1) * old), value, 0)]

        return k.fold([int(self.reads(node, 0))], [literal(0, node.dtype, lanes_of(at))], step)[0]


def _overlap_sums(x: Node, axis: int, size: int) -> Node:
    return Node(OverlapSums(axis), [x], (*x.shape[:axis], size, *x.shape[axis + 1 :]), x.dtype)


def pooling_layout(node: Node) -> Order | None:
    """The layout in which pooling, or its gradient, has to read its operands. None where any will do."""
    if isinstance(node.op, _Pool | Unpool):
        rank, last = len(node.op.windows), node.op.windows[-1]
        size, outputs, stride = last.size, last.outputs, last.stride
    elif isinstance(node.op, OverlapSums) and node.op.axis == len(node.shape) - 1:
        outputs, size = sorted((node.shape[-1], node.inputs[0].shape[-1]))
        rank, stride = 1, size // outputs
    else:
        return None
    leading = range(len(node.shape) - rank)
    if ordered := next((x for x in node.inputs if x.innermost in leading and x.order), None):
        return ordered.order
    longest = max(leading, key=lambda axis: (min(node.shape[axis], 16), axis), default=None)
    if longest is None or node.shape[longest] < 8 or size == 1 or (stride <= 4 and outputs > 4):
        return None
    # Neighbouring windows are few or far apart, so vectors run across the images instead.
    return (*(axis for axis in range(len(node.shape)) if axis != longest), longest)


def _window_over(window: Window, position: Index, candidate: Index) -> tuple[Index, Index, Value]:
    """One of the windows that may cover `position`: its number, the tap that does, and whether there is such a tap."""
    padded = position + window.before
    if window.dilation == 1:
        tap = padded % window.stride + candidate * window.stride
        return padded // window.stride - candidate, tap, within(tap, window.kernel)
    start = padded - candidate * window.dilation
    return start // window.stride, candidate, within(start % window.stride, 1)


def _winners(x: Node, windows: tuple[Window, ...]) -> Node:
    search = MaxPool(windows, winner=True)
    return search._node(x, search.tap_type)


def _flat(sizes: Sequence[int], positions: Sequence[Array]) -> Array:
    """Each combination of one position from each axis, as its row-major number."""
    flat = np.zeros((), int64)
    for size, along in zip(sizes, positions, strict=True):
        flat = np.add.outer(flat * size, along)
    return flat


def _positions_of(winners: Node, windows: tuple[Window, ...]) -> Node:
    """Each winner's row-major position among the pooled axes; -1 for a window that holds only padding."""
    sizes = [w.size for w in windows]
    corners = _flat(sizes, [w.positions()[:, 0] for w in windows])
    offsets = _flat(sizes, [np.arange(w.kernel) * w.dilation for w in windows]).ravel()
    taps = ew.cast(winners, int64)
    return ew.where(ew.equal(taps, offsets.size), -1, ew.add(take(constant(offsets), taps, 0), constant(corners)))


def _merged(x: Node, axes: int) -> Node:
    return reshape(x, (*x.shape[:-axes], math.prod(x.shape[-axes:])))


def _pick(x: Node, positions: Node, axes: int) -> Node:
    """The elements at row-major positions among the last `axes` axes."""
    return reshape(gather(_merged(x, axes), _merged(positions, axes), len(x.shape) - axes), positions.shape)


def max_pool(x: Node, windows: tuple[Window, ...]) -> Node:
    # The winners ride along until the gradient is taken, so that they count as part of the forward pass.
    winners = _winners(x, windows)
    return Node(MaxPool(windows), [x, winners], winners.shape, x.dtype)


def max_pool_positions(x: Node, windows: tuple[Window, ...]) -> Node:
    return _positions_of(_winners(x, windows), windows)


def average_pool(x: Node, windows: tuple[Window, ...], count_padding: bool, divisor: int | None) -> Node:
    total = SumPool(windows)._node(x, x.dtype)
    if divisor is not None:
        return ew.div(total, divisor)
    counts = np.ones((), x.dtype)
    for window in windows:
        # What ceil mode adds behind the padding never counts.
        low, high = (-window.before, window.size + window.after) if count_padding else (0, window.size)
        positions = window.positions()
        # Dilated taps can all miss the input; their average is then zero.
        counts = np.multiply.outer(counts, ((low <= positions) & (positions < high)).sum(1).clip(1))
    uniform = (counts == counts.flat[0]).all()
    return ew.div(total, float(counts.flat[0]) if uniform else constant(counts.astype(x.dtype)))


def power_pool(x: Node, windows: tuple[Window, ...], p: float) -> Node:
    """`sum(x ** p) ** (1 / p)`. As in PyTorch, the sum of a window that ceil mode cuts short is scaled up."""
    if p == math.inf:
        return max_pool(ew.absolute(x), windows)
    powers = ew.power(x, p)
    if all(w.positions()[-1, -1] < w.size + w.after for w in windows):
        return pth_root(SumPool(windows)._node(powers, x.dtype), p)
    return pth_root(ew.mul(average_pool(powers, windows, True, None), math.prod(w.kernel for w in windows)), p)


def _even_windows(x: Node, sizes: Sequence[int]) -> tuple[Window, ...] | None:
    """The windows that give these output sizes, if along each axis they are equally long and equally far apart."""
    windows = []
    for old, new in zip(x.shape[-len(sizes) :], sizes, strict=True):
        members, lengths = _uneven_windows(old, new)
        stride, *others = set(np.diff(members[:, 0]).tolist()) or {old}
        if others or stride == 0 or np.ptp(lengths):
            return None
        windows.append(Window(old, int(lengths[0]), stride, 1, 0, new))
    return tuple(windows)


def _uneven_windows(old: int, new: int) -> tuple[Array, Array]:
    """The positions in each of `new` windows, with the last repeated to fill short ones; and their lengths."""
    starts, stops = np.arange(new) * old // new, -(np.arange(1, new + 1) * -old // new)
    members = np.minimum(starts[:, None] + np.arange((stops - starts).max()), stops[:, None] - 1)
    return members.astype(int64), stops - starts


def adaptive_max_pool_positions(x: Node, sizes: Sequence[int]) -> Node:
    if windows := _even_windows(x, sizes):
        return max_pool_positions(x, windows)
    axes, olds = len(sizes), x.shape[-len(sizes) :]
    table = _flat(olds, [_uneven_windows(old, new)[0] for old, new in zip(olds, sizes, strict=True)])
    members = constant(table.transpose(*range(0, 2 * axes, 2), *range(1, 2 * axes, 2)).reshape(*sizes, -1))
    candidates, last = take(_merged(x, axes), members, len(x.shape) - axes), len(x.shape)
    positions = gather(expand(members, candidates.shape), first_extreme("max", candidates, last), last)
    return reshape(positions, positions.shape[:-1])


def adaptive_max_pool(x: Node, sizes: Sequence[int]) -> Node:
    windows = _even_windows(x, sizes)
    return max_pool(x, windows) if windows else _pick(x, adaptive_max_pool_positions(x, sizes), len(sizes))


def adaptive_average_pool(x: Node, sizes: Sequence[int]) -> Node:
    axes = range(len(x.shape) - len(sizes), len(x.shape))
    if all(size == 1 for size in sizes):
        return mean(x, axes)
    if windows := _even_windows(x, sizes):
        return average_pool(x, windows, True, None)
    for axis, new in zip(axes, sizes, strict=True):
        if new != x.shape[axis]:
            _, lengths = _uneven_windows(x.shape[axis], new)
            shape = (new,) + (1,) * (len(x.shape) - axis - 1)
            x = ew.div(_overlap_sums(x, axis, new), constant(lengths.astype(x.dtype).reshape(shape)))
    return x
