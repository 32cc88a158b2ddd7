"""Names the nodes that the outputs depend on, and assembles them into a ModelProto."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from gradkiln._dtypes import DType
from gradkiln._errors import UsageError
from gradkiln._version import VERSION
from gradkiln.frontends.onnx.export.ir import (
    AliasNode,
    ModelNode,
    OnnxNode,
    OnnxValue,
    Subgraph,
    Unexportable,
    sort_nodes,
)
from gradkiln.frontends.onnx.export.splice import at_opset, opset_of, runtime_inputs
from gradkiln.frontends.onnx.proto.data_types import code_of, to_tensor
from gradkiln.frontends.onnx.proto.graphs import add_initializer, rename
from gradkiln.sizes.dims import is_dynamic


class Port(NamedTuple):
    """An input or output of the file. Each of its `dims` is a size, the name of a dynamic axis, or None."""

    name: str
    dims: list[Any]
    value: OnnxValue


class _Names:
    """Makes names unique. Unlike `unused_name`, it stays fast when one name is requested thousands of times."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._tries = Counter[str]()

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self.taken:
            self._tries[wanted] += 1
            name = f"{wanted}_{self._tries[wanted]}"
        self.taken.add(name)
        return name


def _has_own_producer(value: OnnxValue) -> bool:
    """Return whether a node writes this value under a name that nothing else depends on, so it can be renamed."""
    node = value.producer
    if isinstance(node, ModelNode) and node.model:
        names = [info.name for info in node.model.graph.output]
        name = names[node.outputs.index(value)]
        return names.count(name) == 1 and any(name in proto.output for proto in node.model.graph.node)
    return type(node) is OnnxNode


