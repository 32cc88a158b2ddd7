"""Takes the random keys of PyTorch code from PyTorch's generators, so that `torch.manual_seed` repeats a run."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradkiln._errors import UsageError
from gradkiln.tensors.context import Trace
from gradkiln.tensors.generator import Generator, generator

T = TypeVar("T")


def draw_seed(source: torch.Generator | None = None) -> int:
    device = "cpu" if source is None else source.device
    return int(torch.empty((), dtype=torch.int64, device=device).random_(generator=source))


class GlobalKeys(Generator):
    """Draws one seed from PyTorch's global generator for each call. `calls` stays 0, so only that seed counts."""

    def begin_call(self, fetch: Callable[[], T], draws: bool) -> tuple[T, Any]:
        def seed_and_fetch() -> tuple[T, torch.Tensor]:
            state, self.seed = torch.get_rng_state(), draw_seed()
            return fetch(), state

        # gradkiln's generator provides the lock, and the count by which a resumed run knows how often a step draws.
        (inputs, state), ticket = generator.begin_call(seed_and_fetch, draws)
        return inputs, (ticket, state)

    def undo_call(self, ticket: Any) -> None:
        if ticket is not None and ticket[0] == generator.calls:
            generator.undo_call(ticket[0])
            torch.set_rng_state(ticket[1])


class OwnKeys(Generator):
    """The keys of an operator that was given a `generator`. They are fixed if the traced code has seeded it."""

    def __init__(self, source: torch.Generator, is_seeded: bool) -> None:
        super().__init__(0)
        self._source, self._fixed_seed = source, draw_seed(source) if is_seeded else None
        self._sites: list[int] = []

    def key(self, site: int) -> int:
        seed = draw_seed(self._source) if self._fixed_seed is None else self._fixed_seed
        # Equal states must give equal draws anywhere in the trace, so only the shard, in the high bits, counts.
        if site not in self._sites:
            self._sites.append(site)
        return Generator(seed).key((site >> 32 << 32) + self._sites.index(site))


def last_reseeding(trace: Trace, source: torch.Generator) -> str | None:
    """Return the name of the method by which the traced code last set a generator's state, if it has done so."""
    calls = reversed(trace.observer.reseeded) if trace.observer else ()
    # An operator is given another Python object for the same native generator.
    return next((name for x, name in calls if isinstance(x, torch.Generator) and x._cdata == source._cdata), None)


def require_repeatable(trace: Trace, source: torch.Generator) -> None:
    """Refuse a draw from a generator whose state the traced code has set in a way that a run cannot repeat."""
    method, is_global = last_reseeding(trace, source), source._cdata == torch.default_generator._cdata
    if method == "set_state" or (is_global and method == "manual_seed"):
        raise UsageError(
            "the function sets the state of a random generator and then draws, but a compiled step sets it only once.\n"
            "For the same numbers in every call, draw with generator=torch.Generator().manual_seed(seed)."
        )


global_keys = GlobalKeys(0)
