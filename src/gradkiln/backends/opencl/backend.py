"""The OpenCL implementation of `backends/gpu/backend.py`."""

from __future__ import annotations

import contextlib
import hashlib
import struct
import threading
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property

import pyopencl as cl
from pyopencl.characterize import has_src_build_cache

from gradkiln._dtypes import Array
from gradkiln._errors import DeviceError, OutOfMemoryError
from gradkiln.backends import code_cache
from gradkiln.backends.gpu.backend import Address, GpuBackend, GpuInfo, GpuKernel, GpuLaunch
from gradkiln.backends.gpu.dialects import ENTRY, OPENCL
from gradkiln.backends.opencl.float64 import OPENCL_WITH_SOFT_FLOAT64, SoftFloat64
from gradkiln.loops.index import ceil_div

# The host may run this many uploads and replays ahead of the device. Each holds memory until it is done.
_MAX_PENDING = 32
_NO_MEMORY = (cl.status_code.MEM_OBJECT_ALLOCATION_FAILURE, cl.status_code.OUT_OF_HOST_MEMORY)
# A fill gets 64 threads for each KiB, which is one 16-byte store each. Beyond this many threads, each stores more.
_MAX_FILL_THREADS = 1 << 20
_FILL = f"""__kernel void {ENTRY}(GLOBAL u8* buffer, u64 offset, u64 nbytes, u64 byte) {{
  GLOBAL u8* target = buffer + offset;
  const u64 words = offset % 16 ? 0 : nbytes / 16, first = get_global_id(0), step = get_global_size(0);
  for (u64 n = first; n < words; n += step) ((GLOBAL u32x4*)target)[n] = (u32x4)((u32)byte * 0x01010101u);
  for (u64 n = 16 * words + first; n < nbytes; n += step) target[n] = byte;
}}"""


def _instance_of(kernel: GpuKernel) -> cl.Kernel:
    return cl.Kernel(kernel.owner, kernel.handle)


