"""Operators that join and split arrays."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from gradkiln._errors import ShapeError
from gradkiln.frontends.mxnet.operators.conventions import normalize_axis, require_one_shape, require_one_type, reshaped
from gradkiln.frontends.mxnet.registry import Ints, numbered_outputs, operator
from gradkiln.graph.node import Node
from gradkiln.ops import views
from gradkiln.sizes.ranges import between, length_of
from gradkiln.tensors.functions import cat
from gradkiln.tensors.tensor import Tensor, apply


@operator("Concat", "concat")
def concat(*data: Tensor, dim: int = 1) -> Tensor:
    """Join arrays along an existing axis."""
    require_one_type("Concat", data)
    axis = normalize_axis(dim, data[0].ndim)
    others = [(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in data]
    if any(each != others[0] for each in others):
        raise ShapeError(f"Concat along axis {dim} needs equal sizes elsewhere, but got {[x.shape for x in data]}.")
    return cat(data, axis)


@operator("stack")
def stack(*data: Tensor, axis: int = 0) -> Tensor:
    """Join arrays along a new axis."""
    require_one_type("stack", data)
    require_one_shape("stack", data)
    shape, place = data[0].shape, normalize_axis(axis, data[0].ndim + 1)
    return cat([reshaped(x, (*shape[:place], 1, *shape[place:])) for x in data], place)


def _parts(data: Tensor, axis: int, bounds: Sequence[int], squeeze: bool) -> tuple[Tensor, ...]:
    ranges = [between(*pair) for pair in pairwise(bounds)]
    if squeeze and any(length_of(part) != 1 for part in ranges):
        raise ShapeError(f"squeeze_axis needs parts of size 1, but axis {axis} of {data.shape} is cut at {bounds}.")

    def cut(part: range, x: Node) -> Node:
        piece = views.take_range(x, axis, part)
        return views.reshape(piece, x.shape[:axis] + x.shape[axis + 1 :] or (1,)) if squeeze else piece

    return tuple(apply(partial(cut, part), data) for part in ranges)


@operator("SliceChannel", "split", outputs=lambda a: numbered_outputs(a.num_outputs))
def split(data: Tensor, *, num_outputs: int, axis: int = 1, squeeze_axis: bool = False) -> tuple[Tensor, ...]:
    """Split into equal parts along `axis`, which `squeeze_axis` then drops."""
    axis = normalize_axis(axis, data.ndim)
    size = data.shape[axis]
    if num_outputs < 1 or size % num_outputs:
        raise ShapeError(f"axis {axis} of {data.shape} cannot be split into {num_outputs} equal parts.")
    return _parts(data, axis, [size // num_outputs * n for n in range(num_outputs + 1)], squeeze_axis)


@operator("_split_v2", outputs=lambda a: numbered_outputs(a.sections or len(a.indices)))
def split_at(
    data: Tensor, *, indices: Ints = (), axis: int = 1, squeeze_axis: bool = False, sections: int = 0
) -> tuple[Tensor, ...]:
    """Split into `sections` equal parts, or else into the parts that start at `indices`."""
    if sections:
        return split(data, num_outputs=sections, axis=axis, squeeze_axis=squeeze_axis)
    axis = normalize_axis(axis, data.ndim)
    bounds = [*indices, data.shape[axis]]
    if not indices or indices[0] < 0 or any(start >= stop for start, stop in pairwise(bounds)):
        raise ShapeError(f"split_v2 needs increasing indices within axis {axis} of {data.shape}, but got {indices}.")
    return _parts(data, axis, bounds, squeeze_axis)
