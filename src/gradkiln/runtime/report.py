"""What `.plan` and `.profile` return."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, fields
from itertools import groupby
from pathlib import Path
from typing import Any

from gradkiln._files import replace_file
from gradkiln._text import in_bytes, printable, table
from gradkiln.runtime.ceilings import Ceilings

_TRACED = ("algorithm", "flops", "bytes_read", "bytes_written", "compute_share", "bandwidth_share")


@dataclass(frozen=True, kw_only=True)
class Memory:
    """Bytes that a program holds while it runs.

    `gradients` counts `.grad` arrays; those of a whole `.step` are intermediates, and lie in the arena. `derived`
    counts constants and packed copies of weights. `arena` counts inputs, intermediates and all scratch.
    """

    parameters: int
    buffers: int
    gradients: int
    optimizer: int
    derived: int
    arena: int

    @property
    def total(self) -> int:
        """The sum of all parts."""
        return sum(astuple(self))

    def __str__(self) -> str:
        parts = [f"{part.name} {in_bytes(getattr(self, part.name))}" for part in fields(self)]
        return f"{in_bytes(self.total)} ({', '.join(parts)})"


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """One launch. `name` lists what is fused in it. `seconds` is set in a profile only.

    `algorithm` names the algorithm that it is part of, if any, with that of an inner operator after a slash.
    """

    name: str
    algorithm: str | None
    layer: str
    backward: bool
    flops: int
    bytes_read: int
    bytes_written: int
    seconds: float | None = None
    _ceilings: Ceilings | None = field(default=None, compare=False, repr=False)

    @property
    def compute_share(self) -> float | None:
        """In a profile, its FLOP/s as a share of the most that the device was measured to do in float32."""
        return self.flops / self.seconds / self._ceilings.flops_per_second if self._ceilings and self.seconds else None

    @property
    def bandwidth_share(self) -> float | None:
        """In a profile, its bytes/s as a share of the device's measured bandwidth. Data in cache can take it over 1."""
        moved = self.bytes_read + self.bytes_written
        return moved / self.seconds / self._ceilings.bytes_per_second if self._ceilings and self.seconds else None


@dataclass(frozen=True, kw_only=True)
class Intermediate:
    """One buffer of the arena, named by the operator that first fills it. Those that never live together overlap."""

    name: str
    layer: str
    backward: bool
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """What a program costs. It prints as a table by layer. FLOPs are those of products, convolutions and attention."""

    memory: Memory
    kernels: tuple[Kernel, ...]
    tensors: tuple[Intermediate, ...]
    # The most bytes of the arena that are in use at once: no placement of these kernels' buffers can need less.
    _live_bytes: int = field(compare=False)

    @property
    def flops(self) -> int:
        """The sum over all kernels."""
        return sum(kernel.flops for kernel in self.kernels)

    @property
    def bytes_by_layer(self) -> dict[str, int]:
        """The sum of each layer's `tensors`."""
        sums: dict[str, int] = defaultdict(int)
        for tensor in self.tensors:
            sums[tensor.layer] += tensor.nbytes
        return dict(sums)

    def __repr__(self) -> str:
        layers = defaultdict(list)
        for kernel in self.kernels:
            layers[kernel.layer].append(kernel)
        everything = list(self.kernels)
        rows = [
            (
                _label(name),
                _algorithms(kernels) if kernels is not everything else "",
                str(len(kernels)),
                f"{sum(k.flops for k in kernels) / 1e6:,.1f}",
                in_bytes(sum(k.bytes_read for k in kernels)),
                in_bytes(sum(k.bytes_written for k in kernels)),
            )
            for name, kernels in [*layers.items(), ("total", everything)]
        ]
        layers_table = table(("layer", "algorithms", "kernels", "MFLOP", "read", "written"), rows, text_columns=2)
        return (
            f"{layers_table}\nmemory: {self.memory}\nat most {in_bytes(self._live_bytes)} of the arena is live at once"
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile:
    """The median time of each kernel. It prints as a table, slowest first."""

    kernels: tuple[Kernel, ...]

    @property
    def seconds(self) -> float:
        """The sum over all kernels."""
        return sum(kernel.seconds or 0 for kernel in self.kernels)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the kernels in their order, under their layers, as JSON for Perfetto or chrome://tracing."""
        events: list[dict[str, Any]] = []
        tracks: dict[str, int] = {}
        clock = 0.0
        for (device, layer), group in groupby(self.kernels, lambda k: (_device_of(k), _layer_of(k))):
            kernels, place = list(group), {"pid": 0, "tid": tracks.setdefault(device, len(tracks))}
            durations = [round((k.seconds or 0) * 1e6 * 64) / 64 for k in kernels]  # whose sums are exact, and so nest
            events.append({"name": layer, "cat": "layer", "ph": "X", "ts": clock, "dur": sum(durations), **place})
            for kernel, duration in zip(kernels, durations, strict=True):
                facts = {name: getattr(kernel, name) for name in _TRACED}
                span = {"ph": "X", "ts": clock, "dur": duration, **place}
                events.append({"name": kernel.name, "cat": "kernel", **span, "args": facts})
                clock += duration
        events += [
            {"name": "thread_name", "ph": "M", "pid": 0, "tid": n, "args": {"name": x}} for x, n in tracks.items()
        ]
        replace_file(Path(path), [json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()])

    def __repr__(self) -> str:
        def row(layer: str, name: str, kernels: Sequence[Kernel]) -> tuple[str, ...]:
            seconds = sum(k.seconds or 0 for k in kernels) or float("nan")
            flops, moved = sum(k.flops for k in kernels), sum(k.bytes_read + k.bytes_written for k in kernels)
            compute = sum((k.compute_share or 0) * (k.seconds or 0) for k in kernels) / seconds
            bandwidth = sum((k.bandwidth_share or 0) * (k.seconds or 0) for k in kernels) / seconds
            rates = (f"{flops / seconds / 1e9:.1f}", f"{compute:.0%}") if flops else ("", "")
            time = f"{seconds * 1e3:.3f}", f"{seconds / (self.seconds or 1):.1%}"
            return layer, name, *time, *rates, f"{moved / seconds / 1e9:.1f}", f"{bandwidth:.0%}"

        slowest_first = sorted(self.kernels, key=lambda kernel: -(kernel.seconds or 0))
        rows = [row(_layer_of(kernel), kernel.name, [kernel]) for kernel in slowest_first]
        header = ("layer", "kernel", "ms", "share", "GFLOP/s", "of limit", "GB/s", "of limit")
        limits = [
            f"limits of {x.device}: {x.flops_per_second / 1e9:,.0f} GFLOP/s, {x.bytes_per_second / 1e9:,.1f} GB/s"
            for x in dict.fromkeys(kernel._ceilings for kernel in self.kernels)
            if x
        ]
        return "\n".join([table(header, [*rows, row("total", "", self.kernels)], text_columns=2), *limits])


def _layer_of(kernel: Kernel) -> str:
    return _label(kernel.layer) + " (backward)" * kernel.backward


def _device_of(kernel: Kernel) -> str:
    return kernel._ceilings.device if kernel._ceilings else ""


def _algorithms(kernels: Sequence[Kernel]) -> str:
    names = dict.fromkeys(kernel.algorithm for kernel in kernels if kernel.algorithm)
    return ", ".join(name for name in names if not any(other.startswith(f"{name}/") for other in names))


def _label(layer: str) -> str:
    return printable(layer) or "(outside layers)"
