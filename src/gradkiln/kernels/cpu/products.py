"""Matrix products, and all else that can be viewed as one, as the CPU's routines."""

import math
from collections.abc import Container

from gradkiln.graph.node import Node, Order
from gradkiln.kernels.axes import Axis
from gradkiln.kernels.cpu.blocking import Problem, estimate_outer_sum, estimate_product
from gradkiln.kernels.cpu.gates import GateProducts, block_gates
from gradkiln.kernels.cpu.outer_sum import OuterSum
from gradkiln.kernels.cpu.packing import pack
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.cpu.product import Product, ProductOfFirstRows, ProductOfFirstTerms
from gradkiln.kernels.products import (
    add_splits,
    describing,
    ragged_count,
    splits_then_groups_inside,
    wants_columns_first,
)
from gradkiln.ops import elementwise as ew
from gradkiln.ops.gates import Gates
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.ops.views import reshape, swap_axes


def product(
    processor: Processor,
    node: Node,
    source: Node,
    weights: Node,
    axes: tuple[Axis, ...],
    steady: bool,
    layout: Order | None = None,
) -> Node:
    """(*groups, *axes, depth) with (*groups, *kernel, depth, columns)."""
    groups, (depth, columns) = source.shape[: -len(axes) - 1], weights.shape[-2:]
    _, blocking = estimate_product(Problem(math.prod(groups), axes, depth, columns, node.dtype, processor), steady)
    counts, count = node.op.counts if isinstance(node.op, RaggedMatmul) else None, ragged_count(node)
    if blocking.shared_pack:
        # Whole chunks of terms are multiplied, so the zeros that fill the last one are packed too.
        terms = [ew.add(count[0], blocking.depth)] if counts == "terms" else []
        weights = pack(weights, len(groups), blocking.tile, *terms)
    kind = {None: Product, "rows": ProductOfFirstRows, "terms": ProductOfFirstTerms}[counts]
    routine = kind(blocking=blocking, layout=layout, **describing(node))
    return Node(routine, [source, weights, *count], (*groups, *(axis.size for axis in axes), columns), node.dtype)


def outer_sum(processor: Processor, node: Node, source: Node, upstream: Node, axes: tuple[Axis, ...]) -> Node:
    """(groups, *kernel, depth, columns), laid out with the groups beside the columns, as weights are."""
    groups, depth, columns = source.shape[0], source.shape[-1], upstream.shape[-1]
    _, blocking = estimate_outer_sum(Problem(groups, axes, depth, columns, node.dtype, processor))
    shape = (blocking.splits, groups, *(axis.kernel for axis in axes), depth, columns)
    routine = OuterSum(blocking=blocking, layout=splits_then_groups_inside(len(shape)), **describing(node))
    return add_splits(Node(routine, [source, upstream, *ragged_count(node)], shape, node.dtype))


def split_matmul(processor: Processor, node: Node, steady: Container[Node]) -> Node:
    source, upstream = swap_axes(node.inputs[0]), node.inputs[1]
    swapped = wants_columns_first(node)
    if swapped:
        source, upstream = upstream, source
    operands = [reshape(x, (1, *x.shape)) for x in (source, upstream)]
    result = outer_sum(processor, node, operands[0], operands[1], (Axis.plain(source.shape[0]),))
    result = reshape(result, result.shape[-2:])
    return swap_axes(result) if swapped else result


def tiled_gates(processor: Processor, node: Node, steady: Container[Node]) -> Node:
    assert isinstance(node.op, Gates)
    parts, weights = node.inputs[: node.op.parts], node.inputs[node.op.parts :]
    blocking = block_gates(node.shape[0], len(weights), weights[0].shape, node.dtype, processor)
    routine = GateProducts(parts=len(parts), blocking=blocking, **describing(node))
    return Node(routine, [*parts, *(pack(w, 0, blocking.strip) for w in weights)], node.shape, node.dtype)


def can_split(node: Node) -> bool:
    return len(node.shape) == 2 and node.op != RaggedMatmul("rows")


def is_deep(node: Node) -> bool:
    """Whether a product has the shape of a dense layer's weight gradient over a large batch."""
    a = node.inputs[0]
    return a.shape[-1] >= max(1024, 4 * max(node.shape)) and (a.innermost == 0 or a.shape[-1] > 16384)
