"""How the M positions of an implicit GEMM read its input: one to one, or through a convolution's window."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_

from gradkiln.loops.index import Index, ceil_div
from gradkiln.loops.values import Value, index_value, within
from gradkiln.ops.window import Window
from gradkiln.sizes.dims import is_always_at_most


@dataclass(frozen=True)
class Axis:
    """How one axis of a result reads its source.

    A tap is a position in the filter. A strided convolution's data gradient uses different taps at each remainder of
    its position by the stride, called a phase; other axes have one phase. Result position `point * len(phases) + phase`
    reads the source at `point * step + shift`, times the weight at `tap`, for each `(tap, shift)` of its phase.
    """

    size: int
    source: int
    kernel: int = 1
    step: int = 1
    phases: tuple[tuple[tuple[int, int], ...], ...] = (((0, 0),),)

    @staticmethod
    def plain(size: int) -> Axis:
        return Axis(size, size)

    @staticmethod
    def forward(w: Window) -> Axis:
        return Axis(w.outputs, w.size, w.kernel, w.stride, (tuple((tap, w.shift(tap)) for tap in range(w.kernel)),))

    @staticmethod
    def backward(w: Window) -> Axis:
        """Return an axis of the data gradient. A phase keeps only the taps that hit an output, so it skips zeros."""
        reads = [[(tap, phase - w.shift(tap)) for tap in range(w.kernel)] for phase in range(w.stride)]
        phases = tuple(tuple((tap, at // w.stride) for tap, at in taps if at % w.stride == 0) for taps in reads)
        return Axis(w.size, w.outputs, w.kernel, 1, phases)

    @property
    def points(self) -> int:
        return ceil_div(self.size, len(self.phases))

    @cached_property
    def shifts(self) -> list[int]:
        return sorted({shift for phase in self.phases for _, shift in phase})

    @property
    def always_reaches_source(self) -> bool:
        """Whether it is certain that every position with taps has one that lies inside the source."""
        has_unshifted_taps = all(any(shift == 0 for _, shift in phase) for phase in self.phases if phase)
        return has_unshifted_taps and is_always_at_most((self.points - 1) * self.step, self.source - 1)

    def reaches_source(self, position: Index) -> Value:
        """Return whether any tap of a position lies inside the source."""
        point, own_phase = position // len(self.phases), index_value(position % len(self.phases))
        taps = ((number, shift) for number, phase in enumerate(self.phases) for _, shift in phase)
        return reduce(or_, (own_phase.equals(n) & within(point * self.step + shift, self.source) for n, shift in taps))


Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Tap:
    """One position in a convolution's kernel, and how far it shifts the read along each axis."""

    position: tuple[int, ...]
    shifts: tuple[int, ...]


def taps_by_phase(axes: Sequence[Axis]) -> list[list[Tap]]:
    """Return the taps of each combination of the axes' phases, in row-major order."""
    return [
        [Tap(*zip(*pairs, strict=True)) for pairs in itertools.product(*phase)]
        for phase in itertools.product(*(axis.phases for axis in axes))
    ]
