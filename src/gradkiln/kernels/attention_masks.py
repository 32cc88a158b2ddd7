"""How the attention kernels of every device apply masks."""

import math
from collections.abc import Callable, Sequence

from gradkiln._dtypes import int32
from gradkiln.graph.node import Node, ancestors
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops import half
from gradkiln.loops.index import ZERO, Index, Position
from gradkiln.loops.values import Value, index_value, literal, select
from gradkiln.ops import elementwise as ew
from gradkiln.ops.attention import AttentionOptions, AttentionPass, is_visible
from gradkiln.ops.constants import Fill, filled_with, iota
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import expand, take_ranges
from gradkiln.sizes.ranges import whole


def visible_ranges(node: Node, axis: int) -> list[Node]:
    """Return the range of keys that each query sees (`axis` 3), or of queries that see each key (2), from the bias.

    The results are its begin, its end, and whether the bias is 0 and replaces no score in all of it. They have the
    bias's shape, with 1 along `axis`. An empty range begins at the length and ends at 0. Heads that share a mask share
    the work, and so do layers, once common subexpressions are merged. Without a bias, there are no results.
    """
    assert isinstance(node.op, AttentionPass)
    settings, bias = node.op.settings, node.inputs[3]
    if settings.is_soft or (filled_with(bias) == 0 and not settings.has_mask):
        return []
    masks = [bias, node.inputs[-1]] if settings.has_mask else [bias]
    varying = {axis, *((2, 3) if settings.causal else ())}.union(*map(_varying_axes, masks))
    part = [whole(size if number in varying else 1) for number, size in enumerate(bias.shape)]
    distinct, *replaced = (take_ranges(x, part) for x in masks)
    if settings.causal:
        distinct = ew.where(ew.less(iota(distinct.shape, 2), iota(distinct.shape, 3)), -math.inf, distinct)
    is_hidden = ew.bitwise_not(is_visible(distinct))
    positions, length = ew.cast(iota(distinct.shape, axis), int32), bias.shape[axis]
    begin = reduce("min", ew.where(is_hidden, length, positions), [axis])
    end = reduce("max", ew.where(is_hidden, 0, ew.add(positions, 1)), [axis])
    is_zero = ew.where(replaced[0], False, ew.equal(distinct, 0)) if replaced else ew.equal(distinct, 0)
    is_plain = ew.less_equal(ew.sub(end, begin), reduce("sum", ew.cast(is_zero, int32), [axis]))
    return [expand(x, (*bias.shape[:axis], 1, *bias.shape[axis + 1 :])) for x in (begin, end, is_plain)]


def _varying_axes(x: Node) -> set[int]:
    """Return the axes along which an array may vary. Along the others, it is a broadcast."""
    axes: dict[Node, set[int]] = {}
    for node in ancestors([x], _follows_its_operands):
        axes[node] = set()
        for number, operand in enumerate(node.inputs):
            mapped = node.op.axis_map(node, number) or ()
            axes[node] |= {to for axis in axes.get(operand, range(len(mapped))) if (to := mapped[axis]) is not None}
    return axes.get(x, set(range(len(x.shape))))


def _follows_its_operands(node: Node) -> bool:
    if not node.inputs or node.op.uses_position or node.op.is_materialized:
        return isinstance(node.op, Fill)
    is_elementwise = node.op.is_view or isinstance(node.op, ew.Pointwise)
    return is_elementwise and all(node.op.axis_map(node, n) is not None for n in range(len(node.inputs)))


def with_ranges(node: Node, ranges: Sequence[Node]) -> list[Node]:
    """Return the operands of a pass, with `ranges` inserted before the optional last one."""
    assert isinstance(node.op, AttentionPass)
    return [*node.inputs[: node.op.operand_count], *ranges, *node.inputs[node.op.operand_count :]]


def unless_replaced(settings: AttentionOptions, value: Value, at: Position, read_mask: Callable[[], Value]) -> Value:
    """Return `value`, or zero at the positions where a bias replaces the score."""
    if not settings.replaces:
        return value
    return select(read_mask() if settings.has_mask else _is_later(at), literal(0, value.dtype), value)


def finished_score(settings: AttentionOptions, score: Value, at: Position) -> Value:
    """Return the score with the causal bias applied, rounded to half precision if the settings ask for that."""
    if settings.causal:
        later = score + settings.causal_bias if settings.is_soft else literal(-math.inf, score.dtype)
        score = select(_is_later(at), later, score)
    return score if settings.rounding is None else half.to_float32(half.from_float32(score, settings.rounding))


def causal_lookahead(settings: AttentionOptions, node: Node, body: FusedBody, batch: Index, head: Index) -> Index:
    """Return how far ahead of a query a key can be, in causal attention, and still get a nonzero weight."""
    if not settings.is_soft:
        return ZERO
    keys = node.inputs[3].shape[3]
    return (~body.value(node.inputs[-1], (batch, head, ZERO, ZERO))).astype(int32).as_index(0, 1) * keys


def _is_later(at: Position) -> Value:
    query, key = (index_value(index).astype(int32) for index in at[2:])
    return key > query
