"""The symbols of one trace, and the guards that its decisions leave.

Within a trace, two sizes are equal only if they are the same expression. If Python finds two others to be equal, the
trace is abandoned, and begins again with fewer or coarser symbols, in which they are the same. So the compiler never
needs a guard, and compares sizes by identity.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, NoReturn

from gradkiln._errors import user_place
from gradkiln.sizes.size import Dim, Size, from_terms, lower_bound, new_symbol, substituted, upper_bound
from gradkiln.sizes.symbolic import Symbolic, text_of

# A symbol lies in this range. An axis of length 0 is always a constant, since empty arrays have rules of their own.
MIN_SIZE, MAX_SIZE = 1, 2**31 - 1

_tracing: ContextVar[SizeScope | None] = ContextVar("size_scope", default=None)


class Guard(NamedTuple):
    """The program is right only where `left relation right` holds. `place` is the user's line that relied on that."""

    left: Any
    relation: str
    right: Any
    place: Any

    def __str__(self) -> str:
        return f"{text_of(self.left)} {self.relation} {text_of(self.right)}"


class Retrace(BaseException):
    """Abandons a trace. It is no `Exception`, so that users' handlers let it pass.

    `replacements` gives some symbols in terms of the others, or of themselves as `step * symbol + offset`. `is_pin`
    says that Python needed a plain number, and did not merely find two sizes to be equal.
    """

    def __init__(self, scope: SizeScope, replacements: dict[str, Dim], is_pin: bool = False) -> None:
        super().__init__(f"a run-time size is needed as {', '.join(map(text_of, replacements.values()))}.")
        self.scope, self.replacements, self.place, self.is_pin = scope, replacements, user_place(), is_pin


class SizeScope:
    def __init__(self) -> None:
        self.is_tracing, self.has_ended, self.revision = False, False, 0
        self.symbols: dict[str, Dim] = {}
        self.interned: dict[Any, Any] = {}
        self.results: dict[Any, Any] = {}
        # A guard that only bounds one symbol narrows its range. The others are in `guards`, by their text.
        self.ranges: dict[str, tuple[int, int]] = {}
        self.guards: dict[str, Guard] = {}
        # The guard behind each end of a range, by the symbol and whether it is the upper end.
        self.range_guards: dict[tuple[str, bool], Guard] = {}
        # The symbol of a batch that is split over devices. It marks the batch axes, so users' code does not pin it.
        self.batch: str | None = None
        self.is_batch_revealed = False
        self._retrace: Retrace | None = None

    def symbol(self, value: int, typical: int | None = None) -> Dim:
        """Return a new size. It is `value` in the traced call, and kernels are tuned for `typical`."""
        assert MIN_SIZE <= value <= MAX_SIZE
        name = f"s{len(self.symbols)}"
        self.ranges[name] = MIN_SIZE, MAX_SIZE
        self.symbols[name] = new_symbol(self, name, value, typical or value)
        return self.symbols[name]

    @property
    def description(self) -> str:
        """Everything about the symbols that generated code depends on."""
        return str([(name, size.typical, *self.ranges[name]) for name, size in self.symbols.items()])

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Let decisions on these sizes record guards, inside the `with` block."""
        token, self.is_tracing, self.has_ended = _tracing.set(self), True, False
        try:
            yield
        finally:
            self.is_tracing, self.has_ended = False, True
            _tracing.reset(token)
            if self._retrace is not None:  # A bare `except`, or native code, may have swallowed or replaced it.
                retrace, self._retrace = self._retrace, None
                raise retrace

    def record(self, left: Any, relation: str, right: Any) -> None:
        guard = Guard(left, relation, right, None)
        if str(guard) not in self.guards:
            self.guards[str(guard)] = guard._replace(place=user_place())

    def is_negative(self, size: Dim) -> bool:
        if upper_bound(size) < 0 or lower_bound(size) >= 0:
            return upper_bound(size) < 0
        if not self.is_tracing:
            self.pin(size)
        self._require_not_negative(-size - 1 if size.value < 0 else size)
        return bool(size.value < 0)

    def is_zero(self, size: Dim) -> bool:
        if type(size) is not Size:
            return bool(size == 0)
        if size.value == 0:
            self._abandon(self._solved(size))
        if lower_bound(size) == 0 or upper_bound(size) == 0:
            self._require_not_negative((size if size.value > 0 else -size) - 1)
        elif lower_bound(size) < 0 < upper_bound(size):
            self.record(*_sides(size, "!="))
        return False

    def has_batch(self, number: Any) -> bool:
        """Return whether a number depends on the size of a split batch."""
        is_ours = self.batch is not None and isinstance(number, Symbolic) and number.scope is self
        return is_ours and self.batch in number.symbols()

    def reveal(self, number: Symbolic) -> Any:
        """Return the value of a number that `has_batch`, under a guard. Unlike pinning, this keeps its symbols."""
        self.record(number, "==", number.value)
        self.is_batch_revealed = True
        return number.value

    def pin(self, number: Symbolic) -> NoReturn:
        self._abandon({name: self.symbols[name].value for name in number.symbols()}, is_pin=True)

    def _abandon(self, replacements: dict[str, Dim], is_pin: bool = False) -> NoReturn:
        retrace = self._retrace or Retrace(self, replacements, is_pin)
        if self.is_tracing:
            self._retrace = retrace
        raise retrace

    def _require_not_negative(self, size: Dim) -> None:
        (name, *others), direction = set(size.symbols()), _direction(size)
        if others or not direction:
            self.record(*_sides(size, ">="))
            return
        low, high = self.ranges[name]
        is_past_edge = lambda value: (substituted(size, {name: value}) >= 0) == (direction > 0)  # noqa: E731
        edge = low + bisect.bisect_left(range(low, high + 1), True, key=is_past_edge)
        if (narrowed := (edge, high) if direction > 0 else (low, edge - 1)) != (low, high):
            self.ranges[name], self.revision = narrowed, self.revision + 1
            self.results.clear()
            relation, bound = (">=", edge) if direction > 0 else ("<=", edge - 1)
            self.range_guards[name, direction < 0] = Guard(self.symbols[name], relation, bound, user_place())

    def _solved(self, size: Size) -> dict[str, Dim]:
        """Return the mildest change to the symbols that makes `size` zero as an expression, or a step towards that."""
        names = sorted(set(size.symbols()), key=list(self.symbols).index, reverse=True)
        was_tracing, self.is_tracing = self.is_tracing, False
        try:
            for candidate in self._candidates(size, names):
                if type(rest := substituted(size, self.symbols | candidate)) is int and rest == 0:
                    return candidate
        finally:
            self.is_tracing = was_tracing
        return {names[0]: self.symbols[names[0]].value}

    def _candidates(self, size: Size, names: list[str]) -> Iterator[dict[str, Dim]]:
        symbols = self.symbols
        twins = [(a, b) for a, b in itertools.combinations(names, 2) if symbols[a].value == symbols[b].value]
        yield from ({a: symbols[b]} for a, b in twins)
        yield {a: symbols[b] for a, b in twins}
        for name, sign in itertools.product(names, (1, -1)):
            if type(rest := symbols[name] - size * sign) is not Size or name not in rest.symbols():
                yield {name: rest}
        # A remainder is known once its symbol moves in steps of the divisor, as after a U-Net's skip connection.
        divisors = list(_divisors(size))
        divided = sorted({name for _, inside in divisors for name in inside})
        steps = sorted({*(divisor for divisor, _ in divisors), math.lcm(*(divisor for divisor, _ in divisors))})
        # The first symbol is usually the batch. It stays free if the others suffice, as they do for `view(-1, 400)`.
        for coarsened, step in itertools.product((divided[1:], divided), steps):
            yield {name: symbols[name] * step - -symbols[name].value % step for name in coarsened}


def _divisors(size: Dim) -> Iterator[tuple[int, set[str]]]:
    """Yield each constant that the size divides by, times those around it, with the symbols that it divides."""
    for factor in {factor: None for monomial in getattr(size, "terms", ()) for factor in monomial}:
        if factor.kind == "div" and type(divisor := factor.operands[1]) is int:
            yield divisor, set(factor.operands[0].symbols())
            yield from ((divisor * inner, names) for inner, names in _divisors(factor.operands[0]))


def _direction(size: Size) -> int:
    """Return 1 if the size never falls as its symbols grow, -1 if it never rises, and 0 if that is not known."""
    for monomial in size.terms:
        for factor in monomial:
            is_division = factor.kind == "div" and type(factor.operands[1]) is int
            if factor.operands and not (is_division and _direction(factor.operands[0]) > 0 <= factor.bounds()[0]):
                return 0
    signs = {1 if n > 0 else -1 for monomial, n in size.terms.items() if monomial}
    return signs.pop() if len(signs) == 1 else 0


def _sides(size: Size, relation: str) -> tuple[Dim, str, Dim]:
    """Write `size relation 0` with the negative terms on the right, where they are easier to read."""
    left = from_terms(size.scope, {monomial: n for monomial, n in size.terms.items() if n > 0})
    return left, relation, left - size


def checked_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return a node's shape while tracing, with a guard that none of its run-time sizes is zero."""
    if (scope := _tracing.get()) is None or not scope.is_tracing:
        return shape
    shape = tuple(map(current, shape))
    for size in shape:
        if type(size) is Size and lower_bound(size) < 1:
            if size.value < 0:
                scope.pin(size)
            if size.value == 0:
                scope.is_zero(size)
            scope.is_negative(size - 1)
    return shape


