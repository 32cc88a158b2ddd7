"""Merges the two gradient passes of an attention into one, which computes the scores and their gradient only once."""

import math

from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node
from gradkiln.ops.attention import AttentionGradient, AttentionKeyValueGradient, AttentionQueryGradient
from gradkiln.ops.views import take_range
from gradkiln.sizes.ranges import counted


def merge_attention_gradients(graph: Graph) -> Graph:
    """Merge the passes that have the same operands. Where only one of them is used, it stays as it is."""
    nodes = graph.nodes()
    of_queries, of_keys = (
        {(node.op.settings, node.inputs) for node in nodes if isinstance(node.op, kind)}
        for kind in (AttentionQueryGradient, AttentionKeyValueGradient)
    )
    paired, merged = of_queries & of_keys, {}

    def rule(node: Node, original: Node) -> Node:
        if not isinstance(node.op, AttentionQueryGradient | AttentionKeyValueGradient):
            return node
        if (key := (node.op.settings, original.inputs)) not in paired:
            return node
        if key not in merged:
            operation = AttentionGradient(node.op.settings)
            size = sum(map(math.prod, operation.part_shapes(node.inputs)))
            merged[key] = Node(operation, node.inputs, [size], node.dtype)
        start = 0 if isinstance(node.op, AttentionQueryGradient) else node.inputs[0].size
        return take_range(merged[key], 0, counted(start, node.size))

    return graph.rewrite(rule) if paired else graph
