"""Checks that a trace uses its batch axes in a way that holds for a shard of any number of rows.

The trace's guards are on the global batch, so they do not keep a slice within a shard, or a size above zero.
"""

from collections.abc import Callable, Iterable, Sequence

from gradkiln.distributed.shard_scope import ShardScope, ShardSizes
from gradkiln.graph.node import Node, ancestors
from gradkiln.graph.recurrence import LoopStep
from gradkiln.ops.constants import SizeValue
from gradkiln.ops.indexing import Gather, Scatter
from gradkiln.ops.views import Embed, Slice
from gradkiln.sizes.dims import lower_bound, same
from gradkiln.sizes.scope import SizeScope


def holds_for_any_rows(roots: Iterable[Node], traced: SizeScope) -> bool:
    """Tell whether each batch axis is a multiple of the batch's size, and no node takes only some rows of one."""
    assert traced.batch is not None
    batch, has_batch = traced.symbols[traced.batch], traced.has_batch
    any_rows = ShardScope(traced, ShardSizes(batch.value, batch.value, 1), 1, batch_varies=True)
    any_rows.take_ranges()

    def is_multiple(size: int) -> bool:
        return same(size // batch * batch, size) and not has_batch(size // batch)

    def is_inside(start: int, step: int, small: int, large: int) -> bool:
        if not any(map(has_batch, (start, step, small, large))):
            return True
        margins = start, large - 1 - start - (small - 1) * step
        return has_batch(small) and has_batch(large) and all(lower_bound(any_rows.in_shard(x)) >= 0 for x in margins)

    def holds(node: Node) -> bool:
        op, sizes = node.op, list(filter(has_batch, node.shape))
        if not all(map(is_multiple, sizes)):
            return False
        if isinstance(op, Slice | Embed):
            small, large = (node, node.inputs[0]) if isinstance(op, Slice) else (node.inputs[0], node)
            return all(map(is_inside, op.starts, op.steps, small.shape, large.shape))
        if isinstance(op, Gather):
            return bool(sizes) or not has_batch(node.inputs[0].size)
        settings = [op.count] if isinstance(op, LoopStep) else op.numbers
        return isinstance(op, SizeValue) or not any(map(has_batch, settings))

    return all(map(holds, ancestors(roots)))


def used_as_values(roots: Sequence[Node], picks_samples: Callable[[Node], bool]) -> set[Node]:
    """Return the nodes that reach the roots other than as an index along the batch.

    Only there are a shard's own numbers right, such as `arange(len(x))` in `x[arange(len(x)), labels]`.
    """
    used = set(roots)
    for node in reversed(ancestors(roots)):
        if node in used:
            if isinstance(node.op, Scatter) and node.op.kind != "sum":
                continue  # Such a scatter only finds which of several writes to an element comes last.
            is_harmless = isinstance(node.op, Scatter) or (isinstance(node.op, Gather) and picks_samples(node))
            used.update(node.inputs[:1] if is_harmless else node.inputs)
    return used
