"""`Storage`: the memory of a tensor, which outlives a run and is kept coherent between the host and GPUs."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, uint8
from gradkiln._errors import Error, OutOfMemoryError
from gradkiln._system import HUGE_PAGE, ForkSafeLock, map_huge_pages, usable_memory
from gradkiln.backends.gpu.backend import Address, GpuBackend
from gradkiln.graph.graph import Role
from gradkiln.graph.node import Order
from gradkiln.loops.builder import CACHE_LINE, MAX_ACCESS_BYTES
from gradkiln.loops.index import dense_strides
from gradkiln.runtime import queues
from gradkiln.runtime.device import Device

# Asking the system for its memory limit takes longer than allocating an array of up to this size.
_MAX_UNCHECKED_BYTES = 64 << 20
_transfer_lock = ForkSafeLock()


def require_room(shape: Shape, dtype: DType, what: str = "") -> None:
    """Raise if such an array cannot fit: Linux would grant it, and later kill the process. `what` names the array."""
    if (nbytes := math.prod(shape) * dtype.itemsize) > _MAX_UNCHECKED_BYTES and nbytes > (room := usable_memory()):
        what = what or f"a {dtype} tensor of shape {shape}"
        limit = f"this process may use only {room / 1e9:,.1f} GB"
        raise OutOfMemoryError(f"{what} needs {nbytes / 1e9:,.1f} GB, but {limit}.")


def allocate(nbytes: int) -> Array:
    """Return zeroed bytes that start on a cache line. Large blocks are mapped, so that freeing returns the memory."""
    if nbytes >= HUGE_PAGE:
        return np.frombuffer(map_huge_pages(nbytes), uint8)
    raw = np.zeros(nbytes + CACHE_LINE, uint8)
    start = -raw.ctypes.data % CACHE_LINE
    return raw[start : start + nbytes]


def view_of(memory: Array, offset: int, shape: Shape, dtype: DType, order: Order | None = None) -> Array:
    strides = [stride * dtype.itemsize for stride in dense_strides(shape, order)]
    return np.ndarray(shape, dtype, memory, offset, strides)


def bytes_of(array: Array) -> Array:
    """Return the bytes of a dense array, whatever the order of its axes."""
    return array.ravel("K").view(uint8)


class HostChanges:
    """Every GPU write and `rebind` replaces the token `latest`. Until then, a CPU program's bindings are up to date."""

    latest = object()


