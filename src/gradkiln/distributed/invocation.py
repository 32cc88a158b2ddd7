"""Runs the shards of one call in parallel, with a round of all-reduces wherever they need each other's values."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from gradkiln.distributed.all_reduce import AllReducer, AllReduceSpec
from gradkiln.distributed.device_group import run_in_parallel
from gradkiln.distributed.phases import Rounds
from gradkiln.distributed.ranks import Ranks, collective
from gradkiln.distributed.shard import Slot
from gradkiln.distributed.shard_trace import ShardLayout
from gradkiln.graph.node import Node
from gradkiln.jit import pytree
from gradkiln.jit.function import ProgramCall, copy_inputs, enqueue, wait_for_inputs
from gradkiln.jit.training_step import grad_storage
from gradkiln.runtime import queues
from gradkiln.runtime.program import Program
from gradkiln.runtime.report import Plan, Profile
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.generator import generator as own_generator
from gradkiln.tensors.tensor import Tensor


def rounds_of(call: ProgramCall) -> Rounds:
    """Return the all-reduces of a shard's call, with the shapes that they have in that call."""
    layout: ShardLayout = call.specialization.layout
    return layout.rounds.at(call.program.sizes(call.symbols).of) if layout.slots else layout.rounds


@dataclass(eq=False)
class _BoundShard:
    """A shard's program with the sizes of one call, and the buffers whose shapes follow them."""

    program: Program
    symbols: tuple[int, ...]
    slots: dict[Node, Storage]

    def _bound(self) -> AbstractContextManager[None]:
        return self.program.bound(self.slots) if self.slots else nullcontext()

    def run(self, inputs: list[Any], phases: range) -> list[list[Storage]]:
        with self._bound():
            return [self.program.run(() if phase else inputs, phase, None, self.symbols) for phase in phases]

    def profile(self, inputs: list[Any]) -> Profile:
        with self._bound():
            return self.program.profile(inputs, self.symbols)


