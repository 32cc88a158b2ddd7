"""Exports `interpolate`. It becomes ONNX's Resize only if every runtime would pick the same pixels as the module.

Resize divides by a scale where PyTorch multiplies by a step, so the two differ for an output that falls on the border
between two inputs. The other cases are written as Gather.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln._dtypes import Shape, float32, float64, int64
from gradkiln.frontends.onnx.export.onnx_ops import onnx_op
from gradkiln.ops.indexing import take
from gradkiln.ops.resizing import MAX_SMALL_IMAGE_SIDES, nearest_positions
from gradkiln.tensors.creation import arange, full
from gradkiln.tensors.functions import stack, where
from gradkiln.tensors.tensor import Tensor, apply, as_tensor

# An integer factor is assumed to repeat pixels exactly at every length if it does so at this one. Rounding errors
# grow with the position, so the length exceeds that of usual images.
_TEST_LENGTH = 1 << 14


def interpolate(
    sizes_vary: bool,
    original: Callable[..., Tensor],
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Trace `F.interpolate`. With `sizes_vary`, the spatial axes may be dynamic, so any size must work."""
    x, y = as_tensor(input), original(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if mode == "area" or antialias or y.dtype != float32 or not y.numel():
        return y
    by_factors = scale_factor is not None and not recompute_scale_factor and not align_corners
    factors = np.broadcast_to(scale_factor, x.ndim - 2).astype(float).tolist() if by_factors else None
    if mode.startswith("nearest"):
        return _nearest(x, y, factors, mode != "nearest", sizes_vary)
    coords = "align_corners" if align_corners else "half_pixel"
    attributes = {"mode": "cubic" if mode == "bicubic" else "linear", "coordinate_transformation_mode": coords}
    if factors is None:
        return _resize(x, y, None, attributes)
    axes = list(zip(x.shape[2:], y.shape[2:], factors, strict=True))
    # ONNX holds the factors in float32, and a runtime may multiply in either precision. That can change a size.
    for old, new, factor in axes:
        if {math.floor(old * float(np.float32(factor))), math.floor(np.float32(old) * np.float32(factor))} != {new}:
            return y
    # An axis may keep its length although its factor is not 1. Linear modes then copy it, but bicubic resamples it.
    if not sizes_vary and any(old == new and factor != 1 for old, new, factor in axes):
        return y
    # A factor below 1.5 leaves some lengths above 1 unchanged, so the file must test for that at run time.
    if sizes_vary and mode != "bicubic" and any(1 < factor < 1.5 for factor in factors):
        scales = [where(_size(new) == _size(old), 1, full((), factor)) for old, new, factor in axes]
        return _resize(x, y, stack([full((), 1.0), full((), 1.0), *scales]), attributes)
    return _resize(x, y, np.array([1, 1, *factors], float32), attributes)


def _resize(x: Tensor, y: Tensor, scales: Any, attributes: dict[str, str]) -> Tensor:
    operands = [x, None, None, np.array(y.shape, int64)] if scales is None else [x, None, scales]
    return onnx_op("Resize", operands, [(y.shape, y.dtype)], **attributes)[0]


def _nearest(x: Tensor, y: Tensor, factors: Sequence[float] | None, centred: bool, sizes_vary: bool) -> Tensor:
    olds, sizes = x.shape[2:], y.shape[2:]
    repeating = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    if not sizes_vary:
        if not _only_repeats(olds, sizes, factors, centred):
            return y
        return _resize(x, y, np.array([1, 1, *np.divide(sizes, olds)], float32), repeating)
    if factors and all(
        f.is_integer() and _only_repeats((_TEST_LENGTH,), (_TEST_LENGTH * int(f),), [f], centred) for f in factors
    ):
        return _resize(x, y, np.array([1, 1, *factors], float32), repeating)
    for axis, positions in enumerate(_traced_positions(olds, sizes, factors, centred), 2):
        x = apply(lambda x, positions, axis=axis: take(x, positions, axis), x, positions)
    return x


def _only_repeats(olds: Shape, sizes: Shape, factors: Sequence[float] | None, centred: bool) -> bool:
    """Return whether nearest-neighbour resizing repeats every pixel the same number of times."""
    tables = nearest_positions(olds, sizes, factors or [None] * len(olds), float32, centred=centred)
    found = [np.asarray(table.array()) for table in tables]
    return all(np.array_equal(x, np.arange(old).repeat(len(x) // old)) for old, x in zip(olds, found, strict=True))


def _size(size: int) -> Tensor:
    """Return a size as a tensor, so that the file recomputes it from the dynamic axes."""
    return full((), size, dtype=int64)


def _traced_positions(olds: Shape, sizes: Shape, factors: Sequence[float] | None, centred: bool) -> list[Tensor]:
    """Trace the arithmetic of `nearest_positions`, so that the file runs it on the actual sizes."""
    is_small = _size(sizes[0]) + _size(sizes[1]) <= MAX_SMALL_IMAGE_SIDES if len(sizes) == 2 else full((), False)
    positions = []
    for axis, (old, size) in enumerate(zip(map(_size, olds), map(_size, sizes), strict=True)):
        step = old.float() / size.float()
        if factors is not None:
            given = full((), 1 / factors[axis], dtype=float32)
            step = given if centred else where(is_small & ((size == old) | (size == 2 * old)), step, given)
        outputs = arange(sizes[axis]).float() + 0.5 * centred
        places = outputs * step
        if centred:
            shifted = (outputs.to(float64) * step.to(float64) - 0.5).float().clamp(min=0) + 0.5
            places = where(is_small, places, shifted)
        positions.append(places.long().minimum(old - 1))
    return positions
