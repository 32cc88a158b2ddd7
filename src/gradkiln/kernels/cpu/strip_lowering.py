"""Lowers a GEMM whose window has a single tap to `StripGemm`."""

import math

from gradkiln.graph.node import Node, Order
from gradkiln.kernels.cpu.blocking import Blocking, CpuGemmProblem
from gradkiln.kernels.cpu.pack_weights import pack
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.cpu.strip_blocking import strip_blockings
from gradkiln.kernels.cpu.strip_gemm import StripGemm
from gradkiln.kernels.cpu.variants import fastest, options
from gradkiln.kernels.implicit_gemm import label_and_flops, ragged_count
from gradkiln.kernels.window_axes import Axes, Axis
from gradkiln.ops import elementwise as ew
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.ops.views import Permute, Reshape, Slice, embed
from gradkiln.sizes.dims import is_always_at_most, same_shape


def suits_strips(source: Node, axes: Axes) -> bool:
    """Return whether there is no window, and numbering the rows in one sequence keeps A's loads contiguous."""
    return all(map(_only_strides, axes)) and (len(axes) == 1 or not _is_contiguous_along_rows(source, len(axes)))


def gemm_in_strips(
    processor: Processor, node: Node, source: Node, weights: Node, axes: Axes, frozen: bool, layout: Order | None
) -> Node:
    """Multiply only the positions that a stride keeps. A strided data gradient is zero between them."""
    groups, rows = source.shape[: -len(axes) - 1], _kept_rows(source, axes)
    result = _product(processor, node, rows, weights, len(groups), frozen, layout)
    shape = (*groups, *(axis.size for axis in axes), weights.shape[-1])
    return embed(result, shape, [0] * len(shape), (*(1 for _ in groups), *(len(axis.phases) for axis in axes), 1))


def _product(
    processor: Processor, node: Node, source: Node, weights: Node, group_rank: int, frozen: bool, layout: Order | None
) -> Node:
    (K, N), groups, rows = weights.shape[-2:], source.shape[:group_rank], source.shape[group_rank:-1]
    problem = CpuGemmProblem(math.prod(groups), (Axis.plain(math.prod(rows)),), K, N, node.dtype, processor)
    counts, count = node.op.counts if isinstance(node.op, RaggedMatmul) else None, ragged_count(node)
    column_major = counts != "rows" and len(rows) == 1 and _is_contiguous_along_rows(source, 1)

    def build(blocking: Blocking, is_used: int) -> Node:
        b = weights
        if blocking.shared_pack:
            # The GEMM rounds the count of terms up to a whole vector, so the zeros that fill that are packed too.
            needed = [ew.add(count[0], blocking.tile.lanes)] if counts == "terms" else []
            b = pack(weights, group_rank, blocking.tile, *needed, is_used=1 if frozen else is_used)
        settings = {"group_rank": group_rank, "column_major": column_major, **label_and_flops(node)}
        kernel_op = StripGemm(blocking=blocking, counts=counts, layout=layout, **settings)
        return Node(kernel_op, [source, b, *count], (*groups, *rows, N), node.dtype)

    return fastest(options(build, strip_blockings, problem, frozen, column_major))


def _only_strides(axis: Axis) -> bool:
    """Return whether an axis has one tap, which never falls on padding."""
    if axis.kernel != 1 or axis.phases[0] != ((0, 0),):
        return False
    if len(axis.phases) > 1:
        return is_always_at_most((axis.source - 1) * len(axis.phases), axis.size - 1)
    return is_always_at_most((axis.size - 1) * axis.step, axis.source - 1)


def _kept_rows(source: Node, axes: Axes) -> Node:
    groups = source.shape[: -len(axes) - 1]
    shape = (*groups, *(axis.size if len(axis.phases) == 1 else axis.source for axis in axes), source.shape[-1])
    steps = (*(1 for _ in groups), *(axis.step for axis in axes), 1)
    if same_shape(shape, source.shape):
        return source
    return Node(Slice((0,) * len(shape), steps), [source], shape, source.dtype)


def _is_contiguous_along_rows(source: Node, row_rank: int) -> bool:
    return _laid_out(source).innermost in range(len(source.shape) - 1)[-row_rank:]


def _laid_out(x: Node) -> Node:
    """Return a view with the layout that it will be assigned. The views that a lowering has just made have none yet."""
    if not isinstance(x.op, Permute | Reshape):
        return x
    view = x.with_inputs([_laid_out(x.inputs[0])])
    return Node(x.op, view.inputs, x.shape, x.dtype, x.op.order(view))
