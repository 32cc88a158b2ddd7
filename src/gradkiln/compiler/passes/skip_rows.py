"""Makes matmuls skip the rows that cannot reach a result, such as padding, ignored labels and unread positions.

Two analyses of the whole step, gradients included, give each array its support and its demand (`compiler/masks/`). A
matmul then computes only the rows that are in both, and a weight's gradient sums only the rows that can be nonzero.
What follows a skipped row is *undefined*, and may even be NaN. So wherever an undefined value would be multiplied by
zero, a selection puts the zero in its place.
"""

import math
from collections import Counter
from functools import cache

from gradkiln._dtypes import Shape
from gradkiln.compiler.masks import algebra
from gradkiln.compiler.masks.algebra import EVERYWHERE, Mask
from gradkiln.compiler.masks.attention import SeenKeys, selects_positions, unexpanded
from gradkiln.compiler.masks.demand import Demands, Skip
from gradkiln.compiler.masks.flags import Flags
from gradkiln.compiler.masks.support import Supports, computes_its_zeros
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node, Origin, attributed_to, substitute
from gradkiln.graph.recurrence import Scopes
from gradkiln.ops import elementwise as ew
from gradkiln.ops.attention import AttentionPass
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.ragged import PackedRows
from gradkiln.ops.reduction import Reduce
from gradkiln.ops.views import expand, keep, swap_axes
from gradkiln.sizes.dims import typical

# Ordering the rows takes a few small kernels. With less work than this, they could cost a noticeable share of a step.
MIN_FLOPS = 10**8
# Each mask has such kernels of its own, so it must cover this share of the matmuls' work. An unrolled loop has a
# different mask in every step, and those would multiply its compile time.
MIN_SHARE = 0.01
_NO_LAYER = Origin("", backward=False)  # Masks are shared by many layers, and by both passes.


def _flops(nodes: list[Node]) -> int:
    return sum(typical(node.op.flops(node)) for node in nodes)


def skip_rows(graph: Graph) -> Graph:
    nodes = graph.nodes()
    matmuls = [node for node in nodes if isinstance(node.op, Matmul)]
    if not matmuls or _flops(matmuls) < MIN_FLOPS:
        return graph
    scopes = Scopes()
    in_loops = [node for node in nodes if scopes.of(node)]
    outside = [node for node in nodes if not scopes.of(node)]
    most_rows = max(typical(size) for x in matmuls for size in (math.prod(x.shape[:-1]), x.inputs[0].shape[-1]))
    flags = Flags(graph, nodes, most_rows)
    seen_keys = SeenKeys(flags)
    supports = Supports(outside, flags, seen_keys)
    whole = [*graph.roots, *(operand for node in in_loops for operand in node.inputs)]
    demands = Demands(outside, whole, flags, supports, seen_keys)
    work = Counter[tuple[Mask, int]]()
    for node, skip in demands.skips.items():
        work[_flattened(node, skip)] += _flops([node])
    least = MIN_SHARE * _flops(matmuls)
    worthwhile = {key: flops for key, flops in work.items() if flops >= least}
    if sum(worthwhile.values()) < MIN_FLOPS:
        return graph
    rule = _Rewriter(supports, demands, flags.with_sources(mask for mask, _ in worthwhile)).rewritten
    roots = substitute(graph.roots, (node for node in nodes if node.inputs and node not in flags.early), rule)
    return graph.with_roots(dict(zip(graph.roots, roots, strict=True)).__getitem__)


def _flattened(matmul: Node, skip: Skip) -> tuple[Mask, int]:
    """Return the mask along a single axis that numbers the rows or terms, and the length of that axis."""
    a, b = matmul.inputs
    shape = a.shape[:-1] if skip.counts == "rows" else b.shape[:1]
    return algebra.reshaped(skip.mask, shape, (math.prod(shape),)), math.prod(shape)


class _Rewriter:
    def __init__(self, supports: Supports, demands: Demands, used_flags: set[Node]) -> None:
        """All other flags count as true, in every mask. Both analyses then still hold, with larger sets."""
        self._supports, self._demands, self._used_flags = supports, demands, used_flags
        widened = {node: skip._replace(mask=self._widened(skip.mask)) for node, skip in demands.skips.items()}
        self._skips = {node: skip for node, skip in widened.items() if skip.mask != EVERYWHERE}
        self._undefined: set[Node] = set()  # the nodes that may be undefined at some positions
        self._stored, self._packed = cache(_stored), cache(_packed)
        # Attention's two gradient passes can be merged only if they keep the same operands.
        self._masked, self._hiding_queries = cache(self._selected), cache(self._bias_of_queries)

    def rewritten(self, node: Node, original: Node) -> Node:
        demands, reads_undefined = self._demands, not self._undefined.isdisjoint(original.inputs)
        if (reads_undefined or original in self._skips) and self._widened(demands.of(original)) != EVERYWHERE:
            self._undefined.add(original)
        if skip := self._skips.get(original):
            (a, b), rows = node.inputs, self._packed(*_flattened(node, skip))
            return rows.matmul(a, b) if skip.counts == "rows" else rows.weight_gradient(swap_axes(a), b)
        if not reads_undefined:
            return node
        if masks := list(map(self._widened, demands.operand_masks.get(original, ()))):
            neutral = node.op.identity(node.dtype) if isinstance(node.op, Reduce) else 0
            operands = zip(node.inputs, original.inputs, masks, strict=True)
            inputs = [self._masked(x, mask, neutral) if old in self._undefined else x for x, old, mask in operands]
            if _can_hide_queries(node, masks[0]):
                inputs[3] = self._hiding_queries(inputs[3], masks[0])
            return node.with_inputs(inputs)
        if computes_its_zeros(original):
            support = self._widened(self._supports.of(original))
            if not algebra.is_within(demands.of(original), support):
                return self._masked(node, support, 0)
        return node

    def _widened(self, mask: Mask) -> Mask:
        return algebra.mapped(mask, lambda literal: literal if literal.flags in self._used_flags else None)

    def _bias_of_queries(self, bias: Node, queries: Mask) -> Node:
        """Hide all keys from the other queries, since attention's kernels skip what is hidden."""
        flags = self._stored(queries, (bias.shape[0], 1, bias.shape[2], 1))
        return expand(ew.where(flags, unexpanded(bias), -math.inf), bias.shape)

    def _selected(self, x: Node, mask: Mask, elsewhere: float) -> Node:
        if mask == EVERYWHERE:
            return x
        axes = {axis for term in mask for literal in term for axis in literal.axes}
        return ew.where(
            self._stored(mask, tuple(n if axis in axes else 1 for axis, n in enumerate(x.shape))), x, elsewhere
        )


def _can_hide_queries(node: Node, queries: Mask) -> bool:
    if not isinstance(node.op, AttentionPass):
        return False
    settings = node.op.settings
    return settings.zeroes_masked_rows and not (settings.replaces or settings.is_soft) and selects_positions(queries)


def _stored(mask: Mask, shape: Shape) -> Node:
    with attributed_to(_NO_LAYER):
        return keep(expand(algebra.as_flags(mask, shape), shape))


def _packed(mask: Mask, size: int) -> PackedRows:
    with attributed_to(_NO_LAYER):
        return PackedRows(_stored(mask, (size,)))
