"""Linear quantisation to ordinary integer types, and products of quantised operands.

Each operator has a surrogate, which gives it the straight-through gradient.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from gradkiln._dtypes import DType, arithmetic_type, float32, float64, int32, uint8
from gradkiln._errors import ShapeError
from gradkiln.frontends.onnx.operators.convolution import conv
from gradkiln.frontends.onnx.operators.operands import axis_within, named_type
from gradkiln.frontends.onnx.registry import OpCall, cast_to, operator, surrogate
from gradkiln.sizes.dims import is_one
from gradkiln.tensors.functions import where
from gradkiln.tensors.tensor import Tensor

# float32 is exact up to 2**24, and a byte minus its zero point is at most 255, so this many products add up exactly.
_EXACT_TERMS = 2**24 // 255**2
# A result divided by its scale but not yet rounded, its zero point and its integer type.
_Unrounded: TypeAlias = tuple[Tensor, Tensor | None, DType]


def _broadcast_along(call: OpCall, factor: Tensor, x: Tensor, axis: int, block: int = 0) -> Tensor:
    """Broadcast a scale or zero point to `x`. It is a scalar, or has one value per slice or block along `axis`."""
    if factor.numel() == 1:
        return factor.reshape(())
    axis = axis_within(call, axis, x.ndim)
    size = x.shape[axis]
    expected = (*x.shape[:axis], -(-size // block), *x.shape[axis + 1 :]) if block > 0 else (size,)
    if factor.shape != expected:
        raise ShapeError(f"{call.op_type} needs scales and zero points of shape {expected}, but got {factor.shape}.")
    if block > 0:
        return factor.repeat_interleave(block, axis).narrow(axis, 0, size)
    return factor.reshape(size, *[1] * (x.ndim - axis - 1))


def _broadcast(call: OpCall, factor: Tensor, x: Tensor) -> Tensor:
    return _broadcast_along(call, factor, x, call.get("axis", 1), call.get("block_size", 0))


def _saturated(scaled: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Round, add the zero point and clip to the range of `dtype`."""
    rounded = scaled.to(arithmetic_type(scaled.dtype)).round()
    limits = np.iinfo(dtype)
    return cast_to((rounded if zero is None else rounded + zero.to(rounded.dtype)).clamp(limits.min, limits.max), dtype)


def _saturated_surrogate(scaled: Tensor, zero: Tensor | None, dtype: DType) -> Tensor:
    """Return the surrogate of `_saturated`. As in PyTorch's fake quantisation, a clipped value has no gradient."""
    rounded = scaled.detach().to(arithmetic_type(scaled.dtype)).round()
    rounded = rounded if zero is None else rounded + zero.to(rounded.dtype)
    limits = np.iinfo(dtype)
    return where((rounded >= limits.min) & (rounded <= limits.max), scaled, 0)


