"""Writes run-time sizes, and the floats that are computed from them, as ONNX arithmetic."""

from collections.abc import Iterable, Mapping
from functools import partial, reduce
from typing import Any

from gradkiln._dtypes import DType, boolean, float64, int64
from gradkiln.frontends.onnx.export.ir import OnnxValue, converted, emit, literal
from gradkiln.sizes.dims import is_dynamic, is_one, lower_bound
from gradkiln.sizes.size import Factor, Size
from gradkiln.sizes.symbolic import Formula

_SIGNS = {"+": "Add", "-": "Sub", "*": "Mul", "/": "Div", "**": "Pow"}
_RELATIONS = {"<": "Less", "<=": "LessOrEqual", "==": "Equal", ">=": "GreaterOrEqual", ">": "Greater"}


def axis_size(x: OnnxValue, axis: int) -> OnnxValue:
    return emit("Shape", x, dtype=int64, start=axis, end=axis + 1)


def combined(op_type: str, operands: Iterable[OnnxValue]) -> OnnxValue:
    """Apply a binary operator to one or more operands, from left to right."""
    return reduce(partial(emit, op_type), operands)


class SizeArithmetic:
    """Gives each expression as a vector of one element. `symbols` has such a vector for each symbol's name."""

    def __init__(self, symbols: Mapping[str, OnnxValue]) -> None:
        self._symbols = symbols
        self._known: dict[Size | Formula | Factor, OnnxValue] = {}

    def remember(self, size: Any, value: OnnxValue) -> None:
        """Use `value` wherever `size` is needed, instead of computing it from the symbols."""
        self._known.setdefault(size, value)

    def value(self, number: Any, dtype: DType = int64) -> OnnxValue:
        if not is_dynamic(number):
            return literal([number], dtype)
        if number not in self._known:
            self._known[number] = self._polynomial(number) if type(number) is Size else self._formula(number)
        return converted(self._known[number], dtype)

    def comparison(self, left: Any, relation: str, right: Any) -> OnnxValue:
        if relation == "!=":
            return emit("Not", self.comparison(left, "==", right))
        dtype = float64 if isinstance(left, float) or isinstance(right, float) else int64
        return emit(_RELATIONS[relation], self.value(left, dtype), self.value(right, dtype), dtype=boolean)

    def _formula(self, formula: Formula) -> OnnxValue:
        return emit(_SIGNS[formula.sign], *(self.value(x, float64) for x in formula.operands))

    def _polynomial(self, size: Size) -> OnnxValue:
        terms = []
        for monomial, coefficient in size.terms.items():
            scale = [literal([coefficient])] if coefficient != 1 or not monomial else []
            terms.append(combined("Mul", [*map(self._factor, monomial), *scale]))
        return combined("Add", terms)

    def _factor(self, factor: Factor) -> OnnxValue:
        if not factor.operands:
            return self._symbols[factor.kind]
        if factor not in self._known:
            self._known[factor] = self._applied(factor.kind, *factor.operands)
        return self._known[factor]

    def _applied(self, kind: str, *operands: Any) -> OnnxValue:
        if kind == "div":
            return self._floor_division(*operands)
        if kind == "bit_length":
            reached = emit("GreaterOrEqual", self.value(*operands), literal([1 << n for n in range(63)]), dtype=boolean)
            return emit("ReduceSum", converted(reached, int64))
        return emit({"min": "Min", "max": "Max"}[kind], *map(self.value, operands))

    def _floor_division(self, dividend: Any, divisor: Any) -> OnnxValue:
        a, b = self.value(dividend), self.value(divisor)
        if is_dynamic(divisor):
            # A guard keeps the divisor positive, but the file also divides while it tests the guards.
            b = emit("Max", b, literal([1]))
        # ONNX's Div rounds towards zero, whereas its Mod has the sign of the divisor, as in Python. And ONNX Runtime
        # turns `1 / b * c` into `c / b` even for integers, so the dividend must not be a literal 1 either.
        if lower_bound(dividend) < 0 or is_one(dividend):
            a = emit("Sub", a, emit("Mod", a, b))
        return emit("Div", a, b)
