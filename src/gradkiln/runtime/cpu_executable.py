"""The `Executable` of the CPU: a table of commands that one native call runs."""

import ctypes
import time
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gradkiln._dtypes import Array
from gradkiln.backends.cpu.backend import CpuBackend
from gradkiln.backends.cpu.commands import Command
from gradkiln.compiler.passes.stages import DERIVED, FIRST_PHASE
from gradkiln.compiler.schedule import SIZE_TABLE, Schedule
from gradkiln.graph.node import Node
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.command_table import COMMAND_BYTES, CommandTable
from gradkiln.runtime.executable import POISON, Executable, Feed
from gradkiln.runtime.run_sizes import RunSizes
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import HostChanges, Storage, bytes_of, view_of
from gradkiln.sizes.dims import is_dynamic

# Copying a smaller input or output is quicker than checking whether it can be used in place.
_MIN_ZERO_COPY_BYTES = 1 << 16
_PAGE = 4096


def whole_pages(nbytes: int) -> int:
    return -(-nbytes // _PAGE) * _PAGE


def scratch_bytes(schedule: Schedule, backend: CpuBackend) -> int:
    """Return the scratch bytes of all workers. Each gets whole pages, as a prefetcher stops at the end of a page."""
    return whole_pages(schedule.scratch_bytes) * backend.workers


def _address(array: Array) -> int:
    """Return `array.ctypes.data`. The buffer protocol takes a third of the time, which matters in small calls."""
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(array.data)) if array.flags.carray else array.ctypes.data
    except (TypeError, ValueError):  # The protocol rejects empty arrays and bfloat16.
        return array.ctypes.data


