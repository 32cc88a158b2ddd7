"""Divides a pass of attention among work groups and threads. A choice changes speed and rounding, never correctness."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from gradkiln.graph.node import Node
from gradkiln.kernels.gpu.device_limits import MAX_LANES, WARP, GpuLimits, next_power_of_two, previous_power_of_two
from gradkiln.loops.index import ceil_div
from gradkiln.ops.attention import AttentionForward, AttentionKeyValueGradient, AttentionPass
from gradkiln.sizes.dims import typical

# A thread may use this many bytes of registers for accumulators, for a block's scores, and for prefetched data.
# Operands and addresses take about as many again, and a thread has at most 255 registers.
_SUM_BYTES, _SCORE_BYTES, _PREFETCH_BYTES = 256, 128, 128
# This many threads along a row of float32 vectors read whole cache lines, and every bank of local memory once.
_USUAL_ACROSS = 8
_MAX_ACROSS = 32  # Each thread of a row reads the maxima of all the others, so rows must stay short.
_MAX_DOWN = 16  # With the usual row of threads, this many rows make a work group of four warps.
_MIN_THREADS = 2 * WARP  # Work groups shrink to occupy every unit, but below this they reuse loads too little.
_K_BLOCKS = (32, 16)  # A longer K block needs fewer barriers. The shorter one is for devices with little local memory.


def whole_vectors(width: int) -> int:
    return ceil_div(width, MAX_LANES) * MAX_LANES


def padded_stride(width: int) -> int:
    """Return a row stride of an odd number of vectors, which avoids bank conflicts in local memory."""
    return (ceil_div(width, MAX_LANES) | 1) * MAX_LANES


@dataclass(frozen=True)
class AttentionSizes:
    heads: int  # over the whole batch
    held: int  # the length of the sequence that work groups divide among them
    streamed: int  # the length of the sequence that each work group loops over
    compared: tuple[int, ...]  # the feature count of each GEMM that contracts over features, as Q K.T does
    summed: tuple[int, ...]  # the feature count of each GEMM that sums over streamed positions, as P V does
    itemsize: int

    @staticmethod
    def of(operation: AttentionPass, node: Node) -> AttentionSizes:
        q, _, v, bias = node.inputs[:4]
        # A head's features are held in registers, so a run-time width becomes a constant here.
        (batch, heads, queries, keys), widths = bias.shape, (int(q.shape[3]), int(v.shape[3]))
        if isinstance(operation, AttentionKeyValueGradient):
            return AttentionSizes(batch * heads, keys, queries, widths, widths, node.dtype.itemsize)
        compared, summed = (widths[:1], widths[1:]) if isinstance(operation, AttentionForward) else (widths, widths[:1])
        return AttentionSizes(batch * heads, queries, keys, compared, summed, node.dtype.itemsize)

    def at_typical_sizes(self) -> AttentionSizes:
        return replace(self, heads=typical(self.heads), held=typical(self.held), streamed=typical(self.streamed))


@dataclass(frozen=True)
class AttentionTiling:
    """Threads form `down` rows of `across`. The threads of a row share one vector of held positions."""

    down: int
    across: int
    own: int  # Each thread takes this many positions of a streamed block.
    bk: int  # At most this many features are multiplied between two barriers.
    # Whether held operands stay in local memory. If not, they pass through it again with each block.
    resident: bool

    @property
    def threads(self) -> int:
        return self.down * self.across

    @property
    def held(self) -> int:
        return self.down * MAX_LANES

    @property
    def block(self) -> int:
        return self.across * self.own

    def features_at_once(self, width: int) -> int:
        return whole_vectors(ceil_div(width, ceil_div(width, self.bk)))

    def held_width(self, width: int) -> int:
        step = self.features_at_once(width)
        return ceil_div(width, step) * step if self.resident else step

    def positions_at_once(self, sizes: AttentionSizes, width: int) -> int:
        """Return how many whole rows fit in the local memory that a streamed block takes in Q K.T, and at least 1."""
        return min(previous_power_of_two(self._compared_elements(sizes) // whole_vectors(width)), self.block)

    def _compared_elements(self, sizes: AttentionSizes) -> int:
        return self.block * padded_stride(max(map(self.features_at_once, sizes.compared)))

    def streamed_elements(self, sizes: AttentionSizes) -> int:
        return max(self._compared_elements(sizes), *map(whole_vectors, sizes.summed))

    def held_elements(self, sizes: AttentionSizes) -> list[int]:
        """Return the size of each buffer for held operands. Operands that are not resident share one buffer."""
        each = [self.held * padded_stride(self.held_width(width)) for width in sizes.compared]
        return each if self.resident else [max(each)]

    def fits(self, sizes: AttentionSizes, limits: GpuLimits) -> bool:
        exchanged = self.across if len(sizes.compared) == 1 else 0  # Only the forward pass exchanges maxima.
        weights = (len(sizes.summed) * self.block + exchanged) * padded_stride(self.held)
        elements = weights + self.streamed_elements(sizes) + sum(self.held_elements(sizes))
        prefetched = (self.block + self.held * (not self.resident)) * max(map(self.features_at_once, sizes.compared))
        return (
            self.threads <= limits.threads
            and elements * sizes.itemsize <= limits.local_bytes
            and prefetched * sizes.itemsize <= _PREFETCH_BYTES * self.threads
        )


def choose_tiling(sizes: AttentionSizes, limits: GpuLimits) -> AttentionTiling | None:
    """Return the tiling that reuses loads most, or None if a head is too wide for registers and local memory."""
    down = min(next_power_of_two(ceil_div(sizes.held, MAX_LANES)), _MAX_DOWN)
    across = min(next_power_of_two(ceil_div(max(sizes.summed), MAX_LANES)), _USUAL_ACROSS)
    across = max(across, WARP // down)
    while across <= _MAX_ACROSS and _sum_bytes(sizes, across) > _SUM_BYTES:
        across *= 2
    if across > _MAX_ACROSS:
        return None
    while down * across > _MIN_THREADS and sizes.heads * ceil_div(sizes.held, down * MAX_LANES) < limits.units:
        down //= 2
    own = _SCORE_BYTES // (MAX_LANES * sizes.itemsize * len(sizes.compared))
    own = min(own, next_power_of_two(ceil_div(sizes.streamed, across)))
    choices = itertools.product(_halvings(down), [across], _halvings(own), _K_BLOCKS, (True, False))
    fitting = [tiling for choice in choices if (tiling := AttentionTiling(*choice)).fits(sizes, limits)]
    return max(fitting, key=lambda x: (x.held * x.block / (x.held + x.block), x.own, x.resident, x.bk), default=None)


def _sum_bytes(sizes: AttentionSizes, across: int) -> int:
    return sum(ceil_div(width, across * MAX_LANES) for width in sizes.summed) * MAX_LANES**2 * sizes.itemsize


def _halvings(number: int) -> list[int]:
    return [number >> shift for shift in range(number.bit_length())]
