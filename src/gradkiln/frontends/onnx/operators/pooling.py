"""Pooling operators, and MaxUnpool."""

import math

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.onnx.operators.window import explicit_pads, per_axis, spatial_rank, windows_of
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.node import Node
from gradkiln.ops import adaptive_pooling, elementwise as ew, pooling
from gradkiln.ops.normalization import pth_root, vector_norm
from gradkiln.ops.window import Window
from gradkiln.tensors.creation import arange
from gradkiln.tensors.shapes import require_float
from gradkiln.tensors.tensor import Tensor, apply


def _windows(call: OpCall, x: Tensor) -> tuple[Window, ...]:
    return windows_of(call, x.shape[2:], per_axis(call, "kernel_shape", spatial_rank(call, x)))


def _image_axes(call: OpCall, x: Tensor) -> list[int]:
    return list(range(2, 2 + spatial_rank(call, x)))


def _norm_order(call: OpCall) -> float:
    if call["p"] <= 0:
        raise ArgumentError(f"{call.op_type} needs a positive p, but has {call['p']}.")
    return float(call["p"])


def _column_major(positions: Tensor, sizes: Shape) -> Tensor:
    result = positions % sizes[-1]
    for axis in reversed(range(len(sizes) - 1)):
        result = result * sizes[axis] + positions // math.prod(sizes[axis + 1 :]) % sizes[axis]
    return result


@operator("MaxPool")
def max_pool(call: OpCall, x: Tensor) -> list[Tensor]:
    windows = _windows(call, x)
    y = apply(lambda x: pooling.max_pool(x, windows), x)
    if not call.wants(1):
        return [y]
    (batch, channels), sizes = x.shape[:2], x.shape[2:]
    positions = apply(lambda x: pooling.max_pool_positions(x, windows), x)
    planes = arange(batch * channels).reshape(batch, channels, *[1] * len(sizes))
    return [y, planes * math.prod(sizes) + (_column_major(positions, sizes) if call["storage_order"] else positions)]


@operator("AveragePool")
def average_pool(call: OpCall, x: Tensor) -> Tensor:
    windows, count_padding = _windows(call, x), bool(call.get("count_include_pad"))
    return apply(lambda x: pooling.average_pool(require_float(call.op_type, x), windows, count_padding, None), x)


@operator("LpPool")
def lp_pool(call: OpCall, x: Tensor) -> Tensor:
    windows, p = _windows(call, x), _norm_order(call)

    def function(x: Node) -> Node:
        powers = ew.power(ew.absolute(require_float(call.op_type, x)), p)
        return pth_root(pooling.average_pool(powers, windows, True, 1), p)

    return apply(function, x)


@operator("GlobalAveragePool")
def global_average_pool(call: OpCall, x: Tensor) -> Tensor:
    return x.mean(_image_axes(call, x), keepdim=True)


@operator("GlobalMaxPool")
def global_max_pool(call: OpCall, x: Tensor) -> Tensor:
    # Pooling one window gives the whole gradient to the first of equal maxima, as MaxPool does.
    sizes = [1 for _ in _image_axes(call, x)]
    if 0 in x.shape[2:]:
        raise ShapeError(f"GlobalMaxPool needs at least one position in each channel, but got {x.shape}.")
    return apply(lambda x: adaptive_pooling.adaptive_max_pool(x, sizes), x)


@operator("GlobalLpPool")
def global_lp_pool(call: OpCall, x: Tensor) -> Tensor:
    axes, p = _image_axes(call, x), _norm_order(call)
    return apply(lambda x: vector_norm(require_float(call.op_type, x), p, axes), x)


@operator("MaxUnpool")
def max_unpool(call: OpCall, x: Tensor, indices: Tensor, output_shape: Tensor | None = None) -> Tensor:
    axes = spatial_rank(call, x)
    if indices.shape != x.shape:
        raise ShapeError(f"MaxUnpool needs an index for each value of {x.shape}, but got {indices.shape}.")
    geometry = per_axis(call, "kernel_shape", axes), per_axis(call, "strides", axes), explicit_pads(call, axes)
    sizes = [(n - 1) * stride + taps - sum(pads) for n, taps, stride, pads in zip(x.shape[2:], *geometry, strict=True)]
    shape = [*x.shape[:2], *sizes] if output_shape is None else call.integers(output_shape)
    if len(shape) != x.ndim or any(size < 0 for size in shape):
        raise ShapeError(f"MaxUnpool cannot unpool an input of shape {x.shape} to {tuple(shape)}.")
    return x.new_zeros(math.prod(shape)).scatter(0, indices.flatten(), x.flatten()).reshape(shape)
