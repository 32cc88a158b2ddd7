"""What the strides of an argument with run-time sizes have in common between calls."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gradkiln.sizes.dims import is_one
from gradkiln.sizes.scope import pin_all


class Arrangement(NamedTuple):
    """The axes from innermost to outermost, each with whether a gap comes before it. Expanded axes are left out."""

    axes: tuple[tuple[int, bool], ...]

    @staticmethod
    def among(axes: Iterable[int], shape: Sequence[int], strides: Sequence[int]) -> "Arrangement | None":
        """Return the arrangement of some of the axes, or None if they overlap."""
        found, end = [], 1
        for axis in sorted(axes, key=lambda axis: (strides[axis], shape[axis] > 1, -axis)):
            if strides[axis] == 0 and shape[axis] > 1:
                continue
            if strides[axis] < end:
                return None
            found.append((axis, strides[axis] > end))
            end = shape[axis] * strides[axis]
        return Arrangement(tuple(found))

    @staticmethod
    def visible(shape: Sequence[int], strides: Sequence[int]) -> "Arrangement | None":
        """Return the arrangement of the axes whose strides matter at this shape."""
        return Arrangement.among((axis for axis, size in enumerate(shape) if size > 1), shape, strides)

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], sizes: Sequence[int]) -> "Arrangement":
        """Return the arrangement in which to trace an argument whose shape is taken to be `sizes`."""
        # The stride of an axis that has length 1 now may tell of later calls.
        axes = [axis for axis, size in enumerate(sizes) if not is_one(size)]
        found, row_major = Arrangement.among(axes, shape, strides), Arrangement(tuple((x, False) for x in axes[::-1]))
        if found and [axis for axis, _ in found.axes] == axes[::-1]:
            return found
        if row_major.fits(shape, strides):
            return row_major
        if not found:
            pin_all(sizes)
        assert found is not None
        return found

    def strides(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Return strides with this arrangement. Only `as_strided` could tell the width of a gap, and it pins."""
        strides, end = {}, 1
        for axis, has_gap in self.axes:
            strides[axis] = end + has_gap
            end = shape[axis] * strides[axis]
        for axis in reversed(range(len(shape))):
            if is_one(shape[axis]):
                strides.setdefault(axis, strides.get(axis + 1, 0) * shape[axis + 1] if shape[axis + 1 :] else 1)
        return tuple(strides.get(axis, 0) for axis in range(len(shape)))

    def fits(self, shape: Sequence[int], strides: Sequence[int]) -> bool:
        return self.visible(shape, strides) == self.visible(shape, self.strides(shape))
