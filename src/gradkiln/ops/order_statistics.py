"""Finds medians, modes and running extremes, and searches sorted sequences. All return positions along an axis."""

from gradkiln._dtypes import boolean, int64
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.indexing import gather
from gradkiln.ops.ordering import argsort, doublings, prefix_scan
from gradkiln.ops.reduction import first_extreme, reduce
from gradkiln.ops.remainder import div_rem
from gradkiln.ops.views import take_range
from gradkiln.sizes.ranges import counted


def _half(count: Node) -> Node:
    return div_rem(count, 2, down=False)[0]


def kth_position(x: Node, axis: int, k: int) -> Node:
    """Return the position of the element that a stable sort puts at `k`."""
    return take_range(argsort(x, axis, k + 1, descending=False), axis, counted(k, 1))


def median_position(x: Node, axis: int, *, skips_nan: bool) -> Node:
    """Return the position of the lower median. Unless it `skips_nan`, the first NaN is the median."""
    size = x.shape[axis]
    if x.dtype.kind != "f":
        return kth_position(x, axis, (size - 1) // 2)
    numbers = reduce("sum", ew.cast(ew.equal(x, x), int64), [axis])
    if skips_nan:
        rank = _half(ew.sub(ew.where(ew.equal(numbers, 0), size, numbers), 1))
    else:
        rank = ew.where(ew.equal(numbers, size), (size - 1) // 2, numbers)
    return gather(argsort(x, axis, size, descending=False), rank, axis)


def mode_position(x: Node, axis: int) -> Node:
    """Return the last position of the most frequent value, or of the smallest such value."""
    order, places = argsort(x, axis, x.shape[axis], descending=False), iota(x.shape, axis)
    values = gather(x, order, axis)
    starts_run = ew.not_equal(values, gather(values, ew.maximum(ew.sub(places, 1), 0), axis))
    lengths = ew.sub(places, prefix_scan(ew.maximum, ew.where(starts_run, places, 0), axis))
    return gather(order, first_extreme("max", lengths, axis), axis)


def running_extreme_position(x: Node, axis: int, *, largest: bool) -> Node:
    """Return the last position so far of the extreme so far. NaN counts as the extreme."""
    x = ew.cast(x, int64) if x.dtype == boolean else x
    is_record = ew.equal(x, prefix_scan(ew.maximum if largest else ew.minimum, x, axis))
    return prefix_scan(ew.maximum, ew.where(ew.bitwise_or(is_record, ew.not_equal(x, x)), iota(x.shape, axis), 0), axis)


def insertion_position(sequence: Node, values: Node, *, right: bool) -> Node:
    """Bisect the last axis of a sorted `sequence` for each of `values`, whose other axes are the same."""
    axis, size = len(sequence.shape) - 1, sequence.shape[-1]
    low, high = fill(0, values.shape, int64), fill(size, values.shape, int64)
    for _ in range(doublings(size + 1)):
        middle = _half(ew.add(low, high))
        probe = gather(sequence, ew.minimum(middle, size - 1), axis)
        is_past = ew.bitwise_or((ew.less if right else ew.less_equal)(values, probe), ew.equal(low, high))
        low, high = ew.where(is_past, low, ew.add(middle, 1)), ew.where(is_past, middle, high)
    return low
