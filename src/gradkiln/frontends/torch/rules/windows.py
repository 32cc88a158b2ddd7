"""Convolution, pooling, padding and sliding blocks."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from gradkiln._dtypes import float64, int64
from gradkiln.frontends.torch.registry import rule
from gradkiln.frontends.torch.rules.integers import exactly
from gradkiln.nn import functional as F
from gradkiln.nn.functional.arguments import per_axis
from gradkiln.nn.functional.convolution import convolve
from gradkiln.nn.functional.pooling import WindowPooling
from gradkiln.nn.functional.unpooling import write_to_planes
from gradkiln.tensors.creation import arange, zeros
from gradkiln.tensors.functions import where
from gradkiln.tensors.tensor import Tensor


def _each(values: Any) -> Any:
    """Return a setting for each axis. In ATen a list of one number stands for all axes."""
    return values[0] if isinstance(values, list | tuple) and len(values) == 1 else values


@rule("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Any:
    if not x.is_floating_point():
        options = stride, padding, dilation, transposed, output_padding, groups
        y = exactly(lambda x, weight: convolution(x, weight, None, *options), x, weight)
        return y if bias is None else y + bias.view(-1, *[1] * (weight.ndim - 2))
    geometry = _each(stride), _each(padding), _each(dilation)
    return convolve(weight.ndim - 2, x, weight, bias, *geometry, groups, _each(output_padding) if transposed else None)


# The further arguments of `_convolution` choose among cuDNN's algorithms.
rule("_convolution.default")(lambda *operands: convolution(*operands[:9]))


@rule("conv_tbc", uses_meta=False)
def _time_first_convolution(x: Tensor, weight: Tensor, bias: Tensor, padding: int) -> Tensor:
    return F.conv1d(x.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=padding).permute(2, 0, 1)


@rule("conv1d.padding conv2d.padding conv3d.padding")
def _padded_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: str, dilation: Any, groups: int
) -> Tensor:
    return convolve(weight.ndim - 2, x, weight, bias, _each(stride), padding, _each(dilation), groups)


def _max_pool(axes: int, with_indices: bool, x: Tensor, *geometry: Any) -> Any:
    return WindowPooling(axes, *map(_each, geometry)).maximum(x, with_indices)


def average_pool(
    axes: int,
    x: Tensor,
    kernel: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    counts_padding: bool,
    divisor: Any = None,
) -> Any:
    if not x.is_floating_point():
        add_up, divisors = window_sums(axes, x, kernel, stride, padding, ceil_mode, counts_padding, divisor)
        return exactly(add_up, x).div(divisors, rounding_mode="trunc")
    return WindowPooling(axes, _each(kernel), _each(stride), _each(padding), 1, ceil_mode).average(
        x, counts_padding, divisor
    )


def window_sums(axes: int, x: Tensor, *options: Any) -> tuple[Callable[[Tensor], Tensor], Tensor]:
    """Return the two parts of `average_pool`: a function that adds up each window, and the windows' divisors."""

    def add_up(floats: Tensor) -> Tensor:
        kernel, stride, padding, ceil_mode = options[:4]
        return average_pool(axes, floats, kernel, stride, padding, ceil_mode, True, 1)

    ones = x.new_ones(x.shape, dtype=float64)
    return add_up, (add_up(ones) / average_pool(axes, ones, *options)).round().long()


for _axes in (1, 2, 3):
    rule(f"max_pool{_axes}d")(partial(_max_pool, _axes, False))
    rule(f"max_pool{_axes}d_with_indices")(partial(_max_pool, _axes, True))
    rule(f"avg_pool{_axes}d")(partial(average_pool, _axes))
    rule(f"adaptive_avg_pool{_axes}d _adaptive_avg_pool{_axes}d")(getattr(F, f"adaptive_avg_pool{_axes}d"))
    rule(f"adaptive_max_pool{_axes}d")(partial(getattr(F, f"adaptive_max_pool{_axes}d"), return_indices=True))
    rule(f"reflection_pad{_axes}d")(partial(F.pad, mode="reflect"))
    rule(f"replication_pad{_axes}d")(partial(F.pad, mode="replicate"))

rule("constant_pad_nd")(lambda x, amounts, value: F.pad(x, amounts, value=value))
rule("pixel_shuffle")(F.pixel_shuffle)
rule("pixel_unshuffle")(F.pixel_unshuffle)
rule("im2col")(F.unfold)
rule("col2im")(F.fold)
rule("max_unpool2d", uses_meta=False)(lambda x, indices, sizes: write_to_planes(x, indices, sizes))
rule("max_unpool3d", uses_meta=False)(lambda x, indices, sizes, stride, padding: write_to_planes(x, indices, sizes))


def _fractional_starts(draws: Tensor, size: int, kernel: int, outputs: int) -> Tensor:
    """Return where each window starts along one axis, for a draw in each plane (Graham, 2014)."""
    draws, numbers = draws.unsqueeze(-1), arange(outputs)
    step = draws.new_tensor((size - kernel) / max(outputs - 1, 1))
    starts = ((numbers + draws) * step).long() - (draws * step).long()
    return where(numbers == outputs - 1, size - kernel, starts)


@rule("fractional_max_pool2d fractional_max_pool3d")
def _fractional_max_pool(x: Tensor, kernel: Any, outputs: Any, samples: Tensor) -> tuple[Tensor, Tensor]:
    axes = samples.shape[-1]
    planes, sizes = x.shape[:-axes], x.shape[-axes:]
    kernel, outputs = per_axis("kernel_size", kernel, axes), per_axis("output_size", outputs, axes)
    draws = samples.detach()[: planes[0] if len(planes) == 2 else 1].reshape(*planes, axes).unbind(-1)
    corners, taps = zeros((*planes, 1), dtype=int64), zeros(1, dtype=int64)
    # In two dimensions, the first draw is that of the width.
    for draw, size, width, count in zip(draws[::-1] if axes == 2 else draws, sizes, kernel, outputs, strict=True):
        starts = _fractional_starts(draw, size, width, count)
        corners = (corners.unsqueeze(-1) * size + starts.unsqueeze(-2)).flatten(-2)
        taps = (taps.unsqueeze(-1) * size + arange(width)).flatten()
    positions = corners.unsqueeze(-1) + taps
    values, best = x.flatten(-axes).gather(-1, positions.flatten(-2)).view(positions.shape).max(-1)
    indices = positions.gather(-1, best.unsqueeze(-1))
    return values.reshape(*planes, *outputs), indices.reshape(*planes, *outputs)
