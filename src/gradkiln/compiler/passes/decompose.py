"""Replaces composite operators by primitive ones, and arithmetic in half precision by arithmetic in float32."""

from gradkiln._dtypes import arithmetic_type, is_half
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node, ancestors, substitute
from gradkiln.ops.elementwise import Cast, Where, cast, widened
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.views import Embed


def decompose(graph: Graph) -> Graph:
    return graph.rewrite(_decomposed)


def _decomposed(node: Node, _: Node) -> Node:
    simpler = node.op.decompose(node) or _in_float32(node)
    if simpler is None or simpler.serial < node.serial:
        return simpler or node
    return substitute([simpler], ancestors([simpler], lambda x: x.serial > node.serial), _decomposed)[0]


def _in_float32(node: Node) -> Node | None:
    """Redo half-precision arithmetic in float32. Tracing widens most operands, but not those of autodiff's sums."""
    if not any(is_half(x.dtype) for x in node.inputs):
        return None
    only_moves_data = node.op.is_view or not node.op.computes or isinstance(node.op, Cast | Where | Embed)
    if only_moves_data or isinstance(node.op, HostCall):
        return None
    return cast(Node(node.op, list(map(widened, node.inputs)), node.shape, arithmetic_type(node.dtype)), node.dtype)
