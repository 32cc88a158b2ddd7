"""The expressions of the kernel IR, on scalars or vectors. They are pure, and scalars broadcast to vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradkiln._dtypes import DType, boolean, float64, int64
from gradkiln.loops.index import Atom, Index
from gradkiln.sizes.symbolic import Symbolic


def _binary(op: str) -> Callable[[Value, ValueLike], Value]:
    return lambda a, b: a.binary(op, b)


def _comparison(op: str) -> Callable[[Value, ValueLike], Value]:
    return lambda a, b: Value(op, (a, a._like(b)), boolean)


class Value:
    """The operation `op` on `args`. `detail` holds any other operand: a number, an index, or a shuffle mask."""

    __slots__ = ("args", "detail", "dtype", "lanes", "op")
    lanes: int

    def __init__(self, op: str, args: tuple[Value, ...], dtype: DType, lanes: int = 0, detail: Any = None) -> None:
        self.op, self.args, self.dtype, self.detail = op, args, dtype, detail
        if not lanes:
            for arg in args:
                if arg.lanes > lanes:
                    lanes = arg.lanes
        self.lanes = lanes

    def _like(self, other: ValueLike) -> Value:
        if not isinstance(other, Value):
            return literal(other, self.dtype)
        assert other.dtype == self.dtype, (self.dtype, other.dtype)
        return other

    def binary(self, op: str, other: ValueLike) -> Value:
        return Value(op, (self, self._like(other)), self.dtype)

    def unary(self, op: str) -> Value:
        """Apply "neg", "abs", "sqrt", "floor" or "round" (to the nearest, ties to even) to a float."""
        return Value(op, (self,), self.dtype)

    __add__, __sub__, __mul__ = _binary("add"), _binary("sub"), _binary("mul")
    __and__, __or__, __xor__ = _binary("and"), _binary("or"), _binary("xor")
    __lshift__, __rshift__ = _binary("shl"), _binary("shr")
    __lt__, __le__, equals = _comparison("lt"), _comparison("le"), _comparison("eq")

    def __truediv__(self, other: ValueLike) -> Value:
        assert self.dtype.kind == "f"
        return self.binary("div", other)

    def __neg__(self) -> Value:
        return self.unary("neg") if self.dtype.kind == "f" else literal(0, self.dtype) - self

    def __abs__(self) -> Value:
        return self.unary("abs") if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == boolean else -1)

    def __gt__(self, other: ValueLike) -> Value:
        return self._like(other) < self

    def __ge__(self, other: ValueLike) -> Value:
        return self._like(other) <= self

    def is_nan(self) -> Value:
        return ~self.equals(self)

    def astype(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return ~self.equals(0) if dtype == boolean else Value("cast", (self,), dtype)

    def view(self, dtype: DType) -> Value:
        """Reinterpret the bits as another type of the same size."""
        return Value("bitcast", (self,), dtype)

    def as_index(self, low: int, high: int) -> Index:
        """Convert an integer to an index. The caller guarantees that it is in `low..high`."""
        return Index.of(Atom("value", low, high, self.lanes, self.astype(int64)))


ValueLike: TypeAlias = Value | float


def literal(number: float, dtype: DType, lanes: int = 1) -> Value:
    if not isinstance(number, Symbolic):
        return Value("literal", (), dtype, lanes, number)
    value = index_value(Index(number)) if isinstance(number, int) else Value("formula", (), float64, 1, number)
    return splat(value.astype(dtype), lanes)


def index_value(index: Index) -> Value:
    return Value("index", (), int64, index.lanes, index)


def within(index: Index, size: int) -> Value:
    """Return whether `0 <= index < size`, as a literal when the index's range decides it."""
    if index.is_below(0) or index.is_at_least(size):
        return literal(False, boolean)
    tests = [] if index.is_at_least(0) else [index_value(index) >= 0]
    return all_of(tests + ([] if index.is_below(size) else [index_value(index) < size]))


def all_of(conditions: Sequence[Value]) -> Value:
    result = literal(True, boolean)
    for condition in conditions:
        if result.op == "literal":
            result = condition if result.detail else result
        elif condition.op != "literal" or not condition.detail:
            result = result & condition
    return result


