"""Resampling along one axis. An image is resized an axis at a time.

`step` is the distance between neighbouring outputs, measured in inputs. It is `1 / factor`, or the ratio of the sizes
if `factor` is None.
"""

import math
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, float32, float64
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, reduction
from gradkiln.ops.indexing import take
from gradkiln.ops.special.elementary import sinc
from gradkiln.ops.tables import Table
from gradkiln.ops.views import expand, reshape
from gradkiln.sizes.dims import is_dynamic, larger, same, smaller

# The slope of the cubic convolution kernel one input away from its centre, as PyTorch and OpenCV have it.
CUBIC_SLOPE = -0.75
# PyTorch uses its small-image kernel if the result's height and width add up to at most this.
MAX_SMALL_IMAGE_SIDES = 128
# Each antialiasing filter, as its radius and its weight at a distance. The cubic one has Pillow's slope.
FILTERS: dict[str, tuple[int, Callable[[Table], Table]]] = {
    "bilinear": (1, lambda distance: 1 - distance),
    "bicubic": (2, lambda distance: cubic_kernel(distance, -0.5)),
    "lanczos": (3, lambda distance: Table.apply(sinc, distance) * Table.apply(sinc, distance / 3)),
}


def _whole_ratio(size: int, old: int) -> int | None:
    """Return `size / old`, if that is the same integer in every run."""
    ratio = size // old
    return ratio if not is_dynamic(ratio) and same(ratio * old, size) else None


def _step(old: int, size: int, factor: float | None) -> float:
    factor = _whole_ratio(size, old) if factor is None else factor
    return old / size if factor is None else 1 / factor


def _repeated(x: Node, axis: int, repeats: int) -> Node:
    """Repeat each slice. A broadcast reads no indices, and its gradient is a short sum rather than a scatter."""
    if repeats == 1:
        return x
    before, old, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = expand(reshape(x, (*before, old, 1, *after)), (*before, old, repeats, *after))
    return reshape(copies, (*before, old * repeats, *after))


