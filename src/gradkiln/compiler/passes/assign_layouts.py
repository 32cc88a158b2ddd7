"""Assigns each node the order of its axes in memory. Convolutions ask for channels-last, and other nodes follow."""

from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node, Order, innermost_axis
from gradkiln.kernels.fusion import MIN_TRANSPOSED
from gradkiln.ops.adaptive_pooling import Overlap
from gradkiln.ops.convolution import ConvolutionWeightGradient
from gradkiln.ops.elementwise import Pointwise
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.pooling import Pooling, Unpool
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.ops.views import Permute, Reshape, copy, keep
from gradkiln.sizes.dims import typical

# To vectorize across images, pooling needs an axis of length 8 (AVX2's float32 lanes), and can use 16 (AVX-512).
_MIN_LANES, _MAX_LANES = 8, 16
# Pooling vectorizes along an image row only if the windows are close and numerous enough to fill its vectors.
_MAX_ROW_STRIDE, _MIN_ROW_WINDOWS = 4, 5


def assign_layouts(graph: Graph) -> Graph:
    wanted = _result_layouts(graph)

    def rule(node: Node, original: Node) -> Node:
        if isinstance(node.op, Reshape) and node.op.merges_innermost_axis(node):
            # One strided copy is cheaper than an integer division in every lane of every reader.
            node = node.with_inputs([copy(node.inputs[0])])
        if order := _pooling_layout(node):
            suited = [x for x in node.inputs if x.innermost == innermost_axis(x.shape, order)]
            node = node.with_inputs([x if x in suited else assign_layout(keep(x, order)) for x in node.inputs])
        may_transpose = isinstance(node.op, Matmul) and node.op != RaggedMatmul("rows")
        if isinstance(node.op, ConvolutionWeightGradient) and original in wanted:
            return _in_layout_of_weight(assign_layout(node), _with_layout(node, wanted[original]))
        return _with_layout(node, wanted.get(original)) if may_transpose else assign_layout(node)

    return graph.rewrite(rule)


def assign_layout(node: Node) -> Node:
    return _with_layout(node, node.op.order(node))


def _with_layout(node: Node, order: Order | None) -> Node:
    # Row-major counts as no preference, so that it yields to channels-last.
    if order is not None and (long_axes := [axis for axis in order if node.shape[axis] != 1]) == sorted(long_axes):
        order = None
    return node if order == node.order else Node(node.op, node.inputs, node.shape, node.dtype, order, node.origin)


def _in_layout_of_weight(natural: Node, wanted: Node) -> Node:
    """Transpose a weight's gradient once, or its update would gather every operand.

    The node asks for the wanted layout too. If its algorithm can write that, the copy fuses into its kernel.
    """
    if natural.innermost == wanted.innermost or natural.typical_size < MIN_TRANSPOSED:
        return natural
    return assign_layout(keep(wanted, wanted.order))


def _pooling_layout(node: Node) -> Order | None:
    """Return the layout in which pooling or its gradient must read its operands, or None if any layout suits."""
    if isinstance(node.op, Pooling | Unpool):
        rank, last = len(node.op.windows), node.op.windows[-1]
        size, outputs, stride = typical(last.size), typical(last.outputs), typical(last.stride)
    elif isinstance(node.op, Overlap) and node.op.axis == len(node.shape) - 1:
        outputs, size = sorted(map(typical, (node.shape[-1], node.inputs[0].shape[-1])))
        rank, stride = 1, size // outputs
    else:
        return None
    leading = range(len(node.shape) - rank)
    if ordered := next((x for x in node.inputs if x.innermost in leading and x.order), None):
        return ordered.order
    longest = max(leading, key=lambda axis: (min(typical(node.shape[axis]), _MAX_LANES), axis), default=None)
    suits_rows = size == 1 or (stride <= _MAX_ROW_STRIDE and outputs >= _MIN_ROW_WINDOWS)
    if longest is None or typical(node.shape[longest]) < _MIN_LANES or suits_rows:
        return None
    # The windows of a row are few or far apart, so vectors run across images instead.
    return (*(axis for axis in range(len(node.shape)) if axis != longest), longest)


def _result_layouts(graph: Graph) -> dict[Node, Order]:
    """Return the layout that each result ends up in. A matmul adopts it, since it can write its result transposed."""
    wanted = {value: tuple(range(len(value.shape))) for phase in graph.phases for value in phase.outputs}
    wanted |= {value: state.layout for phase in graph.phases for state, value in phase.writes.items()}
    for node in reversed(graph.nodes()):
        if node in wanted and isinstance(node.op, Pointwise):
            wanted.update(dict.fromkeys(node.inputs, wanted[node]))
        elif node in wanted and isinstance(node.op, Permute):
            wanted[node.inputs[0]] = tuple(node.op.axes[axis] for axis in wanted[node])
    return wanted
