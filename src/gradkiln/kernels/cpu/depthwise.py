"""Depthwise convolution and its gradients. Channels never mix, so vectors run along them and taps are unrolled."""

import itertools
from dataclasses import dataclass
from functools import reduce

from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.block_grid import BlockGrid
from gradkiln.kernels.cpu.gemm import MBlockedOp
from gradkiln.kernels.cpu.pack_input import PackedInput
from gradkiln.kernels.cpu.weight_gradient import SplitSumOp
from gradkiln.kernels.fusion import FusedBody
from gradkiln.kernels.window_axes import taps_by_phase
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, ceil_div
from gradkiln.loops.values import Value, literal, multiply_add

_CHAINS = 3  # More chains of multiply-adds would hide more latency, but each costs one more addition.


def _dot(pairs: list[tuple[Value, Value]]) -> Value:
    """Return a dot product. Unless it is short, it is summed in independent chains, which can overlap."""
    chains = [pairs[start::_CHAINS] for start in range(_CHAINS)] if len(pairs) > 2 * _CHAINS else [pairs]
    sums = [reduce(lambda total, pair: multiply_add(pair[0], pair[1], total), rest, a * b) for (a, b), *rest in chains]
    return reduce(Value.__add__, sums)


@dataclass(frozen=True, kw_only=True)
class Depthwise(MBlockedOp):
    """`result[p, c] = sum over tap of source[p + tap, c] * weights[tap, c]`"""

    def reads(self, node: Node, operand: int) -> float:
        m_blocks = self.blocking.m_blocks
        return self.passes_over(node, operand, m_blocks.grid.count if operand else m_blocks.rereads)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, weights = body.readers(node)
        plan, m_blocks, lanes = self.blocking, self.blocking.m_blocks, self.blocking.tile.lanes
        channels = node.shape[-1]
        m_block, block = k.parallel(m_blocks.grid.count, ceil_div(channels, plan.channels))
        corner = m_blocks.grid.corner(m_block)
        packed = PackedInput(k, m_blocks, plan.channels, node.dtype)
        results = k.scratch(node.dtype, m_blocks.results.volume * plan.channels)
        phase_positions = itertools.product(*map(range, m_blocks.phase_counts))
        phases = list(zip(phase_positions, taps_by_phase(m_blocks.axes), strict=True))

        for first, count in k.block(block, channels, plan.channels):
            packed.fill(source, corner, first, count, lanes)
            for channel in k.vectors(count, lanes):
                factors = {t: weights((*map(Index, t.position), first + channel)) for _, taps in phases for t in taps}
                for point in k.grid(m_blocks.grid.lengths):
                    start = packed.offset_of_point(point) + channel
                    for phase, taps in phases:
                        pairs = [(k.load(packed.buffer, start + packed.offset_of_tap(t)), factors[t]) for t in taps]
                        total = _dot(pairs) if pairs else literal(0, node.dtype)
                        k.store(results, m_blocks.result_row(point, phase) * plan.channels + channel, total)

        grid = BlockGrid(node.shape, (*m_blocks.results.lengths, plan.channels))
        self.finish(body, results, grid, m_blocks.result_corner(corner), block, slot=m_block)


@dataclass(frozen=True, kw_only=True)
class DepthwiseWeightGradient(SplitSumOp):
    """`result[split, tap, c] = sum over the split's p of source[p + tap, c] * upstream[p, c]`"""

    def reads(self, node: Node, operand: int) -> float:
        return self.passes_over(node, operand, 1 if operand else self.blocking.m_blocks.rereads)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, upstream = body.readers(node)
        plan, m_blocks, lanes = self.blocking, self.blocking.m_blocks, self.blocking.tile.lanes
        splits, *kernel, channels = node.shape
        split, block = k.parallel(splits, ceil_div(channels, plan.channels))
        (taps,) = taps_by_phase(m_blocks.axes)
        packed = PackedInput(k, m_blocks, plan.channels, node.dtype)
        packed_upstream = PackedInput(k, m_blocks.without_windows(), plan.channels, node.dtype)
        results = self.zeros(k, node, len(taps) * plan.channels)

        for corner in self.corners(k, split):
            for first, count in k.block(block, channels, plan.channels):
                packed.fill(source, corner, first, count, lanes)
                packed_upstream.fill(upstream, corner, first, count, lanes)
                for channel in k.vectors(count, lanes):
                    places = [channel + number * plan.channels for number in range(len(taps))]
                    sums = [k.register(literal(0, node.dtype, channel.lanes)) for _ in taps]
                    for point in k.grid(m_blocks.grid.lengths):
                        factor = k.load(packed_upstream.buffer, packed_upstream.offset_of_point(point) + channel)
                        start = packed.offset_of_point(point) + channel
                        for tap, total in zip(taps, sums, strict=True):
                            value = k.load(packed.buffer, start + packed.offset_of_tap(tap))
                            k.assign(total, multiply_add(value, factor, k.read(total)))
                    for place, total in zip(places, sums, strict=True):
                        k.store(results, place, k.load(results, place) + k.read(total))

        grid = BlockGrid(node.shape, (1, *kernel, plan.channels))
        self.finish(body, results, grid, (split, *(ZERO for _ in kernel)), block)
