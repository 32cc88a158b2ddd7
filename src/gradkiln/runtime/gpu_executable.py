"""The `Executable` of a GPU: launches are recorded once, with loops unrolled, and then patched and replayed."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln._errors import UsageError
from gradkiln.backends.gpu.allocator import Allocation
from gradkiln.backends.gpu.backend import Address, CommandBuffer, GpuBackend, GpuKernel, GpuLaunch
from gradkiln.compiler.passes.stages import CHECKS, DERIVED, FIRST_PHASE
from gradkiln.compiler.schedule import SIZE_TABLE, HostLaunch, Jump, MemoryBlock, Schedule
from gradkiln.graph.node import Node
from gradkiln.kernels.gpu.device_limits import next_power_of_two
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.executable import POISON, Executable, Feed
from gradkiln.runtime.gpu_kernel_limits import load_widened
from gradkiln.runtime.gpu_scalars import ScalarBlock
from gradkiln.runtime.gpu_segments import CallSite, Segment, Segmenter, require_few_launches
from gradkiln.runtime.gpu_size_table import GpuSizeTable
from gradkiln.runtime.run_sizes import RunSizes
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import Storage, bytes_of, view_of
from gradkiln.sizes.dims import is_dynamic, lower_bound

_MAX_TASKS = 2**31 - 1  # CUDA's grids end here, and kernels hold their task's number in 32 bits.


@dataclass
class _Recording:
    """A segment's command buffer, with what is recorded in it of the things that can change between runs."""

    commands: CommandBuffer
    addresses: dict[Node, Address]
    # The place of each launch in `RunSizes.tasks`, and the sizes that its task count is for.
    places: Array
    sizes: RunSizes


def split_block(block: MemoryBlock, max_bytes: int) -> tuple[list[int], dict[Node, tuple[int, int]]]:
    """Split a block into pieces that a device can allocate. Return their sizes, and each node's piece and offset.

    Nodes at the same offset stay in one piece, since one may be written over the other in place.
    """
    ends: dict[int, int] = {}
    for node, offset in block.offsets.items():
        # The headroom of a run-time size must not make an array too large for the device.
        nbytes = min(block.nbytes_of(node), max_bytes) if is_dynamic(node.size) else node.nbytes
        ends[offset] = max(ends.get(offset, 0), offset + nbytes)
    starts, sizes, locations = [0], [0], {}
    for offset in sorted(ends):
        if ends[offset] - starts[-1] > max_bytes and sizes[-1]:
            starts.append(offset)
            sizes.append(0)
        sizes[-1] = max(sizes[-1], ends[offset] - starts[-1])
        locations[offset] = len(starts) - 1, offset - starts[-1]
    return sizes, {node: locations[offset] for node, offset in block.offsets.items()}


