"""What the compiler makes of a graph: kernels in order, and where each buffer lies."""

from dataclasses import dataclass

from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node, Origin
from gradkiln.ops.tapes import Put
from gradkiln.ops.views import Copy


@dataclass
class Launch:
    source: str
    tasks: int
    threads: int
    scratch_bytes: int
    arguments: list[Node]
    # The bytes into some arguments at which they are passed.
    shifts: dict[Node, int]
    stage: int
    name: str
    origin: Origin
    algorithm: str
    flops: int
    bytes_read: int
    bytes_written: int


@dataclass
class Jump:
    """The commands between a loop's two jumps are repeated. The arguments are its step and the number to take."""

    ends: bool
    reverse: bool
    most_steps: int
    arguments: list[Node]
    stage: int


@dataclass
class Block:
    """Buffers at fixed offsets in one piece of memory."""

    offsets: dict[Node, int]
    nbytes: int


@dataclass
class Schedule:
    """Its nodes only stand for memory: one that comes from the disk cache knows nothing of how they are computed."""

    graph: Graph
    # The inputs and state whose values it needs.
    read: list[Node]
    commands: list[Launch | Jump]
    # Inputs, intermediates and outputs. Each worker's scratch follows them.
    arena: Block
    scratch_bytes: int
    peak_of_live_bytes: int
    # Constants, and values that are kept until the state that they come from changes.
    derived: Block
    # The arena's buffers, each under the first value that it holds.
    buffers: list[Node]
    # Values that lie in the memory of another.
    overwrites: dict[Node, Node]

    @property
    def launches(self) -> list[Launch]:
        return [command for command in self.commands if isinstance(command, Launch)]


def shown_name(node: Node) -> str:
    """That of the last operator that computes something on the way to a node, if any."""
    while node.inputs and (node.op.is_view or isinstance(node.op, Copy | Put)):
        node = node.inputs[2 if isinstance(node.op, Put) else 0]
    return node.op.name if node.inputs and node.op.computes else ""
