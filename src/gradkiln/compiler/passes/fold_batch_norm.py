"""Folds a batch norm with fixed statistics into the weights and bias of the convolution or dense layer before it."""

from gradkiln.compiler.passes.stages import is_frozen
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node, users_of
from gradkiln.ops import elementwise as ew
from gradkiln.ops.convolution import Convolution
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.normalization import BatchNorm
from gradkiln.ops.views import Expand, reshape


def fold_batch_norm(graph: Graph) -> Graph:
    """Fold only frozen operands, so that the new weights are computed once and not in every run."""
    nodes, roots, frozen = graph.nodes(), set(graph.roots), set(graph.frozen)
    norms = [node for node in nodes if isinstance(node.op, BatchNorm)]
    if not (frozen and norms):
        return graph
    users = users_of(nodes)
    for node in nodes:
        if is_frozen(node, frozen):
            frozen.add(node)

    def has_one_user(node: Node) -> bool:
        return len(users[node]) == 1 and node not in roots

    def foldable(norm: Node) -> bool:
        x, mean, *_ = norm.inputs
        is_per_channel = len(x.shape) > 1 and mean.size == x.shape[1] == mean.shape[1]
        if not (is_per_channel and frozen.issuperset(norm.inputs[1:]) and has_one_user(x)):
            return False
        if x.op is ew.add:
            x, bias = x.inputs
            if not (bias in frozen and isinstance(bias.op, Expand) and bias.inputs[0].shape == mean.shape):
                return False
        is_layer = isinstance(x.op, Convolution) or (isinstance(x.op, Matmul) and len(x.shape) == 2)
        return is_layer and has_one_user(x) and x.inputs[1] in frozen

    def rule(node: Node, original: Node) -> Node:
        if not (isinstance(node.op, BatchNorm) and foldable(original)):
            return node
        x, mean, inverse_deviation, gamma, beta = node.inputs
        layer, offset = (x.inputs[0], ew.sub(x.inputs[1].inputs[0], mean)) if x.op is ew.add else (x, ew.neg(mean))
        source, weight = layer.inputs
        gain = ew.mul(inverse_deviation, gamma)
        # The output channels are the first axis of a convolution's weight, and the last of a matmul's.
        trailing = len(weight.shape) - 1 if isinstance(layer.op, Convolution) else 0
        folded = layer.with_inputs([source, ew.mul(weight, reshape(gain, (gain.size,) + (1,) * trailing))])
        return ew.add(folded, ew.add(ew.mul(offset, gain), beta))

    return graph.rewrite(rule) if any(map(foldable, norms)) else graph
