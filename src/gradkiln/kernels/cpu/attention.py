"""Flash attention on the CPU: the score matrix is never stored.

A task packs a block of one head's keys and values, and takes the queries past it a *panel* at a time. A panel's queries
run along the vector lanes, so softmax needs no work across lanes. Keys that a panel does not see are skipped.

For each chunk of keys, the forward pass computes S = Q K.T, an online softmax updates each query's maximum and total
and rescales O, and a second GEMM adds P V to O. The maximum and 1 / total are saved. From these the backward pass
recomputes P, and then dS = P * (dO V.T - sum(O * dO)), dV = P.T dO, dK = dS.T Q and dQ = dS K: five GEMMs in all.
If there are few heads, several tasks divide the keys of each, and leave partial sums of dQ.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from gradkiln._dtypes import Shape, float32, int32
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.attention_masks import visible_ranges, with_ranges
from gradkiln.kernels.composed import sum_along
from gradkiln.kernels.cpu.attention_panel import Chunk, Head, Panel
from gradkiln.kernels.cpu.attention_tiles import AttentionTiles, Matrix, TileHook, round_up
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.implicit_gemm import label_and_flops
from gradkiln.loops.builder import CACHE_LINE, Builder
from gradkiln.loops.index import ZERO, Index, ceil_div, lane, ravel, unravel
from gradkiln.loops.libm import exp
from gradkiln.loops.values import Value, index_value, literal, maximum, minimum, multiply_add, select, within
from gradkiln.ops.attention import AttentionForward, AttentionKeyValueGradient, AttentionPass
from gradkiln.ops.concatenation import concatenate
from gradkiln.ops.random import draw_is_at_least
from gradkiln.ops.views import reshape, take_range
from gradkiln.sizes.dims import is_always_at_most, is_dynamic, smaller, typical
from gradkiln.sizes.ranges import counted

_Q, _K, _V, _DY = 0, 1, 2, 6  # These are the operands' numbers.
_KEY_OPERANDS = _K, _V
_CHUNK = 128  # The scores of a panel with this many keys stay in the L1 cache.
# Heads are divided until a kernel has this many tasks, as far as the lengths below allow.
_MIN_TASKS = 32
# A forward task packs the keys again for its queries, and a backward task packs the queries again for its keys.
_MIN_TASK_QUERIES, _MAX_TASK_QUERIES, _MIN_TASK_KEYS = 128, 512, 256
# The polynomial for 2**r on -1/2..1/2 that has the least relative error (1e-7) and is exactly 1 at 0.
_EXP2_SERIES = (1.0, 0.6931469775, 0.2402224208, 0.0555073374, 0.0096715126, 0.0013264727)


def lower_attention(processor: Processor, node: Node, frozen: Container[Node]) -> Node:
    operation, (q, _, v, bias) = node.op, node.inputs[:4]
    assert isinstance(operation, AttentionPass)
    heads, queries, keys = map(typical, (math.prod(bias.shape[:2]), *bias.shape[2:]))
    is_forward, wanted_splits = isinstance(operation, AttentionForward), ceil_div(_MIN_TASKS, heads)
    splits = 1 if is_forward else max(min(wanted_splits, keys // _MIN_TASK_KEYS), 1)
    # A block's keys and values, and their gradients, take half of the cache.
    block = processor.cache_bytes // (4 * typical(q.shape[3] + v.shape[3]) * node.dtype.itemsize)
    if splits > 1:
        block = ceil_div(keys, round_up(ceil_div(keys, max(block, 1)), splits))
    ranges = visible_ranges(node, 3)
    kernel_op = CpuFlashAttention(
        operation=operation,
        processor=processor,
        task_queries=min(max(queries // wanted_splits, _MIN_TASK_QUERIES), _MAX_TASK_QUERIES),
        block=round_up(max(block, 1), _CHUNK),
        splits=splits,
        has_ranges=bool(ranges),
        **label_and_flops(node),
    )
    operands = with_ranges(node, ranges)
    if not kernel_op.leaves_partial_sums:
        return Node(kernel_op, operands, node.shape, node.dtype)
    sizes = [math.prod(shape) for shape in kernel_op.result_shapes(operands)]
    result = Node(kernel_op, operands, [sum(sizes)], node.dtype)
    partials, *others = (take_range(result, 0, counted(sum(sizes[:n]), size)) for n, size in enumerate(sizes))
    return concatenate([reshape(sum_along(reshape(partials, (splits, q.size)), [0]), (q.size,)), *others], 0)


@dataclass(frozen=True, kw_only=True)
class CpuFlashAttention(KernelOp):
    operation: AttentionPass
    processor: Processor
    task_queries: int  # A forward task takes about this many queries.
    block: int  # This many keys are packed at once.
    splits: int  # This many backward tasks take turns at the blocks of a head.
    has_ranges: bool

    takes_epilogue = False

    @property
    def has_query_result(self) -> bool:
        """Whether the first part of the result has a row for each query."""
        return not isinstance(self.operation, AttentionKeyValueGradient)

    @property
    def leaves_partial_sums(self) -> bool:
        return self.splits > 1 and self.has_query_result

    def result_shapes(self, operands: Sequence[Node]) -> list[Shape]:
        """Return the shapes of the result's parts. The partial sums of dQ follow each other along the batch."""
        first, *others = self.operation.part_shapes(operands)
        copies = self.splits if self.leaves_partial_sums else 1
        return [(copies * first[0], *first[1:]), *others]

    def reads(self, node: Node, operand: int) -> float:
        queries, keys = map(typical, node.inputs[3].shape[2:])
        if operand in _KEY_OPERANDS:
            times = ceil_div(queries, self.task_queries) if isinstance(self.operation, AttentionForward) else 1
        else:
            times = 1 if operand in (3, 4, 5) else ceil_div(keys, self.block)
        return self.passes_over(node, operand, times)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (_ForwardTask if isinstance(self.operation, AttentionForward) else _BackwardTask)(k, node, body, self).emit()


