"""MXNet's conventions for types, axes and operands, which several families of operators share.

Operators that only move elements go through `apply` rather than a tensor's views, since MXNet's results never share
memory with their inputs.
"""

from collections.abc import Sequence

import numpy as np

from gradkiln._dtypes import DType
from gradkiln._errors import ArgumentError, DTypeError, RangeError, ShapeError
from gradkiln.ops.views import reshape
from gradkiln.tensors.tensor import Tensor, apply


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index."""
    if not -rank <= axis < rank:
        raise RangeError(f"axis {axis} is out of range for {rank} dimensions.")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    """Return `axes` as non-negative indices. Raise if one is repeated."""
    counted = [normalize_axis(axis, rank) for axis in axes]
    if len(set(counted)) < len(counted):
        raise ArgumentError(f"{tuple(axes)} names an axis twice.")
    return counted


def reshaped(data: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a reshaped copy. MXNet has no arrays without dimensions, so the empty shape stands for (1,)."""
    return apply(lambda x: reshape(x, shape or (1,)), data, widen=False)


def along(vector: Tensor, axis: int, rank: int) -> Tensor:
    """Return `vector` shaped to broadcast along one axis."""
    return vector.reshape([vector.shape[0] if each == axis else 1 for each in range(rank)])


def require_one_type(name: str, operands: Sequence[Tensor]) -> None:
    """Raise unless there are operands and they have one type, since MXNet never promotes."""
    if not operands:
        raise ArgumentError(f"{name} needs at least one input.")
    types = dict.fromkeys(str(x.dtype) for x in operands)
    if len(types) > 1:
        raise DTypeError(f"{name} needs inputs of one type, but got {' and '.join(types)}. Convert one with cast.")


def require_one_shape(name: str, operands: Sequence[Tensor], advice: str = "") -> None:
    """Raise unless the operands have one shape, since only the `broadcast_` operators broadcast."""
    if any(x.shape != operands[0].shape for x in operands):
        shapes = dict.fromkeys(str(x.shape) for x in operands)
        raise ShapeError(f"{name} needs inputs of one shape, but got {' and '.join(shapes)}.{advice}")


def cast_scalar(dtype: DType, number: float) -> float:
    """Return a numeric attribute as an array of `dtype` would hold it: truncated, if that is an integer type."""
    if dtype.kind not in "iub":
        return number
    if not np.isfinite(number):
        raise ArgumentError(f"an array of {dtype} cannot be combined with {number}.")
    return int(number)
