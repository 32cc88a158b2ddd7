"""Finds the keys that a mask hides from all queries, in attention that is written out in basic operators."""

import math
from functools import cache

from gradkiln.compiler.masks.algebra import EVERYWHERE, Mask, mask_of
from gradkiln.compiler.masks.attention import any_along, can_hide, unexpanded
from gradkiln.compiler.masks.flags import Flags
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.attention import is_visible
from gradkiln.ops.constants import fill, filled_with
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.reduction import Reduce
from gradkiln.ops.views import Expand, Permute, Reshape, expand, keep

_MAX_STEPS = 8  # Scores are a few operators away from their product.


class SoftmaxKeys:
    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        # Layers that apply the same masks then arrive at the same bias.
        self._unexpanded, self._fill, self._can_hide = cache(unexpanded), cache(fill), cache(can_hide)
        self._shifts: dict[Node, Mask] = {}
        self._add, self._where = cache(ew.add), cache(ew.where)

    def of_maximum(self, node: Node) -> Mask:
        """Return the positions that can be the largest, if `of_exponential` has found the node in a softmax."""
        return self._shifts.get(node, EVERYWHERE)

    def _seen_keys(self, node: Node) -> Mask:
        rank = len(node.shape)
        if node.op != Reduce("max", (rank - 1,)) or rank < 3 or node in self._flags.early:
            return EVERYWHERE
        scores = node.inputs[0]
        bias = self._bias(scores, _MAX_STEPS)
        if bias is None or not self._can_hide(bias):
            return EVERYWHERE

        def make() -> Node:
            seen = any_along(is_visible(bias), range(1, rank - 1))
            # A sample without any key keeps them all, so that it gets the same NaN as before.
            seen = ew.bitwise_or(seen, ew.bitwise_not(any_along(seen, [rank - 1])))
            return keep(expand(seen, (*seen.shape[:-1], scores.shape[-1])))

        return mask_of(self._flags.literal((bias, scores.shape[-1]), make))

    def of_exponential(self, node: Node) -> Mask:
        """Return the positions that can be nonzero, if the node is `exp(scores - their maximum)`."""
        (shifted,) = node.inputs
        if shifted.op is not ew.sub or not isinstance(shifted.inputs[1].op, Expand):
            return EVERYWHERE
        scores, top = shifted.inputs[0], shifted.inputs[1].inputs[0]
        if isinstance(top.op, ew.Where) and _shifts_masked_rows_by_zero(top):
            top = top.inputs[2]
        return self._shifts.setdefault(top, self._seen_keys(top)) if top.inputs == (scores,) else EVERYWHERE

    def _bias(self, x: Node, steps: int) -> Node | None:
        """Return what `x` would be if its products were zero. Return None if it may hold masks of another form."""
        if x in self._flags.early:
            return self._unexpanded(x)
        zero = self._fill(0, (1,) * len(x.shape), x.dtype)
        if isinstance(x.op, Matmul):
            return zero
        selects = isinstance(x.op, ew.Where) and x.inputs[0] in self._flags.early
        scales = x.op in (ew.mul, ew.div) and filled_with(x.inputs[1]) is not None
        if not steps or not (selects or scales or x.op is ew.add or isinstance(x.op, Reshape | Permute)):
            return None
        parts = [self._bias(operand, steps - 1) for operand in x.inputs]
        if parts[0] is None or None in parts:
            return None
        if selects or x.op is ew.add:
            return (self._where if selects else self._add)(*parts)
        return zero if filled_with(parts[0]) == 0 else None


def _shifts_masked_rows_by_zero(shift: Node) -> bool:
    """Return whether a selection is `where(top == -inf, 0, top)`."""
    condition, zero, top = shift.inputs
    compares_top = condition.op is ew.equal and condition.inputs[0] is top
    return compares_top and filled_with(condition.inputs[1]) == -math.inf and filled_with(zero) == 0
