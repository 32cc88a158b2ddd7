"""The CPU's form of a schedule: machine code, and a table of commands whose arguments can point anywhere."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from gradkiln._dtypes import Array
from gradkiln.backends.cpu.backend import CpuBackend
from gradkiln.backends.cpu.commands import Command
from gradkiln.compiler.passes.stages import CHECKS, FIRST_PHASE
from gradkiln.compiler.schedule import HostLaunch, Launch, MemoryBlock, Schedule
from gradkiln.graph.node import Node
from gradkiln.sizes.dims import typical

# A command is four 64-bit words: its kind, two operands, and the address of its arguments.
COMMAND_BYTES = 32


@dataclass(eq=False)
class _Row:
    stage: int
    words: tuple[int, ...]
    arguments: list[Node]
    shifts: dict[Node, int] = field(default_factory=dict)
    host_call: HostLaunch | None = None


class CommandTable:
    """`ranges` maps each stage to the address and count of its commands. The first phase includes the checks.

    `pieces` cuts those ranges at the host calls. A piece is an address, a count, and the call that follows, if any.
    """

    def __init__(self, schedule: Schedule, backend: CpuBackend) -> None:
        self._code = backend.load([launch.source for launch in schedule.kernel_launches])
        kernels = (function.address for function in self._code)
        rows: list[_Row] = []
        open_loops = []
        for x in schedule.commands:
            if isinstance(x, HostLaunch):
                rows.append(_Row(x.stage, (Command.HOST, 0, 0), x.arguments, host_call=x))
            elif isinstance(x, Launch):
                rows.append(_Row(x.stage, (Command.LAUNCH, next(kernels), typical(x.tasks)), x.arguments, x.shifts))
            elif not x.ends:
                open_loops.append(len(rows))
                rows.append(_Row(x.stage, (), x.arguments))
            else:
                start, direction = open_loops.pop(), -1 if x.reverse else 1
                rows[start].words = Command.ENTER, len(rows) - start, direction
                rows.append(_Row(x.stage, (Command.REPEAT, start - len(rows), direction), x.arguments))
        launches = [row for row in rows if row.words[0] == Command.LAUNCH]
        # A GUARD stops the run if its check failed. The sort is stable, so it follows the kernels of the checks.
        rows += [_Row(CHECKS, (Command.GUARD, 0, 0), [check.failed]) for check in schedule.graph.checks]
        rows.sort(key=lambda row: row.stage)

        arguments = np.zeros(sum(len(row.arguments) for row in rows), np.int64)
        self._arguments = arguments.data  # A memoryview stores single numbers faster than an array does.
        # For each node, this lists the words that hold its address, and the byte offset that each adds.
        self._slots: dict[Node, list[tuple[int, int]]] = {}
        self._commands, slot = np.zeros((len(rows), 4), np.int64), 0
        for command, row in zip(self._commands, rows, strict=True):
            command[:] = *row.words, arguments.ctypes.data + slot * arguments.itemsize
            for node in row.arguments:
                self._slots.setdefault(node, []).append((slot, row.shifts.get(node, 0)))
                slot += 1

        self._saved: tuple[MemoryBlock | None, Array] = None, arguments
        numbers = {row: number for number, row in enumerate(rows)}
        self._launch_rows = np.array([numbers[row] for row in launches], np.int64)

        stages = [FIRST_PHASE if row.stage == CHECKS else row.stage for row in rows]
        self.ranges = {
            stage: (self._commands.ctypes.data + sum(x < stage for x in stages) * COMMAND_BYTES, stages.count(stage))
            for stage in range(FIRST_PHASE + len(schedule.graph.phases))
        }
        addresses = itertools.count(self._commands.ctypes.data, COMMAND_BYTES)
        self.host_calls = {address: x.host_call for address, x in zip(addresses, rows, strict=False) if x.host_call}
        self.pieces = {stage: list(self._cut(*self.ranges[stage])) for stage in self.ranges}

    def _cut(self, start: int, count: int) -> Iterator[tuple[int, int, HostLaunch | None]]:
        end = start + count * COMMAND_BYTES
        for address, call in self.host_calls.items():
            if start <= address < end:
                yield start, (address - start) // COMMAND_BYTES, call
                start = address + COMMAND_BYTES
        yield start, (end - start) // COMMAND_BYTES, None

    def rows(self, stage: int) -> list[list[int]]:
        first, count = self.ranges[stage]
        return self._commands[(first - self._commands.ctypes.data) // COMMAND_BYTES :][:count].tolist()

    def uses(self, node: Node) -> bool:
        return node in self._slots

    def set_address(self, node: Node, address: int) -> None:
        for slot, shift in self._slots.get(node, ()):
            self._arguments[slot] = address + shift

    def set_saved_address(self, block: MemoryBlock, address: int) -> None:
        """Set the words of all saved values in one operation, since they move together in every run."""
        if self._saved[0] is not block:
            words = [(at, start + shift) for x, start in block.offsets.items() for at, shift in self._slots.get(x, ())]
            self._saved = block, np.array(words, np.int64).reshape(-1, 2).T.copy()
        slots, offsets = self._saved[1]
        np.asarray(self._arguments)[slots] = offsets + address

    def set_tasks(self, tasks: Array) -> None:
        """Set the task count of each kernel launch, in the schedule's order."""
        self._commands[self._launch_rows, 2] = tasks
