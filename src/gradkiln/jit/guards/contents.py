"""Guards on the items of lists, dicts and sets, and on the elements of arrays."""

import contextlib
from collections import OrderedDict, defaultdict, deque
from collections.abc import Hashable, Iterable
from functools import partial
from typing import Any

import numpy as np

from gradkiln.jit.guards.conditions import MISSING, SCALARS, Guards, is_scalar, same
from gradkiln.jit.guards.namespaces import package_of
from gradkiln.tensors.host import as_array

CONTAINERS = (tuple, list, deque, dict, set, frozenset)
# Single items are guarded only in exactly these types, since a subclass may look items up in its own way.
_EXACT_CONTAINERS = (*CONTAINERS, OrderedDict, defaultdict)
# These methods change a container and return nothing of its contents.
WRITING_METHODS = frozenset(["add", "append", "appendleft", "clear", "discard", "extend", "insert", "update"])
# Attributes of an array that say nothing about its elements.
METADATA_ATTRIBUTES = frozenset(["shape", "ndim", "size", "dtype"])
# These estimates of a comparison's time only decide whether to warn that the guards are slow.
_NANOSECONDS_PER_ARRAY, _NANOSECONDS_PER_BYTE, _NANOSECONDS_PER_OBJECT = 3000, 0.25, 40


def is_key(key: Any) -> bool:
    """Return whether a lookup with this key runs no code, and picks the same item every time."""
    kind: Any = type(key)
    if issubclass(kind, type):
        return kind.__hash__ is object.__hash__ and kind.__eq__ is object.__eq__
    return all(map(is_key, key)) if kind is tuple else issubclass(kind, SCALARS)


class ContainerSnapshot:
    """A container, with a copy of what it held when the trace first reached it."""

    def __init__(self, live: Any, label: str) -> None:
        self._live, self._label, kind = live, label, type(live)
        self.is_exact, self.is_dict = kind in _EXACT_CONTAINERS, issubclass(kind, dict)
        self._is_mutable, self._is_set = not issubclass(kind, tuple | frozenset), issubclass(kind, set | frozenset)
        base = OrderedDict if issubclass(kind, OrderedDict) else dict
        self._views: list[Iterable[Any]] = [base.keys(live), base.values(live)] if self.is_dict else [live]
        self._snapshots = list(map(tuple, self._views))
        self._copy: Any = None
        self._guarded: set[Hashable] = set()
        self._is_all_guarded = not self._is_mutable

    def copy(self) -> dict[Any, Any] | list[Any]:
        """Return what the container held, as a plain dict or list."""
        return dict(zip(*self._snapshots, strict=True)) if self.is_dict else list(self._snapshots[0])

    def guard_all(self, guards: Guards) -> list[Any]:
        """Guard every item, and return those that may hold further state."""
        if not self._is_all_guarded:
            self._is_all_guarded = True
            if self.is_exact and not self._snapshots[0]:
                guards.expect_empty(self._label, self._live)
                return []
            for view, items in zip(self._views, self._snapshots, strict=True):
                guards.expect_contents(self._label, view, items)
        found = []
        for items in self._snapshots:
            if kinds := {kind for kind in set(map(type, items)) if not is_scalar(kind)}:
                found += [item for item in items if type(item) in kinds]
        return found

    def guard_length(self, guards: Guards) -> None:
        if self._is_new("length"):
            guards.expect_result(f"the length of {self._label}", len, self._live, len(self._snapshots[0]))

    def can_look_up(self, kind: str, key: Any) -> bool:
        """Return whether an accessor of this kind reads just one item."""
        if not is_key(key):
            return False
        return self.is_dict or (kind == "member" if self._is_set else kind == "item" and type(key) is int)

    def item(self, key: Hashable) -> Any:
        """Return an item of the snapshot. For a set, return whether the key is in it."""
        if not (self.is_dict or self._is_set):
            return _index(self._snapshots[0], key, MISSING)
        if self._copy is None:
            self._copy = dict(zip(*self._snapshots, strict=True)) if self.is_dict else set(self._snapshots[0])
        return self._copy.get(key, MISSING) if self.is_dict else key in self._copy

    def guard_item(self, guards: Guards, key: Hashable) -> None:
        if self._is_new((key,)):
            if self.is_dict:
                get = dict.get.__get__(self._live)
            else:
                get = partial(_member if self._is_set else _index, self._live)
            guards.expect_lookup(f"item {key!r} of {self._label}", get, key, self.item(key))

    def _is_new(self, condition: Hashable) -> bool:
        is_new = not self._is_all_guarded and condition not in self._guarded
        self._guarded.add(condition)
        return is_new


