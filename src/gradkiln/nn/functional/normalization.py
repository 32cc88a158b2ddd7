"""Normalisation functions."""

import math
from collections.abc import Sequence

import numpy as np

from gradkiln._dtypes import Shape, arithmetic_type
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.jit.layers import replaceable
from gradkiln.nn.functional.arguments import as_operand, per_channel
from gradkiln.ops import elementwise as ew, normalization, pooling, reduction
from gradkiln.ops.batch_split import split_as, splitting
from gradkiln.ops.constants import fill
from gradkiln.ops.matmul import require_same_float
from gradkiln.ops.promotion import common_shape
from gradkiln.ops.views import reshape
from gradkiln.ops.window import slide
from gradkiln.tensors.shapes import axes_of, require_float, whole_numbers
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else ew.mul(x, weight)
    return x if bias is None else ew.add(x, bias)


def _along_channels(name: str, x: Node, **vectors: Node | None) -> list[Node | None]:
    require_same_float(name, input=x, **{what: vector for what, vector in vectors.items() if vector})
    return [vector and per_channel(name, what, vector, x) for what, vector in vectors.items()]


def _check_running_stats(name: str, running: Sequence[TensorLike | None], own_statistics: bool, unless: str) -> None:
    given = [statistic for statistic in running if statistic is not None]
    if not own_statistics and len(given) < 2:
        raise ArgumentError(f"{name} needs running_mean and running_var unless {unless}.")
    if own_statistics and not all(isinstance(statistic, Tensor) for statistic in given):
        raise ArgumentError(f"{name} writes to running_mean and running_var, so they must be gk.Tensors.")


def _update_stats(x: Tensor, axes: list[int], running: Sequence[TensorLike | None], momentum: float | Tensor) -> None:
    """Move the running mean and unbiased variance towards those of `x` along `axes`, averaged over the batch."""

    @split_as(None)  # each shard has statistics of its own
    def observed(x: Node, is_variance: bool) -> Node:
        mean, variance = normalization.moments(ew.widened(x), axes)
        statistic, count = variance if is_variance else mean, reduction.count(x, axes)
        statistic = reshape(statistic if 0 in axes else reduction.mean(statistic, [0]), x.shape[1:2])
        return normalization.corrected(statistic, count, 1) if is_variance else statistic

    # Half precision is widened throughout: a variance can overflow it, and a small momentum is lost in it.
    for is_variance, statistic in zip((False, True), running, strict=True):
        if isinstance(statistic, Tensor) and x.numel():
            kept = statistic.to(arithmetic_type(statistic.dtype)) * (1 - momentum)
            statistic.detach().copy_(kept + apply(observed, x, is_variance, widen=False).detach() * momentum)


