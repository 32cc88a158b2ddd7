"""Sort, prefix sum and scatter, which walk along one axis in order. Tasks divide the other axes, so they never race."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from gradkiln._dtypes import float64, int64
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu.block_grid import COPY_TASK_ELEMENTS, BlockGrid, even_length
from gradkiln.kernels.fusion import FusedBody, offset_in
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, ceil_div
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import index_value, literal, minimum, select
from gradkiln.ops.indexing import redirect
from gradkiln.ops.ordering import sorts_before
from gradkiln.ops.reduction import Kind, Reduction
from gradkiln.sizes.dims import bit_length, typical

Locate = Callable[[Index, Index], Position]  # It maps an index along the axis, and a column, to a position.
Runs = tuple[Buffer, Buffer]  # Sorted runs are kept as their keys and their original indices.
_MIN_BUNDLE_VECTORS = 4  # A task may always take this many vectors of columns, so that it uses whole cache lines.


@dataclass(frozen=True, kw_only=True)
class AxisWalk(KernelOp):
    axis: int
    lanes: int

    takes_epilogue = False

    def reads(self, node: Node, operand: int) -> float:
        return self.passes_over(node, operand)

    def bundles(self, k: Builder, node: Node) -> Iterator[tuple[Locate, IndexLike]]:
        """Yield the `Locate` and width of each of this task's bundles: adjacent columns that are walked together."""
        outer = [axis for axis in node.layout if axis != self.axis and node.shape[axis] != 1]
        across = [outer.pop()] if outer and node.innermost != self.axis and self.lanes > 1 else []
        columns = node.shape[across[0]] if across else 1
        lines = COPY_TASK_ELEMENTS // (node.inputs[0].shape[self.axis] + node.shape[self.axis])
        block_width = even_length(columns, max(typical(lines), _MIN_BUNDLE_VECTORS * self.lanes), self.lanes)
        rows = BlockGrid.of_about([node.shape[axis] for axis in outer], lines // block_width)
        block, column_block = k.parallel(rows.count, ceil_div(columns, block_width))

        def place(row: Position, first: Index, along: Index, column: Index) -> Position:
            known = {**dict(zip(outer, row, strict=True)), self.axis: along, **dict.fromkeys(across, first + column)}
            return tuple(known.get(axis, ZERO) for axis in range(len(node.shape)))

        for first, width in k.block(column_block, columns, block_width):
            for row in rows.points(k, rows.corner(block)):
                yield partial(place, row, first), width


@dataclass(frozen=True, kw_only=True)
class OrderedScatter(AxisWalk):
    kind: Kind

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (values, index), size, combine = body.readers(node), node.shape[self.axis], Reduction(self.kind, ()).combine
        for place, width in self.bundles(k, node):
            for along in k.serial(0, size):
                for column in k.vectors(width, self.lanes):
                    body.store(node, place(along, column), literal(0, node.dtype))
            for along in k.serial(0, node.inputs[0].shape[self.axis]):
                for column in k.vectors(width, self.lanes):
                    at = place(along, column)
                    target = redirect(at, self.axis, index(at), size)
                    body.store(node, target, combine(k.load(body.buffer(node), offset_in(node, target)), values(at)))


@dataclass(frozen=True, kw_only=True)
class CpuPrefixSum(AxisWalk):
    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (values,) = body.readers(node)
        wide = float64 if node.dtype.kind == "f" else node.dtype
        for place, width in self.bundles(k, node):
            for column in k.vectors(width, self.lanes):
                total = k.register(literal(0, wide, column.lanes))
                for along in k.serial(0, node.shape[self.axis]):
                    k.assign(total, k.read(total) + values(place(along, column)).astype(wide))
                    body.store(node, place(along, column), k.read(total).astype(node.dtype))


@dataclass(frozen=True, kw_only=True)
class MergeSort(AxisWalk):
    """Gives the indices of the first k elements in sorted order. Runs are cut to k elements, so top-k costs n log k."""

    descending: bool

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (values,), x = body.readers(node), node.inputs[0]
        count, wanted = x.shape[self.axis], node.shape[self.axis]
        # Each pass merges from one half of the buffers into the other.
        half = count + wanted
        keys, places = k.scratch(x.dtype, 2 * half), k.scratch(int64, 2 * half)
        passes = bit_length(count - 1)
        for place, _ in self.bundles(k, node):
            for along in k.serial(0, count):
                k.store(keys, along, values(place(along, ZERO)))
                k.store(places, along, index_value(along))
            for done in k.serial(0, passes):
                self._merge_pairs(k, (keys, places), done, count, wanted)
            for along in k.serial(0, wanted):
                body.store(node, place(along, ZERO), k.load(places, along + passes % 2 * half))

    def _merge_pairs(self, k: Builder, runs: Runs, done: Index, count: int, wanted: int) -> None:
        """Merge adjacent runs in pairs. A run covers 2 ** `done` elements, and keeps only the first `wanted`."""
        half, zero, most = count + wanted, literal(0, int64), literal(wanted, int64)
        span, source, target = literal(1, int64) << index_value(done), done % 2 * half, (done + 1) % 2 * half
        capacity, merged_size = minimum(span, most), minimum(span * 2, most)
        pairs = (literal(count - 1, int64) >> index_value(done + 1)) + 1
        for pair in map(index_value, k.serial(0, pairs.as_index(1, count))):
            remaining = literal(count, int64) - pair * span * 2
            left_length, right_length = minimum(remaining, capacity), minimum(remaining - span, capacity)
            taken = k.register(zero)  # This counts the elements taken from the left run.
            for slot in map(index_value, k.serial(0, minimum(remaining, merged_size).as_index(1, wanted))):
                from_left = k.read(taken)
                from_right = slot - from_left
                left, right = (
                    source + minimum((pair * 2 + n) * capacity + used, zero + (half - 1)).as_index(0, half - 1)
                    for n, used in enumerate((from_left, from_right))
                )
                right_first = sorts_before(k.load(runs[0], right), k.load(runs[0], left), self.descending)
                take_right = (from_left >= left_length) | ((from_right < right_length) & right_first)
                merged = target + (pair * merged_size + slot).as_index(0, half - 1)
                for buffer in runs:
                    k.store(buffer, merged, select(take_right, k.load(buffer, right), k.load(buffer, left)))
                k.assign(taken, select(take_right, from_left, from_left + 1))
