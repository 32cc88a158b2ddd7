"""`Device`, and the discovery of the devices that this machine offers."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from gradkiln._errors import ArgumentError, DeviceError, MissingPackageError, user_frame
from gradkiln._system import ForkSafeLock, usable_memory
from gradkiln._topology import compute_cores
from gradkiln.backends.cpu import target
from gradkiln.backends.gpu import hardware

if TYPE_CHECKING:
    from gradkiln.backends.cpu.backend import CpuBackend
    from gradkiln.backends.gpu.backend import GpuBackend
    from gradkiln.backends.gpu.discovered_gpu import DiscoveredGpu

# A larger number is surely a mistake, and each thread costs a stack and scratch memory.
_MAX_THREADS = 1024
# CUDA comes first because it is faster than OpenCL on an NVIDIA card.
_GPU_TYPES = ("cuda", "opencl")
_KINDS = ("cpu", "gpu", "software")
_discovery_lock = ForkSafeLock()


class Device:
    """Where programs run: `"cpu"`, a further logical CPU such as `"cpu:1"`, `"opencl:0"` or `"cuda:0"`.

    `"gpu"` is the best GPU, `"gpu:1"` the next, and `"auto"` the best GPU or else the CPU. Only a CPU takes `threads`,
    which defaults to `GRADKILN_THREADS`, or else to the fast physical cores that affinity and the cgroup quota allow.
    Results do not depend on the number of threads.
    """

    def __init__(self, name: str, threads: int | None = None) -> None:
        match = re.fullmatch(r"auto|(cpu|gpu|opencl|cuda)(?::([0-9]{1,9}))?", name) if isinstance(name, str) else None
        if match is None:
            raise ArgumentError(f'there is no device {name!r}. Names are like "cpu", "cuda:0", "opencl:0" and "auto".')
        if threads is not None and not (isinstance(threads, int) and 1 <= threads <= _MAX_THREADS):
            raise ArgumentError(f"threads must be a whole number from 1 to {_MAX_THREADS}, but is {threads!r}.")
        if threads is not None and match[1] not in (None, "cpu"):
            raise ArgumentError(f"threads is for a CPU only, but the device is {name}.")
        self._type, self._number = _resolve(match[1] or "auto", int(match[2] or 0))
        self._discovered = None if self._type == "cpu" else _discover(self._type)[self._number]
        self._threads = threads

    @property
    def name(self) -> str:
        """The name that gives this device when it is passed to `Device`."""
        return f"{self._type}:{self._number}" if self._number or self._discovered else "cpu"

    @property
    def type(self) -> str:
        """How the device is programmed: "cpu", "opencl" or "cuda"."""
        return self._type

    @property
    def kind(self) -> str:
        """The kind of hardware: "cpu", "gpu", or "software" for an OpenCL device that is not a GPU."""
        return self._discovered.description.kind if self._discovered else "cpu"

    @property
    def model(self) -> str:
        """The manufacturer's name for the device."""
        return self._discovered.description.model if self._discovered else target.host().cpu

    @property
    def low_power(self) -> bool:
        """Whether the device is a GPU that is built into the processor."""
        return self._discovered is not None and self._discovered.description.low_power

    @property
    def memory(self) -> int:
        """The bytes of memory that programs on this device may use."""
        return self._discovered.description.memory_bytes if self._discovered else usable_memory()

    @property
    def threads(self) -> int | None:
        """The number of threads of a CPU, or None for any other device."""
        return None if self._discovered else self._threads or _default_threads()

    @cached_property
    def _backend(self) -> CpuBackend | GpuBackend:
        if self._discovered:
            return self._discovered.backend
        from gradkiln.backends.cpu.backend import CpuBackend  # It loads slowly, and only compiling needs it.

        self._threads = self._threads or _default_threads()
        return CpuBackend(target.host(), self._number, self._threads)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return other.name == self.name
        return other in (f"{self._type}:{self._number}", *(() if self._number else (self._type,)))

    def __hash__(self) -> int:
        return hash(self.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.name, None if self._discovered else self._threads)

    def __str__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return f"Device({self.name!r})" if self._discovered else f"Device({self.name!r}, threads={self.threads})"


def devices(
    *, kind: str | None = None, low_power: bool | None = None, where: Callable[[Device], bool] | None = None
) -> list[Device]:
    """Return the CPU and each device that an installed driver offers, if it passes the filters. Raise if none does.

    `kind="gpu"` lists each GPU once, the best first: a card that CUDA offers is not listed again under OpenCL.
    """
    if kind is not None and kind not in _KINDS:
        raise ArgumentError(f"kind must be one of {', '.join(map(repr, _KINDS))}, but is {kind!r}.")
    names = _gpus() if kind == "gpu" else [("cpu", 0), *((type, n) for type, n, _ in _usable() if kind != "cpu")]
    found = [Device(f"{type}:{number}") for type, number in names]
    found = [x for x in found if kind in (None, x.kind) and low_power in (None, x.low_power)]
    found = list(filter(where, found)) if where else found
    if not found:
        raise DeviceError("\n".join(["no device passes these filters.", *describe_drivers()]))
    return found


