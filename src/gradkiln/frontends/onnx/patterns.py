"""Recognises layer norm, GELU and attention that an exporter has decomposed into primitive operators.

Patterns are matched on traced nodes, not on ONNX nodes, so shapes are known and most differences between exporters are
gone. The matched nodes become dead code. For finite operands, a match changes values and gradients only by rounding.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from gradkiln._dtypes import DType, float64, int64, is_half
from gradkiln.frontends.onnx.triangles import value_on_triangle
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops import elementwise as ew, transcendental as fn
from gradkiln.ops.attention import MAX_CAUSAL_BIAS, AttentionOptions, attention
from gradkiln.ops.constants import SizeValue, constant, fill, filled_with
from gradkiln.ops.matmul import Matmul, matmul
from gradkiln.ops.normalization import Softmax, standardize
from gradkiln.ops.reduction import Reduce, count
from gradkiln.ops.views import Expand, Identity, Reshape, expand, reshape, swap_axes
from gradkiln.sizes.dims import is_dynamic, is_one, same_shape

# A match looks through at most this many nodes, which bounds the time spent on expressions that do not match.
MAX_DEPTH = 12
# Sample points that cover GELU's curved part, and magnitudes at which a small extra term would show.
_PROBES = np.concatenate([np.linspace(-6.1, 6.3, 32), np.geomspace(1e-6, 1e9, 16), -np.geomspace(1e-6, 1e9, 16)])


def recognise(node: Node) -> Node | None:
    """Return a fused operator that computes the node, or None. For half precision its result is float32."""
    node = _skip_casts(node.inputs[0] if isinstance(node.op, ew.Cast) and is_half(node.dtype) else node)
    if node.dtype.kind != "f" or not node.size:
        return None
    if type(node.op) is Matmul:
        return _attention(node)
    return (_layer_norm(node) or _gelu(node)) if node.op in (ew.mul, ew.div) else None


def _skip_casts(x: Node) -> Node:
    """Skip identities, and roundings to half precision that are widened again at once."""
    while True:
        if type(x.op) is Identity:
            x = x.inputs[0]
        elif isinstance(x.op, ew.Widen) and type(x.inputs[0].op) is ew.Cast and x.inputs[0].inputs[0].dtype == x.dtype:
            x = x.inputs[0].inputs[0]
        else:
            return x


def _rounding(x: Node) -> DType | None:
    """Return the half-precision type whose rounding `_skip_casts` skips, or None."""
    while type(x.op) is Identity:
        x = x.inputs[0]
    return None if _skip_casts(x) is x else x.inputs[0].dtype


def _tolerance(x: Node) -> float:
    """Return the relative error that results from rounding a few constants to the type of `x`."""
    return 2 * float(np.finfo(x.dtype).eps)


def _operands(x: Node) -> list[Node]:
    return list(map(_skip_casts, x.inputs))


def _operand_orders(x: Node) -> list[list[Node]]:
    """Return the operands of a binary node as they are and, unless it is a division, also swapped."""
    operands = _operands(x)
    return [operands] if x.op is ew.div else [operands, operands[::-1]]


def _skip_expands(x: Node) -> Node:
    x = _skip_casts(x)
    return _skip_expands(x.inputs[0]) if isinstance(x.op, Expand) else x


def _constant_of(x: Node) -> float | None:
    while x.inputs and (type(x.op) in (Expand, Reshape, Identity, ew.Widen)):
        x = x.inputs[0]
    return filled_with(x)


def _size_of(x: Node) -> float | None:
    while type(x.op) in (Expand, Reshape, Identity):
        x = x.inputs[0]
    return x.op.value if isinstance(x.op, SizeValue) else None


def _split_constant(x: Node, op: ew.Elementwise) -> tuple[Node, float] | None:
    """If `x` is `op` of a tensor and a constant number, in either order, return the tensor and the number."""
    for other, number in _operand_orders(x) if x.op is op else ():
        if (value := _constant_of(number)) is not None:
            return other, value
    return None


def _scaled(x: Node) -> tuple[Node, float] | None:
    """If `x` is a tensor times or over a constant number, return the tensor and the factor."""
    if x.op is ew.div and (divisor := _constant_of(x.inputs[1])):
        return _skip_casts(x.inputs[0]), 1 / divisor
    return _split_constant(x, ew.mul)


# Layer norm


def _layer_norm(node: Node) -> Node | None:
    """Match `(x - mean(x)) / sqrt(variance(x) + eps)`, or the same as a product with a reciprocal."""
    for centred, other in _operand_orders(node):
        root = _skip_expands(other)
        if node.op is ew.mul:
            if root.op is not ew.div or _constant_of(root.inputs[0]) != 1:
                continue
            root = _skip_casts(root.inputs[1])
        shifted = root.op is ew.sqrt and _split_constant(_skip_casts(root.inputs[0]), ew.add)
        if not shifted or not (source := _centring(centred)) or not (variance := _mean(shifted[0])):
            continue
        square, axes = variance
        if axes == source[1] and square.op is ew.mul and all(_centring(x) == source for x in _operands(square)):
            return standardize(source[0], axes, shifted[1])
    return None


def _mean(x: Node) -> tuple[Node, tuple[int, ...]] | None:
    """If `x` is a mean, return its operand and its axes."""
    quotient = _skip_expands(x)
    size = _size_of(quotient.inputs[1]) if quotient.op is ew.div else None
    total, factor = (_skip_casts(quotient.inputs[0]), 0) if size is not None else _scaled(quotient) or (x, 0)
    if not (isinstance(total.op, Reduce) and total.op.kind == "sum"):
        return None
    terms = _skip_casts(total.inputs[0])
    length = count(terms, total.op.axes)
    is_mean = size is length if is_dynamic(length) else math.isclose(factor * length, 1, rel_tol=_tolerance(x))
    return (terms, total.op.axes) if is_mean else None


def _centring(x: Node) -> tuple[Node, tuple[int, ...]] | None:
    """If `x` is `y - mean(y)`, return `y` and the axes of the mean."""
    mean = _mean(x.inputs[1]) if x.op is ew.sub else None
    return mean if mean and mean[0] is _skip_casts(x.inputs[0]) else None


# GELU


def _gelu(node: Node) -> Node | None:
    """Match GELU by evaluating the expression at sample points, since its factors can be grouped in many ways."""
    for x in _factors(node, depth=3):  # enough for any grouping of GELU's factors: x, 0.5 and the curve
        for curve, gelu in ((fn.erf, fn.gelu), (ew.tanh, fn.gelu_by_tanh)):
            probe = constant(_PROBES)
            copy = _substitute_probe(node, x, probe, curve, MAX_DEPTH)
            if copy is not None and any(part.op is curve for part in ancestors([copy])):
                found, expected = evaluate([copy, gelu(probe)], {})
                if (abs(found - expected) <= _tolerance(node) * abs(_PROBES)).all():
                    return gelu(x)
    return None


def _factors(x: Node, depth: int) -> list[Node]:
    parts = [part for part in _operands(x) if _constant_of(part) is None] if depth and x.op in (ew.mul, ew.div) else []
    return parts + [inner for part in parts for inner in _factors(part, depth - 1)]


def _substitute_probe(node: Node, x: Node, probe: Node, curve: ew.Elementwise, depth: int) -> Node | None:
    """Return the expression with `probe` in place of `x`, or None if it has a part that GELU cannot have."""
    if node is x:
        return probe
    if (number := _constant_of(node)) is not None:
        return fill(number, probe.shape, float64)
    if not depth or node.op not in (ew.add, ew.mul, ew.div, curve):
        return None
    operands = []
    for operand in _operands(node):
        if (copy := _substitute_probe(operand, x, probe, curve, depth - 1)) is None:
            return None
        operands.append(copy)
    return Node(node.op, operands, probe.shape, float64)


# Attention


@dataclass(frozen=True)
class _Scores:
    """Attention scores: `scale * product + bias`, or just `bias` where the mask `replaced` is true."""

    product: Node
    scale: float
    bias: Node
    replaced: Node | None = None
    # Whether a term has been added to the product.
    has_addend: bool = False
    # The half-precision type to which the sum was rounded, if any.
    rounding: DType | None = None


def _attention(node: Node) -> Node | None:
    """Match `softmax(scores) @ values`, where the weights may pass through `where(isnan(w), 0, w)`."""
    weights, values = _operands(node)
    zeroes_nan = (
        isinstance(weights.op, ew.Where)
        and _constant_of(weights.inputs[1]) == 0
        and _is_nan_test(*_operands(weights)[::2])
    )
    weights = _skip_head_reshapes(_skip_casts(weights.inputs[2]) if zeroes_nan else weights)
    if weights.op != Softmax(len(weights.shape) - 1) or len(weights.shape) < 3 or len(values.shape) < 3:
        return None
    if (scores := _scores(weights.inputs[0], MAX_DEPTH)) is None:
        return None
    queries, keys = _operands(scores.product)
    if len(keys.shape) < 3 or not queries.size:
        return None
    leading = (math.prod(weights.shape[:-3]), weights.shape[-3])

    def by_head(x: Node) -> Node:
        return reshape(x, leading + x.shape[-2:])

    causal_bias = _causal_bias(scores)
    causal, is_infinite = causal_bias is not None, causal_bias == -math.inf
    bias, replaced = (fill(0, (), node.dtype), None) if causal else (scores.bias, scores.replaced)
    operands = [*map(by_head, (queries, swap_axes(keys), values, expand(bias, weights.shape)))]
    operands += [fill(0, (), int64), fill(0, (), node.dtype)]  # dropout's key and probability, which are unused
    operands += [] if replaced is None else [by_head(expand(replaced, weights.shape))]
    settings = AttentionOptions(
        scores.scale,
        causal,
        drops=False,
        causal_bias=-math.inf if causal_bias is None else causal_bias,
        replaces=scores.replaced is not None and not is_infinite,
        rounding=None if is_infinite else scores.rounding,
        zeroes_masked_rows=zeroes_nan,
    )
    return reshape(attention(operands, settings), node.shape)


def _is_nan_test(test: Node, x: Node) -> bool:
    return test.op is ew.bitwise_not and test.inputs[0].op is ew.equal and _operands(test.inputs[0]) == [x, x]


def _skip_head_reshapes(x: Node) -> Node:
    """Skip reshapes that only join or split the batch and head axes."""
    while isinstance(x.op, Reshape) and same_shape(x.inputs[0].shape[-2:], x.shape[-2:]):
        x = _skip_casts(x.inputs[0])
    return x


def _scores(x: Node, depth: int) -> _Scores | None:
    scores = _unrounded_scores(_skip_casts(x), depth)
    rounding = _rounding(x)
    return replace(scores, rounding=rounding) if scores and scores.has_addend and rounding is not None else scores


def _unrounded_scores(x: Node, depth: int) -> _Scores | None:
    if type(x.op) is Matmul:
        return _Scores(x, 1.0, fill(0, (), x.dtype))
    if not depth:
        return None
    if isinstance(x.op, Reshape) and same_shape((source := x.inputs[0]).shape[-2:], x.shape[-2:]):
        if (inner := _scores(source, depth - 1)) is None:
            return None

        def reshaped(y: Node) -> Node:
            return reshape(expand(y, source.shape), x.shape) if y.shape else y

        return replace(inner, bias=reshaped(inner.bias), replaced=inner.replaced and reshaped(inner.replaced))
    if (scaled := _scaled(x)) and 0 < scaled[1] < math.inf:
        inner = _scores(next(y for y in x.inputs if _skip_casts(y) is scaled[0]), depth - 1)
        if inner is None or inner.rounding is not None:  # the fused kernel cannot scale after rounding
            return None
        bias = inner.bias if filled_with(inner.bias) == 0 else ew.mul(inner.bias, scaled[1])
        return replace(inner, scale=inner.scale * scaled[1], bias=bias)
    if x.op in (ew.mul, ew.div):
        # A trained temperature, or any factor that is the same for all keys, can scale the queries instead.
        for product, factor in _operand_orders(x):
            if type(product.op) is Matmul and all(map(is_one, (factor := _skip_expands(factor)).shape[-1:])):
                queries, keys = product.inputs
                scaled_queries = ew.mul(queries, factor) if x.op is ew.mul else ew.div(queries, factor)
                return _unrounded_scores(matmul(scaled_queries, keys), depth - 1)
    if x.op is ew.add:
        for kept, added in (x.inputs, x.inputs[::-1]):
            if inner := _scores(kept, depth - 1):
                term = _skip_only_expands(added)
                bias = term if filled_with(inner.bias) == 0 else ew.add(inner.bias, term)
                return replace(inner, bias=bias, has_addend=True)
    if isinstance(x.op, ew.Where):
        test, *sides = x.inputs
        for where_true, (filler, kept) in ((True, sides), (False, sides[::-1])):
            if (value := _constant_of(filler)) is not None and (inner := _scores(kept, depth - 1)):
                mask = _skip_expands(test) if where_true else ew.bitwise_not(_skip_expands(test))
                bias = ew.where(mask, value, inner.bias)
                if value == -math.inf:  # adding -inf also gives -inf, so no mask is needed
                    return replace(inner, bias=bias)
                both = mask if inner.replaced is None else ew.bitwise_or(mask, inner.replaced)
                return replace(inner, bias=bias, replaced=both)
    return None


def _skip_only_expands(x: Node) -> Node:
    """Skip broadcasts but keep any rounding to half precision, since that turns a mask of -1e9 into -inf."""
    while type(x.op) in (Identity, Expand):
        x = x.inputs[0]
    return x


def _causal_bias(scores: _Scores) -> float | None:
    """If the bias is a constant causal mask, return its value above the diagonal, so the kernel may skip those keys.

    A value such as -10,000 or -1e9 does not hide a key, since a large score outweighs it. A magnitude of at least half
    the largest float counts as infinite, because a score that outweighs it is about to overflow.
    """
    masks = [] if scores.replaced is None else [scores.replaced]
    if value_on_triangle(scores.bias, upper=False) != 0 or any(value_on_triangle(x, upper=False) != 0 for x in masks):
        return None
    if (value := value_on_triangle(scores.bias, upper=True)) is None:
        return None
    if value <= np.finfo(scores.bias.dtype).min / 2:
        return -math.inf
    return value if value <= MAX_CAUSAL_BIAS and all(value_on_triangle(x, upper=True) for x in masks) else None
