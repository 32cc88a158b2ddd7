"""Turns the sources of the code that a trace runs into guards, with the values that each call has in its variables."""

import gc
import importlib.util
import inspect
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from types import CodeType, FrameType, FunctionType, MethodType
from typing import Any

from gradkiln.jit.guards import keys, trace_rules
from gradkiln.jit.guards.builder import GuardBuilder
from gradkiln.jit.guards.bytecode import ANY, Accesses, Accessor, Accessors, Prefixed, Source, SourceUse, accesses_of
from gradkiln.jit.guards.conditions import MISSING, Guards
from gradkiln.jit.guards.escapes import ATTRIBUTE_KINDS
from gradkiln.jit.guards.keys import Scope
from gradkiln.tensors.base import TensorBase

# Native objects that find their attributes on another object.
_FORWARDING: tuple[Any, ...] = (MethodType, super, *weakref.ProxyTypes)
# Code that uses one of these names may assign to any attribute.
_SETTERS = frozenset(["setattr", "__setattr__", "__dict__", "vars"])
_GLOBAL, _BUILTIN = "the global '{}'", "the builtin '{}'"


@dataclass(slots=True)
class CodeInfo:
    """What the observer has found out about one code object."""

    code: CodeType
    package: str
    # True if the code is always observed, False if only when observed code calls it, and None if it never is.
    always_observed: bool | None
    is_import: bool
    has_sources: bool  # This is False for pandas, whose objects are guarded whole.
    tests_types: bool = False  # Whether it may have a test like `type(n) is int`.
    accesses: Accesses | None = None
    # The sources that are read when a call starts. Later calls repeat only those that can lead somewhere else: the
    # ones that start at a variable, and the ones with a computed key.
    at_start: list[Source] = field(default_factory=list)
    by_variable: dict[str, list[Source]] = field(default_factory=dict)
    keyed: list[Source] = field(default_factory=list)
    # The variables whose sources all name their attributes.
    plain_variables: set[str] = field(default_factory=set)
    # The sources like `getattr(config, name)`, which are read just before that call, when the name is known.
    probes: list[Source] = field(default_factory=list)
    # The sources like `return super().__getattribute__(name)`. That call sends no event, but the return does.
    at_return: list[Source] = field(default_factory=list)
    # What has been read already, with the objects whose ids are in the keys.
    done: dict[Any, Any] = field(default_factory=dict)


