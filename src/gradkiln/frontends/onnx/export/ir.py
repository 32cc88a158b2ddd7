"""The ONNX graph under construction. Only nodes that an output depends on are written, so unused ones are harmless."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from gradkiln._dtypes import Array, DType, Shape, boolean, int32, int64
from gradkiln._errors import current_layer
from gradkiln.frontends.onnx.proto.data_types import code_of
from gradkiln.sizes.dims import is_dynamic

# The rules write operators in the form that they have from this opset on.
MIN_OPSET = 18
_serials = itertools.count()


class Unexportable(Exception):
    """An operation has no ONNX equivalent. `by_size` says that it would have one if all sizes were fixed."""

    def __init__(self, reason: str, *, by_size: bool = False) -> None:
        super().__init__(reason)
        self.by_size = by_size

    def in_layer(self, layer: str) -> str:
        return f'in layer "{layer}": {self}' if layer else f"in the model's forward: {self}"


@dataclass(eq=False)
class OnnxValue:
    """A node's output, an initializer, a model input or a subgraph input."""

    dtype: DType
    shape: Shape | None = None
    producer: OnnxNode | None = None
    array: Array | None = None
    # A weight's name in `state_dict`. All other values are named when they are written.
    name: str = ""
    # For a subgraph input, the loop body that it belongs to.
    body: Subgraph | None = None


@dataclass(eq=False)
class Subgraph:
    """A loop body or a branch, which holds the nodes that depend on its inputs. An inner one has a higher serial."""

    inputs: list[OnnxValue] = field(default_factory=list)
    outputs: list[OnnxValue] = field(default_factory=list)
    serial: int = field(default_factory=_serials.__next__)


@dataclass(eq=False)
class OnnxNode:
    op_type: str
    inputs: list[OnnxValue | None]
    attributes: dict[str, Any] = field(default_factory=dict)
    outputs: list[OnnxValue] = field(default_factory=list)
    # The body of a Scan, and the two branches of an If.
    body: Subgraph | None = None
    branches: tuple[Subgraph, ...] = ()
    # If this is empty, the node is named after its layer and operator.
    name: str = ""
    # The oldest opset that has the operator in this form.
    opset: int = MIN_OPSET
    layer: str = field(default_factory=current_layer.get)
    serial: int = field(default_factory=_serials.__next__)

    def result(self, dtype: DType, shape: Shape | None = None) -> OnnxValue:
        self.outputs.append(OnnxValue(dtype, shape, self))
        return self.outputs[-1]

    @property
    def subgraphs(self) -> tuple[Subgraph, ...]:
        return (self.body,) if self.body else self.branches

    @property
    def dependencies(self) -> list[OnnxValue]:
        return [x for x in (*self.inputs, *(y for graph in self.subgraphs for y in graph.outputs)) if x is not None]


@dataclass(eq=False)
class AliasNode(OnnxNode):
    """Stands for its input, and is not written. Nodes that depend on it go into the branch `home`, if it has one."""

    home: Subgraph | None = None


@dataclass(eq=False)
class SizeNode(AliasNode):
    """A run-time number, as a vector of one element. It gets its input once the whole trace is lowered."""

    number: Any = None


@dataclass(eq=False)
class UnsupportedNode(OnnxNode):
    """A placeholder for what cannot be exported. It causes an error only if an output depends on it."""

    problem: Unexportable | None = None


@dataclass(eq=False)
class ModelNode(OnnxNode):
    """A loaded model, whose original nodes are copied into the graph."""

    model: onnx.ModelProto | None = None
    # The `state_dict` name of each of the model's weights.
    weights: dict[str, str] = field(default_factory=dict)


def emit(op_type: str, *inputs: OnnxValue | None, dtype: DType | None = None, **attributes: Any) -> OnnxValue:
    """Create a node and return its only output, which by default has the type of the first input."""
    first = inputs[0]
    assert first is not None
    return OnnxNode(op_type, list(inputs), attributes).result(first.dtype if dtype is None else dtype)


def literal(value: Any, dtype: DType = int64) -> OnnxValue:
    with np.errstate(over="ignore"):
        array = np.asarray(value).astype(dtype)
    return OnnxValue(dtype, array.shape, array=array)


def converted(x: OnnxValue, dtype: DType) -> OnnxValue:
    return x if x.dtype == dtype else OnnxNode("Cast", [x], {"to": code_of(dtype)}).result(dtype, x.shape)


def widened(x: OnnxValue) -> OnnxValue:
    """Widen bools and short integers to int32, since runtimes have few kernels for them."""
    return converted(x, int32) if x.dtype == boolean or (x.dtype.kind in "iu" and x.dtype.itemsize < 4) else x


def vector(numbers: Sequence[float], dtype: DType = int64) -> OnnxValue:
    """Return the numbers as a vector. Those that depend on the sizes are computed when the model runs."""
    parts: list[OnnxValue] = []
    for dynamic, run in itertools.groupby(numbers, is_dynamic):
        if dynamic:
            parts += [SizeNode("", [], number=number).result(dtype) for number in run]
        else:
            parts.append(literal(list(run), dtype))
    return emit("Concat", *parts, axis=0) if len(parts) > 1 else parts[0] if parts else literal([], dtype)


def scalar(number: float, dtype: DType = int64) -> OnnxValue:
    if not is_dynamic(number):
        return literal(number, dtype)
    return OnnxNode("Squeeze", [vector([number], dtype)]).result(dtype, ())


def arange(count: int) -> OnnxValue:
    return OnnxNode("Range", [literal(0), scalar(count), literal(1)]).result(int64, (count,))


def sort_nodes(outputs: Iterable[OnnxValue]) -> list[OnnxNode]:
    """Return the nodes that the outputs depend on in topological order, keeping creation order where possible."""
    needed: set[OnnxNode] = set()
    pending = [x.producer for x in outputs if x.producer]
    while pending:
        if (node := pending.pop()) not in needed:
            needed.add(node)
            pending += [x.producer for x in node.dependencies if x.producer]
    # This is a depth-first search without recursion, since graphs can be very deep.
    ordered, pending = dict[OnnxNode, None](), sorted(needed, key=lambda node: -node.serial)
    while pending:
        if waiting := [x.producer for x in pending[-1].dependencies if x.producer and x.producer not in ordered]:
            pending += reversed(waiting)
        else:
            ordered[pending.pop()] = None
    return list(ordered)
