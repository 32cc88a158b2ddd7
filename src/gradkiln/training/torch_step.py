"""The training step of a PyTorch model. Importing this module imports PyTorch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from gradkiln._errors import DTypeError, UsageError
from gradkiln.frontends.torch import used_gradients
from gradkiln.frontends.torch.function import TorchFunction, TorchInvocation, finish
from gradkiln.frontends.torch.module import TorchModule
from gradkiln.frontends.torch.optimizer import TorchOptimizer
from gradkiln.frontends.torch.stores import undo_stores
from gradkiln.frontends.torch.strategy import CompiledTorchFunction
from gradkiln.graph.node import Node
from gradkiln.jit.strategy import DeviceStrategy
from gradkiln.jit.training_step import PendingBackward
from gradkiln.optim.optimizer import Optimizer
from gradkiln.tensors.context import Trace
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.torch_tensor import TorchTensor
from gradkiln.training.objective import ModuleObjective, first_item


def adapt(model: torch.nn.Module, optimizer: Any) -> tuple[TorchModule, Optimizer]:
    """Return the module and the optimizer that stand for a PyTorch model and its optimizer, which may be ours."""
    if isinstance(optimizer, torch.optim.Optimizer):
        return TorchModule(model), TorchOptimizer(optimizer)
    if not isinstance(optimizer, Optimizer):
        raise DTypeError(f"optimizer must be PyTorch's or gradkiln's, but is a {type(optimizer).__name__}.")
    if not all(isinstance(parameter, TorchTensor) for parameter in optimizer._parameters()):
        raise DTypeError(
            "the model is PyTorch's, but the optimizer has gradkiln's parameters. Pass model.parameters()."
        )
    return TorchModule(model), optimizer


class _TorchObjective(ModuleObjective):
    def __init__(self, model: TorchModule, loss_fn: Callable[..., Any], optimizer: Optimizer) -> None:
        super().__init__(model, loss_fn, optimizer)
        self.function = TorchFunction(partial(loss_fn, model.source), model.source, first_item)
        self.roots = self.function.roots

    def loss(self, /, *batch: Any, **keywords: Any) -> Any:
        return self.function.trace(*batch, **keywords)

    def gradients(
        self, trace: Trace, result: Any, seed: Callable[[Node], float] = lambda loss: 1
    ) -> dict[Parameter, Node]:
        own, trained = set(self._model.parameters()), self.parameters()
        if own and own.isdisjoint(trained) and not any(x._storage in trace.states for x in trained):
            raise UsageError(
                "the loss does not depend on the optimizer's parameters, none of which belongs to this model.\n"
                "Make the optimizer from model.parameters(), after any step that copies, wraps or reloads the model."
            )
        try:
            found = super().gradients(trace, result, seed)
        finally:
            kept = undo_stores(trace)
        if kept:
            raise UsageError(
                "a backward hook keeps a gradient, which has no value outside the compiled step.\nRead .grad after "
                "trainer.backward(), or return the result of torch.autograd.grad from loss_fn."
            )
        result.state.value.mark_changed(found)
        if isinstance(self._optimizer, TorchOptimizer) and self._optimizer.row_counts:
            tables = {x._source: gradient for x, gradient in found.items() if isinstance(x, TorchTensor)}
            found |= self._optimizer.row_counts.trace(tables)
        return found


class TorchStep:
    """A `TrainingStep` whose batches, results, gradients and optimizer state are PyTorch's tensors."""

    def __init__(
        self, strategy: DeviceStrategy, model: TorchModule, loss_fn: Callable[..., Any], optimizer: Optimizer
    ) -> None:
        objective = _TorchObjective(model, loss_fn, optimizer)
        self._function, self._optimizer, self._inner = objective.function, optimizer, strategy.compile_step(objective)
        self._adapter = optimizer if isinstance(optimizer, TorchOptimizer) else None
        self.evaluation = CompiledTorchFunction(
            self._function, strategy.compile(objective.loss, objective.name, objective.roots, False)
        )
        used_gradients.mark_used(self._sources())

    def _parameters(self) -> list[TorchTensor]:
        return self._optimizer._parameters()  # type: ignore[return-value]

    def _sources(self) -> list[torch.Tensor]:
        return [parameter._source for parameter in self._parameters()]

    def refresh(self) -> None:
        """Take in what PyTorch has changed since the last call."""
        if self._adapter:
            self._adapter.refresh()
        else:
            for parameter in self._parameters():
                parameter.refresh()
        used_gradients.drop_used(self._sources())

    def _publish(self) -> None:
        if self._adapter:
            self._adapter.publish()
        else:
            for parameter in self._parameters():
                parameter.publish()

    def _encode(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._function.encode(args, kwargs, lambda x: any(x is source for source in self._sources()))

    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchInvocation:
        prepare = partial(self._inner.prepare, method, *self._encode(args, kwargs))
        calls = [prepare()]

        def run_once() -> Any:
            try:
                return finish((calls.pop() if calls else prepare()).run())
            finally:
                self._publish()

        if self._adapter and not self._adapter.is_compiled:
            return TorchInvocation(calls[0], partial(self._adapter.step_in_torch, run_once, first_item))
        return TorchInvocation(calls[0], run_once)

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, PendingBackward]:
        outcome, pending = self._inner.forward(*self._encode(args, kwargs))
        state = outcome.state.value

        def versions() -> object:
            return state.holds() and pending.versions()

        return finish(outcome), replace(pending, versions=versions)

    def update(self, parameters: list[Parameter]) -> None:
        if self._adapter and not self._adapter.is_compiled:
            if self._adapter.needs_closure:
                name = type(self._adapter.source).__name__
                raise UsageError(f"{name} evaluates the loss itself, so it cannot use waiting gradients. Call step().")
            self._adapter.update_in_torch()
            return
        try:
            self._inner.update(parameters)
        finally:
            self._publish()
