"""Guards the copies that PyTorch would not make at some values of the run-time sizes.

`contiguous` and `reshape` return a view if they can, as where an axis has length 1 or a slice takes a whole axis. A
trace makes the copy that other lengths need. Only a later write, to the copy or to its source, can show the difference.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import torch

from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.context import active


@dataclass
class _Copy:
    roots: tuple[TracedValue, TracedValue]
    versions: list[object]
    guard: Callable[[], object]


def _versions(roots: tuple[TracedValue, ...]) -> list[object]:
    return [root.tensor._version_in(active()) for root in roots]


class AssumedCopies:
    def __init__(self) -> None:
        self._copies: list[_Copy] = []

    def note(self, op: Any, source: Any, kwargs: Any, result: Any) -> None:
        """Take note of a call of an operator that may return a view."""
        if not (isinstance(source, TracedTensor) and isinstance(result, TracedTensor)):
            return
        layout, roots = source._value.layout, (source._value.root, result._value.root)
        is_conversion = (layout.dtype, layout.device) != (result.dtype, result.device)
        if roots[0] is roots[1] or is_conversion or not is_dynamic(*layout.numbers):
            return

        def guard() -> object:
            # A comparison that comes out true makes the size a constant, and the next trace then takes the view.
            if op is torch.ops.aten.contiguous.default:
                return source.is_contiguous(**kwargs)
            axes = [(size, stride) for size, stride in zip(layout.shape, layout.strides, strict=True) if size != 1]
            return [outer == size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)]

        self._copies.append(_Copy(roots, _versions(roots), guard))

    def guard(self, seen_later: Iterable[TracedValue] = ()) -> None:
        """Guard each copy that the code could tell from a view, or that later code could by the roots that it sees."""
        separating = self._separating(seen_later)
        for copy in self._copies:
            if _versions(copy.roots) != copy.versions or id(copy.roots[1]) in separating:
                copy.guard()

    def _separating(self, roots: Iterable[TracedValue]) -> set[int]:
        """Return the ids of the copies without which two of these roots would share their memory."""
        sources = {id(copy.roots[1]): id(copy.roots[0]) for copy in self._copies}
        chains_by_origin = defaultdict[int, list[list[int]]](list)
        for root in set(map(id, roots)):
            chain = [root]
            while chain[-1] in sources:
                chain.append(sources[chain[-1]])
            chains_by_origin[chain.pop()].append(chain)
        return {copy for chains in chains_by_origin.values() if len(chains) > 1 for copy in itertools.chain(*chains)}
