"""The objects behind `torch.SymInt`, `SymFloat` and `SymBool`, through which PyTorch computes with run-time sizes.

The methods are those of PyTorch's `SymNode`. A node claims to have no hint, so PyTorch takes the paths that it has for
sizes that depend on data, which are right at 1 too. A comparison records a guard only once PyTorch needs its answer.
"""

from __future__ import annotations

import builtins
import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from gradkiln.frontends.torch.symints.samples import RELATIONS, sampled
from gradkiln.sizes.dims import larger, lower_bound, smaller, upper_bound
from gradkiln.sizes.scope import current
from gradkiln.sizes.symbolic import Symbolic, traced_value

SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat, torch.SymBool)


class _Environment:
    """Stands in for PyTorch's `ShapeEnv`, in the two questions that its decompositions ask of one."""

    def evaluate_sym_node(self, node: Condition, size_oblivious: bool, fallback_value: bool) -> bool:
        return fallback_value if node.known is None else node.known

    def _maybe_evaluate_static(self, node: Condition) -> bool | None:
        return node.known


class _Node:
    hint = _hint = constant = None
    shape_env = _Environment()

    def is_int(self) -> bool:
        return False

    is_float = is_bool = is_nested_int = has_hint = is_int

    def is_symbolic(self) -> bool:
        return True

    def clone(self) -> _Node:
        return self

    def wrap_int(self, number: Any) -> Number:
        return Number(number)

    wrap_float = wrap_int

    def wrap_bool(self, answer: bool) -> Condition:
        return _TRUE if answer else _FALSE


class Condition(_Node):
    """`known` is the answer if the sizes' ranges give it, and `traced` that of the traced call. `decide` guards it."""

    def __init__(self, known: bool | None, traced: bool, decide: Callable[[], bool]) -> None:
        self.known, self.traced, self._decide = known, traced, decide

    @property
    def expr(self) -> Condition:
        return self

    def is_bool(self) -> bool:
        return True

    def is_constant(self) -> bool:
        return self.known is not None

    def maybe_as_bool(self) -> bool | None:
        return self.known

    def bool_(self, *place: Any) -> bool:
        return self._decide()

    guard_bool = expect_true = guard_size_oblivious = bool_

    def guard_or_false(self, *place: Any) -> bool:
        return self.known is True

    statically_known_true = guard_or_false

    def guard_or_true(self, *place: Any) -> bool:
        return self.known is not False

    def sym_not(self) -> Condition:
        if self.known is not None:
            return self.wrap_bool(not self.known)
        return Condition(None, not self.traced, lambda: not self._decide())

    def _joined(self, other: Condition, decisive: bool) -> Condition:
        """Return `self or other` if `decisive` is True, and else `self and other`."""
        for one, rest in ((self, other), (other, self)):
            if one.known is not None:
                return one if one.known is decisive else rest
        # One part that settles the answer is all that needs a guard.
        parts = [part for part in (self, other) if part.traced is decisive][:1] or [self, other]
        return Condition(None, parts[0].traced, lambda: [part._decide() for part in parts][-1])

    def sym_and(self, other: Condition) -> Condition:
        return self._joined(other, False)

    def sym_or(self, other: Condition) -> Condition:
        return self._joined(other, True)

    and_, or_ = sym_and, sym_or

    def sym_ite(self, chosen: _Node, otherwise: _Node) -> _Node:
        return chosen if self._decide() else otherwise

    def _graph_repr(self) -> builtins.str:
        return repr(self.traced)

    str = _graph_repr


_TRUE, _FALSE = Condition(True, True, lambda: True), Condition(False, False, lambda: False)


def _compared(left: Any, relation: str, right: Any) -> Condition:
    compare = RELATIONS[relation]
    if left is right or not (isinstance(left, Symbolic) or isinstance(right, Symbolic)):
        return _TRUE if compare(traced_value(left), traced_value(right)) else _FALSE
    if isinstance(left, int) and isinstance(right, int):
        # The difference's own bounds are tighter than those of the two sides, but cost more.
        if isinstance(right, Symbolic):
            low, high = lower_bound(difference := left - right), upper_bound(difference)
        else:
            low, high = lower_bound(left) - right, upper_bound(left) - right
        if compare(low, 0) == compare(high, 0) == compare(min(max(low, 0), high), 0):
            return _TRUE if compare(low, 0) else _FALSE
    return Condition(None, compare(traced_value(left), traced_value(right)), lambda: compare(left, right))


def _computed(function: Callable[..., Any]) -> Callable[..., Number]:
    return lambda *nodes: Number(function(*[node.number for node in nodes]))


def _comparison(relation: str) -> Callable[..., Condition]:
    return lambda left, right: _compared(left.number, relation, right.number)


def _extreme(of_sizes: Callable[..., Any], of_floats: Callable[..., Any]) -> Callable[..., Number]:
    return _computed(lambda a, b: of_sizes(a, b) if isinstance(a, int) and isinstance(b, int) else of_floats(a, b))


