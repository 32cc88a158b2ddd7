"""Finds the Python variables that a run can depend on.

The search starts at the model, `loss_fn`, the data and `on_epoch`. It follows closures, the globals that code names,
containers and the attributes of the user's objects. It does not enter other libraries' objects, apart from PyTorch's
modules, data loaders and data sets. Each variable has a path, under which the same program finds it again in a new
process.
"""

import itertools
import sys
import weakref
from argparse import Namespace
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache, partial
from types import BuiltinMethodType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from gradkiln.jit.guards.namespaces import package_of
from gradkiln.jit.reachable import is_filled, is_user_module
from gradkiln.nn.module import Module
from gradkiln.optim.lr_scheduler import LRScheduler
from gradkiln.optim.optimizer import Optimizer
from gradkiln.tensors.host import is_from_torch
from gradkiln.tensors.tensor import Tensor
from gradkiln.training.code_names import NameUse, names_in
from gradkiln.training.encoding import is_parameter
from gradkiln.training.rng_state import is_generator
from gradkiln.training.schedulers import is_torch_scheduler
from gradkiln.training.weights import is_module, is_torch_module

# A longer container counts as one value, since following each item is slow. `MAX_DATA_ITEMS` is for `DATA_ROOTS`.
MAX_ITEMS, MAX_DATA_ITEMS = 1024, 32
STEP_ROOTS, DATA_ROOTS = ("model", "loss_fn"), ("batches", "validation")
# This root is a PyTorch optimizer, whose subclasses may keep state in attributes, which `state_dict` leaves out.
OPTIMIZER_ROOT = "optimizer"
_TORCH_OPTIMIZER_INTERNALS = ("state", "param_groups", "defaults", "step", "_opt_called", "_zero_grad_profile_name")
_TORCH_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
# The search stops at a path of this many characters, which bounds its depth in a long chain of objects.
MAX_PATH_LENGTH = 1000
SCALARS = (bool, int, float, str, bytes, type(None), np.generic, Enum)
CONTAINERS = (tuple, list, deque, set, frozenset, dict)
# The methods that Python or the trainer calls, although no code of the user's names them.
_ENTRY_METHODS = frozenset(
    ["forward", "__call__", "__iter__", "__next__", "__getitem__", "__len__", "set_epoch", "step", "get_lr"]
)

Setter = Callable[[Any], object]


@dataclass
class Variable:
    """A value at a path. The search began at `root`, and `owner` is the object whose attribute it is, if any."""

    path: str
    root: str
    name: Any
    value: Any
    set: Setter | None = None
    owner: Any = None
    parent: str = ""
    # This is set if the value was found earlier under another path, or is one of the skipped objects.
    is_alias: bool = False


def has_own_state(value: object) -> bool:
    """Tell whether an object defines its own state, through `state_dict` and `load_state_dict`."""
    kind = type(value)
    return hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and not is_module(value)


def from_gradkiln(value: object) -> bool:
    return type(value).__module__.startswith("gradkiln.")


def items_of(container: Any) -> list[Any]:
    """Return the items, or a dict's values. A subclass's own `__iter__` is not called, since it may have effects."""
    kind = next(kind for kind in CONTAINERS if isinstance(container, kind))
    return list(dict.values(container) if kind is dict else kind.__iter__(container))


def is_flat(container: Any, root: str) -> bool:
    """Tell whether a container counts as one value. Otherwise each of its items is a variable."""
    items = items_of(container)
    if len(items) > (MAX_DATA_ITEMS if root in DATA_ROOTS else MAX_ITEMS) or isinstance(container, set | frozenset):
        return True
    if isinstance(container, dict):
        return not all(isinstance(key, str | int) for key in dict.keys(container))
    return all(isinstance(item, SCALARS) for item in items) or is_table(items)


def is_table(items: list[Any]) -> bool:
    """Tell whether the items are rows of scalars, and too many to follow each as a variable."""
    return MAX_DATA_ITEMS < len(items) <= MAX_ITEMS and all(
        type(row) in (tuple, list, dict) and all(isinstance(x, SCALARS) for x in items_of(row)) for row in items
    )


