"""Lets PyTorch's transformer modules take a mask that is not known until the step runs.

Unless they are told, they compare the mask with a causal one. The answer only picks a faster kernel, and "no" is always
safe, because the mask itself is then applied.
"""

import sys
import traceback
from typing import Any

import torch
from torch.nn.modules import transformer

from gradkiln.frontends.torch.concrete import DataDependenceError, sizes_under
from gradkiln.sizes.scope import has_symbols

_COMPARISON = transformer._detect_is_causal_mask.__code__


def _is_comparing() -> bool:
    return any(frame.f_code is _COMPARISON for frame, _ in traceback.walk_stack(sys._getframe()))


def truth_of(tracer: Any, tensor: torch.Tensor) -> bool:
    """Stand in for `bool(tensor)`. In that comparison, a mask of unknown values or size counts as not causal."""
    if has_symbols() and _is_comparing():
        with tracer.suspended():
            if sizes_under(tracer.value_of(tensor).tensor):
                return False
    try:
        return bool(tensor)
    except DataDependenceError:
        if _is_comparing():
            return False
        raise
