"""Flash attention: a forward and two gradient passes that never store the scores.

Each pass takes queries (batch, heads, L, D), keys (batch, heads, S, D), values (batch, heads, S, Dv), a bias (batch,
heads, L, S), and dropout's random key and probability. With `AttentionOptions.has_mask`, the last operand is a bool
mask of the bias's shape. With `is_soft`, the last operand says for each head whether future keys may be skipped. A
pass with two results concatenates them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, arithmetic_type
from gradkiln.graph.graph import input_node
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, Operator
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.ops.matmul import matmul
from gradkiln.ops.random import uniform
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import detach, swap_axes, unflatten
from gradkiln.sizes.dims import smaller, typical

# In a result, the heads of one position are adjacent in memory, which suits the projections around attention.
HEADS_INSIDE = (0, 2, 1, 3)
# The largest finite causal bias that counts as a mask. The exponential of half of it is zero, even in float64.
MAX_CAUSAL_BIAS = -2_000
# Flash attention transposes every key. With at least this many keys per query, storing the scores is cheaper.
_MIN_KEYS_PER_QUERY = 4


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    causal: bool
    drops: bool
    # The remaining options reproduce the exact meaning of attention that a model file builds from basic operators.
    # `causal` adds this to the scores of future keys. A finite bias, like -10,000, can be outweighed by a large score.
    causal_bias: float = -math.inf
    # Whether a masked score is replaced, as by `masked_fill`: with `causal_bias` if causal, or else with the bias.
    replaces: bool = False
    # The half-precision type to which scores are rounded. A large bias then absorbs them, or overflows.
    rounding: DType | None = None
    # Whether a query whose scores are all -inf gets zeros. If not, it gets NaN, as from a plain softmax.
    zeroes_masked_rows: bool = True

    @property
    def is_soft(self) -> bool:
        """Whether the causal bias is finite, so that a future key may still get a weight."""
        return self.causal_bias > -math.inf

    @property
    def has_mask(self) -> bool:
        return self.replaces and not self.causal

    def scores(self, operands: Sequence[Node]) -> Node:
        q, k, _, bias = operands[:4]
        return self.masked(ew.add(ew.mul(matmul(q, swap_axes(k)), self.scale), bias), operands)

    def masked(self, scores: Node, operands: Sequence[Node]) -> Node:
        """Apply the mask and the rounding to scores that already include the bias."""
        bias = operands[3]
        if self.has_mask:
            scores = ew.where(operands[-1], bias, scores)
        elif self.causal:
            adds = self.is_soft and not self.replaces
            scores = ew.where(_future(bias), ew.add(scores, self.causal_bias) if adds else self.causal_bias, scores)
        if self.rounding is not None:
            scores = ew.cast(ew.cast(scores, self.rounding), scores.dtype)
        return scores

    def probabilities(self, operands: Sequence[Node]) -> Node:
        scores = self.scores(operands)
        if not scores.size:
            return scores
        top = detach(reduce("max", scores, [3]))
        weights = ew.exp(ew.sub(scores, ew.where(ew.equal(top, -math.inf), 0, top)))
        total = reduce("sum", weights, [3])
        return ew.div(weights, ew.where(ew.equal(top, -math.inf), 1, total) if self.zeroes_masked_rows else total)

    def dropped(self, x: Node, operands: Sequence[Node]) -> Node:
        key, p = operands[4:6]
        return ew.where(ew.less(uniform(key, x.shape, x.dtype), p), 0, ew.div(x, ew.sub(1, p))) if self.drops else x

    def plain_result(self, operands: Sequence[Node]) -> Node:
        return matmul(self.dropped(self.probabilities(operands), operands), operands[2])

    def plain_gradients(self, operands: Sequence[Node], dy: Node) -> list[Node]:
        """Return the gradients of queries, keys, values and bias, in basic operators that store the scores."""
        (q, k, v), weights = operands[:3], self.probabilities(operands)
        d_weights = self.dropped(matmul(dy, swap_axes(v)), operands)
        d_scores = ew.mul(weights, ew.sub(d_weights, reduce("sum", ew.mul(d_weights, weights), [3])))
        replaced = operands[-1] if self.has_mask else _future(d_scores)
        d_products = ew.where(replaced, 0, d_scores) if self.replaces else d_scores
        d_q, d_k = (ew.mul(matmul(a, b), self.scale) for a, b in ((d_products, k), (swap_axes(d_products), q)))
        return [d_q, d_k, matmul(swap_axes(self.dropped(weights, operands)), dy), d_scores]


def hiding_gap(dtype: DType) -> float:
    """Return how far a mask must lower a score. Only a score near overflow could make up for that."""
    return float(np.finfo(arithmetic_type(dtype)).max) / 2


def is_visible(bias: Node) -> Node:
    """Return where a softmax along the last axis can give a weight, if this bias is added to its scores.

    A query whose keys all have the lowest finite bias sees them all, as in the full computation.
    """
    below_top = ew.sub(reduce("max", bias, [len(bias.shape) - 1]), bias)
    return ew.bitwise_not(ew.bitwise_or(ew.equal(bias, -math.inf), ew.less(hiding_gap(bias.dtype), below_top)))


def _future(scores: Node) -> Node:
    """Return a mask that is true where the key comes after the query."""
    return ew.less(iota(scores.shape, 2), iota(scores.shape, 3))


@dataclass(frozen=True)
class AttentionPass(Operator):
    settings: AttentionOptions

    is_materialized = True
    inherits_layout = False
    # The number of operands, apart from the last one of `has_mask` or `is_soft`.
    operand_count = 9

    def parts(self, operands: Sequence[Node]) -> list[Node]:
        """Return the pass's results in basic operators, each with four axes."""
        raise AssertionError(f"{self.name} has no formula")

    def part_shapes(self, operands: Sequence[Node]) -> list[Shape]:
        raise AssertionError(f"{self.name} has no formula")

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        leaves = [input_node(array.shape, array.dtype) for array in arrays]
        parts = evaluate(self.parts(leaves), dict(zip(leaves, arrays, strict=True)))
        return np.concatenate([part.transpose(HEADS_INSIDE).ravel() for part in parts])

    def flops(self, node: Node) -> int:
        """Count two matmuls for each of the three passes. Recomputing the scores is not counted as useful work."""
        q, _, v, bias = node.inputs[:4]
        queries, keys = bias.shape[2:]
        seen = smaller(queries, keys)  # Of these first keys, query n sees n + 1.
        pairs = seen * (seen + 1) // 2 + (queries - seen) * keys if self.settings.causal else queries * keys
        return 2 * math.prod(bias.shape[:2]) * pairs * (q.shape[3] + v.shape[3])

    def run(self, operands: Sequence[Node]) -> list[Node]:
        shapes = self.part_shapes(operands)
        return unflatten(Node(self, operands, [sum(map(math.prod, shapes))], operands[0].dtype), shapes, HEADS_INSIDE)


