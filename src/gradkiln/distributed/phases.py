"""Cuts a shard's graph into phases, which are separated by rounds of all-reduces."""

import zlib
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from gradkiln.distributed.all_reduce import AllReduceSpec
from gradkiln.distributed.shard import AllReduce, Shard
from gradkiln.graph.graph import Phase
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops.batch_split import cannot_split
from gradkiln.sizes.evaluation import with_numbers


@dataclass(frozen=True)
class Rounds:
    """`specs` lists the all-reduces after each phase. `result_phase` ends the forward pass, and none follows it."""

    specs: tuple[tuple[AllReduceSpec, ...], ...]
    result_phase: int

    def at(self, value_of: Callable[[Any], Any]) -> "Rounds":
        """Return the rounds with the shapes of one run."""
        return Rounds(with_numbers(self.specs, value_of), self.result_phase)

    @cached_property
    def digest(self) -> int:
        """A checksum, which ranks compare."""
        return zlib.crc32(repr(self).encode())


def spec_of(all_reduce: Node) -> AllReduceSpec:
    assert isinstance(all_reduce.op, AllReduce)
    return all_reduce.op.spec


def _schedule(roots: Collection[Node], earliest: int, sent: dict[Node, int]) -> None:
    """Add to `sent` the first phase that can compute the operand of each all-reduce that the roots need."""
    ready: dict[Node, int] = {}
    for node in ancestors(roots):
        ready[node] = max((ready[operand] for operand in node.inputs), default=0)
        if isinstance(node.op, AllReduce):
            ready[node] = sent.setdefault(node, max(ready[node], earliest)) + 1


def cut_into_phases(
    shard: Shard, device: int, outputs: Collection[Node], states: Collection[Node], gradients: Collection[Node]
) -> tuple[list[Phase], Rounds]:
    """Return phases that write only the send buffers of `device`. `states` and `gradients` are all-reduce nodes."""
    checked = ancestors(node for check in shard.trace.checks for node in (check.failed, check.culprit))
    if any(isinstance(node.op, AllReduce) for node in checked):
        raise cannot_split("an index or an integer divisor is computed from a sum over the batch")
    sent: dict[Node, int] = {}  # The phase that writes the send buffer of each all-reduce.
    _schedule([*outputs, *states], 0, sent)
    result_phase = max(sent.values(), default=-1) + 1
    _schedule(gradients, result_phase + 1, sent)
    last = max([result_phase, *sent.values()])
    sent.update(dict.fromkeys(gradients, last))  # No phase reads the gradients, so they can share the last round.

    phases = [Phase(list(outputs) if number == result_phase else []) for number in range(last + 1)]
    specs: list[list[AllReduceSpec]] = [[] for _ in phases]
    for node in sorted(sent, key=lambda node: spec_of(node).name):
        send_buffer = shard.buffer(spec_of(node), device)
        phases[sent[node]].writes[send_buffer] = node.inputs[1]
        specs[sent[node]].append(spec_of(node))
    return phases, Rounds(tuple(map(tuple, specs)), result_phase)
