"""The CPU's cost model, which rates a GEMM's cache blocks. A choice changes speed and rounding, never correctness."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache, partial
from typing import TypeAlias, TypeVar

from gradkiln._dtypes import DType
from gradkiln.kernels.cpu.block_grid import BlockGrid, even_length
from gradkiln.kernels.cpu.microkernel import MAX_VECTORS, RegisterTile
from gradkiln.kernels.cpu.pack_input import MBlocks
from gradkiln.kernels.cpu.processor import Processor
from gradkiln.kernels.window_axes import Axes
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.loops.index import Index, ceil_div, lane
from gradkiln.sizes.dims import is_dynamic, typical

T = TypeVar("T")

# These are the estimated cycles to move one cache line.
PACK_CYCLES = 16  # from the shared cache or memory into scratch
PREFETCHED_PACK_CYCLES = 8  # into scratch, after the microkernel has prefetched it
FETCH_CYCLES = 5  # from the shared cache into the microkernel
_RELOAD_CYCLES = 1  # of a tile of C, from scratch to registers and back
PARTIAL_CYCLES = 16  # of a partial result, out to memory and in again
_TASK_CYCLES = 1000  # Dispatching a task and warming its caches costs this much, which penalises tiny tasks.
PACK_LAUNCH_CYCLES = 4000  # A separate packing kernel costs this much, since all threads must wait for its end.
# Results must not depend on the thread count, so estimates average over core counts, weighting small ones most.
# With flatter weights 64 cores would gain more, but the smaller blocks would cost two cores over 2%.
_WEIGHT_BY_CORES = {cores: 1 / cores for cores in (2, 4, 8, 16, 32, 64)}
_K_LANES_MARGIN = 1.2  # Vectorising along K pads and reshuffles the operands, so it must win by this factor.
MAX_CHAIN = 320  # Rounding error grows with the length of a chain of additions. Shorter chains reload C more often.
_MAX_SUMMED_POINTS = 256  # An M block of a weight gradient is one chain of additions too.
# A task's buffers may fill these shares of the L2 cache. Together they leave room for the data that streams through.
INPUT_SHARE, _PANEL_SHARE, _C_SHARE = 1 / 4, 1 / 6, 1 / 5
_GRADIENT_SHARE = 1 / 3  # A weight gradient's C gets more, since a task reuses it for all its M blocks.

# These are the candidate sizes. They are spaced geometrically, since close sizes cost alike and estimates take time.
_K_LANES = (2, 4, 8, 16)  # The lanes are summed by halving, and the widest vector has 16.
_PANEL_COUNTS = (1, 2, 3, 4, 6, 8, 16, 32)  # More panels reuse packed A more, and leave fewer tasks.
# The M block sizes grow by the fourth root of 2, until past what fits in cache. Multiples of MR waste no registers.
_M_BLOCK_SIZES, _MR_MULTIPLES = {round(1.19**power) for power in range(60)}, range(1, 33)
_GRADIENT_KC = (16, 32, 64, 128, 256, 512)  # A larger KC packs the upstream gradient less often, in fewer tasks.
_GRADIENT_M_BLOCKS = 8  # Only this many of the largest M blocks that fit are tried, since small ones reload C more.


@dataclass(frozen=True)
class CpuGemmProblem:
    """An implicit GEMM for each of `groups`: A of (*axes, K) times B of (*kernel, K, N). M is the axes' positions."""

    groups: int
    axes: Axes
    K: int
    N: int
    dtype: DType
    processor: Processor
    # One K step multiplies this many channels of A, each in a lane of its own. See `with_k_lanes`.
    k_lanes: int = 1

    def with_k_lanes(self) -> "CpuGemmProblem":
        """Return the fastest variant. Where a small N would leave lanes idle, neighbouring K values fill them."""
        if is_dynamic(self.K, self.N):
            return self
        lanes = self.processor.lanes(self.dtype)

        def cycles(p: CpuGemmProblem) -> float:
            steps = p.taps * p.K * ceil_div(p.N, p.tile.nr) * p.tile.cycles(p.tile.mr) / p.tile.mr
            return steps if p.k_lanes == 1 else steps * _K_LANES_MARGIN + p.tile.vectors * math.log2(p.k_lanes)

        # Without a window, A is read only once, so memory limits the speed and fuller lanes would not help.
        counts = [n for n in _K_LANES if n <= lanes and n * self.N <= MAX_VECTORS * lanes and self.taps > 1]
        others = [replace(self, K=ceil_div(self.K, n), N=self.N * n, k_lanes=n) for n in counts]
        return min([self, *others], key=cycles)

    @cached_property
    def taps(self) -> int:
        return math.prod(axis.kernel for axis in self.axes)

    @cached_property
    def tile(self) -> RegisterTile:
        return RegisterTile.for_n(typical(self.N), self.dtype, self.processor)

    def capacity(self, share: float) -> int:
        """Return how many elements fill this share of a core's L2 cache."""
        return int(self.processor.cache_bytes * share) // self.dtype.itemsize

    def lines(self, elements: int) -> float:
        return elements * self.dtype.itemsize / CACHE_LINE

    def m_blockings(self, max_points: int) -> Iterator[MBlocks]:
        return (blocks for points, blocks in _m_blockings(self.axes, self.tile.mr) if points <= max(max_points, 1))

    def panel_counts(self) -> list[int]:
        panels = ceil_div(self.N, self.tile.nr)
        return sorted({even_length(panels, limit) for limit in _PANEL_COUNTS})


