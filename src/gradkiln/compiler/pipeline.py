"""Runs the passes, and describes the result: kernels in order, and where each buffer lies."""

import gc
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from gradkiln import _debug
from gradkiln.backends.backend import Backend
from gradkiln.compiler import memory
from gradkiln.compiler.cells import optimise_loops
from gradkiln.compiler.choose import Chooser, choose_algorithms
from gradkiln.compiler.decompose import decompose
from gradkiln.compiler.fold import fold_batch_norms
from gradkiln.compiler.fuse import fuse
from gradkiln.compiler.layout import assign_layouts
from gradkiln.compiler.order import Edge, order_stage
from gradkiln.compiler.record import record_on_tapes
from gradkiln.compiler.simplify import contract_multiply_adds, simplify
from gradkiln.compiler.stages import CHECKS, DERIVED, FIRST_PHASE, assign_stages, keep_overwritten_state, pin_roots
from gradkiln.compiler.write import Writer
from gradkiln.graph.graph import Graph, Input, is_state
from gradkiln.graph.node import Node, Origin, ancestors
from gradkiln.graph.recurrence import step_operator
from gradkiln.kernels.fusion import Fusion, owner_of
from gradkiln.ops.constants import Constant
from gradkiln.ops.tapes import Put, Slot, Tape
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
    arguments: list[Node]
    stage: int


@dataclass
class Block:
    """Buffers at fixed offsets in one piece of memory."""

    offsets: dict[Node, int]
    nbytes: int


@dataclass
class Schedule:
    graph: Graph
    commands: list[Launch | Jump]
    # Inputs, intermediates and outputs. Each worker's scratch follows them.
    arena: Block
    scratch_bytes: int
    peak_of_live_bytes: int
    # Constants, and values that are kept until the state that they come from changes.
    derived: Block
    # The arena's buffers, each under the first value that it holds.
    buffers: list[Node]

    @property
    def launches(self) -> list[Launch]:
        return [command for command in self.commands if isinstance(command, Launch)]


def ready_for_choice(graph: Graph) -> Graph:
    """The passes that come before algorithms are chosen."""
    graph = optimise_loops(simplify(decompose(fold_batch_norms(graph) if graph.fused else graph)))
    return record_on_tapes(assign_layouts(contract_multiply_adds(graph) if graph.fused else graph))


