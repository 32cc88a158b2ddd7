"""The table of ONNX operator implementations, and the context that each receives."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from gradkiln._dtypes import Array, DType
from gradkiln._errors import UsageError
from gradkiln.graph.node import Node
from gradkiln.ops.elementwise import cast
from gradkiln.tensors.context import active
from gradkiln.tensors.tensor import Tensor, apply


class NotConstant(UsageError):
    """A shape or a branch depends on run-time data. `sources` are the graph inputs that this data comes from."""

    def __init__(self, op_type: str, sources: Sequence[Node]) -> None:
        super().__init__(
            f"the model's {op_type} node takes a shape, a branch or a trip count from data, "
            "but those must be known when the model is compiled.\n"
            "If an input of the model decides it, pass that input as Python integers, not as an array."
        )
        self.sources = sources


@dataclass
class OpCall:
    """One application of an operator. Implementations take this, then the node's inputs, with None for omitted ones."""

    op_type: str
    # The schema's `since_version`. For example, it is 11 for Softmax in a model of opset 12.
    version: int
    # The attributes, including the schema's defaults. Strings are `str`, lists are tuples and tensors are arrays.
    attributes: Mapping[str, Any]
    # For each output of the node, whether it is requested, that is, has a name.
    wanted: Sequence[bool]
    # The module's training flag, or None if the file alone decides, as in `Backend`.
    training: bool | None
    # Returns an operand's elements while tracing, or raises NotConstant. Some may be run-time sizes. Use it only for
    # operands that decide a shape.
    numbers: Callable[[Tensor | Array], list[Any]]
    # The same as an array, which makes constants of the run-time sizes in it.
    constant_value: Callable[[Tensor | Array], Array]
    # Runs a subgraph attribute on its inputs. Arrays are compile-time constants.
    run: Callable[[Any, Sequence[Tensor | Array]], list[Tensor | Array]]

    def __getitem__(self, name: str) -> Any:
        return self.attributes[name]

    def get(self, name: str, default: Any = None) -> Any:
        return self.attributes.get(name, default)

    def wants(self, output: int) -> bool:
        return output < len(self.wanted) and self.wanted[output]

    def integers(self, operand: Tensor) -> list[int]:
        return [math.trunc(number) for number in self.numbers(operand)]

    def unsupported(self, what: str) -> UsageError:
        return UsageError(f"ONNX's {self.op_type} is not supported with {what}.")


@dataclass(frozen=True)
class Implementation:
    function: Callable[..., Tensor | Array | Sequence[Tensor | Array | None]]
    # Whether a node with only constant inputs is constant-folded. Random operators and control flow never are.
    folds: bool


F = TypeVar("F", bound=Callable[..., Any])

# The keys are (domain, op_type). ONNX's standard domain is "".
OPERATORS: dict[tuple[str, str], Implementation] = {}
# For each quantised operator, its first result without rounding. See straight_through.py.
SURROGATES: dict[str, Implementation] = {}


def operator(*names: str, domain: str = "", folds: bool = True) -> Callable[[F], F]:
    """Register an implementation. It may return an array, as Shape does, which is then a compile-time constant."""

    def register(function: F) -> F:
        for name in names:
            assert (domain, name) not in OPERATORS, name
            OPERATORS[domain, name] = Implementation(function, folds)
        return function

    return register


def surrogate(name: str) -> Callable[[F], F]:
    """Register a surrogate. It takes the operator's arguments, with quantised tensors replaced by their shadows."""

    def register(function: F) -> F:
        SURROGATES[name] = Implementation(function, folds=False)
        return function

    return register


def as_exact_tensor(value: Tensor | Array) -> Tensor:
    """Convert an array to a tensor of the same type, bypassing the usual type conversion of host arrays."""
    return value if isinstance(value, Tensor) else apply(lambda: active().array(value, value.dtype), widen=False)


def cast_to(x: Tensor, dtype: DType) -> Tensor:
    """Convert a tensor's type. Unlike `Tensor.to`, this also accepts the wide unsigned types."""
    return x if x.dtype == dtype else apply(lambda node: cast(node, dtype), x, widen=False)
