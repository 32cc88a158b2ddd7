"""Memory of results that the caller has dropped. Faulting in new pages takes longer than most kernels do."""

import weakref
from collections import Counter
from collections.abc import Sequence

import numpy as np

from gradkiln._dtypes import Array, uint8
from gradkiln.runtime.storage import allocate


class Spares:
    """Keeps at most one set of blocks, of the sizes that were last asked for."""

    def __init__(self) -> None:
        self._sizes: Sequence[int] = ()
        self._blocks: dict[int, list[Array]] = {}
        self._room = Counter[int]()

    def take(self, sizes: Sequence[int]) -> list[Array]:
        """Bytes that hold anything. Each comes back once nothing refers to it."""
        if sizes != self._sizes:
            self._sizes, self._room = sizes, Counter(sizes)
            self._blocks = {size: self._blocks.get(size, []) for size in sizes}
        lent = []
        for size in sizes:
            block = self._blocks[size].pop() if self._blocks[size] else allocate(size)
            # Views of an array refer to the first one that does not lie in another, which a memoryview hides.
            lent.append(np.frombuffer(block.data, uint8))
            weakref.finalize(lent[-1], _give_back, weakref.ref(self), block).atexit = False
        return lent


def _give_back(owner: weakref.ref[Spares], block: Array) -> None:
    spares = owner()
    blocks = spares._blocks.get(block.size) if spares else None
    if spares and blocks is not None and len(blocks) < spares._room[block.size]:
        blocks.append(block)
