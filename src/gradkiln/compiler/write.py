"""Writes the code of kernels, each kind once."""

import itertools
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from gradkiln.backends.backend import Backend
from gradkiln.compiler.structure import structure_of
from gradkiln.graph.node import Node
from gradkiln.kernels.fusion import FusedBody, Fusion
from gradkiln.loops.builder import Builder


@dataclass(frozen=True)
class Code:
    source: str
    tasks: int
    threads: int
    scratch_bytes: int
    # Each argument's place among the owners that `structure_of` lists.
    places: tuple[int, ...]


class Writer:
    def __init__(self, overwrites: Mapping[Node, Node], backend: Backend) -> None:
        self._overwrites, self._backend = overwrites, backend
        self._written: dict[Hashable, Code] = {}

    def code(self, fusion: Fusion, gates: Sequence[Sequence[Node]]) -> tuple[Code, list[Node], dict[Node, int]]:
        """With the fusion's own arguments, and the bytes into some of them at which they are passed.

        Each of `gates` is a loop's step and the number to take. The kernel does nothing unless the first is the less.
        """
        structure = structure_of(fusion, self._overwrites, self._backend.schedules.alignment)
        code = self._written.get((structure.key, len(gates)))
        if code is None:
            k = Builder()
            for gate in gates:
                step, steps = (k.load(k.argument(node.dtype), 0) for node in gate)
                k.proceed_if(step < steps)
            body = FusedBody(k, fusion, self._overwrites, structure.slices)
            self._backend.schedules.emit(k, body)
            source, places = self._backend.render(k.kernel), tuple(map(structure.owners.index, body.buffers))
            code = Code(source, k.kernel.tasks, k.kernel.threads, k.kernel.scratch_bytes, places)
            self._written[structure.key, len(gates)] = code
        arguments = [*itertools.chain(*gates), *(structure.owners[place] for place in code.places)]
        return code, arguments, structure.shifts
