"""Asks Dynamo for a graph in which every axis may vary, once it has seen any of a function's axes vary.

Dynamo would free one axis at a time, and compile in the others as constants, which no program could then vary. The
record that this changes is the one that Dynamo keeps for that function, as `mark_dynamic` does.
"""

from collections.abc import Hashable
from typing import Any

import torch

from gradkiln.jit.signatures import ByIdentity


def _translator() -> Any:
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


def _record() -> Any:
    from torch._dynamo import pgo

    translator = _translator()
    return pgo.get_code_state()[pgo.CodeId.make(translator.f_code, translator.closure)]


def function_being_compiled() -> Hashable:
    """Return what tells the function that Dynamo is compiling from all others, until `torch.compiler.reset`."""
    return ByIdentity(object() if _translator() is None else _record())


def frees_axes_at_once() -> bool:
    """Return whether the user has passed `dynamic=True`."""
    return _translator() is not None and not torch._dynamo.config.assume_static_by_default


def restart_with_all_axes(graph: torch.fx.GraphModule) -> None:
    """Make Dynamo trace the function again if some axes of its inputs vary, but not all. Otherwise return."""
    from torch._dynamo import exc, pgo

    if _translator() is None or not torch._dynamo.config.automatic_dynamic_shapes:
        return
    # It has no entry for an input whose shape Dynamo keeps fixed, such as a parameter.
    records = _record().automatic_dynamic
    sources = (getattr(node, "_dynamo_source", None) for node in graph.graph.nodes if node.op == "placeholder")
    entries = (records[source.name] for source in sources if source is not None and source.name in records)
    tensors = [entry for entry in entries if isinstance(entry.size, tuple)]
    if {size is pgo.auto_dynamic for entry in tensors for size in entry.size} == {True, False}:
        for entry in tensors:
            entry.size = (pgo.auto_dynamic,) * len(entry.size)
        raise exc.TensorifyScalarRestartAnalysis  # This is the one restart that Dynamo takes from a backend.
