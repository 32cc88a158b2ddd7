"""Operators that keep the elements in their order, and change only the shape."""

import math
from collections import deque
from collections.abc import Sequence

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, RangeError, ShapeError
from gradkiln.frontends.mxnet.operators.conventions import normalize_axes, normalize_axis, reshaped
from gradkiln.frontends.mxnet.registry import Ints, operator
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.tensor import Tensor

# The special values, or codes, that a shape may hold. The docstring of `reshape` explains them.
_KEEP, _INFER, _KEEP_THE_REST, _MERGE, _SPLIT = 0, -1, -2, -3, -4


def _quotient(factors: Sequence[int], divisors: Sequence[int]) -> int:
    """Divide one product by another. Run-time sizes that both have are cancelled first, to keep the result simple."""
    remaining, divisor = list(factors), 1
    for size in divisors:
        places = [place for place, factor in enumerate(remaining) if is_dynamic(size) and factor is size]
        if places:
            del remaining[places[0]]
        else:
            divisor *= size
    return math.prod(remaining) // max(divisor, 1)


def decoded_shape(old: Shape, codes: Ints, reverse: bool) -> Shape:
    """Return the shape that `Reshape` makes of `old`, given its special `codes`."""

    def mismatch(reason: str) -> ShapeError:
        return ShapeError(f"cannot reshape {old} by {codes}: {reason}.")

    def next_size(code: int) -> int:
        if not sizes:
            raise mismatch(f"no axis is left for the code {code}")
        return sizes.popleft()

    def completed(parts: list[int], factors: Shape) -> list[int]:
        if parts.count(_INFER) > 1:
            raise mismatch("only one size can be inferred")
        total, inferred = math.prod(factors), _quotient(factors, [size for size in parts if size != _INFER])
        filled = [inferred if size == _INFER else size for size in parts]
        if math.prod(filled) != total or any(size < 0 for size in filled):
            raise mismatch(f"{total} elements do not fit {tuple(parts[::direction])}")
        return filled

    direction = -1 if reverse else 1
    sizes, pending, new = deque(old[::direction]), deque(codes[::direction]), []
    while pending:
        code = pending.popleft()
        if code == _KEEP:
            new.append(next_size(code))
        elif code == _KEEP_THE_REST:
            new += sizes
            sizes.clear()
        elif code == _MERGE:
            new.append(next_size(code) * next_size(code))
        elif code == _SPLIT:
            if len(pending) < 2:
                raise mismatch("two sizes must follow the code -4")
            new += completed([pending.popleft(), pending.popleft()], (next_size(code),))
        elif code < _SPLIT:
            raise mismatch(f"there is no code {code}")
        else:
            new.append(code)
            if sizes:
                sizes.popleft()
    return tuple(completed(new, old)[::direction])


@operator("Reshape", "reshape")
def reshape(
    data: Tensor,
    *,
    shape: Ints = (),
    reverse: bool = False,
    target_shape: Ints | None = None,
    keep_highest: bool = False,
) -> Tensor:
    """Reshape to `shape`, whose codes are read from the right with `reverse`.

    0 keeps a size, -1 infers one, -2 keeps the rest, -3 merges two, and -4 splits one into the two sizes that follow.
    The older `target_shape` is used only without a `shape`. Its 0 is inferred, and `keep_highest` keeps the first size.
    """
    if shape:
        return reshaped(data, decoded_shape(data.shape, shape, reverse))
    if not target_shape:
        raise ArgumentError("Reshape needs a shape.")
    codes = tuple(_KEEP if keep_highest and not axis else size or _INFER for axis, size in enumerate(target_shape))
    return reshaped(data, decoded_shape(data.shape, codes, False))


def _axis_range(shape: Shape, begin: int | None, end: int | None) -> slice:
    bounds = (begin or 0, len(shape) if end is None else end)
    first, last = (bound + len(shape) * (bound < 0) for bound in bounds)
    if not 0 <= first < last <= len(shape):
        raise RangeError(f"reshape_like finds no axes from {begin} to {end} in {shape}.")
    return slice(first, last)


@operator("reshape_like")
def reshape_like(
    lhs: Tensor,
    rhs: Tensor,
    *,
    lhs_begin: int | None = None,
    lhs_end: int | None = None,
    rhs_begin: int | None = None,
    rhs_end: int | None = None,
) -> Tensor:
    """Reshape `lhs` by replacing a range of its axes, by default all, with a range of the axes of `rhs`."""
    shape = list(lhs.shape)
    shape[_axis_range(lhs.shape, lhs_begin, lhs_end)] = rhs.shape[_axis_range(rhs.shape, rhs_begin, rhs_end)]
    return reshaped(lhs, shape)


@operator("Flatten", "flatten")
def flatten(data: Tensor) -> Tensor:
    """Merge all axes but the first."""
    return reshaped(data, (data.shape[0], math.prod(data.shape[1:])))


@operator("expand_dims")
def expand_dims(data: Tensor, *, axis: int) -> Tensor:
    """Insert an axis of size 1."""
    place = normalize_axis(axis, data.ndim + 1)
    return reshaped(data, (*data.shape[:place], 1, *data.shape[place:]))


@operator("squeeze")
def squeeze(data: Tensor, *, axis: Ints | None = None) -> Tensor:
    """Drop the given axes of size 1, or by default all such axes."""
    shape = data.shape
    axes = [a for a, size in enumerate(shape) if size == 1] if axis is None else normalize_axes(axis, len(shape))
    if any(shape[a] != 1 for a in axes):
        raise ShapeError(f"squeeze can drop only axes of size 1, but got axis={axis} for {shape}.")
    return reshaped(data, [size for a, size in enumerate(shape) if a not in axes])