class SourceReader:
    def __init__(self, builder: GuardBuilder, guards: Guards) -> None:
        self._builder, self._guards = builder, guards
        self._nested_codes: set[int] = set()
        self._globals_seen: set[tuple[int, int]] = set()
        self._imports: list[str] = []
        self._assigned: set[str] = set()
        # Each pair holds names and a wider read, which `finish` makes if the trace has assigned to one of those names.
        self._deferred: list[tuple[set[str], Callable[[], None]]] = []

    def finish(self) -> None:
        for names, wider_read in self._deferred:
            if not names.isdisjoint(self._assigned):
                wider_read()

    def read_probes(self, frame: FrameType, code: CodeInfo) -> None:
        """Guard what the frame's current call of `getattr` or `hasattr` reads."""
        self._read_late(Scope(frame), code, _probes_at(code, frame.f_lasti))

    def read_at_return(self, frame: FrameType, code: CodeInfo) -> None:
        self._read_late(Scope(frame), code, code.at_return)

    def after_import(self, names: Iterable[str]) -> None:
        """Guard the modules that an import has loaded, and those with these names."""
        self._imports += names
        self._read_imports()

    def enter(self, frame: FrameType, code: CodeInfo) -> None:
        """Guard what a call that is starting may read."""
        if code.accesses is None:
            self._start(code)
        scope = Scope(frame)
        # The code of `eval` and of decorators can run with several sets of globals.
        if (key := (id(code.code), id(frame.f_globals))) not in self._globals_seen:
            self._globals_seen.add(key)
            # The globals are snapshotted before the code can assign to them.
            self._builder.objects.namespace(frame.f_globals, _GLOBAL, frame.f_globals)
            for source in code.at_start:
                self._read(scope, code, source)
            return
        for name, sources in code.by_variable.items():
            if not self._is_new(code, name, value := scope.variables.get(name, MISSING)):
                continue
            if name in code.plain_variables and self._builder.objects.knows(value):
                self._builder.read_each(value, sources)  # The first call has added their unrooted parts.
            else:
                for source in sources:
                    self._read(scope, code, source)
        for source in code.keyed:
            self._read(scope, code, source)

    def _is_new(self, code: CodeInfo, read: Any, root: Any) -> bool:
        """Return whether a read has yet to be made from this object or, for a new object, from its class."""
        if type(root) is str:
            key: Any = read, root
        elif self._builder.objects.knows(root):
            key = read, id(root)
        else:
            root = type(root)
            key = read, id(root), "an instance"
        is_new = key not in code.done
        code.done[key] = root
        return is_new

    def _start(self, code: CodeInfo) -> None:
        code.accesses = accesses = accesses_of(code.code)
        reassigned = accesses.assigned_variables.difference(code.code.co_freevars)
        for source in accesses.sources:
            if (late := _late_accessor(code.code, accesses, source)) is not None:
                (code.probes if source.accessors[late].kind == "probe" else code.at_return).append(source)
                source = source._replace(accessors=source.accessors[:late], use=SourceUse.IDENTITY)
            code.at_start.append(source)
            if any(keys.is_computed(accessor.key) for accessor in source.accessors):
                code.keyed.append(source)
            elif source.root in ("variable", "super") and source.name not in reassigned:
                code.by_variable.setdefault(source.name, []).append(source)
        code.plain_variables = {name for name, sources in code.by_variable.items() if all(map(_is_plain, sources))}
        own_variables = {*code.code.co_varnames}
        self._assigned |= accesses.assigned_attributes | (accesses.assigned_variables - own_variables)
        self._assigned |= _SETTERS.intersection(code.code.co_names)
        self._nested_codes.update(id(constant) for constant in code.code.co_consts if isinstance(constant, CodeType))
        has_closure = not {"__class__"}.issuperset(code.code.co_freevars)
        if not self._builder.enter_code(code.code) and has_closure and id(code.code) not in self._nested_codes:
            # No source has led to this function, so it is held by native code or by gradkiln.
            for referrer in gc.get_referrers(code.code):
                if type(referrer) is FunctionType:
                    self._builder.read(referrer, "a function")

    def _read_late(self, scope: Scope, code: CodeInfo, sources: list[Source]) -> None:
        """Guard sources with a computed attribute name, at a moment when their variables are up to date."""
        assert code.accesses is not None
        self._builder.in_array_library = code.package in trace_rules.ARRAY_LIBRARIES
        for source in sources:
            late = _late_accessor(code.code, code.accesses, source)
            assert late is not None
            before, (kind, key), after = source.accessors[:late], source.accessors[late], source.accessors[late + 1 :]
            variable = key.name if isinstance(key, Source) and key.root == "variable" and not key.accessors else None
            if variable and not issubclass(type(scope.variables.get(variable)), str):
                continue  # This is another of the frame's calls, and the variable holds no name yet.
            name = scope.key(key)
            rest = (Accessor(kind, name if type(name) in (str, Prefixed) else ANY), *after)
            owner = scope.value(source, before)
            if owner is MISSING or issubclass(type(owner), _FORWARDING):
                self._read(scope, code, source._replace(accessors=(*before, *rest)))
            elif self._is_new(code, (id(source), rest[0]), owner):
                self._read_from(owner, tuple(Accessor(kind, keys.widened(key)) for kind, key in rest), source.use)
        self._builder.in_array_library = False

    def _read_from(self, owner: Any, path: Accessors, use: SourceUse) -> None:
        builder = self._builder
        if builder.objects.knows(owner):
            builder.read(owner, "an object", path, use)
        elif not issubclass(type(owner), TensorBase):
            builder.read_in_class(type(owner), path, use)
        for number, accessor in enumerate(() if builder.in_array_library else path):
            if number and accessor.kind in ATTRIBUTE_KINDS:
                builder.read_anywhere(path[number:], use)

    def _read(self, scope: Scope, code: CodeInfo, source: Source) -> None:
        assert code.accesses is not None
        path, holders = source.accessors, set[str]()
        if any(keys.is_computed(accessor.key) for accessor in path):
            path = tuple(Accessor(kind, _key_at_start(scope, code.accesses, key, holders)) for kind, key in path)
            root = scope.variables.get(source.name, MISSING) if source.root in ("variable", "super") else MISSING
            if not self._is_new(code, (source, path, id(scope.frame.f_globals)), root):
                return
        readers = list(self._readers(scope, code.accesses, source, path))
        for read, start in readers:
            read(path[start:], source.use)
        if holders:
            any_key = tuple(Accessor(kind, keys.widened(key)) for kind, key in source.accessors)
            self._deferred += [(holders, partial(read, any_key[start:], source.use)) for read, start in readers]

    def _readers(
        self, scope: Scope, accesses: Accesses, source: Source, path: Accessors
    ) -> Iterator[tuple[Callable[[Accessors, SourceUse], Any], int]]:
        """Yield the functions that guard this source, each with the index of the accessor at which it starts."""
        builder, name, frame = self._builder, source.name, scope.frame
        is_root_known = source.root != "unknown" and name not in accesses.assigned_variables
        if source.root == "import":
            self._import(frame, *name)
        elif source.root == "globals":
            yield partial(builder.read, frame.f_globals, "the globals"), 0
        elif source.root == "global":
            yield partial(builder.read_variable, frame.f_globals, _GLOBAL, name), 0
            if name not in frame.f_globals:
                yield partial(builder.read_variable, frame.f_builtins, _BUILTIN, name), 0
            is_root_known &= scope.is_function
        elif source.root == "variable":
            value = scope.variables.get(name, MISSING)
            if builder.objects.knows(value) or type(value) is str:  # A format string names attributes.
                yield partial(builder.read, value, f"the variable {name!r}"), 0
            elif value is MISSING or issubclass(type(value), _FORWARDING):
                is_root_known = False
            elif not issubclass(type(value), TensorBase):
                yield partial(builder.read_in_class, type(value)), 0
        elif source.root == "super":
            value = scope.variables.get(name, MISSING)
            if is_root_known and builder.objects.knows(value) and _is_get_of_dict(value, path):
                yield partial(builder.read_entry, value), 0
            elif builder.objects.knows(value):
                builder.read(value, f"the variable {name!r}")
            is_root_known &= path == (Accessor("attribute", "__getattribute__"),)
            if is_root_known:  # Another source reads the attribute itself.
                builder.read_in_class(type(value), (Accessor("probe", "__getattribute__"),), SourceUse.VALUE)
        # The function may have replaced an object along the source, so later attributes may be any escaped object's.
        for number, accessor in enumerate(() if builder.in_array_library else path):
            if accessor.kind not in ATTRIBUTE_KINDS or (is_root_known and not number):
                continue
            if not isinstance(accessor.key, str) and is_root_known and self._is_direct(scope, source, path[:number]):
                # A computed name matches every attribute, so it is guarded only if the function replaces an owner.
                names = {name, *_SETTERS, *(str(earlier.key) for earlier in path[:number])}
                self._deferred.append((names, partial(builder.read_anywhere, path[number:], source.use)))
            else:
                yield builder.read_anywhere, number

    def _is_direct(self, scope: Scope, source: Source, path: Accessors) -> bool:
        """Return whether the accessors lead through stored attributes of objects that existed before the trace."""
        is_old = source.root == "global" or self._builder.objects.knows(scope.value(source, ()))
        return is_old and all(kind == "attribute" for kind, _ in path) and scope.value(source, path) is not MISSING

    def _import(self, frame: FrameType, name: str, level: int, from_list: tuple[str, ...]) -> None:
        try:
            name = importlib.util.resolve_name("." * level + name, frame.f_globals.get("__package__"))
        except ImportError:
            return  # The import statement raises too, if it is reached.
        parts = name.split(".")
        self._imports += [".".join(parts[:count]) for count in range(1, len(parts) + 1)]
        self._imports += [f"{name}.{member}" for member in from_list]
        self._read_imports()

    def _read_imports(self) -> None:
        """Guard the imported modules that are already loaded. A later call guards the rest once they have loaded."""
        loaded = [name for name in self._imports if name in sys.modules]
        self._imports = [name for name in self._imports if name not in sys.modules]
        for name in loaded:
            self._guards.expect_lookup(f"the module {name}", sys.modules.get, name, sys.modules[name])
            self._builder.read(sys.modules[name], f"the module {name}")


