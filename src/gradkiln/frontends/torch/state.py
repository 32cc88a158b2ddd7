"""The PyTorch tensors that a trace finds outside its arguments, and the guard that follows them between calls."""

from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import numpy as np
import torch

from gradkiln._errors import DeviceError, UsageError
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.frontends.torch.strided import strided_view
from gradkiln.frontends.torch.traced_tensor import TracedValue
from gradkiln.runtime.device import Device
from gradkiln.tensors.torch_memory import footprint, real_form
from gradkiln.tensors.torch_tensor import TorchTensor, shared

_FORM = attrgetter("shape", "dtype", "requires_grad")
_OUR_VIEW = attrgetter("_storage", "_address", "_requires_grad")
_HOOKS = attrgetter("_backward_hooks"), attrgetter("_post_accumulate_grad_hooks")
_VERSION, _KNOWN_VERSION = attrgetter("_version"), attrgetter("_torch_version")


@dataclass(eq=False)
class _Entry:
    tensor: TorchTensor
    assumed: tuple[Any, ...]
    is_changed: bool = False


def _assumptions(tensor: TorchTensor) -> tuple[Any, ...]:
    source = tensor._source
    hooks = (*(source._backward_hooks or {}).values(), *(source._post_accumulate_grad_hooks or {}).values())
    return tensor._storage, source.requires_grad, hooks


class _Unchanged:
    """Tells, in a few native loops, that PyTorch has not touched some tensors without hooks since now."""

    def __init__(self, tensors: list[TorchTensor]) -> None:
        self._tensors, self._sources = tensors, [tensor._source for tensor in tensors]
        self._expected = self._describe()

    def _describe(self) -> list[list[Any]]:
        reads = (_FORM, torch.Tensor.stride, torch.Tensor.data_ptr)
        return [*(list(map(read, self._sources)) for read in reads), list(map(_OUR_VIEW, self._tensors))]

    def holds(self) -> bool:
        sources = self._sources
        try:
            return (
                list(map(_VERSION, sources)) == list(map(_KNOWN_VERSION, self._tensors))
                and self._describe() == self._expected
                and not any(any(map(hooks, sources)) for hooks in _HOOKS)
            )
        except RuntimeError:  # A tensor has become sparse, for example.
            return False


class TorchState:
    """The tensors that one program uses in place: parameters, buffers, and any other that its code refers to."""

    def __init__(self, device: Device | None) -> None:
        self._device = device
        self._entries: dict[int, _Entry] = {}
        self._checked_addresses: list[int] = []
        # The fast check, and the entries that it leaves out. It is None until the whole check has passed.
        self._unchanged: _Unchanged | None = None
        self._others: list[_Entry] = []

    def __contains__(self, source: torch.Tensor) -> bool:
        return id(source) in self._entries

    def add(self, source: torch.Tensor) -> TorchTensor:
        """Return the tensor that shares the memory of `source`. The guard assumes what it was like when first added."""
        if torch.nn.parameter.is_lazy(source):
            raise UsageError("a lazy module has no weights yet. Call the model once in PyTorch, which creates them.")
        tensor = shared(source)
        if tensor._gpu and tensor._gpu != self._device:
            raise DeviceError(
                f"a tensor of the model is on {tensor._gpu}, but the program is to run on {self._device}.\n"
                "Leave out device=, and keep the whole model on one card. For any other device, keep it on the CPU."
            )
        if id(source) not in self._entries:
            self._entries[id(source)] = _Entry(tensor, _assumptions(tensor))
            self._unchanged = None
        return tensor

    def remove(self, source: torch.Tensor) -> TorchTensor:
        self._unchanged = None
        return self._entries.pop(id(source)).tensor

    def value_of(self, source: torch.Tensor) -> TracedValue:
        tensor, layout = self.add(source), Layout.of(source)
        if source.is_conj() or source.is_neg():
            raise UsageError("the model holds a lazily conjugated tensor. Replace it with its resolve_conj().")
        if layout.order is not None:
            return TracedValue(tensor, layout)
        memory = TracedValue(tensor, layout.real._replace(shape=tensor.shape, strides=(1,)))
        return TracedValue(strided_view(memory, layout), layout, memory)

    def tensors(self) -> list[TorchTensor]:
        return [entry.tensor for entry in self._entries.values()]

    def mark_changed(self, changed: Iterable[TorchTensor]) -> None:
        """Note the tensors that the program writes or trains, none of which may share memory with another."""
        for tensor in changed:
            self._entries[id(tensor._source)].is_changed = True
        self._require_separate()

    def holds(self) -> bool:
        """Bring the tensors up to date, and return whether the program still fits them."""
        is_unchanged = self._unchanged is not None and self._unchanged.holds()
        for entry in self._others if is_unchanged else self._entries.values():
            entry.tensor.refresh()
            if _assumptions(entry.tensor) != entry.assumed:
                return False
        if is_unchanged and not self._others:
            return True
        if [entry.tensor._address for entry in self._entries.values()] != self._checked_addresses:
            self._require_separate()
        if not is_unchanged:
            # A tensor that was made in inference mode has no version.
            self._others = [x for x in self._entries.values() if x.assumed[-1] or x.tensor._source.is_inference()]
            others = set(self._others)
            self._unchanged = _Unchanged([x.tensor for x in self._entries.values() if x not in others])
        return True

    def _require_separate(self) -> None:
        entries, reaching = list(self._entries.values()), list[_Entry]()
        for entry in sorted(entries, key=lambda x: x.tensor._address):
            start = entry.tensor._address
            reaching = [x for x in reaching if x.tensor._address + x.tensor._storage.nbytes > start]
            for other in reaching:
                first, second = (footprint(real_form(x.tensor._source)) for x in (entry, other))
                if (entry.is_changed or other.is_changed) and np.shares_memory(first, second):
                    raise UsageError(
                        f"a tensor of shape {tuple(entry.tensor._source.shape)} shares its memory with another, and "
                        "the step changes one of them.\nTo tie weights, assign the parameter itself, as in "
                        "`a.weight = b.weight`, and take views of it inside forward. To keep them apart, use clone()."
                    )
            reaching.append(entry)
        self._checked_addresses = [entry.tensor._address for entry in entries]
