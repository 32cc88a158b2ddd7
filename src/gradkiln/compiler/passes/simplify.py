"""Algebraic simplification: folds constants, merges views and common subexpressions, and removes empty arrays."""

import operator
from collections.abc import Hashable
from functools import lru_cache
from typing import Any

from gradkiln._dtypes import DType
from gradkiln.graph.graph import Graph
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, Operator, users_of
from gradkiln.ops import elementwise as ew
from gradkiln.ops.concatenation import Concatenate, concatenate, concatenate_if_disjoint, parts_of
from gradkiln.ops.constants import Constant, Fill, Iota, SizeValue, constant, fill, filled_with
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.promotion import common_shape
from gradkiln.ops.views import Expand, Permute, Reshape, Slice, expand, permute, reshape, take_range
from gradkiln.sizes.ranges import between

_MERGED_LEAVES, _VIEWS = (Fill, Iota, SizeValue), (Reshape, Permute, Expand, Slice)
_KNOWN_OPERANDS = Fill, Constant, Expand  # A pointwise rule below needs one of these among the operands.


def simplify(graph: Graph) -> Graph:
    return graph.rewrite(_Simplifier().rewritten)


class _Simplifier:
    def __init__(self) -> None:
        self._unique: dict[Hashable, Node] = {}
        self._done: set[Node] = set()

    def rewritten(self, node: Node, original: Node | None = None) -> Node:
        """Return the simplest form of a node whose operands have theirs."""
        if not (node.inputs or isinstance(node.op, _MERGED_LEAVES)):
            return node
        if simpler := _simpler(node):
            return self._canonical(simpler)
        node = self._unique.setdefault((node.op, node.inputs, node.shape, node.dtype), node)
        self._done.add(node)
        return node

    def _canonical(self, node: Node) -> Node:
        """Simplify what a rule has returned. The recursion only visits the few nodes that the rule has made."""
        if node in self._done:
            return node
        inputs = tuple(map(self._canonical, node.inputs))
        return self.rewritten(node if inputs == node.inputs else node.with_inputs(inputs))


def _simpler(node: Node) -> Node | None:
    op, inputs = node.op, node.inputs
    if not inputs or (node.size and (not op.computes or isinstance(op, HostCall))):
        return None
    has_known_operand = False
    for x in inputs:
        if node.size == 0 or x.size == 0:
            return fill(0, node.shape, node.dtype)  # Only sums, padding and gathers take empty operands: zeros result.
        has_known_operand |= isinstance(x.op, _KNOWN_OPERANDS)
    if isinstance(op, _VIEWS):
        return _simpler_view(node)
    if op is ew.add and (joined := concatenate_if_disjoint(inputs)):
        return joined
    if not isinstance(op, ew.Pointwise):
        return None
    if isinstance(op, ew.Cast) and isinstance(inputs[0].op, ew.Widen) and inputs[0].inputs[0].dtype == node.dtype:
        return inputs[0].inputs[0]
    if not has_known_operand:
        return None
    if all(isinstance(x.op, Fill) for x in inputs):
        return fill(_folded(op, node.dtype, *((x.op, x.dtype) for x in inputs)), node.shape, node.dtype)
    if all(isinstance(x.op, Fill | Constant) for x in inputs):
        return constant(evaluate([node], {})[0])
    return _without_neutral_operand(node) or _before_broadcast(node)


@lru_cache(maxsize=256)
def _folded(op: Operator, dtype: DType, *fills: tuple[Operator, DType]) -> Any:
    """Return an operator's result for operands that are each one number. An optimizer repeats these for each weight."""
    scalar = Node(op, [Node(fill_op, (), (), its_type) for fill_op, its_type in fills], (), dtype)
    return evaluate([scalar], {})[0].item()


