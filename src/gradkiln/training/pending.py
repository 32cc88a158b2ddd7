"""A forward pass that has had no backward pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gradkiln._errors import UsageError
from gradkiln.runtime import queues
from gradkiln.tensors.parameter import Parameter


@dataclass(eq=False)
class Pending:
    parameters: Sequence[Parameter]
    # The versions of the state that the backward pass reads: as they are now, and as they were.
    versions: Callable[[], object]
    seen: object
    # Adds to each parameter's `.grad`, which must exist.
    backward: Callable[[], None]

    def require_unchanged(self) -> None:
        queues.finish_runs()  # another trainer's may be about to change a weight
        if self.versions() != self.seen:
            raise UsageError("a weight or tensor that the gradients need has changed since forward(). Run it again.")
        if not all(parameter.requires_grad for parameter in self.parameters):
            raise UsageError("a parameter has been frozen since forward(). Run it again.")
