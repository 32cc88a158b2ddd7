"""The layouts of views whose sizes are known only at run time. Each is right where a size is 1, too.

A function here takes the operand's layout, and then the operator's other arguments. It checks only what the
operator's rule does not.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._errors import ShapeError
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.ops.views import wrap_axis
from gradkiln.sizes.dims import is_one, larger, same, smaller
from gradkiln.sizes.ranges import length_of, sliced
from gradkiln.sizes.symbolic import traced_value

# PyTorch writes a slice without an end like this.
_NO_END = 2**63 - 1

# The size and the stride of an axis.
Axis = tuple[int, int]


def _axes(x: Layout) -> list[Axis]:
    return list(zip(x.shape, x.strides, strict=True))


def _with_axes(x: Layout, axes: Sequence[Axis], skipped: int = 0) -> Layout:
    shape, strides = tuple(size for size, _ in axes), tuple(stride for _, stride in axes)
    return x._replace(shape=shape, strides=strides, offset=x.offset + skipped)


def _inferred(sizes: Sequence[int], count: int) -> tuple[int, ...]:
    known = [size for size in sizes if not same(size, -1)]
    if len(known) < len(sizes) - 1 or any(size < 0 for size in known):
        raise ShapeError(f"{tuple(sizes)} is no shape for a view.")
    return tuple(count // math.prod(known) if same(size, -1) else size for size in sizes)


def _view(x: Layout, sizes: Sequence[int]) -> Layout:
    shape = _inferred(sizes, math.prod(x.shape))
    # Each run of axes that follow each other without a gap can be divided anew. The innermost run comes first.
    runs: list[Axis] = []
    for size, stride in reversed(_axes(x)):
        if runs and same(stride, math.prod(runs[-1])):
            runs[-1] = runs[-1][0] * size, runs[-1][1]
        elif not is_one(size):
            runs.append((size, stride))
    strides, count, runs = list[int](), 1, runs or [(1, 1)]
    for size in reversed(shape):
        if len(runs) > 1 and same(count, runs[0][0]) and not is_one(size):
            count, runs = 1, runs[1:]
        strides.insert(0, count * runs[0][1])
        count *= size
    # Our views work whatever the strides are. The negative offset says that these do not describe the operand's memory.
    if len(runs) > 1:
        return Layout.dense(shape, x.dtype, x.device)._replace(is_view=True, offset=-1)
    return x._replace(shape=shape, strides=tuple(strides))


def _unsafe_view(x: Layout, sizes: Sequence[int]) -> Layout:
    return _view(x, sizes)._replace(offset=0, is_view=False)


def _squeeze(x: Layout, dims: int | Sequence[int] | None = None) -> Layout:
    rank = len(x.shape)
    dims = range(rank) if dims is None else [dims] if isinstance(dims, int) else dims
    named = [wrap_axis(dim, rank) for dim in dims]
    return _with_axes(x, [axis for n, axis in enumerate(_axes(x)) if n not in named or axis[0] != 1])


def _unsqueeze(x: Layout, dim: int) -> Layout:
    axes, dim = _axes(x), wrap_axis(dim, len(x.shape) + 1)
    return _with_axes(x, [*axes[:dim], (1, math.prod(axes[dim]) if dim < len(axes) else 1), *axes[dim:]])


def _expanded(axis: Axis, size: int) -> Axis:
    if same(size, -1) or same(size, axis[0]):
        return axis
    if not (is_one(axis[0]) or axis[0] == size or axis[0] == 1) or size < 0:
        raise ShapeError(f"an axis of length {axis[0]} cannot be expanded to {size}.")
    return size, 0


def _expand(x: Layout, sizes: Sequence[int]) -> Layout:
    if any(same(size, -1) for size in sizes[: len(sizes) - len(x.shape)]):
        raise ShapeError("expand needs the length of each new axis.")
    return _with_axes(
        x, [_expanded(*pair) for pair in zip([(1, 0)] * (len(sizes) - len(x.shape)) + _axes(x), sizes, strict=True)]
    )


def _broadcast_in_dim(x: Layout, sizes: Sequence[int], dims: Sequence[int]) -> Layout:
    axes = dict(zip(dims, _axes(x), strict=True))
    return _with_axes(x, [_expanded(axes.get(dim, (1, 0)), size) for dim, size in enumerate(sizes)])


def _permute(x: Layout, dims: Sequence[int]) -> Layout:
    return _with_axes(x, list(map(_axes(x).__getitem__, dims)))


def _transpose(x: Layout, first: int, second: int) -> Layout:
    if axes := _axes(x):
        axes[first], axes[second] = axes[second], axes[first]
    return _with_axes(x, axes)


def _part(x: Layout, dim: int, start: int, length: int, step: int = 1) -> Layout:
    axes = _axes(x)
    axes[dim] = length, x.strides[dim] * step
    return _with_axes(x, axes, start * x.strides[dim])


def slice_of(start: int | None, end: int | None, step: int) -> slice:
    return slice(start, None if same(end, _NO_END) else end, step)


def _slice(x: Layout, dim: int, start: int | None, end: int | None, step: int) -> Layout:
    if step <= 0:
        raise ShapeError(f"the step of a slice must be positive, but is {step}.")
    taken = sliced(x.shape[dim], slice_of(start, end, step))
    return _part(x, dim, taken.start, length_of(taken), step)


def _select(x: Layout, dim: int, index: int) -> Layout:
    size, stride = (axes := _axes(x)).pop(dim)
    return _with_axes(x, axes, (index + size if index < 0 else index) * stride)


def _split_with_sizes(x: Layout, sizes: Sequence[int], dim: int) -> list[Layout]:
    return [_part(x, dim, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def _split(x: Layout, size: int, dim: int) -> list[Layout]:
    """Guard the number of parts, which leaves the length of the last one free."""
    whole_parts = max(traced_value(x.shape[dim]) - 1, 0) // traced_value(size)
    if not 0 < (rest := x.shape[dim] - whole_parts * size) <= size:
        raise ShapeError(f"an axis of length {x.shape[dim]} cannot be split into parts of {size}.")
    return _split_with_sizes(x, [*[size] * whole_parts, rest], dim)


def _unsafe(split: Callable[..., list[Layout]]) -> Callable[..., list[Layout]]:
    return lambda *operands: [part._replace(is_view=False) for part in split(*operands)]


def _diagonal(x: Layout, offset: int, first: int, second: int) -> Layout:
    dims = wrap_axis(first, len(x.shape)), wrap_axis(second, len(x.shape))
    (rows, down), (columns, across) = (_axes(x)[dim] for dim in dims)
    top, left = larger(-offset, 0), larger(offset, 0)
    others = [axis for dim, axis in enumerate(_axes(x)) if dim not in dims]
    return _with_axes(x, [*others, (smaller(rows - top, columns - left), down + across)], top * down + left * across)


def _unfold(x: Layout, dim: int, size: int, step: int) -> Layout:
    starts = _part(x, dim, 0, (x.shape[dim] - size) // step + 1, step)
    return _with_axes(starts, [*_axes(starts), (size, x.strides[dim])])


# The keys are as in the table of rules.
VIEWS: dict[str, Callable[..., Any]] = {
    "alias": lambda x: x,
    "detach": lambda x: x,
    "prims::view_of": lambda x: x,
    "view.default": _view,
    "_unsafe_view": _unsafe_view,
    "_reshape_alias": lambda x, sizes, strides: x._replace(shape=tuple(sizes), strides=tuple(strides)),
    "squeeze": _squeeze,
    "unsqueeze": _unsqueeze,
    "expand": _expand,
    "prims::broadcast_in_dim": _broadcast_in_dim,
    "permute": _permute,
    "transpose.int": _transpose,
    "t": lambda x: _transpose(x, 0, -1),
    "slice.Tensor": _slice,
    "select.int": _select,
    "unbind.int": lambda x, dim: [_select(x, dim, index) for index in range(x.shape[dim])],
    "split.Tensor": _split,
    "split_with_sizes": _split_with_sizes,
    "unsafe_split.Tensor": _unsafe(_split),
    "unsafe_split_with_sizes": _unsafe(_split_with_sizes),
    "diagonal.default": _diagonal,
    "unfold": _unfold,
}
