"""PyTorch's rules for type promotion and broadcasting."""

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from gradkiln._dtypes import DType, Shape, boolean, float32, int64, is_half
from gradkiln._errors import ShapeError
from gradkiln.graph.node import Node
from gradkiln.sizes.dims import is_one, same_shape

_CATEGORY = {"b": 0, "u": 1, "i": 1, "f": 2, "V": 2}  # bfloat16 is of kind V


def can_hold(target: DType, source: DType) -> bool:
    """Return whether `source` converts to `target` without going from float to integer, or from integer to bool."""
    return _CATEGORY[target.kind] >= _CATEGORY[source.kind]


def number_type(number: float) -> DType:
    return boolean if isinstance(number, bool) else int64 if isinstance(number, int) else float32


def _promote(a: DType, b: DType) -> DType:
    if a != b and is_half(a) and is_half(b):
        return float32
    return np.promote_types(a, b) if _CATEGORY[a.kind] == _CATEGORY[b.kind] else a if can_hold(a, b) else b


def common_type(operands: Sequence[Node | float]) -> DType:
    """Return the promoted type. Within bool, integer or float, arrays outrank 0-d arrays, which outrank numbers."""
    types = {x.dtype if isinstance(x, Node) else None for x in operands}
    if len(types) == 1 and (only := types.pop()) is not None:
        return only
    tiers = [
        [x.dtype for x in operands if isinstance(x, Node) and x.shape],
        [x.dtype for x in operands if isinstance(x, Node) and not x.shape],
        [number_type(x) for x in operands if not isinstance(x, Node)],
    ]
    return reduce(lambda a, b: a if can_hold(a, b) else b, [reduce(_promote, tier) for tier in tiers if tier])


def common_shape(name: str, shapes: Sequence[Shape]) -> Shape:
    if all(same_shape(shape, shapes[0]) for shape in shapes):
        return shapes[0]
    common = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if not is_one(size)] or [1]
        # Only a constant 1 is broadcast. Comparing a run-time size with 1 makes it one, if that is its value.
        if any(size != first and size != 1 and first != 1 for size in others):
            raise ShapeError(f"{name} cannot broadcast the shapes {' and '.join(map(str, shapes))}.")
        common.append(first)
    return tuple(reversed(common))
