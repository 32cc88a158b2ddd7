"""Orders the kernels of each stage for low peak memory use, and lets them write state in place."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping

from gradkiln.compiler.compilation import Compilation, LoopBoundary
from gradkiln.compiler.passes.stages import FIRST_PHASE
from gradkiln.graph.graph import is_state
from gradkiln.graph.node import Node, same_axes
from gradkiln.kernels.fusion import Fusion
from gradkiln.ops.tapes import Repeat
from gradkiln.ops.views import copy

_Predecessors = Mapping[Fusion, set[Fusion]]


def schedule(c: Compilation) -> None:
    stages = {fusion: stage for fusion, stage in c.kernels if isinstance(fusion, Fusion)}
    c.kernels = []
    for stage, writes in enumerate([{}] * FIRST_PHASE + [phase.writes for phase in c.graph.phases]):
        _schedule_stage(c, stage, [fusion for fusion in stages if stages[fusion] == stage], writes)


def _schedule_stage(c: Compilation, stage: int, fusions: list[Fusion], writes: Mapping[Node, Node]) -> None:
    bodies = defaultdict(list)
    for fusion in fusions:
        bodies[fusion.loop].append(fusion)
    loops = {x: bodies[x.anchor.inputs[0]] for x in fusions if x.anchor and isinstance(x.anchor.op, Repeat)}
    for loop, body in loops.items():  # Inner loops come first.
        made = {output for fusion in body for output in fusion.outputs.values()}
        loop.reads.update({leaf: None for fusion in body for leaf in fusion.reads if leaf not in made})

    def append(body: list[Fusion], writes: Mapping[Node, Node]) -> None:
        ordered, overwrites = _order(body, writes)
        c.overwrites.update(overwrites)
        for fusion in ordered:
            c.kernels.append((LoopBoundary(fusion, ends=False) if fusion in loops else fusion, stage))
            if fusion in loops:
                append(loops[fusion], {})
                c.kernels.append((LoopBoundary(fusion, ends=True), stage))

    append(bodies[None], writes)


def _order(fusions: list[Fusion], writes: Mapping[Node, Node]) -> tuple[list[Fusion], dict[Node, Node]]:
    """Return the kernels in order, and for each output that is written in place, the state that it overwrites.

    A kernel can overwrite state once its other readers have run. Otherwise a last kernel copies the value to it.
    """
    producers = {output: fusion for fusion in fusions for output in fusion.outputs.values()}
    readers = defaultdict(list)
    for fusion in fusions:
        for leaf in fusion.reads:
            readers[leaf].append(fusion)
    # A kernel `needs` the producers of its operands, and `waits` for the other readers of state that it overwrites.
    needs = {fusion: {producers[leaf] for leaf in fusion.reads if leaf in producers} for fusion in fusions}

    in_place: dict[Fusion, dict[Node, Node]] = defaultdict(dict)
    for state, value in writes.items():
        writer = producers.get(value)
        if writer is not None and writer.reads.get(state, writer.members[value]) == writer.members[value]:
            in_place[writer][value] = state
    waits = {
        fusion: {reader for state in in_place[fusion].values() for reader in readers[state]} - needs[fusion] - {fusion}
        for fusion in fusions
    }
    topological = _break_cycles(fusions, needs, waits)
    overwrites = {
        value: state
        for fusion in fusions
        for value, state in in_place[fusion].items()
        if all(reader is fusion or reader in needs[fusion] or reader in waits[fusion] for reader in readers[state])
    }

    ordered = _list_schedule(topological, {fusion: needs[fusion] | waits[fusion] for fusion in fusions}, overwrites)
    for state, value in writes.items():
        if value.size and value not in overwrites:
            late, axes = copy(value, value.order), same_axes(value.shape)
            ordered.append(Fusion(value.shape, value.layout, {late: axes}, reads={value: axes}, outputs={late: late}))
            overwrites[late] = state
    return ordered, overwrites


def _successors(before: _Predecessors) -> dict[Fusion, list[Fusion]]:
    after = defaultdict(list)
    for fusion, earlier in before.items():
        for other in earlier:
            after[other].append(fusion)
    return after


def _break_cycles(fusions: list[Fusion], needs: _Predecessors, waits: _Predecessors) -> list[Fusion]:
    """Return a topological order. To break a cycle, the kernel with the least output gives up writing in place."""
    numbers = {fusion: number for number, fusion in enumerate(fusions)}
    successors = _successors({fusion: needs[fusion] | waits[fusion] for fusion in fusions})
    open_needs = {fusion: len(needs[fusion]) for fusion in fusions}
    open_waits = {fusion: len(waits[fusion]) for fusion in fusions}
    ready: list[tuple[int, int]] = []

    def offer(fusion: Fusion) -> None:
        if not open_needs[fusion]:
            cost = sum(output.typical_nbytes for output in fusion.outputs) if open_waits[fusion] else 0
            heapq.heappush(ready, (cost, numbers[fusion]))

    for fusion in fusions:
        offer(fusion)
    done: dict[Fusion, None] = {}
    while ready:
        fusion = fusions[heapq.heappop(ready)[1]]
        if fusion in done:
            continue
        waits[fusion].difference_update([reader for reader in waits[fusion] if reader not in done])
        done[fusion] = None
        for successor in successors[fusion]:
            (open_needs if fusion in needs[successor] else open_waits)[successor] -= 1
            offer(successor)
    assert len(done) == len(fusions)
    return list(done)


def _list_schedule(topological: list[Fusion], before: _Predecessors, overwrites: Mapping[Node, Node]) -> list[Fusion]:
    """Keep the order of tracing, but run a kernel that frees more memory than it allocates as soon as it is ready."""
    successors = _successors(before)
    # A kernel is due no earlier than the arrays that it reads. Otherwise the gradient of a tied weight, which is traced
    # first and completed last, would pull the whole backward pass ahead of every other update.
    priority: dict[Fusion, int] = {}
    for fusion in topological:
        arrays = (x for x in before[fusion] if any(y.size != 1 and y in fusion.reads for y in x.outputs.values()))
        priority[fusion] = max([next(iter(fusion.members)).serial, *(priority[x] for x in arrays)])
    # Whatever else it waits for, such as a number that the optimizer traced last, inherits its priority.
    for fusion in reversed(topological):
        priority[fusion] = min([priority[fusion], *(priority[successor] for successor in successors[fusion])])

    numbers = {fusion: number for number, fusion in enumerate(topological)}
    unmet = {fusion: len(before[fusion]) for fusion in topological}
    uses = Counter(leaf for fusion in topological for leaf in fusion.reads)
    ready: list[tuple[int, int]] = []

    def offer(fusion: Fusion) -> None:
        if not unmet[fusion]:
            freed = sum(leaf.typical_nbytes for leaf in fusion.reads if uses[leaf] == 1 and not is_state(leaf))
            taken = sum(output.typical_nbytes for output in fusion.outputs.values() if output not in overwrites)
            # An update can free its gradient only once the optimizer's scalars are there, and those take no room.
            is_scalar = fusion.anchor is None and all(node.size == 1 for node in (*fusion.reads, *fusion.members))
            heapq.heappush(ready, (-1 if freed > taken or is_scalar else priority[fusion], numbers[fusion]))

    for fusion in topological:
        offer(fusion)
    ordered = []
    while ready:
        ordered.append(topological[heapq.heappop(ready)[1]])
        uses.subtract(ordered[-1].reads.keys())
        for successor in successors[ordered[-1]]:
            unmet[successor] -= 1
            offer(successor)
    return ordered
