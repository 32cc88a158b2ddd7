"""Operators that rearrange, repeat or concatenate elements."""

import math

from gradkiln._errors import RangeError, ShapeError
from gradkiln.frontends.onnx.operators.operands import axis_within, distinct_axes, enum_attribute, integer_list
from gradkiln.frontends.onnx.registry import OpCall, operator
from gradkiln.ops.promotion import common_shape
from gradkiln.tensors.functions import cat
from gradkiln.tensors.tensor import Tensor


@operator("Reshape")
def reshape(call: OpCall, x: Tensor, shape: Tensor) -> Tensor:
    sizes = call.integers(shape)
    if not call.get("allowzero"):
        if 0 in sizes[x.ndim :]:
            raise ShapeError(f"Reshape to {sizes} has a 0, which copies an axis, beyond the rank of {x.shape}.")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    return x.view(sizes)


@operator("Flatten")
def flatten(call: OpCall, x: Tensor) -> Tensor:
    axis = call["axis"]
    if abs(axis) > x.ndim:
        raise RangeError(f"Flatten has the axis {axis}, which is out of range for {x.ndim} dimensions.")
    return x.view(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze")
def squeeze(call: OpCall, x: Tensor, axes: Tensor | None = None) -> Tensor:
    named = integer_list(call, "axes", axes)
    if named is None:
        return x.squeeze()
    dropped = distinct_axes(call, named, x.ndim)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise ShapeError(f"Squeeze can drop only axes of length 1, but got the axes {named} of {x.shape}.")
    return x.view([size for axis, size in enumerate(x.shape) if axis not in dropped])


@operator("Unsqueeze")
def unsqueeze(call: OpCall, x: Tensor, axes: Tensor | None = None) -> Tensor:
    named, sizes = integer_list(call, "axes", axes) or [], list(x.shape)
    for axis in sorted(distinct_axes(call, named, x.ndim + len(named))):
        sizes.insert(axis, 1)
    return x.view(sizes)


@operator("Transpose")
def transpose(call: OpCall, x: Tensor) -> Tensor:
    return x.T if call.get("perm") is None else x.permute(call["perm"])


@operator("Expand")
def expand(call: OpCall, x: Tensor, shape: Tensor) -> Tensor:
    return x.expand(common_shape("Expand", [x.shape, tuple(call.integers(shape))]))


@operator("Tile")
def tile(call: OpCall, x: Tensor, repeats: Tensor) -> Tensor:
    counts = call.integers(repeats)
    if len(counts) != x.ndim or any(count < 0 for count in counts):
        raise ShapeError(f"Tile needs a count >= 0 for each dimension of {x.shape}, but got {counts}.")
    return x.repeat(counts)


@operator("Concat")
def concat(call: OpCall, *parts: Tensor) -> Tensor:
    # Empty parts are dropped, because PyTorch lets them have any shape and exporters keep that.
    filled = [part for part in parts if part.numel()] or parts
    return cat(filled, axis_within(call, call["axis"], filled[0].ndim))


def _image_and_block(call: OpCall, x: Tensor) -> tuple[int, ...]:
    if x.ndim != 4 or call["blocksize"] < 1:
        raise ShapeError(f"{call.op_type} needs 4 axes and a blocksize >= 1, not {x.shape} and {call['blocksize']}.")
    return (*x.shape, call["blocksize"])


@operator("DepthToSpace")
def depth_to_space(call: OpCall, x: Tensor) -> Tensor:
    batch, channels, height, width, block = _image_and_block(call, x)
    depth, rest = divmod(channels, block * block)
    if rest:
        raise ShapeError(f"DepthToSpace cannot divide {channels} channels into blocks of {block} x {block}.")
    if enum_attribute(call, "mode", ["DCR", "CRD"]) == "DCR":
        blocks = x.view(batch, block, block, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.view(batch, depth, block, block, height, width).permute(0, 1, 4, 2, 5, 3)
    return blocks.view(batch, depth, height * block, width * block)


@operator("SpaceToDepth")
def space_to_depth(call: OpCall, x: Tensor) -> Tensor:
    batch, channels, height, width, block = _image_and_block(call, x)
    if height % block or width % block:
        raise ShapeError(f"SpaceToDepth cannot cut {height} x {width} into blocks of {block} x {block}.")
    blocks = x.view(batch, channels, height // block, block, width // block, block)
    order = (0, 3, 5, 1, 2, 4) if enum_attribute(call, "mode", ["DCR", "CRD"]) == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.permute(order).view(batch, channels * block * block, height // block, width // block)
