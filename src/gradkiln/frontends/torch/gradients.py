"""Gives gradkiln's autodiff the gradients that PyTorch code defines: `autograd.Function`s and backward hooks."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import torch
import torch.utils.checkpoint
from torch.utils.hooks import RemovableHandle

from gradkiln import autograd
from gradkiln._errors import UsageError
from gradkiln.frontends.torch.layouts import Layout, map_nested
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.graph.node import Node
from gradkiln.ops.constants import filled_with
from gradkiln.ops.elementwise import cast
from gradkiln.ops.views import before_overwriting
from gradkiln.tensors.context import Trace, gradient_mode, recording
from gradkiln.tensors.tensor import Tensor


class Tracing(Protocol):
    """What this module needs of the tracer."""

    trace: Trace
    creates_graph: bool

    def value_of(self, tensor: torch.Tensor) -> TracedValue: ...

    def tracing(self, *, grad: bool) -> AbstractContextManager[None]: ...

    def suspended(self) -> AbstractContextManager[None]: ...


def _like(model: Layout, tensor: Tensor) -> TracedTensor:
    return TracedTensor(TracedValue(tensor, Layout.dense(model.shape, model.dtype, model.device)))


def _user_code(tracer: Tracing, function: Callable[..., Any], *args: Any, grad: bool, **kwargs: Any) -> Any:
    """Call the user's code from inside gradkiln's, under the tracer and the observer."""
    with recording(tracer.trace), tracer.tracing(grad=grad):
        return function(*args, **kwargs)


# torch.autograd.grad


def grad(
    tracer: Tracing,
    outputs: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[torch.Tensor | None, ...]:
    if is_grads_batched:
        raise UsageError("is_grads_batched cannot be used inside a compiled function. Loop over the gradients.")
    given = [grad_outputs] if isinstance(grad_outputs, torch.Tensor) else grad_outputs or [None] * len(outputs)
    outer, tracer.creates_graph = tracer.creates_graph, create_graph
    try:
        with tracer.suspended(), gradient_mode(True):
            ys, xs, dys = map_nested(lambda x: x if x is None else tracer.value_of(x).tensor, (outputs, inputs, given))
            allows = bool(allow_unused or materialize_grads)
            found = autograd.grad(ys, xs, dys, retain_graph, create_graph, only_inputs, allows)
            results = [dx if dx is None else _like(Layout.of(x), dx) for x, dx in zip(inputs, found, strict=True)]
    finally:
        tracer.creates_graph = outer
    pairs = zip(inputs, results, strict=True)
    return tuple(torch.zeros_like(x) if dx is None and materialize_grads else dx for x, dx in pairs)


# Hooks on tensors


def register_hook(tracer: Tracing, tensor: torch.Tensor, hook: Callable[..., Any]) -> RemovableHandle:
    if not isinstance(tensor, TracedTensor):
        raise UsageError("a hook on a parameter cannot be registered inside a compiled function. Do that beforehand.")
    hooks: dict[int, Callable[..., Any]] = OrderedDict()
    handle = RemovableHandle(hooks)
    hooks[handle.id] = hook
    with tracer.suspended():
        _add_hooks(tracer, tracer.value_of(tensor), hooks)
    return handle


def add_parameter_hooks(tracer: Tracing, parameter: torch.Tensor, value: TracedValue) -> None:
    if parameter._post_accumulate_grad_hooks:
        raise UsageError(
            "a parameter has a hook from register_post_accumulate_grad_hook, but a compiled step fills no .grad.\n"
            'Use register_hook, or torch.compile(model, backend="gradkiln").'
        )
    if parameter._backward_hooks:
        tracer.trace.guard(parameter._backward_hooks)
        _add_hooks(tracer, value, parameter._backward_hooks)


def _add_hooks(tracer: Tracing, value: TracedValue, hooks: dict[int, Callable[..., Any]]) -> None:
    trace = tracer.trace
    node = before_overwriting(value.tensor._as_node(trace))
    earlier = trace.gradient_hooks.get(node)

    def run_hooks(gradient: Node) -> Node:
        gradient = earlier(gradient) if earlier else gradient
        for hook in list(hooks.values()):
            given = _like(value.layout, Tensor._from_node(trace, gradient))
            result = _user_code(tracer, hook, given, grad=tracer.creates_graph)
            gradient = cast(tracer.value_of(given if result is None else result).tensor._as_node(trace), node.dtype)
        if gradient.shape != node.shape:
            raise UsageError(f"a hook changes the shape of a gradient from {node.shape} to {gradient.shape}.")
        return gradient

    trace.gradient_hooks[node] = run_hooks


# autograd.Function


class _Context(torch.autograd.function.FunctionCtx):
    """The `ctx` of a function. As in PyTorch, it is also the `grad_fn` of the results, which modules hook into."""

    to_save: Sequence[Any] = ()
    dirty_tensors: Sequence[torch.Tensor] = ()
    non_differentiable: Sequence[torch.Tensor] = ()
    materialize_grads = True

    def __init__(self, function: Any, needs_input_grad: tuple[bool, ...]) -> None:
        self._forward_cls, self.needs_input_grad = function, needs_input_grad
        self._hooks: list[Callable[..., Any]] = []

    def name(self) -> str:
        return f"{self._forward_cls.__name__}Backward"

    def register_hook(self, hook: Callable[..., Any]) -> None:
        self._hooks.append(hook)


def apply_function(tracer: Tracing, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Record a call of a `torch.autograd.Function`, whose `backward` becomes its gradient."""
    if function is torch.utils.checkpoint.CheckpointFunction:
        return args[0](*args[2:])  # The gradient is that of the checkpointed code, which is traced like any other.
    is_enabled = torch.is_grad_enabled()
    with tracer.suspended():
        tensors = [tracer.value_of(x).tensor if isinstance(x, torch.Tensor) else None for x in args]
        needs = tuple(is_enabled and x is not None and x.requires_grad for x in tensors)
        call = _Call(tracer, _Context(function, needs), args, kwargs)
        with gradient_mode(any(needs)):
            found = iter(
                _Adapter.apply(call, *(x if needed else None for x, needed in zip(tensors, needs, strict=True)))
            )
        results = [call.result(x, next(found)) if isinstance(x, torch.Tensor) else x for x in call.returned]
    return results[0] if call.returns_one else tuple(results)


