"""Ranges whose ends may be run-time sizes. Python's `range` would need their values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradkiln.sizes.dims import as_dim, is_dynamic


@dataclass(frozen=True)
class DynamicRange:
    """`length` positions, `step` apart. Type checkers see it as a `range`; take its length with `length_of`."""

    start: int
    length: int
    step: int = 1

    @property
    def stop(self) -> int:
        return self.start + self.length * self.step

    def __bool__(self) -> bool:
        return bool(self.length)

    def __len__(self) -> int:
        return int(self.length)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.stop, self.step))


def counted(start: int, length: int, step: int = 1) -> range:
    """Return the range of `length` positions from `start` on. The length must not be negative."""
    kind: Any = DynamicRange
    return kind(start, length, step) if is_dynamic(start, length, step) else range(start, start + length * step, step)


def between(start: int, stop: int) -> range:
    """Return `range(start, stop)`, where `start` is at most `stop`."""
    return counted(start, stop - start)


def whole(size: int) -> range:
    return counted(0, size)


def length_of(positions: range) -> int:
    return positions.length if isinstance(positions, DynamicRange) else len(positions)


def ascending(positions: range) -> range:
    if positions.step > 0:
        return positions
    length = length_of(positions)
    return counted(positions.start + (length - 1) * positions.step, length, -positions.step)


def sliced(size: int, part: slice) -> range:
    """Return the positions that a slice takes from an axis, by Python's rules. Clamping a bound records a guard."""
    start, stop, step = (None if x is None else as_dim(x) for x in (part.start, part.stop, part.step))
    if not is_dynamic(size, start, stop, step):
        return range(size)[start:stop:step] or range(0)
    step = 1 if step is None else step
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def placed(bound: int | None, default: int) -> int:
        if bound is None:
            return default
        if bound < 0:
            return bound + size if bound + size >= low else low
        return bound if bound <= high else high

    first, last = (placed(start, low), placed(stop, high)) if step > 0 else (placed(start, high), placed(stop, low))
    reach = last - first if step > 0 else first - last
    return counted(first, (reach - 1) // abs(step) + 1, step) if reach > 0 else range(0)
