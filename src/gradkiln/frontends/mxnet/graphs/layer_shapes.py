"""Finds what a layer's code implies about its shapes, by tracing it with a symbol for each unknown size.

A trace holds wherever its guards do. So the layer is traced again on the other side of each guard, and a size is known
if all the traces that succeed agree on it. That is how `concat` tells that an unknown batch equals a known one, and
how `slice` tells that five rows are only the most that it gives.
"""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias

from gradkiln._dtypes import Shape, float32
from gradkiln._errors import Error
from gradkiln.frontends.mxnet.graphs.nodes import OP_CACHE_SIZE, ParsedOp
from gradkiln.jit.trace import placeholder
from gradkiln.sizes.dims import is_dynamic, known_divisor, same
from gradkiln.sizes.scope import Guard, SizeScope
from gradkiln.sizes.shapes import SymbolicShapes, until_traced
from gradkiln.sizes.size import constant_term, substituted
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.context import Trace, recording

# The shapes of a layer's inputs, with None for a label that is left out. A size of 0 is unknown.
Shapes: TypeAlias = tuple[Shape | None, ...]

# The value at which an unknown size is traced first. It has many divisors, since layers split axes and group channels.
_FIRST_VALUE = 240
# A guard that fails only above this size is a limit of a number format, which says nothing about the model.
_MAX_VALUE = 2**16
# The search gives up after this many traces for each unknown size.
_MAX_TRACES = 16
# These may have thousands of inputs, so their unknown sizes share a symbol for each axis. That is right for every axis
# but the one that `Concat` adds up. The unknown inputs of `_rnn_param_concat` are an RNN's two equal directions.
_JOINING = ("Concat", "stack", "_rnn_param_concat")


@dataclass(frozen=True)
class _Unknown:
    """An unknown size, with the value at which it is traced. Equal ones share a symbol."""

    number: int
    value: int


# For each axis of each input, in order: its known size, or an `_Unknown`.
_Assumption: TypeAlias = tuple[Any, ...]


class _Linear(NamedTuple):
    """The size `step * symbol + offset`."""

    symbol: str
    step: int
    offset: int


class _Outcome(NamedTuple):
    """The sizes of one trace that succeeded. Each is a known size, a `_Linear`, or None if it is anything else."""

    inputs: tuple[Any, ...]
    outputs: tuple[tuple[Any, ...], ...]


def output_shapes(operation: ParsedOp, shapes: Shapes) -> tuple[Shape, ...]:
    """Return a layer's output shapes for complete input shapes, or raise the layer's error."""
    return (_traced if _has_run_time_sizes(shapes) else _cached_trace)(operation, shapes)


def implied_shapes(operation: ParsedOp, shapes: Shapes, outputs: Sequence[Shape]) -> tuple[Shapes, list[Shape]]:
    """Return what follows for a layer's inputs and outputs from what is known of both. An empty shape is unknown."""
    outcomes = (_explored if _has_run_time_sizes(shapes) else _cached_exploration)(operation, shapes)
    if not outcomes:
        return shapes, [() for _ in outputs]
    inputs = _agreed([outcome.inputs for outcome in outcomes])
    if len(outcomes) == 1:
        solved = dict(_solutions(outcomes[0], outputs, adds_inputs=operation.definition.name == "Concat"))
        inputs = tuple(
            solved[x.symbol] * x.step + x.offset if isinstance(x, _Linear) and x.symbol in solved else known
            for x, known in zip(outcomes[0].inputs, inputs, strict=True)
        )
    return _shaped_like(shapes, inputs), [_agreed(each) for each in zip(*(x.outputs for x in outcomes), strict=True)]


def _has_run_time_sizes(shapes: Shapes) -> bool:
    """Return whether the shapes belong to a function that is being compiled. No cache may keep their sizes."""
    return any(is_dynamic(*shape) for shape in shapes if shape)


