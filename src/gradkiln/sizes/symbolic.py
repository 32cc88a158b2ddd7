"""What run-time sizes and the floats that are computed from them share: they pass for Python numbers.

Arithmetic builds an expression. A comparison gives the answer for the traced call, and records it as a guard. Any other
use needs the number itself, so the sizes in it are *pinned*: the function is traced again with them as constants.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, ClassVar, NoReturn, Protocol

import numpy as np

from gradkiln.sizes.ratios import Ratio

_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "**": operator.pow,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.true_divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.sqrt: lambda x: x**0.5,
    np.less: operator.lt,
    np.less_equal: operator.le,
    np.greater: operator.gt,
    np.greater_equal: operator.ge,
    np.equal: operator.eq,
    np.not_equal: operator.ne,
}
_EQUALITIES = ("==", "!=")
_NEGATED = {"<": ">=", "<=": ">", "==": "!=", "!=": "=="}
_shown_values: ContextVar[Callable[[Any], Any] | None] = ContextVar("shown_values", default=None)


@contextmanager
def shown_as(value_of: Callable[[Any], Any]) -> Iterator[None]:
    """Let the messages that are written inside this block show the sizes of one run."""
    token = _shown_values.set(value_of)
    try:
        yield
    finally:
        _shown_values.reset(token)


class Scope(Protocol):
    """The sizes of one trace. `scope.py` implements this."""

    is_tracing: bool
    has_ended: bool
    # The factors and sizes that exist, by structure, so that equal ones are the same object.
    interned: dict[Any, Any]
    # The results of recent arithmetic. Divisions use the ranges, so a change to those clears it.
    results: dict[Any, Any]
    # The lowest and highest value of each symbol, and a count of the changes to them.
    ranges: dict[str, tuple[int, int]]
    revision: int

    def is_zero(self, size: Any) -> bool: ...

    def is_negative(self, size: Any) -> bool: ...

    def record(self, left: Any, relation: str, right: Any) -> None: ...

    def has_batch(self, number: Any) -> bool: ...

    def reveal(self, number: Any) -> Any: ...

    def pin(self, number: Any) -> NoReturn: ...


def is_called_by_user() -> bool:
    """Return whether code outside gradkiln is using a number, perhaps through a module that `ACTS_FOR_USER`."""
    module = sys._getframe(2).f_globals
    return not module.get("__name__", "").startswith("gradkiln.") or "ACTS_FOR_USER" in module


def _on_value(function: Any, *, swap: bool = False) -> Callable[..., Any]:
    def method(self: Symbolic, *others: Any) -> Any:
        if others and not isinstance(others[0], int | float | complex | np.generic):
            return NotImplemented
        value = self.needed(is_called_by_user())
        return function(*others, value) if swap else function(value, *others)

    return method


def _formula(sign: str, *, swap: bool = False) -> Callable[[Any, Any], Any]:
    return lambda a, b: formula(sign, b, a) if swap else formula(sign, a, b)


def _comparison(relation: str, *, swap: bool = False) -> Callable[[Any, Any], Any]:
    def method(self: Symbolic, other: Any) -> Any:
        if not isinstance(other, int | float | np.integer | np.floating):
            return NotImplemented
        other = other.item() if isinstance(other, np.generic) else other
        left, right = (other, self) if swap else (self, other)
        if not self.scope.is_tracing and isinstance(other, Symbolic) and other.scope.is_tracing:
            return _OPERATORS[relation](*(in_scope(other.scope, x) for x in (left, right)))
        if not self.scope.is_tracing and is_called_by_user():
            return _OPERATORS[relation](traced_value(left), traced_value(right))
        if relation in _EQUALITIES and any(map(self.scope.has_batch, (left, right))) and is_called_by_user():
            return Symbolic._compare(self, left, relation, right)  # This guards, and keeps the batch's symbol.
        return self._compare(left, relation, right)

    return method


class Symbolic:
    """A number that depends on run-time sizes. Once its trace has ended, users' code sees it as its traced value."""

    __slots__ = ("scope", "value")
    # The type that `isinstance` reports, so that no code branches differently on a run-time size.
    python_type: ClassVar[type]
    scope: Scope
    value: Any

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.python_type

    def spelled(self, spell: Callable[[Any], str]) -> str:
        """Return the expression in Python, given a function that spells its parts."""
        raise NotImplementedError

    def symbols(self) -> Iterator[str]:
        """Yield the names of the symbols in the expression, perhaps several times."""
        raise NotImplementedError

    def needed(self, by_user: bool = False) -> Any:
        """Return the plain number to users' code after the trace. Anywhere else, pin its sizes."""
        if by_user and not self.scope.is_tracing:
            return self.value
        return self.scope.reveal(self) if by_user and self.scope.has_batch(self) else self.scope.pin(self)

    def _compare(self, left: Any, relation: str, right: Any) -> bool:
        if not self.scope.is_tracing:
            return (left is right) == (relation == "==") if relation in _EQUALITIES else self.scope.pin(self)
        left, right = (in_scope(self.scope, x) for x in (left, right))
        holds: bool = _OPERATORS[relation](traced_value(left), traced_value(right))
        if not any(type(x) is float and not math.isfinite(x) for x in (left, right)):
            self.scope.record(left, relation if holds else _NEGATED[relation], right)
        return holds

    __lt__, __le__ = _comparison("<"), _comparison("<=")
    __gt__, __ge__ = _comparison("<", swap=True), _comparison("<=", swap=True)
    __eq__, __ne__ = _comparison("=="), _comparison("!=")

    def __bool__(self) -> bool:
        if not self.scope.is_tracing and is_called_by_user():
            return bool(self.value)
        if self.scope.has_batch(self) and is_called_by_user():
            return Symbolic._compare(self, self, "!=", 0)
        return self._compare(self, "!=", 0)

    def __hash__(self) -> int:
        # A user's set or dict may hold plain numbers, which only the value can find.
        return hash(self.needed(True)) if is_called_by_user() else id(self)

    def __format__(self, spec: str) -> str:
        return format(self.needed(True), spec) if is_called_by_user() else self._shown(spec)

    def __repr__(self) -> str:
        return repr(self.needed(True)) if is_called_by_user() else self._shown("")

    def _shown(self, spec: str) -> str:
        """Return the value for a message about a call, and the expression for a printed graph."""
        if value_of := _shown_values.get():
            return format(value_of(self), spec)
        return format(self.value, spec) if self.scope.is_tracing or spec else text_of(self)

    __add__, __sub__, __mul__, __truediv__, __pow__ = map(_formula, ("+", "-", "*", "/", "**"))
    __radd__, __rsub__, __rmul__, __rtruediv__, __rpow__ = (_formula(x, swap=True) for x in ("+", "-", "*", "/", "**"))

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    __int__, __float__, __complex__ = map(_on_value, (int, float, complex))
    __round__, __floor__, __ceil__, __trunc__ = map(_on_value, (round, math.floor, math.ceil, math.trunc))
    __floordiv__, __mod__, __divmod__ = map(_on_value, (operator.floordiv, operator.mod, divmod))
    __rfloordiv__, __rmod__, __rdivmod__ = (_on_value(x, swap=True) for x in (operator.floordiv, operator.mod, divmod))
    __and__ = __rand__ = _on_value(operator.and_)
    __or__ = __ror__ = _on_value(operator.or_)
    __xor__ = __rxor__ = _on_value(operator.xor)
    __lshift__, __rshift__, __invert__ = map(_on_value, (operator.lshift, operator.rshift, operator.invert))
    __rlshift__, __rrshift__ = (_on_value(x, swap=True) for x in (operator.lshift, operator.rshift))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(self.python_type, name):
            raise AttributeError(f"{self.python_type.__name__!r} object has no attribute {name!r}")
        return getattr(self.needed(is_called_by_user()), name)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return np.array(self.needed(is_called_by_user()), dtype)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        # A split batch has a symbol even if its size never varies, and there `np.sqrt` must keep its NumPy type.
        by_user = is_called_by_user()
        is_over = by_user and not any(isinstance(x, Symbolic) and x.scope.is_tracing for x in inputs)
        is_formula = ufunc in _UFUNCS and not is_over
        if is_formula and ufunc is np.sqrt:
            is_formula = not self.scope.has_batch(self) and self >= 0
        if is_formula and method == "__call__" and not options and all(map(_is_scalar, inputs)):
            result = _UFUNCS[ufunc](*(x if isinstance(x, Symbolic) else np.asarray(x).item() for x in inputs))
            return np.bool_(result) if type(result) is bool else result  # Python's `~True` is -2.
        return getattr(ufunc, method)(*(x.needed(by_user) if isinstance(x, Symbolic) else x for x in inputs), **options)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.python_type, (self.needed(True),)

    def __copy__(self) -> Symbolic:
        return self

    def __deepcopy__(self, memo: Any) -> Symbolic:
        return self


