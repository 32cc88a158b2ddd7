"""Flash attention on a GPU: the score matrix is never stored.

A work group holds a tile of one head's positions, and streams the other sequence past it in blocks. The forward pass
holds queries. For each block it computes S = Q K.T in registers, updates each query's maximum and total (online
softmax), rescales O, and passes P through local memory to add P V to O. The maximum and 1 / total are saved. From these
the gradients recompute P, and then dS = P * (dO V.T - sum(O * dO)). One kernel holds queries and sums dQ = dS K.
Another holds keys and sums dK = dS.T Q and dV = P.T dO. So each result has one writer, and needs no atomics.
"""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce

from gradkiln._dtypes import int32
from gradkiln.graph.node import Node, ancestors, substitute
from gradkiln.kernels.algorithms import Attribute, KernelAlgorithm, KernelOp
from gradkiln.kernels.attention_masks import (
    causal_lookahead,
    finished_score,
    unless_replaced,
    visible_ranges,
    with_ranges,
)
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.gpu.attention_tile import AttentionTile, HeadRows, Sums
from gradkiln.kernels.gpu.attention_tiling import AttentionSizes, AttentionTiling, choose_tiling
from gradkiln.kernels.gpu.device_limits import MAX_LANES, GpuLimits, vector_width
from gradkiln.kernels.implicit_gemm import label_and_flops
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, ravel
from gradkiln.loops.libm import exp
from gradkiln.loops.values import (
    Value,
    build_vector,
    index_value,
    literal,
    maximum,
    minimum,
    multiply_add,
    pick,
    select,
    within,
)
from gradkiln.ops.attention import HEADS_INSIDE, AttentionForward, AttentionKeyValueGradient, AttentionPass
from gradkiln.ops.concatenation import concatenate
from gradkiln.ops.constants import filled_with
from gradkiln.ops.random import draw
from gradkiln.ops.views import permute, reshape


def attention_algorithms(limits: GpuLimits) -> list[KernelAlgorithm]:
    def tiling(node: Node) -> AttentionTiling | None:
        return choose_tiling(AttentionSizes.of(_pass_of(node), node).at_typical_sizes(), limits)

    def streamed(node: Node, frozen: Container[Node]) -> Node:
        chosen = tiling(node)
        assert chosen is not None
        ranges = visible_ranges(node, 2 if isinstance(node.op, AttentionKeyValueGradient) else 3)[:2]
        kernel_op = GpuFlashAttention(
            operation=_pass_of(node), tiling=chosen, has_ranges=bool(ranges), **label_and_flops(node)
        )
        return Node(kernel_op, with_ranges(node, ranges), node.shape, node.dtype)

    # Small batches get smaller tiles, which changes when sums are rescaled, and so their rounding.
    attributes = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH
    by_shape = attributes | Attribute.USABLE_DEPEND_ON_SHAPE
    return [
        KernelAlgorithm("streamed", streamed, lambda x: tiling(x) is not None, by_shape),
        KernelAlgorithm("plain", _plain, attributes=attributes),
    ]


def _pass_of(node: Node) -> AttentionPass:
    assert isinstance(node.op, AttentionPass)
    return node.op


def _plain(node: Node, frozen: Container[Node]) -> Node:
    parts = [reshape(permute(part, HEADS_INSIDE), (-1,)) for part in _pass_of(node).parts(node.inputs)]
    result = concatenate(parts, 0)
    # The decomposition pass has already run, so the composite operators made here are decomposed here.
    made = ancestors([result], lambda x: x.serial > node.serial)
    return substitute([result], made, lambda x, _: x.op.decompose(x) or x)[0]


@dataclass(frozen=True, kw_only=True)
class GpuFlashAttention(KernelOp):
    operation: AttentionPass
    tiling: AttentionTiling
    has_ranges: bool

    takes_epilogue = False

    def reads(self, node: Node, operand: int) -> float:
        sizes = AttentionSizes.of(self.operation, node)
        holds_keys = isinstance(self.operation, AttentionKeyValueGradient)
        # The bias, the dropout's key and rate, the ranges and the mask are read once.
        if operand in (3, 4, 5) or operand >= self.operation.operand_count:
            times = 1
        elif (operand in (1, 2)) != holds_keys:
            times = ceil_div(sizes.held, self.tiling.held) * len(sizes.compared)
        else:
            times = 1 if self.tiling.resident else ceil_div(sizes.streamed, self.tiling.block)
        return self.passes_over(node, operand, times)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        group = _AttentionGroup(k, node, body, self)
        (group.forward if isinstance(self.operation, AttentionForward) else group.backward)()