def batch_norm(
    input: TensorLike,
    running_mean: TensorLike | None,
    running_var: TensorLike | None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of (batch, channels, ...), then scale it by `weight` and shift it by `bias`.

    With `training` it uses the batch's statistics and updates the running ones. Otherwise it uses the running ones.
    """
    x, running = as_tensor(input), (running_mean, running_var)
    if x.ndim < 2:
        raise ShapeError(f"batch_norm expects (batch, channels, ...), but got {x.shape}.")
    if training and x.numel() == x.shape[1] > 0:
        raise ShapeError(f"batch_norm needs more than one value in each channel to train, but got {x.shape}.")
    return normalize_channels(x, running, weight, bias, training, momentum, eps)


def normalize_channels(
    x: Tensor,
    running: Sequence[TensorLike | None],
    weight: TensorLike | None,
    bias: TensorLike | None,
    training: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Compute `batch_norm`. Like ATen's operator, this also trains on a single value in each channel."""
    axes = [0, *range(2, x.ndim)]
    _check_running_stats("batch_norm", running, training, "it is training")
    if training and (how := splitting.get()) and x.numel() and how.spans(x.shape, axes):
        problem = "batch_norm needs more than one value in each channel to train, but a shard of the batch has one."
        how.require_above_one(x.numel() // x.shape[1], problem)

    def function(x: Node, eps: ew.Operand, m: Node | None, v: Node | None, w: Node | None, b: Node | None) -> Node:
        m, v, w, b = _along_channels("batch_norm", x, running_mean=m, running_var=v, weight=w, bias=b)
        m, v = (m, v) if m and v and not training else normalization.moments(x, axes)
        w, b = w or fill(1, m.shape, x.dtype), b or fill(0, m.shape, x.dtype)
        return normalization.batch_norm(x, m, v, w, b, eps, own_statistics=training)

    y = apply(function, x, eps, *running, weight, bias, type_of_first=True)
    if training:
        _update_stats(x, axes, running, momentum)
    return y


def instance_norm(
    input: TensorLike,
    running_mean: TensorLike | None = None,
    running_var: TensorLike | None = None,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of each sample.

    By default it updates the running statistics. With `use_input_stats=False` it normalises by them instead.
    """
    x, running = as_tensor(input), (running_mean, running_var)
    if x.ndim < 3:
        raise ShapeError(f"instance_norm expects (batch, channels, length, ...), but got {x.shape}.")
    _check_running_stats("instance_norm", running, use_input_stats, "use_input_stats is true")
    if not use_input_stats:
        return batch_norm(x, *running, weight, bias, eps=eps)
    if math.prod(x.shape[2:]) == 1:
        raise ShapeError(f"instance_norm needs more than one value in each channel of a sample, but got {x.shape}.")
    axes = list(range(2, x.ndim))

    def function(x: Node, eps: ew.Operand, m: Node | None, v: Node | None, w: Node | None, b: Node | None) -> Node:
        *_, w, b = _along_channels("instance_norm", x, running_mean=m, running_var=v, weight=w, bias=b)
        return _affine(normalization.standardize(x, axes, eps), w, b)

    y = apply(function, x, eps, *running, weight, bias, type_of_first=True)
    _update_stats(x, axes, running, momentum)
    return y


@replaceable
def group_norm(
    input: TensorLike,
    num_groups: int,
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each group of channels of each sample, then scale and shift each channel."""
    (groups,) = whole_numbers("num_groups", [num_groups])

    def function(x: Node, eps: ew.Operand, w: Node | None, b: Node | None) -> Node:
        if len(x.shape) < 2:
            raise ShapeError(f"group_norm expects (batch, channels, ...), but got {x.shape}.")
        batch, channels, *sizes = x.shape
        if groups < 1 or channels % groups:
            raise ShapeError(f"group_norm cannot split the {channels} channels of {x.shape} into {groups} groups.")
        w, b = _along_channels("group_norm", x, weight=w, bias=b)
        if sizes and all(sizes):  # this form starts from each channel's moments, which need at least one position
            return normalization.group_norm(x, groups, w, b, eps)
        grouped = reshape(x, (batch, groups, channels // groups, *sizes))
        return _affine(reshape(normalization.standardize(grouped, range(2, len(grouped.shape)), eps), x.shape), w, b)

    return apply(function, as_operand(input), eps, weight, bias, type_of_first=True)


def _last_axes(name: str, x: Node, shape: Shape, **factors: Node | None) -> range:
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"{name} expects an input whose shape ends in {shape}, but got {x.shape}.")
    given = {what: factor for what, factor in factors.items() if factor}
    for what, factor in given.items():
        if factor.shape != shape:
            raise ShapeError(f"{name} normalises over {shape}, but has a {what} of shape {factor.shape}.")
    require_same_float(name, input=x, **given)
    return range(len(x.shape) - len(shape), len(x.shape))


@replaceable
def layer_norm(
    input: TensorLike,
    normalized_shape: int | Sequence[int],
    weight: TensorLike | None = None,
    bias: TensorLike | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise over the last dimensions, which have `normalized_shape`, then scale and shift each element."""
    shape = whole_numbers("normalized_shape", [normalized_shape])

    def function(x: Node, eps: ew.Operand, w: Node | None, b: Node | None) -> Node:
        return _affine(normalization.standardize(x, _last_axes("layer_norm", x, shape, weight=w, bias=b), eps), w, b)

    return apply(function, as_operand(input), eps, weight, bias, type_of_first=True)


def rms_norm(
    input: TensorLike, normalized_shape: int | Sequence[int], weight: TensorLike | None = None, eps: float | None = None
) -> Tensor:
    """Divide by the root mean square over the last dimensions, which have `normalized_shape`, then scale by `weight`.

    `eps` defaults to the machine epsilon of the input's type, or of float32 for half precision.
    """
    shape = whole_numbers("normalized_shape", [normalized_shape])

    def function(x: Node, eps: ew.Operand | None, w: Node | None) -> Node:
        axes = _last_axes("rms_norm", x, shape, weight=w)
        square = ew.add(reduction.mean(ew.mul(x, x), axes), float(np.finfo(x.dtype).eps) if eps is None else eps)
        return _affine(ew.mul(x, ew.rsqrt(square)), w, None)

    return apply(function, as_operand(input), eps, weight, type_of_first=True)


def divide_by_neighbours(name: str, x: Tensor, before: int, after: int, alpha: float, beta: float, k: float) -> Tensor:
    """Compute `local_response_norm` over the window from `before` channels earlier to `after` channels later."""
    if x.ndim < 3:
        raise ShapeError(f"{name} expects (batch, channels, length, ...), but got {x.shape}.")
    size = before + 1 + after
    across_channels = slide(name, x.shape[1], size, 1, 1, (before, after))
    windows = (across_channels, *(slide(name, length, 1, 1, 1, 0) for length in x.shape[2:]))

    def function(x: Node, alpha: ew.Operand, exponent: ew.Operand, k: ew.Operand) -> Node:
        mean_square = pooling.average_pool(ew.mul(require_float(name, x), x), windows, True, size)
        return ew.mul(x, ew.power(ew.add(ew.mul(mean_square, alpha), k), exponent))

    return apply(function, x, alpha, -beta, k)


def local_response_norm(
    input: TensorLike, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """Divide (batch, channels, ...) by `(k + alpha * m) ** beta`, for the mean square m of `size` nearby channels."""
    return divide_by_neighbours("local_response_norm", as_tensor(input), size // 2, (size - 1) // 2, alpha, beta, k)


def normalize(input: TensorLike, p: float = 2.0, dim: int | Sequence[int] = 1, eps: float = 1e-12) -> Tensor:
    """Divide by the `p`-norm along `dim`, or by `eps` where that is larger."""
    order = float(p)

    def function(x: Node, eps: ew.Operand) -> Node:
        norm = normalization.vector_norm(require_float("normalize", x), order, axes_of(dim, len(x.shape)))
        return ew.div(x, ew.clamp(norm, eps, None))

    return apply(function, as_operand(input), eps)


def cosine_similarity(x1: TensorLike, x2: TensorLike, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """Return the cosine of the angle between the vectors along `dim`. A norm below `eps` counts as `eps`."""
    a, b = as_tensor(x1), as_tensor(x2)
    shape = common_shape("cosine_similarity", [a.shape, b.shape])
    return (normalize(a.expand(shape), 2, dim, eps) * normalize(b.expand(shape), 2, dim, eps)).sum(dim)
