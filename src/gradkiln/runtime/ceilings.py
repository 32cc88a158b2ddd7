"""Measures how fast a device can multiply and add, and how fast it can move memory."""

import time
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import float32
from gradkiln.backends.cpu.backend import CpuBackend
from gradkiln.backends.cpu.commands import Command
from gradkiln.backends.cpu.target import host
from gradkiln.backends.gpu.backend import Address, Call, GpuBackend
from gradkiln.kernels.gpu.limits import WIDEST_VECTOR
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, lane
from gradkiln.loops.values import multiply_add
from gradkiln.runtime.device import Device
from gradkiln.runtime.storage import allocate

# Enough independent sums to keep two units busy, each of which takes several cycles.
_CHAINS = 12
_TASKS_PER_UNIT = 16
_FEWEST_BYTES, _MOST_BYTES = 1 << 22, 1 << 28
_RUNS = 7


@dataclass(frozen=True)
class Ceilings:
    device: str
    flops_per_second: float
    bytes_per_second: float


def measure(device: Device, nbytes: int) -> Ceilings:
    """Memory is timed on a block of about `nbytes`, so that it lies in the same cache as a program of that size."""
    block = min(max(1 << nbytes.bit_length() - 1 if nbytes else 0, _FEWEST_BYTES), _MOST_BYTES, device.memory // 8)
    return Ceilings(device.name, flops_per_second(device), _bytes_per_second(device, block))


def flops_per_second(device: Device) -> float:
    """In float32."""
    k, is_cpu = Builder(), device.type == "cpu"
    memory, (task, thread) = k.argument(float32), _spread_over(k, device)
    lanes, steps = (host().processor.lanes(float32), 1 << 15) if is_cpu else (1, 1 << 10)
    homes = [((task * _CHAINS + chain) * k.kernel.threads + thread) * lanes + lane(lanes) for chain in range(_CHAINS)]
    factor, totals = k.load(memory, homes[0]), [k.register(k.load(memory, home)) for home in homes]
    for _ in k.serial(0, steps):
        for total in totals * 4:
            k.assign(total, multiply_add(k.read(total), factor, factor))
    for home, total in zip(homes, totals, strict=True):
        k.store(memory, home, k.read(total))
    count = k.kernel.tasks * k.kernel.threads * _CHAINS * lanes
    return 2 * count * 4 * steps / _least_seconds(device, k, count)


def _bytes_per_second(device: Device, nbytes: int) -> float:
    """Each element is read and written."""
    k, lanes = Builder(), host().processor.lanes(float32) if device.type == "cpu" else WIDEST_VECTOR
    memory, (task, thread) = k.argument(float32), _spread_over(k, device)
    at_once = k.kernel.tasks * k.kernel.threads * lanes
    steps = max(nbytes // float32.itemsize // at_once, 1)
    for step in k.serial(0, steps):
        place = ((task * steps + step) * k.kernel.threads + thread) * lanes + lane(lanes)
        k.store(memory, place, k.load(memory, place) + 1)
    return 2 * at_once * steps * float32.itemsize / _least_seconds(device, k, at_once * steps)


def _spread_over(k: Builder, device: Device) -> tuple[Index, Index]:
    if isinstance(backend := device._backend, CpuBackend):
        return k.parallel(_TASKS_PER_UNIT * backend.workers)[0], ZERO
    limits = backend.description.limits
    return k.parallel(_TASKS_PER_UNIT * limits.units)[0], k.threads(limits.threads)


def _least_seconds(device: Device, k: Builder, count: int) -> float:
    """Of a kernel whose one argument is `count` floats."""
    backend, nbytes = device._backend, count * float32.itemsize
    if isinstance(backend, GpuBackend):
        (kernel,), memory = backend.load([backend.render(k.kernel)]), Address(backend.allocate(nbytes))
        backend.fill(memory, 0, nbytes)
        recording = backend.record([Call(kernel, k.kernel.tasks, k.kernel.threads, [memory])])
        return min(recording.timed()[0] for _ in range(_RUNS)) or float("nan")
    (function,), block, times = backend.load([backend.render(k.kernel)]), allocate(nbytes), []
    arguments = np.array([block.ctypes.data])
    command = np.array([Command.LAUNCH, function.address, k.kernel.tasks, arguments.ctypes.data])
    for _ in range(_RUNS):
        start = time.perf_counter()
        backend.run(command.ctypes.data, 1, 0, 0)
        times.append(time.perf_counter() - start)
    return min(times)
