"""Keeps a function's programs by signature, and traces and compiles the function again when none fits."""

import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

from gradkiln import _debug, _limits
from gradkiln._dtypes import Array, Shape, float64
from gradkiln._errors import SplitError, UsageError, user_frame
from gradkiln._lru import LruCache
from gradkiln.compiler.gc_pause import gc_paused
from gradkiln.graph.graph import Graph, input_node
from gradkiln.graph.node import Node
from gradkiln.jit import pytree, signatures
from gradkiln.jit.aliasing import AliasChecker
from gradkiln.jit.function import DRY_RUNS, ProgramCall, Specialization
from gradkiln.jit.guards.observer import Observer
from gradkiln.jit.locks import lock_modules
from gradkiln.jit.lower import Extension, lower
from gradkiln.jit.reachable import Reachable
from gradkiln.jit.shape_history import Pattern, ShapeHistory
from gradkiln.jit.signatures import Signature
from gradkiln.jit.trace import TracedCall, placeholder, trace_call, weak_scalar
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.program import Program
from gradkiln.runtime.selection.chooser import PolicyChooser, checked_policy
from gradkiln.runtime.selection.policy import Policy
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.scope import Retrace, SizeScope
from gradkiln.sizes.shapes import SymbolicShapes, until_traced
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.context import Trace
from gradkiln.tensors.host import type_for
from gradkiln.tensors.tensor import Tensor

# Each program holds machine code, so a function whose signature never repeats must not keep them all.
MAX_PROGRAMS = 64
# A few traces are normal, as for training, evaluation and axes that vary. Later warnings come at powers of two.
_TRACES_BEFORE_WARNING = 8
_IN_PLACE_ARGUMENT = (
    "an argument of a compiled function can be changed in place only if it is a gk.Tensor, and this is an array. "
    "Write `x = x + y` for `x += y`, pass inplace=False, or work on x.clone()."
)


@dataclass
class CompilationCounter:
    compilations: int = 0


@dataclass(frozen=True)
class CompileOptions:
    """Where and how programs run. If `device` is None, a program runs on its parameters' or arguments' device."""

    device: Device | None
    policy: Policy | None
    history: ShapeHistory
    arena: Arena = field(default_factory=Arena)
    counter: CompilationCounter = field(default_factory=CompilationCounter)


class Request(NamedTuple):
    """A call that needs a program. `data` is None for each static leaf, and `shapes` are those of its arrays."""

    signature: Signature
    leaves: list[Any]
    data: list[Any]
    shapes: tuple[Shape, ...]
    pattern: Pattern | None
    is_dry_run: bool


class _NeedsFixedShapes(Exception):
    """The function has raised an error on run-time sizes."""


