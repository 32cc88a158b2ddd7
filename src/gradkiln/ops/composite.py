"""Element-wise functions that are written in other operators, but have derivatives of their own.

Differentiating such a formula would be slow, and would give NaN wherever a branch that is not taken is infinite.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from gradkiln._dtypes import Array, DType, float64
from gradkiln.graph.graph import input_node
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.batch_split import split_as
from gradkiln.ops.constants import fill
from gradkiln.ops.promotion import common_shape, common_type
from gradkiln.ops.views import Identity, expand
from gradkiln.sizes.dims import same_shape


@dataclass(frozen=True)
class Composite(ew.Pointwise):
    """A function of floats. Calling it broadcasts and promotes the operands, and builds the node."""

    # Whether `formula` gets its operands in float64, for the digits and the range that its steps need.
    is_wide: ClassVar[bool] = True

    def formula(self, precision: DType, *operands: Node) -> Node:
        """Return the value, which needs only the accuracy of the type `precision`."""
        raise NotImplementedError

    def slopes(self, y: Node, *operands: Node) -> Sequence[ew.Operand | None]:
        """Return the derivative by each operand, given the result `y`. By default the function has none."""
        return [None] * len(operands)

    def __call__(self, *operands: ew.Operand) -> Node:
        dtype = common_type([*operands, 0.0])
        nodes = [ew.converted(x, dtype) for x in operands]
        shape = common_shape(self.name, [x.shape for x in nodes])
        return Node(self, [expand(x, shape) for x in nodes], shape, dtype)

    @split_as(None)  # No constant of a formula depends on the size of the batch.
    def _expanded(self, operands: Sequence[Node]) -> Node:
        dtype = operands[0].dtype
        return ew.cast(self.formula(dtype, *(ew.cast(x, float64) if self.is_wide else x for x in operands)), dtype)

    def decompose(self, node: Node) -> Node:
        return self._expanded(node.inputs)

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        inputs = {input_node(array.shape, array.dtype): array for array in arrays}
        return evaluate([self._expanded(list(inputs))], inputs)[0]

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [None if slope is None else ew.mul(dy, slope) for slope in self.slopes(node, *node.inputs)]


class ZeroGradient(Identity):
    """Has the value and the gradient of its first operand, and gives the others a gradient of zero."""

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        return [dy, *(fill(0, x.shape, x.dtype) for x in node.inputs[1:])]

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return axis if same_shape(node.inputs[operand].shape, node.shape) else None


def with_zero_gradient(value: Node, *others: Node) -> Node:
    """Return `value`, as a function of `others` too. An optimizer skips a weight with no gradient, but not with 0."""
    return Node(ZeroGradient(), [value, *others], value.shape, value.dtype)
