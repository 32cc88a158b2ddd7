"""The table of lowering rules, each of which converts one kind of node to ONNX, and their shared helpers.

Rules run after the trace has ended, so `==` on run-time sizes means that they are equal in every run.
"""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias

from gradkiln._dtypes import Shape
from gradkiln.frontends.onnx.export.ir import OnnxNode, OnnxValue, emit, literal, vector
from gradkiln.graph.node import Node, Operator, users_of
from gradkiln.graph.recurrence import Scopes
from gradkiln.ops.constants import Fill, SizeValue
from gradkiln.ops.views import Expand, Reshape
from gradkiln.sizes.dims import is_dynamic


class ValueMap:
    """Maps lowered nodes to ONNX values. `compact` holds them before broadcasting, which avoids Expand nodes."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.users = users_of(nodes)
        self.compact: dict[Node, OnnxValue] = {}
        self.loops: dict[Node, OnnxNode] = {}
        self.scopes = Scopes()
        self._expanded: dict[Node, OnnxValue] = {}

    def __getitem__(self, node: Node) -> OnnxValue:
        """Return the node's value, expanded to the node's full shape."""
        if node not in self._expanded:
            self._expanded[node] = expanded(self.compact[node], node.shape)
        return self._expanded[node]


# A rule returns None if it does not apply. A result without a shape is given the node's shape.
Rule: TypeAlias = Callable[[ValueMap, Node], OnnxValue | None]
RULES: dict[type | Operator, list[Rule]] = defaultdict(list)


def rule(*kinds: type | Operator, first: bool = False) -> Callable[[Rule], Rule]:
    """Register a rule for operator classes or element-wise operators. Rules that match several nodes set `first`."""

    def register(function: Rule) -> Rule:
        for kind in kinds:
            RULES[kind].insert(0 if first else len(RULES[kind]), function)
        return function

    return register


def is_a(node: Node, kind: type | Operator) -> bool:
    """Return whether the node's operator is of this class, or is this element-wise operator."""
    return isinstance(node.op, kind) if isinstance(kind, type) else node.op is kind


def op_of(node: Node) -> Any:
    """Return the operator of a node whose kind the rule knows, although type checkers do not."""
    return node.op


def number_in(node: Node) -> float | None:
    """Return the constant or the run-time number that all the node's elements are, if there is one."""
    source = skip_views(node)
    return source.op.value if isinstance(source.op, Fill | SizeValue) else None


def constants(numbers: Iterable[int]) -> list[int]:
    """Return numbers for an attribute. A run-time size among them makes the node unexportable."""
    return list(map(operator.index, numbers))


def with_rank(shape: Shape, rank: int) -> Shape:
    """Prepend axes of length 1, as broadcasting does."""
    return (1,) * (rank - len(shape)) + shape


def broadcast(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    rank = max(map(len, shapes))
    columns = zip(*(with_rank(shape, rank) for shape in shapes), strict=True)
    return tuple(next((size for size in column if size != 1), 1) for column in columns)


def shape_of(x: OnnxValue) -> Shape:
    assert x.shape is not None
    return x.shape


def shaped(x: OnnxValue, shape: Sequence[int]) -> OnnxValue:
    """Record the value's shape, without emitting a node."""
    x.shape = tuple(shape)
    return x


def expanded(x: OnnxValue, shape: Shape) -> OnnxValue:
    if with_rank(shape_of(x), len(shape)) == shape:
        return reshaped(x, shape)
    return shaped(emit("Expand", x, vector(shape)), shape)


def reshaped(x: OnnxValue, shape: Sequence[int]) -> OnnxValue:
    """Reshape a value with the simplest operator that works at every size."""
    old, new = shape_of(x), tuple(shape)
    if old == new:
        return x
    if x.array is not None and not x.name:
        return literal(x.array.reshape(new), x.dtype)
    if len(new) == 2 < len(old) and old[0] == new[0]:
        return shaped(emit("Flatten", x, axis=1), new)
    for op_type, short, long in (("Unsqueeze", old, new), ("Squeeze", new, old)):
        if (axes := _added_axes(short, long)) is not None:
            return shaped(emit(op_type, x, literal(axes)), new)
    # In Reshape, 0 copies the operand's size and -1 takes the rest, so most shapes need no arithmetic.
    target = [0 if is_dynamic(size) and old[axis : axis + 1] == (size,) else size for axis, size in enumerate(new)]
    if 0 in new or sum(map(is_dynamic, target)) > 1:
        return shaped(emit("Reshape", x, vector(new), allowzero=1), new)
    return shaped(emit("Reshape", x, literal([-1 if is_dynamic(size) else size for size in target])), new)


def _added_axes(short: Shape, long: Shape) -> list[int] | None:
    """Return where to insert axes of length 1 to turn `short` into `long`, or None if that is impossible."""
    rest, axes = list(short), []
    for axis, size in enumerate(long):
        if rest[:1] == [size]:
            del rest[0]
        elif size == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes


def skip_views(node: Node) -> Node:
    """Skip an Expand and then a Reshape, and return the node beneath them."""
    node = node.inputs[0] if is_a(node, Expand) else node
    return node.inputs[0] if is_a(node, Reshape) else node


def per_channel(lowered: ValueMap, node: Node, like: Node) -> OnnxValue | None:
    """Return the node as a vector if it varies only along the channel axis of `like`, and otherwise None."""
    shape, channels = with_rank(shape_of(lowered.compact[node]), len(like.shape)), like.shape[1]
    if any(size != 1 for axis, size in enumerate(shape) if axis != 1):
        return None
    if (source := skip_views(node)).shape == (channels,) and shape[1] == channels:
        return lowered[source]
    return expanded(reshaped(lowered.compact[node], shape[1:2]), (channels,))
