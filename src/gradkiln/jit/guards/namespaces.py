"""The namespaces that hold an object's attributes, each with a snapshot from when the trace first reached it."""

import sys
import sysconfig
import threading
from collections.abc import Callable, KeysView, Mapping
from dataclasses import dataclass, field
from functools import partial
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any, Literal

from gradkiln.jit.guards.conditions import MISSING, Getter, Guards, same
from gradkiln.jit.guards.stand_ins import STAND_INS

# This is Py_TPFLAGS_IMMUTABLETYPE, which every built-in class has.
_IMMUTABLE_TYPE = 1 << 8
# Only these special attributes are read, because reading others, such as `__annotations__`, can run code.
_SPECIAL_ATTRIBUTES = {"__code__", "__defaults__", "__kwdefaults__", "__func__", "__self__", "__globals__", "__name__"}
# One test of disjoint sets costs about as much as this many lookups.
_MAX_ABSENT_LOOKUPS = 4
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def is_installed(module_name: Any) -> bool:
    """Return whether a Python module has been loaded from the folder of installed packages."""
    file = (instance_dict(sys.modules.get(module_name)) or {}).get("__file__")
    return isinstance(file, str) and file.startswith(_INSTALLED)


def class_attribute(kind: type, name: str) -> Any:
    """Return the entry that a class defines or inherits, without calling a descriptor."""
    for base in kind.__mro__:
        if name in (entries := vars(base)):
            return entries[name]
    return MISSING


def is_ours(kind: type) -> bool:
    return package_of(kind.__module__) == "gradkiln"


def is_builtin(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)


def instance_dict(value: Any) -> dict[str, Any] | None:
    """Return the object's `__dict__`, found without running its own `__getattr__`."""
    try:
        found = object.__getattribute__(value, "__dict__")
    except AttributeError:
        return None
    return found if isinstance(found, dict) else None


@dataclass(eq=False)
class Namespace:
    """A dict or set of slots. `describe` formats the label of an entry. `keys` is None if no entry can be added."""

    describe: str
    get: Getter
    keys: Callable[[], KeysView[Any]] | None
    snapshot: dict[str, Any]
    # The kind of owner: "module" is a Python module, and "fixed" is an `nn.Module` or a function.
    kind: Literal["instance", "class", "module", "tensor", "fixed"] = "instance"
    package: str = ""  # It is set only for classes, Python modules and gradkiln's own objects.
    guarded: set[str] = field(default_factory=set)
    # The names that the trace looked for and did not find.
    absent: set[str] = field(default_factory=set)
    # The absent names that unrooted sources ask for. Namespaces with the same names share one set.
    absent_anywhere: frozenset[str] = frozenset()
    # The entries that only a rooted source reaches.
    hidden: frozenset[str] = frozenset()
    # True for a Python module of an installed package, while PyTorch code is traced.
    is_library: bool = False
    _guarded_prefixes: set[str] = field(default_factory=set)

    def __post_init__(self) -> None:
        name = self.snapshot.get("__name__")
        self._stand_in = found = STAND_INS.get(name) if type(name) is str else None
        if found and self.snapshot.get(found.name) is found.replacement:
            self.snapshot[found.name] = found.original

    @property
    def is_closed(self) -> bool:
        """Tell whether the set of names is taken as fixed. An absent name is then guarded only if it is probed."""
        return self.package == "gradkiln" or self.kind in ("tensor", "fixed")

    def names_of_state(self) -> list[str]:
        """Return the names that a computed name may stand for. gradkiln's own objects have none that matter."""
        private = "_" if self.kind == "tensor" else "__"
        return [] if self.package == "gradkiln" else [n for n in self.snapshot if not str(n).startswith(private)]

    def label(self, name: str, describe: str | None = None) -> str:
        return (describe or self.describe).replace("{}", str(name))

    def guard(self, guards: Guards, name: str, label: str) -> None:
        """Add the condition that this entry stays as it was, or stays absent."""
        if name not in self.snapshot:
            self.absent.add(name)
        elif name not in self.guarded:
            self.guarded.add(name)
            get, value = self.get, self.snapshot[name]
            if self._stand_in and value is self._stand_in.original:  # Another thread may be tracing.
                either = value, self._stand_in.replacement
                guards.expect(label, lambda: get(name, MISSING) in either)
            elif (once := get(name, MISSING)) is (twice := get(name, MISSING)):
                guards.expect_lookup(label, get, name, value)
            elif same(once, twice):  # A native attribute may make a new number on each read.
                guards.expect(label, lambda: same(get(name, MISSING), value))

    def guard_names(self, guards: Guards, start: str = "") -> None:
        """Add the condition that no entry whose name has this start is added or removed."""
        if self.keys is None or self.package == "gradkiln" or self.kind == "tensor":
            return
        if self._guarded_prefixes.isdisjoint(("", start)):
            self._guarded_prefixes.add(start)
            guards.expect(self.label("*"), _SameNames(self.keys, tuple(self.snapshot), start, self.kind != "instance"))

    def guard_absent(self, guards: Guards, union: Callable[[frozenset[str], frozenset[str]], frozenset[str]]) -> None:
        if (keys := self.keys) is None or not (absent := union(self.absent_anywhere, frozenset(self.absent))):
            return
        if len(absent) <= _MAX_ABSENT_LOOKUPS:
            for name in sorted(absent, key=str):
                guards.expect_lookup(self.label(name), self.get, name, MISSING)
        elif type(keys) is FunctionType:
            guards.expect(self.label("*"), lambda: keys().isdisjoint(absent))
        else:
            guards.expect_result(self.label("*"), keys().isdisjoint, absent, True)


