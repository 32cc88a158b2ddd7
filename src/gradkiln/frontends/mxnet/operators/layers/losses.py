"""MXNet's loss heads, which output a prediction but backpropagate a loss's gradient, and the ordinary CTC loss.

A head that is given no label is differentiated like any other operator.
"""

import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

from gradkiln._dtypes import Shape, arithmetic_type
from gradkiln._errors import ArgumentError, RangeError, ShapeError, user_place
from gradkiln.autograd import Function
from gradkiln.frontends.mxnet.operators.checks import require_rank, require_shapes
from gradkiln.frontends.mxnet.registry import Attributes, operator
from gradkiln.graph.node import Node
from gradkiln.nn import functional as F
from gradkiln.ops.indexing import out_of_range
from gradkiln.tensors.context import active
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import where
from gradkiln.tensors.tensor import Tensor, apply

_Normalization: TypeAlias = Literal["null", "batch", "valid"]


class _LossHead(Function):
    """Outputs `predict(data)`, and backpropagates `gradient(prediction, label)`, times `grad_output` if `weighted`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        data, label, predict, ctx.gradient, ctx.weighted = args
        prediction = predict(data)
        ctx.save_for_backward(prediction, label)
        return prediction

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        prediction, label = ctx.saved_tensors
        gradient = ctx.gradient(prediction.to(arithmetic_type(prediction.dtype)), label)
        return gradient * grad_outputs[0] if ctx.weighted else gradient, None, None, None, None


def _class_shape(data: Shape, multi_output: bool, preserve_shape: bool) -> Shape:
    """Return the data's shape as (rows, classes), or with `multi_output` as (batch, classes, positions)."""
    require_rank("SoftmaxOutput", data, 2 if multi_output else 1)
    if multi_output:
        return data[0], data[1], math.prod(data[2:])
    return (math.prod(data[:-1]), data[-1]) if preserve_shape else (data[0], math.prod(data[1:]))


def _class_label_shape(attributes: Attributes, data: Shape) -> dict[str, Shape]:
    if attributes.multi_output:
        batch, _, positions = _class_shape(data, True, False)
        return {"label": (batch, positions)}
    return {"label": data[:-1] or data}


def _require_classes(labels: Tensor, classes: int) -> None:
    """Add a run-time check that raises, before any state is written, if a label is not a valid class."""
    place = user_place()

    def label_error(label: int) -> Exception:
        return RangeError(f"SoftmaxOutput got the label {label}, but its classes are 0 to {classes - 1}.", place)

    def check(labels: Node) -> Node:
        if labels.size:
            active().checks.append(out_of_range(labels, 0, classes, label_error))
        return labels

    apply(check, labels)


@operator("SoftmaxOutput", "Softmax", shapes=_class_label_shape, label="label")
def softmax_output(
    data: Tensor,
    label: Tensor | None,
    *,
    grad_scale: float = 1.0,
    ignore_label: float = -1.0,
    multi_output: bool = False,
    use_ignore: bool = False,
    preserve_shape: bool = False,
    normalization: _Normalization = "null",
    out_grad: bool = False,
    smooth_alpha: float = 0.0,
) -> Tensor:
    """Return the softmax, with the gradient of its cross-entropy. A label shaped like the data holds probabilities.

    A label that is neither a class nor `ignore_label` is an error when the gradient is taken. As in MXNet,
    `smooth_alpha` does not apply to probabilities or with `multi_output`.
    """
    if not 0 <= smooth_alpha <= 1:
        raise ArgumentError(f"SoftmaxOutput needs a smooth_alpha between 0 and 1, but got {smooth_alpha}.")
    shape = rows, classes, *positions = _class_shape(data.shape, multi_output, preserve_shape)

    def predict(data: Tensor) -> Tensor:
        return data.softmax(1) if multi_output else data.reshape(shape).softmax(1).reshape(data.shape)

    def gradient(prediction: Tensor, label: Tensor) -> Tensor:
        if label.ndim == prediction.ndim and label.shape == prediction.shape:
            return (prediction - label) * grad_scale
        if label.numel() != rows * math.prod(positions):
            raise ShapeError(
                f"SoftmaxOutput reads its data {data.shape} as {rows * math.prod(positions)} choices among {classes} "
                f"classes, but the label has shape {label.shape}. See multi_output and preserve_shape."
            )
        labels = label.long().reshape(rows, 1, *positions)
        ignored = labels == int(ignore_label)
        _require_classes(where(ignored, 0, labels), classes)
        smoothing = 0 if multi_output else smooth_alpha
        chosen, p = labels == arange(classes).reshape(classes, *[1] * len(positions)), prediction.reshape(shape)
        errors = where(chosen, p - (1 - smoothing), p - smoothing / max(classes - 1, 1))
        errors = where(ignored, 0, errors) if use_ignore else errors
        if normalization == "valid":
            return (errors * (grad_scale / (~ignored).sum().clamp(min=1).to(p.dtype))).reshape(data.shape)
        count = (rows if normalization == "batch" else 1) * math.prod(positions)
        return (errors * (grad_scale / max(count, 1))).reshape(data.shape)

    return predict(data) if label is None else _LossHead.apply(data, label, predict, gradient, out_grad)


