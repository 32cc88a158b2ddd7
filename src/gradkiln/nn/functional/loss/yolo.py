"""The loss of a YOLOv2 detector. Every node here is (batch, anchors, fields, height, width), or broadcasts to that."""

from functools import partial
from typing import NamedTuple

import numpy as np

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.nn.functional.arguments import require_fraction
from gradkiln.nn.functional.loss.binary import sigmoid_cross_entropy
from gradkiln.nn.functional.loss.common import checked_target, reduce_loss
from gradkiln.nn.functional.loss.distance import huber
from gradkiln.ops import elementwise as ew
from gradkiln.ops.normalization import softmax
from gradkiln.ops.reduction import reduce
from gradkiln.ops.transcendental import softplus
from gradkiln.ops.views import detach, reshape, take_range
from gradkiln.sizes.ranges import between
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

_FIELD_AXIS = 2
_BOX_FIELDS = 5  # x, y, width, height and confidence, which come before the classes
# This bound keeps a predicted box's area finite in float32. A box so large has a negligible IoU with any label.
_MAX_LOG_SIZE = 30
# This keeps the logarithm of a label's size finite in cells without a box, where that size is 0.
_SIZE_EPS = 1e-5


class _Boxes(NamedTuple):
    centre: Node
    size: Node
    confidence: Node
    classes: Node


def _fields(x: Node, start: int, stop: int) -> Node:
    return take_range(x, _FIELD_AXIS, between(start, stop))