def has_symbols() -> bool:
    """Return whether the trace in progress, if there is one, has run-time sizes."""
    return bool(symbols_of_trace())


def symbols_of_trace() -> list[Dim]:
    return list(scope.symbols.values()) if (scope := _tracing.get()) is not None and scope.is_tracing else []


def pin_all(numbers: Iterable[Any]) -> None:
    """Make constants of all the run-time sizes in these numbers at once. Return only if there are none."""
    if dynamic := [number for number in map(current, numbers) if isinstance(number, Symbolic)]:
        scope: Any = dynamic[0].scope
        scope._abandon(
            {name: scope.symbols[name].value for number in dynamic for name in number.symbols()}, is_pin=True
        )


def current(number: Any) -> Any:
    """Return a user's number. A run-time size that was kept from an earlier trace becomes its value in that trace."""
    return number.value if isinstance(number, Symbolic) and not number.scope.is_tracing else number


def narrowed(retrace: Retrace, sizes: list[Dim]) -> tuple[SizeScope, list[Dim]]:
    """Return the scope for the next attempt at a trace, and `sizes` in terms of its symbols."""
    old, new, symbols = retrace.scope, SizeScope(), {}
    for name, symbol in old.symbols.items():
        replacement = retrace.replacements.get(name, symbol)
        if type(replacement) is Size and name in replacement.symbols():
            offset = substituted(replacement, {name: 0})
            step = substituted(replacement, {name: 1}) - offset
            symbols[name] = new.symbol((symbol.value - offset) // step, max((symbol.typical - offset) // step, 1))
    symbols |= {name: substituted(replacement, symbols) for name, replacement in retrace.replacements.items()}
    return new, [substituted(size, symbols) for size in sizes]
