"""Reads and checks the operands and attributes that many operators share."""

from collections.abc import Sequence

from onnx import TensorProto, helper

from gradkiln._dtypes import DType, is_half
from gradkiln._errors import ArgumentError, RangeError, ShapeError
from gradkiln.frontends.onnx.proto.data_types import dtype_of
from gradkiln.frontends.onnx.registry import OpCall
from gradkiln.graph.node import Node
from gradkiln.ops.constants import filled_with
from gradkiln.ops.elementwise import Widen
from gradkiln.ops.views import Identity, Reshape
from gradkiln.sizes.dims import is_one
from gradkiln.tensors.tensor import Tensor


def named_type(call: OpCall, code: int) -> DType:
    """Return the element type that an attribute such as `to` names."""
    if code not in helper.get_all_tensor_dtypes():
        raise ArgumentError(f"{call.op_type} has the element type code {code}, which ONNX does not define.")
    dtype = dtype_of(code)
    if not (is_half(dtype) or (dtype.kind in "biuf" and dtype.type.__module__ == "numpy")):
        raise call.unsupported(f"the element type {TensorProto.DataType.Name(code).lower()}")
    return dtype


def integer_list(call: OpCall, name: str, operand: Tensor | None) -> list[int] | None:
    """Return integers that are an attribute in early opsets and an input in later ones, or None if omitted."""
    if operand is not None:
        return call.integers(operand)
    return None if call.get(name) is None else list(call[name])


def single_integer(call: OpCall, name: str, operand: Tensor) -> int:
    if operand.numel() != 1:
        raise ShapeError(f"{call.op_type} needs one number as {name}, but got shape {operand.shape}.")
    return call.integers(operand)[0]


def axis_within(call: OpCall, axis: int, rank: int) -> int:
    """Check an axis and make it non-negative. Unlike in PyTorch, a scalar has no valid axis."""
    if not -rank <= axis < rank:
        raise RangeError(f"{call.op_type} has the axis {axis}, which is out of range for {rank} dimensions.")
    return int(axis) % rank


def distinct_axes(call: OpCall, axes: Sequence[int], rank: int) -> list[int]:
    wrapped = [axis_within(call, axis, rank) for axis in axes]
    if len(set(wrapped)) < len(wrapped):
        raise ArgumentError(f"{call.op_type} names an axis twice in {list(axes)}.")
    return wrapped


def enum_attribute(call: OpCall, name: str, options: Sequence[str]) -> str:
    """Return a string attribute, which must be in `options`. In opsets that lack it, return the first option."""
    value = call.get(name, options[0])
    if value not in options:
        raise ArgumentError(f"{call.op_type}'s {name} must be one of {', '.join(options)}, but is {value!r}.")
    return value


def constant_number(x: Node) -> float | None:
    """Return the value of a constant with one element, or None. Such operands often allow a cheaper form."""
    while isinstance(x.op, Identity | Widen | Reshape):
        x = x.inputs[0]
    return filled_with(x) if is_one(x.size) else None