def _traced(operation: ParsedOp, shapes: Shapes) -> tuple[Shape, ...]:
    with recording(Trace()) as trace:
        tensors = [None if shape is None else placeholder(trace, shape, float32) for shape in shapes]
        return tuple(output.shape for output in operation.definition.invoke(operation.attributes, tensors, False))


def _shaped_like(shapes: Shapes, sizes: Sequence[int]) -> Shapes:
    remaining = iter(sizes)
    return tuple(shape and tuple(itertools.islice(remaining, len(shape))) for shape in shapes)


def _agreed(shapes: Sequence[tuple[Any, ...]]) -> Shape:
    if len(set(map(len, shapes))) > 1:
        return ()
    axes = zip(*shapes, strict=True)
    return tuple(sizes[0] if all(isinstance(x, int) and same(x, sizes[0]) for x in sizes) else 0 for sizes in axes)


def _solutions(outcome: _Outcome, outputs: Sequence[Shape], adds_inputs: bool) -> Iterator[tuple[str, int]]:
    """Yield each symbol that a known size of an output determines, with its value."""
    for found, wanted in zip(outcome.outputs, outputs, strict=True):
        for size, target in zip(found, wanted, strict=False):
            if isinstance(size, _Linear) and target and target > size.offset:
                value, rest = divmod(target - size.offset, size.step)
                # A sum of several unknown sizes tells none of them.
                if not rest and not (adds_inputs and size.step > 1):
                    yield size.symbol, value


def _explored(operation: ParsedOp, shapes: Shapes) -> list[_Outcome]:
    """Return the outcome of each way through the layer that succeeds, or nothing if they cannot all be found."""
    sizes = [size for shape in shapes for size in shape or ()]
    # An unknown size that equalled a known one by chance would be taken for it.
    taken = set(map(traced_value, sizes))
    value = next(x for x in itertools.count(_FIRST_VALUE, _FIRST_VALUE) if x not in taken)
    axes = [axis for shape in shapes for axis in range(len(shape or ()))]
    numbers = axes if operation.definition.name in _JOINING else range(len(sizes))
    pending = [tuple(size or _Unknown(number, value) for number, size in zip(numbers, sizes, strict=True))]
    outcomes, seen, budget = [], {_key(pending[0])}, _MAX_TRACES * sum(not size for size in sizes)
    while pending:
        assumption = pending.pop()
        attempt = _Attempt(operation, shapes, assumption)
        if attempt.has_pinned or len(seen) > budget:
            return []
        if attempt.outputs is not None:
            outcomes.append(attempt.outcome())
        for other in attempt.alternatives():
            if _key(other) not in seen:
                seen.add(_key(other))
                pending.append(other)
    return outcomes


def _key(assumption: _Assumption) -> tuple[Any, ...]:
    return tuple((x.value,) if isinstance(x, _Unknown) else traced_value(x) for x in assumption)


_cached_trace = lru_cache(maxsize=OP_CACHE_SIZE)(_traced)
_cached_exploration = lru_cache(maxsize=OP_CACHE_SIZE)(_explored)


