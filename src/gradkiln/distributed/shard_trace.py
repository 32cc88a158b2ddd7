"""Traces a function as one shard's program, and says how that fits together with the programs of the other shards."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from gradkiln._errors import SplitError
from gradkiln.distributed.all_reduce import AllReducer, AllReduceSpec
from gradkiln.distributed.batch_axes import holds_for_any_rows
from gradkiln.distributed.phases import Rounds, cut_into_phases, spec_of
from gradkiln.distributed.refusals import pin_batch, require_splittable
from gradkiln.distributed.shard import Shard, Slot
from gradkiln.distributed.shard_scope import ShardScope
from gradkiln.graph.graph import Phase
from gradkiln.graph.node import Node
from gradkiln.jit import pytree
from gradkiln.jit.lower import Extension
from gradkiln.jit.trace import trace_call
from gradkiln.jit.training_step import Objective
from gradkiln.ops.batch_split import split_as
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import Trace, active
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor


@dataclass(frozen=True)
class ShardKey:
    """What a shard's program is specialized on, besides its arguments and sizes."""

    # The batch axis of each leaf of the arguments, or None for one that is not split.
    axes: tuple[int | None, ...]
    # The position of the device among those of all ranks, and whether no shard with samples comes before this one.
    number: int
    is_first: bool
    # Profiling can time only one phase, so it merges them all. The values that such a program computes are meaningless.
    merges_phases: bool
    trained: tuple[int, ...] | None


@dataclass
class ShardLayout:
    """Says how the phases and results of a shard's program fit together with those of the other shards."""

    # This is None if the program takes the whole batch.
    scope: ShardScope | None
    rounds: Rounds
    # The leaf number of each argument that the program is fed.
    inputs: list[int]
    # The batch axis of each tensor in the result, by leaf number. It is None if the tensor is equal in all shards.
    axes: dict[int, int | None]
    states: tuple[tuple[AllReduceSpec, Storage], ...]
    gradients: dict[Parameter, AllReduceSpec]
    slots: dict[Node, Slot]
    # Each size that must be above 1 in every shard, with the message for when it is not.
    above_one: list[tuple[int, str]]


@dataclass
class ShardTracer:
    """One attempt at a trace: `call` stands in for `function`, and `extend` adds the all-reduces and the gradients.

    Without a `scope` the batch stays whole, and `copies` ranks compute it alike. If `has_idle_peers`, the other ranks
    have no samples and need this one's results.
    """

    function: Callable[..., Any]
    objective: Objective | None
    key: ShardKey
    device: int
    reducer: AllReducer
    scope: ShardScope | None
    copies: int
    has_idle_peers: bool

    def call(self, /, *args: Any, **kwargs: Any) -> Any:
        trace, (structure, leaves) = active(), pytree.flatten((args, kwargs))
        trace.shard = self.key.number
        inputs = {x._as_node(trace): axis for x, axis in zip(leaves, self.key.axes, strict=True) if axis is not None}
        self._shard = Shard(trace, self.scope, inputs, self.reducer, self.copies, is_first=self.key.is_first)
        self._traced = traced = trace_call(trace, self._call_split, structure, leaves)
        results = [self.scope.in_global_batch(leaf) for leaf in traced.leaves] if self.scope else list(traced.leaves)
        for number, node in traced.outputs.items():
            results[number] = Tensor._from_node(trace, node)
        return pytree.unflatten(traced.structure, iter(results))

    def _call_split(self, /, *args: Any, **kwargs: Any) -> Any:
        with split_as(self._shard if self.scope else None):
            return self.function(*args, **kwargs)

    def extend(self, trace: Trace, result: Any) -> Extension:
        """Return all phases of the program, the first included, and its layout."""
        shard, scope, outputs = self._shard, self.scope, dict(self._traced.outputs)
        written, trace.writes = trace.writes, {}
        if scope:
            require_splittable(shard, outputs, list(written.values()))
        elif self.has_idle_peers:
            outputs = {number: _broadcast(shard, node) for number, node in outputs.items()}
        local = shard.local_nodes(written.values())
        states = {storage: shard.all_reduce_state(storage, value, value in local) for storage, value in written.items()}
        with split_as(shard if scope else None):
            found = self.objective.gradients(trace, self._traced.result, shard.seed_gradient) if self.objective else {}
        gradients = {
            parameter: shard.all_reduce_part("sum", gradient, parameter._storage, ("gradient", number))
            for number, (parameter, gradient) in enumerate(found.items())
        }
        phases, rounds = cut_into_phases(shard, self.device, outputs.values(), states.values(), gradients.values())
        roots = [*(node for phase in phases for node in phase.roots), *(check.failed for check in trace.checks)]
        if scope and not holds_for_any_rows(roots, scope.traced):
            pin_batch(scope.traced)
        layout = ShardLayout(
            scope,
            rounds,
            list(self._traced.inputs),
            {n: next(iter(scope.batch_axes(node.shape)), None) if scope else None for n, node in outputs.items()},
            tuple((spec_of(node), storage) for storage, node in states.items()),
            {parameter: spec_of(node) for parameter, node in gradients.items()},
            shard.slots,
            shard.above_one,
        )
        changing = [*written, *(parameter._storage for parameter in found)]
        return Extension([_merged(phases)] if self.key.merges_phases else phases, changing, layout)


def _broadcast(shard: Shard, result: Node) -> Node:
    if result.shape:
        raise SplitError(
            f"a result of shape {result.shape} may have a batch axis, but the function needs the batch's size as a "
            "constant, which hides that axis. Give samples to more than one rank, or return only scalars."
        )
    return shard.all_reduce_part("sum", result)


def _merged(phases: Sequence[Phase]) -> Phase:
    writes = {state: value for phase in phases for state, value in phase.writes.items()}
    return Phase([node for phase in phases for node in phase.outputs], writes)
