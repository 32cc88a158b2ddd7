"""Implements `x[key]`. Integers and slices apply first, as in PyTorch; then arrays and masks, as in NumPy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np

from gradkiln._dtypes import Shape, boolean, int64, uint8
from gradkiln._errors import ArgumentError, DTypeError, RangeError, ShapeError, UsageError, user_place
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import converted
from gradkiln.ops.indexing import as_indices, out_of_range, scatter, spread_index, take
from gradkiln.ops.promotion import common_shape
from gradkiln.ops.views import embed, expand, flip, permute, reshape, take_ranges
from gradkiln.sizes.dims import as_dim
from gradkiln.sizes.ranges import ascending, counted, length_of, sliced, whole
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.context import active, compiling
from gradkiln.tensors.host import as_array, is_array


@dataclass
class ParsedIndex:
    """A parsed index: a range along each axis, then a reshape, then `arrays` of indices for axes of the result."""

    ranges: list[range] = field(default_factory=list)
    shape: Shape = ()
    arrays: dict[int, Any] = field(default_factory=dict)

    @property
    def _ascending(self) -> list[range]:
        return list(map(ascending, self.ranges))

    @property
    def _reversed(self) -> list[int]:
        return [axis for axis, r in enumerate(self.ranges) if r.step < 0]

    def read(self, x: Node) -> Node:
        return reshape(flip(take_ranges(x, self._ascending), self._reversed), self.shape)

    def write(self, x: Node, part: Node) -> Node:
        part = flip(reshape(part, list(map(length_of, self.ranges))), self._reversed)
        place = (x.shape, [r.start for r in self._ascending], [r.step for r in self._ascending])
        return ew.where(embed(fill(True, part.shape, boolean), *place), embed(part, *place), x)


def _whole_number(value: Any) -> int:
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise DTypeError(f"an index must be an integer, a slice or a tensor of integers, but got {value!r}.")
    return as_dim(value)


def _normalised(part: Any) -> Any:
    """Convert the arrays and sequences in a key to NumPy arrays. Traced tensors have no value, so they are kept."""
    if isinstance(part, list | range | tuple):
        return as_array(part) if len(part) else np.zeros(0, int64)
    if not is_array(part) or (isinstance(part, TensorBase) and compiling()):
        return part
    array = as_array(part)
    return array[()] if not array.shape and array.dtype.kind == "i" else array


def is_mask(part: Any) -> bool:
    return is_array(part) and part.dtype == boolean


def parse(key: Any, shape: Shape) -> ParsedIndex:
    parts = list(map(_normalised, key if isinstance(key, tuple) else [key]))
    ellipses = [number for number, part in enumerate(parts) if part is Ellipsis]
    indexed = sum(part.ndim if is_mask(part) else 1 for part in parts if part is not None and part is not Ellipsis)
    skipped = len(shape) - indexed
    if skipped < 0 or len(ellipses) > 1:
        raise RangeError(f"too many indices, or more than one `...`, for a tensor of shape {shape}.")
    start = ellipses[0] if ellipses else len(parts)
    parts[start : start + 1] = [slice(None)] * skipped

    selection = ParsedIndex()
    for part in parts:
        axis = len(selection.ranges)
        if part is None:
            selection.shape += (1,)
        elif is_array(part):
            if part.dtype == uint8:
                raise DTypeError("a uint8 index could be a mask or positions. Convert it with .bool() or .long().")
            sizes = shape[axis : axis + (part.ndim if is_mask(part) else 1)]
            if is_mask(part) and (part.shape != sizes or not sizes):
                raise ShapeError(f"a mask of shape {part.shape} does not fit {shape} at dim {axis}.")
            arrays = part.nonzero() if isinstance(part, np.ndarray) and is_mask(part) else [part]
            selection.arrays.update(enumerate(arrays, len(selection.shape)))
            selection.ranges += map(whole, sizes)
            selection.shape += sizes
        elif isinstance(part, slice):
            bounds = [None if bound is None else _whole_number(bound) for bound in (part.start, part.stop, part.step)]
            if bounds[2] == 0:
                raise ArgumentError("the step of a slice cannot be 0.")
            selection.ranges.append(sliced(shape[axis], slice(*bounds)))
            selection.shape += (length_of(selection.ranges[-1]),)
        else:
            position = _whole_number(part)
            if not -shape[axis] <= position < shape[axis]:
                raise RangeError(f"index {position} is out of range for dim {axis}, of size {shape[axis]}.")
            selection.ranges.append(counted(position + shape[axis] if position < 0 else position, 1))
    return selection


def checked(index: Node, size: int, *, wraps: bool) -> Node:
    """Return the indices as non-negative int64, and add a check that stops the run if one is out of range."""
    index, place = as_indices("indices", index), user_place()

    def complain(value: int) -> Exception:
        return RangeError(f"index {value} is out of range for a dimension of size {size}.", place)

    if index.size:
        active().checks.append(out_of_range(index, -size if wraps else 0, size, complain))
    return ew.where(ew.less(index, 0), ew.add(index, size), index) if wraps else index


class _MergedAxes:
    """Merges the indexed axes of `x` into one. As in NumPy, it comes first unless those axes are adjacent."""

    def __init__(self, x: Node, axes: Sequence[int], indices: Sequence[Node]) -> None:
        if any(index.dtype == boolean for index in indices):
            raise UsageError(
                "how many elements a mask picks is not known inside a compiled function. "
                "Use gk.where or masked_fill, or assign one value through a single mask."
            )
        shape = common_shape("indexing", [index.shape for index in indices])
        indices = [expand(index, shape) for index in indices] if 0 in shape else indices
        sizes, others = [x.shape[axis] for axis in axes], [axis for axis in range(len(x.shape)) if axis not in axes]
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        self.order = [*others[: self.axis], *axes, *others[self.axis :]]
        self.before, self.after = ([x.shape[a] for a in part] for part in (others[: self.axis], others[self.axis :]))
        self.x = reshape(permute(x, self.order), [*self.before, math.prod(sizes), *self.after])
        terms = (checked(index, size, wraps=True) for index, size in zip(indices, sizes, strict=True))
        self.index = reduce(ew.add, (ew.mul(term, math.prod(sizes[n + 1 :])) for n, term in enumerate(terms)))


def pick(axes: Sequence[int], x: Node, *indices: Node) -> Node:
    merged = _MergedAxes(x, axes, indices)
    return take(merged.x, merged.index, merged.axis)


def broadcast_into(value: Node, shape: Sequence[int]) -> Node:
    """Broadcast as an assignment does, where the value may have extra leading axes of length 1."""
    extra = max(len(value.shape) - len(shape), 0)
    return expand(reshape(value, value.shape[extra:]) if math.prod(value.shape[:extra]) == 1 else value, shape)


def put(axes: Sequence[int], x: Node, value: Node | float, *indices: Node, add: bool = False) -> Node:
    """Return `x` with `value` written or added at the indexed places."""
    value = converted(value, x.dtype)
    if len(indices) == 1 and indices[0].dtype == boolean and not add:
        mask, before = indices[0], x.shape[: axes[0]]
        after = x.shape[len(before) + len(mask.shape) :]
        if len(value.shape) <= len(after) or value.shape[-len(after) - 1] == 1:
            value = reshape(broadcast_into(value, (*before, 1, *after)), before + (1,) * len(mask.shape) + after)
            return ew.where(reshape(mask, mask.shape + (1,) * len(after)), value, x)
    merged = _MergedAxes(x, axes, indices)
    index = spread_index(merged.x, merged.index, merged.axis)
    values = reshape(broadcast_into(value, [*merged.before, *merged.index.shape, *merged.after]), index.shape)
    result = reshape(scatter(merged.x, index, values, merged.axis, add=add), [x.shape[a] for a in merged.order])
    return permute(result, np.argsort(merged.order).tolist())
