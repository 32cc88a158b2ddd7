"""Stand-ins for `len` and `math.sqrt` that can return run-time sizes. Python makes the originals return plain numbers.

They are installed only while some thread traces with run-time sizes, and do what the originals do for all other values.
"""

import builtins
import math
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from gradkiln._system import ForkSafeLock
from gradkiln.sizes.scope import current
from gradkiln.sizes.symbolic import Symbolic
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.host import is_from_torch

_len, _sqrt = len, math.sqrt
_CONTAINERS = frozenset([tuple, list, dict, set, str, range])
_installing = ForkSafeLock()
_traces = 0


def length(value: Any, /) -> int:
    if type(value) not in _CONTAINERS and (issubclass(type(value), TensorBase) or is_from_torch(value, "Tensor")):
        size: int = type(value).__len__(value)
        return size
    return _len(value)


def square_root(value: Any, /) -> float:
    value = current(value)
    # Of PyTorch's symbolic numbers, only those of our traces pass for Python's.
    is_torch_size = isinstance(value, int | float) and any(is_from_torch(value, x) for x in ("SymInt", "SymFloat"))
    return value**0.5 if (is_torch_size or isinstance(value, Symbolic)) and value >= 0 else _sqrt(value)


class StandIn(NamedTuple):
    module: ModuleType
    name: str
    original: Any
    replacement: Any


STAND_INS = {"builtins": StandIn(builtins, "len", _len, length), "math": StandIn(math, "sqrt", _sqrt, square_root)}


@contextmanager
def installed() -> Iterator[None]:
    global _traces
    try:
        with _installing.lock:
            _traces += 1
            for module, name, original, replacement in STAND_INS.values():
                if getattr(module, name) is original:  # The user's own replacement stays.
                    setattr(module, name, replacement)
        yield
    finally:
        with _installing.lock:
            _traces -= 1
            for module, name, original, replacement in () if _traces else STAND_INS.values():
                if getattr(module, name) is replacement:
                    setattr(module, name, original)
