"""The interface between the runtime and a GPU. Each GPU has one in-order queue, which runs asynchronously."""

from __future__ import annotations

import hashlib
import operator
import os
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol

from gradkiln import _debug
from gradkiln._dtypes import Array
from gradkiln._errors import DeviceError, UsageError
from gradkiln._lru import LruCache
from gradkiln.backends.gpu.allocator import Allocation, Allocator, Borrowed
from gradkiln.backends.gpu.c_expressions import CExpressions
from gradkiln.backends.gpu.dialects import ENTRY, Dialect
from gradkiln.backends.gpu.render import render
from gradkiln.kernels.gpu.device_limits import GpuLimits
from gradkiln.loops.kernel import KernelIR

if TYPE_CHECKING:
    from gradkiln.kernels.algorithms import KernelLibrary

# Short-lived programs often share kernels, so this many recent ones are kept alive after their programs are freed.
_MAX_KEPT_KERNELS = 256
_MIN_LOCAL_BYTES = 2048  # Retries stop below this much local memory, which holds only very small GEMM tiles.
_LOCAL_BACKOFF = 0.75  # A driver may add local memory of its own to a kernel, so each retry plans with this share.


@dataclass(frozen=True)
class GpuInfo:
    """What is known of a device before it is opened."""

    model: str
    kind: Literal["gpu", "software"]
    # Whether the device is integrated, and so shares the host's memory and power.
    low_power: bool
    memory_bytes: int
    largest_buffer: int
    limits: GpuLimits
    # The platform, and the versions of its driver and compiler.
    software: str
    # On a device without float64, kernels emulate it in integer operations.
    has_float64: bool = True
    vendor: int = 0  # the PCI vendor ID


def require_process(process: int, device: GpuInfo) -> None:
    """Raise in a forked child, where a driver hangs or corrupts memory even if it has only listed its devices."""
    if process != os.getpid():
        raise UsageError(
            f"the driver of {device.model} was started before this process was forked, and cannot be used in it.\n"
            'Start the process with multiprocessing\'s "spawn" method.'
        )


class Address(NamedTuple):
    allocation: Allocation | Borrowed
    offset: int = 0


@dataclass(eq=False)
class GpuKernel:
    """A kernel on the device. Its code is freed once nothing refers to its `owner`."""

    handle: Any
    owner: Any
    # The driver reports the compiled kernel's largest work group, and whether its local memory fits the device.
    max_threads: int
    fits_local_memory: bool


@dataclass
class GpuLaunch:
    kernel: GpuKernel
    tasks: int
    threads: int
    arguments: list[Address]


class CommandBuffer(Protocol):
    """Launches that are recorded once and replayed many times. The buffer keeps their memory alive."""

    def change(self, number: int, launch: GpuLaunch) -> None:
        """Replace the arguments of one launch. Replays that are already queued keep the old ones."""

    def set_tasks(self, tasks: Mapping[int, int]) -> None:
        """Replace the task counts of some launches, by their numbers. That is far quicker than `change`."""

    def replay(self) -> None:
        """Queue the launches."""

    def timed(self) -> list[float]:
        """Run the launches, and return the seconds that the device spent on each."""


