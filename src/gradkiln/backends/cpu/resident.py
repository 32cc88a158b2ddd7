"""Gives back the memory that compiling has touched, before a program takes its own. Only Linux is asked."""

import ctypes
import mmap
from functools import cache
from pathlib import Path


@cache
def _code_of_llvm() -> list[tuple[int, int]]:
    """Starts and ends. These pages are never written, so the system can always read them from their file again."""
    try:
        lines = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    except OSError:
        return []
    spans = (line[0].split("-") for line in lines if line[1] == "r-xp" and line[-1].endswith("/libllvmlite.so"))
    return [(int(start, 16), int(end, 16)) for start, end in spans]


def release_compiler_memory() -> None:
    libc = ctypes.CDLL(None)
    for start, end in _code_of_llvm():
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))