def _key_at_start(scope: Scope, accesses: Accesses, key: Any, holders: set[str]) -> Any:
    """Return a key's value at the start of the call. Add to `holders` the names that could change it."""
    if not keys.is_computed(key):
        return key
    sources = keys.sources_in(key)
    # Any call may change an item, and leave no sign of that in the bytecode.
    has_items = any(kind == "item" for source in sources for kind, _ in source.accessors)
    if has_items or any(source.name in accesses.assigned_variables for source in sources):
        return keys.widened(key)
    for source in sources:
        holders.update(str(accessor.key) for accessor in source.accessors)
        if source.name not in scope.frame.f_code.co_varnames:
            holders.add(source.name)
    return scope.key(key)


def _is_plain(source: Source) -> bool:
    names = (key for kind, key in source.accessors if kind in ATTRIBUTE_KINDS)
    return source.root == "variable" and all(isinstance(name, str) for name in names)


def _late_accessor(code: CodeType, accesses: Accesses, source: Source) -> int | None:
    """Return the position of the computed attribute name for which an event will come, if the source has one."""
    for number, (kind, key) in enumerate(source.accessors if code.co_flags & inspect.CO_OPTIMIZED else ()):
        if kind == "probe" and not isinstance(key, str):
            return number
        if kind == "direct" and not isinstance(key, str):
            return number if number == len(source.accessors) - 1 and source in accesses.returned else None
    return None


def _probes_at(code: CodeInfo, offset: int) -> list[Source]:
    """Return the sources that go through the call at this offset, or all that may if the call is not known."""
    if code.accesses is None or (call := code.accesses.probes.get(offset)) is None:
        return code.probes
    count = len(call.accessors)
    return [x for x in code.probes if (x.root, x.name, x.accessors[:count]) == (call.root, call.name, call.accessors)]


def _is_get_of_dict(value: Any, path: Accessors) -> bool:
    """Return whether `super().get` is `dict.get` for this object, since only one of its classes overrides it."""
    if not (path and path[0].kind == "get" and issubclass(type(value), dict)):
        return False
    methods = [vars(base)["get"] for base in type(value).__mro__ if "get" in vars(base)]
    return methods[1:] == [dict.get]