def _simpler_view(node: Node) -> Node | None:
    op, (x,) = node.op, node.inputs
    if isinstance(x.op, Fill):
        return Node(x.op, (), node.shape, node.dtype)
    if isinstance(x.op, Expand) and x.inputs[0].size == 1:
        return expand(reshape(x.inputs[0], ()), node.shape)
    if isinstance(op, Reshape) and isinstance(x.op, Reshape):
        return reshape(x.inputs[0], node.shape)
    if isinstance(op, Reshape) and x.op == Concatenate(1) and _splits_columns(node, x):
        return concatenate([reshape(part, (node.shape[0], -1)) for part in x.inputs], 1)
    if isinstance(op, Permute) and isinstance(x.op, Permute):
        return permute(x.inputs[0], [x.op.axes[axis] for axis in op.axes])
    if isinstance(op, Expand) and isinstance(x.op, Expand):
        return expand(x.inputs[0], node.shape)
    if isinstance(op, Slice) and isinstance(x.op, Slice):
        starts = tuple(a + b * step for a, b, step in zip(x.op.starts, op.starts, x.op.steps, strict=True))
        return Node(Slice(starts, tuple(map(operator.mul, x.op.steps, op.steps))), x.inputs, node.shape, node.dtype)
    if isinstance(op, Slice) and (found := op.single_axis_range(node)):
        return _simpler_range(node, *found)
    return None


def _splits_columns(matrix: Node, view: Node) -> bool:
    """Return whether `view` has the shape (batch, gates, width), so that each gate is a range of matrix columns."""
    return len(view.shape) == 3 and matrix.shape == (view.shape[0], view.shape[1] * view.shape[2])


def _simpler_range(node: Node, axis: int, part: range) -> Node | None:
    (x,) = node.inputs
    if part in parts_of(x, axis):
        return parts_of(x, axis)[part]
    if isinstance(x.op, Expand) and x.inputs[0].shape[axis] == 1:
        return expand(x.inputs[0], node.shape)
    if isinstance(x.op, Reshape) and axis == 1 and _splits_columns(x.inputs[0], x):
        width = x.shape[2]
        return reshape(take_range(x.inputs[0], 1, between(part.start * width, part.stop * width)), node.shape)
    return None


def _without_neutral_operand(node: Node) -> Node | None:
    values = list(map(filled_with, node.inputs))
    if isinstance(node.op, ew.Where) and values[0] is not None:
        return node.inputs[1 if values[0] else 2]
    for op, neutral, sides in ((ew.add, 0, (0, 1)), (ew.mul, 1, (0, 1)), (ew.sub, 0, (1,)), (ew.div, 1, (1,))):
        for side in sides if node.op is op else ():
            if values[side] == neutral:
                return node.inputs[1 - side]
    return None


def _before_broadcast(node: Node) -> Node | None:
    """If all operands are broadcast, do the arithmetic first, on fewer elements, and broadcast its result."""
    if not all(isinstance(x.op, Expand | Fill) for x in node.inputs):
        return None
    sources = [x.inputs[0] if x.inputs else Node(x.op, (), (1,) * len(x.shape), x.dtype) for x in node.inputs]
    shape = common_shape(node.op.name, [x.shape for x in sources])
    if shape == node.shape:
        return None
    return expand(Node(node.op, [expand(x, shape) for x in sources], shape, node.dtype), node.shape)


def contract_fma(graph: Graph) -> Graph:
    """Turn each float multiplication whose only user is an addition or subtraction into a fused multiply-add."""
    users, roots = users_of(graph.nodes()), set(graph.roots)

    def rule(node: Node, original: Node) -> Node:
        if not (node.op is ew.add or node.op is ew.sub) or node.dtype.kind != "f":
            return node
        for side in (1, 0):
            product = original.inputs[side]
            if product.op is ew.mul and len(users[product]) == 1 and product not in roots:
                (a, b), c = node.inputs[side].inputs, node.inputs[1 - side]
                if node.op is ew.sub:
                    a, c = (ew.neg(a), c) if side else (a, ew.neg(c))
                return ew.multiply_add(a, b, c)
        return node

    return graph.rewrite(rule)
