"""Shape inference. A size of 0 is unknown, and a value whose rank is unknown has no entry in the result.

Operators have no rules for their output shapes. A layer is traced instead, with a symbol for each unknown size.
"""

from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from typing import Any

import numpy as np

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, Error, ShapeError, current_layer
from gradkiln._text import listed
from gradkiln.frontends.mxnet.attribute_parser import parse_value
from gradkiln.frontends.mxnet.graphs.layer_shapes import Shapes, implied_shapes, output_shapes
from gradkiln.frontends.mxnet.graphs.nodes import OP_CACHE_SIZE, IndexedGraph, NodeEntry, ParsedOp, SymbolNode
from gradkiln.frontends.mxnet.graphs.propagation import Propagation
from gradkiln.frontends.mxnet.registry import Ints
from gradkiln.sizes.dims import same_shape

_MAX_DATA_RANK = 5  # a batch, channels and three spatial axes


def partial_shape(name: str, shape: Any) -> Shape:
    """Check the shape that a user gave for `name`, and return it with 0 for each unknown size."""
    sizes = shape.tolist() if isinstance(shape, np.ndarray) else shape
    if not (isinstance(sizes, tuple | list) and all(isinstance(n, Integral) and int(n) >= -1 for n in sizes)):
        raise ShapeError(f"the shape of {name} must be a tuple of sizes, with 0 for an unknown one, but is {shape!r}.")
    return tuple(max(int(size), 0) for size in sizes)


def is_complete(shape: Shape | None) -> bool:
    return bool(shape) and 0 not in (shape or ())


def has_open_shape(operation: ParsedOp) -> bool:
    """Return whether an operator without inputs, such as `_zeros`, has a shape that its consumers must complete."""
    attributes = vars(operation.attributes)
    return not operation.inputs and "shape" in attributes and not is_complete(attributes["shape"])


def infer_shapes(graph: IndexedGraph, given: Mapping[str, Shape]) -> dict[NodeEntry, Shape]:
    inference = _ShapeInference(graph)
    for variable in graph.variables:
        if shape := given.get(variable.name) or _declared_shape(variable):
            inference.record(NodeEntry(variable), shape)
    inference.run_to_fixed_point()
    return inference.known


def infer_user_shapes(graph: IndexedGraph, given: Mapping[str, Any]) -> dict[NodeEntry, Shape]:
    """Run `infer_shapes` on shapes that come from a user and have not been checked."""
    return infer_shapes(graph, {name: partial_shape(name, shape) for name, shape in given.items()})


def mismatched_weights(graph: IndexedGraph, given: Mapping[str, Shape]) -> list[str]:
    """Describe each weight whose shape contradicts its layer's attributes, whatever the shape of the data."""
    mismatches = []
    for layer in graph.layers:
        # PReLU's slopes have a usual shape, but others are allowed.
        if layer.operation is None or layer.op == "LeakyReLU":
            continue
        definition = layer.operation.definition
        for role, entry in layer.named_inputs():
            if entry.node.op is None and entry.name in given and role in (*definition.weights, *definition.auxiliary):
                shape, allowed = given[entry.name], [x[role] for x in _shapes_by_rank(layer.operation) if x.get(role)]
                if allowed and not any(_compatible(shape, x) for x in allowed):
                    needed = " x ".join(str(size or "any") for size in allowed[-1])
                    mismatches.append(f"{entry.name} is {shape} where {layer} needs {needed}")
    return mismatches


@lru_cache(maxsize=OP_CACHE_SIZE)
def _shapes_by_rank(operation: ParsedOp) -> list[Mapping[str, Shape]]:
    """Return the shapes of a layer's other inputs, for each accepted rank of data whose sizes are unknown."""
    rule, found = operation.definition.shapes, []
    for rank in range(1, _MAX_DATA_RANK + 1):
        with suppress(Error):
            found.append(rule(operation.attributes, (0,) * rank) if rule else {})
    return found


