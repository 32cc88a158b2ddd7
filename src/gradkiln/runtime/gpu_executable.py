"""The `Executable` of a GPU: each stage's launches are recorded once, with loops unrolled, and then replayed."""

import itertools
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln.backends.gpu.allocator import Allocation
from gradkiln.backends.gpu.backend import Address, CommandBuffer, GpuBackend, GpuKernel, GpuLaunch
from gradkiln.compiler.passes.stages import CHECKS, DERIVED, FIRST_PHASE
from gradkiln.compiler.schedule import HostLaunch, Jump, Launch, MemoryBlock, Schedule
from gradkiln.graph.node import Node
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.executable import POISON, Executable, Feed
from gradkiln.runtime.gpu_scalars import ScalarBlock
from gradkiln.runtime.run_sizes import RunSizes
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import Storage, bytes_of, view_of


@dataclass
class _CallSite:
    """One execution of launch `number`. `steps` maps the counter of each enclosing loop to its value."""

    number: int
    launch: Launch
    steps: dict[Node, int]


@dataclass(eq=False)
class _Piece:
    """The kernel launches of a stage up to its next host call, or else up to its end. They are recorded together."""

    sites: list[_CallSite] = field(default_factory=list)
    # For each state and saved value, this lists the indices in `sites` of those that take it.
    users: dict[Node, list[int]] = field(default_factory=dict)
    host_call: HostLaunch | None = None
    host_call_number: int = -1


def _unroll(commands: Iterator[Launch | Jump], numbers: Iterator[int]) -> list[_CallSite]:
    """Return the call sites of the commands up to the end of the enclosing loop."""
    sites = []
    for command in commands:
        if isinstance(command, Launch):
            sites.append(_CallSite(next(numbers), command, {}))
        elif command.ends:
            break
        else:
            step, body = command.arguments[0], _unroll(commands, numbers)
            for value in range(command.max_steps)[:: -1 if command.reverse else 1]:
                sites += [_CallSite(x.number, x.launch, {**x.steps, step: value}) for x in body]
    return sites


def split_block(block: MemoryBlock, max_bytes: int) -> tuple[list[int], dict[Node, tuple[int, int]]]:
    """Split a block into pieces that a device can allocate. Return their sizes, and each node's piece and offset.

    Nodes at the same offset stay in one piece, since one may be written over the other in place.
    """
    ends: dict[int, int] = {}
    for node, offset in block.offsets.items():
        ends[offset] = max(ends.get(offset, 0), offset + node.nbytes)
    starts, sizes, locations = [0], [0], {}
    for offset in sorted(ends):
        if ends[offset] - starts[-1] > max_bytes and sizes[-1]:
            starts.append(offset)
            sizes.append(0)
        sizes[-1] = max(sizes[-1], ends[offset] - starts[-1])
        locations[offset] = len(starts) - 1, offset - starts[-1]
    return sizes, {node: locations[offset] for node, offset in block.offsets.items()}


