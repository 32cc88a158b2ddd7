"""`Tensor`, whose methods follow PyTorch's, and `apply`, which runs a function of graph nodes on tensors.

The methods all return tensors and call one another, so they are one class. They are thin: `base` holds the state and
the aliasing rules, and `methods/`, `indexing` and `ops/` build the nodes.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self

import numpy as np

from gradkiln import _dtypes, _limits
from gradkiln._dtypes import float32, float64, is_float
from gradkiln._errors import ArgumentError, DTypeError, RangeError, ShapeError
from gradkiln._porting import missing
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, ordering, reduction, transcendental as fn, views
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import cast, converted, widened
from gradkiln.ops.indexing import gather, take
from gradkiln.ops.matmul import matmul
from gradkiln.ops.normalization import pth_root, vector_norm
from gradkiln.ops.order_statistics import running_extreme_position
from gradkiln.ops.promotion import can_hold
from gradkiln.ops.special import elementary, error, gamma
from gradkiln.runtime.device import Device, as_cuda, gpu_of
from gradkiln.runtime.storage import Storage, between_steps
from gradkiln.sizes.dims import is_one, larger, same, smaller
from gradkiln.sizes.ranges import counted, length_of, whole
from gradkiln.tensors import indexing, rebinding, shapes, view_functions
from gradkiln.tensors.base import TensorBase, View
from gradkiln.tensors.context import Trace, active, compiling, gradients_enabled, recording
from gradkiln.tensors.host import as_array, as_dtype, finfo, is_array, type_for
from gradkiln.tensors.methods import rearrange, reductions, selection
from gradkiln.tensors.methods.elementwise import added_product, clamped, divided, interpolated, rounded
from gradkiln.tensors.operands import (
    TensorLike,
    all_weak,
    as_nodes,
    compute_requires_grad,
    copy_into,
    from_sizes,
    half_result_type,
    holds_sizes,
)
from gradkiln.tensors.shapes import Dims, require_float, with_numpy_keywords

__all__ = ["Tensor", "TensorLike", "apply", "as_result", "as_tensor", "copy_of"]


def apply(function: Callable[..., Node], *operands: Any, widen: bool = True, type_of_first: bool = False) -> Tensor:
    """Call a function of nodes on tensors, arrays, numbers and None. It runs at once, unless a trace records it.

    With `widen`, the function sees half precision as float32, and its result is rounded once, at the end. With
    `type_of_first`, a half-precision first operand gives the result its type, whatever the other operands are.
    """
    with recording() as trace:
        nodes = as_nodes(trace, operands)
        half_type = half_result_type(operands[:1] if type_of_first else operands, nodes) if widen else None
        node = function(*(widened(x) if widen and isinstance(x, Node) else x for x in nodes))
        if half_type is not None and node.dtype == float32:
            node = cast(node, half_type)
        result = as_result(trace, views.distinct(node) if any(node is x for x in nodes) else node)
    result._has_grad_fn = is_float(node.dtype) and compute_requires_grad(operands)
    result._weak_type = node.dtype == float64 and all_weak(operands)
    result._contiguous = all(x._contiguous for x in operands if isinstance(x, TensorBase))
    return result


def as_result(trace: Trace, node: Node) -> Tensor:
    if trace.eager:
        # The result is copied, because the interpreter may return an operand or a view of one.
        with between_steps(trace.states, trace.writes):
            return Tensor._from_storage(Storage.wrap(np.array(trace.evaluate([node])[0], order="C")))
    return Tensor._from_node(trace, node if gradients_enabled.get() else views.detach(node))


def as_tensor(value: Any) -> Tensor:
    """Return a tensor unchanged, and convert anything else as `apply` converts a host array."""
    if isinstance(value, Tensor):
        return value
    if compiling() and holds_sizes(value):
        return apply(lambda: from_sizes(value, None, active().float_type))
    return apply(lambda x: x, as_array(value))


def copy_of(data: Any, dtype: Any) -> Tensor:
    """Return a detached copy. Without `dtype`, arrays and tensors keep their type, and Python floats become float32."""
    if isinstance(data, TensorBase):
        chosen = data._dtype if dtype is None else as_dtype(dtype)
        result = apply(lambda x: views.detach(cast(x, chosen)), data, widen=False)
        result._has_grad_fn, result._contiguous = False, True
        return result
    if compiling() and holds_sizes(data):
        return apply(lambda: from_sizes(data, None if dtype is None else as_dtype(dtype), float32))
    array, float_type = as_array(data), float32
    if is_float(array.dtype) and (is_array(data) or isinstance(data, np.generic)):
        float_type = array.dtype.newbyteorder("=") if array.dtype.itemsize < 8 else float64
    return apply(lambda: active().array(array, type_for(array, float_type) if dtype is None else as_dtype(dtype)))


def _unary(function: Callable[[Node], Node], doc: str) -> Callable[[Any], Tensor]:
    def method(self: Tensor) -> Tensor:
        return apply(function, self)

    method.__doc__ = doc
    return method


def _binary(function: Callable[[Any, Any], Node], doc: str = "", *, swap: bool = False) -> Callable[[Any, Any], Tensor]:
    def method(self: Tensor, other: TensorLike) -> Tensor:
        if other is None:
            raise DTypeError("a tensor cannot be combined with None.")
        return apply(function, other, self) if swap else apply(function, self, other)

    method.__doc__ = doc
    return method


def _in_place(method: Any) -> Callable[..., Any]:
    def in_place(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        result = method(self, *args, **kwargs)
        if self._weak_type:
            return result  # As with a Python float, `+=` rebinds the name.
        if result.shape != self.shape:
            raise ShapeError(f"an in-place result of shape {result.shape} does not fit a tensor of shape {self.shape}.")
        if not can_hold(self.dtype, result.dtype):
            raise DTypeError(f"an in-place result of type {result.dtype} does not fit a tensor of type {self.dtype}.")
        return self.copy_(result)

    in_place.__doc__ = "Apply the method of the same name without the underscore, in place."
    return in_place


def _is_operand(value: object) -> bool:
    return isinstance(value, int | float | np.generic | list | tuple) or is_array(value)


def _comparison(function: Callable[[Any, Any], Node], doc: str, *, swap: bool = False) -> Callable[[Any, Any], Tensor]:
    compare = _binary(function, swap=swap)

    def method(self: Tensor, other: TensorLike) -> Tensor:
        # As in PyTorch, a number is rounded to a half-precision tensor's type, although the comparison is in float32.
        is_number = isinstance(other, int | float | np.number) or getattr(other, "_weak_type", False)
        if is_number and _dtypes.is_half(self.dtype):
            other = apply(lambda number: converted(number, self.dtype), other, widen=False)
        return compare(self, other)

    method.__doc__ = doc
    return method


def _logical(function: Callable[[Node, Node], Node], doc: str) -> Callable[[Any, Any], Tensor]:
    return _binary(lambda a, b: function(converted(a, _dtypes.boolean), converted(b, _dtypes.boolean)), doc)


class ValuesAndIndices(NamedTuple):
    values: Tensor
    indices: Tensor


class Tensor(TensorBase):
    """An array of numbers: symbolic inside a compiled function, concrete outside one.

    `Tensor(array)` is a copy of the same type. As in PyTorch, `Tensor(2, 3)` is float32 of that shape, and a list of
    numbers becomes float32; `gk.tensor` keeps integers as integers.
    """

    def __init__(self, *data: Any, dtype: Any = None) -> None:
        if len(data) == 1 and not isinstance(data[0], int):
            keeps_type = is_array(data[0]) or isinstance(data[0], np.generic)
            made = copy_of(data[0], float32 if dtype is None and not keeps_type else dtype)
        else:
            made = apply(lambda: fill(0, *shapes.new("Tensor", data or [0], dtype, float32)))
        vars(self).update(vars(made))

    if not TYPE_CHECKING:  # A type checker that saw this method would accept misspelt names.

        def __getattr__(self, name: str) -> NoReturn:
            raise missing("Tensor", name, is_method=name.endswith("_") and hasattr(Tensor, name[:-1]))

    # Copying and filling

    def to(
        self,
        target: Any = None,
        dtype: Any = None,
        *,
        device: Device | str | None = None,
        non_blocking: bool = False,
        copy: bool = False,
    ) -> Tensor:
        """Move to a device, convert to a type, or both; or take those of another tensor. `copy` forces a copy.

        The result is always ready at once, so `non_blocking` has no effect.
        """
        if copy:
            return self.clone().to(target, dtype, device=device)
        if isinstance(target, Device | str):
            device = target
        elif target is not None:
            dtype, device = (target.dtype, target.device) if isinstance(target, Tensor) else (target, device)
        result, gpu = self, self._gpu if device is None else gpu_of(device)
        if dtype is not None and (as_dtype(dtype) != self._dtype or self._weak_type):
            result = apply(lambda x: cast(x, as_dtype(dtype)), self, widen=False)
            result._weak_type = False
        return result if compiling() or result._gpu == gpu else Tensor._from_storage(result._copy_to(gpu))

    def cpu(self) -> Tensor:
        """Return `to("cpu")`."""
        return self.to("cpu")

    def cuda(self, device: Device | str | int = 0, non_blocking: bool = False) -> Tensor:
        """Move to `"cuda:0"`, or to the card with another number."""
        return self.to(as_cuda(device), non_blocking=non_blocking)

    def new_full(
        self, size: Sequence[int], fill_value: Any, *, dtype: Any = None, device: Device | str | None = None
    ) -> Tensor:
        """Return a tensor filled with one value, by default in this tensor's type."""
        shape, chosen = shapes.new("new_full", [size], dtype, self._dtype)
        result = apply(lambda value: views.expand(converted(value, chosen), shape), fill_value, widen=False)
        return result.to(chosen, device=device or self.device)

    def new_zeros(self, *size: Any, dtype: Any = None, device: Device | str | None = None) -> Tensor:
        """Return zeros, by default in this tensor's type."""
        return self.new_full(shapes.whole_numbers("new_zeros", size), 0, dtype=dtype, device=device)

    def new_ones(self, *size: Any, dtype: Any = None, device: Device | str | None = None) -> Tensor:
        """Return ones, by default in this tensor's type."""
        return self.new_full(shapes.whole_numbers("new_ones", size), 1, dtype=dtype, device=device)

    new_empty = new_zeros

    def new_tensor(self, data: Any, *, dtype: Any = None, device: Device | str | None = None) -> Tensor:
        """Return a copy of `data`, by default in this tensor's type."""
        return copy_of(data, self._dtype if dtype is None else dtype).to(device=device or self.device)

    def clone(self) -> Tensor:
        """Return a copy, through which gradients flow."""
        return apply(lambda x: x, self)

    def copy_(self, src: TensorLike) -> Self:
        """Overwrite with `src`, broadcast and converted."""
        copy_into(self, src)
        return self

    def fill_(self, value: TensorLike) -> Self:
        """Set every element to `value`."""
        return self.copy_(value)

    def zero_(self) -> Self:
        """Set every element to zero."""
        return self.copy_(0)

    def uniform_(self, a: Any = 0.0, b: Any = 1.0) -> Self:
        """Fill with draws from the uniform distribution on `a..b`."""
        return self.copy_(apply(lambda: shapes.uniform(self._shape, self._dtype)) * (b - a) + a)

    def bernoulli_(self, p: Any = 0.5) -> Self:
        """Set each element to 1 with probability `p`, and to 0 otherwise."""
        return self.copy_(apply(lambda: shapes.uniform(self._shape, float32)) < p)

    def normal_(self, mean: Any = 0.0, std: Any = 1.0) -> Self:
        """Fill with draws from a normal distribution."""
        return self.copy_(apply(lambda: shapes.normal(self._shape, self._dtype)) * std + mean)

    # Views and indexing

    def _alias(
        self,
        read: Callable[[Node], Node],
        write: Callable[[Node, Node], Node] | None,
        *,
        contiguous: bool = False,
        certain: bool = True,
        detached: bool = False,
    ) -> Tensor:
        """Return a view. It is not `certain` if PyTorch might have made a copy instead; see `View`."""
        view = View(self, read, write, detached or not gradients_enabled.get(), made_in=compiling())
        view.depth = self._view.depth + 1 if self._view else 1
        if view.depth > _limits.MAX_VIEW_DEPTH:
            raise _limits.view_too_deep()
        if view.detached:
            view.read = partial(view_functions.detached, read)
        with recording() as trace:
            node = read(self._as_node(trace))
            view.taken_at = None if certain else self._version_in(trace)
        _limits.require_possible(node.shape)
        result = Tensor._uninitialized(node.shape, node.dtype)
        result._view, result._contiguous, result._weak_type = view, contiguous, self._weak_type
        result._has_grad_fn = not view.detached and compute_requires_grad([self])
        self._add_alias(result)
        return result

    def _reshaped(self, shape: Sequence[int], *, may_copy: bool) -> Tensor:
        read, certain = partial(views.reshape, shape=shape), self._contiguous or not may_copy
        return self._alias(read, view_functions.reshaped_back, contiguous=self._contiguous, certain=certain)

    def detach(self) -> Tensor:
        """Return a view through which no gradient flows."""
        return self._alias(view_functions.same, view_functions.replaced, contiguous=self._contiguous, detached=True)

    @property
    def data(self) -> Tensor:
        """The result of `detach()`. Assigning to it gives the tensor new values; earlier views keep the old."""
        return self.detach()

    @data.setter
    def data(self, value: TensorLike) -> None:
        rebinding.set_data(self, value, lambda x, dtype: as_tensor(x).to(dtype).clone())

    def reshape(self, *sizes: Any, shape: Any = None) -> Tensor:
        """Return the same elements in another shape, in which one size may be -1."""
        return self._reshaped(shapes.whole_numbers("reshape", sizes if shape is None else [shape]), may_copy=True)

    def view(self, *shape: Any) -> Tensor:
        """Reshape the tensor, always sharing its memory."""
        return self._reshaped(shapes.whole_numbers("view", shape), may_copy=False)

    def view_as(self, other: Tensor) -> Tensor:
        """Return `view(other.shape)`."""
        return self.view(other.shape)

    def contiguous(self) -> Tensor:
        """Return the same elements. The compiler chooses layouts, so this costs nothing."""
        if self._contiguous:
            return self
        return self._alias(view_functions.same, None, contiguous=True, certain=False)

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Tensor:
        """Merge the dimensions from `start_dim` to `end_dim`."""
        return self.reshape(shapes.flattened(self._shape, start_dim, end_dim))

    def unflatten(self, dim: int, sizes: Sequence[int]) -> Tensor:
        """Split one dimension into several."""
        axis = views.wrap_axis(dim, self.ndim)
        sizes = views.reshape(fill(0, self._shape[axis : axis + 1], self._dtype), sizes).shape
        return self.view(*self._shape[:axis], *sizes, *self._shape[axis + 1 :])

    @with_numpy_keywords
    def squeeze(self, dim: Dims = None) -> Tensor:
        """Drop the dimensions of size 1, or only those among `dim`."""
        axes = [] if dim in ((), []) else shapes.axes_of(dim, self.ndim)
        return self.view([size for axis, size in enumerate(self._shape) if axis not in axes or size != 1])

    @with_numpy_keywords
    def unsqueeze(self, dim: int) -> Tensor:
        """Insert a dimension of size 1."""
        axis = views.wrap_axis(dim, self.ndim + 1)
        return self.view(*self._shape[:axis], 1, *self._shape[axis:])

    def permute(self, *order: Any, dims: Any = None) -> Tensor:
        """Reorder the dimensions."""
        given = shapes.whole_numbers("permute", order if dims is None else [dims])
        axes = [views.wrap_axis(axis, self.ndim) for axis in given]
        return self._alias(partial(views.permute, axes=axes), partial(view_functions.permuted_back, axes))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        """Exchange two dimensions."""
        read = partial(views.swap_axes, first=dim0, second=dim1)
        return self._alias(read, partial(view_functions.swapped_back, dim0, dim1))

    def t(self) -> Tensor:
        """Return the transpose of a matrix."""
        if self.ndim > 2:
            raise ShapeError(f"t() needs at most 2 dimensions, but the shape is {self._shape}. Use transpose().")
        return self.T

    @property
    def T(self) -> Tensor:
        """A view with the dimensions reversed."""
        return self.permute(range(self.ndim)[::-1])

    def expand(self, *sizes: Any, size: Any = None) -> Tensor:
        """Repeat dimensions of size 1. A size of -1 keeps the dimension as it is."""
        wanted = shapes.whole_numbers("expand", sizes if size is None else [size])
        known = ((-1,) * len(wanted) + self._shape)[self.ndim :]
        shape = [old if same(new, -1) else new for old, new in zip(known, wanted, strict=True)]
        return self._alias(partial(views.expand, shape=shape), None)

    def expand_as(self, other: Tensor) -> Tensor:
        """Return `expand(other.shape)`."""
        return self.expand(other.shape)

    def reshape_as(self, other: Tensor) -> Tensor:
        """Return `reshape(other.shape)`."""
        return self.reshape(other.shape)

    @property
    def mT(self) -> Tensor:
        """A view with the last two dimensions exchanged."""
        return self.transpose(-2, -1)

    def movedim(self, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
        """Move dimensions to other places. The rest keep their order."""
        moved, places = (
            [views.wrap_axis(axis, self.ndim) for axis in shapes.whole_numbers("movedim", [dims])]
            for dims in (source, destination)
        )
        if not len(moved) == len(places) == len(set(moved)) == len(set(places)):
            raise ArgumentError(f"movedim needs equally many distinct dimensions, but got {source} and {destination}.")
        arriving, others = dict(zip(places, moved, strict=True)), (a for a in range(self.ndim) if a not in moved)
        return self.permute([arriving[place] if place in arriving else next(others) for place in range(self.ndim)])

    def __getitem__(self, key: Any) -> Tensor:
        return self._part(indexing.parse(key, self._shape))

    def _part(self, parsed: indexing.ParsedIndex) -> Tensor:
        whole_rows = all(
            same(length_of(part), size) for part, size in zip(parsed.ranges[1:], self._shape[1:], strict=True)
        )
        contiguous = self._contiguous and whole_rows and all(is_one(part.step) for part in parsed.ranges)
        part = self._alias(parsed.read, parsed.write, contiguous=contiguous)
        if not parsed.arrays:
            return part
        picked = apply(partial(indexing.pick, list(parsed.arrays)), part, *parsed.arrays.values())
        if not any(array.shape for array in parsed.arrays.values()):
            picked._unwritable = "a part picked by a traced index cannot be changed in place. Assign to x[index]."
        return picked

    def __setitem__(self, key: Any, value: TensorLike) -> None:
        parsed = indexing.parse(key, self._shape)
        part = self._alias(parsed.read, parsed.write)
        if parsed.arrays:
            value = apply(partial(indexing.put, list(parsed.arrays)), part, value, *parsed.arrays.values())
        part.copy_(value)

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: Any) -> bool:
        return bool((self == value).any())

    def _along(self, dim: int, key: Any) -> Tensor:
        return self[(*[slice(None)] * views.wrap_axis(dim, self.ndim), key)]

    def _last_ranges(self, *ranges: range) -> Tensor:
        """Return a view of ranges that are known to fit the last dimensions. A slice would guard its bounds."""
        parts = [*map(whole, self._shape[: -len(ranges)]), *ranges]
        return self._part(indexing.ParsedIndex(parts, tuple(map(length_of, parts))))

    def select(self, dim: int, index: int) -> Tensor:
        """Return one slice along `dim`, without that dimension."""
        return self._along(dim, index)

    def narrow(self, dim: int, start: int, length: int) -> Tensor:
        """Return `length` slices along `dim`, from `start`."""
        size = self.size(dim)
        first = start + size * (start < 0)
        if not 0 <= first <= first + length <= size:
            raise RangeError(f"{length} elements from {start} do not fit dim {dim}, of size {size}.")
        return self._along(dim, slice(first, first + length))

    @with_numpy_keywords
    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
        """Split into parts of the given lengths. With a single length, the last part may be shorter."""
        size, lengths = self.size(dim), shapes.whole_numbers("split", [split_size])
        if not isinstance(split_size, Sequence) and split_size > 0:
            lengths = shapes.split_lengths(size, lengths[0])
        if sum(lengths) != size or any(length < 0 for length in lengths):
            raise ShapeError(f"cannot split dim {dim} of {self._shape} by {split_size}.")
        return tuple(map(partial(self.narrow, dim), itertools.accumulate(lengths, initial=0), lengths))

    @with_numpy_keywords
    def chunk(self, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
        """Split into at most `chunks` parts of one length, of which the last may be shorter."""
        if chunks < 1:
            raise ArgumentError(f"chunk needs at least 1 part, but got {chunks}.")
        return self.split(-(-self.size(dim) // chunks) or [0] * chunks, dim)

    @with_numpy_keywords
    def unbind(self, dim: int = 0) -> tuple[Tensor, ...]:
        """Return every slice along `dim`."""
        return tuple(self.select(dim, index) for index in range(self.size(dim)))

    def diagonal(self, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
        """Return a view of a diagonal of two dimensions, which becomes the last. `offset` counts upwards."""
        matrices, top, left = self.movedim((dim1, dim2), (-2, -1)), larger(-offset, 0), larger(offset, 0)
        *batch, rows, columns = matrices.shape
        size = max(smaller(rows - top, columns - left), 0)
        square = matrices._last_ranges(counted(top, size), counted(left, size))
        return square.view(*batch, size * size)._last_ranges(counted(0, size, size + 1))

    def unfold(self, dimension: int, size: int, step: int) -> Tensor:
        """Return a view of the windows of `size` elements, `step` apart. A new last dimension runs through each."""
        axis, source = views.wrap_axis(dimension, self.ndim), self if self._shape else self.view(1)
        if step < 1 or not 0 <= size <= source.shape[axis]:
            raise ArgumentError(f"cannot unfold dim {dimension} of {self._shape} by size {size} and step {step}.")
        read, write = (partial(x, axis, size, step) for x in (view_functions.windows, view_functions.windows_back))
        result = source._alias(read, write).movedim(axis + 1, -1)
        return result if self._shape else result[0]

    # Element-wise operations and matrix products

    def add(self, other: TensorLike, *, alpha: Any = 1) -> Tensor:
        """Return `self + alpha * other`."""
        return self + (other if type(alpha) is int and alpha == 1 else apply(ew.mul, other, alpha))

    def sub(self, other: TensorLike, *, alpha: Any = 1) -> Tensor:
        """Return `self - alpha * other`."""
        return self - (other if type(alpha) is int and alpha == 1 else apply(ew.mul, other, alpha))

    __add__, __radd__ = _binary(ew.add), _binary(ew.add, swap=True)
    __sub__, __rsub__ = _binary(ew.sub), _binary(ew.sub, swap=True)
    mul = __mul__ = _binary(ew.mul, "Return `self * other`.")
    __truediv__ = _binary(ew.div)
    pow = __pow__ = _binary(ew.power, "Return `self ** other`.")
    __rmul__, __rtruediv__ = _binary(ew.mul, swap=True), _binary(ew.div, swap=True)
    __rpow__ = _binary(ew.power, swap=True)
    maximum = _binary(ew.maximum, "Return the larger of each pair.")
    minimum = _binary(ew.minimum, "Return the smaller of each pair.")
    neg = __neg__ = _unary(ew.neg, "Return `-self`.")
    abs = __abs__ = _unary(ew.absolute, "Return the absolute value.")
    sign = _unary(ew.sign, "Return the sign: -1, 0 or 1.")
    square = _unary(lambda x: ew.power(x, 2), "Return `self * self`.")
    sqrt = _unary(ew.sqrt, "Return the square root.")
    rsqrt = _unary(ew.rsqrt, "Return one over the square root.")
    reciprocal = _unary(lambda x: ew.div(1, x), "Return `1 / self`.")
    exp = _unary(ew.exp, "Return the exponential.")
    log = _unary(ew.log, "Return the natural logarithm.")
    tanh = _unary(ew.tanh, "Return the hyperbolic tangent.")
    sigmoid = _unary(ew.sigmoid, "Return `1 / (1 + exp(-self))`.")
    relu = _unary(ew.relu, "Return `max(self, 0)`.")
    floor = _unary(fn.floor, "Round down.")
    ceil = _unary(fn.ceil, "Round up.")
    trunc = _unary(fn.trunc, "Round towards zero.")
    exp2 = _unary(fn.exp2, "Return `2 ** self`.")
    expm1 = _unary(fn.expm1, "Return `exp(self) - 1`, accurate near zero.")
    log2 = _unary(fn.log2, "Return the logarithm to base 2.")
    log10 = _unary(fn.log10, "Return the logarithm to base 10.")
    log1p = _unary(fn.log1p, "Return `log(1 + self)`, accurate near zero.")
    erf = _unary(fn.erf, "Return the error function.")
    erfc = _unary(error.erfc, "Return `1 - erf(self)`, accurate for large arguments.")
    erfinv = _unary(error.erfinv, "Return the inverse of the error function.")
    lgamma = _unary(gamma.lgamma, "Return the logarithm of the gamma function's absolute value.")
    digamma = _unary(gamma.digamma, "Return the derivative of `lgamma`.")
    sinc = _unary(elementary.sinc, "Return `sin(pi * self) / (pi * self)`, and 1 at zero.")
    logaddexp = _binary(elementary.logaddexp, "Return `log(exp(self) + exp(other))`, without overflow.")
    xlogy = _binary(elementary.xlogy, "Return `self * log(other)`, but 0 where `self` is 0.")
    hypot = _binary(elementary.hypot, "Return `sqrt(self**2 + other**2)`, without overflow.")
    fmax = _binary(elementary.fmax, "Return the larger of each pair, or the one that is not NaN.")
    fmin = _binary(elementary.fmin, "Return the smaller of each pair, or the one that is not NaN.")
    sin = _unary(fn.sin, "Return the sine.")
    asin = _unary(fn.asin, "Return the inverse sine.")
    asinh = _unary(fn.asinh, "Return the inverse hyperbolic sine.")
    sinh = _unary(fn.sinh, "Return the hyperbolic sine.")
    cos = _unary(fn.cos, "Return the cosine.")
    acos = _unary(fn.acos, "Return the inverse cosine.")
    acosh = _unary(fn.acosh, "Return the inverse hyperbolic cosine.")
    cosh = _unary(fn.cosh, "Return the hyperbolic cosine.")
    tan = _unary(fn.tan, "Return the tangent.")
    atan = _unary(fn.atan, "Return the inverse tangent.")
    atanh = _unary(fn.atanh, "Return the inverse hyperbolic tangent.")
    atan2 = _binary(fn.atan2, "Return the angle of the point `(other, self)`.")
    floor_divide = __floordiv__ = _binary(partial(divided, 0, True), "Return the quotient, rounded down.")
    remainder = __mod__ = _binary(partial(divided, 1, True), "Return the remainder that has the sign of `other`.")
    fmod = _binary(partial(divided, 1, False), "Return the remainder that has the sign of `self`.")
    __rfloordiv__, __rmod__ = (_binary(partial(divided, part, True), swap=True) for part in (0, 1))
    multiply_no_nan = _binary(fn.multiply_no_nan, "Return the product, but 0 where `other` is 0, even against NaN.")
    divide_no_nan = _binary(fn.divide_no_nan, "Return the quotient, but 0 where `other` is 0.")

    logical_and = _logical(ew.bitwise_and, "Return whether both are non-zero.")
    logical_or = _logical(ew.bitwise_or, "Return whether either is non-zero.")
    logical_xor = _logical(ew.bitwise_xor, "Return whether exactly one is non-zero.")
    logical_nand = _logical(lambda a, b: ew.bitwise_not(ew.bitwise_and(a, b)), "Return whether either is zero.")
    logical_nor = _logical(lambda a, b: ew.bitwise_not(ew.bitwise_or(a, b)), "Return whether both are zero.")
    logical_not = _unary(lambda x: ew.equal(x, 0), "Return whether each element is zero.")
    isinf = _unary(lambda x: ew.equal(ew.absolute(ew.as_float(x)), math.inf), "Return True for infinities.")
    isfinite = _unary(lambda x: ew.less(ew.absolute(ew.as_float(x)), math.inf), "Return False for infinities and NaN.")
    isnan = _unary(lambda x: ew.not_equal(x, x), "Return True for NaN.")

    eq = _comparison(ew.equal, "Return `self == other`.")
    ne = _comparison(ew.not_equal, "Return `self != other`.")
    lt = __lt__ = _comparison(ew.less, "Return `self < other`.")
    le = __le__ = _comparison(ew.less_equal, "Return `self <= other`.")
    gt = __gt__ = _comparison(ew.less, "Return `self > other`.", swap=True)
    ge = __ge__ = _comparison(ew.less_equal, "Return `self >= other`.", swap=True)
    __and__ = __rand__ = _binary(ew.bitwise_and)
    __or__ = __ror__ = _binary(ew.bitwise_or)
    __xor__ = __rxor__ = _binary(ew.bitwise_xor)
    __invert__ = _unary(ew.bitwise_not, "Return `~self`.")

    def __eq__(self, other: Any) -> Any:
        return self.eq(other) if _is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return self.ne(other) if _is_operand(other) else NotImplemented

    __hash__ = TensorBase.__hash__

    def __pos__(self) -> Self:
        return self

    def round(self, *, decimals: int = 0) -> Tensor:
        """Round to the nearest number with this many decimals, with ties to even."""
        return apply(partial(rounded, decimals), self)

    def clamp(self, min: TensorLike | None = None, max: TensorLike | None = None) -> Tensor:
        """Limit each element to the range `min..max`."""
        if min is None and max is None:
            raise ArgumentError("clamp needs min, max or both.")
        return apply(clamped, self, min, max)

    clip = clamp

    def clamp_min(self, min: TensorLike) -> Tensor:
        """Return `clamp(min=min)`."""
        return self.clamp(min=min)

    def clamp_max(self, max: TensorLike) -> Tensor:
        """Return `clamp(max=max)`."""
        return self.clamp(max=max)

    def nan_to_num(self, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None) -> Tensor:
        """Replace NaN and the infinities. By default, infinities become the type's largest finite numbers."""
        if not self.is_floating_point():
            return self.clone()
        largest = float(finfo(self.dtype).max)
        high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
        without_nan = self.masked_fill(self.isnan(), nan or 0.0)
        return without_nan.masked_fill(self == math.inf, high).masked_fill(self == -math.inf, low)

    def div(self, other: TensorLike, *, rounding_mode: str | None = None) -> Tensor:
        """Return `self / other`, as a float or rounded by `"floor"` or `"trunc"`."""
        if rounding_mode not in (None, "floor", "trunc"):
            raise ArgumentError(f'rounding_mode must be None, "floor" or "trunc", but is {rounding_mode!r}.')
        if rounding_mode is None:
            return self / other
        return apply(partial(divided, 0, rounding_mode == "floor"), self, other)

    def lerp(self, end: TensorLike, weight: TensorLike) -> Tensor:
        """Return `self + weight * (end - self)`."""
        return apply(interpolated, self, end, weight)

    def logit(self, eps: float | None = None) -> Tensor:
        """Return the inverse of `sigmoid`. With `eps`, first clamp to `eps..1 - eps`."""
        return apply(partial(elementary.logit, eps=eps), self)

    def addcmul(self, tensor1: TensorLike, tensor2: TensorLike, *, value: Any = 1) -> Tensor:
        """Return `self + value * tensor1 * tensor2`."""
        return apply(partial(added_product, ew.mul), self, tensor1, tensor2, value)

    def addcdiv(self, tensor1: TensorLike, tensor2: TensorLike, *, value: Any = 1) -> Tensor:
        """Return `self + value * tensor1 / tensor2`."""
        return apply(partial(added_product, ew.div), self, tensor1, tensor2, value)

    def where(self, condition: TensorLike, other: TensorLike) -> Tensor:
        """Return `self` where `condition` is true, and `other` elsewhere."""
        return apply(ew.where, as_tensor(condition), self, other)

    def masked_fill(self, mask: TensorLike, value: TensorLike) -> Tensor:
        """Return a copy with `value` where `mask` is true."""
        return apply(lambda x, m, v: ew.where(m, converted(v, x.dtype), x), self, as_tensor(mask), value)

    def matmul(self, other: TensorLike) -> Tensor:
        """Return the matrix product, with broadcasting."""
        result = apply(matmul, self, other if isinstance(other, Tensor) else as_array(other))
        result._contiguous = True
        return result

    __matmul__ = matmul

    def _product_of_rank(self, name: str, rank: int, other: TensorLike) -> Tensor:
        other = as_tensor(other)
        if (self.ndim, other.ndim) != (rank, rank) or self._shape[:-2] != other.shape[:-2]:
            needs = f"{rank}-D operands{' with equal batch sizes' if rank > 2 else ''}"
            raise ShapeError(f"{name} needs {needs}, but got {self._shape} and {other.shape}.")
        return self @ other

    def dot(self, tensor: TensorLike) -> Tensor:
        """Return the product of two vectors."""
        return self._product_of_rank("dot", 1, tensor)

    def mm(self, mat2: TensorLike) -> Tensor:
        """Return the product of two matrices."""
        return self._product_of_rank("mm", 2, mat2)

    def bmm(self, mat2: TensorLike) -> Tensor:
        """Return the products of two batches of matrices."""
        return self._product_of_rank("bmm", 3, mat2)

    def __rmatmul__(self, other: TensorLike) -> Tensor:
        return apply(matmul, as_array(other), self)

    add_ = __iadd__ = _in_place(add)
    sub_ = __isub__ = _in_place(sub)
    mul_ = __imul__ = _in_place(mul)
    div_ = __itruediv__ = _in_place(div)
    pow_ = __ipow__ = _in_place(pow)
    clamp_, masked_fill_, relu_ = _in_place(clamp), _in_place(masked_fill), _in_place(relu)
    __iand__, __ior__, __ixor__ = _in_place(__and__), _in_place(__or__), _in_place(__xor__)

    neg_, abs_, sqrt_, exp_, log_, tanh_, sigmoid_ = map(_in_place, (neg, abs, sqrt, exp, log, tanh, sigmoid))
    floor_, ceil_, round_ = map(_in_place, (floor, ceil, round))
    addcmul_, addcdiv_ = _in_place(addcmul), _in_place(addcdiv)
    lerp_, __ifloordiv__, __imod__ = map(_in_place, (lerp, floor_divide, remainder))

    # Reductions

    def _reduce(self, how: Callable[[Node, list[int]], Node], dim: Dims, keepdim: bool) -> Tensor:
        return apply(lambda x: reductions.reduced(x, how, dim, keepdim), self)

    @with_numpy_keywords
    def sum(self, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        """Return the sum. Integers and bools are summed as int64."""
        return self.to(dtype)._reduce(reductions.total, dim, keepdim).to(dtype)

    @with_numpy_keywords
    def prod(self, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        """Return the product. Integers and bools are multiplied as int64."""
        return self.to(dtype)._reduce(reductions.product, dim, keepdim).to(dtype)

    @with_numpy_keywords
    def cumsum(self, dim: int, *, dtype: Any = None) -> Tensor:
        """Return the running sum along `dim`."""
        return apply(lambda x: reductions.along(x, dim, reductions.cumulative_sum), self.to(dtype)).to(dtype)

    @with_numpy_keywords
    def cumprod(self, dim: int, *, dtype: Any = None) -> Tensor:
        """Return the running product along `dim`."""
        return apply(lambda x: reductions.along(x, dim, reductions.cumulative_product), self.to(dtype)).to(dtype)

    @with_numpy_keywords
    def logcumsumexp(self, dim: int) -> Tensor:
        """Return `log(cumsum(exp(self)))`, without overflow."""
        return apply(lambda x: reductions.along(x, dim, reductions.cumulative_logsumexp), self)

    @with_numpy_keywords
    def nansum(self, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        """Return the sum of the elements that are not NaN."""
        return self.masked_fill(self.isnan(), 0).sum(dim, keepdim, dtype=dtype)

    @with_numpy_keywords
    def count_nonzero(self, dim: Dims = None) -> Tensor:
        """Return the number of elements that are not zero."""
        return (self != 0).sum(dim)

    @with_numpy_keywords
    def mean(self, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        """Return the mean."""
        return self.to(dtype)._reduce(reductions.mean, dim, keepdim).to(dtype)

    @with_numpy_keywords
    def var(self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Tensor:
        """Return the variance. If `correction` is given, the divisor is `n - correction`."""
        if isinstance(dim, bool):
            return self.var(None, dim)
        correction = unbiased if correction is None else correction
        return self._reduce(partial(reductions.variance, correction=correction), dim, keepdim)

    @with_numpy_keywords
    def std(self, dim: Dims = None, unbiased: bool = True, keepdim: bool = False, *, correction: Any = None) -> Tensor:
        """Return the square root of `var`."""
        return apply(partial(pth_root, p=2), self.var(dim, unbiased, keepdim, correction=correction))

    def norm(self, p: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
        """Return the `p`-norm of the elements."""
        order = 2 if p is None or p == "fro" else p
        if isinstance(order, str):
            raise ArgumentError(f'norm takes a number or "fro" as p, but got {p!r}.')
        return self.to(dtype)._reduce(lambda x, axes: vector_norm(require_float("norm", x), order, axes), dim, keepdim)

    @with_numpy_keywords
    def amax(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Return the maximum. Equal maxima share the gradient."""
        return self._reduce(partial(reduction.reduce, "max"), dim, keepdim)

    @with_numpy_keywords
    def amin(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Return the minimum. Equal minima share the gradient."""
        return self._reduce(partial(reduction.reduce, "min"), dim, keepdim)

    @with_numpy_keywords
    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """Return the index of the first maximum."""
        return apply(lambda x: reductions.position_of_extreme("max", x, dim, keepdim), self)

    @with_numpy_keywords
    def argmin(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        """Return the index of the first minimum."""
        return apply(lambda x: reductions.position_of_extreme("min", x, dim, keepdim), self)

    @with_numpy_keywords
    def max(self, dim: Any = None, keepdim: bool = False) -> Any:
        """Return the overall maximum. Given `dim`, return `(values, indices)`; given a tensor, return `maximum`."""
        if dim is None or is_array(dim):
            return self.amax(None, keepdim) if dim is None else self.maximum(dim)
        values = self._reduce(partial(reductions.first_extreme_value, "max"), dim, keepdim)
        return ValuesAndIndices(values, self.argmax(dim, keepdim))

    @with_numpy_keywords
    def min(self, dim: Any = None, keepdim: bool = False) -> Any:
        """Return the overall minimum. Given `dim`, return `(values, indices)`; given a tensor, return `minimum`."""
        if dim is None or is_array(dim):
            return self.amin(None, keepdim) if dim is None else self.minimum(dim)
        values = self._reduce(partial(reductions.first_extreme_value, "min"), dim, keepdim)
        return ValuesAndIndices(values, self.argmin(dim, keepdim))

    def _picked(self, find: Callable[[Node, int], Node], dim: int, keepdim: bool = True) -> ValuesAndIndices:
        """Return the elements at the positions that `find(x, axis)` gives, and those positions."""
        indices = apply(partial(selection.positions, find, dim), self)
        parts = apply(partial(selection.values_at, dim), self, indices), indices
        return ValuesAndIndices(*(part if keepdim else part.squeeze(dim).clone() for part in parts))

    @with_numpy_keywords
    def cummax(self, dim: int) -> ValuesAndIndices:
        """Return the running maximum along `dim`, and its last position so far."""
        return self._picked(partial(running_extreme_position, largest=True), dim)

    @with_numpy_keywords
    def cummin(self, dim: int) -> ValuesAndIndices:
        """Return the running minimum along `dim`, and its last position so far."""
        return self._picked(partial(running_extreme_position, largest=False), dim)

    @with_numpy_keywords
    def median(self, dim: int | None = None, keepdim: bool = False) -> Any:
        """Return the lower median of all elements. Given `dim`, return `(values, indices)`."""
        if dim is None:
            return apply(partial(selection.overall_median, False), self)
        return self._picked(partial(selection.median, False), dim, keepdim)

    @with_numpy_keywords
    def kthvalue(self, k: int, dim: int = -1, keepdim: bool = False) -> ValuesAndIndices:
        """Return the `k`-th smallest element along `dim`, counting from 1."""
        return self._picked(partial(selection.kth, k), dim, keepdim)

    @with_numpy_keywords
    def any(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Return whether any element is not zero."""
        return self._reduce(reductions.any_true, dim, keepdim)

    @with_numpy_keywords
    def all(self, dim: Dims = None, keepdim: bool = False) -> Tensor:
        """Return whether no element is zero."""
        return self._reduce(reductions.all_true, dim, keepdim)

    @with_numpy_keywords
    def logsumexp(self, dim: Dims, keepdim: bool = False) -> Tensor:
        """Return `log(sum(exp(self)))`, without overflow."""
        return self._reduce(lambda x, axes: reduction.logsumexp(ew.as_float(x), axes), dim, keepdim)

    @with_numpy_keywords
    def softmax(self, dim: int, *, dtype: Any = None) -> Tensor:
        """Return probabilities along `dim`."""
        return apply(lambda x: reductions.softmax_along(x, dim, logarithm=False), self.to(dtype))

    @with_numpy_keywords
    def log_softmax(self, dim: int, *, dtype: Any = None) -> Tensor:
        """Return the logarithm of `softmax`, computed accurately."""
        return apply(lambda x: reductions.softmax_along(x, dim, logarithm=True), self.to(dtype))

    # Gathering, scattering, repeating and sorting

    def gather(self, dim: int, index: TensorLike) -> Tensor:
        """Return the elements that `index` names along `dim`."""
        return apply(partial(rearrange.gathered, dim), self, as_tensor(index))

    def index_select(self, dim: int, index: TensorLike) -> Tensor:
        """Return the slices along `dim` that a vector of indices names."""
        axis, index = views.wrap_axis(dim, self.ndim), as_tensor(index)
        if index.ndim > 1:
            raise ShapeError(f"index_select needs a vector of indices, but got shape {index.shape}.")
        if not self._shape:
            return self.view(1).index_select(0, index).view(())
        return apply(lambda x, i: take(x, indexing.checked(i, x.shape[axis], wraps=False), axis), self, index.flatten())

    def scatter(self, dim: int, index: TensorLike, src: TensorLike | None = None, *, value: Any = None) -> Tensor:
        """Return a copy with `src` or `value` written where `index` says along `dim`. The last duplicate wins."""
        if (src is None) == (value is None):
            raise ArgumentError("scatter needs either src or value.")
        return apply(
            partial(rearrange.scattered, dim, rearrange.overwriting),
            self,
            as_tensor(index),
            value if src is None else src,
        )

    def scatter_add(self, dim: int, index: TensorLike, src: TensorLike) -> Tensor:
        """Return a copy with `src` added where `index` says along `dim`, in a fixed order."""
        return apply(partial(rearrange.scattered, dim, rearrange.adding), self, as_tensor(index), src)

    def index_add(self, dim: int, index: TensorLike, source: TensorLike, *, alpha: Any = 1) -> Tensor:
        """Return a copy with the slices of `alpha * source` added to those that a vector of indices names."""
        source, trailing = as_tensor(source), self.ndim - views.wrap_axis(dim, self.ndim) - 1
        source = source if type(alpha) is int and alpha == 1 else source * alpha
        places = as_tensor(index).reshape(-1, *[1] * trailing).expand(source.shape or (1,))
        return self.scatter_add(dim, places, source)

    def scatter_reduce(
        self, dim: int, index: TensorLike, src: TensorLike, reduce: str, *, include_self: bool = True
    ) -> Tensor:
        """Return a copy in which `src` is combined where `index` says, by "sum", "prod", "mean", "amax" or "amin"."""
        return apply(
            partial(rearrange.scattered, dim, rearrange.reducing(reduce, include_self)), self, as_tensor(index), src
        )

    def index_copy(self, dim: int, index: TensorLike, source: TensorLike) -> Tensor:
        """Return a copy with the slices of `source` in place of those that a vector of indices names."""
        write = partial(rearrange.slices_written, dim, rearrange.overwriting)
        return apply(write, self, as_tensor(index), as_tensor(source), type_of_first=True)

    def index_fill(self, dim: int, index: TensorLike, value: TensorLike) -> Tensor:
        """Return a copy with `value` in the slices that a vector of indices names."""
        return apply(partial(rearrange.slices_filled, dim), self, as_tensor(index), value, type_of_first=True)

    def masked_scatter(self, mask: TensorLike, source: TensorLike) -> Tensor:
        """Return a copy in which the elements that `mask` picks are, in order, the first ones of `source`."""
        return apply(rearrange.masked_scattered, self, as_tensor(mask), as_tensor(source), type_of_first=True)

    def take_along_dim(self, indices: TensorLike, dim: int | None = None) -> Tensor:
        """Gather along `dim`, with broadcasting on the other dimensions, or from the flattened tensor."""
        return apply(partial(rearrange.taken_along, dim), self, as_tensor(indices))

    scatter_, scatter_add_, index_add_ = map(_in_place, (scatter, scatter_add, index_add))
    scatter_reduce_, masked_scatter_ = _in_place(scatter_reduce), _in_place(masked_scatter)
    index_copy_, index_fill_ = _in_place(index_copy), _in_place(index_fill)

    def flip(self, *which: Any, dims: Any = None) -> Tensor:
        """Return a copy with these dimensions reversed."""
        axes = shapes.whole_numbers("flip", which if dims is None else [dims])
        return apply(lambda x: views.flip(x, shapes.axes_of(axes, self.ndim) if axes else []), self)

    def roll(self, shifts: int | Sequence[int], dims: Dims = None) -> Tensor:
        """Rotate along these dimensions, or rotate the flattened tensor."""
        if dims is None:
            return self.flatten().roll(shifts, 0).view(self._shape)
        amounts, axes = shapes.whole_numbers("roll", [shifts]), shapes.whole_numbers("roll", [dims])
        if len(amounts) != len(axes):
            raise ArgumentError(f"roll needs a shift for each dimension, but got {shifts} for {dims}.")
        result = self.clone()
        for amount, dim in zip(amounts, axes, strict=True):
            result = apply(partial(rearrange.rolled, dim, amount), result)
        return result

    def repeat(self, *repeats: Any) -> Tensor:
        """Repeat the whole tensor this many times along each dimension."""
        counts = shapes.whole_numbers("repeat", repeats)
        if len(counts) < self.ndim:
            raise ShapeError(f"repeat needs a count for each dimension of {self._shape}, but got {counts}.")
        pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._shape, strict=True))
        copies = self.view([n for _, size in pairs for n in (1, size)]).expand([n for pair in pairs for n in pair])
        return apply(lambda x: views.reshape(x, [count * size for count, size in pairs]), copies)

    def tile(self, *dims: Any) -> Tensor:
        """Call `repeat`, with 1 for any leading counts that are missing."""
        counts = shapes.whole_numbers("tile", dims)
        return self.repeat((1,) * (self.ndim - len(counts)) + counts)

    @with_numpy_keywords
    def repeat_interleave(self, repeats: int | TensorLike, dim: int | None = None) -> Tensor:
        """Repeat each slice along `dim`, or each element, consecutively. `repeats` may hold a count for each."""
        if isinstance(repeats, TensorBase) and compiling():
            raise ArgumentError(
                "the counts of repeat_interleave decide a shape, so inside a compiled function they cannot be a "
                "tensor. Give a number, a list or an array that the function closes over."
            )
        if dim is None:
            return self.flatten().repeat_interleave(repeats, 0)
        axis = views.wrap_axis(dim, self.ndim)
        before, size, after = self._shape[:axis], self.size(axis), self._shape[axis + 1 :]
        if not isinstance(repeats, int | np.integer):
            counts = as_array(repeats)
            if counts.dtype.kind not in "iu" or counts.shape not in ((), (1,), (size,)) or (counts < 0).any():
                raise ArgumentError(f"repeat_interleave needs one count or {size}, none negative, but got {counts}.")
            if counts.size != 1:
                return self.index_select(axis, np.arange(size).repeat(counts))
            repeats = counts.item()
        copies = self.unsqueeze(axis + 1).expand(*before, size, repeats, *after)
        return apply(lambda x: views.reshape(x, (*before, size * repeats, *after)), copies)

    def diag(self, diagonal: int = 0) -> Tensor:
        """Return a diagonal of a matrix, or the square matrix that has a vector as that diagonal."""
        if self.ndim not in (1, 2):
            raise ShapeError(f"diag needs a vector or a matrix, but the shape is {self._shape}.")
        if self.ndim == 2:
            result = self.diagonal(diagonal).clone()
            result._contiguous = True
            return result
        return apply(partial(rearrange.diagonal_matrix, diagonal), self)

    def tril(self, diagonal: int = 0) -> Tensor:
        """Return a copy with zeros above a diagonal of the last two dimensions."""
        return apply(partial(rearrange.triangle, ew.less_equal, diagonal), self)

    def triu(self, diagonal: int = 0) -> Tensor:
        """Return a copy with zeros below a diagonal of the last two dimensions."""
        return apply(partial(rearrange.triangle, lambda offset, limit: ew.less_equal(limit, offset), diagonal), self)

    @with_numpy_keywords
    def topk(self, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> ValuesAndIndices:
        """Return the `k` largest or smallest elements along `dim`. They are in order even with `sorted=False`."""
        if not self._shape and k in (0, 1):
            return ValuesAndIndices(*(part.view(()) for part in self.view(1).topk(1, dim)))
        if not self._shape or not 0 <= k <= self.size(dim):
            raise RangeError(f"topk cannot take {k} elements along dim {dim} of {self._shape}.")
        axis = views.wrap_axis(dim, self.ndim)
        indices = apply(lambda x: ordering.argsort(x, axis, k, descending=largest), self)
        return ValuesAndIndices(apply(lambda x, i: gather(x, i, axis), self, indices), indices)

    @with_numpy_keywords
    def sort(self, dim: int = -1, descending: bool = False, *, stable: bool = False) -> ValuesAndIndices:
        """Sort along `dim`. Equal elements keep their order even with `stable=False`."""
        return self.topk(self.size(dim) if self._shape else 1, dim, descending)

    @with_numpy_keywords
    def argsort(self, dim: int = -1, descending: bool = False, *, stable: bool = False) -> Tensor:
        """Return the indices of `sort`."""
        return self.sort(dim, descending, stable=stable).indices

    # Type conversions come last, because their names would hide the builtins from any annotation below them.

    def type_as(self, other: Tensor) -> Tensor:
        """Convert to the type of `other`."""
        return self.to(other.dtype)

    def float(self) -> Tensor:
        """Convert to float32."""
        return self.to(float32)

    def double(self) -> Tensor:
        """Convert to float64."""
        return self.to(float64)

    def int(self) -> Tensor:
        """Convert to int32."""
        return self.to(_dtypes.int32)

    def long(self) -> Tensor:
        """Convert to int64."""
        return self.to(_dtypes.int64)

    def bool(self) -> Tensor:
        """Convert to bool, which is True where an element is not zero."""
        return self.to(_dtypes.boolean)

    def half(self) -> Tensor:
        """Convert to float16."""
        return self.to(_dtypes.float16)

    def bfloat16(self) -> Tensor:
        """Convert to bfloat16."""
        return self.to(_dtypes.bfloat16())

    def type(self, dtype: Any) -> Tensor:
        """Convert to `dtype`."""
        return self.to(as_dtype(dtype))
