"""Observes which code a trace runs, through Python's profiling hook. `source_reader.py` guards what it reads."""

import gc
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from gradkiln._errors import Error
from gradkiln.jit.guards import exact_types, stand_ins, trace_rules
from gradkiln.jit.guards.builder import GuardBuilder
from gradkiln.jit.guards.bytecode import Accessor, accesses_of
from gradkiln.jit.guards.conditions import Guards, same
from gradkiln.jit.guards.contents import is_key
from gradkiln.jit.guards.holders import holders_in
from gradkiln.jit.guards.keys import Scope
from gradkiln.jit.guards.memos import is_torch_constant
from gradkiln.jit.guards.modules import refuse_traced
from gradkiln.jit.guards.namespaces import package_of
from gradkiln.jit.guards.rng import RngMonitor, is_rng
from gradkiln.jit.guards.source_reader import CodeInfo, SourceReader
from gradkiln.tensors.context import Trace, recording

# gradkiln's packages whose objects hold plain Python state that a traced function may read, as in `trainer.optimizer`.
_OUR_STATEFUL_PACKAGES = ("gradkiln.optim.", "gradkiln.training.trainer", "gradkiln.data.")
_RESEEDING = frozenset(["manual_seed", "seed", "set_state"])
_READ_ENVIRONMENT = type(os.environ).__getitem__.__code__


