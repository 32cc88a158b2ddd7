"""Convolution and its transpose, over one to three axes."""

from functools import partial

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.mxnet.operators.checks import (
    Layout,
    is_channels_last,
    per_axis,
    require_positive,
    require_rank,
    require_shapes,
    with_bias,
)
from gradkiln.frontends.mxnet.registry import Attributes, Ints, operator
from gradkiln.nn.functional.convolution import convolve
from gradkiln.ops.window import span_of
from gradkiln.tensors.tensor import Tensor

_SHARED_FIELDS = {
    "inputs": with_bias("data", "weight"),
    "weights": ("weight", "bias"),
    "hints": ("workspace", "cudnn_tune", "cudnn_off"),
}


def weight_shape(name: str, data: Shape, kernel: Ints, filters: int, groups: int, layout: str | None) -> Shape:
    """Check the attributes against the data, and return the weight's shape, which follows the data's layout."""
    if not 1 <= len(kernel) <= 3 or min(kernel) < 1:
        raise ArgumentError(f"{name} needs a kernel of one to three positive sizes, but got {kernel}.")
    require_positive(name, num_filter=filters, num_group=groups)
    require_rank(f"{name} with kernel={kernel}", data, len(kernel) + 2, len(kernel) + 2)
    last = is_channels_last(name, layout, data)
    channels = data[-1 if last else 1]
    if channels % groups or filters % groups:
        raise ShapeError(f"{name} cannot split {channels} channels and {filters} filters into {groups} groups.")
    first, second = (channels, filters) if name == "Deconvolution" else (filters, channels)
    return (first, *kernel, second // groups) if last else (first, second // groups, *kernel)


def _shapes(name: str, attributes: Attributes, data: Shape) -> dict[str, Shape]:
    filters = attributes.num_filter
    weight = weight_shape(name, data, attributes.kernel, filters, attributes.num_group, attributes.layout)
    return {"weight": weight} if attributes.no_bias else {"weight": weight, "bias": (filters,)}


def geometry(name: str, kernel: Ints, stride: Ints, pad: Ints, dilate: Ints) -> tuple[Ints, Ints, Ints]:
    """Return the stride, padding and dilation, with their defaults filled in."""
    return (
        per_axis(name, "stride", stride, kernel, 1),
        per_axis(name, "pad", pad, kernel, 0),
        per_axis(name, "dilate", dilate, kernel, 1),
    )


@operator("Convolution", "Convolution_v1", shapes=partial(_shapes, "Convolution"), **_SHARED_FIELDS)
def convolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: Ints,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    num_filter: int,
    num_group: int = 1,
    no_bias: bool = False,
    layout: Layout | None = None,
) -> Tensor:
    """Cross-correlate with a weight of shape (filters, channels / groups, *kernel), or its channels-last form."""
    name = "Convolution"
    expected = weight_shape(name, data.shape, kernel, num_filter, num_group, layout)
    require_shapes(name, weight=(weight, expected), bias=(bias, (num_filter,)))
    if last := is_channels_last(name, layout, data.shape):
        data, weight = data.movedim(-1, 1), weight.movedim(-1, 1)
    stride, pad, dilate = geometry(name, kernel, stride, pad, dilate)
    result = convolve(len(kernel), data, weight, None if no_bias else bias, stride, pad, dilate, num_group)
    return result.movedim(1, -1) if last else result


def _pad_and_adj_for(target: Ints, sizes: Shape, kernel: Ints, stride: Ints, dilate: Ints) -> tuple[Ints, Ints]:
    """Return the `pad` and `adj` that give an output of the sizes `target`."""
    axes = zip(sizes, kernel, stride, dilate, strict=True)
    full = tuple((size - 1) * step + span_of(taps, gap) for size, taps, step, gap in axes)
    excess = [size - wanted for size, wanted in zip(full, target, strict=True)]
    if any(each < 0 for each in excess):
        raise ShapeError(f"Deconvolution has target_shape={target}, but can give at most {full}.")
    return tuple((each + 1) // 2 for each in excess), tuple(each % 2 for each in excess)


@operator("Deconvolution", shapes=partial(_shapes, "Deconvolution"), **_SHARED_FIELDS)
def deconvolution(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    kernel: Ints,
    stride: Ints = (),
    dilate: Ints = (),
    pad: Ints = (),
    adj: Ints = (),
    target_shape: Ints = (),
    num_filter: int,
    num_group: int = 1,
    no_bias: bool = True,
    layout: Layout | None = None,
) -> Tensor:
    """Apply the transpose of `Convolution`. A `target_shape` that is not all zeros replaces `pad` and `adj`."""
    name = "Deconvolution"
    expected = weight_shape(name, data.shape, kernel, num_filter, num_group, layout)
    require_shapes(name, weight=(weight, expected), bias=(bias, (num_filter,)))
    if last := is_channels_last(name, layout, data.shape):
        data, weight = data.movedim(-1, 1), weight.movedim(-1, 1)
    stride, pad, dilate = geometry(name, kernel, stride, pad, dilate)
    adj = per_axis(name, "adj", adj, kernel, 0)
    if any(target_shape):
        target = per_axis(name, "target_shape", target_shape, kernel, 0)
        pad, adj = _pad_and_adj_for(target, data.shape[2:], kernel, stride, dilate)
    result = convolve(len(kernel), data, weight, None if no_bias else bias, stride, pad, dilate, num_group, adj)
    return result.movedim(1, -1) if last else result
