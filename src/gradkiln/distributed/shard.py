"""Builds the graph of one shard, in which each reduction over the batch is followed by an all-reduce."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gradkiln._dtypes import Array, Shape, arithmetic_type, boolean, int64, is_float
from gradkiln.distributed.all_reduce import AllReducer, AllReduceSpec
from gradkiln.distributed.shard_scope import ShardScope
from gradkiln.graph.graph import Input, input_node
from gradkiln.graph.node import Node, Origin, ancestors, attributed_to
from gradkiln.ops import elementwise as ew
from gradkiln.ops.batch_split import cannot_split, split_as
from gradkiln.ops.constants import constant, fill, iota
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import Identity, detach, expand, overwrite
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.context import Trace


class Slot(NamedTuple):
    """A buffer whose shape has run-time sizes, so that each run binds it. `device` is None for a receive buffer."""

    name: tuple[str, int]
    device: int | None


@dataclass(frozen=True, eq=False)
class AllReduce(Identity):
    """Returns its first input, a receive buffer. Its second input is this shard's part, which gets the gradient."""

    shard: Shard
    spec: AllReduceSpec

    __eq__, __hash__ = object.__eq__, object.__hash__

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [None, self.shard.gradient_of_part(node, dy)]


class Shard:
    """The `Splitting` of a shard's trace. `inputs` gives the batch axis of each split argument.

    Without a `scope` the batch is whole, and `copies` ranks compute it alike.
    """

    def __init__(
        self,
        trace: Trace,
        scope: ShardScope | None,
        inputs: Mapping[Node, int],
        reducer: AllReducer,
        copies: int,
        *,
        is_first: bool,
    ) -> None:
        self.trace, self.scope, self.inputs, self._reducer = trace, scope, inputs, reducer
        self._count, self._is_first, self._all_reduces = scope.count if scope else copies, is_first, 0
        # The integers that count this shard's rows.
        self.integers: set[Node] = set()
        self.slots: dict[Node, Slot] = {}
        self.above_one: list[tuple[int, str]] = []
        # Once the loss is being differentiated, this holds the all-reduces that a later all-reduce depends on.
        self._inner: set[Node] | None = None

    def number(self, value: float) -> float:
        return self.scope.in_global_batch(value) if self.scope else value

    def integer(self, value: int, node: Node) -> None:
        if self.scope and self.scope.traced.has_batch(value):
            self.integers.add(node)

    def array(self, array: Array) -> Node | None:
        # NumPy takes the batch's size as a plain number, as in `np.arange(len(x))`, so the array lacks the symbol.
        traced = self.scope and self.scope.traced
        if not (traced and traced.batch and traced.is_batch_revealed):
            return None
        rows = traced.symbols[traced.batch]
        if rows.value == 1 or rows.value not in array.shape:
            return None
        axis = array.shape.index(rows.value)
        first, steps = array.take([0], axis), np.diff(array, axis=axis)
        shape = (*array.shape[:axis], rows, *array.shape[axis + 1 :])
        if (array == first).all():
            return expand(constant(first), shape)
        if array.dtype.kind != "i" or (steps != steps.flat[0]).any():
            return None
        return ew.cast(ew.add(ew.mul(iota(shape, axis), int(steps.flat[0])), constant(first)), array.dtype)

    def require_above_one(self, size: int, message: str) -> None:
        self.above_one.append((size, message))

    def spans(self, shape: Shape, axes: Sequence[int]) -> bool:
        # A gradient that sums over the batch takes only this shard's rows, since it is all-reduced at the end.
        batch_axes = self.scope.batch_axes(shape) if self.scope and self._inner is None else []
        if len(batch_axes) > 1:
            raise cannot_split(f"a tensor of shape {shape} pairs each sample with the others")
        return any(axis in axes for axis in batch_axes)

    def buffer(self, spec: AllReduceSpec, device: int | None = None) -> Node:
        """Return the input for the send buffer of the device with this number, or the receive buffer for None."""
        if not is_dynamic(*spec.shape):
            return self.trace.initial(self._reducer.buffer(spec, device))
        node = input_node(spec.shape, spec.dtype, Input("tensor"))
        self.slots[node] = Slot(spec.name, device)
        return node

    @split_as(None)
    def all_reduce(self, kind: str, x: Node, axes: Sequence[int]) -> Node:
        if kind == "prod":
            raise cannot_split("a product runs along the batch")
        if self.trace.loops:
            raise cannot_split("the cell of a scan reduces over the batch (do that outside, on the cell's outputs)")
        if kind == "sum":
            return self.all_reduce_part("sum", reduce("sum", x, axes))
        extreme = self.all_reduce_part(kind, detach(reduce("max" if kind == "max" else "min", x, axes)))
        if not is_float(x.dtype):
            return extreme
        # Equal extremes share the gradient, whichever shards they are in.
        ties = ew.equal(x, extreme)
        found, count = (
            self.all_reduce_part("sum", reduce("sum", v, axes)) for v in (ew.where(ties, x, 0), ew.cast(ties, x.dtype))
        )
        return overwrite(ew.div(found, count), extreme)

    def all_reduce_part(
        self, kind: str, part: Node, like: Storage | None = None, name: tuple[str, int] | None = None
    ) -> Node:
        """Combine `part` with that of every other shard. With `like`, the result has that layout and stays widened."""
        self._all_reduces += 1
        wide = arithmetic_type(part.dtype) if is_float(part.dtype) else int64
        spec = AllReduceSpec(name or ("value", self._all_reduces), kind, part.shape, wide, like.order if like else None)
        # The buffer is filled in a later phase. Marking it as backward keeps its readers from moving to an earlier one.
        with attributed_to(Origin("", backward=True)):
            received = self.buffer(spec)
        result = Node(AllReduce(self, spec), [received, ew.cast(part, wide)], part.shape, wide)
        return result if like else ew.cast(result, part.dtype)

    def local_nodes(self, roots: Iterable[Node]) -> set[Node]:
        """Return the nodes, among the roots and their ancestors, whose values differ from shard to shard."""
        local = {*self.inputs, *self.integers, *self.trace.shard_keys} if self.scope else set()
        for node in ancestors(roots):
            if not isinstance(node.op, AllReduce) and any(operand in local for operand in node.inputs):
                local.add(node)
        return local

    def all_reduce_state(self, storage: Storage, value: Node, is_local: bool) -> Node:
        """Return the value to write: the shards' size-weighted mean if `is_local`, and otherwise the first's value."""
        if is_local and not is_float(value.dtype):
            raise cannot_split("an integer buffer takes values from single samples")
        if is_local and self.scope:
            value = ew.mul(ew.widened(value), self.scope.rows / self.scope.total)
        elif not self._is_first:
            # These zeros still depend on the value, so that every shard has the same all-reduces in the same rounds.
            value = ew.where(fill(False, value.shape, boolean), value, fill(0, value.shape, value.dtype))
        return self.all_reduce_part("sum", value, storage)

    def seed_gradient(self, loss: Node) -> float:
        """Return this shard's gradient of the loss. Every shard has the whole loss, and their gradients are summed."""
        parts = [node.inputs[1] for node in ancestors([loss]) if isinstance(node.op, AllReduce)]
        self._inner = {node for node in ancestors(parts) if isinstance(node.op, AllReduce)}
        return 1 / self._count

    def gradient_of_part(self, all_reduce: Node, dy: Node) -> Node:
        if self._inner is None:  # The caller is gk.autograd.grad, which wants the whole gradient of this shard's rows.
            if dy in self.local_nodes([dy]):
                raise cannot_split("gk.autograd.grad passes through a sum over the batch that samples then use")
            return dy
        # A part's gradient is the sum of every shard's `dy`. Those are equal unless a later part uses the result.
        return self.all_reduce_part("sum", dy) if all_reduce in self._inner else ew.mul(dy, self._count)
