"""Helpers for the tests of `gk.onnx.save`."""

import json

import onnx
import onnxruntime
from oracle import agree

import gradkiln as gk
from gradkiln import nn
from gradkiln.graph.graph import input_node
from gradkiln.graph.interpreter import evaluate
from gradkiln.jit import pytree
from gradkiln.tensors.context import Trace, recording


class Function(nn.Module):
    """`function(*inputs)`, or with layers `function(self, *inputs)`."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function, self.has_layers = function, bool(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(*[self] * self.has_layers, *inputs)


def interpreted(model, *arrays):
    """Our outputs, without the time that compiling takes."""
    nodes, leaves = [input_node(x.shape, x.dtype) for x in arrays], []
    with recording(Trace()) as trace:
        pytree.flatten_into(model.eval()(*(gk.Tensor._from_node(trace, node) for node in nodes)), leaves)
        outputs = [leaf._as_node(trace) for leaf in leaves if leaf is not None]
    given = dict(zip(nodes, arrays, strict=True)) | {node: storage.array for storage, node in trace.states.items()}
    for check in trace.checks:
        if evaluate([check.failed], given)[0]:
            raise check.make_error(0)
    return evaluate(outputs, given)


class Saved:
    def __init__(self, path):
        onnx.checker.check_model(path, full_check=True)
        self.path, self.proto, options = path, onnx.load(path), onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self.session = onnxruntime.InferenceSession(path, options)
        self.operators = [node.op_type for node in self.proto.graph.node]
        self.weights = {x.name: onnx.numpy_helper.to_array(x) for x in self.proto.graph.initializer}
        self.inputs = {x.name: x.shape for x in self.session.get_inputs()}
        self.outputs = {x.name: x.shape for x in self.session.get_outputs()}
        metadata = {entry.key: entry.value for entry in self.proto.metadata_props}
        self.sizes = json.loads(metadata.get("gradkiln.sizes", "{}"))

    def __call__(self, *arrays):
        return self.session.run(None, dict(zip(self.inputs, arrays, strict=True)))

    def agrees(self, model, *arrays, tolerance=1e-4):
        for got, expected in zip(self(*arrays), interpreted(model, *arrays), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            agree(got, expected, tolerance)
