"""Checks and conversions of arguments that several layers share."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeAlias

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.ops.views import reshape
from gradkiln.ops.window import Padding, axis_names
from gradkiln.sizes.dims import is_one
from gradkiln.tensors.functions import require
from gradkiln.tensors.host import is_array
from gradkiln.tensors.shapes import whole_numbers
from gradkiln.tensors.tensor import Tensor, TensorLike, as_tensor

PerAxis: TypeAlias = int | Sequence[int]


def as_operand(value: TensorLike) -> TensorLike:
    """Convert a value to a tensor, unless it is an array: `apply` gives an array the other operands' float type."""
    return value if is_array(value) else as_tensor(value)


def per_axis(name: str, value: PerAxis, axes: int) -> tuple[int, ...]:
    numbers = whole_numbers(name, [value])
    if len(numbers) not in (1, axes):
        raise ArgumentError(f"{name} takes one number or {axes}, but got {value}.")
    return numbers * (axes // len(numbers))


def paddings(padding: PerAxis | str, axes: int) -> tuple[Padding, ...]:
    """Return the padding of each axis, given numbers, "same" or "valid"."""
    if not isinstance(padding, str):
        return per_axis("padding", padding, axes)
    if padding not in ("same", "valid"):
        raise ArgumentError(f'padding must be numbers, "same" or "valid", but is {padding!r}.')
    each: Padding = "same" if padding == "same" else 0
    return (each,) * axes


def require_spatial_rank(name: str, shape: Shape, axes: int) -> None:
    """Raise unless the shape has channels and `axes` spatial dimensions, with or without a batch before them."""
    if len(shape) - axes not in (1, 2):
        raise ShapeError(f"{name} expects {axes + 1} or {axes + 2} dimensions, but got {shape}.")


def with_batch(name: str, x: Node, axes: int, function: Callable[[Node], Node]) -> Node:
    """Apply `function`, which needs (batch, channels, *sizes), to an input that may have no batch dimension."""
    if len(x.shape) not in (axes + 1, axes + 2):
        sizes = axis_names(axes)
        raise ShapeError(f"{name} expects (batch, channels, {sizes}), with or without the batch, but got {x.shape}.")
    if len(x.shape) == axes + 2:
        return function(x)
    result = function(reshape(x, (1, *x.shape)))
    return reshape(result, result.shape[1:])


def per_channel(name: str, what: str, vector: Node, x: Node) -> Node:
    """Reshape a vector so that it broadcasts along the channels of `x`."""
    if vector.shape != x.shape[1:2]:
        raise ShapeError(f"{name} has a {what} of shape {vector.shape}, but {x.shape} has {x.shape[1]} channels.")
    return reshape(vector, (1, vector.size) + (1,) * (len(x.shape) - 2))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    sizes = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(is_one(size) or size in (full, 1) for size, full in sizes)


def require_flags(**flags: Any) -> None:
    for name, value in flags.items():
        if not isinstance(value, bool):
            raise DTypeError(f"{name} must be True or False, but is {value!r}.")


def require_fraction(name: str, value: Any) -> None:
    if isinstance(value, Tensor):
        require((value >= 0) & (value <= 1), f"{name} must lie between 0 and 1.")
    if isinstance(value, Real) and not 0 <= float(value) <= 1:
        raise ArgumentError(f"{name} must lie between 0 and 1, but is {value}.")


def maybe_inplace(input: TensorLike, result: Tensor, inplace: bool) -> Tensor:
    """Return `result` or, if `inplace`, write it to `input` and return that."""
    if not inplace:
        return result
    if not isinstance(input, Tensor):
        raise ArgumentError(f"inplace=True needs a gk.Tensor to write to, but got a {type(input).__name__}.")
    return input.copy_(result)
