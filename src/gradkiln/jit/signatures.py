"""Separates a call's arguments into the signature that a program is specialized on and the data that it is fed."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from gradkiln import _limits
from gradkiln._dtypes import DType, Shape
from gradkiln.jit import pytree
from gradkiln.jit.guards.conditions import is_scalar
from gradkiln.jit.guards.modules import GuardedModule
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.host import as_array, is_array
from gradkiln.tensors.storage_lookup import value_of
from gradkiln.tensors.tensor import Tensor

# The structure of the arguments, the key of each of their leaves, and a key from the caller.
Signature: TypeAlias = tuple[Hashable, tuple[Hashable, ...], Hashable]

_ARRAY_TYPES = frozenset([np.ndarray, Tensor])


@dataclass(frozen=True, eq=False)
class ByIdentity:
    """A key that compares any object by identity."""

    value: Any

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.value is self.value

    def __repr__(self) -> str:
        return f"a {type(self.value).__name__}"


def with_array_lengths(kwargs: dict[str, Any]) -> dict[str, Any]:
    """Turn a list of sequence lengths into an array, since each integer would become part of the signature."""
    if not isinstance(lengths := kwargs.get("lengths"), list | tuple):
        return kwargs
    return {**kwargs, "lengths": as_array(lengths) if lengths else np.zeros(0, int)}


def flatten_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Hashable, list[Any]]:
    """Return the structure and the leaves of `(args, kwargs)`."""
    if not kwargs and _ARRAY_TYPES.issuperset(map(type, args)):
        return _positional_structure(len(args)), list(args)
    try:
        return pytree.flatten((args, with_array_lengths(kwargs)))
    except RecursionError:
        raise _limits.recursion_too_deep("the nesting of these arguments goes") from None


@cache
def _positional_structure(count: int) -> Hashable:
    return pytree.flatten_into(((None,) * count, {}), [])


def plain_array_key(argument: Any) -> tuple[Shape, DType] | None:
    """Return the shape and type of an array that a program can take without conversion, or None for anything else."""
    is_plain = type(argument) is np.ndarray and argument.dtype.kind in "biuf"
    return (argument.shape, argument.dtype) if is_plain else None


def classify(leaf: Any) -> tuple[Hashable, Any]:
    """Return a leaf's key in the signature, and the value to feed. That value is None for a static argument."""
    if type(leaf) is not np.ndarray:
        leaf = traced_value(leaf)
        if isinstance(leaf, float | np.floating):
            return "a float", float(leaf)
        if leaf is None or isinstance(leaf, int | str | np.generic | np.dtype):
            if not (is_scalar(type(leaf)) or isinstance(leaf, np.dtype)):
                return ByIdentity(leaf), None  # An enumeration's member, for example, has attributes to guard.
            return (leaf.dtype if isinstance(leaf, np.generic) else type(leaf).__name__, leaf), None
        if isinstance(leaf, Tensor) and not _is_state(leaf):
            attributes = [
                (name, (type(x), repr(x)) if is_scalar(type(x)) else ByIdentity(x))
                for name, x in user_attributes(leaf).items()
            ]
            key = ("a Tensor", leaf.shape, leaf.dtype, *attributes)
            if leaf._gpu is None:
                return key, leaf._array()
            value = value_of(leaf)
            order = value.order if isinstance(value, Storage) else None
            return (*key, "on", leaf._gpu, *(order or ())), value
        if isinstance(leaf, pytree.Static):
            return leaf, None
        if isinstance(leaf, Tensor | GuardedModule) or not is_array(leaf):
            return ByIdentity(leaf), None
    array = as_array(leaf)
    # All floats are converted to the trace's float type. NumPy gives bfloat16 the kind "V".
    return ("an array", array.shape, "of floats" if array.dtype.kind in "fV" else array.dtype), array


def shapes_of(data: Iterable[Any]) -> tuple[Shape, ...]:
    """Return the shape of each array among the values that `classify` gives."""
    return tuple([value.shape for value in data if value is not None and type(value) is not float])


def without_shapes(signature: Signature, data: Sequence[Any], pattern: Hashable) -> Signature:
    """Return the signature of all calls whose shapes match a pattern."""
    pairs: Iterable[tuple[Any, Any]] = zip(signature[1], data, strict=True)
    keys = [key if value is None or type(value) is float else (key[0], *key[2:]) for key, value in pairs]
    return signature[0], (*keys, pattern), signature[2]


def user_attributes(argument: Any) -> dict[str, Any]:
    """Return the attributes that the user has set on a tensor, as in `x.scale = 2`. gradkiln's start with `_`."""
    return {name: x for name, x in vars(argument).items() if name[0] != "_"} if isinstance(argument, Tensor) else {}


def _is_state(tensor: Tensor) -> bool:
    """Tell whether a tensor is a parameter, a buffer or a differentiable view of one, and so is used in place."""
    base: TensorBase = tensor
    while base._view is not None and not base._view.detached:
        base = base._view.parent
    return base._storage is not None and base._storage.role in ("parameter", "buffer")


def describe_change(old: Signature, new: Signature) -> str | None:
    """Say how the arguments of two signatures differ, or return None if they do not."""
    if old[:2] == new[:2]:
        return None
    pair = next(((a, b) for a, b in zip(old[1], new[1], strict=False) if a != b), ("one nesting", "another"))
    before, after = (" ".join(map(str, key)) if isinstance(key, tuple) else key for key in pair)
    return f"an argument changed from {before} to {after}"
