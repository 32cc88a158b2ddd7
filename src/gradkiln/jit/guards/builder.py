"""Follows sources through live objects, and adds a guard for each accessor.

A source whose root is known guards exactly the accessors that it applies. An object that the code uses as a whole
*escapes*: it may appear anywhere later, as the result of a call or in a local variable. All items of an escaped
container are guarded. For any other escaped object, every attribute that some source names is guarded.
"""

import abc
import builtins
import io
import operator
import pickle
from collections import defaultdict
from collections.abc import Sequence
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np

from gradkiln.jit.guards import contents, namespaces, opaque, trace_rules
from gradkiln.jit.guards.bytecode import (
    ANY,
    Accessor,
    Accessors,
    Prefixed,
    Source,
    SourceUse,
    accesses_of,
    format_fields,
)
from gradkiln.jit.guards.conditions import MISSING, SCALARS, Guards, is_scalar
from gradkiln.jit.guards.contents import ContainerSnapshot
from gradkiln.jit.guards.escapes import ATTRIBUTE_KINDS, REFLECTIVE_METHODS, EscapeIndex
from gradkiln.jit.guards.memos import MEMOIZED, MemoTable
from gradkiln.jit.guards.modules import GuardedModule
from gradkiln.jit.guards.namespaces import class_attribute, instance_dict, is_builtin
from gradkiln.jit.guards.objects import ObjectTable, TrackedObject
from gradkiln.jit.guards.rng import RngMonitor, is_rng
from gradkiln.jit.guards.worklist import Worklist, is_counter
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.host import is_array, is_from_torch

# Beyond this many objects, checking the guards would take about as long as tracing again.
MAX_OBJECTS = 100_000
ALL_ATTRIBUTES = (Accessor("attribute", ANY),)
# Native functions and classes that read attributes whose names the bytecode does not show.
_REFLECTIVE = (getattr, hasattr, vars, dir, operator.attrgetter, operator.methodcaller, pickle.dumps, pickle.Pickler)
_REFLECTIVE_IDS = frozenset(map(id, _REFLECTIVE))
_PLAIN_ARRAYS = (np.ndarray, np.memmap)


