"""Chooses the C type of each index. A GPU computes in 32 bits several times faster than in 64.

An index whose range depends on run-time sizes has the type `isize`, which is 32 bits wide. The ends of its range go
into the kernel's size table. If a run puts `NARROW_LIMIT` or more there, the host launches the `widened` kernel.
"""

from gradkiln.loops.index import Atom, Index
from gradkiln.sizes.dims import is_dynamic, larger, lower_bound, upper_bound
from gradkiln.sizes.size import constant_term

NARROW_LIMIT = 2**31
NARROW_TYPEDEFS, _WIDE_TYPEDEFS = (f"typedef i{bits} isize; typedef u{bits} usize;" for bits in (32, 64))


def widened(source: str) -> str:
    """Return the source of a kernel that computes the same results with 64-bit indices."""
    return source.replace(NARROW_TYPEDEFS, _WIDE_TYPEDEFS)


class IndexTypes:
    """Names the types of one kernel's indices, and collects the run-time numbers that `isize` must hold."""

    def __init__(self) -> None:
        # Of the magnitudes that differ only in their constant terms, this keeps the largest.
        self._constants: dict[int, int] = {}

    @property
    def magnitudes(self) -> list[int]:
        return [rest + constant for rest, constant in self._constants.items()]

    def holding(self, *magnitudes: int) -> str:
        """Return a signed type that holds every number whose absolute value is at most one of these."""
        large = [x for x in magnitudes if upper_bound(x) >= NARROW_LIMIT]
        if not all(map(is_dynamic, large)):
            return "i64"
        for magnitude in large:
            constant = constant_term(magnitude)
            self._constants[magnitude - constant] = max(constant, self._constants.get(magnitude - constant, constant))
        return "isize" if large else "i32"

    def of_sum(self, index: Index) -> str:
        """Return a type that holds every partial sum of an index."""
        constant = constant_term(index.constant)
        terms = (_absolute(scale) * _magnitude(atom) for atom, scale in index.terms.items())
        return self.holding(abs(constant) + _absolute(index.constant - constant) + sum(terms))


def _absolute(number: int) -> int:
    return number if lower_bound(number) >= 0 else larger(number, -number)


def _magnitude(atom: Atom) -> int:
    return atom.high if lower_bound(atom.low) >= 0 else larger(-atom.low, atom.high)
