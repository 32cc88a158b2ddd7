"""Lowers matmul, and everything that can be viewed as one, to the CPU's GEMM and weight-gradient kernel ops."""

import math
from collections.abc import Container, Sequence

from gradkiln.graph.node import Node, Order
from gradkiln.kernels import implicit_gemm
from gradkiln.kernels.cpu.blocking import Blocking, CpuGemmProblem, gemm_blockings, weight_gradient_blockings
from gradkiln.kernels.cpu.gate_gemm import CpuGateGemm, block_gates
from gradkiln.kernels.cpu.gemm import CpuGemm
from gradkiln.kernels.cpu.pack_weights import pack
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.cpu.strip_lowering import gemm_in_strips, suits_strips
from gradkiln.kernels.cpu.variants import Option, fastest, options
from gradkiln.kernels.cpu.weight_gradient import CpuWeightGradient
from gradkiln.kernels.implicit_gemm import label_and_flops, ragged_count, sum_splits
from gradkiln.kernels.window_axes import Axes, Axis
from gradkiln.ops.gates import Gates
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.ops.views import embed, expand, reshape, swap_axes, take_range
from gradkiln.sizes.dims import typical, varies_widely

# Split-K is preferred if K is at least this long, and this many times both M and N. C then has few blocks to give to
# the cores, and is so small beside the operands that writing and rereading a partial C for each split costs little.
_MIN_SPLIT_K, _MIN_SPLIT_K_RATIO = 1024, 4
# The rows of a row-major A are usually samples, and split-K would make their rounding depend on the batch size. So it
# is avoided up to this K, which covers most hidden layers. Beyond it, as after flattening an image, speed comes first.
_MAX_UNSPLIT_ROW_MAJOR_K = 16384
# A K of several run-time sizes may be of any length. A C up to this size has too few blocks, and is cheap to add up.
_MAX_ALWAYS_SPLIT = 1 << 16


def gemm(
    processor: Processor,
    node: Node,
    source: Node,
    weights: Node,
    axes: Axes,
    frozen: bool,
    layout: Order | None,
    others: Sequence[Option] = (),
) -> Node:
    """Multiply `source` of (*groups, *axes, K) by `weights` of (*groups, *kernel, K, N), or take a faster other way."""
    groups, (K, N) = source.shape[: -len(axes) - 1], weights.shape[-2:]
    if isinstance(node.op, RaggedMatmul) or suits_strips(source, axes):
        return gemm_in_strips(processor, node, source, weights, axes, frozen, layout)
    problem = CpuGemmProblem(math.prod(groups), axes, K, N, node.dtype, processor).with_k_lanes()
    if problem.k_lanes > 1:
        source, weights = (_padded(x, axis, problem.K * problem.k_lanes) for x, axis in ((source, -1), (weights, -2)))
        by_step = reshape(weights, (*weights.shape[:-2], problem.K, problem.k_lanes, N))
        weights = reshape(swap_axes(by_step), (*weights.shape[:-2], problem.K, problem.N))

    def build(blocking: Blocking, is_used: int) -> Node:
        b = weights
        if blocking.shared_pack:
            b = pack(weights, len(groups), blocking.tile, is_used=1 if frozen else is_used)
        kernel_op = CpuGemm(blocking=blocking, layout=layout, **label_and_flops(node))
        return Node(kernel_op, [source, b], (*groups, *(axis.size for axis in axes), N), node.dtype)

    return fastest([*options(build, gemm_blockings, problem, frozen), *others])


def weight_gradient(
    processor: Processor, node: Node, source: Node, upstream: Node, axes: Axes, others: Sequence[Option] = ()
) -> Node:
    """Return the sums as (groups, *kernel, K, N), stored with the groups next to N, as weights are."""
    groups, K, N = source.shape[0], source.shape[-1], upstream.shape[-1]
    problem = CpuGemmProblem(groups, axes, K, N, node.dtype, processor).with_k_lanes()
    if (k_lanes := problem.k_lanes) > 1:
        source = _padded(source, -1, problem.K * k_lanes)
        repeated = expand(reshape(upstream, (*upstream.shape, 1)), (*upstream.shape, k_lanes))
        upstream = reshape(repeated, (*upstream.shape[:-1], -1))
    outer = (groups, *(axis.kernel for axis in axes))

    def build(blocking: Blocking, is_used: int) -> Node:
        shape = (blocking.splits, *outer, problem.K, problem.N)
        layout = implicit_gemm.splits_then_groups_inside(len(shape))
        kernel_op = CpuWeightGradient(blocking=blocking, layout=layout, **label_and_flops(node))
        return Node(kernel_op, [source, upstream, *ragged_count(node)], shape, node.dtype)

    sums = sum_splits(fastest([*options(build, weight_gradient_blockings, problem), *others]))
    if k_lanes == 1:
        return sums
    by_channel = reshape(swap_axes(reshape(sums, (*outer, problem.K, N, k_lanes))), (*outer, -1, N))
    return take_range(by_channel, len(outer), range(K))


def _padded(x: Node, axis: int, size: int) -> Node:
    shape = list(x.shape)
    shape[axis] = size
    return embed(x, tuple(shape), [0] * len(shape), [1] * len(shape))


def split_matmul(processor: Processor, node: Node, frozen: Container[Node]) -> Node:
    """Lower A @ B to split-K, as the weight gradient of an input A.T and an upstream gradient B."""
    source, upstream = swap_axes(node.inputs[0]), node.inputs[1]
    swapped = implicit_gemm.is_column_major(node)
    if swapped:
        source, upstream = upstream, source
    source, upstream = (reshape(x, (1, *x.shape)) for x in (source, upstream))
    result = weight_gradient(processor, node, source, upstream, (Axis.plain(source.shape[1]),))
    result = reshape(result, result.shape[-2:])
    return swap_axes(result) if swapped else result


def tiled_gates(processor: Processor, node: Node, frozen: Container[Node]) -> Node:
    assert isinstance(node.op, Gates)
    parts, weights = node.inputs[: node.op.parts], node.inputs[node.op.parts :]
    blocking = block_gates(node.shape[0], len(weights), weights[0].shape, node.dtype, processor)
    kernel_op = CpuGateGemm(parts=len(parts), blocking=blocking, **label_and_flops(node))
    return Node(kernel_op, [*parts, *(pack(w, 0, blocking.strip) for w in weights)], node.shape, node.dtype)


def can_split(node: Node) -> bool:
    return len(node.shape) == 2 and node.op != RaggedMatmul("rows")


def prefers_split_k(node: Node) -> bool:
    """Return whether a matmul has a long K and a small C, as a dense layer's weight gradient over a large batch has."""
    if varies_widely(node.inputs[0].shape[-1]) and node.inputs[0].innermost == 0:
        return node.typical_size <= _MAX_ALWAYS_SPLIT
    a, min_k = node.inputs[0], max(_MIN_SPLIT_K, _MIN_SPLIT_K_RATIO * max(map(typical, node.shape)))
    return typical(a.shape[-1]) >= min_k and (a.innermost == 0 or typical(a.shape[-1]) > _MAX_UNSPLIT_ROW_MAJOR_K)
