"""Pauses garbage collection: tracing and the passes make many objects and few cycles, and a collection walks all."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

from gradkiln._system import at_fork

_MANY_OBJECTS = 100_000
_paused = False


@contextmanager
def gc_paused() -> Iterator[None]:
    global _paused
    # Only the thread that finds the collector on turns it off. Otherwise two threads could leave it off for good.
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
        if gc.get_count()[0] > _MANY_OBJECTS:
            gc.collect(1)  # The survivors go straight to the oldest generation, and so are walked once and not twice.
    finally:
        gc.enable()
        _paused = False


def _resume() -> None:
    global _paused
    if _paused:
        gc.enable()
    _paused = False


# The thread that was compiling does not exist in a forked child, so it cannot resume collection there.
at_fork(after_in_child=_resume)
