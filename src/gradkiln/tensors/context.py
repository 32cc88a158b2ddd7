"""The trace that tensor operations record their nodes in.

Inside `gk.compile` or a `Trainer`, one trace records the whole function. Outside, each operation makes a trace of its
own, which the interpreter evaluates at once.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np

from gradkiln import _limits
from gradkiln._dtypes import Array, DType, Shape, float32, int64
from gradkiln._errors import UsageError
from gradkiln.graph.graph import Check, Input, input_node
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node
from gradkiln.graph.recurrence import step_operator
from gradkiln.ops import random
from gradkiln.ops.batch_split import splitting
from gradkiln.ops.constants import given_constant
from gradkiln.ops.scan import at_step
from gradkiln.runtime.device import Device
from gradkiln.runtime.storage import Storage, require_room
from gradkiln.tensors.generator import generator

_active: ContextVar[Trace | None] = ContextVar("trace", default=None)
gradients_enabled: ContextVar[bool] = ContextVar("gradients_enabled", default=True)


class Trace:
    """The inputs, state writes and checks of a computation. Its other nodes are reached through its tensors."""

    def __init__(self, *, eager: bool = False, float_type: DType = float32, device: Device | None = None) -> None:
        self.eager, self.float_type, self.device = eager, float_type, device
        # The input node of each storage that is used, and the latest value of each that is written.
        self.states: dict[Storage, Node] = {}
        self.writes: dict[Storage, Node] = {}
        # `jit.aliasing` checks that no NumPy array that became a constant (`host_arrays`) overlaps `written` storage.
        self.written: set[Storage] = set()
        self.host_arrays: list[Array] = []
        # A feed is an input, such as the learning rate, whose value a function fetches again before each call.
        self.feeds: dict[Node, Callable[[], Array | float]] = {}
        self.checks: list[Check] = []
        self.draws = self.operations = 0
        self.generator = generator
        # Each of these functions is given its node's gradient, and returns the gradient to use in its place.
        self.gradient_hooks: dict[Node, Callable[[Node], Node]] = {}
        # The nesting depth of module calls.
        self.depth = 0
        # The number of this shard of a split batch, and the random keys that differ from those of other shards.
        self.shard = 0
        self.shard_keys: list[Node] = []
        self.layer_names: dict[int, str] = {}
        # The input for each parameter's gradient. Storage is bound to it only during a run.
        self.gradient_slots: dict[Any, Node] = {}
        # This guards an object, such as a module that is called, so that a change to it causes another trace.
        self.guard: Callable[[object], None] = lambda value: None
        # The `sys.setprofile` hook through which `jit.guards.observer` sees what the user's code reads.
        self.hook: Callable[..., None] | None = None
        # The function's `jit.guards.observer.Observer`, if it has one.
        self.observer: Any = None
        # If set, this is called in place of each layer, with the layer's name, function and arguments.
        self.around_layer: Callable[..., Any] | None = None
        # These are called in place of `jit.layers.replaceable` functions, with the original and then its arguments.
        self.replacements: Mapping[Callable[..., Any], Callable[..., Any]] = {}
        # These are called when the traced function has returned or raised.
        self.at_end: list[Callable[[], None]] = []
        # The step nodes of the scans whose cells are being traced, outermost first.
        self.loops: list[Node] = []

    def initial(self, storage: Storage) -> Node:
        """Return the node for the storage's value at the start of a run."""
        if storage not in self.states:
            self.states[storage] = input_node(storage.shape, storage.dtype, Input(storage.role), storage.order)
        return self.states[storage]

    def gradient_slot(self, parameter: Any, like: Storage) -> Node:
        self.gradient_slots[parameter] = input_node(like.shape, like.dtype, Input("gradient"), like.order)
        return self.gradient_slots[parameter]

    def read(self, storage: Storage) -> Node:
        return self.writes.get(storage) or self.initial(storage)

    def write(self, storage: Storage, value: Node) -> None:
        self.refuse_inside_cell("A buffer or parameter, such as batch norm's running mean, cannot be changed")
        self.initial(storage)
        self.writes[storage] = value
        self.written.add(storage)

    @contextmanager
    def inside(self, loops: list[Node]) -> Iterator[None]:
        outer, self.loops = self.loops, loops
        try:
            yield
        finally:
            self.loops = outer

    def refuse_inside_cell(self, what: str) -> None:
        if self.loops:
            raise UsageError(f"{what} inside the cell of a scan, which is traced only once. Carry it as a state.")

    def feed(self, fetch: Callable[[], Array | float], dtype: DType, shape: tuple[int, ...] = ()) -> Node:
        node = input_node(shape, dtype)
        self.feeds[node] = fetch
        return node

    def array(self, array: Array, dtype: DType) -> Node:
        if self.eager:
            return self.feed(lambda: array, dtype, array.shape)
        self.host_arrays.append(array)
        return given_constant(array.astype(dtype))

    def _site_key(self, per_shard: bool = True) -> Node:
        self.draws += 1
        # The low 32 bits number the draw, and the high bits give each shard different random numbers.
        key = self.feed(partial(self.generator.key, self.draws + (self.shard << 32 if per_shard else 0)), int64)
        if per_shard:
            self.shard_keys.append(key)
        return key

    def random_key(self) -> Node:
        """Return a key that differs for each run, each draw in the trace and each step of the enclosing loops."""
        key = self._site_key()
        for step in self.loops:
            key = random.key_of_step(key, step)
        return key

    def uniform(self, shape: Shape, dtype: DType) -> Node:
        """Return uniform random numbers. In a loop they are a slice of one draw, which the compiler can hoist."""
        # A draw without a batch axis, such as noise on a weight, must be the same in every shard.
        how = splitting.get()
        key = self._site_key(per_shard=how is not None and how.spans(shape, range(len(shape))))
        draws = random.uniform(key, (*(step_operator(step).count for step in self.loops), *shape), dtype)
        for step in self.loops:
            draws = at_step(draws, step)
        return draws

    def evaluate(self, nodes: Sequence[Node]) -> list[Array]:
        """End an eager trace: run its checks, apply its writes, and return the values of the nodes."""
        for node in nodes:
            _limits.require_possible(node.shape)
            require_room(node.shape, node.dtype)
        inputs = {node: storage.array for storage, node in self.states.items()}
        fetches = self.feeds.values()
        fed, ticket = generator.begin_call(lambda: [np.asarray(fetch()) for fetch in fetches], self.draws > 0)
        inputs.update(zip(self.feeds, fed, strict=True))
        try:
            for check in self.checks:
                failed, culprit = evaluate([check.failed, check.culprit], inputs)
                if failed:
                    raise check.make_error(int(culprit))
            arrays = evaluate([*nodes, *self.writes.values()], inputs)
        except BaseException:
            generator.undo_call(ticket)
            raise
        for storage, array in zip(self.writes, arrays[len(nodes) :], strict=True):
            storage.write(array)
        return arrays[: len(nodes)]


