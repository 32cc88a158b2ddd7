"""The conditions that are checked before each run of a program.

Nearly all of them ask whether a variable, attribute or item still holds the same object. Native loops check those
together, in a few tens of nanoseconds each. Only after a mismatch are they compared one by one, and by value.
"""

import ctypes
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress, repeat
from operator import call, is_
from types import CodeType, EllipsisType, NoneType
from typing import Any

import numpy as np

from gradkiln.sizes.symbolic import Symbolic
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.context import compiling
from gradkiln.tensors.version_counter import GlobalVersion

# A lookup returns this for a variable, attribute or item that does not exist.
MISSING: Any = type("Missing", (), {})()
# Immutable values, for which an equal object is as good as the same one.
SCALARS = (int, float, complex, str, bytes, NoneType, EllipsisType, range, CodeType, np.generic, np.dtype)
_PLAIN_VALUES = (bool, int, float, str)
# This separates the items of two containers, so that an item cannot move from one to the next unnoticed.
_SEPARATOR = (object(),)
_ANYTHING = object()

# Up to this many items, applying `is` to each is faster than building and comparing their `_addresses`.
_MAX_ITEMS_COMPARED_SINGLY = 64
# These estimates only decide whether to warn that the guards are slow.
_NANOSECONDS_PER_ITEM, _NANOSECONDS_PER_LOOKUP = 10, 100
_NANOSECONDS_BEFORE_WARNING = 5_000_000

Getter = Callable[[Any, Any], Any]


def is_scalar(kind: type) -> bool:
    """Return whether the class's objects hold no state. A user's subclass may hold some, and np.void is a view."""
    is_original = kind.__module__ in ("builtins", "numpy", "numpy.dtypes", "ml_dtypes")
    return (issubclass(kind, SCALARS) and is_original and not issubclass(kind, np.void)) or issubclass(kind, Symbolic)


def same(a: Any, b: Any) -> bool:
    """Return whether a trace treats `a` and `b` alike: 1 differs from 1.0 and 0.0 from -0.0, but NaN equals NaN."""
    if a is b:
        return True
    if (kind := type(a)) is not type(b) or issubclass(kind, Symbolic):
        return False
    if issubclass(kind, tuple):
        return len(a) == len(b) and (all(map(is_, a, b)) or all(map(same, a, b)))
    if not (is_scalar(kind) or issubclass(kind, np.dtype)):
        return _are_leftovers(a, b)
    if issubclass(kind, np.generic):
        return a.dtype == b.dtype and a.tobytes() == b.tobytes()
    if issubclass(kind, float | complex):
        return repr(a) == repr(b)
    return bool(a == b)


def _are_leftovers(a: Any, b: Any) -> bool:
    """Return whether both are tensors left over from earlier traces, or equally shaped containers of such tensors.

    Their values cannot matter: reading one raises, so a working function overwrites it first, as in `stash["h"] = h`.
    """
    if type(a) in (list, dict):
        items = [(tuple(x), tuple(x.values())) if type(x) is dict else ((), tuple(x)) for x in (a, b)]
        return bool(a) and all(map(_is_leftover, items[0][1])) and same(*items)
    return _is_leftover(a) and _is_leftover(b) and (a._shape, a._dtype) == (b._shape, b._dtype)


def _is_leftover(value: Any) -> bool:
    return (
        issubclass(type(value), TensorBase) and value._root._storage is None and value._root._trace is not compiling()
    )


def _same_where_expected(container: Iterable[Any], before: list[Any]) -> bool:
    now = tuple(container)
    return len(now) == len(before) and all(b is _ANYTHING or same(a, b) for a, b in zip(now, before, strict=True))


def _addresses(items: tuple[Any, ...]) -> bytes:
    """Return a tuple's array of pointers. Comparing these is ten times as fast as applying `is` to each pair."""
    return ctypes.string_at(id(items) + tuple.__basicsize__, len(items) * tuple.__itemsize__)


