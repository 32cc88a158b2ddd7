"""Operators that only rearrange elements. They become index arithmetic in whichever kernel reads them."""

import itertools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from gradkiln._dtypes import Array, Shape
from gradkiln._errors import RangeError, ShapeError
from gradkiln.graph.node import AlongAxes, AxisMap, Node, Operator, Order, Reader, same_axes
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Position, ravel, unravel
from gradkiln.loops.values import Value, all_of, index_value, select
from gradkiln.sizes.dims import is_dynamic, is_one, same, same_shape
from gradkiln.sizes.ranges import counted, length_of, whole
from gradkiln.sizes.symbolic import traced_value


def wrap_axis(axis: int, rank: int) -> int:
    """Return `axis` counted from the front. As in PyTorch, a scalar accepts 0 and -1."""
    limit = max(rank, 1)
    if not -limit <= axis < limit:
        raise RangeError(f"dim {axis} is out of range for a tensor with {rank} dimensions.")
    # Axes become keys of sets and dicts, where a run-time size would never be found.
    return (int(axis) if is_dynamic(axis) else axis) % limit


def _matching_runs(old: Shape, new: Shape) -> Iterable[tuple[list[int], list[int]]]:
    # A cache would keep run-time sizes alive, and with them their trace.
    return _each_matching_run(old, new) if is_dynamic(*old, *new) else _fixed_matching_runs(old, new)


