"""Traces a model with symbolic sizes, and again at sizes where the guards of the earlier traces fail.

The search only widens what the file accepts. The file is right whatever it finds, since it fails at all other sizes.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gradkiln import _debug
from gradkiln._dtypes import Shape
from gradkiln._errors import UsageError
from gradkiln.frontends.onnx.export.io_specs import FIXED_SIZES_HINT, ValueSpec, shapes_at
from gradkiln.frontends.onnx.export.lowering import Lowered, lower_to_onnx
from gradkiln.frontends.onnx.export.regions import AxisSizes, Region, axis_symbols, region_of
from gradkiln.frontends.onnx.export.tracing import Tracer
from gradkiln.sizes.scope import MAX_SIZE, MIN_SIZE, Retrace
from gradkiln.sizes.shapes import SymbolicShapes, until_traced
from gradkiln.sizes.size import Dim, substituted

# Each branch repeats the model's nodes, though not its weights.
MAX_BRANCHES = 8
# Where Python needs a size as a plain number, each size takes a branch. Only sizes up to this one get one.
_MAX_PINNED_SIZE = 4
# The search along one axis from one branch ends after this many traces that gave no branch.
_MAX_MISSES = 3
# A condition on a remainder has no edge to search for, so this many sizes after a branch's own are tried.
_NEARBY_SIZES = 16
# The search leaves out larger inputs than this, at which only the limits of gradkiln's own kernels fail.
_MAX_INPUT_ELEMENTS = 1 << 30
# Models often treat a size of 1 specially, so the first trace has this size wherever an example has 0 or 1.
_ORDINARY_SIZE = 5


@dataclass
class Attempt:
    """What came of tracing at `sizes`. The same would come of any other sizes in `region`."""

    sizes: AxisSizes
    region: Region
    # The expression that each axis was traced as.
    axes: dict[str, Dim]
    # The trace in ONNX, or the error that the model raised, or None if a pinned size has stopped the trace.
    outcome: Lowered | Exception | None
    # Why a size became a constant, if one did, and whether Python needed it as a plain number.
    cause: str = ""
    is_pinned: bool = False

    @property
    def lowered(self) -> Lowered:
        assert isinstance(self.outcome, Lowered)
        return self.outcome


def described(sizes: AxisSizes) -> str:
    return ", ".join(f"{axis}={size}" for axis, size in sizes.items())


class BranchSearch:
    """Finds the branches of a file. The first is right for many sizes of every dynamic axis."""

    def __init__(self, tracer: Tracer, inputs: Sequence[ValueSpec], example: AxisSizes) -> None:
        self._tracer, self._inputs = tracer, inputs
        self._missed: list[Region] = []
        # For some sizes that the model takes but the file will not, this says which and why.
        self.refusals: list[str] = []
        self.branches = [self._first_branch(example)]
        self.allows_empty = self._is_right_when_empty()
        if not (self.allows_empty or self._is_settled(example)):
            self._try_to_add(example)
        for branch in self.branches:  # the list grows meanwhile
            for axis in example if all(branch.sizes.values()) else ():
                self._search_along(branch, axis)

    def _is_right_when_empty(self) -> bool:
        """Return whether there is one axis, the first branch takes all its sizes, and 0 only empties the outputs."""
        first = self.branches[0]
        if len(first.axes) != 1 or first.region.conditions:
            return False
        ((axis, size),) = first.axes.items()
        if first.region.bounds[axis] != (MIN_SIZE, MAX_SIZE):
            return False
        # A symbol is never 0, so a test for that in Python leaves no guard. Only a trace at 0 can tell.
        try:
            found = self._tracer.trace(self._shapes_at({axis: 0})).outputs
            zero = dict.fromkeys(size.symbols(), 0)
            expected = [(tuple(substituted(n, zero) for n in y.shape or ()), y.dtype) for y in first.lowered.outputs]
        except Exception:  # a model may refuse a size in any way, such as by an assertion
            return False
        return [(y.shape, y.dtype) for y in found] == expected and not any(y.size for y in found)

    def _first_branch(self, example: AxisSizes) -> Attempt:
        ordinary = {axis: size if size > MIN_SIZE else _ORDINARY_SIZE for axis, size in example.items()}
        attempts = [self._attempt(ordinary)]
        if ordinary != example and isinstance(attempts[0].outcome, Exception):
            attempts.append(self._attempt({axis: max(size, MIN_SIZE) for axis, size in example.items()}))
        first = attempts[-1]
        if isinstance(first.outcome, Exception):
            raise first.outcome
        # A size may be constant only because the model branches on exactly that size.
        constant = first.region.constant_axes
        for scale, offset in ((1, 1), (2, 0), (1, -1), (2, 3)) if constant else ():
            changed = {axis: max(first.sizes[axis] * scale + offset, MIN_SIZE) for axis in constant}
            attempts.append(self._attempt({**first.sizes, **changed}))
            if _is_general(attempts[-1]) or attempts[-1].is_pinned:
                break
        if not _is_general(found := attempts[-1]):
            raise _cannot_be_dynamic(first, attempts)
        if found.lowered.problems:
            raise found.lowered.error()
        return found

    def _search_along(self, branch: Attempt, axis: str) -> None:
        misses = 0
        for size in _sizes_outside(branch, axis):
            sizes = {**branch.sizes, axis: size}
            elements = max(map(math.prod, self._shapes_at(sizes)))
            is_usable = MIN_SIZE <= size <= MAX_SIZE and elements <= _MAX_INPUT_ELEMENTS
            if misses < _MAX_MISSES and is_usable and not self._is_settled(sizes):
                misses += not self._try_to_add(sizes)

    def _is_settled(self, sizes: AxisSizes) -> bool:
        return any(sizes in region for region in (*(branch.region for branch in self.branches), *self._missed))

    def _try_to_add(self, sizes: AxisSizes) -> bool:
        """Trace at these sizes, and return whether that gave a new branch."""
        if len(self.branches) == MAX_BRANCHES and self.refusals:
            return False
        attempt = self._attempt(sizes)
        if not isinstance(attempt.outcome, Exception):
            if not (obstacle := self._obstacle(attempt)):
                self.branches.append(attempt)
                return True
            self.refusals.append(f"{described(sizes)}, since {obstacle}")
        self._missed.append(attempt.region)
        return False

    def _obstacle(self, attempt: Attempt) -> str | None:
        """Return why a trace cannot become a branch, if it cannot."""
        if attempt.outcome is None:
            return attempt.cause
        if attempt.lowered.problems:
            return f"that cannot be exported {attempt.lowered.problems[0][0]}"
        if attempt.lowered.signature != self.branches[0].lowered.signature:
            return "the model's outputs then differ in number, name or type"
        if len(self.branches) == MAX_BRANCHES:
            return f"a file has at most {MAX_BRANCHES} branches, and GRADKILN_DEBUG=sizes shows their guards"
        return None

    def _attempt(self, sizes: AxisSizes) -> Attempt:
        scope, symbols = axis_symbols({axis: size for axis, size in sizes.items() if size})
        pins: list[Retrace] = []

        def attempt(shapes: SymbolicShapes) -> Attempt:
            try:
                outcome = self._lowered(shapes)
            except Retrace as retrace:
                pins.extend([retrace] * retrace.is_pin)
                if not retrace.is_pin or max(retrace.replacements.values()) <= _MAX_PINNED_SIZE:
                    raise
                # There is no use in running the model on a plain size that is too large for a branch.
                shapes, outcome = shapes.after(retrace), None
            if sizes:
                _debug.show("sizes", shapes.__str__)
            pairs = zip(self._inputs, shapes.shapes, strict=True)
            traced_as = {name: shape[position] for spec, shape in pairs for position, name in spec.axes.items()}
            axes = {axis: traced_as[axis] for axis in sizes}
            result = Attempt(sizes, region_of(shapes, axes), axes, outcome, is_pinned=bool(pins))
            if pins:
                result.cause = f"the model needs a size as a plain number {pins[0].place}"
            elif places := [*shapes.pinned_at, *(guard.place for guard in shapes.guards)]:
                result.cause = f"the model relies on one size {places[0]}"
            return result

        result = until_traced(SymbolicShapes(scope, self._shapes_at({**sizes, **symbols})), attempt)
        return self._with_plain_sizes(result) if sizes and isinstance(result.outcome, Exception) else result

    def _with_plain_sizes(self, failed: Attempt) -> Attempt:
        """Repeat an attempt that raised. Code that cannot take a run-time size may still work on plain ones."""
        outcome = self._lowered(SymbolicShapes.constant(self._shapes_at(failed.sizes)))
        if isinstance(outcome, Exception):
            return Attempt(failed.sizes, failed.region, failed.axes, outcome)
        if isinstance(failed.outcome, Exception) and _debug.enabled("strict_sizes"):
            raise failed.outcome
        region = Region({axis: (size, size) for axis, size in failed.sizes.items()})
        cause = f"on a run-time size the model raises {type(failed.outcome).__name__}: {failed.outcome}"
        is_small = max(failed.sizes.values()) <= _MAX_PINNED_SIZE
        return Attempt(failed.sizes, region, dict(failed.sizes), outcome if is_small else None, cause, is_pinned=True)

    def _shapes_at(self, sizes: AxisSizes) -> list[Shape]:
        return shapes_at(self._inputs, self._tracer.shapes, sizes)

    def _lowered(self, shapes: SymbolicShapes) -> Lowered | Exception:
        try:
            traced = self._tracer.trace(shapes.shapes, shapes.scope if shapes.scope.symbols else None)
        except Exception as error:  # a model may refuse a size in any way, such as by an assertion
            return error
        return lower_to_onnx(traced, shapes, self._tracer.initializer)


def _is_general(attempt: Attempt) -> bool:
    return isinstance(attempt.outcome, Lowered) and not attempt.region.constant_axes


def _sizes_outside(branch: Attempt, axis: str) -> Iterator[int]:
    """Yield sizes of one axis at which a guard of the branch may fail, those nearest to its edges first."""
    (low, high), size = branch.region.bounds[axis], branch.sizes[axis]
    yield from (low - 1, high + 1, MIN_SIZE)
    for condition in branch.region.conditions:
        yield from condition.edges(branch.sizes, axis)
    if branch.region.conditions:
        yield from range(size + 1, size + _NEARBY_SIZES + 1)
        yield from range(size - 1, size - _NEARBY_SIZES - 1, -1)


def _cannot_be_dynamic(first: Attempt, attempts: Sequence[Attempt]) -> UsageError:
    axes = " and ".join(map(repr, first.region.constant_axes))
    lines = [f"the axis {axes} cannot be dynamic, since {first.cause}."]
    if first.is_pinned:
        lines.append("For a Python loop over an axis use gk.scan, and for a NumPy table use gk.arange.")
    elif failed := next((x for x in attempts if isinstance(x.outcome, Exception)), None):
        lines.append(f"With {described(failed.sizes)}: {failed.outcome}")
    return UsageError("\n".join([*lines, FIXED_SIZES_HINT]))
