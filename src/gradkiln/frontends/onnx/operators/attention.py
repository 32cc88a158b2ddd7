"""Softmax attention, and rotary position embeddings."""

import math

from gradkiln._dtypes import DType, arithmetic_type, boolean, float64
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.onnx.operators.operands import named_type
from gradkiln.frontends.onnx.registry import OpCall, as_exact_tensor, operator
from gradkiln.nn import functional as F
from gradkiln.nn.functional.attention import attend
from gradkiln.sizes.dims import is_one
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import cat, stack, where
from gradkiln.tensors.tensor import Tensor


def split_heads(call: OpCall, x: Tensor, heads: int | None) -> Tensor:
    """Reshape (batch, length, heads * width) to (batch, heads, length, width). A 4-D input is returned as it is."""
    if x.ndim == 4:
        return x
    if x.ndim != 3 or not heads or heads < 0 or x.shape[2] % heads:
        raise ShapeError(f"{call.op_type} cannot split an operand of shape {x.shape} into {heads} heads.")
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).transpose(1, 2)


def join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def repeat_heads(call: OpCall, x: Tensor, heads: int) -> Tensor:
    """Repeat each head once for every query head that shares it, as in grouped-query attention."""
    if x.shape[1] == heads:
        return x
    if not x.shape[1] or heads % x.shape[1]:
        raise ShapeError(f"{call.op_type} cannot share {x.shape[1]} heads among {heads}.")
    return x.repeat_interleave(heads // x.shape[1], 1)


def _working_type(call: OpCall, q: Tensor) -> DType:
    """Return the type to compute in. A `softmax_precision` below float32 is satisfied by float32."""
    asked = call.get("softmax_precision")
    return float64 if asked and named_type(call, asked) == float64 else arithmetic_type(q.dtype)


def _operands(call: OpCall, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if {q.ndim, k.ndim, v.ndim} != {4} or q.shape[3] != k.shape[3] or k.shape[:3] != v.shape[:3]:
        raise ShapeError(f"{call.op_type}'s query {q.shape}, key {k.shape} and value {v.shape} do not fit each other.")
    working, heads = _working_type(call, q), q.shape[1]
    return q.to(working), repeat_heads(call, k.to(working), heads), repeat_heads(call, v.to(working), heads)


def _scale(call: OpCall, q: Tensor) -> float:
    return float(call.get("scale", max(q.shape[3], 1) ** -0.5))


def _padded_mask(mask: Tensor, keys: int, dtype: DType) -> Tensor:
    """Extend a mask that is shorter than the keys, so that it hides the remaining ones."""
    mask = mask if mask.dtype == boolean else mask.to(dtype)
    if not mask.ndim or is_one(mask.shape[-1]) or mask.shape[-1] >= keys or mask.shape[-1] == 1:
        return mask
    return F.pad(mask, (0, keys - mask.shape[-1]), value=0 if mask.dtype == boolean else -math.inf)


def _visibility_conditions(
    call: OpCall, queries: int, keys: int, past_length: int, lengths: Tensor | None, causal: bool
) -> list[Tensor]:
    """Return the conditions on positions that must all hold for a query to see a key."""
    key, conditions = arange(keys), []
    query = arange(queries).unsqueeze(1) + past_length
    if lengths is not None:
        lengths = lengths.reshape(-1, 1, 1, 1)
        query = query + (lengths - queries)
        conditions.append(key < lengths)
    left, right = call.get("left_window_size", -1), call.get("right_window_size", -1)
    if min(left, right) < -1:
        raise ArgumentError(f"Attention's window sizes must be at least -1, but are {left} and {right}.")
    if left >= 0:
        conditions.append(key >= query - left)
    if causal or right >= 0:
        conditions.append(key <= query + (0 if causal else right))
    return conditions


def _restrict_mask(mask: Tensor | None, visible: Tensor) -> Tensor:
    if mask is None:
        return visible
    return mask & visible if mask.dtype == boolean else where(visible, mask, -math.inf)


def _score_stages(call: OpCall, q: Tensor, k: Tensor, mask: Tensor | None) -> list[Tensor]:
    """Return the raw, capped and masked scores, and the weights. Unused ones are removed by the compiler."""
    raw, cap = (q @ k.mT) * _scale(call, q), call["softcap"]
    masked = capped = (raw / cap).tanh() * cap if cap else raw
    if mask is not None:
        masked = where(mask, capped, -math.inf) if mask.dtype == boolean else capped + mask
    all_masked = (masked == -math.inf).all(-1, keepdim=True)
    return [raw, capped, masked, where(all_masked, 0, where(all_masked, 0, masked).softmax(-1))]


@operator("Attention")
def attention(
    call: OpCall,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor | None]:
    q = split_heads(call, query, call.get("q_num_heads"))
    keys, values = (split_heads(call, x, call.get("kv_num_heads")) for x in (key, value))
    past_length = 0
    stage = call["qk_matmul_output_mode"]  # which of `_score_stages` is the fourth output
    if stage not in range(4):
        raise ArgumentError(f"Attention's qk_matmul_output_mode must be from 0 to 3, but is {stage}.")
    if past_key is not None or past_value is not None:
        if past_key is None or past_value is None or lengths is not None:
            raise ArgumentError("Attention takes past_key and past_value together, and not with nonpad_kv_seqlen.")
        keys, values = cat([past_key, keys], 2), cat([past_value, values], 2)
        past_length = past_key.shape[2]
    q, k, v = _operands(call, q, keys, values)

    # The fused kernel can skip the keys that a causal query cannot see only if the diagonal has no offset.
    skips_future = bool(call["is_causal"]) and not (past_length or call["softcap"] or call.wants(3)) and lengths is None
    mask = None if mask is None else _padded_mask(mask, k.shape[2], q.dtype)
    masks_future = call["is_causal"] and not skips_future
    for visible in _visibility_conditions(call, q.shape[2], k.shape[2], past_length, lengths, masks_future):
        mask = _restrict_mask(mask, visible)
    stages = _score_stages(call, q, k, mask) if call["softcap"] or call.wants(3) else []
    y = stages[3] @ v if call["softcap"] else attend(q, k, v, mask, 0, skips_future, _scale(call, q))[0]
    y = (join_heads(y) if query.ndim == 3 else y).to(query.dtype)
    return [y, keys, values, stages[stage].to(query.dtype) if call.wants(3) else None][: len(call.wanted)]


@operator("FlexAttention", domain="ai.onnx.preview", folds=False)
def flex_attention(call: OpCall, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    q, k, v = _operands(call, query, key, value)
    if call.get("score_mod") is None and call.get("prob_mod") is None:
        return attend(q, k, v, None, 0, False, _scale(call, q))[0].to(query.dtype)
    subgraph_type = named_type(call, call["softmax_precision"]) if call.get("softmax_precision") else q.dtype

    def modified(name: str, x: Tensor) -> Tensor:
        if call.get(name) is None:
            return x
        results = call.run(call[name], [x.to(subgraph_type)])
        if [y.shape for y in results] != [x.shape]:
            raise ShapeError(f"FlexAttention's {name} must give one result of shape {x.shape}.")
        return as_exact_tensor(results[0]).to(x.dtype)

    weights = modified("score_mod", (q @ k.mT) * _scale(call, q)).softmax(-1)
    return (modified("prob_mod", weights) @ v).to(query.dtype)


@operator("RotaryEmbedding")
def rotary_embedding(call: OpCall, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor | None = None) -> Tensor:
    heads = split_heads(call, x, call.get("num_heads")).to(arithmetic_type(x.dtype))
    width = call["rotary_embedding_dim"] or heads.shape[3]
    if positions is not None:
        cos, sin = F.embedding(positions, cos), F.embedding(positions, sin)
    if width > heads.shape[3] or any(angles.ndim != 3 or 2 * angles.shape[2] != width for angles in (cos, sin)):
        raise ShapeError(f"RotaryEmbedding cannot rotate {width} features of {heads.shape} by angles of {cos.shape}.")
    cos, sin, rotated = cos.unsqueeze(1), sin.unsqueeze(1), heads[..., :width]
    real, imaginary = (rotated[..., ::2], rotated[..., 1::2]) if call["interleaved"] else rotated.chunk(2, 3)
    parts = [real * cos - imaginary * sin, real * sin + imaginary * cos]
    parts = [stack(parts, 4).flatten(3)] if call["interleaved"] else parts
    y = cat([*parts, heads[..., width:]] if width < heads.shape[3] else parts, 3)
    return (join_heads(y) if x.ndim == 3 else y).to(x.dtype)