class _Task:
    def __init__(self, k: Builder, node: Node, body: FusedBody, op: CpuFlashAttention) -> None:
        self.k, self.node, self.op, self.settings = k, node, op, op.operation.settings
        self.tiles = tiles = AttentionTiles(k, node.dtype, op.processor)
        batches, heads, self.queries, self.keys = node.inputs[3].shape
        self.depth, self.width = node.inputs[0].shape[3], node.inputs[2].shape[3]
        self.task_queries = round_up(op.task_queries, tiles.panel)
        is_forward, count = isinstance(op.operation, AttentionForward), op.operation.operand_count
        parts = ceil_div(self.queries, self.task_queries) if is_forward else op.splits
        batch, head, self.part = k.parallel(batches, heads, parts)
        ranges = node.inputs[count : count + 3] if op.has_ranges else ()
        self.head = Head(body, tiles, self.settings, node, ranges, batch, head)
        self.block = op.block if is_dynamic(self.keys) else min(op.block, round_up(self.keys, tiles.unit))
        self.chunk = min(self.block, _CHUNK)
        # With a cache line between rows, a strip of the block spreads over all the sets of the L1 cache.
        gap = CACHE_LINE // node.dtype.itemsize
        self.packed = [tiles.matrix(self.block, tiles.padded(x) + gap) for x in (self.depth, self.width)]
        self.shapes = op.result_shapes(node.inputs)
        # Keys are packed only when a panel needs them. This counts those of the current block that are.
        self.packed_rows = k.register(index_value(ZERO))
        self.zero, self.one = literal(0, node.dtype), literal(1, node.dtype)

    def features(self, rows: int, features: int) -> Matrix:
        return self.tiles.matrix(rows, self.tiles.padded(features))

    def blocks(self, split: Index) -> Iterator[tuple[Index, Index, Index]]:
        """Yield the turn, the first key and the end of each of this task's blocks. Its last block may be empty."""
        for turn in self.k.serial(0, ceil_div(ceil_div(self.keys, self.block), self.op.splits)):
            start = (turn * self.op.splits + split) * self.block
            self.k.assign(self.packed_rows, index_value(ZERO))
            yield turn, start, (start + self.block).at_most(self.keys)

    def pack_keys(self, start: Index, chunk: Chunk) -> tuple[Matrix, Matrix, Index]:
        """Pack the block from `start` to the end of a chunk. Return the chunk's keys and values, and the old end."""
        k, top = self.k, chunk.first - start
        old, end = k.read(self.packed_rows), index_value(top + chunk.count)
        k.assign(self.packed_rows, maximum(old, end))
        for row in k.serial(old.as_index(0, self.block), end.as_index(0, self.block)):
            key = (start + row).at_most(self.keys - 1)
            for x, packed in zip(self.node.inputs[_K : _V + 1], self.packed, strict=True):
                for columns in k.vectors(x.shape[3], self.tiles.lanes):
                    packed[row, columns] = self.head.read(x, key, columns)
        return self.packed[0].starting_at(top), self.packed[1].starting_at(top), old.as_index(0, self.block)

    def pack_panel(self, x: Node, panel: Panel, factor: Callable[[Index], Value]) -> tuple[Matrix, Matrix]:
        """Return the panel's rows of `x`, each times its factor, as (queries, features) and as (features, queries)."""
        tiles, features = self.tiles, x.shape[3]
        packed, transposed = self.features(tiles.panel, features), tiles.matrix(tiles.padded(features), tiles.panel)
        for row in self.k.serial(0, panel.vectors * tiles.lanes):
            query, scale = panel.query(row), factor(row)
            for columns in self.k.vectors(features, tiles.lanes):
                packed[row, columns] = self.head.read(x, query, columns) * scale
        tiles.transpose(transposed, packed, panel.vectors, features)
        return packed, transposed

    def pack_queries(self, panel: Panel) -> tuple[Matrix, Matrix]:
        return self.pack_panel(self.node.inputs[0], panel, lambda row: literal(self.settings.scale, self.node.dtype))

    def dropout(self, panel: Panel, chunk: Chunk, column: Index) -> Callable[[Index, Value], Value]:
        """Return a function that zeroes the dropped lanes in a row of a chunk. It leaves out the `gain`."""
        if not self.settings.drops:
            return lambda row, value: value
        (key, p), shape = (self.head.body.value(x, ()) for x in self.node.inputs[4:6]), self.head.bias.shape
        first = index_value(ravel(panel.position(chunk, ZERO, column), shape))

        def dropped(row: Index, value: Value) -> Value:
            return select(draw_is_at_least(p, first, index_value(row), key, math.prod(shape)), value, 0)

        return dropped

    def with_gain(self, value: Value) -> Value:
        """Scale a value by the factor with which dropout makes up for the weights that it drops."""
        if not self.settings.drops:
            return value
        p = self.head.body.value(self.node.inputs[5], ())
        return value * select(p < 1, self.one / (self.one - p), 0)

    def place(self, part: int, row: Index, columns: Index) -> Index:
        """Return the offset in the result of some features of one position."""
        (batches, heads, length, width), batch = self.shapes[part], self.head.batch
        if part == 0 and self.op.leaves_partial_sums:
            batch += self.part * self.head.bias.shape[0]
        offset = ravel((batch, row, self.head.number, columns), (batches, length, heads, width))
        return offset + sum(map(math.prod, self.shapes[:part]))

    def store(self, part: int, row: Index, columns: Index, value: Value) -> None:
        self.head.body.store(self.node, (self.place(part, row, columns),), value)

    def prefetcher(self, panel: Panel, chunk: Chunk, operands: Sequence[int], parts: Sequence[int] = ()) -> TileHook:
        """Return a hook that prefetches rows of these operands and of these parts of the result, during one GEMM.

        The rows of a head lie far apart, so hardware prefetchers miss them. Each panel prefetches the rows of its own
        positions, spread evenly over its keys: those of the result, and those of the next head's operands. If a head is
        too long for the cache, the operands' rows are the next panel's, and keys are left out.
        """
        k, head, tiles, inputs = self.k, self.head, self.tiles, self.node.inputs
        grid, ahead = head.bias.shape[:2], 0
        source = unravel((ravel((head.batch, head.number), grid) + 1).at_most(math.prod(grid) - 1), grid)
        if max(map(typical, (self.queries, self.keys))) > self.op.block:
            source, ahead = (head.batch, head.number), tiles.panel
            operands = [number for number in operands if number not in _KEY_OPERANDS]
            parts = [part for part in parts if part == 0 and self.op.has_query_result]
        begin, end = (
            index_value((key - panel.begin) * tiles.panel).binary("div", index_value(panel.end - panel.begin))
            for key in (chunk.first, chunk.first + chunk.count)
        )

        def hook(before: Value, after: Value, total: Value) -> None:
            ends = (begin + ((end - begin) * done).binary("div", total) for done in (before, after))
            for row in k.serial(*(panel.first + count.as_index(0, tiles.panel) for count in ends)):
                with k.prefetch_only():
                    for x in (inputs[number] for number in operands):
                        for columns in self._lines(x.shape[3]):
                            head.body.value(x, (*source, (row + ahead).at_most(x.shape[2] - 1), columns))
                    for part in parts:
                        for columns in self._lines(self.shapes[part][3]):
                            self.store(part, row.at_most(self.shapes[part][2] - 1), columns, self.zero)

        return hook

    def _lines(self, features: int) -> Iterator[Index]:
        """Yield a vector in each cache line of a row, which need not begin on a line."""
        if is_always_at_most(2, features):
            step = CACHE_LINE // self.tiles.dtype.itemsize
            for line in self.k.serial(0, ceil_div(features, step) + 1):
                yield (line * step // 2).at_most(features // 2 - 1) * 2 + lane(2)


class _ForwardTask(_Task):
    def emit(self) -> None:
        k, tiles, first = self.k, self.tiles, self.part * self.task_queries
        panels = ((self.queries - first).at_most(self.task_queries) + (tiles.panel - 1)) // tiles.panel
        all_sums, all_statistics = self.features(self.task_queries, self.width), tiles.matrix(2, self.task_queries)
        for turn, start, stop in self.blocks(ZERO):
            for number in k.serial(0, panels):
                panel = Panel(self.head, first + number * tiles.panel, start, stop)
                # With a single block, no sums outlive their panel. They then share one place, which stays in L1.
                top = number * tiles.panel * smaller(ceil_div(self.keys, self.block) - 1, 1)
                sums, statistics = all_sums.starting_at(top), all_statistics.starting_at(0, top)
                with k.when(index_value(turn).equals(0)):
                    tiles.clear(sums, tiles.panel)
                    for column in k.vectors(tiles.panel, tiles.lanes):
                        statistics[0, column], statistics[1, column] = literal(-math.inf, tiles.dtype), self.zero
                with k.when(panel.sees_keys):
                    self._add_panel(panel, start, statistics, sums)
                with k.when(index_value(stop).equals(self.keys)):
                    for row in panel.existing_rows():
                        self._finish(panel.first + row, statistics[0, row], statistics[1, row], sums.starting_at(row))

    def _add_panel(self, panel: Panel, start: Index, statistics: Matrix, sums: Matrix) -> None:
        tiles, (_, queries) = self.tiles, self.pack_queries(panel)
        scores = tiles.matrix(self.chunk, tiles.panel)
        for chunk in panel.chunks(self.chunk):
            keys, values, _ = self.pack_keys(start, chunk)
            hook = self.prefetcher(panel, chunk, [_Q, _K])
            tiles.compare(scores, keys, queries, (chunk.count, self.depth, panel.vectors), hook)
            panel.mask(scores, chunk)
            self._softmax(panel, chunk, scores, statistics, sums)
            hook = self.prefetcher(panel, chunk, [_V], [0])
            tiles.accumulate(sums, scores.T, values, (panel.rows, chunk.count, self.width), hook)

    def _softmax(self, panel: Panel, chunk: Chunk, scores: Matrix, statistics: Matrix, sums: Matrix) -> None:
        """Turn scores into weights, update each query's maximum and total, and rescale its sums to the new maximum."""
        k, tiles = self.k, self.tiles
        factors = tiles.matrix(1, tiles.panel)
        for column in panel.columns():
            old_max = statistics[0, column]
            new_max, total = k.register(old_max), k.register(literal(0, self.node.dtype, column.lanes))
            for group in k.serial(0, chunk.count // tiles.unit):
                # A NaN may be passed over here. It still reaches the result through its weight.
                rows = [scores[group * tiles.unit + row, column] for row in range(tiles.unit)]
                k.assign(new_max, _larger(reduce(_larger, rows, literal(-math.inf, self.node.dtype)), k.read(new_max)))
            shift = select(k.read(new_max) > -math.inf, k.read(new_max), 0)
            dropped = self.dropout(panel, chunk, column)
            for row in self.k.serial(0, chunk.count):
                weight = _exp_of_negative(scores[row, column] - shift)
                k.assign(total, k.read(total) + weight)
                scores[row, column] = dropped(row, weight)
            factors[0, column] = factor = _exp_of_negative(old_max - shift)
            statistics[0, column] = k.read(new_max)
            statistics[1, column] = multiply_add(statistics[1, column], factor, k.read(total))
            with k.when((old_max > -math.inf) & (old_max < shift)):
                for row in k.serial(column.first_lane, column.first_lane + tiles.lanes):
                    scale = factors[0, row]
                    for features in k.vectors(sums.strides[0], tiles.lanes):
                        sums[row, features] = sums[row, features] * scale

    def _finish(self, query: Index, row_max: Value, total: Value, sums: Matrix) -> None:
        is_masked, inverse = total.equals(0), self.one / total
        if self.settings.zeroes_masked_rows:
            inverse = select(is_masked, self.zero, inverse)
        for features in self.k.vectors(self.width, self.tiles.lanes):
            self.store(0, query, features, sums[0, features] * self.with_gain(inverse))
        for which, value in enumerate((select(is_masked, self.zero, row_max), inverse)):
            self.store(1, query, Index(which), value)


class _BackwardTask(_Task):
    def emit(self) -> None:
        k, tiles = self.k, self.tiles
        d_queries = self.features(tiles.panel, self.depth) if self.op.has_query_result else None
        of_keys = [self.features(self.block, shape[3]) for shape in self.shapes[self.op.has_query_result :]]
        for turn, start, stop in self.blocks(self.part):
            for number in k.serial(0, ceil_div(self.queries, tiles.panel)):
                panel = Panel(self.head, number * tiles.panel, start, stop)
                k.proceed_if(panel.sees_keys | index_value(turn).equals(0))
                if d_queries:
                    tiles.clear(d_queries, tiles.panel)
                with k.when(panel.sees_keys):
                    self._add_panel(panel, start, d_queries, of_keys)
                if d_queries:
                    self._store_queries(panel, turn, d_queries)
            self._store_keys(start, stop, of_keys)

    def _add_panel(self, panel: Panel, start: Index, d_queries: Matrix | None, of_keys: Sequence[Matrix]) -> None:
        """Add one panel's terms to its own gradient, and to those of the block's keys and values."""
        tiles, (dy, saved, deltas) = self.tiles, self.node.inputs[_DY : _DY + 3]
        statistics = tiles.matrix(2, tiles.panel)

        def prepare_row(row: Index) -> Value:
            # Softmax's denominator and dropout's gain scale a row of dy, which is cheaper than to scale its weights.
            query, exists = panel.query(row), within(panel.first + row, self.queries)
            inverse = select(exists, self.head.read(saved, query, Index(1)), 0)
            statistics[0, row] = self.head.read(saved, query)
            statistics[1, row] = self.head.read(deltas, query) * inverse
            return self.with_gain(inverse)

        queries, transposed_queries = self.pack_queries(panel)
        upstream, transposed_upstream = self.pack_panel(dy, panel, prepare_row)
        weights, d_scores = tiles.matrix(self.chunk, tiles.panel), tiles.matrix(self.chunk, tiles.panel)
        for chunk in panel.chunks(self.chunk):
            keys, values, old_rows = self.pack_keys(start, chunk)
            prefetcher, top = partial(self.prefetcher, panel, chunk), chunk.first - start
            sizes = chunk.count, self.depth, panel.vectors
            tiles.compare(weights, keys, transposed_queries, sizes, prefetcher([_Q, _K]))
            panel.mask(weights, chunk)
            sizes = chunk.count, self.width, panel.vectors
            tiles.compare(d_scores, values, transposed_upstream, sizes, prefetcher([_DY, _V]))
            self._softmax_gradient(panel, chunk, statistics, weights, d_scores)
            panel.clear_replaced(d_scores, chunk)
            terms = zip(of_keys, (d_scores, weights), (queries, upstream), strict=False)
            for part, (sums, a, b) in enumerate(terms, self.op.has_query_result):
                # The sums of new keys are overwritten. Those of keys that were passed over on the way start at zero.
                tiles.clear(sums.starting_at(old_rows), top - old_rows)
                extents = chunk.count, panel.rows, self.shapes[part][3]
                tiles.accumulate(sums.starting_at(top), a, b, extents, prefetcher([], [part]), old_rows - top)
            if d_queries:
                extents = panel.rows, chunk.count, self.depth
                tiles.accumulate(d_queries, d_scores.T, keys, extents, prefetcher([], [0]))

    def _softmax_gradient(self, panel: Panel, chunk: Chunk, statistics: Matrix, scores: Matrix, others: Matrix) -> None:
        """Turn `scores` into the weights after dropout, and `others` from their gradient into that of the scores."""
        for column in panel.columns():
            row_max, delta, dropped = statistics[0, column], statistics[1, column], self.dropout(panel, chunk, column)
            for row in self.k.serial(0, chunk.count):
                # A huge score may round to above its stored maximum when it is recomputed.
                weight = _exp_of_negative(minimum(scores[row, column] - row_max, self.zero))
                scores[row, column] = kept = dropped(row, weight)
                others[row, column] = multiply_add(kept, others[row, column], -(weight * delta))

    def _store_queries(self, panel: Panel, turn: Index, sums: Matrix) -> None:
        k, result = self.k, self.head.body.buffer(self.node)
        for row in panel.existing_rows():
            for features in k.vectors(self.depth, self.tiles.lanes):
                total = k.register(sums[row, features] * self.settings.scale)
                with k.when(index_value(turn) > 0):
                    k.assign(total, k.read(total) + k.load(result, self.place(0, panel.first + row, features)))
                self.store(0, panel.first + row, features, k.read(total))

    def _store_keys(self, start: Index, stop: Index, of_keys: Sequence[Matrix]) -> None:
        k, seen = self.k, self.k.read(self.packed_rows)
        for row in k.serial(0, stop - start):
            for part, sums in enumerate(of_keys, self.op.has_query_result):
                for features in k.vectors(self.shapes[part][3], self.tiles.lanes):
                    self.store(part, start + row, features, select(index_value(row) < seen, sums[row, features], 0))


def _larger(a: Value, b: Value) -> Value:
    """Return the maximum in one instruction, or `a` if either is NaN."""
    return select(b > a, b, a)


def _exp_of_negative(x: Value) -> Value:
    """Return `exp(x)` for `x <= 0`, in half the instructions of the general function."""
    if x.dtype != float32:
        return exp(x)
    bias, mantissa_bits = 127, 23
    x = maximum(x, literal(-bias * math.log(2), float32))
    # Adding this constant rounds to an integer, and leaves the biased exponent in the low bits. That of the lowest
    # argument is 0, so its result is exactly 0.
    shifter = 1.5 * 2.0**mantissa_bits + bias
    shifted = multiply_add(x, math.log2(math.e), shifter)
    fraction = multiply_add(x, math.log2(math.e), literal(shifter, float32) - shifted)
    series = literal(_EXP2_SERIES[-1], float32)
    for coefficient in reversed(_EXP2_SERIES[:-1]):
        series = multiply_add(series, fraction, coefficient)
    return series * (shifted.view(int32) << mantissa_bits).view(float32)
