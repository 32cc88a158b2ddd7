"""Lowers a finished trace to the graph that the compiler takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gradkiln.graph.graph import Graph, Phase
from gradkiln.graph.node import Node
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.scope import SizeScope
from gradkiln.tensors.context import Trace


@dataclass(frozen=True)
class Extension:
    """What training or sharding adds to a traced function, besides the nodes that it records in the trace."""

    later_phases: Sequence[Phase] = ()
    # The state that every step changes, perhaps in another program such as the update. `lower` does not freeze it.
    trained: Sequence[Storage] = ()
    # This says how a shard's program fits together with the others. The cache keeps it with the program.
    layout: Any = None


def is_frozen(storage: Storage, changes: bool, *, constant: bool = False) -> bool:
    """Return whether a program may cache what it derives from this state: a weight or constant that no step changes."""
    # Such memory, a PyTorch parameter's for example, can be written without a change of its version.
    is_shared = storage.exposed or storage.is_borrowed
    return (constant or (storage.role in ("parameter", "buffer") and not is_shared)) and not changes


def lower(
    trace: Trace, outputs: list[Node], extension: Extension, scope: SizeScope | None = None
) -> tuple[Graph, dict[Node, Storage]]:
    """Return the graph of a trace, and the storage of each of its state inputs."""
    changing = {*trace.writes, *extension.trained}
    states = {node: storage for storage, node in trace.states.items()}
    frozen = frozenset(node for node, storage in states.items() if is_frozen(storage, storage in changing))
    first = Phase(outputs, {trace.states[storage]: value for storage, value in trace.writes.items()})
    return Graph(
        [first, *extension.later_phases], trace.checks, frozen=frozen, scope=scope if scope and scope.symbols else None
    ), states
