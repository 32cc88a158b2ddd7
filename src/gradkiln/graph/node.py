"""Nodes and operators. A node is one array: an operator applied to earlier nodes."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar, Final, TypeAlias

from gradkiln._dtypes import Array, DType, Shape
from gradkiln._errors import UsageError, current_layer
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value
from gradkiln.sizes.dims import is_dynamic, is_one, typical
from gradkiln.sizes.scope import checked_shape

# Returns an operand's element at a position, by loading it or by computing it.
Reader: TypeAlias = Callable[[Position], Value]
# An axis map gives, for each axis of one array, the matching axis of another array. Axes of length 1 map to None.
AxisMap: TypeAlias = tuple[int | None, ...]
# A memory layout lists the axes from outermost to innermost. A node whose `order` is None is row-major.
Order: TypeAlias = tuple[int, ...]

_serials = itertools.count()
_in_backward: ContextVar[bool] = ContextVar("in_backward", default=False)


@lru_cache(maxsize=256)
def _in_snake_case(name: str) -> str:
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


class Operator:
    """The function that a node computes. Subclasses are frozen dataclasses, so equal operators compare equal.

    An operator has a `reference`, and one of three ways to become code: a `body`, a `decompose`, or an algorithm set in
    `kernels/`. The function that builds its node, in the same file, checks and computes the shapes.
    """

    # Whether the result is always materialized in memory, and never recomputed by a reader.
    is_materialized: ClassVar[bool] = False
    # Whether the result only rearranges its operand, at no cost in arithmetic.
    is_view: ClassVar[bool] = False
    # Whether the body computes with the position itself, rather than only passing it on to its operands.
    uses_position: ClassVar[bool] = False
    # False for an operator that only names memory or ties other nodes together, and so needs no kernel.
    computes: ClassVar[bool] = True
    # Whether the result prefers the layout of its operands.
    inherits_layout: ClassVar[bool] = True
    # The estimated instructions for one element. Override `work` if they depend on the node.
    cost: float = 1

    @property
    def name(self) -> str:
        return _in_snake_case(type(self).__name__)

    @property
    def literal(self) -> str:
        """What a printed graph shows as the argument of an operator that has no operands."""
        return ""

    @property
    def numbers(self) -> Sequence[float]:
        """The settings that may be run-time sizes, and that neither the result's shape nor the operands' show."""
        return ()

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        """Compute the result in NumPy."""
        raise AssertionError(f"{self.name} exists only in compiled graphs")

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        """Return each operand's gradient, or None. If an operand was broadcast, autodiff sums over those axes."""
        raise UsageError(f"{self.name} has no gradient.")

    def differentiable_gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        """Return the gradients in operators that can be differentiated again, even if those are slower."""
        return self.gradient(node, dy)

    def decompose(self, node: Node) -> Node | None:
        """Return the same result built from simpler operators, or None if this operator is primitive."""
        return None

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        """Emit the kernel code for the element of the result at position `at`."""
        raise AssertionError(f"{self.name} has no loop body")

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        """Map an operand's axes to the result's, or return None if the operand is not read position by position."""
        return None

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        """Return the result's axis whose slice i depends only on slice i along `axis` of an operand, if any."""
        axes = self.axis_map(node, operand)
        return axes[axis] if axes else None

    def reads(self, node: Node, operand: int) -> float:
        """Return how many elements of this operand each element of the result reads."""
        return 1

    def work(self, node: Node) -> float:
        """Estimate the instructions for one element, not counting those of its operands."""
        return 0 if self.is_view else self.cost

    def flops(self, node: Node) -> int:
        """Count the multiplications and additions of a matmul, convolution or attention. Other work counts as 0."""
        return 0

    def order(self, node: Node) -> Order | None:
        """Return the layout that suits the result, or None for no preference."""
        for x in node.inputs if self.inherits_layout else ():
            if x.order and len(x.shape) == len(node.shape):
                return x.order
        return None


@dataclass(frozen=True)
class AlongAxis(Operator):
    """An operator whose operands and result have the same axes, and that mixes elements only along `axis`."""

    axis: int

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if axis == self.axis else axis


@dataclass(frozen=True)
class AlongAxes(Operator):
    """An operator whose operands and result have the same axes, and that mixes elements only along `axes`."""

    axes: tuple[int, ...]

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if axis in self.axes else axis


@dataclass(frozen=True)
class Origin:
    """The user's layer that a node belongs to, and whether the node is part of that layer's gradient."""

    layer: str
    backward: bool
    # The algorithm that made the node, as plans show it. `attributed_to` does not pass it on to new nodes.
    algorithm: str = ""


