"""Bilinear sampling for deformable convolution, and its gradients, in basic operators.

The image gets a border of zeros, two pixels before it and one after it. A position near an edge then needs no special
case, and one that is outside the image, or NaN, reads the four zeros in the corner.
"""

import math
from collections.abc import Sequence
from functools import reduce as fold

from gradkiln._dtypes import int32, int64
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.ops.indexing import Scatter, gather
from gradkiln.ops.reduction import reduce
from gradkiln.ops.transcendental import floor
from gradkiln.ops.views import embed, expand, permute, reshape, take_range, take_ranges
from gradkiln.ops.window import Window, channels_last
from gradkiln.sizes.dims import is_always_at_most
from gradkiln.sizes.ranges import counted, whole

_BEFORE, _BORDER = 2, 3  # The border's pixels before the image, and on both sides together.


class Samples:
    """The samples of an image. `first_pixels` and `weights` have `shape`: (batch, *outputs, offset groups, taps)."""

    def __init__(self, windows: Sequence[Window], x: Node, offset: Node, mask: Node) -> None:
        batch, self._channels, *self._sizes = x.shape
        kernel, outputs = [window.kernel for window in windows], [window.outputs for window in windows]
        self.taps, self._framed_sizes = math.prod(kernel), [size + _BORDER for size in self._sizes]
        self.shape = (batch, *outputs, mask.shape[1] // self.taps, self.taps)
        pairs = reshape(permute(offset, channels_last(4)), (*self.shape, 2))
        self._mask = reshape(permute(mask, channels_last(4)), self.shape)

        places, inside = [], []
        for axis, window in enumerate(windows):
            start = ew.sub(ew.mul(iota(self.shape, axis + 1), window.stride), window.before)
            tap = ew.mul(reshape(iota(tuple(kernel), axis), (self.taps,)), window.dilation)
            shift = reshape(take_range(pairs, 5, range(axis, axis + 1)), self.shape)
            places.append(ew.add(ew.cast(ew.cast(ew.add(start, tap), int32), x.dtype), shift))
            inside += [ew.less(-1, places[-1]), ew.less(places[-1], window.size)]
        places = [ew.where(fold(ew.bitwise_and, inside), place, -_BEFORE) for place in places]
        index_type = int32 if is_always_at_most(math.prod(self._framed_sizes), 2**31 - 1) else int64
        row, column = (ew.add(ew.cast(floor(place), index_type), _BEFORE) for place in places)
        self._down, self._right = (ew.sub(place, floor(place)) for place in places)

        shape, starts = (batch, *self._framed_sizes, self._channels), (0, _BEFORE, _BEFORE, 0)
        self.framed = embed(permute(x, channels_last(4)), shape, starts, (1,) * 4)
        # `pixels` is (batch, pixels, channels). A sample reads its top left pixel plus each offset in `corners`.
        self.pixels = reshape(self.framed, (batch, math.prod(self._framed_sizes), self._channels))
        self.first_pixels = ew.add(ew.mul(row, self._framed_sizes[1]), column)
        self.corners = (0, 1, self._framed_sizes[1], self._framed_sizes[1] + 1)
        self.weights = [
            ew.mul(ew.mul(vertical, self._mask), horizontal)
            for vertical in (ew.sub(1, self._down), self._down)
            for horizontal in (ew.sub(1, self._right), self._right)
        ]

    def _by_channel(self, x: Node) -> Node:
        """Expand `x` from `shape` to (batch, positions * taps, offset groups, channels of a group)."""
        batch, *outputs, groups, taps = self.shape
        listed = reshape(permute(x, (0, 1, 2, 4, 3)), (batch, math.prod(outputs) * taps, groups, 1))
        return expand(listed, (*listed.shape[:3], self._channels // groups))

    def _corner_pixels(self) -> list[Node]:
        return [self._by_channel(ew.add(ew.cast(self.first_pixels, int64), corner)) for corner in self.corners]

    def _corner_values(self) -> list[Node]:
        indices = self._corner_pixels()
        return [gather(reshape(self.pixels, self.pixels.shape[:2] + index.shape[2:]), index, 1) for index in indices]

    def values(self) -> Node:
        """Return the samples as (batch, output height, output width, taps, channels)."""
        terms = map(ew.mul, self._corner_values(), map(self._by_channel, self.weights))
        return reshape(fold(ew.add, terms), (*self.shape[:3], self.taps, self._channels))

    def scattered(self, upstream: Node) -> Node:
        """Return the gradient of `pixels`, given that of `values`."""
        shares = []
        for index, weight in zip(self._corner_pixels(), self.weights, strict=True):
            terms = ew.mul(reshape(upstream, index.shape), self._by_channel(weight))
            shares.append(Node(Scatter(1), [terms, index], self.pixels.shape[:2] + index.shape[2:], terms.dtype))
        return fold(ew.add, shares)

    def corner_sums(self, upstream: Node) -> list[Node]:
        """Return the gradient of each of `weights`, given that of `values`."""
        sums = (reduce("sum", ew.mul(x, reshape(upstream, x.shape)), [3]) for x in self._corner_values())
        return [permute(reshape(x, (*self.shape[:3], self.taps, self.shape[3])), (0, 1, 2, 4, 3)) for x in sums]

    def gradients(self, of_pixels: Node, of_weights: Sequence[Node]) -> list[Node]:
        """Return the gradients of the image, the offset and the mask."""

        def between(first: Node, second: Node, share: Node) -> Node:
            return ew.add(ew.mul(first, ew.sub(1, share)), ew.mul(second, share))

        top_left, top_right, bottom_left, bottom_right = of_weights
        top, bottom = between(top_left, top_right, self._right), between(bottom_left, bottom_right, self._right)
        vertical = ew.sub(bottom, top)
        horizontal = between(ew.sub(top_right, top_left), ew.sub(bottom_right, bottom_left), self._down)
        of_down, of_right = (reshape(ew.mul(slope, self._mask), (*self.shape, 1)) for slope in (vertical, horizontal))
        of_offset = ew.where(ew.equal(iota((2,), 0), 0), of_down, of_right)

        framed = reshape(of_pixels, self.framed.shape)
        inner = [counted(_BEFORE, size) for size in self._sizes]
        of_image = take_ranges(framed, [whole(framed.shape[0]), *inner, whole(self._channels)])
        of_mask = between(top, bottom, self._down)
        fields = (reshape(x, (*self.shape[:3], math.prod(x.shape[3:]))) for x in (of_offset, of_mask))
        return [permute(x, (0, 3, 1, 2)) for x in (of_image, *fields)]