class DataParallelCall:
    """A call on several shards. No state changes before `commit`. `idle` says that this rank has no samples."""

    def __init__(self, calls: Sequence[ProgramCall], reducer: AllReducer, ranks: Ranks | None, idle: bool) -> None:
        self._calls, self._first = calls, calls[0].specialization
        self._reducer, self._ranks, self._idle = reducer, ranks, idle
        layout = self.layout = cast(ShardLayout, self._first.layout)
        self._rounds = rounds = rounds_of(calls[0])
        self._shards = list(map(self._bind, calls))
        self._inputs: list[list[Any]] | None = None
        self._outputs: list[list[Storage]] = []
        self._backward_phases = range(rounds.result_phase + 1, len(rounds.specs))
        # All programs are found here, since a submitted run must not compile concurrently with the caller.
        self._mpi_reads_send_buffers = ranks is not None and len(calls) == 1
        self._reductions: dict[int, Program] = {}
        self._on_host: dict[int, list[AllReduceSpec]] = {}
        varying = {slot.name for call in calls for slot in call.specialization.layout.slots.values()}
        for phase, specs in enumerate(() if self._mpi_reads_send_buffers else rounds.specs):
            self._on_host[phase] = [spec for spec in specs if spec.name in varying]
            if fixed := tuple(spec for spec in specs if spec.name not in varying):
                self._reductions[phase] = reducer.reduce_program(fixed, len(calls))
        self._commits = [reducer.commit_program(layout.states)] if layout.states else []
        self._update: ProgramCall | None = None
        self._update_inputs: list[Any] = []

    def _bind(self, call: ProgramCall) -> _BoundShard:
        slots: dict[Node, Slot] = call.specialization.layout.slots
        specs = {spec.name: spec for specs in self._rounds.specs for spec in specs} if slots else {}
        # No result needs an all-reduce that is in no round, and so no kernel reads its buffer.
        buffers = {node: self._reducer.buffer(specs[x.name], x.device) for node, x in slots.items() if x.name in specs}
        return _BoundShard(call.program, call.symbols, buffers)

    def append_update(self, update: ProgramCall) -> None:
        """End the call with an update from the all-reduced gradients, at the current learning rate."""
        self._update, self._update_inputs = update, update.inputs()

    def _programs(self) -> list[Program]:
        updates = [self._update.program] if self._update else []
        return [*(shard.program for shard in self._shards), *self._reductions.values(), *self._commits, *updates]

    def _accesses(self) -> queues.AccessSet:
        accesses = (program.accesses() for program in self._programs())
        return queues.AccessSet.union(accesses, also_writes=[self._ranks or self._reducer])

    def _locked(self) -> AbstractContextManager[None]:
        """Keep other threads' steps from running between the programs, since all shards must see the same weights."""
        if queues.pending:
            wait_for_inputs(value for call in self._calls for value in call.data)
        return queues.locked(self._accesses)

    def _fetch_inputs(self) -> list[list[Any]]:
        return [call.inputs() for call in self._calls]

    def _begin(self) -> tuple[list[list[Any]], Any]:
        """Return the inputs of all shards, and the generator's ticket for this call."""
        generator = self._first.generator
        if generator is None:
            return self._fetch_inputs(), None

        def fetch_with_first_seed() -> list[list[Any]]:
            with collective(self._ranks, "draw", in_run=True) as vote:
                vote.own = generator.seed
            generator.seed = vote.of_all[0]
            return self._fetch_inputs()

        # PyTorch's generators differ between ranks, but a draw that is not along the batch must be the same on all.
        may_differ = self._ranks is not None and generator is not own_generator
        return generator.begin_call(fetch_with_first_seed if may_differ else self._fetch_inputs, True)

    def _gradient(self, parameter: Any) -> Storage:
        return self._reducer.buffer(self.layout.gradients[parameter])

    def run(self) -> Any:
        with self._locked():
            self._run(range(len(self._rounds.specs)))
            result = self.commit()
            if self._update:
                with self._update.with_gradients(self._gradient):
                    self._update.program.run(self._update_inputs)
        return result

    def forward(self) -> None:
        self._run(range(self._backward_phases.start))

    def backward(self) -> None:
        """Run the backward pass, and add each parameter's gradient to its `.grad`."""
        self._run(self._backward_phases)
        self._reducer.accumulate(list(map(grad_storage, self.layout.gradients)), tuple(self.layout.gradients.values()))

    def versions_for_backward(self) -> list[list[int]]:
        """Return the versions of the state that `backward` reads, which includes receive buffers."""
        return [shard.program.versions_read(phase) for shard in self._shards for phase in self._backward_phases]

    def _run(self, phases: range) -> None:
        ticket = None
        if self._inputs is None:
            self._inputs, ticket = self._begin()
        try:
            with self._locked():
                self._run_phases(phases.start, phases.stop, self._inputs)
        except BaseException:
            if self._first.generator:
                self._first.generator.undo_call(ticket)
            raise

    def _run_phases(self, start: int, stop: int, inputs: list[list[Any]]) -> None:
        specs, result_phase = self._rounds.specs, self._rounds.result_phase
        while start < stop:
            last = next((phase for phase in range(start, stop) if specs[phase]), stop - 1)
            phases = range(start, last + 1)
            with collective(self._ranks, "run", in_run=True):
                tasks = [partial(shard.run, each, phases) for shard, each in zip(self._shards, inputs, strict=True)]
                outputs = run_in_parallel(tasks)
                if last in self._reductions:
                    self._reductions[last].run()
                for spec in self._on_host.get(last, ()):
                    self._reducer.reduce_on_host(spec, len(self._shards))
            if result_phase in phases:
                self._outputs = [each[result_phase - start] for each in outputs]
            if self._ranks and specs[last]:
                buffer, source = self._reducer.buffer, 0 if self._mpi_reads_send_buffers else None
                sources = None if self._idle else [buffer(spec, source) for spec in specs[last]]
                self._ranks.all_reduce([spec.kind for spec in specs[last]], sources, list(map(buffer, specs[last])))
            start = last + 1

    def commit(self) -> Any:
        """Write the state that the forward pass changes, and return the result of that pass."""
        for program in self._commits:
            program.run()
        leaves = list(map(self._first.program.sizes(self._shards[0].symbols).of, self._first.leaves))
        for (number, axis), *parts in zip(self.layout.axes.items(), *self._outputs, strict=True):
            leaves[number] = Tensor._from_storage(parts[0] if axis is None else self._concatenated(parts, axis))
        # A pending backward pass must not keep the batch alive. It takes no inputs.
        self._calls, self._inputs, self._outputs = [], [[] for _ in self._shards], []
        return pytree.unflatten(self._first.structure, iter(leaves))

    def _concatenated(self, parts: Sequence[Storage], axis: int) -> Storage:
        array = np.concatenate([part.array for part in parts], axis)
        joined = Storage.wrap(np.ascontiguousarray(array.take([], axis) if self._idle else array))
        joined.gpu = parts[0].gpu
        return joined

    def submit(self, on_success: Callable[[], None] | None = None) -> queues.RunFuture:
        if self._ranks:
            self._ranks.require_threads()
        devices = self._reducer.devices
        return enqueue(self._calls, devices, self._accesses(), self.run, self._on_copies, on_success, self._on_any_rank)

    def _on_any_rank(self, answers: Iterator[bool]) -> bool:
        with collective(self._ranks, "submit") as vote:
            vote.own = sum(answers)
        return any([vote.own, *vote.of_all])

    def _on_copies(self) -> Callable[[], Any]:
        self._inputs = list(map(copy_inputs, self._begin()[0]))
        self._calls = []
        return self.run

    def plan(self, also_held: Sequence[Storage] = ()) -> Plan:
        """Return one plan for all the devices of this process."""
        programs = self._programs()
        received = [self._reducer.buffer(spec) for specs in self._rounds.specs for spec in specs]
        received += [buffer for shard in self._shards for buffer in shard.slots.values()]
        held = [*also_held, *received, *(x for p in programs for x in p.accesses().reads if isinstance(x, Storage))]
        plans = [shard.program.plan(held, shard.symbols) for shard in self._shards]
        plans += [program.plan() for program in programs[len(plans) :]]
        return Plan(
            memory=replace(
                plans[0].memory,
                derived=sum(plan.memory.derived for plan in plans),
                arena=sum(plan.memory.arena for plan in plans),
            ),
            kernels=tuple(kernel for plan in plans for kernel in plan.kernels),
            tensors=tuple(tensor for plan in plans for tensor in plan.tensors),
            _live_bytes=sum(plan._live_bytes for plan in plans),
        )

    def profile(self) -> Profile:
        """Time one device after another, so that none slows another down."""
        shards = zip(self._shards, self._fetch_inputs(), strict=True)
        with self._locked():
            profiles = [shard.profile(inputs) for shard, inputs in shards]
            profiles += [program.profile(()) for program in (*self._reductions.values(), *self._commits)]
            if self._update:
                with self._update.with_gradients(self._gradient):
                    profiles.append(self._update.program.profile(self._update_inputs))
        return Profile(kernels=tuple(kernel for profile in profiles for kernel in profile.kernels))
