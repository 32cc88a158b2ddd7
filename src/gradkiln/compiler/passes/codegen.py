"""Generates the source of each distinct kernel once, and the commands that launch the kernels."""

import itertools
import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from gradkiln._lru import LruCache
from gradkiln.compiler.compilation import Compilation
from gradkiln.compiler.kernel_signature import KernelSignature, signature_of
from gradkiln.compiler.schedule import SIZE_TABLE, HostLaunch, Jump, Launch, display_name
from gradkiln.graph.node import Node, ancestors
from gradkiln.graph.recurrence import step_operator
from gradkiln.kernels.fusion import FusedBody, Fusion, owner_of
from gradkiln.loops.builder import Builder
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.tapes import Tape
from gradkiln.sizes.dims import is_dynamic, typical

# Source is cached across programs, so that a new batch size, say, reuses the kernels that only touch weights.
_MAX_CACHED_CHARACTERS = 8 << 20


class _Code(NamedTuple):
    source: str
    tasks: int
    threads: int
    scratch_bytes: int
    # The index of each argument in `KernelSignature.owners`.
    owner_indices: tuple[int, ...]
    # Where the kernel's size table starts in that of the schedule, if it has one.
    first_number: int | None


_recent_code = LruCache[Hashable, _Code](_MAX_CACHED_CHARACTERS)


def codegen(c: Compilation) -> None:
    generator, commands = _Generator(c), c.schedule.commands
    repeats = 1  # The enclosing loops launch the current kernel this many times.
    # The step and trip count of each enclosing ragged loop, if the backend unrolls loops. The trip count is data, so
    # every step is launched, and a kernel returns at once unless the step is below the trip count.
    predicates: list[list[Node]] = []
    for item, stage in c.kernels:
        if isinstance(item, Fusion):
            commands.append(generator.launch(item, stage, repeats, predicates))
            continue
        assert item.loop.anchor is not None
        arguments = list(item.loop.anchor.inputs[:2])
        step = step_operator(arguments[0])
        commands.append(Jump(item.ends, step.reverse, step.count, arguments, stage))
        repeats = repeats // step.count if item.ends else repeats * step.count
        if c.backend.unrolls_loops and arguments[0].inputs:
            predicates = predicates[:-1] if item.ends else [*predicates, arguments]
    if c.graph.scope is None:
        c.schedule.scratch_bytes = max((launch.scratch_bytes for launch in c.schedule.launches), default=0)


class _Generator:
    def __init__(self, c: Compilation) -> None:
        self._overwrites, self._backend, self._context = c.overwrites, c.backend, c.backend.code_context or object()
        self._generated: dict[Hashable, _Code] = {}
        self._numbers = c.schedule.numbers

    def launch(self, fusion: Fusion, stage: int, repeats: int, predicates: Sequence[Sequence[Node]]) -> Launch:
        if fusion.anchor and isinstance(fusion.anchor.op, HostCall):
            return self._host_launch(fusion.anchor, stage)
        signature = signature_of(fusion, self._overwrites, self._backend.library.alignment)
        key = self._context, signature.key, len(predicates)
        if (code := self._generated.get(key)) is None:
            code = self._generated[key] = _recent_code.get(key) or self._generate(fusion, signature, predicates)
            if code.first_number is None and not is_dynamic(code.tasks):  # Sizes belong to a single program.
                _recent_code.put(key, code, len(code.source))
        table = {} if code.first_number is None else {SIZE_TABLE: code.first_number * SIZE_TABLE.nbytes}
        buffers = (signature.owners[index] for index in code.owner_indices)
        reads = [leaf for leaf in fusion.reads if not isinstance(leaf.op, Tape)]
        # To estimate the bytes read, assume that each step reads one slice of a large operand, and all of a small one.
        positions = typical(repeats * math.prod(fusion.shape))
        return Launch(
            source=code.source,
            tasks=code.tasks,
            threads=code.threads,
            scratch_bytes=code.scratch_bytes,
            arguments=[*itertools.chain(*predicates), *buffers, *table],
            shifts=signature.shifts | table,
            stage=stage,
            name="+".join(dict.fromkeys(filter(None, map(display_name, fusion.members)))) or "copy",
            origin=next(iter(fusion.members)).origin,
            algorithm=_algorithm_of(fusion),
            flops=repeats * sum(member.op.flops(member) for member in fusion.members),
            bytes_read=sum(leaf.nbytes * (repeats if leaf.typical_size < positions else 1) for leaf in reads),
            bytes_written=repeats * sum(output.nbytes for output in fusion.outputs.values()),
        )

    def _host_launch(self, node: Node, stage: int) -> HostLaunch:
        return HostLaunch(
            source="",
            tasks=1,
            threads=1,
            scratch_bytes=0,
            arguments=[owner_of(x, self._overwrites) for x in (*node.inputs, node) if x.size],
            shifts={},
            stage=stage,
            name=node.op.name,
            origin=node.origin,
            algorithm="",
            flops=0,
            bytes_read=sum(operand.nbytes for operand in node.inputs),
            bytes_written=node.nbytes,
            node=node,
        )

    def _generate(self, fusion: Fusion, signature: KernelSignature, predicates: Sequence[Sequence[Node]]) -> _Code:
        k = Builder()
        for predicate in predicates:
            step, steps = (k.load(k.argument(node.dtype), 0) for node in predicate)
            k.proceed_if(step < steps)
        body = FusedBody(k, fusion, self._overwrites, signature.slices)
        self._backend.library.emit(k, body)
        source, indices = self._backend.render(k.kernel), tuple(map(signature.owners.index, body.buffers))
        body.given.clear()  # Its readers refer to the body, and the paused collector would not free that cycle.
        first_number = len(self._numbers) if k.kernel.numbers else None
        self._numbers += k.kernel.numbers
        return _Code(source, k.kernel.tasks, k.kernel.threads, k.kernel.scratch_bytes, indices, first_number)


def _algorithm_of(fusion: Fusion) -> str:
    """Return the algorithm that made the first member, or else that of a recomputed node of the same layer."""
    origin = next(iter(fusion.members)).origin
    if origin.algorithm or fusion.anchor:
        return origin.algorithm
    computed = ancestors(fusion.members, lambda node: node not in fusion.reads and node not in fusion.folds)
    return next((x.origin.algorithm for x in computed if x.origin.algorithm and x.origin.layer == origin.layer), "")
