"""Caches a function's programs for the shards that one device runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, cast

from gradkiln._errors import ShapeError, SplitError
from gradkiln.distributed.all_reduce import AllReducer
from gradkiln.distributed.shard_scope import ShardScope, ShardSizes
from gradkiln.distributed.shard_trace import ShardKey, ShardLayout, ShardTracer
from gradkiln.distributed.sharding import Batch
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node
from gradkiln.jit.cache import Request, TraceCache, warn
from gradkiln.jit.function import ProgramCall, Specialization
from gradkiln.jit.lower import Extension, lower
from gradkiln.jit.reachable import Reachable
from gradkiln.jit.trace import TracedCall
from gradkiln.jit.training_step import Objective
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.dims import is_dynamic, typical
from gradkiln.sizes.scope import Retrace, SizeScope
from gradkiln.sizes.shapes import SymbolicShapes
from gradkiln.sizes.size import substituted
from gradkiln.sizes.symbolic import text_of, traced_value
from gradkiln.tensors.context import Trace


class ShardCache(TraceCache):
    """The programs of this process's device number `device`. An `objective` adds the backward pass.

    The cache is given arguments of the global batch's size, so its guards and its shape history are one device's. If
    a trace loses the batch's symbol, its program takes the whole batch.
    """

    def __init__(
        self, device: int, reducer: AllReducer, objective: Objective | None, has_ranks: bool, *arguments: Any
    ) -> None:
        super().__init__(*arguments)
        self._device, self._reducer, self._objective, self._has_ranks = device, reducer, objective, has_ranks
        # These describe the call that is being prepared. Callers hold the strategy's lock.
        self._sizes, self._shards = ShardSizes(0, 0, 1), 1

    def prepare_shard(
        self, method: str, batch: Batch, key: ShardKey, start: int, sizes: ShardSizes, shards: int
    ) -> ProgramCall:
        """Return the call on the rows of `batch` from `start` on. `shards` counts the devices of all ranks."""
        if sizes != self._sizes:
            self._latest = None
        self._sizes, self._shards = sizes, shards
        call = self.prepare(method, *batch.arguments_of(sizes.total), key)
        layout: ShardLayout = call.specialization.layout
        if layout.scope is None:
            return call
        pairs = zip(layout.inputs, call.data, strict=True)
        data = [value if key.axes[leaf] is None else batch.rows_of(leaf, start, sizes.rows) for leaf, value in pairs]
        symbols = layout.scope.values(call.symbols, sizes)
        _require_above_one(layout, symbols)
        return ProgramCall(call.specialization, call.leaves, data, symbols)

    def _is_valid(self, found: Specialization) -> bool:
        scope: ShardScope | None = found.layout.scope
        fits = scope.fixed_sizes in (None, self._sizes) if scope else self._may_stay_whole()
        return fits and super()._is_valid(found)

    def _may_stay_whole(self) -> bool:
        """Tell whether one program can take the global batch, which it cannot if that lies on several ranks."""
        return not self._has_ranks or self._sizes.count == 1 or not self._sizes.total

    def _wants_split(self, request: Request) -> bool:
        """A single shard needs no split, unless its program is to serve larger batches too."""
        return bool(self._sizes.total) and (self._sizes.count > 1 or self._has_ranks or _batch_varies(request))

    def _shapes_to_try(self, request: Request) -> list[SymbolicShapes]:
        usual, axes = super()._shapes_to_try(request), _batch_axes(request)
        if not self._wants_split(request):
            return usual
        return [*(_with_batch_symbol(shapes, axes) for shapes in usual), usual[-1]]

    def _attempt(
        self, request: Request, roots: list[Any], reachable: Reachable, shapes: SymbolicShapes
    ) -> Specialization:
        try:
            found = super()._attempt(request, roots, reachable, shapes)
        except Retrace as retrace:
            if not isinstance(retrace.scope, ShardScope):
                raise
            # A kernel needs one of the program's sizes as a constant. The batch can become one and still be split.
            names = retrace.replacements.keys() & shapes.scope.symbols.keys() - {shapes.scope.batch}
            if names:
                raise Retrace(shapes.scope, {name: retrace.replacements[name] for name in names}) from None
            return self._attempt(request._replace(pattern=None), roots, reachable, shapes)
        if found.layout.scope is None and self._sizes.total and self._sizes.count > 1:
            warn(f"{self._why_whole(shapes)}\nIt runs on the first device alone.")
        return found

    def _why_whole(self, shapes: SymbolicShapes) -> str:
        place = f" ({shapes.pinned_at[-1]})" if shapes.pinned_at and shapes.pinned_at[-1] else ""
        return (
            f"the batch cannot be split, since {self._name} ties it to a constant size{place}, as a loop over the "
            "samples or a shape from int(len(x)) does. Use len(x) or x.shape directly, and operate on all samples."
        )

    def _to_trace(
        self, request: Request, shapes: SymbolicShapes
    ) -> tuple[Callable[..., Any], Callable[[Trace, Any], Extension]]:
        key, sizes, scope = cast(ShardKey, request.signature[2]), self._sizes, None
        if self._wants_split(request) and (batch := _batch_symbol(shapes, _batch_axes(request))):
            shapes.scope.batch = batch
            scope = ShardScope(shapes.scope, sizes, self._shards, batch_varies=_batch_varies(request))
        copies, has_idle_peers = (1, self._has_ranks) if sizes.total else (sizes.count, False)
        tracer = ShardTracer(
            self._function, self._objective, key, self._device, self._reducer, scope, copies, has_idle_peers
        )

        def extend(trace: Trace, result: Any) -> Extension:
            if scope is None and not self._may_stay_whole():  # An error of the function itself has come first.
                raise SplitError(self._why_whole(shapes))
            return tracer.extend(trace, result)

        return tracer.call, extend

    def _lower(
        self, trace: Trace, traced: TracedCall, scope: SizeScope | None
    ) -> tuple[Graph, list[Node], dict[Node, Storage]]:
        layout: ShardLayout = traced.extension.layout
        graph, states = lower(trace, [], traced.extension, scope)
        graph, inputs = replace(graph, phases=graph.phases[1:]), [*traced.inputs.values(), *trace.feeds]
        if layout.scope is None:
            return graph, inputs, states
        layout.above_one = [(layout.scope.in_shard(size), message) for size, message in layout.above_one]
        _require_above_one(layout, tuple(map(traced_value, layout.scope.symbols.values())))
        graph, copies = layout.scope.translate(graph, [*inputs, *layout.slots])
        layout.slots = {copies[node]: slot for node, slot in layout.slots.items()}
        return graph, [copies[node] for node in inputs], states


def _require_above_one(layout: ShardLayout, symbols: Sequence[int]) -> None:
    for size, message in layout.above_one:
        assert layout.scope is not None
        if substituted(size, dict(zip(layout.scope.symbols, symbols, strict=True))) <= 1:
            raise ShapeError(message)


def _batch_axes(request: Request) -> list[int | None]:
    """Return the batch axis of each array in `request.shapes`."""
    pairs = zip(cast(ShardKey, request.signature[2]).axes, request.data, strict=True)
    return [axis for axis, value in pairs if value is not None and type(value) is not float]


def _batch_varies(request: Request) -> bool:
    """Tell whether the shape history makes the batch a run-time size."""
    pairs = zip(request.pattern.shapes, _batch_axes(request), strict=True) if request.pattern else ()
    return any(axis is not None and shape[axis] < 0 for shape, axis in pairs)


def _with_batch_symbol(shapes: SymbolicShapes, axes: Sequence[int | None]) -> SymbolicShapes:
    """Return the shapes with a symbol that all batch axes have, and no other axis."""
    scope, symbols = SizeScope(), dict[str, int]()

    def renamed(size: Any, is_batch: bool) -> int:
        if not (is_batch or is_dynamic(size)):
            return int(size)
        if (name := "batch" if is_batch else text_of(size)) not in symbols:
            symbols[name] = scope.symbol(traced_value(size), typical(size))
        return symbols[name]

    pairs = zip(shapes.shapes, axes, strict=True)
    return SymbolicShapes(scope, [tuple(renamed(x, n == axis) for n, x in enumerate(shape)) for shape, axis in pairs])


def _batch_symbol(shapes: SymbolicShapes, axes: Sequence[int | None]) -> str | None:
    """Return the name of the batch's symbol, or None if a trace has pinned it, coarsened it or tied an axis to it."""
    pairs = list(zip(shapes.shapes, axes, strict=True))
    name = next((text_of(shape[axis]) for shape, axis in pairs if axis is not None), None)
    others: list[Any] = [x for shape, axis in pairs for n, x in enumerate(shape) if n != axis and is_dynamic(x)]
    return name if name in shapes.scope.symbols and not any(name in x.symbols() for x in others) else None
