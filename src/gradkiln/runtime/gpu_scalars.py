"""Keeps single numbers side by side on a GPU, so that one transfer moves them all. Each transfer takes microseconds."""

from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from gradkiln._dtypes import Array
from gradkiln.backends.gpu.allocator import Allocation
from gradkiln.backends.gpu.backend import Address, GpuBackend
from gradkiln.graph.node import Node
from gradkiln.loops.builder import MAX_ACCESS_BYTES
from gradkiln.runtime.storage import view_of


class ScalarBlock:
    """Memory for nodes of one element, outside the arena. `on_host` has their values, to upload or as downloaded."""

    def __init__(self, gpu: GpuBackend, nodes: Iterable[Node]) -> None:
        self._gpu = gpu
        self._offsets = {node: number * MAX_ACCESS_BYTES for number, node in enumerate(dict.fromkeys(nodes))}
        self._bytes = np.zeros(len(self._offsets) * MAX_ACCESS_BYTES, np.uint8)
        self._allocation = gpu.allocate(self._bytes.size)
        self.on_host: dict[Node, Array] = {
            x: view_of(self._bytes, n, x.shape, x.dtype) for x, n in self._offsets.items()
        }

    def bindings(self, overwrites: Mapping[Node, Node]) -> Iterator[tuple[Node, tuple[Allocation, int]]]:
        """Yield where each node is, and also each that is computed in the same memory before or after it."""
        by_owner = {overwrites.get(node, node): offset for node, offset in self._offsets.items()}
        for node in (*by_owner, *overwrites):
            if (offset := by_owner.get(overwrites.get(node, node))) is not None:
                yield node, (self._allocation, offset)

    def upload(self) -> None:
        if self._offsets:
            self._gpu.upload(Address(self._allocation), self._bytes)

    def download(self) -> None:
        if self._offsets:
            self._gpu.download(self._bytes, Address(self._allocation))
