"""The functions that create tensors. They follow PyTorch's functions of the same names."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradkiln import _limits
from gradkiln._dtypes import TYPE_NAMES, Array, DType, Shape, float32, float64, int64, is_element_type, is_float
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.promotion import number_type
from gradkiln.ops.views import reshape
from gradkiln.runtime.device import Device
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.dims import as_dim, is_dynamic
from gradkiln.sizes.scope import current
from gradkiln.tensors import shapes
from gradkiln.tensors.context import compiling
from gradkiln.tensors.functions import require
from gradkiln.tensors.host import as_dtype
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor, copy_of

_DeviceLike = Device | str | None
# Integers are drawn from 48 random bits, so within this range their chances differ by at most one part in 256.
MAX_RANDOM_RANGE = 2**40


def tensor(data: Any, *, dtype: Any = None, device: _DeviceLike = None, requires_grad: bool = False) -> Tensor:
    """Return a copy of `data`. Arrays keep their type; Python floats become float32."""
    return copy_of(data, dtype).to(device=device).requires_grad_(requires_grad)


def _shareable(array: Any) -> bool:
    return type(array) is np.ndarray and array.flags.writeable and array.flags.aligned and is_element_type(array.dtype)


def from_numpy(ndarray: Array) -> Tensor:
    """Return a tensor that shares the array's memory. Inside a compiled function, return a constant."""
    if compiling():
        return tensor(ndarray)
    if not (isinstance(ndarray, np.ndarray) and ndarray.flags.aligned and is_element_type(ndarray.dtype)):
        raise DTypeError(f"from_numpy can share only an array of one of these types: {TYPE_NAMES}. gk.tensor copies.")
    _limits.require_possible(ndarray.shape)
    root = Tensor._from_storage(Storage.wrap(np.asarray(ndarray), exposed=True))
    if ndarray.flags.carray:
        return root
    root._mirror, root._contiguous = Storage(root.shape, root.dtype), ndarray.flags.c_contiguous
    if not ndarray.flags.writeable:
        root._unwritable = "this tensor is in a read-only NumPy array, so it cannot be changed in place. Use clone()."
    # Only a view is returned, because the storage of a tensor that is not a view is assumed dense and writable.
    return root.view(root.shape)


def shared_or_copied(data: Any, dtype: Any = None, device: _DeviceLike = None) -> Tensor:
    """Return `data` as a tensor. It shares memory with a tensor or an array that allows it, and copies others."""
    result = data if isinstance(data, Tensor) else from_numpy(data) if _shareable(data) else tensor(data, dtype=dtype)
    return result.to(dtype, device=device)


def _creation_functions(
    name: str, make: Callable[[Shape, DType], Node], doc: str
) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Return a creation function that takes a shape, and its `_like` form that takes a tensor."""

    def function(
        *sizes: Any, size: Any = None, dtype: Any = None, device: _DeviceLike = None, requires_grad: bool = False
    ) -> Tensor:
        shape, dtype = shapes.new(name, sizes if size is None else [size], dtype, float32)
        return apply(lambda: make(shape, dtype)).to(dtype, device=device).requires_grad_(requires_grad)

    def like(
        input: TensorLike, *, dtype: Any = None, device: _DeviceLike = None, requires_grad: bool = False
    ) -> Tensor:
        template = as_tensor(input)
        dtype = template.dtype if dtype is None else dtype
        return function(template.shape, dtype=dtype, device=device or template.device, requires_grad=requires_grad)

    function.__name__ = function.__qualname__ = name
    like.__name__ = like.__qualname__ = f"{name}_like"
    function.__doc__, like.__doc__ = doc, f"Return `{name}` with the shape, type and device of `input`."
    return function, like


zeros, zeros_like = _creation_functions("zeros", partial(fill, 0), "Return zeros, by default in float32.")
ones, ones_like = _creation_functions("ones", partial(fill, 1), "Return ones, by default in float32.")
empty, empty_like = _creation_functions("empty", partial(fill, 0), "Return a tensor to be filled in place.")
rand, rand_like = _creation_functions(
    "rand", shapes.uniform, "Draw uniformly from [0, 1), afresh on each compiled call."
)
randn, randn_like = _creation_functions(
    "randn", shapes.normal, "Draw from the standard normal, afresh on each compiled call."
)


def full(
    size: Sequence[int], fill_value: Any, *, dtype: Any = None, device: _DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return a tensor filled with one value. The type defaults to that of the value."""
    if isinstance(fill_value, Tensor):
        shape, dtype = shapes.new("full", [size], dtype, float32 if fill_value._weak_type else fill_value.dtype)
        result = zeros(shape, dtype=dtype, device=device).fill_(fill_value)
    else:
        value = current(fill_value) if is_dynamic(fill_value) else np.asarray(fill_value).item()
        result = apply(lambda: fill(value, *shapes.new("full", [size], dtype, number_type(value)))).to(device=device)
    return result.requires_grad_() if requires_grad else result