def _is_scalar(x: Any) -> bool:
    return isinstance(x, Symbolic) or (np.ndim(x) == 0 and np.asarray(x).dtype.kind in "biuf")


class Formula(Symbolic):
    """A float that the host computes from the sizes before each run, such as the divisor of a mean."""

    __slots__ = ("operands", "sign")
    python_type = float

    def __init__(self, scope: Scope, sign: str, operands: tuple[Any, Any], value: float) -> None:
        self.scope, self.sign, self.operands, self.value = scope, sign, operands, value

    def spelled(self, spell: Callable[[Any], str]) -> str:
        return f" {self.sign} ".join(f"({spell(x)})" for x in self.operands)

    def symbols(self) -> Iterator[str]:
        return (name for x in self.operands if isinstance(x, Symbolic) for name in x.symbols())

    def __floor__(self) -> Any:
        return self._rounded(math.floor, is_called_by_user())

    def __ceil__(self) -> Any:
        return self._rounded(math.ceil, is_called_by_user())

    def __trunc__(self) -> Any:
        return self._rounded(math.trunc, is_called_by_user())

    def _rounded(self, rounding: Callable[[float], int], by_user: bool) -> Any:
        """Return the integer that Python would give, as a size. If rounding errors can change it, add guards."""
        ratio = _as_ratio(self) if self.scope.is_tracing or not by_user else None
        if ratio is None:
            return rounding(self.needed(by_user))
        numerator, denominator = ratio.numerator, ratio.denominator
        if rounding is math.trunc:
            is_negative = (numerator < 0) != (denominator < 0) if ratio.rounds_alike else self < 0
            rounding = math.ceil if is_negative else math.floor
        whole = numerator // denominator if rounding is math.floor else -(-numerator // denominator)
        if not ratio.rounds_alike:
            # For example, `100 * 0.29` is just below 29.
            whole += rounding(self.value) - traced_value(whole)
            holds = whole <= self < whole + 1 if rounding is math.floor else whole - 1 < self <= whole
            assert holds
        return whole


