"""Checks the arguments of a loaded model against the inputs that its file declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np

from gradkiln._dtypes import Array, DType, float32, is_float
from gradkiln._errors import ArgumentError, DTypeError, RangeError, ShapeError
from gradkiln._text import listed
from gradkiln.frontends.onnx.interpreter import TensorOrArray
from gradkiln.frontends.onnx.parsed_model import ValueInfo
from gradkiln.ops.elementwise import cast
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.dims import same
from gradkiln.tensors.host import as_array
from gradkiln.tensors.tensor import Tensor, apply, as_tensor


class SpecialisedArray(str):
    """An array argument wrapped in a string, which the trace cache compares by value rather than by shape."""

    __slots__ = ("array",)
    array: Array

    @classmethod
    def of(cls, array: Array) -> Self:
        text = cls(f"{array.dtype} {array.tolist()}")
        text.array = array.copy()
        return text


def bind_arguments(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = dict(zip(names, args, strict=False))
    if len(args) > len(names) or any(name in given or name not in names for name in kwargs):
        got = listed([*["an array"] * len(args), *kwargs])
        raise ArgumentError(f"this model takes {listed(names) or 'no inputs'}, but got {got}.")
    given |= kwargs
    if missing := [name for name in names if given.get(name) is None]:
        raise ArgumentError(f"this model takes {listed(names)}, but was not given {listed(missing)}.")
    return given


def convert_arguments(
    inputs: Sequence[ValueInfo], given: Mapping[str, Any], specialised: Collection[str], float_type: DType | None
) -> list[Any]:
    """Convert a call's arguments to the declared types, since the usual conversion of host arrays could round them."""
    arguments: list[Any] = []
    for declared in inputs:
        value, dtype = given[declared.name], declared.dtype
        if declared.name in specialised:
            value = SpecialisedArray.of(as_array(value))
        elif not isinstance(value, Tensor):
            value = as_array(value)
            if dtype is not None and dtype != (float_type or float32) and _category(dtype) == _category(value.dtype):
                value = Tensor._from_storage(Storage.wrap(np.asarray(_checked_cast(declared, value, dtype), order="C")))
        arguments.append(value)
    return arguments


def _category(dtype: DType) -> int:
    """Return 0 for bool, 1 for integers and 2 for floats. An input may convert to a higher category only."""
    return 2 if is_float(dtype) else int(dtype.kind != "b")


def _checked_cast(declared: ValueInfo, array: Array, dtype: DType) -> Array:
    converted = array.astype(dtype, copy=False)
    if converted is not array and not is_float(dtype) and (converted != array).any():
        raise RangeError(f"the model's input {declared.name!r} is {dtype}, which cannot hold all the given numbers.")
    return converted


def check_input(declared: ValueInfo, given: Any, retyped: tuple[DType, DType] | None) -> TensorOrArray:
    """Return the argument in its declared type. Only its batch size may differ from the declared shape."""
    value: TensorOrArray = given.array if isinstance(given, SpecialisedArray) else as_tensor(given)
    shape, dtype = declared.shape, declared.dtype or value.dtype
    if shape is not None and (
        len(shape) != value.ndim
        or any(isinstance(a, int) and a != b for a, b in zip(shape[1:], value.shape[1:], strict=True))
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ShapeError(f"the model's input {declared.name!r} has the shape ({wanted}), but got {value.shape}.")
    if _category(value.dtype) > _category(dtype):
        raise DTypeError(f"the model's input {declared.name!r} is {dtype}, but got {value.dtype}.")
    if retyped and dtype == retyped[0]:
        dtype = retyped[1]
    if not isinstance(value, Tensor):
        return _checked_cast(declared, value, dtype)
    if value.dtype != dtype or value._weak_type:
        value = apply(lambda x: cast(x, dtype), value, widen=False)
        value._weak_type = False
    return value


def batch_mismatch(inputs: Sequence[ValueInfo], values: Sequence[TensorOrArray]) -> tuple[int, int] | None:
    """Return the file's fixed batch size and the given one if they may differ, and otherwise None."""
    pairs = [
        (declared.shape[0], value.shape[0])
        for declared, value in zip(inputs, values, strict=True)
        if declared.shape and isinstance(declared.shape[0], int) and not same(declared.shape[0], value.shape[0])
    ]
    # A run-time batch need not be compared with the file's, since replacing a size by itself changes nothing.
    if any(pair != pairs[0] for pair in pairs):
        pairs = [(fixed, given) for fixed, given in pairs if fixed != given]
    if any(pair != pairs[0] for pair in pairs):
        raise ShapeError(f"the model's inputs must have one batch size, but are {[x.shape for x in values]}.")
    return next(iter(pairs), None)
