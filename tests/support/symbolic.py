"""Traces a function on run-time sizes, and checks that trace in the interpreter against traces of fixed shape."""

import itertools

import numpy as np
from oracle import agree, normal

import gradkiln as gk
from gradkiln.compiler.autodiff import gradients
from gradkiln.graph.concrete import concrete_copies
from gradkiln.graph.graph import input_node
from gradkiln.graph.interpreter import evaluate
from gradkiln.jit.shape_history import ShapeHistory
from gradkiln.jit.trace import placeholder
from gradkiln.sizes.shapes import SymbolicShapes, until_traced
from gradkiln.sizes.size import substituted
from gradkiln.tensors.context import Trace, recording


class Traced:
    """The result of `function(*tensors)` and the gradients of its float arguments, for one set of symbolic shapes."""

    def __init__(self, function, dtypes, shapes):
        self.shapes, self.trace = shapes, Trace()
        with shapes.scope.tracing(), recording(self.trace):
            tensors = [placeholder(self.trace, *each) for each in zip(shapes.shapes, dtypes, strict=True)]
            self.inputs = [x._as_node(self.trace) for x in tensors]
            result = function(*tensors)._as_node(self.trace)
            self.upstream = input_node(result.shape, result.dtype)
            floats = [x for x in self.inputs if x.dtype.kind == result.dtype.kind == "f"]
            self.results = [result, *filter(None, gradients([(result, self.upstream)], floats))]

    def run(self, arrays):
        """Return the results and then whether each check fails. The guards must admit the arrays."""
        trace, values = self.trace, self.shapes.solve([array.shape for array in arrays])
        symbols = dict(zip(self.shapes.scope.symbols, values, strict=True))
        given = dict(zip(self.inputs, arrays, strict=True)) | {node: x.array for x, node in trace.states.items()}
        gk.manual_seed(0)
        given |= {node: np.asarray(fetch()) for node, fetch in trace.feeds.items()}
        roots = [*self.results, *trace.writes.values(), *(check.failed for check in trace.checks)]
        copies = concrete_copies([*roots, *given, self.upstream], lambda number: substituted(number, symbols))
        given[self.upstream] = normal(*copies[self.upstream].shape)
        return evaluate([copies[x] for x in roots], {copies[x]: array for x, array in given.items()})

    def admitted_shapes(self, rng):
        return admitted_shapes(self.shapes, rng)


def admitted_shapes(shapes, rng):
    """Yield shapes that the guards admit: first with as many symbols at 1 as possible, then random ones."""

    def shapes_at(symbols):
        return [tuple(substituted(size, symbols) for size in shape) for shape in shapes.shapes]

    traced = {name: size.value for name, size in shapes.scope.symbols.items()}
    for attempt in itertools.count():
        symbols = dict(traced)
        for name in rng.permutation(list(traced)):
            changed = symbols | {name: int(rng.integers(1, min(traced[name], 20) * 2 + 3)) if attempt else 1}
            if shapes.solve(shapes_at(changed)) is not None:
                symbols = changed
        yield shapes_at(symbols)


def trace_dynamic(function, arrays, axes=None):
    """Trace as `dynamic=True` does. Or give `axes`, such as "bt. b", in which a dot is a fixed axis."""
    given = tuple(array.shape for array in arrays)
    shapes = SymbolicShapes.constant(given)
    if axes is not None:
        pairs = [list(zip(*each, strict=True)) for each in zip(axes.split(), given, strict=True)]
        letters = {letter: size for each in pairs for letter, size in each if letter != "."}
        symbols = {letter: shapes.scope.symbol(size) for letter, size in letters.items()}
        shapes.shapes = [tuple(symbols.get(*pair) for pair in each) for each in pairs]
    elif pattern := ShapeHistory(True).pattern_for("call", given)[0]:
        shapes = pattern.symbolic(given)
    return until_traced(shapes, lambda shapes: Traced(function, [array.dtype for array in arrays], shapes))


def resized(array, shape):
    """Repeat or cut an array along each axis. Indices thus stay among those that it had."""
    return array[np.ix_(*(np.arange(new) % max(old, 1) for old, new in zip(array.shape, shape, strict=True)))]


def agree_at_other_sizes(traced, function, arrays, count=3):
    """Compare a dynamic trace with traces of fixed shape, which must also accept whatever its guards admit."""
    for shapes in itertools.islice(traced.admitted_shapes(np.random.default_rng(0)), count):
        others = [np.asarray(resized(*each)) for each in zip(arrays, shapes, strict=True)]
        fixed = Traced(function, [array.dtype for array in arrays], SymbolicShapes.constant(shapes))
        for got, expected in zip(traced.run(others), fixed.run(others), strict=True):
            agree(got, expected, what=str(shapes))


def compiled_agrees(traced, function, arrays, count=3, device="cpu"):
    """Compile with `dynamic=True`, and compare the result and the gradients with the interpreter's at several sizes."""

    def with_gradients(upstream, *tensors):
        floats = [x.requires_grad_() for x in tensors if x.is_floating_point()]
        result = function(*tensors)
        if not (floats and result.is_floating_point()):
            return [result]
        return [result, *(x for x in gk.autograd.grad(result, floats, upstream, allow_unused=True) if x is not None)]

    compiled = gk.compile(with_gradients, dynamic=True, device=device)
    for shapes in [*itertools.islice(traced.admitted_shapes(np.random.default_rng(1)), count)][::-1]:
        others = [np.asarray(resized(*each)) for each in zip(arrays, shapes, strict=True)]
        expected = traced.run(others)
        if not any(expected[len(expected) - len(traced.trace.checks) :]):
            got = compiled(*map(gk.tensor, [normal(*expected[0].shape), *others]))
            for pair in zip(got, expected[: len(traced.results)], strict=True):
                agree(*pair, what=str(shapes))
    return compiled.compilations
