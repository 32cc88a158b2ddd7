"""Lowers the data gradient of deformable convolution to a blocked kernel op, which never stores all the samples."""

import math
from collections.abc import Container

from gradkiln.graph.node import Node
from gradkiln.kernels.composed import by_group, sum_along
from gradkiln.kernels.cpu.deformable_scatter import ScatterSamples, block_scatter
from gradkiln.kernels.cpu.pack_weights import pack
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.deformable_sampling import sample_tables
from gradkiln.kernels.implicit_gemm import label_and_flops, sum_splits
from gradkiln.ops.deformable import DeformablePass, joined
from gradkiln.ops.views import keep, permute, reshape, take_range
from gradkiln.ops.window import channels_last
from gradkiln.sizes.ranges import between, whole


def tiled(processor: Processor, node: Node, frozen: Container[Node], *, by_image: bool = False) -> Node:
    """Lower the data gradient. If `by_image`, each image is cut into tasks as if it were the only one."""
    samples, tables, run = sample_tables(node)
    op, (x, _, _, weight, dy) = node.op, node.inputs
    assert isinstance(op, DeformablePass)
    (batch, *sizes, fields, taps), outputs = samples.shape, weight.shape[0] // op.groups
    blocked_shape = (1 if by_image else batch, *samples.shape[1:])
    plan = block_scatter(blocked_shape, samples.pixels.shape, outputs, run, x.dtype, processor)
    blocks = x.shape[1] // plan.channels
    split = reshape(weight, (op.groups, outputs, blocks // op.groups, plan.channels, taps))
    weights = reshape(permute(split, (0, 2, 1, 4, 3)), (blocks, outputs, taps * plan.channels))

    pixel_sums, corner_sums = (plan.splits, *samples.pixels.shape), (fields, blocks // fields, batch, *sizes, taps, 4)
    boundary = math.prod(pixel_sums)
    kernel_op = ScatterSamples(corners=samples.corners, blocking=plan, **label_and_flops(node))
    operands = [by_group(dy, op.groups), pack(weights, 1, plan.tile), *tables]
    both = Node(kernel_op, operands, (boundary + math.prod(corner_sums),), x.dtype)

    of_pixels = sum_splits(reshape(take_range(both, 0, whole(boundary)), pixel_sums))
    sums = reshape(take_range(both, 0, between(boundary, both.size)), corner_sums)
    sums = permute(sum_along(sums, [1]) if blocks > fields else sums, (1, 2, 3, 4, 0, 5, 6))
    of_weights = [reshape(take_range(sums, 6, range(corner, corner + 1)), samples.shape) for corner in range(4)]
    of_x, *of_fields = samples.gradients(of_pixels, of_weights)
    return joined([of_x, *(keep(gradient, channels_last(4)) for gradient in of_fields)])
