"""Deformable convolution and its two gradients. Each tap samples the image bilinearly at an offset of its own."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from gradkiln._dtypes import Array, Shape
from gradkiln._errors import ShapeError
from gradkiln.graph.graph import input_node
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, Order
from gradkiln.ops.concatenation import concatenate
from gradkiln.ops.constants import fill
from gradkiln.ops.convolution import check_operands, filter_geometry
from gradkiln.ops.matmul import Contraction, matmul, require_same_float
from gradkiln.ops.sampling import Samples
from gradkiln.ops.views import permute, reshape, swap_axes, unflatten
from gradkiln.ops.window import Padding, Window, channels_last, outputs_last, slide


@dataclass(frozen=True)
class DeformablePass(Contraction):
    """The operands are x, offset and mask, then the weight (forward), dy (weight gradient) or both (data gradient)."""

    windows: tuple[Window, ...]
    groups: int

    def plain(self, operands: Sequence[Node]) -> Node:
        """Return the same result in basic operators, by way of the im2col matrix of all samples."""
        return self.from_columns(self.rows_by_group(self.samples(operands).values()), operands)

    def from_columns(self, columns: Node, operands: Sequence[Node]) -> Node:
        raise AssertionError(f"{self.name} is not a product of the im2col matrix")

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        leaves = [input_node(array.shape, array.dtype) for array in arrays]
        return evaluate([self.plain(leaves)], dict(zip(leaves, arrays, strict=True)))[0]

    def flops(self, node: Node) -> int:
        weight = node if isinstance(self, DeformableWeightGradient) else node.inputs[3]
        return 2 * weight.size * node.inputs[0].shape[0] * math.prod(window.outputs for window in self.windows)

    def samples(self, operands: Sequence[Node]) -> Samples:
        return Samples(self.windows, *operands[:3])

    def forward(self, x: Node, offset: Node, mask: Node, weight: Node) -> Node:
        shape = (x.shape[0], weight.shape[0], *offset.shape[2:])
        return Node(DeformableConvolution(self.windows, self.groups), [x, offset, mask, weight], shape, x.dtype)

    def weight_gradient(self, x: Node, offset: Node, mask: Node, dy: Node) -> Node:
        shape = (dy.shape[1], x.shape[1] // self.groups, *(window.kernel for window in self.windows))
        return Node(DeformableWeightGradient(self.windows, self.groups), [x, offset, mask, dy], shape, x.dtype)

    def data_gradient(self, x: Node, offset: Node, mask: Node, weight: Node, dy: Node) -> Node:
        """Return the gradients of x, offset and mask, flattened and concatenated."""
        operands, size = [x, offset, mask, weight, dy], x.size + offset.size + mask.size
        return Node(DeformableDataGradient(self.windows, self.groups), operands, (size,), x.dtype)

    def weight_matrices(self, weight: Node) -> Node:
        """Return the weight as (groups, taps * channels of a group, outputs of a group)."""
        outputs, channels, height, width = weight.shape
        by_group = reshape(weight, (self.groups, outputs // self.groups, channels, height * width))
        return reshape(permute(by_group, (0, 3, 2, 1)), (self.groups, height * width * channels, by_group.shape[1]))

    def rows_by_group(self, rows: Node) -> Node:
        """Rearrange (batch, height, width, taps, channels) as (groups, positions, taps * channels of a group)."""
        *positions, taps, channels = rows.shape
        split = reshape(rows, (math.prod(positions), taps, self.groups, channels // self.groups))
        return reshape(permute(split, (2, 0, 1, 3)), (self.groups, split.shape[0], taps * split.shape[3]))

    def upstream_by_group(self, dy: Node) -> Node:
        """Return the result's gradient as (groups, positions, outputs of a group)."""
        rows = permute(dy, channels_last(4))
        return self.rows_by_group(reshape(rows, (*rows.shape[:3], 1, rows.shape[3])))


