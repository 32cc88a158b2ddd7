"""Flash attention on the CPU: the score matrix is never stored.

A task holds NR positions of one head, transposed so that they run along the vector lanes, and streams the other
sequence past them in blocks. Softmax then needs no work across lanes. Causally masked blocks are skipped.

The forward pass holds queries. For each block the microkernel computes S = Q K.T, an online softmax updates each
query's maximum and total and rescales O, and the microkernel adds P V to O. The maximum and 1 / total are saved. From
these the gradients recompute P, and then dS = P * (dO V.T - sum(O * dO)). One kernel holds queries and sums dQ = dS K.
Another holds keys and sums dK = dS.T Q and dV = P.T dO. So each result has one writer.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.attention_masks import causal_lookahead, finished_score, unless_replaced
from gradkiln.kernels.cpu.block_grid import even_length
from gradkiln.kernels.cpu.microkernel import Microkernel, RegisterTile
from gradkiln.kernels.cpu.transpose import read_transposed
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, ceil_div, ravel
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.libm import exp
from gradkiln.loops.values import Value, index_value, literal, minimum, multiply_add, select
from gradkiln.ops.attention import AttentionForward, AttentionKeyValueGradient, AttentionPass
from gradkiln.ops.constants import filled_with
from gradkiln.ops.random import draw
from gradkiln.sizes.dims import is_dynamic, typical

_STREAMED_ROWS = 72  # The scores of this many rows stay in the L1 cache, and every usual MR divides it.
ONE = Index(1)


@dataclass(frozen=True, kw_only=True)
class CpuFlashAttention(KernelOp):
    operation: AttentionPass
    tile: RegisterTile

    takes_epilogue = False

    @staticmethod
    def held_length(node: Node) -> int:
        return node.inputs[3].shape[3 if isinstance(node.op, AttentionKeyValueGradient) else 2]

    def reads(self, node: Node, operand: int) -> float:
        # Operands 0 and 6 to 8 are q, dy and the queries' statistics. Operands 1 and 2 are the keys and values.
        streamed = operand in ((0, 6, 7, 8) if isinstance(self.operation, AttentionKeyValueGradient) else (1, 2))
        times = ceil_div(max(map(typical, node.inputs[3].shape[2:])), self.tile.nr) if streamed else 1
        return self.passes_over(node, operand, times)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        task = _AttentionTask(k, node, body, self)
        if isinstance(self.operation, AttentionForward):
            task.forward()
        else:
            task.backward()


@dataclass
class _Scratch:
    """A row-major matrix in a task's scratch memory."""

    k: Builder
    buffer: Buffer
    rows: int
    width: int

    def load(self, row: Index, column: Index, left: Index = ZERO) -> Value:
        return self.k.load(self.buffer, row * self.width + left + column)

    def __getitem__(self, at: tuple[Index, Index]) -> Value:
        return self.load(*at)

    def __setitem__(self, at: tuple[Index, Index], value: Value) -> None:
        self.k.store(self.buffer, at[0] * self.width + at[1], value)