class AttentionForward(AttentionPass):
    """Computes the result and the *statistics*: each query's top score and inverse total weight (0 if all masked).

    A single log-sum-exp is not enough: beside a top score of -1e9, a common mask value, the total would round away.
    """

    operand_count = 6

    def part_shapes(self, operands: Sequence[Node]) -> list[Shape]:
        return [(*operands[0].shape[:3], width) for width in (operands[2].shape[3], 2)]

    def parts(self, operands: Sequence[Node]) -> list[Node]:
        weights, top = self.settings.probabilities(operands), reduce("max", self.settings.scores(operands), [3])
        shift, inverse_total = ew.where(ew.equal(top, -math.inf), 0, top), reduce("max", weights, [3])
        statistics = ew.where(ew.equal(iota((2,), 0), 0), shift, inverse_total)
        return [self.settings.plain_result(operands), statistics]


class AttentionQueryGradient(AttentionPass):
    """Both gradient passes take three more operands before the mask: dy, the statistics and `sum(result * dy)`."""

    def part_shapes(self, operands: Sequence[Node]) -> list[Shape]:
        return [operands[0].shape]

    def parts(self, operands: Sequence[Node]) -> list[Node]:
        return self.settings.plain_gradients(operands, operands[6])[:1]


class AttentionKeyValueGradient(AttentionPass):
    def part_shapes(self, operands: Sequence[Node]) -> list[Shape]:
        return [operands[1].shape, operands[2].shape]

    def parts(self, operands: Sequence[Node]) -> list[Node]:
        return self.settings.plain_gradients(operands, operands[6])[1:3]


class AttentionGradient(AttentionPass):
    """Both gradient passes in one. The compiler merges them for a device whose kernels gain by it."""

    def part_shapes(self, operands: Sequence[Node]) -> list[Shape]:
        return [x.shape for x in operands[:3]]

    def parts(self, operands: Sequence[Node]) -> list[Node]:
        return self.settings.plain_gradients(operands, operands[6])[:3]

    def flops(self, node: Node) -> int:
        return 2 * super().flops(node)


def _has_few_queries(operands: Sequence[Node]) -> bool:
    """Return whether basic operators are the better choice. Their scores then take no more memory than the keys."""
    queries, depth, keys = map(typical, (*operands[0].shape[2:], operands[1].shape[2]))
    return queries <= min(depth, keys // _MIN_KEYS_PER_QUERY)


@dataclass(frozen=True)
class Attention(Operator):
    """Ties the forward pass's two results to its operands, so that autodiff finds them. `decompose` removes it."""

    settings: AttentionOptions

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return arrays[0]

    def decompose(self, node: Node) -> Node | None:
        operands = node.inputs[2:]
        return self.settings.plain_result(operands) if _has_few_queries(operands) else node.inputs[0]

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        result, statistics, *operands = node.inputs
        if _has_few_queries(operands):
            return self.differentiable_gradient(node, dy)
        extended = [*operands[:6], dy, statistics, reduce("sum", ew.mul(dy, result), [3]), *operands[6:]]
        d_query = AttentionQueryGradient(self.settings).run(extended)
        fused = d_query + AttentionKeyValueGradient(self.settings).run(extended)
        # The bias's gradient is as large as the scores; it is computed only if the bias is trained.
        return [None, None, *fused, self.settings.plain_gradients(operands, dy)[3], *[None] * len(operands[4:])]

    def differentiable_gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [None, None, *self.settings.plain_gradients(node.inputs[2:], dy), *[None] * len(node.inputs[6:])]


def _can_skip_future_keys(q: Node, k: Node, settings: AttentionOptions) -> Node:
    """Return, for each head, whether the weights of future keys are certain to underflow to zero.

    No score exceeds the largest query norm times the largest key norm, scaled. If that is below a quarter of
    `-causal_bias`, every future key scores at least `-causal_bias / 2` below the first key, which all queries see.
    """
    norms = (ew.sqrt(reduce("max", reduce("sum", ew.mul(x, x), [3]), [2])) for x in (q, k))
    return ew.less(ew.mul(ew.mul(*norms), settings.scale), -settings.causal_bias / 4)


def attention(operands: Sequence[Node], settings: AttentionOptions) -> Node:
    if not all(x.size for x in operands):
        return settings.plain_result(operands)
    if settings.is_soft:
        operands = [*operands, _can_skip_future_keys(operands[0], operands[1], settings)]
    result, statistics = AttentionForward(settings).run(operands)
    return Node(Attention(settings), [result, statistics, *operands], result.shape, result.dtype)
