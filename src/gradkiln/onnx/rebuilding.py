"""Puts a loaded model together again."""

import copy
from collections.abc import Mapping

from onnx import GraphProto, ModelProto, TensorProto, helper, numpy_helper, shape_inference

from gradkiln._dtypes import Array
from gradkiln.onnx.definition import Definition
from gradkiln.onnx.structure import add_initializer, replace_nodes


def with_arrays(definition: Definition, weights: Mapping[str, Array]) -> ModelProto:
    model = copy.deepcopy(definition.skeleton)
    graph, constants = model.graph, []
    for name, array in definition.arrays.items():
        tensor = numpy_helper.from_array(array, name)
        if name in definition.from_nodes:
            constants.append(helper.make_node("Constant", [], [name], value=tensor))
        else:
            add_initializer(graph, tensor, name)
    replace_nodes(graph, [*constants, *graph.node])
    if not all(x.HasField("type") for x in graph.output):
        _declare_outputs(model, weights)
    for name, array in weights.items():
        add_initializer(graph, numpy_helper.from_array(array), name)
    return model


def _declare_outputs(model: ModelProto, weights: Mapping[str, Array]) -> None:
    """Those at which the model was cut. The weights stand in as inputs, since inference copies the model."""
    light = copy.deepcopy(model)
    for name, array in weights.items():
        kind = helper.np_dtype_to_tensor_dtype(array.dtype)
        light.graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
    inferred: GraphProto = shape_inference.infer_shapes(light, data_prop=True).graph
    types = {x.name: x.type for x in (*inferred.value_info, *inferred.output) if x.HasField("type")}
    for output in model.graph.output:
        if not output.HasField("type"):
            output.type.CopyFrom(types.get(output.name, helper.make_tensor_type_proto(TensorProto.FLOAT, None)))