class VariableSearch:
    """Collects in `found`, by path, the variables that are reachable from the roots, except those in `skipped`."""

    def __init__(self, roots: Mapping[str, Any], skipped: list[Any]) -> None:
        self.found: dict[str, Variable] = {}
        # The names that the code under each root, or under an earlier one, mentions.
        self.names_by_root: dict[str, frozenset[str]] = {}
        self.names = {use: set(_ENTRY_METHODS if use is NameUse.MENTIONED else ()) for use in NameUse}
        # The user's classes that the code refers to, by name.
        self.classes: dict[str, type] = {}
        self._seen: dict[Any, Any] = {id(value): value for value in skipped}
        self._skipped = set(self._seen)
        self._packages = {"__main__"}
        # In these classes and Python modules, only the attributes that some code names are followed.
        self._namespaces: list[tuple[Variable, Any]] = []
        for root, value in roots.items():
            self._add(Variable(root, root, root, value))
            self.names_by_root[root] = frozenset(self.names[NameUse.MENTIONED])
        logs = tuple(path for path, variable in self.found.items() if self._is_log(variable))
        inside_logs = tuple(f"{path}[" for path in logs)
        self.found = {p: x for p, x in self.found.items() if p not in logs and not p.startswith(inside_logs)}

    def _is_log(self, variable: Variable) -> bool:
        """Tell whether a variable is a list that the code only appends to, and that therefore cannot affect the run."""
        name, names = variable.name, self.names
        return (
            isinstance(variable.value, list | deque)
            and name in names[NameUse.APPENDED]
            and name not in names[NameUse.READ]
        )

    def _add(self, root: Variable) -> None:
        value = root.value
        # A PyTorch model's class often belongs to a large library, whose code has no variables of the run.
        if not is_torch_module(value) and root.path != OPTIMIZER_ROOT:
            self._packages.add(package_of((value if isinstance(value, FunctionType) else type(value)).__module__))
        pending = deque([root])
        while pending:
            while pending:
                variable = pending.popleft()
                value = variable.value
                if type(value) in weakref.ProxyTypes:  # Even isinstance raises for a dead proxy.
                    continue
                # Python shares equal scalars and tuples, so their identity means nothing.
                is_shared = isinstance(value, SCALARS) or (isinstance(value, tuple) and is_flat(value, variable.root))
                is_skipped = is_torch_scheduler(value) and id(getattr(value, "optimizer", value)) in self._skipped
                variable.is_alias = is_skipped or (id(value) in self._seen and not is_shared)
                self.found[variable.path] = variable
                if (not variable.is_alias or variable.path == OPTIMIZER_ROOT) and len(variable.path) < MAX_PATH_LENGTH:
                    self._seen[id(value)] = value
                    pending.extend(self._inside(variable))
            for holder, namespace in self._namespaces:
                mentioned = self.names[NameUse.MENTIONED]
                names = [name for name in vars(namespace) if name in mentioned and not name.startswith("__")]
                names += [name for name in vars(namespace) if name in _ENTRY_METHODS and name.startswith("__")]
                pending.extend(self._globals(holder, vars(namespace), names, partial(setattr, namespace), root.root))

    def _globals(
        self, holder: Variable, values: Any, names: Any, put: Callable[..., Any], root: str
    ) -> Iterator[Variable]:
        """Yield globals or class attributes. Each is yielded only once, however many paths lead to it."""
        for name in names:
            key = (values.get("__module__"), values.get("__name__", holder.path), name)
            if name in values and key not in self._seen:
                self._seen[key] = None
                yield Variable(f"{holder.path}.{name}", root, name, values[name], partial(put, name), None, holder.path)

    def is_searched(self, value: object) -> bool:
        """Tell whether the attributes of such an object are variables."""
        modules = [kind.__module__ for kind in type(value).__mro__]
        is_data = any(str(name).startswith(("torch.utils.data", "gradkiln.data")) for name in modules)
        return (
            is_data
            or isinstance(value, SimpleNamespace | Namespace)
            or is_module(value)
            or is_user_module(modules[0], self._packages)
        )

    def is_library_layer(self, value: object) -> bool:
        """Tell whether a value is a PyTorch module whose code is not the user's, and so is not searched."""
        return is_torch_module(value) and not is_user_module(type(value).__module__, self._packages)

    def _inside(self, holder: Variable) -> Iterator[Variable]:
        value, path = holder.value, holder.path

        def child(name: Any, item: Any, put: Setter | None = None, owner: Any = None) -> Variable:
            return Variable(f"{path}.{name}", holder.root, name, item, put, owner, path)

        if isinstance(value, Enum):
            self.classes[type(value).__qualname__] = type(value)
        if isinstance(value, (*SCALARS, np.ndarray)) or is_generator(value):
            return
        if is_parameter(value):
            yield child("requires_grad", value.requires_grad, value.requires_grad_, value)
            yield child("dtype", str(value.dtype), None, value)
        elif isinstance(value, Tensor) or is_from_torch(value, "Tensor"):
            return
        elif is_from_torch(value, "utils.data.dataloader._BaseDataLoaderIter"):
            return  # It keeps count of what its workers have done, which restoring would not repeat.
        elif is_torch_module(value):
            yield from _members(value, child)
            yield from self._hooks(value, child)
            yield from self._configuration(value, child)
        elif path == OPTIMIZER_ROOT:
            members = (x for x in _members(value, child) if x.name not in _TORCH_OPTIMIZER_INTERNALS)
            yield from (x for x in members if not x.name.startswith("_optimizer_"))
        elif isinstance(value, CONTAINERS):
            yield from () if is_flat(value, holder.root) else _items(holder)
            if isinstance(value, defaultdict):
                yield child("default_factory", value.default_factory)
            if self.is_searched(value):
                yield from _members(value, child)
        elif isinstance(value, FunctionType):
            yield from self._inside_function(holder, child)
        elif isinstance(value, MethodType):
            yield from (child("__func__", value.__func__), child("__self__", value.__self__))
        elif isinstance(value, BuiltinMethodType):
            yield from [child("__self__", value.__self__)] if is_generator(value.__self__) else []
        elif isinstance(value, partial):
            yield from (child(name, getattr(value, name)) for name in ("func", "args", "keywords"))
        elif isinstance(value, property | staticmethod | classmethod):
            yield child("function", value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, ModuleType):
            self._namespaces += [(holder, value)] if is_user_module(value.__name__, self._packages) else []
        elif isinstance(value, type):
            if is_user_module(value.__module__, self._packages):
                self._namespaces.append((holder, value))
                self.classes[value.__qualname__] = value
                yield from (child(base.__name__, base) for base in value.__bases__)
        elif isinstance(value, LRScheduler | Optimizer) or has_own_state(value):
            return
        elif self.is_searched(value):
            yield from _members(value, child)
        elif from_gradkiln(value):  # This is a compiled function or another trainer.
            names = ("__wrapped__", "_model", "_optimizer", "_scheduler")
            yield from (child(name, vars(value)[name]) for name in names if name in getattr(value, "__dict__", ()))

    def _hooks(self, layer: Any, child: Callable[..., Variable]) -> Iterator[Variable]:
        """Yield the user's hooks on a PyTorch module. Libraries add their own whenever they need them."""
        hooks = [hook for name in _TORCH_HOOKS for hook in vars(layer).get(name, {}).values()]
        functions = [hook.func if isinstance(hook, partial) else hook for hook in hooks]
        is_own = [is_user_module(getattr(x, "__module__", None) or "builtins", self._packages) for x in functions]
        yield child("<number of hooks>", sum(is_own))
        yield from (child(f"<hook {n}>", hook) for n, hook in enumerate(itertools.compress(hooks, is_own)))

    def _configuration(self, layer: Any, child: Callable[..., Variable]) -> Iterator[Variable]:
        """Yield the numbers in a library's `config`, which its layers share and may read in any step."""
        config = vars(layer).get("config")
        if (
            hasattr(type(config), "to_dict")
            and not self.is_searched(config)
            and (key := ("config", id(config))) not in self._seen
        ):
            self._seen[key] = config
            for name, value in _attributes(config):
                if isinstance(value, int | float) and not name.startswith("_"):
                    yield child(f"config.{name}", value, partial(setattr, config, name), layer)

    def _inside_function(self, holder: Variable, child: Callable[..., Variable]) -> Iterator[Variable]:
        function = holder.value
        if not is_user_module(function.__globals__.get("__name__"), self._packages):
            yield child("__wrapped__", getattr(function, "__wrapped__", None))  # A decorator wraps the user's code.
            return
        code, names = function.__code__, names_in(function.__code__)
        for use in NameUse:
            self.names[use] |= names[use]
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if id(cell) not in self._seen and is_filled(cell):
                self._seen[id(cell)] = cell
                yield child(name, cell.cell_contents, partial(setattr, cell, "cell_contents"))
        values = function.__globals__
        yield from self._globals(holder, values, sorted(names[NameUse.GLOBAL]), values.__setitem__, holder.root)
        defaults = zip(
            reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False
        )
        yield from itertools.starmap(child, [*defaults, *(function.__kwdefaults__ or {}).items()])
        yield from (child(name, x, partial(setattr, function, name), function) for name, x in vars(function).items())


