"""Selects an algorithm for each operator that has several, and lowers the operator with it."""

from dataclasses import replace

from gradkiln.compiler.compilation import Chooser, Compilation
from gradkiln.compiler.passes.assign_layouts import assign_layout
from gradkiln.compiler.passes.merge_attention import merge_attention_gradients
from gradkiln.compiler.passes.stages import is_frozen
from gradkiln.graph.graph import Graph
from gradkiln.graph.node import Node, ancestors, substitute
from gradkiln.graph.recurrence import Scopes
from gradkiln.kernels.selectable import pass_of


def select_algorithms(c: Compilation) -> Graph:
    """Lower each operator. With no chooser, take its first available algorithm, which is reproducible."""
    graph = merge_attention_gradients(c.graph) if c.backend.library.merges_attention_gradients else c.graph
    frozen = {node for node in c.graph.nodes() if not node.inputs and is_frozen(node, c.graph.frozen)}
    scopes = Scopes()

    def lowered(node: Node, chooser: Chooser | None) -> Node:
        if is_frozen(node, frozen):
            frozen.add(node)
        algorithms = c.backend.library.algorithms(node)
        if not algorithms:
            return node
        if chooser is not None and pass_of(node):
            algorithm, chooser = chooser.choose(node)
        else:
            algorithm = next(a for a in algorithms if a.available(node))
        # A loop-invariant operand counts as frozen, so it is packed once for all steps.
        result = algorithm.lower(node, {x for x in node.inputs if x in frozen or scopes.of(x) != scopes.of(node)})
        label = "/".join(filter(None, [node.origin.algorithm, pass_of(node) and algorithm.name]))

        def lower_part(x: Node, _: Node) -> Node:
            # A view is not labelled with the algorithm, because unrelated kernels may read it too.
            origin = replace(node.origin, algorithm="" if x.op.is_view else label)
            return lowered(assign_layout(Node(x.op, x.inputs, x.shape, x.dtype, x.order, origin)), chooser)

        # An algorithm may be made of operators that have algorithms themselves.
        return substitute([result], ancestors([result], lambda x: x.serial > node.serial), lower_part)[0]

    return graph.rewrite(lambda node, _: lowered(node, c.chooser))
