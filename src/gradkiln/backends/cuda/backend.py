"""The CUDA implementation of `backends/gpu/backend.py`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from cuda.bindings import driver as cu

from gradkiln._dtypes import Array
from gradkiln._errors import OutOfMemoryError
from gradkiln.backends.cuda.compiler import Compiler
from gradkiln.backends.cuda.cuda_graph import CudaGraph, pointer
from gradkiln.backends.cuda.driver import call
from gradkiln.backends.cuda.staging_ring import StagingRing
from gradkiln.backends.cuda.stream import HandleOwner, Stream
from gradkiln.backends.gpu.backend import Address, GpuBackend, GpuInfo, GpuKernel, GpuLaunch
from gradkiln.backends.gpu.dialects import CUDA


class CudaBackend(GpuBackend):
    name = "cuda"
    dialect = CUDA

    def __init__(self, description: GpuInfo, device: cu.CUdevice, compiler: Compiler) -> None:
        super().__init__(description)
        self._compiler, self._stream = compiler, Stream(device, self.require_own_process)
        self._staging = StagingRing(self._stream)
        self._release_others: Callable[[], None] = lambda: None

    def share_with(self, current_stream: Callable[[], int], release_memory: Callable[[], None]) -> None:
        """Queue all work on another library's current stream, so that each side can use the other's memory.

        `release_memory` makes that library give back what it has cached.
        """
        self._stream.choose, self._release_others = current_stream, release_memory

    def _compile(self, sources: Mapping[str, str]) -> Mapping[str, GpuKernel]:
        images = self._compiler.images(list(sources.values()))
        with self._stream.current():
            return {name: self._load(name, image) for name, image in zip(sources, images, strict=True)}

    def _load(self, name: str, image: bytes) -> GpuKernel:
        owner = HandleOwner(self._stream)
        module = owner.own(call(cu.cuModuleLoadData, image), self._unload)
        function = call(cu.cuModuleGetFunction, module, name.encode())
        max_threads, local_bytes = (
            call(cu.cuFuncGetAttribute, getattr(cu.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{attribute}"), function)
            for attribute in ("MAX_THREADS_PER_BLOCK", "SHARED_SIZE_BYTES")
        )
        return GpuKernel(function, owner, max_threads, local_bytes <= self.description.limits.local_bytes)

    def _unload(self, module: cu.CUmodule) -> Any:
        call(cu.cuStreamSynchronize, self._stream.handle)  # The module's kernel may still be queued.
        return cu.cuModuleUnload(module)

    def new_buffer(self, nbytes: int) -> int | None:
        with self._stream.current():
            try:
                return int(call(cu.cuMemAlloc, nbytes))
            except OutOfMemoryError:
                self._release_others()  # The allocator asks once more.
                return None

    def free_buffer(self, handle: int) -> None:
        self.finish()  # cuMemFree may wait for queued work, but does not promise to.
        with self._stream.current():
            call(cu.cuMemFree, handle)

    def upload(self, target: Address, source: Array) -> None:
        self._staging.upload(pointer(target), source)

    def download(self, target: Array, source: Address) -> None:
        with self._stream.queue() as stream:
            try:
                call(cu.cuMemcpyDtoHAsync, target.ctypes.data, pointer(source), target.nbytes, stream)
            finally:  # Even after an interrupt, the target must not be freed before the copy ends.
                call(cu.cuStreamSynchronize, stream)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        with self._stream.queue() as stream:
            call(cu.cuMemcpyDtoDAsync, pointer(target), pointer(source), nbytes, stream)

    def fill(self, target: Address, byte: int, nbytes: int) -> None:
        with self._stream.queue() as stream:
            call(cu.cuMemsetD8Async, pointer(target), byte, nbytes, stream)

    def record(self, launches: Sequence[GpuLaunch]) -> CudaGraph:
        return CudaGraph(self._stream, launches)

    def finish(self) -> None:
        self._stream.wait()