class CpuExecutable(Executable[Array]):
    """Binds large inputs to the caller's arrays, and large outputs to the arrays that it returns."""

    def __init__(
        self,
        schedule: Schedule,
        backend: CpuBackend,
        inputs: Sequence[Node],
        states: Mapping[Node, Storage],
        arenas: tuple[Arena, Arena],
    ) -> None:
        self._backend, self._table = backend, CommandTable(schedule, backend)
        self._scratch_address = self._scratch_stride = 0
        self._gpu_writes = HostChanges.latest
        # The part of the arena in use, and views of the inputs and outputs that are stored there.
        self._memory: Array | None = None
        self._views: dict[Node, Array] = {}

        first, *later = schedule.graph.phases
        # A program with several phases copies everything, since the caller could change an array between them. If it
        # saves, later phases read only the saved values, and no output is among those.
        arrays = () if later and not schedule.graph.saves else (*inputs, *first.outputs)
        large = {x for x in arrays if x.typical_nbytes >= _MIN_ZERO_COPY_BYTES and not x.order}
        large.difference_update(schedule.saved.offsets)
        self._zero_copy_inputs = large.intersection(inputs)
        # This maps each zero-copy output to the nodes that share its buffer, since they are overwritten in place.
        self._zero_copy_outputs: dict[Node, list[Node]] = {}
        for node in filter(large.__contains__, first.outputs):
            owner = schedule.overwrites.get(node, node)
            self._zero_copy_outputs[node] = [owner, *(x for x, base in schedule.overwrites.items() if base is owner)]
        self._output_sizes = [node.nbytes for node in self._zero_copy_outputs]
        self._bound_per_call = self._zero_copy_inputs.union(*self._zero_copy_outputs.values())
        self._size_table = np.array([0 if is_dynamic(x) else x for x in schedule.numbers], np.int64)
        super().__init__(schedule, inputs, states, arenas)
        self.bind(SIZE_TABLE, self._size_table)

    def bind(self, node: Node, buffer: Array, offset: int = 0) -> None:
        self._bindings[node] = buffer, offset
        self._table.set_address(node, _address(buffer) + offset)

    def bind_states(self, states: Mapping[Node, Storage]) -> None:
        self._states.update(states)
        for node, storage in states.items():
            if self._table.uses(node):
                self.bind(node, storage.array)
        if self._zero_copy_inputs:  # An input that overlaps written state must be copied, so note those address ranges.
            written = [self._states[x].memory for x in self.schedule.graph.phases[0].writes if x in self._states]
            self._written_starts = np.array([array.ctypes.data for array in written], np.int64)
            self._written_ends = self._written_starts + np.array([array.nbytes for array in written], np.int64)

    def _fetch_from_gpus(self) -> None:
        if self._gpu_writes is not HostChanges.latest:
            self._gpu_writes = HostChanges.latest
            self.bind_states(self._states)  # Reading `Storage.array` downloads whatever a GPU has written.

    def release_arenas(self) -> None:
        super().release_arenas()
        self._memory, self._views = None, {}

    def _set_sizes(self, sizes: RunSizes) -> None:
        self._size_table[:] = sizes.table
        self._table.set_tasks(sizes.tasks)
        self._output_sizes = list(map(sizes.nbytes, self._zero_copy_outputs))
        if self._uses_arenas:
            self._make_views(sizes)

    def _reserve(self, scratch_offset: int) -> Array:
        """Return the arena's memory, with room for the workers' scratch from `scratch_offset` on."""
        self._scratch_stride = whole_pages(self.schedule.scratch_bytes)
        nbytes = scratch_offset + self._scratch_stride * self._backend.workers
        memory = self._arena.reserve(nbytes, self)
        self._memory, self._scratch_address = memory[:nbytes], memory.ctypes.data + scratch_offset
        return memory

    def _bind_arenas(self) -> None:
        schedule = self.schedule
        # Reserving can call `release_arenas`, so nothing is bound until both arenas are reserved.
        derived = self._derived_arena.reserve(schedule.derived.nbytes, self)
        memory = self._reserve(whole_pages(schedule.arena.nbytes))
        for buffer, block in ((memory, schedule.arena), (derived, schedule.derived)):
            for node, offset in block.offsets.items():
                self.bind(node, buffer, offset)
        self._make_views(self.sizes)

    def _make_views(self, sizes: RunSizes) -> None:
        memory, offsets, graph = self._memory, self.schedule.arena.offsets, self.schedule.graph
        assert memory is not None
        outputs = [node for phase in graph.phases for node in phase.outputs]
        self._views = {
            node: view_of(memory, offsets[node] if node.size else 0, sizes.shape(node), node.dtype, node.order)
            for node in (*filter(offsets.__contains__, self._inputs), *outputs, *graph.check_roots)
        }

    def _bind_workspace(self, workspace: Storage) -> None:
        if self._memory is None:
            self._reserve(0)
        self._bind_blocks(workspace.array, -_address(workspace.array) % CACHE_LINE)

    def _allocate_saved(self, holder: SavedValues) -> list[Array]:
        block = self._arena.lend(holder.block.nbytes)
        if self._poisoned:
            block.fill(POISON)
        return [block]

    def _bind_saved(self, buffers: Sequence[Array]) -> None:
        super()._bind_saved(buffers)
        if buffers:
            self._table.set_saved_address(self._saved_block, _address(buffers[0]))

    def _poison(self) -> None:
        assert self._memory is not None
        self._memory.fill(POISON)

    def _derive(self) -> None:
        if self.schedule.derived.offsets:
            self._fetch_from_gpus()
            for node, constant in self._constants:
                view_of(*self._bindings[node], node.shape, node.dtype)[...] = constant.array
            self._run_commands(*self._table.ranges[DERIVED])

    def _feed(self, values: Sequence[Feed]) -> None:
        for node, value in zip(self._inputs, values, strict=True):
            if (view := self._views.get(node)) is not None:
                array = value.array if isinstance(value, Storage) else value
                if node in self._zero_copy_inputs:
                    self._bind_input(node, np.asarray(array), view)
                else:
                    view[...] = array
            elif node in self.schedule.saved.offsets:
                self._on_host(node, node)[...] = value.array if isinstance(value, Storage) else value
        if self._zero_copy_outputs:
            arena, sizes = self._arena, self._output_sizes
            blocks = list(map(arena.lend, sizes)) if self.schedule.graph.saves else arena.buffer_pool.take(sizes)
            for aliases, block in zip(self._zero_copy_outputs.values(), blocks, strict=True):
                if self._poisoned:
                    block.fill(POISON)
                for node in aliases:
                    self.bind(node, block)

    def _bind_input(self, node: Node, array: Array, view: Array) -> None:
        """Bind the caller's array, or else copy it to `view` if it has another layout or overlaps written state."""
        has_layout = array.flags.c_contiguous and (array.dtype, array.shape) == (node.dtype, view.shape)
        usable = has_layout and array.flags.aligned
        if usable and self._written_starts.size:
            start = _address(array)
            usable = not ((self._written_starts < start + array.nbytes) & (self._written_ends > start)).any()
        if not usable:
            view[...] = array
        self.bind(node, array if usable else view)

    def _on_host(self, node: Node, owner: Node) -> Array:
        saved = self._saved_block.offsets
        buffer, offset = (self._saved[0], saved[owner]) if owner in saved else self._bindings[owner]
        return view_of(bytes_of(buffer), offset, self.sizes.shape(node), node.dtype, node.order)

    def _write(self, node: Node, value: Array) -> None:
        self._on_host(node, node)[...] = value

    def _run_commands(self, address: int, count: int) -> bool:
        assert self._memory is not None
        return self._backend.run(address, count, self._scratch_address, self._scratch_stride)

    def run(self, phase: int) -> list[Storage]:
        self._fetch_from_gpus()
        results, completed, call = self.schedule.graph.phases[phase], True, None
        try:
            for address, count, call in self._table.pieces[FIRST_PHASE + phase]:
                completed = self._run_commands(address, count)
                if not completed:
                    self._raise_failed_check()
                if call is not None:
                    self._call_host(call)
            return [Storage.wrap(self._output(node)) for node in results.outputs]
        finally:
            # KeyboardInterrupt is raised only after the native call returns, so the writes have happened even then.
            written = results.writes if call is None else self._written_before(call)
            for node in written if completed else ():
                self._states[node].version += 1
            if self._bound_per_call:
                self.unbind(self._bound_per_call)

    def _output(self, node: Node) -> Array:
        if node in self._zero_copy_outputs:
            return np.ndarray(self.sizes.shape(node), node.dtype, self._bindings[node][0])
        return self._views[node].copy()

    def _raise_failed_check(self) -> None:
        for check in self.schedule.graph.checks:
            if self._views[check.failed]:
                raise self._error_of(check, int(self._views[check.culprit]))

    def time_launches(self) -> list[float]:
        self._fetch_from_gpus()
        (first, count), rows = self._table.ranges[FIRST_PHASE], self._table.rows(FIRST_PHASE)
        times = {number: 0.0 for number, row in enumerate(rows) if row[0] in (Command.LAUNCH, Command.HOST)}
        try:
            for number in _in_running_order(rows, 0, count):
                address = first + number * COMMAND_BYTES
                call, start = self._table.host_calls.get(address), time.perf_counter()
                if call is not None:
                    self._call_host(call)
                elif not self._run_commands(address, 1):
                    self._raise_failed_check()
                if number in times:
                    times[number] += time.perf_counter() - start
        finally:
            self.unbind(self._bound_per_call)
        return list(times.values())


def _in_running_order(rows: Sequence[Sequence[int]], number: int, stop: int) -> Iterator[int]:
    """Yield the numbers of the commands that the native runner would run, and set each loop's step as it does."""
    while number < stop:
        kind, distance, direction, arguments = rows[number]
        if kind == Command.ENTER:
            step, steps = (ctypes.c_int64.from_address(x) for x in (ctypes.c_int64 * 2).from_address(arguments))
            for step.value in range(steps.value)[::direction]:  # Kernels read the step from that memory.
                yield from _in_running_order(rows, number + 1, number + distance)
            number += distance
        else:
            yield number
        number += 1
