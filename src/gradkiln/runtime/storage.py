"""Memory that outlives a run."""

import contextlib
import math
import mmap
import threading
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, uint8
from gradkiln._errors import Error
from gradkiln.backends.gpu.backend import Address, GpuBackend
from gradkiln.graph.graph import Role
from gradkiln.graph.node import Order
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.loops.index import dense_strides
from gradkiln.runtime.device import Device

_HUGE_PAGE = 2 << 20
_transfers = threading.RLock()


def allocate(nbytes: int) -> Array:
    """Zeroed bytes on a cache line. Large blocks are mapped, so that freeing them gives the memory back."""
    if nbytes < _HUGE_PAGE:
        raw, alignment = np.zeros(nbytes + CACHE_LINE, uint8), CACHE_LINE
    else:
        mapping = mmap.mmap(-1, nbytes + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        raw, alignment = np.frombuffer(mapping, uint8), _HUGE_PAGE
    start = -raw.ctypes.data % alignment
    if alignment == _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # a kernel built without huge pages
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // _HUGE_PAGE * _HUGE_PAGE)
    return raw[start : start + nbytes]


def view_of(memory: Array, offset: int, shape: Shape, dtype: DType, order: Order | None = None) -> Array:
    strides = [stride * dtype.itemsize for stride in dense_strides(shape, order)]
    return np.ndarray(shape, dtype, memory, offset, strides)


def bytes_of(array: Array) -> Array:
    """The memory of an array that has no gaps, whatever the order of its axes."""
    return array.ravel("K").view(uint8)


class GpuWrites:
    """`latest` is another object after each write by a GPU, so that the CPU need not look while it stays the same."""

    latest = object()


class Storage:
    """One array's memory, zero until written and allocated when first used. `version` rises with every write.

    It has one value. Each GPU that uses it keeps a copy, and whoever finds theirs old fetches the new one. `home` is
    the GPU that the user has put it on, if any. Once it is `exposed`, the user may hold its memory on the host and
    read or write that unseen, so a GPU fetches it for every run and sends it back at once.
    """

    __slots__ = ("_ahead", "_array", "_copies", "dtype", "exposed", "home", "order", "role", "shape", "version")

    def __init__(
        self, shape: Shape, dtype: DType, order: Order | None = None, role: Role = "tensor", home: Device | None = None
    ) -> None:
        self.shape, self.dtype, self.order, self.role, self.home = shape, dtype, order, role, home
        self.version, self.exposed = 0, False
        self._array: Array | None = None
        # Each with the version that it holds.
        self._copies: dict[GpuBackend, tuple[Address, int]] = {}
        # The GPU whose copy is newer than the host's.
        self._ahead: GpuBackend | None = None

    @staticmethod
    def owning(array: Array, *, exposed: bool = False) -> "Storage":
        """Takes over a row-major array."""
        storage = Storage(array.shape, array.dtype)
        storage._array, storage.exposed = array, exposed
        return storage

    def like(self, role: Role) -> "Storage":
        """Zeros in the same shape, layout and place."""
        return Storage(self.shape, self.dtype, self.order, role, self.home)

    def part(self, array: Array, order: Order | None) -> "Storage":
        """For an array that lies in this one's memory. A write to either counts as a write to both."""
        return _Part(self.whole, array, order)

    @property
    def whole(self) -> "Storage":
        return self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def array(self) -> Array:
        """In the logical shape, whatever the layout."""
        if self._array is None or self._ahead is not None:
            with _transfers:
                array = self._on_host()
                if self._ahead is not None:
                    self._ahead.download(bytes_of(array), self._copies[self._ahead][0])
                    self._ahead = None
                return array
        return self._array

    def _on_host(self) -> Array:
        if self._array is None:
            self._array = view_of(allocate(self.nbytes), 0, self.shape, self.dtype, self.order)
        return self._array

    def write(self, values: Array | float) -> "Storage":
        self._on_host()[...] = values
        self._ahead = None
        self.version += 1
        return self

    def on(self, gpu: GpuBackend, *, read: bool = True) -> Address:
        """Its copy there, which holds its value unless that will not be `read`."""
        address, version = self._copies.get(gpu) or (Address(gpu.allocate(self.nbytes)), -1)
        if read and self.nbytes and (version != self.version or self.exposed):
            if self._array is None and self._ahead is None:
                gpu.fill(address, 0, self.nbytes)
            else:
                gpu.upload(address, bytes_of(self.array))
            version = self.version
        self._copies[gpu] = address, version
        return address

    def sent_home(self) -> "Storage":
        """Starts the transfer now rather than on first use."""
        if self.home is not None:
            assert isinstance(self.home._backend, GpuBackend)
            self.on(self.home._backend)
        return self

    def written_on(self, gpu: GpuBackend) -> None:
        """Told that work which writes all of its copy there has been queued."""
        with _transfers:
            self.version += 1
            self._copies[gpu], self._ahead = (self._copies[gpu][0], self.version), gpu if self.nbytes else None
            GpuWrites.latest = object()
        if self.exposed:
            _ = self.array

    def __reduce__(self) -> tuple[Any, ...]:
        return _restored, (self.shape, self.dtype, self.order, self.role, self.home and self.home.name), (self.array,)

    def __setstate__(self, state: tuple[Array]) -> None:
        self.write(state[0])


def _restored(shape: Shape, dtype: DType, order: Order | None, role: Role, home: str | None) -> Storage:
    """On a machine that lacks its GPU, it lies on the CPU."""
    with contextlib.suppress(Error):
        return Storage(shape, dtype, order, role, Device(home) if home else None)
    return Storage(shape, dtype, order, role)


class _Part(Storage):
    __slots__ = ("_whole",)

    def __init__(self, whole: Storage, array: Array, order: Order | None) -> None:
        self._whole, self._array = whole, array
        self.shape, self.dtype, self.order, self.role = array.shape, array.dtype, order, whole.role
        self.home, self._copies, self._ahead = whole.home, {}, None
        self.exposed = whole.exposed = True

    @property
    def whole(self) -> Storage:
        return self._whole

    @property
    def version(self) -> int:
        return self._whole.version

    @version.setter
    def version(self, version: int) -> None:
        self._whole.version = version
