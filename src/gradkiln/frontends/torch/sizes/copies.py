"""Guards the copies that PyTorch would not make where a run-time size is 1.

`contiguous` and `reshape` return a view if they can, and the strides of an axis of length 1 do not count. A trace makes
the copy that other lengths need. Only a later write, to the copy or to its source, can show the difference.
"""

from collections.abc import Callable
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
            return [size == 1 for size in layout.shape]

        self._copies.append(_Copy(roots, _versions(roots), guard))

    def guard(self, is_seen_later: Callable[[TracedValue, TracedValue], bool] = lambda source, copy: False) -> None:
        """Guard each copy that the code could tell from a view, or that code after the trace could."""
        for copy in self._copies:
            if _versions(copy.roots) != copy.versions or is_seen_later(*copy.roots):
                copy.guard()
