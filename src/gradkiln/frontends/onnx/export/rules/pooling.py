"""Rules for pooling, and the window geometry that it shares with convolution."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, boolean, float64, int64, is_float, lowest
from gradkiln.frontends.onnx.export.alignment import AlignedNode
from gradkiln.frontends.onnx.export.dynamic_numbers import Number, Unexportable, per_trace, product, varies
from gradkiln.frontends.onnx.export.ir import OnnxValue, converted, emit, literal, vector
from gradkiln.frontends.onnx.export.rules.common import ValueMap, reshaped, rule, shape_of, shaped
from gradkiln.frontends.onnx.export.rules.views import pad
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, window
from gradkiln.ops.adaptive_pooling import OverlapMax, OverlapSums
from gradkiln.ops.constants import Constant, Fill
from gradkiln.ops.pooling import MaxPool, SumPool
from gradkiln.ops.views import Expand, Reshape
from gradkiln.ops.window import Window, span_of


def geometry(node: AlignedNode) -> dict[str, Any]:
    rows = node.fixed(lambda op: [(w.kernel, w.stride, w.dilation) for w in op.windows], "window")
    kernel, strides, dilations = map(list, zip(*rows, strict=True))
    return {"kernel_shape": kernel, "strides": strides} | ({"dilations": dilations} if max(dilations) > 1 else {})


def _per_axis(node: AlignedNode, read: Any) -> list[Number]:
    return [node.number(lambda op, axis=axis: read(op.windows[axis])) for axis in range(len(node.op.windows))]  # type: ignore[misc]


def _windows(node: AlignedNode) -> list[Window]:
    return [w for x in node.nodes for w in getattr(x.op, "windows", ())]


def margins(node: AlignedNode) -> tuple[list[Number], list[Number]]:
    """Return the padding before and after the input along each spatial axis."""
    return _per_axis(node, lambda w: w.before), _per_axis(node, lambda w: w.after)


def is_padded_same(node: AlignedNode) -> bool:
    """Return whether the padding equals `auto_pad=SAME_UPPER`. Runtimes accept that only without dilation."""
    return all(
        w.dilation == 1 and (w.before, w.after) == window.margins(w.size, w.kernel, w.stride, 1, "same")
        for w in _windows(node)
    )


def pad_spatial(
    x: OnnxValue, before: Sequence[Number], after: Sequence[Number], value: OnnxValue | None = None
) -> OnnxValue:
    none = [0] * (len(shape_of(x)) - len(before))
    return pad(x, [*none, *before], [*none, *after], value)


def _padding_attributes(node: AlignedNode, *, counted: bool = False) -> dict[str, Any] | None:
    """Return padding attributes with which every runtime pools the node's windows, or None if there are none.

    In ceil mode runtimes disagree on the last window, and on its size if padding is `counted`. Extra padding at the end
    then replaces that mode.
    """
    (before, after), windows = margins(node), _windows(node)
    if any(map(varies, (*before, *after))):
        return {"auto_pad": "SAME_UPPER"} if is_padded_same(node) else None
    longer = _per_axis(node, lambda w: min(w.after + w.stride, span_of(w.kernel, w.dilation)) - 1)
    ceil_mode = [] if counted else [(after, math.ceil)]
    for at_end, rounded in [(after, math.floor), *ceil_mode, (longer, math.floor)]:
        if all(
            max(w.before, amount) < w.kernel
            and w.outputs == rounded((w.size + w.before + amount - span_of(w.kernel, w.dilation)) / w.stride) + 1
            for w, amount in zip(windows, itertools.cycle(at_end))
        ):
            return {"pads": [*before, *at_end]} | ({"ceil_mode": 1} if rounded is math.ceil else {})
    return None


def overhang(w: Window) -> int:
    """Return how far the last window reaches beyond the end of the input."""
    return (w.outputs - 1) * w.stride + span_of(w.kernel, w.dilation) - w.before - w.size


def _padded_explicitly(node: AlignedNode, x: OnnxValue, value: float) -> OnnxValue:
    after = []
    for amount, stride in zip(_per_axis(node, overhang), geometry(node)["strides"], strict=True):
        # Extra padding of less than a stride adds no window, so the largest amount may serve all sizes as a constant.
        is_bounded = varies(amount) and max(amount) - min(amount) < stride
        after.append(max(amount) if is_bounded else amount)
    return pad_spatial(x, margins(node)[0], after, literal(value, x.dtype))


def _pooled(op_type: str, node: AlignedNode, x: OnnxValue, **attributes: Any) -> OnnxValue:
    """Emit a pooling node. ONNX pools every axis after the first two, so other leading axes are reshaped to two."""
    axes, shape = len(node.op.windows), shape_of(x)
    leading = shape[:-axes] if len(shape) == axes + 2 else (1, product(shape[:-axes]))
    y = emit(op_type, reshaped(x, (*leading, *shape[-axes:])), **geometry(node), **attributes)
    if y.producer and op_type == "AveragePool" and "dilations" in y.producer.attributes:
        y.producer.opset = 19  # opset 19 added AveragePool's dilations
    return reshaped(shaped(y, (*leading, *node.shape[-axes:])), node.shape)


@rule(MaxPool)
def _max_pool(lowered: ValueMap, node: AlignedNode) -> OnnxValue:
    x, axes, rank = lowered[node.inputs[0]], len(node.op.windows), len(node.shape)
    is_global = all((w.kernel, w.before, w.outputs, w.dilation) == (w.size, 0, 1, 1) for w in _windows(node))
    if is_global and is_float(x.dtype) and not node.op.winner:
        return emit("GlobalMaxPool", x) if rank == axes + 2 else emit("ReduceMax", x, literal(range(rank - axes, rank)))
    padding = _padding_attributes(node)
    floats = x if is_float(x.dtype) else converted(x, float64)
    if node.op.winner:
        # Raising -inf to the lowest finite number keeps the padding from tying with a real value.
        finite_min = literal(float(np.finfo(floats.dtype).min), floats.dtype)
        floats = shaped(emit("Max", floats, finite_min), shape_of(x))
        return converted(_argmax_taps(node, _padded_explicitly(node, floats, -math.inf)), node.dtype)
    floats = floats if padding else _padded_explicitly(node, floats, lowest(x.dtype))
    return converted(_pooled("MaxPool", node, floats, **padding or {}), node.dtype)


def _argmax_taps(node: AlignedNode, x: OnnxValue) -> OnnxValue:
    """Return the index of the first tap that holds each window's maximum."""
    attributes, rank, taps = geometry(node), len(node.shape), []
    strides, windows = attributes["strides"], node.op.windows
    axes = range(rank - len(strides), rank)
    for tap in itertools.product(*map(range, attributes["kernel_shape"])):
        starts = [place * w.dilation for place, w in zip(tap, windows, strict=True)]
        stops = [
            per_trace(lambda n, a, s: a + (n - 1) * s + 1, *row)
            for row in zip(node.shape[axes[0] :], starts, strides, strict=True)
        ]
        picked = emit("Slice", x, literal(starts), vector(stops), literal(list(axes)), literal(strides))
        taps.append(emit("Unsqueeze", picked, literal([0])))
    return emit("ArgMax", emit("Concat", *taps, axis=0), axis=0, keepdims=0, dtype=int64)