def select(condition: Value, chosen: Value, otherwise: ValueLike) -> Value:
    other = chosen._like(otherwise)
    if condition.op == "literal":
        # The folded value keeps the full width, since callers size their stores and registers by it.
        kept, lanes = chosen if condition.detail else other, max(condition.lanes, chosen.lanes, other.lanes)
        return literal(kept.detail, kept.dtype, lanes) if kept.op == "literal" else splat(kept, lanes)
    return Value("select", (condition, chosen, other), chosen.dtype)


def multiply_add(a: Value, b: ValueLike, c: ValueLike) -> Value:
    """Return `a * b + c`, rounded once where the processor has a fused multiply-add."""
    return Value("muladd", (a, a._like(b), a._like(c)), a.dtype)


def high_half(x: Value) -> Value:
    """Clear the low 27 of a float64's 53 significant bits. Either half times a 26-bit number is then exact."""
    return ((x.view(int64) >> 27) << 27).view(float64)


def quotient(a: Value, b: Value) -> Value:
    """Divide integers, rounding towards zero. The processor never divides by 0 or -1, since that may trap."""
    by_minus_one = b.equals(-1) if b.dtype.kind == "i" else literal(False, boolean)
    return select(by_minus_one, -a, a.binary("div", select(b.equals(0) | by_minus_one, literal(1, b.dtype), b)))


def maximum(a: Value, b: Value) -> Value:
    """Return the larger value, or NaN if either is NaN."""
    return _extreme(a, b, lambda x, y: x > y)


def minimum(a: Value, b: Value) -> Value:
    return _extreme(a, b, lambda x, y: x < y)


def _extreme(a: Value, b: Value, beats: Callable[[Value, Value], Value]) -> Value:
    if a.dtype.kind != "f" or (b.op == "literal" and not math.isnan(b.detail)):
        return select(beats(b, a), b, a)
    return select(beats(b, a) | b.is_nan(), b, a)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Return the lanes `picks` of the concatenation of `a` and `b`."""
    assert a.lanes == b.lanes > 1
    return Value("shuffle", (a, b), a.dtype, len(picks), tuple(picks))


def pick(value: Value, number: int) -> Value:
    """Extract one lane."""
    return value if value.lanes == 1 else shuffle(value, value, [number])


def build_vector(scalars: Sequence[Value]) -> Value:
    """Build a vector from scalars. Only GPU backends, which keep each lane in its own register, support this."""
    return Value("build_vector", tuple(scalars), scalars[0].dtype, len(scalars))


def splat(value: Value, lanes: int) -> Value:
    """Broadcast `value` to `lanes` lanes, unless it is that wide already."""
    assert value.lanes in (1, lanes)
    return value if value.lanes == lanes else Value("splat", (value,), value.dtype, lanes)


def pad_lanes(value: Value, lanes: int, fill: float) -> Value:
    """Pad `value` to `lanes` lanes with `fill`."""
    used = value.lanes
    if used == lanes:
        return value
    if used == 1:
        return shuffle(splat(value, 2), literal(fill, value.dtype, 2), [0] + [2] * (lanes - 1))
    return shuffle(value, literal(fill, value.dtype, used), [min(i, used) for i in range(lanes)])


def fold_lanes(value: Value, combine: Callable[[Value, Value], Value], identity: float) -> Value:
    """Reduce a vector's lanes to one scalar, by combining its halves repeatedly."""
    value = pad_lanes(value, 1 << (value.lanes - 1).bit_length(), identity)
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(shuffle(value, value, range(half)), shuffle(value, value, range(half, 2 * half)))
    return value


def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of vectors whose side is a power of two.

    Each round exchanges one bit of the row number with the same bit of the lane number.
    """
    side, square, bit = len(rows), list(rows), 1
    while bit < side:
        low = [side + (i ^ bit) if i & bit else i for i in range(side)]
        high = [side + i if i & bit else i ^ bit for i in range(side)]
        square = [shuffle(square[i & ~bit], square[i | bit], high if i & bit else low) for i in range(side)]
        bit *= 2
    return square