@lru_cache(maxsize=4096)
def _fixed_matching_runs(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    return list(_each_matching_run(old, new))


def _each_matching_run(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of axes that hold the same elements in both shapes, without axes of length 1."""
    olds, news = ([axis for axis, size in enumerate(shape) if not is_one(size)] for shape in (old, new))
    # A run ends wherever the axes up to there have equal products.
    ends = {size: end for end, size in enumerate(itertools.accumulate((new[axis] for axis in news), operator.mul), 1)}
    left = right = 0
    for end, size in enumerate(itertools.accumulate((old[axis] for axis in olds), operator.mul), 1):
        if size in ends and 0 not in ends:
            yield olds[left:end], news[right : ends[size]]
            left, right = end, ends[size]


@dataclass(frozen=True)
class Reshape(Operator):
    is_view = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[0].reshape(node.shape)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [reshape(dy, node.inputs[0].shape)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        old = node.inputs[0].shape
        source = [ZERO] * len(old)
        for olds, news in _matching_runs(old, node.shape):
            flat = ravel([at[axis] for axis in news], [node.shape[axis] for axis in news])
            parts = unravel(flat, [old[axis] for axis in olds]) if len(olds) > 1 else (flat,)
            for axis, index in zip(olds, parts, strict=True):
                source[axis] = index
        return operands[0](tuple(source))

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        axes: list[int | None] = [None] * len(node.inputs[0].shape)
        for olds, news in _matching_runs(node.inputs[0].shape, node.shape):
            if len(olds) > 1 or len(news) > 1:
                return None
            axes[olds[0]] = news[0]
        return tuple(axes)

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        runs = _matching_runs(node.inputs[0].shape, node.shape)
        return next((news[0] for olds, news in runs if olds == [axis] and len(news) == 1), None)

    def order(self, node: Node) -> Order | None:
        """Keep the operand's layout, if the axes that merge are adjacent in it."""
        x = node.inputs[0]
        if x.order is None:
            return None
        place = {axis: number for number, axis in enumerate(axis for axis in x.order if x.shape[axis] != 1)}
        runs = sorted(_matching_runs(x.shape, node.shape), key=lambda run: place[run[0][0]])
        if [axis for olds, _ in runs for axis in olds] != list(place):
            return None
        long_axes = [axis for _, news in runs for axis in news]
        return (*(axis for axis in range(len(node.shape)) if axis not in long_axes), *long_axes)

    def merges_innermost_axis(self, node: Node) -> bool:
        """Return whether the contiguous axis merges with later ones, as when channels-last images are flattened."""
        x = node.inputs[0]
        return any(x.innermost in olds[:-1] for olds, _ in _matching_runs(x.shape, node.shape))


def reshape(x: Node, shape: Sequence[int]) -> Node:
    """Reshape `x`. One size may be -1, and is then inferred from the others."""
    sizes = list(shape)
    unknown = [axis for axis, size in enumerate(sizes) if traced_value(size) < 0]
    if len(unknown) == 1 and sizes[unknown[0]] == -1 and (known := -math.prod(sizes)) and x.size % known == 0:
        sizes[unknown.pop()] = x.size // known
    if unknown or math.prod(sizes) != x.size:
        raise ShapeError(f"cannot reshape {x.shape}, which has {x.size} elements, to {tuple(shape)}.")
    return x if same_shape(sizes, x.shape) else Node(Reshape(), [x], sizes, x.dtype)


@dataclass(frozen=True)
class Permute(Operator):
    axes: tuple[int, ...]

    is_view = True

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.axes.index(axis) for axis in range(len(self.axes)))

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[0].transpose(self.axes)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [permute(dy, self.inverse)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return operands[0](tuple(at[axis] for axis in self.inverse))

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        return tuple(None if is_one(node.shape[axis]) else axis for axis in self.inverse)

    def order(self, node: Node) -> Order | None:
        return tuple(self.axes.index(axis) for axis in node.inputs[0].layout)


def permute(x: Node, axes: Sequence[int]) -> Node:
    rank = len(x.shape)
    wrapped = tuple(wrap_axis(axis, rank) for axis in axes)
    if sorted(wrapped) != list(range(rank)):
        raise ShapeError(f"permute needs each of the {rank} dimensions of {x.shape} once, but got {tuple(axes)}.")
    if wrapped == tuple(range(rank)):
        return x
    return Node(Permute(wrapped), [x], [x.shape[axis] for axis in wrapped], x.dtype)


def swap_axes(x: Node, first: int = -2, second: int = -1) -> Node:
    rank = len(x.shape)
    first, second = wrap_axis(first, rank), wrap_axis(second, rank)
    return permute(x, [{first: second, second: first}.get(axis, axis) for axis in range(rank)])


@dataclass(frozen=True)
class Expand(Operator):
    """Broadcasts axes of length 1."""

    is_view = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.broadcast_to(arrays[0], node.shape)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [dy]  # Autodiff sums a gradient over the axes along which its operand was broadcast.

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return operands[0](tuple(ZERO if size == 1 else i for i, size in zip(at, node.inputs[0].shape, strict=True)))

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        return same_axes(node.inputs[0].shape)

    def order(self, node: Node) -> Order | None:
        # An operand with at most one axis longer than 1 says nothing about the layout.
        return super().order(node) if sum(size != 1 for size in node.inputs[0].shape) > 1 else None


def _can_expand(old: int, new: int) -> bool:
    return traced_value(new) >= 0 and (is_one(old) or old in (new, 1))


def expand(x: Node, shape: Sequence[int]) -> Node:
    if same_shape(x.shape, shape):
        return x
    added = len(shape) - len(x.shape)
    padded = (1,) * added + x.shape
    if added < 0 or not all(map(_can_expand, padded, shape)):
        raise ShapeError(f"cannot expand {x.shape} to {tuple(shape)}: only dimensions of size 1 can grow.")
    x = reshape(x, padded)
    return x if same_shape(padded, shape) else Node(Expand(), [x], shape, x.dtype)


class Flip(AlongAxes):
    is_view = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.flip(arrays[0], self.axes)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [flip(dy, self.axes)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return operands[0](tuple(node.shape[axis] - 1 - i if axis in self.axes else i for axis, i in enumerate(at)))


def flip(x: Node, axes: Sequence[int]) -> Node:
    return Node(Flip(tuple(axes)), [x], x.shape, x.dtype) if axes else x


@dataclass(frozen=True)
class _Strided(Operator):
    """Relates a small array to a large one: along each axis, element `i` is at `start + i * step`."""

    starts: tuple[int, ...]
    steps: tuple[int, ...]

    @property
    def numbers(self) -> Sequence[float]:
        return *self.starts, *self.steps

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return axis if same(node.shape[axis], node.inputs[0].shape[axis]) else None

    def single_axis_range(self, node: Node) -> tuple[int, range] | None:
        """Return the axis and the range of the small array, if it is one gapless range along a single axis."""
        x = node.inputs[0]
        axis, *others = (axis for axis, size in enumerate(node.shape) if not same(size, x.shape[axis]))
        length = (node if self.is_view else x).shape[axis]
        has_gaps = not (is_one(self.steps[axis]) or is_one(length) or not length)
        return None if others or has_gaps else (axis, counted(self.starts[axis], length))

    def _slices(self, small: Shape) -> tuple[slice, ...]:
        return tuple(slice(a, a + n * s, s) for a, s, n in zip(self.starts, self.steps, small, strict=True))


class Slice(_Strided):
    is_view = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[0][self._slices(node.shape)]

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [embed(dy, node.inputs[0].shape, self.starts, self.steps)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return operands[0](tuple(i * step + start for i, start, step in zip(at, self.starts, self.steps, strict=True)))


def take_ranges(x: Node, ranges: Sequence[range]) -> Node:
    """Slice `x` with one ascending range for each axis."""
    shape = tuple(map(length_of, ranges))
    if same_shape(shape, x.shape):
        return x
    return Node(Slice(tuple(r.start for r in ranges), tuple(r.step for r in ranges)), [x], shape, x.dtype)


def take_range(x: Node, axis: int, part: range) -> Node:
    return take_ranges(x, [part if other == axis else whole(size) for other, size in enumerate(x.shape)])


def unflatten(flat: Node, shapes: Sequence[Shape], order: Order) -> list[Node]:
    """Split a vector into arrays of these shapes, which it holds end to end, each in the layout `order`."""
    parts, start = [], 0
    for shape in shapes:
        part = take_range(flat, 0, counted(start, math.prod(shape)))
        parts.append(permute(reshape(part, [shape[axis] for axis in order]), Permute(order).inverse))
        start += part.size
    return parts


class Embed(_Strided):
    """The adjoint of a slice: places its operand in an array of zeros. Zero padding is one case."""

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        result = np.zeros(node.shape, arrays[0].dtype)
        result[self._slices(arrays[0].shape)] = arrays[0]
        return result

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [Node(Slice(self.starts, self.steps), [dy], node.inputs[0].shape, dy.dtype)]

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        shifted = [(i - start, step) for i, start, step in zip(at, self.starts, self.steps, strict=True)]
        value = k.padded(operands[0], tuple(i // step for i, step in shifted), node.inputs[0].shape, 0)
        return select(all_of([index_value(i % step).equals(0) for i, step in shifted if step != 1]), value, 0)


def embed(x: Node, shape: Shape, starts: Sequence[int], steps: Sequence[int]) -> Node:
    return x if same_shape(shape, x.shape) else Node(Embed(tuple(starts), tuple(steps)), [x], shape, x.dtype)


@dataclass(frozen=True)
class Identity(Operator):
    """Returns its operand unchanged, as a separate node."""

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[0]

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [dy]

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return axis

    def decompose(self, node: Node) -> Node | None:
        return node.inputs[0]


def distinct(x: Node) -> Node:
    """Return `x` as a separate node, whose gradient can be told apart from that of `x`."""
    return Node(Identity(), [x], x.shape, x.dtype)


class Detach(Identity):
    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [None]


def detach(x: Node) -> Node:
    return Node(Detach(), [x], x.shape, x.dtype)


class Overwrite(Identity):
    """A write that autodiff ignores: it has the first operand's value, but passes its gradient to the second."""

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [None, dy]


def overwrite(old: Node, new: Node) -> Node:
    return Node(Overwrite(), [new, old], old.shape, old.dtype)


def before_overwriting(node: Node) -> Node:
    """Return the node that receives this one's gradient, looking through writes that autodiff ignores."""
    while isinstance(node.op, Overwrite):
        node = node.inputs[1]
    return node


@dataclass(frozen=True, eq=False)
class Copy(Identity):
    """Materializes its operand in a buffer of its own, in a given layout."""

    layout: Order | None = None

    is_materialized = True
    __eq__, __hash__ = object.__eq__, object.__hash__

    def decompose(self, node: Node) -> Node | None:
        return None

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return operands[0](at)

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        return same_axes(node.shape)

    def order(self, node: Node) -> Order | None:
        return self.layout


def copy(x: Node, layout: Order | None = None) -> Node:
    return Node(Copy(layout), [x], x.shape, x.dtype, layout, x.origin)


@dataclass(frozen=True)
class Keep(Copy):
    """A copy that compares by value, so that `simplify` merges equal ones and their readers share one buffer."""


def keep(x: Node, layout: Order | None = None) -> Node:
    return Node(Keep(layout), [x], x.shape, x.dtype)
