"""Index arithmetic: sums of bounded integer terms, kept in a normal form.

Knowing each term's range lets `(16 * block + lane) // 16` become `block`. That is how an access through reshapes and
permutations is recognised as one contiguous vector.

Coefficients, constants and bounds may be run-time sizes. A rule then applies only if it holds for all their values.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, TypeAlias

from gradkiln.sizes.dims import is_dynamic, larger, lower_bound, smaller, typical, upper_bound

_OPERATIONS: dict[str, Any] = {"div": operator.floordiv, "mod": operator.mod, "min": min, "max": max}


class Atom:
    """A term of an index that is not itself a sum.

    `kind` is "variable" (set by a statement), "lane" (0, 1, ... across a vector), "value" (`operand` is a computed
    integer), or one of "div", "mod", "min", "max" applied to the index `operand` and the number `bound`.

    Atoms are compared by identity, which is fast. So `lane` and `_derived` make each of theirs only once.
    """

    __slots__ = ("__weakref__", "bound", "high", "kind", "lanes", "low", "operand")

    def __init__(self, kind: str, low: int, high: int, lanes: int = 1, operand: Any = None, bound: int = 0) -> None:
        self.kind, self.low, self.high, self.lanes, self.operand, self.bound = kind, low, high, lanes, operand, bound

    def lane_values(self) -> list[int] | None:
        """Return the atom's value in each lane, or None if it depends on more than the lane."""
        if self.kind == "lane":
            return list(range(self.lanes))
        parts = self.operand.lane_by_lane() if isinstance(self.operand, Index) else None
        if parts is None or parts[0].terms or is_dynamic(parts[0].constant, self.bound, *parts[1]):
            return None
        return [_OPERATIONS[self.kind](parts[0].constant + step, self.bound) for step in parts[1]]


# This is no `WeakValueDictionary`, since code outside gradkiln would compare the keys' sizes by their traced values.
_derived_atoms: dict[Hashable, weakref.ref[Atom]] = {}


def _derived(kind: str, operand: Index, bound: int, low: int, high: int) -> Index:
    """Return the operation `kind` of an index and a number, which lies in `low..high`."""
    key = kind, bound, operand.key
    if (known := _derived_atoms.get(key)) is None or (atom := known()) is None:
        atom = Atom(kind, low, high, operand.lanes, operand, bound)
        _derived_atoms[key] = weakref.ref(atom, partial(_forget, _derived_atoms, key))
    return Index.of(atom)


def _forget(atoms: dict[Hashable, weakref.ref[Atom]], key: Hashable, dead: weakref.ref[Atom]) -> None:
    if atoms.get(key) is dead:
        del atoms[key]


