"""How the positions of a product's result read its source: plainly, or through a convolution's window."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from gradkiln.loops.index import ceil_div
from gradkiln.ops.window import Window


@dataclass(frozen=True)
class Axis:
    """How one axis of a result reads its source.

    Result position `point * len(phases) + phase` reads `point * step + shift` with the weight `tap`, for each
    `(tap, shift)` of its phase. Only the data gradient of a strided convolution has several phases.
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
        """Each phase keeps only the taps that land on an output, so no zeros are multiplied."""
        phases = tuple(
            tuple(
                (t, (phase - w.shift(t)) // w.stride) for t in range(w.kernel) if (phase - w.shift(t)) % w.stride == 0
            )
            for phase in range(w.stride)
        )
        return Axis(w.size, w.outputs, w.kernel, 1, phases)

    @property
    def points(self) -> int:
        return ceil_div(self.size, len(self.phases))

    @cached_property
    def shifts(self) -> list[int]:
        return sorted({shift for phase in self.phases for _, shift in phase})


@dataclass(frozen=True)
class Tap:
    position: tuple[int, ...]
    shifts: tuple[int, ...]


def taps_by_phase(axes: Sequence[Axis]) -> list[list[Tap]]:
    """Phases in row-major order."""
    return [
        [Tap(*zip(*pairs, strict=True)) for pairs in itertools.product(*phase)]
        for phase in itertools.product(*(axis.phases for axis in axes))
    ]
