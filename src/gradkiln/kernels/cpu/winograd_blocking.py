"""The cost model of Winograd's kernel ops, which extends that in `blocking.py`. Its M points are output tiles."""

from collections.abc import Callable, Iterator
from functools import partial

from gradkiln.kernels.cpu import blocking as cost
from gradkiln.kernels.cpu.block_grid import even_length
from gradkiln.kernels.cpu.blocking import PACK_CYCLES, PARTIAL_CYCLES, Blocking, CpuGemmProblem, Estimate
from gradkiln.loops.index import ceil_div

_TRANSFORM_CYCLES = 5  # This is the estimated cost of each vector that is written or read in the transformed domain.
_PACK_CYCLES, _FETCH_CYCLES = 6, 2  # A prefetched cache line costs this much to pack, and to read in the microkernel.
_RELOAD_CYCLES = 3  # Reloading a cache line of sums costs more than in a direct GEMM, since these do not fit in L1.
_MAX_TILES = 96  # Each tile needs scratch at every place of its patch, so larger blocks would outgrow the cache.
# For the same reason, only this many of the narrowest N blocks are tried.
_GEMM_WIDTHS_TRIED, _GRADIENT_WIDTHS_TRIED = 4, 3
_KC_VECTORS = (1, 2, 3, 4, 8, 16)  # The transforms need KC in whole vectors. More save reloads, but take scratch.
_CACHE_SHARE = 0.7  # Scratch may take this share of a core's L2 cache. The rest is for data that streams through.
_TAPS = 3 * 3  # A filter has this many elements before it is transformed.


def _k_block_lengths(p: CpuGemmProblem) -> list[int]:
    return sorted({even_length(p.K, n * p.tile.lanes, p.tile.lanes) for n in _KC_VECTORS})


def _rated(p: CpuGemmProblem, scratch: int, cycles: float, plan: Callable[..., Blocking], tiles: int) -> Estimate:
    """Return an estimate with a penalty for scratch that outgrows the cache."""
    capacity = p.capacity(_CACHE_SHARE)
    return cycles * max(scratch / capacity, 1), plan(max_points=min(tiles * capacity // scratch, _MAX_TILES))


def gemm_blockings(p: CpuGemmProblem, frozen_weights: bool) -> Iterator[Estimate]:
    tile, places = p.tile, p.taps
    for panels in p.panel_counts()[:_GEMM_WIDTHS_TRIED]:
        nc = panels * tile.nr
        n_tasks, weights = p.groups * ceil_div(p.N, nc), p.lines(places * p.K * nc)
        transforming = weights * (_TRANSFORM_CYCLES + _PACK_CYCLES * _TAPS / places)
        packing = 0 if frozen_weights else n_tasks * (transforming + weights * PACK_CYCLES) + cost.PACK_LAUNCH_CYCLES
        for m_blocks in p.m_blockings(_MAX_TILES):
            tiles, tasks = m_blocks.grid.volume, n_tasks * m_blocks.grid.count
            vectors = ceil_div(p.K, tile.lanes)
            for kc in _k_block_lengths(p):
                cycles = (
                    tile.cycles(tiles) * panels * places * p.K
                    + (m_blocks.packed_positions * _PACK_CYCLES + places * tiles * _TRANSFORM_CYCLES) * vectors
                    + p.lines(places * tiles * nc) * (_TRANSFORM_CYCLES + ceil_div(p.K, kc) * _RELOAD_CYCLES)
                )
                scratch = m_blocks.packed_positions * tile.lanes + places * tiles * (kc + nc)
                plan = partial(Blocking, m_blocks, tile, kc, panels)
                shared = cost.elapsed(tasks, cycles + weights * _FETCH_CYCLES) + packing
                yield _rated(p, scratch, shared, partial(plan, shared_pack=True), tiles)
                own = (places + _TAPS) * kc * tile.nr
                yield _rated(p, scratch + own, cost.elapsed(tasks, cycles + transforming), plan, tiles)


def weight_gradient_blockings(p: CpuGemmProblem) -> Iterator[Estimate]:
    tile, places, outputs = p.tile, p.taps, p.axes[-1].step ** 2
    for panels in p.panel_counts()[:_GRADIENT_WIDTHS_TRIED]:
        nc = panels * tile.nr
        for kc in _k_block_lengths(p):
            sums, vectors = p.lines(places * kc * nc), ceil_div(kc, tile.lanes)
            blocks = p.groups * ceil_div(p.K, kc) * ceil_div(p.N, nc)
            for m_blocks in p.m_blockings(_MAX_TILES):
                tiles = m_blocks.grid.volume
                per_block = (
                    tile.cycles(kc) * panels * places * tiles
                    + (m_blocks.packed_positions * _PACK_CYCLES + places * tiles * _TRANSFORM_CYCLES) * vectors
                    + (outputs * _PACK_CYCLES + places * _TRANSFORM_CYCLES) * tiles * panels * tile.vectors
                    + sums * _RELOAD_CYCLES
                )
                scratch = (m_blocks.packed_positions + outputs * tiles) * tile.lanes
                scratch += places * (tiles * (kc + nc) + kc * nc)
                for splits in cost.split_counts(m_blocks.grid.count):
                    cycles = per_block * ceil_div(m_blocks.grid.count, splits)
                    cycles += sums * (_TRANSFORM_CYCLES + _RELOAD_CYCLES)
                    cycles += (splits > 1) * sums * _TAPS / places * PARTIAL_CYCLES
                    plan = partial(Blocking, m_blocks, tile, kc, panels, splits)
                    yield _rated(p, scratch, cost.elapsed(blocks * splits, cycles), plan, tiles)
