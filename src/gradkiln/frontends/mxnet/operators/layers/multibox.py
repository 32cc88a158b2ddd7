"""The anchors, training targets and detections of SSD. None of them passes a gradient."""

import math
from typing import Any

from gradkiln._dtypes import Shape, arithmetic_type, float64, int64
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.mxnet.operators.checks import require_positive, require_rank, require_shapes
from gradkiln.frontends.mxnet.operators.layers.bounding_box import (
    Boxes,
    detached_float,
    gather_unchecked,
    iou,
    stable_partition,
    suppress,
    to_centres,
    to_corners,
)
from gradkiln.frontends.mxnet.registry import Floats, operator
from gradkiln.jit.scan import scan
from gradkiln.tensors.creation import arange, full, tensor
from gradkiln.tensors.functions import cat, require, stack, where
from gradkiln.tensors.tensor import Tensor

_PRIOR, _DETECTION, _TARGET = (f"_contrib_MultiBox{kind}" for kind in ("Prior", "Detection", "Target"))
# MXNet's defaults: the divisors of the four box offsets, and the IoU below which a pair is never matched.
_VARIANCES = (0.1, 0.1, 0.2, 0.2)
_MIN_OVERLAP = 1e-6


def _require_count(name: str, count: int, **attributes: Floats) -> None:
    for attribute, values in attributes.items():
        if len(values) != count:
            raise ArgumentError(f"{name} needs {count} numbers as its {attribute}, but got {values}.")


@operator(_PRIOR)
def multibox_prior(
    data: Tensor,
    *,
    sizes: Floats = (1.0,),
    ratios: Floats = (1.0,),
    clip: bool = False,
    steps: Floats = (-1.0, -1.0),
    offsets: Floats = (0.5, 0.5),
) -> Tensor:
    """Return (1, anchors, 4) corners. Each pixel has all sizes at `ratios[0]`, then `sizes[0]` at the other ratios."""
    require_rank(_PRIOR, data.shape, 4)
    _require_count(_PRIOR, 2, steps=steps, offsets=offsets)
    if not sizes or not ratios or min(ratios) <= 0:
        raise ArgumentError(f"{_PRIOR} needs sizes and positive ratios, but got {sizes} and {ratios}.")
    (height, width), dtype = data.shape[2:4], arithmetic_type(data.dtype)
    require_positive(_PRIOR, height=height, width=width)
    steps = steps if min(steps) > 0 else (1 / height, 1 / width)
    kinds = [*((size, ratios[0]) for size in sizes), *((sizes[0], ratio) for ratio in ratios[1:])]
    widths = (tensor([size * math.sqrt(ratio) for size, ratio in kinds], dtype=float64) * height / width).to(dtype)
    heights = tensor([size / math.sqrt(ratio) for size, ratio in kinds], dtype=dtype)
    y = (arange(height, dtype=dtype)[:, None, None] + offsets[0]) * steps[0]
    x = (arange(width, dtype=dtype)[:, None] + offsets[1]) * steps[1]
    corners = [side.expand(height, width, len(kinds)) for side in to_corners((x, y, widths, heights))]
    anchors = stack(corners, 3).reshape(1, -1, 4)
    return (anchors.clamp(0, 1) if clip else anchors).to(data.dtype)


def _detection_shapes(_: Any, probabilities: Shape) -> dict[str, Shape]:
    require_rank(_DETECTION, probabilities, 3, 3, "cls_prob")
    batch, _, anchors = probabilities
    return {"loc_pred": (batch, 4 * anchors), "anchor": (1, anchors, 4)}


def _decoded(offsets: Boxes, anchors: Boxes, variances: Floats) -> Boxes:
    x, y, width, height = to_centres(anchors)
    right, down, wider, taller = (offset * variance for offset, variance in zip(offsets, variances, strict=True))
    return to_corners((x + right * width, y + down * height, width * wider.exp(), height * taller.exp()))


# MXNet reads `background_id` and never uses it: class 0 is the background.
@operator(_DETECTION, shapes=_detection_shapes, hints=("background_id",))
def multibox_detection(
    cls_prob: Tensor,
    loc_pred: Tensor,
    anchor: Tensor,
    *,
    clip: bool = True,
    threshold: float = 0.01,
    nms_threshold: float = 0.5,
    force_suppress: bool = False,
    variances: Floats = _VARIANCES,
    nms_topk: int = -1,
) -> Tensor:
    """Return (batch, anchors, 6) rows of class, score and box. Suppression only sets a row's class to -1."""
    expected = _detection_shapes(None, cls_prob.shape)
    require_shapes(_DETECTION, loc_pred=(loc_pred, expected["loc_pred"]), anchor=(anchor, expected["anchor"]))
    _require_count(_DETECTION, 4, variances=variances)
    batch, classes, size = cls_prob.shape
    if classes < 2 or not size:
        raise ShapeError(f"{_DETECTION} needs anchors, and a class besides the background, but got {cls_prob.shape}.")
    scores, best = detached_float(cls_prob)[:, 1:].max(1)
    valid = scores >= threshold
    offsets = detached_float(loc_pred).reshape(batch, size, 4).unbind(2)
    corners = _decoded(offsets, detached_float(anchor).unbind(2), variances)
    columns = [best.to(scores.dtype), scores, *(side.clamp(0, 1) if clip else side for side in corners)]

    order, counts = stable_partition(valid), valid.sum(1)
    present = arange(size) < counts[:, None]
    survives = present
    if 0 < nms_threshold <= 1:
        kept = min(nms_topk, size) if nms_topk > 0 else size
        leading = where(valid, scores, -math.inf).topk(kept, 1).indices
        boxes = [gather_unchecked(side, leading) for side in columns[2:]]
        ids = None if force_suppress else gather_unchecked(best, leading)
        keep = suppress(boxes, ids, counts.clamp(max=kept), lambda overlap: overlap >= nms_threshold)
        order, survives = cat([leading, order[:, kept:]], 1), cat([keep, keep.new_zeros(batch, size - kept)], 1)
    ids, *others = (gather_unchecked(column, order) for column in columns)
    return stack([where(survives, ids, -1), *(where(present, column, -1) for column in others)], 2).to(cls_prob.dtype)