class TraceCache:
    """A compiled function on one device. `roots` are the user's objects that `function` refers to.

    `extend` is passed to `trace_call`. With `strict_policy`, an entry of the policy that matches no operator is an
    error. It is off for parts of a step, such as an evaluation, which lack some of the step's operators.
    """

    def __init__(
        self,
        options: CompileOptions,
        function: Callable[..., Any],
        name: str,
        roots: Iterable[Any],
        strict_policy: bool = True,
        extend: Callable[[Trace, Any], Extension] | None = None,
    ) -> None:
        self._function, self._name, self._roots, self._extend = function, name, roots, extend
        self._options, self._strict_policy = options, strict_policy
        # A signature has several programs if their guards differ. The newest comes first.
        self._by_signature: dict[Signature, list[Specialization]] = {}
        self._recent = LruCache[Specialization, Signature](MAX_PROGRAMS)
        self._traces = 0
        # The fast path: the latest call's `key`, shapes and types, if all its arguments were arrays, its program, and
        # the values of its run-time sizes.
        self._latest: tuple[list[Any], Specialization, tuple[int, ...]] | None = None

    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable = None) -> ProgramCall:
        """Implement `CompiledFunction.prepare`. `key` is anything else that the program is specialized on."""
        history = self._options.history
        keys = None if kwargs else [(key, history.revision), *map(signatures.plain_array_key, args)]
        if (latest := self._latest) and keys == latest[0] and latest[1].guards.stale() is None:
            return ProgramCall(latest[1], [*args], [*args], latest[2])
        structure, leaves = signatures.flatten_arguments(args, kwargs)
        classified = list(map(signatures.classify, leaves))
        # A dry run shows the program that a step or call would get, and leaves the history as it is.
        kind = "call" if method in ("step", *DRY_RUNS) else method
        with self._options.arena.call_lock:
            # An argument that turns out to be a view of the program's state becomes static, and the lookup is repeated.
            while True:
                data = [value for _, value in classified]
                signature, shapes = (
                    (structure, tuple([part for part, _ in classified]), key),
                    signatures.shapes_of(data),
                )
                pattern, is_new = history.pattern_for(kind, shapes)
                if pattern and pattern.typical:
                    signature = signatures.without_shapes(signature, data, pattern[:2])
                request = Request(signature, leaves, data, shapes, pattern, method in DRY_RUNS)
                found, symbols = self._lookup(request) or self._specialize(request)
                if self._recent.get(found) is None:
                    self._insert(signature, found)
                if not (views := found.aliases.views_of_state(leaves, data)):
                    break
                for number in views:
                    classified[number] = signatures.ByIdentity(leaves[number]), None
            # A function that is traced for every call gains nothing from run-time sizes, which may trace it twice.
            is_traced_anyway = not found.replayable and (found.guards.volatile or found.guards.lasting_change())
            if pattern and is_new and not (request.is_dry_run or is_traced_anyway):
                history.add(kind, pattern)
            is_plain = keys and all(keys[1:]) and not found.aliases.may_alias_arrays
            is_settled = found.replayable and not (is_new and request.is_dry_run)
            self._latest = (keys, found, symbols) if keys and is_plain and is_settled else None
        return ProgramCall(found, leaves, [value for value in data if value is not None], symbols)

    def _lookup(self, request: Request) -> tuple[Specialization, tuple[int, ...]] | None:
        """Return a program that suits the call, and the values of its run-time sizes."""
        for found in self._by_signature.get(request.signature, ()):
            symbols = found.shapes.solve(request.shapes) if request.pattern and request.pattern.typical else ()
            if symbols is not None and found.replayable and self._is_valid(found):
                return found, symbols
        return None

    def _is_valid(self, found: Specialization) -> bool:
        return found.guards.stale() is None

    def _insert(self, signature: Signature, new: Specialization) -> None:
        known = self._by_signature.setdefault(signature, [])
        if known and not known[0].replayable:
            self._recent.pop(known.pop(0))
        known.insert(0, new)
        for evicted, its_signature in self._recent.put(new, signature):
            self._by_signature[its_signature].remove(evicted)
            if not self._by_signature[its_signature]:
                del self._by_signature[its_signature]

    def _specialize(self, request: Request) -> tuple[Specialization, tuple[int, ...]]:
        """Trace the function and compile the trace."""
        static = [leaf for leaf, value in zip(request.leaves, request.data, strict=True) if value is None]
        if (count := len(request.leaves) - len(static)) > _limits.MAX_ARGUMENTS:
            raise _limits.too_many_arguments(count)
        roots = [*self._roots, *static, *pytree.keys_in(request.signature[0])]
        with lock_modules(roots) as reachable, gc_paused():
            # The first lookup may have checked the guards while another thread was tracing one of the modules.
            if found := self._lookup(request):
                return found
            self._warn_if_frequent(request)
            attempt, reasons = partial(self._attempt, request, roots, reachable), list[str]()
            for shapes in self._shapes_to_try(request):
                shapes.pinned_at += reasons
                try:
                    new = until_traced(shapes, attempt)
                    break
                except _NeedsFixedShapes as failure:
                    reasons = [str(failure)]
        if request.pattern and request.pattern.typical:
            _debug.show("sizes", new.shapes.__str__)
        self._options.counter.compilations += 1
        return new, tuple(map(traced_value, new.shapes.scope.symbols.values()))

    def _shapes_to_try(self, request: Request) -> list[SymbolicShapes]:
        """Return the shapes to trace on. Each is the fallback for the one before, and the last has no symbol."""
        pattern, fixed = request.pattern, SymbolicShapes.constant(request.shapes)
        return [pattern.symbolic(request.shapes), fixed] if pattern and pattern.typical else [fixed]

    def _attempt(
        self, request: Request, roots: list[Any], reachable: Reachable, shapes: SymbolicShapes
    ) -> Specialization:
        signature, leaves, remaining = request.signature, request.leaves, iter(shapes.shapes)
        device = self._options.device or reachable.device(leaves)
        trace = Trace(float_type=reachable.float_type, device=device)
        observer = Observer(*(x for leaf in leaves for x in signatures.user_attributes(leaf).values()), *roots)
        pairs = zip(leaves, request.data, strict=True)
        arguments = [leaf if value is None else _argument(trace, leaf, value, remaining) for leaf, value in pairs]
        function, extend = self._to_trace(request, shapes)
        scope = shapes.scope if shapes.scope.symbols else None
        try:
            traced = trace_call(trace, function, signature[0], arguments, observer, request.is_dry_run, extend, scope)
        except RecursionError as error:
            raise _limits.recursion_too_deep(f"a recursion in {self._name} goes") from error
        except Retrace as retrace:
            if changed := observer.guards.lasting_change():
                raise UsageError(
                    f"{self._name} needs a run-time size as a plain number, so it must be traced again, but it has "
                    f"already changed {changed}.\nMake that change outside the function, or pass dynamic=False.",
                    retrace.place,
                ) from None
            raise
        except Exception as error:
            can_repeat = scope is not None and not observer.guards.lasting_change()
            if not can_repeat or isinstance(error, SplitError) or _debug.enabled("strict_sizes"):
                raise
            # Code that cannot take a run-time size still works on plain ones, and a real error then shows plain ones.
            raise _NeedsFixedShapes(f"since {type(error).__name__} was raised: {error}") from error
        replayable = traced.guards.stale() is None
        aliases = AliasChecker(trace.states, traced.written, list(traced.mutated), trace.host_arrays)
        if traced.guards.is_costly():
            warn(
                f"{self._name} uses {traced.guards.costliest} as a whole, so every call compares it with a copy, which "
                "takes time. Pass the part that is needed as an argument, or keep the data in a gk.Tensor."
            )
        try:
            program = self._compile(trace, traced, device, scope)
        except Retrace:  # A pass needs a size as a constant, so the function will run again.
            for holder in traced.holders:
                holder.restore()
            raise
        return Specialization(
            program=program,
            guards=traced.guards,
            aliases=aliases,
            feeds=list(trace.feeds.values()),
            generator=trace.generator if trace.draws else None,
            structure=traced.structure,
            leaves=[Tensor if number in traced.outputs else leaf for number, leaf in enumerate(traced.leaves)],
            gradient_slots=trace.gradient_slots,
            mutated=list(traced.mutated),
            replayable=replayable,
            layout=traced.extension.layout,
            shapes=shapes,
        )

    def _to_trace(
        self, request: Request, shapes: SymbolicShapes
    ) -> tuple[Callable[..., Any], Callable[[Trace, Any], Extension] | None]:
        """Return the function to trace and its `extend`. A subclass may choose them for each attempt."""
        return self._function, self._extend

    def _lower(
        self, trace: Trace, traced: TracedCall, scope: SizeScope | None
    ) -> tuple[Graph, list[Node], dict[Node, Storage]]:
        """Return the graph to compile, its inputs and its state."""
        graph, states = lower(trace, [*traced.outputs.values(), *traced.mutated.values()], traced.extension, scope)
        return graph, [*traced.inputs.values(), *trace.feeds], states

    def _compile(self, trace: Trace, traced: TracedCall, device: Device, scope: SizeScope | None) -> Program:
        graph, inputs, states = self._lower(trace, traced, scope)
        policy = checked_policy(self._options.policy, device)
        chooser = PolicyChooser.of(policy, device) if policy else None
        program = Program(graph, inputs, states, device, self._options.arena, chooser)
        if chooser and self._strict_policy:
            chooser.require_all_applied()
        return program

    def _warn_if_frequent(self, request: Request) -> None:
        self._traces, signature = self._traces + 1, request.signature
        if self._traces < _TRACES_BEFORE_WARNING or self._traces.bit_count() != 1 or not self._recent:
            return
        last, last_signature = self._recent.newest()
        if last.guards.volatile and signature == last_signature:
            warn(
                f"{self._name} has been compiled {self._traces} times, because it depends on {last.guards.volatile}, "
                "which may differ in every call. Read that outside the function, and pass the result in."
            )
            return
        if signature == last_signature and last.shapes.solve(request.shapes) is None:
            reasons = [f"it needs a size as a plain number {place}" for place in last.shapes.pinned_at[-1:]]
            reasons += [f"it branches on a size {guard.place}" for guard in last.shapes.guards]
            warn(
                f"{self._name} has been compiled {self._traces} times, most recently for a new shape, because "
                f"{(reasons or ['it depends on a remainder of a size'])[0]}. GRADKILN_DEBUG=sizes shows all the guards."
            )
            return
        cause = signatures.describe_change(last_signature, signature)
        cause = cause or f"{last.guards.stale() or 'an option of the optimizer'} changed"
        warn(
            f"{self._name} has been compiled {self._traces} times, most recently because {cause}. "
            "Pass numbers that vary as arrays or tensors."
        )


def warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1] + 1)


def _argument(trace: Trace, leaf: Any, value: Array | float | Storage, shapes: Iterator[Shape]) -> Tensor:
    """Return the placeholder for an argument that the program is fed. An array takes the next of `shapes`."""
    if isinstance(value, float):
        return weak_scalar(trace, input_node((), float64))
    dtype = value.dtype if isinstance(leaf, Tensor) or isinstance(value, Storage) else type_for(value, trace.float_type)
    tensor = placeholder(trace, next(shapes), dtype, value.order if isinstance(value, Storage) else None)
    vars(tensor).update(signatures.user_attributes(leaf))
    tensor._is_argument = True
    tensor._unwritable = None if isinstance(leaf, Tensor) else _IN_PLACE_ARGUMENT
    return tensor
