"""Operators that resize images."""

from collections.abc import Callable
from typing import Literal

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.mxnet.operators.checks import require_positive, require_rank, require_shapes
from gradkiln.frontends.mxnet.registry import Attributes, operator
from gradkiln.nn import functional as F
from gradkiln.sizes.scaling import scaled_in_float32
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.functions import cat
from gradkiln.tensors.tensor import Tensor

_BY_PARITY: dict[str, Callable[[int], int]] = {
    "to_even_down": lambda size: size - size % 2,
    "to_even_up": lambda size: size + size % 2,
    "to_odd_down": lambda size: size - 1 + size % 2,
    "to_odd_up": lambda size: size + 1 - size % 2,
}


def _upsampling_inputs(attributes: Attributes) -> list[str]:
    if attributes.sample_type == "bilinear":
        return ["data", "weight"]
    return [f"arg{number}" for number in range(attributes.num_args)]


def _filter_shape(data: Shape, scale: int) -> Shape:
    require_rank("UpSampling", data, 4, 4)
    side = 2 * scale - scale % 2
    return data[1], 1, side, side


def _upsampling_shapes(attributes: Attributes, data: Shape) -> dict[str, Shape]:
    return {"weight": _filter_shape(data, attributes.scale)} if attributes.sample_type == "bilinear" else {}


def _repeated_to(image: Tensor, height: int, width: int) -> Tensor:
    require_rank("UpSampling", image.shape, 4, 4)
    # The comparison below guards the factor.
    factor = traced_value(height) // max(traced_value(image.shape[2]), 1)
    if (image.shape[2] * factor, image.shape[3] * factor) != (height, width):
        raise ShapeError(f"UpSampling cannot bring {image.shape} to {height} x {width} by one whole factor.")
    return image.repeat_interleave(factor, 2).repeat_interleave(factor, 3)


@operator("UpSampling", inputs=_upsampling_inputs, shapes=_upsampling_shapes, weights=("weight",), hints=("workspace",))
def upsampling(
    *args: Tensor,
    scale: int,
    num_filter: int = 0,
    sample_type: Literal["nearest", "bilinear"],
    multi_input_mode: Literal["concat", "sum"] = "concat",
    num_args: int = 1,
) -> Tensor:
    """Enlarge images by `scale`. `nearest` brings all inputs to the first one's new size, and joins or adds them.

    `bilinear` is a transposed convolution of each channel, with whatever filter its weight holds.
    """
    require_positive("UpSampling", scale=scale, num_args=num_args)
    data = args[0]
    require_rank("UpSampling", data.shape, 4, 4)
    if sample_type == "bilinear":
        require_shapes("UpSampling", weight=(args[1], _filter_shape(data.shape, scale)))
        if num_filter not in (0, data.shape[1]):
            raise ShapeError(f"UpSampling has num_filter={num_filter}, but its data has {data.shape[1]} channels.")
        return F.conv_transpose2d(data, args[1], stride=scale, padding=scale // 2, groups=data.shape[1])
    first, *others = (_repeated_to(image, data.shape[2] * scale, data.shape[3] * scale) for image in args)
    if multi_input_mode == "concat" and others:
        return cat([first, *others], 1)
    if any(image.shape != first.shape for image in others):
        raise ShapeError(f"UpSampling can add only equal batch and channel sizes, not {[x.shape for x in args]}.")
    return sum(others, first)


@operator(
    "_contrib_BilinearResize2D", inputs=lambda attributes: ("data", "like") if attributes.mode == "like" else ("data",)
)
def bilinear_resize(
    data: Tensor,
    like: Tensor | None = None,
    *,
    height: int = 1,
    width: int = 1,
    scale_height: float | None = None,
    scale_width: float | None = None,
    mode: Literal["size", "odd_scale", "like", "to_even_down", "to_even_up", "to_odd_down", "to_odd_up"] = "size",
    align_corners: bool = True,
) -> Tensor:
    """Resize images. In mode `size`, a scale overrides a size. `odd_scale` maps an odd `n` to `(n-1) * scale + 1`."""
    name, olds = "_contrib_BilinearResize2D", data.shape[2:]
    require_rank(name, data.shape, 4, 4)
    if mode == "size":
        sides = zip(olds, (height, width), (scale_height, scale_width), strict=True)
        sizes = [new if scale is None else scaled_in_float32(old, scale) for old, new, scale in sides]
    elif mode == "odd_scale":
        if scale_height is None or scale_width is None:
            raise ArgumentError(f'{name} needs scale_height and scale_width in the mode "odd_scale".')
        scales = zip(olds, (scale_height, scale_width), strict=True)
        sizes = [scaled_in_float32(old - old % 2, scale) + old % 2 for old, scale in scales]
    elif mode == "like":
        if like is None:
            raise ArgumentError(f'{name} needs a second input in the mode "like".')
        require_rank(name, like.shape, 4, 4, "second input")
        sizes = list(like.shape[2:])
    else:
        sizes = list(map(_BY_PARITY[mode], olds))
    return F.interpolate(data, sizes, mode="bilinear", align_corners=align_corners)
