"""Separates a graph from Dynamo into its operations on tensors and the integers that those take.

Dynamo makes a new graph when an axis starts to vary, and another when a size is 1. Those graphs differ only in their
integers: one has a constant where another has an expression of sizes. So they have the same `Template`, and a program
that was compiled from one serves any call whose integers it can reproduce, whichever graph that call came to.
"""

import itertools
import math
import operator
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.fx.node import map_aggregate

from gradkiln._dtypes import Shape
from gradkiln.sizes.dims import larger, smaller
from gradkiln.sizes.scope import MAX_SIZE, MIN_SIZE

_BY_VALUE = (type(None), type(...), bool, float, complex, str, torch.dtype, torch.device, torch.memory_format)
_DIVISIONS = {
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
}
# The keys are the names of SymPy's classes and of PyTorch's.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": lambda first, *others: larger(first, _FUNCTIONS["Max"](*others)) if others else first,
    "Min": lambda first, *others: smaller(first, _FUNCTIONS["Min"](*others)) if others else first,
    "Pow": operator.pow,
    **_DIVISIONS,
}


def _is_computable(expression: Any, symbols: Collection[Any]) -> bool:
    """Return whether `_computed` gives an integer for any positive values of these symbols."""
    if type(expression) is int or expression.is_Integer:
        return True
    name, operands = type(expression).__name__, expression.args
    if name == "Pow" and not (operands[1].is_Integer and operands[1] >= 0):
        return False
    if name in _DIVISIONS and not all(
        x.is_Symbol or (x.is_Integer and x > 0) for x in operands[1].as_ordered_factors()
    ):
        return False
    return expression in symbols or (name in _FUNCTIONS and all(_is_computable(x, symbols) for x in operands))


def _computed(expression: Any, values: Mapping[Any, int]) -> Any:
    if type(expression) is int or expression.is_Integer:
        return int(expression)
    if expression.is_Symbol:
        return values[expression]
    return _FUNCTIONS[type(expression).__name__](*(_computed(x, values) for x in expression.args))


def _expression_of(number: Any) -> Any:
    if type(number) is int:
        return number
    return int(expression) if (expression := number.node.expr).is_Integer else expression


def _is_symbol(expression: Any) -> bool:
    return type(expression) is not int and bool(expression.is_Symbol)


@dataclass(frozen=True)
class _Operand:
    """Stands for value number `number` of a template: one of its inputs, or the result of an instruction."""

    number: int


@dataclass(frozen=True)
class _Integer:
    number: int


class _Instruction(NamedTuple):
    # This is a string for a method of the first argument.
    function: Any
    args: Any
    kwargs: Any


@dataclass(frozen=True)
class Template:
    """A graph without its integers. Templates with the same `text` compute the same function."""

    text: str
    instructions: Sequence[_Instruction] = field(compare=False)
    results: Any = field(compare=False)

    def __call__(self, inputs: Sequence[Any], integers: Sequence[int]) -> Any:
        values = list(inputs)

        def filled(x: Any) -> Any:
            return values[x.number] if type(x) is _Operand else integers[x.number] if type(x) is _Integer else x

        for function, args, kwargs in self.instructions:
            args, kwargs = map_aggregate((args, kwargs), filled)
            is_method = isinstance(function, str)
            values.append(getattr(args[0], function)(*args[1:], **kwargs) if is_method else function(*args, **kwargs))
        return map_aggregate(self.results, filled)


def _text_of(x: Any) -> str:
    return repr(x) if isinstance(x, (*_BY_VALUE, _Operand, _Integer)) else f"object {id(x)}"


def _identity(value: Any) -> Any:
    return value


