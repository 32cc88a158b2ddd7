"""Sort, prefix sum and scatter on a GPU. The scatter is a sort followed by a gather, so it needs no atomics."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass
from functools import partial

from gradkiln._dtypes import float64, int64
from gradkiln.graph.node import AlongAxis, Node, Order, Reader
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.gpu.device_limits import LOAD_UNROLL, GpuLimits, generous, next_power_of_two
from gradkiln.kernels.gpu.thread_team import ThreadTeam
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lanes_of, unravel
from gradkiln.loops.values import Value, build_vector, index_value, literal, pick, select, within
from gradkiln.ops import elementwise as ew
from gradkiln.ops.indexing import Gather, Scatter
from gradkiln.ops.ordering import Argsort, Cumsum, sorts_before
from gradkiln.ops.reduction import Kind, Reduction
from gradkiln.ops.views import Expand, copy, expand, take_range
from gradkiln.sizes.dims import bit_length, is_dynamic, is_one, smaller, typical, upper_bound
from gradkiln.sizes.ranges import whole

_FIRST_RUN = 128  # The first launch ranks runs of this length by comparing all pairs, at quadratic cost.
_MERGE_WAYS = 16  # A later launch merges this many runs. More would save launches, but each costs a binary search.
_MIN_PLANNED = _FIRST_RUN * _MERGE_WAYS**2  # A sort of run-time length gets the launches for at least this length.
_MIN_SUMMED = 8  # A thread of a prefix sum needs this many elements to be worth its barrier.


def _along(at: Position, axis: int, index: Index) -> Position:
    return (*at[:axis], index, *at[axis + 1 :])


def _count_while(k: Builder, holds: Callable[[Index], Value], limit: int) -> Value:
    """Count the numbers below `limit` for which `holds` is true, by binary search. Those numbers must come first."""
    bits = bit_length(limit)
    first_step = literal(1, int64) << bits - 1 if is_dynamic(bits) else literal(1 << bits - 1, int64)
    count, step = k.register(literal(0, int64)), k.register(first_step)
    for _ in k.serial(0, bits):
        more = k.read(count) + k.read(step)
        fits = more <= limit
        last = select(fits, more - 1, 0).as_index(0, limit - 1)
        k.assign(count, select(fits & holds(last), more, k.read(count)))
        k.assign(step, k.read(step) >> 1)
    return k.read(count)


@dataclass(frozen=True, kw_only=True)
class RankMerge(KernelOp):
    """Merges `ways` sorted runs of `span` at a time. Each element counts its predecessors, which gives its rank.

    The operands are the keys, sorted within those runs, and if `span` is over 1 their original indices.
    """

    axis: int
    descending: bool
    span: int
    ways: int
    threads: int

    takes_epilogue = False

    def reads(self, node: Node, operand: int) -> float:
        return 1 if operand else typical(self.ways) * self.span.bit_length()

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (keys, *origins), size, span = body.readers(node), node.shape[self.axis], self.span
        (group,) = k.parallel(ceil_div(node.size, self.threads))
        element = group * self.threads + k.threads(self.threads)
        k.proceed_if(within(element, node.size))
        laid_out = dict(zip(node.layout, unravel(element, [node.shape[axis] for axis in node.layout]), strict=True))
        at = tuple(laid_out[axis] for axis in range(len(node.shape)))
        own, key = at[self.axis], keys(at)
        first = own // (span * self.ways) * (span * self.ways)

        rank = k.register(index_value(first))
        for run in k.serial(0, self.ways):

            def comes_before(number: Index, start: Index = first + run * span) -> Value:
                other = keys(_along(at, self.axis, (start + number).at_most(size - 1)))
                earlier = index_value(start + number) < index_value(own)
                ahead, behind = sorts_before(other, key, self.descending), sorts_before(key, other, self.descending)
                return within(start + number, size) & (ahead | (earlier & ~behind))

            count = comes_before(ZERO).astype(int64) if span == 1 else _count_while(k, comes_before, span)
            k.assign(rank, k.read(rank) + count)
        origin = origins[0](at) if origins else index_value(own)
        body.store(node, _along(at, self.axis, k.read(rank).as_index(0, size - 1).clamp(size)), origin)


def _sorted(limits: GpuLimits, keys: Node, axis: int, descending: bool) -> tuple[Node, Node]:
    """Return the sorted keys and their original indices. The last launch merges all the runs that are left."""
    span, size, current = 1, keys.shape[axis], keys
    merge = partial(RankMerge, label="sort", layout=keys.order, axis=axis, descending=descending)
    origins: list[Node] = []
    planned = min(max(generous(size), _MIN_PLANNED), upper_bound(size))
    while span < planned or not origins:
        most, runs = _FIRST_RUN if span == 1 else _MERGE_WAYS, ceil_div(size, span)
        ways = smaller(most, runs) if span * most < planned else runs
        origins = [Node(merge(span=span, ways=ways, threads=limits.threads), [current, *origins], keys.shape, int64)]
        span, current = span * most, copy(Node(Gather(axis), [keys, origins[0]], keys.shape, keys.dtype), keys.order)
    return current, origins[0]


def argsort(limits: GpuLimits, node: Node, frozen: Container[Node]) -> Node:
    op = node.op
    assert isinstance(op, Argsort)
    return take_range(_sorted(limits, node.inputs[0], op.axis, op.descending)[1], op.axis, whole(node.shape[op.axis]))


@dataclass(frozen=True)
class SortedScatter(AlongAxis):
    """Computes `Scatter` from the values, the sorted indices, and the original position of each index."""

    kind: Kind
    layout: Order | None

    is_materialized = True

    @property
    def name(self) -> str:
        return "scatter"

    def order(self, node: Node) -> Order | None:
        return self.layout

    def reads(self, node: Node, operand: int) -> float:
        return node.inputs[operand].typical_size / node.typical_size

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        (values, indices, origins), size = operands, node.inputs[0].shape[self.axis]
        shape = node.inputs[1].shape
        line = tuple(i if not is_one(shape[axis]) or axis == self.axis else ZERO for axis, i in enumerate(at))
        if lanes_of(line) > 1:  # Each lane has a run of its own.
            lanes = (tuple(_lane_of(i, n) for i in at) for n in range(lanes_of(at)))
            return build_vector([self.body(k, node, position, operands) for position in lanes])
        target = index_value(at[self.axis])
        first = _count_while(k, lambda place: indices(_along(line, self.axis, place)) < target, size)
        stop = _count_while(k, lambda place: indices(_along(line, self.axis, place)) <= target, size)
        total = k.register(literal(0, node.dtype, lanes_of(at)))
        for place in k.serial(first.as_index(0, size), stop.as_index(0, size), unroll=LOAD_UNROLL):
            origin = origins(_along(line, self.axis, place)).as_index(0, size - 1)
            k.assign(total, Reduction(self.kind, ()).combine(k.read(total), values(_along(at, self.axis, origin))))
        return k.read(total)


def _lane_of(index: Index, number: int) -> Index:
    return index if index.lanes == 1 else pick(index_value(index), number).as_index(index.low, index.high)


def scatter(limits: GpuLimits, node: Node, frozen: Container[Node]) -> Node:
    op, (values, index) = node.op, node.inputs
    assert isinstance(op, Scatter)
    if isinstance(index.op, Expand):  # In an embedding's gradient, for example, one sort serves every column.
        shape = list(index.inputs[0].shape)
        shape[op.axis] = index.shape[op.axis]
        index = expand(index.inputs[0], shape)
    targets = copy(ew.clamp(index, 0, node.shape[op.axis] - 1), index.order)
    kernel_op = SortedScatter(op.axis, op.kind, node.order)
    return Node(kernel_op, [values, *_sorted(limits, targets, op.axis, False)], node.shape, node.dtype)


@dataclass(frozen=True, kw_only=True)
class GpuPrefixSum(KernelOp):
    """A team cuts the axis into segments. Each thread sums its segment, adds the earlier totals, and scans it."""

    axis: int
    team_size: int
    threads: int

    takes_epilogue = False

    def reads(self, node: Node, operand: int) -> float:
        return 1 + (self.team_size > 1)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (values,), size = body.readers(node), node.shape[self.axis]
        others, lines = [axis for axis in node.layout if axis != self.axis], node.size // size
        is_contiguous = node.innermost == self.axis
        team = ThreadTeam.of(k.threads(self.threads), self.threads, self.team_size, adjacent=is_contiguous)
        number = k.parallel(ceil_div(lines, team.count))[0] * team.count + team.number
        # Teams past the end must still reach the barrier. With constant sizes, `unravel` wraps them around.
        own_line = number.at_most(lines - 1) if is_dynamic(lines) else number
        known = dict(zip(others, unravel(own_line, [node.shape[axis] for axis in others]), strict=True))
        line = tuple(known.get(axis, ZERO) for axis in range(len(node.shape)))
        wide = float64 if node.dtype.kind == "f" else node.dtype
        length = ceil_div(size, team.size)
        first, stop = team.member * length, (team.member * length + length).at_most(size)

        total = k.register(literal(0, wide))
        if team.size > 1:
            own, shared = k.register(literal(0, wide)), k.local(wide, self.threads)
            for along in k.serial(first, stop):
                k.assign(own, k.read(own) + values(_along(line, self.axis, along)).astype(wide))
            k.store(shared, team.number * team.size + team.member, k.read(own))
            k.barrier()
            for member in k.serial(0, team.member):
                k.assign(total, k.read(total) + k.load(shared, team.number * team.size + member))
        with k.when(within(number, lines)):
            for along in k.serial(first, stop):
                k.assign(total, k.read(total) + values(_along(line, self.axis, along)).astype(wide))
                body.store(node, _along(line, self.axis, along), k.read(total).astype(node.dtype))


def prefix_sum(limits: GpuLimits, node: Node, frozen: Container[Node]) -> Node:
    op = node.op
    assert isinstance(op, Cumsum)
    size = node.shape[op.axis]
    lines = node.size // size
    useful = min(generous(size) // _MIN_SUMMED, ceil_div(limits.saturating_threads, typical(lines)))
    members = min(next_power_of_two(useful), limits.threads)
    threads = min(limits.threads, members * next_power_of_two(generous(lines)))
    kernel_op = GpuPrefixSum(label=op.name, layout=node.order, axis=op.axis, team_size=members, threads=threads)
    return Node(kernel_op, node.inputs, node.shape, node.dtype)
