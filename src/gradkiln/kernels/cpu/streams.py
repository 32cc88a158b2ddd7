"""Finds the large arrays that a kernel streams through, to prefetch them or to write them past the caches."""

from collections.abc import Iterable
from dataclasses import dataclass

from gradkiln._dtypes import float32
from gradkiln.graph.node import Node, ancestors
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.loops.index import Index
from gradkiln.ops.tapes import Slot
from gradkiln.ops.views import Copy
from gradkiln.sizes.dims import known_divisor

# Beside the kernel's inputs, a result of this size outgrows a usual last-level cache before anything reads it.
_MIN_UNCACHED_BYTES = 12 << 20


def uncached_outputs(body: FusedBody, processor: Processor) -> set[Node]:
    """Return the results that are best written straight to memory, which saves reading their old contents."""

    def suits(node: Node) -> bool:
        # A copy may be the caller's array, which need not be aligned. Memory that is reused in place is in cache.
        if isinstance(node.op, Copy | Slot) or body.is_written_in_place(node) or node.innermost is None:
            return False
        row_bytes = known_divisor(node.shape[node.innermost]) * node.dtype.itemsize
        fills_lines = row_bytes % CACHE_LINE == 0 and processor.lanes(float32) * node.dtype.itemsize >= CACHE_LINE
        return fills_lines and processor.vector_bytes == CACHE_LINE and node.typical_nbytes >= _MIN_UNCACHED_BYTES

    return {member for member, output in body.fusion.outputs.items() if output is member and suits(member)}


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
        outputs = (x for x in fusion.outputs.values() if x not in body.uncached)
        return Streams(body, _like(fusion.anchor, [*_leaves(body, operands), *outputs]))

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
