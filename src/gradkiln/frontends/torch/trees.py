"""Converts the arguments and results of PyTorch code to plain trees of our tensors, and back.

A compiled function takes and returns only tuples, lists and dicts. Any other object that holds tensors, such as a
`ModelOutput` or a cache of keys and values, is taken apart and rebuilt as `copy.copy` would do it.
"""

import copy
import dataclasses
import enum
from collections import OrderedDict
from collections.abc import Callable, Mapping
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import torch

from gradkiln._errors import DTypeError
from gradkiln.frontends.torch.symints.nodes import SYMBOLIC_TYPES, from_symbolic
from gradkiln.jit import pytree
from gradkiln.jit.pytree import Static
from gradkiln.jit.signatures import ByIdentity
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.host import is_array
from gradkiln.tensors.torch_memory import CPU

_BY_VALUE = (float, complex, torch.device, torch.dtype, slice)
_NEVER_COPIED = (type, FunctionType, BuiltinFunctionType, MethodType, ModuleType, enum.Enum, torch.nn.Module)


class Rebuilt(NamedTuple):
    """An object, as a function that makes it and that function's arguments."""

    make: Static
    parts: Any


class Annotated(NamedTuple):
    """A tensor that is complex or on a GPU, as its real form. `dtype` is None unless it is complex."""

    real: Any
    dtype: Static
    device: Static


def static(value: Any) -> Static:
    return Static(repr(value) if isinstance(value, _BY_VALUE) else ByIdentity(value), value)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list) and not getattr(value, "__dict__", None)


def same_kind(value: Any, items: list[Any]) -> Any:
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def copied(value: Any) -> Rebuilt:
    """Return a tree that gives a new copy of `value` each time that it is decoded."""
    return Rebuilt(static(copy.copy), (static(value),))


def encode(value: Any, convert: Callable[[Any], Any], may_copy: Callable[[Any], bool], copies_all: bool = False) -> Any:
    """Return the tree of a value. `convert` replaces each array, and `may_copy` selects the objects to take apart.

    A run-time size stays a leaf. Objects that hold no array and no such size are kept as they are, unless it
    `copies_all`.
    """
    open_objects: set[int] = set()
    arrays = 0

    def visit(value: Any) -> Any:
        nonlocal arrays
        if value is None or type(value) in (bool, int, str):
            return value
        if isinstance(value, SYMBOLIC_TYPES):
            arrays += is_dynamic(number := from_symbolic(value))
            return number if is_dynamic(number) else visit(number)
        if type(value) is torch.Size and any(isinstance(size, SYMBOLIC_TYPES) for size in value):
            return Rebuilt(static(torch.Size), (visit(tuple(value)),))
        if is_array(value):
            arrays += 1
            if not isinstance(value, torch.Tensor) or (value.is_cpu and not value.is_complex()):
                return convert(value)
            return Annotated(convert(value), static(value.dtype if value.is_complex() else None), static(value.device))
        if isinstance(value, list | dict) and not may_copy(value):
            return static(value)
        if _is_sequence(value):
            return same_kind(value, list(map(visit, value)))
        if type(value) in (dict, OrderedDict):
            return type(value)((key, visit(item)) for key, item in value.items())
        if isinstance(value, (*_BY_VALUE, *_NEVER_COPIED)) or not may_copy(value):
            return static(value)
        if id(value) in open_objects:
            raise DTypeError(f"a {type(value).__name__} that refers to itself cannot pass through a compiled function.")
        open_objects.add(id(value))
        before, (make, parts) = arrays, _taken_apart(value)
        parts = visit(parts)
        open_objects.remove(id(value))
        is_rebuilt = arrays > before or isinstance(value, Mapping) or (copies_all and make is _reconstruct)
        return Rebuilt(static(make), parts) if is_rebuilt else static(value)

    return visit(value)


def _taken_apart(value: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if isinstance(value, Mapping) and not isinstance(value, dict):
        return type(value), (dict(value),)  # A tokenizer's batch also holds native objects, which are left behind.
    try:
        reduced = value.__reduce_ex__(4)
    except TypeError:
        reduced = None
    if not isinstance(reduced, tuple) or type(value) is object:
        return type(value), ()  # It cannot be copied, or only its identity matters, and so it is kept as it is.
    make, arguments, state, items, entries = (*reduced, None, None, None)[:5]
    return _reconstruct, (make, arguments, state, items and list(items), entries and list(entries))


def _reconstruct(*reduced: Any) -> Any:
    return copy._reconstruct(None, None, *reduced)  # type: ignore[attr-defined]


def is_batch(value: Any) -> bool:
    """Return whether an argument is data that is new in each call, and not an object whose identity matters."""
    return isinstance(value, Mapping | tuple | list) or dataclasses.is_dataclass(value)


def decode(tree: Any, convert: Callable[[Any, torch.dtype | None, torch.device], Any]) -> Any:
    """Return the value of a tree. `convert` replaces each array, and is told its complex type and its device."""
    if isinstance(tree, Static):
        return tree.value
    if isinstance(tree, Rebuilt):
        return tree.make.value(*decode(tree.parts, convert))
    if isinstance(tree, Annotated):
        real, dtype, device = tree
        return real.value if isinstance(real, Static) else convert(real, dtype.value, device.value)
    if isinstance(tree, tuple | list):
        return same_kind(tree, [decode(item, convert) for item in tree])
    if isinstance(tree, dict):
        return type(tree)((key, decode(item, convert)) for key, item in tree.items())
    return convert(tree, None, CPU) if is_array(tree) else tree


def statics_in(tree: Any) -> list[Any]:
    return [leaf.value for leaf in pytree.flatten(tree)[1] if isinstance(leaf, Static)]