@contextmanager
def _without_collecting() -> Iterator[None]:
    """The passes make many objects and few cycles, and each collection would walk the whole graph."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_collecting()
def compile_graph(graph: Graph, backend: Backend, chooser: Chooser | None = None) -> Schedule:
    _debug.show("graph", graph.__str__)
    graph = choose_algorithms(ready_for_choice(graph), backend.schedules, chooser)
    graph = pin_roots(assign_layouts(keep_overwritten_state(simplify(graph))))
    _debug.show("lowered", graph.__str__)

    stages = fuse(graph, assign_stages(graph), backend.schedules)
    ordered: list[tuple[Fusion | Edge, int]] = []
    overwrites: dict[Node, Node] = {}
    for stage in range(FIRST_PHASE + len(graph.phases)):
        writes = graph.phases[stage - FIRST_PHASE].writes if stage >= FIRST_PHASE else {}
        fusions, in_place = order_stage([fusion for fusion in stages if stages[fusion] == stage], writes)
        ordered += [(item, stage) for item in fusions]
        overwrites.update(in_place)

    lifetimes, derived = _lifetimes(graph, ordered, overwrites)
    offsets, arena_bytes = memory.place(lifetimes)
    offsets.update({node: offsets[owner] for node, owner in overwrites.items() if owner in offsets})
    commands = _commands(ordered, overwrites, backend)
    scratch = max((command.scratch_bytes for command in commands if isinstance(command, Launch)), default=0)
    peak = memory.peak_of_live_bytes(list(lifetimes.values()))
    return Schedule(
        graph, commands, Block(offsets, arena_bytes), scratch, peak, _side_by_side(derived), list(lifetimes)
    )


def _lifetimes(
    graph: Graph, ordered: Sequence[tuple[Fusion | Edge, int]], overwrites: dict[Node, Node]
) -> tuple[dict[Node, memory.Lifetime], list[Node]]:
    """The arena's buffers and the derived ones. Adds to `overwrites` where an output can take an input's place."""
    last_use: dict[Node, int] = {}
    for time, (item, _) in enumerate(ordered):
        # All that a loop reads is needed until its end.
        fusion = item.loop if isinstance(item, Edge) else item
        last_use.update({owner_of(leaf, {}): time for leaf in fusion.reads})
    results = [(CHECKS, graph.check_roots), *enumerate((phase.outputs for phase in graph.phases), FIRST_PHASE)]
    for stage, nodes in results:
        last_use.update(dict.fromkeys(nodes, sum(other <= stage for _, other in ordered)))

    derived = [leaf for leaf in last_use if isinstance(leaf.op, Constant)]
    inputs = [leaf for leaf in last_use if isinstance(leaf.op, Input) and not is_state(leaf)]
    lifetimes = {leaf: memory.Lifetime(0, last_use[leaf], leaf.nbytes) for leaf in inputs}
    for time, (item, stage) in enumerate(ordered):
        if isinstance(item, Edge):
            assert item.loop.anchor is not None
            step, *others = item.loop.anchor.inputs
            born = [step, *(x for x in others if isinstance(x.op, Slot))]
        elif stage == DERIVED:
            derived += item.outputs.values()
            continue
        else:
            mortal = (leaf for leaf in item.reads if overwrites.get(leaf, leaf) in lifetimes)
            dying = {leaf for leaf in mortal if last_use[leaf] == time}
            for output, leaf in memory.reuse_in_place(item, dying, overwrites).items():
                overwrites[output] = overwrites.get(leaf, leaf)
                lifetimes[overwrites[output]].last = last_use[output]
            born = [output for output in item.outputs.values() if output not in overwrites]
        for node in (owner_of(node, {}) for node in born):
            lifetimes.setdefault(node, memory.Lifetime(time, last_use[node], node.nbytes))
    return lifetimes, derived


def _side_by_side(nodes: Sequence[Node]) -> Block:
    block = Block({}, 0)
    for node in nodes:
        block.offsets[node] = block.nbytes
        block.nbytes += memory.aligned(node.nbytes)
    return block


def shown_name(node: Node) -> str:
    """That of the last operator that computes something on the way to a node, if any."""
    while node.inputs and (node.op.is_view or isinstance(node.op, Copy | Put)):
        node = node.inputs[2 if isinstance(node.op, Put) else 0]
    return node.op.name if node.inputs and node.op.computes else ""


def _algorithm_of(fusion: Fusion) -> str:
    """The algorithm that made the first member, or else one of its layer whose work is recomputed in the kernel."""
    origin = next(iter(fusion.members)).origin
    if origin.algorithm or fusion.anchor:
        return origin.algorithm
    computed = ancestors(fusion.members, lambda node: node not in fusion.reads and node not in fusion.folds)
    return next((x.origin.algorithm for x in computed if x.origin.algorithm and x.origin.layer == origin.layer), "")


def _commands(
    ordered: Sequence[tuple[Fusion | Edge, int]], overwrites: Mapping[Node, Node], backend: Backend
) -> list[Launch | Jump]:
    commands: list[Launch | Jump] = []
    repeats, writer = 1, Writer(overwrites, backend)
    gates: list[list[Node]] = []
    for item, stage in ordered:
        if isinstance(item, Fusion):
            commands.append(_launch(item, stage, repeats, writer, gates))
            continue
        assert item.loop.anchor is not None
        arguments = list(item.loop.anchor.inputs[:2])
        step = step_operator(arguments[0])
        commands.append(Jump(item.ends, step.reverse, arguments, stage))
        repeats = repeats // step.count if item.ends else repeats * step.count
        if backend.unrolls_loops and arguments[0].inputs:  # a ragged loop, whose length is data
            gates = gates[:-1] if item.ends else [*gates, arguments]
    return commands


def _launch(fusion: Fusion, stage: int, repeats: int, writer: Writer, gates: Sequence[Sequence[Node]]) -> Launch:
    code, arguments, shifts = writer.code(fusion, gates)
    names = dict.fromkeys(filter(None, map(shown_name, fusion.members)))
    reads = [leaf for leaf in fusion.reads if not isinstance(leaf.op, Tape)]
    # A loop reads one step of a large operand each time, and all of a small one.
    whole = repeats * math.prod(fusion.shape)
    return Launch(
        source=code.source,
        tasks=code.tasks,
        threads=code.threads,
        scratch_bytes=code.scratch_bytes,
        arguments=arguments,
        shifts=shifts,
        stage=stage,
        name="+".join(names) or "copy",
        origin=next(iter(fusion.members)).origin,
        algorithm=_algorithm_of(fusion),
        flops=repeats * sum(member.op.flops(member) for member in fusion.members),
        bytes_read=sum(leaf.nbytes * (repeats if leaf.size < whole else 1) for leaf in reads),
        bytes_written=repeats * sum(output.nbytes for output in fusion.outputs.values()),
    )
