"""Operators that repeat elements."""

from collections.abc import Sequence

from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.mxnet.operators.conventions import normalize_axes, normalize_axis
from gradkiln.frontends.mxnet.registry import Ints, operator
from gradkiln.ops import views
from gradkiln.sizes.dims import is_one
from gradkiln.tensors.tensor import Tensor, apply


def _expand(name: str, data: Tensor, axes: Sequence[int], sizes: Sequence[int]) -> Tensor:
    if len(axes) != len(sizes):
        raise ShapeError(f"{name} needs a size for each of {len(axes)} axes of {data.shape}, but got {tuple(sizes)}.")
    wanted = dict(zip(normalize_axes(axes, data.ndim), sizes, strict=True))
    shape = tuple(wanted.get(axis, size) for axis, size in enumerate(data.shape))
    if any((not is_one(old) and old not in (new, 1)) or new < 0 for old, new in zip(data.shape, shape, strict=True)):
        raise ShapeError(f"{name} cannot expand {data.shape} to {shape}: only axes of size 1 can grow.")
    return apply(lambda x: views.expand(x, shape), data)


@operator("broadcast_to")
def broadcast_to(data: Tensor, *, shape: Ints = ()) -> Tensor:
    """Repeat axes of size 1 up to `shape`, in which 0 keeps a size."""
    sizes = [new or old for new, old in zip(shape, data.shape, strict=True)] if len(shape) == data.ndim else shape
    return _expand("broadcast_to", data, range(data.ndim), sizes)


@operator("broadcast_axis", "broadcast_axes")
def broadcast_axis(data: Tensor, *, axis: Ints = (), size: Ints = ()) -> Tensor:
    """Repeat the axes `axis`, which have size 1, up to the sizes `size`."""
    return _expand("broadcast_axis", data, axis, size)


@operator("broadcast_like")
def broadcast_like(lhs: Tensor, rhs: Tensor, *, lhs_axes: Ints | None = None, rhs_axes: Ints | None = None) -> Tensor:
    """Repeat axes of `lhs` up to the sizes of axes of `rhs`. By default, all axes are paired in order."""
    if lhs_axes is None and rhs_axes is None:
        return _expand("broadcast_like", lhs, range(lhs.ndim), rhs.shape)
    if not lhs_axes or not rhs_axes:
        raise ArgumentError("broadcast_like needs both lhs_axes and rhs_axes, or neither.")
    return _expand("broadcast_like", lhs, lhs_axes, [rhs.shape[normalize_axis(axis, rhs.ndim)] for axis in rhs_axes])


@operator("tile")
def tile(data: Tensor, *, reps: Ints) -> Tensor:
    """Repeat the whole array `reps` times along each of its last axes."""
    if min(reps, default=1) < 1:
        raise ArgumentError(f"tile needs counts of at least 1, but got {reps}.")
    return data.tile(reps)


@operator("repeat")
def repeat(data: Tensor, *, repeats: int, axis: int | None = None) -> Tensor:
    """Repeat each slice along `axis`, or each element of the flattened array, `repeats` times in a row."""
    if repeats < 1:
        raise ArgumentError(f"repeat needs a count of at least 1, but got {repeats}.")
    return data.repeat_interleave(repeats, None if axis is None else normalize_axis(axis, data.ndim))
