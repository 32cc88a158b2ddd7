"""Taking all that a run needs from the caller now, so that it can be made later."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradkiln._errors import UsageError
from gradkiln.runtime import queues
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.generator import generator
from gradkiln.tensors.specialize import Call, Specialization


def captured(values: Sequence[Any]) -> list[Any]:
    queues.take_turn(*(value.whole for value in values if isinstance(value, Storage)))
    return [x.snapshot() if isinstance(x, Storage) else x.copy() if isinstance(x, np.ndarray) else x for x in values]


def submit(found: Specialization, call: Call) -> queues.Run:
    """Queue the run, with the inputs, learning rate and random keys of this moment."""
    if found.changed:
        raise UsageError("a submitted run cannot change an argument in place, since it works on a copy. Use clone().")
    inputs = captured(generator.take(partial(found.inputs, call), found.draws)[0])
    work = partial(replace(found, feeds=[], draws=False).run, Call([], inputs))
    return queues.submit([found.program._device], found.program.use(), work)
