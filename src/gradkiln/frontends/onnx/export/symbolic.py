"""Symbolic functions, which trace a composite function as one ONNX operator.

Each first calls `original`, the function that it replaces, which checks the arguments and gives the result's shape.
"""

from collections.abc import Callable, Sequence, Sized
from typing import Any

from gradkiln._dtypes import float32
from gradkiln.frontends.onnx.export.interpolate import interpolate
from gradkiln.frontends.onnx.export.onnx_ops import onnx_op, size_vector
from gradkiln.frontends.onnx.export.recurrent import recurrent_scan
from gradkiln.jit.scan import scan
from gradkiln.nn import functional as F
from gradkiln.sizes.dims import as_dim, lower_bound
from gradkiln.tensors.creation import full, ones, zeros
from gradkiln.tensors.tensor import Tensor, as_tensor

_Function = Callable[..., Tensor]
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _op_like(y: Tensor, op_type: str, *operands: Any, **attributes: Any) -> Tensor:
    return onnx_op(op_type, operands, [(y.shape, y.dtype)], **attributes)[0]


def _layer_norm(
    original: _Function, input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    y = original(input, normalized_shape, weight, bias, eps)
    shape = y.shape[-len(normalized_shape) if isinstance(normalized_shape, Sized) else -1 :]
    if isinstance(eps, Tensor) or y.dtype != float32 or not y.numel():
        return y
    # ONNX needs one type for the input, scale and bias, but the weights may be in half precision.
    scale = ones(shape) if weight is None else as_tensor(weight).float()
    shift = None if bias is None else as_tensor(bias).float()
    return _op_like(y, "LayerNormalization", input, scale, shift, axis=-len(shape), epsilon=float(eps))


def _group_norm(
    original: _Function, input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Tensor:
    x, y = as_tensor(input), original(input, num_groups, weight, bias, eps)
    if isinstance(eps, Tensor) or y.dtype != float32 or not y.numel():
        return y
    grouped, along_channels = x.reshape(x.shape[0], num_groups, -1), (-1,) + (1,) * (x.ndim - 2)
    neutral = ones(num_groups), zeros(num_groups)
    y = _op_like(grouped, "InstanceNormalization", grouped, *neutral, epsilon=float(eps)).reshape(x.shape)
    y = y if weight is None else y * as_tensor(weight).reshape(along_channels)
    return y if bias is None else y + as_tensor(bias).reshape(along_channels)


def _pad(original: _Function, input: Any, pad: Sequence[int], mode: str = "constant", value: Any = None) -> Tensor:
    y = original(input, pad, mode, value)
    if y.dtype != float32 or mode not in _PAD_MODES or isinstance(value, Tensor):
        return y
    amounts = list(map(as_dim, pad))
    if min(map(lower_bound, amounts), default=-1) < 0:
        return y
    # PyTorch lists pairs from the last axis backwards. ONNX lists the starts of all axes, and then the ends.
    unpadded = [0] * (y.ndim - len(amounts) // 2)
    pads = size_vector([*unpadded, *amounts[-2::-2], *unpadded, *amounts[::-2]])
    filler = full((), value, dtype=y.dtype) if value else None
    return _op_like(y, "Pad", input, pads, filler, mode=_PAD_MODES[mode])


SYMBOLIC_FUNCTIONS: dict[Callable[..., Any], Callable[..., Any]] = {
    F.group_norm: _group_norm,
    F.layer_norm: _layer_norm,
    F.pad: _pad,
    F.interpolate: interpolate,
    scan: recurrent_scan,
}
