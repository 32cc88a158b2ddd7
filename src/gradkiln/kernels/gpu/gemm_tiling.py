"""The GPU's cost model, which chooses a GEMM's tiles. A choice changes speed and rounding, never correctness."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product

from gradkiln.kernels.gpu.device_limits import MAX_LANES, WARP, GpuLimits, next_power_of_two
from gradkiln.loops.index import ceil_div
from gradkiln.sizes.dims import typical

# The model is a typical discrete GPU. Its numbers are estimates, which only have to rank the tilings.
_ISSUE_WIDTH = 128  # A compute unit issues this many threads' instructions in a cycle.
_UNIT_REGISTERS, _UNIT_THREADS, _UNIT_GROUPS = 65536, 2048, 16  # A compute unit holds this many of each at once.
_LOAD_CYCLES, _LAUNCH_CYCLES = 700, 5000  # These are the latencies of global memory, and of one more kernel launch.
_L2_BANDWIDTH, _MEMORY_BANDWIDTH = 24, 12  # A compute unit gets this many bytes in a cycle from each.
_LOCAL_LOAD_COST = 2.5  # A word from local memory occupies its port for as long as this many multiply-adds take.
_LOOP_INSTRUCTIONS, _PACK_INSTRUCTIONS = 30, 6  # A thread spends these on each K block, and on each packed element.
_STALL_THREADS = 96  # With only this many threads, a unit waits for local memory and barriers as long as it computes.
_UNHIDDEN_SHARE = 0.25  # Computing and prefetching overlap, except for this share of whichever is shorter.
_EPILOGUE_INSTRUCTIONS = 4  # Each element of C takes this many, plus one for each slice that is added up.
# The epilogue waits for memory `_EPILOGUE_LOADS` times, and once more for every `_SUMS_PER_LOAD` sums of a thread.
_EPILOGUE_LOADS, _SUMS_PER_LOAD = 2, 16
_ADDRESS_REGISTERS = 32  # A thread needs this many for addresses and counters.
_MAX_SUMS, _MAX_PREFETCHED = 64, 24  # More registers than this for accumulators, or for prefetching, risk spills.
_GROUP_PREFETCHED = 256  # Where work groups are tiny, they may still prefetch this many words, so that some tile fits.

# These are the candidates. Sizes are powers of two, so that threads divide a tile evenly. Larger ones reuse each load
# more, but take more registers and local memory, and leave fewer work groups.
_TILE_LENGTHS, _K_BLOCK_LENGTHS = (4, 8, 16, 32, 64, 128), (4, 8, 16, 32, 64)
_THREAD_TILES = (8, 8), (8, 4), (4, 4), (2, 4), (1, 4)  # TN is whole vectors.
_SLICE_COUNTS = (1, 2, 4, 8)  # Slices give a small tile more threads, but the epilogue must add them up.
_GROUPS_PER_UNIT = (1, 2, 3, 4, 8)  # Split-K is tried with the counts that give each unit this many work groups.
_MAX_SPLITS = 256  # One thread adds up an element's partial sums, so they must be few.
_MIN_SPLIT_BLOCKS = 2  # A split needs this many K blocks for its prefetching to overlap with anything.
_UNROLLED_STEPS = range(2, 17)  # The K steps between two barriers must pay for a barrier, yet unroll to short code.


@dataclass(frozen=True)
class GpuGemmProblem:
    """A GEMM of (M, K) times (K, N) for each of `groups` and `gates`. The gates share A."""

    groups: int
    M: int
    N: int
    K: int
    itemsize: int
    gates: int = 1
    may_split: bool = True


@dataclass(frozen=True)
class GemmTiling:
    """A work group computes a `bm` x `bn` tile of each gate, in K blocks of `bk`."""

    bm: int
    bn: int
    bk: int
    # Each thread keeps `tm` x `tn` accumulators in registers.
    tm: int
    tn: int
    # K is divided among this many slices of a work group (sliced-K), and this many work groups (split-K).
    slices: int = 1
    splits: int = 1

    @property
    def threads(self) -> int:
        return self.bm // self.tm * self.bn // self.tn * self.slices

    def packed_elements(self, gates: int) -> int:
        """Return the local memory for A and B, double-buffered so that one K block loads while the other is used."""
        return 2 * self.bk // MAX_LANES * (self.group_stride(self.bm) + gates * self.group_stride(self.bn))

    def group_stride(self, lines: int) -> int:
        """Return the local memory that an operand takes for one vector of K indices.

        A warp that transposes an operand stores a few lines of each such group at once. The padding gives each group
        banks of its own.
        """
        return MAX_LANES * lines + max(WARP * MAX_LANES // self.bk % WARP, MAX_LANES)

    def epilogue_elements(self, gates: int) -> int:
        """Return the local memory through which the epilogue gets `rows_at_once` rows of each thread's sums."""
        return self.slices * gates * self.bn * self.bm // self.tm * self.rows_at_once

    @property
    def rows_at_once(self) -> int:
        return min(self.tm, 2)  # More rows would save barriers, but take more local memory.


