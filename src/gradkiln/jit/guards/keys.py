"""Finds the value of a computed key, or of a chain of attributes, in a running frame. None of the user's code runs."""

import inspect
from collections.abc import Hashable
from types import FrameType, FunctionType, MemberDescriptorType
from typing import Any

from gradkiln.jit.guards.bytecode import ANY, Accessors, Prefixed, Source, Text
from gradkiln.jit.guards.conditions import MISSING
from gradkiln.jit.guards.contents import is_key
from gradkiln.jit.guards.namespaces import class_attribute, instance_dict


class Scope:
    """The variables of a frame, as they are now."""

    def __init__(self, frame: FrameType) -> None:
        self.frame, self.variables = frame, frame.f_locals
        # At the top level of `eval`, any name may be a local.
        self.is_function = bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)

    def value(self, source: Source, path: Accessors) -> Any:
        """Return what the accessors lead to from the source's root, or MISSING if only running code can tell."""
        if source.root not in ("global", "variable") or not self.is_function:
            return MISSING
        value = (self.frame.f_globals if source.root == "global" else self.variables).get(source.name, MISSING)
        for kind, name in path:
            if kind == "item" and type(value) in (list, tuple, dict) and is_key(name):
                value = _stored_item(value, name)
            elif kind == "attribute" and isinstance(name, str) and value is not MISSING:
                value = _stored_attribute(value, name)
            else:
                return MISSING
        return value

    def key(self, key: Hashable) -> Hashable:
        """Return the value of a key, or else what `widened` does."""
        if isinstance(key, Source):
            value = self.value(key, key.accessors)
            return value if is_key(value) else ANY
        if not isinstance(key, Text):
            return key
        parts = [part if isinstance(part, str) else self.value(part, part.accessors) for part in key.parts]
        return "".join(map(str, parts)) if all(map(_has_plain_text, parts)) else widened(key)


def is_computed(key: Any) -> bool:
    return isinstance(key, (Source, Text))


def sources_in(key: Source | Text) -> list[Source]:
    return [key] if isinstance(key, Source) else [part for part in key.parts if isinstance(part, Source)]


def widened(key: Any) -> Hashable:
    """Return what is known of a key without the values of any variables."""
    if isinstance(key, Text) and isinstance(key.parts[0], str):
        return Prefixed(key.parts[0])
    return ANY if is_computed(key) else key


def _stored_item(container: Any, key: Any) -> Any:
    try:
        return container[key]
    except (LookupError, TypeError):
        return MISSING


def _stored_attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if type(class_attribute(kind, "__getattribute__")) is FunctionType:
        return MISSING
    inherited = class_attribute(kind, name)
    if name == "__class__":
        return kind if inherited is vars(object)[name] else MISSING
    if issubclass(kind, type):
        found = class_attribute(owner, name) if inherited is MISSING else MISSING
        return MISSING if hasattr(type(found), "__get__") else found
    if type(inherited) is MemberDescriptorType:
        return getattr(owner, name, MISSING) if class_attribute(kind, "__getattr__") is MISSING else MISSING
    if hasattr(type(inherited), "__get__"):
        return MISSING
    return (instance_dict(owner) or {}).get(name, inherited)


def _has_plain_text(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, type):
        return all(class_attribute(kind, x) is class_attribute(type, x) for x in ("__repr__", "__str__", "__format__"))
    return kind in (str, int, bool)
