"""Rules for constants and element-wise operators."""

import math
from collections.abc import Callable

from gradkiln._dtypes import boolean, float32
from gradkiln.frontends.onnx.export.ir import OnnxValue, arange, converted, emit, literal, scalar, vector, widened
from gradkiln.frontends.onnx.export.rules.common import (
    ValueMap,
    broadcast,
    is_a,
    number_in,
    op_of,
    reshaped,
    rule,
    shape_of,
    shaped,
)
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import Constant, Fill, Iota, SizeValue, filled_with
from gradkiln.ops.random import Uniform
from gradkiln.ops.remainder import ExactRemainder
from gradkiln.ops.scan import IsRunning
from gradkiln.ops.transcendental import GELU_CUBIC, GELU_LINEAR

_ALGEBRAIC = ("add", "sub", "mul", "div", "neg", "abs", "sqrt", "pow", "floor", "round", "less", "equal")
_TRIGONOMETRIC = ("sin", "cos", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh")
_EXPONENTIAL = ("exp", "log", "sigmoid", "erf", "softplus")
_DIRECT = {name: name.capitalize() for name in (*_ALGEBRAIC, *_TRIGONOMETRIC, *_EXPONENTIAL)} | {
    "maximum": "Max",
    "minimum": "Min",
    "less_equal": "LessOrEqual",
    "quotient": "Div",
    **{name: f"Bitwise{name.capitalize()}" for name in ("and", "or", "xor", "not")},
}
_LOGICAL = {"add": "Or", "maximum": "Or", "mul": "And", "minimum": "And"} | {
    name: name.capitalize() for name in ("and", "or", "xor", "not")
}


def _with(op_type: str, x: OnnxValue, number: float) -> OnnxValue:
    """Emit a binary operator whose second operand is a number."""
    return emit(op_type, x, literal(number, x.dtype))


def _expm1(x: OnnxValue) -> OnnxValue:
    """Emit `exp(x) - 1`, using a Taylor series near zero, where the subtraction would leave only rounding error."""
    series = emit("Mul", x, _with("Add", emit("Mul", x, _with("Add", _with("Div", x, 6), 0.5)), 1))
    return emit("Where", _near_zero(x), series, _with("Sub", emit("Exp", x), 1), dtype=x.dtype)


def _log1p(x: OnnxValue) -> OnnxValue:
    series = emit("Mul", x, _with("Add", emit("Mul", x, _with("Sub", _with("Div", x, 3), 0.5)), 1))
    return emit("Where", _near_zero(x), series, emit("Log", _with("Add", x, 1)), dtype=x.dtype)


def _near_zero(x: OnnxValue) -> OnnxValue:
    """Test for the range, about eps ** (1 / 4), in which a cubic series is more accurate than the direct formula."""
    return emit("Less", emit("Abs", x), literal(0.02 if x.dtype == float32 else 1e-4, x.dtype), dtype=boolean)


def _clip(x: OnnxValue, low: OnnxValue, high: OnnxValue) -> OnnxValue:
    if low.shape == high.shape == ():
        return emit("Clip", x, low, high)
    return emit("Min", emit("Max", x, low), high)


def _gelu_slope(x: OnnxValue) -> OnnxValue:
    below = _with("Mul", _with("Add", emit("Erf", _with("Div", x, math.sqrt(2))), 1), 0.5)
    density = _with("Div", emit("Exp", _with("Mul", emit("Mul", x, x), -0.5)), math.sqrt(2 * math.pi))
    return emit("Add", below, emit("Mul", x, density))


def _gelu_by_tanh(x: OnnxValue) -> OnnxValue:
    gate_input = emit("Mul", x, _with("Add", _with("Mul", emit("Mul", x, x), GELU_CUBIC), GELU_LINEAR))
    return emit("Mul", x, emit("Sigmoid", gate_input))


def _gated_slope(u: OnnxValue, v: OnnxValue) -> OnnxValue:
    return emit("Mul", emit("Sigmoid", u), _with("Add", emit("Mul", v, emit("Sigmoid", emit("Neg", u))), 1))


_COMPOSED: dict[str, Callable[..., OnnxValue]] = {
    "relu": lambda x: emit("Relu", x) if x.dtype.kind == "f" else _with("Max", x, 0),
    "hardtanh": _clip,
    "exp2": lambda x: emit("Pow", literal(2, x.dtype), x),
    "log2": lambda x: _with("Div", emit("Log", x), math.log(2)),
    "expm1": _expm1,
    "log1p": _log1p,
    # Runtimes fuse this pattern. The Gelu operator itself would need opset 20.
    "gelu": lambda x: _with("Mul", emit("Mul", x, _with("Add", emit("Erf", _with("Div", x, math.sqrt(2))), 1)), 0.5),
    "gelu_slope": _gelu_slope,
    "gelu_by_tanh": _gelu_by_tanh,
    "gated_slope": _gated_slope,
    "silu": lambda x: emit("Mul", x, emit("Sigmoid", x)),
}


@rule(ew.Elementwise)
def _elementwise(lowered: ValueMap, node: Node) -> OnnxValue | None:
    operands, name = [lowered.compact[x] for x in node.inputs], op_of(node).label
    if name == "quotient" and number_in(node.inputs[0]) == 1:
        # ONNX Runtime turns `1 / b * c` into `c / b`, even for integers.
        divisor = widened(operands[1])
        is_unit = emit("Equal", emit("Abs", divisor), literal(1, divisor.dtype), dtype=boolean)
        y = emit("Mul", divisor, converted(is_unit, divisor.dtype))
    elif operands[0].dtype == boolean and name in _LOGICAL:
        y = emit(_LOGICAL[name], *operands)
    elif name in _COMPOSED:
        y = _COMPOSED[name](*map(widened, operands))
    elif name in _DIRECT:
        y = emit(_DIRECT[name], *map(widened, operands), dtype=boolean if op_of(node).compares else None)
    else:
        return None
    return shaped(converted(y, node.dtype), broadcast(map(shape_of, operands)))


@rule(ew.add, ew.sub, ew.mul, ew.div)
def _noop(lowered: ValueMap, node: Node) -> OnnxValue | None:
    x, number = node.inputs
    neutral = 1 if node.op in (ew.mul, ew.div) else 0
    return lowered.compact[x] if number_in(number) == neutral else None


@rule(ExactRemainder, IsRunning)
def _binary(lowered: ValueMap, node: Node) -> OnnxValue:
    operands = [lowered.compact[x] for x in node.inputs]
    y = emit("Less", *operands, dtype=boolean) if is_a(node, IsRunning) else emit("Mod", *operands, fmod=1)
    return shaped(y, broadcast(map(shape_of, operands)))


def emit_where(condition: OnnxValue, chosen: OnnxValue, otherwise: OnnxValue) -> OnnxValue:
    y = emit("Where", condition, widened(chosen), widened(otherwise), dtype=widened(chosen).dtype)
    return shaped(converted(y, chosen.dtype), broadcast(map(shape_of, (condition, chosen, otherwise))))


@rule(ew.Where)
def _where(lowered: ValueMap, node: Node) -> OnnxValue:
    return emit_where(*(lowered.compact[x] for x in node.inputs))


@rule(ew.Where, first=True)
def _rectifier(lowered: ValueMap, node: Node) -> OnnxValue | None:
    """Match clamps and leaky ReLUs, which are traced as `where`."""
    condition, chosen, otherwise = node.inputs
    if not is_a(condition, ew.less) or node.dtype != float32:
        return None
    (left, right), bound = condition.inputs, filled_with(chosen)
    if bound is not None and left is otherwise and number_in(right) == bound:
        return emit("Clip", lowered[otherwise], lowered.compact[chosen])
    if bound is not None and right is otherwise and number_in(left) == bound:
        return emit("Clip", lowered[otherwise], None, lowered.compact[chosen])
    if number_in(left) == 0 and right is chosen and is_a(otherwise, ew.mul) and otherwise.inputs[0] is chosen:
        slope = otherwise.inputs[1]
        if isinstance(filled_with(slope), float):
            return emit("LeakyRelu", lowered[chosen], alpha=filled_with(slope))
        return emit("PRelu", lowered[chosen], lowered.compact[slope])
    return None


@rule(ew.Cast)
def _cast(lowered: ValueMap, node: Node) -> OnnxValue:
    x = lowered.compact[node.inputs[0]]
    # A half-precision weight is written in that type, not as the float32 master copy that the trace narrows.
    source = x.producer.inputs[0] if x.producer and x.producer.op_type == "Cast" else None
    if source and source.name and source.dtype == node.dtype and node.dtype.itemsize == 2 and x.dtype == float32:
        return source
    return converted(x, node.dtype)


@rule(Fill, SizeValue)
def _fill(lowered: ValueMap, node: Node) -> OnnxValue:
    return scalar(op_of(node).value, node.dtype)


@rule(Iota)
def _iota(lowered: ValueMap, node: Node) -> OnnxValue:
    axis = op_of(node).axis
    return reshaped(arange(node.shape[axis]), (node.shape[axis], *[1] * (len(node.shape) - axis - 1)))


@rule(Constant)
def _constant(lowered: ValueMap, node: Node) -> OnnxValue:
    return literal(op_of(node).array, node.dtype)


@rule(Uniform)
def _uniform(lowered: ValueMap, node: Node) -> OnnxValue:
    return emit("RandomUniformLike", emit("Expand", literal(0, node.dtype), vector(node.shape)))
