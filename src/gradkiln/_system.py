"""Everything that depends on the operating system: forks, threads, files, cores, memory and installed hardware."""

import contextlib
import ctypes
import errno
import fcntl
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

HUGE_PAGE = 2 << 20
CUDA_DRIVER_LIBRARY = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
# With these flags, `os.open` refuses a symbolic link and does not block on a pipe. Another user could plant either.
OPEN_PLAIN_FILE = os.O_NOFOLLOW | os.O_NONBLOCK

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_PCI_DISPLAY_CLASS = "0x03"


def at_fork(**handlers: Callable[[], object]) -> None:
    """Register the handlers `before`, `after_in_parent` and `after_in_child`, where processes can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


class ThreadCalls:
    """LLVM IR to yield, and to sleep on `%condition` under `%mutex`. Those two point to 64 bytes each."""

    DECLARATIONS = """declare i32 @sched_yield()
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)"""
    YIELD = "call i32 @sched_yield()"
    LOCK = "call i32 @pthread_mutex_lock(ptr %mutex)"
    UNLOCK = "call i32 @pthread_mutex_unlock(ptr %mutex)"
    WAIT = "call i32 @pthread_cond_wait(ptr %condition, ptr %mutex)"
    BROADCAST = "call i32 @pthread_cond_broadcast(ptr %condition)"


class ForkSafeLock:
    """Holds a `lock` that is replaced in a forked child, where the thread that held it does not exist.

    An instance is never freed, so create instances only at module level.
    """

    def __init__(self) -> None:
        self._renew()
        at_fork(after_in_child=self._renew)

    def _renew(self) -> None:
        self.lock = threading.RLock()


@contextlib.contextmanager
def try_file_lock(descriptor: int) -> Iterator[bool]:
    """Lock an open file or folder without waiting. Yield False only if another process holds the lock."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        is_free = True
    except OSError as error:
        is_free = error.errno not in (errno.EAGAIN, errno.EACCES)  # Other errors mean that there are no locks here.
    try:
        yield is_free
    finally:
        # Closing the file would not release the lock if a forked child has it open too.
        with contextlib.suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)


def open_folder(folder: Path) -> int:
    """Return a descriptor of a folder, with which to lock or sync it."""
    return os.open(folder, os.O_RDONLY)


def sync_folder(folder: Path) -> None:
    """Make a rename survive a power cut, where the file system allows."""
    with contextlib.suppress(OSError):
        descriptor = open_folder(folder)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def has_terminal() -> bool:
    """Return whether this process has a controlling terminal."""
    try:
        os.close(os.open(os.ctermid(), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def is_private(status: os.stat_result) -> bool:
    """Return whether no other user can write to a file. Root's files count, since root can write anywhere."""
    return status.st_uid in (os.geteuid(), 0) and not status.st_mode & 0o022


def touch(descriptor: int) -> None:
    """Set an open file's modification time to the present, unless the file is read-only."""
    with contextlib.suppress(OSError):
        os.utime(descriptor)


def user_cache_folder() -> Path | None:
    """Return the folder for the user's caches, or None if the user has no home folder."""
    folder = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return None if folder.startswith("~") else Path(folder)


def default_pocl_cache() -> Path:
    """Return the folder in which PoCL caches kernels unless it is told otherwise."""
    home = os.environ.get("HOME")
    return Path(os.environ.get("XDG_CACHE_HOME") or (f"{home}/.cache" if home else "/tmp"), "pocl", "kcache")


def can_start_python() -> bool:
    """Return whether `sys.executable` is a Python interpreter. In a frozen or embedding program it is not."""
    return Path(sys.executable or "").name.startswith("python")


def read_words(path: Path) -> list[str]:
    """Return the words of a small text file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _cgroups(controller: str) -> Iterator[Path]:
    """Yield this process's control groups and their parents, under cgroup v1 and v2. Each may set a limit."""
    for line in read_words(_MEMBERSHIP):
        _, controllers, path = (line.split(":", 2) + ["", ""])[:3]
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                yield _CGROUPS / (controller if controllers else "") / level


def allowed_cores() -> set[int]:
    """Return the numbers of the cores that this process may run on."""
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    """Return how many cores this process can keep busy, which a container's quota may limit."""
    cores = len(allowed_cores())
    for group in _cgroups("cpu"):
        quota = read_words(group / "cpu.max")
        quota = quota or read_words(group / "cpu.cfs_quota_us") + read_words(group / "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdigit():
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return max(cores, 1)


def usable_memory() -> int:
    """Return the bytes of memory that this process may use, which a container may limit."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups("memory"):
        words = read_words(group / "memory.max") + read_words(group / "memory.limit_in_bytes")
        limits += [int(word) for word in words if word.isdigit()]
    return min(limits)


def map_huge_pages(nbytes: int) -> memoryview:
    """Return zeroed memory that starts on a huge page. It goes back to the system when it is freed."""
    mapping = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    start = -ctypes.addressof(ctypes.c_char.from_buffer(mapping)) % HUGE_PAGE
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):  # The kernel may have been built without huge pages.
            mapping.madvise(mmap.MADV_HUGEPAGE, start, nbytes // HUGE_PAGE * HUGE_PAGE)
    return memoryview(mapping)[start : start + nbytes]


@cache
def _llvm_code_ranges() -> list[tuple[int, int]]:
    """Return the addresses of LLVM's code. It is never written to, so Linux can drop its pages and reread them."""
    try:
        lines = [line.split() for line in Path("/proc/self/maps").read_text(errors="replace").splitlines()]
    except OSError:
        return []
    spans = (line[0].split("-") for line in lines if line[1] == "r-xp" and line[-1].endswith("/libllvmlite.so"))
    return [(int(start, 16), int(end, 16)) for start, end in spans]


def release_compiler_memory() -> None:
    """Return the memory that compiling has touched to the system, before a program allocates its own."""
    libc = ctypes.CDLL(None)
    for start, end in _llvm_code_ranges():
        libc.madvise(ctypes.c_void_p(start), ctypes.c_size_t(end - start), mmap.MADV_DONTNEED)
    if hasattr(libc, "malloc_trim"):
        libc.malloc_trim(ctypes.c_size_t(0))


def init_native_condition(mutex_address: int, condition_address: int) -> None:
    """Initialise a mutex and a condition variable, on which generated code can sleep."""
    libc = ctypes.CDLL(None)
    libc.pthread_mutex_init(ctypes.c_void_p(mutex_address), None)
    libc.pthread_cond_init(ctypes.c_void_p(condition_address), None)


def command_line_of(process_id: int | None) -> list[bytes]:
    """Return a process's arguments, or none if they cannot be read."""
    try:
        return Path(f"/proc/{process_id}/cmdline").read_bytes().split(b"\0")
    except OSError:
        return []


def display_adapter_vendors() -> set[int]:
    """Return the vendor IDs of the graphics cards on the PCI bus."""
    vendors = set()
    with contextlib.suppress(OSError):
        for device in _PCI_DEVICES.iterdir():
            if (device / "class").read_text().startswith(_PCI_DISPLAY_CLASS):
                vendors.add(int((device / "vendor").read_text(), 16))
    return vendors
