"""Operators that pick elements by the values of another array. Indices may be floats, and get no gradient."""

from functools import partial
from typing import Literal

from gradkiln._dtypes import DType, float32
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.mxnet.dtypes import TypeName, storage_type
from gradkiln.frontends.mxnet.operators.conventions import (
    cast_scalar,
    normalize_axis,
    require_one_shape,
    require_one_type,
    reshaped,
)
from gradkiln.frontends.mxnet.registry import Attributes, Ints, operator
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, indexing as by_index
from gradkiln.ops.remainder import div_rem
from gradkiln.tensors import indexing
from gradkiln.tensors.creation import arange
from gradkiln.tensors.tensor import Tensor, apply


def _float_indices(name: str, attributes: Attributes, dtype: DType) -> dict[str, DType]:
    # Indices do not default to the data's type, since float16 holds integers exactly only up to 2,048.
    return {name: float32}


def _bounded_index(size: int, mode: str, index: Node) -> Node:
    if mode == "clip":
        return ew.clamp(index, 0, size - 1)
    return div_rem(index, size, down=True)[1] if mode == "wrap" else indexing.checked(index, size, wraps=True)


@operator("take", types=partial(_float_indices, "indices"))
def take(a: Tensor, indices: Tensor, *, axis: int = 0, mode: Literal["clip", "wrap", "raise"] = "clip") -> Tensor:
    """Return the slices along `axis` that `indices` selects. `mode` says how an index out of range is treated."""
    axis = normalize_axis(axis, a.ndim)
    return apply(lambda x, index: by_index.take(x, _bounded_index(x.shape[axis], mode, index), axis), a, indices.long())


@operator("pick", "choose_element_0index", types=partial(_float_indices, "index"))
def pick(
    data: Tensor, index: Tensor, *, axis: int = -1, keepdims: bool = False, mode: Literal["clip", "wrap"] = "clip"
) -> Tensor:
    """Pick an element from each row along `axis`. `index` is shaped like `data`, with that axis 1 or absent."""
    axis = normalize_axis(axis, data.ndim)
    before, after = data.shape[:axis], data.shape[axis + 1 :]
    if index.shape != ((*before, 1, *after) if index.ndim == data.ndim else before + after):
        raise ShapeError(f"pick on axis {axis} of {data.shape} needs an index of {before + after}, not {index.shape}.")
    positions = reshaped(index.long(), (*before, 1, *after))
    picked = apply(lambda x, i: by_index.gather(x, _bounded_index(x.shape[axis], mode, i), axis), data, positions)
    return picked if keepdims else reshaped(picked, before + after)


@operator("batch_take", types=partial(_float_indices, "indices"))
def batch_take(a: Tensor, indices: Tensor) -> Tensor:
    """Apply `pick` along the last axis."""
    return reshaped(pick(a, indices), indices.shape)


@operator("one_hot")
def one_hot(
    indices: Tensor, *, depth: int, on_value: float = 1.0, off_value: float = 0.0, dtype: TypeName = "float32"
) -> Tensor:
    """Add a last axis that holds `on_value` at each index. An index out of range leaves only `off_value`."""
    if depth < 1:
        raise ArgumentError(f"one_hot needs a depth of at least 1, but got {depth}.")
    hot, chosen = indices.long().unsqueeze(-1) == arange(depth), storage_type(dtype)
    on, off = (hot.new_full((), cast_scalar(chosen, value), dtype=chosen) for value in (on_value, off_value))
    return on.where(hot, off)


def _coordinates(name: str, indices: Tensor, shape: Ints) -> tuple[Tensor, ...]:
    if not 1 <= indices.shape[0] <= len(shape):
        raise ShapeError(f"{name} got indices of shape {indices.shape}, for more axes than {shape} has.")
    return indices.long().unbind()


@operator("gather_nd", types=partial(_float_indices, "indices"))
def gather_nd(data: Tensor, indices: Tensor) -> Tensor:
    """Return `data[indices[0], indices[1], ...]`."""
    coordinates = _coordinates("gather_nd", indices, data.shape)
    picked = apply(partial(indexing.pick, range(len(coordinates))), data, *coordinates)
    return reshaped(picked, picked.shape)


@operator("scatter_nd", types=partial(_float_indices, "indices"))
def scatter_nd(data: Tensor, indices: Tensor, *, shape: Ints) -> Tensor:
    """Return zeros of `shape`, with `data` at `[indices[0], indices[1], ...]`. Among duplicates, the last wins."""
    coordinates = _coordinates("scatter_nd", indices, shape)
    needed = indices.shape[1:] + shape[len(coordinates) :] or (1,)
    if data.shape != needed:
        raise ShapeError(f"scatter_nd into {shape} by {indices.shape} needs data of {needed}, but got {data.shape}.")
    return apply(partial(indexing.put, range(len(coordinates))), data.new_zeros(shape), data, *coordinates)


@operator("where")
def where(condition: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Take `x` where `condition` is not zero, and `y` elsewhere. A vector of conditions chooses along axis 0."""
    require_one_type("where", [x, y])
    require_one_shape("where", [x, y])
    if condition.shape != (x.shape if condition.ndim == x.ndim else x.shape[:1]):
        raise ShapeError(f"where needs a condition of shape {x.shape} or {x.shape[:1]}, but got {condition.shape}.")
    return x.where(reshaped(condition != 0, condition.shape + (1,) * (x.ndim - condition.ndim)), y)
