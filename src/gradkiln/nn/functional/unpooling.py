"""The partial inverse of max pooling."""

import math
from collections.abc import Sequence

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import PerAxis, per_axis, require_spatial_rank
from gradkiln.ops.constants import fill
from gradkiln.ops.indexing import scatter
from gradkiln.ops.views import overwrite, reshape
from gradkiln.tensors.indexing import checked
from gradkiln.tensors.shapes import whole_numbers
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor


def write_to_planes(input: Tensor, indices: Tensor, sizes: Sequence[int], *, add: bool = False) -> Tensor:
    """Return zeros whose last dimensions are `sizes`, with each value at its row-major index in its own plane."""
    if input.shape != indices.shape:
        raise ShapeError(f"unpooling needs an index for each value, but got {indices.shape} for {input.shape}.")
    planes, pixels = input.shape[: -len(sizes)], math.prod(sizes)

    def function(x: Node, index: Node) -> Node:
        flat = (*planes, math.prod(x.shape[len(planes) :]))
        x, index = reshape(x, flat), reshape(checked(index, pixels, wraps=False), flat)
        blank = fill(0, (*planes, pixels), x.dtype)
        y = scatter(blank, index, x, len(planes), add=True)
        if not add:
            # Overlapping windows can share a maximum. It is written once, but as in PyTorch each copy gets a gradient.
            y = overwrite(y, scatter(blank, index, x, len(planes), add=False))
        return reshape(y, (*planes, *sizes))

    return apply(function, input, indices)


def max_unpool(
    axes: int,
    input: TensorLike,
    indices: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None,
    padding: PerAxis,
    output_size: Sequence[int] | None,
) -> Tensor:
    name, x, kernel = f"max_unpool{axes}d", as_tensor(input), per_axis("kernel_size", kernel_size, axes)
    require_spatial_rank(name, x.shape, axes)
    strides = kernel if stride is None else per_axis("stride", stride, axes)
    geometry = zip(x.shape[-axes:], strides, kernel, per_axis("padding", padding, axes), strict=True)
    usual = tuple((outputs - 1) * step + width - 2 * pad for outputs, step, width, pad in geometry)
    sizes = usual if output_size is None else whole_numbers("output_size", [output_size])
    sizes = sizes[-axes:] if len(sizes) == x.ndim else sizes
    fits = len(sizes) == axes and all(-step < a - b < step for a, b, step in zip(sizes, usual, strides, strict=True))
    if not fits or any(size < 1 for size in sizes):
        raise ArgumentError(f"{name} needs a positive output size less than {strides} from {usual}, but got {sizes}.")
    return write_to_planes(x, as_tensor(indices), sizes)


def max_unpool1d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima from `max_pool1d` back at their `indices`, with zeros between them."""
    return max_unpool(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima from `max_pool2d` back at their `indices`, with zeros between them."""
    return max_unpool(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: TensorLike,
    indices: TensorLike,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Put the maxima from `max_pool3d` back at their `indices`, with zeros between them."""
    return max_unpool(3, input, indices, kernel_size, stride, padding, output_size)
