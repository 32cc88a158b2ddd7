"""Lowers the three passes of convolution to the CPU's direct, depthwise and Winograd kernel ops."""

import math
from collections.abc import Container
from dataclasses import replace
from functools import partial

from gradkiln._dtypes import Shape
from gradkiln.graph.node import Node
from gradkiln.kernels import implicit_gemm
from gradkiln.kernels.composed import by_group, from_groups, sum_along, weight_from_groups, weights_by_group
from gradkiln.kernels.cpu import matmul_lowering, winograd_blocking
from gradkiln.kernels.cpu.blocking import (
    Blocking,
    CpuGemmProblem,
    gemm_blockings,
    weight_gradient_blockings,
)
from gradkiln.kernels.cpu.depthwise import Depthwise, DepthwiseWeightGradient, depthwise_blockings
from gradkiln.kernels.cpu.group_rotations import FromDiagonals, ToDiagonals
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.cpu.variants import Option, estimate, fastest, options
from gradkiln.kernels.cpu.winograd import WinogradGemm, WinogradWeightGradient
from gradkiln.kernels.cpu.winograd_operands import transformed_weights
from gradkiln.kernels.cpu.winograd_transforms import SCHEMES, WinogradScheme
from gradkiln.kernels.fusion import MIN_TRANSPOSED
from gradkiln.kernels.implicit_gemm import axes_of, convolution_of, label_and_flops, sum_splits
from gradkiln.kernels.window_axes import Axis
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.loops.index import ceil_div
from gradkiln.ops.convolution import ConvolutionDataGradient, ConvolutionPass, ConvolutionWeightGradient
from gradkiln.ops.views import Slice, expand, keep, permute, reshape, swap_axes
from gradkiln.ops.window import Window, channels_last
from gradkiln.sizes.dims import is_dynamic

# The depthwise loop copies its input for each input-output channel pair of a group, so it suits only a few pairs.
_MAX_PAIRS = 4
_TRANSPOSE_CYCLES = 64  # A cache line of a weight's gradient costs this much to store, transpose and read again.
_WINOGRAD_MARGIN = 1.15  # Winograd has a larger rounding error, so its estimate must win by this factor.