def _shapes(p: GpuGemmProblem, limits: GpuLimits) -> Iterator[GemmTiling]:
    words, max_prefetched = p.itemsize // 4, max(_MAX_PREFETCHED, _GROUP_PREFETCHED // limits.threads)
    rows, columns = ([n for n in _TILE_LENGTHS if n <= max(next_power_of_two(size), MAX_LANES)] for size in (p.M, p.N))
    for bm, bn, (tm, tn), slices, bk in product(rows, columns, _THREAD_TILES, _SLICE_COUNTS, _K_BLOCK_LENGTHS):
        if bm < tm or bn < tn or tm * tn * p.gates * words > _MAX_SUMS:
            continue
        tiling = GemmTiling(bm, bn, bk, tm, tn, slices)
        prefetched = bk * (bm + p.gates * bn) * words / tiling.threads
        local = max(tiling.packed_elements(p.gates), tiling.epilogue_elements(p.gates)) * p.itemsize
        fits = bn // MAX_LANES <= tiling.threads <= limits.threads and local <= limits.local_bytes
        if fits and prefetched <= max_prefetched and bk // slices in _UNROLLED_STEPS:
            yield tiling


def _cycles(p: GpuGemmProblem, t: GemmTiling, limits: GpuLimits) -> float:
    """Estimate the busiest unit's cycles. Instructions, L2 bandwidth or load latency bound each of its K blocks."""
    words, threads, width = p.itemsize // 4, max(t.threads, WARP), p.gates * t.bn
    sums, factors = t.tm * t.tn * p.gates, t.tm + t.tn * p.gates
    packed = t.bk * (t.bm + width)
    step = max(sums + factors / MAX_LANES, _LOCAL_LOAD_COST * factors) * words
    issue = (threads * (t.bk // t.slices * step + _LOOP_INSTRUCTIONS) + _PACK_INSTRUCTIONS * packed) / _ISSUE_WIDTH
    registers = (sums + 2 * factors + packed / t.threads) * words + _ADDRESS_REGISTERS  # Two steps' factors are live.
    resident = max(min(_UNIT_REGISTERS // int(registers * threads), _UNIT_THREADS // threads, _UNIT_GROUPS), 1)

    groups = p.groups * ceil_div(p.M, t.bm) * ceil_div(p.N, t.bn) * t.splits
    per_unit, k_blocks = ceil_div(groups, limits.units), ceil_div(ceil_div(p.K, t.bk), t.splits)
    busy = per_unit * max(issue, packed * p.itemsize / _L2_BANDWIDTH)
    busy *= 1 + _STALL_THREADS / (min(per_unit, resident) * threads)
    latency = ceil_div(per_unit, resident) * _LOAD_CYCLES
    epilogue = per_unit * t.bm * width * (t.slices + _EPILOGUE_INSTRUCTIONS) / _ISSUE_WIDTH
    epilogue += latency * (_EPILOGUE_LOADS + sums / _SUMS_PER_LOAD)
    total = k_blocks * (max(busy, latency) + _UNHIDDEN_SHARE * min(busy, latency)) + epilogue
    if t.splits > 1:  # Each partial C is written and read again.
        total += _LAUNCH_CYCLES + 2 * t.splits * p.groups * p.M * p.N * p.itemsize / _MEMORY_BANDWIDTH / limits.units
    return total


def choose_tiling(p: GpuGemmProblem, limits: GpuLimits) -> GemmTiling:
    """Return the tiling that is estimated to be fastest, at the typical values of any run-time sizes."""
    return _fastest(replace(p, groups=typical(p.groups), M=typical(p.M), N=typical(p.N), K=typical(p.K)), limits)


@lru_cache(maxsize=1024)
def _fastest(p: GpuGemmProblem, limits: GpuLimits) -> GemmTiling:
    def with_splits(tiling: GemmTiling) -> Iterator[tuple[float, GemmTiling]]:
        k_blocks = ceil_div(p.K, tiling.bk)
        groups = p.groups * ceil_div(p.M, tiling.bm) * ceil_div(p.N, tiling.bn)
        filling = (limits.units * each // groups for each in _GROUPS_PER_UNIT if p.may_split)
        for splits in {1, *(min(n, _MAX_SPLITS, k_blocks // _MIN_SPLIT_BLOCKS) for n in filling)} - {0}:
            candidate = replace(tiling, splits=ceil_div(k_blocks, ceil_div(k_blocks, splits)))
            yield _cycles(p, candidate, limits), candidate

    candidates = (pair for tiling in _shapes(p, limits) for pair in with_splits(tiling))
    return min(candidates, key=lambda pair: pair[0])[1]
