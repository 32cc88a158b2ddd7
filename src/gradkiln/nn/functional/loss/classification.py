"""Losses over mutually exclusive classes."""

from functools import partial

from gradkiln._errors import DTypeError, RangeError, ShapeError, user_place
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import per_channel, require_fraction
from gradkiln.nn.functional.loss.common import broadcast_weight, reduce_loss, smooth_labels, sum_all
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import iota
from gradkiln.ops.indexing import as_indices, out_of_range
from gradkiln.ops.normalization import softmax
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import detach, reshape
from gradkiln.tensors.context import active
from gradkiln.tensors.shapes import require_float
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# Probabilities are clamped to this. The gradient there, 1e30, can be multiplied by weights and still fit in float32.
_MIN_PROBABILITY = 1e-30

_LOG_PROBABILITIES = {
    "cross_entropy": lambda x: softmax(x, 1, logarithm=True),
    "categorical_cross_entropy": lambda x: ew.log(ew.clamp(x, _MIN_PROBABILITY, None)),
    "nll_loss": lambda x: x,
}


def _checked_labels(name: str, scores: Node, target: Node, ignore_index: int) -> Node:
    expected = scores.shape[:1] + scores.shape[2:]
    if target.dtype.kind not in "iu":
        hint = "" if name == "nll_loss" else f" Class probabilities would have the input's shape, {scores.shape}."
        raise DTypeError(f"{name} needs integer class labels, but they are {target.dtype}.{hint}")
    if target.shape != expected:
        raise ShapeError(
            f"{name} expects labels of shape {expected}, but got {target.shape}.\n"
            f"  input   {scores.shape}  read as (batch, classes{', ...' if len(scores.shape) > 2 else ''})"
        )
    labels, classes, place = as_indices("labels", target), scores.shape[1], user_place()

    def complain(label: int) -> Exception:
        message = f"{name} got the label {label}, but with {classes} classes labels must lie in 0..{classes - 1}."
        return RangeError(message, place)

    if labels.size:
        active().checks.append(out_of_range(ew.where(ew.equal(labels, ignore_index), 0, labels), 0, classes, complain))
    return reshape(labels, (scores.shape[0], 1, *scores.shape[2:]))


def _classification_loss(
    name: str,
    x: Node,
    target: Node,
    weight: Node | None,
    smoothing: ew.Operand,
    loss_weight: ew.Operand | None,
    ignore_index: int,
    reduction: str,
) -> Node:
    if not require_float(name, x).shape:
        raise ShapeError(f"{name} expects (batch, classes, ...) or (classes,), but got a scalar.")
    result_shape = x.shape[:1] + x.shape[2:] if len(x.shape) > 1 else ()
    by_class = isinstance(loss_weight, Node) and len(loss_weight.shape) == len(x.shape)
    class_factor = broadcast_weight(name, "loss_weight", loss_weight, x) if by_class and loss_weight else None
    if len(x.shape) == 1:
        is_probabilities = target.dtype.kind == "f" and target.shape == x.shape
        x, target = reshape(x, (1, x.size)), reshape(target, (1, target.size) if is_probabilities else (target.size,))
    classes = x.shape[1]
    epsilon = ew.converted(smoothing, x.dtype)
    weight = None if weight is None else ew.cast(detach(per_channel(name, "weight", weight, x)), x.dtype)
    costs = ew.neg(_LOG_PROBABILITIES[name](x))
    for factor in (weight, class_factor):
        costs = costs if factor is None else ew.mul(costs, factor)

    denominator: ew.Operand
    if name != "nll_loss" and target.dtype.kind == "f" and target.shape == x.shape:
        losses = reduce("sum", ew.mul(costs, smooth_labels(ew.cast(target, x.dtype), smoothing, classes)), [1])
        denominator = losses.size
    else:
        labels = _checked_labels(name, x, target, ignore_index)
        counted = ew.not_equal(labels, ignore_index)
        # Selecting by comparison, not by a gather, lets the loss and its gradient fuse with the softmax.
        chosen = ew.bitwise_and(ew.equal(iota(x.shape, 1), labels), counted)
        losses = reduce("sum", ew.where(chosen, costs, 0), [1])
        if isinstance(smoothing, Node) or smoothing:
            spread = ew.where(ew.bitwise_and(counted, ew.less(0, epsilon)), reduce("sum", costs, [1]), 0)
            losses = ew.add(ew.mul(losses, ew.sub(1, epsilon)), ew.mul(spread, ew.div(epsilon, classes)))
        denominator = sum_all(ew.cast(counted, x.dtype) if weight is None else ew.where(chosen, weight, 0))
    return reduce_loss(name, reshape(losses, result_shape), reduction, None if by_class else loss_weight, denominator)


def cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    loss_weight: TensorLike | None = None,
) -> Tensor:
    """Return the cross-entropy of logits (batch, classes, ...) with integer labels, or with class probabilities.

    `weight` holds a factor for each class. `loss_weight` multiplies each sample's loss or, if it has as many dimensions
    as the input, each class's term. It does not change what a mean divides by.
    """
    require_fraction("label_smoothing", label_smoothing)
    loss = partial(_classification_loss, "cross_entropy", ignore_index=ignore_index, reduction=reduction)
    return apply(loss, as_tensor(input), as_tensor(target), weight, label_smoothing, loss_weight)


def categorical_cross_entropy(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    loss_weight: TensorLike | None = None,
) -> Tensor:
    """Return `cross_entropy` for an input of probabilities. They are not normalised, and are clamped at 1e-30."""
    require_fraction("label_smoothing", label_smoothing)
    loss = partial(_classification_loss, "categorical_cross_entropy", ignore_index=ignore_index, reduction=reduction)
    return apply(loss, as_tensor(input), as_tensor(target), weight, label_smoothing, loss_weight)


def nll_loss(
    input: TensorLike,
    target: TensorLike,
    weight: TensorLike | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    loss_weight: TensorLike | None = None,
) -> Tensor:
    """Return the negative log-likelihood of integer labels, given log-probabilities (batch, classes, ...)."""
    loss = partial(_classification_loss, "nll_loss", ignore_index=ignore_index, reduction=reduction)
    return apply(loss, as_tensor(input), as_tensor(target), weight, 0, loss_weight)  # no label smoothing