class OpenClBackend(GpuBackend):
    name = "opencl"
    dialect = OPENCL

    def __init__(self, description: GpuInfo, device: cl.Device) -> None:
        super().__init__(description)
        if not description.has_float64:
            self.dialect, self._expressions = OPENCL_WITH_SOFT_FLOAT64, SoftFloat64()
        if description.kind == "software":
            # PoCL can abort on the loop that such unrolling leaves over, if a barrier follows.
            self.dialect = replace(self.dialect, unrolls_run_time_loops=False)
        self._device, self._lock = device, threading.RLock()
        self._pending: deque[cl.Event] = deque()
        with self.checked():
            self._context = cl.Context([device])
            self.queue = cl.CommandQueue(self._context)

    @contextmanager
    def checked(self) -> Iterator[None]:
        self.require_own_process()
        try:
            yield
        except cl.Error as error:
            kind = OutOfMemoryError if error.code in _NO_MEMORY else DeviceError
            raise kind(f"the OpenCL driver of {self.description.model} reports: {error}") from None

    def started(self, event: cl.Event) -> None:
        """Flush the queue after `event` was added to it, and wait if the host is too far ahead."""
        self.queue.flush()
        with self._lock:
            self._pending.append(event)
            if len(self._pending) > _MAX_PENDING:
                self._pending.popleft().wait()

    def _compile(self, sources: Mapping[str, str]) -> Mapping[str, GpuKernel]:
        """Compile all sources as one program, since a driver takes long to start its compiler."""
        options = ["-cl-std=CL1.2", "-w"]
        if self._device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with self.checked(), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            program = self._build("\n".join([self.dialect.prelude, *sources.values()]), options)
            return {name: self._loaded(program, name) for name in sources}

    def _loaded(self, program: cl.Program, name: str) -> GpuKernel:
        kernel, info = cl.Kernel(program, name), cl.kernel_work_group_info
        max_threads = kernel.get_work_group_info(info.WORK_GROUP_SIZE, self._device)
        local_bytes = kernel.get_work_group_info(info.LOCAL_MEM_SIZE, self._device)
        return GpuKernel(name, program, max_threads, local_bytes <= self._device.local_mem_size)

    def _build(self, text: str, options: list[str]) -> cl.Program:
        """Build a program, through our cache if the driver has none. PyOpenCL's has no size limit and no checksums."""
        if has_src_build_cache(self._device):
            return cl.Program(self._context, text).build(options)
        key = "opencl" + hashlib.sha256(f"{self.identity} {options}\n{text}".encode()).hexdigest()
        if binary := code_cache.read(key):
            with contextlib.suppress(cl.Error):  # Some drivers refuse their own binaries.
                return cl.Program(self._context, [self._device], [binary]).build(options)
        program = cl.Program(self._context, text).build(options, cache_dir=False)  # type: ignore[arg-type]
        code_cache.write(key, bytes(program.get_info(cl.program_info.BINARIES)[0]))
        return program

    def new_buffer(self, nbytes: int) -> cl.Buffer | None:
        try:
            with self.checked():
                return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, nbytes)
        except OutOfMemoryError:
            return None

    def free_buffer(self, handle: cl.Buffer) -> None:
        with self.checked():
            handle.release()

    def upload(self, target: Address, source: Array) -> None:
        """Queue a write from a private copy, since a blocking write would wait for all earlier work too."""
        with self.checked():
            buffer, offset = target.allocation.handle, target.offset
            self.started(cl.enqueue_copy(self.queue, buffer, source.copy(), dst_offset=offset, is_blocking=False))

    def download(self, target: Array, source: Address) -> None:
        with self.checked():
            cl.enqueue_copy(self.queue, target, source.allocation.handle, src_offset=source.offset, is_blocking=True)

    def copy(self, target: Address, source: Address, nbytes: int) -> None:
        with self.checked():
            buffers = target.allocation.handle, source.allocation.handle
            cl.enqueue_copy(self.queue, *buffers, byte_count=nbytes, dst_offset=target.offset, src_offset=source.offset)

    @cached_property
    def _fill(self) -> tuple[GpuKernel, cl.Kernel]:
        (loaded,) = self.load([_FILL])
        return loaded, _instance_of(loaded)

    def fill(self, target: Address, byte: int, nbytes: int) -> None:
        """Fill by a kernel, since some drivers' own fill ignores the offset or the queue's order."""
        with self.checked(), self._lock:  # The kernel object holds its arguments, so threads must not share it.
            _, kernel = self._fill
            numbers = (struct.pack("<Q", number) for number in (target.offset, nbytes, byte))
            for place, argument in enumerate((target.allocation.handle, *numbers)):
                kernel.set_arg(place, argument)
            threads = min(ceil_div(nbytes, 1024) * 64, _MAX_FILL_THREADS)
            cl.enqueue_nd_range_kernel(self.queue, kernel, (threads,), None)

    def record(self, launches: Sequence[GpuLaunch]) -> _OpenClCommandBuffer:
        return _OpenClCommandBuffer(self, launches)

    def finish(self) -> None:
        with self.checked():
            self.queue.finish()


class _OpenClCommandBuffer:
    """A command buffer in which each launch has its own kernel object, which remembers its arguments."""

    def __init__(self, backend: OpenClBackend, launches: Sequence[GpuLaunch]) -> None:
        self._backend, self._recorded = backend, list(launches)
        with backend.checked():
            self._launches = [(_instance_of(x.kernel), (x.tasks * x.threads,), (x.threads,)) for x in launches]
        for number, launch in enumerate(launches):
            self.change(number, launch)

    def change(self, number: int, launch: GpuLaunch) -> None:
        self._recorded[number], kernel = launch, self._launches[number][0]
        with self._backend.checked():
            for place, address in enumerate(launch.arguments):
                kernel.set_arg(2 * place, address.allocation.handle)
                kernel.set_arg(2 * place + 1, struct.pack("<Q", address.offset))

    def set_tasks(self, tasks: Mapping[int, int]) -> None:
        for number, count in tasks.items():
            kernel, _, group = self._launches[number]
            self._launches[number] = kernel, (count * group[0],), group

    def replay(self) -> None:
        queue, event = self._backend.queue, None
        with self._backend.checked():
            for launch in self._launches:
                event = cl.enqueue_nd_range_kernel(queue, *launch)
            if event is not None:
                self._backend.started(event)

    def timed(self) -> list[float]:
        """Time the launches on a separate queue, since a queue with profiling is slower."""
        self._backend.finish()
        with self._backend.checked():
            properties = cl.command_queue_properties.PROFILING_ENABLE
            queue = cl.CommandQueue(self._backend.queue.context, properties=properties)
            events = [cl.enqueue_nd_range_kernel(queue, *launch) for launch in self._launches]
            queue.finish()
            return [(event.profile.end - event.profile.start) * 1e-9 for event in events]
