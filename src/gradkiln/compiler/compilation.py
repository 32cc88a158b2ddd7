"""The state that each pass hands to the next."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from gradkiln.backends.backend import DeviceBackend
from gradkiln.compiler.schedule import MemoryBlock, Schedule
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node
from gradkiln.graph.recurrence import End
from gradkiln.kernels.algorithms import KernelAlgorithm
from gradkiln.kernels.fusion import Fusion
from gradkiln.ops.host_call import HostCall


class Chooser(Protocol):
    def choose(self, node: Node) -> tuple[KernelAlgorithm, "Chooser"]:
        """Return the algorithm for a selectable operator, and the chooser for the operators that it lowers to."""


class LoopBoundary(NamedTuple):
    """Marks where the kernels of a loop begin or end. `loop` is the fusion that stands for the whole loop."""

    loop: Fusion
    ends: bool


@dataclass
class Lifetime:
    """A buffer's live range: from the kernel that writes it to the last kernel that reads it, both included."""

    first: int
    last: int
    nbytes: int


class Compilation:
    # The passes before `select_algorithms` are the same on every device, and run without a backend or a chooser.
    backend: DeviceBackend
    chooser: Chooser | None
    may_skip_rows = False
    # `plan_memory` creates the schedule, and `codegen` adds its commands.
    schedule: Schedule

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        kinds = {type(node.op) for node in graph.nodes()}
        self.has_loops, self.has_host_calls = End in kinds, HostCall in kinds
        # The backward pass's clones of forward values, which must not be fused back into the forward pass.
        self.recomputed: set[Node] = set()
        # The `fuse` pass lists each kernel with its stage (see passes/stages.py), and the `schedule` pass orders them.
        self.kernels: list[tuple[Fusion | LoopBoundary, int]] = []
        # Maps each value that is written in place to the node that owns the memory.
        self.overwrites: dict[Node, Node] = {}
        # `plan_memory` gives each buffer of the arena a live range, as positions in `kernels`.
        self.lifetimes: dict[Node, Lifetime] = {}
        # It lists the buffers of `Schedule.saved` here instead.
        self.saved: list[Node] = []

    def __str__(self) -> str:
        """List the graph, then the nodes that each kernel computes, then the buffers."""
        names, lines = self.graph.names(), [str(self.graph)]
        for number, (item, _) in enumerate(self.kernels):
            if isinstance(item, Fusion):
                lines.append(f"kernel {number}: {', '.join(names.get(x, x.op.name) for x in item.members)}")
        for node, live in self.lifetimes.items():
            place = _place(node, self.schedule.arena)
            end = f"kernel {live.last}" if live.last < len(self.kernels) else "the end"
            lines.append(f"buffer {names.get(node, node.op.name)}: {place}, live from kernel {live.first} to {end}")
        for node in self.saved:
            place = _place(node, self.schedule.saved)
            lines.append(f"saved {names.get(node, node.op.name)}: {place}")
        return "\n".join(lines)


def _place(node: Node, block: MemoryBlock) -> str:
    return f"{node.nbytes} bytes" + (f" at offset {block.offsets[node]}" if block.nbytes else "")