class _Attempt:
    """One trace of a layer, on symbols of its own. `outputs` is None if the layer refused its inputs."""

    def __init__(self, operation: ParsedOp, shapes: Shapes, assumption: _Assumption) -> None:
        scope, symbols = SizeScope(), dict[Any, int]()
        for x in assumption:
            if (isinstance(x, _Unknown) or is_dynamic(x)) and _identity(x) not in symbols:
                symbols[_identity(x)] = scope.symbol(x.value)

        def attempt(given: SymbolicShapes) -> tuple[SymbolicShapes, tuple[Shape, ...] | None]:
            with given.scope.tracing():
                try:
                    return given, _traced(operation, _shaped_like(shapes, given.shapes[0]))
                except Error:
                    return given, None

        sizes: tuple[Any, ...] = tuple(symbols.get(_identity(x), x) for x in assumption)
        self._traced, self.outputs = until_traced(SymbolicShapes(scope, [sizes]), attempt)
        self._pairs = list(zip(assumption, self._traced.shapes[0], strict=True))
        # The symbols that stand for run-time sizes of the caller's trace, in terms of those.
        self._known = {
            linear.symbol: (x - linear.offset) // linear.step
            for x, size in self._pairs
            if is_dynamic(x) and (linear := _as_linear(size))
        }

    @property
    def has_pinned(self) -> bool:
        """Whether the layer needed an unknown size as a plain number, which hides what depends on that size."""
        return any(isinstance(x, _Unknown) and not is_dynamic(size) for x, size in self._pairs)

    def outcome(self) -> _Outcome:
        inputs = tuple(self._described(size) if isinstance(x, _Unknown) else x for x, size in self._pairs)
        return _Outcome(inputs, tuple(tuple(map(self._described, shape)) for shape in self.outputs or ()))

    def _is_known(self, size: Any) -> bool:
        return not is_dynamic(size) or self._known.keys() >= set(size.symbols())

    def _described(self, size: int) -> Any:
        return substituted(size, self._known) if self._is_known(size) else _as_linear(size)

    def alternatives(self) -> Iterator[_Assumption]:
        """Yield an assumption on the other side of each guard that is about one unknown size."""
        for guard in self._traced.guards:
            difference = guard.left - guard.right
            unknown = set(difference.symbols()) - self._known.keys() if is_dynamic(difference) else set()
            if len(unknown) != 1 or isinstance(difference, float):
                continue
            (name,) = unknown
            if guard.relation == "!=":
                if (root := self._root(difference, name)) is not None:
                    yield self._with(name, root, is_exact=True)
            elif (value := self._nearest_failing(guard, name)) is not None:
                yield self._with(name, value, is_exact=value == 1)

    def _root(self, difference: int, name: str) -> int | None:
        """Return the size at which a difference is zero, if it is linear in the symbol `name`."""
        symbols = self._traced.scope.symbols
        slope = substituted(difference, symbols | {name: symbols[name] + 1}) - difference
        if is_dynamic(slope) or not slope or not self._is_known(rest := difference - slope * symbols[name]):
            return None
        is_size = same(rest % slope, 0) and traced_value(-rest // slope) > 0
        return substituted(-rest // slope, self._known) if is_size else None

    def _nearest_failing(self, guard: Guard, name: str) -> int | None:
        """Return the value of a symbol just beyond the edge of a guard, if the guard has an edge."""
        values = {other: traced_value(x) for other, x in self._traced.scope.symbols.items()}

        def fails(value: int) -> bool:
            try:
                difference = substituted(guard.left - guard.right, values | {name: value})
            except ZeroDivisionError:
                return True
            return bool(difference < 0 if guard.relation == ">=" else difference > 0)

        for direction in (range(values[name], 0, -1), range(values[name], _MAX_VALUE)):
            if direction and fails(direction[-1]):
                return direction[bisect.bisect_left(direction, True, key=fails)]
        return None

    def _with(self, name: str, value: int, is_exact: bool) -> _Assumption:
        """Return the assumption with a symbol at another value. Sizes that the layer found equal stay so."""
        numbers = {other: number for number, other in enumerate(self._traced.scope.symbols)}

        def assumed(x: Any, size: int) -> Any:
            linear = _as_linear(size)
            if not isinstance(x, _Unknown) or linear is None:
                return x
            if linear.symbol != name:
                return _Unknown(-1 - numbers[linear.symbol], x.value)
            moved = value * linear.step + linear.offset
            return moved if is_exact else _Unknown(-1 - numbers[name], moved)

        return tuple(itertools.starmap(assumed, self._pairs))


def _identity(x: Any) -> Any:
    return (id(x),) if is_dynamic(x) else x


def _as_linear(size: Any) -> _Linear | None:
    if not is_dynamic(size) or len(names := set(size.symbols())) != 1:
        return None
    (name,), offset = names, constant_term(size)
    step = known_divisor(size - offset)
    return _Linear(name, step, offset) if same(size, size.scope.symbols[name] * step + offset) else None
