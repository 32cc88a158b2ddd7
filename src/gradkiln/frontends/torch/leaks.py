"""Finds traced tensors that would outlive their trace, and gives each a value or else raises."""

import contextvars
import gc
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, GeneratorType, ModuleType, TracebackType
from typing import Any

import torch

from gradkiln._errors import UsageError
from gradkiln.frontends.torch import concrete
from gradkiln.frontends.torch.symints.nodes import SYMBOLIC_TYPES, from_symbolic
from gradkiln.frontends.torch.traced_tensor import TracedTensor
from gradkiln.jit.guards.conditions import is_scalar
from gradkiln.jit.guards.memos import MEMOIZED
from gradkiln.jit.guards.namespaces import is_builtin, is_ours
from gradkiln.jit.guards.objects import ObjectTable
from gradkiln.sizes.scope import pin_all
from gradkiln.tensors.context import Trace
from gradkiln.tensors.torch_memory import torch_view

_NOT_SEARCHED = (type, ModuleType, FrameType, TracebackType, GeneratorType)
# These have a value only in a run.
TRACED = (TracedTensor, *SYMBOLIC_TYPES)


def tensors_under(values: Iterable[Any], objects: ObjectTable) -> Iterator[torch.Tensor]:
    """Yield the tensors and run-time sizes among the values, and inside those of them that the trace has made."""
    pending, visited = list(values), set()
    while pending:
        value = pending.pop()
        kind = type(value)
        if is_scalar(kind) or id(value) in visited:
            continue
        visited.add(id(value))
        if issubclass(kind, (torch.Tensor, *SYMBOLIC_TYPES)):
            yield value
        elif not (objects.knows(value) or issubclass(kind, _NOT_SEARCHED) or is_ours(kind)):
            is_function = kind is FunctionType
            pending += (value.__closure__, value.__defaults__) if is_function else gc.get_referents(value)


def traced_under(values: Iterable[Any], objects: ObjectTable) -> list[TracedTensor]:
    return [tensor for tensor in tensors_under(values, objects) if isinstance(tensor, TRACED)]


def in_native_objects(objects: ObjectTable) -> Iterator[tuple[Any, str, list[TracedTensor]]]:
    """Yield each native object that now holds traced tensors, such as a cache, with its label and those tensors."""
    for tracked in objects:
        value, kind = tracked.value, type(tracked.value)
        if kind is contextvars.ContextVar:
            parts = [value.get(None)]
        elif kind is MEMOIZED or (is_builtin(kind) and not (tracked.container or tracked.namespaces)):
            parts = [] if issubclass(kind, _NOT_SEARCHED) else gc.get_referents(value)
        else:
            continue
        if found := traced_under(parts, objects):
            yield value, tracked.label, found


def clear_caches(objects: ObjectTable) -> bool:
    """Empty each cache that still holds a traced tensor, and return whether any did."""
    caches = [owner for owner, _, _ in in_native_objects(objects) if type(owner) is MEMOIZED]
    for function in caches:
        function.cache_clear()
    return bool(caches)


def give_values(trace: Trace, tensors: list[TracedTensor], label: str) -> bool:
    """Make real tensors of traced ones, in place, and return whether all their values are known before a run."""
    pin_all(map(from_symbolic, tensors))
    tensors = [tensor for tensor in tensors if isinstance(tensor, TracedTensor)]
    if any(tensor.requires_grad for tensor in tensors):
        return False
    try:
        arrays = [concrete.concrete(tensor._value.tensor) for tensor in tensors]
    except concrete.DataDependenceError:
        return False
    for tensor, array in zip(tensors, arrays, strict=True):
        try:
            torch.utils.swap_tensors(tensor, torch_view(array.copy(), tensor.dtype).to(tensor.device))
        except RuntimeError:  # Native code or a weak reference refers to the tensor.
            return False
    # The next call finds the real tensors, and a program that reads them must follow their changes.
    trace.observer.guards.make_volatile(f"a tensor that is kept in {label}")
    return True


def error(label: str) -> UsageError:
    return UsageError(
        f"a tensor is kept in {label}, where gradkiln cannot put its value after each call.\n"
        "Return the tensor, or keep it by itself in an attribute, a dict, a list or a deque."
    )