@lru_cache(maxsize=64)
def _m_blockings(axes: Axes, mr: int) -> list[tuple[int, MBlocks]]:
    """Return the ways to block M, each with the smallest block size that leads to it."""
    sizes, found = [axis.points for axis in axes], dict[BlockGrid, int]()
    for points in sorted(_M_BLOCK_SIZES | {mr * n for n in _MR_MULTIPLES}):
        found.setdefault(BlockGrid.of_about(sizes, points), points)
    return [(points, MBlocks(axes, grid)) for grid, points in found.items()]


@dataclass(frozen=True)
class Blocking:
    """How a GEMM is cut into tasks. As in BLIS, a task packs `kc` steps of K at a time, and computes `nc` columns."""

    m_blocks: MBlocks
    tile: RegisterTile
    kc: int
    panels: int = 1  # panels of NR columns in a task
    splits: int = 1  # partial sums of a split-K weight gradient
    shared_pack: bool = False  # whether a separate kernel packs B once for all tasks
    k_lanes: int = 1  # channels of A in one K step
    max_points: int = field(default=0, compare=False)  # the largest M block that would still fit in the cache

    @property
    def nc(self) -> int:
        return self.panels * self.tile.nr

    @property
    def channels(self) -> int:
        return self.kc * self.k_lanes

    def panels_in(self, n_block: Index, N: int) -> Index:
        return (ceil_div(N, self.tile.nr) - n_block * self.panels).at_most(self.panels)

    def channels_of(self, step: Index) -> Index:
        """Return the channel of A that each lane multiplies in a K step."""
        return step * self.k_lanes + lane(self.tile.lanes) % self.k_lanes


Estimate: TypeAlias = tuple[float, Blocking]  # A blocking comes with its estimated cycles.


@lru_cache(maxsize=4096)
def _whole_waves(tasks: int) -> float:
    """Return the task count rounded up to a multiple of the core count, averaged over the modelled machines."""
    total = sum(weight * ceil_div(tasks, cores) * cores for cores, weight in _WEIGHT_BY_CORES.items())
    return total / sum(_WEIGHT_BY_CORES.values())


def elapsed(tasks: int, cycles_each: float) -> float:
    """Return the cycles that all cores together spend on a launch, including those that idle in its last wave."""
    return _whole_waves(tasks) * (cycles_each + _TASK_CYCLES)


def cheapest(candidates: Iterable[tuple[float, T]]) -> tuple[float, T]:
    return min(candidates, key=lambda candidate: candidate[0])


