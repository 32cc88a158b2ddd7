"""Distances between vectors."""

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import as_operand
from gradkiln.ops import elementwise as ew
from gradkiln.ops.distance import distance
from gradkiln.ops.indexing import take
from gradkiln.ops.normalization import vector_norm
from gradkiln.ops.tables import Table
from gradkiln.ops.views import reshape
from gradkiln.tensors.shapes import require_float
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor


def offset_distance(a: Node, b: Node, p: float, eps: ew.Operand, keepdim: bool = False) -> Node:
    difference = ew.as_float(ew.add(ew.sub(a, b), eps))
    norm = vector_norm(difference, p, range(len(difference.shape))[-1:])
    return norm if keepdim else reshape(norm, norm.shape[:-1])


def pairwise_distance(
    x1: TensorLike, x2: TensorLike, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """Return the `p`-norm of `x1 - x2 + eps` along the last dimension."""
    return apply(lambda a, b, eps: offset_distance(a, b, float(p), eps, keepdim), as_operand(x1), as_tensor(x2), eps)


def _pairs_of_rows(rows: int) -> tuple[Table, Table]:
    """Return both rows of each pair. Counted from the end, row `n` has the pairs from `n * (n + 1) / 2` on."""
    count = rows * (rows - 1) // 2
    pair = count - 1 - Table.arange(count)
    row = ((Table.apply(ew.sqrt, pair * 8.0 + 1) - 1) / 2).floor()
    return rows - 2 - row, rows - 1 - (pair - row * (row + 1) / 2)


def pdist(input: TensorLike, p: float = 2.0) -> Tensor:
    """Return the `p`-norm distance between each pair of rows of a matrix, in the order (0, 1), (0, 2), ... (1, 2)."""
    if not p >= 0:
        raise ArgumentError(f"pdist needs a p from 0 up, but got {p}.")

    def function(x: Node) -> Node:
        if len(require_float("pdist", x).shape) != 2:
            raise ShapeError(f"pdist expects (rows, features), but got {x.shape}.")
        first, second = (take(x, rows.node(), 0) for rows in _pairs_of_rows(x.shape[0]))
        return distance(first, second, float(p))

    return apply(function, as_tensor(input))
