"""Transcendental element-wise functions, and rounding to whole numbers."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from gradkiln._dtypes import Array, float64
from gradkiln.graph.node import Node, Reader
from gradkiln.loops import libm, values
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import Elementwise, Operand, add, div, mul, neg, sub, unary, where
from gradkiln.ops.promotion import common_type
from gradkiln.ops.views import detach


class _Branching(Elementwise):
    """A function whose `emit` takes the builder first, so that it can handle rare arguments in a branch."""

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return self.emit(k, operands[0](at))


def _one_minus_square(x: Node) -> Node:
    return mul(sub(1, x), add(1, x))


_numpy_erf = np.vectorize(math.erf, otypes=[float64])

exp2: Elementwise = unary("exp2", np.exp2, libm.exp2, lambda x, y: mul(y, math.log(2)))
expm1: Elementwise = unary("expm1", np.expm1, libm.expm1, lambda x, y: ew.exp(x))
log2: Elementwise = unary("log2", np.log2, libm.log2, lambda x, y: div(1 / math.log(2), x))
log1p: Elementwise = unary("log1p", np.log1p, libm.log1p, lambda x, y: div(1, add(1, x)))
sin: Elementwise = _Branching("sin", np.sin, libm.sin, lambda dy, y, x: [mul(dy, cos(x))], "float", cost=40)
cos: Elementwise = _Branching("cos", np.cos, libm.cos, lambda dy, y, x: [mul(dy, neg(sin(x)))], "float", cost=40)
asin: Elementwise = unary("asin", np.arcsin, libm.asin, lambda x, y: ew.rsqrt(_one_minus_square(x)))
acos: Elementwise = unary("acos", np.arccos, libm.acos, lambda x, y: neg(ew.rsqrt(_one_minus_square(x))))
atan: Elementwise = unary("atan", np.arctan, libm.atan, lambda x, y: div(1, add(mul(x, x), 1)))
sinh: Elementwise = unary("sinh", np.sinh, libm.sinh, lambda x, y: cosh(x))
cosh: Elementwise = unary("cosh", np.cosh, libm.cosh, lambda x, y: sinh(x))
asinh: Elementwise = unary("asinh", np.arcsinh, libm.asinh, lambda x, y: ew.rsqrt(add(mul(x, x), 1)))
acosh: Elementwise = unary("acosh", np.arccosh, libm.acosh, lambda x, y: ew.rsqrt(neg(_one_minus_square(x))))
atanh: Elementwise = unary("atanh", np.arctanh, libm.atanh, lambda x, y: div(1, _one_minus_square(x)))
erf: Elementwise = unary("erf", _numpy_erf, libm.erf, lambda x, y: mul(ew.exp(neg(mul(x, x))), 2 / math.sqrt(math.pi)))
softplus: Elementwise = unary(
    "softplus",
    lambda x: np.logaddexp(0, x),
    lambda x: values.maximum(x, values.literal(0, x.dtype)) + libm.log1p(libm.exp(-abs(x))),
    lambda x, y: ew.sigmoid(x),
)

# The tanh approximation of GELU is `x * sigmoid(x * (a + b * x**2))`, since `(1 + tanh(u)) / 2` is `sigmoid(2 * u)`.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR
_GELU_SATURATION = 30  # Beyond this, that sigmoid is exactly 0 or 1, even in float64.


def _numpy_normal_cdf(x: Array) -> Array:
    return (1 + _numpy_erf(x * math.sqrt(0.5))) / 2


def _normal_density(x: Node) -> Node:
    return mul(ew.exp(mul(mul(x, x), -0.5)), 1 / math.sqrt(2 * math.pi))


def _emit_gated_slope(u: Value, v: Value) -> Value:
    gate = libm.sigmoid(u)
    return values.multiply_add(gate * v, -gate + 1, gate)


def _gated_slope_derivative(dy: Node, y: Node, u: Node, v: Node) -> Sequence[Node]:
    gate = ew.sigmoid(u)
    by_v = mul(dy, mul(gate, sub(1, gate)))
    return [mul(by_v, add(mul(v, sub(1, add(gate, gate))), 1)), by_v]


def _gelu_by_tanh_slope(x: Node, y: Node) -> Node:
    x = ew.clamp(x, -_GELU_SATURATION, _GELU_SATURATION)  # An infinite cube would be multiplied by zero.
    return _gated_slope(*(mul(x, add(mul(mul(x, x), n * GELU_CUBIC), GELU_LINEAR)) for n in (1, 3)))


# These activations and their slopes are each one operator, so that only x is kept for the backward pass.
# This is the derivative of `x * sigmoid(u)`, given `u` and `v = x * du / dx`.
_gated_slope: Elementwise = Elementwise(
    "gated_slope",
    lambda u, v: ew.sigmoid.numpy(u) * (1 + v * ew.sigmoid.numpy(-u)),
    _emit_gated_slope,
    _gated_slope_derivative,
    "float",
    cost=32,
)
gelu_slope: Elementwise = unary(
    "gelu_slope",
    lambda x: _numpy_normal_cdf(x) + x * np.exp(x * x / -2) / math.sqrt(2 * math.pi),
    libm.gelu_slope,
    lambda x, y: mul(_normal_density(x), sub(2, mul(x, x))),
)
gelu: Elementwise = unary("gelu", lambda x: x * _numpy_normal_cdf(x), libm.gelu, lambda x, y: gelu_slope(x))
gelu_by_tanh: Elementwise = unary(
    "gelu_by_tanh",
    lambda x: x * ew.sigmoid.numpy(x * (GELU_LINEAR + GELU_CUBIC * x * x)),
    lambda x: x * libm.sigmoid(x * values.multiply_add(x * x, GELU_CUBIC, GELU_LINEAR)),
    _gelu_by_tanh_slope,
)
silu: Elementwise = unary(
    "silu", lambda x: x * ew.sigmoid.numpy(x), lambda x: x * libm.sigmoid(x), lambda x, y: _gated_slope(x, x), cost=29
)


def tan(x: Node) -> Node:
    return div(sin(x), cos(x))


def log10(x: Node) -> Node:
    x = ew.as_float(x)
    return ew.cast(mul(ew.log(ew.cast(x, float64)), 1 / math.log(10)), x.dtype)


def _has_minus_sign(x: Node) -> Node:
    """Return whether the sign bit is set. The reciprocal reveals it for -0.0."""
    return ew.bitwise_or(ew.less(x, 0), ew.less(div(1, x), 0))


def atan2(y: Operand, x: Operand) -> Node:
    """Return the angle of (x, y). It uses the smaller quotient, so that the gradient stays finite on both axes."""
    dtype = common_type([y, x, 0.0])
    y, x = ew.converted(y, dtype), ew.converted(x, dtype)
    # A point with two infinite coordinates is on a diagonal.
    infinite = ew.equal(ew.minimum(ew.absolute(y), ew.absolute(x)), math.inf)
    y, x = where(infinite, ew.sign(y), y), where(infinite, ew.sign(x), x)
    steep = ew.less(ew.absolute(x), ew.absolute(y))
    numerator, denominator = where(steep, x, y), where(steep, y, x)
    # The angle of the origin has no derivative, and PyTorch gives it a gradient of zero.
    at_origin = ew.equal(denominator, 0)
    angle = atan(div(where(at_origin, detach(numerator), numerator), where(at_origin, 1, denominator)))
    half_turn = where(_has_minus_sign(y), fill(-math.pi, (), dtype), math.pi)
    return where(steep, sub(mul(half_turn, 0.5), angle), where(_has_minus_sign(x), add(angle, half_turn), angle))


def _rounding(name: str, numpy: Callable[[Array], Array]) -> Callable[[Node], Node]:
    op = Elementwise(name, numpy, lambda x: x.unary(name), lambda dy, y, x: [fill(0, x.shape, x.dtype)], "float")
    return lambda x: op(x) if x.dtype.kind == "f" else x


floor, round_to_even = _rounding("floor", np.floor), _rounding("round", np.rint)


def ceil(x: Node) -> Node:
    return neg(floor(neg(x))) if x.dtype.kind == "f" else x


def trunc(x: Node) -> Node:
    return where(ew.less(x, 0), ceil(x), floor(x))


def multiply_no_nan(x: Operand, y: Operand) -> Node:
    zero = ew.equal(y, 0)
    return mul(where(zero, 0, x), where(zero, 0, y))


def divide_no_nan(x: Operand, y: Operand) -> Node:
    zero = ew.equal(y, 0)
    return div(where(zero, 0, x), where(zero, 1, y))
