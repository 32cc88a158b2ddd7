"""Gather, scatter, triangles and concatenation, with PyTorch's checks of their shapes."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial

from gradkiln._dtypes import boolean, int64
from gradkiln._errors import ArgumentError, DTypeError, ShapeError, user_place
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, views
from gradkiln.ops.batch_split import refuse_across_batch
from gradkiln.ops.concatenation import concatenate
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.elementwise import converted
from gradkiln.ops.indexing import gather, out_of_range, scatter, spread_index, take
from gradkiln.ops.ordering import cumsum
from gradkiln.ops.promotion import common_shape, common_type
from gradkiln.ops.reduction import kept_shape
from gradkiln.ops.scatter_reduce import REDUCTIONS, scatter_reduce
from gradkiln.sizes.dims import is_dynamic, larger
from gradkiln.sizes.ranges import counted, length_of, whole
from gradkiln.tensors import indexing
from gradkiln.tensors.context import active


def _checked_index(name: str, x: Node, dim: int, index: Node) -> tuple[int, list[range], Node]:
    """Return the axis, the part of `x` that `index` spans, and the checked index."""
    axis = views.wrap_axis(dim, len(x.shape))
    pairs = list(enumerate(zip(x.shape, index.shape, strict=False)))
    if len(index.shape) != len(x.shape) or any(i > size for a, (size, i) in pairs if a != axis):
        raise ShapeError(f"{name} along dim {dim} cannot use an index of shape {index.shape} on {x.shape}.")
    ranges = [whole(size if a == axis else i) for a, (size, i) in pairs]
    return axis, ranges, indexing.checked(index, x.shape[axis], wraps=False)


def _at_least_vector(x: Node) -> Node:
    """Reshape a scalar into a vector of one element, which is how PyTorch indexes it."""
    return views.reshape(x, x.shape or (1,))


def gathered(dim: int, x: Node, index: Node) -> Node:
    if not index.size and len(index.shape) != len(x.shape):
        return fill(0, index.shape, x.dtype)
    axis, ranges, checked = _checked_index("gather", _at_least_vector(x), dim, _at_least_vector(index))
    return views.reshape(gather(views.take_ranges(_at_least_vector(x), ranges), checked, axis), index.shape)


def scattered(dim: int, write: Callable[..., Node], x: Node, index: Node, source: ew.Operand) -> Node:
    """Call `write(x, index, values, axis)` on the parts of `x` and `source` that `index` spans."""
    if not x.shape:
        return views.reshape(scattered(dim, write, _at_least_vector(x), index, source), ())
    if not index.size and len(index.shape) != len(x.shape):
        return x
    axis, ranges, index = _checked_index("scatter", x, dim, _at_least_vector(index))
    source = converted(source, x.dtype)
    source = source if source.shape else views.expand(source, index.shape)
    if len(source.shape) != len(index.shape) or any(map(operator.lt, source.shape, index.shape)):
        raise ShapeError(f"scatter has an index of shape {index.shape}, but values of only {source.shape}.")
    part = indexing.ParsedIndex(ranges, tuple(map(length_of, ranges)))
    target, values = part.read(x), views.take_ranges(source, list(map(whole, index.shape)))
    return part.write(x, write(target, index, values, axis))


overwriting, adding = partial(scatter, add=False), partial(scatter, add=True)


def reducing(reduce: str, include_self: bool) -> Callable[..., Node]:
    if reduce not in REDUCTIONS:
        raise ArgumentError(f"reduce must be one of {', '.join(REDUCTIONS)}, but is {reduce!r}.")
    return partial(scatter_reduce, reduce=reduce, include_self=include_self)


def slices_written(dim: int, write: Callable[..., Node], x: Node, index: Node, source: Node) -> Node:
    """Scatter the slices of `source` to those of `x` that a vector of indices names."""
    axis, whole = views.wrap_axis(dim, len(x.shape)), _at_least_vector(x)
    places = spread_index(whole, index, axis)
    if len(index.shape) > 1 or _at_least_vector(source).shape != places.shape:
        raise ShapeError(f"cannot write {source.shape} into {x.shape} at an index of shape {index.shape} on dim {dim}.")
    return scattered(dim, write, x, places, _at_least_vector(source))


def slices_filled(dim: int, x: Node, index: Node, value: ew.Operand) -> Node:
    axis, value = views.wrap_axis(dim, len(x.shape)), converted(value, x.dtype)
    if len(index.shape) > 1 or value.shape:
        raise ShapeError(
            f"index_fill needs a vector of indices and one value, but got {index.shape} and {value.shape}."
        )
    size, places = _at_least_vector(x).shape[axis], _at_least_vector(index)
    counts = adding(
        fill(0, (size,), int64), indexing.checked(places, size, wraps=True), fill(1, places.shape, int64), 0
    )
    shape = [size if other == axis else 1 for other in range(len(x.shape))]
    return ew.where(views.reshape(ew.equal(counts, 0), shape), x, value)


def taken_along(dim: int | None, x: Node, index: Node) -> Node:
    """Gather after broadcasting on the other axes. Without `dim`, both operands are flattened."""
    if dim is None:
        return take(
            views.reshape(x, (x.size,)), indexing.checked(views.reshape(index, (index.size,)), x.size, wraps=False), 0
        )
    if len(x.shape) != len(index.shape):
        raise ShapeError(f"take_along_dim needs equally many dimensions, but got {x.shape} and {index.shape}.")
    axis, x_part, index_part = views.wrap_axis(dim, len(x.shape)), _at_least_vector(x), _at_least_vector(index)
    shape = common_shape("take_along_dim", [kept_shape(each.shape, [axis]) for each in (x_part, index_part)])
    x_part, index_part = (
        views.expand(each, (*shape[:axis], each.shape[axis], *shape[axis + 1 :])) for each in (x_part, index_part)
    )
    result = gather(x_part, indexing.checked(index_part, x_part.shape[axis], wraps=True), axis)
    return result if x.shape else views.reshape(result, ())


def masked_scattered(x: Node, mask: Node, source: Node) -> Node:
    """Replace the elements that `mask` picks, in order, by the first elements of `source`."""
    if mask.dtype != boolean:
        raise DTypeError(f"masked_scatter needs a bool mask, but got {mask.dtype}.")
    shape, place = common_shape("masked_scatter", [x.shape, mask.shape]), user_place()
    refuse_across_batch("masked_scatter", shape, range(len(shape)))
    counts = cumsum(views.reshape(ew.cast(views.expand(mask, shape), int64), (math.prod(shape),)), 0)
    problem = "masked_scatter has fewer values in its source than its mask picks."
    if counts.size:
        active().checks.append(out_of_range(counts, 0, source.size + 1, lambda _: ArgumentError(problem, place)))
    values = take(views.reshape(source, (source.size,)), ew.maximum(ew.sub(counts, 1), 0), 0)
    return ew.where(mask, views.reshape(ew.cast(values, x.dtype), shape), x)


def triangle(keeps: Callable[[Node, int], Node], diagonal: int, x: Node) -> Node:
    if len(x.shape) < 2:
        raise ShapeError(f"a triangle needs at least 2 dimensions, but the shape is {x.shape}.")
    return ew.where(keeps(ew.sub(iota(x.shape[-2:], 1), iota(x.shape[-2:], 0)), diagonal), x, fill(0, (), x.dtype))


def diagonal_matrix(diagonal: int, x: Node) -> Node:
    size = x.size + larger(diagonal, -diagonal)
    row, shape = views.embed(x, (size,), [larger(diagonal, 0)], [1]), (size, size)
    return ew.where(ew.equal(ew.sub(iota(shape, 1), iota(shape, 0)), diagonal), row, fill(0, (), x.dtype))


def rolled(dim: int, amount: int, x: Node) -> Node:
    axis = views.wrap_axis(dim, len(x.shape))
    size = x.shape[axis]
    cut = -amount % larger(size, 1)
    if is_dynamic(size, cut):  # The part on either side of the cut may be empty, which a run-time size cannot be.
        return views.take_range(concatenate([x, x], axis), axis, counted(cut, size))
    return concatenate([views.take_range(x, axis, part) for part in (range(cut, size), range(cut))], axis)


def concatenated(parts: Sequence[Node], dim: int) -> Node:
    dtype = common_type(parts)
    # As in PyTorch, an empty vector fits any shape, so that a result can be collected starting from `tensor([])`.
    if any(len(x.shape) != 1 for x in parts):
        parts = [x for x in parts if x.shape != (0,)]
    first = parts[0].shape
    dim = 0 if all(x.shape == (0,) for x in parts) else dim
    axis = views.wrap_axis(dim, len(first))
    if not first or any(
        len(x.shape) != len(first) or x.shape[:axis] + x.shape[axis + 1 :] != first[:axis] + first[axis + 1 :]
        for x in parts
    ):
        raise ShapeError(f"cat along dim {dim} needs equal sizes elsewhere, but got {[x.shape for x in parts]}.")
    return concatenate([ew.cast(x, dtype) for x in parts], axis)
