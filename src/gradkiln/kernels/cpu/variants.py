"""Kernels with several variants, of which the host picks one for the sizes of each run.

M blocks can follow the sizes at run time, but the rest of a blocking is code, and so is the algorithm. Far from the
typical sizes another may be much faster: few rows do not repay packing the weights, nor does a tiny image repay
Winograd's transforms. So the cost model is also asked at a few *sample* sizes, and a kernel gets a variant for each
sample at which the others would be slow.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelOp
from gradkiln.kernels.cpu.blocking import Blocking, CpuGemmProblem, Estimate, cheapest
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ceil_div
from gradkiln.sizes.dims import is_dynamic, known_divisor, larger, smaller, typical
from gradkiln.sizes.evaluation import with_numbers
from gradkiln.sizes.size import substituted

# The samples' work, relative to that of the typical sizes.
_SAMPLES, _TYPICAL = (1 / 64, 1 / 8, 1, 8), 2
_MIN_LARGE_SIZE = 128  # A lone symbol is at least this in the largest sample, however small its typical size.
# Each variant takes as long to compile as a kernel, so it must gain this factor at some sample.
_MIN_GAIN, _MAX_VARIANTS = 1.12, 3
_MIN_TASKS = 4  # An M that is smaller than its sample is still cut so as to leave this many tasks.

Candidates = Callable[..., Iterable[Estimate]]


class Option(NamedTuple):
    """A way to compute a node: its estimated cycles at each sample, and its amount of work there and at run time.

    `build` returns the kernel op's node, given a size that is 1 in the runs that use it, and else 0.
    """

    cycles: tuple[float, ...]
    sampled_work: tuple[int, ...]
    work: int
    build: Callable[[int], Node]


def _sampled(p: CpuGemmProblem, scale: float) -> CpuGemmProblem:
    """Return the problem at fixed sizes with about `scale` times the typical work. All its symbols share the change."""
    sizes: list[Any] = [size for size in (p.groups, p.K, p.N, *(axis.size for axis in p.axes)) if is_dynamic(size)]
    symbols, used = sizes[0].scope.symbols, {name for size in sizes for name in size.symbols()}
    least = _MIN_LARGE_SIZE if scale > 1 and len(used) == 1 else 1
    values = {name: max(round(typical(x) * scale ** (1 / len(used))), least) for name, x in symbols.items()}
    sampled: CpuGemmProblem = with_numbers(p, lambda size: max(substituted(size, values), 1))
    return sampled


def _work(p: CpuGemmProblem) -> int:
    return math.prod((p.groups, p.K, p.N, *(axis.points for axis in p.axes)))


@lru_cache(maxsize=1024)
def _best(candidates: Candidates, p: CpuGemmProblem, *settings: bool) -> Estimate:
    return cheapest(candidates(p, *settings))


@lru_cache(maxsize=256)
def _best_of_each_code(
    candidates: Candidates, p: CpuGemmProblem, varies: tuple[bool, bool], *settings: bool
) -> dict[Hashable, Estimate]:
    """Return the best of the blockings that can share code. `varies` says whether M and K are run-time sizes."""
    found: dict[Hashable, Estimate] = {}
    for cycles, plan in candidates(p, *settings):
        blocks = varies[0] or plan.m_blocks.grid, varies[1] or plan.kc
        code = plan.tile.mr, plan.panels, plan.shared_pack, plan.splits > 1, *blocks
        if code not in found or cycles < found[code][0]:
            found[code] = cycles, plan
    return found


def _at_run_time(plan: Blocking, p: CpuGemmProblem) -> Blocking:
    other_tasks = typical(p.groups) * ceil_div(typical(p.N), plan.nc)
    return replace(plan, m_blocks=plan.m_blocks.at_run_time(p.axes, plan.max_points, ceil_div(_MIN_TASKS, other_tasks)))


def estimate(candidates: Candidates, p: CpuGemmProblem, *settings: bool) -> Estimate:
    """Return the best blocking at the typical sizes, with M blocks that follow the real ones."""
    if not is_dynamic(_work(p)):
        return _best(candidates, p, *settings)
    cycles, plan = _best(candidates, _sampled(p, 1), *settings)
    return cycles, _at_run_time(plan, p)


def options(
    build: Callable[[Blocking, int], Node], candidates: Candidates, p: CpuGemmProblem, *settings: bool, cost: float = 1
) -> list[Option]:
    """Return the blockings that are best at some sample. `cost` multiplies their cycles."""

    def builder(plan: Blocking) -> Callable[[int], Node]:
        return lambda is_used: build(_at_run_time(plan, p), is_used)

    if not is_dynamic(work := _work(p)):
        cycles, plan = _best(candidates, p, *settings)
        return [Option((cycles * cost,) * len(_SAMPLES), (), work, lambda is_used: build(plan, is_used))]
    problems, varies = [_sampled(p, x) for x in _SAMPLES], (is_dynamic(*(x.size for x in p.axes)), is_dynamic(p.K))
    tables = [_best_of_each_code(candidates, each, varies, *settings) for each in problems]
    winners = [min(table, key=lambda code: table[code][0]) for table in tables]
    unit, found = known_divisor(work), dict[Hashable, Option]()
    for number in sorted(range(len(tables)), key=lambda number: abs(number - _TYPICAL)):
        code, plan = winners[number], tables[number][winners[number]][1]
        if varies[1]:  # A short K block costs nothing when K is short, and much when it is not.
            usual, longest = (tables[n][winners[n]][1].kc for n in (_TYPICAL, -1))
            plan = replace(plan, kc=usual if usual < typical(p.K) else max(usual, longest))
        # A blocking that is no candidate at a sample, as it does not fit the cache, counts as twice the best.
        at_samples = tuple(x.get(code, (2 * x[best][0],))[0] * cost for x, best in zip(tables, winners, strict=True))
        sampled_work = tuple(ceil_div(_work(each), unit) for each in problems)
        found.setdefault(code, Option(at_samples, sampled_work, work // unit, builder(plan)))
    return list(found.values())


def _worth_compiling(candidates: Sequence[Option]) -> list[Option]:
    kept = [min(candidates, key=lambda option: option.cycles[_TYPICAL])]

    def gain(option: Option) -> float:
        return max(min(x.cycles[sample] for x in kept) / cycles for sample, cycles in enumerate(option.cycles))

    while len(kept) < _MAX_VARIANTS and gain(best := max(candidates, key=gain)) >= _MIN_GAIN:
        kept.append(best)
    return kept


def _cycles_at_run_time(option: Option) -> int:
    """Interpolate between the samples, and go on from the last at its cost for each unit of work."""
    points = sorted(dict(zip(option.sampled_work, map(round, option.cycles), strict=True)).items())
    total = points[0][1] + larger(option.work - points[-1][0], 0) * points[-1][1] // points[-1][0]
    for (start, low), (stop, high) in itertools.pairwise(points):
        total += smaller(larger(option.work - start, 0), stop - start) * (high - low) // (stop - start)
    return total


def fastest(candidates: Sequence[Option]) -> Node:
    """Return the node of a kernel that runs the best of the options. Their shapes may differ only on axis 0."""
    kept = _worth_compiling(candidates)
    if len(kept) == 1:
        return kept[0].build(1)
    least, are_used = _cycles_at_run_time(kept[0]), [1]
    for cycles in map(_cycles_at_run_time, kept[1:]):
        wins = smaller(larger(least - cycles, 0), 1)
        least, are_used = smaller(least, cycles), [*(is_used * (1 - wins) for is_used in are_used), wins]
    nodes = [option.build(is_used) for option, is_used in zip(kept, are_used, strict=True)]
    variants = tuple(Variant(x.op, len(x.inputs), x.shape[0], used) for x, used in zip(nodes, are_used, strict=True))
    first: Any = nodes[0].op
    op = Variants(variants=variants, label=first.label, layout=first.layout, useful_flops=first.useful_flops)
    shape = (op.of_used([node.shape[0] for node in nodes]), *nodes[0].shape[1:])
    return Node(op, [operand for node in nodes for operand in node.inputs], shape, nodes[0].dtype)


@dataclass(frozen=True)
class Variant:
    op: Any
    operands: int
    # The length of the result's first axis, which counts the partial sums of a weight gradient.
    length: int
    is_used: int


@dataclass(frozen=True, kw_only=True)
class Variants(KernelOp):
    """Its operands are those of all variants, in order. The first variant is the one for the typical sizes."""

    variants: tuple[Variant, ...]

    @property
    def takes_epilogue(self) -> bool:
        return all(variant.op.takes_epilogue for variant in self.variants)

    def of_used(self, numbers: Sequence[int]) -> int:
        """Return the size that is the number of whichever variant a run uses."""
        return sum(number * variant.is_used for number, variant in zip(numbers, self.variants, strict=True))

    def _nodes(self, node: Node) -> list[Any]:
        operands, rest = iter(node.inputs), node.shape[1:]
        return [
            Node(x.op, [*itertools.islice(operands, x.operands)], (x.length, *rest), node.dtype, node.order)
            for x in self.variants
        ]

    def reads(self, node: Node, operand: int) -> float:
        # What is fused into the kernel is decided for the typical sizes.
        usual, x = self._nodes(node)[0], node.inputs[operand]
        return float(usual.op.reads(usual, usual.inputs.index(x))) if x in usual.inputs else 0

    def partial_count(self, node: Node, reduced: tuple[int, ...]) -> int | None:
        counts = [x.op.partial_count(x, reduced) for x in self._nodes(node)]
        return None if any(count is None for count in counts) else self.of_used(counts)

    def emit(self, k: Builder, node: Node, body: FusedBody) -> None:
        nodes = self._nodes(node)
        for number in k.alternatives([variant.is_used for variant in self.variants]):
            nodes[number].op.emit(k, nodes[number], body)
