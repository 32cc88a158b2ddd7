"""Means and variances, normalisation by them, and softmax."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, float64
from gradkiln.graph.node import AlongAxes, AlongAxis, Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.batch_split import split_as
from gradkiln.ops.concatenation import Concatenate, concatenate
from gradkiln.ops.constants import fill
from gradkiln.ops.reduction import count, kept_shape, reduce
from gradkiln.ops.tables import Table
from gradkiln.ops.views import expand, reshape
from gradkiln.sizes.dims import is_one


def _wide_mean(x: Node, axes: Sequence[int], power: int = 1) -> Node:
    """Return the mean of a power of `x`, in float64."""
    size = count(x, axes)
    return ew.mul(_wide_sum(x, axes, power), 1 / size if size else np.nan)


def _wide_sum(x: Node, axes: Sequence[int], power: int) -> Node:
    if isinstance(x.op, Concatenate) and 0 in axes and x.op.axis not in axes:
        # Over a batch, the kernel that makes a part can sum it, and only once, however many concatenations it is in.
        return concatenate([_wide_sum(part, axes, power) for part in x.inputs], x.op.axis)
    return reduce("sum", ew.repeated_product(ew.cast(x, float64), power), axes)


class Mean(AlongAxes):
    """A mean that is summed in float64, so that it shares its sum with `Variance`."""

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[0].sum(self.axes, float64, keepdims=True) / count(node.inputs[0], self.axes)

    @split_as(None)  # Each shard has statistics of its own.
    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x = node.inputs[0]
        return [expand(ew.div(dy, count(x, self.axes)), x.shape)]

    def decompose(self, node: Node) -> Node | None:
        return ew.cast(_wide_mean(node.inputs[0], self.axes), node.dtype)


class Variance(AlongAxes):
    """The biased variance."""

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        x, size = arrays[0].astype(float64), count(node.inputs[0], self.axes)
        return np.square(x - x.sum(self.axes, keepdims=True) / size).sum(self.axes, keepdims=True) / size

    @split_as(None)  # Each shard has statistics of its own.
    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x = node.inputs[0]
        return [ew.mul(ew.sub(x, moments(x, self.axes)[0]), ew.div(dy, count(x, self.axes) / 2))]

    def decompose(self, node: Node) -> Node | None:
        (x,) = node.inputs
        mean = _wide_mean(x, self.axes)
        if node.dtype == float64:
            return _wide_mean(ew.sub(x, mean), self.axes, 2)
        # Squares of float32 are exact in float64, so E[x²] - E[x]² is accurate, and its one pass fits in an epilogue.
        difference = ew.sub(_wide_mean(x, self.axes, 2), ew.mul(mean, mean))
        return ew.cast(ew.relu(difference), node.dtype)


def moments(x: Node, axes: Sequence[int]) -> tuple[Node, Node]:
    shape = kept_shape(x.shape, axes)
    return Node(Mean(tuple(axes)), [x], shape, x.dtype), Node(Variance(tuple(axes)), [x], shape, x.dtype)


def corrected(variance: Node, terms: int, correction: float) -> Node:
    """Change the divisor of a variance from `terms` to `max(terms - correction, 0)`."""
    return ew.mul(variance, (Table.of(terms) / Table.of(terms - correction).at_least(0)).node(variance.dtype))


@dataclass(frozen=True)
class BatchNorm(AlongAxes):
    """Computes `(x - mean) * inverse_deviation * weight + bias`. All but `x` have length 1 along `axes`.

    With `own_statistics`, mean and deviation are those of `x`, and the gradient of `x` includes their terms.
    """

    own_statistics: bool

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return super().preserved_axis(node, operand, axis) if self.own_statistics else axis

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        x, mean, inverse_deviation, weight, bias = arrays
        return (x - mean) * inverse_deviation * weight + bias

    @split_as(None)  # Each shard has statistics of its own.
    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, mean, inverse_deviation, weight, _ = node.inputs
        centred = ew.sub(x, mean)
        d_bias = reduce("sum", dy, self.axes)
        d_weight = ew.mul(reduce("sum", ew.mul(dy, centred), self.axes), inverse_deviation)
        if self.own_statistics:
            share = -1 / max(count(x, self.axes), 1)
            slope = ew.mul(ew.mul(d_weight, inverse_deviation), share)
            dy = ew.add(ew.add(dy, ew.mul(d_bias, share)), ew.mul(centred, slope))
        return [ew.mul(dy, ew.mul(inverse_deviation, weight)), None, None, d_weight, d_bias]

    def decompose(self, node: Node) -> Node | None:
        x, mean, inverse_deviation, weight, bias = node.inputs
        # The mean is subtracted first. Folded into the bias, it would cost digits where it dwarfs the deviation.
        return ew.add(ew.mul(ew.sub(x, mean), ew.mul(inverse_deviation, weight)), bias)


def batch_norm(
    x: Node, mean: Node, variance: Node, weight: Node, bias: Node, eps: ew.Operand, *, own_statistics: bool
) -> Node:
    axes = tuple(axis for axis, size in enumerate(mean.shape) if is_one(size))
    inverse_deviation = ew.cast(ew.rsqrt(ew.add(variance, eps)), x.dtype)
    return Node(BatchNorm(axes, own_statistics), [x, mean, inverse_deviation, weight, bias], x.shape, x.dtype)


def standardize(x: Node, axes: Sequence[int], eps: ew.Operand) -> Node:
    """Normalize `x` to a mean of 0 and a variance of 1 along `axes`."""
    mean, variance = moments(x, axes)
    one, zero = (fill(value, mean.shape, x.dtype) for value in (1, 0))
    return batch_norm(x, mean, variance, one, zero, eps, own_statistics=True)


def group_norm(x: Node, groups: int, weight: Node | None, bias: Node | None, eps: ew.Operand) -> Node:
    """Normalize groups of channels. Group moments are combined from channel moments, so `x` is never reshaped."""
    mean, variance = moments(x, range(2, len(x.shape)))
    grouped = (x.shape[0], groups, x.shape[1] // groups)
    centre, between = moments(reshape(mean, grouped), [2])
    within, _ = moments(reshape(variance, grouped), [2])
    scale = ew.cast(ew.rsqrt(ew.add(ew.add(within, between), eps)), x.dtype)
    centre, scale = (reshape(expand(part, grouped), mean.shape) for part in (centre, scale))
    y = ew.mul(ew.sub(x, centre), scale if weight is None else ew.mul(scale, weight))
    # The bias is broadcast in two steps, so that its gradient starts from a sum that the other gradients need too.
    return y if bias is None else ew.add(y, expand(bias, mean.shape))


def pth_root(x: Node, p: float) -> Node:
    """Return `x ** (1 / p)`, with a gradient of zero at zero."""
    if p == 1:
        return x
    zero = ew.equal(x, 0)
    return ew.where(zero, 0, ew.power(ew.where(zero, 1, x), 1 / p))


def vector_norm(x: Node, p: float, axes: Sequence[int]) -> Node:
    if math.isinf(p):
        return reduce("max" if p > 0 else "min", ew.absolute(x), axes)
    if p == 0:
        return reduce("sum", ew.cast(ew.not_equal(x, 0), x.dtype), axes)
    if p == 2:
        return pth_root(reduce("sum", ew.mul(x, x), axes), p)
    if p < 0:
        # One zero makes the norm zero. It is kept out of the powers, where it would make every gradient NaN.
        zero = ew.equal(x, 0)
        total = reduce("sum", ew.power(ew.where(zero, 1, ew.absolute(x)), p), axes)
        return ew.where(ew.equal(reduce("sum", ew.cast(zero, x.dtype), axes), 0), ew.power(total, 1 / p), 0)
    # For p below 1 the power is infinitely steep at zero, where the gradient must be zero.
    sizes = pth_root(ew.absolute(x), 1 / p) if 0 < p < 1 else ew.power(ew.absolute(x), p)
    return pth_root(reduce("sum", sizes, axes), p)


class LogSoftmax(AlongAxis):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        shifted = arrays[0] - arrays[0].max(self.axis, keepdims=True)
        return shifted - np.log(np.exp(shifted).sum(self.axis, keepdims=True))

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [ew.sub(dy, ew.mul(ew.exp(node), reduce("sum", dy, [self.axis])))]

    def decompose(self, node: Node) -> Node | None:
        shifted = _minus_max(node.inputs[0], self.axis)
        return ew.sub(shifted, ew.log(reduce("sum", ew.exp(shifted), [self.axis])))


class Softmax(AlongAxis):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.exp(LogSoftmax(self.axis).reference(node, arrays))

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [ew.mul(node, ew.sub(dy, reduce("sum", ew.mul(dy, node), [self.axis])))]

    def decompose(self, node: Node) -> Node | None:
        weights = ew.exp(_minus_max(node.inputs[0], self.axis))
        return ew.mul(weights, ew.div(1, reduce("sum", weights, [self.axis])))


def _minus_max(x: Node, axis: int) -> Node:
    """Subtract the maximum, so that the exponential cannot overflow."""
    return ew.sub(x, reduce("max", x, [axis]))


def softmax(x: Node, axis: int, *, logarithm: bool) -> Node:
    return Node(LogSoftmax(axis) if logarithm else Softmax(axis), [x], x.shape, x.dtype) if x.size else x