def _index(sequence: Any, index: Any, default: Any) -> Any:
    try:
        return sequence[index]
    except IndexError:
        return default


def _member(members: Any, key: Any, default: Any) -> bool:
    return key in members


def is_pandas(kind: type) -> bool:
    """Return whether the class is a pandas DataFrame or Series."""
    return "pandas" in [package_of(base.__module__) for base in kind.__mro__ if base.__name__ == "NDFrame"]


def guard_metadata(guards: Guards, array: Any, label: str) -> None:
    shape, dtype = array.shape, getattr(array, "dtype", None)
    is_typed = isinstance(dtype, np.dtype)
    guards.expect(f"the shape of {label}", lambda: array.shape == shape and (not is_typed or array.dtype == dtype))


def guard_elements(guards: Guards, array: Any, label: str, index: Any = ...) -> list[Any]:
    """Guard the elements of anything that converts to an array or has a buffer. Return any objects among them."""
    read = partial(_pandas_elements, array) if is_pandas(type(array)) else partial(_elements, array, index)
    before = read()
    guards.of_elements.append((label, lambda: same(read(), before)))
    guards.expect(*guards.of_elements[-1])
    nbytes = sum(len(part) for part in before if isinstance(part, bytes))
    objects = [item for part in before if isinstance(part, tuple) for item in part]
    cost = nbytes * _NANOSECONDS_PER_BYTE + len(objects) * _NANOSECONDS_PER_OBJECT
    guards.add_cost(label, _NANOSECONDS_PER_ARRAY + cost)
    return [item for item in objects if not is_scalar(type(item))]


def has_buffer(value: Any) -> bool:
    with contextlib.suppress(TypeError, ValueError), memoryview(value):
        return True
    return False


def _pandas_elements(table: Any) -> tuple[Any, ...]:
    """Read each column separately, because one array of mixed columns would make an object of every number."""
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    names = [*(name for axis in table.axes for name in axis.names), *(column.name for column in columns)]
    parts = [tuple(names), repr(table.attrs)]
    for labelled in (*table.axes, *columns):
        # Timezone-aware values would otherwise become new objects on each read.
        array = np.asarray(labelled, labelled.dtype.base if hasattr(labelled.dtype, "tz") else None)
        parts += [str(labelled.dtype), *_elements(array, ...)]
        parts += _elements(getattr(labelled.dtype, "categories", ()), ...)
    return tuple(parts)


def _elements(value: Any, index: Any) -> tuple[Any, ...]:
    try:
        array = np.asarray(value[index] if index is not ... else _as_numpy(value))
    except (TypeError, ValueError, RuntimeError, IndexError):
        return ()  # The traced function cannot have read these elements either.
    elements = tuple(array.flat) if array.dtype.hasobject else array.tobytes()
    mask = np.ma.getmaskarray(value).tobytes() if _is_masked(value) else b""
    return array.shape, array.dtype, elements, mask, hasattr(type(value), "requires_grad") and value.requires_grad


def _as_numpy(value: Any) -> Any:
    if hasattr(type(value), "detach"):  # PyTorch's tensors convert to arrays only once they are detached.
        return as_array(value.detach().cpu())
    if hasattr(type(value), "__array__") or hasattr(type(value), "__array_interface__"):
        return value
    return as_array(value) if hasattr(type(value), "__dlpack__") else np.frombuffer(bytes(memoryview(value)), np.uint8)


def _is_masked(value: Any) -> bool:
    return type(value) is not np.ndarray and isinstance(value, np.ndarray) and hasattr(value, "mask")