def full_like(
    input: TensorLike, fill_value: Any, *, dtype: Any = None, device: _DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return `full` with the shape, type and device of `input`."""
    result = zeros_like(input, dtype=dtype, device=device).fill_(fill_value)
    return result.requires_grad_() if requires_grad else result


def randint(
    *args: Any,
    low: int | None = None,
    high: int | None = None,
    size: Sequence[int] | None = None,
    dtype: Any = None,
    device: _DeviceLike = None,
) -> Tensor:
    """Draw integers from `low` to `high - 1`. Call it as `randint(high, size)` or `randint(low, high, size)`."""
    *bounds, size = args if size is None else (*args, size)
    bounds += [bound for bound in (low, high) if bound is not None]
    low, high = shapes.whole_numbers("randint", [0, *bounds][-2:] if len(bounds) in (1, 2) else [0, 0])
    if not 0 < high - low <= MAX_RANDOM_RANGE:
        raise ArgumentError(f"randint needs a range of 1 to 2**40 numbers and a size, but got the bounds {bounds}.")
    shape, dtype = shapes.new("randint", [size], dtype, int64)
    # Each float32 draw has 24 random bits. One float64 draw would do, but would change the numbers that a seed gives.
    fraction = rand(shape).double() + rand(shape).double() * 2.0**-24
    return ((fraction * (high - low)).long() + low).to(dtype, device=device)


def randperm(n: int, *, device: _DeviceLike = None) -> Tensor:
    """Return the numbers below `n` in random order."""
    return randint(MAX_RANDOM_RANGE, (n,)).argsort().to(device=device)


def bernoulli(input: TensorLike) -> Tensor:
    """Return 1 with each element's probability, and 0 otherwise."""
    chances = as_tensor(input)
    return (rand(chances.shape) < chances).to(chances.dtype)


def multinomial(input: TensorLike, num_samples: int, replacement: bool = False) -> Tensor:
    """Return indices drawn from each row of weights."""

    def scores_of(weights: Node) -> Node:
        """Divide the weights by exponential draws. The argmax then picks each in proportion to its weight."""
        rows = reshape(weights, (*weights.shape[:-1], 1, weights.shape[-1])) if replacement else weights
        shape = (*weights.shape[:-1], num_samples, weights.shape[-1]) if replacement else weights.shape
        # Half of a draw's last bit is added, so that the logarithm never sees zero.
        return ew.div(rows, ew.neg(ew.log(ew.add(ew.cast(shapes.uniform(shape, float32), float64), 2.0**-25))))

    weights = as_tensor(input).detach()
    if weights.ndim not in (1, 2):
        raise ShapeError(f"multinomial needs a vector or a matrix of weights, but got shape {weights.shape}.")
    positive = (weights > 0).sum(-1) >= (1 if replacement else num_samples)
    require(
        positive & (weights.isfinite() & (weights >= 0)).all(-1),
        "multinomial needs finite weights, none negative, and enough above 0.",
    )
    scores = apply(scores_of, weights)
    return scores.argmax(-1) if replacement else scores.topk(num_samples).indices


def eye(
    n: int, m: int | None = None, *, dtype: Any = None, device: _DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return ones on the diagonal, and zeros elsewhere."""
    shape, dtype = shapes.new("eye", [n, n if m is None else m], dtype, float32)
    result = apply(lambda: ew.cast(ew.equal(iota(shape, 0), iota(shape, 1)), dtype))
    return result.to(device=device).requires_grad_(requires_grad)


def linspace(
    start: float, end: float, steps: int, *, dtype: Any = None, device: _DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """Return evenly spaced numbers, including both ends. For an integer type, the ends are truncated first."""
    (steps,), dtype = shapes.new("linspace", [steps], dtype, float32)
    if not is_float(dtype):
        start, end = (x.trunc() if isinstance(x, Tensor) else math.trunc(x) for x in (start, end))
    gaps = full((), steps - 1, dtype=float64).clamp(min=1)  # A traced clamp keeps an export right for one step.
    result = (arange(steps, dtype=float64) * (end - start) / gaps + start).to(dtype, device=device)
    return result.requires_grad_() if requires_grad else result


def arange(
    start: float = 0,
    end: float | None = None,
    step: float = 1,
    *,
    dtype: Any = None,
    device: _DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Return evenly spaced numbers from `start` up to, but excluding, `end`. One argument is taken as `end`."""
    start, end = (0, start) if end is None else (start, end)
    start, end, step = (x.item() if isinstance(x, Tensor | np.ndarray) else x for x in (start, end, step))
    dtype = None if dtype is None else as_dtype(dtype)
    if dtype is not None and dtype == int64:  # PyTorch truncates the arguments for this type alone.
        start, end, step = map(math.trunc, (start, end, step))
    if step == 0 or (end - start) * step < 0:
        raise ArgumentError(f"arange cannot get from {start} to {end} in steps of {step}.")
    whole = all(isinstance(number, int | np.integer) for number in (start, end, step))
    count = as_dim(-((start - end) // step) if whole else math.ceil((end - start) / step))
    shape, dtype = shapes.new("arange", [count], dtype, int64 if whole else float32)
    if not is_float(dtype):
        start, step = math.trunc(start), math.trunc(step)
    counts = apply(lambda: iota(shape, 0))
    result = ((counts if whole else counts.double()) * step + start).to(dtype, device=device)
    return result.requires_grad_(requires_grad)