def _as_ratio(number: Any) -> Ratio | None:
    if type(number) is not Formula:
        return Ratio.of(number)
    left, right = map(_as_ratio, number.operands)
    return left and right and left.combined(number.sign, right)


def formula(sign: str, left: Any, right: Any) -> Any:
    if not all(isinstance(x, int | float | np.integer | np.floating) for x in (left, right)):
        return NotImplemented
    scope = newest_scope(left, right)
    left, right = (x.item() if isinstance(x, np.generic) else in_scope(scope, x) for x in (left, right))
    value = _OPERATORS[sign](traced_value(left), traced_value(right))
    if type(value) is not float:  # An integer power, as in `2 ** length`, is no polynomial.
        return _OPERATORS[sign](*(x.needed(True) if isinstance(x, Symbolic) else x for x in (left, right)))
    if sign == "/" and scope.is_tracing:
        bool(right)  # Where the divisor is zero, Python must run again and raise.
    if sign == "**" and scope.is_tracing and isinstance(left, int) and isinstance(left, Symbolic):
        # A power of zero may raise, and one of a negative number may be complex.
        _ = left >= 0 if isinstance(right, float) and not isinstance(right, Symbolic) and right > 0 else left > 0
    key = sign, *(id(x) if isinstance(x, Symbolic) else repr(x) for x in (left, right))
    return scope.interned.setdefault(key, Formula(scope, sign, (left, right), value))


def newest_scope(left: Any, right: Any) -> Scope:
    """Return the scope that the result of two numbers belongs to. At least one of them is symbolic."""
    if isinstance(left, Symbolic) and (left.scope.is_tracing or not isinstance(right, Symbolic)):
        return left.scope
    scope: Scope = right.scope
    return scope


def in_scope(scope: Scope, number: Any) -> Any:
    """Return a number for use in `scope`. One that the user has kept from an earlier trace is its traced value."""
    return number.value if isinstance(number, Symbolic) and number.scope is not scope else number


def traced_value(number: Any) -> Any:
    """Return the number's value in the call that was traced. This records no guard."""
    return number.value if isinstance(number, Symbolic) else number


def text_of(number: Any) -> str:
    return number.spelled(text_of) if hasattr(number, "spelled") else repr(number)


def apply_sign(sign: str, left: Any, right: Any) -> Any:
    return _OPERATORS[sign](left, right)
