"""Rules for reductions, sorting, softmax and normalisation."""

import math
from collections.abc import Sequence

from gradkiln._dtypes import boolean, float32, int64
from gradkiln.frontends.onnx.export.ir import OnnxNode, OnnxValue, converted, emit, literal, vector, widened
from gradkiln.frontends.onnx.export.rules.common import (
    ValueMap,
    is_a,
    number_in,
    op_of,
    per_channel,
    reshaped,
    rule,
    shaped,
    skip_views,
)
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import Iota, filled_with
from gradkiln.ops.normalization import BatchNorm, LogSoftmax, Mean, Softmax, Variance
from gradkiln.ops.ordering import Argsort, Cumsum
from gradkiln.ops.reduction import Reduce
from gradkiln.ops.views import Reshape
from gradkiln.sizes.dims import is_dynamic


def _mean(x: OnnxValue, axes: Sequence[int], rank: int) -> OnnxValue:
    if rank > 3 and tuple(axes) == tuple(range(2, rank)) and x.dtype == float32:
        return emit("GlobalAveragePool", x)
    return emit("ReduceMean", x, literal(axes)) if axes else emit("Identity", x)


@rule(Reduce)
def _reduce(lowered: ValueMap, node: Node) -> OnnxValue:
    op_type = f"Reduce{op_of(node).kind.capitalize()}"
    x, axes = widened(lowered[node.inputs[0]]), literal(op_of(node).axes)
    result = emit(op_type, x, axes)
    if op_type in ("ReduceMax", "ReduceMin") and x.dtype.kind == "f":
        result = emit("Add", result, _nan_or_zero(x, axes))
    return converted(result, node.dtype)


def _is_not_nan(x: OnnxValue) -> OnnxValue:
    return emit("Equal", x, x, dtype=boolean)


def _nan_or_zero(x: OnnxValue, axes: OnnxValue) -> OnnxValue:
    """Return NaN where the axes hold a NaN, and else 0. A runtime's ReduceMax and ArgMax may ignore NaN."""
    return emit("ReduceSum", emit("Where", _is_not_nan(x), literal(0, x.dtype), x, dtype=x.dtype), axes)


@rule(ew.div, first=True)
def _sum_over_count(lowered: ValueMap, node: Node) -> OnnxValue | None:
    total, count = node.inputs
    reduced = total.inputs[0] if is_a(total, Reshape) else total
    if not is_a(reduced, Reduce) or op_of(reduced).kind != "sum":
        return None
    x, axes = reduced.inputs[0], op_of(reduced).axes
    if number_in(count) != math.prod(x.shape[axis] for axis in axes) or number_in(count) == 0:
        return None
    return reshaped(shaped(_mean(lowered[x], axes, len(x.shape)), reduced.shape), node.shape)


@rule(Reduce, first=True)
def _first_extreme(lowered: ValueMap, node: Node) -> OnnxValue | None:
    """Match the nodes that `ops.reduction.first_extreme` makes, and emit ArgMax or ArgMin."""
    (places,), axes = node.inputs, op_of(node).axes
    if op_of(node).kind != "min" or not is_a(places, ew.Where) or not is_a(places.inputs[1], Iota):
        return None
    hit, positions, beyond = places.inputs
    if not (is_a(hit, ew.bitwise_or) and is_a(hit.inputs[0], ew.equal) and is_a(hit.inputs[1], ew.bitwise_not)):
        return None
    (x, repeated), (is_number,) = hit.inputs[0].inputs, hit.inputs[1].inputs
    extreme = skip_views(repeated)
    if not (
        is_a(is_number, ew.equal) and is_number.inputs == (x, x) and is_a(extreme, Reduce) and extreme.inputs == (x,)
    ):
        return None
    if not axes == op_of(extreme).axes == (op_of(positions).axis,) or number_in(beyond) != x.shape[axes[0]]:
        return None
    op_type = {"max": "ArgMax", "min": "ArgMin"}.get(op_of(extreme).kind)
    if op_type is None:
        return None
    values = lowered[x]
    place = emit(op_type, values, axis=axes[0], dtype=int64)
    first_nan = emit("ArgMin", converted(_is_not_nan(values), float32), axis=axes[0], dtype=int64)
    return emit("Where", _is_not_nan(_nan_or_zero(values, literal(axes))), place, first_nan, dtype=int64)


@rule(Cumsum)
def _cumsum(lowered: ValueMap, node: Node) -> OnnxValue:
    return converted(emit("CumSum", widened(lowered[node.inputs[0]]), literal(op_of(node).axis)), node.dtype)


@rule(Argsort)
def _argsort(lowered: ValueMap, node: Node) -> OnnxValue:
    x, axis, largest = widened(lowered[node.inputs[0]]), op_of(node).axis, op_of(node).descending
    top_k = OnnxNode("TopK", [x, vector([node.shape[axis]])], {"axis": axis, "largest": int(largest)})
    top_k.result(x.dtype)
    return top_k.result(int64)


@rule(Softmax, LogSoftmax)
def _softmax(lowered: ValueMap, node: Node) -> OnnxValue:
    return emit(type(node.op).__name__, lowered[node.inputs[0]], axis=op_of(node).axis)


@rule(Mean, Variance)
def _moment(lowered: ValueMap, node: Node) -> OnnxValue:
    x, axes, rank = lowered[node.inputs[0]], op_of(node).axes, len(node.shape)
    if is_a(node, Variance):
        centred = emit("Sub", x, _mean(x, axes, rank))
        x = emit("Mul", centred, centred)
    return _mean(x, axes, rank)


def _variance_and_epsilon(inverse_deviation: Node) -> tuple[Node, float] | None:
    if not is_a(inverse_deviation, ew.div) or not is_a(root := inverse_deviation.inputs[1], ew.sqrt):
        return None
    (total,) = root.inputs
    if is_a(total, ew.add) and number_in(inverse_deviation.inputs[0]) == 1:
        variance, epsilon = total.inputs
        number = filled_with(epsilon)
        return (variance, number) if isinstance(number, float) else None
    return None


@rule(BatchNorm)
def _normalization(lowered: ValueMap, node: Node) -> OnnxValue | None:
    x, mean, inverse_deviation, weight, bias = node.inputs
    if len(x.shape) < 2 or is_dynamic(x.shape[1]) or not (found := _variance_and_epsilon(inverse_deviation)):
        return None
    variance, epsilon = found
    scale, shift, *statistics = (per_channel(lowered, part, x) for part in (weight, bias, mean, variance))
    if not (scale and shift):
        return None
    if all(statistics):
        return emit("BatchNormalization", lowered[x], scale, shift, *statistics, epsilon=epsilon)
    own = is_a(mean, Mean) and is_a(variance, Variance) and mean.inputs == variance.inputs == (x,)
    if own and x.dtype == float32 and len(x.shape) > 2 and op_of(mean).axes == tuple(range(2, len(x.shape))):
        return emit("InstanceNormalization", lowered[x], scale, shift, epsilon=epsilon)
    return None


@rule(BatchNorm)
def _decomposed_normalization(lowered: ValueMap, node: Node) -> OnnxValue:
    x, mean, inverse_deviation, weight, bias = node.inputs
    y = emit("Mul", emit("Sub", lowered[x], lowered.compact[mean]), lowered.compact[inverse_deviation])
    y = y if number_in(weight) == 1 else emit("Mul", y, lowered.compact[weight])
    return y if number_in(bias) == 0 else emit("Add", y, lowered.compact[bias])
