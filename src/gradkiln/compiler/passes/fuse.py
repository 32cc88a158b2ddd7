"""Fuses materialized values into kernels.

Nodes are visited in topological order. Each joins the kernel of a producer, or of a sibling that reads the same array,
if it can be computed there position by position and no other kernel has to run in between.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gradkiln._dtypes import Shape
from gradkiln._errors import UsageError
from gradkiln.compiler.compilation import Compilation
from gradkiln.compiler.passes.materialize import choose_materialized
from gradkiln.compiler.passes.stages import assign_stages
from gradkiln.graph.graph import Graph, is_state
from gradkiln.graph.node import AxisMap, Node, compose, innermost_axis, same_axes
from gradkiln.graph.recurrence import Scopes
from gradkiln.kernels.algorithms import KernelLibrary, KernelOp
from gradkiln.kernels.fusion import MIN_TRANSPOSED, Fusion, RunningRows
from gradkiln.ops.gates import Gate
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.reduction import Fold, Reduce, kept_shape
from gradkiln.ops.scan import RowAxes
from gradkiln.ops.tapes import FinishedTape, Put, Repeat
from gradkiln.ops.views import Copy
from gradkiln.sizes.dims import typical

# These bounds keep compile time linear in the size of the graph.
_MAX_MEMBERS = 48
_MAX_CYCLE_SEARCH = 64
_MAX_SIBLINGS = 4
# If either swapped axis is shorter than this, strided reads stay close enough to need no transpose kernel.
_MIN_TRANSPOSED_LENGTH = 5


@dataclass
class _Access:
    """The *leaves* of an expression, the stored values that it loads, each with its axis map to the expression."""

    reads: dict[Node, AxisMap | None] = field(default_factory=dict)
    uses_position: bool = False


def _merge(reads: dict[Node, AxisMap | None], more: Mapping[Node, AxisMap | None], axes: AxisMap | None) -> None:
    for leaf, leaf_axes in more.items():
        mapped = same_axes(leaf.shape) if leaf.size == 1 else compose(leaf_axes, axes)
        reads[leaf] = mapped if reads.get(leaf, mapped) == mapped else None


def _long_axes(shape: Shape) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size != 1]


def _drop_unit_axes(axes: AxisMap, shape: Shape) -> AxisMap:
    return tuple(None if size == 1 else axis for axis, size in zip(axes, shape, strict=True))


def _transposed_axis(node: Node, access: _Access) -> int | None:
    """Return the source's contiguous axis, if the node is a large copy that transposes everything that it reads."""
    if not isinstance(node.op, Copy) or node.typical_size < MIN_TRANSPOSED:
        return None
    old, new = node.inputs[0].innermost, node.innermost
    assert old is not None and new is not None
    large = {x: axes for x, axes in access.reads.items() if axes is None or x.typical_size >= node.typical_size}
    contiguous = {old if axes is None else axes[leaf.innermost or 0] for leaf, axes in large.items()}
    is_long = min(typical(node.shape[old]), _shared_run(node, node.inputs[0])) >= _MIN_TRANSPOSED_LENGTH
    return old if old != new and contiguous == {old} and is_long else None


def _shared_run(node: Node, other: Node) -> int:
    """Return the elements in the node's last axes that are adjacent in another layout too, as a filter's taps are."""
    mine, theirs = ([axis for axis in reversed(x.layout) if x.shape[axis] != 1] for x in (node, other))
    pairs = zip(mine, theirs[theirs.index(mine[0]) :], strict=False)
    return math.prod(typical(node.shape[axis]) for axis, _ in itertools.takewhile(lambda x: x[0] == x[1], pairs))


def fuse(c: Compilation) -> None:
    c.kernels = list(_Fuser(c.graph, c.backend.library, c.recomputed).run().items())


