"""Connectionist temporal classification, by the forward-backward algorithm.

At each step, an alignment of a target of L labels is either on a label or in one of the L + 1 gaps around them, where
it emits blanks. A forward scan sums the alignments' prefixes (alpha), which gives the loss. A backward scan sums their
suffixes (beta). Together they give the gradient, so autodiff never goes through a loop or through minus infinity.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gradkiln._dtypes import int64
from gradkiln._errors import DTypeError, RangeError, ShapeError, UsageError, user_place
from gradkiln.graph.node import Node
from gradkiln.jit.scan import scan
from gradkiln.nn.functional.loss.common import reduce_loss, require_reduction
from gradkiln.ops import elementwise as ew
from gradkiln.ops.indexing import Scatter, as_indices, gather, out_of_range, take
from gradkiln.ops.transcendental import log1p
from gradkiln.ops.views import Identity, detach, expand, reshape, take_range
from gradkiln.sizes.dims import smaller
from gradkiln.sizes.ranges import whole
from gradkiln.tensors.context import active, compiling, gradients_enabled
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import cat, stack, where
from gradkiln.tensors.shapes import whole_numbers
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

# Log-probabilities for the gaps, and for the label that follows each gap in the direction of a scan.
_Pair = tuple[Tensor, Tensor]


def _require_within(values: Tensor, low: int, high: int, message: Callable[[int], str]) -> None:
    """Stop the run, before it writes any state, if a value is outside `low..high`. `message` is given that value."""
    place = user_place()

    def check(x: Node) -> Node:
        if x.size:
            active().checks.append(out_of_range(x, low, high + 1, lambda bad: RangeError(message(bad), place)))
        return x

    apply(check, values)


def _as_integers(what: str, values: TensorLike) -> Tensor:
    listed = isinstance(values, list | tuple) and any(isinstance(value, Tensor) for value in values)
    tensor = stack(values) if listed else as_tensor(values)
    # An empty list has no type of its own.
    return apply(partial(as_indices, f"ctc_loss's {what}"), tensor, widen=False) if tensor.numel() else tensor.long()


def _as_lengths(what: str, values: TensorLike, batch: int, limit: int, unit: str) -> Tensor:
    lengths = _as_integers(what, values)
    if lengths.numel() != batch:
        raise ShapeError(f"ctc_loss needs {what} for each of {batch} sequences, but they have shape {lengths.shape}.")
    _require_within(
        lengths, 0, limit, lambda bad: f"{what} must lie between 0 and the {limit} {unit}, but one is {bad}."
    )
    return lengths.reshape(batch)


def _padded_labels(targets: Tensor, lengths: Tensor, steps: int, classes: int, blank: int) -> Tensor:
    """Return the targets as (batch, 1 + width + 1): each starts with a blank, and is padded with blanks."""
    size = targets.shape[-1]

    def message(label: int) -> str:
        return f"ctc_loss got the label {label}, but with {classes} classes labels must lie in 0..{classes - 1}."

    def mismatch(total: int) -> str:
        return f"targets holds {size} concatenated labels, but target_lengths add up to {total}."

    # Targets are truncated to `steps` labels. Each label needs its own step, so a longer one has no alignment anyway.
    positions = arange(smaller(size, steps))
    if targets.ndim == 2:
        _require_within(where(arange(size) < lengths[:, None], targets, blank), 0, classes - 1, message)
        labels = apply(lambda x: take_range(x, 1, whole(positions.numel())), targets)
    else:
        _require_within(lengths.sum(), size, size, mismatch)
        _require_within(targets, 0, classes - 1, message)
        labels = apply(partial(take, axis=0), targets, (lengths.cumsum(0) - lengths)[:, None] + positions)
    edge = lengths.new_full((lengths.shape[0], 1), blank, dtype=int64)
    return cat([edge, where(positions < lengths[:, None], labels, blank), edge], 1)


def _log_add(first: Tensor, second: Tensor) -> Tensor:
    def log_add(a: Node, b: Node) -> Node:
        distance = ew.where(ew.equal(a, b), 0, ew.absolute(ew.sub(a, b)))  # two infinities would give NaN
        return ew.add(ew.maximum(a, b), log1p(ew.exp(ew.neg(distance))))

    return apply(log_add, first, second)


def _entering_gaps(state: _Pair, reverse: bool = False) -> Tensor:
    """Sum the paths that enter each gap: from the gap itself, or from the label that follows the previous gap."""
    gaps, labels = state
    log_zero = labels.new_full((labels.shape[0], 1), -math.inf)
    return _log_add(gaps, cat([labels[:, 1:], log_zero] if reverse else [log_zero, labels[:, :-1]], 1))


def _sweep(emissions: Tensor, padded: Tensor, lengths: Tensor, starts: Tensor, reverse: bool) -> tuple[_Pair, _Pair]:
    """Scan over the steps, summing the partial alignments that begin in each sequence's gap number `starts`.

    `emissions` is (steps, batch, width + 2): the log-probability of each entry of the `padded` targets at each step.
    Return the last state, and for each step the sums that arrive there, without that step's own emission.
    """
    repeated = padded[:, 1:] == padded[:, :-1]

    def cell(state: _Pair, emitted: _Pair) -> tuple[_Pair, _Pair]:
        gaps, labels = state
        into_gaps = _entering_gaps(state, reverse)
        # A path that enters a gap may skip it, unless the gap separates two equal labels.
        into_labels = _log_add(labels, where(repeated, gaps, into_gaps))
        return (into_gaps + emitted[0], into_labels + emitted[1]), (into_gaps, into_labels)

    log_zero = emissions.new_full(repeated.shape, -math.inf)
    first = where(arange(repeated.shape[1]) == starts[:, None], 0, log_zero), log_zero
    xs = emissions[..., :1], emissions[..., :-1] if reverse else emissions[..., 1:]
    return scan(cell, first, xs, lengths=lengths, reverse=reverse)


def _occupancy(emissions: Tensor, padded: Tensor, alpha: _Pair, beta: _Pair, classes: int) -> Tensor:
    """Return the posterior probability that each class is emitted at each step, as (steps, batch, classes)."""
    gaps = alpha[0] + beta[0] + emissions[..., :1]
    labels = alpha[1][..., :-1] + beta[1][..., 1:] + emissions[..., 1:-1]
    # Normalising by each step's own total, not by the loss, cancels most of the rounding error of long scans.
    posteriors = cat([gaps, labels], 2).softmax(2)
    gap_count = gaps.shape[2]  # all gaps emit the blank, so their posteriors are summed
    posteriors = cat([posteriors[..., :gap_count].sum(2, keepdim=True), posteriors[..., gap_count:]], 2)

    def by_class(x: Node, labels: Node) -> Node:
        return Node(Scatter(2), [x, expand(labels, x.shape)], (*x.shape[:2], classes), x.dtype)

    return apply(by_class, posteriors, padded[None, :, :-1])


@dataclass(frozen=True)
class _CtcLoss(Identity):
    """Takes (losses, log_probs, gradient) and returns the losses. Autodiff gives `log_probs` the computed gradient."""

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        _, log_probs, gradient = node.inputs
        gradient = Node(_CtcGradient(), [gradient, log_probs], gradient.shape, gradient.dtype)
        return [None, ew.mul(gradient, reshape(dy, (1, dy.size, 1))), None]


@dataclass(frozen=True)
class _CtcGradient(Identity):
    """Returns its first input, the gradient. It raises if differentiated, which would otherwise silently give zero."""

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        raise UsageError("the gradient of ctc_loss cannot be differentiated again.")


def _losses(
    log_probs: Tensor, padded: Tensor, input_lengths: Tensor, target_lengths: Tensor, zero_infinity: bool
) -> Tensor:
    steps, batch, classes = log_probs.shape
    detached = log_probs.detach()
    emissions = apply(lambda x, labels: gather(x, expand(labels, (steps, *padded.shape)), 2), detached, padded[None])
    last, alpha = _sweep(emissions, padded, input_lengths, target_lengths.new_zeros(batch), reverse=False)
    # A truncated target has no last gap, and so no alignment.
    is_last_gap = arange(padded.shape[1] - 1) == target_lengths[:, None]
    losses = 0 - where(is_last_gap, _entering_gaps(last), -math.inf).amax(1)  # `0 - x` never gives -0.0
    impossible = losses == math.inf
    if zero_infinity:
        losses = where(impossible, 0, losses)
    if not (compiling() and gradients_enabled.get()):
        return losses

    _, beta = _sweep(emissions, padded, input_lengths, target_lengths, reverse=True)
    # The first term is not part of the derivative, but PyTorch adds it. The gradient of log_softmax cancels it.
    gradient = detached.exp() - _occupancy(emissions, padded, alpha, beta, classes)
    gradient = where(impossible[:, None], 0 if zero_infinity else math.nan, gradient)
    gradient = where((arange(steps)[:, None] < input_lengths)[..., None], gradient, 0)

    def attach(losses: Node, log_probs: Node, gradient: Node) -> Node:
        return Node(_CtcLoss(), [detach(losses), log_probs, gradient], losses.shape, losses.dtype)

    return apply(attach, losses, log_probs, gradient)


def ctc_loss(
    log_probs: TensorLike,
    targets: TensorLike,
    input_lengths: TensorLike,
    target_lengths: TensorLike,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    *,
    loss_weight: TensorLike | None = None,
) -> Tensor:
    """Return the connectionist temporal classification loss: `-log` of each target's probability over all alignments.

    `log_probs` is (steps, batch, classes). `targets` is (batch, labels) with any padding, or all targets concatenated.
    A mean first divides each loss by its target's length. With `zero_infinity`, a target that has no alignment gives no
    loss and no gradient.
    """
    require_reduction(reduction)
    given, labels = as_tensor(log_probs), _as_integers("targets", targets)
    (blank,) = whole_numbers("blank", [blank])
    if not given.is_floating_point():
        raise DTypeError(f"ctc_loss needs floats as log_probs, but got {given.dtype}.")
    if given.ndim not in (2, 3):
        raise ShapeError(f"ctc_loss needs log_probs of (steps, batch, classes) or (steps, classes), not {given.shape}.")
    # Half precision is too coarse for the running sums of the scans.
    scores = apply(ew.widened, given if given.ndim == 3 else given[:, None], widen=False)
    steps, batch, classes = scores.shape
    if not 0 <= blank < classes:
        raise RangeError(f"blank is {blank}, but with {classes} classes it must lie in 0..{classes - 1}.")
    if labels.ndim != 1 and (labels.ndim != 2 or labels.shape[0] != batch):
        raise ShapeError(
            f"ctc_loss expects targets of ({batch}, labels), or all concatenated, but got {labels.shape}.\n"
            f"  log_probs  {given.shape}  read as (steps, {'batch, ' if given.ndim == 3 else ''}classes)"
        )
    if given.ndim == 2 and labels.ndim == 1:
        labels = labels[None]
    durations = _as_lengths("input_lengths", input_lengths, batch, steps, "steps of log_probs")
    counts = _as_lengths("target_lengths", target_lengths, batch, labels.shape[-1], "labels that targets has room for")
    losses = _losses(scores, _padded_labels(labels, counts, steps, classes, blank), durations, counts, zero_infinity)
    if reduction == "mean":
        losses = losses / counts.clamp(min=1)

    def finish(losses: Node, loss_weight: ew.Operand | None) -> Node:
        return reduce_loss("ctc_loss", reshape(losses, given.shape[1:-1]), reduction, loss_weight)

    return apply(finish, losses, loss_weight).to(given.dtype)
