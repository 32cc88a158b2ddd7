"""Runs a PyTorch optimizer in a compiled step, on the options and the state that the optimizer itself holds."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch.optim import optimizer as torch_optimizers

from gradkiln._dtypes import DType, float32, float64
from gradkiln.frontends.torch.sparse_gradients import RowCounts
from gradkiln.optim.adam import Adam, AdamW
from gradkiln.optim.optimizer import Optimizer, TracedOptions, plain_numbers
from gradkiln.optim.rmsprop import RMSprop
from gradkiln.optim.sgd import SGD
from gradkiln.optim.state import slot_storage
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import Trace
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import CPU, torch_dtype
from gradkiln.tensors.torch_storage import rebind, to_torch, zeros_on
from gradkiln.tensors.torch_tensor import TorchTensor, trainable, with_layout_of

# A subclass may do anything in its `step`, so only these exact classes are compiled.
_RULES: dict[type, type[Optimizer]] = {
    torch.optim.SGD: SGD,
    torch.optim.Adam: Adam,
    torch.optim.AdamW: Adam,
    torch.optim.RMSprop: RMSprop,
}
# With one of these options, PyTorch's update does more than arithmetic, or refuses to run on the CPU.
_UNCOMPILED_OPTIONS = ("differentiable", "capturable")


class _Slot:
    """A tensor of `optimizer.state`. If PyTorch has none yet, it starts at zero and is handed over when written."""

    def __init__(self, parameter: TorchTensor, name: str, count_type: DType) -> None:
        self._parameter, self._name, self.weight = parameter, name, parameter._storage
        # PyTorch keeps some counts on the CPU, but takes them on the card too, where a step need not wait for them.
        form = ((), count_type, None) if name == "step" else (self.weight.shape, self.weight.dtype, self.weight.order)
        self.storage = zeros_on(parameter._source.device, *form, "optimizer")
        self.source: Any = None
        self._address = self._version = 0

    def refresh(self, state: dict[str, Any] | None) -> bool:
        """Follow PyTorch's entry. Return whether it has appeared or gone."""
        found: Any = None if state is None else state.get(self._name)
        storage = self.storage
        has_switched = (found is None) != (self.source is None)
        if found is None and has_switched:
            rebind(storage, None)
        elif found is not None and (found is not self.source or found.data_ptr() != self._address):
            assert state is not None
            weight = self._parameter._source
            like = weight.new_empty((), dtype=torch_dtype(storage.dtype)) if self._name == "step" else weight
            found = state[self._name] = with_layout_of(like, torch.as_tensor(found))
            rebind(storage, found)
            self._address = found.data_ptr()
        self.source, self._version = found, storage.version
        return has_switched

    def publish(self, states: dict[Any, dict[str, Any]]) -> None:
        if self.source is None and self.storage.version != self._version:
            source = self._parameter._source
            dtype = None if self._name == "step" else source.dtype
            self.source = to_torch(Tensor._from_storage(self.storage), dtype, source.device)
            states[source][self._name], self._address = self.source, self.source.data_ptr()


