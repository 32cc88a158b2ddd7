"""`TracedTensor`, the PyTorch tensor that user code sees while it is traced."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from gradkiln._errors import UsageError
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.frontends.torch.symints.nodes import to_symbolic
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.scope import has_symbols
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import torch_dtype

_plain_requires_grad = torch.Tensor.requires_grad


@dataclass(frozen=True, eq=False)
class TracedValue:
    """One of our tensors, with the layout that PyTorch would give it. A view's `base` is what it was taken from."""

    tensor: Tensor
    layout: Layout
    base: TracedValue | None = None

    @property
    def root(self) -> TracedValue:
        value = self
        while value.base is not None:
            value = value.base
        return value

    @staticmethod
    def dense(tensor: Tensor, device: torch.device) -> TracedValue:
        return TracedValue(tensor, Layout.dense(tensor.shape, torch_dtype(tensor.dtype), device))


class _History:
    """Stands for the `grad_fn` of a traced tensor. gradkiln differentiates the trace, so PyTorch builds no graph."""

    def __getattr__(self, name: str) -> NoReturn:
        raise UsageError(
            f"a traced tensor's grad_fn has no {name}, since gradkiln computes the gradients itself.\n"
            "Use tensor.register_hook(), or module.register_full_backward_hook()."
        )


class TracedTensor(torch.Tensor):
    """A tensor that has a shape, strides and a type, but no memory. Its elements are those of `_value`."""

    _value: TracedValue
    # The context of the `autograd.Function` that returned the tensor, if one did.
    _context: Any = None
    # The names of the attributes that the caller has set on an argument.
    _left_behind: tuple[str, ...] = ()
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls: Any, value: TracedValue) -> Any:
        layout, options = value.layout, dict[str, Any](requires_grad=value.tensor.requires_grad)
        if has_symbols() and is_dynamic(*layout.numbers):
            # PyTorch would work out the size of a storage that the tensor does not have, through many slow calls.
            layout, options = layout.with_numbers(to_symbolic), options | {"storage_size": 0}
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, *layout[:3], dtype=layout.dtype, device=layout.device, **options
        )
        tensor._value = value
        return tensor

    def become(self, value: TracedValue) -> None:
        """Change the tensor's value and layout, as `x.data = y` and `x.unsqueeze_(0)` do."""
        _plain_requires_grad.__set__(self, False)
        replacement = TracedTensor(value)
        with torch._C._DisableTorchDispatch():
            torch.Tensor.data.__set__(self, replacement)
        self._value = value

    @property
    def requires_grad(self) -> bool:
        # A write into any alias can give the tensor a history, which only our tensor knows of.
        return bool(_plain_requires_grad.__get__(self)) or self._value.tensor.requires_grad

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        self.requires_grad_(value)

    @property
    def is_leaf(self) -> bool:
        return not self._value.tensor.requires_grad or self._value.tensor._requires_grad

    @property
    def grad_fn(self) -> Any:
        return None if self.is_leaf else self._context or _History()

    def __getattr__(self, name: str) -> NoReturn:
        # An AttributeError would let `getattr` with a default, or `hasattr`, give a wrong answer.
        if name in self._left_behind:
            raise UsageError(f"the attribute {name} of a tensor does not reach a compiled function. Pass it by itself.")
        raise AttributeError(f"'Tensor' object has no attribute '{name}'")

    def __repr__(self) -> str:
        return f"tensor(traced, size={self._value.layout.shape}, dtype={self._value.layout.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone()

    @classmethod
    def __torch_dispatch__(cls, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UsageError(
            "this tensor was made inside a compiled function and has no value outside that call. "
            "Return it from the function instead of keeping it."
        )
