"""The reports that `.plan` and `.profile` return."""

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
from gradkiln.runtime.roofline import Roofline

_TRACE_FIELDS = ("algorithm", "flops", "bytes_read", "bytes_written", "compute_share", "bandwidth_share")


@dataclass(frozen=True, kw_only=True)
class Memory:
    """The bytes that a program holds while it runs.

    `gradients` counts `.grad` arrays; in a compiled `.step`, gradients are intermediates in the arena. `derived`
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
class KernelReport:
    """One kernel launch. `name` lists the operators that are fused in it. `seconds` is set only in a profile.

    `algorithm` names the algorithm that emitted it, if any. It is "outer/inner" if one algorithm runs inside another.
    `tasks` counts the pieces of work that threads share out, which on a GPU are work groups.
    """

    name: str
    algorithm: str | None
    layer: str
    backward: bool
    tasks: int
    flops: int
    bytes_read: int
    bytes_written: int
    seconds: float | None = None
    _roofline: Roofline | None = field(default=None, compare=False, repr=False)

    @property
    def compute_share(self) -> float | None:
        """In a profile, the kernel's FLOP/s as a share of the device's measured peak in float32."""
        return self.flops / self.seconds / self._roofline.flops_per_second if self._roofline and self.seconds else None

    @property
    def bandwidth_share(self) -> float | None:
        """In a profile, the kernel's bytes/s as a share of the measured bandwidth. Cached data can take it over 1."""
        moved = self.bytes_read + self.bytes_written
        return moved / self.seconds / self._roofline.bytes_per_second if self._roofline and self.seconds else None


@dataclass(frozen=True, kw_only=True)
class Intermediate:
    """A buffer of the arena, named after the operator that first fills it. Other buffers may reuse its memory."""

    name: str
    layer: str
    backward: bool
    shape: tuple[int, ...]
    nbytes: int


@dataclass(frozen=True, kw_only=True, repr=False)
class Plan:
    """The cost of a program, which prints as a table by layer. FLOPs count matmuls, convolutions and attention."""

    memory: Memory
    kernels: tuple[KernelReport, ...]
    tensors: tuple[Intermediate, ...]
    # The peak of the bytes that are live at once. No placement of these buffers can need a smaller arena.
    _live_bytes: int = field(compare=False)

    @property
    def flops(self) -> int:
        """The FLOPs of all kernels together."""
        return sum(kernel.flops for kernel in self.kernels)

    @property
    def bytes_by_layer(self) -> dict[str, int]:
        """The total bytes of each layer's `tensors`."""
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
        by_layer = table(("layer", "algorithms", "kernels", "MFLOP", "read", "written"), rows, text_columns=2)
        return f"{by_layer}\nmemory: {self.memory}\nat most {in_bytes(self._live_bytes)} of the arena is live at once"


@dataclass(frozen=True, kw_only=True, repr=False)
class Profile:
    """The median time of each kernel. It prints as a table, slowest first."""

    kernels: tuple[KernelReport, ...]

    @property
    def seconds(self) -> float:
        """The time of all kernels together."""
        return sum(kernel.seconds or 0 for kernel in self.kernels)

    def export_chrome_trace(self, path: str | os.PathLike[str]) -> None:
        """Write the kernels in order, grouped by layer, as JSON for Perfetto or chrome://tracing."""
        events: list[dict[str, Any]] = []
        tracks: dict[str, int] = {}
        clock = 0.0
        for (device, layer), group in groupby(self.kernels, lambda k: (_device_of(k), _layer_of(k))):
            kernels, track = list(group), {"pid": 0, "tid": tracks.setdefault(device, len(tracks))}
            # Multiples of 1/64 microsecond add up exactly, so each kernel's span nests inside its layer's.
            durations = [round((k.seconds or 0) * 1e6 * 64) / 64 for k in kernels]
            events.append({"name": layer, "cat": "layer", "ph": "X", "ts": clock, "dur": sum(durations), **track})
            for kernel, duration in zip(kernels, durations, strict=True):
                facts = {name: getattr(kernel, name) for name in _TRACE_FIELDS}
                span = {"ph": "X", "ts": clock, "dur": duration, **track}
                events.append({"name": kernel.name, "cat": "kernel", **span, "args": facts})
                clock += duration
        for device, number in tracks.items():
            events.append({"name": "thread_name", "ph": "M", "pid": 0, "tid": number, "args": {"name": device}})
        replace_file(Path(path), [json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}).encode()])

    def __repr__(self) -> str:
        def row(layer: str, name: str, kernels: Sequence[KernelReport]) -> tuple[str, ...]:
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
            for x in dict.fromkeys(kernel._roofline for kernel in self.kernels)
            if x
        ]
        return "\n".join([table(header, [*rows, row("total", "", self.kernels)], text_columns=2), *limits])


def _layer_of(kernel: KernelReport) -> str:
    return _label(kernel.layer) + " (backward)" * kernel.backward


def _device_of(kernel: KernelReport) -> str:
    return kernel._roofline.device if kernel._roofline else ""


def _algorithms(kernels: Sequence[KernelReport]) -> str:
    names = dict.fromkeys(kernel.algorithm for kernel in kernels if kernel.algorithm)
    return ", ".join(name for name in names if not any(other.startswith(f"{name}/") for other in names))


def _label(layer: str) -> str:
    return printable(layer) or "(outside layers)"
