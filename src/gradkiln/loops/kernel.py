"""The statements and buffers of the kernel IR. `builder.py` creates them, and a backend renders them as source."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from gradkiln._dtypes import DType, int64
from gradkiln.loops.index import Atom, Index
from gradkiln.loops.values import Value


@dataclass(eq=False)
class Buffer:
    """Flat memory: an argument of the kernel, a part of its worker's scratch, a constant table, or its size table.

    A GPU has local memory, which the threads of a task share, in place of scratch. On a CPU, a buffer may stand for one
    of the arguments `choices`, which the kernel only reads: the one whose number among all arguments is `chosen`.
    """

    dtype: DType
    space: Literal["argument", "scratch", "local", "table", "sizes"]
    byte_offset: int = 0
    contents: tuple[int, ...] = ()
    choices: tuple[Buffer, ...] = ()
    chosen: Index | None = None


@dataclass(eq=False)
class Register:
    """A mutable variable."""

    dtype: DType
    lanes: int


@dataclass
class Load:
    result: Value
    buffer: Buffer
    offset: Index
    mask: Value | None


@dataclass
class Store:
    value: Value
    buffer: Buffer
    offset: Index
    mask: Value | None = None
    # Whether the store fills whole, aligned cache lines, and should write them to memory without fetching them first.
    non_temporal: bool = False


@dataclass
class Prefetch:
    """Fetches a cache line into the L2 cache. The address may be anything, since a prefetch never faults."""

    address: Value


@dataclass
class Read:
    result: Value
    register: Register


@dataclass
class Assign:
    register: Register
    value: Value


@dataclass
class For:
    variable: Atom
    start: Index
    stop: Index
    body: list[Statement]
    # The unroll factor on a GPU, or 0 to leave it to the GPU's compiler.
    unroll: int = 0


@dataclass
class If:
    """Runs `body` if the condition holds in any lane."""

    condition: Value
    body: list[Statement]


@dataclass
class Outlined:
    """Runs `body` as a separate function, with all machine registers. It shares no `Register` with its caller."""

    body: list[Statement]


@dataclass
class Barrier:
    """Makes each thread of a task wait for the others. It fences local memory, or all memory if `all_memory`."""

    all_memory: bool
    # Whether earlier loads must start before the barrier. Compilers otherwise delay them, to save registers.
    pins_loads: bool


Statement: TypeAlias = Load | Store | Prefetch | Read | Assign | For | If | Outlined | Barrier


@dataclass
class KernelIR:
    """`body` runs once for each value of `task` below `tasks`, in any order and on any thread.

    On a GPU a task is a work group, and `body` runs in it for each value of `thread` below `threads`.
    """

    arguments: list[Buffer] = field(default_factory=list)
    body: list[Statement] = field(default_factory=list)
    task: Atom | None = None
    tasks: int = 1
    scratch_bytes: int = 0
    thread: Atom | None = None
    threads: int = 1
    local_bytes: int = 0
    # The *size table* holds the run-time numbers that the code uses, in 8 bytes each, and the host fills it before a
    # run. If it has any, it is the kernel's last argument. Renderers add to it as they meet such numbers.
    size_table: Buffer = field(default_factory=lambda: Buffer(int64, "sizes"))
    numbers: list[float] = field(default_factory=list)

    def slot_of(self, number: float) -> int:
        """Return where the size table has a run-time number."""
        slot = next((slot for slot, known in enumerate(self.numbers) if known is number), len(self.numbers))
        self.numbers[slot : slot + 1] = [number]
        return slot
