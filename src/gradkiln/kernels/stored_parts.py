"""Reads a concatenation of stored arrays through tables, so that the code is the same for any number of parts.

`Concatenate.body` has a branch for each part. In a DenseNet every layer's kernels would repeat dozens of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass

from gradkiln.graph.node import Node, compose, same_axes
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Position, dense_strides, dot
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, index_value
from gradkiln.ops.concatenation import Concatenate
from gradkiln.ops.tapes import Slot
from gradkiln.ops.views import Permute, Reshape
from gradkiln.sizes.dims import is_dynamic

_MIN_PARTS = 4  # Fewer branches cost no more than the look-ups do.
_MAX_BLOCKS = 256  # The tables have an entry for each block, and should take only a few cache lines.


@dataclass(frozen=True)
class StoredParts:
    """A concatenation along `axis`, which is cut into *blocks* of `unit` positions that each lie inside one part."""

    axis: int
    unit: int
    # For each block, these are the node that stores its part, that part's length, and the block's place in the part.
    leaves: list[Node]
    lengths: list[int]
    starts: list[int]
    # A part's stride along an axis is `inner + outer * length`. For each axis, one of those two is zero.
    inner: list[int]
    outer: list[int]

    @staticmethod
    def of(node: Node, stored: Container[Node]) -> StoredParts | None:
        """Return None unless the node has many parts, which are all `stored`, and in the same layout."""
        assert isinstance(node.op, Concatenate)
        axis, parts = node.op.axis, list(_parts(node, node.op, stored))
        lengths = [part.shape[axis] for part in parts]
        if len(parts) < _MIN_PARTS or is_dynamic(*lengths) or min(lengths) < 2:
            return None
        unit, found = math.gcd(*lengths), [_as_stored(part, stored) for part in parts]
        leaves, layouts = [x[0] for x in found if x], {x[1] for x in found if x}
        if len(leaves) < len(parts) or len(layouts) > 1 or sum(lengths) > unit * _MAX_BLOCKS:
            return None
        (layout,) = layouts
        # With a length of 1 along the axis, the strides of the axes outside it are their factors.
        strides = dense_strides([1 if x == axis else size for x, size in enumerate(node.shape)], layout)
        outside = layout[: layout.index(axis)]
        blocks = [(x, n, start) for x, n in zip(leaves, lengths, strict=True) for start in range(0, n, unit)]
        return StoredParts(
            axis,
            unit,
            leaves=[leaf for leaf, _, _ in blocks],
            lengths=[length for _, length, _ in blocks],
            starts=[start for _, _, start in blocks],
            inner=[0 if x in outside else stride for x, stride in enumerate(strides)],
            outer=[stride if x in outside else 0 for x, stride in enumerate(strides)],
        )

    def load(self, k: Builder, at: Position, buffer_of: Callable[[Node], Buffer]) -> Value | None:
        """Return the elements at a position, or None if their lanes may lie in several parts or rows."""
        along, rows = at[self.axis], dot(at, self.outer)
        block = along // self.unit
        if block.lanes > 1 or rows.lanes > 1:
            return None
        block = block.clamp(len(self.leaves))
        within = k.look_up(self.starts, block) + along % self.unit
        offset = dot((*at[: self.axis], within, *at[self.axis + 1 :]), self.inner)
        if rows != ZERO:
            skipped = index_value(rows) * index_value(k.look_up(self.lengths, block))
            offset += skipped.as_index(0, rows.high * max(self.lengths))
        return k.load(k.one_of(list(map(buffer_of, self.leaves)), block), offset)


def _parts(node: Node, op: Concatenate, stored: Container[Node]) -> Iterator[Node]:
    for x in node.inputs:
        yield from _parts(x, op, stored) if x.op == op and x not in stored else [x]


def _as_stored(part: Node, stored: Container[Node]) -> tuple[Node, tuple[int, ...]] | None:
    """Return the stored node that a part only relabels, and the part's long axes from outermost to innermost."""
    axes = same_axes(part.shape)
    while part not in stored:
        mapped = compose(part.op.axis_map(part, 0), axes) if isinstance(part.op, Permute | Reshape) else None
        if mapped is None:
            return None
        part, axes = part.inputs[0], mapped
    layout = tuple(axis for x in part.layout if (axis := axes[x]) is not None)
    return None if isinstance(part.op, Slot) else (part, layout)
