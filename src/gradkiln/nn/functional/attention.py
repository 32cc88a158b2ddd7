"""Scaled dot-product attention."""

import math
from collections.abc import Callable, Sequence

from gradkiln._dtypes import boolean, int64
from gradkiln._errors import DTypeError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import broadcasts_to, require_fraction
from gradkiln.ops import elementwise as ew
from gradkiln.ops.attention import AttentionOptions, attention
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import converted
from gradkiln.ops.matmul import require_same_float
from gradkiln.ops.promotion import common_shape
from gradkiln.ops.views import expand, reshape
from gradkiln.sizes.dims import is_dynamic, typical
from gradkiln.tensors.context import active
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# A `gk.scan` with `lengths=` skips finished sequences in unfused operators, but cannot in the fused attention kernel.
# In such a scan, attention with at most this many queries stays unfused, at the cost of storing its score matrix.
_MAX_UNFUSED_QUERIES = 16


def scaled_dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    attn_mask: TensorLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(scale * query @ key.mT + mask) @ value`, using memory that is linear in the lengths.

    A bool mask is true where a query may attend; a float mask is added. `is_causal` hides the keys after each query's
    own position, besides what the mask hides. A query that sees no key gives zeros. With `enable_gqa`, several heads of
    queries share each head of keys and values.
    """
    q, k, v = map(as_tensor, (query, key, value))
    if enable_gqa:
        if min(q.ndim, k.ndim, v.ndim) < 3 or any(q.shape[-3] % max(x.shape[-3], 1) for x in (k, v)):
            raise ShapeError(f"the heads of key {k.shape} and value {v.shape} must divide those of query {q.shape}.")
        k, v = (x.repeat_interleave(q.shape[-3] // max(x.shape[-3], 1), -3) for x in (k, v))
    return attend(q, k, v, None if attn_mask is None else as_tensor(attn_mask), dropout_p, is_causal, scale)[0]


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout: float,
    causal: bool,
    scale: float | None = None,
    with_weights: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Return the attention's output and, if `with_weights`, its weights, which are computed only if they are used."""
    require_fraction("the dropout probability", dropout)
    if min(q.ndim, k.ndim, v.ndim) < 2 or q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
        raise ShapeError(
            "attention needs query (..., L, D), key (..., S, D) and value (..., S, Dv), "
            f"but got {q.shape}, {k.shape} and {v.shape}."
        )
    if mask is not None and not (mask.dtype == boolean or mask.is_floating_point()):
        raise DTypeError(f"an attention mask must be bool or float, but is {mask.dtype}.")
    batch = common_shape("attention", [x.shape[:-2] for x in (q, k, v)])
    score_shape = (*batch, q.shape[-2], k.shape[-2])
    if mask is not None and not broadcasts_to(mask.shape, score_shape):
        raise ShapeError(f"a mask of shape {mask.shape} does not fit attention scores of shape {score_shape}.")
    if scale is not None and (isinstance(scale, Tensor) or is_dynamic(scale)):
        q, scale = q * scale, 1
    drops = isinstance(dropout, Tensor) or dropout > 0
    settings = AttentionOptions(max(q.shape[-1], 1) ** -0.5 if scale is None else scale, bool(causal), drops)
    random_key = apply(lambda: active().random_key() if drops else fill(0, (), int64))

    def run(compute: Callable[[Sequence[Node]], Node]) -> Tensor:
        def on_nodes(q: Node, k: Node, v: Node, mask: Node | None, random_key: Node, p: ew.Operand) -> Node:
            require_same_float("attention", query=q, key=k, value=v)
            if mask is not None and mask.dtype == boolean:
                mask = ew.where(mask, 0, -math.inf)
            bias = fill(0, (), q.dtype) if mask is None else ew.cast(mask, q.dtype)
            full = [*(expand(x, batch + x.shape[-2:]) for x in (q, k, v)), expand(bias, score_shape)]
            leading = (math.prod(batch[:-1]), math.prod(batch[-1:]))  # the operator takes (batch, heads, ...)
            result = compute([*(reshape(x, leading + x.shape[-2:]) for x in full), random_key, converted(p, q.dtype)])
            return reshape(result, batch + result.shape[2:])

        # The mask's type must not promote the result's.
        result = apply(on_nodes, q, k, v, mask, random_key, dropout).to(q.dtype)
        result._contiguous = False  # PyTorch does not promise a row-major result here
        return result

    def output(operands: Sequence[Node]) -> Node:
        in_scan_with_lengths = any(step.inputs for step in active().loops)
        unfused = in_scan_with_lengths and typical(q.shape[-2]) <= _MAX_UNFUSED_QUERIES
        return settings.plain_result(operands) if unfused else attention(operands, settings)

    result = run(output)
    return result, run(lambda xs: settings.dropped(settings.probabilities(xs), xs)) if with_weights else None