def _channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def _is_dense_in(order: Sequence[int], sizes: Sequence[Number], strides: Sequence[Number]) -> Condition:
    """Return whether the elements fill their memory, with the axes in this order from outermost to innermost."""
    result, step = _TRUE, 1
    for size, stride in ((sizes[axis].number, strides[axis].number) for axis in reversed(order)):
        result = result.sym_and(_compared(size, "==", 1).sym_or(_compared(stride, "==", step)))
        step *= size
    return result.sym_or(_compared(step, "==", 0))


class Number(_Node):
    """An integer or a float, which may be a constant."""

    def __init__(self, number: Any) -> None:
        self._number = number

    @property
    def number(self) -> Any:
        return current(self._number)

    def is_int(self) -> bool:
        return isinstance(self._number, int)

    def is_float(self) -> bool:
        return isinstance(self._number, float)

    def is_constant(self) -> bool:
        return type(self.number) is int

    def maybe_as_int(self) -> int | None:
        return number if type(number := self.number) is int else None

    def int_(self, *place: Any) -> int:
        return int(self.number)

    guard_int = int_

    def guard_float(self, *place: Any) -> float:
        return float(self.number)

    def bool_(self) -> bool:
        return bool(self.number)

    add, sub, mul, mod = map(_computed, (operator.add, operator.sub, operator.mul, operator.mod))
    truediv = int_truediv = float_truediv = _computed(operator.truediv)
    floordiv = int_floordiv = _computed(operator.floordiv)
    pow = float_pow = pow_by_natural = _computed(operator.pow)
    neg, pos, abs = _computed(operator.neg), _computed(operator.pos), _computed(operator.abs)
    floor, ceil, trunc = _computed(math.floor), _computed(math.ceil), _computed(math.trunc)
    sym_float, sym_sqrt = _computed(lambda x: x * 1.0), _computed(lambda x: x**0.5)
    sym_min, sym_max = _extreme(smaller, min), _extreme(larger, max)
    eq, ne, lt, le, gt, ge = map(_comparison, ("==", "!=", "<", "<=", ">", ">="))

    def sym_sum(self, nodes: Sequence[Number]) -> Number:
        return reduce(Number.add, nodes)

    def is_contiguous(self, sizes: Sequence[Number], strides: Sequence[Number]) -> Condition:
        return _is_dense_in(range(len(sizes)), sizes, strides)

    def is_channels_last_contiguous_2d(self, sizes: Sequence[Number], strides: Sequence[Number]) -> Condition:
        return _is_dense_in(_channels_last(4), sizes, strides) if len(sizes) == 4 else _FALSE

    def is_channels_last_contiguous_3d(self, sizes: Sequence[Number], strides: Sequence[Number]) -> Condition:
        return _is_dense_in(_channels_last(5), sizes, strides) if len(sizes) == 5 else _FALSE

    def is_non_overlapping_and_dense(self, sizes: Sequence[Number], strides: Sequence[Number]) -> Condition:
        return _is_dense_in(sorted(range(len(sizes)), key=lambda axis: -sampled(strides[axis].number)), sizes, strides)

    def is_channels_last_strides_2d(self, sizes: Sequence[Number], strides: Sequence[Number]) -> Condition:
        return self.wrap_bool(len(sizes) == 4 and _suggests_channels_last(sizes, strides))

    def is_channels_last_strides_3d(self, sizes: Sequence[Number], strides: Sequence[Number]) -> Condition:
        return self.wrap_bool(len(sizes) == 5 and _suggests_channels_last(sizes, strides))

    def _graph_repr(self) -> builtins.str:
        """Only PyTorch's messages show a node. Users' code gets the classes of `numbers.py`."""
        return repr(traced_value(self._number))

    str = _graph_repr


def _suggests_channels_last(sizes: Sequence[Number], strides: Sequence[Number]) -> bool:
    """Return PyTorch's guess at the format that a result should have. Where the strides fit both, it is row-major."""
    shape, steps = ([sampled(node.number) for node in nodes] for nodes in (sizes, strides))
    inner_to_outer = _channels_last(len(shape))[::-1]
    ends = [steps[axis] * shape[axis] for axis in inner_to_outer]
    is_ordered = all(steps[axis] >= end for axis, end in zip(inner_to_outer[1:], ends, strict=False))
    return is_ordered and steps[1] > 0 and 0 not in shape and ends[-2] != steps[1]


def to_symbolic(number: Any) -> Any:
    """Return a number as PyTorch's own code takes it."""
    if not isinstance(number, Symbolic):
        return number
    return (torch.SymInt if isinstance(number, int) else torch.SymFloat)(Number(number))


def from_symbolic(value: Any) -> Any:
    """Return one of PyTorch's symbolic numbers as ours, and any other value as it is."""
    if not isinstance(value, SYMBOLIC_TYPES):
        return value
    return value.node.bool_() if isinstance(value, torch.SymBool) else value.node.number
