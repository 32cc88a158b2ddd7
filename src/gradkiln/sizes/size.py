"""`Size`: a polynomial with integer coefficients, whose factors are symbols, floor divisions, minima and maxima.

Sizes are kept in a normal form and interned, so two that are equal as expressions are one object. One that simplifies
to a constant is a plain `int`, and so a program of fixed shape never meets this class.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, TypeAlias

import numpy as np

from gradkiln.sizes.symbolic import (
    Formula,
    Scope,
    Symbolic,
    apply_sign,
    formula,
    in_scope,
    is_called_by_user,
    newest_scope as scope_of,
)

# A product of factors, in the order of their creation. The empty product stands for the constant term.
Monomial: TypeAlias = tuple["Factor", ...]
Terms: TypeAlias = dict[Monomial, int]
# An `int` or a `Size`. Type checkers see every size as an `int`, as `isinstance` does.
Dim: TypeAlias = Any

_serial = operator.attrgetter("serial")


class Factor:
    """A symbol, whose `kind` is its name, or one of "div", "min", "max" and "bit_length" applied to `operands`."""

    __slots__ = ("kind", "operands", "scope", "serial", "typical", "value")

    def __init__(self, scope: Scope, kind: str, operands: tuple[Dim, ...], value: int, typical: int) -> None:
        self.scope, self.kind, self.operands, self.value, self.typical = scope, kind, operands, value, typical
        self.serial = len(scope.interned)

    def spelled(self, spell: Callable[[Any], str]) -> str:
        parts = list(map(spell, self.operands))
        if self.kind == "div":
            return f"({' // '.join(x if x.isalnum() else f'({x})' for x in parts)})"
        return f"{self.kind}({', '.join(parts)})" if parts else self.kind

    def bounds(self) -> tuple[int, int]:
        if not self.operands:
            return self.scope.ranges[self.kind]
        lows, highs = [lower_bound(x) for x in self.operands], [upper_bound(x) for x in self.operands]
        if self.kind != "div":
            return FUNCTIONS[self.kind](*lows), FUNCTIONS[self.kind](*highs)
        corners = [a // max(b, 1) for a in (lows[0], highs[0]) for b in (lows[1], highs[1])]
        return min(corners), max(corners)


def _remembered(operation: Callable[..., Dim]) -> Callable[..., Dim]:
    """Cache an operation on a size and an integer. Index arithmetic repeats a few of them very often."""

    def cached(self: Size, other: Any) -> Dim:
        if type(other) is not int and not (type(other) is Size and other.scope is self.scope):
            return operation(self, other, is_called_by_user())
        key, results = (operation, id(self), other if type(other) is int else (id(other),)), self.scope.results
        if (result := results.get(key)) is None:
            result = results[key] = operation(self, other, False)
        return result

    return cached


class Size(Symbolic):
    """An integer that is known only at run time. While tracing, `==` is guarded; in the compiler it is structural."""

    __slots__ = ("_bounds", "terms", "typical")
    python_type = int

    def __init__(self, scope: Scope, terms: Terms) -> None:
        self.scope, self.terms = scope, terms
        self.value = self.typical = 0
        for monomial, coefficient in terms.items():
            value = typical = coefficient
            for factor in monomial:
                value, typical = value * factor.value, typical * factor.typical
            self.value, self.typical = self.value + value, self.typical + typical
        self._bounds = (-1, 0, 0)

    def spelled(self, spell: Callable[[Any], str]) -> str:
        parts = []
        for monomial in sorted(self.terms, key=lambda monomial: (-len(monomial), *map(_serial, monomial))):
            scale = abs(self.terms[monomial])
            product = "*".join([str(scale)] * (scale != 1 or not monomial) + list(map(spell, monomial)))
            parts.append(f"{'-' if self.terms[monomial] < 0 else '+'} {product}")
        return " ".join(parts).removeprefix("+ ")

    def symbols(self) -> Iterator[str]:
        for factor in {factor: None for monomial in self.terms for factor in monomial}:
            if not factor.operands:
                yield factor.kind
            yield from (name for x in factor.operands if type(x) is Size for name in x.symbols())

    def bounds(self) -> tuple[int, int]:
        if self._bounds[0] != self.scope.revision:
            self._bounds = self.scope.revision, _lowest(self.terms), -_lowest(_scaled(self.terms, -1))
        return self._bounds[1:]

    def _compare(self, left: Any, relation: str, right: Any) -> bool:
        if isinstance(left, float) or isinstance(right, float):
            return super()._compare(left, relation, right)
        if relation in ("==", "!="):
            is_equal = left is right or (self.scope.is_tracing and self.scope.is_zero(left - right))
            return is_equal == (relation == "==")
        return self.scope.is_negative(left - right - (relation == "<="))

    @_remembered
    def __add__(self, other: Any, by_user: bool = False) -> Dim:
        return _arithmetic("+", self, other, _added)

    __radd__ = __add__

    @_remembered
    def __sub__(self, other: Any, by_user: bool = False) -> Dim:
        return _arithmetic("-", self, other, lambda a, b: _added(a, _scaled(b, -1)))

    @_remembered
    def __rsub__(self, other: Any, by_user: bool = False) -> Dim:
        return _arithmetic("-", other, self, lambda a, b: _added(a, _scaled(b, -1)))

    @_remembered
    def __mul__(self, other: Any, by_user: bool = False) -> Dim:
        if isinstance(other, list | tuple | str):
            return other * self.needed(by_user)
        return _arithmetic("*", self, other, _multiplied)

    __rmul__ = __mul__

    def __pow__(self, other: Any) -> Dim:
        return math.prod([self] * other) if type(other) is int and other >= 0 else formula("**", self, other)

    @_remembered
    def __floordiv__(self, other: Any, by_user: bool = False) -> Dim:
        return _divided(self, other, by_user)

    @_remembered
    def __rfloordiv__(self, other: Any, by_user: bool = False) -> Dim:
        return _divided(other, self, by_user)

    @_remembered
    def __mod__(self, other: Any, by_user: bool = False) -> Dim:
        quotient = _divided(self, other, by_user)
        return quotient if quotient is NotImplemented else self - quotient * other

    @_remembered
    def __rmod__(self, other: Any, by_user: bool = False) -> Dim:
        quotient = _divided(other, self, by_user)
        return quotient if quotient is NotImplemented else other - quotient * self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __index__(self) -> int:
        value: int = self.needed(is_called_by_user())
        return value

    def __floor__(self) -> Dim:
        return self

    __ceil__ = __trunc__ = __floor__


def _is_whole(x: Any) -> bool:
    return isinstance(x, int | np.integer)


def _terms(scope: Scope, x: Dim) -> Terms:
    return x.terms if type(x) is Size and x.scope is scope else {(): int(in_scope(scope, x))}


def from_terms(scope: Scope, terms: Terms) -> Dim:
    terms = {monomial: coefficient for monomial, coefficient in terms.items() if coefficient}
    if not terms or (len(terms) == 1 and () in terms):
        return terms.get((), 0)
    key = frozenset(terms.items())
    found = scope.interned.get(key)
    return scope.interned.setdefault(key, Size(scope, terms)) if found is None else found


def new_symbol(scope: Scope, name: str, value: int, typical: int) -> Dim:
    factor = scope.interned[name] = Factor(scope, name, (), value, typical)
    return from_terms(scope, {(factor,): 1})


def _applied(scope: Scope, kind: str, *operands: Dim) -> Dim:
    key = kind, *((id(x),) if type(x) is Size else x for x in operands)
    if key not in scope.interned:
        # At the typical sizes a guard may not hold, and so a divisor may not be positive.
        function = (lambda a, b: a // max(b, 1)) if kind == "div" else FUNCTIONS[kind]
        numbers = (function(*(getattr(x, name, x) for x in operands)) for name in ("value", "typical"))
        scope.interned.setdefault(key, Factor(scope, kind, operands, *numbers))
    return from_terms(scope, {(scope.interned[key],): 1})


def _arithmetic(sign: str, left: Any, right: Any, combine: Callable[[Terms, Terms], Terms]) -> Dim:
    if not (_is_whole(left) and _is_whole(right)):
        return formula(sign, left, right)
    scope = scope_of(left, right)
    return from_terms(scope, combine(_terms(scope, left), _terms(scope, right)))


def _added(a: Terms, b: Terms) -> Terms:
    total = dict(a)
    for monomial, coefficient in b.items():
        total[monomial] = total.get(monomial, 0) + coefficient
    return total


def _scaled(terms: Terms, scale: int) -> Terms:
    return {monomial: coefficient * scale for monomial, coefficient in terms.items()}


def _multiplied(a: Terms, b: Terms) -> Terms:
    product: Terms = {}
    for left, scale in a.items():
        for right, coefficient in b.items():
            monomial = tuple(sorted(left + right, key=_serial)) if left and right else left or right
            product[monomial] = product.get(monomial, 0) + scale * coefficient
    return product


def _divided(a: Any, b: Any, by_user: bool = False) -> Any:
    if not (_is_whole(a) and _is_whole(b)):
        if not any(isinstance(x, float | np.floating) for x in (a, b)):
            return NotImplemented
        return operator.floordiv(*(x.needed(by_user) if isinstance(x, Symbolic) else x for x in (a, b)))
    scope = scope_of(a, b)
    a, b = (from_terms(scope, _terms(scope, x)) for x in (a, b))
    if type(b) is int:
        return -a // -b if b < 0 else _divided_by_constant(scope, a, b) if b else 0 // b
    if scope.is_tracing and b <= 0:  # The compiler divides only by lengths and strides.
        return -a // -b if b else 0 // 0
    quotient, rest = (from_terms(scope, terms) for terms in _long_division(_terms(scope, a), b.terms))
    for carry in (0, -1):
        if lower_bound(rest - carry * b) >= 0 and upper_bound(rest - carry * b - b) < 0:
            return quotient + carry
    if type(rest) is int and rest in (0, -1):
        return quotient + rest
    return quotient + _applied(scope, "div", rest, b) if len(b.terms) == 1 else _applied(scope, "div", a, b)


def _long_division(dividend: Terms, divisor: Terms) -> tuple[Terms, Terms]:
    def rank(monomial: Monomial) -> tuple[int, ...]:
        return len(monomial), *(-factor.serial for factor in monomial)

    leading = max(divisor, key=rank)
    quotient: Terms = {}
    rest: Terms = {}
    while dividend := {monomial: coefficient for monomial, coefficient in dividend.items() if coefficient}:
        top = max(dividend, key=rank)
        if Counter(leading) <= Counter(top) and dividend[top] % divisor[leading] == 0:
            part = {tuple((Counter(top) - Counter(leading)).elements()): dividend[top] // divisor[leading]}
            quotient, dividend = _added(quotient, part), _added(dividend, _scaled(_multiplied(part, divisor), -1))
        else:
            rest[top] = dividend.pop(top)
    return quotient, rest


def _divided_by_constant(scope: Scope, a: Dim, divisor: int) -> Dim:
    terms = _terms(scope, a)
    rest = {monomial: n for monomial, n in terms.items() if monomial and n % divisor}
    whole = from_terms(scope, {monomial: n // divisor for monomial, n in terms.items() if monomial not in rest})
    constant = terms.get((), 0) % divisor
    if not rest:
        return whole
    if all(n < 0 for n in rest.values()):
        return whole - from_terms(scope, _scaled(rest, -1) | {(): divisor - 1 - constant}) // divisor
    if (common := math.gcd(divisor, *rest.values())) > 1:
        reduced = {monomial: n // common for monomial, n in rest.items()}
        return whole + from_terms(scope, reduced | {(): constant // common}) // (divisor // common)
    numerator = from_terms(scope, rest | {(): constant})
    for (factor, *others), n in rest.items():
        # Nested divisions become one, so that two halvings of an image equal one quartering.
        if n == 1 and not others and factor.kind == "div" and type(inner := factor.operands[1]) is int:
            outside = numerator - from_terms(scope, {(factor,): 1})
            return whole + (factor.operands[0] + outside * inner) // (inner * divisor)
    return whole + _applied(scope, "div", numerator, divisor)


def _lowest(terms: Terms) -> int:
    """Return a lower bound. Each factor is written as its own lower bound plus a part that is never negative."""
    ranges = {factor: factor.bounds() for factor in {factor for monomial in terms for factor in monomial}}
    if all(n > 0 for monomial, n in terms.items() if monomial) and all(low >= 0 for low, _ in ranges.values()):
        return sum(n * math.prod(ranges[factor][0] for factor in monomial) for monomial, n in terms.items())
    shifted: Terms = {}
    for monomial, n in terms.items():
        shifted = _added(shifted, reduce(_multiplied, ({(x,): 1, (): ranges[x][0]} for x in monomial), {(): n}))
    spans = {factor: high - low for factor, (low, high) in ranges.items()}
    bound = sum(n * math.prod(map(spans.__getitem__, x)) for x, n in shifted.items() if n < 0 or not x)
    if bound >= 0 or len(terms) - (() in terms) < 2:
        return bound
    # In `n - n // 2`, the division is at most `n / 2`, which ranges alone cannot tell.
    for monomial, n in terms.items():
        for place, factor in enumerate(monomial):
            others = monomial[:place] + monomial[place + 1 :]
            if (
                factor.kind == "div"
                and type(by := factor.operands[1]) is int
                and all(ranges[x][0] >= 0 for x in others)
            ):
                exact = _multiplied({others: n}, _terms(factor.scope, factor.operands[0] - (by - 1) * (n > 0)))
                relaxed = _added(_scaled(terms | {monomial: 0}, by), exact)
                return max(bound, -(-_lowest({x: n for x, n in relaxed.items() if n}) // by))
    return bound


def lower_bound(x: Dim) -> int:
    """Return a number that `x` is never below."""
    return x.bounds()[0] if type(x) is Size else x


def upper_bound(x: Dim) -> int:
    return x.bounds()[1] if type(x) is Size else x


def constant_term(x: Dim) -> int:
    return x.terms.get((), 0) if type(x) is Size else x


def known_divisor(*numbers: Dim) -> int:
    """Return the largest constant that is known to divide all the numbers."""
    return math.gcd(*(n for x in numbers for n in (x.terms.values() if type(x) is Size else [x])))


def _extreme(kind: str, a: Dim, b: Dim) -> Dim:
    if lower_bound(b - a) >= 0 or upper_bound(b - a) <= 0:
        return a if (lower_bound(b - a) >= 0) == (kind == "min") else b
    # A common factor stays outside, so that a block of whole vectors is still known to be one.
    common = known_divisor(a, b)
    return _applied(scope_of(a, b), kind, a // common, b // common) * common


def smaller(a: Dim, b: Dim) -> Dim:
    """Return `min(a, b)` as an expression, with no guard."""
    return _extreme("min", a, b) if type(a) is Size or type(b) is Size else min(a, b)


def larger(a: Dim, b: Dim) -> Dim:
    return _extreme("max", a, b) if type(a) is Size or type(b) is Size else max(a, b)


def bit_length(x: Dim) -> Dim:
    return _applied(x.scope, "bit_length", x) if type(x) is Size else max(x, 0).bit_length()


# These work on plain integers and on sizes.
FUNCTIONS: dict[str, Callable[..., Any]] = {
    "div": operator.floordiv,
    "min": smaller,
    "max": larger,
    "bit_length": bit_length,
}


def substituted(number: Any, symbols: Mapping[str, Dim]) -> Any:
    """Return a number with each symbol replaced by its entry in `symbols`, which must have them all."""
    if type(number) is Formula:
        return apply_sign(number.sign, *(substituted(x, symbols) for x in number.operands))
    if type(number) is not Size:
        return number

    def of_factor(factor: Factor) -> Dim:
        operands = [substituted(x, symbols) for x in factor.operands]
        return FUNCTIONS[factor.kind](*operands) if operands else symbols[factor.kind]

    return sum(math.prod(map(of_factor, monomial), start=n) for monomial, n in number.terms.items())
