"""Operators that depend on the order of elements along an axis: running sums and sorting."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, float64, int64
from gradkiln.graph.node import AlongAxis, Node
from gradkiln.loops.values import Value
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.ops.views import embed, flip, take_range
from gradkiln.sizes.dims import bit_length, is_dynamic, larger, upper_bound
from gradkiln.sizes.ranges import whole

_MIN_DYNAMIC_DOUBLINGS = 8


class Cumsum(AlongAxis):
    is_materialized = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.cumsum(arrays[0], self.axis, float64 if node.dtype.kind == "f" else node.dtype)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [flip(cumsum(flip(dy, [self.axis]), self.axis), [self.axis])]


def cumsum(x: Node, axis: int) -> Node:
    return Node(Cumsum(axis), [x], x.shape, x.dtype)


def doublings(size: int) -> int:
    """Return a number of doublings that get from 1 to at least `size`. Run-time sizes share a few generous counts."""
    if not is_dynamic(size):
        return bit_length(size - 1)
    count = _MIN_DYNAMIC_DOUBLINGS
    while size > 1 << count:
        count *= 2
    return min(count, bit_length(upper_bound(size) - 1))


def prefix_scan(combine: Callable[[Node, Node], Node], x: Node, axis: int, groups: Node | None = None) -> Node:
    """Return an inclusive prefix scan, by doubling. With `groups`, it restarts at each run of equal labels."""

    def earlier(x: Node, reach: int) -> Node:
        length = larger(x.shape[axis] - reach, 1)  # A run-time size may be shorter than the reach.
        starts = [(x.shape[axis] - length) * (other == axis) for other in range(len(x.shape))]
        return embed(take_range(x, axis, whole(length)), x.shape, starts, [1] * len(x.shape))

    for reach in (1 << step for step in range(doublings(x.shape[axis]))):
        complete = ew.less(iota(x.shape, axis), reach)
        if groups is not None:
            complete = ew.bitwise_or(complete, ew.not_equal(groups, earlier(groups, reach)))
        x = ew.where(complete, x, combine(x, earlier(x, reach)))
    return x


@dataclass(frozen=True)
class Argsort(AlongAxis):
    """The indices that sort an axis, cut to the node's length (top-k). The sort is stable, and NaN is the largest."""

    descending: bool

    is_materialized = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        x, axis = arrays[0], self.axis
        if self.descending:
            order = x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, kind="stable"), axis)
        else:
            order = np.argsort(x, axis, kind="stable")
        return order.take(np.arange(node.shape[axis]), axis)


def sorts_before(a: Value, b: Value, descending: bool) -> Value:
    low, high = (b, a) if descending else (a, b)
    return (low < high) | (high.is_nan() & ~low.is_nan())


def argsort(x: Node, axis: int, count: int, *, descending: bool) -> Node:
    return Node(Argsort(axis, descending), [x], (*x.shape[:axis], count, *x.shape[axis + 1 :]), int64)
