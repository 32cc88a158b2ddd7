"""`gk.compile`."""

from collections.abc import Callable
from typing import Any

from gradkiln._errors import DTypeError
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device, as_device
from gradkiln.runtime.report import Plan, Profile
from gradkiln.runtime.selection.chooser import checked_policy
from gradkiln.runtime.selection.policy import Policy, PolicyLike
from gradkiln.tensors.specialize import Specializer
from gradkiln.tensors.trace import compiling, refuse_inside_trace


def name_of(function: Callable[..., Any]) -> str:
    return getattr(function, "__name__", type(function).__name__)


class Compiled:
    """A function or module that runs as a native program. `gk.compile` makes one."""

    def __init__(
        self, fn: Callable[..., Any], device: Device | None, name: str | None = None, policy: Policy | None = None
    ) -> None:
        self.__wrapped__ = fn
        self._programs = Specializer(fn, name or name_of(fn), [fn], device, Arena(), policy=policy)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiling():
            return self.__wrapped__(*args, **kwargs)
        found, call = self._programs.find(args, kwargs)
        return found.run(call)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The memory, FLOPs and kernels of a call with these arguments. Nothing is allocated or run."""
        refuse_inside_trace("plan")
        return self._programs.find(args, kwargs, to_run=False)[0].program.plan()

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """The time of each kernel in a call with these arguments. No state changes."""
        refuse_inside_trace("profile")
        found, call = self._programs.find(args, kwargs, to_run=False)
        return found.program.profile(found.inputs(call))


def compile(fn: Callable[..., Any], *, device: Device | str = "cpu", algorithms: PolicyLike | None = None) -> Compiled:
    """Make a function or module run as one native program, compiled on first sight of each signature.

    Calls return fresh tensors, nested as `fn` returns them. `algorithms` is a `gk.dnn.Policy`, or an algorithm to pin.
    """
    if not callable(fn):
        raise DTypeError(f"compile needs a function or a module, but got a {type(fn).__name__}.")
    device = as_device(device)
    return Compiled(fn, device, policy=checked_policy(algorithms, device))
