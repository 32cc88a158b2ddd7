"""Operators without operands."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, float32, int64, is_half
from gradkiln.graph.node import Node, Operator, Reader
from gradkiln.loops import half
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value, index_value, literal
from gradkiln.ops.batch_split import splitting
from gradkiln.ops.views import expand
from gradkiln.sizes.symbolic import Symbolic, text_of


@dataclass(frozen=True)
class Fill(Operator):
    value: float = field(compare=False)
    # Operators compare this text in place of the value, so that 0.0 differs from -0.0 and NaN equals itself.
    spelling: str

    is_view = True

    @property
    def literal(self) -> str:
        return self.spelling

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.full(node.shape, self.value)

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return literal(self.value, node.dtype)


@dataclass(frozen=True)
class SizeValue(Operator):
    """A scalar that the host computes from the run-time sizes."""

    value: float

    is_view = True

    @property
    def literal(self) -> str:
        return text_of(self.value)

    @property
    def numbers(self) -> Sequence[float]:
        return [self.value]

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.array(self.value)

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        if is_half(node.dtype):
            return half.from_float32(literal(self.value, float32), node.dtype)
        return literal(self.value, node.dtype)


def fill(value: float, shape: Shape, dtype: DType) -> Node:
    how = splitting.get()
    if how and dtype.kind not in "biu":
        value = how.number(value)
    if isinstance(value, Symbolic):
        scalar = Node(SizeValue(value), (), (), dtype)
        if how and dtype.kind in "biu":
            how.integer(value, scalar)
        return expand(scalar, shape)
    if dtype.kind == "f":
        value = float(value)
    else:
        with np.errstate(all="ignore"):
            value = np.asarray(value).astype(dtype).item()
    return Node(Fill(value, repr(value)), (), shape, dtype)


def filled_with(node: Node) -> float | None:
    return node.op.value if isinstance(node.op, Fill) else None


@dataclass(frozen=True, eq=False)
class Constant(Operator):
    array: Array

    is_materialized = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return self.array


def constant(array: Array) -> Node:
    if array.size == 1:
        return fill(array.item(), array.shape, array.dtype)
    return Node(Constant(np.array(array, order="C")), (), array.shape, array.dtype)


def given_constant(array: Array) -> Node:
    """Return a constant that the user's code has made. If it is as long as a split batch, it gets a batch axis."""
    how = splitting.get()
    return (how and how.array(array)) or constant(array)


@dataclass(frozen=True)
class Iota(Operator):
    """An array in which each element is its own index along one axis."""

    axis: int

    is_view = True
    uses_position = True

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.broadcast_to(np.indices(node.shape, sparse=True)[self.axis], node.shape)

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return index_value(at[self.axis])


def iota(shape: Shape, axis: int) -> Node:
    return Node(Iota(axis), (), shape, int64)