def slices_at(x: Node, axis: int, positions: Table | Array) -> Node:
    """Return the slices of `x` at these positions. A position beyond an edge is clamped to the edge."""
    old = x.shape[axis]
    inside = Table.of(positions).at_least(0).at_most(old - 1)
    known = inside.array()
    if known is not None and np.array_equal(known, np.arange(old).repeat(len(known) // old)):
        return _repeated(x, axis, len(known) // old)
    return take(x, inside.node(), axis)


def _in_float32(numbers: Table) -> Table:
    return numbers.astype(float32).astype(float64)


def nearest_positions(
    olds: Shape, sizes: Shape, factors: Sequence[float | None], dtype: DType, *, centred: bool
) -> list[Table]:
    """Return, for each axis, the input under each output's centre if `centred`, or else the one under its start.

    PyTorch has one CPU kernel for small images and one for everything else. They round differently where an output
    lies on the border between two inputs, and only the first ignores the step at scales 1 and 2. This matches both.
    """
    is_small_image = Table.of(sum(sizes)) <= MAX_SMALL_IMAGE_SIDES if len(sizes) == 2 else Table.of(False)

    def rounded(numbers: Table) -> Table:
        return is_small_image.select(_in_float32(numbers), numbers) if dtype == float64 else _in_float32(numbers)

    positions = []
    for old, size, factor in zip(olds, sizes, factors, strict=True):
        step, outputs = rounded(Table.of(_step(old, size, factor))), Table.arange(size)
        if centred:
            places = (outputs + 0.5) * step
            places = is_small_image.select(places, rounded(places - 0.5).at_least(0) + 0.5)
        else:
            for scale in (1, 2):
                step = (is_small_image & Table.of(size).equals(scale * old)).select(1 / scale, step)
            places = outputs * step
        positions.append(_in_float32(places).floor().at_most(old - 1))
    return positions


def nearest(x: Node, sizes: Shape, factors: Sequence[float | None], *, centred: bool) -> Node:
    """Resize the last axes to `sizes` by copying the nearest input."""
    olds = x.shape[-len(sizes) :]
    axes = zip(olds, sizes, factors, nearest_positions(olds, sizes, factors, x.dtype, centred=centred), strict=True)
    for axis, (old, size, factor, positions) in enumerate(axes, len(x.shape) - len(sizes)):
        # The step of a power of two has no rounding error, so the pixels are known for every size.
        repeats = _whole_ratio(size, old)
        if repeats and repeats.bit_count() == 1 and same(_step(old, size, factor), 1 / repeats):
            x = _repeated(x, axis, repeats)
        else:
            x = slices_at(x, axis, positions)
    return x


def cubic_kernel(distance: Any, slope: float) -> Any:
    """Evaluate Keys's cubic kernel on an array, table or tensor. Its slope at a distance of 1 is `slope`."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (distance - 1) * (distance - 2) * (distance - 2)
    return near * (distance < 1) + far * ((distance >= 1) & (distance < 2))


def _cubic_weights(fraction: Table) -> Sequence[Table]:
    return [cubic_kernel(distance, CUBIC_SLOPE) for distance in (1 + fraction, fraction, 1 - fraction, 2 - fraction)]


def interpolated(x: Node, axis: int, size: int, factor: float | None, *, align_corners: bool, cubic: bool) -> Node:
    """Resize one axis. Each output blends the two inputs around it, or four if `cubic`."""
    old, step, outputs = x.shape[axis], _step(x.shape[axis], size, factor), Table.arange(size)
    if same(size, old) and (not cubic or same(step, 1)):
        return x
    # As in PyTorch, an axis that keeps its length is copied, unless a cubic kernel resamples it at another step.
    is_copy = Table.of(size).equals(old) & (Table.of(step).equals(1) if cubic else True)
    places = outputs * (old - 1) / larger(size - 1, 1) if align_corners else (outputs + 0.5) * step - 0.5
    places = is_copy.select(outputs, places if cubic else places.at_least(0))
    left, fraction = places.floor(), places - places.floor()
    weights = _cubic_weights(fraction) if cubic else (1 - fraction, fraction)
    terms = []
    for offset, weight in enumerate(weights, -1 if cubic else 0):
        taps = slices_at(x, axis, is_copy.select(outputs, left + offset))
        terms.append(ew.mul(taps, weight.unsqueezed(len(x.shape) - axis - 1).node(x.dtype)))
    return reduce(ew.add, terms)


def filtered(x: Node, axis: int, size: int, factor: float | None, *, align_corners: bool, mode: str) -> Node:
    """Resize one axis with antialiasing: to shrink it, the filter is widened by the step."""
    old, after, (radius, weight_at) = x.shape[axis], x.shape[axis + 1 :], FILTERS[mode]
    if same(size, old):
        return x
    # The step is `inputs / outputs`. As in PyTorch, aligned corners change nothing else.
    inputs, outputs = (old, size) if factor is None else (1, factor)
    if align_corners:
        inputs, outputs = (old - 1) * smaller(size - 1, 1), larger(size - 1, 1)
    count = smaller(larger(math.ceil(2 * radius * inputs / outputs), 2 * radius), old)
    is_copy, rows = Table.of(size).equals(old), Table.arange(size).unsqueezed()
    step = is_copy.select(1.0, inputs / outputs)
    width, centres = step.at_least(1), (rows + 0.5) * step
    positions = (centres - radius * width + 0.5).floor().at_least(0) + Table.arange(count)
    distances = abs(positions + 0.5 - centres) / width
    weights = ((distances < radius) & (positions < old)).select(weight_at(distances), 0)
    totals = weights.row_sums().unsqueezed()
    weights = weights / totals.equals(0).select(1, totals)
    taps = take(x, is_copy.select(rows, positions).at_most(old - 1).node(), axis)
    terms = ew.mul(taps, weights.unsqueezed(len(after)).node(x.dtype))
    return reshape(reduction.reduce("sum", terms, [axis + 1]), (*x.shape[:axis], size, *after))