def _target_shape(_: Attributes, data: Shape) -> dict[str, Shape]:
    return {"label": data[:1] if len(data) == 2 and data[1] == 1 else data}


def _register_regression(name: str, predict: Callable[[Tensor], Tensor], of_error: Callable[[Tensor], Tensor]) -> None:
    @operator(name, shapes=_target_shape, label="label")
    def regression_output(data: Tensor, label: Tensor | None, *, grad_scale: float = 1.0) -> Tensor:
        """Return the prediction. Its gradient is divided by the outputs per sample, and not by the batch size."""
        if label is None:
            return predict(data)
        if label.shape[:1] != data.shape[:1] or label.numel() != data.numel():
            raise ShapeError(f"{name} has data of shape {data.shape}, but a label of shape {label.shape}.")
        scale = grad_scale / max(math.prod(data.shape[1:]), 1)
        return _LossHead.apply(data, label, predict, lambda y, t: of_error(y - t.reshape(y.shape)) * scale, False)


_register_regression("LinearRegressionOutput", Tensor.clone, Tensor.clone)
_register_regression("LogisticRegressionOutput", Tensor.sigmoid, Tensor.clone)
_register_regression("MAERegressionOutput", Tensor.clone, Tensor.sign)


@operator("MakeLoss", same_shape=True)
def scaled_loss(
    data: Tensor, *, grad_scale: float = 1.0, valid_thresh: float = 0.0, normalization: _Normalization = "null"
) -> Tensor:
    """Return `data`. Its gradient is `grad_scale`, divided by the count that `normalization` chooses.

    `valid` counts the elements above `valid_thresh`. As in MXNet, `batch` is the product of all axes but the last.
    """

    def gradient(loss: Tensor, _: None) -> Tensor:
        if normalization == "valid":
            return (grad_scale / (loss > valid_thresh).sum().clamp(min=1).to(loss.dtype)).expand(loss.shape)
        count = math.prod(loss.shape[:-1]) if normalization == "batch" else 1
        return loss.new_full(loss.shape, grad_scale / max(count, 1))

    return _LossHead.apply(data, None, Tensor.clone, gradient, False)


@operator("make_loss", same_shape=True)
def make_loss(data: Tensor) -> Tensor:
    """Return `data`, with a gradient of ones."""
    return scaled_loss(data)


def _length_inputs(use_data_lengths: bool, use_label_lengths: bool) -> tuple[str, ...]:
    return ("data_lengths",) * use_data_lengths + ("label_lengths",) * use_label_lengths


def _ctc_shapes(attributes: Attributes, data: Shape) -> dict[str, Shape]:
    require_rank("CTCLoss", data, 3, 3)
    lengths = _length_inputs(attributes.use_data_lengths, attributes.use_label_lengths)
    return {"label": (data[1], 0), **dict.fromkeys(lengths, (data[1],))}


@operator(
    "CTCLoss",
    "ctc_loss",
    "_contrib_CTCLoss",
    "_contrib_ctc_loss",
    inputs=lambda given: ("data", "label", *_length_inputs(given.use_data_lengths, given.use_label_lengths)),
    outputs=("output0",),  # MXNet numbers this output, because the operator has a hidden second one
    shapes=_ctc_shapes,
)
def ctc_loss(
    data: Tensor,
    label: Tensor,
    *lengths: Tensor,
    use_data_lengths: bool = False,
    use_label_lengths: bool = False,
    blank_label: Literal["first", "last"] = "first",
) -> Tensor:
    """Return the negative log-probability of each label (batch, length) under the logits (steps, batch, classes).

    If its length is not given, a label ends at its first 0, or at its first -1 when the blank is last. A label that
    cannot be aligned with its steps has a loss of 0.
    """
    require_rank("CTCLoss", data.shape, 3, 3)
    require_rank("CTCLoss", label.shape, 2, 2, "label")
    (steps, batch, classes), labels = data.shape, label.long()
    given = dict(zip(_length_inputs(use_data_lengths, use_label_lengths), lengths, strict=True))
    require_shapes("CTCLoss", **{what: (tensor, (batch,)) for what, tensor in given.items()})
    blank, padding = (0, 0) if blank_label == "first" else (classes - 1, -1)
    durations = given["data_lengths"].long() if use_data_lengths else labels.new_full((batch,), steps)
    counts = given["label_lengths"].long() if use_label_lengths else ((labels == padding).cumsum(1) == 0).sum(1)
    scores = data.to(arithmetic_type(data.dtype)).log_softmax(2)
    return F.ctc_loss(scores, labels, durations, counts, blank, "none", zero_infinity=True).to(data.dtype)
