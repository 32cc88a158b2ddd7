"""Rules for matrix products and convolutions, including their biases."""

import math

from gradkiln.frontends.onnx.export.ir import OnnxNode, OnnxValue, emit
from gradkiln.frontends.onnx.export.rules.common import (
    ValueMap,
    constants,
    is_a,
    number_in,
    op_of,
    per_channel,
    rule,
    shape_of,
    shaped,
    with_rank,
)
from gradkiln.frontends.onnx.export.rules.pooling import geometry, is_padded_same, margins, overhang, pad_spatial
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.convolution import Convolution, ConvolutionDataGradient
from gradkiln.ops.deformable import DeformableConvolution
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.views import Permute
from gradkiln.sizes.dims import is_dynamic

# The position of the bias among each operator's inputs.
_BIAS_SLOTS = {"Gemm": 2, "Conv": 2, "ConvTranspose": 2, "DeformConv": 3}


@rule(Matmul)
def _matmul(lowered: ValueMap, node: Node) -> OnnxValue:
    a, b = node.inputs
    if len(a.shape) == 2 and is_a(b, Permute):
        return emit("Gemm", lowered[a], lowered[b.inputs[0]], transB=1)
    # MatMul broadcasts the leading axes itself.
    right = lowered.compact[b] if shape_of(lowered.compact[b])[-2:] == b.shape[-2:] else lowered[b]
    return emit("MatMul", lowered[a], right)


@rule(ew.add, first=True)
def _biased(lowered: ValueMap, node: Node) -> OnnxValue | None:
    """Match a per-channel addition after Gemm or a convolution, and make it that node's bias."""
    product, bias = node.inputs
    producer = lowered.compact[product].producer
    if (
        not product.op.is_materialized
        or len(lowered.users[product]) > 1
        or producer is None
        or producer.op_type not in _BIAS_SLOTS
    ):
        return None
    if with_rank(shape_of(lowered.compact[bias]), len(node.shape))[1] != node.shape[1]:
        return None
    if (vector := per_channel(lowered, bias, node)) is None:
        return None
    place = _BIAS_SLOTS[producer.op_type]
    inputs = [*producer.inputs[:place], vector, *producer.inputs[place + 1 :]]
    return OnnxNode(producer.op_type, inputs, producer.attributes, opset=producer.opset).result(node.dtype)


@rule(Convolution)
def _convolution(lowered: ValueMap, node: Node) -> OnnxValue:
    x, weight = (lowered[operand] for operand in node.inputs)
    attributes, (before, after) = geometry(node), margins(node)
    if not is_dynamic(*before, *after):
        attributes["pads"] = [*before, *after]
    elif is_padded_same(node):
        attributes["auto_pad"] = "SAME_UPPER"
    else:
        x = pad_spatial(x, before, after)
    return emit("Conv", x, weight, group=op_of(node).groups, **attributes)


@rule(ConvolutionDataGradient)
def _transposed_convolution(lowered: ValueMap, node: Node) -> OnnxValue:
    before, beyond = constants(margins(node)[0]), constants(map(overhang, op_of(node).windows))
    attributes, extra = geometry(node), [max(-amount, 0) for amount in beyond]
    attributes |= {"pads": [*before, *(max(amount, 0) for amount in beyond)]}
    attributes |= {"group": op_of(node).groups}
    x, weight = (lowered[operand] for operand in node.inputs)
    if all(amount < stride for amount, stride in zip(extra, attributes["strides"], strict=True)):
        attributes |= {"output_padding": extra} if any(extra) else {}
        return emit("ConvTranspose", x, weight, **attributes)
    # Runtimes reject an output padding of a stride or more. No input reaches those positions, so pad with zeros.
    y = emit("ConvTranspose", x, weight, **attributes)
    lengths = [size - amount for size, amount in zip(node.shape[2:], extra, strict=True)]
    return pad_spatial(shaped(y, (*node.shape[:2], *lengths)), [0] * len(extra), extra)


@rule(DeformableConvolution)
def _deformable_convolution(lowered: ValueMap, node: Node) -> OnnxValue:
    x, offset, mask, weight = node.inputs
    attributes = geometry(node)
    before, after = margins(node)
    attributes["pads"] = constants([*before, *after])
    (attributes["offset_group"],) = constants([mask.shape[1] // math.prod(attributes["kernel_shape"])])
    attributes["group"] = op_of(node).groups
    inputs = [lowered[x], lowered[weight], lowered[offset], None, None if number_in(mask) == 1 else lowered[mask]]
    return OnnxNode("DeformConv", inputs, attributes, opset=19).result(node.dtype)  # opset 19 added DeformConv
