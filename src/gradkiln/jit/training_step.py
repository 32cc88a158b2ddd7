"""A compiled training step, which runs whole or as forward, backward and update."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

from gradkiln._errors import UsageError
from gradkiln.graph.graph import Phase
from gradkiln.graph.node import Node, Origin, attributed_to
from gradkiln.jit.cache import CompileOptions, TraceCache
from gradkiln.jit.function import Invocation, ProgramCall
from gradkiln.jit.lower import Extension
from gradkiln.ops.elementwise import add
from gradkiln.runtime import queues
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import Trace, active
from gradkiln.tensors.parameter import Parameter

_BACKWARD_PHASE = 1


class Objective(Protocol):
    """What a step computes: a loss, its gradients and an update. `name` and `roots` are as for a `TraceCache`."""

    name: str
    roots: Iterable[Any]

    def loss(self, /, *batch: Any, **keywords: Any) -> Any:
        """Run the user's loss function."""

    def gradients(self, trace: Trace, result: Any, seed: Callable[[Node], float] = ...) -> dict[Parameter, Node]:
        """Record the gradient of each trained parameter. `seed` returns the gradient of the loss itself."""

    def update(self, trace: Trace, gradients: dict[Parameter, Node]) -> None:
        """Record the optimizer's update."""

    def parameters(self) -> Sequence[Parameter]:
        """Return the optimizer's parameters."""

    def update_key(self) -> Hashable:
        """Return the settings of the optimizer that a recorded update depends on."""


@dataclass(eq=False)
class PendingBackward:
    """A backward pass that is ready to run, because its forward pass has finished."""

    parameters: Sequence[Parameter]
    # This returns the current versions of the state that the backward pass reads.
    versions: Callable[[], object]
    versions_at_forward: object
    # This adds to each parameter's `.grad`, which must exist.
    run: Callable[[], None]

    def require_unchanged(self) -> None:
        queues.finish_runs()  # Another trainer's submitted step may be about to change a weight.
        if self.versions() != self.versions_at_forward:
            raise UsageError("a weight or tensor that the gradients need has changed since forward(). Run it again.")
        if not all(parameter.requires_grad for parameter in self.parameters):
            raise UsageError("a parameter has been frozen since forward(). Run it again.")


class TrainingStep:
    """A step on one device, where it is one program, so that the update can fuse with the gradients' kernels.

    The data-parallel step overrides `prepare` and `forward`. A separate `update` always runs on one device.
    """

    def __init__(self, objective: Objective, options: CompileOptions) -> None:
        self._objective, self._arena = objective, options.arena
        cache = partial(TraceCache, options, objective.loss, objective.name, objective.roots)
        self._whole = cache(extend=partial(_add_update, objective))
        self._forwards = cache(extend=partial(_add_backward, objective))
        update = partial(_update_from_slots, objective)
        self._updates = TraceCache(options, update, "the update", [], strict_policy=False)

    def refresh(self) -> None:
        """Take in changes to state that another library holds. A trainer calls this before anything else."""

    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Invocation:
        """Return a whole step on this batch."""
        return self._whole.prepare(method, args, kwargs, self._objective.update_key())

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, PendingBackward]:
        """Run the forward pass, and return its result and the backward pass."""
        call = self._forwards.prepare("forward", args, kwargs, self._objective.update_key())
        result, versions = call.run(), partial(call.program.versions_read, _BACKWARD_PHASE)
        # The backward pass must not keep the batch alive.
        backward = partial(_run_backward, ProgramCall(call.specialization, [], []))
        return result, PendingBackward(list(call.specialization.gradient_slots), versions, versions(), backward)

    def update(self, parameters: Sequence[Parameter]) -> None:
        """Apply the optimizer to these parameters, each of which has a `.grad`."""
        call = self._prepare_update(parameters)
        queues.synchronize(self._arena)  # A submitted step may be using this program's gradient slots.
        with call.with_gradients(grad_storage):
            call.run()

    def _prepare_update(self, parameters: Sequence[Parameter]) -> ProgramCall:
        return self._updates.prepare("update", tuple(parameters), {}, self._objective.update_key())


def grad_storage(parameter: Any) -> Storage:
    """Return the storage of `.grad`. It is new after each update, since the user may still hold the old `.grad`."""
    return parameter._grad._storage


def _run_backward(call: ProgramCall) -> None:
    with call.with_gradients(grad_storage):
        call.program.run(phase=_BACKWARD_PHASE)


def _add_update(objective: Objective, trace: Trace, result: Any) -> Extension:
    objective.update(trace, objective.gradients(trace, result))
    return Extension()


def _add_backward(objective: Objective, trace: Trace, result: Any) -> Extension:
    gradients, sums = objective.gradients(trace, result), {}
    for parameter, gradient in gradients.items():
        slot = trace.gradient_slot(parameter, parameter._storage)
        with attributed_to(Origin(gradient.origin.layer, backward=True)):
            sums[slot] = add(slot, gradient)
    return Extension([Phase(writes=sums)], [parameter._storage for parameter in gradients])


def _update_from_slots(objective: Objective, *parameters: Parameter) -> None:
    trace = active()
    objective.update(trace, {p: trace.gradient_slot(p, p._storage) for p in parameters})
