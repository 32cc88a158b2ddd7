"""Order statistics and searches, with PyTorch's checks and result shapes."""

import math
from collections.abc import Callable

from gradkiln._dtypes import boolean, int64
from gradkiln._errors import RangeError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.batch_split import refuse_across_batch
from gradkiln.ops.constants import fill
from gradkiln.ops.indexing import gather
from gradkiln.ops.order_statistics import insertion_position, kth_position, median_position, mode_position
from gradkiln.ops.ordering import argsort
from gradkiln.ops.promotion import common_type
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import detach, overwrite, reshape, wrap_axis
from gradkiln.sizes.dims import is_always_at_most
from gradkiln.tensors.indexing import checked

# Up to this many candidates, comparing with each is quicker than sorting them.
_MAX_COMPARED = 32


def _flat(x: Node) -> Node:
    return reshape(x, (x.size,))


def positions(find: Callable[[Node, int], Node], dim: int, x: Node) -> Node:
    """Return the positions that `find` picks along `dim`. A scalar counts as a vector of one element."""
    axis = wrap_axis(dim, len(x.shape))
    if not x.shape:
        return reshape(find(_flat(x), 0), ())
    refuse_across_batch("a search for a median, a rank or a running extreme", x.shape, [axis])
    return find(x, axis)


def values_at(dim: int, x: Node, index: Node) -> Node:
    return gather(x, index, wrap_axis(dim, len(x.shape))) if x.shape else x


def kth(k: int, x: Node, axis: int) -> Node:
    if not 1 <= k <= x.shape[axis]:
        raise RangeError(f"kthvalue needs a k from 1 to {x.shape[axis]}, but got {k}.")
    return kth_position(x, axis, k - 1)


def median(skips_nan: bool, x: Node, axis: int) -> Node:
    if not x.shape[axis]:
        raise ShapeError(f"median needs at least one element, but reduces an empty dimension of {x.shape}.")
    return median_position(x, axis, skips_nan=skips_nan)


def mode(x: Node, axis: int) -> Node:
    if not x.shape[axis]:
        raise ShapeError(f"mode needs at least one element, but reduces an empty dimension of {x.shape}.")
    return mode_position(x, axis)


def overall_median(skips_nan: bool, x: Node) -> Node:
    """Return the median of all elements. Those that equal it share the gradient."""
    refuse_across_batch("a median", x.shape, range(len(x.shape)))
    x = _flat(x)
    if not x.size:
        return reshape(ew.add(reduce("sum", x, [0]), fill(math.nan, (), x.dtype)), ())
    value = gather(x, median_position(x, 0, skips_nan=skips_nan), 0)
    if x.dtype.kind == "f":
        ties = ew.where(ew.equal(value, value), ew.equal(x, value), ew.not_equal(x, x))
        mean = ew.div(reduce("sum", ew.where(ties, x, 0), [0]), reduce("sum", ew.cast(ties, x.dtype), [0]))
        value = overwrite(mean, detach(value))
    return reshape(value, ())


def searched(right: bool, sequence: Node, values: ew.Operand, sorter: Node | None) -> Node:
    """Return where each value would go in a sorted vector, or in its own row of a batch of sorted rows."""
    values = values if isinstance(values, Node) else fill(values, (), common_type([sequence, values]))
    if len(sequence.shape) != 1 and (len(values.shape) < 2 or sequence.shape[:-1] != values.shape[:-1]):
        raise ShapeError(f"cannot search a sequence of shape {sequence.shape} for values of shape {values.shape}.")
    if sorter is not None:
        if sorter.shape != sequence.shape:
            raise ShapeError(f"the sorter has the shape {sorter.shape}, but the sequence has {sequence.shape}.")
        sequence = gather(sequence, checked(sorter, sequence.shape[-1], wraps=False), len(sequence.shape) - 1)
    if len(sequence.shape) > 1:
        return insertion_position(sequence, values, right=right)
    dtype = common_type([sequence, values])
    return reshape(
        insertion_position(ew.cast(sequence, dtype), _flat(ew.cast(values, dtype)), right=right), values.shape
    )


def is_among(elements: ew.Operand, candidates: ew.Operand) -> Node:
    dtype = common_type([elements, candidates])
    x, table = ew.converted(elements, dtype), _flat(ew.converted(candidates, dtype))
    if is_always_at_most(table.size, _MAX_COMPARED):
        matches = ew.cast(ew.equal(reshape(x, (x.size, 1)), table), int64)
        return reshape(ew.cast(reduce("sum", matches, [1]), boolean), x.shape)
    # NaN equals nothing, and would lead the bisection astray, so the smallest candidate takes its place.
    table = ew.where(ew.equal(table, table), table, gather(table, argsort(table, 0, 1, descending=False), 0))
    table = gather(table, argsort(table, 0, table.size, descending=False), 0)
    place = ew.minimum(insertion_position(table, _flat(x), right=False), table.size - 1)
    return reshape(ew.equal(gather(table, place, 0), _flat(x)), x.shape)