class Storage:
    """One array's memory. It is allocated on first use and is zero until written. `version` rises with every write.

    Each GPU that uses it keeps a copy, and a device whose copy is stale fetches the newest. `gpu` is the GPU that the
    user has put it on, if any. Once it is `exposed`, the user may read or write its host memory at any
    time, so a GPU uploads it for every run and downloads it straight after a write.
    """

    __slots__ = (
        "__weakref__",
        "_array",
        "_copies",
        "_newest_on",
        "dtype",
        "exposed",
        "gpu",
        "order",
        "role",
        "shape",
        "version",
    )
    # Whether the value is in another library's memory on a GPU, which that library may read or write at any time.
    is_borrowed = False

    def __init__(
        self, shape: Shape, dtype: DType, order: Order | None = None, role: Role = "tensor", gpu: Device | None = None
    ) -> None:
        self.shape, self.dtype, self.order, self.role, self.gpu = shape, dtype, order, role, gpu
        self.version, self.exposed = 0, False
        self._array: Array | None = None
        # This maps each GPU to the address of its copy, and to the version that the copy holds.
        self._copies: dict[GpuBackend, tuple[Address, int]] = {}
        # This is the GPU whose copy is newer than the host's, if there is one.
        self._newest_on: GpuBackend | None = None

    @staticmethod
    def wrap(array: Array, order: Order | None = None, *, exposed: bool = False) -> "Storage":
        """Return a storage in the memory of `array`, which is dense in `order`. A user's array must be `exposed`."""
        storage = Storage(array.shape, array.dtype, order)
        storage._array, storage.exposed = array, exposed
        return storage

    def rebind(self, array: Array) -> None:
        """Move an exposed storage to other memory of the same layout, whose contents become its value."""
        self._array, self._newest_on = array, None
        self.version += 1
        HostChanges.latest = object()

    def like(self, role: Role) -> "Storage":
        """Return zeros with the same shape, type, layout and device."""
        return Storage(self.shape, self.dtype, self.order, role, self.gpu)

    def view(self, array: Array, order: Order | None) -> "Storage":
        """Return a view onto `array`, which is in this storage's memory. It shares the version of its `base`."""
        return _StorageView(self.base, array, order)

    @property
    def base(self) -> "Storage":
        return self

    @property
    def footprint(self) -> Array | None:
        """An array with the addresses through which the user can reach the value, if any. It must not be read."""
        return self.memory if self.exposed else None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> Array:
        """The current elements on the host, in the logical shape whatever the layout."""
        if queues.pending:
            queues.synchronize(self.base)
        if self._array is None or self._newest_on is not None:
            with _transfer_lock.lock:
                array = self.memory
                if self._newest_on is not None:
                    self._newest_on.download(bytes_of(array), self._copies[self._newest_on][0])
                    self._newest_on = None
                return array
        return self._array

    @property
    def memory(self) -> Array:
        """The host array, without waiting or downloading. It may be stale, so read only its address and strides."""
        if self._array is None:
            with _transfer_lock.lock:  # Two threads must not both allocate, since programs keep the address.
                if self._array is None:
                    require_room(self.shape, self.dtype)
                    self._array = view_of(allocate(self.nbytes), 0, self.shape, self.dtype, self.order)
        return self._array

    def write(self, values: Array | float) -> "Storage":
        if queues.pending:
            queues.synchronize(self.base)
        self.memory[...] = values
        self._newest_on = None
        self.version += 1
        return self

    def assign(self, value: "Array | float | Storage") -> "Storage":
        """Write `value`. A storage with the same layout and on the same GPU is copied on that GPU."""
        if isinstance(value, Storage) and value.base is self.base:
            value = value.snapshot()  # The two may overlap.
        if not isinstance(value, Storage):
            return self.write(value)
        if queues.pending:
            queues.synchronize(value.base)
            queues.synchronize(self.base)
        gpu = value._current_gpu
        has_same_layout = (value.shape, value.dtype, value.order) == (self.shape, self.dtype, self.order)
        if gpu is None or not (has_same_layout and self.nbytes) or self._current_gpu is not gpu:
            return self.write(value.array)
        gpu.copy(self.on(gpu, read=False), value.on(gpu), self.nbytes)
        self.written_on(gpu)
        return self

    def snapshot(self) -> "Array | Storage":
        """Return a copy that `assign` can restore, made without a transfer between devices."""
        if queues.pending:
            queues.synchronize(self.base)
        gpu = self.base._newest_on
        if gpu is None or not self.nbytes:
            return self.array.copy()
        copy = self.like("tensor")
        gpu.copy(copy.on(gpu, read=False), self.on(gpu), self.nbytes)
        copy.written_on(gpu)
        return copy

    @property
    def _current_gpu(self) -> GpuBackend | None:
        """The GPU that holds the newest value, or else the one that the user has put the storage on."""
        backend = None if self.exposed else self.base._newest_on or (self.gpu and self.gpu._backend)
        return backend if isinstance(backend, GpuBackend) else None

    def on(self, gpu: GpuBackend, *, read: bool = True) -> Address:
        """Return the address of the copy on `gpu`. With `read`, that copy is brought up to date first."""
        address, version = self._copies.get(gpu) or (Address(gpu.allocate(self.nbytes)), -1)  # -1 is always stale.
        if read and self.nbytes and (version != self.version or self.exposed):
            if self._array is None and self._newest_on is None:
                gpu.fill(address, 0, self.nbytes)
            else:
                gpu.upload(address, bytes_of(self.array))
            version = self.version
        self._copies[gpu] = address, version
        return address

    def upload(self) -> "Storage":
        """Start the upload to the storage's GPU at once, instead of waiting for its first use."""
        if self.gpu is not None:
            assert isinstance(self.gpu._backend, GpuBackend)
            self.on(self.gpu._backend)
        return self

    def written_on(self, gpu: GpuBackend) -> None:
        """Record that work has been queued which overwrites the whole copy on `gpu`."""
        with _transfer_lock.lock:
            self.version += 1
            self._copies[gpu] = self._copies[gpu][0], self.version
            self._newest_on = gpu if self.nbytes else None
            HostChanges.latest = object()
        if self.exposed:
            _ = self.array  # Reading it downloads the value to the user's memory.

    def __reduce__(self) -> tuple[Any, ...]:
        with between_steps([self]):
            array = self.array.copy("K") if self.role != "tensor" else self.array
        return _restored, (self.shape, self.dtype, self.order, self.role, self.gpu and self.gpu.name), (array,)

    def __setstate__(self, state: tuple[Array]) -> None:
        self.write(state[0])


