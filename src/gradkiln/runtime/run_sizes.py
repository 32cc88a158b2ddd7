"""What the run-time sizes of one call mean for a schedule: its kernels' tables, task counts and memory."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, Shape, float64, int64
from gradkiln._lru import LruCache
from gradkiln.compiler.passes.plan_memory import with_buffers_placed
from gradkiln.compiler.schedule import Schedule
from gradkiln.graph.node import Node
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.evaluation import evaluator
from gradkiln.sizes.size import substituted
from gradkiln.sizes.symbolic import Symbolic

# When a batch outgrows the memory plan, each buffer of run-time size gets this much more than the batch needs. So a
# run whose batches keep growing plans and allocates only a few dozen times.
HEADROOM = 1.25
_MAX_CACHED_SIZES = 64


class RunSizes:
    """The value of each run-time number in one call. A program of fixed shape has none, and uses `FIXED`."""

    def __init__(self, symbols: Mapping[str, int], places: Mapping[int, int], values: Sequence[Any]) -> None:
        """`places` maps the `id` of each number that runs need to its place in `values`."""
        self._symbols, self._places, self._values = symbols, places, values
        # The contents of the size table, the task count of each kernel launch, and the bytes that buffers need.
        self.table = self.tasks = self.needs = np.zeros(0, int64)

    def of(self, number: Any) -> Any:
        if not isinstance(number, Symbolic):
            return number
        place = self._places.get(id(number))
        return substituted(number, self._symbols) if place is None else self._values[place]

    def shape(self, node: Node) -> Shape:
        return tuple(map(self.of, node.shape)) if self._symbols else node.shape

    def nbytes(self, node: Node) -> int:
        return math.prod(self.shape(node)) * node.dtype.itemsize


FIXED = RunSizes({}, {}, ())


class Capacity:
    """A schedule whose buffers are placed for batches up to some size, and the bytes that each size of buffer has."""

    def __init__(self, schedule: Schedule, nbytes: Array) -> None:
        self.schedule, self.nbytes = schedule, nbytes

    def fits(self, sizes: RunSizes) -> bool:
        return bool((sizes.needs <= self.nbytes).all())


class Sizing:
    """Evaluates the run-time numbers of a schedule, and plans its memory for them. The machine code never changes."""

    def __init__(self, schedule: Schedule, inputs: Iterable[Node]) -> None:
        assert schedule.graph.scope is not None
        self._schedule, self._scope, launches = schedule, schedule.graph.scope, schedule.kernel_launches
        self._scratch = _distinct(launch.scratch_bytes for launch in launches)
        self._needs = _distinct([*(node.nbytes for node in schedule.buffers), *self._scratch])
        results = (node for phase in schedule.graph.phases for node in phase.outputs)
        shapes = (size for node in (*inputs, *results) for size in node.shape)
        parts = schedule.numbers, [launch.tasks for launch in launches], self._needs
        numbers = _distinct([*(number for part in parts for number in part), *shapes])
        self._places = {id(number): place for place, number in enumerate(numbers)}
        places = {number: place for place, number in enumerate(numbers)}
        self._parts = [np.array([places[number] for number in part], int64) for part in parts]
        self._floats = [place for place, number in enumerate(numbers) if isinstance(number, float)]
        self._evaluate = evaluator(self._scope, numbers)
        self._recent = LruCache[tuple[int, ...], RunSizes](_MAX_CACHED_SIZES)
        self.capacity = Capacity(schedule, np.full(len(self._needs), -1))

    def at(self, values: tuple[int, ...]) -> RunSizes:
        """Return the sizes of a call, given the value of each symbol."""
        if (sizes := self._recent.get(values)) is None:
            numbers = self._evaluate(*values)
            words = list(numbers)
            for place in self._floats:
                words[place] = int(np.array(numbers[place], float64).view(int64))
            sizes = RunSizes(dict(zip(self._scope.symbols, values, strict=True)), self._places, numbers)
            sizes.table, sizes.tasks, sizes.needs = map(np.array(words, int64).take, self._parts)
            self._recent.put(values, sizes)
        return sizes

    def capacity_for(self, sizes: RunSizes, *, tight: bool = False) -> Capacity:
        """Return the capacity that a call would run in. If `tight`, a new one is for that call alone."""
        if self.capacity.fits(sizes):
            return self.capacity
        nbytes = sizes.needs
        if not tight and self.capacity.schedule is not self._schedule:
            varies = np.array(list(map(is_dynamic, self._needs)))
            nbytes = np.maximum(self.capacity.nbytes, np.where(varies, nbytes * HEADROOM, nbytes).astype(int64))
        allowed = dict(zip(self._needs, nbytes.tolist(), strict=True))
        schedule = with_buffers_placed(self._schedule, allowed.__getitem__)
        return Capacity(
            replace(schedule, scratch_bytes=max(map(allowed.__getitem__, self._scratch), default=0)), nbytes
        )


def _distinct(numbers: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(numbers))
