"""Keeps a function's programs by signature, and traces and compiles the function again when none fits."""

import warnings
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from gradkiln import _limits
from gradkiln._dtypes import Array, float64
from gradkiln._errors import user_frame
from gradkiln._lru import LruCache
from gradkiln.graph.graph import input_node
from gradkiln.jit import pytree, signatures
from gradkiln.jit.aliasing import AliasChecker
from gradkiln.jit.function import DRY_RUNS, ProgramCall, Specialization
from gradkiln.jit.guards.observer import Observer
from gradkiln.jit.locks import lock_modules
from gradkiln.jit.lower import Extension, lower
from gradkiln.jit.signatures import Signature
from gradkiln.jit.trace import TracedCall, placeholder, trace_call, weak_scalar
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.program import Program
from gradkiln.runtime.selection.chooser import PolicyChooser, checked_policy
from gradkiln.runtime.selection.policy import Policy
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import Trace
from gradkiln.tensors.host import type_for
from gradkiln.tensors.tensor import Tensor

# Each program holds machine code, so a function whose signature never repeats must not keep them all.
MAX_PROGRAMS = 64
# A few traces are normal, as for training, evaluation and a short last batch. Later warnings come at powers of two.
_TRACES_BEFORE_WARNING = 8
_IN_PLACE_ARGUMENT = (
    "an argument of a compiled function can be changed in place only if it is a gk.Tensor, and this is an array. "
    "Write `x = x + y` for `x += y`, pass inplace=False, or work on x.clone()."
)


