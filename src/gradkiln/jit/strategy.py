"""A device strategy decides which devices functions run on, and compiles them for those devices."""

from collections.abc import Callable, Iterable
from typing import Any

from gradkiln._errors import ArgumentError
from gradkiln.jit.cache import CompileOptions, TraceCache
from gradkiln.jit.function import CompiledFunction
from gradkiln.jit.shape_history import ShapeHistory
from gradkiln.jit.training_step import Objective, TrainingStep
from gradkiln.runtime.device import Device
from gradkiln.runtime.selection.policy import Policy


class DeviceStrategy:
    """Runs everything on one device. The subclass `distributed.strategy.DataParallel` uses several.

    All functions of a strategy share one arena, so callers hold `arena.call_lock`. A copied strategy has a new arena.
    """

    def __init__(self, device: Device | None, policy: Policy | None = None, dynamic: bool | None = None) -> None:
        if policy and dynamic:
            raise ArgumentError("algorithms= chooses for fixed shapes, so it cannot be combined with dynamic=True.")
        self.options = CompileOptions(device, policy, ShapeHistory(False if policy and dynamic is None else dynamic))
        self.arena = self.options.arena

    def __reduce__(self) -> tuple[Any, ...]:
        return DeviceStrategy, (self.options.device, self.options.policy, self.options.history.dynamic)

    def compile(self, fn: Callable[..., Any], name: str, roots: Iterable[Any], strict_policy: bool) -> CompiledFunction:
        """Return a function that compiles on first use. The arguments are as for a `TraceCache`."""
        return TraceCache(self.options, fn, name, roots, strict_policy)

    def compile_step(self, objective: Objective) -> TrainingStep:
        """Return a training step that compiles on first use."""
        return TrainingStep(objective, self.options)
