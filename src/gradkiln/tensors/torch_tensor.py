"""Tensors that share the memory of PyTorch's. This module imports PyTorch, so import it only for PyTorch's objects."""

import weakref
from typing import Any

import torch

from gradkiln._errors import UsageError
from gradkiln._system import ForkSafeLock
from gradkiln.runtime.strides import order_of
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import footprint, real_form
from gradkiln.tensors.torch_storage import rebind, storage_over, to_torch

_by_id: weakref.WeakValueDictionary[int, "TorchTensor"] = weakref.WeakValueDictionary()
_registering = ForkSafeLock()


def form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Return what a program assumes about a tensor's memory, apart from its address."""
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def with_layout_of(model: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """Return `tensor`, or a copy of it that has the type, strides and device of `model`."""
    if tensor.layout == torch.strided and form_of(tensor) == form_of(model):
        return tensor
    copy = torch.empty_strided(model.shape, model.stride(), dtype=model.dtype, device=model.device)
    return copy.copy_(tensor.detach().to_dense())


class TorchTensor(Parameter):
    """A PyTorch parameter, buffer or other tensor, as the state of programs. They read and write it in place.

    PyTorch may move, convert or write the tensor at any time, so `refresh` comes before each run and `publish` after.
    """

    def __init__(self, source: torch.Tensor) -> None:
        self._source = source
        self._form: tuple[Any, ...] = ()
        self._address = self._torch_version = self._published = 0
        self.refresh()

    def __reduce__(self) -> tuple[Any, ...]:
        return shared, (self._source,)

    def refresh(self) -> None:
        """Follow the source. A move keeps the storage, so that no program is compiled again."""
        source = self._source
        form = form_of(source) if source.layout == torch.strided and not source.is_nested else ()
        if form != self._form or not form:
            is_parameter = isinstance(source, torch.nn.Parameter) or source.requires_grad
            self._replace_storage(storage_over(source, "parameter" if is_parameter else "buffer"))
            self._form, self._address = form, source.data_ptr()
        elif source.data_ptr() != self._address:
            rebind(self._storage, source)
            self._address = source.data_ptr()
        if (version := self._version_in_torch()) != self._torch_version:
            self._storage.version += 1
        self._torch_version, self._published = version, self._storage.version
        if source.requires_grad != self._requires_grad:
            super().requires_grad_(source.requires_grad)

    def _version_in_torch(self) -> int:
        return 0 if self._source.is_inference() else self._source._version

    def publish(self) -> None:
        """Tell PyTorch of a write, so that its autograd refuses a backward pass that needs the old value."""
        if self._published != self._storage.version:
            torch.autograd.graph.increment_version(self._source)
            self._torch_version, self._published = self._version_in_torch(), self._storage.version

    def requires_grad_(self, requires_grad: bool = True) -> Any:
        self._source.requires_grad_(requires_grad)
        return super().requires_grad_(requires_grad)

    @property
    def _grad(self) -> Tensor | None:
        """The source's `.grad`, so that PyTorch's clipping and optimizers work on our gradients."""
        source = self._source
        if source.grad is None:
            return None
        source.grad = with_layout_of(source, source.grad)
        return Tensor._from_storage(storage_over(source.grad, "gradient"))

    @_grad.setter
    def _grad(self, value: Tensor | None) -> None:
        source = self._source
        source.grad = None if value is None else to_torch(value, source.dtype, source.device)


def shared(source: torch.Tensor) -> TorchTensor:
    """Return the one `TorchTensor` of a PyTorch tensor, brought up to date."""
    with _registering.lock:
        if (found := _by_id.get(id(source))) is None:
            found = _by_id[id(source)] = TorchTensor(source)
    found.refresh()
    return found


def trainable(source: torch.Tensor) -> TorchTensor:
    """Return `shared(source)` for a tensor that an optimizer is to change."""
    if torch.nn.parameter.is_lazy(source):
        raise UsageError("a lazy module has no weights yet. Call the model once in PyTorch, which creates them.")
    if not source.is_leaf:
        raise UsageError("an optimizer can only change a leaf tensor, but this one was computed from others.")
    if source.requires_grad and not order_of(footprint(real_form(source)))[1]:
        raise UsageError("a trained parameter has gaps or repeats in its memory. Make it from tensor.contiguous().")
    return shared(source)
