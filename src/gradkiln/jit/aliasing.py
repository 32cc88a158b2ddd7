"""Detects aliasing between a tensor that a compiled function changes in place and the others that it uses.

A trace assumes that its arguments and the storage that it closes over are all separate memory. An argument that is a
view of a tensor in the closure is traced as that view, so that writes reach it as in PyTorch. Any other sharing, such
as through NumPy, raises an error.
"""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from gradkiln._dtypes import Array
from gradkiln._errors import UsageError
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.base import TensorBase


class AliasChecker:
    """Checks each call for aliasing. `mutated` has the positions of the arguments that the program writes.

    `constants` are the NumPy arrays that the trace has copied into the graph.
    """

    def __init__(
        self, states: Collection[Storage], written: Collection[Storage], mutated: Sequence[int], constants: list[Array]
    ) -> None:
        self._states, self._written, self._mutated = frozenset(states), frozenset(written), mutated
        # Parameters, buffers and optimizer state never share memory with a NumPy array.
        self._sharable = [storage for storage in states if storage.role in ("tensor", "gradient")]
        self.may_alias_arrays = bool(mutated) or not self._written.isdisjoint(self._sharable)
        self._constants = constants if mutated else []
        exposed = [storage for storage in self._sharable if storage.exposed]
        for storage in self._written.intersection(exposed):
            others = [*constants, *(other.memory for other in exposed if other is not storage)]
            if any(_overlap(storage.memory, other) for other in others):
                raise UsageError(_message("a tensor", "an array or tensor that the function also uses"))

    def views_of_state(self, leaves: Sequence[Any], data: Sequence[Any]) -> list[int]:
        """Return the positions of the arguments that must be traced as views. `data` is None for static ones."""
        if not (self._written or self._mutated):
            return []
        storages = {
            number: leaf._root._storage
            for number, (leaf, value) in enumerate(zip(leaves, data, strict=True))
            if value is not None and isinstance(leaf, TensorBase)
        }
        views = [
            number
            for number, storage in storages.items()
            if storage in self._written or (number in self._mutated and storage in self._states)
        ]
        if self.may_alias_arrays and not views:
            memories = enumerate(x.footprint if isinstance(x, Storage) else x for x in data)
            self._require_separate(storages, {n: x for n, x in memories if isinstance(x, np.ndarray)})
        return views

    def _require_separate(self, storages: dict[int, Storage | None], arrays: dict[int, Array]) -> None:
        for number in self._mutated:
            others = [other for other in {*storages, *arrays} if other != number]
            if any(storages.get(other) is storages[number] for other in others) or any(
                number in arrays and other in arrays and _overlap(arrays[number], arrays[other]) for other in others
            ):
                raise UsageError(_message("an argument", "another argument"))
            if number in arrays and any(_overlap(arrays[number], constant) for constant in self._constants):
                raise UsageError(_message("an argument", "an array that the function closes over"))
        for storage in self._sharable:
            for number, array in arrays.items() if storage.exposed else ():
                if (storage in self._written or number in self._mutated) and _overlap(storage.memory, array):
                    raise UsageError(_message("a tensor", "an array or tensor that the function also uses"))


def _overlap(one: Array, other: Array) -> bool:
    return np.may_share_memory(one, other) and np.shares_memory(one, other)


def _message(written: str, other: str) -> str:
    return f"{written} that is changed in place shares its memory with {other}.\nUse a copy, from clone() or copy()."
