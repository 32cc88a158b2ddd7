"""The GEMMs of one step of a recurrent loop: M is small, and the packed weights stay in a core's cache between steps.

Each gate of the cell has its own weights, packed in strips of columns. A task computes the same strips of every gate,
so that the rest of the cell can be its epilogue.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from gradkiln._dtypes import DType, Shape, int64
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu.block_grid import even_length
from gradkiln.kernels.cpu.loop_nest import Region, sweep_columns
from gradkiln.kernels.cpu.microkernel import MAX_VECTORS, SHORT_TILE, Microkernel, RegisterTile
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.implicit_gemm import gate_numbers
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane
from gradkiln.loops.values import Value, index_value, literal, minimum
from gradkiln.sizes.dims import is_dynamic, known_divisor, larger, smaller, typical

_K_BLOCK_BYTES = 16384  # A K block of the weights has this size, so that it stays in L1 while all rows use it.
_MIN_TASK = 8192  # With fewer vector multiply-adds than this, a task costs more to hand to another core than it saves.
# If cores divide the rows, a task takes half, within these bounds. More rows reuse weights; fewer occupy more cores.
_MIN_ROWS, _MAX_ROWS = 8, 16
_MAX_ROW_TILES = 8  # If cores divide the weights, a task takes up to this many times MR rows, to reuse the weights.
_WIDTH_PENALTY = 100  # Narrow strips give more tasks and less code, so a width of this many vectors doubles the cost.


@dataclass(frozen=True)
class GateBlocking:
    tile: RegisterTile
    strip: RegisterTile  # the columns of one gate that are packed together
    strips: int  # strips in a task
    rows: int  # rows in a task
    kc: int  # the length of a K block
    by_rows: bool  # whether neighbouring tasks share rows, rather than weights


def block_gates(rows: int, gates: int, weights: Shape, dtype: DType, processor: Processor) -> GateBlocking:
    (K, N), lanes, all_rows, rows = map(typical, weights), processor.lanes(dtype), rows, typical(rows)

    def tile_for(vectors: int) -> RegisterTile:
        return RegisterTile.for_n(gates * vectors * lanes, dtype, processor)

    def cycles(vectors: int) -> float:
        tile = tile_for(vectors)
        tiles = ceil_div(N, vectors * lanes) * ceil_div(gates * vectors, tile.vectors)
        return tiles * tile.cycles(rows) * (1 + gates * vectors / _WIDTH_PENALTY)

    vectors = min(range(1, MAX_VECTORS + 1), key=cycles)
    tile, strip = tile_for(vectors), RegisterTile(1, vectors, lanes)
    # If all weights fit in half of L2, cores divide the rows, so state stays on its core. If not, they divide weights.
    # Then each core reads all of A from the others, so the limit is doubled if A is wider than C, as in a gradient.
    by_rows = gates * K * N * dtype.itemsize <= processor.cache_bytes // (1 if gates * N < K else 2)
    limit = min(max(rows // 2, _MIN_ROWS), _MAX_ROWS) if by_rows else _MAX_ROW_TILES * tile.mr
    height = even_length(rows, limit, SHORT_TILE if by_rows else tile.mr)
    strips = even_length(ceil_div(N, strip.nr), ceil_div(_MIN_TASK, height * K * gates * vectors))
    if is_dynamic(all_rows):
        limit = smaller(larger(all_rows // 2, _MIN_ROWS), _MAX_ROWS) if by_rows else limit
        height = even_length(all_rows, limit, SHORT_TILE if by_rows else tile.mr)
    return GateBlocking(tile, strip, strips, height, _K_BLOCK_BYTES // (tile.nr * dtype.itemsize), by_rows)


@dataclass(frozen=True, kw_only=True)
class CpuGateGemm(KernelOp):
    """Computes `Gates`, with each weight packed as (strips, 1, K, columns of a strip)."""

    parts: int
    blocking: GateBlocking

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return 0 if operand < self.parts and axis == 0 else None

    def reads(self, node: Node, operand: int) -> float:
        # A is read one element at a time, so this high count keeps the compiler from fusing its producer in here.
        return self.passes_over(node, operand, node.shape[1] * self.blocking.tile.nr)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        task = _GateTask(body, self.blocking, node.inputs[: self.parts], node.inputs[self.parts :])
        for strip in task.strips():
            for first_vector in range(0, task.vectors, self.blocking.tile.vectors):
                for k_block in task.k_blocks():
                    task.multiply(strip, first_vector, k_block)
        task.finish(Index(0), task.height)


class _KBlock(NamedTuple):
    """A K block: some columns of one of the matrices that together form A. `divisor` divides every possible length."""

    part: Node
    first: Index
    length: Index
    divisor: int
    # The row of the weights at which `part` begins.
    offset: int


class _GateTask:
    """Keeps its block of C in scratch. Each row holds the strips in order, and each strip its gates side by side."""

    def __init__(self, body: FusedBody, plan: GateBlocking, parts: Sequence[Node], weights: Sequence[Node]) -> None:
        k = body.k
        self._k, self._body, self._plan, self._parts, self._weights = k, body, plan, parts, weights
        (rows, columns), lanes, dtype = body.fusion.shape, plan.tile.lanes, parts[0].dtype
        self._width = plan.strips * plan.strip.nr
        blocks = ceil_div(rows, plan.rows), ceil_div(columns, self._width)
        direction = 1 if plan.by_rows else -1  # Neighbouring tasks, which go to one core, share the outer block.
        row_block, self._block = k.parallel(*blocks[::direction])[::direction]
        self._top = row_block * plan.rows
        self.height = (body.rows_to_compute(0) - self._top).at_least(0).at_most(plan.rows)
        self.vectors = len(weights) * plan.strip.vectors
        self._stride = self._width * len(weights)
        self._sums = k.scratch(dtype, (plan.rows + SHORT_TILE) * self._stride)
        for vector in k.serial(0, (self.height + (SHORT_TILE - 1)) * (self._stride // lanes)):
            k.store(self._sums, vector * lanes + lane(lanes), literal(0, dtype))
        self._prefetched = k.register(literal(0, int64))

    def _row(self, block_row: Index) -> Index:
        return self._body.row(0, (self._top + block_row).at_most(self._body.fusion.shape[0] - 1))

    def strips(self) -> Iterator[Index]:
        first = self._block * self._plan.strips
        return self._k.serial(first, (first + self._plan.strips).at_most(self._weights[0].shape[0]))

    def k_blocks(self) -> Iterator[_KBlock]:
        offset = 0
        for part in self._parts:
            K = part.shape[1]
            length = even_length(K, self._plan.kc, 4)  # A multiple of 4 lets the K loop be unrolled.
            for number in self._k.serial(0, ceil_div(K, length)):
                count = (K - number * length).at_most(length)
                yield _KBlock(part, number * length, count, known_divisor(K, length), offset)
            offset += K

    def multiply(self, strip: Index, first_vector: int, k_block: _KBlock) -> None:
        k, body, plan, lanes = self._k, self._body, self._plan, self._plan.tile.lanes
        tile = replace(plan.tile, vectors=min(plan.tile.vectors, self.vectors - first_vector))
        left = ((strip - self._block * plan.strips) * self.vectors + first_vector) * lanes

        def weight(step: Index, column: Index) -> Value:
            gate, vector = divmod(first_vector + column.constant // lanes, plan.strip.vectors)
            return body.value(self._weights[gate], (strip, ZERO, k_block.offset + step, vector * lanes + lane(lanes)))

        for block_rows in _row_tiles(k, self.height, tile.mr, is_ragged=body.fusion.running is not None):
            if len(block_rows) == tile.mr:
                self._prefetch_some_rows()
            rows = list(map(self._row, block_rows))
            sums = Microkernel(k, tile, self._sums, [block_row * self._stride + left for block_row in block_rows])
            for offset in replace(tile, mr=len(block_rows)).steps(k, k_block.length, k_block.divisor):
                step = k_block.first + offset
                sums.add_products((body.value(k_block.part, (row, step)) for row in rows), partial(weight, step))
            sums.accumulate()

    def _prefetch_some_rows(self) -> None:
        """Prefetch the epilogue's operands for a few rows. Hardware prefetchers miss such short runs in many tapes."""
        k, plan = self._k, self._plan
        k_blocks = ceil_div(typical(self._weights[0].shape[2]), plan.kc)
        visits = plan.strips * ceil_div(self.vectors, plan.tile.vectors) * k_blocks
        first = k.read(self._prefetched).as_index(0, plan.rows)
        stop = minimum(index_value(first + ceil_div(plan.tile.mr, visits)), index_value(self.height))
        k.assign(self._prefetched, stop)
        with k.prefetch_only():
            self.finish(first, stop.as_index(0, plan.rows))

    def finish(self, first_row: Index, stop: Index) -> None:
        k, body, columns = self._k, self._body, self._body.fusion.shape[1]
        gates = gate_numbers(body.fusion)
        for first, count in k.block(self._block, columns, self._width):
            for block_row in k.serial(first_row, stop):
                body.given.update({x: partial(self._sum, gate, block_row, first) for x, gate in gates.items()})
                row = (self._row(block_row),)
                sweep_columns(k, body, Region(partial(iter, [row]), row, first, count), self._plan.tile.lanes, ZERO)

    def _sum(self, gate: int, block_row: Index, first: Index, at: Position) -> Value:
        column, width = at[1] - first, self._plan.strip.nr
        place = (column // width * len(self._weights) + gate) * width + column % width
        return self._k.load(self._sums, block_row * self._stride + place)


def _row_tiles(k: Builder, height: Index, mr: int, *, is_ragged: bool) -> Iterator[list[Index]]:
    """Yield the rows of each register tile. The last short tile may reach past `height`."""
    if not (height.terms or is_dynamic(height.constant)):
        yield from RegisterTile(mr, 1, 1).row_groups(k, height.constant)
        return
    for tile in k.serial(0, height // mr):
        yield [tile * mr + block_row for block_row in range(mr)]
    if is_dynamic(height.high) and not is_ragged:
        # Every step has the same rest, and in a small batch that is all the work. So each rest gets its own tile.
        for rest in range(1, mr):
            with k.when(index_value(height % mr).equals(rest)):
                yield [height // mr * mr + block_row for block_row in range(rest)]
        return
    for tile in k.serial(0, (height % mr + (SHORT_TILE - 1)) // SHORT_TILE):
        yield [height // mr * mr + tile * SHORT_TILE + block_row for block_row in range(SHORT_TILE)]