@dataclass
class _SameNames:
    """The condition that a namespace has the same names with some start."""

    keys: Callable[[], KeysView[Any]]
    names: tuple[Any, ...]
    start: str
    # Python adds entries of its own to classes and modules, such as `__slotnames__` and `__warningregistry__`.
    skips_special: bool

    def __call__(self) -> bool:
        if (names := tuple(self.keys())) != self.names:
            if self._relevant(names) != self._relevant(self.names):
                return False
            self.names = names
        return True

    def _relevant(self, names: tuple[Any, ...]) -> list[Any]:
        matching = (name for name in names if str(name).startswith(self.start))
        return [name for name in matching if not (self.skips_special and str(name).startswith("__"))]


def of_mapping(describe: str, mapping: Mapping[str, Any]) -> Namespace:
    """Return the namespace of an instance's or module's dict, or of the read-only view of a class's."""
    return Namespace(describe, mapping.get, mapping.keys, dict(mapping))


def of_slots(describe: str, value: Any, names: tuple[str, ...]) -> Namespace | None:
    """Return the namespace of an object's slots, native fields or `threading.local` attributes, if it has any."""
    kind = type(value)
    if issubclass(kind, threading.local):  # Each thread sees a dict of its own.
        return Namespace(
            describe, lambda name, default: vars(value).get(name, default), lambda: vars(value).keys(), {**vars(value)}
        )
    if not names:
        return None
    get: Getter = partial(_slot, value)
    snapshot = {name: get(name, MISSING) for name in names}
    return Namespace(describe, partial(getattr, value) if kind is FunctionType else get, None, snapshot)


def _slot(value: Any, name: str, default: Any) -> Any:
    try:
        return object.__getattribute__(value, name)
    except Exception:  # An unset slot raises AttributeError, an empty cell ValueError, and a native getter anything.
        return default


def slot_names(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if not is_ours(base)
        for name, descriptor in vars(base).items()
        if isinstance(descriptor, MemberDescriptorType | GetSetDescriptorType)
        and (not name.startswith("__") or name in _SPECIAL_ATTRIBUTES)
    )
