"""Scalar arithmetic on run-time sizes, with the results that the graph's element-wise operators give.

An operation is only recorded at first. It is carried out, and leaves its guards, if its result decides a shape or a
branch. So a size that is only used as data, such as the divisor of a mean, costs no guard.
"""

import operator
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np

from gradkiln._dtypes import DType, boolean, float32, float64, int64
from gradkiln.graph.node import Operator
from gradkiln.ops import elementwise as ew
from gradkiln.sizes.dims import is_always_at_most, is_dynamic, same
from gradkiln.sizes.symbolic import Symbolic

# A Python number, a run-time size, or a `Deferred`.
Scalar: TypeAlias = Any


class _Ratio(NamedTuple):
    """A float, as the quotient of two integers before it is rounded. The denominator is positive."""

    numerator: int
    denominator: int

    @property
    def is_exact(self) -> bool:
        return not is_dynamic(self.denominator) and self.denominator.bit_count() == 1


class Deferred:
    """An element-wise operator on scalars of `operand_type`, of which at least one depends on a run-time size."""

    def __init__(self, op: Operator, operands: Sequence[Scalar], operand_type: DType, dtype: DType) -> None:
        self.op, self.operands, self.operand_type, self.dtype = op, operands, operand_type, dtype
        inner = [x for x in operands if isinstance(x, Deferred)]
        self.depth: int = 1 + max((x.depth for x in inner), default=0)
        self.tests_equality: bool = op is ew.equal or any(x.tests_equality for x in inner)

    @cached_property
    def value(self) -> Any:
        """The result, as a Python number, a size or a `_Ratio`."""
        if isinstance(self.op, ew.Where):
            return _chosen(*self.operands)
        if self.op in (ew.bitwise_and, ew.bitwise_or) and self.dtype == boolean:
            # An equality that holds makes a size constant, so it is tested only if the other operand does not decide.
            ordered = sorted(self.operands, key=lambda x: isinstance(x, Deferred) and x.tests_equality)
            return (all if self.op is ew.bitwise_and else any)(map(_value, ordered))
        values = list(map(_value, self.operands))
        if all(map(is_plain, values)):
            return applied(self.op, values, self.operand_type, self.dtype)
        on_floats = self.operand_type.kind not in "iu" or self.dtype.kind not in "iub"
        result = _on_floats(self, values) if on_floats else _on_integers(self, values)
        return _pin(values) if result is None else _checked(result, self.dtype, values)


def is_plain(x: Scalar) -> bool:
    return not isinstance(x, Symbolic | Deferred | _Ratio)


def applied(op: Operator, operands: Sequence[Scalar], operand_type: DType, dtype: DType) -> Scalar:
    """Return the result of a `Cast`, a `Where` or an `Elementwise` operator. This records no guard."""
    if isinstance(op, ew.Where) and is_plain(operands[0]):
        return operands[1 if operands[0] else 2]
    if not all(map(is_plain, operands)):
        return Deferred(op, operands, operand_type, dtype)
    with np.errstate(all="ignore"):
        arrays = [np.array(x, operand_type) for x in operands]
        return np.asarray(op.numpy(*arrays) if isinstance(op, ew.Elementwise) else arrays[0]).astype(dtype).item()


def resolved(x: Scalar) -> Any:
    """Return a Python number or a size. A float that is always whole may become a size, and any other is pinned."""
    value = _value(x)
    if not isinstance(value, _Ratio):
        return value
    return value.numerator // value.denominator if same(value.numerator % value.denominator, 0) else _pin([value])


def _value(x: Scalar) -> Any:
    return x.value if isinstance(x, Deferred) else x


def _pin(values: Sequence[Any]) -> NoReturn:
    numbers = (number for x in values for number in (x if isinstance(x, _Ratio) else [x]))
    size = next(number for number in numbers if isinstance(number, Symbolic))
    size.scope.pin(size)


