"""Reductions, running sums and products, and softmax, with PyTorch's result types."""

import math
from collections.abc import Callable
from functools import partial

from gradkiln._dtypes import boolean, int64
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, reduction
from gradkiln.ops.batch_split import refuse_across_batch, splitting
from gradkiln.ops.indexing import gather
from gradkiln.ops.normalization import corrected, moments, softmax
from gradkiln.ops.ordering import cumsum, prefix_scan
from gradkiln.ops.special.elementary import Logaddexp
from gradkiln.ops.views import detach, reshape, wrap_axis
from gradkiln.tensors.shapes import Dims, axes_of, require_float


def reduced(x: Node, how: Callable[[Node, list[int]], Node], dim: Dims, keepdim: bool) -> Node:
    axes = axes_of(dim, len(x.shape))
    result = how(x, axes)
    return result if keepdim else reshape(result, [size for axis, size in enumerate(x.shape) if axis not in axes])


def summable(x: Node) -> Node:
    return x if x.dtype.kind == "f" else ew.cast(x, int64)


def total(x: Node, axes: list[int]) -> Node:
    return reduction.reduce("sum", summable(x), axes)


def product(x: Node, axes: list[int]) -> Node:
    return reduction.reduce("prod", summable(x), axes)


def mean(x: Node, axes: list[int]) -> Node:
    return reduction.mean(require_float("mean", x), axes)


def any_true(x: Node, axes: list[int]) -> Node:
    return ew.cast(total(ew.cast(x, boolean), axes), boolean)


def all_true(x: Node, axes: list[int]) -> Node:
    return ew.bitwise_not(any_true(ew.equal(x, 0), axes))


def variance(x: Node, axes: list[int], correction: float) -> Node:
    size = reduction.count(x, axes)
    spread = moments(require_float("var", x), axes)[1]
    if splitting.get():  # Only plain sums are reduced across the shards.
        centred = ew.sub(x, detach(reduction.mean(x, axes)))
        spread = reduction.mean(ew.mul(centred, centred), axes)
        if isinstance(terms := reduction.count_of_terms(centred, axes), Node):
            freedom = ew.sub(terms, correction)
            return ew.mul(spread, ew.where(ew.less(0, freedom), ew.div(terms, freedom), math.nan))
    return corrected(spread, size, correction)


def position_of_extreme(kind: reduction.Kind, x: Node, dim: int | None, keepdim: bool) -> Node:
    if dim is None or not x.shape:
        flat = reduction.first_extreme(kind, reshape(x, (x.size,)), 0)
        return reshape(flat, (1,) * len(x.shape) if keepdim else ())
    return reduced(x, lambda x, axes: reduction.first_extreme(kind, x, axes[0]), dim, keepdim)


def first_extreme_value(kind: reduction.Kind, x: Node, axes: list[int]) -> Node:
    """Return the extreme values. Only the first of equal extremes gets the gradient."""
    return gather(x, reduction.first_extreme(kind, x, axes[0]), axes[0]) if axes else x


def along(x: Node, dim: int, function: Callable[[Node, int], Node]) -> Node:
    """Apply a function that keeps the shape along `dim`. A scalar counts as a vector of one element."""
    if x.shape:
        refuse_across_batch("a softmax, running sum or running product", x.shape, [wrap_axis(dim, len(x.shape))])
    return reshape(function(reshape(x, x.shape or (1,)), wrap_axis(dim, len(x.shape))), x.shape)


def softmax_along(x: Node, dim: int, *, logarithm: bool) -> Node:
    x = require_float("log_softmax" if logarithm else "softmax", x)
    return along(x, dim, partial(softmax, logarithm=logarithm))


def cumulative_sum(x: Node, axis: int) -> Node:
    return cumsum(summable(x), axis)


def cumulative_product(x: Node, axis: int) -> Node:
    """Return the running product by plain multiplications, so that its gradient needs no special case for zeros."""
    return prefix_scan(ew.mul, summable(x), axis)


def cumulative_logsumexp(x: Node, axis: int) -> Node:
    return prefix_scan(Logaddexp(shares=True), require_float("logcumsumexp", x), axis)
