"""The data gradient of a deformable convolution, in one kernel.

A task owns some channels of one image, so it needs no atomics and adds in a fixed order. A GEMM gives the gradient of a
block of samples in scratch. The task then scatters each sample's gradient to its four pixels, and takes its dot product
with each of them, which is the gradient of the bilinear weights.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from gradkiln._dtypes import DType, Shape
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu import blocking as cost
from gradkiln.kernels.cpu.block_grid import BlockGrid, WorkShare, even_length
from gradkiln.kernels.cpu.microkernel import Microkernel, RegisterTile
from gradkiln.kernels.cpu.pack_input import MBlocks, PackedInput
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import Axis
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, Position, ceil_div, lane, ravel, unravel
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, literal, multiply_add, pad_lanes, shuffle
from gradkiln.sizes.dims import typical

# These are the estimated cycles to scatter one sample: a fixed cost, and a cost for each vector of channels.
_SAMPLE_CYCLES, _VECTOR_CYCLES = 20, 8
_MAX_UNROLLED_VECTORS = 8  # The scatter is unrolled over a task's channels, so this bounds the size of its code.
_MAX_POINTS = 96  # This many positions amortise a fetch of the weights. More would mostly take more scratch.


@dataclass(frozen=True)
class ScatterBlocking:
    m_blocks: MBlocks  # the blocks of one image of the upstream gradient
    tile: RegisterTile
    channels: int  # the input channels that a task owns
    kc: int
    splits: int  # parts of an image's positions, each of which gets its own copy of the pixels' gradient


@lru_cache(maxsize=1024)
def block_scatter(
    samples: Shape, pixels: Shape, outputs: int, run: int, dtype: DType, processor: Processor
) -> ScatterBlocking:
    (batch, *sizes, _, taps), lanes = samples, processor.lanes(dtype)
    batch, pixels, run_time_sizes, sizes = typical(batch), tuple(map(typical, pixels)), sizes, [*map(typical, sizes)]
    axes, kc = tuple(map(Axis.plain, sizes)), even_length(outputs, cost.MAX_CHAIN, lanes)

    def candidates() -> Iterator[tuple[float, ScatterBlocking]]:
        for channels in [n for n in range(1, run + 1) if run % n == 0 and n <= _MAX_UNROLLED_VECTORS * lanes]:
            p = cost.CpuGemmProblem(1, axes, outputs, taps * channels, dtype, processor)
            fits = p.capacity(cost.INPUT_SHARE) // (p.N + kc)
            m_blocks = MBlocks(axes, BlockGrid.of_about(sizes, min(max(fits, 1), _MAX_POINTS)))
            points = m_blocks.grid.volume
            per_block = (
                p.tile.cycles(points) * ceil_div(p.N, p.tile.nr) * outputs
                + p.lines(points * outputs) * cost.PACK_CYCLES
                + p.lines(outputs * p.N) * cost.FETCH_CYCLES
                + points * taps * (_SAMPLE_CYCLES + _VECTOR_CYCLES * ceil_div(channels, lanes))
                + p.lines(points * taps * 4) * cost.PARTIAL_CYCLES
            )
            for splits in cost.split_counts(m_blocks.grid.count):
                cycles = per_block * ceil_div(m_blocks.grid.count, splits)
                cycles += p.lines(pixels[1] * channels) * cost.PARTIAL_CYCLES * 2  # Zeroing costs as much again.
                plan = ScatterBlocking(m_blocks, p.tile, channels, kc, splits)
                yield cost.elapsed(batch * splits * pixels[2] // channels, cycles), plan

    plan = cost.cheapest(candidates())[1]
    return replace(plan, m_blocks=plan.m_blocks.at_run_time(tuple(map(Axis.plain, run_time_sizes)), 0, 1))


def _sum_each(vectors: Sequence[Value]) -> Value:
    """Return the horizontal sums of four vectors, as the four lanes of one."""
    lanes = vectors[0].lanes

    def merged(a: Value, b: Value, bit: int) -> Value:
        picks = [lanes + (i ^ bit) if i & bit else i for i in range(lanes)]
        return shuffle(a, b, picks) + shuffle(a, b, [pick + bit for pick in picks])

    total = merged(merged(vectors[0], vectors[1], 1), merged(vectors[2], vectors[3], 1), 2)
    while (half := total.lanes // 2) >= 4:
        total = shuffle(total, total, range(half)) + shuffle(total, total, range(half, 2 * half))
    return total


@dataclass(frozen=True, kw_only=True)
class ScatterSamples(KernelOp):
    """Takes the upstream gradient by group, the packed weights of each block of channels, and `Sample`'s operands.

    The result is flat. It holds the pixels' gradient as (splits, batch, pixels, channels), and then the bilinear
    weights' as (blocks, batch, height, width, taps, corners).
    """

    corners: tuple[int, ...]
    blocking: ScatterBlocking

    takes_epilogue = False

    def reads(self, node: Node, operand: int) -> float:
        blocks_of_group = node.inputs[1].shape[0] // node.inputs[0].shape[0]
        return self.passes_over(node, operand, blocks_of_group)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        (upstream, weights, pixels, *_), plan, tile = node.inputs, self.blocking, self.blocking.tile
        (groups, batch, *_, outputs), (blocks, panels, *_) = upstream.shape, weights.shape
        split, image, block = k.parallel(plan.splits, batch, blocks)
        for pixel in k.serial(0, pixels.shape[1]):
            for channel in k.vectors(plan.channels, tile.lanes):
                at = ravel((split, image, pixel, block * plan.channels + channel), (plan.splits, *pixels.shape))
                k.store(body.buffer(node), at, literal(0, node.dtype))

        grid, nc = plan.m_blocks.grid, panels * tile.nr
        packed = PackedInput.like(k, plan.m_blocks, plan.kc, upstream)
        of_samples = k.scratch(node.dtype, grid.volume * nc)

        def read_upstream(at: Position) -> Value:
            return body.value(upstream, (block // (blocks // groups), image, *at))

        def weight(panel: Index, step: Index, column: Index) -> Value:
            return body.value(weights, (block, panel, ZERO, step, column))

        for corner in map(grid.corner, WorkShare(split, plan.splits).numbers(k, grid.count)):
            for k_block in k.serial(0, ceil_div(outputs, plan.kc)):
                for first, count in k.block(k_block, outputs, plan.kc):
                    packed.fill(read_upstream, corner, first, count, tile.lanes)
                for panel in k.serial_outlined(0, panels):
                    for rows in tile.row_groups(k, grid.volume):
                        sums = Microkernel(k, tile, of_samples, [row * nc + panel * tile.nr for row in rows])
                        starts = [packed.offset_of_point(unravel(row, grid.lengths)) for row in rows]
                        steps = (outputs - k_block * plan.kc).at_most(plan.kc)
                        for step in tile.steps(k, steps, outputs, plan.kc):
                            offsets = [start + step * packed.channel_stride for start in starts]
                            b_row = partial(weight, panel, k_block * plan.kc + step)
                            sums.add_outer_product(packed.buffer, offsets, b_row)
                        sums.accumulate(k_block)
            for position in grid.points(k, corner):
                row = ravel(list(map(Index.__sub__, position, corner)), grid.lengths)
                for tap in k.serial(0, node.inputs[3].shape[-1]):
                    gradient = of_samples, row * nc + tap * plan.channels
                    self._scatter(body, node, (split, image, block, *position, tap), gradient)

    def _scatter(self, body: FusedBody, node: Node, where: Position, gradient: tuple[Buffer, Index]) -> None:
        """Scatter one sample's gradient, which starts at an offset in a scratch buffer."""
        k, plan, (split, image, block, *position, tap) = body.k, self.blocking, where
        _, weights, pixels, first_pixels, *bilinear = node.inputs
        (batch, *sizes, fields, taps), blocks, result = first_pixels.shape, weights.shape[0], body.buffer(node)
        sample = (image, *position, block // (blocks // fields), tap)
        first = body.value(first_pixels, sample).as_index(0, pixels.shape[1] - 1 - self.corners[-1])
        factors = [body.value(weight, sample) for weight in bilinear]
        lanes = max(min(plan.tile.lanes, 1 << (plan.channels - 1).bit_length()), 4)  # `_sum_each` needs 4 lanes.
        sums = [k.register(literal(0, node.dtype, lanes)) for _ in self.corners]
        for start in range(0, plan.channels, lanes):
            channel = lane(min(lanes, plan.channels - start)) + start
            value = k.load(gradient[0], gradient[1] + channel)
            for corner, factor, total in zip(self.corners, factors, sums, strict=True):
                at = (image, first + corner, block * plan.channels + channel)
                pixel = body.value(pixels, at)
                k.assign(total, multiply_add(pad_lanes(value, lanes, 0), pad_lanes(pixel, lanes, 0), k.read(total)))
                place = ravel((split, *at), (plan.splits, *pixels.shape))
                k.store(result, place, multiply_add(value, factor, k.load(result, place)))
        place = ravel((block, image, *position, tap, lane(4)), (blocks, batch, *sizes, taps, 4))
        k.store(result, place + plan.splits * pixels.size, _sum_each(list(map(k.read, sums))))
