"""`embedding_bag`, which pools looked-up rows."""

from gradkiln._dtypes import arithmetic_type, int64
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.embeddings import embedding, normalize_padding_idx
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.ops.indexing import Scatter, as_indices, gather, take
from gradkiln.ops.ordering import argsort
from gradkiln.tensors.creation import arange, zeros
from gradkiln.tensors.functions import cat, require, where
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# ATen numbers the modes in this order.
MODES = ("sum", "mean", "max")


def require_mode(mode: str) -> str:
    if mode not in MODES:
        raise ArgumentError(f"embedding_bag has the modes {', '.join(map(repr, MODES))}, but got {mode!r}.")
    return mode


def _bag_numbers(index: Tensor, offsets: TensorLike | None, include_last_offset: bool) -> tuple[Tensor, int]:
    """Return the bag of each index, and the number of bags. That number is also the bag of an index that is in none."""
    if index.ndim == 2 and offsets is None:
        return arange(index.shape[0]).unsqueeze(1).expand(index.shape).flatten(), index.shape[0]
    starts = None if offsets is None else apply(lambda x: as_indices("offsets", x), as_tensor(offsets))
    if index.ndim != 1 or starts is None or starts.ndim != 1 or starts.numel() < include_last_offset:
        raise ShapeError(
            "embedding_bag expects a matrix of indices, or a vector of them with a vector of offsets, "
            f"but got {index.shape} with {'no offsets' if starts is None else starts.shape}."
        )
    count, words = starts.numel(), index.numel()
    if not count:
        return zeros(index.shape, dtype=int64), 0
    stops = cat([starts, starts.new_full((1,), words, dtype=int64)])[1:]
    message = "embedding_bag needs offsets that start at 0, never fall, and are at most the number of indices."
    require((starts[0] == 0) & (starts <= stops).all(), message)
    openings = zeros(words + 1, dtype=int64).scatter_add(0, starts, starts.new_ones(starts.shape))
    return openings.cumsum(0)[:-1] - 1, count - include_last_offset


def _maxima(rows: Node, bags: Node, count: int) -> Node:
    """Return each bag's first maximum of each feature, or 0 if it is empty."""
    # Only integers can be scattered by their maximum, so each element is replaced by its rank, from 1 up.
    size, features = rows.shape
    order = argsort(rows, 0, size, descending=True)
    ranks = ew.sub(size, iota(rows.shape, 0))
    best = Node(Scatter(0, "max"), [ranks, take(bags, order, 0)], (count, features), int64)
    winners = gather(order, ew.sub(size, ew.maximum(best, 1)), 0)
    return ew.where(ew.equal(best, 0), 0, gather(rows, winners, 0))


def embedding_bag(
    input: TensorLike,
    weight: TensorLike,
    offsets: TensorLike | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    *,
    per_sample_weights: TensorLike | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Look up rows as `embedding` does, and return the "sum", "mean" or "max" of each bag. An empty bag gives zeros.

    A bag is a row of a matrix of indices, or the part of a vector from one offset to the next. `include_last_offset`
    says that the last offset only ends a bag. `padding_idx` is left out of bags. `per_sample_weights` weight a sum.
    """
    index = as_tensor(input)
    bags, count = _bag_numbers(index, offsets, include_last_offset)
    if require_mode(mode) == "max" and scale_grad_by_freq:
        raise ArgumentError('embedding_bag cannot scale the gradient by frequency in the mode "max".')
    looked_up = embedding(index.flatten(), weight, None, max_norm, norm_type, scale_grad_by_freq)
    rows = looked_up.to(arithmetic_type(looked_up.dtype))
    if per_sample_weights is not None:
        factors = as_tensor(per_sample_weights)
        if mode != "sum" or factors.shape != index.shape:
            raise ArgumentError(f'per_sample_weights need the mode "sum" and the shape of the indices, {index.shape}.')
        rows = rows * factors.flatten().unsqueeze(1)
    if (padding := normalize_padding_idx(padding_idx, as_tensor(weight).shape[0])) is not None:
        bags = where(index.flatten() == padding, count, bags)
    if mode == "max" and rows.numel():
        pooled = apply(lambda rows, bags: _maxima(rows, bags, count + 1), rows, bags)
    else:
        pooled = rows.new_zeros(count + 1, rows.shape[1]).index_add(0, bags, rows)
    if mode == "mean":
        sizes = bags.new_zeros(count + 1).scatter_add(0, bags, bags.new_ones(bags.shape))
        pooled = pooled / sizes.clamp(min=1).unsqueeze(1)
    return pooled[:count].to(looked_up.dtype, copy=True)
