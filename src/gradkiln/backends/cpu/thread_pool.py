"""The thread pool. Its workers are Python threads that enter generated code once and stay there."""

import ctypes
import threading
from functools import partial

from gradkiln._system import ForkSafeLock, at_fork, init_native_condition
from gradkiln._threads import start_daemon
from gradkiln.backends.cpu import native_runner as runner
from gradkiln.backends.cpu.code_loader import load
from gradkiln.backends.cpu.target import host

_WORD = ctypes.c_int64
_ALIGNMENT = 128  # Some processors fetch cache lines in pairs, and others have lines of this size.


class ThreadPool:
    """Runs command tables, one at a time. The calling thread is worker 0."""

    def __init__(self, threads: int) -> None:
        architecture = host().architecture
        run, serve = self._code = load([runner.runner_source(architecture), runner.worker_source(architecture)], host())
        self._run = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD, _WORD, _WORD)(run.address)
        self._lock = threading.Lock()
        self._memory = ctypes.create_string_buffer(runner.SHARES + threads * runner.SHARE_BYTES + _ALIGNMENT)
        self._state = -(-ctypes.addressof(self._memory) // _ALIGNMENT) * _ALIGNMENT
        _WORD.from_address(self._state + runner.WORKERS).value = threads
        for counter in (self._state + runner.PUBLISHED, self._state + runner.FINISHED):
            init_native_condition(counter + runner.MUTEX, counter + runner.CONDITION)
        for worker in range(1, threads):
            # If a worker cannot be started, the others take its share of the tasks.
            start_daemon(partial(self._serve, serve.address, worker), str(worker))

    def _serve(self, address: int, worker: int) -> None:
        # This frame keeps the pool's state and code alive for as long as the worker, even while Python shuts down.
        ctypes.CFUNCTYPE(None, _WORD, _WORD)(address)(self._state, worker)

    def run(self, commands: int, count: int, scratch: int, scratch_stride: int) -> bool:
        with self._lock:
            return bool(self._run(self._state, commands, count, scratch, scratch_stride))


_pools: dict[tuple[int, int], ThreadPool] = {}
# A forked child has none of the workers, and would wait for them on the state that it inherits.
at_fork(after_in_child=_pools.clear)
_starting = ForkSafeLock()


def pool_for(device_number: int, threads: int) -> ThreadPool:
    key = (device_number, threads)
    if key not in _pools:
        with _starting.lock:  # The workers of a duplicate pool would never end.
            if key not in _pools:
                _pools[key] = ThreadPool(threads)
    return _pools[key]
