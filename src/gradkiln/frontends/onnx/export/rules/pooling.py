"""Rules for pooling, and the window geometry that it shares with convolution."""

import itertools
import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, float64, int64, is_float, lowest
from gradkiln.frontends.onnx.export.ir import OnnxValue, converted, emit, literal, vector
from gradkiln.frontends.onnx.export.rules.common import (
    ValueMap,
    constants,
    is_a,
    op_of,
    reshaped,
    rule,
    shape_of,
    shaped,
    skip_views,
)
from gradkiln.frontends.onnx.export.rules.views import pad
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import Constant, Fill, filled_with
from gradkiln.ops.pooling import MaxPool, SumPool
from gradkiln.ops.window import Window, span_of
from gradkiln.sizes.dims import is_dynamic, larger, smaller


def geometry(node: Node) -> dict[str, Any]:
    rows = [(w.kernel, w.stride, w.dilation) for w in op_of(node).windows]
    kernel, strides, dilations = map(constants, zip(*rows, strict=True))
    return {"kernel_shape": kernel, "strides": strides} | ({"dilations": dilations} if max(dilations) > 1 else {})


def margins(node: Node) -> tuple[list[int], list[int]]:
    """Return the padding before and after the input along each spatial axis."""
    return [w.before for w in op_of(node).windows], [w.after for w in op_of(node).windows]


