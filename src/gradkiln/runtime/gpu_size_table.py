"""The size table of a program on a GPU, and which kernels its numbers are too large for."""

import bisect

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln.backends.gpu.backend import Address, GpuBackend
from gradkiln.backends.gpu.index_types import NARROW_LIMIT
from gradkiln.compiler.schedule import SIZE_TABLE, Schedule
from gradkiln.runtime.storage import bytes_of


class GpuSizeTable:
    def __init__(self, gpu: GpuBackend, schedule: Schedule) -> None:
        self._gpu, self._uploaded = gpu, np.zeros(0, int64)
        self.allocation = gpu.allocate(len(schedule.numbers) * int64.itemsize)
        self._is_integer = np.array([isinstance(number, int) for number in schedule.numbers], bool)
        # This maps the first entry of each kernel's part to the numbers of the launches that take it.
        self._launches: dict[int, list[int]] = {}
        for number, launch in enumerate(schedule.launches):
            if SIZE_TABLE in launch.shifts:
                self._launches.setdefault(launch.shifts[SIZE_TABLE] // int64.itemsize, []).append(number)
        self._starts = sorted(self._launches)

    def upload(self, table: Array) -> None:
        """Queue the new contents, if they differ. Runs that are already queued still see the old ones."""
        if not np.array_equal(table, self._uploaded):
            self._uploaded = table[:0]  # After an interrupt, the contents are unknown.
            self._gpu.upload(Address(self.allocation), bytes_of(table))
            self._uploaded = table

    def wide_launches(self, table: Array) -> set[int]:
        """Return the numbers of the launches whose indices may not fit in 32 bits."""
        slots = np.flatnonzero((table >= NARROW_LIMIT) & self._is_integer).tolist()
        return {
            number for slot in slots for number in self._launches[self._starts[bisect.bisect(self._starts, slot) - 1]]
        }