class GpuBackend(ABC):
    """One opened GPU. Host arrays that are passed to it are flat arrays of bytes, and no size may be zero."""

    name: ClassVar[str]
    dialect: Dialect
    unrolls_loops = True

    def __init__(self, description: GpuInfo) -> None:
        self.description = description
        from gradkiln.kernels.gpu.library import GpuKernelLibrary  # It imports slowly, and only compiling needs it.

        self.library: KernelLibrary = GpuKernelLibrary(description.limits)
        self._expressions = CExpressions()
        self._allocator = Allocator(description.model, description.memory_bytes, description.largest_buffer, self)
        self._kernels = weakref.WeakValueDictionary[str, GpuKernel]()
        self._latest = LruCache[str, GpuKernel](_MAX_KEPT_KERNELS)
        self._loading, self._process = threading.Lock(), os.getpid()

    @property
    def identity(self) -> str:
        return f"{self.name} {self.description.model} {self.description.software}"

    @property
    def code_context(self) -> str:
        return f"{self.name} {self.description} {_debug.enabled('poison')}"

    def require_own_process(self) -> None:
        require_process(self._process, self.description)

    def render(self, kernel: KernelIR) -> str:
        # Rendering comes first, since it decides whether the kernel takes a size table.
        source = render(kernel, self.dialect, self._expressions, _debug.enabled("poison"))
        limits = self.description.limits
        needs = (kernel.threads, kernel.local_bytes, len(kernel.arguments) + bool(kernel.numbers))
        if any(map(operator.gt, needs, (limits.max_threads, limits.local_bytes, limits.max_arguments))):
            raise DeviceError(
                "a kernel needs {} threads, {} bytes of local memory and {} arrays, ".format(*needs)
                + f"which is more than {self.description.model} has.\nUse another device."
            )
        return source

    def load(self, sources: Sequence[str]) -> list[GpuKernel]:
        """Return a loaded kernel for each source, compiling only those that are not cached."""
        names = {text: "k" + hashlib.sha256(text.encode()).hexdigest()[:32] for text in sources}
        with self._loading:
            found = {name: kernel for name in names.values() if (kernel := self._kernels.get(name))}
            new = {name: text.replace(ENTRY, name) for text, name in names.items() if name not in found}
            if new:
                _debug.show("source", lambda: "\n".join([self.dialect.prelude, *new.values()]))
                found |= self._compile(new)
                self._kernels.update(found)
            for name, kernel in found.items():
                self._latest.put(name, kernel)
        return [found[names[text]] for text in sources]

    def lower_limits(self, limits: GpuLimits, kernels: Sequence[GpuKernel], threads: Sequence[int]) -> GpuLimits | None:
        """Return tighter limits to compile with again, or None if every kernel can be launched with its `threads`."""
        too_wide = [x.max_threads for x, wanted in zip(kernels, threads, strict=True) if wanted > x.max_threads]
        lower = replace(limits, max_threads=min([limits.max_threads, *too_wide]))
        if not all(kernel.fits_local_memory for kernel in kernels):
            lower = replace(lower, local_bytes=int(limits.local_bytes * _LOCAL_BACKOFF))
        elif not too_wide:
            return None
        if lower == limits or lower.max_threads < 1 or lower.local_bytes < _MIN_LOCAL_BYTES:
            raise DeviceError(
                f"the driver of {self.description.model} cannot launch a kernel of this program, even with work groups "
                f"of {limits.threads} threads and {limits.local_bytes} bytes of local memory.\nUse another device."
            )
        return lower

    def allocate(self, nbytes: int) -> Allocation:
        """Return uninitialised memory, which is released when nothing refers to it."""
        self.require_own_process()
        return self._allocator.allocate(nbytes)

    def require_one_piece(self, nbytes: int) -> None:
        """Raise if an array of this size is larger than any buffer of the device."""
        self._allocator.require_one_piece(nbytes)

    @abstractmethod
    def _compile(self, sources: Mapping[str, str]) -> Mapping[str, GpuKernel]:
        """Compile and load sources. Both mappings are keyed by the kernels' names."""

    @abstractmethod
    def new_buffer(self, nbytes: int) -> Any:
        """Return the driver's handle of a new buffer, or None if the device has no room."""

    @abstractmethod
    def free_buffer(self, handle: Any) -> None:
        """Free a buffer, which work that is already queued may still use."""

    @abstractmethod
    def upload(self, target: Address, source: Array) -> None:
        """Queue a copy to the device. The caller may change `source` as soon as this returns."""

    @abstractmethod
    def download(self, target: Array, source: Address) -> None:
        """Copy to the host, after waiting for all queued work."""

    @abstractmethod
    def copy(self, target: Address, source: Address, nbytes: int) -> None: ...

    @abstractmethod
    def fill(self, target: Address, byte: int, nbytes: int) -> None: ...

    @abstractmethod
    def record(self, launches: Sequence[GpuLaunch]) -> CommandBuffer: ...

    @abstractmethod
    def finish(self) -> None:
        """Wait for all queued work."""
