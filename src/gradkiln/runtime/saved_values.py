"""`SavedValues`: the activations of one pending backward pass."""

from collections.abc import Sequence
from typing import Any

from gradkiln.compiler.schedule import MemoryBlock


class SavedValues:
    """The values that one run of a program's first phase leaves for its later phases. Dropping it frees them."""

    def __init__(self, program: object) -> None:
        self.program = program
        # The first run allocates the memory, in several pieces if a GPU limits their size.
        self.buffers: Sequence[Any] | None = None
        # These are the places of the values in that memory, and the run-time sizes of the run.
        self.block = MemoryBlock({}, 0)
        self.sizes: tuple[int, ...] = ()
        self.finished_phases = 0
