"""All-reduce among the shards of one process.

Each shard writes its part of a value to a send buffer. A small program combines those into one receive buffer.
NumPy combines a value whose shape has run-time sizes, so that a new shape compiles nothing.
"""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from weakref import WeakValueDictionary

import numpy as np

from gradkiln._dtypes import DType, Shape
from gradkiln.graph.graph import Graph, Input, Phase, Role, input_node
from gradkiln.graph.node import Node, Order, Origin, attributed_to
from gradkiln.ops import elementwise as ew
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.program import Program
from gradkiln.runtime.storage import Storage

_COMBINE = {"sum": ew.add, "max": ew.maximum, "min": ew.minimum}
_COMBINE_ON_HOST = {"sum": np.add, "max": np.maximum, "min": np.minimum}
_ORIGIN = Origin("(between devices)", backward=False)


@dataclass(frozen=True)
class AllReduceSpec:
    """Describes one value that shards combine by "sum", "max" or "min". It is equal on every device and rank."""

    name: tuple[str, int]  # "gradient" or "value", and a serial number.
    kind: str
    shape: Shape
    dtype: DType
    order: Order | None = None


def _state(like: Storage) -> Node:
    return input_node(like.shape, like.dtype, Input(like.role), like.order)


class AllReducer:
    """Provides the send and receive buffers of a strategy's programs, and combines them on the first device."""

    def __init__(self, devices: Sequence[Device]) -> None:
        self.devices, self._arena = devices, Arena()
        # A buffer lives as long as a program or a call uses it, since its shape may never come again.
        self._buffers = WeakValueDictionary[tuple[AllReduceSpec, int | None], Storage]()
        self._programs: dict[Hashable, Program] = {}
        self._accumulators: dict[tuple[AllReduceSpec, ...], tuple[Program, list[Node]]] = {}

    def buffer(self, spec: AllReduceSpec, device: int | None = None) -> Storage:
        """Return the send buffer of the device with this number, or the receive buffer for None."""
        if (found := self._buffers.get((spec, device))) is None:
            role: Role = "gradient" if spec.name[0] == "gradient" else "tensor"
            found = self._buffers[spec, device] = Storage(spec.shape, spec.dtype, spec.order, role)
        return found

    def reduce_on_host(self, spec: AllReduceSpec, shards: int) -> None:
        with np.errstate(all="ignore"):
            total = reduce(_COMBINE_ON_HOST[spec.kind], (self.buffer(spec, n).array for n in range(shards)))
        self.buffer(spec).write(total)

    def reduce_program(self, specs: tuple[AllReduceSpec, ...], shards: int) -> Program:
        """Return the program that combines the send buffers of the first `shards` devices, in their order."""
        updates = ((self.buffer(x), x.kind, [self.buffer(x, n) for n in range(shards)]) for x in specs)
        return self._program((specs, shards), updates)

    def commit_program(self, targets: tuple[tuple[AllReduceSpec, Storage], ...]) -> Program:
        """Return the program that copies each receive buffer to its target state."""
        return self._program(targets, ((storage, spec.kind, [self.buffer(spec)]) for spec, storage in targets))

    def _program(self, key: Hashable, updates: Iterable[tuple[Storage, str, list[Storage]]]) -> Program:
        """Return a cached program. Each update is a target, "sum", "max" or "min", and the sources to combine."""
        if key not in self._programs:
            writes, states = {}, dict[Node, Storage]()
            for target, kind, sources in updates:
                nodes = {_state(storage): storage for storage in (target, *sources)}
                written, *read = nodes
                with attributed_to(_ORIGIN):
                    writes[written] = ew.cast(reduce(_COMBINE[kind], read), target.dtype)
                states |= nodes
            self._programs[key] = Program(Graph([Phase(writes=writes)]), [], states, self.devices[0], self._arena)
        return self._programs[key]

    def accumulate(self, totals: Sequence[Storage], specs: tuple[AllReduceSpec, ...]) -> None:
        """Add the receive buffers to `totals`, which may be different storages in each call."""
        if specs not in self._accumulators:
            received = {_state(buffer): buffer for buffer in map(self.buffer, specs)}
            slots = list(map(_state, totals))
            graph = Graph([Phase(writes={slot: ew.add(slot, x) for slot, x in zip(slots, received, strict=True)})])
            self._accumulators[specs] = Program(graph, [], received, self.devices[0], self._arena), slots
        program, slots = self._accumulators[specs]
        with program.bound(dict(zip(slots, totals, strict=True))):
            program.run()
