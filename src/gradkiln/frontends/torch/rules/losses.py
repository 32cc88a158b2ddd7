"""Losses."""

from typing import Any

from gradkiln._dtypes import arithmetic_type
from gradkiln.frontends.torch.layouts import ResultSpec
from gradkiln.frontends.torch.registry import rule
from gradkiln.nn import functional as F
from gradkiln.ops.promotion import common_shape
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import require, where
from gradkiln.tensors.tensor import Tensor

# ATen numbers the reductions.
_REDUCTIONS = ("none", "mean", "sum")


@rule("cross_entropy_loss")
def _cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int, label_smoothing: float
) -> Tensor:
    options = {"ignore_index": ignore_index, "reduction": _REDUCTIONS[reduction], "label_smoothing": label_smoothing}
    return F.cross_entropy(x, target, weight, **options)  # type: ignore[arg-type]


@rule("nll_loss_nd nll_loss.default nll_loss2d.default")
def _nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Tensor:
    return F.nll_loss(x, target, weight, ignore_index=ignore_index, reduction=_REDUCTIONS[reduction])


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss_forward(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: int) -> Any:
    loss = _nll_loss(x, target, weight, reduction, ignore_index)
    # The total weight is the summed loss of log-probabilities of -1. PyTorch leaves it at 0 for an unreduced batch.
    total = F.nll_loss(x.new_full(x.shape, -1), target, weight, ignore_index=ignore_index, reduction="sum")
    return loss, None if loss.ndim else total


def _broadcast(x: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    shape = common_shape("a loss", [x.shape, target.shape])
    return (x, target) if x.shape == target.shape else (x.expand(shape), target.expand(shape))


@rule("mse_loss")
def _mse_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return F.mse_loss(*_broadcast(x, target), reduction=_REDUCTIONS[reduction])


@rule("l1_loss")
def _l1_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return F.l1_loss(*_broadcast(x, target), reduction=_REDUCTIONS[reduction])


@rule("smooth_l1_loss")
def _smooth_l1_loss(x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    return F.smooth_l1_loss(*_broadcast(x, target), reduction=_REDUCTIONS[reduction], beta=beta)


@rule("huber_loss")
def _huber_loss(x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return F.huber_loss(*_broadcast(x, target), _REDUCTIONS[reduction], delta)


@rule("binary_cross_entropy")
def _binary_cross_entropy(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int) -> Tensor:
    return F.binary_cross_entropy(x, target, weight, reduction=_REDUCTIONS[reduction])


@rule("binary_cross_entropy_with_logits")
def _with_logits(x: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: int) -> Tensor:
    return F.binary_cross_entropy_with_logits(
        x, target, weight, reduction=_REDUCTIONS[reduction], pos_weight=pos_weight
    )


@rule("ctc_loss", uses_meta=False)
def _ctc_loss(x: Tensor, targets: Tensor, *options: Any) -> Tensor:
    input_lengths, target_lengths, blank, reduction, zero_infinity = options
    return F.ctc_loss(x, targets, input_lengths, target_lengths, blank, _REDUCTIONS[reduction], zero_infinity)


@rule("margin_ranking_loss")
def _margin_ranking_loss(first: Tensor, second: Tensor, target: Tensor, margin: float, reduction: int) -> Any:
    if not first.is_floating_point():
        return NotImplemented
    return F.margin_ranking_loss(first, second, target, margin, reduction=_REDUCTIONS[reduction])


@rule("cosine_embedding_loss")
def _cosine_embedding_loss(first: Tensor, second: Tensor, target: Tensor, margin: float, reduction: int) -> Tensor:
    return F.cosine_embedding_loss(first, second, target, margin, reduction=_REDUCTIONS[reduction])


@rule("triplet_margin_loss")
def _triplet_margin_loss(*arguments: Any) -> Any:
    *operands, reduction = arguments
    # Unlike the function in Python, ATen's operator takes any margin.
    return F.triplet_margin_loss(*operands, reduction=_REDUCTIONS[reduction]) if operands[3] > 0 else NotImplemented


def _rows(x: Tensor) -> Tensor:
    """Return scores as (batch, classes), in the type of their arithmetic."""
    return (x if x.ndim == 2 else x.reshape(1, x.numel())).to(arithmetic_type(x.dtype))


def _reduced(losses: Tensor, reduction: int, shape: tuple[int, ...]) -> Tensor:
    kind = _REDUCTIONS[reduction]
    return losses.reshape(shape) if kind == "none" else losses.mean() if kind == "mean" else losses.sum()


@rule("multi_margin_loss")
def _multi_margin_loss(x: Tensor, target: Tensor, *options: Any, result: ResultSpec) -> Tensor:
    p, margin, weight, reduction = options
    scores, labels = _rows(x), target.reshape(target.numel(), 1)
    shortfalls = where(arange(scores.shape[1]) == labels, 0, margin - scores.gather(1, labels) + scores).relu()
    losses = (shortfalls if p == 1 else shortfalls.square()).mean(1)
    return _reduced(losses if weight is None else losses * weight[labels[:, 0]], reduction, result.shape)


@rule("multilabel_margin_loss_forward", uses_meta=False)
def _multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> tuple[Tensor, Tensor]:
    scores = _rows(x)
    labels, classes = target.reshape(scores.shape), scores.shape[1]
    require((labels >= -1) & (labels < classes), f"multilabel_margin_loss needs labels in -1..{classes - 1}.")
    # A row's labels end at its first -1.
    counts, labels = (labels < 0).long().cumsum(1) == 0, labels.clamp(min=0)
    is_target = labels.new_zeros(labels.shape).scatter_add(1, labels, counts.long()) > 0
    shortfalls = (1 - scores.gather(1, labels).unsqueeze(2) + scores.unsqueeze(1)).relu()
    losses = where(counts.unsqueeze(2) & ~is_target.unsqueeze(1), shortfalls, 0).sum([1, 2]) / classes
    return _reduced(losses, reduction, x.shape[:-1]).to(x.dtype), is_target.reshape(target.shape).to(x.dtype)


# PyTorch's chunked forms of `linear_cross_entropy`. Their further arguments plan memory and PyTorch's backward pass.
@rule("torch_nn::_linear_cross_entropy_batch_chunked")
def _linear_cross_entropy(x: Tensor, matrix: Tensor, target: Tensor, bias: Any, weight: Any, *options: Any) -> Any:
    reduction, ignore_index, label_smoothing = options[:3]
    logits = F.linear(x.to(arithmetic_type(x.dtype)), matrix, bias)
    loss = _cross_entropy(logits, target, weight, _REDUCTIONS.index(reduction), ignore_index, label_smoothing)
    return loss, None, None, None


@rule("torch_nn::_linear_cross_entropy_batch_chunked_no_reduction")
def _unreduced_linear_cross_entropy(*operands: Any) -> Any:
    return _linear_cross_entropy(*operands[:5], "none", operands[5], 0.0)[0]