@dataclass(frozen=True)
class CompileOptions:
    """Where and how programs run. If `device` is None, a program runs on its parameters' or arguments' device."""

    device: Device | None
    policy: Policy | None
    arena: Arena = field(default_factory=Arena)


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
        # The fast path: the latest call's `key`, shapes and types, if all its arguments were arrays, and its program.
        self._latest: tuple[list[Any], Specialization] | None = None

    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any], key: Hashable = None) -> ProgramCall:
        """Implement `CompiledFunction.prepare`. `key` is anything else that the program is specialized on."""
        keys = None if kwargs else [key, *map(signatures.plain_array_key, args)]
        if (latest := self._latest) and keys == latest[0] and latest[1].guards.stale() is None:
            return ProgramCall(latest[1], [*args], [*args])
        structure, leaves = signatures.flatten_arguments(args, kwargs)
        classified = list(map(signatures.classify, leaves))
        with self._options.arena.call_lock:
            # An argument that turns out to be a view of the program's state becomes static, and the lookup is repeated.
            while True:
                data = [value for _, value in classified]
                signature = (structure, tuple([part for part, _ in classified]), key)
                found = self._lookup(signature) or self._specialize(signature, leaves, data, method in DRY_RUNS)
                if self._recent.get(found) is None:
                    self._insert(signature, found)
                if not (views := found.aliases.views_of_state(leaves, data)):
                    break
                for number in views:
                    classified[number] = signatures.ByIdentity(leaves[number]), None
            is_plain = keys and all(keys[1:]) and not found.aliases.may_alias_arrays
            self._latest = (keys, found) if keys and is_plain and found.replayable else None
        return ProgramCall(found, leaves, [value for value in data if value is not None])

    def _lookup(self, signature: Signature) -> Specialization | None:
        for found in self._by_signature.get(signature, ()):
            if found.replayable and found.guards.stale() is None:
                return found
        return None

    def _insert(self, signature: Signature, new: Specialization) -> None:
        known = self._by_signature.setdefault(signature, [])
        if known and not known[0].replayable:
            self._recent.pop(known.pop(0))
        known.insert(0, new)
        for evicted, its_signature in self._recent.put(new, signature):
            self._by_signature[its_signature].remove(evicted)
            if not self._by_signature[its_signature]:
                del self._by_signature[its_signature]

    def _specialize(self, signature: Signature, leaves: list[Any], data: list[Any], is_dry_run: bool) -> Specialization:
        """Trace the function and compile the trace. `data` is None for each static leaf, which is compiled in."""
        static = [leaf for leaf, value in zip(leaves, data, strict=True) if value is None]
        if (count := len(leaves) - len(static)) > _limits.MAX_ARGUMENTS:
            raise _limits.too_many_arguments(count)
        roots = [*self._roots, *static, *pytree.keys_in(signature[0])]
        with lock_modules(roots) as reachable:
            # The first lookup may have checked the guards while another thread was tracing one of the modules.
            if found := self._lookup(signature):
                return found
            self._warn_if_frequent(signature)
            device = self._options.device or reachable.device(leaves)
            trace = Trace(float_type=reachable.float_type, device=device)
            observer = Observer(*(x for leaf in leaves for x in signatures.user_attributes(leaf).values()), *roots)
            pairs = zip(leaves, data, strict=True)
            arguments = [leaf if value is None else _argument(trace, leaf, value) for leaf, value in pairs]
            function, extend = self._to_trace(signature[2])
            try:
                traced = trace_call(trace, function, signature[0], arguments, observer, is_dry_run, extend)
            except RecursionError as error:
                raise _limits.recursion_too_deep(f"a recursion in {self._name} goes") from error
            replayable = traced.guards.stale() is None
        aliases = AliasChecker(trace.states, traced.written, list(traced.mutated), trace.host_arrays)
        if traced.guards.is_costly():
            _warn(
                f"{self._name} uses {traced.guards.costliest} as a whole, so every call compares it with a copy, which "
                "takes time. Pass the part that is needed as an argument, or keep the data in a gk.Tensor."
            )
        return Specialization(
            program=self._compile(trace, traced, device),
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
        )

    def _to_trace(self, key: Any) -> tuple[Callable[..., Any], Callable[[Trace, Any], Extension] | None]:
        """Return the function to trace and its `extend`. A subclass may choose them by the `key` of `prepare`."""
        return self._function, self._extend

    def _compile(self, trace: Trace, traced: TracedCall, device: Device) -> Program:
        graph, states = lower(trace, [*traced.outputs.values(), *traced.mutated.values()], traced.extension)
        policy = checked_policy(self._options.policy, device)
        chooser = PolicyChooser.of(policy, device) if policy else None
        program = Program(graph, [*traced.inputs.values(), *trace.feeds], states, device, self._options.arena, chooser)
        if chooser and self._strict_policy:
            chooser.require_all_applied()
        return program

    def _warn_if_frequent(self, signature: Signature) -> None:
        self._traces += 1
        if self._traces < _TRACES_BEFORE_WARNING or self._traces.bit_count() != 1 or not self._recent:
            return
        last, last_signature = self._recent.newest()
        if last.guards.volatile and signature == last_signature:
            _warn(
                f"{self._name} has been compiled {self._traces} times, because it depends on {last.guards.volatile}, "
                "which may differ in every call. Read that outside the function, and pass the result in."
            )
            return
        cause = signatures.describe_change(last_signature, signature)
        cause = cause or f"{last.guards.stale() or 'an option of the optimizer'} changed"
        _warn(
            f"{self._name} has been compiled {self._traces} times, most recently because {cause}. "
            "Pass numbers that vary as arrays or tensors, and keep to a few shapes."
        )


def _warn(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1] + 1)


def _argument(trace: Trace, leaf: Any, value: Array | float | Storage) -> Tensor:
    """Return the placeholder for an argument that the program is fed."""
    if isinstance(value, float):
        return weak_scalar(trace, input_node((), float64))
    dtype = value.dtype if isinstance(leaf, Tensor) or isinstance(value, Storage) else type_for(value, trace.float_type)
    tensor = placeholder(trace, value.shape, dtype, value.order if isinstance(value, Storage) else None)
    vars(tensor).update(signatures.user_attributes(leaf))
    tensor._is_argument = True
    tensor._unwritable = None if isinstance(leaf, Tensor) else _IN_PLACE_ARGUMENT
    return tensor
