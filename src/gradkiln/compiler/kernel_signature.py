"""Recognises kernels that differ only in their arguments, so that they can share generated code."""

import operator
from collections import Counter
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from gradkiln.graph.node import Node, Operator
from gradkiln.kernels.fusion import Fusion, owner_of
from gradkiln.loops.index import dense_strides
from gradkiln.ops.tapes import Slot
from gradkiln.ops.views import Copy, Slice
from gradkiln.sizes.dims import is_dynamic


@dataclass
class KernelSignature:
    # The key holds everything that the fusion's code depends on.
    key: Hashable
    # The nodes that own the kernel's memory, in an order that is the same for all fusions with this key.
    owners: list[Node]
    # An array that is read through only one slice is passed from the start of that slice, so that the steps of an
    # unrolled loop share code. `shifts` has the byte offsets, and `slices` has the slices rebased to zero.
    shifts: dict[Node, int]
    slices: dict[Node, Operator]


def signature_of(fusion: Fusion, overwrites: Mapping[Node, Node], alignment: int) -> KernelSignature:
    numbers: dict[Node, int] = {}
    nodes: list[Node] = []
    uses = Counter[Node]()

    def number(node: Node) -> int:
        if node not in numbers:
            numbers[node] = len(nodes)
            nodes.append(node)
        return numbers[node]

    running = fusion.running
    head = (
        (fusion.shape, fusion.order, fusion.reduced, fusion.whole_rows, fusion.uses_position, fusion.anchor is None),
        fusion.transposed_from,
        tuple((number(member), axes) for member, axes in fusion.members.items()),
        tuple((number(leaf), axes) for leaf, axes in fusion.reads.items()),
        tuple((number(member), number(output)) for member, output in fusion.outputs.items()),
        running and (running.axis, *map(number, (running.step, running.order, running.counts))),
    )
    ops: dict[Node, Hashable] = {}
    described = []
    for node in nodes:  # `number` appends to the list during this loop.
        ops[node], operands = _as_seen_by(fusion, node)
        uses.update(operands)
        described.append((node.shape, node.dtype, node.order, tuple(map(number, operands))))

    owners = [owner_of(node, overwrites) for node in nodes]
    aliases = Counter(owners)
    shifts, slices = {}, {}
    for node, op in ops.items():
        if isinstance(op, Slice) and (x := node.inputs[0]) in fusion.reads and not isinstance(x.op, Slot):
            owner = owners[numbers[x]]
            shift = sum(map(operator.mul, op.starts, dense_strides(x.shape, x.layout))) * x.dtype.itemsize
            if uses[x] == aliases[owner] == 1 and not is_dynamic(shift) and shift % alignment == 0:
                shifts[owner] = shift
                slices[node] = replace(op, starts=(0,) * len(op.starts))
    indices = {owner: index for index, owner in enumerate(aliases)}
    key = head, tuple(described), tuple((ops | slices).values()), tuple(indices[owner] for owner in owners)
    return KernelSignature(key, list(indices), shifts, dict(slices))


def _as_seen_by(fusion: Fusion, node: Node) -> tuple[Hashable, tuple[Node, ...]]:
    """Return a node's operator and operands, reduced to what affects the fusion's code."""
    if node in fusion.folds:
        return "folded", (fusion.folds[node],)
    is_computed_here = node in fusion.members or node in fusion.folds.values()
    is_loaded = node in fusion.reads or (node.op.is_materialized and not is_computed_here)
    if isinstance(node.op, Slot):
        return ("slot", is_loaded, node.op.shift), node.inputs[: 2 if is_loaded else 3]
    # Copy operators compare by identity, but all of them generate the same code.
    return ("loaded", ()) if is_loaded else ("copy" if isinstance(node.op, Copy) else node.op, node.inputs)
