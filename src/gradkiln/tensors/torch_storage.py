"""Storages in the memory of PyTorch's tensors, on the host or on a CUDA card. Importing this module imports PyTorch."""

from functools import cache, partial

import numpy as np
import torch

from gradkiln._dtypes import Array, DType, Shape
from gradkiln._errors import DeviceError
from gradkiln.backends.gpu.allocator import Borrowed
from gradkiln.backends.gpu.backend import Address, GpuBackend
from gradkiln.graph.graph import Role
from gradkiln.graph.node import Order
from gradkiln.loops.builder import MAX_ACCESS_BYTES
from gradkiln.loops.index import dense_strides
from gradkiln.runtime.device import Device
from gradkiln.runtime.storage import Storage
from gradkiln.runtime.strides import order_of
from gradkiln.tensors.storage_lookup import value_of
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import (
    array_of,
    footprint,
    our_dtype,
    real_form,
    require_supported_device,
    torch_dtype,
    torch_view,
    with_type,
)


@cache
def card_of(device: torch.device) -> Device | None:
    """Return our device for PyTorch's, or None for the CPU. From then on our work there goes on PyTorch's stream."""
    if device.type != "cuda":
        return None
    require_supported_device(device)
    card = Device(str(device))  # This says what to install, if the next import would fail.
    from gradkiln.backends.cuda.backend import CudaBackend

    assert isinstance(card._backend, CudaBackend)
    card._backend.share_with(partial(torch._C._cuda_getCurrentRawStream, device.index), torch.cuda.empty_cache)
    return card


class CardStorage(Storage):
    """A tensor of PyTorch's on a CUDA card, which programs on that card use in place. The host keeps no copy.

    If kernels cannot address it, because it has gaps or is misaligned, each run works on a dense copy on the card.
    """

    __slots__ = ("_address", "_device", "_staged", "_tensor")
    is_borrowed = True

    def __init__(self, shape: Shape, dtype: DType, order: Order | None, role: Role, device: torch.device) -> None:
        super().__init__(shape, dtype, order, role, card_of(device))
        self._device = device
        self.move_to(None)

    def move_to(self, tensor: torch.Tensor | None, *, is_dense: bool = True) -> "CardStorage":
        """Take the memory of a real tensor of this shape. With None, take new zeros when they are first needed."""
        self._tensor = tensor
        self._staged: torch.Tensor | None = None
        self._address: Address | None = None
        if tensor is not None and is_dense and (pointer := tensor.data_ptr()) % MAX_ACCESS_BYTES == 0:
            self._address = Address(Borrowed(pointer, self.nbytes))
        self.version += 1
        return self

    def _empty(self) -> torch.Tensor:
        strides = dense_strides([max(size, 1) for size in self.shape], self.order)
        with torch.inference_mode(False):
            return torch.empty_strided(self.shape, strides, dtype=torch_dtype(self.dtype), device=self._device)

    @property
    def tensor(self) -> torch.Tensor:
        if self._tensor is None:
            self._tensor = self._empty().zero_()
            self._address = Address(Borrowed(self._tensor.data_ptr(), self.nbytes))
        return self._tensor

    def like(self, role: Role) -> "CardStorage":
        return CardStorage(self.shape, self.dtype, self.order, role, self._device)

    @property
    def footprint(self) -> Array:
        return footprint(self.tensor)

    @property
    def array(self) -> Array:
        """A copy of the elements. It is read-only, since a write would not reach the card."""
        array = array_of(self.tensor)
        array.flags.writeable = False
        return array

    def write(self, values: Array | float) -> "CardStorage":
        self.tensor.data.copy_(torch_view(np.array(values, self.dtype)))
        self.version += 1
        return self

    def on(self, gpu: GpuBackend, *, read: bool = True) -> Address:
        assert self.gpu is not None
        if gpu is not self.gpu._backend:
            raise DeviceError(f"a PyTorch tensor is on {self.gpu}, but the program runs on another GPU.")
        tensor = self.tensor
        if self._address is not None:
            return self._address
        if self._staged is None:
            self._staged = self._empty()
        if read:
            self._staged.copy_(tensor)
        return Address(Borrowed(self._staged.data_ptr(), self.nbytes))

    def written_on(self, gpu: GpuBackend) -> None:
        if self._staged is not None:
            self.tensor.data.copy_(self._staged)
        self.version += 1


def _dense(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's real form if that is dense in some order of its axes, and else the memory that it spans."""
    real = real_form(tensor)
    if order_of(footprint(real))[1]:
        return real
    span = 1 + sum((size - 1) * step for size, step in zip(real.shape, real.stride(), strict=True))
    return real.as_strided((span,), (1,))


def storage_over(tensor: torch.Tensor, role: Role) -> Storage:
    """Return the storage of a tensor that programs use in place."""
    real = _dense(tensor)
    order = order_of(footprint(real))[0]
    if card_of(real.device):
        return CardStorage(tuple(real.shape), our_dtype(real.dtype), order, role, real.device).move_to(real)
    storage = Storage.wrap(array_of(real), order, exposed=True)
    storage.role = role
    return storage


def argument_storage(tensor: torch.Tensor) -> Storage:
    """Return the storage of a tensor that is fed to a program. It has the tensor's shape, whatever its strides."""
    if not card_of(tensor.device):
        return Storage.wrap(array_of(tensor), exposed=True)
    real = real_form(tensor)
    storage = CardStorage(tuple(real.shape), our_dtype(real.dtype), None, "tensor", real.device)
    return storage.move_to(real, is_dense=real.is_contiguous())


def zeros_on(device: torch.device, shape: Shape, dtype: DType, order: Order | None, role: Role) -> Storage:
    """Return a storage that can be handed to PyTorch, which may then use it at any time."""
    if card_of(device):
        return CardStorage(shape, dtype, order, role, device)
    storage = Storage(shape, dtype, order, role)
    storage.exposed = True
    return storage


def rebind(storage: Storage, tensor: torch.Tensor | None) -> None:
    """Move a storage to the memory of a tensor with the same layout and device, or with None to new zeros."""
    if isinstance(storage, CardStorage):
        storage.move_to(None if tensor is None else _dense(tensor))
    else:
        storage.rebind(storage.like(storage.role).memory if tensor is None else array_of(_dense(tensor)))


def to_torch(tensor: Tensor, dtype: torch.dtype | None, device: torch.device) -> torch.Tensor:
    """Return our tensor as one of PyTorch's on `device`, in the same memory if PyTorch can own that."""
    if not card_of(device):
        return torch_view(tensor._array(), dtype)
    if not isinstance(storage := tensor._storage, CardStorage):
        value = value_of(tensor)
        storage = CardStorage(tensor.shape, tensor.dtype, getattr(value, "order", None), "tensor", device)
        storage.move_to(storage._empty()).assign(value)
    # An alias lets PyTorch change its tensor's shape without changing the storage's.
    return with_type(storage.tensor.detach(), dtype)
