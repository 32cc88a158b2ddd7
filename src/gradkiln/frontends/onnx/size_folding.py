"""Constant folding for a model's shape arithmetic, when the shapes hold run-time sizes.

`Shape` then gives a traced tensor, and the operators after it are traced like any others. `SizeFolder` evaluates their
nodes element by element, so a length that is fixed stays a constant even if it shares a vector with one that is not.
"""

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from gradkiln._dtypes import Array, Shape, int64
from gradkiln.frontends.onnx.size_arithmetic import Deferred, Scalar, applied, is_plain
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops import elementwise as ew, views
from gradkiln.ops.concatenation import Concatenate, concatenate
from gradkiln.ops.constants import Constant, Fill, Iota, SizeValue, fill
from gradkiln.ops.indexing import Gather, Scatter
from gradkiln.ops.reduction import Reduce
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.tensor import Tensor, apply

# Shapes, paddings and slice bounds have a few numbers for each axis. Longer arrays are data.
_MAX_ELEMENTS = 64
# Deferred operations are carried out by recursion, so a longer chain is not folded.
_MAX_DEPTH = 50
_REARRANGING = (
    *(views.Identity, views.Detach, views.Reshape, views.Permute, views.Expand, views.Flip, views.Slice, views.Embed),
    Concatenate,
)
_REDUCTIONS = {"sum": ew.add, "prod": ew.mul, "max": ew.maximum, "min": ew.minimum}


def integer_array(numbers: Sequence[int], shape: Shape) -> Tensor | Array:
    """Return the numbers as a constant, or as a traced tensor if some are run-time sizes."""
    if not is_dynamic(*numbers):
        return np.array(numbers, int64).reshape(shape)
    return apply(lambda: views.reshape(concatenate([fill(number, (1,), int64) for number in numbers], 0), shape))


def is_short(shape: Shape) -> bool:
    return not is_dynamic(*shape) and math.prod(shape) <= _MAX_ELEMENTS


class SizeFolder:
    def __init__(self) -> None:
        self._known: dict[Node, list[Scalar] | None] = {}

    def elements(self, root: Node) -> list[Scalar] | None:
        """Return a node's elements in row-major order, or None unless it is short and follows from sizes alone."""
        for node in ancestors([root], lambda node: node not in self._known and is_short(node.shape)):
            operands = [self._known.get(x) for x in node.inputs]
            known = [x for x in operands if x is not None]
            found = _folded(node, known) if len(known) == len(operands) else None
            is_too_deep = any(isinstance(x, Deferred) and x.depth > _MAX_DEPTH for x in found or ())
            self._known[node] = None if is_too_deep else found
        return self._known.get(root)


def _folded(node: Node, operands: Sequence[list[Scalar]]) -> list[Scalar] | None:
    op = node.op
    if isinstance(op, SizeValue):
        return [op.value] if node.dtype == int64 else None
    if isinstance(op, Fill | Constant | Iota):
        return list(op.reference(node, []).astype(node.dtype).ravel().tolist())
    if isinstance(op, ew.Elementwise | ew.Cast | ew.Where):
        return [applied(op, each, node.inputs[-1].dtype, node.dtype) for each in zip(*operands, strict=True)]
    if is_dynamic(*op.numbers) or not all(operands):
        return None
    if type(op) in _REARRANGING:
        return _rearranged(node, operands, [])
    if isinstance(op, Gather | Scatter) and all(map(is_plain, operands[1])):
        index = np.reshape(operands[1], node.inputs[1].shape)
        if isinstance(op, Gather):
            return _rearranged(node, operands[:1], [index])
        if all(map(is_plain, operands[0])):  # An assignment scatters positions, and then gathers the values.
            values = np.array(operands[0], node.dtype).reshape(node.inputs[0].shape)
            return list(op.reference(node, [values, index]).ravel().tolist())
    if isinstance(op, Reduce) and node.size == 1 and node.dtype.kind == "i":
        return [reduce(lambda a, b: applied(_REDUCTIONS[op.kind], (a, b), node.dtype, node.dtype), operands[0])]
    return None


def _rearranged(node: Node, operands: Sequence[list[Scalar]], indices: Sequence[Array]) -> list[Scalar]:
    """Run an operator that only moves elements on their positions in one list. Position 0 holds a padding's zero."""
    elements, positions = [np.zeros((), node.dtype).item()], []
    for x, operand in zip(node.inputs, operands, strict=False):
        positions.append(len(elements) + np.arange(x.size).reshape(x.shape))
        elements += operand
    return [elements[position] for position in np.ravel(node.op.reference(node, [*positions, *indices]))]
