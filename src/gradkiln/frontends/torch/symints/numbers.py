"""The run-time numbers that users' code gets from a traced tensor.

A plain `torch.SymInt` is no `int` to `isinstance`, has no hash, and prints without a guard, so code could quietly take
another path on it. These subclasses behave as our sizes do, and PyTorch still takes them as symbolic.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gradkiln.frontends.torch.symints.nodes import SYMBOLIC_TYPES, Number, from_symbolic
from gradkiln.sizes.symbolic import Symbolic

# Sizes take what this module does with them as the user's own doing, which keeps the symbol of a split batch.
ACTS_FOR_USER = True


def _delegated(function: Callable[..., Any], *, swap: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        operands = list(map(from_symbolic, (self, *others)))
        if others and not isinstance(operands[1], int | float | complex | np.generic | list | tuple | str):
            return NotImplemented
        return for_user(function(*(operands[::-1] if swap else operands)))

    return method


def _plain(number: Any) -> Any:
    """Return the value of a number, which pins its sizes."""
    number = number.node.number
    return number.needed(by_user=True) if isinstance(number, Symbolic) else number


def _on_value(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *others, **options: function(_plain(self), *others, **options)


class _PassesForNumber:
    node: Number

    __hash__, __repr__, __str__, __format__ = map(_on_value, (hash, repr, str, format))
    __int__, __float__, __complex__ = map(_on_value, (int, float, complex))
    __array__ = _on_value(np.array)
    __floor__, __ceil__, __trunc__ = _delegated(math.floor), _delegated(math.ceil), _delegated(math.trunc)
    __bool__, __round__, __divmod__ = _delegated(bool), _delegated(round), _delegated(divmod)
    __rdivmod__ = _delegated(divmod, swap=True)
    __sym_float__ = _delegated(lambda x: x * 1.0)
    __sym_max__ = _delegated(lambda a, b: Number(a).sym_max(Number(b)).number)
    __sym_min__ = _delegated(lambda a, b: Number(a).sym_min(Number(b)).number)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.__class__, name):
            raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")
        return getattr(_plain(self), name)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        return for_user(getattr(ufunc, method)(*map(from_symbolic, inputs), **options))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__class__, (_plain(self),)

    def __copy__(self) -> Any:
        return self

    def __deepcopy__(self, memo: Any) -> Any:
        return self


for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"):
    setattr(_PassesForNumber, f"__{_name}__", _delegated(getattr(operator, _name)))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    setattr(_PassesForNumber, f"__{_name}__", _delegated(getattr(operator, f"__{_name}__")))
    setattr(_PassesForNumber, f"__r{_name}__", _delegated(getattr(operator, f"__{_name}__"), swap=True))


class DynamicInt(_PassesForNumber, torch.SymInt):
    __class__ = property(lambda self: int)
    __index__ = _on_value(int)


class DynamicFloat(_PassesForNumber, torch.SymFloat):
    __class__ = property(lambda self: float)
    is_integer, as_integer_ratio, hex = map(_on_value, (float.is_integer, float.as_integer_ratio, float.hex))


def for_user(value: Any) -> Any:
    """Return what a function of PyTorch has returned, or one of our numbers, with the classes above in it."""
    if type(value) in (torch.Size, tuple):
        has_numbers = any(isinstance(item, (*SYMBOLIC_TYPES, Symbolic)) for item in value)
        return type(value)(list(map(for_user, value))) if has_numbers else value
    if not isinstance(value := from_symbolic(value), Symbolic):
        return value
    return (DynamicInt if isinstance(value, int) else DynamicFloat)(Number(value))
