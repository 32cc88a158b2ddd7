"""Traces and compiles a function for the shards that one device runs."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from gradkiln._dtypes import Shape
from gradkiln.distributed.all_reduce import AllReducer, AllReduceSpec
from gradkiln.distributed.global_trace import GlobalTrace, call_split
from gradkiln.distributed.phases import Rounds, cut_into_phases, spec_of
from gradkiln.distributed.shard import Shard
from gradkiln.graph.node import Node
from gradkiln.jit import pytree
from gradkiln.jit.cache import TraceCache
from gradkiln.jit.lower import Extension
from gradkiln.jit.trace import trace_call
from gradkiln.jit.training_step import Objective
from gradkiln.ops.batch_split import cannot_split
from gradkiln.ops.views import reshape
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import Trace, active
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor


@dataclass
class ShardLayout:
    """Says how the phases and results of a shard's program fit together with those of the other shards."""

    rounds: Rounds
    # The batch axis of each tensor in the result, by leaf number. It is None if the tensor is equal in all shards.
    axes: dict[int, int | None]
    # The Python and NumPy scalars in the result, with the values that they have for the global batch.
    numbers: dict[int, Any]
    states: tuple[tuple[AllReduceSpec, Storage], ...]
    gradients: dict[Parameter, AllReduceSpec]

    @cached_property
    def digest(self) -> int:
        """Return a checksum of the rounds, which ranks compare."""
        return zlib.crc32(repr(self.rounds).encode())


class ShardCache(TraceCache):
    """Caches a function's programs for the shards of device `number`. An `objective` adds the backward pass.

    The key of a call starts with the shard's spec, the batch axis of each argument, and whether the phases are merged.
    Profiling can time only one phase, so it merges them all. The values that such a program computes are meaningless.
    """

    def __init__(self, number: int, reducer: AllReducer, objective: Objective | None, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._number, self._reducer, self._objective = number, reducer, objective

    def _to_trace(self, request: Any, shapes: Any) -> tuple[Callable[..., Any], Callable[[Trace, Any], Extension]]:
        extensions: list[Extension] = []  # `_trace_shard` appends the extension, which `extend` then returns.
        return partial(self._trace_shard, request.signature[2], extensions), lambda trace, result: extensions.pop()

    def _trace_shard(self, key: Any, extensions: list[Extension], /, *args: Any, **kwargs: Any) -> Any:
        spec, batch_axes, merged, _ = key
        trace, whole = active(), None
        trace.shard = spec.number
        structure, leaves = pytree.flatten((args, kwargs))
        if any(axis is not None for axis in batch_axes):
            # The batch is found where the two traces differ, so they must not have the same size.
            rows = spec.total + (spec.rows == spec.total)
            whole = GlobalTrace(self._function, structure, leaves, batch_axes, rows, trace)
        inputs = [leaf._as_node(trace) for leaf, axis in zip(leaves, batch_axes, strict=True) if axis is not None]
        shard = Shard(trace, spec, whole, inputs, self._reducer)
        traced = trace_call(trace, partial(call_split, shard if whole else None, self._function), structure, leaves)

        if whole and whole.structure != traced.structure:
            raise cannot_split("the nesting of the result depends on the size of the batch")
        outputs, results = traced.outputs, traced.leaves
        written, trace.writes = trace.writes, {}
        local, axes = shard.local_nodes([*outputs.values(), *written.values()]), {}
        for number, node in outputs.items():
            shape = whole.results[number] if whole else node.shape
            outputs[number], axes[number] = _with_batch_axis(node, shape, whole.rows if whole else 0)
            if axes[number] is None and node in local:
                raise cannot_split(f"result {number}, of shape {shape}, has no batch axis but differs between shards")
        if whole and whole.mixing:
            raise cannot_split(whole.mixing)
        if whole and whole.uses_sample_indices([*outputs.values(), *written.values()]):
            raise cannot_split(
                "the function numbers its samples, as with arange(len(x)), and each shard would count from zero "
                "(pass the numbers as an argument)"
            )
        states = {storage: shard.all_reduce_state(storage, value, value in local) for storage, value in written.items()}
        if shard.uses_local_size:
            raise cannot_split("the size of the batch is used in integer arithmetic with a tensor (use a float)")
        trained = self._objective.gradients(trace, traced.result, shard.seed_gradient) if self._objective else {}
        gradients = {
            parameter: shard.all_reduce_part("sum", gradient, parameter._storage, ("gradient", number))
            for number, (parameter, gradient) in enumerate(trained.items())
        }
        phases, rounds = cut_into_phases(shard, self._number, outputs.values(), states.values(), gradients.values())

        exact = whole.results if whole and whole.rows == spec.total else results
        layout = ShardLayout(
            rounds,
            axes,
            {number: exact[number] for number, leaf in enumerate(results) if isinstance(leaf, int | float | np.number)},
            tuple((spec_of(node), storage) for storage, node in states.items()),
            {parameter: spec_of(node) for parameter, node in gradients.items()},
        )
        changing = [*written, *(parameter._storage for parameter in trained)]
        extensions.append(Extension([] if merged else phases[1:], changing, layout))
        # The cache builds the first phase from the trace's writes and from the tensors that are returned here.
        sent = {node: value for phase in phases[: None if merged else 1] for node, value in phase.writes.items()}
        trace.writes = {storage: sent[node] for storage, node in trace.states.items() if node in sent}
        for number, node in outputs.items():
            results[number] = Tensor._from_node(trace, node) if merged or not rounds.result_phase else None
        return pytree.unflatten(traced.structure, iter(results))


def _with_batch_axis(node: Node, whole: Shape, rows: int) -> tuple[Node, int | None]:
    """Return a shard's result and its batch axis, given the shape that it has for a global batch of `rows`."""
    if len(whole) == len(node.shape) + 1 and rows in whole and math.prod(whole) == rows * node.size:
        axis = whole.index(rows)  # squeeze() has removed this axis from a single sample.
        return reshape(node, (*whole[:axis], 1, *whole[axis + 1 :])), axis
    differing = [axis for axis, (size, other) in enumerate(zip(node.shape, whole, strict=False)) if size != other]
    if len(differing) > 1 or len(whole) != len(node.shape):
        raise cannot_split(f"a result of shape {whole} has the batch along more than one axis")
    return node, differing[0] if differing else None
