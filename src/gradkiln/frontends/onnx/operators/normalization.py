"""Normalisation operators."""

import math

from gradkiln._dtypes import float64
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.onnx.operators.operands import axis_within, named_type
from gradkiln.frontends.onnx.operators.window import spatial_rank
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.node import Node
from gradkiln.nn import functional as F
from gradkiln.nn.functional.normalization import divide_by_neighbours
from gradkiln.ops import elementwise as ew, normalization, reduction
from gradkiln.sizes.dims import is_one, lower_bound
from gradkiln.tensors.shapes import axes_of, require_float
from gradkiln.tensors.tensor import Tensor, apply


def moments(x: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """Return the mean and the biased variance. For half precision they are float32."""

    def moment(number: int) -> Tensor:
        return apply(lambda x: normalization.moments(ew.widened(x), axes)[number], x, widen=False)

    return moment(0), moment(1)


def _is_buffer(x: Tensor) -> bool:
    return x._storage is not None and x._storage.role == "buffer"


def _to_working_type(x: Tensor, *operands: Tensor) -> list[Tensor]:
    """Convert the operands, which may have any float type, to float64 if `x` is float64 and else to float32."""
    return [each.to(float64) if x.dtype == float64 else each.float() for each in operands]


@operator("BatchNormalization")
def batch_normalization(
    call: OpCall, x: Tensor, scale: Tensor, bias: Tensor, mean: Tensor, variance: Tensor
) -> list[Tensor]:
    shape, eps, momentum = x.shape, call["epsilon"], call["momentum"]
    running = [mean, variance]
    if x.ndim == 1:
        x = x.unsqueeze(1)
    if not call.get("spatial", 1):  # in opset 7, every position may have its own statistics
        x, scale, bias, running = x.flatten(1), scale.flatten(), bias.flatten(), [r.view(-1) for r in running]
    scale, bias = _to_working_type(x, scale, bias)
    axes = [0, *range(2, x.ndim)]
    if call.training and _is_buffer(mean) and _is_buffer(variance):
        if len({r.dtype == float64 for r in (x, *running)}) > 1:
            raise call.unsupported(f"{mean.dtype} statistics of a {x.dtype} input while training")
        y = F.batch_norm(x, running[0], running[1], scale, bias, True, 1 - momentum, eps)
    elif call.training is None and call.get("training_mode", any(call.wanted[1:])):
        # The file itself asks for training, so the updated statistics are outputs and no buffer changes.
        y = F.batch_norm(x, None, None, scale, bias, True, eps=eps)
        mean, variance = (
            (old * momentum + new.detach().reshape(old.shape) * (1 - momentum)).to(old.dtype)
            for old, new in zip((mean, variance), moments(x, axes), strict=True)
        )
    else:
        fixed_mean, fixed_variance = _to_working_type(x, *running)
        y = F.batch_norm(x, fixed_mean, fixed_variance, scale, bias, eps=eps)
    results = [y if y.shape == shape else y.reshape(shape)]
    if any(call.wanted[1:]):
        results += [mean.clone(), variance.clone()]
    if any(call.wanted[3:]):
        results += [each.reshape(mean.shape).to(x.dtype) for each in moments(x, axes)]
    return results[: len(call.wanted)]


def _trailing_axes(call: OpCall, x: Tensor, **factors: Tensor | None) -> list[int]:
    for name, factor in factors.items():
        if factor is not None and (
            factor.ndim > x.ndim
            or any(not is_one(f) and f not in (n, 1) for f, n in zip(factor.shape[::-1], x.shape[::-1], strict=False))
        ):
            raise ShapeError(f"{call.op_type} has a {name} of shape {factor.shape}, which does not fit {x.shape}.")
    return list(range(axis_within(call, call.get("axis", -1), x.ndim), x.ndim))


@operator("LayerNormalization")
def layer_normalization(call: OpCall, x: Tensor, scale: Tensor, bias: Tensor | None = None) -> list[Tensor]:
    axes, eps = _trailing_axes(call, x, scale=scale, bias=bias), call["epsilon"]

    def function(x: Node, scale: Node, bias: Node | None) -> Node:
        y = ew.mul(normalization.standardize(require_float(call.op_type, x), axes, eps), scale)
        return y if bias is None else ew.add(y, bias)

    y = apply(function, x, scale, bias, type_of_first=True)
    if not any(call.wanted[1:]):
        return [y]
    (mean, variance), stash = moments(x, axes), named_type(call, call["stash_type"])
    return [y, mean.to(stash), (variance + eps).rsqrt().to(stash)][: len(call.wanted)]


@operator("RMSNormalization")
def rms_normalization(call: OpCall, x: Tensor, scale: Tensor) -> Tensor:
    axes, eps = _trailing_axes(call, x, scale=scale), call["epsilon"]

    def function(x: Node, scale: Node) -> Node:
        square = reduction.mean(ew.mul(require_float(call.op_type, x), x), axes)
        return ew.mul(ew.mul(x, ew.rsqrt(ew.add(square, eps))), scale)

    return apply(function, x, scale).to(scale.dtype)


@operator("InstanceNormalization")
def instance_normalization(call: OpCall, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    # `instance_norm` rejects a single position.
    if lower_bound(math.prod(x.shape[2 : 2 + spatial_rank(call, x)])) == 1:
        return F.group_norm(x, x.shape[1], scale, bias, call["epsilon"])
    return F.instance_norm(x, weight=scale, bias=bias, eps=call["epsilon"])


@operator("GroupNormalization")
def group_normalization(call: OpCall, x: Tensor, scale: Tensor, bias: Tensor) -> Tensor:
    groups = call["num_groups"]
    if call.version < 21 and x.ndim > 1 and groups > 0:  # before opset 21, the weights are per group
        scale, bias = (per_group.repeat_interleave(x.shape[1] // groups) for per_group in (scale, bias))
    return F.group_norm(x, groups, scale, bias, call["epsilon"])


@operator("LpNormalization")
def lp_normalization(call: OpCall, x: Tensor) -> Tensor:
    axis, p = axis_within(call, call["axis"], x.ndim), call["p"]
    if p not in (1, 2):
        raise ArgumentError(f"LpNormalization needs a p of 1 or 2, but has {p}.")

    def function(x: Node) -> Node:
        norm = normalization.vector_norm(require_float(call.op_type, x), p, [axis])
        return ew.div(x, ew.where(ew.equal(norm, 0), 1, norm))

    return apply(function, x)


@operator("MeanVarianceNormalization")
def mean_variance_normalization(call: OpCall, x: Tensor) -> Tensor:
    axes, eps = axes_of(call["axes"], x.ndim), call.get("epsilon", 1e-9)  # the value in ONNX's function body

    def function(x: Node) -> Node:
        mean, variance = normalization.moments(require_float(call.op_type, x), axes)
        return ew.div(ew.sub(x, mean), ew.add(normalization.pth_root(variance, 2), eps))

    return apply(function, x)


@operator("LRN")
def local_response_normalization(call: OpCall, x: Tensor) -> Tensor:
    before, after = (call["size"] - 1) // 2, call["size"] // 2
    return divide_by_neighbours("LRN", x, before, after, call["alpha"], call["beta"], call["bias"])