def _chosen(condition: Scalar, chosen: Scalar, otherwise: Scalar) -> Any:
    if isinstance(condition, Deferred) and condition.op is ew.equal and condition.operand_type.kind == "i":
        # `where(size == 1, 1, size)` is `size`, whichever way the comparison goes.
        for left, right in (condition.operands, condition.operands[::-1]):
            if _is_same_scalar(left, chosen) and _is_same_scalar(right, otherwise):
                return _value(otherwise)
    return _value(chosen if _value(condition) else otherwise)


def _is_same_scalar(a: Scalar, b: Scalar) -> bool:
    return a is b or (is_plain(a) and is_plain(b) and a == b)


def _truncated(a: int, b: int) -> int | None:
    if not b:
        return None
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_COMPARISONS: dict[str, Callable[..., bool]] = {"less": operator.lt, "less_equal": operator.le, "equal": operator.eq}
_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "neg": operator.neg,
    "abs": abs,
    "quotient": _truncated,
    # A guard suits these better than an expression: the result is usually compared with one of the operands next.
    "maximum": lambda a, b: _in_order(a, b)[1],
    "minimum": lambda a, b: _in_order(a, b)[0],
    **_COMPARISONS,
}


def _in_order(a: int, b: int) -> tuple[int, int]:
    """Return two integers in order. If their ranges tell the order, a tie leaves no guard."""
    first, second = (b, a) if is_always_at_most(b, a) else (a, b)
    return (first, second) if first <= second else (second, first)


def _on_integers(operation: Deferred, values: Sequence[Any]) -> Any:
    if isinstance(operation.op, ew.Cast):
        return bool(values[0]) if operation.dtype == boolean else values[0]
    rule = _ON_INTEGERS.get(operation.op.name)
    return rule(*values) if rule else None


def _on_floats(operation: Deferred, values: Sequence[Any]) -> Any:
    """Follow float arithmetic for as long as it is exact, and through one division whose result is rounded to a whole.

    Exporters write `size // 2` and `ceil(size / stride)` in this way.
    """
    if not all(not is_plain(x) or np.isfinite(x) for x in values):
        return None
    name, ratios = operation.op.name, list(map(_as_ratio, values))
    a, b = ratios[0]
    if name == "neg":
        return _Ratio(-a, b)
    if name == "floor":
        return _Ratio(a // b, 1)
    if name == "cast" and operation.dtype.kind in "iu":
        return _truncated(a, b)
    if not all(ratio.is_exact for ratio in ratios):
        return None
    if name == "cast":
        return bool(a) if operation.dtype == boolean else ratios[0]
    c, d = ratios[-1]
    if name == "mul":
        return _Ratio(a * c, b * d)
    if name == "div":
        return None if not c else _Ratio(a * d, b * c) if c > 0 else _Ratio(-a * d, -b * c)
    if name not in _ON_INTEGERS:
        return None
    common = max(b, d)
    result = _ON_INTEGERS[name](*(numerator * (common // denominator) for numerator, denominator in ratios))
    return result if name in _COMPARISONS else _Ratio(result, common)


def _as_ratio(value: Any) -> _Ratio:
    if isinstance(value, _Ratio):
        return value
    return _Ratio(value, 1) if is_dynamic(value) else _Ratio(*value.as_integer_ratio())


def _checked(result: Any, dtype: DType, operands: Sequence[Any]) -> Any:
    """Return a result, under a guard that its type can hold it. If not, pin the operands, so that NumPy rounds it."""
    if isinstance(result, _Ratio):
        # Below this limit, a rounded quotient lies between the same two integers as the exact one.
        limit = 2 ** int(np.finfo(dtype).nmant) if dtype in (float32, float64) else 0
        if not -limit < result.numerator < limit:
            _pin(operands)
        return result if is_dynamic(*result) else dtype.type(result.numerator / result.denominator).item()
    if dtype in (boolean, int64) or int(np.iinfo(dtype).min) <= result <= int(np.iinfo(dtype).max):
        return result
    _pin(operands)
