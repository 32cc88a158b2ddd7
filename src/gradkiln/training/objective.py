"""What a trainer traces: the loss, its gradients and the optimizer's update."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradkiln._errors import DTypeError, ShapeError, UsageError
from gradkiln.compiler.autodiff import gradients
from gradkiln.graph.node import Node, Origin, attributed_to
from gradkiln.jit.compiled import name_of
from gradkiln.nn.module import Module
from gradkiln.ops.constants import fill
from gradkiln.optim.optimizer import Optimizer
from gradkiln.tensors.context import Trace, active
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor


class ModuleObjective:
    """The `Objective` of a gradkiln module and optimizer."""

    def __init__(self, model: Module, loss_fn: Callable[..., Any], optimizer: Optimizer) -> None:
        self._model, self._loss_fn, self._optimizer = model, loss_fn, optimizer
        self.name = name_of(loss_fn)
        self.roots: Iterable[Any] = [model, loss_fn]
        self.parameters, self.update_key = optimizer._parameters, optimizer._signature

    def loss(self, /, *batch: Any, **keywords: Any) -> Any:
        self._model._add_to_trace(active())
        return self._loss_fn(self._model, *batch, **keywords)

    def gradients(
        self, trace: Trace, result: Any, seed: Callable[[Node], float] = lambda loss: 1
    ) -> dict[Parameter, Node]:
        loss = _loss_in(result)
        for parameter in self.parameters():
            trace.guard(parameter)
        output = loss._as_node(trace)
        with attributed_to(Origin("", backward=True)):
            upstream = fill(seed(output), output.shape, output.dtype)
        used = [p for p in self.parameters() if p.requires_grad and p._storage in trace.states]
        targets = [trace.states[p._storage] for p in used]
        found = zip(used, gradients([(output, upstream)], targets, hooks=trace.gradient_hooks), strict=True)
        trained = {parameter: gradient for parameter, gradient in found if gradient is not None}
        if not trained:
            raise UsageError("the loss does not depend on any of the optimizer's parameters that require gradients.")
        return trained

    def update(self, trace: Trace, gradients: dict[Parameter, Node]) -> None:
        layers = {parameter: name.rpartition(".")[0] for name, parameter in self._model.named_parameters()}
        self._optimizer._trace_update(trace, {p: Tensor._from_node(trace, g) for p, g in gradients.items()}, layers)


def result_items(result: Any) -> Iterable[tuple[Any, Any]]:
    """Return the key or position, and the value, of each item that `loss_fn` returned. The loss is the first."""
    if isinstance(result, Mapping):
        return result.items()
    return enumerate(result if isinstance(result, tuple | list) else [result])


def first_item(result: Any) -> Any:
    """Return what stands in the place of the loss, or None if the result is empty."""
    return next((value for _, value in result_items(result)), None)


def _loss_in(result: Any) -> Tensor:
    loss = first_item(result)
    if not isinstance(loss, Tensor) or not loss.is_floating_point():
        found = f"a tensor of {loss.dtype}" if isinstance(loss, Tensor) else repr(loss)
        raise DTypeError(
            f"loss_fn must return a float tensor, or a tuple or dict that starts with one, but gave {found}."
        )
    if loss.numel() != 1:
        raise ShapeError(f"the loss must be one number, but has shape {loss.shape}. Reduce it with .mean() or .sum().")
    return loss
