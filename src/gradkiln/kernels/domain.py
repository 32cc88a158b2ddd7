"""What the loop nests of every device need to know of a fusion: its loops, and its reductions."""

from collections.abc import Sequence

from gradkiln.graph.node import AxisMap, Node, Reader
from gradkiln.kernels.fusion import Fusion, strides_along
from gradkiln.loops.index import ZERO, Position, unravel
from gradkiln.loops.values import Value
from gradkiln.ops.reduction import Reduce


def merged_axes(fusion: Fusion) -> list[list[int]]:
    """The domain's axes in loop order, with neighbours joined where every access treats them as one."""
    accesses: list[tuple[Node, AxisMap | None]] = [*fusion.reads.items()]
    accesses += [(member, fusion.members[member]) for member in fusion.outputs]
    all_strides = [strides_along(x, axes) for x, axes in accesses if axes is not None]
    regular = len(all_strides) == len(accesses) and not fusion.uses_position

    def joins(outer: int, inner: int) -> bool:
        adjacent = all(strides.get(outer, 0) == strides.get(inner, 0) * fusion.shape[inner] for strides in all_strides)
        skipped = fusion.running is not None and fusion.running.axis in (outer, inner)
        return regular and adjacent and not skipped and (outer in fusion.reduced) == (inner in fusion.reduced)

    runs: list[list[int]] = []
    for axis in fusion.order:
        if fusion.shape[axis] == 1:
            continue
        if runs and joins(runs[-1][-1], axis):
            runs[-1].append(axis)
        else:
            runs.append([axis])
    return runs or [[]]


def position_in(fusion: Fusion, runs: Sequence[Sequence[int]], loops: Position) -> Position:
    """From an index for each run of axes."""
    at = [ZERO] * len(fusion.shape)
    for run, index in zip(runs, loops, strict=True):
        for axis, part in zip(run, unravel(index, [fusion.shape[axis] for axis in run]), strict=True):
            at[axis] = part
    return tuple(at)


def operator_of(reduction: Node) -> Reduce:
    assert isinstance(reduction.op, Reduce)
    return reduction.op


def identity_of(reduction: Node) -> float:
    return operator_of(reduction).identity(reduction.dtype)


def passes_before(fusion: Fusion) -> dict[Node, int]:
    """For each member, how many passes over the row must end before it can be computed."""
    reductions, known = set(fusion.reductions), dict.fromkeys(fusion.reads, 0)

    def ready(node: Node) -> int:
        if node not in known:
            known[node] = 0 if node in fusion.folds else max(map(ready, node.inputs), default=0) + (node in reductions)
        return known[node]

    return {member: ready(member) for member in fusion.members}


def everywhere(value: Value) -> Reader:
    return lambda at: value
