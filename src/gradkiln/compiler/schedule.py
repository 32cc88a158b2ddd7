"""The compiler's result: the commands to run, in order, and the offset of each buffer."""

from dataclasses import dataclass, field

from gradkiln._dtypes import int64
from gradkiln.graph.graph import Graph, input_node
from gradkiln.graph.node import Node, Origin
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.tapes import Put
from gradkiln.ops.views import Copy

SIZE_TABLE = input_node((), int64)


@dataclass
class Launch:
    """A call of one kernel. `name` and the fields after it only describe the call, for plans and profiles."""

    source: str
    tasks: int
    threads: int
    scratch_bytes: int
    arguments: list[Node]
    # Maps each argument that is not passed from its start to the offset in bytes.
    shifts: dict[Node, int]
    stage: int
    name: str
    origin: Origin
    algorithm: str
    flops: int
    bytes_read: int
    bytes_written: int


@dataclass
class HostLaunch(Launch):
    """A call of the Python function that computes `node`. It has no source, and is never inside a loop."""

    node: Node


@dataclass
class Jump:
    """Begins or ends a loop of commands. The arguments are the loop's step and its trip count."""

    ends: bool
    reverse: bool
    max_steps: int
    arguments: list[Node]
    stage: int


@dataclass
class MemoryBlock:
    """Buffers at fixed offsets in one piece of memory."""

    offsets: dict[Node, int]
    nbytes: int
    # The bytes that are set aside for each buffer of run-time size.
    capacities: dict[Node, int] = field(default_factory=dict)

    def nbytes_of(self, node: Node) -> int:
        return self.capacities.get(node, node.nbytes)


@dataclass
class Schedule:
    """A compiled graph. Use its nodes only as names for memory: those read from the disk cache have no operands.

    If the graph has run-time sizes, so may any count here. The buffers of `arena` and `saved` then have no room,
    until a program places them for a capacity.
    """

    graph: Graph
    # The inputs and state that the kernels read.
    read: list[Node]
    commands: list[Launch | Jump]
    # The arena holds inputs, intermediates and outputs. The workers' scratch memory is placed after it.
    arena: MemoryBlock
    scratch_bytes: int
    peak_of_live_bytes: int
    # *Derived* values are constants, and values computed from frozen state, which are kept until that state changes.
    derived: MemoryBlock
    # If the graph `saves`, this holds the values that one phase leaves for a later one. Each pending run has its own.
    saved: MemoryBlock
    # The buffers of the arena and of `saved`, each named by the first value that it holds.
    buffers: list[Node]
    # Maps each value that is written in place to the node that owns the memory.
    overwrites: dict[Node, Node]
    # With run-time sizes, this has the first and last kernel that use each buffer of the arena.
    live_ranges: dict[Node, tuple[int, int]] = field(default_factory=dict)
    # The size tables of all kernels, end to end. Launches take their part as the argument `SIZE_TABLE`.
    numbers: list[float] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return [command for command in self.commands if isinstance(command, Launch)]

    @property
    def kernel_launches(self) -> list[Launch]:
        return [launch for launch in self.launches if not isinstance(launch, HostLaunch)]


def display_name(node: Node) -> str:
    """Return the name of the operator that computed a node, looking through views and copies; "" if none did."""
    if isinstance(node.op, HostCall):
        return node.op.name
    while node.inputs and (node.op.is_view or isinstance(node.op, Copy | Put)):
        node = node.inputs[2 if isinstance(node.op, Put) else 0]
    # A kernel that copies the result of a host call must not look like a second call.
    return node.op.name if node.inputs and node.op.computes and not isinstance(node.op, HostCall) else ""
