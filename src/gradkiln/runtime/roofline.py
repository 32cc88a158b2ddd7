"""Measures a device's roofline: its peak rate of multiply-adds, and its memory bandwidth."""

import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

import numpy as np

from gradkiln._dtypes import float32
from gradkiln.backends.cpu.commands import Command
from gradkiln.backends.cpu.target import host
from gradkiln.backends.gpu.backend import Address, GpuBackend, GpuLaunch
from gradkiln.kernels.gpu.device_limits import MAX_LANES, GpuLimits
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Index, lane
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import multiply_add
from gradkiln.runtime.device import Device
from gradkiln.runtime.storage import allocate

# This many independent sums keep two FMA units busy, although each FMA takes several cycles.
_CHAINS = 12
# Each chain advances this many times in one iteration, so that the loop overhead is negligible.
_UNROLL = 4
# More iterations hide launch overhead, but delay the profile. A GPU needs fewer, since it runs many more threads,
# and a software device runs those one after the other.
_STEPS = {"cpu": 1 << 15, "gpu": 1 << 10, "software": 1 << 5}
# Many tasks for each core keep the load even when one core is interrupted.
_TASKS_PER_UNIT = 16
# A smaller block would time the launch and not the memory. A larger one would only take longer.
_MIN_BYTES, _MAX_BYTES = 1 << 22, 1 << 28
# The quickest of these runs counts, since other work on the machine has disturbed it least.
_TIMED_RUNS = 7

# An `Emit` builds a kernel from its one array, its task and its thread. It returns the array's size in floats.
Emit: TypeAlias = Callable[[Builder, Buffer, Index, Index], int]


@dataclass(frozen=True)
class Roofline:
    device: str
    flops_per_second: float
    bytes_per_second: float


def measure(device: Device, nbytes: int) -> Roofline:
    """Return the roofline. Bandwidth is timed on about `nbytes`, to use the same cache level as the program."""
    power_of_two = 1 << (max(nbytes, _MIN_BYTES).bit_length() - 1)
    block = min(power_of_two, _MAX_BYTES, device.memory // 8)  # Most of the memory is left to the program itself.
    return Roofline(device.name, flops_per_second(device), _bytes_per_second(device, block))


def flops_per_second(device: Device) -> float:
    """Return the peak rate in float32."""
    lanes, steps = host().processor.lanes(float32) if device.type == "cpu" else 1, _STEPS[device.kind]

    def emit(k: Builder, memory: Buffer, task: Index, thread: Index) -> int:
        threads = k.kernel.threads
        indices = [((task * _CHAINS + chain) * threads + thread) * lanes + lane(lanes) for chain in range(_CHAINS)]
        factor, totals = k.load(memory, indices[0]), [k.register(k.load(memory, index)) for index in indices]
        for _ in k.serial(0, steps):
            for total in totals * _UNROLL:
                k.assign(total, multiply_add(k.read(total), factor, factor))
        for index, total in zip(indices, totals, strict=True):
            k.store(memory, index, k.read(total))
        return k.kernel.tasks * threads * _CHAINS * lanes

    return 2 * _UNROLL * steps * _floats_per_second(device, emit)


def _bytes_per_second(device: Device, nbytes: int) -> float:
    """Return the bandwidth of a kernel that reads and writes each element of a block."""
    lanes = host().processor.lanes(float32) if device.type == "cpu" else MAX_LANES

    def emit(k: Builder, memory: Buffer, task: Index, thread: Index) -> int:
        at_once = k.kernel.tasks * k.kernel.threads * lanes
        steps = max(nbytes // float32.itemsize // at_once, 1)
        for step in k.serial(0, steps):
            index = ((task * steps + step) * k.kernel.threads + thread) * lanes + lane(lanes)
            k.store(memory, index, k.load(memory, index) + 1)
        return at_once * steps

    return 2 * float32.itemsize * _floats_per_second(device, emit)


def _floats_per_second(device: Device, emit: Emit) -> float:
    backend = device._backend
    if isinstance(backend, GpuBackend):
        return _on_gpu(backend, backend.description.limits, emit)
    k = Builder()
    count = emit(k, k.argument(float32), k.parallel(_TASKS_PER_UNIT * backend.workers)[0], ZERO)
    (function,), block = backend.load([backend.render(k.kernel)]), allocate(count * float32.itemsize)
    arguments = np.array([block.ctypes.data])
    command = np.array([Command.LAUNCH, function.address, k.kernel.tasks, arguments.ctypes.data])
    return count / min(timeit.repeat(partial(backend.run, command.ctypes.data, 1, 0, 0), repeat=_TIMED_RUNS, number=1))


def _on_gpu(gpu: GpuBackend, limits: GpuLimits, emit: Emit) -> float:
    k = Builder()
    count = emit(k, k.argument(float32), k.parallel(_TASKS_PER_UNIT * limits.units)[0], k.threads(limits.threads))
    (kernel,) = gpu.load([gpu.render(k.kernel)])
    if lower := gpu.lower_limits(limits, [kernel], [k.kernel.threads]):
        return _on_gpu(gpu, lower, emit)
    memory = Address(gpu.allocate(count * float32.itemsize))
    gpu.fill(memory, 0, count * float32.itemsize)
    recording = gpu.record([GpuLaunch(kernel, k.kernel.tasks, k.kernel.threads, [memory])])
    return count / (min(recording.timed()[0] for _ in range(_TIMED_RUNS)) or float("nan"))
