"""Keeps autocast on inside the operators that PyTorch defines by calling others.

PyTorch's dispatcher casts the operands of `bmm` or `linear` before we see them, and turns autocast off while it calls
us. An operator like `einsum` or `gru` has no casts of its own: it gets them from the operators that it calls.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from typing import Any, TypeAlias

import torch

from gradkiln._dtypes import DType
from gradkiln._errors import DeviceError
from gradkiln.frontends.torch.layouts import items_of, result_device
from gradkiln.frontends.torch.schemas import is_composite
from gradkiln.tensors.torch_memory import our_dtype

_KEYS = {"cpu": torch._C.DispatchKey.AutocastCPU, "cuda": torch._C.DispatchKey.AutocastCUDA}
_MOVES = frozenset(["to", "_to_copy", "copy_", "type_as"])
_NARROWED = frozenset(["conv1d", "conv2d", "conv3d"])
_WIDENED = frozenset(["cross_entropy_loss", "nll_loss_nd", "ctc_loss"])

# For each kind of device, the type that autocast computes in, or None if it is off.
State: TypeAlias = tuple[torch.dtype | None, ...]
OFF: State = (None,) * len(_KEYS)


def state() -> State:
    return tuple(torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in _KEYS)


@contextmanager
def set_to(wanted: State) -> Iterator[None]:
    """Set autocast for every kind of device. Its cache of converted weights is off, as it would keep traced tensors."""
    outer = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in _KEYS]
    caches = torch.is_autocast_cache_enabled()
    try:
        torch.set_autocast_cache_enabled(False)
        for (kind, _, usual), dtype in zip(outer, wanted, strict=True):
            torch.set_autocast_enabled(kind, dtype is not None)
            torch.set_autocast_dtype(kind, dtype or usual)
        yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        for kind, is_on, dtype in outer:
            torch.set_autocast_enabled(kind, is_on)
            torch.set_autocast_dtype(kind, dtype)


@cache
def _casts_inside(op: Any, kind: str) -> bool:
    return is_composite(op) and not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _KEYS[kind])


def inside(op: Any, args: Any, kwargs: Any) -> AbstractContextManager[None]:
    """In `__torch_dispatch__`, set autocast as it is for the operators that `op` calls."""
    with torch._C._RestorePythonTLSSnapshot():
        outside, casts_cuda = state(), torch.is_autocast_enabled("cuda")
    if outside == OFF:
        return nullcontext() if state() == OFF and not torch.is_autocast_cache_enabled() else set_to(OFF)
    device = result_device(args, kwargs)
    if casts_cuda and device.type == "cuda" and op.overloadpacket.__name__ not in _MOVES:
        floats = (x for x in items_of(torch.Tensor, args) if x.is_floating_point() and x.ndim)
        if any(x.is_cpu for x in floats):
            raise DeviceError(
                "autocast converts only the operands that are on the card, but one is on the CPU.\n"
                'Move the batch with x.to("cuda"), which may be done inside the function.'
            )
    if not _casts_inside(op, device.type):
        return set_to(OFF)
    return set_to(tuple(dtype if kind == device.type else None for kind, dtype in zip(_KEYS, outside, strict=True)))


def operand_type(op: Any) -> torch.dtype | None:
    """Return the type to which CUDA's autocast would convert floats inside an operator that a rule takes whole."""
    if not torch.is_autocast_enabled("cuda"):
        return None
    name = op.overloadpacket.__name__
    if name in _WIDENED or name.lstrip("_").startswith("upsample_"):
        return torch.float32
    return torch.get_autocast_dtype("cuda") if name in _NARROWED else None


def product_type() -> DType | None:
    """Return the type in which a rule must compute its matrix products, or None without autocast."""
    return next((our_dtype(dtype) for dtype in state() if dtype), None)
