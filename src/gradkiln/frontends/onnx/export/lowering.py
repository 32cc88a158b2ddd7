"""Lowers a trace to ONNX nodes, by applying the rule for each operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from gradkiln._dtypes import DType
from gradkiln._errors import UsageError
from gradkiln.frontends.onnx.export.decompositions import simplified
from gradkiln.frontends.onnx.export.io_specs import FIXED_SIZES_HINT
from gradkiln.frontends.onnx.export.ir import (
    AliasNode,
    OnnxValue,
    SizeNode,
    Subgraph,
    Unexportable,
    UnsupportedNode,
    converted,
    emit,
    literal,
    sort_nodes,
)
from gradkiln.frontends.onnx.export.rules.common import RULES, ValueMap
from gradkiln.frontends.onnx.export.size_arithmetic import SizeArithmetic, axis_size
from gradkiln.frontends.onnx.export.tracing import Traced
from gradkiln.graph import recurrence
from gradkiln.graph.graph import Input
from gradkiln.graph.node import Node, ancestors, attributed_to
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.scope import Retrace
from gradkiln.sizes.shapes import SymbolicShapes


@dataclass
class Lowered:
    """One trace in ONNX. Its inputs have no source until `connect` gives them one."""

    inputs: list[OnnxValue]
    outputs: list[OnnxValue]
    labels: list[str | None]
    # The subgraph that holds the nodes if the trace becomes a branch of an If.
    subgraph: Subgraph

    @property
    def signature(self) -> list[tuple[str | None, DType]]:
        """What all branches of a file must agree on."""
        return [(label, y.dtype) for label, y in zip(self.labels, self.outputs, strict=True)]

    @cached_property
    def problems(self) -> list[tuple[str, Unexportable]]:
        """Everything that an output depends on but ONNX cannot express, each with a text that names its layer."""
        unsupported = (node for node in sort_nodes(self.outputs) if isinstance(node, UnsupportedNode))
        return [(node.problem.in_layer(node.layer), node.problem) for node in unsupported if node.problem]

    def error(self) -> UsageError:
        lines = dict.fromkeys(f"  {text}" for text, _ in self.problems)
        hint = [FIXED_SIZES_HINT] if any(problem.by_size for _, problem in self.problems) else []
        return UsageError("\n".join(["this model cannot be exported to ONNX.", *lines, *hint]))

    def connect(self, sources: Sequence[OnnxValue], *, in_subgraph: bool = False) -> None:
        for x, source in zip(self.inputs, sources, strict=True):
            x.producer = AliasNode("", [source], outputs=[x], home=self.subgraph if in_subgraph else None)
        self.subgraph.outputs = self.outputs


def lower_to_onnx(traced: Traced, shapes: SymbolicShapes, initializer: Callable[[Storage], OnnxValue]) -> Lowered:
    subgraph = Subgraph()  # It must be older than the loop bodies inside it.
    inputs = {node: OnnxValue(node.dtype, node.shape) for node in traced.inputs}
    outputs = simplified(traced.outputs)
    nodes = ancestors(outputs)
    lowered = ValueMap(nodes)
    for node in nodes:
        with attributed_to(node.origin):
            try:
                if not isinstance(node.op, Input):
                    value = _by_rule(lowered, node)
                elif node in traced.states:
                    value = converted(initializer(traced.states[node]), node.dtype)
                elif node in inputs:
                    value = inputs[node]
                else:
                    raise Unexportable("the model reads a value that the host supplies in each call")
            except Unexportable as problem:
                # The operands are kept as inputs, so that their problems are reported too.
                unsupported = UnsupportedNode("", [lowered.compact[x] for x in node.inputs], problem=problem)
                value = unsupported.result(node.dtype)
        value.shape = node.shape if value.shape is None else value.shape
        lowered.compact[node] = value
    results = [lowered[node] for node in outputs]
    arithmetic = _arithmetic(shapes, list(inputs.values()))
    for part in sort_nodes(results):
        if isinstance(part, SizeNode):
            part.inputs = [arithmetic.value(part.number, part.outputs[0].dtype)]
    return Lowered(list(inputs.values()), results, traced.labels, subgraph)


def _arithmetic(shapes: SymbolicShapes, inputs: Sequence[OnnxValue]) -> SizeArithmetic:
    """Read the symbols from the shapes of the inputs."""
    symbols = {}
    for name, (array, axis, step, offset) in shapes.definitions.items():
        size = axis_size(inputs[array], axis)
        size = emit("Sub", size, literal([offset])) if offset else size
        symbols[name] = emit("Div", size, literal([step])) if step > 1 else size
    arithmetic = SizeArithmetic(symbols)
    for x, shape in zip(inputs, shapes.shapes, strict=True):
        for axis, length in enumerate(shape):
            if is_dynamic(length):
                arithmetic.remember(length, axis_size(x, axis))
    return arithmetic


def _by_rule(lowered: ValueMap, node: Node) -> OnnxValue:
    in_loop = isinstance(node.op, recurrence.Structural | recurrence.Result)
    if 0 in node.shape and not in_loop:  # many ONNX operators reject empty results
        return literal(0, node.dtype)
    own = RULES.get(node.op, []) if hasattr(node.op, "label") else []  # element-wise rules are keyed by instance
    for candidate in (*own, *(found for kind in type(node.op).__mro__ for found in RULES.get(kind, []))):
        try:
            if value := candidate(lowered, node):
                return value
        except Retrace:
            reason = f"ONNX needs a setting of {node.op.name} as a constant, but it depends on the sizes"
            raise Unexportable(reason, by_size=True) from None
    raise Unexportable(f"ONNX has no equivalent of the operator {node.op.name}")
