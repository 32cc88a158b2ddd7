"""The CPU's kernel library: which algorithms each operator has, and in which order they are preferred."""

from collections.abc import Callable, Container, Sequence
from functools import partial
from typing import Any

from gradkiln._dtypes import float32
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import Attribute, KernelAlgorithm, KernelOp
from gradkiln.kernels.compact_scatter import compact_scatter, suits_compact_scatter
from gradkiln.kernels.composed import DEFORMABLE_MATMUL, IM2COL, NAIVE_CONVOLUTION, NAIVE_MATMUL
from gradkiln.kernels.cpu import convolution_lowering as conv, deformable_lowering, loop_nest, matmul_lowering
from gradkiln.kernels.cpu.attention import lower_attention
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.cpu.sort_scan_scatter import CpuPrefixSum, MergeSort, OrderedScatter
from gradkiln.kernels.cpu.streams import uncached_outputs
from gradkiln.kernels.cpu.transpose import emit_transpose
from gradkiln.kernels.cpu.winograd_transforms import SCHEMES
from gradkiln.kernels.deformable_sampling import sampled_gemm
from gradkiln.kernels.fusion import FusedBody, Fusion
from gradkiln.kernels.implicit_gemm import GemmLowerings, label_and_flops, tiled_matmul
from gradkiln.loops.builder import Builder
from gradkiln.ops.attention import AttentionPass
from gradkiln.ops.convolution import ConvolutionPass
from gradkiln.ops.deformable import DeformableDataGradient, DeformablePass
from gradkiln.ops.gates import Gates
from gradkiln.ops.indexing import Scatter
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.ordering import Argsort, Cumsum

_BY_SHAPE = Attribute.REPRODUCIBLE | Attribute.USABLE_DEPEND_ON_SHAPE
_BY_BATCH = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH
_BY_BOTH = _BY_SHAPE | _BY_BATCH


class CpuKernelLibrary:
    max_arguments = 1 << 30  # Arguments are passed in a table, so there is no real limit.
    alignment = 1
    has_slow_launches = False
    merges_attention_gradients = True
    keeps_rows_whole = staticmethod(loop_nest.keeps_rows_whole)

    def __init__(self, processor: Processor) -> None:
        self._processor = processor

        def algorithm(name: str, lower: Callable[..., Node], *settings: Any) -> KernelAlgorithm:
            return KernelAlgorithm(name, partial(lower, processor), *settings)

        gemm = partial(matmul_lowering.gemm, processor)
        lowerings = GemmLowerings(gemm, partial(matmul_lowering.weight_gradient, processor))
        self._tiled = KernelAlgorithm("tiled", partial(tiled_matmul, lowerings))
        self._split = algorithm("split", matmul_lowering.split_matmul, matmul_lowering.can_split, _BY_BOTH)
        self._depthwise = algorithm("depthwise", conv.depthwise, partial(conv.suits_depthwise, processor), _BY_SHAPE)
        self._direct = KernelAlgorithm("direct", partial(conv.direct, processor, lowerings))
        self._winograds = {
            s: algorithm(f"winograd{s.outputs}", partial(conv.winograd, s), conv.suits_winograd, _BY_BOTH)
            for s in SCHEMES
        }
        self._by_size = algorithm("direct or winograd", conv.direct_or_winograd)
        ordered = algorithm("ordered", _along_axis)
        self._fixed_sets: dict[Any, list[KernelAlgorithm]] = {
            Gates: [algorithm("tiled", matmul_lowering.tiled_gates)],
            DeformableDataGradient: [
                algorithm("tiled", deformable_lowering.tiled, lambda node: True, _BY_BATCH),
                algorithm("tiled_by_image", partial(deformable_lowering.tiled, by_image=True)),
                DEFORMABLE_MATMUL,
            ],
            DeformablePass: [KernelAlgorithm("tiled", partial(sampled_gemm, lowerings)), DEFORMABLE_MATMUL],
            Scatter: [KernelAlgorithm("compact", compact_scatter, suits_compact_scatter), ordered],
            Cumsum | Argsort: [ordered],
            AttentionPass: [algorithm("streamed", lower_attention)],
        }

    def algorithms(self, node: Node) -> Sequence[KernelAlgorithm]:
        if not node.op.is_materialized:
            return ()
        if isinstance(node.op, Matmul):
            tuned = [self._split, self._tiled] if matmul_lowering.prefers_split_k(node) else [self._tiled, self._split]
            return tuned + [NAIVE_MATMUL] * (type(node.op) is Matmul)
        if isinstance(node.op, ConvolutionPass):
            return [self._depthwise, *self._dense_convolutions(node), IM2COL, NAIVE_CONVOLUTION]
        return next((found for kind, found in self._fixed_sets.items() if isinstance(node.op, kind)), ())

    def _dense_convolutions(self, node: Node) -> list[KernelAlgorithm]:
        if not conv.suits_winograd(node) or conv.suits_depthwise(self._processor, node):
            return [self._direct, *self._winograds.values()]
        if conv.suits_choice_by_size(self._processor, node):
            return [self._by_size]
        cycles = {self._direct: conv.direct_cycles(self._processor, node)}
        for scheme, algorithm in self._winograds.items():
            cycles[algorithm] = conv.winograd_cycles(scheme, self._processor, node)
        return sorted(cycles, key=cycles.__getitem__)

    def partial_count(self, fusion: Fusion) -> int:
        return loop_nest.CpuLoopNest.plan(fusion, self._processor.lanes(float32)).partial_count

    def emit(self, k: Builder, body: FusedBody) -> None:
        body.indexes_arguments = True
        anchor, body.uncached = body.fusion.anchor, uncached_outputs(body, self._processor)
        if body.fusion.transposed_from is not None:
            emit_transpose(k, body, self._processor)
        elif anchor is None:
            loop_nest.emit_loop_nest(k, body, self._processor)
        else:
            assert isinstance(anchor.op, KernelOp)
            anchor.op.emit(k, anchor, body)


def _kernel_op(kernel_op: type[KernelOp], node: Node, /, **settings: Any) -> Node:
    op = kernel_op(layout=node.order, **settings, **label_and_flops(node))
    return Node(op, node.inputs, node.shape, node.dtype)


def _along_axis(processor: Processor, node: Node, frozen: Container[Node]) -> Node:
    op, lanes = node.op, processor.lanes(node.dtype)
    if isinstance(op, Scatter):
        return _kernel_op(OrderedScatter, node, axis=op.axis, lanes=lanes, kind=op.kind)
    if isinstance(op, Cumsum):
        return _kernel_op(CpuPrefixSum, node, axis=op.axis, lanes=lanes)
    assert isinstance(op, Argsort)
    return _kernel_op(MergeSort, node, axis=op.axis, lanes=1, descending=op.descending)
