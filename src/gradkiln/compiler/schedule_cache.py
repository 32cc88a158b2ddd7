"""Keeps schedules in the disk cache, so that a program that was compiled before only has to be traced.

An entry holds JSON, a zero byte, and the constants that the passes made, all compressed. Nodes are stored as numbers:
those of the traced graph come first, then those that the passes made. Run-time sizes are stored as the source of a
function that computes them from the graph's symbols.
"""

from __future__ import annotations

import io
import json
import math
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache
from operator import attrgetter
from typing import Any

import numpy as np

from gradkiln.backends import code_cache
from gradkiln.compiler.fingerprint import fingerprint
from gradkiln.compiler.schedule import SIZE_TABLE, Jump, Launch, MemoryBlock, Schedule, display_name
from gradkiln.graph.graph import Check, Graph, Phase
from gradkiln.graph.node import Node, Operator, Origin
from gradkiln.ops.constants import Constant
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.evaluation import compiled, source_for

# A smaller graph compiles too quickly to be worth caching, and larger constants would crowd the cache.
_MIN_NODES = 100
_MAX_CONSTANT_BYTES = 16 << 20
_name_of = cache(attrgetter("name"))  # NumPy works out a type's name in Python, each time.


@dataclass(eq=False)
class _Placeholder(Operator):
    """The operator of a node that was read from the cache, of which only the name is stored."""

    name: str = ""


class ScheduleCacheEntry:
    def __init__(self, name: str, graph: Graph, numbers: dict[Node, int]) -> None:
        self._name, self._graph, self._numbers = name, graph, numbers

    @staticmethod
    def of(graph: Graph, context: str | None) -> ScheduleCacheEntry | None:
        nodes = dict.fromkeys([*graph.nodes(), *(x for phase in graph.phases for x in phase.writes), SIZE_TABLE])
        numbers = {node: number for number, node in enumerate(nodes)}
        name = fingerprint(graph, numbers, context) if context and len(nodes) >= _MIN_NODES else None
        return ScheduleCacheEntry(f"s{name}", graph, numbers) if name else None

    def write(self, schedule: Schedule) -> None:
        numbers, sources = dict(self._numbers), dict[str, int]()

        def numbered(nodes: Iterable[Node]) -> list[int]:
            return [numbers.setdefault(node, len(numbers)) for node in nodes]

        def encoded(x: Launch | Jump) -> dict[str, Any]:
            fields = vars(x) | {"arguments": numbered(x.arguments)}
            if isinstance(x, Launch):
                fields["source"] = sources.setdefault(x.source, len(sources))
                fields["origin"] = x.origin.layer, x.origin.backward, x.origin.algorithm
                fields["shifts"] = numbered(x.shifts), list(x.shifts.values())
            return fields

        blocks, graph = (schedule.arena, schedule.derived, schedule.saved), schedule.graph
        record = {
            "commands": list(map(encoded, schedule.commands)),
            "sources": list(sources),
            "phases": [(numbered(x.outputs), numbered(x.writes), numbered(x.writes.values())) for x in graph.phases],
            "checks": [numbered([check.failed, check.culprit]) for check in graph.checks],
            "blocks": [(numbered(x.offsets), list(x.offsets.values()), x.nbytes) for x in blocks],
            "lists": list(map(numbered, (schedule.read, schedule.buffers))),
            "overwrites": (numbered(schedule.overwrites), numbered(schedule.overwrites.values())),
            "sizes": (schedule.scratch_bytes, schedule.peak_of_live_bytes, schedule.numbers),
            "live_ranges": (numbered(schedule.live_ranges), list(schedule.live_ranges.values())),
        }
        traced = {id(node.op): number for node, number in self._numbers.items()}
        arrays = []

        def described(node: Node) -> tuple[Any, ...]:
            """Describe a node. Its operator is a name, a traced constant's number, or None for a stored constant."""
            op = traced.get(id(node.op)) if isinstance(node.op, Constant) else display_name(node) or node.op.name
            if op is None and isinstance(node.op, Constant):
                arrays.append(np.broadcast_to(node.op.array, node.shape).astype(node.dtype, copy=False))
            return op, node.shape, _name_of(node.dtype), node.order, (node.origin.layer, node.origin.backward)

        record["nodes"] = list(map(described, list(numbers)[len(self._numbers) :]))
        if sum(array.nbytes for array in arrays) <= _MAX_CONSTANT_BYTES:
            pieces = [self._as_json(record).encode(), b"\0", *(array.tobytes() for array in arrays)]
            code_cache.write(self._name, zlib.compress(b"".join(pieces), 1))

    def _as_json(self, record: dict[str, Any]) -> str:
        """Return two lines: the source that computes the record's run-time sizes, and the record."""
        sizes: dict[Any, int] = {}

        def encoded(number: Any) -> Any:
            return {"size": sizes.setdefault(number, len(sizes))} if is_dynamic(number) else int(number)

        text = json.dumps(record, default=encoded)
        return f"{json.dumps(self._graph.scope and source_for(self._graph.scope, sizes))}\n{text}"

    def _from_json(self, lines: bytes) -> Any:
        (source, text), scope = lines.split(b"\n"), self._graph.scope
        if scope is None:
            return json.loads(text)
        sizes = compiled(json.loads(source), symbolic=True)(*scope.symbols.values())
        return json.loads(text, object_hook=lambda fields: sizes[fields["size"]] if "size" in fields else fields)

    def read(self) -> Schedule | None:
        if (entry := code_cache.read(self._name)) is None:
            return None
        text, _, rest = zlib.decompress(entry).partition(b"\0")
        record, constants, nodes = self._from_json(text), io.BytesIO(rest), list(self._numbers)
        for name, shape, dtype, order, origin in record["nodes"]:
            op, dtype = nodes[name].op if isinstance(name, int) else _Placeholder(name), np.dtype(dtype)
            if name is None:
                op = Constant(np.frombuffer(constants.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape))
            nodes.append(Node(op, (), shape, dtype, None if order is None else tuple(order), Origin(*origin)))

        def nodes_at(numbers: Iterable[int]) -> list[Node]:
            return [nodes[number] for number in numbers]

        def keyed(keys: Iterable[int], values: Iterable[Any]) -> dict[Node, Any]:
            return dict(zip(nodes_at(keys), values, strict=True))

        def decoded(fields: dict[str, Any]) -> Launch | Jump:
            fields["arguments"] = nodes_at(fields["arguments"])
            if "source" not in fields:
                return Jump(**fields)
            fields["source"], fields["origin"] = record["sources"][fields["source"]], Origin(*fields["origin"])
            fields["shifts"] = keyed(*fields["shifts"])
            return Launch(**fields)

        phases = [Phase(nodes_at(outputs), keyed(keys, nodes_at(values))) for outputs, keys, values in record["phases"]]
        pairs = zip(record["checks"], self._graph.checks, strict=True)
        checks = [Check(nodes[failed], nodes[culprit], check.make_error) for (failed, culprit), check in pairs]
        arena, derived, saved = (MemoryBlock(keyed(keys, starts), size) for keys, starts, size in record["blocks"])
        read, buffers = map(nodes_at, record["lists"])
        scratch, peak, table = record["sizes"]
        overwrites = dict(zip(*map(nodes_at, record["overwrites"]), strict=True))
        graph = replace(self._graph, phases=phases, checks=checks)
        commands = list(map(decoded, record["commands"]))
        spans = {node: (first, last) for node, (first, last) in keyed(*record["live_ranges"]).items()}
        return Schedule(graph, read, commands, arena, scratch, peak, derived, saved, buffers, overwrites, spans, table)