def _split(x: Node, anchors: int) -> _Boxes:
    batch, channels, height, width = x.shape
    x = reshape(x, (batch, anchors, channels // anchors, height, width))
    return _Boxes(_fields(x, 0, 2), _fields(x, 2, 4), _fields(x, 4, 5), _fields(x, _BOX_FIELDS, x.shape[_FIELD_AXIS]))


def _sum_fields(x: Node) -> Node:
    return reduce("sum", x, [_FIELD_AXIS])


def _area(size: Node) -> Node:
    return ew.mul(_fields(size, 0, 1), _fields(size, 1, 2))


def _iou(size: Node, other: Node, offset: Node | None = None) -> Node:
    """Return the intersection over union of two boxes whose centres are `offset` apart."""
    overlap = ew.minimum(size, other)
    if offset is not None:
        overlap = ew.relu(ew.minimum(overlap, ew.sub(ew.mul(ew.add(size, other), 0.5), ew.absolute(offset))))
    shared = _area(overlap)
    return ew.where(ew.equal(shared, 0), 0, ew.div(shared, ew.sub(ew.add(_area(size), _area(other)), shared)))


def _assign_anchors(
    anchors: Node, label: _Boxes, min_iou_object: ew.Operand, max_iou_no_object: ew.Operand
) -> tuple[Node, Node]:
    """Return two masks: the anchors that must predict the cell's object, and those that must predict no object."""
    present = ew.equal(label.confidence, 1)
    iou = ew.where(ew.equal(label.confidence, 0), 0, _iou(anchors, label.size))
    best = ew.equal(iou, reduce("max", iou, [1]))
    responsible = ew.bitwise_and(present, ew.bitwise_or(best, ew.less(min_iou_object, iou)))
    return responsible, ew.bitwise_and(ew.bitwise_not(responsible), ew.less(iou, max_iou_no_object))


def require_anchors(anchors: TensorLike) -> None:
    """Check the anchors' shape and sizes. A tensor's values are not checked, since it may be traced."""
    sizes = anchors if isinstance(anchors, Tensor) else np.asarray(anchors)
    if len(sizes.shape) != 2 or sizes.shape[1] != 2 or not sizes.shape[0]:
        raise ShapeError(f"anchors must be one or more (width, height) pairs, but have the shape {sizes.shape}.")
    if isinstance(sizes, np.ndarray) and not (sizes > 0).all():
        raise ArgumentError(f"anchors must have positive sizes, but are {sizes.tolist()}.")


def _loss(
    x: Node,
    target: Node,
    anchors: Node,
    scale_xy: ew.Operand,
    scale_wh: ew.Operand,
    scale_object: ew.Operand,
    scale_no_object: ew.Operand,
    scale_class: ew.Operand,
    min_iou_object: ew.Operand,
    max_iou_no_object: ew.Operand,
    loss_weight: ew.Operand | None,
    *,
    rescore: bool,
    reduction: str,
) -> Node:
    count = anchors.shape[0]
    if len(x.shape) != 4 or x.shape[1] % count or x.shape[1] < count * _BOX_FIELDS:
        raise ShapeError(f"yolo_loss expects (batch, {count} anchors * (5 + classes), height, width), not {x.shape}.")
    raw, label = _split(x, count), _split(checked_target("yolo_loss", x, target), count)
    anchors = reshape(ew.cast(anchors, x.dtype), (1, count, 2, 1, 1))
    responsible, background = _assign_anchors(anchors, label, min_iou_object, max_iou_no_object)

    offset = ew.sub(ew.sigmoid(raw.centre), label.centre)
    size = ew.mul(anchors, ew.exp(ew.clamp(raw.size, None, _MAX_LOG_SIZE)))
    confidence = detach(_iou(size, label.size, offset)) if rescore else ew.cast(responsible, x.dtype)
    size_error = ew.sub(raw.size, ew.log(ew.add(ew.div(label.size, anchors), _SIZE_EPS)))
    object_loss = ew.add(
        _sum_fields(ew.add(ew.mul(ew.mul(offset, offset), scale_xy), ew.mul(huber(size_error, 1), scale_wh))),
        ew.mul(sigmoid_cross_entropy(raw.confidence, confidence), scale_object),
    )
    if raw.classes.shape[_FIELD_AXIS]:
        likelihood = _sum_fields(ew.mul(softmax(raw.classes, _FIELD_AXIS, logarithm=True), label.classes))
        object_loss = ew.sub(object_loss, ew.mul(likelihood, scale_class))
    background_loss = ew.where(background, ew.mul(softplus(raw.confidence), scale_no_object), 0)
    losses = ew.where(responsible, object_loss, background_loss)
    losses = reshape(losses, (x.shape[0], count, *x.shape[2:]))
    return reduce_loss("yolo_loss", losses, reduction, loss_weight, x.shape[0])


def yolo_loss(
    input: TensorLike,
    target: TensorLike,
    anchors: TensorLike,
    *,
    rescore: bool = True,
    scale_xy: float = 10.0,
    scale_wh: float = 10.0,
    scale_object: float = 100.0,
    scale_no_object: float = 5.0,
    scale_class: float = 2.0,
    min_iou_object: float = 0.7,
    max_iou_no_object: float = 0.3,
    reduction: str = "mean",
    loss_weight: TensorLike | None = None,
) -> Tensor:
    """Return the YOLOv2 loss of raw outputs (batch, anchors * (5 + classes), height, width). Sizes are in grid cells.

    Each anchor's channels are x, y, width, height, confidence and the classes. In the target, the cell that holds a
    box's centre carries, for every anchor: that centre's offset in the cell, the size in cells, 1, and the one-hot
    class. Other cells are zero. Unreduced losses are (batch, anchors, height, width); a mean divides by the batch.
    docs/layers.md gives the formula, with the meaning of each option.
    """
    require_anchors(anchors)
    require_fraction("min_iou_object", min_iou_object)
    require_fraction("max_iou_no_object", max_iou_no_object)
    scales = scale_xy, scale_wh, scale_object, scale_no_object, scale_class
    thresholds = min_iou_object, max_iou_no_object
    loss = partial(_loss, rescore=rescore, reduction=reduction)
    return apply(loss, as_tensor(input), as_tensor(target), anchors, *scales, *thresholds, loss_weight)
