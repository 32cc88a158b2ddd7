"""The cost model of `strip_gemm.py`, which extends that in `blocking.py`. Its problems have one plain axis, M."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from gradkiln.kernels.cpu import blocking as cost
from gradkiln.kernels.cpu.block_grid import BlockGrid, even_length
from gradkiln.kernels.cpu.blocking import Blocking, CpuGemmProblem, Estimate
from gradkiln.kernels.cpu.pack_input import MBlocks
from gradkiln.loops.index import ceil_div

# A column-major A is packed about this many rows at a time, which fill whole cache lines and whole register tiles.
COLUMN_MAJOR_ROWS = 48
# Each K step of a column-major A is a separate run in memory. Many, a power of two apart, would overfill a cache set.
_COLUMN_MAJOR_KC = 160
# These are the estimated cycles for a cache line that has been prefetched.
_A_CYCLES, _COLUMN_MAJOR_A_CYCLES = 4, 8
_OWN_B_CYCLES, _SHARED_B_CYCLES = 8, 3  # to pack it in the task, and to read it from a shared pack
_RUN_CYCLES = 80  # for each separate run of lines, which mostly lies in a page of its own
_RELOAD_CYCLES = 2  # to add a K block's sums to C
# A shared pack is a second copy of B, so it is made only up to this many times the size of the L2 cache.
_MAX_SHARED_PACK = 4
# These shares of the L2 cache hold a block of B and the block of C. The next block of B is on its way in as well.
_B_SHARE, _C_SHARE = 0.3, 0.4
# The candidate M blocks. A block is also one chain of additions for the epilogue's sums, so it has an upper limit.
_ROW_COUNTS = (6, 12, 24, 48, 96, 144, 192, 288, 384, 576, 768, 1056)


def strip_blockings(p: CpuGemmProblem, frozen_weights: bool, column_major: bool) -> Iterator[Estimate]:
    M = p.axes[0].size
    # Rows past the end of A are computed and dropped, so a small M takes a lower tile that leaves fewer of them.
    tile = replace(p.tile, mr=even_length(M, p.tile.mr))
    unit = ceil_div(COLUMN_MAJOR_ROWS, tile.mr) * tile.mr if column_major else tile.mr
    # KC decides the order of additions. It ignores M, so a sample's result is the same in any batch.
    kc = even_length(p.K, _COLUMN_MAJOR_KC if column_major else cost.MAX_CHAIN, tile.lanes)
    k_blocks, a_cycles = ceil_div(p.K, kc), _COLUMN_MAJOR_A_CYCLES if column_major else _A_CYCLES
    can_share = frozen_weights or p.groups * p.K * p.N <= p.capacity(_MAX_SHARED_PACK)

    for panels in p.panel_counts():
        nc = panels * tile.nr
        if panels > 1 and kc * nc > p.capacity(_B_SHARE):
            break
        most = min(p.capacity(_C_SHARE) // nc, _ROW_COUNTS[-1]) if k_blocks > 1 else _ROW_COUNTS[-1]
        n_tasks, b_lines = p.groups * ceil_div(p.N, nc), p.lines(p.K * nc)
        # A column-major A is that of a weight gradient. Its B is row-major, and its epilogue updates several arrays.
        run_cycles = _RUN_CYCLES if column_major and nc < p.N else 0
        packing = 0 if frozen_weights else n_tasks * b_lines * 2 * cost.PACK_CYCLES + cost.PACK_LAUNCH_CYCLES
        for rows in sorted({even_length(M, min(limit, most), unit) for limit in _ROW_COUNTS}):
            m_blocks = MBlocks(p.axes, BlockGrid((M,), (rows,)))
            tasks = n_tasks * m_blocks.grid.count
            # Short last blocks make their tasks cheaper.
            filled = M * ceil_div(p.N, tile.nr) * p.groups / (tasks * rows * panels)
            cycles = (
                tile.cycles(tile.mr) * ceil_div(rows, tile.mr) * panels * p.K * (1 + filled) / 2
                + p.lines(rows * p.K) * a_cycles
                + p.lines(rows * nc) * k_blocks * _RELOAD_CYCLES
                + rows * run_cycles * 2
            )
            blocking = partial(Blocking, m_blocks, tile, kc, panels, max_points=most)
            if can_share:
                yield cost.elapsed(tasks, cycles + b_lines * _SHARED_B_CYCLES) + packing, blocking(shared_pack=True)
            yield cost.elapsed(tasks, cycles + b_lines * _OWN_B_CYCLES + p.K * run_cycles), blocking()