class DynamoGraph:
    """A call is described by its *shapes*: that of each of the template's inputs, and last the template's integers."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        placeholders = [node for node in module.graph.nodes if node.op == "placeholder"]
        examples = [node.meta.get("example_value") for node in placeholders]
        # Dynamo passes each symbol as an argument. This has their positions.
        self._symbols = {
            _expression_of(x): n
            for n, x in enumerate(examples)
            if isinstance(x, torch.SymInt) and _is_symbol(_expression_of(x))
        }
        # The expressions that stand for each node whose value is a size or a tuple of sizes.
        self._sizes: dict[torch.fx.Node, Any] = {}
        for node in module.graph.nodes:
            self._note_if_size(node)
        self.inputs = [n for n, node in enumerate(placeholders) if node not in self._sizes]
        self._integers: list[Any] = []
        self.template = self._template_of(module, [placeholders[n] for n in self.inputs])
        shapes = (examples[n].shape if isinstance(examples[n], torch.Tensor) else () for n in self.inputs)
        self._shapes = [*(tuple(map(_expression_of, shape)) for shape in shapes), tuple(self._integers)]
        self._varying = [(n, x) for n, x in enumerate(self._integers) if type(x) is not int]

    def _note_if_size(self, node: torch.fx.Node) -> None:
        value = node.meta.get("example_value")
        parts = value if isinstance(value, tuple) else [value]
        reads_only_sizes = "unbacked_bindings" not in node.meta and all(
            x in self._sizes or isinstance(x.meta.get("example_value"), torch.Tensor) for x in node.all_input_nodes
        )
        if reads_only_sizes and parts and all(type(x) in (int, torch.SymInt) for x in parts):
            expressions = tuple(map(_expression_of, parts))
            if all(_is_computable(x, self._symbols) for x in expressions):
                self._sizes[node] = expressions if isinstance(value, tuple) else expressions[0]

    def _template_of(self, module: torch.fx.GraphModule, inputs: list[torch.fx.Node]) -> Template:
        operands = {node: _Operand(number) for number, node in enumerate(inputs)}

        def integer(expression: Any) -> _Integer:
            self._integers.append(expression)
            return _Integer(len(self._integers) - 1)

        def argument(x: Any) -> Any:
            if isinstance(x, torch.fx.Node):
                return map_aggregate(self._sizes[x], integer) if x in self._sizes else operands[x]
            return integer(x) if type(x) is int else x

        instructions, results = list[_Instruction](), ()
        for node in module.graph.nodes:
            if node.op == "placeholder" or node in self._sizes:
                continue
            target, (args, kwargs) = node.target, map_aggregate((node.args, node.kwargs), argument)
            if node.op == "output":
                results = args[0]
                break
            if node.op in ("get_attr", "call_module"):
                target = operator.attrgetter(target)(module)
            if node.op == "call_module":  # Dynamo guards the module's state, so no other graph may share the call.
                target = partial(target)
            if node.op == "get_attr":
                target, args = _identity, (target,)
            operands[node] = _Operand(len(operands))
            instructions.append(_Instruction(target, args, kwargs))
        return Template(repr((len(inputs), map_aggregate((instructions, results), _text_of))), instructions, results)

    def shapes_of(self, given: Sequence[Any]) -> list[Shape]:
        """Return the shapes of a call, from the arguments that Dynamo passes."""
        values, integers, known = {x: given[n] for x, n in self._symbols.items()}, self._integers.copy(), {}
        for number, expression in self._varying:
            if expression not in known:
                known[expression] = _computed(expression, values)
            integers[number] = known[expression]
        inputs = (given[n] for n in self.inputs)
        return [*(tuple(x.shape) if isinstance(x, torch.Tensor) else () for x in inputs), tuple(integers)]

    # The rest only proposes which sizes to leave to run time. A program checks every call's shapes itself.

    def _entries(self, shapes: Sequence[Shape]) -> Iterator[tuple[Any, int]]:
        return zip(itertools.chain(*self._shapes), itertools.chain(*shapes), strict=False)

    def symbols_in(self, shapes: Sequence[Shape]) -> dict[Any, int]:
        """Return the value that a call's shapes give each of this graph's symbols, if a run-time size can have it."""
        found: dict[Any, int] = {}
        for expression, value in self._entries(shapes):
            if _is_symbol(expression) and MIN_SIZE <= value <= MAX_SIZE:
                found.setdefault(expression, value)
        return found

    def axes_of(self, symbol: Any) -> list[tuple[int, int]]:
        """Return each input and axis whose size is this symbol."""
        shapes = enumerate(self._shapes[:-1])
        return [(n, axis) for n, shape in shapes for axis, expression in enumerate(shape) if expression == symbol]

    def describes(self, shapes: Sequence[Shape]) -> bool:
        """Return whether the shapes are this graph's own, at some values of its symbols."""
        values = self.symbols_in(shapes)
        entries = dict.fromkeys(self._entries(shapes))
        return all(_is_computable(x, values) and _computed(x, values) == value for x, value in entries)

    def in_terms_of(self, sizes: Mapping[Any, int], shapes: Sequence[Shape]) -> list[Shape]:
        """Return a call's shapes with run-time sizes, given one for some of this graph's symbols."""
        values = self.symbols_in(shapes)
        entries = dict.fromkeys(self._entries(shapes))
        found = {
            (x, value): _computed(x, values | dict(sizes))
            for x, value in entries
            if _is_computable(x, values) and _computed(x, values) == value
        }
        remaining = (found.get(entry, entry[1]) for entry in self._entries(shapes))
        return [tuple(itertools.islice(remaining, len(shape))) for shape in shapes]
