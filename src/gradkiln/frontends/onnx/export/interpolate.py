"""Exports `interpolate`. It becomes ONNX's Resize only if every runtime would pick the same pixels as the module.

Resize divides by a scale where PyTorch multiplies by a step, so the two differ for an output that falls on the border
between two inputs. The other cases keep the module's own operators, which are written with Gather.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradkiln._dtypes import Shape, float32
from gradkiln.frontends.onnx.export.onnx_ops import onnx_op, size_vector
from gradkiln.ops.resizing import nearest_positions
from gradkiln.sizes.dims import is_dynamic, same
from gradkiln.tensors.tensor import Tensor, as_tensor

# A factor that is a multiple of the inverse of this has so few bits that float32 multiplies a length by it exactly.
_MAX_FACTOR_DENOMINATOR = 16


def interpolate(
    original: Callable[..., Tensor],
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Trace `F.interpolate`."""
    x, y = as_tensor(input), original(input, size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    if mode == "area" or antialias or y.dtype != float32 or not y.numel():
        return y
    olds, sizes, factors = x.shape[2:], y.shape[2:], None
    if scale_factor is not None and not recompute_scale_factor and not align_corners:
        given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * len(olds)
        if is_dynamic(*given):
            return y
        factors = list(map(float, given))
    if mode.startswith("nearest"):
        repeats = _repeats(olds, sizes, factors, centred=mode != "nearest")
        attributes = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
        return y if repeats is None else _resize(x, y, repeats, attributes)
    if factors and not all(map(_scales_alike, olds, sizes, factors)):
        return y
    coords = "align_corners" if align_corners else "half_pixel"
    attributes = {"mode": "cubic" if mode == "bicubic" else "linear", "coordinate_transformation_mode": coords}
    return _resize(x, y, factors, attributes)


def _resize(x: Tensor, y: Tensor, factors: Sequence[float] | None, attributes: dict[str, str]) -> Tensor:
    operands = [None, size_vector(y.shape)] if factors is None else [np.array([1, 1, *factors], float32)]
    return onnx_op("Resize", [x, None, *operands], [(y.shape, y.dtype)], **attributes)[0]


def _scales_alike(old: int, new: int, factor: float) -> bool:
    """Return whether Resize, given this factor, surely gives an axis the same length and the same samples.

    ONNX holds the factor in float32, and a runtime may multiply in either precision. That can change a length. And if
    an axis keeps its length although its factor is not 1, the module and the runtime may disagree on whether to copy.
    """
    if is_dynamic(old, new):  # A factor of 1.5 or more keeps only a length of 1, whose samples are all alike.
        return (factor * _MAX_FACTOR_DENOMINATOR).is_integer() and not 1 < factor < 1.5
    lengths = {math.floor(old * float(np.float32(factor))), math.floor(np.float32(old) * np.float32(factor))}
    return lengths == {new} and (old != new or factor == 1)


def _repeats(olds: Shape, sizes: Shape, factors: Sequence[float] | None, *, centred: bool) -> list[int] | None:
    """Return how often nearest-neighbour resizing repeats each pixel along each axis, if that is all that it does."""
    repeats = [new // old for old, new in zip(olds, sizes, strict=True)]
    if is_dynamic(*repeats) or not all(same(n * old, new) for n, old, new in zip(repeats, olds, sizes, strict=True)):
        return None
    if is_dynamic(*olds):  # Only the step of a power of two is free of rounding errors at every position.
        is_exact = all(n.bit_count() == 1 for n in repeats) and factors in (None, repeats)
    else:
        tables = nearest_positions(olds, sizes, factors or [None] * len(olds), float32, centred=centred)
        expected = (np.arange(old).repeat(n) for old, n in zip(olds, repeats, strict=True))
        is_exact = all(np.array_equal(np.asarray(a.array()), b) for a, b in zip(tables, expected, strict=True))
    return repeats if is_exact else None
