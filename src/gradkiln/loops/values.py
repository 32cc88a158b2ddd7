"""Values inside a kernel: pure expressions on scalars or vectors. A scalar that meets a vector is broadcast."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from gradkiln._dtypes import DType, boolean, int64
from gradkiln.loops.index import Atom, Index


class Value:
    """The operation `op` on `args`. `detail` holds what is not a value: a number, an index, or lanes to pick."""

    __slots__ = ("args", "detail", "dtype", "lanes", "op")

    def __init__(self, op: str, args: tuple[Value, ...], dtype: DType, lanes: int = 0, detail: Any = None) -> None:
        self.op, self.args, self.dtype, self.detail = op, args, dtype, detail
        self.lanes: int = lanes or max(arg.lanes for arg in args)

    def _like(self, other: ValueLike) -> Value:
        if not isinstance(other, Value):
            return literal(other, self.dtype)
        assert other.dtype == self.dtype, (self.dtype, other.dtype)
        return other

    def binary(self, op: str, other: ValueLike) -> Value:
        return Value(op, (self, self._like(other)), self.dtype)

    def unary(self, op: str) -> Value:
        """One of "neg", "abs", "sqrt", "floor" and "round" (to the nearest, ties to even), on floats."""
        return Value(op, (self,), self.dtype)

    def compare(self, op: str, other: ValueLike) -> Value:
        return Value(op, (self, self._like(other)), boolean)

    def __add__(self, other: ValueLike) -> Value:
        return self.binary("add", other)

    def __sub__(self, other: ValueLike) -> Value:
        return self.binary("sub", other)

    def __mul__(self, other: ValueLike) -> Value:
        return self.binary("mul", other)

    def __truediv__(self, other: ValueLike) -> Value:
        assert self.dtype.kind == "f"
        return self.binary("div", other)

    def __neg__(self) -> Value:
        return self.unary("neg") if self.dtype.kind == "f" else literal(0, self.dtype) - self

    def __abs__(self) -> Value:
        return self.unary("abs") if self.dtype.kind == "f" else select(self < 0, -self, self)

    def __and__(self, other: ValueLike) -> Value:
        return self.binary("and", other)

    def __or__(self, other: ValueLike) -> Value:
        return self.binary("or", other)

    def __xor__(self, other: ValueLike) -> Value:
        return self.binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype == boolean else -1)

    def __lshift__(self, bits: int) -> Value:
        return self.binary("shl", bits)

    def __rshift__(self, bits: int) -> Value:
        return self.binary("shr", bits)

    def __lt__(self, other: ValueLike) -> Value:
        return self.compare("lt", other)

    def __le__(self, other: ValueLike) -> Value:
        return self.compare("le", other)

    def __gt__(self, other: ValueLike) -> Value:
        return self._like(other) < self

    def __ge__(self, other: ValueLike) -> Value:
        return self._like(other) <= self

    def equals(self, other: ValueLike) -> Value:
        return self.compare("eq", other)

    def is_nan(self) -> Value:
        return ~self.equals(self)

    def astype(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return ~self.equals(0) if dtype == boolean else Value("cast", (self,), dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type of the same size."""
        return Value("bitcast", (self,), dtype)

    def as_index(self, low: int, high: int) -> Index:
        """This integer as an index. The caller has made sure that it lies in `low..high`."""
        return Index.of(Atom("value", low, high, self.lanes, self.astype(int64)))


ValueLike: TypeAlias = Value | float


def literal(number: float, dtype: DType, lanes: int = 1) -> Value:
    return Value("literal", (), dtype, lanes, number)


def index_value(index: Index) -> Value:
    return Value("index", (), int64, index.lanes, index)


