"""Reading and writing at indices."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from gradkiln._dtypes import boolean, uint8
from gradkiln._errors import ShapeError
from gradkiln.frontends.torch.concrete import SHAPE, concrete, is_constant
from gradkiln.frontends.torch.registry import rule
from gradkiln.frontends.torch.rules.operands import independent_of
from gradkiln.nn import functional as F
from gradkiln.ops.promotion import common_shape
from gradkiln.ops.views import overwrite
from gradkiln.tensors import creation, functions, indexing
from gradkiln.tensors.methods import rearrange
from gradkiln.tensors.tensor import Tensor, apply

rule("index_select")(Tensor.index_select)
rule("scatter.value")(Tensor.scatter)
rule("scatter_add")(Tensor.scatter_add)
rule("index_add")(Tensor.index_add)
rule("index_fill")(Tensor.index_fill)
rule("masked_scatter")(Tensor.masked_scatter)
rule("scatter_reduce.two")(Tensor.scatter_reduce)
rule("take")(lambda x, index: x.flatten()[index])
rule("searchsorted")(functions.searchsorted)
rule("bucketize")(functions.bucketize)
rule("isin")(functions.isin)
rule("tril")(Tensor.tril)
rule("triu")(Tensor.triu)


@rule("gather")
def _gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool) -> Tensor:
    return x.gather(dim, index) if index.numel() else independent_of(x.new_zeros(index.shape), x)


def _with_gradient_of(added: Tensor, written: Tensor) -> Tensor:
    """Return `written`, differentiated like `added`. In PyTorch, even an overwritten value gets a gradient."""
    return apply(overwrite, added, written, widen=False)


@rule("scatter.src")
def _scatter(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    result = x.scatter(dim, index, source)
    if not source.requires_grad:
        return result
    return _with_gradient_of(x.scatter(dim, index, 0).scatter_add(dim, index, source), result)


@rule("index_copy")
def _index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    result = x.index_copy(dim, index, source)
    if not source.requires_grad:
        return result
    added = apply(partial(rearrange.slices_written, dim, rearrange.adding), x.index_fill(dim, index, 0), index, source)
    return _with_gradient_of(added, result)


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (boolean, uint8)


def _key(indices: Sequence[Tensor | None], count: int = 1) -> tuple[Any, ...]:
    """Return the key for our indexing. A mask's value must be known, unless something else says how many it picks."""
    if not any(map(_is_mask, indices)):
        return tuple(slice(None) if index is None else index for index in indices)
    counts = [count, *(x.shape[-1] for x in indices if x is not None and x.shape and not _is_mask(x))]
    count, key = next((each for each in counts if each != 1), 1), list[Any]()
    for index in indices:
        if index is None or not _is_mask(index):
            key.append(slice(None) if index is None else index)
        elif count == 1 or is_constant(index):
            key.append(concrete(index, SHAPE).astype(boolean))
        else:
            problem = f"a mask must pick {count} elements, to match the values or the other indices."
            functions.require(index.count_nonzero() == count, problem)
            key += _nonzero_static(index, size=count, fill_value=0).unbind(1)
    return tuple(key)


@rule("index.Tensor _unsafe_index.Tensor", uses_meta=False)
def _index(x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    _require_fitting_masks(x, indices)
    return x[_key(indices)]


def _require_fitting_masks(x: Tensor, indices: Sequence[Tensor | None]) -> None:
    axis = 0
    for index in indices:
        if index is not None and _is_mask(index) and index.shape != x.shape[axis : axis + index.ndim]:
            raise ShapeError(f"a mask of shape {index.shape} does not fit {x.shape} at dim {axis}.")
        axis += _width(index)


def _width(index: Tensor | None) -> int:
    """Return the number of dimensions that an index stands for."""
    return index.ndim if index is not None and _is_mask(index) else 1


@rule("index_put _unsafe_index_put", uses_meta=False)
def _index_put(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool) -> Tensor:
    _require_fitting_masks(x, indices)
    given = {place: index for place, index in enumerate(indices) if index is not None}
    first, last, result = min(given), max(given), x.clone()
    # These many dimensions of the values come after those that the indices make.
    trailing = x.ndim - sum(map(_width, given.values())) - (first if last - first < len(given) else 0)
    count = values.shape[-trailing - 1] if values.ndim > trailing else 1
    if len(given) == 1 and _is_mask(given[first]) and count == 1:
        result = x.new_zeros(x.shape) if accumulate else result
        result[(*[slice(None)] * first, given[first].to(boolean))] = values
        return x + result if accumulate else result
    key = _key(indices, count)
    if accumulate:
        return _added_at(x, key, values)
    result[key] = values
    if not values.requires_grad or any(map(_is_mask, indices)):  # A mask picks no element twice.
        return result
    cleared = x.clone()
    cleared[key] = 0
    return _with_gradient_of(_added_at(cleared, key, values), result)


def _added_at(x: Tensor, key: tuple[Any, ...], values: Tensor) -> Tensor:
    arrays = indexing.parse(key, x.shape).arrays
    return apply(partial(indexing.put, list(arrays), add=True), x, values, *arrays.values())


@rule("masked_select", uses_meta=False)
def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    shape = common_shape("masked_select", [x.shape, mask.shape]) or (1,)
    return x.expand(shape)[_key([mask.expand(shape)])]


@rule("scatter.reduce scatter.value_reduce")
def _scatter_by(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str) -> Tensor:
    return x.scatter_reduce(dim, index, source, "sum" if reduce == "add" else "prod")


@rule("index_reduce")
def _index_reduce(x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool) -> Tensor:
    return apply(partial(rearrange.slices_written, dim, rearrange.reducing(reduce, include_self)), x, index, source)


@rule("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return _index_put(x.flatten(), [index.flatten()], source.flatten(), accumulate).view(x.shape)


@rule("nonzero_static")
def _nonzero_static(x: Tensor, *, size: int, fill_value: int) -> Tensor:
    if not (x.numel() and x.ndim):
        return creation.full((size, x.ndim), fill_value)
    places = functions.searchsorted((x != 0).flatten().cumsum(0), creation.arange(size), right=True)
    columns = [places // math.prod(x.shape[axis + 1 :]) % length for axis, length in enumerate(x.shape)]
    return functions.stack(columns, 1).masked_fill(places.unsqueeze(1) == x.numel(), fill_value)


@rule("repeat_interleave.Tensor", uses_meta=False)
def _repeated_positions(counts: Tensor, *, output_size: int | None) -> Any:
    if output_size is None or counts.ndim != 1:
        return NotImplemented
    problem = "repeat_interleave needs counts that are not negative, and whose sum is output_size."
    functions.require((counts >= 0).all() & (counts.sum() == output_size), problem)
    return functions.searchsorted(counts.cumsum(0), creation.arange(output_size), right=True).to(counts.dtype)


@rule("embedding")
def _embedding(weight: Tensor, indices: Tensor, padding_idx: int, scale_grad_by_freq: bool, sparse: bool) -> Tensor:
    return F.embedding(indices, weight, None if padding_idx < 0 else padding_idx, None, 2.0, scale_grad_by_freq)


@rule("embedding_renorm_", uses_meta=False)
def _embedding_renorm(weight: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    F.embedding(indices, weight, max_norm=max_norm, norm_type=norm_type)
    return weight


@rule("one_hot", uses_meta=False)
def _one_hot(x: Tensor, num_classes: int) -> Tensor:
    return F.one_hot(x, int(concrete(x.amax(), SHAPE)) + 1 if num_classes < 0 else num_classes)
