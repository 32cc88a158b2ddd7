"""Compiles a graph for a GPU within the driver's limits for each kernel, which can be below those of the device.

A driver may give a kernel that needs many registers a smaller work group than the device's largest, and may add local
memory of its own. It reports this only after compiling the kernel. The graph is then scheduled again for lower
limits. Other graphs keep the device's limits, so no result depends on what was compiled before.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from gradkiln._errors import DeviceError
from gradkiln.backends.gpu.backend import GpuBackend, GpuKernel
from gradkiln.backends.gpu.index_types import widened
from gradkiln.compiler.compilation import Chooser
from gradkiln.compiler.pipeline import compile_graph
from gradkiln.compiler.schedule import Launch, Schedule
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelAlgorithm, KernelLibrary
from gradkiln.kernels.gpu.device_limits import GpuLimits
from gradkiln.loops.kernel import KernelIR
from gradkiln.runtime.gpu_segments import require_few_launches


def load_within_limits(
    gpu: GpuBackend, graph: Graph, chooser: Chooser | None, schedule: Schedule
) -> tuple[Schedule, list[GpuKernel]]:
    """Return a schedule of `graph` that the GPU can launch, and the loaded kernel of each kernel launch.

    `schedule` was made for the device's own limits. It is returned as it is if all its kernels can be launched.
    """
    limits = gpu.description.limits
    while True:
        require_few_launches(schedule.commands)
        launches = schedule.kernel_launches
        kernels = gpu.load([launch.source for launch in launches])
        lower = gpu.lower_limits(limits, kernels, [launch.threads for launch in launches])
        if lower is None:
            return schedule, kernels
        limits, backend = lower, _LimitedBackend(gpu, lower)
        schedule = compile_graph(graph, backend, chooser and _RetargetedChooser(chooser, backend.library))


def load_widened(gpu: GpuBackend, launches: Sequence[Launch]) -> list[GpuKernel]:
    """Return the kernels of these launches with 64-bit indices. They may need more registers than the others did."""
    kernels = gpu.load([widened(launch.source) for launch in launches])
    if any(launch.threads > kernel.max_threads for launch, kernel in zip(launches, kernels, strict=True)):
        raise DeviceError(
            f"the driver of {gpu.description.model} cannot launch a kernel of this program with the 64-bit indices "
            "that these shapes need.\nUse a smaller batch, or compile for these shapes alone, with dynamic=False."
        )
    return kernels


class _LimitedBackend:
    """A GPU backend that reports lower limits to the compiler than the device has."""

    unrolls_loops = True

    def __init__(self, gpu: GpuBackend, limits: GpuLimits) -> None:
        from gradkiln.kernels.gpu.library import GpuKernelLibrary  # It loads slowly; only compiling needs it.

        self._gpu, self.library = gpu, GpuKernelLibrary(limits)
        self.name, self.identity, self.code_context = gpu.name, gpu.identity, f"{gpu.code_context} {limits}"

    def render(self, kernel: KernelIR) -> str:
        return self._gpu.render(kernel)


@dataclass(frozen=True)
class _RetargetedChooser:
    """Makes the choices of `chooser`, but returns the algorithms of those names from another kernel library."""

    chooser: Chooser
    library: KernelLibrary

    def choose(self, node: Node) -> tuple[KernelAlgorithm, Chooser]:
        chosen, inner = self.chooser.choose(node)
        for algorithm in self.library.algorithms(node):
            if algorithm.name == chosen.name and algorithm.available(node):
                return algorithm, _RetargetedChooser(inner, self.library)
        raise DeviceError(
            f"the algorithm {chosen.name!r} of {node.op.name} needs larger work groups or more local memory than the "
            "driver allows its kernel.\nChoose another algorithm."
        )
