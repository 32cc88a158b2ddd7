"""Proves that an array has one value above its diagonal, or on and below it, at every run-time size.

This finds causal masks, whether they are stored, cut from a stored one, or computed by comparing positions.
"""

from functools import cache
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, views
from gradkiln.ops.constants import Constant, Fill, Iota, SizeValue
from gradkiln.sizes.dims import is_dynamic, is_one, same

# For each axis of a node, the index of the mask that it follows. An axis with None may be read at any position.
_Roles: TypeAlias = tuple[Literal["row", "column"] | None, ...]

_VIEWS = (views.Identity, views.Detach, views.Reshape, views.Permute, views.Expand, views.Slice)
# The search looks through at most this many nodes, since it is recursive.
_MAX_DEPTH = 100


class _Linear(NamedTuple):
    """The integers `rows * row + columns * column + offset`."""

    rows: int
    columns: int
    offset: Any


def value_on_triangle(mask: Node, *, upper: bool) -> Any:
    """Return the one value that `mask` has where `column > row` if `upper`, or else on the rest. None means unknown."""

    @cache
    def value_of(node: Node, roles: _Roles, depth: int) -> Any:
        """Return a Python number, a `_Linear` or None."""
        # An axis of length 1 is broadcast, so it follows neither index.
        op, roles = node.op, tuple(None if is_one(n) else role for n, role in zip(node.shape, roles, strict=True))
        if isinstance(op, Fill):
            return node.dtype.type(op.value).item()
        if isinstance(op, SizeValue):
            return _Linear(0, 0, op.value) if node.dtype == int64 else None
        if isinstance(op, Iota):
            role = roles[op.axis]
            return _Linear(int(role == "row"), int(role == "column"), 0) if role else None
        if isinstance(op, Constant):
            return _stored_value(op.array, roles, upper)
        if depth and type(op) in _VIEWS:
            return value_of(node.inputs[0], _operand_roles(node, roles), depth - 1)
        if depth and isinstance(op, ew.Where):
            test = value_of(node.inputs[0], roles, depth - 1)
            return None if test is None else value_of(node.inputs[1 if test else 2], roles, depth - 1)
        if depth and isinstance(op, ew.Elementwise | ew.Cast):
            return _combined(node, [value_of(x, roles, depth - 1) for x in node.inputs], upper)
        return None

    rank, last = len(mask.shape), ("row", "column")
    value = value_of(mask, (*[None] * rank, *last)[2:], _MAX_DEPTH)
    return None if isinstance(value, _Linear) else value


def _operand_roles(view: Node, roles: _Roles) -> _Roles:
    op, found = view.op, []
    for axis in range(len(view.inputs[0].shape)):
        if isinstance(op, views.Slice):
            target = axis if same(op.starts[axis], 0) and is_one(op.steps[axis]) else None
        else:
            target = op.preserved_axis(view, 0, axis)
        found.append(None if target is None else roles[target])
    return tuple(found)


def _stored_value(array: Array, roles: _Roles, upper: bool) -> Any:
    if "row" in roles and "column" in roles:
        array = np.moveaxis(array, (roles.index("row"), roles.index("column")), (-2, -1))
        array = array[..., np.triu(np.ones(array.shape[-2:], bool), 1) == upper]
    return array.flat[0].item() if array.size and (array == array.flat[0]).all() else None


def _combined(node: Node, operands: list[Any], upper: bool) -> Any:
    op, dtype = node.op, node.inputs[0].dtype
    if any(x is None for x in operands):
        return None
    if not any(isinstance(x, _Linear) for x in operands):
        with np.errstate(all="ignore"):
            return np.asarray(op.reference(node, [np.array(x, dtype) for x in operands])).astype(node.dtype).item()
    if isinstance(op, ew.Cast) or len(operands) != 2 or dtype != int64:
        return None
    a, b = (x if isinstance(x, _Linear) else _Linear(0, 0, x) for x in operands)
    if op is ew.add:
        return _Linear(*(x + y for x, y in zip(a, b, strict=True)))
    if op is ew.mul:
        factor, other = operands if isinstance(operands[1], _Linear) else operands[::-1]
        return None if isinstance(factor, _Linear) else _Linear(*(factor * x for x in other))
    difference = _Linear(*(x - y for x, y in zip(a, b, strict=True)))
    if op is ew.sub:
        return difference
    if op in (ew.less, ew.less_equal):
        return _is_negative(difference._replace(offset=difference.offset - (op is ew.less_equal)), upper)
    return None


def _is_negative(x: _Linear, upper: bool) -> bool | None:
    """Return whether `x` is negative on the whole triangle, or None if that differs within it."""
    if x.rows != -x.columns or is_dynamic(x.offset):
        return None
    # `x` is at its extreme on the triangle's diagonal edge, and moves by `slope` with each step away from that.
    edge, slope = (x.offset + x.columns, x.columns) if upper else (x.offset, -x.columns)
    return True if edge < 0 and slope <= 0 else False if edge >= 0 and slope >= 0 else None
