"""Depthwise convolution and its gradients. Channels never mix, so vectors run along them and taps are unrolled."""

import itertools
from dataclasses import dataclass
from functools import reduce

from gradkiln.graph.node import Node
from gradkiln.kernels.cpu.boxes import Boxes
from gradkiln.kernels.cpu.outer_sum import SplitSum
from gradkiln.kernels.cpu.product import SlidingResult
from gradkiln.kernels.cpu.staging import Staged
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, ceil_div
from gradkiln.loops.values import Value, literal, multiply_add


def _dot(pairs: list[tuple[Value, Value]]) -> Value:
    """In up to three chains, so that the multiply-adds do not all wait for one another."""
    chains = [pairs[start::3] for start in range(min(3, ceil_div(len(pairs), 3)))] if len(pairs) > 6 else [pairs]
    sums = [reduce(lambda total, pair: multiply_add(pair[0], pair[1], total), rest, a * b) for (a, b), *rest in chains]
    return reduce(Value.__add__, sums)


@dataclass(frozen=True, kw_only=True)
class Depthwise(SlidingResult):
    """`result[p, c] = sum over tap of source[p + tap, c] * weights[tap, c]`"""

    def reads(self, node: Node, operand: int) -> float:
        sliding = self.blocking.sliding
        return (sliding.boxes.count if operand else sliding.rereads) * node.inputs[operand].size / node.size

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, weights = body.readers(node)
        plan, sliding, lanes, channels = self.blocking, self.blocking.sliding, self.blocking.tile.lanes, node.shape[-1]
        box, block = k.parallel(sliding.boxes.count, ceil_div(channels, plan.depth))
        corner = sliding.boxes.corner(box)
        staged = Staged(k, sliding, plan.depth, node.dtype)
        results = k.scratch(node.dtype, sliding.results.volume * plan.depth)
        phases = list(zip(itertools.product(*map(range, sliding.phase_counts)), sliding.taps_by_phase(), strict=True))

        for first, count in k.block(block, channels, plan.depth):
            staged.fill(source, corner, first, count, lanes)
            for channel in k.vectors(count, lanes):
                factors = {
                    tap: weights((*map(Index, tap.position), first + channel)) for _, taps in phases for tap in taps
                }
                for point in k.grid(sliding.boxes.lengths):
                    start = staged.offset_of_point(point) + channel
                    for phase, taps in phases:
                        pairs = [(k.load(staged.buffer, start + staged.offset_of_tap(t)), factors[t]) for t in taps]
                        total = _dot(pairs) if pairs else literal(0, node.dtype)
                        k.store(results, sliding.result_row(point, phase) * plan.depth + channel, total)

        boxes = Boxes(node.shape, (*sliding.results.lengths, plan.depth))
        self.finish(k, body, results, boxes, sliding.result_corner(corner), block, slot=box)


@dataclass(frozen=True, kw_only=True)
class DepthwiseWeightGradient(SplitSum):
    """`result[split, tap, c] = sum over the split's p of source[p + tap, c] * upstream[p, c]`"""

    def reads(self, node: Node, operand: int) -> float:
        return (1 if operand else self.blocking.sliding.rereads) * node.inputs[operand].size / node.size

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        source, upstream = body.readers(node)
        plan, sliding, lanes = self.blocking, self.blocking.sliding, self.blocking.tile.lanes
        splits, *kernel, channels = node.shape
        split, block = k.parallel(splits, ceil_div(channels, plan.depth))
        (taps,) = sliding.taps_by_phase()
        staged = Staged(k, sliding, plan.depth, node.dtype)
        staged_upstream = Staged(k, sliding.without_windows(), plan.depth, node.dtype)
        results = self.zeros(k, node, len(taps) * plan.depth)

        for corner in self.corners(k, split):
            for first, count in k.block(block, channels, plan.depth):
                staged.fill(source, corner, first, count, lanes)
                staged_upstream.fill(upstream, corner, first, count, lanes)
                for channel in k.vectors(count, lanes):
                    homes = [channel + number * plan.depth for number in range(len(taps))]
                    sums = [k.register(literal(0, node.dtype, channel.lanes)) for _ in taps]
                    for point in k.grid(sliding.boxes.lengths):
                        factor = k.load(staged_upstream.buffer, staged_upstream.offset_of_point(point) + channel)
                        start = staged.offset_of_point(point) + channel
                        for tap, total in zip(taps, sums, strict=True):
                            value = k.load(staged.buffer, start + staged.offset_of_tap(tap))
                            k.assign(total, multiply_add(value, factor, k.read(total)))
                    for home, total in zip(homes, sums, strict=True):
                        k.store(results, home, k.load(results, home) + k.read(total))

        boxes = Boxes(node.shape, (1, *kernel, plan.depth))
        self.finish(k, body, results, boxes, (split, *(ZERO for _ in kernel)), block)
