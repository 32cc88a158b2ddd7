"""Parses shape and dimension arguments as PyTorch does, and draws random tensors of a shape."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np

from gradkiln._dtypes import DType, Shape, arithmetic_type, float16, is_half
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln._limits import require_possible
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, random
from gradkiln.ops.transcendental import floor
from gradkiln.ops.views import wrap_axis
from gradkiln.sizes.dims import as_dim
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.context import active
from gradkiln.tensors.host import as_dtype

Dims: TypeAlias = int | Sequence[int] | None
R = TypeVar("R")

_NUMPYS_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}


def with_numpy_keywords(function: Callable[..., R]) -> Callable[..., R]:
    """Make `function` accept `axis` for `dim` and `keepdims` for `keepdim`, as PyTorch does."""

    @functools.wraps(function)
    def either(*args: Any, **kwargs: Any) -> R:
        return function(*args, **{_NUMPYS_KEYWORDS.get(name, name): x for name, x in kwargs.items()})

    return either


def _is_several(value: Any) -> bool:
    return isinstance(value, Sequence) or (isinstance(value, np.ndarray) and value.ndim == 1)


def whole_numbers(name: str, given: Sequence[Any]) -> tuple[int, ...]:
    """Return the integers of a call like `f(2, 3)` or `f((2, 3))`."""
    numbers = given[0] if len(given) == 1 and _is_several(given[0]) else given
    try:
        return tuple(map(as_dim, numbers))
    except TypeError:
        raise DTypeError(f"{name} takes integers, but got {tuple(numbers)}.") from None


def flattened(shape: Shape, start: int, end: int) -> Shape:
    start, end = wrap_axis(start, len(shape)), wrap_axis(end, len(shape))
    if start > end:
        raise ArgumentError(f"flatten cannot start at dim {start}, which is after its end, dim {end}.")
    return (*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])


def split_lengths(size: int, length: int) -> tuple[int, ...]:
    """Cut `size` into parts of `length` and a last one. For run-time sizes, only the number of parts is guarded."""
    full = max(traced_value(size) - 1, 0) // traced_value(length)
    last = size - full * length
    holds = (not full or last > 0) and last <= length
    assert holds
    return *[length] * full, last


def axes_of(dim: Dims, rank: int) -> list[int]:
    axes = [wrap_axis(axis, rank) for axis in whole_numbers("dim", [dim])] if dim is not None else []
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"dim names a dimension twice: {dim}.")
    return [axis for axis in axes if axis < rank] or list(range(rank))


def require_float(name: str, x: Node) -> Node:
    if x.dtype.kind != "f":
        raise DTypeError(f"{name} needs a float tensor, but got {x.dtype}. Convert it with .float().")
    return x


def uniform(shape: Shape, dtype: DType) -> Node:
    """Return uniform draws. For half precision they are float32, truncated so that rounding never gives 1."""
    draws = require_float("a random draw", active().uniform(shape, arithmetic_type(dtype)))
    levels = 2**11 if dtype == float16 else 2**8  # The significands of float16 and bfloat16 have 11 and 8 bits.
    return ew.div(floor(ew.mul(draws, levels)), levels) if is_half(dtype) else draws


def normal(shape: Shape, dtype: DType) -> Node:
    return random.normal(*(uniform(shape, arithmetic_type(dtype)) for _ in range(2)))


def new(name: str, size: Sequence[Any], dtype: Any, default: DType) -> tuple[Shape, DType]:
    """Return the checked shape and type of a tensor that is to be made."""
    shape = whole_numbers(name, size)
    if any(size < 0 for size in shape):
        raise ShapeError(f"{name} cannot make a tensor of shape {shape}.")
    require_possible(shape)
    return shape, default if dtype is None else as_dtype(dtype)
