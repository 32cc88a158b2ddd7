"""Finds the Python values that a traced function depends on, and notices when one changes.

The search starts at the function and follows its closure, the globals that it names, and from there containers,
modules, and the attributes that any code found on the way names. It stays out of other libraries.
"""

from __future__ import annotations

import dis
import functools
import pickle
import random
import sys
import sysconfig
import threading
import weakref
from collections import Counter, UserDict, UserList, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradkiln._dtypes import DType, float32
from gradkiln._errors import UsageError
from gradkiln.tensors.base import Changes, TensorBase
from gradkiln.tensors.host import is_array
from gradkiln.tensors.parameter import Parameter

_LARGEST_CONTAINER = 1024
_MISSING = object()
_SCALARS = (int, float, str, bytes, type(None), np.generic, np.dtype)
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})


class Watched:
    """An object that reports assignments to its attributes, so that they need not be compared on every call."""

    __slots__ = ("__dict__", "__weakref__")

    def __setattr__(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)
        Changes.count += 1

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        Changes.count += 1


# A token for each piece of such work that is running, and one that is replaced whenever one starts.
_beside: set[object] = set()
_latest_beside = [object()]


@contextmanager
def beside_traces() -> Iterator[None]:
    """For work in another thread, whose draws from a global generator a trace must not take for its own."""
    token = _latest_beside[0] = object()
    _beside.add(token)
    try:
        yield
    finally:
        _beside.discard(token)


def _is_only_thread() -> bool:
    """Apart from gradkiln's own, which draw nothing."""
    return sum(not thread.name.startswith("gradkiln-") for thread in threading.enumerate()) == 1


def _same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return isinstance(a, _SCALARS) and (a == b or (a != a and b != b))


@dataclass(slots=True)
class _Fact:
    label: str
    look: Callable[[], Any]
    seen: Any
    # The variable or attribute that it is about, if any.
    name: str = ""

    def holds(self) -> bool:
        return _same(self.look(), self.seen)


def _contents(container: Any) -> tuple[Any, ...]:
    return (*container, *container.values()) if isinstance(container, Mapping) else tuple(container)


def _present(attributes: Mapping[str, Any], names: set[str]) -> tuple[str, ...]:
    return tuple([name for name in tuple(attributes) if name in names])


def _elements(value: Any) -> tuple[Any, ...]:
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError):
        return ()  # then the function cannot have read it as an array either
    return array.shape, array.tobytes()


