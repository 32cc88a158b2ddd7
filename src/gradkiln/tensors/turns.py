"""Threads that trace the same module take turns, since a trace leaves its own values in a module until it ends."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from gradkiln.runtime.line import Line
from gradkiln.tensors.watch import Watch


@dataclass(eq=False)
class _Claim:
    modules: set[int]


_tracing = Line[_Claim](lambda one, other: not one.modules.isdisjoint(other.modules))


@contextmanager
def watching_in_turn(values: Sequence[Any]) -> Iterator[Watch]:
    """A watch on `values`. Meanwhile no other thread traces a module that they lead to."""
    watch = Watch(*values)
    claim = _Claim(set(map(id, watch.objects)))
    try:
        _tracing.join(claim)
        # It may have seen a module in the middle of another thread's trace.
        yield Watch(*values) if watch.modules_have_changed() else watch
    finally:
        _tracing.leave(claim)