class _AttentionTask:
    def __init__(self, k: Builder, node: Node, body: FusedBody, kernel_op: CpuFlashAttention) -> None:
        self.k, self.node, self.body, self.tile = k, node, body, kernel_op.tile
        self.operation, self.settings = kernel_op.operation, kernel_op.operation.settings
        self.holds_keys = isinstance(kernel_op.operation, AttentionKeyValueGradient)
        self.scores_shape = batch, heads, queries, keys = node.inputs[3].shape
        self.held, self.streamed = (keys, queries) if self.holds_keys else (queries, keys)
        self.batch, self.head, self.block = k.parallel(batch, heads, ceil_div(self.held, self.tile.nr))
        self.first = self.block * self.tile.nr
        # With a run-time length NR cannot be chosen to fit, so the last block leaves out its unused vectors.
        lanes, self.vectors = self.tile.lanes, Index(self.tile.vectors)
        if is_dynamic(self.held):
            self.vectors = ((self.held + (lanes - 1) - self.first) // lanes).at_most(self.tile.vectors)
        rows = _STREAMED_ROWS if is_dynamic(self.streamed) else even_length(self.streamed, _STREAMED_ROWS)
        self.rows = ceil_div(rows, self.tile.mr) * self.tile.mr

    def forward(self) -> None:
        k, (q, keys, values) = self.k, self.node.inputs[:3]
        queries, scores = self._transposed(q, self.settings.scale), self._matrix(self.rows)
        sums, maxima, totals = self._filled(values.shape[3], 0), self._filled(1, -math.inf), self._filled(1, 0)
        for start, count in self._blocks():
            self._multiply(scores, self._packed(keys, start, count), queries, count)
            for column in self._columns():
                row_max, total = k.register(maxima[ZERO, column]), k.register(literal(0, q.dtype, column.lanes))
                for row in k.serial(0, count):
                    scores[row, column] = score = self._masked(scores[row, column], start + row, column)
                    k.assign(row_max, select(score > k.read(row_max), score, k.read(row_max)))
                shift = select(k.read(row_max) > -math.inf, k.read(row_max), 0)
                for row in k.serial(0, count):
                    weight = exp(scores[row, column] - shift)
                    k.assign(total, k.read(total) + weight)
                    scores[row, column] = self._dropout(start + row, column)(weight)
                # Rescale the sums so far from the previous maximum to the current one.
                rescale = exp(maxima[ZERO, column] - shift)
                maxima[ZERO, column] = k.read(row_max)
                totals[ZERO, column] = multiply_add(totals[ZERO, column], rescale, k.read(total))
                for feature in k.serial(0, sums.rows):
                    sums[feature, column] = sums[feature, column] * rescale
            self._accumulate(sums, self._packed(values, start, count), scores, count)

        statistics, zero = self._matrix(2), literal(0, q.dtype)
        for column in self._columns():
            masked = totals[ZERO, column].equals(0)
            statistics[ZERO, column] = select(masked, zero, maxima[ZERO, column])
            inverse = literal(1, q.dtype) / totals[ZERO, column]
            statistics[ONE, column] = select(masked, zero, inverse) if self.settings.zeroes_masked_rows else inverse
        self._store(0, sums, lambda column: statistics[ONE, column])
        self._store(1, statistics)

    def backward(self) -> None:
        k, (q, keys, values, *_, dy, statistics, deltas) = self.k, self.node.inputs[:9]
        held_a, streamed_a, held_b, streamed_b = (keys, q, values, dy) if self.holds_keys else (q, keys, dy, values)
        transposed_a, transposed_b = self._transposed(held_a, self.settings.scale), self._transposed(held_b, 1)
        weights, d_scores = self._matrix(self.rows), self._matrix(self.rows)
        sums = [self._filled(shape[3], 0) for shape in self.operation.part_shapes(self.node.inputs)]

        def of_query(query: Index) -> list[Value]:
            return [
                k.padded(partial(self.body.value, x), (self.batch, self.head, query, which), x.shape, 0)
                for x, which in ((statistics, ZERO), (statistics, ONE), (deltas, ZERO))
            ]

        for start, count in self._blocks():
            packed_a, packed_b = self._packed(streamed_a, start, count), self._packed(streamed_b, start, count)
            self._multiply(weights, packed_a, transposed_a, count)
            self._multiply(d_scores, packed_b, transposed_b, count)
            for column in self._columns():
                held = None if self.holds_keys else of_query(self.first + column)
                for row in k.serial(0, count):
                    row_max, inverse, delta = held or of_query(start + row)
                    score = self._masked(weights[row, column], start + row, column)
                    # A huge score may round to above its stored maximum when it is recomputed.
                    weight = exp(minimum(score - row_max, literal(0, q.dtype))) * inverse
                    dropped = self._dropout(start + row, column)
                    d_score = weight * (dropped(d_scores[row, column]) - delta)
                    d_scores[row, column] = self._unless_replaced(d_score, start + row, column)
                    if self.holds_keys:
                        weights[row, column] = dropped(weight)
            self._accumulate(sums[0], packed_a, d_scores, count)
            if self.holds_keys:
                self._accumulate(sums[1], packed_b, weights, count)
        self._store(0, sums[0], lambda column: literal(self.settings.scale, q.dtype))
        if self.holds_keys:
            self._store(1, sums[1])

    def _blocks(self) -> Iterator[tuple[Index, Index]]:
        """Yield the start and length of each streamed block that is not wholly masked."""
        begin, end = ZERO, Index(self.streamed)
        lookahead = causal_lookahead(self.settings, self.node, self.body, self.batch, self.head)
        if self.settings.causal and self.holds_keys:
            begin = (self.first - lookahead).clamp(self.streamed + 1)
        elif self.settings.causal:
            end = (self.first + self.tile.nr + lookahead).at_most(self.streamed)
        for block in self.k.serial(0, (end - begin + (self.rows - 1)) // self.rows):
            start = (begin + block * self.rows).at_most(self.streamed - 1)
            yield start, (end - start).at_most(self.rows)

    def _columns(self) -> Iterator[Index]:
        return self.k.vectors(self.vectors * self.tile.lanes, self.tile.lanes)

    def _tiles(self) -> Iterator[tuple[RegisterTile, Index]]:
        """Yield the register tiles that cover the columns in use, each with its first column."""
        k, half = self.k, self.tile.vectors // 2
        if not (self.vectors.terms and half):
            yield self.tile, ZERO
            return
        with k.when(index_value(self.vectors) > half):
            yield self.tile, ZERO
        with k.when(index_value(self.vectors) <= half):
            for vector in k.serial(0, self.vectors):
                yield replace(self.tile, vectors=1), vector * self.tile.lanes

    def _matrix(self, rows: int, width: int = 0) -> _Scratch:
        width = width or self.tile.nr
        return _Scratch(self.k, self.k.scratch(self.node.dtype, rows * width), rows, width)

    def _filled(self, rows: int, value: float) -> _Scratch:
        matrix = self._matrix(rows)
        for offset in self.k.vectors(rows * matrix.width, self.tile.lanes):
            matrix[ZERO, offset] = literal(value, self.node.dtype)
        return matrix

    def _transposed(self, x: Node, scale: float) -> _Scratch:
        """Pack the held positions of `x` as (features, positions). Past the sequence's end, the last one repeats."""
        matrix, used = self._matrix(x.shape[3]), self.vectors * self.tile.lanes

        def read(row: Index, features: Index) -> Value:
            position = (self.first + row).at_most(self.held - 1)
            return self.body.value(x, (self.batch, self.head, position, features)) * scale

        for column, feature, value in read_transposed(self.k, used, matrix.rows, self.tile.lanes, read):
            matrix[feature, column] = value
        return matrix

    def _packed(self, x: Node, start: Index, count: Index) -> _Scratch:
        matrix = self._matrix(self.rows, x.shape[3])
        for row in self.k.serial(0, count):
            for features in self.k.vectors(matrix.width, self.tile.lanes):
                matrix[row, features] = self.body.value(x, (self.batch, self.head, start + row, features))
        return matrix

    def _multiply(self, result: _Scratch, packed: _Scratch, transposed: _Scratch, count: Index) -> None:
        """Compute `result = packed @ transposed`."""
        k = self.k
        for tile, left in self._tiles():
            for group in k.serial(0, (count + (tile.mr - 1)) // tile.mr):
                rows = [group * tile.mr + row for row in range(tile.mr)]
                sums = Microkernel(k, tile, result.buffer, [row * result.width + left for row in rows])
                for feature in tile.steps(k, Index(packed.width), packed.width):
                    offsets = [row * packed.width + feature for row in rows]
                    sums.add_outer_product(packed.buffer, offsets, partial(transposed.load, feature, left=left))
                sums.store()

    def _accumulate(self, result: _Scratch, packed: _Scratch, weights: _Scratch, count: Index) -> None:
        """Compute `result += packed.T @ weights`."""
        for tile, left in self._tiles():
            for features in tile.row_groups(self.k, result.rows):
                sums = Microkernel(self.k, tile, result.buffer, [feature * result.width + left for feature in features])
                for row in self.k.serial(0, count):
                    offsets = [row * packed.width + feature for feature in features]
                    sums.add_outer_product(packed.buffer, offsets, partial(weights.load, row, left=left))
                sums.accumulate()

    def _pair(self, streamed: Index, column: Index) -> tuple[Index, Index, Index, Index]:
        held = self.first + column
        return (self.batch, self.head, streamed, held) if self.holds_keys else (self.batch, self.head, held, streamed)

    def _unless_replaced(self, value: Value, streamed: Index, column: Index) -> Value:
        at, mask = self._pair(streamed, column), self.node.inputs[-1]
        read_mask = partial(self.k.padded, partial(self.body.value, mask), at, mask.shape, False)
        return unless_replaced(self.settings, value, at, read_mask)

    def _masked(self, score: Value, streamed: Index, column: Index) -> Value:
        at, bias = self._pair(streamed, column), self.node.inputs[3]
        score = self._unless_replaced(score, streamed, column)
        if filled_with(bias) != 0:
            score = score + self.k.padded(partial(self.body.value, bias), at, bias.shape, 0)
        return finished_score(self.settings, score, at)

    def _dropout(self, streamed: Index, column: Index) -> Callable[[Value], Value]:
        if not self.settings.drops:
            return lambda value: value
        key, p = (self.body.value(x, ()) for x in self.node.inputs[4:6])
        position = index_value(ravel(self._pair(streamed, column), self.scores_shape))
        kept, gain = draw(position, key, math.prod(self.scores_shape), p.dtype) >= p, literal(1, p.dtype) / (-p + 1)
        return lambda value: select(kept, value * gain, 0)

    def _store(self, part: int, matrix: _Scratch, factor: Callable[[Index], Value] | None = None) -> None:
        """Transpose a matrix of (features, held positions) back, and store it as one part of the result."""
        shapes = self.operation.part_shapes(self.node.inputs)
        batch, heads, length, width = shapes[part]

        def read(feature: Index, column: Index) -> Value:
            return matrix[feature, column] * factor(column) if factor else matrix[feature, column]

        for first, count in self.k.block(self.block, self.held, self.tile.nr):
            for features, column, value in read_transposed(self.k, width, count, self.tile.lanes, read):
                offset = ravel((self.batch, first + column, self.head, features), (batch, length, heads, width))
                self.body.store(self.node, (offset + sum(map(math.prod, shapes[:part])),), value)