class Observer:
    """Collects the guards of one trace. Use `observing` around the traced call, and then `finish`."""

    def __init__(self, *values: Any, sets_modes: bool = False) -> None:
        self._guards, self._rng = Guards(), RngMonitor()
        self._builder: GuardBuilder | None = GuardBuilder(self._guards, self._rng, sets_modes)
        self._reader: SourceReader | None = SourceReader(self._builder, self._guards)
        self._generator_frames = self._builder.generator_frames
        self._codes: dict[int, CodeInfo] = {}
        # The running frames whose code is observed.
        self._followed: set[FrameType] = set()
        # The call inside which nothing is observed: its frame, and whether the callee is native.
        self._muted: tuple[FrameType, bool] | None = None
        self._is_collecting = self._asked_numpy_errors = False
        self._thread = threading.get_ident()
        # `finish` calls these once it has added all guards, and before any is checked.
        self.before_checks: list[Callable[[], object]] = []
        # These undo what the trace has changed, after a dry run or a failure, and return whether there was anything.
        self.undo_callbacks: list[Callable[[], bool]] = []
        # The native functions through which PyTorch code has read a global mode, such as `is_autocast_enabled`.
        self._torch_getters: dict[tuple[Callable[..., Any], tuple[Any, ...]], str] = {}
        # Each random generator whose state the function has set, with the name of the method that did so.
        self.reseeded: list[tuple[Any, str]] = []
        for value in values:
            self._builder.read(value, "an argument")

    @property
    def builder(self) -> GuardBuilder:
        assert self._builder is not None
        return self._builder

    @property
    def _sources(self) -> SourceReader:
        assert self._reader is not None
        return self._reader

    @property
    def guards(self) -> Guards:
        return self._guards

    def add(self, value: Any) -> None:
        """Guard an object that the traced code is given."""
        if self._builder is not None and not self._builder.objects.has_escaped(value):
            with recording():  # This suspends the profiling hook.
                self._builder.read(value, "an argument")

    @contextmanager
    def observing(self, trace: Trace) -> Iterator[None]:
        """Observe whatever runs under `recording(trace)` within this block."""
        collection, previous, outer_guard, outer_hook = self._on_collection, sys.getprofile(), trace.guard, trace.hook
        # The cell of a scan has an observer of its own, inside that of the function.
        hook = self._on_event if outer_hook is None else _both(outer_hook, self._on_event)
        trace.guard, trace.hook = _both(outer_guard, self.add), hook
        outer_observer, trace.observer = trace.observer, trace.observer or self
        gc.callbacks.append(collection)
        sys.setprofile(hook)
        package_of("")  # This call tests the hook, since Python sends no events at a debugger's prompt.
        sys.setprofile(None)
        try:
            yield
        except BaseException:
            self._undo()
            raise
        finally:
            _restore_profiler(previous)
            gc.callbacks.remove(collection)
            if trace.hook is None or not self._codes:
                self._guards.volatile = "state that a debugger or profiler hid"
            trace.guard, trace.hook, self._muted = outer_guard, trace.hook and outer_hook, None
            trace.observer = outer_observer
            self._followed.clear()

    def finish(self, *, undo: bool) -> Guards:
        """Return the guards. With `undo`, restore the attributes that the trace has set on modules."""
        builder, self._builder = self.builder, None  # The trace may outlive the objects that were read.
        reader, self._reader = self._sources, None
        self._generator_frames = {}
        self._guards.volatile = self._rng.check() or self._guards.volatile
        reader.finish()
        if self._asked_numpy_errors:
            errors = np.geterr(), np.geterrcall()
            self._guards.expect("NumPy's handling of errors", lambda: (np.geterr(), np.geterrcall()) == errors)
        for (function, arguments), label in self._torch_getters.items():
            with suppress(TypeError, RuntimeError):  # These are not the arguments that the function was called with.
                getter = partial(function, *arguments)
                self._guards.expect(label, partial(_still_returns, getter, getter()))
        builder.finish()
        if undo and self._undo():
            self._guards.volatile = "an attribute that the function itself sets"
        self.undo_callbacks.clear()
        self._codes.clear()
        for callback in self.before_checks:
            callback()
        self.before_checks.clear()
        for module, before in builder.objects.modules:
            for name, value in vars(module).items():
                if isinstance(value, list | dict):
                    refuse_traced(module, name, value)
            if undo and not same((*vars(module).items(),), (*before.items(),)):
                vars(module).clear()
                vars(module).update(before)
                self._guards.volatile = "an attribute that the function itself sets"
        return self._guards

    def restore(self) -> None:
        """End a trace that is to be repeated, and undo its assignments to the objects that it has reached."""
        # PyTorch's globals were first seen in the modes that the front end sets for a trace, and has already reset.
        holders = [x for x in holders_in(self.builder.objects) if not _holds_torch_globals(x.owner)]
        with suppress(Error):
            self.finish(undo=True)
        for holder in holders:
            holder.restore()

    def _undo(self) -> bool:
        callbacks, self.undo_callbacks = self.undo_callbacks, []
        return sum(callback() for callback in reversed(callbacks)) > 0

    def _on_collection(self, phase: str, details: Any) -> None:
        """Note when the garbage collector runs, because its finalizers are not part of the function."""
        if threading.get_ident() == self._thread:
            self._is_collecting = phase == "start"

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if event == "c_call" and argument.__name__ in _RESEEDING and is_rng(type(argument.__self__)):
            self.reseeded.append((argument.__self__, argument.__name__))
        if self._muted is not None:
            if frame is self._muted[0] and event not in ("call", "c_call") and (self._muted[1] or event == "return"):
                self._unmute(frame, argument)
        elif event == "call":
            if frame in self._generator_frames:
                self._guards.volatile = self._guards.consumed_iterator = self._generator_frames[frame]
            code = self._codes.get(id(frame.f_code)) or self._classify(frame)
            if code.always_observed is not None and not self._is_collecting:
                self._on_call(frame, code)
        elif frame in self._followed:
            if event == "return":
                self._followed.discard(frame)
                if (code := self._codes[id(frame.f_code)]).at_return:
                    self._sources.read_at_return(frame, code)
                if code.tests_types:
                    exact_types.pin_tested_sizes(frame)
            elif event == "c_call":
                self._on_native_call(frame, argument)

    def _classify(self, frame: FrameType) -> CodeInfo:
        module = str(frame.f_globals.get("__name__"))
        package = package_of(module)
        always_observed: bool | None = package not in trace_rules.INFRASTRUCTURE
        if package == "gradkiln":
            always_observed = False if module.startswith(_OUR_STATEFUL_PACKAGES) else None
        elif module == "torch" and trace_rules.is_torch_getter(frame.f_code.co_name):
            always_observed = False
        elif package in trace_rules.CACHING_PACKAGES or (
            self.builder.objects.traces_torch and trace_rules.is_torch_internal(module)
        ):
            always_observed = None
        has_sources = not trace_rules.is_pandas_internal(module)
        code = CodeInfo(frame.f_code, package, always_observed, trace_rules.is_import(frame), has_sources)
        code.tests_types = package != "gradkiln" and exact_types.may_test_types(frame.f_code)
        self._codes[id(frame.f_code)] = code
        return code

    def _on_call(self, frame: FrameType, code: CodeInfo) -> None:
        if code.is_import:
            self._muted = frame, False
        elif code.always_observed or _caller_of(frame) in self._followed:
            if trace_rules.is_unobserved(frame, code.package) or self._is_guarded_whole(frame):
                self._muted = frame, False
            else:
                self._followed.add(frame)
                if code.tests_types:
                    exact_types.pin_tested_sizes(frame)
                if code.has_sources:
                    self.builder.in_array_library = code.package in trace_rules.ARRAY_LIBRARIES
                    self._sources.enter(frame, code)
                    self.builder.in_array_library = False

    def _is_guarded_whole(self, frame: FrameType) -> bool:
        """Guard the result of a call in place of what it reads, if that is possible, and return whether it was."""
        builder, code = self.builder, frame.f_code
        if code is _READ_ENVIRONMENT:
            environment, name = frame.f_locals["self"], frame.f_locals["key"]
            if environment is os.environ and type(name) is str:
                entry = Accessor("get", environment.encodekey(name))
                builder.read(vars(environment)["_data"], "the environment", (entry,))
                return True
        elif builder.objects.traces_torch and builder.memos.is_memoized(code):
            arguments = [value for name, value in frame.f_locals.items() if name not in code.co_freevars]
            if all(map(self._is_lasting, arguments)):
                builder.memos.skip_call(code)
                return True
        return False

    def _is_lasting(self, value: Any) -> bool:
        """Return whether a later call would pass an equal argument, and so find this call's entry in a cache."""
        if type(value) in (tuple, dict):
            return all(map(self._is_lasting, value.values() if type(value) is dict else value))
        return is_key(value) or is_torch_constant(type(value)) or self.builder.objects.knows(value)

    def _on_native_call(self, frame: FrameType, function: Any) -> None:
        if trace_rules.writes_output(function):
            self._muted = frame, True
        elif name := trace_rules.name_if_impure(function):
            if not (self.builder.objects.traces_torch and package_of(function.__module__) == "torch"):
                self._guards.volatile = name
            elif function.__name__ not in trace_rules.TORCH_MODES_OF_A_TRACE:
                for arguments in self._arguments_of(frame, function.__name__):
                    self._torch_getters[function, arguments] = name
        elif function is getattr or function is hasattr:
            if (code := self._codes[id(frame.f_code)]).probes:
                self._sources.read_probes(frame, code)
        elif frame.f_code.co_name in ("geterr", "geterrcall") and package_of(frame.f_globals["__name__"]) == "numpy":
            self._asked_numpy_errors = True
        elif frame.f_code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self._guards.volatile = "a random generator without a seed"
        elif package_of(function.__module__) == "torch":
            self._rng.add_module(sys.modules["torch"])

    def _arguments_of(self, frame: FrameType, name: str) -> Iterator[tuple[Any, ...]]:
        """Yield the arguments with which a frame may be calling a function of this name."""
        yield ()
        scope = Scope(frame)
        for called, sources in accesses_of(frame.f_code).plain_calls:
            if called == name:
                arguments = tuple(x.name if x.root == "constant" else scope.key(x) for x in sources)
                if is_key(arguments):
                    yield arguments

    def _unmute(self, frame: FrameType, result: Any) -> None:
        self._muted = None
        if self._codes[id(frame.f_code)].is_import:
            is_named = isinstance(result, ModuleType) and frame.f_back in self._followed  # As by import_module.
            self._sources.after_import([result.__name__] if is_named else [])


def _caller_of(frame: FrameType) -> FrameType | None:
    caller = frame.f_back
    return caller.f_back if caller and caller.f_code is stand_ins.length.__code__ else caller


def _holds_torch_globals(owner: Any) -> bool:
    """Return whether an object is one of PyTorch's classes, or the dict of one of its modules."""
    name = owner.get("__name__") if type(owner) is dict else owner.__module__ if issubclass(type(owner), type) else None
    return type(name) is str and package_of(name) == "torch"


def _still_returns(function: Callable[[], Any], value: Any) -> bool:
    return bool(function() == value)


def _both(first: Callable[..., None], second: Callable[..., None]) -> Callable[..., None]:
    def call(*arguments: Any) -> None:
        first(*arguments)
        second(*arguments)

    return call


def _restore_profiler(previous: Any) -> None:
    if previous is None or callable(previous):
        sys.setprofile(previous)
    else:  # Up to Python 3.11, cProfile installs a native hook, which only it can install again.
        previous.enable()