_shared_origin = lru_cache(maxsize=4096)(Origin)


class Node:
    """An immutable array value. Only mypy enforces immutability, as a check at run time would slow every pass.

    `serial` increases with creation, so sorting by it puts every node after its inputs.
    """

    __slots__ = ("dtype", "inputs", "op", "order", "origin", "serial", "shape", "size")

    def __init__(
        self,
        op: Operator,
        inputs: Sequence[Node],
        shape: Sequence[int],
        dtype: DType,
        order: Order | None = None,
        origin: Origin | None = None,
    ) -> None:
        if type(size := math.prod(shape)) is not int:
            size = math.prod(shape := checked_shape(tuple(shape)))
        self.op: Final = op
        self.inputs: Final = tuple(inputs)
        self.shape: Final[Shape] = tuple(shape)
        self.size: Final = size
        self.dtype: Final = dtype
        self.order: Final = order
        self.origin: Final = origin or _shared_origin(current_layer.get(), _in_backward.get())
        self.serial: Final = next(_serials)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def typical_size(self) -> int:
        """The number of elements that heuristics assume, if that is known only at run time."""
        return typical(self.size)

    @property
    def typical_nbytes(self) -> int:
        return typical(self.size) * self.dtype.itemsize

    @property
    def uses_sizes(self) -> bool:
        """Whether the node can differ between run-time sizes, although its operands do not."""
        return is_dynamic(self.size, *self.op.numbers)

    @property
    def layout(self) -> Order:
        return self.order or tuple(range(len(self.shape)))

    @property
    def innermost(self) -> int | None:
        """The axis that is contiguous in memory, or None for a single element."""
        return innermost_axis(self.shape, self.layout)

    def with_inputs(self, inputs: Iterable[Node]) -> Node:
        copy: Any = object.__new__(Node)  # Every pass copies every node, and bypassing __init__ halves the time.
        copy.op, copy.inputs, copy.dtype, copy.serial = self.op, tuple(inputs), self.dtype, next(_serials)
        copy.shape, copy.size, copy.order, copy.origin = self.shape, self.size, self.order, self.origin
        return copy


def innermost_axis(shape: Shape, layout: Order) -> int | None:
    for axis in reversed(layout):
        if not is_one(shape[axis]):
            return axis
    return None


@contextmanager
def attributed_to(origin: Origin) -> Iterator[None]:
    """Attribute the nodes that are made inside this block to `origin`."""
    layer, backward = current_layer.set(origin.layer), _in_backward.set(origin.backward)
    try:
        yield
    finally:
        current_layer.reset(layer)
        _in_backward.reset(backward)


def ancestors(roots: Iterable[Node], within: Callable[[Node], bool] | None = None) -> list[Node]:
    """Return the roots and their dependencies in topological order. The search skips nodes that are not `within`."""
    seen = set(filter(within, roots))
    pending = list(seen)
    while pending:
        for operand in pending.pop().inputs:
            if operand not in seen and (within is None or within(operand)):
                seen.add(operand)
                pending.append(operand)
    return sorted(seen, key=attrgetter("serial"))


def substitute(
    roots: Iterable[Node],
    nodes: Iterable[Node],
    rule: Callable[[Node, Node], Node] = lambda copy, original: copy,
    known: Mapping[Node, Node] | None = None,
) -> list[Node]:
    """Return the roots with each of `nodes` replaced by `rule(copy, original)`. The copy reads replaced inputs."""
    new, origin = dict(known or {}), _shared_origin(current_layer.get(), _in_backward.get())
    with attributed_to(origin):  # This restores the origin, which the loop sets to that of each node.
        for node in nodes:
            if node not in new:
                if node.origin is not origin:
                    origin = node.origin
                    current_layer.set(origin.layer)
                    _in_backward.set(origin.backward)
                new[node] = rule(node.with_inputs(map(new.get, node.inputs, node.inputs)), node)
    return [new.get(root, root) for root in roots]


def users_of(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """Return the distinct nodes that read each node."""
    users: dict[Node, list[Node]] = {node: [] for node in nodes}
    for node in nodes:
        for operand in node.inputs:
            if not (known := users[operand]) or known[-1] is not node:
                known.append(node)
    return users


@lru_cache(maxsize=1024)
def same_axes(shape: Shape) -> AxisMap:
    return tuple(None if is_one(size) else axis for axis, size in enumerate(shape))


@lru_cache(maxsize=4096)
def compose(first: AxisMap | None, second: AxisMap | None) -> AxisMap | None:
    """Return the axis map that applies `first` and then `second`."""
    if first is None or second is None:
        return None
    return tuple(None if axis is None else second[axis] for axis in first)
