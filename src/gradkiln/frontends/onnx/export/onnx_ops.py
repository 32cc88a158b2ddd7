"""Graph operators that occur only in export traces. Each stands for one ONNX operator or a whole loaded model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gradkiln._dtypes import DType, Shape, float32, int64
from gradkiln.graph.node import Node, Operator
from gradkiln.tensors.context import active
from gradkiln.tensors.tensor import Tensor, as_tensor


class NeedsPlainTrace(Exception):
    """The model differentiates through an `OnnxOp`. Those have no gradient, so it must be traced without them."""


@dataclass(frozen=True, eq=False)
class OnnxOp(Operator):
    """An ONNX operator whose results are `OnnxOutput` nodes. `given` marks which of its inputs are present."""

    op_type: str
    attributes: Mapping[str, Any]
    given: tuple[bool, ...]


@dataclass(frozen=True)
class OnnxOutput(Operator):
    number: int

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        raise NeedsPlainTrace


@dataclass(frozen=True, eq=False)
class SizeVector(Operator):
    """A vector of integers, some of which may be run-time sizes."""

    sizes: tuple[int, ...]


def size_vector(sizes: Sequence[int]) -> Tensor:
    return Tensor._from_node(active(), Node(SizeVector(tuple(sizes)), (), (len(sizes),), int64))


def onnx_op(
    op_type: str, operands: Sequence[Any], results: Sequence[tuple[Shape, DType]], **attributes: Any
) -> list[Tensor]:
    """Trace one ONNX operator. An operand of None is omitted, and `results` gives each result's shape and type."""
    trace = active()
    tensors = [as_tensor(x) for x in operands if x is not None]
    op = OnnxOp(op_type, attributes, tuple(x is not None for x in operands))
    whole = Node(op, [x._as_node(trace) for x in tensors], (), float32)
    outputs = [Node(OnnxOutput(number), [whole], *result) for number, result in enumerate(results)]
    parts = [Tensor._from_node(trace, output) for output in outputs]
    for part in parts:
        part._has_grad_fn = part.is_floating_point() and any(x._has_grad_fn or x._requires_grad for x in tensors)
    return parts
