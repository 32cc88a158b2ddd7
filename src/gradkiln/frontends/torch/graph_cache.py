"""Keeps the programs of all the graphs that Dynamo makes of one function, and chooses their run-time sizes.

As for `gk.compile`, three programs suffice. The first has fixed shapes. The second leaves the batch and the axes that
have varied to run time, and the third all that Dynamo does.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from gradkiln import _debug
from gradkiln._dtypes import Shape
from gradkiln._lru import LruCache
from gradkiln.compiler.gc_pause import gc_paused
from gradkiln.frontends.torch import autocast
from gradkiln.frontends.torch.dynamo_graph import DynamoGraph, Template
from gradkiln.frontends.torch.graph_program import GraphProgram, Symbols
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.jit.cache import MAX_PROGRAMS
from gradkiln.jit.shape_history import typical_sizes
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.shapes import SymbolicShapes, until_traced

# Graphs run one after another and keep their activations elsewhere, so all on one device share an arena.
_arenas: dict[Device, Arena] = defaultdict(Arena)


@dataclass(eq=False)
class Variants:
    """The programs of a template for one set of types and modes. They differ in shapes, and in their backward pass."""

    programs: list[GraphProgram] = field(default_factory=list)
    # The outputs that the latest backward pass started from. The next forward pass prepares for the same.
    differentiated: frozenset[int] | None = None
    is_refused: bool = False


class Request(NamedTuple):
    """A call that needs a program. `shapes` are as for a `DynamoGraph`, and `layouts` as for a `GraphProgram`."""

    graph: DynamoGraph
    variants: Variants
    autocast: autocast.State
    shapes: list[Shape]
    layouts: dict[int, Layout]
    # The shapes of the inputs in the function's first call, or None if the user has asked for run-time sizes.
    first_shapes: Sequence[Shape] | None


class GraphCache:
    def __init__(self, device: Device) -> None:
        self.device = device
        self._graphs: dict[Template, list[DynamoGraph]] = defaultdict(list)
        self._variants = LruCache[Hashable, Variants](MAX_PROGRAMS)
        self._first_shapes = LruCache[Hashable, Sequence[Shape]](MAX_PROGRAMS)
        self._reported: set[str] = set()

    @property
    def is_empty(self) -> bool:
        return not self._graphs

    def add(self, graph: DynamoGraph) -> None:
        self._graphs[graph.template].append(graph)

    def variants(self, graph: DynamoGraph, key: Hashable) -> Variants:
        return self._variants.get_or_make((graph.template, key), Variants)

    def first_shapes(self, weights: Hashable, shapes: Sequence[Shape]) -> Sequence[Shape]:
        """Return the shapes of the first call with such weights. Layers of several widths may share one function."""
        return self._first_shapes.get_or_make((weights, *map(len, shapes[:-1])), lambda: shapes[:-1])

    def program_for(self, request: Request, args: Sequence[Any]) -> tuple[GraphProgram, Symbols]:
        """Return a program that suits the call, and the values of its run-time sizes."""
        programs, wanted = request.variants.programs, request.variants.differentiated
        for program in programs:
            symbols = program.shapes.solve(request.shapes) if program.starts_from(wanted) else None
            if symbols is not None and program.takes(request.layouts, symbols) and program.holds():
                return program, symbols
        program = self._compile(request, args)
        programs[:] = [*programs[1 - MAX_PROGRAMS :], program]
        return program, tuple(size.value for size in program.shapes.scope.symbols.values())

    @gc_paused()
    def _compile(self, request: Request, args: Sequence[Any]) -> GraphProgram:
        template, wanted, arena = request.graph.template, request.variants.differentiated, _arenas[self.device]

        def attempt(shapes: SymbolicShapes) -> GraphProgram:
            return GraphProgram(template, args, shapes, request.layouts, wanted, self.device, arena, self._reported)

        # A backward pass may ask for another program, under other modes than those of the forward pass.
        with autocast.set_to(request.autocast), torch.set_grad_enabled(wanted is not None or torch.is_grad_enabled()):
            if (shapes := self._symbolic_shapes(request)).scope.symbols:
                try:
                    program = until_traced(shapes, attempt)
                except Exception:  # Code that cannot take a run-time size still works on plain ones.
                    if _debug.enabled("strict_sizes"):
                        raise
                else:
                    _debug.show("sizes", program.describe_sizes)
                    return program
            return attempt(SymbolicShapes.constant(request.shapes))

    def _symbolic_shapes(self, request: Request) -> SymbolicShapes:
        shapes = request.shapes
        others = (graph for graph in self._graphs[request.graph.template] if graph.describes(shapes))
        graph = max((request.graph, *others), key=lambda graph: len(graph.symbols_in(shapes)))
        values, scope = graph.symbols_in(shapes), SizeScope()
        free = _free_symbols(request, graph)
        typical = typical_sizes([values[symbol] for symbol in free])
        sizes = {symbol: scope.symbol(values[symbol], usual) for symbol, usual in zip(free, typical, strict=True)}
        return SymbolicShapes(scope, graph.in_terms_of(sizes, shapes))


def _free_symbols(request: Request, graph: DynamoGraph) -> list[Any]:
    """Return those of the graph's symbols that a new program leaves to run time."""
    shapes, first, variants = request.shapes, request.first_shapes, request.variants
    axes = {symbol: graph.axes_of(symbol) for symbol in graph.symbols_in(shapes)}
    if first is None:
        return list(axes)
    # A symbol that is no axis is a Python integer, which Dynamo has seen vary.
    varied = [x for x, own in axes.items() if not own or any(first[n][axis] != shapes[n][axis] for n, axis in own)]
    if not varied and list(first) == shapes[:-1]:
        return []
    batch = [symbol for symbol, own in axes.items() if any(axis == 0 for _, axis in own)]
    is_third = any(x.shapes.scope.symbols for x in variants.programs if x.starts_from(variants.differentiated))
    # Dynamo has made a constant of a batch of 1. The program for larger batches is then the last of the three.
    return [x for x in axes if is_third or not batch or x in varied or x in batch]