class GpuExecutable(Executable[Allocation]):
    """Inputs and outputs are copied. New task counts and moved state are patched; a `bind` records everything again."""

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
        self._places = {number: place for place, number in enumerate(numbers)}
        self._split_saved = schedule.saved, *split_block(schedule.saved, self._gpu.description.largest_buffer)
        self._saved_locations = self._split_saved[2]
        self._segmenter = Segmenter(schedule, self.planned_nodes)
        # These are the segments of each stage at the current sizes, as far as they have been needed.
        self._segments: dict[int, list[Segment]] = {}
        self._recordings: dict[Segment, _Recording] = {}
        counts = [x.max_steps for x in schedule.commands if isinstance(x, Jump)]
        self._varying_counts = list(dict.fromkeys(filter(is_dynamic, counts)))
        self._step_table: Address | None = None
        self._steps_in_table = 0
        self._reserve_steps(max(map(lower_bound, counts), default=0))
        self._size_table = GpuSizeTable(self._gpu, schedule) if schedule.numbers else None
        if self._size_table:
            self._bindings[SIZE_TABLE] = self._size_table.allocation, 0
        self._widened: set[int] = set()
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
        self._gpu.require_one_piece(int(sizes.needs.max(initial=0)))
        if (tasks := sizes.tasks.max(initial=0)) > _MAX_TASKS:
            raise UsageError(
                f"a kernel on a GPU can have at most {_MAX_TASKS:,} work groups, but these shapes need {tasks:,}.\n"
                "Use a smaller batch."
            )
        if self._varying_counts:
            require_few_launches(self.schedule.commands, sizes)
            self._reserve_steps(next_power_of_two(max(map(sizes.of, self._varying_counts))))
            self._segments.clear()
            if self._segmenter.is_full:
                self._recordings.clear()
                self._segmenter = Segmenter(self.schedule, self.planned_nodes)
        if self._size_table:
            self._widen(sorted(self._size_table.wide_launches(sizes.table) - self._widened))
            self._size_table.upload(sizes.table)

    def _reserve_steps(self, count: int) -> None:
        """Make the table of steps this long. A loop's step is read from there, so that no kernel has to count."""
        if count > self._steps_in_table:
            self._recordings.clear()
            self._step_table, self._steps_in_table = Storage.wrap(np.arange(count, dtype=int64)).on(self._gpu), count

    def _widen(self, numbers: Sequence[int]) -> None:
        """Give these launches kernels with 64-bit indices. Those give the same results, so they stay for all sizes."""
        if numbers:
            launches = self.schedule.launches
            self._recordings.clear()
            self._kernels.update(zip(numbers, load_widened(self._gpu, [launches[n] for n in numbers]), strict=True))
            self._widened.update(numbers)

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

    def _split(self, saved: MemoryBlock) -> tuple[list[int], dict[Node, tuple[int, int]]]:
        """Return `split_block` of a block of saved values. The latest is kept, since few runs change it."""
        if self._split_saved[0] is not saved:
            self._split_saved = saved, *split_block(saved, self._gpu.description.largest_buffer)
        return self._split_saved[1:]

    def _bind_saved(self, buffers: Sequence[Allocation]) -> None:
        super()._bind_saved(buffers)
        self._saved_locations = self._split(self._saved_block)[1]

    def _allocate_saved(self, holder: SavedValues) -> list[Allocation]:
        pieces = [self._arena.lend_on(self._gpu, nbytes, holder) for nbytes in self._split(holder.block)[0]]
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
        target, nbytes = self._address(node), self.sizes.nbytes(node)
        if isinstance(value, Storage):
            if value.dtype == node.dtype and value.order == node.order:
                self._gpu.copy(target, value.on(self._gpu), nbytes)
                return
            value = value.array
        is_row_major = isinstance(value, np.ndarray) and value.dtype == node.dtype and value.flags.c_contiguous
        if not is_row_major or node.order is not None:
            given, value = value, view_of(np.empty(nbytes, np.uint8), 0, self.sizes.shape(node), node.dtype, node.order)
            value[...] = given
        assert isinstance(value, np.ndarray)
        self._gpu.upload(target, bytes_of(value))

    def _on_host(self, node: Node, owner: Node) -> Array:
        if owner in self._bindings or owner in self._saved_locations:
            self._gpu.download(memory := np.empty(self.sizes.nbytes(node), np.uint8), self._address(owner))
        else:
            memory = bytes_of(self._states[owner].array)
        return view_of(memory, 0, self.sizes.shape(node), node.dtype, node.order)

    def _segments_of(self, stage: int) -> list[Segment]:
        if stage not in self._segments:
            self._segments[stage] = self._segmenter.segments(stage, self.sizes)
        return self._segments[stage]

    def _recording(self, segment: Segment) -> CommandBuffer:
        """Return a segment's commands for the current sizes, with its state uploaded and its launches patched."""
        sites, users, sizes = segment.sites, segment.users, self.sizes
        states = {
            x: self._address(x) if x in self._saved_locations else self._states[x].on(self._gpu, read=x in self._read)
            for x in users
            if x not in self._bindings
        }

        def call(site: CallSite) -> GpuLaunch:
            addresses = []
            for node in site.launch.arguments:
                if node in site.steps:
                    assert self._step_table is not None
                    addresses.append(Address(self._step_table.allocation, site.steps[node] * int64.itemsize))
                else:
                    allocation, offset = states.get(node) or self._bindings[node]
                    addresses.append(Address(allocation, offset + site.launch.shifts.get(node, 0)))
            return GpuLaunch(self._kernels[site.number], sizes.of(site.launch.tasks), site.launch.threads, addresses)

        # A recording is kept only while it is whole, so that an interrupt cannot leave one that is half patched.
        if (recording := self._recordings.pop(segment, None)) is None:
            places = np.array([self._places[site.number] for site in sites], int64)
            recording = _Recording(self._gpu.record(list(map(call, sites))), states, places, sizes)
        if (recorded := recording.addresses) != states:
            for number in {n for node in states if recorded.get(node) != states[node] for n in users[node]}:
                recording.commands.change(number, call(sites[number]))
            recording.addresses = states
        if recording.sizes is not sizes:
            tasks = sizes.tasks[recording.places]
            if (changed := np.flatnonzero(tasks != recording.sizes.tasks[recording.places])).size:
                recording.commands.set_tasks(dict(zip(changed.tolist(), tasks[changed].tolist(), strict=True)))
            recording.sizes = sizes
        self._recordings[segment] = recording
        return recording.commands

    def _replay(self, stage: int) -> None:
        """Run a stage that writes no state."""
        for segment in self._segments_of(stage):
            self._recording(segment).replay()
            if segment.host_call:
                self._call_host(segment.host_call)

    def run(self, phase: int) -> list[Storage]:
        results, segments = self.schedule.graph.phases[phase], self._segments_of(FIRST_PHASE + phase)
        # Uploads can fail, so all of them come before the first write. The GPU may still be busy with the last run,
        # whereas it is idle from the end of the checks until the next launch.
        recordings, call = list(map(self._recording, segments)), segments[0].host_call if segments else None
        if phase == 0 and self.schedule.graph.checks:
            self._replay(CHECKS)
            self._raise_failed_check()
        try:
            for segment, recording in zip(segments, recordings, strict=True):
                call = segment.host_call
                recording.replay()
                if call is not None:
                    self._call_host(call)
        finally:
            for node in results.writes if call is None else self._written_before(call):
                if node.size:
                    self._states[node].written_on(self._gpu)
        return list(map(self._output, results.outputs))

    def _output(self, node: Node) -> Storage:
        storage = Storage(self.sizes.shape(node), node.dtype, gpu=self._device)
        if node.size:
            self._gpu.copy(storage.on(self._gpu, read=False), Address(*self._bindings[node]), storage.nbytes)
            storage.written_on(self._gpu)
        return storage

    def _raise_failed_check(self) -> None:
        """Wait for the checks on the host, so that nothing that writes state is queued unless they pass."""
        self._check_results.download()
        found = self._check_results.on_host
        for check in self.schedule.graph.checks:
            if found[check.failed]:
                raise self._error_of(check, int(found[check.culprit]))

    def time_launches(self) -> list[float]:
        times = {n: 0.0 for n, launch in enumerate(self.schedule.launches) if launch.stage in (CHECKS, FIRST_PHASE)}
        for stage in (CHECKS, FIRST_PHASE):
            for segment in self._segments_of(stage):
                for site, seconds in zip(segment.sites, self._recording(segment).timed(), strict=True):
                    times[site.number] += seconds
                if segment.host_call:  # The device's clock does not see this call, which is timed with its transfers.
                    start = time.perf_counter()
                    self._call_host(segment.host_call)
                    times[segment.host_call_number] = time.perf_counter() - start
            if stage == CHECKS:
                self._raise_failed_check()
        return list(times.values())

    def restore(self, storage: Storage, array: Array) -> None:
        if array.size:  # Only the GPU's copy has changed.
            self._gpu.upload(storage.on(self._gpu), bytes_of(array))