def within(index: Index, size: int) -> Value:
    """Whether `0 <= index < size`; a literal when the index's range already tells."""
    if index.high < 0 or index.low >= size:
        return literal(False, boolean)
    tests = [index_value(index) >= 0] if index.low < 0 else []
    return all_of(tests + ([index_value(index) < size] if index.high >= size else []))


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
        # As wide as it would be otherwise, since callers size their stores and registers by it.
        kept, lanes = chosen if condition.detail else other, max(condition.lanes, chosen.lanes, other.lanes)
        return literal(kept.detail, kept.dtype, lanes) if kept.op == "literal" else spread(kept, lanes)
    return Value("select", (condition, chosen, other), chosen.dtype)


def multiply_add(a: Value, b: ValueLike, c: ValueLike) -> Value:
    """`a * b + c`, rounded once where the processor can."""
    return Value("muladd", (a, a._like(b), a._like(c)), a.dtype)


def quotient(a: Value, b: Value) -> Value:
    """Of integers, rounded towards zero. Dividing by 0, or the lowest integer by -1, would kill the process."""
    by_minus_one = b.equals(-1) if b.dtype.kind == "i" else literal(False, boolean)
    return select(by_minus_one, -a, a.binary("div", select(b.equals(0) | by_minus_one, literal(1, b.dtype), b)))


def maximum(a: Value, b: Value) -> Value:
    """The larger; NaN if either is."""
    return _extreme(a, b, lambda x, y: x > y)


def minimum(a: Value, b: Value) -> Value:
    return _extreme(a, b, lambda x, y: x < y)


def _extreme(a: Value, b: Value, beats: Callable[[Value, Value], Value]) -> Value:
    if a.dtype.kind != "f" or (b.op == "literal" and b.detail == b.detail):
        return select(beats(b, a), b, a)
    return select(beats(b, a) | b.is_nan(), b, a)


def shuffle(a: Value, b: Value, picks: Sequence[int]) -> Value:
    """Lanes picked from those of `a` followed by those of `b`."""
    assert a.lanes == b.lanes > 1
    return Value("shuffle", (a, b), a.dtype, len(picks), tuple(picks))


def pick(value: Value, number: int) -> Value:
    """One lane."""
    return value if value.lanes == 1 else shuffle(value, value, [number])


def gathered(scalars: Sequence[Value]) -> Value:
    """A vector of these lanes. Only GPUs, which keep each lane in a register of its own, render it."""
    return Value("gather", tuple(scalars), scalars[0].dtype, len(scalars))


def spread(value: Value, lanes: int) -> Value:
    """`value` in each of `lanes` lanes, unless it is that wide already."""
    assert value.lanes in (1, lanes)
    return value if value.lanes == lanes else Value("spread", (value,), value.dtype, lanes)


def widen(value: Value, lanes: int, fill: float) -> Value:
    """`value` in the first lanes of a wider vector and `fill` in the others."""
    used = value.lanes
    if used == lanes:
        return value
    if used == 1:
        return shuffle(spread(value, 2), literal(fill, value.dtype, 2), [0] + [2] * (lanes - 1))
    return shuffle(value, literal(fill, value.dtype, used), [min(i, used) for i in range(lanes)])


def fold_lanes(value: Value, combine: Callable[[Value, Value], Value], identity: float) -> Value:
    """Combine a vector's lanes into one scalar, half against half."""
    value = widen(value, 1 << (value.lanes - 1).bit_length(), identity)
    while value.lanes > 1:
        half = value.lanes // 2
        value = combine(shuffle(value, value, range(half)), shuffle(value, value, range(half, 2 * half)))
    return value


def transpose(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square of vectors whose side is a power of two.

    Each round exchanges one bit of the row number with the same bit of the lane number.
    """
    side, square, bit = len(rows), list(rows), 1
    while bit < side:
        low = [side + (i ^ bit) if i & bit else i for i in range(side)]
        high = [side + i if i & bit else i ^ bit for i in range(side)]
        square = [shuffle(square[i & ~bit], square[i | bit], high if i & bit else low) for i in range(side)]
        bit *= 2
    return square
