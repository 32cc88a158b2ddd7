"""Concatenation of arrays along an axis."""

import itertools
from collections.abc import Sequence

import numpy as np

from gradkiln._dtypes import Array
from gradkiln.graph.node import AlongAxis, Node, Reader
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, lane, lanes_of
from gradkiln.loops.values import Value, index_value, literal, select, within
from gradkiln.ops.constants import fill, filled_with
from gradkiln.ops.views import Embed, take_range
from gradkiln.sizes.dims import is_always_at_most, same, typical
from gradkiln.sizes.ranges import between, length_of, whole

# More parts are concatenated as a tree, so that an element passes through few branches however many there are.
MAX_PARTS = 8


class Concatenate(AlongAxis):
    is_view = True

    def ranges(self, node: Node) -> list[range]:
        """Return the range of each operand along the axis."""
        ends = itertools.accumulate((x.shape[self.axis] for x in node.inputs), initial=0)
        return list(itertools.starmap(between, itertools.pairwise(ends)))

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays, self.axis)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [take_range(dy, self.axis, part) for part in self.ranges(node)]

    def reads(self, node: Node, operand: int) -> float:
        return node.inputs[operand].typical_size / node.typical_size

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        along, parts = at[self.axis], self.ranges(node)

        def moved(index: Index) -> Position:
            return (*at[: self.axis], index, *at[self.axis + 1 :])

        width, strided = along.lanes, along.strided()
        first = strided[0] if strided and (width == 1 or strided[1] == 1) else None
        pieces = zip(node.inputs, operands, parts, strict=True)
        reached = [each for each in pieces if not (along.is_at_least(each[2].stop) or along.is_below(each[2].start))]
        if first is not None and first % width == ZERO and all(length_of(part) % width == 0 for part in parts):
            # No vector straddles two parts, so a branch picks one.
            result = k.register(literal(0, node.dtype, lanes_of(at)))
            for _, read, part in reached:
                with k.when(within(first - part.start, length_of(part))):
                    vector = ((first - part.start) // width).clamp(length_of(part) // width)
                    k.assign(result, read(moved(vector * width + lane(width))))
            return k.read(result)
        value = literal(0, node.dtype)
        for x, read, part in reached:
            has_begun = index_value(along) >= part.start
            value = select(has_begun, k.padded(read, moved(along - part.start), x.shape, 0), value)
        return value


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    """Concatenate parts that have the same type, and the same shape apart from `axis`."""
    parts = [x for x in parts if x.shape[axis]] or parts[:1]
    if len(parts) > MAX_PARTS:
        parts = [concatenate(half, axis) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :])]
    if len(parts) == 1:
        return parts[0]
    shape = (*parts[0].shape[:axis], sum(x.shape[axis] for x in parts), *parts[0].shape[axis + 1 :])
    return Node(Concatenate(axis), parts, shape, parts[0].dtype)


def parts_of(x: Node, axis: int) -> dict[range, Node]:
    """Return the parts that `x` was concatenated from along an axis, by range; or `x` itself as the only part."""
    if isinstance(x.op, Concatenate) and x.op.axis == axis:
        return dict(zip(x.op.ranges(x), x.inputs, strict=True))
    return {whole(x.shape[axis]): x}


def concatenate_if_disjoint(terms: Sequence[Node]) -> Node | None:
    """Return the sum of zero-padded parts as a concatenation, if they are disjoint, as in the gradient of a split."""
    axes, placed, like = set(), [], terms[0]
    for x in terms:
        if isinstance(x.op, Concatenate):
            axes.add(x.op.axis)
            placed += [item for item in parts_of(x, x.op.axis).items() if filled_with(item[1]) != 0]
        elif isinstance(x.op, Embed) and (found := x.op.single_axis_range(x)):
            axes.add(found[0])
            placed.append((found[1], x.inputs[0]))
        else:
            return None
    axis, reached = axes.pop(), 0
    parts: list[Node] = []

    def zeros(stop: int) -> Node:
        return fill(0, (*like.shape[:axis], stop - reached, *like.shape[axis + 1 :]), like.dtype)

    def can_fill(stop: int) -> bool:
        """Return whether the gap up to `stop` is empty in every run, or in none."""
        return same(stop, reached) or is_always_at_most(reached + 1, stop)

    for place, part in sorted(placed, key=lambda item: typical(item[0].start)):
        if axes or not can_fill(place.start):
            return None
        parts += [zeros(place.start), part]
        reached = place.stop
    return concatenate([*parts, zeros(like.shape[axis])], axis) if can_fill(like.shape[axis]) else None
