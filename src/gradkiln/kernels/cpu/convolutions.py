"""Convolution's three passes, in the form that the routines expect."""

from collections.abc import Container
from dataclasses import replace

from gradkiln.graph.node import Node
from gradkiln.kernels.axes import Axis
from gradkiln.kernels.composed import by_group, from_groups, weight_from_groups, weights_by_group
from gradkiln.kernels.cpu import winograd_blocking
from gradkiln.kernels.cpu.blocking import Problem, block_depthwise, estimate_outer_sum, estimate_product
from gradkiln.kernels.cpu.depthwise import Depthwise, DepthwiseWeightGradient
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.cpu.winograd import WinogradOuterSum, WinogradProduct, transformed_weights
from gradkiln.kernels.cpu.winograd_transforms import Scheme
from gradkiln.kernels.products import (
    add_splits,
    axes_of,
    convolution_of,
    describing,
    groups_inside,
    splits_then_groups_inside,
)
from gradkiln.ops.convolution import ConvolutionDataGradient, ConvolutionWeightGradient
from gradkiln.ops.views import copy, flip, permute
from gradkiln.ops.window import channels_last


def _problem(processor: Processor, node: Node) -> Problem:
    op = convolution_of(node)
    channels = (op.in_channels // op.groups, op.out_channels // op.groups)
    depth, columns = channels[:: -1 if isinstance(op, ConvolutionDataGradient) else 1]
    return Problem(op.groups, axes_of(op), depth, columns, node.dtype, processor)


def direct_cycles(processor: Processor, node: Node) -> float:
    problem = _problem(processor, node)
    weight_gradient = isinstance(node.op, ConvolutionWeightGradient)
    return (estimate_outer_sum(problem) if weight_gradient else estimate_product(problem, False))[0]


def depthwise(processor: Processor, node: Node, steady: Container[Node]) -> Node:
    op, rank, (image, other) = convolution_of(node), len(node.shape), node.inputs
    weight_gradient, source = isinstance(op, ConvolutionWeightGradient), permute(image, channels_last(rank))
    blocking = block_depthwise(Problem(1, axes_of(op), op.groups, 1, node.dtype, processor), weight_gradient)
    if weight_gradient:
        routine = DepthwiseWeightGradient(blocking=blocking, **describing(node))
        shape = (blocking.splits, 1, *op.kernel, op.groups)
        sums = add_splits(Node(routine, [source, permute(other, channels_last(rank))], shape, node.dtype))
        return permute(sums, (rank - 1, *range(rank - 1)))
    operands, shape = [source, permute(other, (*range(1, rank), 0))], (*(axis.size for axis in axes_of(op)), op.groups)
    result = Node(Depthwise(blocking=blocking, **describing(node)), operands, shape, node.dtype)
    return permute(result, (0, rank - 1, *range(1, rank - 1)))


def suits_winograd(node: Node) -> bool:
    return [(window.kernel, window.stride, window.dilation) for window in convolution_of(node).windows] == [
        (3, 1, 1)
    ] * 2


def _tiled_problem(scheme: Scheme, processor: Processor, node: Node) -> Problem:
    """Its points are tiles of the result, each of which reads a patch of the source."""
    problem = _problem(processor, node)

    def tiled(axis: Axis) -> Axis:
        taps = tuple((tap, axis.shifts[0] + tap) for tap in range(scheme.patch))
        return Axis(-(-axis.size // scheme.outputs), axis.source, scheme.patch, scheme.outputs, (taps,))

    return replace(problem, axes=(problem.axes[0], *map(tiled, problem.axes[1:])))


def winograd_cycles(scheme: Scheme, processor: Processor, node: Node) -> float:
    problem = _tiled_problem(scheme, processor, node)
    if isinstance(node.op, ConvolutionWeightGradient):
        return winograd_blocking.estimate_outer_sum(problem)[0]
    return winograd_blocking.estimate_product(problem, False)[0]


def winograd(scheme: Scheme, processor: Processor, node: Node, steady: Container[Node]) -> Node:
    op, (image, other), problem = convolution_of(node), node.inputs, _tiled_problem(scheme, processor, node)

    def rows(image: Node) -> Node:
        # The transforms run along the channels, and an image is read once for each block of the other side's.
        return by_group(image if image.innermost == 1 or op.groups > 1 else copy(image, channels_last(4)), op.groups)

    if isinstance(op, ConvolutionWeightGradient):
        blocking = winograd_blocking.estimate_outer_sum(problem)[1]
        shape = (blocking.splits, op.groups, 3, 3, problem.depth, problem.columns)
        sums = WinogradOuterSum(
            scheme=scheme, blocking=blocking, layout=splits_then_groups_inside(6), **describing(node)
        )
        return weight_from_groups(add_splits(Node(sums, [rows(image), rows(other)], shape, node.dtype)), node.shape)

    backward, blocking = (
        isinstance(op, ConvolutionDataGradient),
        winograd_blocking.estimate_product(problem, other in steady)[1],
    )
    weights = weights_by_group(flip(other, (2, 3)) if backward else other, op.groups, backward=backward)
    if blocking.shared_pack:
        weights = transformed_weights(weights, scheme, blocking.tile)
    routine = WinogradProduct(scheme=scheme, blocking=blocking, layout=groups_inside(5), **describing(node))
    by_rows = (op.groups, node.shape[0], *node.shape[2:], problem.columns)
    return from_groups(Node(routine, [rows(image), weights], by_rows, node.dtype), node.shape)
