"""Records launches as a CUDA graph, which the host starts with one call however many kernels it holds."""

import ctypes
import itertools
from collections.abc import Mapping, Sequence

from cuda.bindings import driver as cu

from gradkiln.backends.cuda.driver import call
from gradkiln.backends.cuda.stream import HandleOwner, Stream
from gradkiln.backends.gpu.backend import Address, GpuLaunch


def pointer(address: Address) -> int:
    return address.allocation.handle + address.offset


def _parameters(launch: GpuLaunch) -> cu.CUDA_KERNEL_NODE_PARAMS:
    """Return a kernel node's parameters. They own the memory of the arguments, which the driver copies."""
    parameters = cu.CUDA_KERNEL_NODE_PARAMS()
    parameters.func = launch.kernel.handle
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.tasks, 1, 1
    parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.threads, 1, 1
    parameters.sharedMemBytes = 0  # Kernels declare their shared memory statically.
    parameters.kernelParams = tuple(map(pointer, launch.arguments)), (ctypes.c_void_p,) * len(launch.arguments)
    return parameters


class CudaGraph:
    """A command buffer that may be dropped while it runs, since the driver frees a graph only after it ends."""

    def __init__(self, stream: Stream, launches: Sequence[GpuLaunch]) -> None:
        self._stream, self._recorded = stream, list(launches)
        self._owner = HandleOwner(stream, [x.kernel for x in launches])
        self._parameters = list(map(_parameters, launches))
        if launches:
            with stream.current():
                self._executable, self._nodes = _chain(self._owner, self._parameters)

    def change(self, number: int, launch: GpuLaunch) -> None:
        parameters = _parameters(launch)
        parameters.gridDimX = self._parameters[number].gridDimX
        with self._stream.current():
            call(cu.cuGraphExecKernelNodeSetParams, self._executable, self._nodes[number], parameters)
        self._recorded[number], self._parameters[number] = launch, parameters

    def set_tasks(self, tasks: Mapping[int, int]) -> None:
        with self._stream.current():
            for number, count in tasks.items():
                parameters = self._parameters[number]
                parameters.gridDimX = count
                call(cu.cuGraphExecKernelNodeSetParams, self._executable, self._nodes[number], parameters)

    def replay(self) -> None:
        if self._recorded:
            with self._stream.queue() as stream:
                call(cu.cuGraphLaunch, self._executable, stream)

    def timed(self) -> list[float]:
        """Time the kernels by events inside a graph. Separate launches would mostly measure the host's overhead."""
        if not self._recorded:
            return []
        owner = HandleOwner(self._stream)
        with self._stream.queue() as stream:
            events = [owner.own(call(cu.cuEventCreate, 0), cu.cuEventDestroy) for _ in range(len(self._recorded) + 1)]
            steps = [events[0], *itertools.chain.from_iterable(zip(self._parameters, events[1:], strict=True))]
            call(cu.cuGraphLaunch, _chain(owner, steps)[0], stream)
            self._stream.wait()
            return [call(cu.cuEventElapsedTime, start, end) / 1000 for start, end in itertools.pairwise(events)]


def _chain(
    owner: HandleOwner, steps: Sequence[cu.CUDA_KERNEL_NODE_PARAMS | cu.CUevent]
) -> tuple[cu.CUgraphExec, list[cu.CUgraphNode]]:
    """Build a graph whose nodes run in order. `owner` keeps the graph too, since the nodes are only valid with it."""
    graph = owner.own(call(cu.cuGraphCreate, 0), cu.cuGraphDestroy)
    nodes: list[cu.CUgraphNode] = []
    for step in steps:
        before = nodes[-1:]
        if isinstance(step, cu.CUDA_KERNEL_NODE_PARAMS):
            nodes.append(call(cu.cuGraphAddKernelNode, graph, before, len(before), step))
        else:
            nodes.append(call(cu.cuGraphAddEventRecordNode, graph, before, len(before), step))
    return owner.own(call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy), nodes