class _AttentionGroup:
    def __init__(self, k: Builder, node: Node, body: FusedBody, kernel_op: GpuFlashAttention) -> None:
        self.k, self.node, self.body, self.operation = k, node, body, kernel_op.operation
        self.settings, self.sizes = kernel_op.operation.settings, AttentionSizes.of(kernel_op.operation, node)
        self.holds_keys = isinstance(kernel_op.operation, AttentionKeyValueGradient)
        self.ranges = node.inputs[self.operation.operand_count :][:2] if kernel_op.has_ranges else ()
        tiles = ceil_div(self.sizes.held, kernel_op.tiling.held)
        self.batch, self.head, number = k.parallel(*node.inputs[3].shape[:2], tiles)
        # The last queries see the most keys. They start first, so that short tasks fill the gaps at the end.
        number = tiles - 1 - number if self.settings.causal and not self.holds_keys else number
        self.first = number * kernel_op.tiling.held
        dy = () if isinstance(kernel_op.operation, AttentionForward) else node.inputs[6:7]
        of_queries, of_keys = node.inputs[:1] + dy, node.inputs[1:3]
        held, self.streamed = (of_keys, of_queries) if self.holds_keys else (of_queries, of_keys)
        held_rows = [self._rows(x, self.first) for x in held]
        self.tile = AttentionTile(k, kernel_op.tiling, self.sizes, node.dtype, held_rows)
        # `held` is this thread's positions. Those past the end repeat earlier ones, and are never stored.
        own, length = self.first + self.tile.row, self.sizes.held
        if vector_width(length) == 1:
            self.held = (own + lane(MAX_LANES)).at_most(length - 1)
        else:
            self.held = (own // MAX_LANES).at_most(length // MAX_LANES - 1) * MAX_LANES
            self.held += lane(MAX_LANES)

    def forward(self) -> None:
        k, tile, (keys, values) = self.k, self.tile, self.streamed
        # All threads of a row have the same maximum `row_max`, but each one's `total` covers only its own keys.
        sums, row_max, total = tile.sums(values.shape[3]), tile.filled(-math.inf), tile.filled(0)
        dropout = self._dropout()
        for start in self._blocks():
            products = tile.dot_rows(0, self._rows(keys, start))
            summands = tile.summands(self._rows(values, start))
            scores = [self._score(x, start + column) for x, column in zip(products, tile.columns, strict=True)]
            old_max = k.read(row_max)
            new_max = tile.combined(reduce(_maximum, scores, old_max), _maximum)
            shift = select(new_max > -math.inf, new_max, 0)
            # Rescale the sums so far from the previous maximum to the current one.
            rescale = exp(old_max - shift)
            for register in (total, *(register for vector in sums for register in vector)):
                k.assign(register, k.read(register) * rescale)
            k.assign(row_max, new_max)
            for score, column in zip(scores, tile.columns, strict=True):
                weight = exp(score - shift)
                k.assign(total, k.read(total) + weight)
                tile.store_weight(0, column, *dropout(start + column, [weight]))
            tile.accumulate(0, sums, summands)

        whole, zero = tile.combined(k.read(total), Value.__add__), literal(0, self.node.dtype)
        inverse = literal(1, self.node.dtype) / whole
        if self.settings.zeroes_masked_rows:
            inverse = select(whole.equals(0), zero, inverse)
        self._store(0, sums, inverse)
        with k.when(index_value(tile.across).equals(0)):
            self._store_features(1, ZERO, [select(whole.equals(0), zero, k.read(row_max)), inverse])

    def backward(self) -> None:
        tile, dtype, dropout = self.tile, self.node.dtype, self._dropout()
        sums = [tile.sums(width) for width in self.sizes.summed]
        of_held = None if self.holds_keys else self._statistics(self.held)
        for start in self._blocks():
            operands = [self._rows(x, start) for x in self.streamed]
            products, d_weights = (tile.dot_rows(which, rows) for which, rows in enumerate(operands))
            summands = tile.summands(operands[0])
            for product, d_weight, column in zip(products, d_weights, tile.columns, strict=True):
                row_max, inverse, delta = of_held or self._statistics((start + column).at_most(self.sizes.streamed - 1))
                # A huge score may round to above its stored maximum when it is recomputed.
                weight = exp(minimum(self._score(product, start + column) - row_max, literal(0, dtype))) * inverse
                kept_weight, kept_d_weight = dropout(start + column, [weight, d_weight])
                tile.store_weight(0, column, self._unless_replaced(weight * (kept_d_weight - delta), start + column))
                if self.holds_keys:
                    tile.store_weight(1, column, kept_weight)
            tile.accumulate(0, sums[0], summands)
            if self.holds_keys:
                tile.accumulate(1, sums[1], tile.summands(operands[1]))
        for part, factor in enumerate((self.settings.scale, 1)[: len(sums)]):
            self._store(part, sums[part], literal(factor, dtype))

    def _blocks(self) -> Iterator[Index]:
        """Yield the start of each streamed block that is not wholly masked."""
        tiling = self.tile.tiling
        begin, end = ZERO, Index(ceil_div(self.sizes.streamed, tiling.block))
        lookahead = causal_lookahead(self.settings, self.node, self.body, self.batch, self.head)
        if self.ranges:
            begin, end = self._blocks_in_ranges()
        elif self.settings.causal and self.holds_keys:
            begin = ((self.first - lookahead).clamp(self.sizes.held) // tiling.block).at_most(end.constant)
        elif self.settings.causal:
            last = (self.first + tiling.held - 1).at_most(self.sizes.held - 1) + lookahead
            end = (last // tiling.block + 1).at_most(end.constant)
        for block in self.k.serial(begin, end, unroll=1):
            yield block * tiling.block

    def _blocks_in_ranges(self) -> tuple[Index, Index]:
        """Return the range of blocks that the tile's positions need. All threads find the same, as barriers require."""
        k, tiling, length = self.k, self.tile.tiling, self.sizes.streamed
        begin, end = k.register(literal(length, int32)), k.register(literal(0, int32))
        for position in k.serial(self.first, (self.first + tiling.held).at_most(self.sizes.held), unroll=1):
            at = (self.batch, self.head, *((ZERO, position) if self.holds_keys else (position, ZERO)))
            k.assign(begin, minimum(k.read(begin), self.body.value(self.ranges[0], at)))
            k.assign(end, maximum(k.read(end), self.body.value(self.ranges[1], at)))
        first, stop = (k.read(register).as_index(0, length) for register in (begin, end))
        return first // tiling.block, (stop + (tiling.block - 1)) // tiling.block

    def _rows(self, x: Node, first: Index) -> HeadRows:
        return HeadRows(lambda *at: self.body.value(x, (self.batch, self.head, *at)), x.shape[2], x.shape[3], first)

    def _statistics(self, query: Index) -> list[Value]:
        """Return a query's maximum score, the reciprocal of its softmax denominator, and its sum of `y * dy`."""
        statistics, deltas = self.node.inputs[7:9]
        places = (statistics, 0), (statistics, 1), (deltas, 0)
        return [self.body.value(x, (self.batch, self.head, query, Index(which))) for x, which in places]

    def _pair(self, streamed: Index) -> Position:
        return (self.batch, self.head, *((streamed, self.held) if self.holds_keys else (self.held, streamed)))

    def _unless_replaced(self, value: Value, streamed: Index) -> Value:
        at = self._pair(streamed.at_most(self.sizes.streamed - 1))
        return unless_replaced(self.settings, value, at, partial(self.body.value, self.node.inputs[-1], at))

    def _score(self, product: Value, streamed: Index) -> Value:
        bias, scale, length = self.node.inputs[3], self.settings.scale, self.sizes.streamed
        product = self._unless_replaced(product, streamed)
        if filled_with(bias) == 0:
            score = product * scale
        else:
            score = multiply_add(product, scale, self.body.value(bias, self._pair(streamed.at_most(length - 1))))
        score = finished_score(self.settings, score, self._pair(streamed))
        return select(within(streamed, length), score, -math.inf)

    def _dropout(self) -> Callable[[Index, list[Value]], list[Value]]:
        """Return a function that applies dropout to the values of one streamed position."""
        if not self.settings.drops:
            return lambda streamed, values: values
        shape, (key, p) = self.node.inputs[3].shape, map(partial(self.body.value, at=()), self.node.inputs[4:6])
        gain = self.k.read(self.k.register(literal(1, p.dtype) / (-p + 1)))  # A register keeps this out of the loop.

        def dropped(streamed: Index, values: list[Value]) -> list[Value]:
            kept = draw(index_value(ravel(self._pair(streamed), shape)), key, math.prod(shape), p.dtype) >= p
            return [select(kept, value * gain, 0) for value in values]

        return dropped

    def _store(self, part: int, sums: Sums, factor: Value) -> None:
        for first, registers in zip(self.tile.features(self.sizes.summed[part]), sums, strict=True):
            self._store_features(part, first, [self.k.read(register) * factor for register in registers])

    def _store_features(self, part: int, first: Index, values: Sequence[Value]) -> None:
        """Store adjacent features of this thread's held positions in one part of the result."""
        shapes = self.operation.part_shapes(self.node.inputs)
        (batch, heads, length, width), before = shapes[part], sum(map(math.prod, shapes[:part]))
        lanes = vector_width(width)
        for start in range(0, len(values), lanes):
            with self.k.when(within(first + start, width)):
                for row in range(MAX_LANES):
                    position = self.first + self.tile.row + row
                    at = (self.batch, position, self.head, first + start + lane(lanes))
                    vector = build_vector([pick(value, row) for value in values[start : start + lanes]])
                    with self.k.when(within(position, length)):
                        self.body.store(self.node, (ravel(at, (batch, length, heads, width)) + before,), vector)


def _maximum(a: Value, b: Value) -> Value:
    """Return the maximum, ignoring a NaN in `b`. That NaN still reaches the result through its softmax weight."""
    return select(b > a, b, a)
