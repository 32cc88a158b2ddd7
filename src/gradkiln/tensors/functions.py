"""Functions of several tensors, and the switches for gradients and the seed. They follow PyTorch's."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from gradkiln._dtypes import int64
from gradkiln._errors import ArgumentError, DTypeError, ShapeError, user_place
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.distance import COMPUTE_MODES, all_distances
from gradkiln.ops.einsum import einsum as einstein_sum
from gradkiln.ops.indexing import out_of_range
from gradkiln.tensors import shapes
from gradkiln.tensors.context import active, gradient_mode, refuse_inside_trace
from gradkiln.tensors.generator import generator
from gradkiln.tensors.methods.rearrange import concatenated
from gradkiln.tensors.methods.selection import is_among, searched
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor


def manual_seed(seed: int) -> None:
    """Make all later random draws, initial weights included, a function of `seed`."""
    refuse_inside_trace("manual_seed")
    generator.reseed(seed)


def no_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Return a context or decorator in which results pass no gradient and parameters can be changed in place."""
    return gradient_mode(False) if function is None else gradient_mode(False)(function)


def enable_grad(function: Callable[..., Any] | None = None, /) -> Any:
    """Return a context or decorator that undoes `no_grad`."""
    return gradient_mode(True) if function is None else gradient_mode(True)(function)


def is_tensor(obj: object) -> bool:
    """Return whether `obj` is a `Tensor`."""
    return isinstance(obj, Tensor)


def require(condition: Tensor, message: str, *sizes: int) -> None:
    """Stop the run, before it writes any state, unless every element is true. `sizes` fill the message's braces."""
    place = user_place()

    def error(culprit: int) -> Exception:
        return ArgumentError(message.format(*sizes) if sizes else message, place)

    def check(holds: Node) -> Node:
        if holds.size:
            active().checks.append(out_of_range(ew.cast(holds, int64), 1, 2, error))
        return holds

    apply(check, condition)


def _tensor_arguments(given: Sequence[Any]) -> list[Tensor]:
    """Return the tensors of a call like `f(a, b)` or `f([a, b])`."""
    return list(map(as_tensor, given[0] if len(given) == 1 and isinstance(given[0], list | tuple) else given))


def einsum(equation: str, *operands: Any) -> Tensor:
    """Return a sum of products in Einstein's notation. Operands are contracted from the left."""
    return apply(lambda *nodes: einstein_sum(equation, nodes), *_tensor_arguments(operands))


def outer(input: TensorLike, vec2: TensorLike) -> Tensor:
    """Return the outer product of two vectors."""
    return einsum("i,j->ij", input, vec2)


def cdist(x1: TensorLike, x2: TensorLike, p: float = 2.0, compute_mode: str = COMPUTE_MODES[0]) -> Tensor:
    """Return the `p`-norm distance from each row of (..., P, M) to each row of (..., R, M), as (..., P, R).

    With over 25 rows, Euclidean distances come from a matrix product, which is faster but loses digits between near
    rows. The `compute_mode` "use_mm_for_euclid_dist" always does that, and "donot_use_mm_for_euclid_dist" never.
    """
    if not p >= 0 or compute_mode not in COMPUTE_MODES:
        raise ArgumentError(f"cdist needs a p from 0 up and a mode in {COMPUTE_MODES}, not {p} and {compute_mode!r}.")

    def function(a: Node, b: Node) -> Node:
        if min(len(a.shape), len(b.shape)) < 2 or a.shape[-1] != b.shape[-1]:
            raise ShapeError(f"cdist expects (..., P, M) and (..., R, M), but got {a.shape} and {b.shape}.")
        return all_distances(shapes.require_float("cdist", a), shapes.require_float("cdist", b), float(p), compute_mode)

    return apply(function, as_tensor(x1), as_tensor(x2))


