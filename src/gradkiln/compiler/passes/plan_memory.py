"""Plans the arena: buffers whose lifetimes do not overlap share addresses."""

import bisect
import heapq
import itertools
import math
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

import numpy as np

from gradkiln.compiler.compilation import Compilation, Lifetime, LoopBoundary
from gradkiln.compiler.passes.stages import CHECKS, DERIVED, FIRST_PHASE
from gradkiln.compiler.schedule import MemoryBlock, Schedule
from gradkiln.graph.graph import Input, is_state
from gradkiln.graph.node import Node, ancestors, same_axes
from gradkiln.kernels.fusion import Fusion, owner_of, strides_along
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.loops.index import ceil_div, dense_strides
from gradkiln.ops.constants import Constant
from gradkiln.ops.elementwise import Pointwise
from gradkiln.ops.reduction import Reduce
from gradkiln.ops.tapes import Slot
from gradkiln.ops.views import Copy, Reshape
from gradkiln.sizes.dims import is_dynamic

# `_tightest_fit` stops searching once the arena is within this factor of its lower bound, the peak of live bytes.
_GOOD_ENOUGH_RATIO = 1.02
# Best fit takes quadratic time, so only this many of the largest buffers use it. The rest use a linear scan.
_MAX_BEST_FIT = 2000


def plan_memory(c: Compilation) -> None:
    lifetimes, persistent, kept = _lifetimes(c)
    c.lifetimes = {node: life for node, life in lifetimes.items() if node not in kept}
    c.saved = [node for node in lifetimes if node in kept]
    inputs, empty = [x for x in c.graph.nodes() if isinstance(x.op, Input)], MemoryBlock({}, 0)
    derived = _end_to_end({node: node.nbytes for node in persistent})
    spans = {node: (life.first, life.last) for node, life in c.lifetimes.items()}
    c.schedule = Schedule(c.graph, inputs, [], empty, 0, 0, derived, empty, list(lifetimes), c.overwrites, spans)
    if c.graph.scope is None:
        c.schedule = replace(with_buffers_placed(c.schedule, lambda nbytes: nbytes), live_ranges={})
    else:  # The program will place the buffers again, for the batches that it meets.
        c.schedule = with_buffers_placed(c.schedule, lambda nbytes: 0)


def with_buffers_placed(schedule: Schedule, capacity: Callable[[int], int]) -> Schedule:
    """Return a schedule with new `arena` and `saved` blocks. `capacity` maps a buffer's bytes to those it gets."""
    spans, sizes = schedule.live_ranges, {node: capacity(node.nbytes) for node in schedule.buffers}
    lifetimes = {node: Lifetime(*span, sizes[node]) for node, span in spans.items()}
    arena, saved = MemoryBlock(*place(lifetimes)), _end_to_end({x: n for x, n in sizes.items() if x not in spans})
    for block in (arena, saved):
        aliases = {node: owner for node, owner in schedule.overwrites.items() if owner in block.offsets}
        block.capacities = {x: sizes[aliases.get(x, x)] for x in (*block.offsets, *aliases) if is_dynamic(x.size)}
        block.offsets.update({node: block.offsets[owner] for node, owner in aliases.items()})
    return replace(schedule, arena=arena, saved=saved, peak_of_live_bytes=peak_of_live_bytes([*lifetimes.values()]))


def _end_to_end(sizes: Mapping[Node, int]) -> MemoryBlock:
    *starts, end = itertools.accumulate(map(aligned, sizes.values()), initial=0)
    return MemoryBlock(dict(zip(sizes, starts, strict=True)), end)


def aligned(nbytes: int) -> int:
    return ceil_div(nbytes, CACHE_LINE) * CACHE_LINE


