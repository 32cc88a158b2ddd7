"""Turns the run-time sizes that a traced function has stored outside itself into plain numbers."""

import logging
from collections import deque
from collections.abc import Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any

from gradkiln.jit.guards.holders import Entries, Holder
from gradkiln.jit.guards.namespaces import instance_dict, is_ours
from gradkiln.sizes.symbolic import Symbolic

_NOT_ENTERED = (type, ModuleType, FunctionType, MethodType, logging.Logger)


def replace_stored_sizes(holders: Iterable[Holder]) -> list[Symbolic]:
    """Replace each size in what the holders have gained by its value in the trace, and return those sizes."""
    replacer = _Replacer()
    for holder in holders:
        if isinstance(holder, Entries):
            for key, _, new in holder.changes():
                if (plain := replacer.plain(new)) is not new:
                    holder.put(key, plain)
        elif holder.has_changed():
            replacer.plain(holder.owner)
    replacer.finish()
    return replacer.sizes


class _Replacer:
    def __init__(self) -> None:
        self.sizes: list[Symbolic] = []
        self._pending: list[Any] = []

    def plain(self, value: Any) -> Any:
        """Return what replaces a value. One that can change in place is returned, and left for `finish`."""
        kind = type(value)
        if issubclass(kind, Symbolic):
            self.sizes.append(value)
            return value.value
        if issubclass(kind, tuple):
            items = list(map(self.plain, value))
            if any(new is not old for new, old in zip(items, value, strict=True)):
                return tuple.__new__(kind, items) if hasattr(kind, "_fields") else kind(items)
        elif not (issubclass(kind, _NOT_ENTERED) or is_ours(kind)):
            self._pending.append(value)
        return value

    def finish(self) -> None:
        visited: dict[int, Any] = {}
        while self._pending:
            if id(value := self._pending.pop()) in visited:
                continue
            visited[id(value)] = value
            if (attributes := instance_dict(value)) is not None:
                self._pending.append(attributes)
            # The base class's methods run none of the user's code.
            base: Any = next((x for x in (dict, list, deque) if issubclass(type(value), x)), None)
            entries = dict.items(value) if base is dict else enumerate(base.__iter__(value) if base else ())
            for key, old in list(entries):
                if (new := self.plain(old)) is not old:
                    base.__setitem__(value, key, new)