def _discover(type: str) -> list[DiscoveredGpu]:
    """Return the devices of one driver. Its package is imported only here, since that is slow."""
    discovery = importlib.import_module(f"gradkiln.backends.{type}.discovery")
    with _discovery_lock.lock:  # Otherwise two threads would each list the devices, and open them twice.
        return discovery.find()


def _usable() -> Iterator[tuple[str, int, DiscoveredGpu]]:
    """Yield the type, number and description of each device that can be used."""
    for type in _GPU_TYPES:
        with contextlib.suppress(DeviceError, MissingPackageError):
            yield from ((type, number, found) for number, found in enumerate(_discover(type)) if not found.problem)


def _gpus() -> list[tuple[str, int]]:
    """Return the type and number of each real GPU, the best first."""
    real = [(type, number, found.description) for type, number, found in _usable() if found.description.kind == "gpu"]
    by_cuda = {description.model for type, _, description in real if type == "cuda"}
    real.sort(key=lambda entry: entry[2].low_power)
    return [(type, number) for type, number, description in real if type == "cuda" or description.model not in by_cuda]


def describe_drivers(types: Sequence[str] = _GPU_TYPES) -> list[str]:
    """Return lines that say which devices each driver offers, or else what to install."""
    lines = []
    for type in types:
        try:
            for number, found in enumerate(_discover(type)):
                problem = f" It cannot be used: {found.problem}" if found.problem else ""
                lines.append(f"{type}:{number} is {found.description.model} ({found.description.kind}).{problem}")
        except (DeviceError, MissingPackageError) as error:
            lines.append(f"{type}: {error.args[0]}")
    return [line.replace("\n", " ") for line in lines]


def unusable_gpus() -> dict[int, str]:
    """Return the cause and the remedy, by vendor id, for each vendor whose installed GPUs are all unusable."""
    usable = {found.description.vendor for *_, found in _usable() if found.description.kind == "gpu"}
    reports = {}
    for vendor in sorted(hardware.installed_vendors() - usable):
        name = hardware.VENDOR_NAMES[vendor]
        lines = [f"This machine has an {name} GPU that cannot be used."]
        if vendor != hardware.NVIDIA:
            lines += [f"It needs {name}'s OpenCL driver, and permission to open the GPU."]
            lines += describe_drivers(["opencl"])
        elif hardware.cuda_driver_version() is None:
            lines += ["NVIDIA's driver was not found. Install it, or give the container access to the GPU."]
        else:
            lines += describe_drivers(["cuda"])
        reports[vendor] = "\n".join(lines)
    return reports


def _choose_automatically() -> tuple[str, int]:
    """Return the best GPU or else the CPU. Warn if a GPU that is probably better cannot be used."""
    type, number = next(iter(_gpus()), ("cpu", 0))
    if type == "cpu" or _discover(type)[number].description.low_power:
        # Most of Intel's GPUs are built in, and so are no better than the one that was found.
        reports = [report for vendor, report in unusable_gpus().items() if type == "cpu" or vendor != hardware.INTEL]
        if reports:
            chosen = "the CPU" if type == "cpu" else f"the built-in GPU {type}:{number}"
            message = "\n".join([f'The device "auto" is {chosen}.', *reports])
            warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1] + 1)
    return type, number


def _resolve(type: str, number: int) -> tuple[str, int]:
    if type == "auto":
        return _choose_automatically()
    if type == "gpu" and number < len(gpus := _gpus()):
        return gpus[number]
    if type == "cpu" or (type != "gpu" and number < len(_discover(type))):
        return type, number
    raise DeviceError("\n".join([f"this machine has no {type}:{number}.", *describe_drivers()]))


def _default_threads() -> int:
    text = os.environ.get("GRADKILN_THREADS", "").strip()
    if text and not (text.isdecimal() and 1 <= int(text) <= _MAX_THREADS):
        raise ArgumentError(f"GRADKILN_THREADS must be a whole number from 1 to {_MAX_THREADS}, but is {text!r}.")
    return int(text) if text else compute_cores()


def gpu_of(device: Device | str) -> Device | None:
    """Return the value of `Storage.gpu` for `device`. It is None for any CPU, since all CPUs share one memory."""
    device = as_device(device)
    return None if device.type == "cpu" else device


def as_cuda(device: Device | str | int) -> Device:
    """Return the device that the argument of `.cuda()` names."""
    chosen = as_device(f"cuda:{device}" if isinstance(device, int) else device)
    if chosen.type != "cuda":
        raise ArgumentError(f'cuda() needs a CUDA device, but got {chosen}. Use to("{chosen}").')
    return chosen


def as_device(device: Device | str) -> Device:
    return device if isinstance(device, Device) else Device(device)