class _Call:
    """One call of a PyTorch function, which `_Adapter` runs forward and backward."""

    def __init__(self, tracer: Tracing, context: _Context, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._tracer, self._context, self._args, self._kwargs = tracer, context, args, kwargs

    def forward(self, ours: autograd.FunctionCtx) -> list[Tensor]:
        tracer, context, function = self._tracer, self._context, self._context._forward_cls
        tracer.trace.guard(function)
        if function.setup_context != torch.autograd.function._SingleLevelFunction.setup_context:
            returned = _user_code(tracer, function.forward, *self._args, grad=False, **self._kwargs)
            _user_code(tracer, function.setup_context, context, self._args, returned, grad=False)
        else:
            returned = _user_code(tracer, function.forward, context, *self._args, grad=False, **self._kwargs)
        self.returns_one = not isinstance(returned, tuple)
        self.returned = (returned,) if self.returns_one else returned
        ours.save_for_backward(*(x if x is None else tracer.value_of(x).tensor for x in context.to_save))
        ours.mark_non_differentiable(*(tracer.value_of(x).tensor for x in context.non_differentiable))
        return [tracer.value_of(x).tensor for x in self.returned if isinstance(x, torch.Tensor)]

    def result(self, returned: torch.Tensor, tensor: Tensor) -> torch.Tensor:
        if not any(self._context.needs_input_grad):
            tensor = tensor.detach()
        if any(returned is x for x in self._context.dirty_tensors):
            self._tracer.value_of(returned).tensor.copy_(tensor)
            return returned
        result = _like(Layout.of(returned), tensor)
        result._context = self._context
        return result

    def backward(self, ours: autograd.FunctionCtx, upstreams: Sequence[Tensor]) -> list[Tensor | None]:
        tracer, context, remaining = self._tracer, self._context, iter(upstreams)
        with tracer.suspended():
            saved = zip(context.to_save, ours.saved_tensors, strict=True)
            context.saved_tensors = tuple(x if x is None else _like(Layout.of(x), value) for x, value in saved)
            given = tuple(
                self._upstream(x, next(remaining)) if isinstance(x, torch.Tensor) else None for x in self.returned
            )
        found = _user_code(tracer, context._forward_cls.backward, context, *given, grad=tracer.creates_graph)
        found = found if isinstance(found, tuple) else (found,)
        if len(found) < len(self._args) or any(extra is not None for extra in found[len(self._args) :]):
            name, count = context._forward_cls.__name__, len(self._args)
            raise UsageError(f"{name}.backward must return {count} gradients, one per argument, but gave {len(found)}.")
        for hook in context._hooks:
            needed = tuple(x if needs else None for x, needs in zip(found, context.needs_input_grad, strict=False))
            found = _user_code(tracer, hook, needed, given, grad=tracer.creates_graph) or found
        with tracer.suspended():
            return [x if x is None else tracer.value_of(x).tensor for x in found]

    def _upstream(self, returned: torch.Tensor, gradient: Tensor) -> torch.Tensor | None:
        is_unused = filled_with(gradient._as_node(self._tracer.trace)) == 0
        return None if is_unused and not self._context.materialize_grads else _like(Layout.of(returned), gradient)


class _Adapter(autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        ctx.call = args[0]
        return ctx.call.forward(ctx)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        return None, *ctx.call.backward(ctx, grad_outputs)