def _lifetimes(c: Compilation) -> tuple[dict[Node, Lifetime], list[Node], set[Node]]:
    """Return the buffers' lifetimes, the derived values and the buffers to save. Add to `c.overwrites`."""
    last_use: dict[Node, int] = {}
    for time, (item, _) in enumerate(c.kernels):
        # Everything that a loop reads is live until the loop ends.
        fusion = item.loop if isinstance(item, LoopBoundary) else item
        last_use.update({owner_of(leaf, {}): time for leaf in fusion.reads})
    results = [(CHECKS, c.graph.check_roots), *enumerate((phase.outputs for phase in c.graph.phases), FIRST_PHASE)]
    for stage, nodes in results:
        last_use.update(dict.fromkeys(nodes, sum(other <= stage for _, other in c.kernels)))

    derived = [leaf for leaf in last_use if isinstance(leaf.op, Constant)]
    inputs = [leaf for leaf in last_use if isinstance(leaf.op, Input) and not is_state(leaf)]
    lifetimes = {leaf: Lifetime(0, last_use[leaf], leaf.nbytes) for leaf in inputs}
    # The checks count as part of the first phase, since they run in the same call.
    written_in, saved = dict.fromkeys(inputs, FIRST_PHASE), set[Node]()
    for time, (item, stage) in enumerate(c.kernels):
        if c.graph.saves:
            owners = (owner_of(leaf, c.overwrites) for leaf in (item if isinstance(item, Fusion) else item.loop).reads)
            saved.update(owner for owner in owners if owner.size and written_in.get(owner, stage) < stage)
        if isinstance(item, LoopBoundary):
            assert item.loop.anchor is not None
            step, *others = item.loop.anchor.inputs
            defined = [step, *(x for x in others if isinstance(x.op, Slot))]
        elif stage == DERIVED:
            derived += item.outputs.values()
            continue
        else:
            # A graph input is never overwritten, because it may be the caller's own array.
            temporaries = (leaf for leaf in item.reads if leaf.inputs and c.overwrites.get(leaf, leaf) in lifetimes)
            dying = {
                leaf for leaf in temporaries if last_use[leaf] == time and owner_of(leaf, c.overwrites) not in saved
            }
            for output, leaf in _reuse_in_place(item, dying, c.overwrites).items():
                c.overwrites[output] = c.overwrites.get(leaf, leaf)
                lifetimes[c.overwrites[output]].last = last_use[output]
            defined = [output for output in item.outputs.values() if output not in c.overwrites]
        for node in (owner_of(node, {}) for node in defined):
            lifetimes.setdefault(node, Lifetime(time, last_use[node], node.nbytes))
            written_in.setdefault(node, max(stage, FIRST_PHASE))
    return lifetimes, derived, saved


def _reuse_in_place(fusion: Fusion, dying: Container[Node], taken: Container[Node]) -> dict[Node, Node]:
    """Pair outputs with inputs that die here. Equal strides mean that each element is read before it is replaced."""
    if fusion.transposed_from is not None:  # A transposing copy writes some elements twice.
        return {}
    free = {}
    for leaf, axes in fusion.reads.items():
        if leaf in dying and axes is not None:
            free[leaf] = strides_along(leaf, axes)
        elif leaf in dying and _is_read_flat(fusion, leaf):
            pairs_of_axes = enumerate(zip(fusion.shape, dense_strides(fusion.shape), strict=True))
            free[leaf] = {axis: stride for axis, (size, stride) in pairs_of_axes if size != 1}
    pairs = {}
    for member, output in fusion.outputs.items():
        has_own_buffer = output is member and output not in taken and not isinstance(member.op, Slot)
        if not has_own_buffer or member is fusion.anchor or not fusion.covers_domain(member):
            continue
        strides = strides_along(member, fusion.members[member])
        for leaf in free:
            if leaf.dtype == member.dtype and free[leaf] == strides:
                pairs[output] = leaf
                del free[leaf]
                break
    return pairs


def _is_read_flat(fusion: Fusion, leaf: Node) -> bool:
    """Return whether position n of the domain reads element n of `leaf`, as a loss does with flattened logits."""
    if leaf.order is not None or leaf.size != math.prod(fusion.shape) or fusion.folds:
        return False
    readers = {leaf}
    for node in ancestors(fusion.members, lambda x: x not in fusion.reads):
        if readers.isdisjoint(node.inputs):
            continue
        if not isinstance(node.op, Pointwise | Reshape | Copy | Reduce):
            return False
        if node not in fusion.members:
            readers.add(node)
        elif fusion.members[node] != same_axes(fusion.shape):
            return False
    return True


def peak_of_live_bytes(lifetimes: Sequence[Lifetime]) -> int:
    changes = np.zeros(max((life.last for life in lifetimes), default=0) + 2, np.int64)
    for life in lifetimes:
        changes[life.first] += aligned(life.nbytes)
        changes[life.last + 1] -= aligned(life.nbytes)
    return int(changes.cumsum().max())