def _bipartite_match(overlaps: Tensor, is_object: Tensor) -> Tensor:
    """Return each anchor's label, or -1, by repeatedly pairing the free anchor and label that overlap most."""
    batch, labels, anchors = overlaps.shape

    def step(state: tuple[Tensor, Tensor], _: Tensor) -> tuple[tuple[Tensor, Tensor], None]:
        matches, free = state
        by_anchor = where(matches < 0, where(free[..., None], overlaps, -1).amax(1), -1)
        best, anchor = by_anchor.max(1, keepdim=True)
        label = where(free, gather_unchecked(overlaps, anchor[..., None], 2)[..., 0], -1).argmax(1, keepdim=True)
        found = best > _MIN_OVERLAP
        matches = where(found & (arange(anchors) == anchor), label, matches)
        return (matches, free & ~(found & (arange(labels) == label))), None

    unmatched = full((batch, anchors), -1, dtype=int64)
    (matches, _), _ = scan(step, (unmatched, is_object), is_object.t(), lengths=is_object.sum(1))
    return matches


def _hard_negatives(candidates: Tensor, logits: Tensor, wanted: Tensor) -> Tensor:
    """Return a mask of the `wanted` candidates in each sample that look least like background."""
    message = f"{_TARGET} has too few anchors below negative_mining_thresh for its negative_mining_ratio."
    require(candidates.sum(1) >= wanted, message)
    order = where(candidates, logits.softmax(1)[:, 0], math.inf).argsort(1)
    chosen = (arange(order.shape[1]) < wanted[:, None]).int()
    return chosen.new_zeros(order.shape).scatter_add(1, order, chosen) > 0


def _encoded(boxes: Boxes, anchors: Boxes, variances: Floats) -> Tensor:
    (x, y, width, height), (anchor_x, anchor_y, anchor_width, anchor_height) = to_centres(boxes), to_centres(anchors)
    shifts = (x - anchor_x) / anchor_width, (y - anchor_y) / anchor_height
    offsets = (*shifts, (width / anchor_width).log(), (height / anchor_height).log())
    return stack([offset / variance for offset, variance in zip(offsets, variances, strict=True)], 2)


# MXNet's CPU kernel reads `minimum_negative_samples` and never uses it.
@operator(_TARGET, outputs=("loc_target", "loc_mask", "cls_target"), hints=("minimum_negative_samples",))
def multibox_target(
    anchor: Tensor,
    label: Tensor,
    cls_pred: Tensor,
    *,
    overlap_threshold: float = 0.5,
    ignore_label: float = -1.0,
    negative_mining_ratio: float = -1.0,
    negative_mining_thresh: float = 0.5,
    variances: Floats = _VARIANCES,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return each anchor's offsets to its label, their mask, and its class, which is 0 for background.

    An anchor that is not trained on gets `ignore_label`. A sample's labels are rows of class and box, up to the first
    row whose class is -1.
    """
    require_rank(_TARGET, cls_pred.shape, 3, 3, "cls_pred")
    batch, _, size = cls_pred.shape
    require_shapes(_TARGET, anchor=(anchor, (1, size, 4)))
    if label.ndim != 3 or label.shape[0] != batch or not label.shape[1] or label.shape[2] < 5:
        raise ShapeError(f"{_TARGET} needs a label of shape ({batch}, objects, 5 or more), but got {label.shape}.")
    _require_count(_TARGET, 4, variances=variances)
    anchors, (classes, *boxes) = detached_float(anchor).unbind(2), detached_float(label)[..., :5].unbind(2)
    is_object = (classes == -1).cumsum(1) == 0
    overlaps = iou([side[..., None] for side in boxes], [side[:, None] for side in anchors])
    overlaps = where(is_object[..., None], overlaps, -1)

    matches, (best, closest) = _bipartite_match(overlaps, is_object), overlaps.max(1)
    if overlap_threshold > 0:
        matches = where((matches < 0) & (best > overlap_threshold), closest, matches)
    matched = matches >= 0
    background = ~matched & is_object[:, :1]
    if negative_mining_ratio > 0:
        require_positive(_TARGET, negative_mining_thresh=negative_mining_thresh)
        positives = matched.sum(1)
        wanted = (positives.float() * negative_mining_ratio).long().minimum(size - positives)
        background = _hard_negatives(background & (best < negative_mining_thresh), detached_float(cls_pred), wanted)

    mask = matched[..., None].expand(batch, size, 4)
    offsets = where(mask, _encoded([gather_unchecked(side, matches) for side in boxes], anchors, variances), 0)
    unmatched = where(background, 0.0, classes.new_full((), ignore_label))
    targets = where(matched, gather_unchecked(classes, matches) + 1, unmatched)
    return offsets.flatten(1).to(anchor.dtype), mask.to(anchor.dtype).flatten(1), targets.to(anchor.dtype)
