"""`unfold` and `fold`, which turn the sliding blocks of an image into columns and back."""

import math
from collections.abc import Sequence

from gradkiln._dtypes import Shape, arithmetic_type
from gradkiln._errors import ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import PerAxis, per_axis, with_batch
from gradkiln.ops.indexing import take
from gradkiln.ops.padding import pad_constant
from gradkiln.ops.tables import Table, flat_positions
from gradkiln.ops.views import reshape
from gradkiln.ops.window import Window, slide
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor


def _windows(name: str, sizes: Shape, **geometry: PerAxis) -> list[Window]:
    settings = (per_axis(what, geometry[what], 2) for what in ("kernel_size", "stride", "dilation", "padding"))
    return [slide(name, *axis) for axis in zip(sizes, *settings, strict=True)]


def _pixels_read(windows: Sequence[Window]) -> Table:
    """Return the row-major pixel of each (tap, block). The padding is one extra pixel after the last."""
    sizes, positions, axes = [w.size for w in windows], [w.positions() for w in windows], len(windows)
    inside = Table.of(True)
    for size, along in zip(sizes, positions, strict=True):
        inside = inside.unsqueezed(2) & (along >= 0) & (along < size)
    pixels = inside.select(flat_positions(sizes, positions), math.prod(sizes))
    by_tap = pixels.permute([*range(1, 2 * axes, 2), *range(0, 2 * axes, 2)])
    return by_tap.reshape([math.prod(w.kernel for w in windows), math.prod(w.outputs for w in windows)])


def add_blocks(name: str, x: Tensor, windows: Sequence[Window]) -> Tensor:
    """Compute `fold` for a batch, over any number of axes."""
    targets, sizes = _pixels_read(windows), [window.size for window in windows]
    (taps, blocks), pixels = targets.shape, math.prod(sizes)
    if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != blocks:
        raise ShapeError(f"{name} expects (batch, channels * {taps}, {blocks}), but got {x.shape}.")
    planes = (x.shape[0], x.shape[1] // taps)
    terms = x.to(arithmetic_type(x.dtype)).reshape(*planes, taps * blocks)
    image = terms.new_zeros(*planes, pixels + 1).index_add(2, apply(targets.reshape([taps * blocks]).node), terms)
    return image[..., :pixels].reshape(*planes, *sizes).to(x.dtype)


def unfold(
    input: TensorLike, kernel_size: PerAxis, dilation: PerAxis = 1, padding: PerAxis = 0, stride: PerAxis = 1
) -> Tensor:
    """Copy each sliding block of (batch, channels, height, width) to a column: (batch, channels * kH * kW, blocks)."""

    def batched(x: Node) -> Node:
        batch, channels, height, width = x.shape
        geometry = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation, "padding": padding}
        windows = _windows("unfold", (height, width), **geometry)
        sources, pixels = _pixels_read(windows), reshape(x, (batch, channels, height * width))
        if not all(window.stays_within(0, window.size) for window in windows):
            pixels = pad_constant(pixels, {2: (0, 1)}, None)
        return reshape(take(pixels, sources.node(), 2), (batch, channels * sources.shape[0], sources.shape[1]))

    return apply(lambda x: with_batch("unfold", x, 2, batched), as_tensor(input))


def fold(
    input: TensorLike,
    output_size: PerAxis,
    kernel_size: PerAxis,
    dilation: PerAxis = 1,
    padding: PerAxis = 0,
    stride: PerAxis = 1,
) -> Tensor:
    """Put the columns that `unfold` makes back into an image of `output_size`. Overlapping blocks are added."""
    x, sizes = as_tensor(input), per_axis("output_size", output_size, 2)
    windows = _windows("fold", sizes, kernel_size=kernel_size, stride=stride, dilation=dilation, padding=padding)
    return add_blocks("fold", x[None], windows)[0].clone() if x.ndim == 2 else add_blocks("fold", x, windows)
