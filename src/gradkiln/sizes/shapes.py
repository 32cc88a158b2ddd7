"""The shapes of a function's arguments in terms of symbols, and the loop that traces a function on them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from gradkiln._dtypes import Shape
from gradkiln.sizes.evaluation import Evaluator, compiled, source_for
from gradkiln.sizes.scope import MAX_SIZE, MIN_SIZE, Guard, Retrace, SizeScope, narrowed
from gradkiln.sizes.size import Size, constant_term, known_divisor
from gradkiln.sizes.symbolic import text_of, traced_value

T = TypeVar("T")


@dataclass(eq=False)
class SymbolicShapes:
    """Each symbol of `scope` is the only one in some axis, so that a call's shapes give its value."""

    scope: SizeScope
    shapes: list[Shape]
    # For each size that an earlier attempt had to make a constant, this says where in the user's code.
    pinned_at: list[str] = field(default_factory=list)

    @staticmethod
    def constant(shapes: Sequence[Shape]) -> SymbolicShapes:
        return SymbolicShapes(SizeScope(), list(shapes))

    @property
    def traced(self) -> list[Shape]:
        """The shapes of the call that is traced."""
        return [tuple(map(traced_value, shape)) for shape in self.shapes]

    @property
    def guards(self) -> list[Guard]:
        return [*self.scope.range_guards.values(), *self.scope.guards.values()]

    def after(self, retrace: Retrace) -> SymbolicShapes:
        """Return the shapes for the next attempt at an abandoned trace."""
        scope, sizes = narrowed(retrace, list(itertools.chain(*self.shapes)))
        remaining = iter(sizes)
        shapes = [tuple(itertools.islice(remaining, len(shape))) for shape in self.shapes]
        is_pin = any(type(size) is not Size for size in retrace.replacements.values())
        return SymbolicShapes(scope, shapes, self.pinned_at + [retrace.place] * is_pin)

    @cached_property
    def definitions(self) -> dict[str, tuple[int, int, int, int]]:
        """For each symbol: an array, an axis, and the step and offset with which that axis follows the symbol."""
        found: dict[str, tuple[int, int, int, int]] = {}
        for array, shape in enumerate(self.shapes):
            for axis, size in enumerate(shape):
                if type(size) is Size:
                    offset = constant_term(size)
                    step = known_divisor(size - offset)
                    found.setdefault(text_of((size - offset) // step), (array, axis, step, offset))
        return {name: found[name] for name in self.scope.symbols}

    @cached_property
    def _evaluate(self) -> Evaluator:
        symbols = self.scope.symbols.values()
        ranges = [each for x in symbols for each in ((x, ">=", MIN_SIZE), (x, "<=", MAX_SIZE))]
        conditions = [*ranges, *(guard[:3] for guard in self.guards)]
        return compiled(source_for(self.scope, itertools.chain(*self.shapes), conditions))

    def solve(self, shapes: Sequence[Shape]) -> tuple[int, ...] | None:
        """Return the symbols' values for a call, or None if its shapes do not fit or a guard fails.

        Call this only once the trace has ended.
        """
        values = tuple([(shapes[n][axis] - offset) // step for n, axis, step, offset in self.definitions.values()])
        return values if self._evaluate(*values) == tuple(itertools.chain(*shapes)) else None

    def __str__(self) -> str:
        lines = [", ".join(f"({', '.join(map(text_of, shape))})" for shape in self.shapes)]
        lines += [f"if {guard}  # {guard.place}" for guard in self.guards]
        return "\n".join(lines + [f"a size became a constant {place}" for place in self.pinned_at])


def until_traced(shapes: SymbolicShapes, attempt: Callable[[SymbolicShapes], T]) -> T:
    """Return `attempt(shapes)`, with the shapes narrowed for as long as it abandons its trace.

    `attempt` traces inside `shapes.scope.tracing()`, and must leave no effect if it raises. It may also compile.
    """
    while True:
        try:
            return attempt(shapes)
        except Retrace as retrace:
            if retrace.scope is not shapes.scope:
                raise
            shapes = shapes.after(retrace)
