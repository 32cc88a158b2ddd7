"""Lets the CPU's minor kernels share their code if they differ only in sizes, as batch norm's do from layer to layer.

Such a kernel takes LLVM about a thousand times as long to compile as it takes to run.
"""

from collections import defaultdict

from gradkiln.backends.cpu.merge import merge_similar
from gradkiln.compiler.compilation import Compilation
from gradkiln.compiler.schedule import SIZE_TABLE, Launch
from gradkiln.sizes.dims import typical

# A kernel is minor if all its launches move less than this share of the program's bytes. Merged code may be slower.
_MAX_SHARE = 1 / 1000


def merge_kernels(c: Compilation) -> None:
    launches, numbers = defaultdict[str, list[Launch]](list), c.schedule.numbers
    for launch in c.schedule.kernel_launches:
        launches[launch.source].append(launch)
    traffic = {source: sum(map(_bytes_moved, own)) for source, own in launches.items()}
    limit = sum(traffic.values()) * _MAX_SHARE
    minor = (x for x, own in launches.items() if traffic[x] < limit and SIZE_TABLE not in own[0].shifts)
    for merged in merge_similar(minor):
        for source, table in merged.tables.items():
            for launch in launches[source]:
                launch.source, launch.shifts[SIZE_TABLE] = merged.source, len(numbers) * SIZE_TABLE.nbytes
                launch.arguments.append(SIZE_TABLE)
            numbers += table


def _bytes_moved(launch: Launch) -> int:
    return typical(launch.bytes_read) + typical(launch.bytes_written)
