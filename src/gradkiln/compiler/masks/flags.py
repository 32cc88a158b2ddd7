"""Makes the bool arrays from which masks are built, each once, so that equal masks have equal formulas."""

import math
from collections.abc import Callable, Hashable, Iterable
from functools import reduce

from gradkiln._dtypes import Shape, boolean, int64
from gradkiln.compiler.masks import algebra
from gradkiln.compiler.masks.algebra import EVERYWHERE, NOWHERE, Literal, Mask, mask_of
from gradkiln.graph.graph import Graph, Input
from gradkiln.graph.node import Node, ancestors
from gradkiln.graph.recurrence import LoopStep
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.indexing import Scatter
from gradkiln.ops.views import Embed, Expand, Slice, expand, keep
from gradkiln.sizes.dims import is_one, same, typical


class Flags:
    """Flags come only from `early` nodes: those that need no product, loop or host call, nor a later phase's inputs.

    So they are cheap, and never depend on a value that they mask. They have at most `max_size` elements.
    """

    def __init__(self, graph: Graph, nodes: Iterable[Node], max_size: int) -> None:
        self._max_size = max_size
        self._made: dict[Hashable, Literal] = {}
        self._sources: dict[Node, list[Node]] = {}
        first_phase = set(ancestors([*graph.check_roots, *graph.phases[0].roots]) if graph.phases[1:] else nodes)
        self.early: set[Node] = set()
        for node in nodes:
            if isinstance(node.op, Input):
                is_early = node in first_phase
            else:
                is_plain = not (isinstance(node.op, HostCall | LoopStep) or node.op.flops(node))
                is_early = is_plain and self.early.issuperset(node.inputs)
            if is_early:
                self.early.add(node)

    def literal(self, key: Hashable, make: Callable[[], Node], made_from: Iterable[Literal] = ()) -> Literal:
        if key not in self._made:
            self._made[key] = literal = Literal.of(make())
            self._sources[literal.flags] = [each.flags for each in made_from]
        return self._made[key]

    def with_sources(self, masks: Iterable[Mask]) -> set[Node]:
        """Return the flags in these masks, and all that they were made from."""
        pending = [literal.flags for mask in masks for term in mask for literal in term]
        found: set[Node] = set()
        while pending:
            if (flags := pending.pop()) not in found:
                found.add(flags)
                pending += self._sources[flags]
        return found

    def where(self, x: Node, *, is_zero: bool) -> Mask:
        """Return the positions at which `x` is zero, or is not."""
        if x not in self.early or not self._suits(x.shape):
            return EVERYWHERE
        test = ew.equal if is_zero else ew.not_equal
        return mask_of(self.literal((x, is_zero), lambda: test(ew.widened(x), 0)))

    def indexed(self, index: Node, axis: int, size: int) -> Mask:
        """Return the positions along an axis of this size that a gather reads, or a scatter writes."""
        index = index.inputs[0] if isinstance(index.op, Expand) else index
        shape = (*index.shape[:axis], size, *index.shape[axis + 1 :])
        if index not in self.early or not self._suits(shape):
            return EVERYWHERE

        def make() -> Node:
            return ew.less(0, Node(Scatter(axis), [fill(1, index.shape, int64), index], shape, int64))

        return mask_of(self.literal((index, axis, shape), make))

    def resized(self, mask: Mask, view: Slice | Embed, old: Shape, new: Shape) -> Mask:
        """Return the mask of an array of the shape `new`, which `view` makes from one of the shape `old`."""
        changed = {axis for axis, size in enumerate(old) if not same(size, new[axis])}
        # A range of the last axis selects features, not rows, and would only lengthen the formulas.
        marks_range = isinstance(view, Embed) and (changed != {len(old) - 1} or len(old) == 1)
        results = []
        for term in algebra.terms_in_order(mask):
            affected = frozenset(literal for literal in term if literal.axes & changed)
            axes = changed.union(*(literal.axes for literal in affected))
            before, after = ([size if axis in axes else 1 for axis, size in enumerate(x)] for x in (old, new))
            is_worth_keeping = (affected or marks_range) and self._suits(tuple(after))
            made = [self._viewed(affected, view, tuple(before), tuple(after))] if is_worth_keeping else []
            results.append(mask_of(*(term - affected), *made))
        return reduce(algebra.union, results, NOWHERE)

    def _viewed(self, term: algebra.Term, view: Slice | Embed, old: Shape, new: Shape) -> Literal:
        def make() -> Node:
            return keep(Node(view, [expand(algebra.as_flags(mask_of(*term), old), old)], new, boolean))

        return self.literal((term, view, old, new), make, term)

    def _suits(self, shape: Shape) -> bool:
        """A single flag is left out. It is mostly a setting, such as a learning rate, and says nothing of rows."""
        return not is_one(size := math.prod(shape)) and typical(size) <= self._max_size
