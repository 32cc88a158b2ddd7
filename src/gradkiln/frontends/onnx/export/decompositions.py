"""Simplifies a trace, and decomposes the operators that have no ONNX equivalent."""

import math

from gradkiln._dtypes import boolean
from gradkiln.graph.graph import Input
from gradkiln.graph.node import Node, ancestors, substitute
from gradkiln.ops import elementwise as ew
from gradkiln.ops.adaptive_pooling import OverlapMax, OverlapSums, cell_members
from gradkiln.ops.attention import Attention
from gradkiln.ops.composite import Composite
from gradkiln.ops.constants import Fill, filled_with
from gradkiln.ops.indexing import take
from gradkiln.ops.matmul import matmul
from gradkiln.ops.normalization import softmax
from gradkiln.ops.pooling import MaxPool
from gradkiln.ops.reduction import reduce
from gradkiln.ops.tables import Table
from gradkiln.ops.views import Expand, Flip, Identity, Permute, Reshape, Slice, permute, reshape, swap_axes


def simplified(outputs: list[Node]) -> list[Node]:
    return substitute(outputs, (node for node in ancestors(outputs) if not isinstance(node.op, Input)), _simplify_node)


def _simplify_node(node: Node, original: Node) -> Node:
    op = node.op
    if isinstance(op, Identity):
        return node.inputs[0]
    if isinstance(op, Attention):
        return _attention(op, node)
    # Only gradients use the positions of the maxima.
    if (isinstance(op, OverlapMax) and not op.winner) or (isinstance(op, OverlapSums) and len(node.inputs) == 1):
        return _adaptive_pool(op, node)
    if isinstance(op, MaxPool | Composite):
        return op.decompose(node) or node
    if not isinstance(op, Reshape | Permute | Expand | Slice | Flip):
        return node
    (x,) = node.inputs
    if isinstance(x.op, Fill):
        return Node(x.op, (), node.shape, node.dtype)
    if isinstance(op, Reshape) and isinstance(x.op, Reshape):
        return reshape(x.inputs[0], node.shape)
    return _merged_permutations(node)


def _merged_permutations(node: Node) -> Node:
    (x,) = node.inputs
    if isinstance(node.op, Permute) and isinstance(x.op, Permute):
        return permute(x.inputs[0], [x.op.axes[axis] for axis in node.op.axes])
    return node


def _adaptive_pool(op: OverlapMax | OverlapSums, node: Node) -> Node:
    """Gather the members of each cell along a new axis, and reduce that."""
    x, axis = node.inputs[0], op.axis
    members, lengths = cell_members(x.shape[axis], node.shape[axis])
    picked = take(x, members.node(), axis)
    if isinstance(op, OverlapSums):
        belongs = Table.arange(members.shape[1]) < lengths.unsqueezed()
        picked = ew.where(belongs.unsqueezed(len(x.shape) - axis - 1).node(boolean), picked, 0)
    return reshape(reduce("sum" if isinstance(op, OverlapSums) else "max", picked, [axis + 1]), node.shape)


def _attention(op: Attention, node: Node) -> Node:
    """Decompose attention into the usual pattern of operators, which runtimes recognise and fuse."""
    operands = node.inputs[2:]  # the first two are the fused kernel's result and statistics
    q, k, v, bias = operands[:4]
    scores = ew.mul(matmul(q, _merged_permutations(swap_axes(k))), op.settings.scale)
    masked = filled_with(bias) != 0
    if masked:
        scores = ew.add(scores, bias)
    scores = op.settings.masked(scores, operands)
    weights = softmax(scores, 3, logarithm=False)
    if masked and op.settings.zeroes_masked_rows:  # a fully masked row must give zeros, not Softmax's NaN
        weights = ew.where(ew.equal(reduce("max", scores, [3]), -math.inf), 0, weights)
    return matmul(op.settings.dropped(weights, operands), v)
