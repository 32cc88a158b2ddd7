"""`Executable`: a schedule's machine code on one device, with the memory that its arguments are bound to."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Generic, TypeAlias, TypeVar

import numpy as np

from gradkiln import _debug
from gradkiln._dtypes import Array
from gradkiln._errors import UsageError
from gradkiln.compiler.passes.stages import CHECKS, DERIVED, FIRST_PHASE
from gradkiln.compiler.schedule import SIZE_TABLE, HostLaunch, Schedule
from gradkiln.graph.graph import Check, Input
from gradkiln.graph.node import Node
from gradkiln.kernels.fusion import owner_of
from gradkiln.ops.constants import Constant
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.run_sizes import FIXED, RunSizes
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.symbolic import shown_as

# The value of an input. A value that may be on a GPU is passed as its storage, so that it can stay there.
Feed: TypeAlias = Array | float | Storage
# A block of the device's memory: a NumPy array on the CPU, and an `Allocation` on a GPU.
BufferT = TypeVar("BufferT")

# `GRADKILN_DEBUG=poison` fills unwritten memory with this byte, which makes a NaN in every float type.
POISON = 0xFF


class Executable(ABC, Generic[BufferT]):
    """A compiled schedule, each of whose arguments is bound to a (buffer, offset) pair.

    The machine code holds no address, so any argument can move between two calls. A binding lasts until it is replaced.
    `bind` takes raw memory. `bind_states` takes storages, which track their versions; written state must use it.

    A call is `prepare` followed by `run` for each phase, such as forward and backward, under the first arena's lock.
    That arena holds inputs, intermediates and outputs. The second holds derived values: constants, and what is computed
    from frozen (seldom changing) state. `states` must include all frozen state; the rest may be bound later.

    If the graph `saves`, each phase is a call of its own, with its own `prepare`, inside `saved_in`. If it has run-time
    sizes, `resize` comes before both.
    """

    def __init__(
        self, schedule: Schedule, inputs: Sequence[Node], states: Mapping[Node, Storage], arenas: tuple[Arena, Arena]
    ) -> None:
        self.schedule, self._inputs = schedule, inputs
        self._arena, self._derived_arena = arenas
        self._bindings: dict[Node, tuple[BufferT, int]] = {}
        self._states: dict[Node, Storage] = {}
        self._saved: Sequence[BufferT] = ()
        self._saved_block, self.sizes = schedule.saved, FIXED
        self.planned_nodes = schedule.arena.offsets.keys() | schedule.derived.offsets.keys()
        self._uses_arenas, self._poisoned = False, _debug.enabled("poison")
        self._constants = [(node, node.op) for node in schedule.derived.offsets if isinstance(node.op, Constant)]
        derived_from = {x for launch in schedule.launches if launch.stage == DERIVED for x in launch.arguments}
        self._frozen = [states[x] for x in derived_from - {SIZE_TABLE} if isinstance(x.op, Input)]
        self._frozen_versions: list[int] | None = None
        self.bind_states(states)

    @abstractmethod
    def bind(self, node: Node, buffer: BufferT, offset: int = 0) -> None:
        """Make every kernel find `node` at `offset` bytes into `buffer`."""

    def bind_states(self, states: Mapping[Node, Storage]) -> None:
        """Bind nodes to storages. Runs then fetch their values to this device when needed, and record their writes."""
        self._states.update(states)

    def unbind(self, nodes: Iterable[Node]) -> None:
        """Drop the references to these nodes' memory. They must be bound again before a kernel uses them."""
        for node in nodes:
            self._states.pop(node, None)
            self._bindings.pop(node, None)

    def release_arenas(self) -> None:
        """Drop the references to the arenas' memory, because an arena is about to replace it."""
        self._uses_arenas = False
        self.unbind(self.planned_nodes)

    def resize(self, schedule: Schedule, sizes: RunSizes) -> None:
        """Take the sizes of the next runs, and the same schedule with its buffers placed for a capacity that fits."""
        if schedule is not self.schedule:
            self.release_arenas()
            self.schedule = schedule
        if sizes is not self.sizes:
            self.sizes = FIXED  # After an interrupt, the next call must start again.
            self._set_sizes(sizes)
            self.sizes = sizes

    @abstractmethod
    def _set_sizes(self, sizes: RunSizes) -> None:
        """Fill the size table, and set the task counts."""

    @contextmanager
    def saved_in(self, saved: SavedValues) -> Iterator[None]:
        """Bind the schedule's saved values to the memory of `saved` inside the `with` block."""
        if saved.buffers is None:
            saved.block = self.schedule.saved
            saved.buffers = self._allocate_saved(saved) if saved.block.nbytes else []
        try:
            self._saved_block = saved.block  # The capacity may have grown since the first phase.
            self._bind_saved(saved.buffers)
            yield
        finally:
            self._saved = ()

    @abstractmethod
    def _allocate_saved(self, holder: SavedValues) -> list[BufferT]:
        """Return memory for the saved values, which stays valid for as long as `holder` keeps it."""

    def _bind_saved(self, buffers: Sequence[BufferT]) -> None:
        self._saved = buffers

    def prepare(self, values: Sequence[Feed] | None = (), workspace: Storage | None = None) -> None:
        """Bind the intermediates, bring the derived values up to date, and pass in the inputs, if there are `values`.

        A `workspace` is the caller's memory, used instead of both arenas. There can be no inputs or outputs then.
        """
        if workspace is not None:
            self._uses_arenas = False  # This comes first, so that no interrupt can leave the workspace in use.
            self._bind_workspace(workspace)
        elif not self._uses_arenas:
            self._bind_arenas()
            self._uses_arenas = True
        if self._poisoned:
            self._poison()
        if workspace is not None:
            self._derive()  # The caller may have overwritten the workspace since the last call.
        else:
            versions = [storage.version for storage in self._frozen]
            # Programs can share the derived arena. Its `owner` is the version list of the one that filled it last.
            if versions != self._frozen_versions or self._derived_arena.owner is not self._frozen_versions:
                self._derived_arena.owner = None  # After an interrupt, the arena is valid for no program.
                self._derive()
                self._frozen_versions = self._derived_arena.owner = versions
        if values is not None:
            self._feed(values)

    def _bind_blocks(self, buffer: BufferT, start: int) -> None:
        """Bind the intermediates from `start` on, and the derived values after them."""
        for block in (self.schedule.arena, self.schedule.derived):
            for node, offset in block.offsets.items():
                self.bind(node, buffer, start + offset)
            start += block.nbytes

    @abstractmethod
    def _bind_arenas(self) -> None:
        """Reserve room in both arenas, and bind the intermediates and derived values there."""

    @abstractmethod
    def _bind_workspace(self, workspace: Storage) -> None:
        """Bind the intermediates and derived values in `workspace`, from its first cache line on."""

    @abstractmethod
    def _poison(self) -> None:
        """Fill the first arena with `POISON`."""

    @abstractmethod
    def _derive(self) -> None:
        """Write the constants, and run the kernels that compute derived values."""

    @abstractmethod
    def _feed(self, values: Sequence[Feed]) -> None:
        """Make the values of the inputs available to the kernels."""

    @abstractmethod
    def _on_host(self, node: Node, owner: Node) -> Array:
        """Return the current value of a node that is not empty, and is stored in the memory of `owner`."""

    @abstractmethod
    def _write(self, node: Node, value: Array) -> None:
        """Store a value in the node's memory."""

    def _call_host(self, call: HostLaunch) -> None:
        node, overwrites, shape = call.node, self.schedule.overwrites, self.sizes.shape
        arrays = [
            self._on_host(x, owner_of(x, overwrites)) if x.size else np.empty(shape(x), x.dtype) for x in node.inputs
        ]
        # The arena's lock is reentrant, so only its owner shows whether the function has run a program in it.
        owner, self._arena.owner = self._arena.owner, call
        try:
            result = node.op.reference(Node(node.op, node.inputs, shape(node), node.dtype), arrays)
        finally:
            if is_intact := self._arena.owner is call:
                self._arena.owner = owner
        if not is_intact:
            raise UsageError(f"{call.name} ran a compiled program that shares its memory with the calling program.")
        self._write(node, result)

    def _error_of(self, check: Check, culprit: int) -> Exception:
        with shown_as(self.sizes.of):
            return check.make_error(culprit)

    def _written_before(self, call: HostLaunch) -> list[Node]:
        """Return the state that a run has written if it stops at a host call."""
        if call.stage == CHECKS:
            return []
        # State is overwritten only after all its readers have run, so the last launch that takes it is its writer.
        rest = itertools.dropwhile(lambda launch: launch is not call, self.schedule.launches)
        unwritten = {node for launch in rest if launch.stage == call.stage for node in launch.arguments}
        return [node for node in self.schedule.graph.phases[call.stage - FIRST_PHASE].writes if node not in unwritten]

    @abstractmethod
    def run(self, phase: int) -> list[Storage]:
        """Run one phase, and return its outputs in memory of their own. A failed check raises before any write."""

    @abstractmethod
    def time_launches(self) -> list[float]:
        """Run the checks and the first phase, and return each launch's seconds. Writes to state are not recorded."""

    def restore(self, storage: Storage, array: Array) -> None:
        """Undo what `time_launches` wrote to a storage, given its earlier contents."""
        storage.array[...] = array
