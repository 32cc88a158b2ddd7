"""Picks one value for each run-time size, for the questions that PyTorch can answer only about plain numbers.

The traced values would not do. A size of 1 hides the order of strides, and two sizes may be equal by chance.
"""

import operator
from typing import Any
from weakref import WeakKeyDictionary

from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.size import substituted
from gradkiln.sizes.symbolic import Symbolic

RELATIONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">=": operator.ge,
    ">": operator.gt,
}
# The values are odd, distinct, and large enough to stay above 1 through the strides of a convolutional network.
_FIRST_VALUE, _SPACING = 251, 66


class _Point:
    """Values of the symbols that meet the guards so far. `values` holds those of expressions, by id."""

    def __init__(self, scope: SizeScope) -> None:
        self.revision, self.values = _revision_of(scope), dict[int, Any]()
        self.symbols = {
            name: min(max(_FIRST_VALUE + _SPACING * number, low), high)
            for number, (name, (low, high)) in enumerate(scope.ranges.items())
        }
        if not all(self._meets(*guard[:3]) for guard in scope.guards.values()):
            self.symbols = {name: size.value for name, size in scope.symbols.items()}

    def _meets(self, left: Any, relation: str, right: Any) -> bool:
        return bool(RELATIONS[relation](substituted(left, self.symbols), substituted(right, self.symbols)))


_points = WeakKeyDictionary[Any, _Point]()


def _revision_of(scope: SizeScope) -> tuple[int, int]:
    return scope.revision, len(scope.guards)


def sampled(number: Any) -> Any:
    """Return a number's value at the sample point. This records no guard."""
    if not isinstance(number, Symbolic):
        return number
    scope: Any = number.scope
    if (point := _points.get(scope)) is None or point.revision != _revision_of(scope):
        point = _points[scope] = _Point(scope)
    if id(number) not in point.values:
        point.values[id(number)] = substituted(number, point.symbols)
    return point.values[id(number)]