class Index:
    """`constant + sum(coefficient * atom)`, which lies in `low..high`. Division rounds down, as in Python."""

    __slots__ = ("_hash", "_key", "constant", "high", "lanes", "low", "terms")

    def __init__(self, constant: int = 0, terms: dict[Atom, int] | None = None) -> None:
        self.constant = low = high = constant
        self.terms = terms or {}
        lanes = 1
        for atom, scale in self.terms.items():
            first, last = scale * atom.low, scale * atom.high
            if scale > 0 if type(scale) is int else lower_bound(scale) >= 0:
                low, high = low + first, high + last
            elif upper_bound(scale) <= 0:
                low, high = low + last, high + first
            else:
                low, high = low + smaller(first, last), high + larger(first, last)
            if atom.lanes > lanes:
                lanes = atom.lanes
        self.low, self.high, self.lanes = low, high, lanes
        self._key: tuple[int, frozenset[tuple[Atom, int]]] | None = None
        self._hash = 0

    @property
    def key(self) -> tuple[int, frozenset[tuple[Atom, int]]]:
        if self._key is None:
            self._key = self.constant, frozenset(self.terms.items())
        return self._key

    @staticmethod
    def of(atom: Atom) -> Index:
        return Index(atom.low) if atom.low == atom.high else Index(0, {atom: 1})

    def __hash__(self) -> int:
        if not self._hash:
            self._hash = hash(self.key)
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.constant == other.constant and self.terms == other.terms

    def __add__(self, other: IndexLike) -> Index:
        if not isinstance(other, Index):
            return Index(self.constant + other, self.terms) if other else self
        return _combine([(self, 1), (other, 1)]) if other.terms else self + other.constant

    __radd__ = __add__

    def __sub__(self, other: IndexLike) -> Index:
        return _combine([(self, 1), (other, -1)]) if isinstance(other, Index) else self + -other

    def __rsub__(self, other: int) -> Index:
        return _combine([(other, 1), (self, -1)])

    def __mul__(self, factor: int) -> Index:
        return self if factor == 1 else _combine([(self, factor)])

    __rmul__ = __mul__

    def __floordiv__(self, divisor: int) -> Index:
        if divisor == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.is_below(divisor) or not rest.terms:
            return whole
        # Dividing in two steps must give the form that one step gives, or `dot` could not join the parts again.
        if inner := next((atom for atom, scale in rest.terms.items() if scale == 1 and atom.kind == "div"), None):
            return whole + ((rest - Index.of(inner)) * inner.bound + inner.operand) // (inner.bound * divisor)
        coarse, _, factor = rest._factor(divisor)
        if factor != 1:
            return whole + coarse // (divisor // factor)
        return whole + _derived("div", rest, divisor, 0, rest.high // divisor)

    def __mod__(self, divisor: int) -> Index:
        if self.is_at_least(0) and self.is_below(divisor) and all(scale % divisor for scale in self.terms.values()):
            return self
        _, rest = self._split(divisor)
        if rest.is_below(divisor) or not rest.terms:
            return rest
        coarse, fine, factor = rest._factor(divisor)
        if factor != 1:
            return coarse % (divisor // factor) * factor + fine
        return _derived("mod", rest, divisor, 0, divisor - 1)

    def is_below(self, bound: int) -> bool:
        """Return whether the index is known to stay below `bound`."""
        return lower_bound(bound - self.high) > 0

    def is_at_least(self, bound: int) -> bool:
        return lower_bound(self.low - bound) >= 0

    def at_most(self, bound: IndexLike) -> Index:
        if isinstance(bound, Index):
            return (self - bound).at_most(0) + bound if bound.terms else self.at_most(bound.constant)
        if self.is_below(bound + 1):
            return self
        return _derived("min", self, bound, smaller(self.low, bound), bound)

    def at_least(self, bound: int) -> Index:
        if self.is_at_least(bound):
            return self
        return _derived("max", self, bound, bound, larger(self.high, bound))

    def clamp(self, size: int) -> Index:
        """Return the nearest valid position on an axis of this size."""
        return self.at_least(0).at_most(size - 1)

    def strided(self) -> tuple[Index, int] | None:
        """Return the first lane's index and the stride between lanes, or None if the stride is not constant."""
        step, scalar = 0, {}
        for atom, scale in self.terms.items():
            if atom.kind == "lane":
                step = scale
            elif atom.lanes > 1:
                return None
            else:
                scalar[atom] = scale
        return Index(self.constant, scalar), step

    def lane_by_lane(self) -> tuple[Index, list[int]] | None:
        """Return a scalar index and each lane's offset from it, or None if the offsets are not constant."""
        scalar, steps = {}, [0] * self.lanes
        for atom, scale in self.terms.items():
            if atom.lanes == 1:
                scalar[atom] = scale
            elif (numbers := atom.lane_values()) is None:
                return None
            else:
                steps = [step + scale * number for step, number in zip(steps, numbers, strict=True)]
        return Index(self.constant, scalar), steps

    @property
    def first_lane(self) -> Index:
        strided = self.strided()
        assert strided is not None
        return strided[0]

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """Return `whole` and `rest` with `self = whole * divisor + rest` and `0 <= rest.low < divisor`."""
        whole = {atom: scale // divisor for atom, scale in self.terms.items() if scale % divisor == 0}
        rest = Index(self.constant, {atom: scale for atom, scale in self.terms.items() if scale % divisor})
        carry = rest.low // divisor
        return Index(carry, whole), rest + -carry * divisor

    def _factor(self, divisor: int) -> tuple[Index, Index, int]:
        """Split into `coarse * factor + fine`, by the largest coefficient that divides `divisor` and exceeds `fine`."""
        scales = dict.fromkeys(scale for scale in self.terms.values() if scale != 1 and lower_bound(scale) > 0)
        for factor in sorted(scales, key=typical, reverse=True):
            if divisor % factor == 0:
                coarse, fine = self._split(factor)
                if fine.is_below(factor):
                    return coarse, fine, factor
        return self, ZERO, 1


IndexLike: TypeAlias = Index | int
Position: TypeAlias = tuple[Index, ...]
ZERO = Index()
_lanes: dict[int, Index] = {}


def as_index(value: IndexLike) -> Index:
    return value if isinstance(value, Index) else Index(value)


def lane(width: int) -> Index:
    """Return the vector index 0, 1, ... `width - 1`."""
    return _lanes.get(width) or _lanes.setdefault(width, Index.of(Atom("lane", 0, width - 1, width)))


def _combine(parts: Iterable[tuple[IndexLike, int]]) -> Index:
    constant = 0
    terms: dict[Atom, int] = {}
    for part, factor in parts:
        if isinstance(part, Index):
            constant += part.constant * factor
            for atom, scale in part.terms.items():
                terms[atom] = terms.get(atom, 0) + scale * factor
        else:
            constant += part * factor
    return Index(constant, terms if all(terms.values()) else {atom: scale for atom, scale in terms.items() if scale})


def dot(position: Sequence[IndexLike], strides: Sequence[int]) -> Index:
    """Return the offset of `position`. A quotient and a remainder that only split one index are recombined."""
    total = _combine(zip(position, strides, strict=True))
    while True:
        for atom, scale in total.terms.items():
            if atom.kind != "mod":
                continue
            quotient = atom.operand // atom.bound
            if all(total.terms.get(part) == scale * atom.bound * n for part, n in quotient.terms.items()):
                parts = [(total, 1), (Index.of(atom), -scale), (atom.operand, scale), (quotient, -scale * atom.bound)]
                total = _combine(parts)
                break
        else:
            return total


def dense_strides(shape: Sequence[int], order: Sequence[int] | None = None) -> tuple[int, ...]:
    """Return the strides, in elements, of a contiguous array with the layout `order`."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def unravel(flat: IndexLike, shape: Sequence[int]) -> Position:
    """Return the row-major position of element number `flat`."""
    quotients = [as_index(flat) // stride for stride in dense_strides(shape)]
    # Run-time sizes give bounds too loose to show that the outermost axis needs no remainder, and `dot` needs none.
    outermost = next(axis for axis, size in enumerate(shape) if size != 1) if is_dynamic(*shape) else None
    return tuple(x if axis == outermost else x % shape[axis] for axis, x in enumerate(quotients))


def ravel(position: Sequence[IndexLike], shape: Sequence[int]) -> Index:
    return dot(position, dense_strides(shape))


def lanes_of(position: Iterable[Index]) -> int:
    return max((index.lanes for index in position), default=1)


def ceil_div(a: int, b: int) -> int:
    return (a - 1) // b + 1