class TorchOptimizer(Optimizer):
    """Stands for a PyTorch optimizer. `refresh` comes before each update, and `publish` after it.

    If the update cannot be compiled, the program leaves gradients, and `step_in_torch` hands them to the optimizer.
    """

    def __init__(self, source: torch.optim.Optimizer) -> None:
        self.source, self._kind = source, _RULES.get(type(source))
        parameters = inspect.signature(self._kind).parameters.values() if self._kind else ()
        self.defaults = {x.name: x.default for x in parameters if x.name != "params"}
        if self._kind is Adam:
            self.defaults["decoupled_weight_decay"] = False
        self._state = {}
        self._slots: dict[tuple[TorchTensor, str], _Slot] = {}
        self._gradients: dict[Parameter, Storage] = {}
        # The memory of the gradients that PyTorch was last given, for as long as it refers to them.
        self._handed_over: dict[Parameter, weakref.ref[torch.UntypedStorage]] = {}
        self._held: dict[int, TorchTensor] = {}
        self.row_counts = RowCounts() if isinstance(source, torch.optim.SparseAdam) else None
        self.refresh()

    def refresh(self) -> None:
        source = self.source
        everything = _all(source)
        self._held = {id(x): self._held[id(x)] if id(x) in self._held else trainable(x) for x in everything}
        for held in self._held.values():
            held.refresh()
        if self.row_counts:
            self.row_counts.follow_zero_grad()
        # A group may have further keys, which PyTorch ignores even if one of our optimizers has such an option.
        options = [name for name in self.defaults if name in source.defaults]
        self.param_groups = [
            self.defaults
            | {name: plain_numbers(group[name]) for name in options if name in group}
            | {"params": [self._held[id(x)] for x in group["params"]]}
            for group in source.param_groups
        ]
        self.is_compiled = (
            self._kind is not None
            and len(self._held) == len(everything)  # PyTorch updates a parameter as often as it is listed.
            and not any(group.get(name) for group in source.param_groups for name in _UNCOMPILED_OPTIONS)
            and _has_plain_step(source)
        )
        self._slots = {key: slot for key, slot in self._slots.items() if slot.weight is key[0]._storage}
        for (parameter, _), slot in self._slots.items():
            if slot.refresh(source.state.get(parameter._source)):
                self._note_momentum(parameter, slot)

    def _note_momentum(self, parameter: Parameter, slot: _Slot) -> None:
        # PyTorch's SGD has no count, and knows its first step by the missing buffer, which is its only slot.
        if self._kind is SGD:
            slot_storage(super()._slot(parameter, "momentum_steps")).write(slot.source is not None)

    def publish(self) -> None:
        for parameter in self._held.values():
            parameter.publish()
        for slot in self._slots.values():
            slot.publish(self.source.state)
        self.source._opt_called = True  # PyTorch's schedulers warn if they are stepped before this is set.

    def _signature(self) -> Hashable:
        return self.is_compiled, super()._signature()

    def _validate(self, group: Mapping[str, Any]) -> None:
        """Accept any options. PyTorch has checked those of its constructor, and checks none that are set later."""

    def _rule(self, options: TracedOptions) -> Callable[..., None]:
        assert self._kind is not None
        return (AdamW if self._kind is Adam and options.decoupled_weight_decay else self._kind)._update

    def _slot(self, parameter: Parameter, name: str) -> Tensor:
        if self._kind is SGD and name != "momentum_buffer":
            return super()._slot(parameter, name)
        assert isinstance(parameter, TorchTensor)
        if (parameter, name) not in self._slots:
            slot = self._slots[parameter, name] = _Slot(parameter, name, self._count_type(parameter))
            slot.refresh(self.source.state.get(parameter._source))
            self._note_momentum(parameter, slot)
        return Tensor._from_storage(self._slots[parameter, name].storage)

    def _count_type(self, parameter: TorchTensor) -> DType:
        """Return the type of `step`: that of the count that PyTorch has, or else of the one that it would make."""
        count = self.source.state.get(parameter._source, {}).get("step")
        usual = torch.float32 if any(x.get("fused") for x in self.source.param_groups) else torch.get_default_dtype()
        return float64 if getattr(count, "dtype", usual) == torch.float64 else float32

    def _trace_update(
        self, trace: Trace, gradients: Mapping[Parameter, Tensor], layers: Mapping[Parameter, str]
    ) -> None:
        if self.is_compiled:
            return super()._trace_update(trace, gradients, layers)
        for parameter, gradient in gradients.items():
            weight, old = parameter._storage, self._gradients.get(parameter)
            if old is None or _form(old) != _form(weight):
                device = parameter._source.device if isinstance(parameter, TorchTensor) else CPU
                self._gradients[parameter] = zeros_on(device, weight.shape, weight.dtype, weight.order, "gradient")
            trace.write(self._gradients[parameter], gradient._as_node(trace))

    def step_in_torch(self, compute: Callable[[], Any], loss_of: Callable[[Any], Any]) -> Any:
        """Let PyTorch update on the gradients that `compute` leaves, and return the first result of `compute`."""
        results = []

        def closure() -> Any:
            for parameter in self._gradients:
                parameter._grad = None
            self.refresh()
            self._leave_kept_gradients()
            versions = {parameter: storage.version for parameter, storage in self._gradients.items()}
            results.append(compute())
            for parameter, storage in self._gradients.items():
                if storage.version != versions.get(parameter, 0):
                    parameter._grad = Tensor._from_storage(storage)
            for parameter in self._held.values():
                if parameter in self._gradients and (gradient := parameter._source.grad) is not None:
                    self._handed_over[parameter] = weakref.ref(gradient.untyped_storage())
            return loss_of(results[-1])

        try:
            if self.needs_closure:
                self.source.step(closure)
            else:
                closure()
                self.update_in_torch()
        finally:
            for parameter in self._gradients:
                parameter._grad = None
        return results[0]

    def update_in_torch(self) -> None:
        """Let PyTorch update on the gradients that are in `.grad`."""
        if self.row_counts:
            self.row_counts.make_sparse(_all(self.source))
        self.source.step()

    def _leave_kept_gradients(self) -> None:
        """Move to new memory wherever PyTorch has kept an earlier gradient, which the next run must not overwrite."""
        while self._handed_over:
            parameter, memory = self._handed_over.popitem()
            if memory() is not None:
                rebind(self._gradients[parameter], None)

    @property
    def needs_closure(self) -> bool:
        """Whether the optimizer evaluates the loss itself, as L-BFGS does."""
        closure = inspect.signature(self.source.step).parameters.get("closure")
        return closure is not None and closure.default is closure.empty


_form = attrgetter("shape", "dtype", "order", "gpu")


def _all(source: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in source.param_groups for parameter in group["params"]]


def _has_plain_step(source: torch.optim.Optimizer) -> bool:
    """Return whether `step` is the class's own, with no hook. A scheduler wraps it only to note that it was called."""
    is_own = "step" not in vars(source) or hasattr(source.step, "_wrapped_by_lr_sched")
    hooks = [*source._optimizer_step_pre_hooks.values(), *source._optimizer_step_post_hooks.values()]
    hooks += [*torch_optimizers._global_optimizer_pre_hooks.values()]
    hooks += [*torch_optimizers._global_optimizer_post_hooks.values()]
    return is_own and all(getattr(hook, "__module__", "").startswith("gradkiln.") for hook in hooks)
