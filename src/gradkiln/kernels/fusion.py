"""The nodes that one kernel computes, and the code for their values at one position."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from functools import partial

from gradkiln._dtypes import Shape
from gradkiln.graph.node import AxisMap, Node, Operator, Order, Reader
from gradkiln.graph.recurrence import LoopStep
from gradkiln.kernels.stored_parts import StoredParts
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, dense_strides, dot
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value
from gradkiln.ops.concatenation import Concatenate
from gradkiln.ops.reduction import Reduce
from gradkiln.ops.tapes import FinishedTape, Slot

# An array with fewer elements fits in cache, so strided reads of it cost less than a separate transpose.
MIN_TRANSPOSED = 4096


@dataclass(frozen=True)
class RunningRows:
    """The sequences of a batch that have not ended: the first `counts[step]` of `order`. Kernels may skip the rest."""

    axis: int
    step: Node
    order: Node
    counts: Node


@dataclass(eq=False)
class Fusion:
    """Nodes that are computed together, over one grid of positions: the domain.

    A member covers the whole domain, or reduces it over `reduced`. If `whole_rows`, a task finishes its reductions
    itself, and further members may use them, with the domain's shape or the reduced one. If not, each reduction leaves
    partial results, which a later fusion folds. Nodes between the members and `reads` are recomputed inline.
    """

    shape: Shape
    order: Order
    # The members in topological order, each with the domain axis of each of its axes. A reduction has its operand's.
    members: dict[Node, AxisMap] = field(default_factory=dict)
    # The first member, if it brings its own loop nest. The other members are then its epilogue.
    anchor: Node | None = None
    # A second kernel op, which the anchor's loop nest computes and stores too. It is a member with no domain axes.
    companion: Node | None = None
    reduced: tuple[int, ...] = ()
    whole_rows: bool = False
    # The nodes that the kernel loads, each with the domain axes that it follows, or None for an irregular access.
    reads: dict[Node, AxisMap | None] = field(default_factory=dict)
    uses_position: bool = False
    # The members that are stored, each with the node that owns the memory: itself, or its partial results.
    outputs: dict[Node, Node] = field(default_factory=dict)
    # Reductions that an earlier kernel began, each with the node that folds its partial results.
    folds: dict[Node, Node] = field(default_factory=dict)
    # The step node of the innermost loop that contains this fusion.
    loop: Node | None = None
    running: RunningRows | None = None
    # If the fusion is a single copy that changes the contiguous axis, this is its operand's contiguous axis.
    transposed_from: int | None = None

    @property
    def epilogue(self) -> list[Node]:
        return [node for node in self.members if node is not self.anchor and node is not self.companion]

    @property
    def reductions(self) -> list[Node]:
        return [node for node in self.members if isinstance(node.op, Reduce) and node not in self.folds]

    def covers_domain(self, node: Node) -> bool:
        """Return whether a member has an element at every position, unlike a reduction and what derives from it."""
        axes = {axis for axis, size in zip(self.members[node], node.shape, strict=True) if size != 1}
        return axes.issuperset(self.reduced)


class FusedBody:
    """Emits the loads, arithmetic and stores of a fusion, inside loops that the caller has opened."""

    def __init__(
        self, k: Builder, fusion: Fusion, overwrites: Mapping[Node, Node], ops: Mapping[Node, Operator]
    ) -> None:
        """`overwrites` maps outputs to the inputs whose memory they reuse. `ops` overrides some nodes' operators."""
        self.k, self.fusion = k, fusion
        self.buffers: dict[Node, Buffer] = {}
        # Readers of the members that the loop nest computes itself: the anchor, and finished reductions.
        self.given: dict[Node, Reader] = {}
        # The members that `store_members` writes past the caches.
        self.uncached: Container[Node] = ()
        # Whether the device can pick one of a kernel's arguments by a number that it has computed.
        self.indexes_arguments = False
        self._overwrites, self._ops = overwrites, ops
        self._stored_parts: dict[Node, StoredParts | None] = {}

    def buffer(self, node: Node) -> Buffer:
        # An output and the input that it overwrites are one argument, so that arguments never overlap.
        owner = owner_of(node, self._overwrites)
        if owner not in self.buffers:
            self.buffers[owner] = self.k.argument(node.dtype)
        return self.buffers[owner]

    def is_written_in_place(self, node: Node) -> bool:
        return node in self._overwrites

    def readers(self, node: Node) -> list[Reader]:
        return [partial(self.value, operand) for operand in node.inputs]

    def value(self, node: Node, at: Position) -> Value:
        if node in self.given:
            return self.given[node](at)
        return self.k.memoize((node, at), lambda: self._compute(node, at))

    def _compute(self, node: Node, at: Position) -> Value:
        if node in self.fusion.reads or isinstance(node.op, LoopStep):
            return self.k.load(self.buffer(node), self._offset(node, at))
        if node in self.fusion.folds:
            return self.value(self.fusion.folds[node], (ZERO, *at))
        if self.indexes_arguments and isinstance(node.op, Concatenate):
            if node not in self._stored_parts:
                self._stored_parts[node] = StoredParts.of(node, self.fusion.reads)
            if (parts := self._stored_parts[node]) and (value := parts.load(self.k, at, self.buffer)):
                return value
        return self._ops.get(node, node.op).body(self.k, node, at, self.readers(node))

    def _offset(self, node: Node, at: Position) -> Index:
        if not isinstance(node.op, Slot):
            return offset_in(node, at)
        tape, number = node.inputs[:2]
        slots, shift, number_at = tape.shape[0], node.op.shift, at if number.shape else ()
        slot = self.value(number, number_at)
        # A tape of one or two slots is a ring buffer.
        slot = (slot + shift) & (slots - 1) if slots in (1, 2) else slot + shift
        index = self.k.memoize((number, number_at, slots, shift), lambda: slot.as_index(0, slots - 1))
        return offset_in(tape, (index, *at))

    def rows_to_compute(self, axis: int) -> Index:
        """Return how many positions along a domain axis must be computed. `row` maps their numbers to positions."""
        running, size = self.fusion.running, self.fusion.shape[axis]
        if running is None or running.axis != axis:
            return Index(size)
        step = self.value(running.step, ()).as_index(0, running.counts.size - 1)
        return self.k.load(self.buffer(running.counts), step).as_index(0, size)

    def row(self, axis: int, number: Index) -> Index:
        running, size = self.fusion.running, self.fusion.shape[axis]
        if running is None or running.axis != axis:
            return number
        return self.k.load(self.buffer(running.order), number).as_index(0, size - 1)

    def position(self, member: Node, at: Position, shape: Shape | None = None) -> Position:
        """Return the member's own position that corresponds to the domain's position `at`."""
        pairs = zip(self.fusion.members[member], shape or member.shape, strict=True)
        return tuple(ZERO if axis is None or size == 1 else at[axis] for axis, size in pairs)

    def member(self, member: Node, at: Position) -> Value:
        return self.value(member, self.position(member, at))

    def term(self, reduction: Node, at: Position) -> Value:
        """Return the element that a reduction takes in at the domain's position `at`."""
        operand = reduction.inputs[0]
        return self.value(operand, self.position(reduction, at, operand.shape))

    def store(self, node: Node, at: Position, value: Value) -> None:
        self.k.store(self.buffer(node), self._offset(node, at), value)

    def store_members(self, values: Mapping[Node, Value], at: Position) -> None:
        """Store the outputs among `values`. They are all computed first, since one may overwrite another's input."""
        for member, value in values.items():
            if member in self.uncached:
                self.k.store_past_caches(self.buffer(member), self._offset(member, self.position(member, at)), value)
            elif member in self.fusion.outputs:
                self.store(member, self.position(member, at), value)

    def store_partial(self, reduction: Node, slot: Index, at: Position, value: Value) -> None:
        self.store(self.fusion.outputs[reduction], (slot, *self.position(reduction, at)), value)


def owner_of(node: Node, overwrites: Mapping[Node, Node]) -> Node:
    """Return the node that owns the memory in which `node` is stored."""
    return node.inputs[0] if isinstance(node.op, Slot | FinishedTape) else overwrites.get(node, node)


def offset_in(node: Node, at: Position) -> Index:
    return dot(at, dense_strides(node.shape, node.layout))


def strides_along(node: Node, axes: AxisMap) -> dict[int | None, int]:
    """Return the node's stride, in elements, along each domain axis that it follows."""
    strides = dense_strides(node.shape, node.layout)
    return {axis: stride for axis, stride, size in zip(axes, strides, node.shape, strict=True) if size != 1}
