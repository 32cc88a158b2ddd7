"""Operators that make arrays from attributes, or from an input's shape alone.

Their attribute `ctx` is ignored, because a result's device is decided when the graph is bound.
"""

import math

from gradkiln._dtypes import DType, int64
from gradkiln._errors import ArgumentError
from gradkiln.frontends.mxnet.dtypes import TypeName, storage_type
from gradkiln.frontends.mxnet.operators.conventions import cast_scalar, normalize_axis, reshaped
from gradkiln.frontends.mxnet.registry import Attributes, Ints, operator
from gradkiln.ops.concatenation import concatenate
from gradkiln.ops.constants import fill
from gradkiln.tensors import creation
from gradkiln.tensors.tensor import Tensor, apply


@operator("_zeros", hints=["ctx"])
def zeros(*, shape: Ints = (), dtype: TypeName | None = "float32") -> Tensor:
    """Return zeros. In a graph, a size of 0 is inferred from the operators that read the result."""
    return full(shape=shape, dtype=dtype, value=0)


@operator("_ones", hints=["ctx"])
def ones(*, shape: Ints = (), dtype: TypeName | None = "float32") -> Tensor:
    """Return ones."""
    return full(shape=shape, dtype=dtype, value=1)


@operator("_full", hints=["ctx"])
def full(*, shape: Ints = (), dtype: TypeName | None = "float32", value: float) -> Tensor:
    """Return an array filled with `value`."""
    return creation.full(shape or (1,), cast_scalar(storage_type(dtype), value), dtype=storage_type(dtype))


@operator("zeros_like", same_shape=True)
def zeros_like(data: Tensor) -> Tensor:
    """Return zeros in the shape and type of `data`."""
    return creation.zeros_like(data)


@operator("ones_like", same_shape=True)
def ones_like(data: Tensor) -> Tensor:
    """Return ones in the shape and type of `data`."""
    return creation.ones_like(data)


@operator("_eye", hints=["ctx"])
def eye(*, N: int, M: int = 0, k: int = 0, dtype: TypeName | None = "float32") -> Tensor:
    """Return `N` rows and `M` columns (0 means `N`), with ones `k` places to the right of the diagonal."""
    return (creation.arange(M or N) - creation.arange(N).unsqueeze(1) == k).to(storage_type(dtype))


def _progression(count: int, start: float, step: float, repeat: int, dtype: DType) -> Tensor:
    if repeat < 1:
        raise ArgumentError(f"repeat must be at least 1, but is {repeat}.")
    steps = creation.arange(count) // repeat if repeat > 1 else creation.arange(count)
    steps = steps if dtype.kind in "iub" else steps.double()
    return (steps * cast_scalar(dtype, step) + cast_scalar(dtype, start)).to(dtype)


def _open_range(attributes: Attributes) -> str | None:
    if attributes.infer_range and attributes.stop is None:
        return "cannot infer its length, as infer_range asks: give a stop, or use arange_like"
    return None


@operator("_arange", hints=["ctx"], validate=_open_range)
def arange(
    *,
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool = False,
    dtype: TypeName | None = "float32",
) -> Tensor:
    """Return the numbers from `start` up to but excluding `stop`, or from 0 up to `start` if there is no `stop`.

    Each number appears `repeat` times in a row. The length cannot be left to `infer_range`.
    """
    if stop is None:
        start, stop = 0, start
    if step == 0 or not 0 <= (stop - start) / step < math.inf:
        raise ArgumentError(f"arange cannot get from {start} to {stop} in steps of {step}.")
    return _progression(math.ceil((stop - start) / step) * repeat, start, step, repeat, storage_type(dtype))


@operator("_contrib_arange_like", hints=["ctx"])
def arange_like(
    data: Tensor, *, start: float = 0.0, step: float = 1.0, repeat: int = 1, axis: int | None = None
) -> Tensor:
    """Return evenly spaced numbers in the type of `data`, and in its shape or the length of one axis."""
    shape = data.shape if axis is None else (data.shape[normalize_axis(axis, data.ndim)],)
    return reshaped(_progression(math.prod(shape), start, step, repeat, data.dtype), shape)


@operator("_linspace", hints=["ctx"])
def linspace(
    *, start: float, stop: float, num: int, endpoint: bool = True, dtype: TypeName | None = "float32"
) -> Tensor:
    """Return `num` evenly spaced numbers from `start` to `stop`, which is the last of them if `endpoint`."""
    return (creation.arange(num).double() * (stop - start) / max(num - endpoint, 1) + start).to(storage_type(dtype))


@operator("shape_array")
def shape_array(data: Tensor) -> Tensor:
    """Return the shape, as int64."""
    return apply(lambda: concatenate([fill(size, (1,), int64) for size in data.shape] or [fill(0, (0,), int64)], 0))


@operator("size_array")
def size_array(data: Tensor) -> Tensor:
    """Return the number of elements, as int64."""
    return apply(lambda: fill(data.numel(), (1,), int64))