class GuardBuilder:
    def __init__(self, guards: Guards, rng: RngMonitor, sets_modes: bool) -> None:
        self._guards, self._work = guards, Worklist(guards)
        self.objects = ObjectTable(guards, self._work, rng, sets_modes)
        self.memos = MemoTable(guards)
        self._escapes = EscapeIndex(guards, self._work)
        # A class's own `__getattribute__` is observed for each read, so only direct reads can miss these namespaces.
        self._intercepted = EscapeIndex(guards, self._work)
        # The frames of Python generators that existed before the trace. A trace that resumes one consumes its items.
        self.generator_frames: dict[FrameType, str] = {}
        # True while the sources of an array library's code are followed.
        self.in_array_library = False

    def trace_torch(self) -> None:
        """Apply the rules for PyTorch code from now on."""
        self.objects.traces_torch = self._work.skips_opaque = True

    def read(self, value: Any, label: str, path: Accessors = (), use: SourceUse = SourceUse.VALUE) -> None:
        """Guard a source that starts at this object."""
        self._work.append((value, label, path, use))
        self._run()

    def read_each(self, value: Any, sources: Sequence[Source]) -> None:
        """Guard sources that start at an object which has been reached already."""
        self._work.extend([(value, "an object", source.accessors, source.use) for source in reversed(sources)])
        self._run()

    def read_variable(
        self, variables: dict[str, Any], describe: str, name: str, path: Accessors, use: SourceUse
    ) -> None:
        """Guard a source that starts at a global."""
        self._work.follow_entry(self.objects.namespace(variables, describe, variables), name, path, use, describe)
        self._run()

    def read_in_class(self, kind: type, path: Accessors, use: SourceUse) -> None:
        """Guard a source that starts at an object which the trace has made. Only its class needs guards."""
        if not path or path[0].kind not in ATTRIBUTE_KINDS or is_builtin(kind):
            return
        (accessor, name), rest = path[0], path[1:]
        for namespace in self.objects.track(kind, f"the class {kind.__name__}").namespaces:
            if not isinstance(name, str):
                self._work.follow_any_entry(namespace, rest, use, name.start if isinstance(name, Prefixed) else "")
            elif name in namespace.snapshot or accessor != "attribute":
                self._work.follow_entry(namespace, name, rest, use)
        self._run()

    def read_anywhere(self, path: Accessors, use: SourceUse) -> None:
        """Guard a source that may start at any escaped object. Its first accessor is an attribute."""
        self._escapes.add_unrooted(path, use)
        if path[0].kind == "direct":
            self._intercepted.add_unrooted(path, use)
        self._run()

    def read_entry(self, value: dict[Any, Any], path: Accessors, use: SourceUse) -> None:
        """Guard a source that starts with `dict.get` on an object of a subclass, as in `super().get(key)`."""
        tracked, key = self.objects.track(value, "a dict"), path[0].key
        if tracked.container is not None and contents.is_key(key):
            tracked.container.guard_item(self._guards, key)
            self._work.append((tracked.container.item(key), f"an item of {tracked.label}", path[1:], use))
        else:
            self._escape(tracked)
        self._run()

    def enter_code(self, code: CodeType) -> bool:
        """Guard the closures and defaults of the tracked functions that have this code. Return whether any exist."""
        # Python calls special methods without naming them in bytecode, so the function's own name is guarded.
        self._escapes.add_named(code.co_name, (), SourceUse.IDENTITY)
        has_functions = self.objects.enter_code(code)
        self._run()
        return has_functions

    def finish(self) -> None:
        """Guard against new attributes, which would shadow those of a class or replace a default of `getattr`."""
        self._escapes.finish()
        self._intercepted.finish()
        self.memos.finish()
        self.objects.guard_absent()

    def _run(self) -> None:
        while self._work:
            value, label, path, use = self._work.pop()
            if type(value) is str and path and path[0].key in ("format", "format_map"):
                for field_accessors in format_fields(value):
                    self._escapes.add_unrooted(field_accessors, SourceUse.VALUE)
            if value is MISSING or is_scalar(type(value)) or (self.in_array_library and _is_reflective(value)):
                continue
            if len(self.objects) > MAX_OBJECTS:
                self._guards.make_volatile(f"more than {MAX_OBJECTS:,} Python objects, among them {label}")
                self._work.clear()
                return
            tracked = self.objects.track(value, label)
            if (path, use) not in tracked.followed:
                tracked.followed.add((path, use))
                self._follow(tracked, path, use)

    # Following a source

    def _follow(self, tracked: TrackedObject, path: Accessors, use: SourceUse) -> None:
        if not path and (use is SourceUse.IDENTITY or tracked.value is vars(builtins)):
            self._guard_class(tracked)  # The code may have called `isinstance`.
            return
        if not path and use is SourceUse.ARGUMENT and type(tracked.value) is BuiltinFunctionType:
            # Native code, such as `map`, calls the function without a profiling event.
            self._guards.make_volatile(trace_rules.name_if_impure(tracked.value))
        if not path and use is SourceUse.OPERAND and issubclass(type(tracked.value), SimpleNamespace | BaseException):
            path = ALL_ATTRIBUTES  # Native code compares or prints their attributes.
        if tracked.container is not None and self._follow_in_container(tracked, tracked.container, path, use):
            return
        is_plain_array = type(tracked.value) in _PLAIN_ARRAYS or contents.is_pandas(type(tracked.value))
        if is_plain_array and self._follow_in_array(tracked, path, use):
            return
        if not path or path[0].kind not in ATTRIBUTE_KINDS:
            if path and path[0].kind == "get":
                self._follow_attribute(tracked, (Accessor("attribute", "get"),), SourceUse.VALUE)
                if _is_observed_method_of_dict(tracked.value, "get"):
                    return
            self._escape(tracked)
        else:
            self._follow_attribute(tracked, path, use)

    def _follow_in_container(
        self, tracked: TrackedObject, container: ContainerSnapshot, path: Accessors, use: SourceUse
    ) -> bool:
        """Follow a source into a container, and return whether it is now fully guarded."""
        label = f"an item of {tracked.label}"
        if not path:
            if use is SourceUse.LENGTH and container.is_exact:
                container.guard_length(self._guards)
                return True
            return use is SourceUse.UPDATE and type(tracked.value) is list
        (kind, key), rest = path[0], path[1:]
        if kind in ATTRIBUTE_KINDS:
            return key in contents.WRITING_METHODS and container.is_exact
        is_lookup = container.can_look_up(kind, key)
        if is_lookup and is_counter(container.item(key), rest, use):
            return True
        if not container.is_exact:
            return False
        if is_lookup:
            container.guard_item(self._guards, key)
            items = [container.item(key)]
            if items[0] is MISSING and type(tracked.value) is defaultdict:
                items.append(tracked.value.default_factory)
                rest, use = (), SourceUse.VALUE
        else:
            items = container.guard_all(self._guards)
        if kind != "member" or not is_lookup:
            # An unknown key may be a slice, which makes a container of the items rather than picking one.
            may_be_slice = not (is_lookup or container.is_dict)
            self._work.push(items, label, *(((), SourceUse.VALUE) if may_be_slice else (rest, use)))
        return True

    def _follow_in_array(self, tracked: TrackedObject, path: Accessors, use: SourceUse) -> bool:
        """Follow a source into an array, and return whether it is now fully guarded."""
        kind, key = path[0] if path else (None, None)
        is_lookup = kind == "item" and contents.is_key(key) and type(tracked.value) in _PLAIN_ARRAYS
        is_metadata = (
            key in contents.METADATA_ATTRIBUTES if kind in ATTRIBUTE_KINDS else not path and use is SourceUse.LENGTH
        )
        if is_metadata or is_lookup:
            contents.guard_metadata(self._guards, tracked.value, tracked.label)
        if is_lookup:
            self._work.push(contents.guard_elements(self._guards, tracked.value, tracked.label, key), tracked.label)
        return is_metadata or is_lookup

    def _follow_attribute(self, tracked: TrackedObject, path: Accessors, use: SourceUse) -> None:
        (kind, name), rest, value = path[0], path[1:], tracked.value
        self._guard_class(tracked)
        if name == "__class__":
            self._work.append((type(value), tracked.label, rest, use))
        elif name == "__dict__" and instance_dict(value) is not None:
            self._work.append((instance_dict(value), f"the attributes of {tracked.label}", rest, use))
        elif name == "__dict__" or name in REFLECTIVE_METHODS or not isinstance(name, str):
            start = name.start if isinstance(name, Prefixed) else ""
            remainder = ((), SourceUse.VALUE) if isinstance(name, str) else (rest, use)
            for namespace in tracked.namespaces:
                namespace.guard_names(self._guards, start)
                for entry in namespace.names_of_state():
                    if str(entry).startswith(start):
                        self._work.follow_entry(namespace, entry, *remainder)
            self._escape(tracked)
        else:
            for namespace in tracked.namespaces:
                if name in namespace.snapshot or kind != "attribute" or not namespace.is_closed:
                    self._work.follow_entry(namespace, name, rest, use)
            holder = next((namespace for namespace in tracked.namespaces if name in namespace.snapshot), None)
            found = MISSING if holder is None else holder.snapshot[name]
            if holder is None:  # A proxy, or `__getattr__`, may find the attribute on another object.
                if type(value) not in _PLAIN_ARRAYS and kind != "direct":
                    self._escapes.add_unrooted(path, use)
                if is_builtin(type(value)) and callable(method := getattr(type(value), name, None)):
                    self._guards.make_volatile(trace_rules.name_if_opaque(method))
            # A method, a property or `__getattr__` is given the object itself.
            is_given = holder is None or (holder.kind == "class" and hasattr(type(found), "__get__"))
            if is_given and (rest or not _is_observed_method_of_dict(value, name)):
                self._escape(tracked)

    def _guard_class(self, tracked: TrackedObject) -> None:
        value, kind = tracked.value, type(tracked.value)
        if not (tracked.has_class_guard or is_builtin(kind) or issubclass(kind, TensorBase | type)):
            own = instance_dict(value)
            label = f"the class or the attributes of {tracked.label}"
            self._guards.expect_result(label, type, value, kind)
            descriptor = class_attribute(kind, "__dict__")
            if own is not None:
                is_native = type(descriptor) in (GetSetDescriptorType, MemberDescriptorType)
                self._guards.expect_result(label, descriptor.__get__ if is_native else instance_dict, value, own)
        tracked.has_class_guard = True

    # Objects that escape

    def _escape(self, tracked: TrackedObject) -> None:
        if tracked.has_escaped:
            return
        tracked.has_escaped, value, kind, label = True, tracked.value, type(tracked.value), tracked.label
        self._guard_class(tracked)
        is_intercepted = _reports_its_reads(kind)
        for namespace in tracked.namespaces:
            is_own = is_intercepted and namespace.kind == "instance"
            (self._intercepted if is_own else self._escapes).add_namespace(namespace)
        if _is_reflective(value):
            self._escapes.add_unrooted(ALL_ATTRIBUTES, SourceUse.VALUE)
        if tracked.container is not None:
            self._work.push(tracked.container.guard_all(self._guards), f"an item of {label}")
        elif self.objects.traces_torch and is_from_torch(value, "Tensor"):
            return
        elif (is_array(value) or hasattr(kind, "__array_interface__")) and not issubclass(kind, TensorBase):
            self._work.push(contents.guard_elements(self._guards, value, label), f"an item of {label}")
        elif issubclass(kind, type):
            self._escape_class(value, label)
        elif not issubclass(kind, (TensorBase, GuardedModule, ModuleType, *SCALARS)) and not is_rng(kind):
            self._escape_other(tracked)
        if _is_of_array_library(kind) and not (kind in _PLAIN_ARRAYS or contents.is_pandas(kind) or is_rng(kind)):
            for namespace in tracked.namespaces:
                for name in namespace.names_of_state() if namespace.kind == "instance" else ():
                    self._work.follow_entry(namespace, name, (), SourceUse.VALUE)

    def _escape_class(self, kind: type, label: str) -> None:
        if kind is io.FileIO:  # Constructing one makes no observable call.
            self._guards.make_volatile("a file")
        elif isinstance(kind, abc.ABCMeta) and namespaces.package_of(kind.__module__) not in trace_rules.INFRASTRUCTURE:
            opaque.guard_registered_classes(self._guards, kind, label)

    def _escape_other(self, tracked: TrackedObject) -> None:
        value, kind, label = tracked.value, type(tracked.value), tracked.label
        if wrapped := (instance_dict(value) or {}).get("__wrapped__"):
            self._work.push([wrapped], label)
        if kind is MEMOIZED:
            self._work.push(self.memos.add(value, label), f"a result of {label}")
            return
        self._work.push(opaque.guard_hidden_state(self._guards, value, label), label)
        if kind is GeneratorType:
            self.generator_frames[value.gi_frame] = f"the generator in {label}"
        elif issubclass(kind, Sequence) and not is_builtin(kind):
            # gradkiln's unobserved code may read the sequence as an array, through the standard library.
            self._follow_attribute(tracked, ALL_ATTRIBUTES, SourceUse.VALUE)


