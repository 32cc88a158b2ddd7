"""Lowers a scatter of a few rows into a long table, such as an embedding's gradient, without storing the table.

The rows are summed in a compact array, and the table becomes a gather from that. Its reader, usually the optimizer's
update, fuses the gather and can use all cores. Each sum has the same terms in the same order as in a plain scatter.
"""

from collections.abc import Container

from gradkiln._dtypes import int64
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.ops.indexing import Scatter, gather, spread_index, take
from gradkiln.ops.views import Expand, reshape
from gradkiln.sizes.dims import is_one, same, typical

# The table must have this many times as many rows as are scattered, and this many bytes, to pay for two more kernels.
_MIN_ROW_RATIO, _MIN_TABLE_BYTES = 2, 1 << 20
# In a shorter row, looking up its place in the compact array would cost as much as storing it.
_MIN_ROW_LENGTH = 16


def suits_compact_scatter(node: Node) -> bool:
    op = node.op
    assert isinstance(op, Scatter)
    index, rows = node.inputs[1], typical(node.shape[op.axis])
    if not isinstance(index.op, Expand) or node.innermost == op.axis:
        return False
    count, source = index.shape[op.axis], index.inputs[0]
    moves_whole_rows = same(source.size, count) and (is_one(count) or not is_one(source.shape[op.axis]))
    is_large = node.typical_nbytes >= _MIN_TABLE_BYTES and node.typical_size >= _MIN_ROW_LENGTH * rows
    return moves_whole_rows and is_large and rows >= _MIN_ROW_RATIO * typical(count)


def compact_scatter(node: Node, frozen: Container[Node]) -> Node:
    assert isinstance(node.op, Scatter)
    (values, index), axis = node.inputs, node.op.axis
    targets = reshape(index.inputs[0], (values.shape[axis],))
    # A row of the table is summed at the place of the last value that goes to it. That is -1 if none does.
    numbers = ew.add(iota(targets.shape, 0), 1)
    places = ew.sub(Node(Scatter(0, "max"), [numbers, targets], (node.shape[axis],), int64), 1)
    sums = Node(node.op, [values, spread_index(values, take(places, targets, 0), axis)], values.shape, node.dtype)
    spread = spread_index(sums, places, axis)
    return ew.where(ew.less(spread, 0), 0, gather(sums, spread, axis))
