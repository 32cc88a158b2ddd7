"""A caching allocator of GPU memory. Drivers allocate slowly and free synchronously, so dropped buffers are reused."""

import gc
import threading
from collections import deque
from typing import Any, NamedTuple, Protocol

from gradkiln._errors import OutOfMemoryError

_GRANULARITY = 256  # Sizes are rounded up to a multiple of this, so that similar requests can share buffers.
_MAX_FREE_SHARE = 1 / 16  # Cached buffers may take this share of device memory. Other programs need the rest.


class Driver(Protocol):
    def new_buffer(self, nbytes: int) -> Any: ...

    def free_buffer(self, handle: Any) -> None: ...


class Allocation:
    __slots__ = ("_dropped", "handle", "nbytes")

    def __init__(self, handle: Any, nbytes: int, dropped: deque[tuple[int, Any]]) -> None:
        self.handle, self.nbytes, self._dropped = handle, nbytes, dropped

    def __del__(self) -> None:
        # A finaliser may run on any thread and under any lock, so it only queues the buffer.
        self._dropped.append((self.nbytes, self.handle))


class Borrowed(NamedTuple):
    """Memory that another library owns. It compares by address, so launches are patched only when that changes."""

    handle: Any
    nbytes: int


class Allocator:
    """Hands a buffer out again even while queued work still uses it, which is safe because the queue is in order."""

    def __init__(self, model: str, total: int, largest: int, driver: Driver) -> None:
        self._model, self._total, self._largest, self._driver = model, total, largest, driver
        self._dropped: deque[tuple[int, Any]] = deque()
        # The free buffers are keyed by size, with the least recently dropped size first.
        self._free: dict[int, list[Any]] = {}
        self._free_bytes = self._held_bytes = 0
        self._lock = threading.Lock()

    def require_one_piece(self, nbytes: int) -> None:
        if nbytes > self._largest:
            raise OutOfMemoryError(
                f"an array of {nbytes / 1e6:,.0f} MB is needed, but {self._model} allows only "
                f"{self._largest / 1e6:,.0f} MB in one piece.\nA smaller batch needs smaller arrays."
            )

    def allocate(self, nbytes: int) -> Allocation:
        self.require_one_piece(nbytes)
        nbytes = min(-(-max(nbytes, 1) // _GRANULARITY) * _GRANULARITY, self._largest)
        with self._lock:
            self._trim(int(self._total * _MAX_FREE_SHARE))
            if nbytes in self._free:
                return Allocation(self._take(nbytes), nbytes, self._dropped)
            if (handle := self._new(nbytes)) is None:
                gc.collect()
                self._trim(0)
                handle = self._new(nbytes)
        if handle is None:
            raise OutOfMemoryError(
                f"{self._model} has no room for {nbytes / 1e6:,.0f} MB more. This process holds "
                f"{self._held_bytes / 1e6:,.0f} of its {self._total / 1e6:,.0f} MB.\n"
                "A smaller batch needs a smaller arena."
            )
        return Allocation(handle, nbytes, self._dropped)

    def _new(self, nbytes: int) -> Any:
        """Return a new buffer or None. The total is checked here, since OpenCL drivers overcommit and fail later."""
        handle = self._driver.new_buffer(nbytes) if self._held_bytes + nbytes <= self._total else None
        self._held_bytes += 0 if handle is None else nbytes
        return handle

    def _take(self, nbytes: int) -> Any:
        handle = self._free[nbytes].pop()
        if not self._free[nbytes]:
            del self._free[nbytes]
        self._free_bytes -= nbytes
        return handle

    def _trim(self, max_free: int) -> None:
        while self._dropped:
            nbytes, handle = self._dropped.popleft()
            self._free[nbytes] = self._free.pop(nbytes, [])
            self._free[nbytes].append(handle)
            self._free_bytes += nbytes
        while self._free_bytes > max_free:
            nbytes = next(iter(self._free))
            self._held_bytes -= nbytes
            self._driver.free_buffer(self._take(nbytes))
