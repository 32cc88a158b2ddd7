"""A device that a driver has listed."""

import threading
from collections.abc import Callable

from gradkiln.backends.gpu.backend import Description, GpuBackend


class Found:
    """Opening takes time and memory on the device, so it waits for the first use, and happens once."""

    def __init__(self, description: Description, open: Callable[[], GpuBackend]) -> None:
        self.description, self._open = description, open
        self._backend: GpuBackend | None = None
        self._lock = threading.Lock()

    @property
    def backend(self) -> GpuBackend:
        with self._lock:
            if self._backend is None:
                self._backend = self._open()
            return self._backend
