"""The sizes at which a trace is right, stated in terms of the file's dynamic axes."""

from __future__ import annotations

import bisect
import itertools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from gradkiln.sizes.dims import is_dynamic, lower_bound, same, upper_bound
from gradkiln.sizes.scope import MAX_SIZE, MIN_SIZE, SizeScope
from gradkiln.sizes.shapes import SymbolicShapes
from gradkiln.sizes.size import Dim, constant_term, known_divisor, substituted
from gradkiln.sizes.symbolic import text_of, traced_value

# The size of each dynamic axis, by its name. The axes always come in the same order.
AxisSizes: TypeAlias = Mapping[str, int]

_RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}


def axis_symbols(sizes: AxisSizes) -> tuple[SizeScope, dict[str, Dim]]:
    """Return a new scope with one symbol for each axis."""
    scope = SizeScope()
    return scope, {axis: scope.symbol(size) for axis, size in sizes.items()}


def by_symbol(values: Mapping[str, Any]) -> dict[str, Any]:
    """Key what is known of each axis by the name of the symbol that `axis_symbols` gives it."""
    return dict(zip(axis_symbols(dict.fromkeys(values, MIN_SIZE))[0].symbols, values.values(), strict=True))


@dataclass(frozen=True)
class Condition:
    """`left relation right`, in the symbols of `axis_symbols`. `text` says the same with the names of the axes."""

    text: str
    left: Any = field(compare=False)
    relation: str = field(compare=False)
    right: Any = field(compare=False)

    def order_at(self, sizes: AxisSizes) -> int | None:
        """Return the sign of `left - right`, or None where one of them is undefined."""
        try:
            left, right = (substituted(x, by_symbol(sizes)) for x in (self.left, self.right))
            return int(left > right) - int(left < right)
        except (ArithmeticError, TypeError):  # a fractional power of a negative number is complex, and has no order
            return None

    def holds_at(self, sizes: AxisSizes) -> bool:
        order = self.order_at(sizes)
        return order is not None and _RELATIONS[self.relation](order, 0)

    def edges(self, sizes: AxisSizes, axis: str) -> Iterator[int]:
        """Yield sizes of one axis near which the two sides change their order, while the other axes keep `sizes`."""
        order = self.order_at(sizes)

        def differs(size: int) -> bool:
            return self.order_at({**sizes, axis: size}) != order

        for line in (range(sizes[axis], MAX_SIZE + 1), range(sizes[axis], MIN_SIZE - 1, -1)):
            if differs(line[-1]):
                edge = bisect.bisect_left(line, True, key=differs)
                yield from line[edge : edge + 2]


@dataclass(frozen=True)
class Region:
    """The sizes at which each axis lies within its `bounds`, both ends included, and all the conditions hold."""

    bounds: Mapping[str, tuple[int, int]]
    conditions: tuple[Condition, ...] = ()

    def __contains__(self, sizes: AxisSizes) -> bool:
        is_within = all(low <= sizes[axis] <= high for axis, (low, high) in self.bounds.items())
        return is_within and all(condition.holds_at(sizes) for condition in self.conditions)

    @property
    def constant_axes(self) -> list[str]:
        return [axis for axis, (low, high) in self.bounds.items() if low == high]

    def all_conditions(self) -> list[Condition]:
        """Return the bounds as conditions, followed by the other conditions."""
        found, symbols = [], axis_symbols(dict.fromkeys(self.bounds, MIN_SIZE))[1]
        for axis, (low, high) in self.bounds.items():
            ends = [("==", low)] if low == high else [*[(">=", low)] * (low > 0), *[("<=", high)] * (high < MAX_SIZE)]
            found += [Condition(f"{axis} {relation} {end}", symbols[axis], relation, end) for relation, end in ends]
        return [*found, *self.conditions]

    def conditions_within(self, outer: Region) -> list[Condition]:
        """Return the conditions that remain to be tested at sizes that are known to lie in `outer`."""
        known = outer.all_conditions()
        return [condition for condition in self.all_conditions() if condition not in known]


def region_of(shapes: SymbolicShapes, axes: Mapping[str, Dim]) -> Region:
    """Return the region of a trace that has ended. `axes` has the expression that each axis was traced as."""
    _, roots = axis_symbols({axis: traced_value(size) or MIN_SIZE for axis, size in axes.items()})
    names = by_symbol({axis: axis for axis in axes})

    def spell(x: Any) -> str:
        return names.get(text_of(x)) or (x.spelled(spell) if hasattr(x, "spelled") else repr(x))

    def condition(left: Any, relation: str, right: Any) -> Condition:
        return Condition(f"{spell(left)} {relation} {spell(right)}", left, relation, right)

    symbols: dict[str, Dim] = {}
    bounds, conditions = dict.fromkeys(axes, (MIN_SIZE, MAX_SIZE)), []
    defining = {}
    for name, (array, position, step, offset) in shapes.definitions.items():
        axis = next(axis for axis, size in axes.items() if size is shapes.shapes[array][position])
        symbols[name], defining[axis] = (roots[axis] - offset) // step, name
    for axis, size in axes.items():
        if not is_dynamic(size):
            bounds[axis] = size, size
        elif axis in defining:
            # An axis that moves in steps needs no lower bound at its first step.
            step, low = known_divisor(size - constant_term(size)), lower_bound(size)
            is_capped = shapes.scope.ranges[defining[axis]][1] < MAX_SIZE
            bounds[axis] = low if low > step else MIN_SIZE, upper_bound(size) if is_capped else MAX_SIZE
            if step > 1:
                rest = constant_term(size) % step
                conditions.append(Condition(f"{axis} % {step} == {rest}", roots[axis] % step, "==", rest))
        elif not same(tied := substituted(size, symbols), roots[axis]):
            conditions.append(condition(roots[axis], "==", tied))
    for left, relation, right, _ in shapes.scope.guards.values():
        conditions.append(condition(substituted(left, symbols), relation, substituted(right, symbols)))
    return Region(bounds, tuple(conditions))


def hull(regions: Sequence[Region]) -> Region:
    """Return a region that contains all these: their outermost bounds, and the conditions that they share."""
    first = regions[0]
    ends = {axis: [end for region in regions for end in region.bounds[axis]] for axis in first.bounds}
    shared = tuple(x for x in first.conditions if all(x in region.conditions for region in regions))
    return Region({axis: (min(found), max(found)) for axis, found in ends.items()}, shared)


def merged(regions: Sequence[Region]) -> list[Region]:
    """Return regions with the same union, in which those that adjoin along one axis have become one."""
    result = list(regions)
    while pair := next((pair for pair in itertools.combinations(result, 2) if _adjoin(*pair)), None):
        result = [hull(pair), *(region for region in result if region not in pair)]
    return result


def _adjoin(a: Region, b: Region) -> bool:
    differing = [sorted([a.bounds[axis], b.bounds[axis]]) for axis in a.bounds if a.bounds[axis] != b.bounds[axis]]
    if set(a.conditions) != set(b.conditions) or len(differing) > 1:
        return False
    return all(upper[0] <= lower[1] + 1 for lower, upper in differing)
