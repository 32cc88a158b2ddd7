"""Transcendental functions in vector arithmetic, since LLVM would call libm one lane at a time."""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple

from gradkiln._dtypes import DType, float32, float64, int32, int64
from gradkiln.loops import large_angles
from gradkiln.loops.builder import Builder
from gradkiln.loops.values import Value, literal, maximum, minimum, multiply_add, select


class _Format(NamedTuple):
    integer_type: DType
    mantissa: int
    bias: int
    exp_terms: int
    log_terms: int


# The series of exp and log are cut where the next term is under half a unit in the last place.
_FORMATS = {float32: _Format(int32, 23, 127, 8, 5), float64: _Format(int64, 52, 1023, 14, 11)}

# ln 2 is split in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 355 / 512
_LN2_LOW = -2.1219444005469058277e-4
# Up to this angle, the count of quarter turns is below 2**29, which the fast range reduction needs.
_MAX_FAST_ANGLE = 8e8
# Even in float64, `1 + exp(-2 * x)` rounds to 1 for x above `_SATURATION`, as does `1 + 1 / x**2` above `_HUGE`.
_SATURATION, _HUGE = 20, 1e9

# These minimax polynomials serve GELU in float32. Each keeps the error of the final result near 1e-7.
_EXP2_SERIES = (1, 0.693146978, 0.24022242, 0.0555073376, 0.00967151802, 0.00132647426)  # 2**r, for |r| <= 1 / 2
# log2 Phi(-a), for a >= 0. Up to a = 4.5, Phi also keeps three significant digits.
_LOG2_TAIL = (
    -1, -1.15111101, -0.459145145, -0.0527149367, 0.007405097, -4.09458114e-4, -7.16476222e-5, 1.53938233e-5,
    -8.75879785e-7,
)  # fmt: skip
# log2 (gelu'(-a) / (root - a)), for a >= 0
_SLOPE_ROOT = 0.7517915247
_LOG2_SLOPE = (
    -0.588404556, -0.383188992, -0.560697163, -0.0547572817, 0.0146797106, -2.85460456e-3, 3.47868614e-4, -1.94070608e-5
)  # fmt: skip
# The two logarithms fall steadily until they are -127 at these arguments, where their powers become exactly 0.
_TAIL_END, _SLOPE_END = 11.387, 10.584


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = literal(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        total = multiply_add(total, x, coefficient)
    return total


@cache
def _interpolant(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    from numpy.polynomial import chebyshev

    def samples(points: Any) -> Any:
        return [function((t * (high - low) + high + low) / 2) for t in points]

    series: Any = chebyshev.chebinterpolate(samples, degree)
    return chebyshev.cheb2poly(series).tolist()


def _approx(x: Value, function: Callable[[float], float], low: float, high: float, degrees: tuple[int, int]) -> Value:
    """Approximate `function` on `low..high` by a Chebyshev interpolant. `degrees` are for float32 and float64."""
    centred = multiply_add(x, 2 / (high - low), (low + high) / (low - high))
    return _polynomial(centred, _interpolant(function, low, high, degrees[x.dtype == float64]))


def _clamped(x: Value, limit: float) -> Value:
    return minimum(maximum(x, literal(-limit, x.dtype)), literal(limit, x.dtype))


def _round_scaled(x: Value, scale: float) -> tuple[Value, Value]:
    """Return `round(x * scale)`, as a float and as an integer."""
    form = _FORMATS[x.dtype]
    # Adding this constant pushes the fraction out of the mantissa, whose low bits are then the integer.
    shifter = literal(1.5 * 2.0**form.mantissa, x.dtype)
    shifted = multiply_add(x, scale, shifter)
    return shifted - shifter, shifted.view(form.integer_type) - shifter.view(form.integer_type)


def _scaled_exp(r: Value, whole: Value) -> Value:
    """Return `exp(r) * 2**whole`, for `|r| <= ln 2 / 2`."""
    form = _FORMATS[r.dtype]
    result = _polynomial(r, [1 / math.factorial(i) for i in range(form.exp_terms)])
    # The scale is applied in two factors, because 2**whole alone may overflow where the result does not.
    for part in (whole >> 1, whole - (whole >> 1)):
        result = result * ((part + form.bias) << form.mantissa).view(r.dtype)
    return result


def _exponent_limit(dtype: DType) -> int:
    return _FORMATS[dtype].bias + _FORMATS[dtype].mantissa + 2


def exp(x: Value) -> Value:
    x = _clamped(x, _exponent_limit(x.dtype) * math.log(2))
    n, whole = _round_scaled(x, 1 / math.log(2))
    return _scaled_exp(multiply_add(n, -_LN2_LOW, multiply_add(n, -_LN2_HIGH, x)), whole)


def exp2(x: Value) -> Value:
    x = _clamped(x, _exponent_limit(x.dtype))
    n, whole = _round_scaled(x, 1)
    return _scaled_exp((x - n) * math.log(2), whole)


def expm1(x: Value) -> Value:
    """Return `exp(x) - 1`. Near zero, where the subtraction would cancel, use a series."""
    series = x * _polynomial(x, [1 / math.factorial(i + 1) for i in range(_FORMATS[x.dtype].exp_terms)])
    return select(abs(x) < 0.5, series, exp(x) - 1)


def _logarithm(x: Value, combine: Callable[[Value, Value], Value]) -> Value:
    """Return `combine(n, ln m)`, for `x = m * 2**n` with `m` within a factor of √2 of 1."""
    form = _FORMATS[x.dtype]
    whole = (x.view(form.integer_type) - literal(math.sqrt(0.5), x.dtype).view(form.integer_type)) >> form.mantissa
    m = (x.view(form.integer_type) - (whole << form.mantissa)).view(x.dtype)
    s = (m - 1) / (m + 1)  # ln m = 2 atanh(s)
    series = s * _polynomial(s * s, [2 / (2 * i + 1) for i in range(form.log_terms)])
    special = select(x.equals(0), literal(-math.inf, x.dtype), select(x < 0, literal(math.nan, x.dtype), x))
    return select((x > 0) & (x < math.inf), combine(whole.astype(int32).astype(x.dtype), series), special)


def log(x: Value) -> Value:
    return _logarithm(x, lambda n, rest: multiply_add(n, _LN2_HIGH, multiply_add(n, _LN2_LOW, rest)))


def log2(x: Value) -> Value:
    return _logarithm(x, lambda n, rest: multiply_add(rest, 1 / math.log(2), n))


def log1p(x: Value) -> Value:
    """Return `log(1 + x)`. The quotient compensates for the rounding of `1 + x`."""
    u = x + 1
    return select(u.equals(1) | u.equals(math.inf), x, log(u) * (x / (u - 1)))


def _with_sign_of(x: Value, magnitude: Value) -> Value:
    return select(x < 0, -magnitude, magnitude)


def _over(numerator: float, x: Value) -> Value:
    return literal(numerator, x.dtype) / x


def _nearest_power_of_two(x: Value, scale: float) -> tuple[Value, Value]:
    """Return `n = round(x * scale)` and `2**n`. That is 0 just below the normal exponents, and infinite just above."""
    form = _FORMATS[x.dtype]
    # As in `_round_scaled`, but the integer also gets the exponent's bias, so one shift makes a float of it.
    shifter = literal(1.5 * 2.0**form.mantissa + form.bias, x.dtype)
    shifted = x + shifter if scale == 1 else multiply_add(x, scale, shifter)
    return shifted - shifter, (shifted.view(form.integer_type) << form.mantissa).view(x.dtype)


def _exp_in_parts(x: Value, factor: float) -> tuple[Value, Value, list[float]]:
    """Write `exp(factor * x)` as `2**n * exp(factor * r)`. Return `2**n`, `r`, and the second factor's series in r."""
    n, power_of_two = _nearest_power_of_two(x, factor / math.log(2))
    r = multiply_add(n, -_LN2_LOW / factor, multiply_add(n, -_LN2_HIGH / factor, x))
    return power_of_two, r, [factor**i / math.factorial(i) for i in range(_FORMATS[x.dtype].exp_terms)]


def sigmoid(x: Value) -> Value:
    bias = _FORMATS[x.dtype].bias
    low, high = (literal(n * math.log(2), x.dtype) for n in (-bias - 1, bias))
    power_of_two, r, series = _exp_in_parts(minimum(maximum(x, low), high), -1)
    return _over(1, multiply_add(_polynomial(r, series), power_of_two, 1))


def tanh(x: Value) -> Value:
    power_of_two, r, series = _exp_in_parts(minimum(abs(x), literal(_SATURATION, x.dtype)), 2)
    # This is exp(2 |x|) - 1. The series leaves out its 1, so nothing cancels near zero.
    e = multiply_add(_polynomial(r, series[1:]), r * power_of_two, power_of_two - 1)
    return _with_sign_of(x, e / (e + 2))


def _half_exp(x: Value) -> Value:
    """Return `exp(x) / 2`, even where `exp(x)` overflows."""
    root = exp(x * 0.5)
    return root * 0.5 * root


def sinh(x: Value) -> Value:
    e = expm1(abs(x))
    return _with_sign_of(x, select(abs(x) < _SATURATION, (e + e / (e + 1)) * 0.5, _half_exp(abs(x))))


def cosh(x: Value) -> Value:
    half = _half_exp(abs(x))
    return half + _over(0.25, half)


def asinh(x: Value) -> Value:
    small = log1p(abs(x) + x * x / ((x * x + 1).unary("sqrt") + 1))
    return _with_sign_of(x, select(abs(x) < _HUGE, small, log(abs(x)) + math.log(2)))


def acosh(x: Value) -> Value:
    small = select(x < 1, literal(math.nan, x.dtype), log1p(x - 1 + ((x - 1) * (x + 1)).unary("sqrt")))
    return select(x < _HUGE, small, log(x) + math.log(2))


def atanh(x: Value) -> Value:
    return _with_sign_of(x, log1p(abs(x) * 2 / (-abs(x) + 1)) * 0.5)


def _erf_over_x(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _log_of_scaled_erfc(x: float) -> float:
    return math.log(math.erfc(x) * math.exp(x * x))


def erf(x: Value) -> Value:
    top = 4 if x.dtype == float32 else 6  # Beyond this, the result rounds to 1.
    magnitude = minimum(abs(x), literal(top, x.dtype))
    tail = exp(multiply_add(magnitude, -magnitude, _approx(magnitude, _log_of_scaled_erfc, 1, top, (7, 22))))
    return select(magnitude < 1, x * _approx(x * x, _erf_over_x, 0, 1, (6, 12)), _with_sign_of(x, -tail + 1))


def _exp2_of_polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    exponent = _polynomial(x, coefficients)
    n, power_of_two = _nearest_power_of_two(exponent, 1)
    return _polynomial(exponent - n, _EXP2_SERIES) * power_of_two


def _normal_cdf(x: Value) -> Value:
    return multiply_add(erf(x * math.sqrt(0.5)), 0.5, 0.5)


def gelu(x: Value) -> Value:
    """Return `x * Phi(x)`, which is `max(x, 0) - |x| * Phi(-|x|)`."""
    if x.dtype != float32:
        return x * _normal_cdf(x)
    a = minimum(abs(x), literal(_TAIL_END, float32))
    return multiply_add(-a, _exp2_of_polynomial(a, _LOG2_TAIL), maximum(x, literal(0, float32)))


def gelu_slope(x: Value) -> Value:
    """Return the derivative of `gelu`. Its values at `x` and `-x` add up to 1."""
    if x.dtype != float32:
        return multiply_add(x * (1 / math.sqrt(2 * math.pi)), exp(x * x * -0.5), _normal_cdf(x))
    a = minimum(abs(x), literal(_SLOPE_END, float32))
    left = (-a + _SLOPE_ROOT) * _exp2_of_polynomial(a, _LOG2_SLOPE)
    return select(x < 0, left, -left + 1)


def _atan_over_x(square: float) -> float:
    return math.atan(math.sqrt(square)) / math.sqrt(square)


def atan(x: Value) -> Value:
    t = minimum(abs(x), _over(1, abs(x)))
    angle = t * _approx(t * t, _atan_over_x, 0, 1, (9, 20))
    return _with_sign_of(x, select(abs(x) > 1, -angle + math.pi / 2, angle))


def asin(x: Value) -> Value:
    return atan(x / ((-x + 1) * (x + 1)).unary("sqrt"))


def acos(x: Value) -> Value:
    return atan(((-x + 1) / (x + 1)).unary("sqrt")) * 2


def _parts_of_half_pi() -> list[float]:
    """Split π / 2 into 24-bit pieces, whose products with an integer below 2**29 are exact in float64."""
    rest, parts = Fraction("1.570796326794896619231321691639751442098584699687552910"), []
    for bits in (23, 47, 71, 95, 119):
        parts.append(round(rest * 2**bits) / 2**bits)
        rest -= Fraction(parts[-1])
    return parts


def sin(k: Builder, x: Value, quarter_turns: int = 0) -> Value:
    """Return `sin(x + quarter_turns * π / 2)`."""
    rest = x.astype(float64)
    n, whole = _round_scaled(rest, 2 / math.pi)
    for part in _parts_of_half_pi():
        rest = multiply_add(n, -part, rest)
    angle, quarters = k.register(rest), k.register(whole)
    is_large = abs(x) > _MAX_FAST_ANGLE
    with k.when(is_large):
        exact_rest, exact_whole = large_angles.reduce_angle(x)
        k.assign(angle, select(is_large, exact_rest, rest))
        k.assign(quarters, select(is_large, exact_whole, whole))
    r, quadrant = k.read(angle).astype(x.dtype), (k.read(quarters) + quarter_turns).astype(int32)
    terms = range(6 if x.dtype == float32 else 10)  # Further terms are negligible for |r| <= π / 4.
    sine = r * _polynomial(r * r, [(-1) ** i / math.factorial(2 * i + 1) for i in terms])
    cosine = _polynomial(r * r, [(-1) ** i / math.factorial(2 * i) for i in terms])
    magnitude = select((quadrant & 1).equals(0), sine, cosine)
    return select((quadrant & 2).equals(0), magnitude, -magnitude)


def cos(k: Builder, x: Value) -> Value:
    return sin(k, x, quarter_turns=1)


def power(x: Value, y: Value) -> Value:
    # In float32 the rounding of the logarithm would be magnified by the exponent.
    magnitude = exp(log(abs(x).astype(float64)) * y.astype(float64)).astype(x.dtype)
    magnitude = select(y.equals(0) | abs(x).equals(1), literal(1, x.dtype), magnitude)
    whole, even = y.unary("round").equals(y), (y * 0.5).unary("round").equals(y * 0.5)
    # The test uses the sign bit, since an odd power of -0 is negative too.
    signed = select((x.view(_FORMATS[x.dtype].integer_type) < 0) & whole & ~even, -magnitude, magnitude)
    return select((x < 0) & (x > -math.inf) & ~whole, literal(math.nan, x.dtype), signed)
