"""Rules for the nodes that were traced directly as ONNX operators."""

from gradkiln.frontends.onnx.export.ir import MIN_OPSET, ModelNode, OnnxNode, OnnxValue, UnsupportedNode, vector
from gradkiln.frontends.onnx.export.onnx_ops import OnnxOp, OnnxOutput, SizeVector
from gradkiln.frontends.onnx.export.rules.common import ValueMap, op_of, rule
from gradkiln.frontends.onnx.export.splice import MODEL
from gradkiln.graph.node import Node


@rule(SizeVector)
def _size_vector(lowered: ValueMap, node: Node) -> OnnxValue:
    return vector(op_of(node).sizes)


@rule(OnnxOp)
def _onnx_op(lowered: ValueMap, node: Node) -> OnnxValue:
    operands, op_type, attributes = iter(node.inputs), op_of(node).op_type, op_of(node).attributes
    inputs = [lowered[next(operands)] if given else None for given in op_of(node).given]
    if op_type == MODEL:
        model, weights = attributes["model"], attributes["weights"]
        producer: OnnxNode = ModelNode(MODEL, inputs, model=model, weights=weights)
    else:
        opset = 19 if attributes.get("mode") == "wrap" else MIN_OPSET  # opset 19 added Pad's wrap mode
        producer = OnnxNode(op_type, inputs, dict(attributes), opset=opset)
    # Create the outputs up to the last one that is used. `_onnx_output` gives each its real type.
    for _ in range(1 + max(getattr(part.op, "number", 0) for part in lowered.users[node])):
        producer.result(node.dtype)
    return OnnxValue(node.dtype, (), producer)


@rule(OnnxOutput)
def _onnx_output(lowered: ValueMap, node: Node) -> OnnxValue:
    producer = lowered.compact[node.inputs[0]].producer
    assert producer is not None
    if isinstance(producer, UnsupportedNode):
        return producer.result(node.dtype)
    value = producer.outputs[op_of(node).number]
    value.dtype = node.dtype
    return value
