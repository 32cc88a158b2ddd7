"""The block of memory that the programs of one function or trainer share, one run at a time."""

import itertools
import operator
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from gradkiln._dtypes import Array, uint8
from gradkiln._system import at_fork
from gradkiln.backends.gpu.allocator import Allocation
from gradkiln.backends.gpu.backend import GpuBackend
from gradkiln.runtime.buffer_pool import BufferPool, StepPool
from gradkiln.runtime.storage import allocate

# A function that is compiled for many shapes keeps at most this many copies of its packed weights.
_MAX_DERIVED_ARENAS = 4


class _ArenaClient(Protocol):
    def release_arenas(self) -> None: ...


class Arena:
    """Grows to fit the largest program that has used it. `owner` identifies the run whose values it still holds."""

    def __init__(self) -> None:
        self.memory, self.buffer_pool = allocate(0), BufferPool()
        self._on_gpus: dict[GpuBackend, list[Allocation]] = {}
        self._host_pool = StepPool[Array]()
        self._gpu_pools: dict[GpuBackend, StepPool[Allocation]] = defaultdict(StepPool)
        self.lock = threading.RLock()
        # A submitted run never takes `call_lock`, so a caller that holds it can wait for the run without deadlock.
        self.call_lock = threading.RLock()
        self.owner: object = None
        self._clients = weakref.WeakSet[_ArenaClient]()
        self._derived_arenas: deque[Arena] = deque()
        _arenas.add(self)

    def next_derived_arena(self) -> "Arena":
        """Return an arena for a program's packed weights. Past the limit, programs share arenas and must repack."""
        arenas = self._derived_arenas
        arenas.append(Arena() if len(arenas) < _MAX_DERIVED_ARENAS else arenas.popleft())
        return arenas[-1]

    def reserve(self, nbytes: int, client: _ArenaClient) -> Array:
        """Return at least `nbytes` of host memory. If the arena grows, all its clients must release the old block."""
        if nbytes > self.memory.size:
            self._release()
            self.memory = allocate(nbytes)
        self._clients.add(client)
        return self.memory

    def reserve_on(self, gpu: GpuBackend, sizes: Sequence[int], client: _ArenaClient) -> list[Allocation]:
        """Return memory on a GPU in pieces of at least these sizes, since a GPU may limit the size of an allocation."""
        pieces = self._on_gpus.setdefault(gpu, [])
        held = [piece.nbytes for piece in pieces]
        if len(sizes) > len(held) or any(map(operator.gt, sizes, held)):
            self._release()
            pieces.clear()
            pieces += [gpu.allocate(max(pair)) for pair in itertools.zip_longest(sizes, held, fillvalue=0)]
        self._clients.add(client)
        return pieces

    def lend(self, nbytes: int) -> Array:
        """Return uninitialised host memory outside the arena, which is recycled once nothing refers to it."""
        block = self._host_pool.take(nbytes, allocate)
        self._host_pool.lend(block, nbytes, array := np.frombuffer(block.data, uint8))  # See `BufferPool.take`.
        return array

    def lend_on(self, gpu: GpuBackend, nbytes: int, holder: object) -> Allocation:
        """Return uninitialised memory on a GPU, outside the arena, which is recycled once `holder` is dropped.

        The GPU's allocator would recycle it too, but as another `Allocation`, so every step would patch its launches.
        """

        def new_block(nbytes: int) -> Allocation:
            self._release()  # Recorded launches would keep alive the blocks that the pool has dropped.
            return gpu.allocate(nbytes)

        block = self._gpu_pools[gpu].take(nbytes, new_block)
        self._gpu_pools[gpu].lend(block, nbytes, holder)
        return block

    def free_spares(self) -> None:
        """Free the host memory that `lend` has got back, after a run whose needs will not recur."""
        with self.lock:
            self._host_pool.free_spares()

    def _release(self) -> None:
        for client in self._clients:
            client.release_arenas()
        self.owner = None


_arenas = weakref.WeakSet[Arena]()


def _renew_locks() -> None:
    """Replace the locks in a forked child, where the thread that held one may not exist."""
    for arena in _arenas:
        arena.lock, arena.call_lock = threading.RLock(), threading.RLock()


at_fork(after_in_child=_renew_locks)