def _reports_its_reads(kind: type) -> bool:
    """Return whether a class has its own `__getattribute__`, whose sources show which attribute it reads."""
    methods = [vars(base).get("__getattribute__") for base in kind.__mro__ if not is_builtin(base)]
    return any(methods) and all(map(_reads_directly, filter(None, methods)))


def _reads_directly(method: Any) -> bool:
    sources = accesses_of(method.__code__).sources if trace_rules.is_always_observed(method) else ()
    return any(kind == "direct" and not isinstance(key, str) for x in sources for kind, key in x.accessors[:1])


def _is_observed_method_of_dict(value: Any, name: str) -> bool:
    """Return whether a method of a subclass of dict reports how it uses the dict, which then need not escape."""
    method = class_attribute(type(value), name) if issubclass(type(value), dict) else None
    if method is None or not trace_rules.is_always_observed(method) or name in (instance_dict(value) or ()):
        return False
    code = method.__code__
    return bool(code.co_argcount) and code.co_varnames[0] not in accesses_of(code).assigned_variables


def _is_reflective(value: Any) -> bool:
    return id(value) in _REFLECTIVE_IDS or id(type(value)) in _REFLECTIVE_IDS


def _is_of_array_library(kind: type) -> bool:
    """Return whether an array library's Python code defines the class or a base of it."""
    bases = (base for base in kind.__mro__ if not is_builtin(base))
    return any(namespaces.package_of(base.__module__) in trace_rules.ARRAY_LIBRARIES for base in bases)
