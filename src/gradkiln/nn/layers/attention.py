"""Multi-head attention."""

import math
from typing import Any

from gradkiln._dtypes import boolean
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln.nn import init
from gradkiln.nn.functional.arguments import require_fraction
from gradkiln.nn.functional.attention import attend
from gradkiln.nn.functional.dense import linear
from gradkiln.nn.layers.base import fill_each
from gradkiln.nn.layers.linear import Linear
from gradkiln.nn.module import Module
from gradkiln.ops.window import outputs_last
from gradkiln.runtime.device import Device
from gradkiln.sizes.dims import same, same_shape
from gradkiln.tensors.creation import ones, zeros
from gradkiln.tensors.functions import cat, where
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor, TensorLike, as_tensor


def _projection_weight(outputs: int, inputs: int) -> Parameter:
    weight = Parameter._zeros((outputs, inputs), outputs_last(2))
    init.xavier_uniform_(weight)
    return weight


def _additive_mask(name: str, mask: TensorLike, shapes: list[tuple[int, ...]]) -> Tensor:
    mask = as_tensor(mask)
    # Comparing run-time sizes that differ leaves a guard, so an exact match is looked for first.
    if not any(same_shape(mask.shape, x) for x in shapes) and mask.shape not in (
        x for x in shapes if len(x) == mask.ndim
    ):
        choices = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ShapeError(f"{name} must have shape {choices}, but has {mask.shape}.")
    if not (mask.dtype == boolean or mask.is_floating_point()):
        raise DTypeError(f"{name} must be bool or float, but is {mask.dtype}.")
    return where(mask, -math.inf, 0.0) if mask.dtype == boolean else mask


class MultiheadAttention(Module):
    """Projects query, key and value, applies attention with several heads, and projects the result.

    True in a bool mask blocks a key, and a float mask is added to the scores. A query whose keys are all blocked gets
    zero weights. `is_causal` needs no `attn_mask`; if there is one, `is_causal` promises that it is the causal mask.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        *,
        device: Device | str | None = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ArgumentError(f"{num_heads} heads cannot share an embed_dim of {embed_dim} equally.")
        require_fraction("the dropout probability", dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        packed = self.kdim == self.vdim == embed_dim
        self.in_proj_weight = _projection_weight(3 * embed_dim, embed_dim) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else _projection_weight(embed_dim, size) for size in (embed_dim, self.kdim, self.vdim)
        )
        self.in_proj_bias = Parameter(zeros(3 * embed_dim)) if bias else None
        self.bias_k, self.bias_v = (
            Parameter(init.xavier_normal_(zeros(1, 1, embed_dim))) if add_bias_kv else None for _ in range(2)
        )
        self.out_proj = Linear(embed_dim, embed_dim, bias)
        fill_each((self.out_proj.bias, 0))
        self.to(dtype=dtype, device=device)

    def forward(
        self,
        query: TensorLike,
        key: TensorLike,
        value: TensorLike,
        key_padding_mask: TensorLike | None = None,
        need_weights: bool = True,
        attn_mask: TensorLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return `(output, weights)`. Inputs are (length, batch, features), or have the batch first, or no batch."""
        given = list(map(as_tensor, (query, key, value)))
        batched = given[0].ndim == 3
        if batched:  # an input of the wrong rank is left for `_project` to report
            sequences = [x if self.batch_first or x.ndim < 3 else x.transpose(0, 1) for x in given]
        else:
            sequences = [x[None] for x in given]
        q, k, v = self._project(sequences, given)
        batch, queries, keys = q.shape[0], q.shape[1], k.shape[1]

        extra_keys = (self.bias_k is not None) + self.add_zero_attn
        if self.bias_k is not None and self.bias_v is not None:
            k, v = (cat([x, more.expand(batch, 1, -1)], 1) for x, more in ((k, self.bias_k), (v, self.bias_v)))
        if self.add_zero_attn:
            k, v = (cat([x, zeros(batch, 1, self.embed_dim, dtype=x.dtype)], 1) for x in (k, v))

        masks = []
        if is_causal and extra_keys and attn_mask is None:
            attn_mask = ones(queries, keys, dtype=boolean).triu(1)
        if attn_mask is not None:
            shapes = [(*lead, queries, keys) for lead in ((), (batch * self.num_heads,), (1,))]
            mask = _additive_mask("attn_mask", attn_mask, shapes)
            if mask.ndim == 3 and same(mask.shape[0], batch * self.num_heads):
                mask = mask.unflatten(0, (batch, self.num_heads))
            # As in PyTorch, `is_causal` stands in for the mask, unless something else needs the mask's values.
            if not is_causal or extra_keys or need_weights or key_padding_mask is not None:
                masks.append(mask)
        if key_padding_mask is not None:
            mask = _additive_mask("key_padding_mask", key_padding_mask, [(batch, keys) if batched else (keys,)])
            masks.append(mask.reshape(batch, 1, 1, keys))
        bias = sum(masks[1:], masks[0]) if masks else None
        if bias is not None and extra_keys:
            bias = cat([bias, zeros(*bias.shape[:-1], extra_keys, dtype=bias.dtype)], -1)

        q, k, v = (x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2) for x in (q, k, v))
        dropout = self.dropout if self.training else 0
        heads, weights = attend(q, k, v, bias, dropout, is_causal and not extra_keys, with_weights=need_weights)
        result = self.out_proj(heads.transpose(1, 2).flatten(2))
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        if batched and not self.batch_first:
            result = result.transpose(0, 1)
        return (result if batched else result[0]), weights

    def _project(self, sequences: list[Tensor], given: list[Tensor]) -> list[Tensor]:
        """Project query, key and value by three separate matmuls, so that their gradients need no concatenation."""
        q, k, v = sequences
        widths = (self.embed_dim, self.kdim, self.vdim)
        fit = all(x.ndim == 3 and x.shape[2] == width for x, width in zip(sequences, widths, strict=True))
        if not fit or q.shape[0] != k.shape[0] or k.shape[:2] != v.shape[:2]:
            layout = "(batch, length, features)" if self.batch_first else "(length, batch, features)"
            raise ShapeError(
                f"attention expects query, key and value as {layout}, with {widths} features and keys as long as "
                f"values, but got {', '.join(str(x.shape) for x in given)}."
            )
        separate: Any = (self.q_proj_weight, self.k_proj_weight, self.v_proj_weight)
        weights = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        return list(map(linear, sequences, weights, biases))
