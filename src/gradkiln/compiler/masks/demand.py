"""Finds each array's *demand*: the positions whose values can reach a result. Elsewhere it may hold anything."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from gradkiln.compiler.masks import algebra
from gradkiln.compiler.masks.algebra import EVERYWHERE, NOWHERE, Mask, intersection, union
from gradkiln.compiler.masks.attention import Part, SeenKeys
from gradkiln.compiler.masks.flags import Flags
from gradkiln.compiler.masks.support import Supports, computes_its_zeros, part_starts, preserved_axes
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.attention import AttentionForward, AttentionPass
from gradkiln.ops.concatenation import Concatenate
from gradkiln.ops.indexing import Gather
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.reduction import Reduce
from gradkiln.ops.views import Embed, Permute, Reshape, Slice

# The operands of attention that have a row for each query (q, dy and its statistics), and for each key.
_BY_QUERY, _BY_KEY = (0, 6, 7, 8), (1, 2)


class Skip(NamedTuple):
    """The "rows" of a matmul that must be computed, or the "terms" of its sums that can be nonzero."""

    counts: Literal["rows", "terms"]
    mask: Mask


class Demands:
    """An operator without a rule here demands all of each slice that it reads, so it only ends the skipping."""

    def __init__(
        self, nodes: Sequence[Node], whole: Iterable[Node], flags: Flags, supports: Supports, seen_keys: SeenKeys
    ) -> None:
        """`whole` has the nodes that are demanded at every position."""
        self._flags, self._supports, self._seen_keys = flags, supports, seen_keys
        # An attention pass's demand is on its queries, not on the vector that holds its results.
        self._demands = dict.fromkeys(whole, EVERYWHERE)
        self.skips: dict[Node, Skip] = {}
        # These nodes mix positions, and need each operand to be neutral outside its mask.
        self.operand_masks: dict[Node, list[Mask]] = {}
        for node in reversed(nodes):
            if node not in flags.early:
                for operand, mask in zip(node.inputs, self._of_operands(node, self.of(node)), strict=True):
                    self._demands[operand] = union(self.of(operand), mask)

    def of(self, node: Node) -> Mask:
        return self._demands.get(node, NOWHERE)

    def _of_operands(self, node: Node, demand: Mask) -> list[Mask]:
        op, supports, count = node.op, self._supports, len(node.inputs)
        if isinstance(op, AttentionPass):
            self.operand_masks[node] = self._of_attention(node, demand)
            return self.operand_masks[node]
        if any(isinstance(x.op, AttentionForward) for x in node.inputs):
            return [part.rows(demand)] if (part := Part.of(node)) else [EVERYWHERE] * count
        if isinstance(op, ew.Where):
            condition = node.inputs[0]
            return [demand, *(intersection(demand, x(condition)) for x in (supports.of, supports.of_negation))]
        if isinstance(op, ew.Pointwise):
            return [intersection(demand, supports.of(node)) if computes_its_zeros(node) else demand] * count
        if type(op) is Matmul and len(node.inputs[1].shape) == 2 and (skip := self._skip(node, demand)):
            self.skips[node] = skip
            if skip.counts == "rows":
                return [skip.mask, EVERYWHERE]
            return [algebra.moved(skip.mask, {0: 1}), skip.mask]
        if isinstance(op, Reshape):
            return [algebra.reshaped(demand, node.shape, node.inputs[0].shape)]
        if isinstance(op, Slice | Embed):
            adjoint = Embed(op.starts, op.steps) if isinstance(op, Slice) else Slice(op.starts, op.steps)
            return [self._flags.resized(demand, adjoint, node.shape, node.inputs[0].shape)]
        if isinstance(op, Concatenate):
            parts = zip(node.inputs, part_starts(node), strict=True)
            return [self._flags.resized(demand, Slice(*at), node.shape, x.shape) for x, at in parts]
        masks = [_by_slices(node, operand, demand) for operand in range(count)]
        if isinstance(op, Gather):
            x, index = node.inputs
            masks[0] = intersection(masks[0], self._flags.indexed(index, op.axis, x.shape[op.axis]))
        elif isinstance(op, Matmul | Reduce):
            terms = self._terms(node) if isinstance(op, Matmul) else [supports.softmax_keys.of_maximum(node)]
            self.operand_masks[node], masks = terms, list(map(intersection, masks, terms))
        return masks

    def _terms(self, node: Node) -> list[Mask]:
        """Return the positions in both operands of a batched matmul at which a term of a sum can be nonzero."""
        if (rank := len(node.inputs[1].shape)) == 2:
            return [EVERYWHERE] * len(node.inputs)
        (a, b), batch = map(self._supports.of, node.inputs), {axis: axis for axis in range(rank - 2)}
        in_b = intersection(algebra.moved(a, batch | {rank - 1: rank - 2}), algebra.along(b, range(rank - 1)))
        return [algebra.moved(in_b, batch | {rank - 2: rank - 1}), in_b]

    def _skip(self, node: Node, demand: Mask) -> Skip | None:
        a, b = map(self._supports.of, node.inputs)
        rows = range(len(node.shape) - 1)
        terms = intersection(algebra.moved(a, {1: 0}), algebra.along(b, [0]))
        if len(rows) == 1 and terms != EVERYWHERE:
            return Skip("terms", terms)
        if len(rows) == 1 and node.origin.backward and isinstance(node.inputs[0].op, Permute):
            return None  # The rows of a weight's gradient are features, and it must take the weight's layout.
        in_use = intersection(algebra.along(demand, rows), algebra.along(a, rows))
        return Skip("rows", in_use) if in_use != EVERYWHERE else None

    def _of_attention(self, node: Node, demand: Mask) -> list[Mask]:
        is_forward = isinstance(node.op, AttentionForward)
        queries = demand if is_forward else self._supports.queries_with_gradient(node)
        masks = dict.fromkeys(_BY_QUERY[:1] if is_forward else _BY_QUERY, queries)
        masks |= dict.fromkeys(_BY_KEY, self._seen_keys(node, queries))
        return [masks.get(number, EVERYWHERE) for number in range(len(node.inputs))]


def _by_slices(node: Node, operand: int, demand: Mask) -> Mask:
    if demand == EVERYWHERE:
        return demand
    return algebra.moved(demand, {own: axis for axis, own in preserved_axes(node, operand).items()})
