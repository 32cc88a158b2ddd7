"""Taking all that a run needs from the caller now, so that it can be made later."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from gradkiln._errors import UsageError
from gradkiln.tensors.generator import generator
from gradkiln.tensors.specialize import Call, Specialization


def captured(values: Sequence[Any]) -> list[Any]:
    return [value.copy() if isinstance(value, np.ndarray) else value for value in values]


def deferred(found: Specialization, call: Call) -> Callable[[], Any]:
    """The run, with today's inputs, learning rate and random keys."""
    if found.changed:
        raise UsageError("a submitted run cannot change an argument in place, since it works on a copy. Use clone().")
    inputs = captured(found.inputs(call))
    generator.calls += found.draws
    return partial(replace(found, feeds=[], draws=False).run, Call([], inputs))
