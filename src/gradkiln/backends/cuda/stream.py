"""A device's context, and the one queue that all of our work on it goes through."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from cuda.bindings import driver as cu

from gradkiln.backends.cuda.driver import call


class Stream:
    """A context and stream that last as long as the process, whose end frees them.

    The context is the device's primary one, which PyTorch and other libraries share. Its flags are left alone.

    Work goes on a stream of our own, or on the one that `choose` returns. It stays in order when that stream changes.
    """

    def __init__(self, device: cu.CUdevice, require_own_process: Callable[[], None]) -> None:
        self._require_own_process = require_own_process
        self._abandoned: deque[tuple[Any, Any]] = deque()
        self._context = call(cu.cuDevicePrimaryCtxRetain, device)
        with self.current():
            own = self.handle = int(call(cu.cuStreamCreate, int(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            self._handover = call(cu.cuEventCreate, int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        self.choose: Callable[[], int] = lambda: own
        self._queueing = threading.Lock()

    @contextmanager
    def current(self) -> Iterator[None]:
        """Make the context current, as most driver calls require, and restore the thread's own context afterwards."""
        self._require_own_process()
        call(cu.cuCtxPushCurrent, self._context)
        try:
            while self._abandoned:
                self._destroy_one()
            yield
        finally:
            call(cu.cuCtxPopCurrent)

    @contextmanager
    def queue(self) -> Iterator[int]:
        """Yield the stream to put work on, which follows all our earlier work."""
        with self.current(), self._queueing:
            if (chosen := self.choose()) != self.handle:
                call(cu.cuEventRecord, self._handover, self.handle)
                call(cu.cuStreamWaitEvent, chosen, self._handover, 0)
                self.handle = chosen
            yield chosen

    def destroy_later(self, destroy: Any, handle: Any) -> None:
        """Destroy a handle later, since a finaliser may run on any thread, in a forked child, or after shutdown."""
        self._abandoned.append((destroy, handle))

    def _destroy_one(self) -> None:
        try:
            destroy, handle = self._abandoned.popleft()
        except IndexError:  # Another thread took the last one.
            return
        call(destroy, handle)

    def wait(self) -> None:
        with self.current():
            call(cu.cuStreamSynchronize, self.handle)


class HandleOwner:
    """Owns handles, and destroys them in reverse order when it is freed. It holds `keep_alive` until then."""

    def __init__(self, stream: Stream, keep_alive: object = None) -> None:
        self._stream, self._keep_alive = stream, keep_alive
        self._owned: list[tuple[Any, Any]] = []

    def own(self, handle: Any, destroy: Any) -> Any:
        self._owned.append((destroy, handle))
        return handle

    def __del__(self) -> None:
        for destroy, handle in self._owned[::-1]:
            self._stream.destroy_later(destroy, handle)
