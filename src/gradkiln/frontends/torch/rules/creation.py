"""Operators that make a tensor. One that PyTorch leaves uninitialised holds zeros."""

from typing import Any

import torch

from gradkiln._dtypes import DType, float64, is_float
from gradkiln.frontends.torch.layouts import ResultSpec
from gradkiln.frontends.torch.registry import rule
from gradkiln.frontends.torch.rules.operands import in_place_of
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors import creation
from gradkiln.tensors.tensor import Tensor, apply
from gradkiln.tensors.torch_memory import our_dtype


def _filled(value: Any, result: ResultSpec) -> Tensor:
    return creation.zeros(result.shape, dtype=result.dtype).copy_(value)


@rule("zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided empty_permuted")
def _zeros(*args: Any, result: ResultSpec, **options: Any) -> Tensor:
    return _filled(0, result)


@rule("ones ones_like new_ones")
def _ones(*args: Any, result: ResultSpec, **options: Any) -> Tensor:
    return _filled(1, result)


@rule("full full_like new_full scalar_tensor")
def _full(*args: Any, result: ResultSpec, **options: Any) -> Tensor:
    return _filled(args[-1], result)


@rule("fill zero")
def _fill(x: Tensor, value: Any = 0, *, result: ResultSpec) -> Tensor:
    return in_place_of(x, _filled(value, result))


@rule("arange")
def _arange(*bounds: Any, result: ResultSpec, **options: Any) -> Tensor:
    start, step = bounds[0] if len(bounds) > 1 else 0, bounds[2] if len(bounds) > 2 else 1
    if not is_float(result.dtype):
        start, step = (x if is_dynamic(x) and isinstance(x, int) else int(x) for x in (start, step))
        return apply(lambda: ew.add(ew.mul(iota(result.shape, 0), step), start))
    return apply(lambda: ew.add(ew.mul(ew.cast(iota(result.shape, 0), float64), step), start))


def _evenly_spaced(start: Any, end: Any, steps: int, dtype: DType) -> Tensor:
    """Return the points in float64. Each half is counted from its own end, so that both ends are exact."""
    first, last = (creation.zeros((), dtype=float64).copy_(x).detach() for x in (start, end))
    first, last = (x.to(dtype).double() for x in (first, last))
    places, step = creation.arange(steps), (last - first) / max(steps - 1, 1)
    return (first + step * places).where(places < max(steps // 2, 1), last - step * (steps - 1 - places))


# PyTorch's meta kernels of these are decompositions, which import its test suite if an end is a tensor.
@rule("linspace", uses_meta=False)
def _linspace(start: Any, end: Any, steps: int, *, dtype: DType | None) -> Tensor:
    dtype = our_dtype(torch.get_default_dtype()) if dtype is None else dtype
    return _evenly_spaced(start, end, steps, dtype).to(dtype)


@rule("logspace", uses_meta=False)
def _logspace(start: Any, end: Any, steps: int, base: float, *, dtype: DType | None) -> Tensor:
    dtype = our_dtype(torch.get_default_dtype()) if dtype is None else dtype
    return (base ** _evenly_spaced(start, end, steps, dtype)).to(dtype)
