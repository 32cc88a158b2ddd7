"""Decides which axes of a function's arguments are run-time sizes, from the shapes that it has been called with.

Rounding depends on that decision, and on the typical sizes that kernels are tuned for. Both follow from this history
alone, and a checkpoint stores it, so a resumed run uses the programs that an unbroken one would.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradkiln._dtypes import Shape
from gradkiln._errors import DTypeError
from gradkiln.sizes.scope import MAX_SIZE, SizeScope
from gradkiln.sizes.shapes import SymbolicShapes

# The first batches may be far smaller than later ones, and kernels that are tuned for tiny sizes suit large ones badly.
# So the typical sizes are doubled until their product reaches the first number, or for a single size the second.
_MIN_TYPICAL_PRODUCT, _MIN_TYPICAL_SIZE = 1024, 16


class Pattern(NamedTuple):
    """The shapes that one set of programs is for. A negative size stands for symbol number `-size - 1`."""

    shapes: tuple[Shape, ...]
    typical: tuple[int, ...]
    # The shapes of the call that led to this pattern.
    example: tuple[Shape, ...]

    def values(self, shapes: Sequence[Shape]) -> list[int] | None:
        """Return each symbol's value, or None if the shapes do not match."""
        values: dict[int, int] = {}
        for own, given in zip(self.shapes, shapes, strict=True):
            for size, value in zip(own, given, strict=True):
                if (values.setdefault(size, value) if size < 0 else size) != value:
                    return None
        return [values[-1 - number] for number in range(len(self.typical))]

    def symbolic(self, shapes: Sequence[Shape]) -> SymbolicShapes:
        """Return the shapes on which to trace a call that matches."""
        scope = SizeScope()
        symbols = list(map(scope.symbol, self.values(shapes) or (), self.typical))
        return SymbolicShapes(scope, [tuple(symbols[-1 - n] if n < 0 else n for n in shape) for shape in self.shapes])


class ShapeHistory:
    """`dynamic` is the option of `gk.compile`. The patterns are kept for each kind of call and each list of ranks."""

    def __init__(self, dynamic: bool | None) -> None:
        if not (dynamic is None or isinstance(dynamic, bool)):
            raise DTypeError(f"dynamic must be None, True or False, but is {dynamic!r}.")
        self.dynamic = dynamic
        # The kinds of call whose first axis is known to vary, as when an epoch ends with a smaller batch.
        self.varying_batches: set[str] = set()
        self._patterns: dict[str, list[Pattern]] = {}
        # This changes whenever a call could get another pattern than it got before.
        self.revision = 0

    def pattern_for(self, kind: str, shapes: tuple[Shape, ...]) -> tuple[Pattern | None, bool]:
        """Return the first pattern that matches, or else a new one, and whether it is new. None means fixed shapes."""
        if self.dynamic is False or not any(shapes):
            return None, False
        known = self._patterns.get(_key(kind, shapes), [])
        if known and known[0].shapes == shapes:
            return known[0], False
        if not all(0 < size <= MAX_SIZE for shape in shapes for size in shape):
            return None, False
        found = next((pattern for pattern in known if pattern.values(shapes) is not None), None)
        return found or self._generalized(known, shapes, kind in self.varying_batches), found is None

    def add(self, kind: str, pattern: Pattern) -> None:
        self._patterns.setdefault(_key(kind, pattern.shapes), []).append(pattern)

    def _generalized(self, known: Sequence[Pattern], shapes: tuple[Shape, ...], batch_varies: bool) -> Pattern:
        """Return a pattern for a call that matches none. Three in all suffice, in whatever order axes start to vary.

        The first has no symbol. The second has one for the batch, which an epoch's end will change, and for each axis
        that has varied. The third has one for every axis longer than 1; tracing makes constants of those that must be.
        """
        examples = [*(pattern.example for pattern in known), shapes]
        batch = next(tuple(x[number][0] for x in examples) for number, shape in enumerate(shapes) if shape)
        frees_all = self.dynamic or any(pattern.typical for pattern in known[batch_varies:])
        # Axes of different arrays share a symbol if they have always been equal, as those of tokens and their mask.
        symbols: dict[tuple[tuple[int, ...], int], int] = {}
        free_batch = bool(known or self.dynamic or batch_varies)

        def generalized(number: int) -> Shape:
            axes = list(zip(*(example[number] for example in examples), strict=True))
            earlier = Counter[tuple[int, ...]]()
            sizes = []
            for axis, seen in enumerate(axes):
                was_free = any(pattern.shapes[number][axis] < 0 for pattern in known)
                is_batch = free_batch and axis == 0 and seen == batch
                if was_free or is_batch or len(set(seen)) > 1 or (frees_all and seen[0] > 1):
                    sizes.append(-1 - symbols.setdefault((seen, earlier[seen]), len(symbols)))
                    earlier[seen] += 1
                else:
                    sizes.append(seen[0])
            return tuple(sizes)

        pattern = tuple(map(generalized, range(len(shapes))))
        largest = [max(seen) for seen, _ in symbols]
        # If the batch alone has changed, and not grown much, an epoch seems to end, and the first size will return.
        is_last_batch = list(symbols) == [(batch, 0)] and not self.dynamic and batch[0] > max(largest[0] // 2, 1)
        return Pattern(pattern, batch[:1] if is_last_batch else typical_sizes(largest), shapes)

    def state(self) -> dict[str, Any]:
        """Return the history as JSON can hold it."""
        patterns = {key: list(patterns) for key, patterns in self._patterns.items()}
        return {"patterns": patterns, "varying_batches": sorted(self.varying_batches)}

    def prepare_load(self, state: dict[str, Any]) -> Callable[[], None]:
        """Check what `state` returned, and return the function that makes it the history."""
        patterns = {key: [Pattern(*_as_tuples(x)) for x in each] for key, each in state.get("patterns", {}).items()}
        varying = set(state.get("varying_batches", self.varying_batches))

        def load() -> None:
            self._patterns, self.varying_batches, self.revision = patterns, varying, self.revision + 1

        return load


def typical_sizes(largest: list[int]) -> tuple[int, ...]:
    while largest and math.prod(largest) < (_MIN_TYPICAL_PRODUCT if largest[1:] else _MIN_TYPICAL_SIZE):
        # A batch is usually several times shorter than the other axes.
        weights = [size * (1 if number else 4) for number, size in enumerate(largest)]
        largest[weights.index(min(weights))] *= 2
    return tuple(largest)


def _key(kind: str, shapes: Sequence[Shape]) -> str:
    return f"{kind} {[*map(len, shapes)]}"


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list | tuple) else int(value)