def _quantize_unrounded(call: OpCall, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> _Unrounded:
    dtype = uint8 if zero is None else zero.dtype
    dtype = named_type(call, call["output_dtype"]) if call.get("output_dtype") else dtype
    if dtype.kind not in "iu":
        raise call.unsupported(f"results of type {dtype}")
    precision = scale.dtype if scale.is_floating_point() else float64
    precision = named_type(call, call["precision"]) if call.get("precision") else precision
    scaled = x.to(precision) / _broadcast(call, scale, x).to(precision)
    return scaled, None if zero is None else _broadcast(call, zero, x), dtype


@surrogate("DequantizeLinear")
@operator("DequantizeLinear")
def dequantize(call: OpCall, x: Tensor, scale: Tensor, zero: Tensor | None = None) -> Tensor:
    dtype = named_type(call, call["output_dtype"]) if call.get("output_dtype") else scale.dtype
    wide = arithmetic_type(dtype)
    scaled = x.to(wide) if zero is None else x.to(wide) - _broadcast(call, zero, x).to(wide)
    return (scaled * _broadcast(call, scale, x).to(wide)).to(dtype)


def _dynamic_range(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the lowest value and the scale. They are statistics of the data, and pass no gradient."""
    low, high = x.detach().amin().clamp(max=0), x.detach().amax().clamp(min=0)
    return low, where(high == low, 1, (high - low) / np.iinfo(uint8).max)


@operator("DynamicQuantizeLinear")
def quantize_dynamically(call: OpCall, x: Tensor) -> list[Tensor]:
    low, scale = _dynamic_range(x)
    zero = _saturated(-low / scale, None, uint8)
    return [_saturated(x / scale, zero, uint8), scale, zero]


@surrogate("DynamicQuantizeLinear")
def quantize_dynamically_without_rounding(call: OpCall, x: Tensor) -> Tensor:
    return x / _dynamic_range(x)[1]


def _per_row(factor: Tensor) -> Tensor:
    return factor.unsqueeze(1) if factor.ndim == 1 and not is_one(factor.shape[0]) else _per_column(factor)


def _per_column(factor: Tensor) -> Tensor:
    return factor.reshape(()) if factor.numel() == 1 else factor


@surrogate("MatMulInteger")
def matmul_in_floats(call: OpCall, a: Tensor, b: Tensor, *zeros: Tensor | None, dtype: DType = float32) -> Tensor:
    a_zero, b_zero, *_ = *zeros, None, None
    left = a.to(dtype) if a_zero is None else a.to(dtype) - _per_row(a_zero).to(dtype)
    right = b.to(dtype) if b_zero is None else b.to(dtype) - _per_column(b_zero).to(dtype)
    return left @ right


@operator("MatMulInteger")
def matmul_integer(call: OpCall, a: Tensor, b: Tensor, *zeros: Tensor | None) -> Tensor:
    """Multiply in a float type that holds every sum exactly, since only floats have tuned kernels."""
    exact = float32 if a.ndim and a.shape[-1] <= _EXACT_TERMS else float64
    return matmul_in_floats(call, a, b, *zeros, dtype=exact).long().to(int32)


@surrogate("ConvInteger")
def conv_in_floats(call: OpCall, x: Tensor, w: Tensor, *zeros: Tensor | None, dtype: DType = float32) -> Tensor:
    x_zero, w_zero, *_ = *zeros, None, None
    image = x.to(dtype) if x_zero is None else x.to(dtype) - _broadcast_along(call, x_zero, x, 1)
    weight = w.to(dtype) if w_zero is None else w.to(dtype) - _broadcast_along(call, w_zero, w, 0)
    return conv(call, image, weight)


@operator("ConvInteger")
def conv_integer(call: OpCall, *operands: Tensor) -> Tensor:
    """Convolve in float64 and round, which is exact whichever algorithm is chosen."""
    return conv_in_floats(call, *operands, dtype=float64).round().long().to(int32)


def _matmul(product: Callable[..., Tensor], call: OpCall, *operands: Tensor) -> _Unrounded:
    a, a_scale, a_zero, b, b_scale, b_zero, y_scale, y_zero = operands
    factor = _per_row(a_scale).float() * _per_column(b_scale).float() / _per_row(y_scale).float()
    return product(call, a, b, a_zero, b_zero).float() * factor, _per_row(y_zero), y_zero.dtype


def _conv(product: Callable[..., Tensor], call: OpCall, *operands: Tensor) -> _Unrounded:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *bias = operands
    sums = product(call, x, w, x_zero, w_zero)
    if bias and bias[0] is not None:
        sums = sums + _broadcast_along(call, bias[0], sums, 1)
    per_channel = x_scale, w_scale, y_scale, y_zero
    x_scale, w_scale, y_scale, y_zero = (_broadcast_along(call, each, sums, 1) for each in per_channel)
    return sums.float() * (x_scale * w_scale / y_scale), y_zero, y_zero.dtype


def _register_quantizing(name: str, exact: Callable[..., _Unrounded], in_floats: Callable[..., _Unrounded]) -> None:
    """Register an operator that rounds and saturates the result of `exact`, and its surrogate from `in_floats`."""
    operator(name)(lambda *args: _saturated(*exact(*args)))
    surrogate(name)(lambda *args: _saturated_surrogate(*in_floats(*args)))


_register_quantizing("QuantizeLinear", _quantize_unrounded, _quantize_unrounded)
_register_quantizing("QLinearMatMul", partial(_matmul, matmul_integer), partial(_matmul, matmul_in_floats))
_register_quantizing("QLinearConv", partial(_conv, conv_integer), partial(_conv, conv_in_floats))
