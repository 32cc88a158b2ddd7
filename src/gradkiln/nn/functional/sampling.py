"""Functions that sample images at coordinates given by a tensor."""

import math
from collections.abc import Sequence
from typing import TypeAlias

from gradkiln._dtypes import arithmetic_type, float64
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln.nn.functional.activation import hardtanh
from gradkiln.ops.indexing import take
from gradkiln.ops.resizing import CUBIC_SLOPE, cubic_kernel
from gradkiln.ops.tables import Table
from gradkiln.sizes.dims import is_one, larger
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import stack, where
from gradkiln.tensors.shapes import whole_numbers
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# A tap is one input position that an output reads. `Taps` holds the positions along one image axis and their
# weights. The last axis of both tensors runs over the taps.
Taps: TypeAlias = tuple[Tensor, Tensor]

# ATen numbers the modes in these orders.
MODES = ("bilinear", "nearest", "bicubic")
PADDING_MODES = ("zeros", "border", "reflection")


def weighted_pixels(x: Tensor, images: Tensor, axes: Sequence[Taps]) -> Tensor:
    """Return the weighted pixels of the batch indices `images`, as (..., combinations of taps, channels).

    A position outside the image reads zero.
    """
    rows, weights, inside = images.unsqueeze(-1), x.new_ones(1), x.new_ones(1).bool()
    for size, (positions, tap_weights) in zip(x.shape[2:], axes, strict=True):
        rows = (rows.unsqueeze(-1) * size + positions.long().clamp(0, size - 1).unsqueeze(-2)).flatten(-2)
        weights = (weights.unsqueeze(-1) * tap_weights.unsqueeze(-2)).flatten(-2)
        inside = (inside.unsqueeze(-1) & ((positions >= 0) & (positions < size)).unsqueeze(-2)).flatten(-2)
    pixels = apply(lambda table, rows: take(table, rows, 0), x.movedim(1, -1).flatten(0, -2), rows)
    return where(inside.unsqueeze(-1), pixels, 0) * weights.unsqueeze(-1)


def linear_taps(coords: Tensor) -> Taps:
    left = coords.detach().floor()
    return stack([left, left + 1], -1), stack([1 - (coords - left), coords - left], -1)


def _apply_padding(coords: Tensor, size: int, padding: str, aligned: bool) -> Tensor:
    if padding == "zeros":
        return coords
    low, span = (0, larger(size - 1, 1)) if aligned else (-0.5, size)
    if padding == "reflection" and not (aligned and is_one(size)):
        periods = ((coords.detach() - low) / (2 * span)).round()
        coords = (coords - low - periods * (2 * span)).abs() + low
    return hardtanh(coords, 0, size - 1)  # As in PyTorch, a point on the border itself gets no gradient.


def _grid_taps(coordinates: Tensor, size: int, mode: str, padding: str, aligned: bool) -> Taps:
    coords = (coordinates + 1) / 2 * (size - 1) if aligned else ((coordinates + 1) * size - 1) / 2
    if mode.endswith("cubic"):
        positions = coords.detach().floor().unsqueeze(-1) + arange(-1, 3)
        weights = cubic_kernel((positions - coords.unsqueeze(-1)).abs(), CUBIC_SLOPE)
        return _apply_padding(positions, size, padding, aligned).round(), weights
    if mode == "nearest":
        positions = _apply_padding(coords.detach(), size, padding, aligned).round().unsqueeze(-1)
        return positions, positions.new_ones(positions.shape)
    return linear_taps(_apply_padding(coords, size, padding, aligned))


def sample_on_grid(name: str, x: Tensor, grid: Tensor, mode: str, padding: str, aligned: bool) -> Tensor:
    """Compute `grid_sample` over any number of axes, and for any element type."""
    axes, wide = x.ndim - 2, arithmetic_type(x.dtype) if x.is_floating_point() else float64
    if axes < 1 or grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], axes) or 0 in x.shape[2:]:
        raise ShapeError(f"{name} cannot sample {x.shape} on a grid of shape {grid.shape}.")
    # A grid's coordinates run from the last axis to the first.
    taps = [
        _grid_taps(grid[..., axes - 1 - axis].to(wide), size, mode, padding, aligned)
        for axis, size in enumerate(x.shape[2:])
    ]
    images = arange(x.shape[0]).reshape(x.shape[0], *[1] * axes)
    return weighted_pixels(x.to(wide), images, taps).sum(-2).movedim(-1, 1).to(x.dtype)


def grid_sample(
    input: TensorLike,
    grid: TensorLike,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Sample (batch, channels, height, width) at the points (x, y) of a grid (batch, rows, columns, 2). Or in 3D.

    The modes are "bilinear", "nearest" and "bicubic". The image reaches from -1 to 1: between its outer edges or, with
    `align_corners`, between the centres of its corner pixels. Beyond it lie "zeros", its "border" or its "reflection".
    """
    x, points = as_tensor(input), as_tensor(grid)
    for what, choice, choices in (("mode", mode, MODES), ("padding_mode", padding_mode, PADDING_MODES)):
        if choice not in choices:
            raise ArgumentError(f"grid_sample's {what} is one of {', '.join(map(repr, choices))}, but got {choice!r}.")
    if not (x.is_floating_point() and points.is_floating_point()):
        raise DTypeError(f"grid_sample needs a float input and grid, but they are {x.dtype} and {points.dtype}.")
    return sample_on_grid("grid_sample", x, points, mode, padding_mode, bool(align_corners))


def _pixel_centres(size: int, aligned: bool, single_pixel: int) -> Table:
    """Return the coordinates of the pixels along one axis, on the scale of a grid."""
    if not aligned:
        return (2 * Table.arange(size) + 1) / size - 1
    return Table.of(size).equals(1).select(single_pixel, 2 * Table.arange(size) / larger(size - 1, 1) - 1)


def transformed_grid(name: str, theta: Tensor, shape: Sequence[int], aligned: bool, single_pixel: int) -> Tensor:
    """Compute `affine_grid`. With aligned corners, an axis of one pixel has the coordinate `single_pixel`."""
    sizes, axes = shape[2:], len(shape) - 2
    if axes not in (2, 3) or any(size < 0 for size in shape) or theta.shape != (shape[0], axes, axes + 1):
        raise ShapeError(f"{name} cannot make a grid for {tuple(shape)} from matrices of shape {theta.shape}.")
    # A point has the coordinates from the last axis to the first, and then a 1.
    points = Table.of(1.0)
    for axis, size in enumerate(sizes):
        line = _pixel_centres(size, aligned, single_pixel).unsqueezed(axes - axis)
        points = Table.arange(axes + 1).equals(axes - 1 - axis).select(line, points)
    wide = theta.to(arithmetic_type(theta.dtype))
    moved = apply(lambda: points.reshape([math.prod(sizes), axes + 1]).node(wide.dtype)) @ wide.mT
    return moved.reshape(shape[0], *sizes, axes).to(theta.dtype)


def affine_grid(theta: TensorLike, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """Return the grid with which `grid_sample` applies the affine maps `theta`, of (batch, 2, 3) or (batch, 3, 4).

    `size` is the shape of the image to be made, with its batch and channels.
    """
    matrices, shape = as_tensor(theta), whole_numbers("size", [size])
    if not matrices.is_floating_point():
        raise DTypeError(f"affine_grid needs float matrices, but they are {matrices.dtype}.")
    return transformed_grid("affine_grid", matrices, shape, bool(align_corners), single_pixel=0)
