"""The interface of a compiled function, and its calls on a single device.

`CompiledFunction.prepare` traces and compiles if it must, and returns an `Invocation`, which can be run, submitted,
planned or profiled. Neither interface reveals how many devices the function runs on.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, Protocol

import numpy as np

from gradkiln._dtypes import Array
from gradkiln._errors import UsageError
from gradkiln.graph.node import Node
from gradkiln.jit import pytree
from gradkiln.jit.aliasing import AliasChecker
from gradkiln.jit.guards.conditions import Guards
from gradkiln.runtime import queues
from gradkiln.runtime.device import Device
from gradkiln.runtime.program import Program
from gradkiln.runtime.report import Plan, Profile
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.shapes import SymbolicShapes
from gradkiln.tensors.generator import Generator
from gradkiln.tensors.tensor import Tensor

# A call of `prepare` with one of these as its `method` must not change the model or involve another rank.
DRY_RUNS = ("plan", "profile")


class Invocation(Protocol):
    """One call of a compiled function, bound to its compiled programs and its arguments."""

    def run(self) -> Any:
        """Run the call and return the function's result."""

    def submit(self, on_success: Callable[[], None] | None = None) -> queues.RunFuture:
        """Queue the call with the current inputs, learning rate and random keys."""

    def plan(self, also_held: Sequence[Storage] = ()) -> Plan:
        """Return the call's memory, FLOPs and kernels. The memory includes `also_held`."""

    def profile(self) -> Profile:
        """Time each kernel of the call, and leave all state as it was."""


class CompiledFunction(Protocol):
    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        """Return the call with these arguments. `method` names what the user called, such as "step" or "plan"."""


@dataclass(eq=False)
class Specialization:
    """A function's program for one signature, which is valid while its guards hold."""

    program: Program
    guards: Guards
    aliases: AliasChecker
    # These fetch the inputs that follow the arguments, such as the learning rate and random keys.
    feeds: list[Callable[[], Array | float]]
    generator: Generator | None  # The source of random keys, if the program draws.
    # The flattened result. The class `Tensor` stands for each leaf that the program computes.
    structure: Hashable
    leaves: list[Any]
    # The input node that stands for each parameter's gradient. Its storage is bound anew for each run.
    gradient_slots: dict[Any, Node]
    # The positions of the argument leaves that the function changes in place. Their new values are the last outputs.
    mutated: list[int]
    # This is false if the function changes Python state that it reads, so that each call must run in Python again.
    replayable: bool
    # For a shard's program this is its `ShardLayout`, and otherwise None.
    layout: Any
    # The shapes of the array arguments, and the guards on their run-time sizes.
    shapes: SymbolicShapes


@dataclass(eq=False)
class ProgramCall:
    """A call on one device. `leaves` are the flattened arguments, and `data` the values of those that are inputs."""

    specialization: Specialization
    leaves: list[Any]
    data: list[Any]
    # The value of each of the program's run-time sizes.
    symbols: tuple[int, ...] = ()

    @property
    def program(self) -> Program:
        return self.specialization.program

    def inputs(self) -> list[Any]:
        """Return the current values of the program's inputs."""
        return self.data + [fetch() for fetch in self.specialization.feeds]

    def run(self) -> Any:
        found = self.specialization
        inputs, ticket = found.generator.begin_call(self.inputs, True) if found.generator else (self.inputs(), None)
        try:
            outputs = map(Tensor._from_storage, found.program.run(inputs, symbols=self.symbols))
        except BaseException:
            if found.generator:
                found.generator.undo_call(ticket)
            raise
        if found.structure is None and found.leaves[0] is Tensor and not found.mutated:
            return next(outputs)  # This is the fast path for a single tensor.
        leaves = [next(outputs) if leaf is Tensor else leaf for leaf in found.leaves]
        if self.symbols:
            leaves = list(map(found.program.sizes(self.symbols).of, leaves))
        for number, output in zip(found.mutated, outputs, strict=True):
            self.leaves[number].copy_(output)
        return pytree.unflatten(found.structure, iter(leaves))

    def with_gradients(self, storage_of: Callable[[Any], Storage]) -> AbstractContextManager[None]:
        """Bind each parameter's gradient slot to `storage_of(parameter)` inside a `with` block."""
        slots = self.specialization.gradient_slots
        return self.program.bound({slot: storage_of(parameter) for parameter, slot in slots.items()})

    def plan(self, also_held: Sequence[Storage] = ()) -> Plan:
        return self.program.plan(also_held, self.symbols)

    def profile(self) -> Profile:
        return self.program.profile(self.inputs(), self.symbols)

    def submit(self, on_success: Callable[[], None] | None = None) -> queues.RunFuture:
        if self.specialization.mutated:
            raise UsageError("a submitted run works on a copy, so it cannot change an argument in place. Use clone().")
        return enqueue([self], [self.program._device], self.program.accesses(), self.run, self._on_copies, on_success)

    def _on_copies(self) -> Callable[[], Any]:
        generator = self.specialization.generator
        inputs = copy_inputs(generator.begin_call(self.inputs, True)[0] if generator else self.inputs())
        return ProgramCall(replace(self.specialization, feeds=[], generator=None), [], inputs, self.symbols).run


def enqueue(
    calls: Sequence[ProgramCall],
    devices: Sequence[Device],
    accesses: queues.AccessSet,
    run: Callable[[], Any],
    on_copies: Callable[[], Callable[[], Any]],
    on_success: Callable[[], None] | None,
    any_of: Callable[[Iterator[bool]], bool] = any,
) -> queues.RunFuture:
    """Queue a run of one or several programs, and call `on_success` at once unless that run fails.

    The random state and a trainer's schedule must advance before the next call, but not after a failed run. If the
    host cannot rule failure out, this waits for `run`, which uses the caller's arguments. Otherwise `on_copies` copies
    the inputs and returns a function that runs on them. Under MPI, `any_of` combines the answers of all ranks.
    """
    try:
        advances = bool(on_success or calls[0].specialization.generator)
        must_wait = advances and any_of(not call.program.will_succeed(call.inputs(), call.symbols) for call in calls)
    except Exception as error:
        return queues.submit(devices, queues.AccessSet(), partial(_raise, error))
    if must_wait:
        wait_for_inputs(value for call in calls for value in call.data)
    future = queues.submit(devices, accesses, run if must_wait else on_copies())
    has_failed = must_wait and future.exception() is not None
    if on_success and not has_failed:
        on_success()
    return future


def wait_for_inputs(values: Iterable[Any]) -> None:
    """Wait for the submitted runs that use any storage among these values."""
    queues.synchronize(*(value.base for value in values if isinstance(value, Storage)))


def copy_inputs(values: Sequence[Any]) -> list[Any]:
    wait_for_inputs(values)
    return [x.snapshot() if isinstance(x, Storage) else x.copy() if isinstance(x, np.ndarray) else x for x in values]


def _raise(error: Exception) -> NoReturn:
    raise error