class ModelBuilder:
    """Builds a ModelProto from the values that lowering produced."""

    def __init__(self, inputs: Sequence[Port], outputs: Sequence[Port]) -> None:
        self._model = onnx.ModelProto(producer_name="gradkiln", producer_version=VERSION)
        self._inputs, self._outputs = inputs, list[Port]()
        self._value_names, self._node_names = _Names(), _Names()
        self._names = {port.value: self._value_names.fresh(port.name) for port in inputs}
        for name, dims, value in outputs:
            renamable = _has_own_producer(value) and value not in self._names
            result = value if renamable else OnnxNode("Identity", [value]).result(value.dtype)
            self._names[result] = self._value_names.fresh(name)
            self._outputs.append(Port(name, dims, result))
        self._protos: dict[Subgraph | None, list[onnx.NodeProto]] = defaultdict(list)
        # For each node written so far, the subgraphs whose inputs it depends on.
        self._enclosing: dict[OnnxNode, frozenset[Subgraph]] = {}
        self._literals: dict[tuple[DType, tuple[int, ...], bytes], str] = {}
        self._first_equal_node: dict[tuple[object, ...], OnnxNode] = {}
        self._spliced_weights: dict[tuple[int, str], str] = {}
        # For each parameter and buffer written so far, its `state_dict` name and its initializer's name.
        self.weight_names: list[tuple[str, str]] = []
        self._domains: dict[str, int] = {}
        self._nodes = sort_nodes(port.value for port in self._outputs)
        spliced = [opset_of(node.model) for node in self._nodes if isinstance(node, ModelNode) and node.model]
        self._opset = max([*spliced, *(node.opset for node in self._nodes)])

    def model(self, name: str) -> onnx.ModelProto:
        # Weights are named first, so that they keep their own names.
        for value in (x for node in self._nodes for x in node.dependencies if x.name):
            self._name(value)
        for node in self._nodes:
            self._write(node)
        model, graph = self._model, self._model.graph
        graph.name = name
        graph.node.extend(self._protos[None])
        graph.input.extend(self._declared(port.value, port.dims) for port in self._inputs)
        graph.output.extend(self._declared(port.value, port.dims) for port in self._outputs)
        model.opset_import.extend(helper.make_opsetid(*entry) for entry in (self._domains | {"": self._opset}).items())
        model.ir_version = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
        return model

    def _declared(self, value: OnnxValue, dims: Sequence[Any] | None = None) -> onnx.ValueInfoProto:
        if dims is None and value.shape is not None:
            dims = [None if is_dynamic(size) else size for size in value.shape]
        return helper.make_tensor_value_info(self._name(value), code_of(value.dtype), dims)

    def _name(self, value: OnnxValue, wanted: str = "value") -> str:
        if value not in self._names:
            self._names[value] = self._value_names.fresh(wanted) if value.array is None else self._initializer(value)
        return self._names[value]

    def _initializer(self, value: OnnxValue) -> str:
        array = np.asarray(value.array)
        if value.name:
            name = self._value_names.fresh(value.name)
            self.weight_names.append((value.name, name))
        else:
            # Equal constants share an initializer, such as a table that every branch computes.
            key = array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
            if key in self._literals:
                return self._literals[key]
            name = self._literals[key] = self._value_names.fresh("constant")
        add_initializer(self._model.graph, to_tensor(array), name)
        return name

    def _write(self, node: OnnxNode) -> None:
        # A node goes into the innermost subgraph whose inputs it depends on.
        enclosing = {node.home} if isinstance(node, AliasNode) and node.home else set()
        for x in node.dependencies:
            enclosing.update(self._enclosing[x.producer] if x.producer else [x.body] if x.body else [])
        self._enclosing[node] = frozenset(enclosing.difference(node.subgraphs))
        home = max(self._enclosing[node], key=lambda graph: graph.serial, default=None)
        if isinstance(node, AliasNode):
            self._names[node.outputs[0]] = self._name(node.dependencies[0])
        elif isinstance(node, ModelNode):
            self._protos[home] += self._spliced(node)
        elif not self._reuse_equal_node(node, home):
            self._protos[home].append(self._make_node(node))

    def _reuse_equal_node(self, node: OnnxNode, home: Subgraph | None) -> bool:
        """Return whether an equal node has been written. If so, this node's result reuses that node's output."""
        is_unique = node.subgraphs or node.name or node.op_type.startswith("Random")
        if is_unique or len(node.outputs) > 1 or node.outputs[0] in self._names:
            return False
        key = (home, node.op_type, *("" if x is None else self._name(x) for x in node.inputs), repr(node.attributes))
        if (first := self._first_equal_node.setdefault(key, node)) is not node:
            self._names[node.outputs[0]] = self._name(first.outputs[0])
        return first is not node

    def _make_node(self, node: OnnxNode) -> onnx.NodeProto:
        name = self._node_names.fresh(node.name or f"{node.layer}/{node.op_type}".removeprefix("/"))
        inputs = ["" if x is None else self._name(x) for x in node.inputs]
        while not inputs[-1]:
            inputs.pop()
        attributes = self._scan_attributes(name, node, node.body) if node.body else dict(node.attributes)
        for key, branch in zip(("then_branch", "else_branch"), node.branches, strict=False):
            attributes[key] = self._graph(f"{name}/{key}", branch, node.layer)
        outputs = [self._name(y, "checked" if node.name else name) for y in node.outputs]
        return helper.make_node(node.op_type, inputs, outputs, name, **attributes)

    def _graph(self, name: str, graph: Subgraph, layer: str) -> onnx.GraphProto:
        # Each subgraph output must be produced inside the subgraph, by a node of its own.
        copies = [OnnxNode("Identity", [x], layer=layer) for x in graph.outputs]
        outputs = [copy.result(x.dtype, x.shape) for copy, x in zip(copies, graph.outputs, strict=True)]
        protos = [*self._protos[graph], *map(self._make_node, copies)]
        return helper.make_graph(protos, name, [*map(self._declared, graph.inputs)], [*map(self._declared, outputs)])

    def _scan_attributes(self, name: str, node: OnnxNode, body: Subgraph) -> dict[str, Any]:
        scanned, stacked = (len(values) - node.attributes["states"] for values in (body.inputs, body.outputs))
        directions = {"scan_input_directions": [1] * scanned, "scan_output_directions": [1] * stacked}
        reversed_axes = {key: value for key, value in directions.items() if value and node.attributes["reverse"]}
        return {"body": self._graph(name, body, node.layer), "num_scan_inputs": scanned, **reversed_axes}

    def _spliced(self, node: ModelNode) -> list[onnx.NodeProto]:
        assert node.model is not None
        if (model := at_opset(node.model, self._opset)) is None:
            problem = Unexportable(f"its nodes cannot be converted to opset {self._opset}, which other layers need")
            raise UsageError(f"this model cannot be exported to ONNX.\n  {problem.in_layer(node.layer)}")
        graph, prefix = model.graph, f"{node.layer}." if node.layer else ""
        self._domains |= {entry.domain: entry.version for entry in model.opset_import if entry.domain != "ai.onnx"}
        names = {info.name: self._name(x) for info, x in zip(runtime_inputs(graph), node.dependencies, strict=True)}
        results = list(zip(node.outputs, graph.output, strict=False))
        names |= {info.name: self._names[value] for value, info in results if value in self._names}
        for tensor in graph.initializer:
            if (key := (id(node.model), tensor.name)) not in self._spliced_weights:
                wanted = node.weights.get(tensor.name) or prefix + tensor.name
                self._spliced_weights[key] = self._value_names.fresh(wanted)
                add_initializer(self._model.graph, tensor, self._spliced_weights[key])
                if tensor.name in node.weights:
                    self.weight_names.append((wanted, self._spliced_weights[key]))
            names[tensor.name] = self._spliced_weights[key]

        def outer_name(name: str) -> str:
            if name not in names:
                names[name] = self._value_names.fresh(prefix + name)
            return names[name]

        protos = list(map(deepcopy, graph.node))
        for proto in protos:
            proto.name = self._node_names.fresh(prefix + (proto.name or proto.op_type))
        rename(protos, outer_name)
        self._names |= {value: outer_name(info.name) for value, info in results}
        return protos
