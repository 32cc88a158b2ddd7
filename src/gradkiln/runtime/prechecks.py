"""Evaluates a program's checks on the host, to know before a run whether it will fail."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gradkiln._dtypes import Array
from gradkiln.graph.concrete import concrete_copies
from gradkiln.graph.graph import Check, Input
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, ancestors
from gradkiln.graph.recurrence import End
from gradkiln.ops.host_call import HostCall
from gradkiln.runtime.executable import Feed
from gradkiln.runtime.run_sizes import RunSizes
from gradkiln.runtime.storage import Storage

# Constants of up to this many elements are computed once. Keeping larger ones would hold too much memory.
_MAX_CACHED_SIZE = 1 << 12


class Prechecks:
    """A graph's checks, such as that of a label's range.

    `are_complete` is false if any needs state, a loop or a host call.
    """

    def __init__(self, checks: Sequence[Check], inputs: Sequence[Node]) -> None:
        nodes = ancestors(node for check in checks for node in (check.failed, check.culprit))
        read = {node for node in nodes if isinstance(node.op, Input)}
        self.are_complete = read <= set(inputs) and not any(isinstance(node.op, End | HostCall) for node in nodes)
        # If any check cannot be evaluated here, all are dropped, since they would keep much of the graph alive.
        self._checks = checks if self.are_complete else []
        self._read = {number: node for number, node in enumerate(inputs) if node in read and self.are_complete}
        # `evaluate` takes longer to order the nodes than to compute them, so they are ordered once.
        self._nodes = [node for node in ancestors([check.failed for check in self._checks]) if node not in read]
        self._constants: dict[Node, Array] = {}
        for node in self._nodes:
            is_small = not node.uses_sizes and node.size <= _MAX_CACHED_SIZE
            if is_small and all(operand in self._constants for operand in node.inputs):
                self._constants[node] = evaluate([node], self._constants)[0]
        self._nodes = [node for node in self._nodes if node not in self._constants]

    def at(self, sizes: RunSizes, inputs: Sequence[Node]) -> "Prechecks":
        """Return the checks of a call with these run-time sizes."""
        copies = concrete_copies(
            [*inputs, *(x for check in self._checks for x in (check.failed, check.culprit))], sizes.of
        )
        checks = [replace(x, failed=copies[x.failed], culprit=copies[x.culprit]) for x in self._checks]
        return Prechecks(checks, [copies[node] for node in inputs])

    def run(self, values: Sequence[Feed]) -> None:
        """Raise the error of the first check that fails on these inputs."""
        arrays = dict(self._constants)
        for number, node in self._read.items():
            arrays[node] = np.asarray(x.array if isinstance(x := values[number], Storage) else x, node.dtype)
        with np.errstate(all="ignore"):
            for node in self._nodes:
                arrays[node] = np.asarray(node.op.reference(node, [arrays[x] for x in node.inputs]), node.dtype)
        for check in self._checks:
            if arrays[check.failed]:
                raise check.make_error(int(evaluate([check.culprit], arrays)[0]))
