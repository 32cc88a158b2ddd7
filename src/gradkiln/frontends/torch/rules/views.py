"""Views, copies and conversions. PyTorch itself decides whether `reshape` or `contiguous` is a view or a copy."""

import math
from collections.abc import Sequence
from typing import Any

from gradkiln.frontends.torch.layouts import ResultSpec
from gradkiln.frontends.torch.registry import rule
from gradkiln.frontends.torch.rules.operands import in_place_of
from gradkiln.frontends.torch.sizes.views import slice_of
from gradkiln.ops.bits import reinterpret
from gradkiln.sizes.dims import same
from gradkiln.tensors import functions
from gradkiln.tensors.tensor import Tensor


@rule("view.default _unsafe_view _reshape_alias squeeze unsqueeze alias prims::view_of")
def _reshape(x: Tensor, *sizes: Any, result: ResultSpec) -> Tensor:
    return x.view(result.shape)


@rule("view.dtype")
def _view_as_type(x: Tensor, dtype: Any) -> Any:
    if dtype.itemsize != x.dtype.itemsize or dtype.itemsize < 4:
        return NotImplemented
    return x._alias(lambda node: reinterpret(node, dtype), lambda old, new: reinterpret(new, old.dtype))


@rule("expand")
def _expand(x: Tensor, size: Sequence[int], *, implicit: bool, result: ResultSpec) -> Tensor:
    return x.view(result.shape) if same(math.prod(result.shape), x.numel()) else x.expand(result.shape)


@rule("prims::broadcast_in_dim")
def _broadcast_in_dim(x: Tensor, shape: Sequence[int], dims: Sequence[int]) -> Tensor:
    sizes = dict(zip(dims, x.shape, strict=True))
    return x.view([sizes.get(axis, 1) for axis in range(len(shape))]).expand(shape)


@rule("slice.Tensor")
def _slice(x: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    return x._along(dim, slice_of(start, end, step))


@rule("slice_scatter")
def _slice_scatter(x: Tensor, source: Tensor, dim: int, start: int | None, end: int | None, step: int) -> Tensor:
    result = x.clone()
    _slice(result, dim, start, end, step).copy_(source)
    return result


@rule("select_scatter")
def _select_scatter(x: Tensor, source: Tensor, dim: int, index: int) -> Tensor:
    result = x.clone()
    result.select(dim, index).copy_(source)
    return result


@rule("diagonal_scatter")
def _diagonal_scatter(x: Tensor, source: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    result = x.clone()
    result.diagonal(offset, dim1, dim2).copy_(source)
    return result


@rule("split.Tensor split_with_sizes unsafe_split.Tensor unsafe_split_with_sizes")
def _split(x: Tensor, sizes: Any, dim: int, *, result: Sequence[ResultSpec]) -> Sequence[Tensor]:
    return x.split([part.shape[dim] for part in result], dim)


rule("detach")(Tensor.detach)
rule("permute")(lambda x, dims: x.permute(dims))
rule("transpose.int")(Tensor.transpose)
rule("t")(Tensor.t)
rule("select.int")(Tensor.select)
rule("diagonal.default")(Tensor.diagonal)
rule("unfold")(Tensor.unfold)
rule("unbind.int")(Tensor.unbind)

rule("clone")(Tensor.clone)
rule("_to_copy")(lambda x, *, dtype: x)
rule("prims::convert_element_type")(lambda x, dtype: x)
rule("cat.default")(functions.cat)
rule("stack")(functions.stack)
rule("flip")(lambda x, dims: x.flip(dims))
rule("roll")(lambda x, shifts, dims: x.roll(shifts, dims or None))
rule("repeat")(lambda x, repeats: x.repeat(repeats))


@rule("copy")
def _copy(x: Tensor, source: Any, non_blocking: bool) -> Tensor:
    return in_place_of(x, x.new_zeros(x.shape).copy_(source))


@rule("resize.default")
def _resize(x: Tensor, size: Sequence[int]) -> Tensor:
    kept = min(x.numel(), math.prod(size))
    return functions.cat([x.flatten()[:kept], x.new_zeros(math.prod(size) - kept)]).view(size)