def gemm_blockings(p: CpuGemmProblem, frozen_weights: bool) -> Iterator[Estimate]:
    """Yield a GEMM's blockings. A shared pack reads and writes B once, which costs nothing if B is frozen."""
    tile, phases = p.tile, math.prod(len(axis.phases) for axis in p.axes)
    # KC decides the order of additions. It ignores the M blocks, so a sample's result is the same in any batch.
    chained_taps = math.prod(max(map(len, axis.phases)) for axis in p.axes)
    fits = min(p.capacity(_PANEL_SHARE) // (p.taps * tile.nr), max(MAX_CHAIN // chained_taps, tile.lanes))
    kc = even_length(p.K, fits, tile.lanes if fits >= tile.lanes else 1)

    for panels in p.panel_counts():
        nc = panels * tile.nr
        m_blockings = list(p.m_blockings(p.capacity(_C_SHARE) // (nc * phases)))
        fitting = [s for s in m_blockings if s.packed_positions * kc * p.k_lanes <= p.capacity(INPUT_SHARE)]
        for m_blocks in fitting or m_blockings[:1]:
            weight_lines = p.lines(p.taps * p.K * nc)
            cycles = (
                tile.cycles(m_blocks.grid.volume) * panels * p.taps * p.K
                + p.lines(m_blocks.packed_positions * p.K * p.k_lanes) * PACK_CYCLES
                + p.lines(m_blocks.results.volume * nc) * ceil_div(p.K, kc) * _RELOAD_CYCLES
            )
            n_tasks = p.groups * ceil_div(p.N, nc)
            tasks = n_tasks * m_blocks.grid.count
            packing = 0 if frozen_weights else n_tasks * weight_lines * 2 * PACK_CYCLES + PACK_LAUNCH_CYCLES
            room = m_blocks.grid.volume * p.capacity(INPUT_SHARE) // (m_blocks.packed_positions * kc * p.k_lanes)
            most = min(room, p.capacity(_C_SHARE) // (nc * phases))
            blocking = partial(Blocking, m_blocks, tile, kc, panels, k_lanes=p.k_lanes, max_points=most)
            yield elapsed(tasks, cycles + weight_lines * FETCH_CYCLES) + packing, blocking(shared_pack=True)
            yield elapsed(tasks, cycles + weight_lines * PACK_CYCLES), blocking()


@lru_cache(maxsize=1024)
def split_counts(blocks: int) -> list[int]:
    """Return the split-K counts to try: about one for each core of each modelled machine, with no split left empty."""
    return sorted({ceil_div(blocks, ceil_div(blocks, cores)) for cores in (1, *_WEIGHT_BY_CORES)})


def weight_gradient_blockings(p: CpuGemmProblem) -> Iterator[Estimate]:
    """Yield a weight gradient's blockings. Both packed operands must fit in `INPUT_SHARE` of the cache."""
    # With a single tap the next M block is prefetched, and takes half of that room.
    share, pack_cycles = (INPUT_SHARE / 2, PREFETCHED_PACK_CYCLES) if p.taps == 1 else (INPUT_SHARE, PACK_CYCLES)
    tile = p.tile

    for panels in p.panel_counts():
        nc = panels * tile.nr
        fits = max(p.capacity(_GRADIENT_SHARE) // (p.taps * nc), 1)
        limits = {min(limit, fits) for limit in _GRADIENT_KC}
        for kc in sorted({even_length(p.K, n, tile.lanes if n >= tile.lanes else 1) for n in limits}):
            sums = p.lines(p.taps * kc * nc)
            blocks = p.groups * ceil_div(p.K, kc) * ceil_div(p.N, nc)
            channels, capacity = kc * p.k_lanes, p.capacity(share)
            sized = p.m_blockings(_MAX_SUMMED_POINTS)
            fitting = [s for s in sized if s.packed_positions * channels + s.grid.volume * nc <= capacity]
            for m_blocks in fitting[-_GRADIENT_M_BLOCKS:] or p.m_blockings(1):
                points, count = m_blocks.grid.volume, m_blocks.grid.count
                per_block = (
                    tile.cycles(p.taps * kc) * panels * points
                    + p.lines(m_blocks.packed_positions * channels + points * nc) * pack_cycles
                    + sums * 2 * _RELOAD_CYCLES
                )
                room = points * capacity // (m_blocks.packed_positions * channels + points * nc)
                for splits in split_counts(count):
                    cycles = per_block * ceil_div(count, splits) + (splits > 1) * sums * PARTIAL_CYCLES
                    most = min(room, _MAX_SUMMED_POINTS)
                    blocking = Blocking(m_blocks, tile, kc, panels, splits, k_lanes=p.k_lanes, max_points=most)
                    yield elapsed(blocks * splits, cycles), blocking
