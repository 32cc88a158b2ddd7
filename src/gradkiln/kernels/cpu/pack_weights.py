"""Packs B, a GEMM's weights, into panels: NR contiguous columns for each tap and K step."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu.block_grid import COPY_TASK_ELEMENTS, WHOLE, WorkShare, even_length
from gradkiln.kernels.cpu.microkernel import RegisterTile
from gradkiln.kernels.cpu.prefetch_queue import PrefetchQueue
from gradkiln.kernels.cpu.transpose import read_transposed
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, as_index, ceil_div, lane, ravel, unravel
from gradkiln.loops.values import Value, index_value
from gradkiln.sizes.dims import typical

PanelWriter = Callable[[Index, Index, Index, Value], None]  # It takes a tap, a K step, a column and their value.


def pack_panel(
    body: FusedBody,
    weights: Node,
    where: Position,
    steps: tuple[Index, IndexLike],
    tile: RegisterTile,
    store: PanelWriter,
) -> None:
    """Write the panel at `where`, which is (*groups, panel), of `weights` (*groups, *kernel, K, N).

    `steps` is the start and length of the K block. Columns past N may hold anything: their sums are never read.
    """
    k, (*group, panel), (first_step, kc) = body.k, where, steps
    *kernel, _, N = weights.shape[len(group) :]
    taps = math.prod(kernel)
    for first, width in k.block(panel, N, tile.nr):
        whole_vectors = (width + (tile.lanes - 1)) // tile.lanes * tile.lanes
        # In PyTorch's layout the taps are contiguous. They are transposed in registers, if they fill half a vector.
        if weights.innermost in range(len(group), len(group) + len(kernel)) and taps >= tile.lanes // 2:

            def along_taps(step: Index, column: Index, tap: Index, first: Index = first) -> Value:
                return body.value(weights, (*group, *unravel(tap, kernel), step, (first + column).at_most(N - 1)))

            for step in k.serial(0, kc):
                read = partial(along_taps, first_step + step)
                for column, tap, value in read_transposed(k, whole_vectors, taps, tile.lanes, read):
                    store(tap, step, column, value)
            continue
        for position in k.grid(kernel):
            tap, outer = ravel(position, kernel), (*group, *position)
            # Weights that are contiguous along K are transposed in registers, if KC fills half a vector.
            if weights.innermost != len(weights.shape) - 2 or typical(as_index(kc).high) < tile.lanes // 2:
                for step in k.serial(0, kc):
                    for column in k.vectors(width, tile.lanes):
                        store(tap, step, column, body.value(weights, (*outer, first_step + step, first + column)))
                continue

            def along_k(column: Index, step: Index, outer: Position = outer, first: Index = first) -> Value:
                return body.value(weights, (*outer, first_step + step, (first + column).at_most(N - 1)))

            for column, step, value in read_transposed(k, whole_vectors, kc, tile.lanes, along_k):
                store(tap, step, column, value)


def queue_panel(
    queue: PrefetchQueue,
    body: FusedBody,
    weights: Node,
    where: Position,
    steps: tuple[Index, int],
    tile: RegisterTile,
    share: WorkShare = WHOLE,
) -> None:
    """Queue a share of the memory that `pack_panel` will read, in runs that follow the layout of the weights."""
    (*group, panel), (first_step, kc), shape = where, steps, weights.shape
    kernel = shape[len(group) : -2]
    corner = (*group, *(ZERO for _ in kernel), first_step, panel * tile.nr)
    extents, order = (*(1 for _ in group), *kernel, kc, tile.nr), [x for x in weights.layout if x >= len(group)]
    # A run takes the inner one of K and N, and any taps inside that.
    cut = max(order.index(len(shape) - 2), order.index(len(shape) - 1))
    outer, inner = ([extents[axis] for axis in part] for part in (order[:cut], order[cut:]))
    start, count = share.bounds(math.prod(outer))

    def read(run: Index, offset: Index) -> Value:
        within = dict(zip(order, (*unravel(start + run, outer), *unravel(offset.first_lane, inner)), strict=True))
        at = [(first + within.get(axis, 0)).at_most(shape[axis] - 1) for axis, first in enumerate(corner)]
        at[weights.innermost or 0] += lane(offset.lanes)
        return body.value(weights, tuple(at))

    queue.add(read, count, math.prod(inner))


@dataclass(frozen=True, kw_only=True)
class Pack(KernelOp):
    """Packs (*groups, *kernel, K, N) as (*groups, panels, taps, K, NR), once for all the tasks of a GEMM.

    An optional second operand says how much of K is needed.
    """

    tile: RegisterTile
    is_used: int = 1  # This is 0 in the runs whose variant of the GEMM needs no packed weights.

    takes_epilogue = False

    @property
    def numbers(self) -> Sequence[float]:
        return [self.is_used]

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        *groups, panels, taps, K, width = node.shape
        length = even_length(K, COPY_TASK_ELEMENTS // (taps * width), self.tile.lanes)
        _, *group, k_block, panel = k.parallel(self.is_used, *groups, ceil_div(K, length), panels)
        if node.inputs[1:]:
            k.proceed_if(index_value(k_block * length) < body.value(node.inputs[1], ()))
        for first, count in k.block(k_block, K, length):

            def store(tap: Index, step: Index, column: Index, value: Value, first: Index = first) -> None:
                body.store(node, (*group, panel, tap, first + step, column), value)

            pack_panel(body, node.inputs[0], (*group, panel), (first, count), self.tile, store)


def pack(weights: Node, group_rank: int, tile: RegisterTile, *needed_k: Node, is_used: int = 1) -> Node:
    *kernel, K, N = weights.shape[group_rank:]
    shape = (*weights.shape[:group_rank], ceil_div(N, tile.nr), math.prod(kernel), K, tile.nr)
    return Node(Pack(label="pack", tile=tile, is_used=is_used), [weights, *needed_k], shape, weights.dtype)
