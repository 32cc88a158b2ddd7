"""`Compiled`, which `gk.compile` returns."""

from collections.abc import Callable
from concurrent.futures import Future
from copy import copy
from typing import Any

from gradkiln.jit.strategy import DeviceStrategy
from gradkiln.runtime.device import Device
from gradkiln.runtime.report import Plan, Profile
from gradkiln.tensors.context import compiling, refuse_inside_trace


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


class Compiled:
    """A function or module that runs as a native program, on one device or several. `gk.compile` returns one."""

    def __init__(self, fn: Callable[..., Any], where: DeviceStrategy | Device | None, name: str | None = None) -> None:
        self._strategy = where if isinstance(where, DeviceStrategy) else DeviceStrategy(where)
        self.__wrapped__, self._name, self._arena = fn, name or name_of(fn), self._strategy.arena
        self._function = self._strategy.compile(fn, self._name, [fn], strict_policy=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Make each copy compile its own programs, with memory of its own."""
        return Compiled, (self.__wrapped__, copy(self._strategy), self._name)

    @property
    def compilations(self) -> int:
        """How many programs the function has compiled, or loaded from the disk cache."""
        return self._strategy.options.counter.compilations

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiling():
            return self.__wrapped__(*args, **kwargs)
        with self._arena.call_lock:
            return self._function.prepare("call", args, kwargs).run()

    def submit(self, /, *args: Any, **kwargs: Any) -> Future[Any]:
        """Queue a call on a copy of its arguments, and return a future of its result at once."""
        refuse_inside_trace("submit")
        with self._arena.call_lock:
            return self._function.prepare("call", args, kwargs).submit()

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Return the memory, FLOPs and kernels of a call with these arguments. Nothing is allocated or run."""
        refuse_inside_trace("plan")
        with self._arena.call_lock:
            return self._function.prepare("plan", args, kwargs).plan()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Return the time of each kernel in a call with these arguments. No state changes."""
        refuse_inside_trace("profile")
        with self._arena.call_lock:
            return self._function.prepare("profile", args, kwargs).profile()