def is_padded_same(node: Node) -> bool:
    """Return whether the padding is `auto_pad=SAME_UPPER`. Runtimes need windows without dilation or gaps for that."""

    def is_same(w: Window) -> bool:
        total = larger((w.size - 1) // w.stride * w.stride + w.kernel - w.size, 0)
        return w.dilation == 1 and w.kernel >= w.stride and (w.before, w.after) == (total // 2, total - total // 2)

    return all(map(is_same, op_of(node).windows))


def _has_all_outputs(w: Window, after: int) -> bool:
    """Return whether this much padding after the input gives exactly the window's outputs, at every size."""
    return w.outputs == (w.size + w.before + after - span_of(w.kernel, w.dilation)) // w.stride + 1


def _ceil_mode_padding(w: Window) -> int:
    """Return the padding after the input that has the effect of ceil mode."""
    return smaller(w.after + w.stride, span_of(w.kernel, w.dilation)) - 1


def pad_spatial(x: OnnxValue, before: Sequence[int], after: Sequence[int], value: OnnxValue | None = None) -> OnnxValue:
    none = [0] * (len(shape_of(x)) - len(before))
    return pad(x, [*none, *before], [*none, *after], value)


def _padding_attributes(node: Node, *, counted: bool = False) -> dict[str, Any] | None:
    """Return padding attributes with which every runtime pools the node's windows, or None if there are none.

    In ceil mode runtimes disagree on the last window, and on its size if padding is `counted`. Extra padding at the end
    then replaces that mode.
    """
    (before, after), windows = margins(node), op_of(node).windows
    if is_dynamic(*before, *after):
        is_same = is_padded_same(node) and all(_has_all_outputs(w, w.after) for w in windows)
        return {"auto_pad": "SAME_UPPER"} if is_same else None
    longer = list(map(_ceil_mode_padding, windows))
    for at_end, ceil_mode in [(after, False), *([] if counted else [(after, True)]), (longer, False)]:
        if all(
            max(w.before, amount) < w.kernel and _has_all_outputs(w, amount + (w.stride - 1) * ceil_mode)
            for w, amount in zip(windows, at_end, strict=True)
        ):
            return {"pads": [*before, *at_end]} | ({"ceil_mode": 1} if ceil_mode else {})
    return None


def overhang(w: Window) -> int:
    """Return how far the last window reaches beyond the end of the input."""
    return (w.outputs - 1) * w.stride + span_of(w.kernel, w.dilation) - w.before - w.size


def _padded_explicitly(node: Node, x: OnnxValue, value: float) -> OnnxValue:
    after = []
    for w in op_of(node).windows:
        # Extra padding of less than a stride adds no window, so a constant amount usually serves all sizes.
        options = (w.after, _ceil_mode_padding(w)) if is_dynamic(overhang(w)) else ()
        after.append(next((amount for amount in options if _has_all_outputs(w, amount)), overhang(w)))
    return pad_spatial(x, margins(node)[0], after, literal(value, x.dtype))


def _pooled(op_type: str, node: Node, x: OnnxValue, **attributes: Any) -> OnnxValue:
    """Emit a pooling node. ONNX pools every axis after the first two, so other leading axes are reshaped to two."""
    axes, shape = len(op_of(node).windows), shape_of(x)
    leading = shape[:-axes] if len(shape) == axes + 2 else (1, math.prod(shape[:-axes]))
    y = emit(op_type, reshaped(x, (*leading, *shape[-axes:])), **geometry(node), **attributes)
    if y.producer and op_type == "AveragePool" and "dilations" in y.producer.attributes:
        y.producer.opset = 19  # opset 19 added AveragePool's dilations
    return reshaped(shaped(y, (*leading, *node.shape[-axes:])), node.shape)


@rule(MaxPool)
def _max_pool(lowered: ValueMap, node: Node) -> OnnxValue:
    x, axes, rank = lowered[node.inputs[0]], len(op_of(node).windows), len(node.shape)
    is_global = all((w.kernel, w.before, w.outputs, w.dilation) == (w.size, 0, 1, 1) for w in op_of(node).windows)
    if is_global and is_float(x.dtype) and not op_of(node).winner:
        return emit("GlobalMaxPool", x) if rank == axes + 2 else emit("ReduceMax", x, literal(range(rank - axes, rank)))
    padding = _padding_attributes(node)
    floats = x if is_float(x.dtype) else converted(x, float64)
    if op_of(node).winner:
        # Raising -inf to the lowest finite number keeps the padding from tying with a real value.
        finite_min = literal(float(np.finfo(floats.dtype).min), floats.dtype)
        floats = shaped(emit("Max", floats, finite_min), shape_of(x))
        return converted(_argmax_taps(node, _padded_explicitly(node, floats, -math.inf)), node.dtype)
    floats = floats if padding else _padded_explicitly(node, floats, lowest(x.dtype))
    return converted(_pooled("MaxPool", node, floats, **padding or {}), node.dtype)


def _argmax_taps(node: Node, x: OnnxValue) -> OnnxValue:
    """Return the index of the first tap that holds each window's maximum."""
    attributes, rank, taps = geometry(node), len(node.shape), []
    strides, windows = attributes["strides"], op_of(node).windows
    axes = range(rank - len(strides), rank)
    for tap in itertools.product(*map(range, attributes["kernel_shape"])):
        starts = [place * w.dilation for place, w in zip(tap, windows, strict=True)]
        stops = [a + (n - 1) * s + 1 for n, a, s in zip(node.shape[axes[0] :], starts, strides, strict=True)]
        picked = emit("Slice", x, literal(starts), vector(stops), literal(list(axes)), literal(strides))
        taps.append(emit("Unsqueeze", picked, literal([0])))
    return emit("ArgMax", emit("Concat", *taps, axis=0), axis=0, keepdims=0, dtype=int64)


@rule(SumPool)
def _sum_pool(lowered: ValueMap, node: Node) -> OnnxValue:
    mean = _pooled("AveragePool", node, _padded_explicitly(node, lowered[node.inputs[0]], 0))
    return emit("Mul", mean, literal(math.prod(geometry(node)["kernel_shape"]), node.dtype))


def _window_counts(windows: Sequence[Window], with_padding: bool) -> Array:
    def along(w: Window) -> Array:
        low, high = (-w.before, w.size + w.after) if with_padding else (0, w.size)
        return np.sum(np.asarray(((w.positions() >= low) & (w.positions() < high)).array()), 1)

    return reduce(np.multiply.outer, map(along, windows))


def _counts_elements(divisor: Node, windows: Sequence[Window], with_padding: bool) -> bool:
    """Return whether the divisor is the number of elements in each window."""
    if not is_a(divisor, Fill) and not is_a(divisor, Constant):
        return False
    counts = op_of(divisor).value if is_a(divisor, Fill) else op_of(divisor).array
    if not any(is_dynamic(w.size, w.outputs) for w in windows):
        expected = _window_counts(windows, with_padding)
        return np.shape(counts) in ((), expected.shape) and bool(np.all(counts == expected))
    are_whole = all(_has_all_outputs(w, w.after) and (with_padding or w.before == w.after == 0) for w in windows)
    return are_whole and filled_with(divisor) == math.prod(w.kernel for w in windows)


@rule(ew.div, first=True)
def _average_pool(lowered: ValueMap, node: Node) -> OnnxValue | None:
    """Match a SumPool divided by the number of elements in each window, and emit AveragePool."""
    total = node.inputs[0]
    if not is_a(total, SumPool):
        return None
    for with_padding in (False, True):
        if _counts_elements(skip_views(node.inputs[1]), op_of(total).windows, with_padding):
            padding = _padding_attributes(total, counted=with_padding)
            return None if padding is None else _averaged(total, lowered[total.inputs[0]], padding, with_padding)
    return None


def _averaged(node: Node, x: OnnxValue, padding: dict[str, Any], counts_padding: bool) -> OnnxValue:
    before, after = margins(node)
    if not counts_padding or padding.get("pads", [*before, *after]) == [*before, *after]:
        return _pooled("AveragePool", node, x, count_include_pad=int(counts_padding), **padding)
    # The user's padding counts in the average, but the extra padding that replaces ceil mode does not.
    beyond = [long - short for long, short in zip(padding["pads"][len(before) :], after, strict=True)]
    return _pooled("AveragePool", node, pad_spatial(x, before, after), pads=[0] * len(before) + beyond)