class Guards:
    """The conditions of one trace. Each has a label, which names the state in a warning about frequent tracing."""

    def __init__(self) -> None:
        # This names state that the trace read and that cannot be checked. The program is then valid for one call only.
        self.volatile: str | None = None
        # This names an iterator from which the trace took items, if there is one.
        self.consumed_iterator: str | None = None
        # The conditions on the elements of arrays, which are among the others too.
        self.of_elements: list[tuple[str, Callable[[], bool]]] = []
        # The storages whose elements a condition reads. The program must not use others in their place.
        self.pinned: set[Any] = set()
        # The estimated nanoseconds of a whole check, and the cost and label of its costliest condition.
        self._cost, self._highest_cost, self.costliest = 0.0, 0.0, ""
        self._lookup_labels: list[str] = []
        self._getters: list[Getter] = []
        self._keys: list[Any] = []
        self._values: list[Any] = []
        self._looked_up: set[tuple[int, str]] = set()
        self._result_labels: list[str] = []
        self._functions: list[Callable[[Any], Any]] = []
        self._arguments: list[Any] = []
        self._results: list[Any] = []
        self._empty_labels: list[str] = []
        self._empty: list[Any] = []
        # One label for a container, or one for each of its items.
        self._content_labels: list[str | list[str]] = []
        self._containers: list[Iterable[Any]] = []
        self._contents: list[tuple[Any, ...]] = []
        # The first check flattens `_contents` into this tuple, which keeps other objects from taking those addresses.
        self._items: tuple[Any, ...] | None = None
        self._addresses = b""
        # The contents from which `forget` has dropped an item. Predicates check them.
        self._partial_contents: list[list[Any]] = []
        self._predicates: list[tuple[str, Callable[[], bool]]] = []
        self._versioned: list[tuple[str, Callable[[], bool]]] = []
        self._checked_at = -1

    def expect_lookup(self, label: str, get: Getter, key: Any, value: Any) -> None:
        """Require that `get(key, MISSING)` returns this value."""
        if type(key) is str and type(owner := getattr(get, "__self__", None)) is dict:
            if (id(owner), key) in self._looked_up:  # An attribute may also be read as an item of `__dict__`.
                return
            self._looked_up.add((id(owner), key))
        self._lookup_labels.append(label)
        self._getters.append(get)
        self._keys.append(key)
        self._values.append(value)
        self.add_cost(label, _NANOSECONDS_PER_LOOKUP)

    def expect_result(self, label: str, function: Callable[[Any], Any], argument: Any, result: Any) -> None:
        """Require that a native function, such as `type` or `len`, returns this result for this argument."""
        self._result_labels.append(label)
        self._functions.append(function)
        self._arguments.append(argument)
        self._results.append(result)
        self.add_cost(label, _NANOSECONDS_PER_LOOKUP)

    def expect_empty(self, label: str, container: Any) -> None:
        self._empty_labels.append(label)
        self._empty.append(container)
        self.add_cost(label, _NANOSECONDS_PER_ITEM)

    def expect_contents(self, label: str | list[str], container: Iterable[Any], items: tuple[Any, ...]) -> None:
        """Require that iterating over the container, which may be the view of a dict, yields these items."""
        self._content_labels += [label, label]
        self._containers += [container, _SEPARATOR]
        self._contents += [items, _SEPARATOR]
        self.add_cost(label if isinstance(label, str) else "a module", len(items) * _NANOSECONDS_PER_ITEM)

    def expect(self, label: str, holds: Callable[[], bool]) -> None:
        self._predicates.append((label, holds))

    def expect_versioned(self, label: str, holds: Callable[[], bool]) -> None:
        """Add a condition that can fail only when `GlobalVersion.count` changes, and so is checked only then."""
        self._versioned.append((label, holds))

    def forget(self, value: Any) -> bool:
        """Drop the conditions that a variable or item holds this object, before any check. Return whether any did."""
        kept = [number for number, expected in enumerate(self._values) if expected is not value]
        was_expected = len(kept) < len(self._values)
        columns: list[list[Any]] = [self._lookup_labels, self._getters, self._keys, self._values]
        for column in columns:
            column[:] = [column[number] for number in kept]
        for number, items in enumerate(self._contents):
            if any(item is value for item in items):
                label = self._content_labels[number]
                self._partial_contents.append(list(items))
                holds = partial(_same_where_expected, self._containers[number], self._partial_contents[-1])
                self.expect(label if isinstance(label, str) else label[-1], holds)
                self._containers[number] = self._contents[number] = ()
        for expected in self._partial_contents:
            was_expected |= any(item is value for item in expected)
            expected[:] = [_ANYTHING if item is value else item for item in expected]
        return was_expected

    def make_volatile(self, reason: str | None) -> None:
        """Make the program valid for one call only, unless `reason` is None. The first reason is kept."""
        self.volatile = self.volatile or reason

    def add_cost(self, label: str, nanoseconds: float) -> None:
        self._cost += nanoseconds
        if nanoseconds > self._highest_cost:
            self._highest_cost, self.costliest = nanoseconds, label

    def count(self) -> int:
        groups = self._values, self._results, self._empty, self._containers[::2], self._predicates, self._versioned
        return sum(map(len, groups))

    def is_costly(self) -> bool:
        return self._cost > _NANOSECONDS_BEFORE_WARNING

    def stale(self) -> str | None:
        """Return why the program must not run again: the volatile state, or a failed condition. Else return None."""
        return self.volatile or self.changed()

    def lasting_change(self) -> str | None:
        """Return the label of an iterator or an array that the trace has changed. Such a change cannot be undone."""
        return self.consumed_iterator or next((label for label, holds in self.of_elements if not holds()), None)

    def changed_scalar(self) -> str | None:
        """Return the label of a flag, counter or string that has changed. Filling a cache does not count."""
        found = [get(key, MISSING) for get, key in zip(self._getters, self._keys, strict=True)]
        triples = list(zip(self._lookup_labels, found, self._values, strict=True))
        for labels, container, before in zip(self._content_labels, self._containers, self._contents, strict=True):
            triples += zip(labels, container, before, strict=False) if isinstance(labels, list) else ()
        return next((label for label, new, old in triples if type(old) in _PLAIN_VALUES and not same(new, old)), None)

    def changed(self) -> str | None:
        """Return the label of a failed condition, ignoring whether the trace is volatile."""
        if self._checked_at != (count := GlobalVersion.count):
            for label, holds in self._versioned:
                if not holds():
                    return label
            self._checked_at = count
        if changed := self._changed_lookup() or self._changed_result() or self._changed_contents():
            return changed
        if any(self._empty):
            return next(compress(self._empty_labels, self._empty), None)
        for label, holds in self._predicates:
            if not holds():
                return label
        return None

    def _changed_lookup(self) -> str | None:
        if all(map(is_, map(call, self._getters, self._keys, repeat(MISSING)), self._values)):
            return None
        for number, (get, key, value) in enumerate(zip(self._getters, self._keys, self._values, strict=True)):
            if not same(found := get(key, MISSING), value):
                return self._lookup_labels[number]
            self._values[number] = found
        return None

    def _changed_result(self) -> str | None:
        if all(map(is_, map(call, self._functions, self._arguments), self._results)):
            return None
        found = map(call, self._functions, self._arguments)
        triples = zip(self._result_labels, found, self._results, strict=True)
        return next((label for label, new, old in triples if new is not old and not same(new, old)), None)

    def _changed_contents(self) -> str | None:
        items = chain.from_iterable(self._containers)
        if self._addresses:
            if _addresses(tuple(items)) == self._addresses:
                return None
        elif self._items is not None and all(map(is_, items, self._items)):
            return None
        found = list(map(tuple, self._containers))
        for label, now, before in zip(self._content_labels, found, self._contents, strict=True):
            if _addresses(now) != _addresses(before) and not same(now, before):
                if isinstance(label, str):
                    return label
                triples = zip(label, now, before, strict=False)
                return next((name for name, new, old in triples if not same(new, old)), label[-1])
        self._contents, self._items = found, tuple(chain.from_iterable(found))
        self._addresses = _addresses(self._items) if len(self._items) > _MAX_ITEMS_COMPARED_SINGLY else b""
        return None
