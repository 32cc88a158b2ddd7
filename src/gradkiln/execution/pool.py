"""The memory that executors share."""

import math
import threading
from collections import defaultdict
from collections.abc import Mapping

from gradkiln._dtypes import uint8
from gradkiln.execution.arrays import Bound, in_block
from gradkiln.execution.definition import Spec
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device, home_for
from gradkiln.runtime.storage import Storage


class Pool:
    """`user` stands for the forward pass whose values it holds."""

    def __init__(self) -> None:
        self._turns = Arena()  # for its lock, which survives a fork
        self.user: object = None
        # For each device and segment on it: the intermediates, and what is derived from weights.
        self._arenas: dict[tuple[Device, int], tuple[Arena, Arena]] = defaultdict(lambda: (Arena(), Arena()))
        self._blocks: dict[Device, list[Storage]] = defaultdict(list)

    @property
    def lock(self) -> threading.RLock:
        return self._turns.lock

    def arenas(self, device: Device, number: int) -> tuple[Arena, Arena]:
        return self._arenas[device, number]

    def outputs(self, specs: Mapping[str, Spec], devices: Mapping[str, Device], taken: list[Bound]) -> dict[str, Bound]:
        """The largest first, each in the smallest block that fits. New blocks join the pool.

        `taken` are the executor's other arrays, which may be the outputs of one that it shares with.
        """
        sizes = {name: math.prod(spec.shape) * spec.dtype.itemsize for name, spec in specs.items()}
        used, found = {bound.storage.whole for bound in taken}, {}
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True):
            blocks = self._blocks[devices[name]]
            block = min(
                (x for x in blocks if x.nbytes >= sizes[name] and x not in used), key=lambda x: x.nbytes, default=None
            )
            if block is None:
                blocks.append(block := Storage((sizes[name],), uint8, home=home_for(devices[name])))
            used.add(block)
            found[name] = in_block(block, specs[name])
        return found
