"""Masks: sets of an array's positions, as formulas over small bool arrays that a run computes.

A mask is a union of terms, and a term is an intersection of literals. Every operation may return a larger set than the
exact one, which it does by dropping literals. Formulas are kept in a normal form, so that the layers of a network
arrive at the same mask, and share what is computed from it.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import NamedTuple, TypeAlias

from gradkiln._dtypes import Shape, boolean
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill
from gradkiln.ops.views import expand, permute, reshape
from gradkiln.sizes.dims import is_one, same, typical

# These limits keep compile time linear. A longer union is replaced by what its terms have in common, and a longer term
# loses literals.
_MAX_TERMS, _MAX_LITERALS = 16, 4


class Digit(NamedTuple):
    """The number `position[axis] // stride % extent`."""

    axis: int
    stride: int
    extent: int


class Literal(NamedTuple):
    """The positions whose flag is true. The digits, most significant first, spell the flag's row-major number."""

    flags: Node
    digits: tuple[Digit, ...]

    @staticmethod
    def of(flags: Node) -> "Literal":
        """Return the positions at which `flags`, broadcast along its axes of length 1, is true."""
        return Literal(flags, tuple(Digit(axis, 1, size) for axis, size in enumerate(flags.shape) if not is_one(size)))

    @property
    def axes(self) -> set[int]:
        return {digit.axis for digit in self.digits}


Term: TypeAlias = frozenset[Literal]
Mask: TypeAlias = frozenset[Term]

EVERYWHERE: Mask = frozenset([frozenset()])
NOWHERE: Mask = frozenset()


def mask_of(*literals: Literal) -> Mask:
    return frozenset([frozenset(literals)])


def _normal(terms: Iterable[Term]) -> Mask:
    distinct = {term if len(term) <= _MAX_LITERALS else frozenset(in_order(term)[:_MAX_LITERALS]) for term in terms}
    widest = [term for term in distinct if not any(other < term for other in distinct)]
    return frozenset(widest if len(widest) <= _MAX_TERMS else [frozenset.intersection(*widest)])


def union(a: Mask, b: Mask) -> Mask:
    return b if not a else a if not b or a == b else _normal(a | b)


def intersection(a: Mask, b: Mask) -> Mask:
    return b if a == EVERYWHERE else a if b in (EVERYWHERE, a) else _normal(x | y for x in a for y in b)


def is_within(a: Mask, b: Mask) -> bool:
    """Return whether the formulas show that `b` has all positions of `a`."""
    return all(any(wider <= term for wider in b) for term in a)


def mapped(mask: Mask, change: Callable[[Literal], Literal | None]) -> Mask:
    """Change each literal, or drop it if the change gives None."""
    return mask if mask == EVERYWHERE else _normal(frozenset(filter(None, map(change, term))) for term in mask)


def moved(mask: Mask, axes: Mapping[int, int]) -> Mask:
    """Return the mask for an array whose axes are renumbered. It says nothing about axes that are not listed."""

    def change(literal: Literal) -> Literal | None:
        if not literal.axes <= axes.keys():
            return None
        return Literal(literal.flags, tuple(Digit(axes[axis], *rest) for axis, *rest in literal.digits))

    return mapped(mask, change)


def along(mask: Mask, axes: Iterable[int]) -> Mask:
    return moved(mask, {axis: axis for axis in axes})


def reshaped(mask: Mask, old: Shape, new: Shape) -> Mask:
    def change(literal: Literal) -> Literal | None:
        digits = _reshaped_digits(literal.digits, old, new)
        return Literal(literal.flags, digits) if digits else None

    return mapped(mask, change)


def _divides(divisor: int, number: int) -> bool:
    return same(number % divisor, 0)


@lru_cache(maxsize=1024)
def _reshaped_digits(digits: tuple[Digit, ...], old: Shape, new: Shape) -> tuple[Digit, ...] | None:
    """Split the digits at the new axes' borders, and join neighbours. Return None if a border does not divide one."""
    found: list[Digit] = []
    for digit in reversed(digits):
        low = digit.stride * math.prod(old[digit.axis + 1 :])
        high, bottom = low * digit.extent, 1
        for axis in reversed(range(len(new))):
            top = bottom * new[axis]
            if not (same(low, high) or _divides(top, low)):
                end = high if _divides(high, top) else top
                if not (_divides(low, end) and _divides(end, high)):
                    return None
                part = Digit(axis, low // bottom, end // low)
                if found and found[-1].axis == axis and same(found[-1].stride * found[-1].extent, part.stride):
                    inner = found.pop()
                    part = Digit(axis, inner.stride, inner.extent * part.extent)
                found.append(part)
                low = end
            bottom = top
    return tuple(reversed(found))


def in_order(literals: Iterable[Literal]) -> list[Literal]:
    """Sort literals, since a set's order would make the graph differ from one process to the next."""
    return sorted(literals, key=_rank)


def terms_in_order(mask: Mask) -> list[Term]:
    return sorted(mask, key=lambda term: sorted(map(_rank, term)))


def _rank(literal: Literal) -> tuple[int, ...]:
    return literal.flags.serial, *(typical(number) for digit in literal.digits for number in digit)


def as_flags(mask: Mask, shape: Shape) -> Node:
    """Return a bool array that broadcasts to `shape`, and is true at the mask's positions."""
    true, false = (fill(value, (1,) * len(shape), boolean) for value in (True, False))
    terms = [[_spread(literal, shape) for literal in in_order(term)] or [true] for term in terms_in_order(mask)]
    return reduce(ew.bitwise_or, [reduce(ew.bitwise_and, term) for term in terms] or [false])


def _spread(literal: Literal, shape: Shape) -> Node:
    # Each digit becomes an axis, and so does each gap beside one, along which the flags are repeated.
    order, own, repeated = [], [], []
    for axis in sorted(literal.axes):
        digits = [digit for digit in literal.digits if digit.axis == axis]
        above = shape[axis]
        for digit in sorted(digits, key=lambda x: -sum(_divides(other.stride, x.stride) for other in digits)):
            order.append(literal.digits.index(digit))
            own += [1, digit.extent]
            repeated += [above // (digit.stride * digit.extent), digit.extent]
            above = digit.stride
        own.append(1)
        repeated.append(above)
    flags = permute(reshape(literal.flags, [digit.extent for digit in literal.digits]), order)
    sizes = [size if axis in literal.axes else 1 for axis, size in enumerate(shape)]
    return reshape(expand(reshape(flags, own), repeated), sizes)
