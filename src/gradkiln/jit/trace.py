"""Runs a Python function on placeholders, so that its tensor operations are recorded in a trace.

Compiled functions, trainers, data-parallel shards, executors and ONNX export all trace through `trace_call`.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gradkiln._dtypes import DType, Shape
from gradkiln._errors import DTypeError, Error
from gradkiln.graph.graph import input_node
from gradkiln.graph.node import Node, Order
from gradkiln.jit import pytree
from gradkiln.jit.guards import stand_ins
from gradkiln.jit.guards.conditions import Guards
from gradkiln.jit.guards.holders import Holder, holders_in
from gradkiln.jit.guards.observer import Observer
from gradkiln.jit.guards.stored_sizes import replace_stored_sizes
from gradkiln.jit.lower import Extension
from gradkiln.ops.elementwise import cast
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.symbolic import Symbolic
from gradkiln.tensors.context import Trace, gradient_mode, recording
from gradkiln.tensors.host import is_array
from gradkiln.tensors.tensor import Tensor, as_tensor

_NO_ARGUMENTS = pytree.flatten_into(((), {}), [])


@dataclass
class TracedCall:
    """What a traced function took and returned. The dicts are keyed by position among the flattened leaves."""

    inputs: dict[int, Node]
    result: Any
    structure: Hashable
    leaves: list[Any]
    outputs: dict[int, Node]
    # The final value of each argument that the function changed in place.
    mutated: dict[int, Node]
    # The state that the function itself wrote. Writes by its extension are not included.
    written: list[Storage] = field(default_factory=list)
    extension: Extension = field(default_factory=Extension)
    guards: Guards = field(default_factory=Guards)
    # With run-time sizes, these are the places that the function could have assigned to, and what they held before.
    holders: list[Holder] = field(default_factory=list)


def placeholder(trace: Trace, shape: Shape, dtype: DType, order: Order | None = None) -> Tensor:
    """Return a tensor that stands for an input of the trace."""
    return Tensor._from_node(trace, input_node(shape, dtype, order=order))


def weak_scalar(trace: Trace, node: Node) -> Tensor:
    """Return a tensor that stands for a Python float, and so takes the type of the other operand."""
    tensor = Tensor._from_node(trace, node)
    tensor._weak_type = True
    return tensor


def trace_call(
    trace: Trace,
    function: Callable[..., Any],
    structure: Hashable = _NO_ARGUMENTS,
    leaves: Sequence[Any] = (),
    observer: Observer | None = None,
    undo: bool = False,
    extend: Callable[[Trace, Any], Extension] | None = None,
    scope: SizeScope | None = None,
) -> TracedCall:
    """Record one call of `function`. `structure` and `leaves` are its flattened `(args, kwargs)`.

    `observer` collects the guards. With `undo`, it also restores the module attributes that the function sets.
    `extend` receives the function's result and records more, such as gradients and the optimizer's update.
    If the placeholders have run-time sizes, `scope` has their symbols. A trace that fails may then be repeated, so it
    restores everything that the observer has seen it change.
    """
    observing = observer.observing(trace) if observer else nullcontext()
    try:
        with observing, tracing_sizes(scope) if scope else nullcontext(), recording(trace), gradient_mode(True):
            traced = _call(trace, function, structure, leaves)
            traced.written = list(trace.written)
            if extend:
                # `recording()` suspends the observer. The only user code here is a custom backward, which resumes it.
                with recording():
                    traced.extension = extend(trace, traced.result)
    except BaseException:
        if observer and scope and scope.symbols:
            observer.restore()
        elif observer and undo:
            with suppress(Error):
                observer.finish(undo=True)
        raise
    if observer and scope and scope.symbols:
        traced.holders = list(holders_in(observer.builder.objects))
    if observer:
        traced.guards = observer.finish(undo=undo)
    if scope and traced.holders:
        # If the guards watch a place where a size went, a call with another size must run the assignment again.
        is_watched = traced.guards.stale() is not None
        for size in replace_stored_sizes(traced.holders):
            if is_watched and size.scope is scope:
                scope.record(size, "==", size.value)
    return traced


@contextmanager
def tracing_sizes(scope: SizeScope) -> Iterator[None]:
    """Let Python compute with the scope's sizes inside the `with` block, and record its guards."""
    with stand_ins.installed(), scope.tracing():
        yield


def _call(trace: Trace, function: Callable[..., Any], structure: Hashable, leaves: Sequence[Any]) -> TracedCall:
    inputs = {n: x._as_node(trace) for n, x in enumerate(leaves) if isinstance(x, Tensor) and x._trace is trace}
    try:
        args, kwargs = pytree.unflatten(structure, iter(leaves))
        result = function(*args, **kwargs)
        result_structure, results = pytree.flatten(result)
        # A size that was kept from an earlier trace means nothing in this one's symbols.
        results = [x.value if isinstance(x, Symbolic) and x.scope.has_ended else x for x in results]
        # Outputs are read before `at_end` writes reassigned buffers, since the function may return an old buffer.
        outputs = {number: _output(trace, leaf) for number, leaf in enumerate(results) if not _is_constant(leaf)}
        mutated = {n: leaves[n]._as_node(trace) for n, node in inputs.items() if leaves[n]._node is not node}
        return TracedCall(inputs, result, result_structure, results, outputs, mutated)
    finally:
        callbacks, trace.at_end = trace.at_end, []
        for callback in callbacks:
            callback()


def _is_constant(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, int | float | str | np.generic | pytree.Static)


def _output(trace: Trace, leaf: Any) -> Node:
    if not is_array(leaf):
        raise DTypeError(
            f"a compiled function can return tensors, numbers, strings and None, in tuples, lists and dicts, "
            f"but this one returns a {type(leaf).__name__}."
        )
    tensor = as_tensor(leaf)
    return cast(tensor._as_node(trace), trace.float_type) if tensor._weak_type else tensor._as_node(trace)
