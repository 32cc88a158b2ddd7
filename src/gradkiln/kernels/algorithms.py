"""What the compiler needs from a device's kernels: algorithms for heavy operators, and loop nests for the rest."""

from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, field
from enum import IntFlag
from typing import Protocol

from gradkiln.graph.node import Node, Operator, Order
from gradkiln.kernels.fusion import FusedBody, Fusion
from gradkiln.loops.builder import Builder
from gradkiln.sizes.dims import typical


@dataclass(frozen=True, kw_only=True)
class KernelOp(Operator):
    """An operator that brings its own loop nest. Producers that are fused into it run as it reads its operands."""

    label: str
    layout: Order | None = None
    useful_flops: int = field(default=0, compare=False)

    is_materialized = True

    @property
    def takes_epilogue(self) -> bool:
        """Whether element-wise work and reductions can be fused after this op. If not, it stores its result itself."""
        return True

    @property
    def name(self) -> str:
        return self.label

    def flops(self, node: Node) -> int:
        return self.useful_flops

    def order(self, node: Node) -> Order | None:
        return self.layout or tuple(range(len(node.shape)))

    def passes_over(self, node: Node, operand: int, times: float = 1) -> float:
        """Return `reads` for an operand of which each element is read this many times."""
        return typical(times) * node.inputs[operand].typical_size / node.typical_size

    def partial_count(self, node: Node, reduced: tuple[int, ...]) -> int | None:
        """Return how many partial results a fused reduction over `reduced` leaves, or None if it cannot be fused."""
        return None

    def can_accompany(self, node: Node, host: Node) -> bool:
        """Return whether the kernel of `host`, which has the same first operand, can compute this node on the way."""
        return False

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        raise AssertionError(f"{self.name} has no loop nest")


class Attribute(IntFlag):
    """What can be known of an algorithm without running it."""

    DEFAULT = 0
    REPRODUCIBLE = 1
    NAIVE = 2
    USABLE_DEPEND_ON_SHAPE = 4
    ACCURACY_DEPEND_ON_BATCH = 8


@dataclass(frozen=True)
class KernelAlgorithm:
    """One way to compute an operator.

    `lower(node, frozen)` rewrites the node into kernel ops and simpler operators. `frozen` holds the nodes that seldom
    change, so that packed copies of them are worth keeping.
    """

    name: str
    lower: Callable[[Node, Container[Node]], Node]
    available: Callable[[Node], bool] = lambda node: True
    attributes: Attribute = Attribute.REPRODUCIBLE
    # Users store this in descriptors. Change it when the arithmetic changes, so that stored choices become stale.
    parameters: str = ""


class KernelLibrary(Protocol):
    # The most arrays that one kernel can take.
    max_arguments: int
    # Every array's address must be a multiple of this many bytes.
    alignment: int
    # Whether a kernel launch costs far more than computing a few numbers.
    has_slow_launches: bool
    # Whether one kernel computes all of attention's gradients.
    merges_attention_gradients: bool

    def algorithms(self, node: Node) -> Sequence[KernelAlgorithm]:
        """Return the node's algorithms, the fastest by estimate first. Most operators need none."""

    def keeps_rows_whole(self, fusion: Fusion, reduced: tuple[int, ...]) -> bool:
        """Return whether a single task would finish a reduction over `reduced`, in a fusion without a kernel op."""

    def partial_count(self, fusion: Fusion) -> int:
        """Return how many partial results the fusion's reductions leave."""

    def emit(self, k: Builder, body: FusedBody) -> None:
        """Write the fusion's kernel."""
