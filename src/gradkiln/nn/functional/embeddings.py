"""Embedding look-up. A file named `embedding` would be shadowed by the function `F.embedding`."""

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.indexing import index_counts, take
from gradkiln.ops.normalization import vector_norm
from gradkiln.ops.views import overwrite, reshape
from gradkiln.tensors.indexing import checked
from gradkiln.tensors.shapes import require_float, whole_numbers
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# PyTorch's margin. It leaves a rescaled row just inside `max_norm`, so that the next look-up does not rescale it again.
_RENORM_EPS = 1e-7


def normalize_padding_idx(padding_idx: int | None, rows: int) -> int | None:
    """Check `padding_idx`, and return it as a non-negative row number."""
    if padding_idx is None:
        return None
    (row,) = whole_numbers("padding_idx", [padding_idx])
    if not -rows <= row < rows:
        raise ArgumentError(f"padding_idx is {row}, but the table has {rows} rows.")
    return row % rows


def _renormalized(index: Node, table: Node, max_norm: ew.Operand, norm_type: float) -> Node:
    rows = table.shape[0]
    looked_up = reshape(ew.less(0, index_counts(checked(index, rows, wraps=False), rows)), (rows, 1))
    norm = vector_norm(require_float("max_norm", table), norm_type, [1])
    scaled = ew.mul(table, ew.div(max_norm, ew.add(norm, _RENORM_EPS)))
    return ew.where(ew.bitwise_and(looked_up, ew.less(max_norm, norm)), scaled, table)


def embedding(
    input: TensorLike,
    weight: TensorLike,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """Look up the rows of `weight` at the indices in `input`.

    The row `padding_idx` gets no gradient. Looked-up rows whose norm exceeds `max_norm` are first rescaled in place.
    `scale_grad_by_freq` divides a row's gradient by the number of times that the row occurs in `input`.
    """
    index, table = as_tensor(input), as_tensor(weight)
    if table.ndim != 2:
        raise ShapeError(f"embedding needs a weight of shape (rows, features), but got {table.shape}.")
    padding = normalize_padding_idx(padding_idx, table.shape[0])
    if max_norm is not None:
        if not isinstance(weight, Tensor):
            raise ArgumentError("with max_norm, embedding writes to its weight, so that must be a gk.Tensor.")
        table.detach().copy_(apply(_renormalized, index, table.detach(), max_norm, float(norm_type)))

    def look_up(index: Node, table: Node) -> Node:
        index = checked(index, table.shape[0], wraps=False)
        # The result has the value of `rows` and the gradient of `surrogate`, whose own value is never computed.
        rows = surrogate = take(table, index, 0)
        column = reshape(index, (*index.shape, 1))
        if scale_grad_by_freq and table.dtype.kind == "f":
            surrogate = ew.div(surrogate, ew.cast(take(index_counts(index, table.shape[0]), column, 0), table.dtype))
        if padding is not None and table.dtype.kind == "f":
            surrogate = ew.where(ew.equal(column, padding), 0, surrogate)
        return rows if surrogate is rows else overwrite(surrogate, rows)

    result = apply(look_up, index, table)
    result._contiguous = True
    return result
