"""Reuses the memory of results that the caller has dropped, since faulting in pages is slower than most kernels."""

import weakref
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np

from gradkiln._dtypes import Array, uint8
from gradkiln.runtime.storage import allocate

BlockT = TypeVar("BlockT")

# A `StepPool` counts at least this many requests as recent.
_MIN_HISTORY = 16


class BufferPool:
    """Keeps as many free blocks of each size as the latest call of `take` asked for, and no others."""

    def __init__(self) -> None:
        self._sizes: Sequence[int] = ()
        self._blocks: dict[int, list[Array]] = {}
        self._capacity = Counter[int]()

    def take(self, sizes: Sequence[int]) -> list[Array]:
        """Return an uninitialised block of each size. A block returns to the pool once nothing refers to it."""
        if sizes != self._sizes:
            self._sizes, self._capacity = sizes, Counter(sizes)
            self._blocks = {size: self._blocks.get(size, []) for size in sizes}
        taken = []
        for size in sizes:
            block = self._blocks[size].pop() if self._blocks[size] else allocate(size)
            # A NumPy view keeps only its base array alive. An array that is made from a memoryview is itself such a
            # base, so the finaliser below runs only after the last view of the result is gone.
            taken.append(np.frombuffer(block.data, uint8))
            weakref.finalize(taken[-1], _recycle, weakref.ref(self), block).atexit = False
        return taken


def _recycle(owner: weakref.ref[BufferPool], block: Array) -> None:
    pool = owner()
    blocks = pool._blocks.get(block.size) if pool else None
    if pool and blocks is not None and len(blocks) < pool._capacity[block.size]:
        blocks.append(block)


@dataclass
class _Spare(Generic[BlockT]):
    block: BlockT
    nbytes: int
    # The number of the request before which the block came back.
    since: int


class StepPool(Generic[BlockT]):
    """Recycles blocks that live for much of a training step, in which several programs may run several times.

    It frees a spare block that no recent request has taken. Before it makes a new block, it also frees the oldest
    spares until the rest take no more bytes than were recently in use at once, so that varying sizes do not pile up.
    """

    def __init__(self) -> None:
        # A finaliser may run on any thread and under any lock, so it only queues its block.
        self._returned: deque[tuple[int, BlockT]] = deque()
        self._spares: deque[_Spare[BlockT]] = deque()
        self._requests = self._lent_blocks = self._lent_bytes = 0
        # The bytes that were in use after each recent request.
        self._history: deque[int] = deque()

    def take(self, nbytes: int, new_block: Callable[[int], BlockT]) -> BlockT:
        """Return the most recently used spare block of this size, or else a new one. Pass it on to `lend`."""
        self._record_request(nbytes)
        spares = self._spares
        for number, spare in enumerate(reversed(spares)):
            if spare.nbytes == nbytes:
                del spares[-1 - number]
                return spare.block
        excess = sum(spare.nbytes for spare in spares) - max(self._history)
        while excess > 0:
            excess -= spares.popleft().nbytes
        return new_block(nbytes)

    def _record_request(self, nbytes: int) -> None:
        self._requests += 1
        self._collect_returned()
        # A step takes each block about once, so this many requests span more than one step.
        recent = _MIN_HISTORY + 2 * (self._lent_blocks + len(self._spares))
        self._history.append(self._lent_bytes + nbytes)
        while len(self._history) > recent:
            self._history.popleft()
        while self._spares and self._spares[0].since < self._requests - recent:
            self._spares.popleft()

    def _collect_returned(self) -> None:
        while self._returned:
            size, block = self._returned.popleft()
            self._spares.append(_Spare(block, size, self._requests))
            self._lent_blocks, self._lent_bytes = self._lent_blocks - 1, self._lent_bytes - size

    def free_spares(self) -> None:
        self._collect_returned()
        self._spares.clear()

    def lend(self, block: BlockT, nbytes: int, holder: object) -> None:
        """Count the block as in use until `holder` is dropped."""
        self._lent_blocks, self._lent_bytes = self._lent_blocks + 1, self._lent_bytes + nbytes
        weakref.finalize(holder, _give_back, weakref.ref(self), nbytes, block).atexit = False


def _give_back(owner: weakref.ref[StepPool[BlockT]], nbytes: int, block: BlockT) -> None:
    if pool := owner():
        pool._returned.append((nbytes, block))