@rule(SumPool)
def _sum_pool(lowered: ValueMap, node: AlignedNode) -> OnnxValue:
    mean = _pooled("AveragePool", node, _padded_explicitly(node, lowered[node.inputs[0]], 0))
    return emit("Mul", mean, literal(math.prod(geometry(node)["kernel_shape"]), node.dtype))


@rule(OverlapMax, OverlapSums)
def _overlap(lowered: ValueMap, node: AlignedNode) -> OnnxValue | None:
    axis, (x, *winners) = node.fixed(lambda op: op.axis, "axis"), node.inputs
    if varies(x.shape[axis]) or varies(node.shape[axis]):
        raise Unexportable("the windows of adaptive pooling depend on the sizes", by_size=True)
    members, lengths = node.op.cells(node.nodes[0])
    picked = emit("Gather", lowered[x], literal(members), axis=axis)
    if node.op.winner if node.is_a(OverlapMax) else winners:  # only gradients use the positions of the maxima
        return None
    if node.is_a(OverlapMax):
        return emit("ReduceMax", picked, literal([axis + 1]), keepdims=0)
    belongs = np.arange(members.shape[1]) < lengths[:, None]
    belongs = belongs.reshape(members.shape + (1,) * (len(node.shape) - axis - 1))
    terms = emit("Where", literal(belongs, boolean), picked, literal(0, node.dtype), dtype=node.dtype)
    return emit("ReduceSum", terms, literal([axis + 1]), keepdims=0)


def _window_counts(windows: Sequence[Window], with_padding: bool) -> Array:
    def along(w: Window) -> Array:
        low, high = (-w.before, w.size + w.after) if with_padding else (0, w.size)
        return np.sum(np.asarray(((w.positions() >= low) & (w.positions() < high)).array()), 1)

    return reduce(np.multiply.outer, map(along, windows))


def _skip_traced_views(node: Node) -> Node:
    return _skip_traced_views(node.inputs[0]) if isinstance(node.op, Expand | Reshape) else node


@rule(ew.div, first=True)
def _average_pool(lowered: ValueMap, node: AlignedNode) -> OnnxValue | None:
    """Match a SumPool divided by the number of elements in each window, and emit AveragePool."""
    total = node.inputs[0]
    if not total.is_a(SumPool):
        return None
    # At some sizes all counts are equal, and that trace then has a scalar in place of a table.
    tables = [_skip_traced_views(x) for x in node.inputs[1].nodes]
    if not all(isinstance(x.op, Fill | Constant) for x in tables):
        return None
    divisors = [x.op.value if isinstance(x.op, Fill) else x.op.reference(x, []) for x in tables]
    for with_padding in (False, True):
        expected = (_window_counts(getattr(x.op, "windows", ()), with_padding) for x in total.nodes)
        if all(np.shape(a) in ((), b.shape) and np.all(a == b) for a, b in zip(divisors, expected, strict=True)):
            padding = _padding_attributes(total, counted=with_padding)
            return None if padding is None else _averaged(total, lowered[total.inputs[0]], padding, with_padding)
    return None


def _averaged(node: AlignedNode, x: OnnxValue, padding: dict[str, Any], counts_padding: bool) -> OnnxValue:
    before, after = margins(node)
    if not counts_padding or padding.get("pads", [*before, *after]) == [*before, *after]:
        return _pooled("AveragePool", node, x, count_include_pad=int(counts_padding), **padding)
    # The user's padding counts in the average, but the extra padding that replaces ceil mode does not.
    beyond = [long - short for long, short in zip(padding["pads"][len(before) :], after, strict=True)]
    return _pooled("AveragePool", node, pad_spatial(x, before, after), pads=[0] * len(before) + beyond)
