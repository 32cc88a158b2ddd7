"""`Program`: a compiled graph with its state, its arena, its locking, and its plan and profile."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, KeysView, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from gradkiln import _debug
from gradkiln._errors import OutOfMemoryError, UsageError
from gradkiln.backends.cpu.backend import CpuBackend
from gradkiln.compiler.compilation import Chooser
from gradkiln.compiler.passes.stages import CHECKS, DERIVED, FIRST_PHASE
from gradkiln.compiler.pipeline import compile_graph
from gradkiln.compiler.schedule import HostLaunch, Launch, Schedule, display_name
from gradkiln.graph.graph import Graph, is_state
from gradkiln.graph.node import Node
from gradkiln.runtime import queues, roofline
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.cpu_executable import CpuExecutable, scratch_bytes, whole_pages
from gradkiln.runtime.device import Device
from gradkiln.runtime.executable import Executable, Feed
from gradkiln.runtime.gpu_executable import GpuExecutable
from gradkiln.runtime.gpu_kernel_limits import load_within_limits
from gradkiln.runtime.nan_search import NanSearch
from gradkiln.runtime.prechecks import Prechecks
from gradkiln.runtime.report import Intermediate, KernelReport, Memory, Plan, Profile
from gradkiln.runtime.run_sizes import FIXED, Capacity, RunSizes, Sizing
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.symbolic import shown_as, traced_value

# A profile reports the median of this many runs, after one more that warms the caches.
_PROFILED_RUNS = 5


def load_executable(
    schedule: Schedule,
    graph_and_chooser: tuple[Graph, Chooser | None] | None,
    device: Device,
    inputs: Sequence[Node],
    states: Mapping[Node, Storage],
    arenas: tuple[Arena, Arena],
) -> Executable[Any]:
    """Build a schedule's machine code. If a GPU's driver rejects it, `graph_and_chooser` is compiled again."""
    backend = device._backend
    if isinstance(backend, CpuBackend):
        return CpuExecutable(schedule, backend, inputs, states, arenas)
    assert graph_and_chooser is not None
    return GpuExecutable(*load_within_limits(backend, *graph_and_chooser, schedule), device, inputs, states, arenas)


class Program:
    """The constructor runs the compiler's passes. Memory is allocated and machine code is built on the first run.

    If the graph has run-time sizes, each method that takes `symbols` needs their values, in the order of its scope.
    """

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Node],
        states: Mapping[Node, Storage],
        device: Device,
        arena: Arena,
        chooser: Chooser | None = None,
        derived_arena: Arena | None = None,
    ) -> None:
        self._device, self._backend = device, device._backend
        self._arena, self._derived_arena = arena, derived_arena
        self._prechecks = Prechecks(graph.checks, inputs)
        self._schedule = schedule = compile_graph(graph, self._backend, chooser)
        # Only a GPU may need to schedule the graph again. A CPU program drops it to save memory.
        self._uncompiled = None if isinstance(self._backend, CpuBackend) else (graph, chooser)
        self._inputs, self._states = list(inputs), dict(states)
        self._saves, self._fixed_states = graph.saves, frozenset(states)
        self._state_by_phase: dict[int, dict[Node, None]] = {}
        self._fixed_accesses, self._has_bound_slots = self._current_accesses(), False
        self._sizing = Sizing(schedule, inputs) if graph.scope else None
        self._states_read: dict[int, list[Storage]] = {}
        self._executable: Executable[Any] | None = None
        self._nan_search = NanSearch(graph, self._inputs, self._states) if _debug.enabled("nan") else None
        traced = tuple(map(traced_value, graph.scope.symbols.values())) if graph.scope else ()
        _debug.show("plan", lambda: repr(self.plan(symbols=traced)))

    def sizes(self, symbols: tuple[int, ...]) -> RunSizes:
        return self._sizing.at(symbols) if self._sizing else FIXED

    def _capacity_for(self, sizing: Sizing, sizes: RunSizes) -> Capacity:
        capacity = sizing.capacity_for(sizes)
        if capacity is sizing.capacity or self._memory_report(capacity.schedule).total <= self._device.memory:
            return capacity
        return sizing.capacity_for(sizes, tight=True)

    def _placed_for(self, sizes: RunSizes) -> Schedule:
        """Return the schedule with the memory plan that a run would use."""
        return self._capacity_for(self._sizing, sizes).schedule if self._sizing else self._schedule

    def _scratch_bytes(self, schedule: Schedule) -> int:
        return scratch_bytes(schedule, self._backend) if isinstance(self._backend, CpuBackend) else 0

    def _memory_report(self, schedule: Schedule, also_held: Iterable[Storage] = ()) -> Memory:
        held = Counter[str]()
        for storage in {*self._states.values(), *also_held}:
            held[storage.role] += storage.nbytes
        return Memory(
            parameters=held["parameter"],
            buffers=held["buffer"] + held["tensor"],
            gradients=held["gradient"],
            optimizer=held["optimizer"],
            derived=schedule.derived.nbytes,
            arena=whole_pages(schedule.arena.nbytes) + schedule.saved.nbytes + self._scratch_bytes(schedule),
        )

    def plan(self, also_held: Iterable[Storage] = (), symbols: tuple[int, ...] = ()) -> Plan:
        schedule = self._placed_for(sizes := self.sizes(symbols))
        live = schedule.peak_of_live_bytes + schedule.saved.nbytes + self._scratch_bytes(schedule)
        kernels = tuple(_describe(launch, sizes) for launch in schedule.launches if launch.stage != DERIVED)
        tensors = tuple(
            Intermediate(
                name=display_name(x) or x.op.name,
                layer=x.origin.layer,
                backward=x.origin.backward,
                shape=sizes.shape(x),
                nbytes=sizes.nbytes(x),
            )
            for x in schedule.buffers
        )
        return Plan(memory=self._memory_report(schedule, also_held), kernels=kernels, tensors=tensors, _live_bytes=live)

    @cached_property
    def _arguments_by_stage(self) -> list[set[Node]]:
        """The nodes that the kernels of each stage use."""
        stages = range(FIRST_PHASE + len(self._schedule.graph.phases))
        return [{x for k in self._schedule.launches if k.stage == stage for x in k.arguments} for stage in stages]

    def reads(self, state: Node, phase: int | None = None) -> bool:
        """Return whether a kernel uses this state. Given a `phase`, write-only state does not count."""
        if phase is None:
            return any(state in nodes for nodes in self._arguments_by_stage)
        return state in self._state_of(phase) and state in self._schedule.read

    def slots(self, phase: int) -> list[Node]:
        """Return the slots that a run of this phase reads or writes, and so needs to have bound."""
        return [node for node in self._state_of(phase) if node not in self._fixed_states]

    def _state_of(self, phase: int) -> KeysView[Node]:
        if phase not in self._state_by_phase:
            with self._arena.lock:
                if self._uncompiled:  # Loading on a GPU may replace the schedule by one that reads other state.
                    self._load()
            stages = (CHECKS, FIRST_PHASE) if phase == 0 else (FIRST_PHASE + phase,)
            used = [x for launch in self._schedule.launches if launch.stage in stages for x in launch.arguments]
            used += self._schedule.graph.phases[phase].writes
            self._state_by_phase[phase] = dict.fromkeys(filter(is_state, used))
        return self._state_by_phase[phase].keys()

    def new_saved(self) -> SavedValues:
        """Return a holder for what one run of the first phase saves. The graph must have `saves` set."""
        assert self._saves
        return SavedValues(self)

    @contextmanager
    def bound(self, slots: Mapping[Node, Storage]) -> Iterator[None]:
        """Bind `slots` inside the `with` block. A slot is a state input that was compiled without a storage."""
        self._states.update(slots)
        self._has_bound_slots = True
        try:
            if self._executable is not None:
                self._executable.bind_states(slots)
            yield
        finally:
            self._has_bound_slots = False
            for node in slots:
                del self._states[node]
            if self._executable is not None:
                self._executable.unbind(slots)

    def versions_read(self, phase: int) -> list[int]:
        """Return the versions of the state that a phase reads."""
        if phase not in self._states_read:
            used = self._arguments_by_stage[FIRST_PHASE + phase]
            self._states_read[phase] = [storage for node, storage in self._states.items() if node in used]
        return [storage.version for storage in self._states_read[phase]]

    def accesses(self) -> queues.AccessSet:
        """Return the arena and the state that a run accesses, including any state that `bound` has bound."""
        return self._current_accesses() if self._has_bound_slots else self._fixed_accesses

    def _current_accesses(self) -> queues.AccessSet:
        states = {node: storage.base for node, storage in self._states.copy().items()}
        written = [states[node] for phase in self._schedule.graph.phases for node in phase.writes if node in states]
        return queues.AccessSet(frozenset(states.values()), frozenset([self._arena, *written]))

    def run(
        self,
        values: Sequence[Feed] = (),
        phase: int = 0,
        saved: SavedValues | None = None,
        symbols: tuple[int, ...] = (),
    ) -> list[Storage]:
        """Run one phase, and return its outputs in memory of their own. The first takes inputs and symbols.

        If the graph `saves`, the first phase fills `saved`, if it is given, and a later phase needs it.

        A GPU may still be working when this returns. Reading a storage that it writes waits for it.
        """
        if queues.pending:
            self._wait_for_submitted(values)
        with self._arena.lock:
            executable = self._executable or self._load()
            try:
                queues.run_lock.acquire(self)
                if self._sizing and (phase == 0 or saved):
                    self._resize(executable, saved.sizes if saved and phase else symbols)
                if saved and phase == 0:
                    saved.sizes = symbols
                if self._nan_search:
                    run = partial(self._run, executable, values, phase, saved)
                    return self._nan_search.run(values, phase, saved, executable.sizes, run)
                return self._run(executable, values, phase, saved)
            finally:
                queues.run_lock.release(self)

    def _resize(self, executable: Executable[Any], symbols: tuple[int, ...]) -> None:
        assert self._sizing is not None
        if (sizes := self._sizing.at(symbols)) is not executable.sizes:
            if (capacity := self._capacity_for(self._sizing, sizes)) is not self._sizing.capacity:
                self._require_room(capacity.schedule)
                self._sizing.capacity = capacity
            executable.resize(capacity.schedule, sizes)

    def will_succeed(self, values: Sequence[Feed], symbols: tuple[int, ...] = ()) -> bool:
        """Return whether a run on these inputs is known to succeed. If it is known to fail, raise its error."""
        sizes = self.sizes(symbols)
        with shown_as(sizes.of):
            (self._prechecks.at(sizes, self._inputs) if self._sizing else self._prechecks).run(values)
        is_allocated = self._executable is not None and (not self._sizing or self._sizing.capacity.fits(sizes))
        fits = is_allocated or self._memory_report(self._placed_for(sizes)).total <= self._device.memory
        return self._prechecks.are_complete and fits and not self._nan_search and not self._has_host_calls

    @cached_property
    def _has_host_calls(self) -> bool:
        return any(isinstance(command, HostLaunch) for command in self._schedule.commands)

    def _wait_for_submitted(self, values: Sequence[Feed]) -> None:
        given = queues.AccessSet(reads=frozenset(value.base for value in values if isinstance(value, Storage)))
        queues.wait_for_conflicts(queues.AccessSet.union([self.accesses(), given]))

    def _run(
        self, executable: Executable[Any], values: Sequence[Feed], phase: int, saved: SavedValues | None
    ) -> list[Storage]:
        if self._saves:
            return self._run_saving(executable, values, phase, saved or self.new_saved())
        if phase == 0:
            self._arena.owner = None
            executable.prepare(values)
        return executable.run(phase)

    def _run_saving(
        self, executable: Executable[Any], values: Sequence[Feed], phase: int, saved: SavedValues
    ) -> list[Storage]:
        # Either mistake would make kernels use memory that is not theirs.
        if saved.program is not self or saved.finished_phases < phase:
            raise UsageError(f"phase {phase} needs the values that this program has saved in its earlier phases.")
        if not self._state_of(phase) <= self._states.keys():
            raise UsageError(f"phase {phase} uses a slot that is not bound.")
        self._arena.owner, saved.finished_phases = None, phase
        with executable.saved_in(saved):
            executable.prepare(values if phase == 0 else None)
            outputs = executable.run(phase)
        saved.finished_phases = phase + 1
        return outputs

    def profile(self, values: Sequence[Feed], symbols: tuple[int, ...] = ()) -> Profile:
        """Time each kernel of the first phase. State is left as it was."""
        self._wait_for_submitted(values)
        with self._arena.lock:
            executable = self._executable or self._load()
            try:
                queues.run_lock.acquire(self)
                if self._sizing:
                    self._resize(executable, symbols)
                with executable.saved_in(SavedValues(self)):
                    times = self._timed_runs(executable, values)
            finally:
                queues.run_lock.release(self)
        medians = [statistics.median(samples[1:]) for samples in zip(*times, strict=True)]
        launches = [launch for launch in self._schedule.launches if launch.stage in (CHECKS, FIRST_PHASE)]
        limits = roofline.measure(self._device, self._memory_report(executable.schedule).total)
        timed = zip(launches, medians, strict=True)
        return Profile(
            kernels=tuple(replace(_describe(x, self.sizes(symbols)), seconds=t, _roofline=limits) for x, t in timed)
        )

    def _timed_runs(self, executable: Executable[Any], values: Sequence[Feed]) -> list[list[float]]:
        written = [self._states[node] for node in self._schedule.graph.phases[0].writes]
        times, saved = [], {storage: storage.array.copy("K") for storage in written}
        self._arena.owner = None
        for _ in range(1 + _PROFILED_RUNS):
            try:
                executable.prepare(values)
                times.append(executable.time_launches())
            finally:
                for storage, array in saved.items():
                    executable.restore(storage, array)
        return times

    def _require_room(self, schedule: Schedule) -> None:
        memory, room, backend = self._memory_report(schedule), self._device.memory, self._backend
        if memory.total > room:
            limit = "this process may use" if isinstance(backend, CpuBackend) else f"{self._device} has"
            raise OutOfMemoryError(
                f"this program needs {memory.total / 1e9:,.1f} GB, but {limit} only {room / 1e9:,.1f} GB.\n"
                f"  memory: {memory}\nA smaller batch needs a smaller arena."
            )

    def _load(self) -> Executable[Any]:
        self._require_room(self._schedule)
        arenas = self._arena, self._derived_arena or self._arena.next_derived_arena()
        executable = load_executable(self._schedule, self._uncompiled, self._device, self._inputs, self._states, arenas)
        if self._sizing and executable.schedule is not self._schedule:
            self._sizing = Sizing(executable.schedule, self._inputs)
        self._executable, self._schedule, self._uncompiled = executable, executable.schedule, None
        return executable


def _describe(launch: Launch, sizes: RunSizes) -> KernelReport:
    return KernelReport(
        name=launch.name,
        algorithm=launch.algorithm or None,
        layer=launch.origin.layer,
        backward=launch.origin.backward,
        tasks=sizes.of(launch.tasks),
        flops=sizes.of(launch.flops),
        bytes_read=sizes.of(launch.bytes_read),
        bytes_written=sizes.of(launch.bytes_written),
    )