def _declared_shape(variable: SymbolNode) -> Shape:
    text = variable.attrs.get("__shape__", "None")
    try:
        return tuple(max(size, 0) for size in parse_value(text, Ints | None) or ())
    except ValueError:
        raise ArgumentError(f"{variable} declares the shape {text!r:.60}, which is not a tuple of sizes.") from None


class _ShapeInference(Propagation[Shape]):
    def visit(self, layer: SymbolNode, operation: ParsedOp) -> None:
        token = current_layer.set(layer.name)
        try:
            self._apply_rules(layer, operation)
            if has_open_shape(operation):
                self._learn(layer, "output", NodeEntry(layer), operation.attributes.shape or ())
            else:
                self._trace(layer, operation)
        finally:
            current_layer.reset(token)

    def _learn(self, layer: SymbolNode, role: str, entry: NodeEntry, shape: Shape) -> None:
        if not shape or same_shape(self.known.get(entry, ()), shape):
            return
        old = self.known.get(entry, shape)
        if not _compatible(old, shape):
            raise ShapeError(
                f"the shapes at {layer} conflict: its {role}, {entry.name}, is {old}, but must be {shape}."
            )
        self.record(entry, tuple(a or b for a, b in zip(old, shape, strict=True)))

    def _apply_rules(self, layer: SymbolNode, operation: ParsedOp) -> None:
        definition = operation.definition
        if definition.same_shape:
            values = [*layer.named_inputs(), *zip(operation.outputs, layer.entries, strict=True)]
            shape: Shape = ()
            for role, entry in values + values:  # The first round gathers what is known, and the second spreads it.
                self._learn(layer, role, entry, shape)
                shape = self.known.get(entry, ())
        if definition.shapes and layer.inputs and (first := self.known.get(layer.inputs[0])):
            implied = definition.shapes(operation.attributes, first)
            for role, entry in layer.named_inputs():
                shape = tuple(implied.get(role, ()))
                # Labels and PReLU's slopes have a usual shape, but others are allowed.
                usual = role == definition.label or definition.name == "LeakyReLU"
                if not usual or _compatible(self.known.get(entry, shape), shape):
                    self._learn(layer, role, entry, shape)

    def _trace(self, layer: SymbolNode, operation: ParsedOp) -> None:
        found = {role: self.known.get(entry) for role, entry in layer.named_inputs()}
        label = operation.definition.label
        if any(shape is None for role, shape in found.items() if role != label):
            return
        shapes = tuple(None if role == label and not is_complete(shape) else shape for role, shape in found.items())
        if not all(shape is None or is_complete(shape) for shape in shapes):
            return self._trace_partial(layer, operation, shapes)
        try:
            outputs = output_shapes(operation, shapes)
        except Error as error:
            inputs = listed(f"{role} {shape}" for role, shape in found.items() if shape)
            raise type(error)(f"{layer} cannot take {inputs or 'its attributes'}: {error.args[0]}") from None
        for role, entry, shape in zip(operation.outputs, layer.entries, outputs, strict=True):
            if 0 in shape:
                raise ShapeError(f"{layer} gives an empty array of shape {shape}, which a symbol cannot hold.")
            self._learn(layer, role, entry, shape)

    def _trace_partial(self, layer: SymbolNode, operation: ParsedOp, shapes: Shapes) -> None:
        inputs, outputs = implied_shapes(operation, shapes, [self.known.get(entry, ()) for entry in layer.entries])
        for role, entry, output in zip(operation.outputs, layer.entries, outputs, strict=True):
            self._learn(layer, role, entry, output)
        for (role, entry), shape in zip(layer.named_inputs(), inputs, strict=True):
            self._learn(layer, role, entry, shape or ())


def _compatible(a: Shape, b: Shape) -> bool:
    return len(a) == len(b) and all(not x or not y or x == y for x, y in zip(a, b, strict=True))
