"""Lowers matmul and the three passes of convolution to the two kernel ops of each device: GEMM and weight gradient."""

from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Literal

from gradkiln._dtypes import boolean
from gradkiln.graph.node import Node, Order
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.composed import by_group, from_groups, sum_along, weight_from_groups, weights_by_group
from gradkiln.kernels.fusion import FusedBody, Fusion
from gradkiln.kernels.window_axes import Axes, Axis
from gradkiln.loops.index import Index
from gradkiln.loops.values import Value, index_value, literal
from gradkiln.ops.convolution import ConvolutionDataGradient, ConvolutionPass, ConvolutionWeightGradient
from gradkiln.ops.gates import Gate
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.ops.views import reshape, swap_axes

MAX_DEPTHWISE_TAPS = 128  # Depthwise kernels unroll their taps, so more would take too long to compile.


@dataclass(frozen=True)
class GemmLowerings:
    """A device's two lowerings. Each takes the node that it replaces, A of (*groups, *axes, K), B, and the axes."""

    # B is (*groups, *kernel, K, N). It also takes whether B is frozen and a layout, and returns (*groups, *axes, N).
    gemm: Callable[[Node, Node, Node, Axes, bool, Order | None], Node]
    # B is the upstream gradient, (groups, *axes, N). It returns (groups, *kernel, K, N).
    weight_gradient: Callable[[Node, Node, Node, Axes], Node]


@dataclass(frozen=True, kw_only=True)
class RaggedGemm(KernelOp):
    # What a third operand counts, if there is one. See `RaggedMatmul`.
    counts: Literal["rows", "terms"] | None = None

    def row_at(self, node: Node, body: FusedBody, place: Index) -> Index:
        """Return the number of the row that takes a place along M. A place past the end repeats the last row."""
        if self.counts != "rows":
            return place
        order = node.inputs[3]
        return body.value(order, (place.at_most(order.size - 1),)).as_index(0, order.size - 1)

    def is_in_use(self, node: Node, body: FusedBody, place: Index) -> Value:
        """Return whether the row at a place along M must be multiplied."""
        return index_value(place) < body.value(node.inputs[2], ()) if self.counts == "rows" else literal(True, boolean)


def label_and_flops(node: Node) -> dict[str, Any]:
    """Return the fields with which a kernel op appears in plans and profiles as the node that it replaces."""
    return {"label": node.op.name, "useful_flops": node.op.flops(node)}


def groups_inside(rank: int) -> Order:
    """Return the layout of (groups, ..., channels) in which the channels of all groups are adjacent."""
    return (*range(1, rank - 1), 0, rank - 1)


def splits_then_groups_inside(rank: int) -> Order:
    """Return the layout of (splits, groups, ..., channels) in which each split is laid out as by `groups_inside`."""
    return (0, *(axis + 1 for axis in groups_inside(rank - 1)))


def sum_splits(partials: Node) -> Node:
    return reshape(sum_along(partials, [0]) if partials.shape[0] != 1 else partials, partials.shape[1:])


def ragged_count(node: Node) -> tuple[Node, ...]:
    """Return the operands that say, at run time, how much of a ragged matmul is needed. Other nodes have none."""
    return node.inputs[2:] if isinstance(node.op, RaggedMatmul) else ()


def tiled_matmul(lowerings: GemmLowerings, node: Node, frozen: Container[Node]) -> Node:
    a, b = node.inputs[:2]
    swapped = is_column_major(node)
    if swapped:
        a, b = swap_axes(b), swap_axes(a)
    rows = a.shape[len(b.shape) - 2 : -1]
    weights = reshape(b, (*b.shape[:-2], *(1 for _ in rows), *b.shape[-2:]))
    is_frozen = node.inputs[0 if swapped else 1] in frozen
    result = lowerings.gemm(node, a, weights, tuple(map(Axis.plain, rows)), is_frozen, None)
    return swap_axes(result) if swapped else result


def is_column_major(node: Node) -> bool:
    """Return whether the result is stored column-major, so that B.T @ A.T is the GEMM to compute."""
    a, b = node.inputs[:2]
    return len(a.shape) == len(b.shape) and node.innermost == len(node.shape) - 2 and node.shape[-1] != 1


def gate_numbers(fusion: Fusion) -> dict[Node, int]:
    """Return the members that are read from a GEMM's accumulators, each with its gate's number. The GEMM's own is 0."""
    return {x: getattr(x.op, "number", 0) for x in fusion.members if isinstance(x.op, Gate | KernelOp)}


def convolution_of(node: Node) -> ConvolutionPass:
    assert isinstance(node.op, ConvolutionPass)
    return node.op


def axes_of(op: ConvolutionPass) -> Axes:
    along = Axis.backward if isinstance(op, ConvolutionDataGradient) else Axis.forward
    return (Axis.plain(op.batch), *map(along, op.windows))


def direct_convolution(lowerings: GemmLowerings, node: Node, frozen: Container[Node]) -> Node:
    op, (image, other) = convolution_of(node), node.inputs
    source = by_group(image, op.groups)
    if isinstance(op, ConvolutionWeightGradient):
        sums = lowerings.weight_gradient(node, source, by_group(other, op.groups), axes_of(op))
        return weight_from_groups(sums, node.shape)
    weights = weights_by_group(other, op.groups, backward=isinstance(op, ConvolutionDataGradient))
    weights = reshape(weights, (op.groups, 1, *weights.shape[1:]))  # The batch axis has a kernel of one tap.
    layout = groups_inside(len(source.shape))
    return from_groups(lowerings.gemm(node, source, weights, axes_of(op), other in frozen, layout), node.shape)
