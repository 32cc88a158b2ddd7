"""One operator with fixed layouts, compiled on its own so that its workspace and time can be measured."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import cached_property

from gradkiln._version import VERSION
from gradkiln.graph.graph import Graph, Phase
from gradkiln.graph.node import Node
from gradkiln.kernels.algorithms import KernelAlgorithm
from gradkiln.kernels.selectable import pass_of
from gradkiln.ops.convolution import ConvolutionPass
from gradkiln.ops.deformable import DeformablePass
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.runtime.device import Device
from gradkiln.runtime.selection.descriptor import Descriptor
from gradkiln.runtime.selection.policy import PolicyPath
from gradkiln.runtime.stateless import StatelessProgram, argument_node


class SelectionProblem:
    """The operator `node`, for which an algorithm is to be chosen.

    `standalone` is a graph and its arguments. It holds `node`, and no other operator with a choice of algorithms.
    """

    def __init__(self, node: Node, device: Device, standalone: tuple[Graph, Sequence[Node]] | None = None) -> None:
        self.node, self.device, self.name = node, device, pass_of(node)
        self.algorithms = device._backend.library.algorithms(node)
        self.available = [algorithm for algorithm in self.algorithms if algorithm.available(node)]
        # This caches each compiled program, with the paths of the inner policies that matched inside it.
        self.programs: dict[Hashable, tuple[StatelessProgram, set[PolicyPath]]] = {}
        self._standalone = standalone

    @property
    def standalone(self) -> tuple[Graph, Sequence[Node]]:
        if self._standalone is None:
            node, op = self.node, self.node.op
            operands = [argument_node(x.shape, x.dtype, x.order) for x in node.inputs if x.dtype == node.dtype]
            value = node.with_inputs(operands + (op.all_in_use(node) if isinstance(op, RaggedMatmul) else []))
            result = argument_node(node.shape, node.dtype, node.order)
            self._standalone = Graph([Phase(writes={result: value})]), [*operands, result]
        return self._standalone

    def descriptor(self, algorithm: KernelAlgorithm) -> Descriptor:
        backend = self.device._backend.name
        return Descriptor(backend=backend, type_id=self.name, parameters=algorithm.parameters, name=algorithm.name)

    @cached_property
    def cache_key(self) -> str:
        # Timings hold only for these algorithms in this release, since kernels change between releases.
        set_name = " ".join([VERSION, *sorted(algorithm.name + algorithm.parameters for algorithm in self.algorithms)])
        arrays = self.standalone[1]
        layouts = " ".join(f"{x.dtype}{list(x.shape)}@{[a for a in x.layout if x.shape[a] != 1]}" for x in arrays)
        return "\n".join([self.device._backend.identity, self.name, set_name, layouts, repr(self.node.op)])

    def reuse_key(self, across: str) -> Hashable:
        """Return a key shared by a layer's problems of any batch size, or of any shape if `across` is "shapes"."""
        node, op = self.node, self.node.op
        same: list[Hashable] = [self.name, self.device._backend.name, node.origin.layer, node.dtype]
        if isinstance(op, ConvolutionPass | DeformablePass):
            windows = [replace(w, size=0, outputs=0, before=0) if across == "shapes" else w for w in op.windows]
            return *same, *windows, op.groups, node.shape[1:2], *(x.shape[1] for x in node.inputs)
        # In a gradient, the contracted axis may be the batch.
        contracted = None if node.origin.backward else node.inputs[0].shape[-1]
        return *same, node.origin.backward, () if across == "shapes" else (contracted, node.shape[1:])

    def __str__(self) -> str:
        op, layer = self.node.op, self.node.origin.layer
        text = f"{self.name} of {self.node.dtype} " + " and ".join(str(x.shape) for x in self.node.inputs)
        if isinstance(op, ConvolutionPass | DeformablePass):
            sizes = {what: tuple(getattr(w, what) for w in op.windows) for what in ("kernel", "stride", "dilation")}
            text += " with " + ", ".join(f"{what} {size}" for what, size in sizes.items()) + f", groups {op.groups}"
        return text + f' in layer "{layer}"' * bool(layer)