class _Fuser:
    def __init__(self, graph: Graph, library: KernelLibrary, recomputed: set[Node]) -> None:
        self._recomputed = recomputed
        self._graph, self._stages, self._library = graph, assign_stages(graph), library
        self._fusions: dict[Fusion, int] = {}
        self._producers: dict[Node, Fusion] = {}
        # A kernel that leaves partial results of its reductions maps to its *final fold*, which combines them.
        self._final_folds: dict[Fusion, Fusion] = {}
        self._consumers: dict[Fusion, set[Fusion]] = defaultdict(set)
        self._readers: dict[Node, list[Fusion]] = defaultdict(list)
        # This maps the first operand of a kernel op to the latest kernel whose anchor has it.
        self._hosts: dict[Node, Fusion] = {}
        self._scopes = Scopes()
        self._row_axes: dict[Node, int | None] = {}
        # These track the kernels that compute scalars from scalars alone, and the latest one in each `_scalar_group`.
        self._scalar_kernels: set[Fusion] = set()
        self._last_scalar_kernel: dict[tuple[int, bool], Fusion] = {}

    def run(self) -> dict[Fusion, int]:
        nodes = self._graph.nodes()
        materialized = choose_materialized(nodes, self._scopes, self._library.max_arguments)
        if not self._graph.fused:
            materialized.update(x for x in nodes if not (x.op.is_view or x.origin.algorithm) and x.op.computes)
        loops = {node.inputs[0]: node for node in nodes if isinstance(node.op, Repeat)}
        rows = {step: RowAxes(step) for step in loops if step.inputs}
        accesses: dict[Node, _Access] = {}
        for node in nodes:
            access = _Access(uses_position=node.op.uses_position)
            for number, operand in enumerate(node.inputs):
                axes = same_axes(operand.shape) if isinstance(node.op, Reduce) else node.op.axis_map(node, number)
                _merge(access.reads, accesses[operand].reads, axes)
                access.uses_position |= accesses[operand].uses_position or axes is None
            if (step := self._scopes.innermost(node)) in rows:
                rows[step].add(node)
                self._row_axes[node] = rows[step].axes.get(node)
            if node in materialized:
                if isinstance(node.op, Repeat | FinishedTape):
                    self._place_loop(node, access)
                elif isinstance(node.op, HostCall):
                    self._place_host_call(node, access)
                elif host := self._host_for(node, access):
                    host.companion = node
                    self._join(host, node, (None,) * len(node.shape), access)
                elif node.inputs and node.size and node.op.computes:
                    self._place(node, access)
                access = _Access({node: same_axes(node.shape)})
            accesses[node] = access
        self._choose_outputs()
        for fusion in self._fusions:
            self._find_running_rows(fusion, loops)
        return self._fusions

    def _place(self, node: Node, access: _Access) -> None:
        domain = node.inputs[0] if isinstance(node.op, Reduce) else node
        # A copy is not one of the user's operators, so it joins its producer even when fusion is off.
        may_join = self._graph.fused or isinstance(node.op, Copy | Put)
        group, transposed_from = self._scalar_group(node, access), _transposed_axis(node, access)
        has_own_loops = isinstance(node.op, KernelOp) or transposed_from is not None
        candidates = self._candidates(domain, access, group) if may_join and not has_own_loops else ()
        for fusion in candidates:
            axes = self._axis_map(fusion, domain, access)
            if axes is not None and self._fits(fusion, node, axes, access) and not self._closes_cycle(fusion, access):
                break
        else:
            fusion = Fusion(domain.shape, domain.layout, anchor=node if isinstance(node.op, KernelOp) else None)
            fusion.loop, fusion.transposed_from = self._scopes.innermost(node), transposed_from
            axes = same_axes(domain.shape)
            self._fusions[fusion] = self._stages[node]
            if fusion.anchor:
                self._hosts[node.inputs[0]] = fusion
            if group:
                self._scalar_kernels.add(fusion)
                self._last_scalar_kernel[group] = fusion
        self._join(fusion, node, axes, access)

    def _host_for(self, node: Node, access: _Access) -> Fusion | None:
        """Return the kernel that can compute a kernel op as its companion, if there is one."""
        if not isinstance(node.op, KernelOp) or not self._graph.fused:
            return None
        host = self._hosts.get(node.inputs[0])
        if not (host and host.anchor and host.companion is None and node.op.can_accompany(node, host.anchor)):
            return None
        if self._fusions[host] != self._stages[node] or host.loop is not self._scopes.innermost(node):
            return None
        reads_host = any(self._producers.get(leaf) is host for leaf in access.reads)
        return None if reads_host or self._closes_cycle(host, access) else host

    def _scalar_group(self, node: Node, access: _Access) -> tuple[int, bool] | None:
        """Return a scalar's group: its stage and whether it is a write. If launches are slow, a group shares a kernel.

        An optimizer has a few scalars for each parameter. Writes are grouped apart, since they wait for all readers.
        """
        is_scalar = self._library.has_slow_launches and node.size == 1 and not isinstance(node.op, Reduce | KernelOp)
        ready = (x.size == 1 and (not x.inputs or self._producers.get(x) in self._scalar_kernels) for x in access.reads)
        if is_scalar and all(ready):
            return None if self._scopes.of(node) else (self._stages[node], isinstance(node.op, Copy))
        return None

    def _place_loop(self, node: Node, access: _Access) -> None:
        """Represent a whole loop as one fusion of the enclosing scope, whose outputs are the finished tapes."""
        if isinstance(node.op, FinishedTape):
            self._join(self._producers[node.inputs[1]], node, (None,) * len(node.shape), _Access())
        else:
            fusion = Fusion((), (), anchor=node, loop=self._scopes.innermost(node))
            self._fusions[fusion] = self._stages[node]
            self._join(fusion, node, (), access)

    def _place_host_call(self, node: Node, access: _Access) -> None:
        """Give a host call a fusion of its own. Nothing joins it, because its anchor takes no epilogue."""
        if self._scopes.of(node):
            raise UsageError(f"{node.op.name} runs in Python, so it cannot be inside a scan or a recurrent layer.")
        if node.size:
            fusion = Fusion(node.shape, node.layout, anchor=node)
            self._fusions[fusion] = self._stages[node]
            self._join(fusion, node, same_axes(node.shape), access)

    def _find_running_rows(self, fusion: Fusion, loops: Mapping[Node, Node]) -> None:
        rows = {member: self._row_axes.get(member) for member in fusion.members}
        axis, *others = {None if axis is None else fusion.members[member][axis] for member, axis in rows.items()}
        if fusion.loop is not None and axis is not None and not others:
            fusion.running = RunningRows(axis, fusion.loop, *loops[fusion.loop].inputs[2:4])

    def _join(self, fusion: Fusion, node: Node, axes: AxisMap, access: _Access) -> None:
        outside = {leaf: along for leaf, along in access.reads.items() if self._producers.get(leaf) is not fusion}
        _merge(fusion.reads, outside, axes)
        for leaf in outside:
            self._readers[leaf].append(fusion)
            if leaf in self._producers:
                self._consumers[self._producers[leaf]].add(fusion)
        fusion.members[node], self._producers[node] = axes, fusion
        fusion.uses_position |= access.uses_position
        if isinstance(node.op, Reduce):
            self._start_reduction(fusion, node, _reduced_axes(node, axes))

    def _start_reduction(self, fusion: Fusion, node: Node, reduced: tuple[int, ...]) -> None:
        fusion.reduced = reduced
        fusion.whole_rows = fusion.anchor is None and self._library.keeps_rows_whole(fusion, reduced)
        if fusion.whole_rows:
            return
        if fusion not in self._final_folds:
            self._final_folds[fusion] = Fusion(kept_shape(fusion.shape, reduced), fusion.order, loop=fusion.loop)
            self._fusions[self._final_folds[fusion]] = self._fusions[fusion]
            self._consumers[fusion].add(self._final_folds[fusion])
        final_fold = self._producers[node] = self._final_folds[fusion]
        final_fold.members[node] = _drop_unit_axes(fusion.members[node], node.shape)

    def _candidates(self, domain: Node, access: _Access, group: tuple[int, bool] | None) -> Iterator[Fusion]:
        largest_first = sorted(access.reads, key=lambda leaf: (-leaf.typical_size, -leaf.serial))
        yield from dict.fromkeys(self._producers[leaf] for leaf in largest_first if leaf in self._producers)
        for leaf in largest_first:
            if leaf.typical_size >= domain.typical_size and (leaf.typical_size > 1 or is_state(leaf)):
                yield from reversed(self._readers[leaf][-_MAX_SIBLINGS:])
        if group in self._last_scalar_kernel:
            yield self._last_scalar_kernel[group]
        # In a loop, the launch overhead recurs in every step, so even unrelated work is worth fusing.
        if step := self._scopes.innermost(domain):
            yield from reversed(self._readers[step][-_MAX_MEMBERS:])

    def _axis_map(self, fusion: Fusion, domain: Node, access: _Access) -> AxisMap | None:
        """Map the node's axes to the fusion's: through an array that both use, or else by matching their shapes."""
        long_axes = _long_axes(domain.shape)
        for leaf, mine in access.reads.items():
            theirs = fusion.members[leaf] if self._producers.get(leaf) is fusion else fusion.reads.get(leaf)
            if mine is not None and theirs is not None and leaf.size == domain.size:
                pairs = dict(zip(mine, theirs, strict=True))
                return tuple(pairs.get(axis) for axis in range(len(domain.shape)))
        for shape in (fusion.shape, kept_shape(fusion.shape, fusion.reduced)):
            if [shape[axis] for axis in _long_axes(shape)] == [domain.shape[axis] for axis in long_axes]:
                pairs = dict(zip(long_axes, _long_axes(shape), strict=True))
                return tuple(pairs.get(axis) for axis in range(len(domain.shape)))
        return None

    def _fits(self, fusion: Fusion, node: Node, axes: AxisMap, access: _Access) -> bool:
        kernel_op = fusion.anchor.op if fusion.anchor else None
        if self._fusions[fusion] != self._stages[node] or len(fusion.members) >= _MAX_MEMBERS:
            return False
        if node in self._recomputed and not next(iter(fusion.members)).origin.backward:
            return False
        arrays = len(fusion.members) + len(fusion.reads.keys() | access.reads.keys())
        if arrays >= self._library.max_arguments and not isinstance(node.op, Gate):
            return False
        if kernel_op is not None and not (isinstance(kernel_op, KernelOp) and kernel_op.takes_epilogue):
            return False
        if fusion.transposed_from is not None or fusion.companion in access.reads:
            return False
        # In a ragged loop, a member without an axis of rows would keep the kernel from skipping finished rows.
        has_rows = (self._row_axes.get(x) is not None for x in (node, next(iter(fusion.members))))
        if fusion.loop is not self._scopes.innermost(node) or len(set(has_rows)) > 1:
            return False
        for leaf, leaf_axes in access.reads.items():
            inside = self._producers.get(leaf) is fusion
            if inside and compose(leaf_axes, axes) != _drop_unit_axes(fusion.members[leaf], leaf.shape):
                return False

        uncovered = set(_long_axes(fusion.shape)).difference(axes)
        if not isinstance(node.op, Reduce):
            if uncovered:
                return fusion.whole_rows and uncovered == set(fusion.reduced)
            return node.innermost is None or axes[node.innermost] == innermost_axis(fusion.shape, fusion.order)
        reduced = _reduced_axes(node, axes)
        if uncovered or fusion.reduced not in ((), reduced):
            return False
        return fusion.anchor is None or _partial_count(fusion.anchor, reduced) is not None

    def _closes_cycle(self, fusion: Fusion, access: _Access) -> bool:
        """Return whether `access` reads from a kernel that must run after `fusion`. If in doubt, return True."""
        sources = {self._producers[leaf] for leaf in access.reads if leaf in self._producers} - {fusion}
        seen, pending = {fusion}, [fusion]
        while pending and len(seen) <= _MAX_CYCLE_SEARCH:
            later = self._consumers[pending.pop()] - seen
            if later & sources:
                return True
            seen |= later
            pending += later
        return len(seen) > _MAX_CYCLE_SEARCH

    def _choose_outputs(self) -> None:
        roots = set(self._graph.roots)
        for fusion in self._fusions:  # A final fold comes after the fusion whose partial results it folds.
            for member in fusion.members:
                if self._producers[member] is not fusion or member in roots or self._readers[member]:
                    fusion.outputs[member] = member
            if final_fold := self._final_folds.get(fusion):
                count = _partial_count(fusion.anchor, fusion.reduced) if fusion.anchor else None
                for member in fusion.reductions:
                    self._leave_partials(fusion, final_fold, member, count or self._library.partial_count(fusion))

    def _leave_partials(self, fusion: Fusion, final_fold: Fusion, reduction: Node, count: int) -> None:
        assert isinstance(reduction.op, Reduce)
        shape, dtype, order = reduction.shape, reduction.dtype, (0, *(axis + 1 for axis in reduction.layout))
        partials = Node(reduction.op, reduction.inputs, (count, *shape), dtype, order, reduction.origin)
        fusion.outputs[reduction], final_fold.reads[partials] = partials, None
        final_fold.folds[reduction] = Node(Fold(reduction.op.kind, (0,)), [partials], (1, *shape), dtype)


def _reduced_axes(reduction: Node, axes: AxisMap) -> tuple[int, ...]:
    pairs = zip(axes, reduction.shape, strict=True)
    return tuple(sorted(axis for axis, size in pairs if axis is not None and size == 1))


def _partial_count(anchor: Node, reduced: tuple[int, ...]) -> int | None:
    assert isinstance(anchor.op, KernelOp)
    return anchor.op.partial_count(anchor, reduced)
