"""Makes the sparse gradients that `SparseAdam` needs from a program's dense ones.

That optimizer updates every row that was looked up, even one whose gradient is zero, so the dense gradient is not
enough. The program also counts the look-ups of each row. The counts pose as the gradient of an extra parameter, and so
are summed over shards and backward passes like any other gradient.
"""

from collections.abc import Iterable, Mapping

import torch

from gradkiln._dtypes import float32
from gradkiln._errors import UsageError
from gradkiln.graph.node import Node
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import add
from gradkiln.ops.indexing import Scatter, scatter
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import active
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import torch_view


class RowCounts:
    """The extra parameter of each table."""

    def __init__(self) -> None:
        self._of_table: dict[torch.Tensor, Parameter] = {}

    def trace(self, gradients: Mapping[torch.Tensor, Node]) -> dict[Parameter, Node]:
        """Return the counts for these tables' gradients, by their extra parameters."""
        counts = {}
        for table, gradient in gradients.items():
            if gradient.shape != table.shape or table.ndim != 2 or not (indices := _indices_in(gradient)):
                raise UsageError(
                    f"SparseAdam takes only tables that are read by nn.Embedding, but a parameter of shape "
                    f"{tuple(table.shape)} is used in another way.\nGive that parameter to Adam."
                )
            shape = (len(table), 1)
            if table not in self._of_table or self._of_table[table].shape != shape:
                storage = Storage(shape, float32, role="parameter")
                self._of_table[table] = Parameter._from_storage(storage).requires_grad_()
            total = fill(0, shape, float32)
            for index in indices:
                rows = Tensor._from_node(active(), index)[:, :1]._as_node(active())
                total = scatter(total, rows, fill(1, rows.shape, float32), 0, add=True)
            counts[self._of_table[table]] = total
        return counts

    @property
    def are_waiting(self) -> bool:
        return any(counts._grad is not None for counts in self._of_table.values())

    def follow_zero_grad(self) -> None:
        for table, counts in self._of_table.items():
            if table.grad is None:
                counts._grad = None

    def make_sparse(self, tables: Iterable[torch.Tensor]) -> None:
        """Replace each table's dense `.grad` by a sparse one, and start counting again."""
        for table in tables:
            if table.grad is None or table.grad.is_sparse:
                continue
            # A backward pass in PyTorch may have added rows that were not counted.
            is_used = table.grad.reshape(len(table), -1).any(1)
            if (counts := self._of_table.get(table)) is not None and counts._grad is not None:
                is_used |= torch_view(counts._grad._array())[:, 0].to(table.device) > 0
                counts._grad = None
            rows = is_used.nonzero()[:, 0]
            table.grad = torch.sparse_coo_tensor(rows[None], table.grad[rows], table.shape, check_invariants=False)


def _indices_in(gradient: Node) -> list[Node] | None:
    """Return the indices of the look-ups, if the gradient is a sum of nothing but their gradients."""
    indices, pending = [], [gradient]
    while pending:
        node = pending.pop()
        if node.op is add:
            pending += node.inputs
        elif isinstance(node.op, Scatter) and node.op.axis == 0:
            indices.append(node.inputs[1])
        else:
            return None
    return indices
