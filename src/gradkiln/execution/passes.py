"""The compiled forward and backward pass of an executor in one mode."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

from gradkiln._dtypes import Array
from gradkiln.execution.pool import Pool
from gradkiln.execution.segments import Segment
from gradkiln.graph.node import Node
from gradkiln.runtime.device import Device
from gradkiln.runtime.program import Program
from gradkiln.runtime.report import Memory, Plan
from gradkiln.runtime.selection.chooser import PolicyChooser
from gradkiln.runtime.storage import Storage


class Passes:
    def __init__(
        self,
        segments: Sequence[Segment],
        states: Mapping[Node, Storage],
        feeds: Sequence[Node],
        pool: Pool,
        choosers: Mapping[Device, PolicyChooser],
        fused: bool,
    ) -> None:
        self._programs: list[Program] = []
        self._transfers = [segment.transfers for segment in segments]
        self._checks = [segment.late_checks for segment in segments]
        self.storages = {storage for segment in segments for storage in segment.states.values()}
        earlier = Counter[Device]()
        for segment in segments:
            arena, derived = pool.arenas(segment.device, earlier[segment.device])
            earlier[segment.device] += 1
            graph, chooser = replace(segment.graph(), fused=fused), choosers.get(segment.device)
            self._programs.append(
                Program(graph, feeds, {**states, **segment.states}, segment.device, arena, chooser, derived)
            )

    def reads(self, node: Node) -> bool:
        return any(program.reads(node) for program in self._programs)

    def forward(self, feeds: Sequence[Array | float]) -> None:
        for program, transfers in zip(self._programs, self._transfers, strict=True):
            for source, target in transfers[0]:
                target.write(source.array)
            program.run(feeds)

    def backward(self, heads: Mapping[Node, Storage]) -> None:
        with ExitStack() as stack:
            for program, transfers, checks in reversed(
                list(zip(self._programs, self._transfers, self._checks, strict=True))
            ):
                for source, target in transfers[1]:
                    target.write(source.array)
                stack.enter_context(program.bound(heads))
                found = program.run(phase=1)
                for check, failed, culprit in zip(checks, found[::2], found[1::2], strict=True):
                    if failed.array:
                        raise check.complain(int(culprit.array))

    def plan(self, arguments: int, buffers: int, gradients: int) -> Plan:
        plans = [program.plan() for program in self._programs]
        derived, arena = sum(plan.memory.derived for plan in plans), sum(plan.memory.arena for plan in plans)
        kernels = [kernel for plan in plans for kernel in plan.kernels if not kernel.backward]
        kernels += [kernel for plan in reversed(plans) for kernel in plan.kernels if kernel.backward]
        return Plan(
            memory=Memory(
                parameters=arguments, buffers=buffers, gradients=gradients, optimizer=0, derived=derived, arena=arena
            ),
            kernels=tuple(kernels),
            tensors=tuple(tensor for plan in plans for tensor in plan.tensors),
            _live_bytes=sum(plan._live_bytes for plan in plans),
        )
