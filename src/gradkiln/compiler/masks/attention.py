"""Follows masks through attention: from the queries in use to the keys that they can see."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, reduce
from typing import NamedTuple

from gradkiln._dtypes import Shape, float32, int32
from gradkiln.compiler.masks import algebra
from gradkiln.compiler.masks.algebra import Literal, Mask, mask_of
from gradkiln.compiler.masks.flags import Flags
from gradkiln.graph.graph import Input
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops import elementwise as ew
from gradkiln.ops.attention import HEADS_INSIDE, AttentionPass, hiding_gap, is_visible
from gradkiln.ops.constants import Constant, fill, filled_with, iota
from gradkiln.ops.reduction import reduce as reduce_axes
from gradkiln.ops.views import Expand, Slice, expand, keep, swap_axes
from gradkiln.sizes.dims import is_one, same

# The axes of the batch and the sequence in attention's operands and results.
ROW_AXES = (0, 2)
_MAX_DISTINCT_MASKS = 4  # If layers have more, following them all would cost more than it saves.
_SWAPPED = dict(enumerate(HEADS_INSIDE))


class Part(NamedTuple):
    """One result of an attention pass, which holds all its results in one vector."""

    attention: Node
    number: int
    shape: Shape

    @staticmethod
    def of(node: Node) -> "Part | None":
        """Return the result that a node holds, if it is exactly one."""
        whole, start, step = node, 0, 1
        if isinstance(node.op, Slice):
            whole, start, step = node.inputs[0], node.op.starts[0], node.op.steps[0]
        if isinstance(whole.op, AttentionPass) and is_one(step):
            for number, shape in enumerate(whole.op.part_shapes(whole.inputs)):
                if same(start, 0) and same(node.size, math.prod(shape)):
                    return Part(whole, number, shape)
                start -= math.prod(shape)
        return None

    @property
    def _stored_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in HEADS_INSIDE)

    def flattened(self, mask: Mask) -> Mask:
        return algebra.reshaped(algebra.moved(mask, _SWAPPED), self._stored_shape, (math.prod(self.shape),))

    def rows(self, flat: Mask) -> Mask:
        mask = algebra.reshaped(flat, (math.prod(self.shape),), self._stored_shape)
        return algebra.along(algebra.moved(mask, _SWAPPED), ROW_AXES)


class _AttentionMask(NamedTuple):
    """What decides which keys a query sees. A bias that replaces a score hides the same keys as one that is added."""

    bias: Node
    is_causal: bool

    def visible(self) -> Node:
        """Return where a query sees a key in any head."""
        bias, shape = unexpanded(self.bias), self.bias.shape
        if self.is_causal:
            square = (1, 1, *shape[2:])
            bias = ew.where(ew.less(iota(square, 2), iota(square, 3)), -math.inf, bias)
        return any_along(is_visible(bias), [1])


@dataclass
class _Closure:
    """A set of positions, `literal`, that contains `queries`, and sees no key outside itself under any of `masks`."""

    queries: Mask
    masks: tuple[_AttentionMask, ...]
    shape: Shape
    literal: Literal


class SeenKeys:
    def __init__(self, flags: Flags) -> None:
        self._flags = flags
        self._closures: list[_Closure] = []
        self._can_hide = cache(can_hide)

    def __call__(self, attention: Node, queries: Mask) -> Mask:
        """Return the keys to which some of these queries give a weight."""
        mask, (batch, _, length, keys) = self._mask_of(attention), attention.inputs[3].shape
        if mask is None or not selects_positions(queries):
            return algebra.along(queries, [0])
        shape = (batch, 1, length, 1)
        if same(length, keys):
            closure = self._closure(mask, queries, shape)
            return mask_of(closure.literal) if closure else algebra.along(queries, [0])

        def make() -> Node:
            return keep(_seen(mask.visible(), algebra.as_flags(queries, shape), (batch, 1, keys, 1)))

        return mask_of(self._flags.literal((mask, queries), make, frozenset().union(*queries)))

    def _mask_of(self, attention: Node) -> _AttentionMask | None:
        assert isinstance(attention.op, AttentionPass)
        settings, bias = attention.op.settings, attention.inputs[3]
        if bias not in self._flags.early or settings.is_soft:
            return None
        return _AttentionMask(bias, settings.causal) if settings.causal or self._can_hide(bias) else None

    def _closure(self, mask: _AttentionMask, queries: Mask, shape: Shape) -> _Closure | None:
        """In self-attention, one layer's keys are the queries of the layer before. A closed set serves all layers."""
        literals, masks = frozenset().union(*queries), [mask]
        for known in self._closures:
            is_covered = algebra.is_within(queries, known.queries | mask_of(known.literal))
            if mask in known.masks and is_covered:
                return known
            if known.literal in literals and known.shape == shape:
                masks += known.masks  # Layers may alternate between masks, such as a local and a global one.
        distinct = tuple(dict.fromkeys(masks))
        if len(distinct) > _MAX_DISTINCT_MASKS:
            return None

        def make() -> Node:
            visible, own = reduce(ew.bitwise_or, (x.visible() for x in distinct)), algebra.as_flags(queries, shape)
            reached = ew.bitwise_or(own, _seen(visible, own, shape))
            # Under a sliding window each layer reaches further. Then every key that any query sees is taken.
            spreads = any_along(ew.bitwise_and(_seen(visible, reached, shape), ew.bitwise_not(reached)), [2])
            return keep(ew.bitwise_or(reached, _seen(visible, spreads, shape)))

        literal = self._flags.literal((distinct, queries), make, literals)
        self._closures.append(_Closure(queries, distinct, shape, literal))
        return self._closures[-1]


def selects_positions(queries: Mask) -> bool:
    """Return whether a mask tells the positions of a sequence apart, and not only whole samples."""
    return all(any(2 in literal.axes for literal in term) for term in queries)


def can_hide(bias: Node) -> bool:
    """Return whether a bias can be a mask. One that is made of parameters and small numbers only marks positions."""
    return any(map(_may_be_far_below_zero, ancestors([bias])))


def _may_be_far_below_zero(node: Node) -> bool:
    if isinstance(node.op, Input | Constant):
        return node.dtype.kind == "f" and getattr(node.op, "role", None) != "parameter"
    return node.dtype.kind == "f" and abs(filled_with(node) or 0) > hiding_gap(float32)


def unexpanded(x: Node) -> Node:
    if (value := filled_with(x)) is not None:
        return fill(value, (1,) * len(x.shape), x.dtype)
    return x.inputs[0] if isinstance(x.op, Expand) else x


def any_along(flags: Node, axes: Iterable[int]) -> Node:
    return ew.less(0, reduce_axes("max", ew.cast(flags, int32), axes))


def _seen(visible: Node, queries: Node, shape: Shape) -> Node:
    return expand(swap_axes(any_along(ew.bitwise_and(visible, queries), [2])), shape)
