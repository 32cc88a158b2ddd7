"""Exports a loaded model inside another module as its original nodes, which keeps all its dynamic axes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, version_converter

from gradkiln.frontends.onnx.export.dynamic_batch import original_model
from gradkiln.frontends.onnx.export.ir import MIN_OPSET
from gradkiln.frontends.onnx.export.onnx_ops import OnnxOp, OnnxOutput, onnx_op
from gradkiln.frontends.onnx.inputs import bind_arguments
from gradkiln.frontends.onnx.onnx_module import OnnxModule
from gradkiln.frontends.onnx.proto.data_types import dtype_of
from gradkiln.frontends.onnx.proto.graphs import add_initializer
from gradkiln.frontends.onnx.proto.inliner import opsets_of
from gradkiln.frontends.onnx.registry import cast_to
from gradkiln.graph.node import Node
from gradkiln.ops.elementwise import Cast
from gradkiln.ops.views import Identity
from gradkiln.sizes.dims import same
from gradkiln.tensors.tensor import Tensor, as_tensor

# The `op_type` of an `OnnxOp` that stands for a whole model.
MODEL = "Model"
# The version converter may need the values of shapes and axes, which are this small, but never those of weights.
_MAX_SHAPE_ELEMENTS = 64


def opset_of(model: onnx.ModelProto) -> int:
    return opsets_of(model).get("", MIN_OPSET)


def runtime_inputs(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    initialized = {tensor.name for tensor in graph.initializer}
    return [info for info in graph.input if info.name not in initialized]


def at_opset(model: onnx.ModelProto, opset: int) -> onnx.ModelProto | None:
    """Convert the model to `opset`, or return None. The converter gets no weights, since its limit is 2 GB."""
    if opset_of(model) >= opset:
        return model
    graph, small, large = model.graph, list[onnx.TensorProto](), list[onnx.TensorProto]()
    for tensor in graph.initializer:
        (large if math.prod(tensor.dims) > _MAX_SHAPE_ELEMENTS else small).append(tensor)
    declared = [helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
    outline = helper.make_graph(graph.node, graph.name, [*runtime_inputs(graph), *declared], graph.output, small)
    try:
        weightless = helper.make_model(outline, opset_imports=model.opset_import, ir_version=model.ir_version)
        result = version_converter.convert_version(weightless, opset)
    except (RuntimeError, ValueError, version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return None
    for tensor in large:
        add_initializer(result.graph, tensor, tensor.name)
    return result


class Splicer:
    """Replaces calls of loaded models by single nodes while an export is traced."""

    def __init__(self, name_of: Callable[[Tensor], str]) -> None:
        self._name_of = name_of
        self._models: dict[int, onnx.ModelProto | None] = {}
        self._takes_any_batch: dict[int, bool] = {}

    def replace_results(
        self, results: Sequence[Tensor], network: OnnxModule, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Sequence[Tensor]:
        """Replace the results of a network's call by those of one node, if its original nodes can be spliced in."""
        given = {name: as_tensor(x) for name, x in bind_arguments(network.input_names, args, kwargs).items()}
        declared = network._model.parsed.inputs
        if id(network) not in self._models:
            own, self._takes_any_batch[id(network)] = original_model(network)
            self._models[id(network)] = at_opset(own, MIN_OPSET)
        batches = [(x.shape[0], given[x.name].shape[0]) for x in declared if x.shape and isinstance(x.shape[0], int)]
        fits = self._takes_any_batch[id(network)] or all(same(*pair) for pair in batches)
        if (model := self._models[id(network)]) is None or not fits:
            return results
        operands = [_as_declared(given[info.name], info) for info in runtime_inputs(model.graph)]
        kinds = [(y.shape, _as_declared(y, info).dtype) for y, info in zip(results, model.graph.output, strict=True)]
        weights = {name: self._name_of(getattr(network, own)) for name, own in network._model.attributes.items()}
        parts = onnx_op(MODEL, operands, kinds, model=model, weights=weights)
        return tuple(cast_to(part, y.dtype) for part, y in zip(parts, results, strict=True))


def _as_declared(x: Tensor, info: onnx.ValueInfoProto) -> Tensor:
    kind = info.type.tensor_type.elem_type
    return cast_to(x, dtype_of(kind)) if kind else x


def _skip_casts(node: Node) -> Node:
    while isinstance(node.op, Identity | Cast):
        node = node.inputs[0]
    return node


def declarations(nodes: Sequence[Node]) -> dict[Node, onnx.ValueInfoProto]:
    """Return the value info of each node that is a direct input or output of a loaded model among `nodes`."""
    found: dict[Node, onnx.ValueInfoProto] = {}
    for node in nodes:
        whole = node.inputs[0] if isinstance(node.op, OnnxOutput) else node
        if isinstance(node.op, Identity) and node.inputs[0] in found and isinstance(_skip_casts(node).op, OnnxOutput):
            found[node] = found[node.inputs[0]]
        elif isinstance(whole.op, OnnxOp) and whole.op.op_type == MODEL:
            graph = whole.op.attributes["model"].graph
            if isinstance(node.op, OnnxOutput):
                found[node] = graph.output[node.op.number]
            else:
                found = dict(zip(map(_skip_casts, node.inputs), runtime_inputs(graph), strict=True)) | found
    return found
