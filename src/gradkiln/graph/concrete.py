"""Copies nodes that have run-time sizes, with the sizes of one run."""

from collections.abc import Callable, Iterable
from typing import Any

from gradkiln.graph.node import Node, ancestors
from gradkiln.sizes.evaluation import with_numbers


def concrete_copies(roots: Iterable[Node], value_of: Callable[[Any], Any]) -> dict[Node, Node]:
    """Return a copy of each of the roots and their ancestors, for the interpreter."""
    copies: dict[Node, Node] = {}
    for node in ancestors(roots):
        op, shape = with_numbers(node.op, value_of), with_numbers(node.shape, value_of)
        copies[node] = Node(op, [copies[x] for x in node.inputs], shape, node.dtype, node.order, node.origin)
    return copies