def _random_state(generator: Any) -> bytes:
    """The module `random`, `numpy.random` or `torch`, or a generator object of the first two."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "get_rng_state"):
        return np.asarray(generator.get_rng_state()).tobytes()
    return pickle.dumps(generator.get_state(legacy=False) if hasattr(generator, "get_state") else generator.getstate())


def _in_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested_code(constant)


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


class Watch:
    def __init__(self, *values: Any) -> None:
        self.tensors: list[TensorBase] = []
        self._reported: list[_Fact] = []  # can only change if `Changes.count` does
        self._polled: list[_Fact] = []
        self._checked_at = -1
        self._modules: list[tuple[Watched, dict[str, Any]]] = []
        self._visited: dict[int, Any] = {}
        self._names = {"forward", "__call__", "__getitem__", "__getattr__", "__iter__", "__len__", "__contains__"}
        # How much more often the code found loads each name than it stores it.
        self._net_loads = Counter[str]()
        self._generators: list[_Fact] = []
        self._global_generators = {
            module: _Fact(
                f"{module.__name__}'s global random generator",
                functools.partial(_random_state, module),
                _random_state(module),
            )
            for module in (random, np.random, sys.modules.get("torch"))
            if module is not None
        }
        self._began_alone, self._quiet_since = _is_only_thread(), None if _beside else _latest_beside[0]
        self._own_packages = {"__main__"}
        self._objects: list[tuple[Any, set[str]]] = []  # each with the names already looked up on it
        for value in values:
            self.add(value)

    @property
    def objects(self) -> list[Watched]:
        """Those found that report their changes, such as modules."""
        return [module for module, _ in self._modules]

    @property
    def parameters(self) -> list[Parameter]:
        return [tensor for tensor in self.tensors if isinstance(tensor, Parameter)]

    @property
    def float_type(self) -> DType:
        """That of the model: of the first float parameter found."""
        return next((p.dtype for p in self.parameters if p.is_floating_point()), float32)

    def stale(self) -> str | None:
        """What has changed, if anything."""
        if self._checked_at != (count := Changes.count):
            for fact in self._reported:
                if not fact.holds():
                    return fact.label
            self._checked_at = count
        for fact in self._polled:
            if not fact.holds():
                return fact.label
        return None

    def modules_have_changed(self) -> bool:
        return any(not _same(_contents(dict(vars(module))), _contents(before)) for module, before in self._modules)

    def _suspected_generators(self) -> list[_Fact]:
        """Any thread may have drawn from a global one. So beside others, only one that the code names counts."""
        if self._quiet_since is not _latest_beside[0]:
            return self._generators
        alone = self._began_alone and _is_only_thread()
        return [
            fact
            for module, fact in self._global_generators.items()
            if alone or id(module) in self._visited or module.__name__.rpartition(".")[2] in self._names
        ] + self._generators

    def after_tracing(self, undo: bool) -> None:
        """Forget the logs and counters that the function only writes. With `undo`, put modules' attributes back."""
        if drawn := next((fact for fact in self._suspected_generators() if not fact.holds()), None):
            raise UsageError(
                f"the function draws from {drawn.label}, which would happen only once, while compiling. "
                "Use gk.rand or gk.randn, or draw outside and pass the result in."
            )
        self._polled = [fact for fact in self._polled if fact.holds() or self._net_loads[fact.name] > 0]
        for owner, _ in self._objects:
            if hasattr(owner, "__dict__") and not isinstance(owner, Watched):
                # A new attribute may hide the class's, or replace getattr's default.
                self._poll(
                    f"the set of a {type(owner).__name__}'s attributes",
                    functools.partial(_present, vars(owner), self._names),
                )
        for module, before in self._modules:
            for name, value in vars(module).items():
                if isinstance(value, list | dict):
                    refuse_traced(module, name, value)
            if undo and not _same(_contents(vars(module)), _contents(before)):
                vars(module).clear()
                vars(module).update(before)
                self._polled.append(_Fact("an attribute that the function itself sets", object, None))
        self._visited, self._objects, self._modules, self._generators = {}, [], [], []
        self._global_generators = {}

    def add(self, value: Any) -> None:
        if id(value) in self._visited:
            return
        self._own_packages.add(_package(getattr(value, "__module__", None)))
        pending = [(value, "a value")]
        while pending:
            while pending:
                value, label = pending.pop()
                if not isinstance(value, _SCALARS) and id(value) not in self._visited:
                    self._visited[id(value)] = value
                    pending += reversed(list(self._inside(value, label)))
            # Code found since may name further attributes of objects found before.
            for owner, done in self._objects:
                pending += self._named_attributes(owner, done)

    def _is_users(self, module_name: Any) -> bool:
        """Whether code is the user's: not installed, or installed as the package of the function or of a module."""
        package, module = _package(module_name), sys.modules.get(module_name)
        if package == "gradkiln" or package in sys.stdlib_module_names:
            return False
        return package in self._own_packages or not (getattr(module, "__file__", None) or "").startswith(_INSTALLED)

    def _poll(self, label: str, look: Callable[[], Any], name: str = "") -> tuple[Any, str]:
        self._polled.append(_Fact(label, look, look(), name))
        return self._polled[-1].seen, label

    def _inside(self, value: Any, label: str) -> Iterator[tuple[Any, str]]:
        if isinstance(value, TensorBase):
            root = value._root
            facts = _Fact(
                f"the type, device or requires_grad of {label}",
                lambda: (root._storage, root._dtype, root._requires_grad),
                None,
            )
            facts.seen = facts.look()
            self._reported.append(facts)
            self.tensors.append(root)
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
            if isinstance(value, random.SystemRandom):
                return
            self._generators.append(_Fact(label, functools.partial(_random_state, value), _random_state(value)))
        elif is_array(value):
            self._poll(label, functools.partial(_elements, value))
        elif isinstance(value, tuple | list | dict | set | frozenset | deque | UserDict | UserList):
            if len(value) > _LARGEST_CONTAINER:
                return
            if isinstance(value, Mapping):  # key by key, so that writing one does not hide the others
                keys, _ = self._poll(label, functools.partial(tuple, value))
                yield from (self._poll(f"an item of {label}", functools.partial(value.get, key)) for key in keys)
                return
            if not isinstance(value, tuple | frozenset):
                value, _ = self._poll(label, functools.partial(tuple, value))  # another thread may be adding to it
            yield from ((item, f"an item of {label}") for item in value)
        elif isinstance(value, FunctionType):
            yield from self._inside_function(value)
        elif isinstance(value, MethodType):
            yield from ((value.__self__, label), (value.__func__, label))
        elif isinstance(value, BuiltinMethodType) and isinstance(value.__self__, random.Random | np.random.RandomState):
            yield value.__self__, label
        elif isinstance(value, functools.partial):
            yield (value.func, value.args, value.keywords), label
        elif isinstance(value, weakref.ref):
            yield value(), label
        elif isinstance(value, property | staticmethod | classmethod):
            yield value.fget if isinstance(value, property) else value.__func__, label
        elif isinstance(value, Watched):
            yield from self._inside_module(value)
        elif isinstance(value, ModuleType):
            self._objects += [(value, set())] if self._is_users(value.__name__) else []
        elif isinstance(value, type):
            self._objects += [(kind, set()) for kind in value.__mro__ if self._is_users(kind.__module__)]
        else:
            self._objects.append((value, set()))
            yield (type(value), getattr(value, "__dict__", {}).get("__wrapped__")), label

    def _inside_module(self, module: Watched) -> Iterator[tuple[Any, str]]:
        attributes, before, kind = vars(module), dict(vars(module)), type(module).__name__
        self._modules.append((module, before))
        self._own_packages.add(_package(type(module).__module__))
        self._objects.append((module, set()))
        self._reported.append(_Fact(f"the set of a {kind}'s attributes", lambda: tuple(attributes), tuple(before)))
        for name, value in before.items():
            label = f"the attribute {kind}.{name}"
            self._reported.append(_Fact(label, functools.partial(attributes.get, name), value))
            if isinstance(value, Watched | TensorBase):
                yield value, label
        yield type(module), kind

    def _inside_function(self, function: FunctionType) -> Iterator[tuple[Any, str]]:
        code = function.__code__
        if not self._is_users(function.__globals__.get("__name__")):
            # A decorator's wrapper leads to the user's function.
            yield getattr(function, "__wrapped__", None), "a function"
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            yield self._poll(f"the variable {name!r}", functools.partial(_in_cell, cell), name)
        loaded: dict[str, None] = {}
        for part in _nested_code(code):
            self._names.update(part.co_names, (name for name in part.co_consts if isinstance(name, str)))
            for instruction in dis.get_instructions(part):
                verb, _, kind = instruction.opname.partition("_")
                if verb in ("LOAD", "STORE") and kind in ("GLOBAL", "DEREF", "ATTR"):
                    self._net_loads[instruction.argval] += 1 if verb == "LOAD" else -1
                if instruction.opname == "LOAD_GLOBAL":
                    loaded[instruction.argval] = None
        for name in loaded:
            if name in function.__globals__:
                yield self._poll(f"the global {name!r}", functools.partial(function.__globals__.get, name), name)
        yield (function.__defaults__, *(function.__kwdefaults__ or {}).values()), "a default argument"

    def _named_attributes(self, owner: Any, done: set[str]) -> Iterator[tuple[Any, str]]:
        attributes = getattr(owner, "__dict__", {})
        owner_name = owner.__name__ if isinstance(owner, type | ModuleType) else type(owner).__name__
        slots = () if isinstance(owner, type | Watched) else getattr(type(owner), "__slots__", ())
        for name in [name for name in (*attributes, *slots) if name in self._names and name not in done]:
            done.add(name)
            label = f"the attribute {owner_name}.{name}"
            if isinstance(owner, Watched):
                yield attributes.get(name), label
            elif name in attributes:
                yield self._poll(label, functools.partial(attributes.get, name), name)
            else:
                yield self._poll(label, functools.partial(getattr, owner, name, None), name)


def refuse_traced(owner: object, name: str, value: Any) -> None:
    items = _contents(value) if isinstance(value, tuple | list | dict) else (value,)
    if any(isinstance(item, TensorBase) and item._root._storage is None for item in items):
        raise UsageError(
            f"a traced tensor cannot be kept in {type(owner).__name__}.{name}: it has no value once the call ends.\n"
            "Return it, or make the attribute a buffer with register_buffer() and assign to that."
        )
