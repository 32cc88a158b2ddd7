"""Functions that resize images: `interpolate` and pixel shuffling."""

import math
from collections.abc import Sequence

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.jit.layers import replaceable
from gradkiln.nn.functional.arguments import PerAxis, per_axis
from gradkiln.ops.adaptive_pooling import adaptive_average_pool
from gradkiln.ops.resizing import FILTERS, filtered, interpolated, nearest
from gradkiln.ops.views import permute, reshape
from gradkiln.ops.window import axis_names
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.shapes import require_float, whole_numbers
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# The modes that interpolate between neighbours, each with the number of dimensions that it resizes.
_MODE_AXES = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
_MODES = ("nearest", "nearest-exact", "area", *_MODE_AXES)


def _check_mode(mode: str, align_corners: bool | None, shape: Shape) -> None:
    if mode not in _MODES:
        raise ArgumentError(f"interpolate has the modes {', '.join(map(repr, _MODES))}, but got {mode!r}.")
    if mode not in _MODE_AXES and align_corners is not None:
        raise ArgumentError(f"align_corners has no meaning in the mode {mode!r}.")
    if mode in _MODE_AXES and len(shape) != _MODE_AXES[mode] + 2:
        raise ShapeError(f"the mode {mode!r} expects (batch, channels, {axis_names(_MODE_AXES[mode])}), not {shape}.")
    if len(shape) < 3:
        raise ShapeError(f"interpolate expects (batch, channels, length, ...), but got {shape}.")


def _factors(scale_factor: float | Sequence[float], axes: int) -> list[float]:
    if isinstance(scale_factor, Tensor):
        raise ArgumentError(
            "scale_factor decides a shape, so it cannot be a tensor or a float argument of a compiled function. "
            "Use a constant, or pass size instead."
        )
    given = scale_factor if isinstance(scale_factor, Sequence) else [scale_factor] * axes
    factors = [factor if is_dynamic(factor) else float(factor) for factor in given]
    if len(factors) != axes or not all(0 < factor < math.inf for factor in factors):
        raise ArgumentError(f"scale_factor takes one positive number or {axes}, but got {scale_factor}.")
    return factors


@replaceable
def interpolate(
    input: TensorLike,
    size: PerAxis | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resize the dimensions after batch and channels, to `size` or by `scale_factor`, rounding down.

    The modes are "nearest", "nearest-exact", "area", "linear", "bilinear", "bicubic" and "trilinear". In the last
    four, `align_corners` makes the centres of the corner elements coincide, rather than their outer edges. With
    `recompute_scale_factor`, samples are spaced by the rounded size instead of by `scale_factor`. `antialias`
    makes "bilinear" and "bicubic" average over all the pixels that they shrink into one, as Pillow does.
    """
    x = as_tensor(input)
    _check_mode(mode, align_corners, x.shape)
    if antialias and mode not in FILTERS:
        raise ArgumentError(f"antialias needs the mode 'bilinear' or 'bicubic', but the mode is {mode!r}.")
    old_sizes, factors = x.shape[2:], None
    if size is not None and scale_factor is None:
        if recompute_scale_factor:
            raise ArgumentError("recompute_scale_factor needs a scale_factor, but interpolate got a size.")
        sizes = per_axis("size", size, len(old_sizes))
    elif size is None and scale_factor is not None:
        factors = _factors(scale_factor, len(old_sizes))
        sizes = tuple(math.floor(old * factor) for old, factor in zip(old_sizes, factors, strict=True))
    else:
        raise ArgumentError("interpolate needs either size or scale_factor, and not both.")
    given = factors if factors and not recompute_scale_factor else [None] * len(sizes)
    return resize(x, sizes, given, mode, bool(align_corners), antialias)


def resize(
    x: Tensor, sizes: Shape, factors: Sequence[float | None], mode: str, align_corners: bool, antialias: bool
) -> Tensor:
    """Resize to `sizes`. An axis with a factor has its samples spaced by that, and not by the ratio of its sizes."""
    if any(size < 1 for size in (*x.shape[2:], *sizes)):
        raise ShapeError(f"interpolate cannot resize {x.shape} to {sizes}.")
    factors = [factor or None for factor in factors]

    def function(x: Node) -> Node:
        if mode == "area":
            return adaptive_average_pool(require_float(f"the mode {mode!r}", x), sizes)
        if antialias or mode in _MODE_AXES:
            require_float(f"the mode {mode!r}", x)
            for axis, (new, factor) in enumerate(zip(sizes, factors, strict=True), 2):
                if antialias:
                    x = filtered(x, axis, new, factor, align_corners=align_corners, mode=mode)
                else:
                    x = interpolated(x, axis, new, factor, align_corners=align_corners, cubic=mode == "bicubic")
            return x
        return nearest(x, sizes, factors, centred=mode != "nearest")

    return apply(function, x)


def _block_side(name: str, x: Tensor, factor: int) -> int:
    (side,) = whole_numbers(name, [factor])
    if side < 1:
        raise ArgumentError(f"{name} needs a positive factor, but got {side}.")
    if x.ndim < 3:
        raise ShapeError(f"{name} expects (..., channels, height, width), but got {x.shape}.")
    return side


def _regrouped(x: Tensor, split: Shape, order: Sequence[int], merged: Shape) -> Tensor:
    """Reshape the last three dimensions to `split`, permute those by `order`, and reshape them to `merged`."""
    batch = x.shape[:-3]
    axes = [*range(len(batch)), *(len(batch) + axis for axis in order)]
    return apply(lambda x: reshape(permute(reshape(x, batch + split), axes), batch + merged), x)


def pixel_shuffle(input: TensorLike, upscale_factor: int) -> Tensor:
    """Spread channels over blocks of `r` by `r` pixels: (..., C * r * r, H, W) to (..., C, H * r, W * r)."""
    x = as_tensor(input)
    r = _block_side("pixel_shuffle", x, upscale_factor)
    channels, height, width = x.shape[-3] // (r * r), x.shape[-2], x.shape[-1]
    if x.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle by {r} needs a multiple of {r * r} channels, but got {x.shape}.")
    return _regrouped(x, (channels, r, r, height, width), (0, 3, 1, 4, 2), (channels, height * r, width * r))


def pixel_unshuffle(input: TensorLike, downscale_factor: int) -> Tensor:
    """Gather blocks of `r` by `r` pixels into channels: (..., C, H * r, W * r) to (..., C * r * r, H, W)."""
    x = as_tensor(input)
    r = _block_side("pixel_unshuffle", x, downscale_factor)
    if x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle by {r} needs a height and width that {r} divides, but got {x.shape}.")
    channels, height, width = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    return _regrouped(x, (channels, height, r, width, r), (0, 2, 4, 1, 3), (channels * r * r, height, width))
