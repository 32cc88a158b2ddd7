"""Convolutions (plain, transposed and deformable), and Col2Im, which adds overlapping blocks into an image."""

from functools import partial

from gradkiln._dtypes import Shape
from gradkiln._errors import ShapeError
from gradkiln.frontends.onnx.operators.window import auto_pad, explicit_pads, per_axis, spatial_rank, windows_of
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.graph.node import Node
from gradkiln.nn import functional as F
from gradkiln.nn.functional.arguments import per_channel
from gradkiln.nn.functional.blocks import add_blocks
from gradkiln.ops import elementwise as ew
from gradkiln.ops.convolution import ConvolutionPass, check_operands
from gradkiln.ops.window import Window, require_geometry, span_of
from gradkiln.tensors.tensor import Tensor, apply


def _kernel_shape(call: OpCall, x: Tensor, weight: Tensor) -> Shape:
    spatial_rank(call, x)
    if weight.ndim != x.ndim:
        raise ShapeError(f"{call.op_type} needs a weight with the rank of its input {x.shape}, but got {weight.shape}.")
    if (written := call.get("kernel_shape")) and tuple(written) != weight.shape[2:]:
        raise ShapeError(f"{call.op_type} has the kernel_shape {written}, but a weight of shape {weight.shape}.")
    return weight.shape[2:]


def _convolve(call: OpCall, windows: tuple[Window, ...], x: Node, weight: Node, bias: Node | None) -> Node:
    groups, transposed = call["group"], call.op_type == "ConvTranspose"
    check_operands(call.op_type, x, weight, groups, transposed=transposed)
    if transposed:
        y = ConvolutionPass(windows, groups, x.shape[0], weight.shape[1] * groups, x.shape[1]).data_gradient(x, weight)
    else:
        y = ConvolutionPass(windows, groups, x.shape[0], x.shape[1], weight.shape[0]).forward(x, weight)
    return y if bias is None else ew.add(y, per_channel(call.op_type, "bias", bias, y))


@operator("Conv", "ConvTranspose")
def conv(call: OpCall, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    make_windows = _transposed_windows if call.op_type == "ConvTranspose" else windows_of
    windows = make_windows(call, x.shape[2:], _kernel_shape(call, x, weight))
    return apply(partial(_convolve, call, windows), x, weight, bias)


def _transposed_windows(call: OpCall, lengths: Shape, kernel: Shape) -> tuple[Window, ...]:
    """Return the windows of the forward convolution that maps the result back to `lengths`."""
    axes, policy, windows = len(lengths), auto_pad(call), []
    strides, dilations = per_axis(call, "strides", axes), per_axis(call, "dilations", axes)
    extras, pads = per_axis(call, "output_padding", axes, 0), explicit_pads(call, axes)
    # Some files include the batch and channel sizes in `output_shape`.
    requested = tuple(call.get("output_shape") or ())
    if len(requested) not in (0, axes, axes + 2):
        raise ShapeError(f"ConvTranspose needs an output_shape of {axes} sizes, but has {requested}.")
    for axis, (length, taps, stride, dilation) in enumerate(zip(lengths, kernel, strides, dilations, strict=True)):
        require_geometry(call.op_type, taps, stride, dilation, pads[axis])
        full = (length - 1) * stride + span_of(taps, dilation) + extras[axis]
        before, size = pads[axis][0], full - sum(pads[axis])
        if requested or policy.startswith("SAME"):
            size = requested[axis - axes] if requested else min(length * stride, full)
            padding = max(full - size, 0)
            before = padding // 2 if policy == "SAME_UPPER" else padding - padding // 2
        if length < 1 or size < 1 or extras[axis] < 0:
            raise ShapeError(f"ConvTranspose cannot resize an axis of length {length} to {size}.")
        windows.append(Window(size, taps, stride, dilation, before, length))
    return tuple(windows)


@operator("DeformConv")
def deform_conv(
    call: OpCall, x: Tensor, weight: Tensor, offset: Tensor, bias: Tensor | None = None, mask: Tensor | None = None
) -> Tensor:
    kernel = _kernel_shape(call, x, weight)
    if len(kernel) != 2:
        raise call.unsupported(f"{len(kernel)} spatial axes")
    if x.shape[1] != weight.shape[1] * call["group"]:
        raise ShapeError(f"DeformConv in {call['group']} groups cannot apply a weight {weight.shape} to {x.shape}.")
    if offset.shape[1:2] != (channels := 2 * call["offset_group"] * kernel[0] * kernel[1],):
        raise ShapeError(f"DeformConv needs offsets with {channels} channels, but their shape is {offset.shape}.")
    strides, dilations = per_axis(call, "strides", 2), per_axis(call, "dilations", 2)
    return F.deform_conv2d(x, offset, weight, bias, strides, explicit_pads(call, 2), dilations, mask)


@operator("Col2Im")
def col2im(call: OpCall, x: Tensor, image_shape: Tensor, block_shape: Tensor) -> Tensor:
    sizes, block = call.integers(image_shape), call.integers(block_shape)
    if not sizes or len(sizes) != len(block):
        raise ShapeError(f"Col2Im needs a block size for each image size, but got {block} for {sizes}.")
    return add_blocks("Col2Im", x, windows_of(call, sizes, block))
