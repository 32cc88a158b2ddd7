"""Finds the large arrays that a kernel streams through, so that it can prefetch them."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradkiln.graph.node import Node, ancestors
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.index import Index
from gradkiln.ops.tapes import Slot


@dataclass
class Streams:
    """Arrays that are presumably laid out like a row-major view. If one is not, prefetching it only wastes time."""

    body: FusedBody
    arrays: list[Node]

    @staticmethod
    def of_operand(body: FusedBody, operand: Node) -> "Streams":
        """Return the arrays from which an operand of a kernel op is loaded or computed."""
        return Streams(body, _like(operand, _leaves(body, [operand])))

    @staticmethod
    def of_epilogue(body: FusedBody) -> "Streams":
        """Return the arrays that are read or written along with the anchor's result."""
        fusion = body.fusion
        assert fusion.anchor is not None
        operands = [x for member in fusion.epilogue for x in member.inputs]
        operands += fusion.companion.inputs[1:] if fusion.companion else []
        return Streams(body, _like(fusion.anchor, [*_leaves(body, operands), *fusion.outputs.values()]))

    def prefetch(self, offset: Index) -> None:
        for buffer in dict.fromkeys(map(self.body.buffer, self.arrays)):
            self.body.k.prefetch(buffer, offset)


def _leaves(body: FusedBody, roots: list[Node]) -> list[Node]:
    reads, members = body.fusion.reads, body.fusion.members
    computed = ancestors(roots, lambda x: x not in reads and x not in members)
    used = {*roots, *(operand for node in computed for operand in node.inputs)}
    return [leaf for leaf in reads if leaf in used]


def _like(view: Node, arrays: Iterable[Node]) -> list[Node]:
    sized = (x for x in arrays if x.size == view.size and not isinstance(x.op, Slot))
    return [x for x in sized if x.innermost is not None and x.shape[x.innermost] == view.shape[-1]]
