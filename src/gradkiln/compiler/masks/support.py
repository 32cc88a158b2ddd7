"""Finds each array's *support*: the positions at which it can be nonzero. Zero times any number counts as zero."""

from collections.abc import Iterator, Sequence
from functools import reduce

from gradkiln._dtypes import boolean
from gradkiln.compiler.masks import algebra
from gradkiln.compiler.masks.algebra import EVERYWHERE, NOWHERE, Mask, intersection, union
from gradkiln.compiler.masks.attention import ROW_AXES, Part, SeenKeys
from gradkiln.compiler.masks.flags import Flags
from gradkiln.compiler.masks.softmax import SoftmaxKeys
from gradkiln.graph.graph import Input
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.attention import AttentionForward, AttentionKeyValueGradient
from gradkiln.ops.concatenation import Concatenate
from gradkiln.ops.constants import Fill, filled_with
from gradkiln.ops.indexing import Gather, Scatter
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.reduction import Reduce
from gradkiln.ops.views import Copy, Embed, Expand, Flip, Permute, Reshape, Slice
from gradkiln.sizes.dims import same

_VIEWS = Reshape | Permute | Expand | Slice | Flip | Copy
_UPSTREAM = 6  # the number of dy among the operands of attention's gradients


def preserved_axes(node: Node, operand: int) -> dict[int, int]:
    """Map each axis of an operand along which the node works slice by slice to the result's axis."""
    shape = node.inputs[operand].shape
    pairs = ((axis, node.op.preserved_axis(node, operand, axis)) for axis in range(len(shape)))
    return {axis: own for axis, own in pairs if own is not None and same(shape[axis], node.shape[own])}


def part_starts(node: Node) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yield the starts and steps with which each operand of a concatenation lies in the result."""
    assert isinstance(node.op, Concatenate)
    axes = range(len(node.shape))
    for part in node.op.ranges(node):
        yield tuple(part.start if axis == node.op.axis else 0 for axis in axes), (1,) * len(axes)


def computes_its_zeros(node: Node) -> bool:
    """Return whether the node's zeros come from its arithmetic, which an undefined operand would spoil."""
    return _absorbs_zero(node) or node.op is ew.exp


def _absorbs_zero(node: Node) -> bool:
    """Return whether the node is zero wherever a factor is. A user's own 0 / 0 must stay NaN."""
    return node.op is ew.mul or (node.op is ew.div and (node.origin.backward or bool(filled_with(node.inputs[1]))))


class Supports:
    def __init__(self, nodes: Sequence[Node], flags: Flags, seen_keys: SeenKeys) -> None:
        """Nodes that are not listed, such as those in loops, can be nonzero anywhere."""
        self._flags, self._seen_keys, self.softmax_keys = flags, seen_keys, SoftmaxKeys(flags)
        self._nonzero: dict[Node, Mask] = {}
        self._false: dict[Node, Mask] = {}
        for node in nodes:
            self._nonzero[node] = self._find_nonzero(node)
            if node.dtype == boolean and node in flags.early:
                self._false[node] = self._find_false(node)

    def of(self, node: Node) -> Mask:
        return self._nonzero.get(node, EVERYWHERE)

    def of_negation(self, condition: Node) -> Mask:
        return self._false.get(condition, EVERYWHERE)

    def queries_with_gradient(self, attention: Node) -> Mask:
        return algebra.along(self.of(attention.inputs[_UPSTREAM]), ROW_AXES)

    def _find_nonzero(self, node: Node) -> Mask:
        op, masks = node.op, list(map(self.of, node.inputs))
        if isinstance(op, Fill):
            return EVERYWHERE if op.value else NOWHERE
        if isinstance(op, ew.Pointwise):
            return self._of_pointwise(node, masks)
        if part := Part.of(node):
            return self._of_attention(part)
        if isinstance(op, _VIEWS | Embed | Gather) or (isinstance(op, Reduce) and op.kind == "sum"):
            return self._carried(node, masks[0])
        if isinstance(op, Concatenate):
            parts = zip(node.inputs, masks, part_starts(node), strict=True)
            return reduce(union, (self._flags.resized(mask, Embed(*at), x.shape, node.shape) for x, mask, at in parts))
        if isinstance(op, Scatter):
            written = self._flags.indexed(node.inputs[1], op.axis, node.shape[op.axis])
            return intersection(self._carried(node, masks[0]), written)
        if isinstance(op, Matmul):
            return intersection(self._carried(node, masks[0]), self._carried(node, masks[1], 1))
        is_data = isinstance(op, Input) and op.role in (None, "buffer", "tensor")
        return self._flags.where(node, is_zero=False) if is_data or node.dtype == boolean else EVERYWHERE

    def _of_pointwise(self, node: Node, masks: list[Mask]) -> Mask:
        op = node.op
        if op is ew.mul or op is ew.bitwise_and:
            return intersection(*masks)
        if op in (ew.add, ew.sub, ew.bitwise_or):
            return union(*masks)
        if op is ew.neg or isinstance(op, ew.Cast) or _absorbs_zero(node):
            return masks[0]
        if isinstance(op, ew.Where):
            return union(intersection(masks[0], masks[1]), intersection(self.of_negation(node.inputs[0]), masks[2]))
        if op is ew.exp:
            return self.softmax_keys.of_exponential(node)
        if node.dtype != boolean:
            return EVERYWHERE
        return self.of_negation(node.inputs[0]) if op is ew.bitwise_not else self._flags.where(node, is_zero=False)

    def _find_false(self, node: Node) -> Mask:
        if isinstance(node.op, _VIEWS):
            return self._carried(node, self.of_negation(node.inputs[0]))
        if node.op is ew.bitwise_not:
            return self.of(node.inputs[0])
        if node.op is ew.bitwise_and or node.op is ew.bitwise_or:
            return (union if node.op is ew.bitwise_and else intersection)(*map(self.of_negation, node.inputs))
        return self._flags.where(node, is_zero=True)

    def _of_attention(self, part: Part) -> Mask:
        op = part.attention.op
        if isinstance(op, AttentionForward):
            return EVERYWHERE
        queries = self.queries_with_gradient(part.attention)
        is_of_keys = isinstance(op, AttentionKeyValueGradient) or part.number > 0
        return part.flattened(self._seen_keys(part.attention, queries) if is_of_keys else queries)

    def _carried(self, node: Node, mask: Mask, operand: int = 0) -> Mask:
        """Return the positions of the result that read an operand at the positions of `mask`."""
        old = node.inputs[operand].shape
        if isinstance(node.op, Slice | Embed):
            return self._flags.resized(mask, node.op, old, node.shape)
        if mask == EVERYWHERE:
            return mask
        if isinstance(node.op, Reshape):
            return algebra.reshaped(mask, old, node.shape)
        return algebra.moved(mask, preserved_axes(node, operand))
