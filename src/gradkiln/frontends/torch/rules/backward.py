"""The operators of PyTorch's backward passes, for code that calls them itself or was traced with its gradients."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradkiln import autograd
from gradkiln._dtypes import arithmetic_type
from gradkiln.frontends.torch.registry import rule
from gradkiln.frontends.torch.rules.attention import flash_attention
from gradkiln.frontends.torch.rules.integers import exactly
from gradkiln.frontends.torch.rules.normalization import Vector, mean_and_variance
from gradkiln.frontends.torch.rules.sampling import RESIZERS, grid_sampler
from gradkiln.frontends.torch.rules.windows import average_pool, convolution, window_sums
from gradkiln.nn import functional as F
from gradkiln.nn.functional.unpooling import write_to_planes
from gradkiln.ops.views import overwrite
from gradkiln.tensors.context import gradient_mode, gradients_enabled
from gradkiln.tensors.tensor import Tensor, apply


def _pulled_back(forward: Callable[..., Any], dy: Tensor, *operands: Tensor) -> list[Tensor]:
    """Return the gradients of the operands of `forward`, by our autodiff."""
    is_differentiated = gradients_enabled.get()
    with gradient_mode(True):
        own = [x.clone() for x in operands]  # One tensor may be given twice, and `dy` may depend on it.
        found = autograd.grad(forward(*own), own, dy, create_graph=is_differentiated, allow_unused=True)
    return [x.new_zeros(x.shape) if dx is None else dx for x, dx in zip(operands, found, strict=True)]


def _of_linear(forward: Callable[[Tensor], Any], dy: Tensor, shape: Sequence[int]) -> Any:
    """Return the gradient of a linear function, which depends only on the shape of its operand."""
    return _pulled_back(forward, dy, dy.new_zeros(shape))[0] if dy.is_floating_point() else NotImplemented


def _wanted(gradients: Sequence[Tensor | None], mask: Sequence[bool]) -> tuple[Tensor | None, ...]:
    return tuple(dx if is_wanted else None for dx, is_wanted in zip(gradients, mask, strict=True))


@rule("convolution_backward", uses_meta=False)
def _convolution(dy: Tensor, x: Tensor, weight: Tensor, bias_sizes: Any, *options: Any) -> Any:
    *geometry, mask = options

    def gradients(dy: Tensor, x: Tensor, weight: Tensor) -> list[Tensor]:
        return _pulled_back(
            lambda x, weight: convolution(x, weight, None, *geometry), dy, *(z.to(dy.dtype) for z in (x, weight))
        )

    dx = exactly(lambda dy, weight: gradients(dy, x, weight)[0], dy, weight)
    d_weight = exactly(lambda dy, x: gradients(dy, x, weight)[1], dy, x)
    return _wanted((dx, d_weight, dy.sum([0, *range(2, dy.ndim)], dtype=dy.dtype)), mask)


def _average_pool(axes: int, dy: Tensor, x: Tensor, *geometry: Any) -> Any:
    if not dy.is_floating_point():
        add_up, divisors = window_sums(axes, x, *geometry)
        return exactly(lambda shares: _of_linear(add_up, shares, x.shape), dy.div(divisors, rounding_mode="trunc"))
    return _of_linear(lambda x: average_pool(axes, x, *geometry), dy, x.shape)


def _adaptive_average_pool(axes: int, dy: Tensor, x: Tensor) -> Any:
    return _of_linear(lambda x: getattr(F, f"adaptive_avg_pool{axes}d")(x, dy.shape[-axes:]), dy, x.shape)


def _max_pool(axes: int, dy: Tensor, x: Tensor, *options: Any) -> Tensor:
    return write_to_planes(dy, options[-1], x.shape[-axes:], add=True)


def _resize(forward: Callable[..., Any], dy: Tensor, size: Sequence[int], shape: Sequence[int], *options: Any) -> Any:
    return _of_linear(lambda x: forward(x, size, *options), dy, shape)


for _axes in (2, 3):
    rule(f"avg_pool{_axes}d_backward")(partial(_average_pool, _axes))
    rule(f"_adaptive_avg_pool{_axes}d_backward")(partial(_adaptive_average_pool, _axes))
    for _name in ("max_pool{}d_with_indices", "adaptive_max_pool{}d", "fractional_max_pool{}d"):
        rule(f"{_name.format(_axes)}_backward", uses_meta=False)(partial(_max_pool, _axes))
for _name, _forward in RESIZERS.items():
    rule(f"{_name}_backward", uses_meta=False)(partial(_resize, _forward))


@rule("grid_sampler_2d_backward grid_sampler_3d_backward", uses_meta=False)
def _grid_sampler(dy: Tensor, x: Tensor, grid: Tensor, *options: Any) -> Any:
    *modes, mask = options
    return _wanted(_pulled_back(lambda x, grid: grid_sampler(x, grid, *modes), dy, x, grid), (mask[0], True))


@rule("embedding_dense_backward")
def _embedding(dy: Tensor, indices: Tensor, rows: int, padding_idx: int, scale_grad_by_freq: bool) -> Any:
    def gradient(is_scaled: bool) -> Any:
        options = None if padding_idx < 0 else padding_idx, None, 2.0, is_scaled
        return _of_linear(lambda table: F.embedding(indices, table, *options), dy, (rows, dy.shape[-1]))

    # PyTorch leaves the frequencies out when it differentiates this operator.
    if scale_grad_by_freq and dy.is_floating_point():
        return apply(overwrite, gradient(False), gradient(True))
    return gradient(False)


@rule("_scaled_dot_product_flash_attention_for_cpu_backward")
def _attention(dy: Tensor, q: Tensor, k: Tensor, v: Tensor, y: Tensor, logsumexp: Tensor, *args: Any, **kw: Any) -> Any:
    return _pulled_back(lambda *operands: flash_attention(*operands, *args, **kw)[0], dy, q, k, v)


def _through_standardization(
    dy: Tensor, x: Tensor, axes: Sequence[int], mean: Tensor, scale: Tensor
) -> tuple[Tensor, Tensor]:
    """Return `(x - mean) * scale` and the gradient of `x`, where `mean` and `scale` are the statistics of `x`."""
    own_mean, variance = mean_and_variance(x, axes)
    mean, scale = (saved.detach().to(x.dtype).reshape(variance.shape) for saved in (mean, scale))
    # The saved statistics get their derivatives with respect to `x`, which a second derivative needs.
    mean, scale = apply(overwrite, own_mean, mean), apply(overwrite, variance * scale**3 * -0.5, scale)
    y = (x - mean) * scale
    return y, (dy - dy.mean(axes, True) - y * (dy * y).mean(axes, True)) * scale


def _widened(*tensors: Tensor) -> list[Tensor]:
    return [x.to(arithmetic_type(x.dtype)) for x in tensors]


@rule("native_layer_norm_backward", uses_meta=False)
def _layer_norm(dy: Tensor, x: Tensor, shape: Sequence[int], mean: Tensor, scale: Tensor, *others: Any) -> Any:
    weight, bias, mask = others
    rows = math.prod(x.shape[: -len(shape)]), math.prod(shape)
    upstream, operand = _widened(dy.reshape(rows), x.reshape(rows))
    y, dx = _through_standardization(
        upstream if weight is None else upstream * weight.flatten(), operand, [1], mean, scale
    )
    d_weight, d_bias = (
        None if vector is None else terms.sum(0).reshape(shape).to(vector.dtype)
        for vector, terms in ((weight, upstream * y), (bias, upstream))
    )
    return _wanted((dx.reshape(x.shape).to(x.dtype), d_weight, d_bias), mask)


@rule("native_batch_norm_backward", uses_meta=False)
def _batch_norm(dy: Tensor, x: Tensor, weight: Vector, *others: Any) -> Any:
    running_mean, running_variance, mean, scale, training, eps, mask = others
    axes, by_channel = [0, *range(2, x.ndim)], (x.shape[1], *[1] * (x.ndim - 2))
    upstream, operand = _widened(dy, x)
    if training:
        y, dx = _through_standardization(upstream, operand, axes, mean, scale)
    else:
        mean, variance = _widened(running_mean.reshape(by_channel), running_variance.reshape(by_channel))
        scale = (variance + eps).rsqrt()
        y, dx = (operand - mean) * scale, upstream * scale
    dx, dtype = (dx, x.dtype) if weight is None else (dx * weight.reshape(by_channel), weight.dtype)
    return _wanted((dx.to(x.dtype), (upstream * y).sum(axes).to(dtype), upstream.sum(axes).to(dtype)), mask)