def _items(holder: Variable) -> Iterator[Variable]:
    container, items = holder.value, items_of(holder.value)
    is_dict = isinstance(container, dict)
    for key, item in zip(list(dict.keys(container)) if is_dict else range(len(items)), items, strict=False):
        put = None if isinstance(container, tuple) else partial(container.__setitem__, key)
        name = key if is_dict else holder.name
        yield Variable(f"{holder.path}[{key!r}]", holder.root, name, item, put, None, holder.path)


def _members(owner: Any, child: Callable[..., Variable]) -> Iterator[Variable]:
    yield child("__class__", type(owner))
    for name, value in _attributes(owner):
        yield child(name, value, partial(setattr, owner, name), owner)


def _attributes(owner: Any) -> list[tuple[str, Any]]:
    # This avoids `getattr`, since an object's own `__getattr__` may raise or invent a value.
    found: list[tuple[str, Any]] = []
    for kind in () if isinstance(owner, Module) else type(owner).__mro__:
        for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
            with suppress(AttributeError):
                found += [(name, slot.__get__(owner))] if isinstance(slot, MemberDescriptorType) else []
    with suppress(AttributeError):
        found += list(object.__getattribute__(owner, "__dict__").items())
    if isinstance(owner, Module):  # The private attributes of gradkiln's layers follow from the public ones.
        private = {name for name, _ in found if name.startswith("_")} if from_gradkiln(owner) else {"_buffer_names"}
        return [(name, x) for name, x in found if isinstance(x, Module | Tensor) or name not in private]
    if is_torch_module(owner):
        members = [item for name in ("_parameters", "_buffers", "_modules") for item in vars(owner)[name].items()]
        return [(name, x) for name, x in found if name not in _torch_module_internals()] + members
    return found


@cache
def _torch_module_internals() -> frozenset[str]:
    return frozenset(vars(sys.modules["torch"].nn.Module())) - {"training"}
