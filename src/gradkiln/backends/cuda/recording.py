"""Calls as a CUDA graph, which the host starts with one call however many kernels it holds."""

import ctypes
import itertools
from collections.abc import Sequence

from cuda.bindings import driver as cu

from gradkiln.backends.cuda.driver import call
from gradkiln.backends.cuda.stream import Owner, Stream
from gradkiln.backends.gpu.backend import Address, Call


def pointer(address: Address) -> int:
    return address.allocation.handle + address.offset


def _parameters(launch: Call) -> cu.CUDA_KERNEL_NODE_PARAMS:
    """It owns the arguments' memory, which the driver copies."""
    parameters = cu.CUDA_KERNEL_NODE_PARAMS()
    parameters.func = launch.kernel.handle
    parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = launch.tasks, 1, 1
    parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = launch.threads, 1, 1
    parameters.sharedMemBytes = 0  # kernels declare theirs
    parameters.kernelParams = tuple(map(pointer, launch.arguments)), (ctypes.c_void_p,) * len(launch.arguments)
    return parameters


class GraphRecording:
    """A graph that is destroyed while it runs is freed by the driver when it has ended."""

    def __init__(self, stream: Stream, calls: Sequence[Call]) -> None:
        self._stream, self._calls, self._owner = stream, list(calls), Owner(stream, [x.kernel for x in calls])
        if calls:
            with stream.current():
                self._executable, self._nodes = _chain(self._owner, calls)

    def change(self, number: int, launch: Call) -> None:
        with self._stream.current():
            call(cu.cuGraphExecKernelNodeSetParams, self._executable, self._nodes[number], _parameters(launch))
        self._calls[number] = launch

    def replay(self) -> None:
        if self._calls:
            with self._stream.current():
                call(cu.cuGraphLaunch, self._executable, self._stream.handle)

    def timed(self) -> list[float]:
        """In a graph with events between the kernels. Launched one by one, short ones would time the host."""
        if not self._calls:
            return []
        owner = Owner(self._stream)
        with self._stream.current():
            events = [owner.own(call(cu.cuEventCreate, 0), cu.cuEventDestroy) for _ in range(len(self._calls) + 1)]
            steps = [events[0], *itertools.chain.from_iterable(zip(self._calls, events[1:], strict=True))]
            call(cu.cuGraphLaunch, _chain(owner, steps)[0], self._stream.handle)
            self._stream.wait()
            return [call(cu.cuEventElapsedTime, start, end) / 1000 for start, end in itertools.pairwise(events)]


def _chain(owner: Owner, steps: Sequence[Call | cu.CUevent]) -> tuple[cu.CUgraphExec, list[cu.CUgraphNode]]:
    """Each node waits for the one before. The nodes are valid only while the graph is, so that is kept too."""
    graph = owner.own(call(cu.cuGraphCreate, 0), cu.cuGraphDestroy)
    nodes: list[cu.CUgraphNode] = []
    for step in steps:
        before = nodes[-1:]
        if isinstance(step, Call):
            nodes.append(call(cu.cuGraphAddKernelNode, graph, before, len(before), _parameters(step)))
        else:
            nodes.append(call(cu.cuGraphAddEventRecordNode, graph, before, len(before), step))
    return owner.own(call(cu.cuGraphInstantiate, graph, 0), cu.cuGraphExecDestroy), nodes
