"""Converts between PyTorch's tensors and NumPy's arrays. Importing this module imports PyTorch."""

from types import SimpleNamespace

import numpy as np
import torch

from gradkiln._dtypes import Array, DType, bfloat16
from gradkiln._errors import DeviceError, DTypeError

CPU = torch.device("cpu")

_NAMES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64")
_DTYPES = {getattr(torch, name): np.dtype(name) for name in _NAMES} | {torch.bfloat16: bfloat16()}
_TORCH_DTYPES = {ours: theirs for theirs, ours in _DTYPES.items()}

_NO_DISPATCH = torch.Tensor.__torch_dispatch__


def our_dtype(dtype: torch.dtype) -> DType:
    """Return our element type. A complex tensor is held as a real one, with a last axis of length 2."""
    if (found := _DTYPES.get(dtype.to_real() if dtype.is_complex else dtype)) is None:
        raise DTypeError(f"gradkiln has no element type {dtype}. Convert the tensor, for example with .float().")
    return found


def torch_dtype(dtype: DType) -> torch.dtype:
    return _TORCH_DTYPES[dtype]


def require_supported_device(device: torch.device) -> None:
    # ROCm's builds of PyTorch call AMD's cards "cuda" too.
    if device.type != "cpu" and (device.type != "cuda" or torch.version.hip):
        raise DeviceError(
            f"a PyTorch tensor is on the device {device}, but gradkiln takes only those on the CPU or on NVIDIA's "
            'cards.\nKeep the model and the batch on the CPU, and pass device="gpu" to run on another GPU.'
        )


def require_supported(tensor: torch.Tensor) -> None:
    require_supported_device(tensor.device)
    if tensor.layout != torch.strided or tensor.is_nested or type(tensor).__torch_dispatch__ is not _NO_DISPATCH:
        kind = "nested" if tensor.is_nested else type(tensor).__name__ if tensor.layout == torch.strided else "sparse"
        raise DTypeError(f"gradkiln takes only dense PyTorch tensors, but this one is {kind}.")
    our_dtype(tensor.dtype)


def real_form(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached view of a tensor, with the two parts of complex numbers along a last axis."""
    require_supported(tensor)
    tensor = tensor.detach().resolve_conj().resolve_neg()
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def with_type(real: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """Undo `real_form` if `dtype` is complex."""
    return torch.view_as_complex(real).detach() if dtype is not None and dtype.is_complex else real


def array_of(tensor: torch.Tensor) -> Array:
    """Return a NumPy view of a tensor, or a copy if it is on a GPU. Unlike `numpy()`, this leaves it resizable."""
    real = real_form(tensor).cpu()
    return footprint(real).view(our_dtype(real.dtype))


def torch_view(array: Array, dtype: torch.dtype | None = None) -> torch.Tensor:
    """Return a PyTorch tensor in the memory of an array. With a complex `dtype`, the last axis holds the two parts."""
    if array.dtype.kind == "V":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return with_type(torch.from_numpy(array), dtype)


def footprint(tensor: torch.Tensor) -> Array:
    """Return an array with the addresses of a real tensor, which it keeps alive. Never read one for a GPU."""
    size = tensor.element_size()
    layout = {"shape": tuple(tensor.shape), "strides": tuple(step * size for step in tensor.stride())}
    # NumPy takes no null pointer, which an empty tensor has.
    interface = {"version": 3, "typestr": f"=u{size}", "data": (tensor.data_ptr() or size, False), **layout}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=tensor))
