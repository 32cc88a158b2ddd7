"""Makes the batch axis dynamic when a loaded model whose file fixes the batch size is saved again."""

import numpy as np
from onnx import ModelProto, NodeProto, helper, numpy_helper

from gradkiln._dtypes import float32
from gradkiln._errors import Error
from gradkiln.frontends.onnx.interpreter import SHAPE_INPUTS
from gradkiln.frontends.onnx.onnx_module import OnnxModule
from gradkiln.frontends.onnx.proto.graphs import defined_in, replace_nodes, unused_name
from gradkiln.jit.trace import placeholder, tracing_sizes
from gradkiln.sizes.scope import Retrace, SizeScope
from gradkiln.tensors.context import Trace, recording

# The size traced for axes that the file leaves dynamic. Strided networks can halve it evenly several times.
_SAMPLE_SIZE = 64


def original_model(network: OnnxModule) -> tuple[ModelProto, bool]:
    """Return the file's own nodes as a model, and whether it accepts every batch size that the network does."""
    with recording(Trace(eager=True)):
        model = network._as_proto()
    graph, parsed = model.graph, network._model.parsed
    batch_sizes = {x.shape[0] for x in parsed.inputs if x.shape}
    if len(batch_sizes) != 1 or not isinstance(fixed := next(iter(batch_sizes)), int):
        return model, not any(isinstance(first, int) for first in batch_sizes)
    adapted = _adapted_nodes(network, fixed)
    if adapted is None or not adapted.keys() <= {node.output[0] for node in graph.node}:
        return model, False

    taken, nodes = defined_in(graph), []
    for node in graph.node:
        nodes += _make_batch_dynamic(node, adapted[node.output[0]], taken) if node.output[0] in adapted else []
        nodes.append(node)
    replace_nodes(graph, nodes)
    specs = [*(x for x in graph.input if x.name in network.input_names), *graph.output]
    axis_name = unused_name("batch", {axis.dim_param for x in specs for axis in x.type.tensor_type.shape.dim})
    for axes in (x.type.tensor_type.shape.dim for x in specs):
        if axes and axes[0].dim_value == fixed:
            axes[0].dim_param = axis_name
    del graph.value_info[:]
    return model, True


def _adapted_nodes(network: OnnxModule, fixed: int) -> dict[str, int] | None:
    """Trace the network with a run-time batch size. Return the rank of each output whose stored shape was changed.

    Return None if the network does not take that: it fails, or the size becomes a constant.
    """
    scope = SizeScope()
    batch = scope.symbol(fixed + 1)
    try:
        with tracing_sizes(scope), recording(Trace()) as trace:
            given = {}
            for x in network._model.parsed.inputs:
                shape = [size if isinstance(size, int) else _SAMPLE_SIZE for size in x.shape or ()]
                given[x.name] = placeholder(trace, (batch, *shape[1:]) if shape else (), x.dtype or float32)
            return network._interpret(given)[1].adapted
    except (Error, Retrace):
        return None


def _make_batch_dynamic(node: NodeProto, rank: int, taken: set[str]) -> list[NodeProto]:
    """Make `node` take its batch size from its data input, and return the nodes that compute the new shape."""
    slot, parts = SHAPE_INPUTS[node.op_type], ("sizes", "first", "batch", "others", "rest", "shape")
    sizes, first, batch, others, rest, shape = (unused_name(f"{node.output[0]}/{part}", taken) for part in parts)
    written, node.input[slot] = node.input[slot], shape
    return [
        helper.make_node("Constant", [], [first], value=numpy_helper.from_array(np.array([0]))),
        helper.make_node("Constant", [], [others], value=numpy_helper.from_array(np.arange(1, rank))),
        helper.make_node("Shape", [node.input[0]], [sizes]),
        helper.make_node("Gather", [sizes, first], [batch]),
        helper.make_node("Gather", [written, others], [rest]),
        helper.make_node("Concat", [batch, rest], [shape], axis=0),
    ]