def active() -> Trace:
    trace = _active.get()
    assert trace is not None
    return trace


def compiling() -> Trace | None:
    """Return the trace of the function that is being compiled, if there is one."""
    trace = _active.get()
    return None if trace is None or trace.eager else trace


def refuse_inside_trace(what: str) -> None:
    if compiling():
        raise UsageError(f"{what} cannot be used inside a compiled function, which runs in Python only once.")


@contextmanager
def recording(trace: Trace | None = None) -> Iterator[Trace]:
    """Make `trace` the active one. The default is the trace of the function being compiled, or else a new eager one.

    The default is for work that calls none of the user's code. It removes the observer's hook, which would triple the
    time of that work. Passing the trace explicitly installs the hook again.
    """
    is_explicit, trace = trace is not None, trace or compiling() or Trace(eager=True)
    before, during = (None, trace.hook) if is_explicit else (trace.hook, None)
    trace.operations += 1
    # The traced call itself counts as one operation. This raises only once, so that cleanup can still record.
    if trace.operations == _limits.MAX_OPERATIONS + 2:
        raise _limits.too_many_operations()
    token, switches_hook = _active.set(trace), trace.hook is not None and sys.getprofile() is before
    if switches_hook:
        sys.setprofile(during)
    try:
        yield trace
    finally:
        if switches_hook:
            if sys.getprofile() is not during:  # A profiler has replaced the hook, or Python dropped it on an error.
                trace.hook = None
            sys.setprofile(before)
        _active.reset(token)


@contextmanager
def gradient_mode(enabled: bool) -> Iterator[None]:
    token = gradients_enabled.set(enabled)
    try:
        yield
    finally:
        gradients_enabled.reset(token)