def place(lifetimes: Mapping[Node, Lifetime]) -> tuple[dict[Node, int], int]:
    """Return each buffer's offset, and the size of the arena."""
    nodes = list(lifetimes)
    if len(nodes) > _MAX_BEST_FIT:
        nodes.sort(key=lambda node: -lifetimes[node].nbytes)
    lives = [lifetimes[node] for node in nodes]
    offsets, size = _tightest_fit(lives[:_MAX_BEST_FIT])
    above, more = _linear_scan(lives[_MAX_BEST_FIT:])
    offsets, size = [*offsets, *(size + offset for offset in above)], size + more
    if above:  # One scan of all buffers may be tighter than these two regions.
        offsets, size = min((offsets, size), _linear_scan(lives), key=lambda attempt: attempt[1])
    return dict(zip(nodes, offsets, strict=True)), size


def _tightest_fit(lives: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Place buffers by best fit. Largest first nearly always packs tightly; if it does not, try other orders."""
    floor = peak_of_live_bytes(lives)
    priorities: list[Callable[[Lifetime], tuple[int, ...]]] = [
        lambda life: (-life.nbytes, life.first),
        lambda life: (-life.nbytes * (life.last - life.first + 1),),
        lambda life: (life.first - life.last, -life.nbytes),
        lambda life: (-life.last, -life.nbytes),
        lambda life: (life.first, -life.nbytes),
    ]
    attempts = []
    for priority in priorities:
        attempts.append(_best_fit(lives, priority))
        if attempts[-1][1] <= floor * _GOOD_ENOUGH_RATIO:
            break
    return min(attempts, key=lambda attempt: attempt[1])


def _linear_scan(lives: Sequence[Lifetime]) -> tuple[list[int], int]:
    """Place buffers in order of time, as malloc would: each takes the smallest free gap, and adjacent gaps merge."""
    offsets, top, size = [0] * len(lives), 0, 0
    # Each gap is listed as (size, start), by its start, and by its end. `dying` is a heap of (last use, start, end).
    by_size: list[tuple[int, int]] = []
    end_by_start: dict[int, int] = {}
    start_by_end: dict[int, int] = {}
    dying: list[tuple[int, int, int]] = []

    def take(start: int) -> int:
        end = end_by_start.pop(start)
        del start_by_end[end], by_size[bisect.bisect_left(by_size, (end - start, start))]
        return end

    def free(start: int, end: int) -> None:
        nonlocal top
        end = take(end) if end in end_by_start else end
        if start in start_by_end:
            take(start := start_by_end[start])
        if end == top:
            top = start
        else:
            end_by_start[start], start_by_end[end] = end, start
            bisect.insort(by_size, (end - start, start))

    for number in sorted(range(len(lives)), key=lambda number: (lives[number].first, -lives[number].nbytes)):
        life, nbytes = lives[number], aligned(max(lives[number].nbytes, 1))
        while dying and dying[0][0] < life.first:
            free(*heapq.heappop(dying)[1:])
        fitting = bisect.bisect_left(by_size, (nbytes, 0))
        if fitting == len(by_size):
            start, top = top, top + nbytes
        elif (end := take(start := by_size[fitting][1])) > start + nbytes:
            free(start + nbytes, end)
        offsets[number], size = start, max(size, top)
        heapq.heappush(dying, (life.last, start, start + nbytes))
    return offsets, size


def _best_fit(lives: Sequence[Lifetime], priority: Callable[[Lifetime], tuple[int, ...]]) -> tuple[list[int], int]:
    order = sorted(range(len(lives)), key=lambda number: priority(lives[number]))
    firsts, lasts = np.array([lives[n].first for n in order]), np.array([lives[n].last for n in order])
    starts, ends = np.zeros(len(lives), np.int64), np.zeros(len(lives), np.int64)
    offsets = [0] * len(lives)
    for placed, number in enumerate(order):
        life, size = lives[number], aligned(lives[number].nbytes)
        conflicts = np.flatnonzero((firsts[:placed] <= life.last) & (lasts[:placed] >= life.first))
        conflicts = conflicts[starts[conflicts].argsort()]
        floors = np.concatenate([[0], np.maximum.accumulate(ends[conflicts])])
        gaps = starts[conflicts] - floors[:-1]
        fitting = np.flatnonzero(gaps >= size)
        offsets[number] = int(floors[fitting[gaps[fitting].argmin()]] if fitting.size else floors[-1])
        starts[placed], ends[placed] = offsets[number], offsets[number] + size
    return offsets, int(ends.max(initial=0))
