"""Lists the compiler's passes in order, and runs them unless the disk cache has their result."""

from collections.abc import Callable
from operator import attrgetter
from typing import NamedTuple

from gradkiln import _debug
from gradkiln._errors import UsageError
from gradkiln.backends.backend import DeviceBackend
from gradkiln.compiler.compilation import Chooser, Compilation
from gradkiln.compiler.gc_pause import gc_paused
from gradkiln.compiler.passes import codegen, fuse, plan_memory, scheduler
from gradkiln.compiler.passes.assign_layouts import assign_layouts
from gradkiln.compiler.passes.assign_tapes import assign_tapes
from gradkiln.compiler.passes.decompose import decompose
from gradkiln.compiler.passes.factor_lookups import factor_lookups
from gradkiln.compiler.passes.fold_batch_norm import fold_batch_norm
from gradkiln.compiler.passes.hoist import hoist
from gradkiln.compiler.passes.loop_matmuls import merge_gates, rotate_loop, split_gates, split_operands
from gradkiln.compiler.passes.merge_kernels import merge_kernels
from gradkiln.compiler.passes.recompute import recompute
from gradkiln.compiler.passes.select_algorithms import select_algorithms
from gradkiln.compiler.passes.simplify import contract_fma, simplify
from gradkiln.compiler.passes.skip_rows import skip_rows
from gradkiln.compiler.passes.stages import copy_host_operands, copy_results, save_state
from gradkiln.compiler.schedule import Schedule
from gradkiln.compiler.schedule_cache import ScheduleCacheEntry
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node
from gradkiln.graph.recurrence import Loop, rewrite_loops


class CompilerPass(NamedTuple):
    name: str
    # `run` returns the rewritten graph, or None if it records its result in the `Compilation`.
    run: Callable[[Compilation], Graph | None]
    applies: Callable[[Compilation], bool] = lambda c: True


def _on_graph(rewrite: Callable[[Graph], Graph]) -> Callable[[Compilation], Graph]:
    return lambda c: rewrite(c.graph)


def _on_each_loop(rewrite: Callable[[Loop], list[Node]]) -> Callable[[Compilation], Graph]:
    return lambda c: rewrite_loops(c.graph, rewrite)


_has_loops, _is_fused = attrgetter("has_loops"), attrgetter("graph.fused")

PASSES = [
    CompilerPass("fold_batch_norm", _on_graph(fold_batch_norm), _is_fused),
    CompilerPass("decompose", _on_graph(decompose)),
    CompilerPass("simplify", _on_graph(simplify)),
    CompilerPass("skip_rows", _on_graph(skip_rows), attrgetter("may_skip_rows")),
    CompilerPass("split_operands", _on_each_loop(split_operands), _has_loops),
    CompilerPass("simplify", _on_graph(simplify), _has_loops),
    CompilerPass("split_gates", _on_each_loop(split_gates), _has_loops),
    CompilerPass("simplify", _on_graph(simplify), _has_loops),
    CompilerPass("hoist", _on_each_loop(hoist), _has_loops),
    CompilerPass("simplify", _on_graph(simplify), _has_loops),
    CompilerPass("factor_lookups", _on_graph(factor_lookups)),
    CompilerPass("rotate_loops", _on_each_loop(rotate_loop), _has_loops),
    CompilerPass("simplify", _on_graph(simplify), _has_loops),
    CompilerPass("merge_gates", _on_each_loop(merge_gates), lambda c: _has_loops(c) and _is_fused(c)),
    CompilerPass("contract_fma", _on_graph(contract_fma), _is_fused),
    CompilerPass("assign_layouts", _on_graph(assign_layouts)),
    CompilerPass("assign_tapes", _on_each_loop(assign_tapes), _has_loops),
    CompilerPass("select_algorithms", select_algorithms),
    CompilerPass("simplify", _on_graph(simplify)),
    CompilerPass("save_state", _on_graph(save_state)),
    CompilerPass("assign_layouts", _on_graph(assign_layouts)),
    CompilerPass("copy_host_operands", _on_graph(copy_host_operands), attrgetter("has_host_calls")),
    CompilerPass("copy_results", _on_graph(copy_results)),
    CompilerPass("recompute", recompute, _is_fused),
    CompilerPass("fuse", fuse.fuse),
    CompilerPass("schedule", scheduler.schedule),
    CompilerPass("plan_memory", plan_memory.plan_memory),
    CompilerPass("codegen", codegen.codegen),
    CompilerPass("merge_kernels", merge_kernels, lambda c: c.backend.name == "cpu"),
]
_NAMES = [each.name for each in PASSES]


@gc_paused()
def compile_graph(graph: Graph, backend: DeviceBackend, chooser: Chooser | None = None) -> Schedule:
    if unknown := _debug.pass_names() - {"all", *_NAMES}:
        raise UsageError(
            f"GRADKILN_DEBUG has after:{min(unknown)}, but the compiler has no pass of that name.\n"
            f"Use after:all, or one of these passes: {', '.join(dict.fromkeys(_NAMES))}."
        )
    _debug.show("graph", graph.__str__)
    # Skip the cache if passes are to be printed, or if a chooser must time its candidates and record its choices.
    must_run = chooser or _debug.pass_names() or _debug.enabled("lowered")
    entry = None if must_run else ScheduleCacheEntry.of(graph, backend.code_context)
    if (schedule := entry.read() if entry else None) is None:
        compilation = Compilation(graph)
        compilation.backend, compilation.chooser = backend, chooser
        compilation.may_skip_rows = graph.fused and chooser is None  # Chosen algorithms are for whole matmuls.
        schedule = _run_passes(compilation, PASSES).schedule
        _debug.show("lowered", schedule.graph.__str__)
        if entry:
            entry.write(schedule)
    if graph.scope:
        graph.scope.results.clear()
    return schedule


def run_until_selection(graph: Graph) -> Graph:
    """Return the graph as `select_algorithms` would see it."""
    return _run_passes(Compilation(graph), PASSES[: _NAMES.index("select_algorithms")]).graph


def _run_passes(compilation: Compilation, passes: list[CompilerPass]) -> Compilation:
    for name, run, applies in passes:
        if applies(compilation):
            compilation.graph = run(compilation) or compilation.graph
            _debug.show(f"after:{name}", compilation.__str__)
    return compilation
