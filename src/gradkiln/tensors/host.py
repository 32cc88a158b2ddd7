"""Converts the user's arrays and types to NumPy's."""

import sys
from operator import attrgetter
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradkiln._dtypes import TYPE_NAMES, Array, DType, int64, is_element_type, is_float
from gradkiln._errors import DTypeError, Error
from gradkiln.sizes.symbolic import Symbolic
from gradkiln.tensors import dlpack
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.context import compiling


def is_array(value: object) -> bool:
    # The class is inspected rather than the object, since an object's own __getattr__ may raise anything.
    kind = type(value)
    return not issubclass(kind, np.generic | Symbolic) and (hasattr(kind, "__array__") or hasattr(kind, "__dlpack__"))


def is_from_torch(value: object, kind: str) -> bool:
    """Return whether `value` is of a PyTorch class, such as "nn.Module". This never imports PyTorch."""
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(type(value), attrgetter(kind)(torch))


def as_array(value: Any) -> Array:
    """Return `value` as a NumPy array of numbers, without a copy if possible."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if isinstance(value, tuple | list) and any(isinstance(item, TensorBase) for item in value) and compiling():
        raise DTypeError(
            f"a tensor is needed here, but this is a {type(value).__name__} of them. Pick one, or use gk.stack."
        )
    try:
        # NumPy cannot take PyTorch's bfloat16 through `__array__`.
        by_dlpack = str(getattr(value, "dtype", "")) == "torch.bfloat16" or (
            not isinstance(value, np.ndarray) and not hasattr(value, "__array__") and hasattr(value, "__dlpack__")
        )
        array = dlpack.to_array(value) if by_dlpack else np.asarray(value)
    except Error:
        raise
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise DTypeError(f"this {type(value).__name__} cannot be read as an array: {error}") from None
    if array.dtype.kind not in "biu" and not is_float(array.dtype):
        raise DTypeError(f"a tensor holds numbers, but this {type(value).__name__} holds {array.dtype}.")
    return array


def type_for(array: Array, float_type: DType) -> DType:
    """Return the tensor type for a host array: `float_type` for floats, and int64 for types that tensors lack."""
    if is_float(array.dtype):
        return float_type
    native = array.dtype.newbyteorder("=")
    return native if is_element_type(native) else int64


def as_dtype(dtype: Any) -> DType:
    try:
        result = np.dtype(dtype)
    except TypeError:
        result = None
    if dtype is None or result is None or not is_element_type(result):
        raise DTypeError(f"{dtype!r} is not one of the element types: {TYPE_NAMES}.")
    return result


def finfo(type: Any) -> Any:
    """Return a float type's `eps`, `max`, `min`, `tiny`, `smallest_normal` and `bits`, as Python numbers."""
    import ml_dtypes

    if not is_float(as_dtype(type)):
        raise DTypeError(f"finfo needs a float type, but got {type}.")
    info = ml_dtypes.finfo(as_dtype(type))
    limits = {name: float(getattr(info, name)) for name in ("eps", "max", "min", "tiny", "smallest_normal")}
    return SimpleNamespace(bits=info.bits, **limits)
