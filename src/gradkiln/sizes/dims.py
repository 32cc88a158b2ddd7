"""Questions about sizes that record no guard. Each takes plain integers too.

Use them where either answer gives a right program: to skip needless work, or to choose between two correct ways.
"""

import operator
from collections.abc import Sequence
from typing import Any

from gradkiln.sizes.scope import current
from gradkiln.sizes.size import Dim, Size, bit_length, known_divisor, larger, lower_bound, smaller, upper_bound
from gradkiln.sizes.symbolic import Symbolic

__all__ = [
    "as_dim",
    "bit_length",
    "is_always_at_most",
    "is_dynamic",
    "is_one",
    "known_divisor",
    "larger",
    "lower_bound",
    "same",
    "same_shape",
    "smaller",
    "typical",
    "upper_bound",
    "varies_widely",
]


def is_dynamic(*numbers: Any) -> bool:
    """Return whether any of the numbers is known only at run time."""
    for number in numbers:  # noqa: SIM110 (a generator would triple the time of this very frequent call)
        if isinstance(number, Symbolic):
            return True
    return False


def same(a: Dim, b: Dim) -> bool:
    """Return whether two numbers are known to be equal in every run."""
    return a is b or not (isinstance(a, Symbolic) or isinstance(b, Symbolic) or a != b)


def same_shape(a: Sequence[int], b: Sequence[int]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def is_one(size: Dim) -> bool:
    """Return whether a size is the constant 1. Code for any other size must also be right where that is 1."""
    return type(size) is not Size and bool(size == 1)


def is_always_at_most(a: Dim, b: Dim) -> bool:
    return lower_bound(b - a) >= 0


def typical(size: Dim) -> Dim:
    """Return the value that heuristics should assume. It depends on no single call, so neither does rounding."""
    return max(size.typical, 1) if type(size) is Size else size


def varies_widely(size: Dim) -> bool:
    """Return whether a size has several symbols. With one, as for an epoch's last batch, it is mostly typical."""
    return type(size) is Size and len(set(size.symbols())) > 1


def as_dim(number: Any) -> int:
    """Return a user's integer, as `operator.index` does, but keep a run-time size."""
    return current(number) if type(number) is Size else operator.index(number)
