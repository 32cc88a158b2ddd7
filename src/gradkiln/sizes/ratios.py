"""Writes float arithmetic on sizes as a ratio of integers, so that its floor or ceiling is a floor division."""

from __future__ import annotations

import math
from fractions import Fraction
from typing import Any, NamedTuple

# A float constant stands for the nearest fraction whose denominator is at most this.
_MAX_DENOMINATOR = 1 << 16
# Integers below this are exact in a float, and leave room for the rounding errors of a few dozen operations.
_MAX_MAGNITUDE = 1 << 46


def _is_small(integer: Any) -> bool:
    return all(abs(bound) < _MAX_MAGNITUDE for bound in ([integer] if type(integer) is int else integer.bounds()))


class Ratio(NamedTuple):
    """The real number that a float approximates. Each part is an `int` or a `Size`."""

    numerator: Any
    denominator: Any
    # Whether the float is known to have the same floor and ceiling as the ratio, in every run.
    rounds_alike: bool

    @staticmethod
    def of(number: Any) -> Ratio | None:
        if isinstance(number, int):
            return Ratio(number + 0, 1, _is_small(number + 0))  # The sum turns a bool into an integer.
        if not math.isfinite(number):
            return None
        fraction = Fraction(number).limit_denominator(_MAX_DENOMINATOR)
        return Ratio(fraction.numerator, fraction.denominator, fraction == number and _is_small(fraction.numerator))

    @property
    def is_exact(self) -> bool:
        """Whether the float has no rounding error."""
        return self.rounds_alike and type(self.denominator) is int and self.denominator.bit_count() == 1

    @property
    def is_integer(self) -> bool:
        return self.is_exact and self.denominator == 1

    def combined(self, sign: str, other: Ratio) -> Ratio | None:
        """Return `self sign other`, or None if that is no ratio."""
        (a, b, _), (c, d, _) = self, other
        # One rounding of an exact result never reaches the next integer, and nor does adding integers after that.
        rounds_alike = self.is_exact and other.is_exact
        if sign in ("+", "-"):
            numerator, denominator = a * d + c * b * (1 if sign == "+" else -1), b * d
            rounds_alike |= self.rounds_alike and other.rounds_alike and (self.is_integer or other.is_integer)
        elif sign == "*":
            numerator, denominator = a * c, b * d
        elif sign == "/" and (type(c) is not int or c):
            numerator, denominator = a * d, b * c
        else:
            return None
        return Ratio(numerator, denominator, rounds_alike and _is_small(numerator) and _is_small(denominator))
