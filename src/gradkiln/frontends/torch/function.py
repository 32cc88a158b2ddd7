"""Makes a function of PyTorch tensors into one of ours, which `jit` can trace, and converts each call of it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradkiln._dtypes import is_float
from gradkiln._errors import UsageError
from gradkiln.frontends.torch import arguments, autocast, leaks, stores, trees
from gradkiln.frontends.torch.modes import has_custom_saving
from gradkiln.frontends.torch.tracer import Tracer
from gradkiln.jit.function import Invocation
from gradkiln.jit.guards.holders import restore_parts
from gradkiln.jit.pytree import Static
from gradkiln.runtime import queues
from gradkiln.runtime.report import Plan, Profile
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import active, recording
from gradkiln.tensors.host import as_array
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import our_dtype
from gradkiln.tensors.torch_storage import card_of, to_torch
from gradkiln.tensors.torch_tensor import shared


class Outcome(NamedTuple):
    """What the traced function returns. The loss comes first, where a trainer looks for it."""

    loss: Tensor | None
    result: Any
    # Pairs of a `stores.Place` and the tree of the value to put there.
    kept: list[tuple[Static, Any]]
    state: Static


class _RequiresGrad(NamedTuple):
    """An argument that `torch.autograd.grad` may differentiate by."""

    tensor: Tensor


def global_modes() -> tuple[Any, ...]:
    """Return the global modes of PyTorch that decide the types of results."""
    return torch.get_default_dtype(), autocast.state()


class CardWeight:
    """The roots of a function that calls `model`: its first weight on a card, if any, which decides where it runs.

    The model may be moved at any time, so each iteration looks again.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model

    def __iter__(self) -> Iterator[Tensor]:
        tensors = itertools.chain(self._model.parameters(), self._model.buffers())
        return map(shared, itertools.islice((x for x in tensors if card_of(x.device)), 1))


class TorchFunction:
    """A function that calls `model`. With `find_loss`, which picks the loss from its result, it is differentiable."""

    def __init__(
        self, function: Callable[..., Any], model: torch.nn.Module, find_loss: Callable[[Any], Any] | None = None
    ) -> None:
        self._function, self._model, self._find_loss = function, model, find_loss
        self._reported: set[str] = set()
        self.roots = CardWeight(model)

    def encode(self, args: tuple[Any, ...], kwargs: dict[str, Any], state: Callable[[Any], bool]) -> Any:
        """Return the arguments for `trace`. Tensors that are `state` are used in place, like the model's own."""
        inputs: list[Any] = []

        def convert(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                array = as_array(value)
                takes_model_type = is_float(array.dtype) and not isinstance(value, Tensor)
                inputs.append(value)
                return _input(array.astype(self._float_type(), copy=False) if takes_model_type else array)
            if isinstance(value, torch.nn.Parameter) or (value.requires_grad and state(value)):
                return trees.static(value)
            if value.grad_fn is not None and self._find_loss and torch.is_grad_enabled():
                raise UsageError(
                    "a tensor of the batch was computed from others that require gradients, which would get none.\n"
                    "Compute it inside loss_fn, or pass its detach()."
                )
            tensor = arguments.TorchArgument.of(value)
            inputs.append(value)
            return _RequiresGrad(tensor) if value.requires_grad and not value.is_complex() else tensor

        encoded = trees.encode((args, kwargs), convert, trees.is_batch)
        arguments.announce(inputs)
        return encoded

    def _float_type(self) -> Any:
        floats = (x.dtype for x in self._model.parameters() if x.is_floating_point())
        return our_dtype(next(floats, torch.get_default_dtype()))

    def trace(self, /, *args: Any, **kwargs: Any) -> Outcome:
        """Record a call in the active trace."""
        trace = active()
        with recording():
            observer = trace.observer
            observer.builder.trace_torch()
            objects = observer.builder.objects
            clear_caches = partial(leaks.clear_caches, objects)
            observer.undo_callbacks += [partial(restore_parts, objects, self._model), clear_caches]
            observer.before_checks.append(clear_caches)  # A backward pass may fill one.
            tracer = Tracer(trace, {id(x): name for name, x in self._model.named_modules()}, self._reported)
            observer.guards.expect("the shape, type or requires_grad of a weight or buffer", tracer.state.holds)
            observer.guards.expect("autocast or the default type", partial(_has_modes, global_modes()))
            if self._find_loss:
                observer.guards.expect("the hooks on saved tensors", lambda: not has_custom_saving())
            for root in (self._function, self._model, *trees.statics_in((args, kwargs))):
                observer.add(root)
            given = arguments.Arguments()
            args, kwargs = trees.decode(_marked((args, kwargs)), given.add)
            # A backward pass, which is traced later, may address an argument too.
            observer.before_checks.append(partial(given.guard, observer.guards, tracer.stride_reads))
        try:
            with tracer.tracing(grad=self._find_loss is not None):
                result = self._function(*args, **kwargs)
        finally:
            with recording():
                kept = stores.KeptTensors(trace, tracer.state)
        with tracer.suspended():
            kept.check_native_objects()
            tracer.assignments.finish()
            tracer.copies.guard()
            given.require_same_shapes()
            convert = partial(_ours, tracer)
            loss = self._find_loss(result) if self._find_loss else None
            outcome = Outcome(
                loss=tracer.value_of(loss).tensor if isinstance(loss, torch.Tensor) else loss,
                result=kept.encode_result(result, convert),
                kept=kept.encode_stores(convert),
                state=trees.static(tracer.state),
            )
            tracer.state.mark_changed(x for x in tracer.state.tensors() if x._storage in trace.writes)
        return outcome


def _has_modes(modes: tuple[Any, ...]) -> bool:
    return global_modes() == modes


def _input(array: np.ndarray[Any, Any]) -> Tensor:
    return Tensor._from_storage(Storage.wrap(array, exposed=True))


def _marked(tree: Any) -> Any:
    if isinstance(tree, _RequiresGrad):
        return tree.tensor.requires_grad_()
    if isinstance(tree, tuple | list):
        return trees.same_kind(tree, list(map(_marked, tree)))
    return type(tree)((key, _marked(item)) for key, item in tree.items()) if isinstance(tree, dict) else tree


def _ours(tracer: Tracer, tensor: torch.Tensor) -> Tensor:
    return tracer.value_of(tensor).tensor


def finish(outcome: Outcome) -> Any:
    """Tell PyTorch what a run has changed, and return the function's result."""
    for tensor in outcome.state.value.tensors():
        tensor.publish()
    for place, tree in outcome.kept:
        place.value.put(trees.decode(tree, to_torch))
    return trees.decode(outcome.result, to_torch)


class TorchInvocation:
    """A call of a `TorchFunction`. `run` stands in for that of `inner`, if the call involves more than its program."""

    def __init__(self, inner: Invocation, run: Callable[[], Any] | None = None) -> None:
        self._inner, self._run = inner, run

    def run(self) -> Any:
        return self._run() if self._run else finish(self._inner.run())

    def submit(self, on_success: Callable[[], None] | None = None) -> queues.RunFuture:
        """Run the call at once. PyTorch reads its tensors without asking, so they cannot be left to change later."""
        future = queues.finished(self.run)
        if on_success and future.exception() is None:
            on_success()
        return future

    def plan(self, also_held: Sequence[Storage] = ()) -> Plan:
        return self._inner.plan(also_held)

    def profile(self) -> Profile:
        return self._inner.profile()