class DeformableConvolution(DeformablePass):
    def from_columns(self, columns: Node, operands: Sequence[Node]) -> Node:
        (batch, _, *sizes), weight = operands[1].shape, operands[3]
        rows = permute(matmul(columns, self.weight_matrices(weight)), (1, 0, 2))
        return permute(reshape(rows, (batch, *sizes, weight.shape[0])), (0, 3, 1, 2))

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, offset, mask, weight = node.inputs
        flat = self.data_gradient(x, offset, mask, weight, dy)
        return [*_split(flat, node), self.weight_gradient(x, offset, mask, dy)]

    def differentiable_gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, offset, mask, weight = node.inputs
        passes = self.data_gradient(x, offset, mask, weight, dy), self.weight_gradient(x, offset, mask, dy)
        flat, of_weight = (each.op.plain(each.inputs) for each in passes if isinstance(each.op, DeformablePass))
        return [*_split(flat, node), of_weight]

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return 0 if operand < 3 and axis == 0 else None

    def order(self, node: Node) -> Order | None:
        return channels_last(4)


class DeformableWeightGradient(DeformablePass):
    def from_columns(self, columns: Node, operands: Sequence[Node]) -> Node:
        (height, width), channels = (window.kernel for window in self.windows), operands[0].shape[1] // self.groups
        sums = matmul(swap_axes(columns), self.upstream_by_group(operands[3]))
        by_group = permute(reshape(sums, (self.groups, height, width, channels, sums.shape[2])), (0, 4, 3, 1, 2))
        return reshape(by_group, (operands[3].shape[1], channels, height, width))

    def order(self, node: Node) -> Order | None:
        return outputs_last(4)


class DeformableDataGradient(DeformablePass):
    def plain(self, operands: Sequence[Node]) -> Node:
        samples, (weight, dy) = self.samples(operands), operands[3:]
        columns = matmul(self.upstream_by_group(dy), swap_axes(self.weight_matrices(weight)))
        split = reshape(columns, (*columns.shape[:2], samples.taps, weight.shape[1]))
        of_samples = reshape(permute(split, (1, 2, 0, 3)), (*samples.shape[:3], samples.taps, operands[0].shape[1]))
        return joined(samples.gradients(samples.scattered(of_samples), samples.corner_sums(of_samples)))


def joined(images: Sequence[Node]) -> Node:
    return concatenate([reshape(permute(image, channels_last(4)), (image.size,)) for image in images], 0)


def _split(data_gradient: Node, forward: Node) -> list[Node]:
    return unflatten(data_gradient, [x.shape for x in forward.inputs[:3]], channels_last(4))


def deformable_convolution(
    x: Node,
    offset: Node,
    mask: Node | None,
    weight: Node,
    strides: Sequence[int],
    paddings: Sequence[Padding],
    dilations: Sequence[int],
) -> Node:
    """Build a deformable convolution. The numbers of weight groups and offset groups follow from the shapes."""
    name = "deform_conv2d"
    if len(x.shape) != 4 or len(weight.shape) != 4:
        raise ShapeError(f"{name} needs an input and a weight of four dimensions, not {x.shape} and {weight.shape}.")
    groups = max(x.shape[1] // max(weight.shape[1], 1), 1)
    check_operands(name, x, weight, groups, transposed=False)
    axes = zip(x.shape[2:], *filter_geometry(weight, strides, dilations), paddings, strict=True)
    windows = tuple(slide(name, *axis) for axis in axes)

    taps, sizes = math.prod(weight.shape[2:]), tuple(window.outputs for window in windows)
    # Each offset group has a *field* of its own: two shifts for each tap and output position.
    fields = max(offset.shape[1] // (2 * taps), 1) if len(offset.shape) == 4 else 1
    _require_shape("offset", offset, (x.shape[0], fields * 2 * taps, *sizes), f"2 * {taps} taps * offset groups")
    if x.shape[1] % fields:
        raise ShapeError(f"{name} has an offset for {fields} groups, which do not divide {x.shape[1]} input channels.")
    require_same_float(name, input=x, offset=offset, **({} if mask is None else {"mask": mask}))
    mask = mask or fill(1, (x.shape[0], fields * taps, *sizes), x.dtype)
    _require_shape("mask", mask, (x.shape[0], fields * taps, *sizes), f"{taps} taps * offset groups")
    return DeformablePass(windows, groups).forward(x, offset, mask, weight)


def _require_shape(what: str, operand: Node, shape: Shape, channels: str) -> None:
    if operand.shape != shape:
        raise ShapeError(
            f"deform_conv2d needs the {what} to have shape {shape}, but it has {operand.shape}.\n"
            f"  It is read as (batch, {channels}, output height, output width)."
        )
