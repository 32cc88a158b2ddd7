"""Multiplies a small embedding table in place of the many rows that were looked up in it.

Characters, bytes and quantized samples have few distinct values, so most rows of their embedding are repeats. With a
table E, the one-hot matrix P of the indices, and an upstream gradient G, the three products are reassociated:

    (P @ E) @ W = P @ (E @ W)        (P @ E).T @ G = E.T @ (P.T @ G)        P.T @ (G @ W.T) = (P.T @ G) @ W.T

A product with P is a gather, and one with P.T is a scatter. Rows that no index names are masked, since they are in no
term of the left sides, and zero times their NaN or infinity would be NaN.
"""

from collections.abc import Sequence

from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.indexing import Gather, Scatter, index_counts, spread_index, take
from gradkiln.ops.matmul import Matmul, matmul
from gradkiln.ops.views import Expand, Permute, Reshape, permute, reshape, swap_axes
from gradkiln.sizes.dims import is_one, typical

_MIN_REPEATS = 4  # The rows that are looked up must outnumber the table's by this factor.
_MIN_FEATURES = 32  # Gathering or scattering an element costs as much as a product with narrower rows.


def factor_lookups(graph: Graph) -> Graph:
    if not any(node.op == Gather(0) and _repeated_indices(node, node.inputs[0]) for node in graph.nodes()):
        return graph

    def rule(node: Node, _: Node) -> Node:
        if _is_dense_layer(node):
            return _product_of_rows(*node.inputs) or _weight_gradient(*node.inputs) or node
        return (_table_gradient(node) if node.op == Scatter(0) else None) or node

    return graph.rewrite(rule)


def _is_dense_layer(node: Node) -> bool:
    return type(node.op) is Matmul and len(node.inputs[1].shape) == 2


def _product_of_rows(rows: Node, weights: Node) -> Node | None:
    if (found := _lookup(rows, len(rows.shape) - 1)) is None:
        return None
    table, indices = found
    return take(matmul(table, weights), indices, 0)


def _weight_gradient(columns: Node, upstream: Node) -> Node | None:
    if len(columns.shape) != 2 or (found := _lookup(columns, 0)) is None:
        return None
    table, indices = found
    return matmul(swap_axes(_named_rows(table, indices)), _sums_by_index(upstream, indices, table.shape[0]))


def _table_gradient(node: Node) -> Node | None:
    if (indices := _repeated_indices(node, node)) is None:
        return None
    product, axis, views = _through_views(node.inputs[0], 1)
    if not _is_dense_layer(product) or axis != len(product.shape) - 1:
        return None
    for view, view_axis, source_axis in views:
        order = _without_axis(view.op.inverse, view_axis) if isinstance(view.op, Permute) else None
        indices = _rearranged(indices, view.inputs[0].shape, source_axis, order)
    upstream, weights = product.inputs
    return _named_rows(matmul(_sums_by_index(upstream, indices, node.shape[0]), weights), indices)


def _lookup(x: Node, axis: int) -> tuple[Node, Node] | None:
    """If `x` holds a small table's rows along `axis`, return the table, and the indices along the other axes."""
    source, source_axis, views = _through_views(x, axis)
    if source.op != Gather(0) or source_axis != 1 or (indices := _repeated_indices(source, source.inputs[0])) is None:
        return None
    for view, view_axis, source_axis in reversed(views):
        order = _without_axis(view.op.axes, source_axis) if isinstance(view.op, Permute) else None
        indices = _rearranged(indices, view.shape, view_axis, order)
    return source.inputs[0], indices


def _repeated_indices(node: Node, table: Node) -> Node | None:
    """Return the indices of a gather or scatter as a vector, if they name whole rows of a table that is small."""
    index = node.inputs[1]
    if len(table.shape) != 2 or not isinstance(index.op, Expand) or not is_one(index.inputs[0].shape[1]):
        return None
    rows, features = map(typical, table.shape)
    pays = typical(index.inputs[0].shape[0]) >= _MIN_REPEATS * rows > 0 and features >= _MIN_FEATURES
    return reshape(index.inputs[0], index.shape[:1]) if pays else None


def _through_views(x: Node, axis: int) -> tuple[Node, int, list[tuple[Node, int, int]]]:
    """Follow an axis back through the views that keep it whole.

    Return the source, its axis, and the views from `x` on, each with that axis of itself and of its operand.
    """
    views = []
    while isinstance(x.op, Reshape | Permute):
        sources = [number for number in range(len(x.inputs[0].shape)) if x.op.preserved_axis(x, 0, number) == axis]
        if not sources:
            break
        views.append((x, axis, sources[0]))
        x, axis = x.inputs[0], sources[0]
    return x, axis, views


def _without_axis(order: Sequence[int], dropped: int) -> list[int]:
    return [axis - (axis > dropped) for axis in order if axis != dropped]


def _rearranged(indices: Node, shape: Sequence[int], features: int, order: Sequence[int] | None) -> Node:
    """Permute the indices, or else reshape them to `shape` without its axis of features."""
    return reshape(indices, (*shape[:features], *shape[features + 1 :])) if order is None else permute(indices, order)


def _named_rows(table: Node, indices: Node) -> Node:
    """Return the table with zeros in the rows that no index names."""
    return ew.where(reshape(ew.less(0, index_counts(indices, table.shape[0])), (table.shape[0], 1)), table, 0)


def _sums_by_index(values: Node, indices: Node, count: int) -> Node:
    rows = reshape(values, (indices.size, values.shape[-1]))
    return Node(Scatter(0), [rows, spread_index(rows, indices, 0)], (count, rows.shape[1]), rows.dtype)
