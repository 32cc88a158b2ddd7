"""Random operators and Dropout.

A node with a `seed` draws the same numbers on every call, and the others follow `gk.manual_seed`.
Training ignores the seed, since it needs fresh noise in every step.
"""

import hashlib

from gradkiln._dtypes import DType, Shape, arithmetic_type, boolean, float32, int64, is_float
from gradkiln._errors import DTypeError, ShapeError
from gradkiln.frontends.onnx.operators.operands import named_type
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, random
from gradkiln.ops.constants import fill
from gradkiln.ops.normalization import softmax
from gradkiln.ops.ordering import cumsum
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import reshape, take_range
from gradkiln.sizes.ranges import counted
from gradkiln.tensors.context import active
from gradkiln.tensors.functions import require, where
from gradkiln.tensors.shapes import uniform
from gradkiln.tensors.tensor import Tensor, apply


def _uniform(call: OpCall, shape: Shape, dtype: DType, stream: int = 0) -> Node:
    if call.get("seed") is None or call.training:
        return active().uniform(shape, dtype)
    # The seed is hashed, because neighbouring keys give the same numbers shifted by one position.
    digest = hashlib.sha256(repr((call["seed"], stream)).encode()).digest()
    return random.uniform(fill(int.from_bytes(digest[:8], "little", signed=True), (), int64), shape, dtype)


def _result_type(call: OpCall, like: Tensor | None) -> DType:
    return like.dtype if like is not None and call.get("dtype") is None else named_type(call, call["dtype"])


@operator("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike", folds=False)
def random_floats(call: OpCall, like: Tensor | None = None) -> Tensor:
    shape, dtype = tuple(call["shape"]) if like is None else like.shape, _result_type(call, like)
    if not is_float(dtype):
        raise DTypeError(f"{call.op_type} draws floats, but is asked for {dtype}.")
    if any(size < 0 for size in shape):
        raise ShapeError(f"{call.op_type} cannot make a tensor of shape {shape}.")

    def draw() -> Node:
        first = _uniform(call, shape, arithmetic_type(dtype))
        if "Uniform" in call.op_type:
            return ew.add(ew.mul(first, call["high"] - call["low"]), call["low"])
        normal = random.normal(first, _uniform(call, shape, first.dtype, stream=1))
        return ew.add(ew.mul(normal, call["scale"]), call["mean"])

    return apply(lambda: ew.cast(draw(), dtype))


@operator("Bernoulli", folds=False)
def bernoulli(call: OpCall, x: Tensor) -> Tensor:
    dtype = _result_type(call, x)
    return apply(lambda p: ew.cast(ew.less(_uniform(call, p.shape, float32), ew.widened(p)), dtype), x, widen=False)


@operator("Multinomial", folds=False)
def multinomial(call: OpCall, logits: Tensor) -> Tensor:
    samples = call["sample_size"]
    if logits.ndim != 2 or not logits.shape[1] or samples < 0:
        raise ShapeError(f"Multinomial cannot draw {samples} samples from scores of shape {logits.shape}.")
    batch, classes = logits.shape

    def draw(logits: Node) -> Node:
        """Sample by inverse transform: a draw's class is the number of cumulative probabilities that it reaches."""
        cumulative = reshape(cumsum(softmax(logits, 1, logarithm=False), 1), (batch, 1, classes))
        total = take_range(cumulative, 2, counted(classes - 1, 1))
        reached = ew.less_equal(cumulative, ew.mul(_uniform(call, (batch, samples, 1), logits.dtype), total))
        counts = ew.minimum(reduce("sum", ew.cast(reached, int64), [2]), classes - 1)
        return ew.cast(reshape(counts, (batch, samples)), named_type(call, call["dtype"]))

    return apply(draw, logits)


@operator("Dropout", folds=False)
def dropout(call: OpCall, x: Tensor, ratio: Tensor | None = None, training_mode: Tensor | None = None) -> list[Tensor]:
    """Apply dropout. The node's `seed` is ignored, since it would drop the same elements in every step."""
    mask_type, wide = boolean if call.version >= 10 else x.dtype, arithmetic_type(x.dtype)
    if not (call.training or (call.training is None and training_mode is not None)):
        return [x, x.new_ones(x.shape, dtype=mask_type)] if call.wants(1) else [x]
    if any(scalar is not None and scalar.numel() != 1 for scalar in (ratio, training_mode)):
        raise ShapeError("Dropout's ratio and training_mode must each be one number.")
    p = x.new_full((), call.get("ratio", 0.5), dtype=wide) if ratio is None else ratio.detach().reshape(()).to(wide)
    if call.training is None and training_mode is not None:
        p = where(training_mode.reshape(()), p, 0)
    require((p >= 0) & (p < 1), "Dropout's ratio must be at least 0 and below 1.")
    kept = apply(lambda: uniform(x.shape, wide)) >= p
    y = (x.to(wide) * where(kept, 1 / (1 - p), 0)).to(x.dtype)
    return [y, kept.to(mask_type)] if call.wants(1) else [y]
