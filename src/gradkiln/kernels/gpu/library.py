"""The GPU's kernel library: which algorithms each operator has, and in which order they are preferred."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import Attribute, KernelAlgorithm, KernelOp
from gradkiln.kernels.composed import DEFORMABLE_MATMUL, IM2COL, NAIVE_CONVOLUTION, NAIVE_MATMUL
from gradkiln.kernels.deformable_sampling import sampled_gemm
from gradkiln.kernels.fusion import FusedBody, Fusion
from gradkiln.kernels.gpu import gemm_lowering, loop_nest, sort_scan_scatter
from gradkiln.kernels.gpu.attention import attention_algorithms
from gradkiln.kernels.gpu.device_limits import GpuLimits, generous
from gradkiln.kernels.implicit_gemm import GemmLowerings, direct_convolution, tiled_matmul
from gradkiln.loops.builder import MAX_ACCESS_BYTES, Builder
from gradkiln.ops.attention import AttentionPass
from gradkiln.ops.convolution import ConvolutionPass
from gradkiln.ops.deformable import DeformableDataGradient, DeformablePass
from gradkiln.ops.gates import Gates
from gradkiln.ops.indexing import Scatter
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.ordering import Argsort, Cumsum

# The tiling, and so the order of additions, depends on the number of rows.
_BY_BATCH = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH
_BY_BOTH = _BY_BATCH | Attribute.USABLE_DEPEND_ON_SHAPE
# A batched matmul whose M * N and K are both this small has too little work to pay for a tile's barriers.
_MAX_NAIVE_MN, _MAX_NAIVE_K = 64, 64
# A kernel takes up to this many arguments besides its arrays: loop steps and lengths, `RunningRows` and its size table.
_RESERVED_ARGUMENTS = 12


class GpuKernelLibrary:
    alignment = MAX_ACCESS_BYTES
    has_slow_launches = True
    merges_attention_gradients = False

    def __init__(self, limits: GpuLimits) -> None:
        self._limits, self.max_arguments = limits, limits.max_arguments - _RESERVED_ARGUMENTS
        lowerings = GemmLowerings(partial(gemm_lowering.gemm, limits), partial(gemm_lowering.weight_gradient, limits))
        self._tiled = KernelAlgorithm("tiled", partial(tiled_matmul, lowerings), attributes=_BY_BATCH)
        depthwise = KernelAlgorithm("depthwise", gemm_lowering.depthwise, gemm_lowering.is_depthwise, _BY_BOTH)
        direct = KernelAlgorithm("direct", partial(direct_convolution, lowerings), attributes=_BY_BATCH)
        sampled = KernelAlgorithm("tiled", partial(sampled_gemm, lowerings), attributes=_BY_BATCH)
        self._sets: dict[Any, list[KernelAlgorithm]] = {
            ConvolutionPass: [depthwise, direct, IM2COL, NAIVE_CONVOLUTION],
            DeformableDataGradient: [DEFORMABLE_MATMUL],
            DeformablePass: [sampled, DEFORMABLE_MATMUL],
            Gates: [KernelAlgorithm("tiled", partial(gemm_lowering.tiled_gates, limits))],
            Scatter: [KernelAlgorithm("sorted", partial(sort_scan_scatter.scatter, limits))],
            Cumsum: [KernelAlgorithm("ordered", partial(sort_scan_scatter.prefix_sum, limits))],
            Argsort: [KernelAlgorithm("ranked", partial(sort_scan_scatter.argsort, limits))],
            AttentionPass: attention_algorithms(limits),
        }

    def algorithms(self, node: Node) -> Sequence[KernelAlgorithm]:
        if not node.op.is_materialized:
            return ()
        if type(node.op) is Matmul:
            a, b = node.inputs
            is_narrow = len(b.shape) > 2 and generous(a.shape[-2] * b.shape[-1]) <= _MAX_NAIVE_MN
            is_tiny = is_narrow and generous(a.shape[-1]) <= _MAX_NAIVE_K
            return [NAIVE_MATMUL, self._tiled] if is_tiny else [self._tiled, NAIVE_MATMUL]
        if isinstance(node.op, Matmul):
            return [self._tiled]
        return next((found for kind, found in self._sets.items() if isinstance(node.op, kind)), ())

    def keeps_rows_whole(self, fusion: Fusion, reduced: tuple[int, ...]) -> bool:
        return loop_nest.keeps_rows_whole(fusion, reduced, self._limits)

    def partial_count(self, fusion: Fusion) -> int:
        return loop_nest.GpuLoopNest.plan(fusion, self._limits).splits

    def emit(self, k: Builder, body: FusedBody) -> None:
        anchor = body.fusion.anchor
        if anchor is None:
            loop_nest.emit_loop_nest(k, body, self._limits)
        else:
            assert isinstance(anchor.op, KernelOp)
            anchor.op.emit(k, anchor, body)
