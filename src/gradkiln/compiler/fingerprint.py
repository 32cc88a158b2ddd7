"""Hashes a graph by its contents, with the same result in every process."""

import dataclasses
import hashlib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln._version import LOADED_AT, VERSION
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node
from gradkiln.ops.elementwise import Elementwise
from gradkiln.sizes.symbolic import Symbolic, text_of

# The source of these packages decides the generated code, so it is part of every hash.
_PACKAGES = ("sizes", "loops", "graph", "ops", "kernels", "backends", "compiler")
_PRIMITIVE_TYPES = (int, bool, float, str, type(None))
_NUMPY_SCALARS = np.generic, np.dtype
_dtype_name = cache(str)


class _Unserializable(Exception):
    """An operator holds something, such as a user's function, that may differ in the next process."""


def fingerprint(graph: Graph, numbers: Mapping[Node, int], context: str) -> str | None:
    """Return the hash, or None if the graph cannot be cached. `context` identifies the backend's target."""
    if _compiler_digest() is None:
        return None
    lines: list[Any] = [_compiler_digest(), context, graph.fused, graph.saves, graph.scope and graph.scope.description]
    # A model repeats few operators, arrays and origins, so each is spelled out once, and a node lists their numbers.
    ops: dict[int, int] = {}
    parts: dict[Any, int] = {}
    try:
        for node in numbers:
            if id(node.op) not in ops:
                # If an operator compares by identity, only nodes that share it can merge, so each instance gets a tag.
                tag = f"#{len(lines)}" if type(node.op).__eq__ is object.__eq__ else ""
                ops[id(node.op)] = parts.setdefault(_serialized(node.op) + tag, len(parts))
            array = parts.setdefault((node.shape, _dtype_name(node.dtype), node.order), len(parts))
            origin = parts.setdefault((node.origin.layer, node.origin.backward, node.origin.algorithm), len(parts))
            lines.append((ops[id(node.op)], array, origin, *map(numbers.__getitem__, node.inputs)))
    except _Unserializable:
        return None
    lines += [list(parts), [numbers[x] for x in graph.check_roots]]
    lines.append([number for node, number in numbers.items() if node in graph.frozen])
    for phase in graph.phases:
        lines.append(([numbers[x] for x in phase.outputs], [(numbers[a], numbers[b]) for a, b in phase.writes.items()]))
    return hashlib.sha256(ascii(lines).encode()).hexdigest()[:40]


@cache
def _compiler_digest() -> str | None:
    """Return a hash of the compiler's source, or None if the files have changed since they were imported."""
    root = Path(__file__).parent.parent
    files = sorted([*root.glob("_*.py"), *(path for folder in _PACKAGES for path in (root / folder).rglob("*.py"))])
    try:
        digest = hashlib.sha256(b"".join([VERSION.encode(), *map(Path.read_bytes, files)])).hexdigest()
        return None if any(path.stat().st_ctime > LOADED_AT for path in files) else digest
    except OSError:
        return None


def _serialized(value: Any) -> str:
    if type(value) in _PRIMITIVE_TYPES or isinstance(value, _NUMPY_SCALARS):
        return repr(value)
    if isinstance(value, Symbolic):
        return text_of(value)
    if isinstance(value, tuple):
        return f"({','.join(map(_serialized, value))})"
    if isinstance(value, Elementwise):
        return value.label
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{value.shape}{hashlib.sha256(value.tobytes()).hexdigest()}"
    return _serialized_fields(value)


def _serialized_fields(value: Any) -> str:
    kind: Any = type(value)
    fields = [_serialized(getattr(value, name)) for name in _fields_of(kind)]
    return f"{kind.__module__}.{kind.__name__}({','.join(fields)})"


@cache
def _fields_of(kind: Any) -> list[str]:
    if not (kind.__module__.startswith(("gradkiln.ops.", "gradkiln.graph.")) and dataclasses.is_dataclass(kind)):
        raise _Unserializable
    return [field.name for field in dataclasses.fields(kind)]