def between_steps(reads: Iterable[Storage], writes: Iterable[Storage] = ()) -> contextlib.AbstractContextManager[None]:
    """Return a context in which no other thread's program writes these storages, or reads those in `writes`."""
    accesses = queues.AccessSet(frozenset(x.base for x in reads), frozenset(x.base for x in writes))
    return queues.locked(lambda: accesses)


def _restored(shape: Shape, dtype: DType, order: Order | None, role: Role, gpu: str | None) -> Storage:
    """Return an empty storage for unpickling. It is on the CPU if this machine lacks its GPU."""
    with contextlib.suppress(Error):
        return Storage(shape, dtype, order, role, Device(gpu) if gpu else None)
    return Storage(shape, dtype, order, role)


class _StorageView(Storage):
    """A view of another storage's memory. On a GPU it is an offset into that storage's copy.

    It has a GPU copy of its own in two cases: if that offset is misaligned for kernels, and if the other storage is
    exposed, where each run would otherwise transfer all of that storage.
    """

    __slots__ = ("_base",)

    def __init__(self, base: Storage, array: Array, order: Order | None) -> None:
        self._base, self._array = base, array
        self.shape, self.dtype, self.order, self.role = array.shape, array.dtype, order, base.role
        self.gpu, self._copies, self._newest_on = base.gpu, {}, None

    @property
    def base(self) -> Storage:
        return self._base

    @property
    def array(self) -> Array:
        if queues.pending or self._base._newest_on is not None:
            _ = self._base.array  # Reading it waits for submitted runs, and downloads the newest value.
        return self.memory if self._newest_on is None else super().array

    def write(self, values: Array | float) -> Storage:
        if self.nbytes == self._base.nbytes:
            super().write(values)
            self._base._newest_on = None
            return self
        _ = self.array  # The elements outside the view must be downloaded before the host's copy becomes the newest.
        return super().write(values)

    def on(self, gpu: GpuBackend, *, read: bool = True) -> Address:
        if self.exposed or not self.nbytes:
            return super().on(gpu, read=read)
        address = self._address_in_base(gpu, read=read)
        if address.offset % MAX_ACCESS_BYTES == 0:
            return address
        own = super().on(gpu, read=False)
        if read:
            gpu.copy(own, address, self.nbytes)
        return own

    def _address_in_base(self, gpu: GpuBackend, *, read: bool) -> Address:
        allocation = self._base.on(gpu, read=read or self.nbytes < self._base.nbytes).allocation
        return Address(allocation, self.memory.ctypes.data - self._base.memory.ctypes.data)

    def written_on(self, gpu: GpuBackend) -> None:
        if self.exposed:
            super().written_on(gpu)
        elif self.nbytes:
            if gpu in self._copies:
                gpu.copy(self._address_in_base(gpu, read=False), self._copies[gpu][0], self.nbytes)
            self._base.written_on(gpu)

    @property
    def exposed(self) -> bool:
        return self._base.exposed

    @exposed.setter
    def exposed(self, exposed: bool) -> None:
        self._base.exposed = exposed

    @property
    def version(self) -> int:
        return self._base.version

    @version.setter
    def version(self, version: int) -> None:
        self._base.version = version
