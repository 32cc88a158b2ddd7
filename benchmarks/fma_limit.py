"""Measures how many float32 multiply-adds a second this machine can do, with a kernel that does nothing else."""

import time

import numpy as np

from gradkiln import Device, float32
from gradkiln.backends.cpu.commands import Command
from gradkiln.backends.cpu.target import host
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import lane
from gradkiln.loops.values import multiply_add

CHAINS, STEPS, TASKS_PER_THREAD = 12, 200_000, 16


def flops_per_second(threads: int) -> float:
    """The best of several short runs on all threads."""
    backend, lanes = Device("cpu", threads)._backend, host().processor.lanes(float32)
    k = Builder()
    memory = k.argument(float32)
    (task,) = k.parallel(TASKS_PER_THREAD * threads)
    homes = [(task * CHAINS + chain) * lanes + lane(lanes) for chain in range(CHAINS)]
    factor, totals = k.load(memory, homes[0]), [k.register(k.load(memory, home)) for home in homes]
    for _ in k.serial(0, STEPS):
        for total in totals:
            k.assign(total, multiply_add(k.read(total), factor, factor))
    for home, total in zip(homes, totals, strict=True):
        k.store(memory, home, k.read(total))

    data = np.empty(k.kernel.tasks * CHAINS * lanes, np.float32)
    arguments = np.array([data.ctypes.data])
    command = np.array(
        [Command.LAUNCH, *backend.load([backend.render(k.kernel)]), k.kernel.tasks, arguments.ctypes.data]
    )
    times = []
    for _ in range(15):
        data[:] = np.linspace(0.1, 0.9, data.size)
        start = time.perf_counter()
        backend.run(command.ctypes.data, 1, 0, 0)
        times.append(time.perf_counter() - start)
    return 2 * data.size * STEPS / min(times)