def _problem(processor: Processor, node: Node) -> CpuGemmProblem:
    op = convolution_of(node)
    channels = (op.in_channels // op.groups, op.out_channels // op.groups)
    K, N = reversed(channels) if isinstance(op, ConvolutionDataGradient) else channels
    return CpuGemmProblem(op.groups, axes_of(op), K, N, node.dtype, processor)


def _with_channels_last(image: Node) -> Node:
    is_cheap_to_read = image.innermost == 1 or image.typical_size < MIN_TRANSPOSED or image.shape[1] == 1
    return image if is_cheap_to_read else keep(image, channels_last(len(image.shape)))


def direct_cycles(processor: Processor, node: Node) -> float:
    problem = _problem(processor, node).with_k_lanes()
    if isinstance(node.op, ConvolutionWeightGradient):
        return estimate(weight_gradient_blockings, problem)[0]
    return estimate(gemm_blockings, problem, False)[0]


def direct(processor: Processor, lowerings: implicit_gemm.GemmLowerings, node: Node, frozen: Container[Node]) -> Node:
    image, other = node.inputs
    # Channels that are a run-time distance apart would each take an address register in the microkernel.
    if _problem(processor, node).with_k_lanes().k_lanes > 1 or is_dynamic(*image.shape[2:]):
        image = _with_channels_last(image)
    if isinstance(node.op, ConvolutionWeightGradient):
        other = _with_channels_last(other)
    node = node.with_inputs([image, other])
    if swapped := _swapped_weight_gradient(processor, node):
        return swap_axes(implicit_gemm.direct_convolution(lowerings, swapped, frozen), 0, 1)
    return implicit_gemm.direct_convolution(lowerings, node, frozen)


def _swapped_weight_gradient(processor: Processor, node: Node) -> Node | None:
    """Return the transpose of a 1 x 1 weight gradient, if that has the wanted layout and is faster in all."""
    op, (image, upstream) = convolution_of(node), node.inputs
    if not isinstance(op, ConvolutionWeightGradient) or node.innermost != 1 or op.groups != 1:
        return None
    if not all(w.kernel == 1 and w.stays_within(0, w.size) for w in op.windows):
        return None
    image = _with_channels_last(image)
    if (strides := tuple(w.stride for w in op.windows)) != op.kernel:
        shape = (*image.shape[:2], *upstream.shape[2:])
        image = Node(Slice((0,) * len(shape), (1, 1, *strides)), [image], shape, image.dtype, image.order)
    windows = tuple(Window(w.outputs, 1, 1, 1, 0, w.outputs) for w in op.windows)
    swapped = ConvolutionPass(windows, 1, op.batch, op.out_channels, op.in_channels).weight_gradient(upstream, image)
    transposing = node.typical_nbytes / CACHE_LINE * _TRANSPOSE_CYCLES
    return swapped if direct_cycles(processor, swapped) < direct_cycles(processor, node) + transposing else None


def _rotated_width(processor: Processor, node: Node) -> int:
    """Return the channels in a group if the depthwise kernels can mix them within a vector, or else 1."""
    op, lanes = convolution_of(node), processor.lanes(node.dtype)
    if is_dynamic(op.in_channels, op.out_channels) or op.in_channels != op.out_channels:
        return 1
    width = op.in_channels // op.groups
    is_short = width * math.prod(op.kernel) <= implicit_gemm.MAX_DEPTHWISE_TAPS
    return width if 0 < width < lanes and lanes % width == 0 and is_short else 1


def suits_depthwise(processor: Processor, node: Node) -> bool:
    op = convolution_of(node)
    pairs = op.in_channels * op.out_channels // op.groups**2
    if op.groups == 1 or math.prod(op.kernel) > implicit_gemm.MAX_DEPTHWISE_TAPS:
        return False
    return pairs <= min(op.groups, _MAX_PAIRS) or _rotated_width(processor, node) > 1


def depthwise(processor: Processor, node: Node, frozen: Container[Node]) -> Node:
    """Lower a convolution with tiny groups. Unless rotations mix them, each input-output pair becomes a channel."""
    op, rank, (image, other) = convolution_of(node), len(node.shape), node.inputs
    width = _rotated_width(processor, node)
    groups = op.groups * width
    pairs = (groups, op.out_channels // groups, op.in_channels // groups)
    inputs, outputs, channels = (pairs[0], 1, pairs[2]), (*pairs[:2], 1), math.prod(pairs)

    def by_pair(image: Node, side: Shape) -> Node:
        rows = permute(_with_channels_last(image), channels_last(rank))
        if rows.shape[-1] == channels:
            return rows
        positions = rows.shape[:-1]
        return reshape(expand(reshape(rows, positions + side), positions + pairs), (*positions, channels))

    is_weight_gradient, backward = isinstance(op, ConvolutionWeightGradient), isinstance(op, ConvolutionDataGradient)
    source = by_pair(image, outputs if backward else inputs)
    axes = (Axis.plain(op.batch), *map(Axis.backward, op.windows)) if is_weight_gradient else axes_of(op)
    blocking = estimate(depthwise_blockings, CpuGemmProblem(1, axes, channels, 1, node.dtype, processor))[1]
    if is_weight_gradient:
        gradient_op = DepthwiseWeightGradient(blocking=blocking, registers=processor.registers, **label_and_flops(node))
        shape = (blocking.m_blocks.grid.count, 1, *op.kernel, width, channels)
        sums = sum_splits(Node(gradient_op, [by_pair(other, outputs), source], shape, node.dtype))
        if width > 1:
            return Node(FromDiagonals(), [sums], node.shape, node.dtype)
        return reshape(permute(sums, (rank, *range(rank))), node.shape)
    if width > 1:
        weights = Node(ToDiagonals(backward), [other], (1, *op.kernel, width, channels), node.dtype)
    else:
        weights = permute(reshape(other, (channels, 1, *op.kernel, 1)), (*range(1, rank + 1), 0))
    positions = tuple(axis.size for axis in axes)
    kernel_op = Depthwise(blocking=blocking, **label_and_flops(node))
    result = Node(kernel_op, [source, weights], (*positions, channels), node.dtype)
    if channels > node.shape[1]:
        summed = sum_along(reshape(result, positions + pairs), [rank if backward else rank + 1])
        result = reshape(summed, (*positions, node.shape[1]))
    return permute(result, (0, rank - 1, *range(1, rank - 1)))


def suits_winograd(node: Node) -> bool:
    return [(w.kernel, w.stride, w.dilation) for w in convolution_of(node).windows] == [(3, 1, 1)] * 2


def _tiled_problem(scheme: WinogradScheme, processor: Processor, node: Node) -> CpuGemmProblem:
    """Return the problem whose M points are Winograd's output tiles, each of which reads a patch of the input."""
    problem = _problem(processor, node)

    def tiled(axis: Axis) -> Axis:
        taps = tuple((tap, axis.shifts[0] + tap) for tap in range(scheme.patch))
        return Axis(ceil_div(axis.size, scheme.outputs), axis.source, scheme.patch, scheme.outputs, (taps,))

    return replace(problem, axes=(problem.axes[0], *map(tiled, problem.axes[1:])))


def _winograd_options(
    scheme: WinogradScheme, processor: Processor, node: Node, frozen: Container[Node], cost: float = 1
) -> list[Option]:
    op, (image, other), problem = convolution_of(node), node.inputs, _tiled_problem(scheme, processor, node)
    settings = {"scheme": scheme, **label_and_flops(node)}

    def rows(image: Node) -> Node:
        # The transforms' vectors run along the channels, and each block of the other operand reads the image again.
        return by_group(_with_channels_last(image), op.groups)

    def of_weights(blocking: Blocking, is_used: int) -> Node:
        shape = (blocking.splits, op.groups, 1, 3, 3, problem.K, problem.N)
        sums = WinogradWeightGradient(blocking=blocking, layout=implicit_gemm.splits_then_groups_inside(7), **settings)
        return Node(sums, [rows(image), rows(other)], shape, node.dtype)

    def of_images(blocking: Blocking, is_used: int) -> Node:
        backward = isinstance(op, ConvolutionDataGradient)
        weights = weights_by_group(other, op.groups, backward=backward)
        if blocking.shared_pack:
            weights = transformed_weights(weights, scheme, blocking.tile, backward, 1 if other in frozen else is_used)
        kernel_op = WinogradGemm(blocking=blocking, flipped=backward, layout=implicit_gemm.groups_inside(5), **settings)
        by_rows = (op.groups, node.shape[0], *node.shape[2:], problem.N)
        return Node(kernel_op, [rows(image), weights], by_rows, node.dtype)

    if isinstance(op, ConvolutionWeightGradient):
        return options(of_weights, winograd_blocking.weight_gradient_blockings, problem, cost=cost)
    return options(of_images, winograd_blocking.gemm_blockings, problem, other in frozen, cost=cost)


def winograd_cycles(scheme: WinogradScheme, processor: Processor, node: Node) -> float:
    problem = _tiled_problem(scheme, processor, node)
    if isinstance(node.op, ConvolutionWeightGradient):
        return estimate(winograd_blocking.weight_gradient_blockings, problem)[0] * _WINOGRAD_MARGIN
    return estimate(winograd_blocking.gemm_blockings, problem, False)[0] * _WINOGRAD_MARGIN


def winograd(scheme: WinogradScheme, processor: Processor, node: Node, frozen: Container[Node]) -> Node:
    result = fastest(_winograd_options(scheme, processor, node, frozen))
    if isinstance(node.op, ConvolutionWeightGradient):
        return weight_from_groups(sum_splits(result), node.shape)
    return from_groups(result, node.shape)


def suits_choice_by_size(processor: Processor, node: Node) -> bool:
    """Return whether the node has run-time sizes, and its direct and Winograd kernels give results of one shape."""
    return is_dynamic(node.op.flops(node)) and _problem(processor, node).with_k_lanes().k_lanes == 1


def direct_or_winograd(processor: Processor, node: Node, frozen: Container[Node]) -> Node:
    others = [x for scheme in SCHEMES for x in _winograd_options(scheme, processor, node, frozen, _WINOGRAD_MARGIN)]
    lowerings = (partial(x, processor, others=others) for x in (matmul_lowering.gemm, matmul_lowering.weight_gradient))
    return direct(processor, implicit_gemm.GemmLowerings(*lowerings), node, frozen)