class GpuExecutable(Executable[Allocation]):
    """Inputs and outputs are copied. Launches whose state has moved are patched; a `bind` records them all again."""

    def __init__(
        self,
        schedule: Schedule,
        kernels: Sequence[GpuKernel],
        device: Device,
        inputs: Sequence[Node],
        states: Mapping[Node, Storage],
        arenas: tuple[Arena, Arena],
    ) -> None:
        super().__init__(schedule, inputs, states, arenas)
        assert isinstance(device._backend, GpuBackend)
        self._device, self._gpu = device, device._backend
        numbers = [number for number, launch in enumerate(schedule.launches) if not isinstance(launch, HostLaunch)]
        self._kernels, self._read = dict(zip(numbers, kernels, strict=True)), set(schedule.read)
        self._saved_sizes, self._saved_locations = split_block(schedule.saved, self._gpu.description.largest_buffer)
        self._pieces: dict[int, list[_Piece]] = defaultdict(lambda: [_Piece()])
        for site in _unroll(iter(schedule.commands), itertools.count()):
            piece = self._pieces[site.launch.stage][-1]
            if isinstance(site.launch, HostLaunch):
                piece.host_call, piece.host_call_number = site.launch, site.number
                self._pieces[site.launch.stage].append(_Piece())
                continue
            for node in site.launch.arguments:
                if node not in self.planned_nodes:
                    piece.users.setdefault(node, []).append(len(piece.sites))
            piece.sites.append(site)
        # This maps each piece to its recording, and to the addresses of state and saved values that are recorded in it.
        self._recordings: dict[_Piece, tuple[CommandBuffer, dict[Node, Address]]] = {}
        # A loop's step is read from a table of all steps, so that no kernel has to count.
        steps = np.arange(max((x.max_steps for x in schedule.commands if isinstance(x, Jump)), default=0), dtype=int64)
        self._step_table = Storage.wrap(steps).on(self._gpu) if steps.size else None
        self._scalar_inputs = ScalarBlock(self._gpu, (x for x in inputs if x.size == 1 and x in self.planned_nodes))
        self._check_results = ScalarBlock(self._gpu, schedule.graph.check_roots)
        blocks = self._scalar_inputs, self._check_results
        self._scalar_bindings = dict(pair for block in blocks for pair in block.bindings(schedule.overwrites))

    def bind(self, node: Node, buffer: Allocation, offset: int = 0) -> None:
        buffer, offset = self._scalar_bindings.get(node, (buffer, offset))
        if self._bindings.get(node) != (buffer, offset):
            self._recordings.clear()
            self._bindings[node] = buffer, offset

    def release_arenas(self) -> None:
        super().release_arenas()
        self._recordings.clear()

    def _set_sizes(self, sizes: RunSizes) -> None:
        raise NotImplementedError

    def _bind_arenas(self) -> None:
        bindings: dict[Node, tuple[Allocation, int]] = {}
        for arena, block in ((self._arena, self.schedule.arena), (self._derived_arena, self.schedule.derived)):
            sizes, locations = split_block(block, self._gpu.description.largest_buffer)
            pieces = arena.reserve_on(self._gpu, sizes, self)
            bindings |= {node: (pieces[piece], offset) for node, (piece, offset) in locations.items()}
        # Reserving can call `release_arenas`, so nothing is bound until both arenas are reserved.
        for node, (buffer, offset) in bindings.items():
            self.bind(node, buffer, offset)

    def _bind_workspace(self, workspace: Storage) -> None:
        allocation, start = workspace.on(self._gpu)
        assert isinstance(allocation, Allocation)
        self._bind_blocks(allocation, start + -start % CACHE_LINE)

    def _allocate_saved(self, holder: SavedValues) -> list[Allocation]:
        pieces = [self._arena.lend_on(self._gpu, nbytes, holder) for nbytes in self._saved_sizes]
        for piece in pieces if self._poisoned else ():
            self._gpu.fill(Address(piece), POISON, piece.nbytes)
        return pieces

    def _address(self, node: Node) -> Address:
        """Return the address of a node that is saved or bound."""
        if node in self._saved_locations:
            piece, offset = self._saved_locations[node]
            return Address(self._saved[piece], offset)
        return Address(*self._bindings[node])

    def _poison(self) -> None:
        for piece in self._arena.reserve_on(self._gpu, [], self):
            self._gpu.fill(Address(piece), POISON, piece.nbytes)

    def _derive(self) -> None:
        for node, constant in self._constants:
            self._write(node, constant.array)
        self._replay(DERIVED)

    def _feed(self, values: Sequence[Feed]) -> None:
        scalars, others = self._scalar_inputs.on_host, []
        for node, value in zip(self._inputs, values, strict=True):
            if node in scalars and not isinstance(value, Storage):
                scalars[node][...] = value
            elif node in self.planned_nodes or node in self._saved_locations:
                others.append((node, value))
        self._scalar_inputs.upload()
        for node, value in others:
            self._write(node, value)

    def _write(self, node: Node, value: Feed) -> None:
        if not node.size:
            return
        target = self._address(node)
        if isinstance(value, Storage):
            if value.dtype == node.dtype and value.order == node.order:
                self._gpu.copy(target, value.on(self._gpu), node.nbytes)
                return
            value = value.array
        is_row_major = isinstance(value, np.ndarray) and value.dtype == node.dtype and value.flags.c_contiguous
        if not is_row_major or node.order is not None:
            given, value = value, view_of(np.empty(node.nbytes, np.uint8), 0, node.shape, node.dtype, node.order)
            value[...] = given
        assert isinstance(value, np.ndarray)
        self._gpu.upload(target, bytes_of(value))

    def _on_host(self, node: Node, owner: Node) -> Array:
        if owner in self._bindings or owner in self._saved_locations:
            self._gpu.download(memory := np.empty(node.nbytes, np.uint8), self._address(owner))
        else:
            memory = bytes_of(self._states[owner].array)
        return view_of(memory, 0, node.shape, node.dtype, node.order)

    def _recording(self, piece: _Piece) -> CommandBuffer:
        """Return a piece's recording, with its state uploaded and its launches pointing at that state."""
        sites, users = piece.sites, piece.users
        states = {
            x: self._address(x) if x in self._saved_locations else self._states[x].on(self._gpu, read=x in self._read)
            for x in users
            if x not in self._bindings
        }

        def call(site: _CallSite) -> GpuLaunch:
            addresses = []
            for node in site.launch.arguments:
                if node in site.steps:
                    assert self._step_table is not None
                    addresses.append(Address(self._step_table.allocation, site.steps[node] * int64.itemsize))
                else:
                    allocation, offset = states.get(node) or self._bindings[node]
                    addresses.append(Address(allocation, offset + site.launch.shifts.get(node, 0)))
            return GpuLaunch(self._kernels[site.number], site.launch.tasks, site.launch.threads, addresses)

        if piece not in self._recordings:
            self._recordings[piece] = self._gpu.record(list(map(call, sites))), states
        recording, recorded = self._recordings[piece]
        if recorded != states:
            for number in {n for node in states if recorded.get(node) != states[node] for n in users[node]}:
                recording.change(number, call(sites[number]))
            self._recordings[piece] = recording, states
        return recording

    def _replay(self, stage: int) -> None:
        """Run a stage that writes no state."""
        for piece in self._pieces[stage]:
            self._recording(piece).replay()
            if piece.host_call:
                self._call_host(piece.host_call)

    def run(self, phase: int) -> list[Storage]:
        results, pieces = self.schedule.graph.phases[phase], self._pieces[FIRST_PHASE + phase]
        # Uploads can fail, so all of them come before the first write. The GPU may still be busy with the last run,
        # whereas it is idle from the end of the checks until the next launch.
        recordings, call = list(map(self._recording, pieces)), pieces[0].host_call
        if phase == 0 and self.schedule.graph.checks:
            self._replay(CHECKS)
            self._raise_failed_check()
        try:
            for piece, recording in zip(pieces, recordings, strict=True):
                call = piece.host_call
                recording.replay()
                if call is not None:
                    self._call_host(call)
        finally:
            for node in results.writes if call is None else self._written_before(call):
                if node.size:
                    self._states[node].written_on(self._gpu)
        return list(map(self._output, results.outputs))

    def _output(self, node: Node) -> Storage:
        storage = Storage(node.shape, node.dtype, gpu=self._device)
        if node.size:
            self._gpu.copy(storage.on(self._gpu, read=False), Address(*self._bindings[node]), node.nbytes)
            storage.written_on(self._gpu)
        return storage

    def _raise_failed_check(self) -> None:
        """Wait for the checks on the host, so that nothing that writes state is queued unless they pass."""
        self._check_results.download()
        found = self._check_results.on_host
        for check in self.schedule.graph.checks:
            if found[check.failed]:
                raise check.make_error(int(found[check.culprit]))

    def time_launches(self) -> list[float]:
        times = {n: 0.0 for n, launch in enumerate(self.schedule.launches) if launch.stage in (CHECKS, FIRST_PHASE)}
        for stage in (CHECKS, FIRST_PHASE):
            for piece in self._pieces[stage]:
                for site, seconds in zip(piece.sites, self._recording(piece).timed(), strict=True):
                    times[site.number] += seconds
                if piece.host_call:  # The device's clock does not see this call, which is timed with its transfers.
                    start = time.perf_counter()
                    self._call_host(piece.host_call)
                    times[piece.host_call_number] = time.perf_counter() - start
            if stage == CHECKS:
                self._raise_failed_check()
        return list(times.values())

    def restore(self, storage: Storage, array: Array) -> None:
        if array.size:  # Only the GPU's copy has changed.
            self._gpu.upload(storage.on(self._gpu), bytes_of(array))