def split(tensor: TensorLike, split_size_or_sections: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Split a tensor as `Tensor.split` does."""
    return as_tensor(tensor).split(split_size_or_sections, dim)


def meshgrid(*tensors: Any, indexing: str = "ij") -> tuple[Tensor, ...]:
    """Repeat each vector along the others' dimensions. With `"xy"`, the first two dimensions are exchanged."""
    vectors = _tensor_arguments(tensors)
    if indexing not in ("ij", "xy") or any(vector.ndim > 1 for vector in vectors):
        raise ArgumentError('meshgrid takes vectors, and an indexing of "ij" or "xy".')
    shape = [vector.numel() for vector in vectors]
    grids = [vector.view(vector.numel(), *[1] * (len(shape) - n - 1)).expand(shape) for n, vector in enumerate(vectors)]
    return tuple(grid.transpose(0, 1) if indexing == "xy" and len(shape) > 1 else grid for grid in grids)


def where(condition: TensorLike, input: TensorLike | None = None, other: TensorLike | None = None) -> Tensor:
    """Return `input` where `condition` is true, and `other` elsewhere."""
    if input is None or other is None:
        raise DTypeError("where needs a condition and two values. For positions, use np.nonzero(condition.numpy()).")
    return apply(ew.where, as_tensor(condition), input, other)


@shapes.with_numpy_keywords
def cat(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Join tensors along an existing dimension."""
    if not len(tensors):
        raise ArgumentError("cat needs at least one tensor.")
    return apply(lambda *parts: concatenated(parts, dim), *map(as_tensor, tensors))


@shapes.with_numpy_keywords
def stack(tensors: Sequence[TensorLike], dim: int = 0) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = list(map(as_tensor, tensors))
    if any(part.shape != parts[0].shape for part in parts):
        raise ShapeError(f"stack needs tensors of one shape, but got {[part.shape for part in parts]}.")
    return cat([part.unsqueeze(dim) for part in parts], dim)


@shapes.with_numpy_keywords
def var_mean(
    input: TensorLike, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> tuple[Tensor, Tensor]:
    """Return the results of `var` and `mean`."""
    x = as_tensor(input)
    return x.var(dim, unbiased, keepdim, correction=correction), x.mean(None if isinstance(dim, bool) else dim, keepdim)


@shapes.with_numpy_keywords
def std_mean(
    input: TensorLike, dim: Any = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None
) -> tuple[Tensor, Tensor]:
    """Return the results of `std` and `mean`."""
    x = as_tensor(input)
    return x.std(dim, unbiased, keepdim, correction=correction), x.mean(None if isinstance(dim, bool) else dim, keepdim)


def searchsorted(
    sorted_sequence: TensorLike,
    input: TensorLike,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: TensorLike | None = None,
) -> Tensor:
    """Return where each value would go in the last dimension of a sorted sequence: before equal ones, or `right`."""
    if side not in (None, "left", "right") or (right and side == "left"):
        raise ArgumentError(f'side must be "left" or "right", and agree with right={right}, but is {side!r}.')
    places = apply(partial(searched, right or side == "right"), as_tensor(sorted_sequence), input, sorter)
    return places.int() if out_int32 else places


def bucketize(input: TensorLike, boundaries: TensorLike, *, out_int32: bool = False, right: bool = False) -> Tensor:
    """Return the number of each value's bucket, given a sorted vector of the boundaries between buckets."""
    boundaries = as_tensor(boundaries)
    if boundaries.ndim != 1:
        raise ShapeError(f"bucketize needs a vector of boundaries, but got shape {boundaries.shape}.")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)


def isin(
    elements: TensorLike, test_elements: TensorLike, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Return whether each element is among `test_elements`. Repeats are allowed even with `assume_unique`."""
    found = apply(is_among, elements, test_elements)
    return ~found if invert else found


@cache
def method_as_function(name: str) -> Callable[..., Any]:
    """Return the function `gk.name(x, ...)` that calls `x.name(...)`."""
    method = getattr(Tensor, name)

    def function(input: TensorLike, *args: Any, **kwargs: Any) -> Any:
        return method(as_tensor(input), *args, **kwargs)

    function.__name__ = function.__qualname__ = name
    function.__module__ = "gradkiln"  # Pickle looks there when the function is a layer's activation.
    function.__doc__ = method.__doc__
    return function
