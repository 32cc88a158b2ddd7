"""Lowers matmul and convolution to the GPU's kernel ops."""

import math
from collections.abc import Container

from gradkiln.graph.node import Node, Order
from gradkiln.kernels import implicit_gemm
from gradkiln.kernels.composed import sum_along, tap_view
from gradkiln.kernels.gpu.device_limits import GpuLimits
from gradkiln.kernels.gpu.gemm import GpuGateGemm, GpuGemm, GpuWeightGradient
from gradkiln.kernels.gpu.gemm_tiling import GpuGemmProblem, choose_tiling
from gradkiln.kernels.implicit_gemm import convolution_of, label_and_flops, ragged_count, sum_splits
from gradkiln.kernels.window_axes import Axes
from gradkiln.ops import elementwise as ew
from gradkiln.ops.convolution import ConvolutionDataGradient, ConvolutionWeightGradient
from gradkiln.ops.gates import Gates
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import expand, permute, reshape
from gradkiln.ops.window import channels_last
from gradkiln.sizes.dims import larger


def gemm(
    limits: GpuLimits, node: Node, source: Node, weights: Node, axes: Axes, frozen: bool, layout: Order | None
) -> Node:
    groups, (channels, N) = source.shape[: -len(axes) - 1], weights.shape[-2:]
    phases, taps = math.prod(len(axis.phases) for axis in axes), math.prod(axis.kernel for axis in axes)
    counts = node.op.counts if isinstance(node.op, RaggedMatmul) else None
    sizes = math.prod(groups) * phases, math.prod(axis.points for axis in axes), N, larger(taps * channels // phases, 1)
    tiling = choose_tiling(GpuGemmProblem(*sizes, node.dtype.itemsize, may_split=phases == 1), limits)
    layout = layout and (0, *(axis + 1 for axis in layout))
    kernel_op = GpuGemm(tiling=tiling, axes=axes, counts=counts, layout=layout, **label_and_flops(node))
    shape = (tiling.splits, *groups, *(axis.size for axis in axes), N)
    return sum_splits(Node(kernel_op, [source, weights, *ragged_count(node)], shape, node.dtype))


def weight_gradient(limits: GpuLimits, node: Node, source: Node, upstream: Node, axes: Axes) -> Node:
    row_shape, N = (*(axis.kernel for axis in axes), source.shape[-1]), upstream.shape[-1]
    sizes = source.shape[0], math.prod(row_shape), N, math.prod(axis.points for axis in axes)
    tiling = choose_tiling(GpuGemmProblem(*sizes, node.dtype.itemsize), limits)
    shape = (tiling.splits, source.shape[0], *row_shape, N)
    layout = implicit_gemm.splits_then_groups_inside(len(shape))
    kernel_op = GpuWeightGradient(tiling=tiling, axes=axes, layout=layout, **label_and_flops(node))
    return sum_splits(Node(kernel_op, [source, upstream], shape, node.dtype))


def tiled_gates(limits: GpuLimits, node: Node, frozen: Container[Node]) -> Node:
    assert isinstance(node.op, Gates)
    weights = node.inputs[node.op.parts :]
    (K, N), rows = weights[0].shape, node.shape[0]
    problem = GpuGemmProblem(1, rows, N, K, node.dtype.itemsize, len(weights), may_split=False)
    kernel_op = GpuGateGemm(tiling=choose_tiling(problem, limits), parts=node.op.parts, **label_and_flops(node))
    return Node(kernel_op, node.inputs, node.shape, node.dtype)


def is_depthwise(node: Node) -> bool:
    op = convolution_of(node)
    has_few_taps = math.prod(op.kernel) <= implicit_gemm.MAX_DEPTHWISE_TAPS
    return op.groups == op.in_channels == op.out_channels > 1 and has_few_taps


def depthwise(node: Node, frozen: Container[Node]) -> Node:
    """Lower to a plain loop nest. Threads run along the channels, and the cache serves the taps that they share."""
    op, rank, (image, other) = convolution_of(node), len(node.shape), node.inputs
    backward, ones = isinstance(op, ConvolutionDataGradient), (1,) * len(op.kernel)

    def rows(x: Node) -> Node:
        """View an image as (1, batch, *sizes, *ones, channels)."""
        return reshape(permute(x, channels_last(rank)), (1, x.shape[0], *x.shape[2:], *ones, op.groups))

    source = rows(image)
    taps = tap_view(op, expand(source, (*source.shape[:rank], *op.kernel, op.groups)), backward=backward)
    if isinstance(op, ConvolutionWeightGradient):
        sums = reshape(reduce("sum", ew.mul(taps, rows(other)), range(rank)), (1, *op.kernel, op.groups))
        return permute(sums, (rank - 1, *range(rank - 1)))
    weights = reshape(permute(other, (*range(1, rank), 0)), (*op.kernel, op.groups))
    sums = sum_along(ew.mul(taps, weights), range(rank, rank + len(op.kernel)))
    return permute(reshape(sums, (op.batch, *node.shape[2:], op.groups)), (0, rank - 1, *range(1, rank - 1)))
