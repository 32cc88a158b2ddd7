"""Bessel functions of the orders 0 and 1, and the Airy function.

Up to `_NEAR` they are power series. Beyond it they are an exponential or a wave, times a smooth amplitude that is
approximated as a function of 1 / x.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import DType
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, transcendental as fn
from gradkiln.ops.composite import Composite
from gradkiln.ops.elementwise import add, div, mul, neg, sub, where
from gradkiln.ops.special.approximation import (
    approximated,
    approximated_on_half_line,
    half_line_rule,
    is_infinite,
    polynomial,
)
from gradkiln.ops.special.elementary import sinc

_NEAR, _TERMS = 2.0, 14
# The amplitudes hold from here on. The Airy function's phase at `_NEAR` is 1.89.
_MIN_PHASE = 1.8
_MIDDLE = 8.0


def _amplitude(order: float, c: complex) -> complex:
    """Return the mean of `(1 + c * u)**(order - 1/2)` under the gamma distribution of the shape `order + 1/2`."""
    points, weights = half_line_rule(-5, 4.5, 1 / 32)
    terms = weights * np.exp(-points) * (points * (1 + c * points)) ** (order - 0.5)
    return complex(terms.sum()) / math.gamma(order + 0.5)


def _decay_amplitude(order: float, inverse: float) -> float:
    return _amplitude(order, inverse / 2).real


def _cosine_amplitude(order: float, inverse: float) -> float:
    return _amplitude(order, 0.5j * inverse).real


def _sine_amplitude(order: float, inverse: float) -> float:
    return _amplitude(order, 0.5j * inverse).imag


def _decay(order: float, x: Node, precision: DType) -> Node:
    """Return `K(x) * exp(x) * sqrt(2 * x / pi)`."""
    return approximated(_decay_amplitude, div(1, x), 0, 1 / _MIN_PHASE, precision, order)


def _wave(order: float, x: Node, phase: float, precision: DType) -> Node:
    """Return the real part of the amplitude times `exp(i * (x - phase))`. A large x would lose the phase in a sum."""
    parts = (_cosine_amplitude, _sine_amplitude)
    p, q = (approximated(part, div(1, x), 0, 1 / _MIN_PHASE, precision, order) for part in parts)
    c, s = math.cos(phase), math.sin(phase)
    return add(mul(fn.cos(x), add(mul(p, c), mul(q, s))), mul(fn.sin(x), sub(mul(p, s), mul(q, c))))


def _series(order: int, x: Node, sign: int, *, with_logarithm: bool = False) -> Node:
    """Return the power series of I (`sign` 1) or J (-1), or the series with logarithms that K and Y have."""
    square = mul(mul(x, x), sign / 4)
    plain = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_TERMS)]
    result = polynomial(square, plain)
    if with_logarithm:
        digammas = [math.fsum(1 / n for n in range(1, k + 1)) - np.euler_gamma for k in range(_TERMS + 1)]
        weighted = [term * (digammas[k] + digammas[k + order]) / 2 for k, term in enumerate(plain)]
        result = sub(mul(ew.log(mul(x, 0.5)), result), polynomial(square, weighted))
    return mul(result, mul(x, 0.5)) if order else result


def _levelled_i(order: int, u: float) -> float:
    """Return `I(x) * exp(-x) * (1 + x)**(order + 1/2) / x**order`, for the x that maps to `u`."""
    x = _MIDDLE / u - _MIDDLE
    if x < 25:
        terms = [0.5**order * math.exp(-x)]
        for k in range(1, 80):
            terms.append(terms[-1] * x * x / (4 * k * (k + order)))
    else:
        terms = [1 / (math.sqrt(2 * math.pi * x) * x**order)]
        for k in range(1, 40):
            terms.append(terms[-1] * ((2 * k - 1) ** 2 - 4 * order) / (8 * k * x))
    return math.fsum(terms) * (1 + x) ** (order + 0.5)


@dataclass(frozen=True)
class BesselI(Composite):
    """The modified function of the first kind. If it `is_scaled`, it is multiplied by `exp(-|x|)`."""

    n: int  # The order.
    is_scaled: bool = False

    def formula(self, precision: DType, *operands: Node) -> Node:
        (x,) = operands
        size = ew.absolute(x)
        level = approximated_on_half_line(_levelled_i, size, _MIDDLE, precision, self.n)
        result = div(level, ew.sqrt(add(size, 1)))
        if self.n:
            result = mul(result, div(ew.sign(x), add(div(1, size), 1)))
        return result if self.is_scaled else mul(result, ew.exp(size))

    def slopes(self, y: Node, *operands: Node) -> Sequence[Node]:
        (x,) = operands
        slope = BesselI(1 - self.n, self.is_scaled)(x)
        if self.n:
            is_zero = ew.equal(x, 0)
            slope = sub(slope, where(is_zero, 0.5, div(y, where(is_zero, 1, x))))
        return [sub(slope, mul(ew.sign(x), y)) if self.is_scaled else slope]


@dataclass(frozen=True)
class BesselK(Composite):
    """The modified function of the second kind. If it `is_scaled`, it is multiplied by `exp(x)`."""

    n: int  # The order.
    is_scaled: bool = False

    def formula(self, precision: DType, *operands: Node) -> Node:
        (x,) = operands
        series = _series(self.n, x, 1, with_logarithm=True)
        near = where(ew.equal(x, 0), math.inf, add(div(1, x), series) if self.n else neg(series))
        far = mul(_decay(self.n, x, precision), ew.sqrt(div(math.pi / 2, x)))
        near, far = (mul(near, ew.exp(x)), far) if self.is_scaled else (near, mul(far, ew.exp(neg(x))))
        return where(ew.less_equal(x, _NEAR), near, far)

    def slopes(self, y: Node, *operands: Node) -> Sequence[Node]:
        (x,) = operands
        slope = neg(BesselK(1 - self.n, self.is_scaled)(x))
        if self.n:
            slope = sub(slope, div(y, x))
        return [add(slope, y) if self.is_scaled else slope]


@dataclass(frozen=True)
class BesselJ(Composite):
    n: int  # The order.

    def formula(self, precision: DType, *operands: Node) -> Node:
        (x,) = operands
        size, phase = ew.absolute(x), (2 * self.n + 1) * math.pi / 4
        far = mul(_wave(self.n, size, phase, precision), ew.sqrt(div(2 / math.pi, size)))
        return where(ew.less_equal(size, _NEAR), _series(self.n, x, -1), mul(far, ew.sign(x)) if self.n else far)

    def slopes(self, y: Node, *operands: Node) -> Sequence[Node]:
        (x,) = operands
        other, is_zero = BesselJ(1 - self.n)(x), ew.equal(x, 0)
        return [sub(other, where(is_zero, 0.5, div(y, where(is_zero, 1, x)))) if self.n else neg(other)]


@dataclass(frozen=True)
class BesselY(Composite):
    n: int  # The order.

    def formula(self, precision: DType, *operands: Node) -> Node:
        (x,) = operands
        series = _series(self.n, x, -1, with_logarithm=True)
        near = where(ew.equal(x, 0), -math.inf, mul(sub(series, div(1, x)) if self.n else series, 2 / math.pi))
        far = mul(_wave(self.n, x, (2 * self.n + 3) * math.pi / 4, precision), ew.sqrt(div(2 / math.pi, x)))
        return where(ew.less_equal(x, _NEAR), near, far)

    def slopes(self, y: Node, *operands: Node) -> Sequence[Node]:
        (x,) = operands
        other = BesselY(1 - self.n)(x)
        return [where(ew.equal(x, 0), math.inf, sub(other, div(y, x))) if self.n else neg(other)]


class AiryAi(Composite):
    def formula(self, precision: DType, *operands: Node) -> Node:
        (x,) = operands
        # The series follows from the equation y'' = x * y, and from the value and the slope at zero.
        even, odd = [3 ** (-2 / 3) / math.gamma(2 / 3)], [-(3 ** (-1 / 3)) / math.gamma(1 / 3)]
        for n in range(3, 3 * _TERMS, 3):
            even.append(even[-1] / (n * (n - 1)))
            odd.append(odd[-1] / (n * (n + 1)))
        cube, size = mul(mul(x, x), x), ew.absolute(x)
        near = add(polynomial(cube, even), mul(x, polynomial(cube, odd)))
        phase = mul(mul(size, ew.sqrt(size)), 2 / 3)
        decay = mul(mul(_decay(1 / 3, phase, precision), ew.exp(neg(phase))), 0.5)
        far = where(ew.less(x, 0), _wave(1 / 3, phase, math.pi / 4, precision), decay)
        return where(ew.less_equal(size, _NEAR), near, div(far, ew.sqrt(mul(ew.sqrt(size), math.pi))))


def spherical_j0(x: Node) -> Node:
    return where(is_infinite(x), 0, sinc(x, 1))
