"""Evaluates many expressions at once, for the sizes of a run."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.size import FUNCTIONS, Factor
from gradkiln.sizes.symbolic import Symbolic

# This takes the value of each symbol, in order, and returns the value of each expression.
Evaluator = Callable[..., tuple[Any, ...]]


def source_for(scope: SizeScope, numbers: Iterable[Any], conditions: Iterable[tuple[Any, str, Any]] = ()) -> str:
    """Return a Python function that computes the numbers, or returns None as soon as a condition fails."""
    lines: list[str] = []
    names: dict[Factor, str] = {}

    def spell(x: Any) -> str:
        if not isinstance(x, Factor):
            return x.spelled(spell) if isinstance(x, Symbolic) else repr(x)
        if x.operands and x not in names:  # Block sizes nest deeply, so each factor is computed once.
            code = x.spelled(spell)
            names[x] = f"f{len(names)}"
            lines.append(f"{names[x]} = {code}")
        return names.get(x, x.kind)

    for left, relation, right in conditions:
        lines.append(f"if not {spell(left)} {relation} {spell(right)}: return None")
    lines.append(f"return ({''.join(f'{spell(x)}, ' for x in numbers)})")
    return "\n ".join([f"def evaluate({', '.join(scope.symbols)}):", *lines])


def compiled(source: str, *, symbolic: bool = False) -> Evaluator:
    """Return the function that `source_for` wrote. If `symbolic`, it can be given symbols, and returns expressions."""
    namespace: dict[str, Any] = {"__name__": __name__, "inf": math.inf, "nan": math.nan, **FUNCTIONS}
    namespace |= {} if symbolic else {"min": min, "max": max}
    exec(source, namespace)  # The source holds only numbers, and names of our own.
    evaluate: Evaluator = namespace["evaluate"]
    return evaluate


def evaluator(scope: SizeScope, numbers: Sequence[Any]) -> Evaluator:
    return compiled(source_for(scope, numbers))


def with_numbers(value: Any, new: Callable[[Any], Any]) -> Any:
    """Return a shape or an operator with each run-time number in it replaced by `new(number)`."""
    if isinstance(value, Symbolic):
        return new(value)
    if type(value) is tuple:
        parts = tuple(with_numbers(part, new) for part in value)
        return value if all(a is b for a, b in zip(parts, value, strict=True)) else parts
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    changed = {name: made for name, old in fields.items() if (made := with_numbers(old, new)) is not old}
    return dataclasses.replace(value, **changed) if changed else value
