"""Counts the cores that are worth a thread of kernels.

Hyper-threads share a core's multiply-add units and its L2 cache, both of which one thread of a GEMM fills, so a core
counts once. A slower core helps, since it simply takes fewer tasks. But every launch waits for its last task, so a core
that is far slower than the others costs more than it gives.
"""

import ctypes
import struct
import sys
from functools import lru_cache
from pathlib import Path

from gradkiln._system import allowed_cores, read_words, usable_cores

_DEVICES = Path("/sys/devices")
# A core counts if it has this share of the fastest one's speed. That admits Intel's efficiency cores, but neither its
# low-power ones nor the in-order cores of Arm's big.LITTLE.
_MIN_RELATIVE_SPEED = 0.45
# This estimates the speed of Intel's efficiency cores over that of its performance cores, at the same clock rate.
_ATOM_SPEED = 2 / 3
_RELATION_PROCESSOR_CORE = 0  # This asks Windows for one record for each physical core.
_MAX_RECORD_BYTES = 1 << 17


def compute_cores() -> int:
    """Return the default number of threads: the fast physical cores that affinity and a container's quota allow."""
    if sys.platform == "darwin":
        cores = _macos_cores()
    elif sys.platform == "win32":
        cores = _windows_cores()
    else:
        cores = _linux_cores(_DEVICES, frozenset(allowed_cores()))
    return min(cores, usable_cores()) if cores else usable_cores()


@lru_cache(maxsize=8)
def _linux_cores(devices: Path, allowed: frozenset[int]) -> int:
    folders = {cpu: devices / f"system/cpu/cpu{cpu}" for cpu in allowed}
    speeds = _numbers(folders, "cpu_capacity")
    if len(set(speeds.values())) < 2:  # On x86, most versions of Linux give every core the same capacity, or none.
        clocks, atoms = _numbers(folders, "cpufreq/cpuinfo_max_freq"), _cpu_list(devices / "cpu_atom/cpus")
        speeds = {cpu: clocks.get(cpu, 1) * (_ATOM_SPEED if cpu in atoms else 1) for cpu in allowed}
    slowest = _MIN_RELATIVE_SPEED * max(speeds.values())
    fast = (cpu for cpu in allowed if speeds[cpu] >= slowest)
    return len({min(_cpu_list(folders[cpu] / "topology/thread_siblings_list"), default=cpu) for cpu in fast})


def _numbers(folders: dict[int, Path], name: str) -> dict[int, float]:
    """Return the number in each CPU's file of this name, or nothing unless every CPU has one."""
    texts = {cpu: "".join(read_words(folder / name)) for cpu, folder in folders.items()}
    return {cpu: int(text) for cpu, text in texts.items()} if all(map(str.isdecimal, texts.values())) else {}


def _cpu_list(path: Path) -> set[int]:
    """Read a list such as `0-3,8`."""
    cpus: set[int] = set()
    for part in "".join(read_words(path)).split(","):
        first, _, last = part.partition("-")
        if (first + last).isdecimal() and first:
            cpus.update(range(int(first), int(last or first) + 1))
    return cpus


def _macos_cores() -> int:
    """Return the number of performance cores, or 0 if it is unknown. Apple's efficiency cores are far slower."""
    libc, count = ctypes.CDLL(None), ctypes.c_int32()
    for name in (b"hw.perflevel0.physicalcpu", b"hw.physicalcpu"):
        size = ctypes.c_size_t(ctypes.sizeof(count))
        if libc.sysctlbyname(name, ctypes.pointer(count), ctypes.pointer(size), None, ctypes.c_size_t(0)) == 0:
            return count.value
    return 0


def _windows_cores() -> int:
    """Return the number of physical cores, or 0 if it is unknown. Windows ranks cores, but gives no speeds."""
    records, length = ctypes.create_string_buffer(_MAX_RECORD_BYTES), ctypes.c_uint32(_MAX_RECORD_BYTES)
    query = ctypes.CDLL("kernel32").GetLogicalProcessorInformationEx
    if not query(_RELATION_PROCESSOR_CORE, records, ctypes.pointer(length)):
        return 0
    cores = offset = 0
    while offset < length.value:
        _, size = struct.unpack_from("<II", records, offset)
        cores, offset = cores + 1, offset + size
    return cores
