"""Asks PyTorch's meta kernels for the shapes, strides and types of an operator's results.

Programs choose their own memory layouts. PyTorch's strides are tracked only because they decide which tensors alias.
"""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from gradkiln._dtypes import DType, Shape
from gradkiln._lru import LruCache
from gradkiln.frontends.torch.schemas import takes_keyword
from gradkiln.frontends.torch.symints.samples import sampled
from gradkiln.loops.index import dense_strides
from gradkiln.sizes.dims import is_one, same
from gradkiln.tensors.torch_memory import CPU, our_dtype, require_supported_device

_META = torch.device("meta")
# Meta kernels are mostly Python, and a model repeats a few hundred distinct calls in its layers.
_known = LruCache[Hashable, Any](4096)


class Layout(NamedTuple):
    """A tensor as PyTorch would lay it out. A result that `is_view` shares the memory of the first operand."""

    shape: Shape
    strides: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    is_view: bool = False
    device: torch.device = CPU

    @staticmethod
    def of(tensor: torch.Tensor, is_view: bool = False) -> "Layout":
        if tensor._has_symbolic_sizes_strides:
            layout: Layout = tensor._value.layout
            return layout._replace(is_view=is_view)
        shape, offset = tuple(tensor.shape), tensor.storage_offset()
        return Layout(shape, tensor.stride(), offset, tensor.dtype, is_view, tensor.device)

    @staticmethod
    def dense(
        shape: Sequence[int], dtype: torch.dtype, device: torch.device, order: Sequence[int] | None = None
    ) -> "Layout":
        strides = dense_strides([1 if same(size, 0) else size for size in shape], order)
        return Layout(tuple(shape), strides, 0, dtype, device=device)

    @property
    def numbers(self) -> tuple[int, ...]:
        return *self.shape, *self.strides, self.offset

    def with_numbers(self, new: Callable[[int], int]) -> "Layout":
        shape, strides = tuple(map(new, self.shape)), tuple(map(new, self.strides))
        return self._replace(shape=shape, strides=strides, offset=new(self.offset))

    @property
    def real(self) -> "Layout":
        """The layout of the real tensor that holds a complex one. Other layouts are unchanged."""
        if not self.dtype.is_complex:
            return self
        strides = (*(2 * stride for stride in self.strides), 1)
        return Layout((*self.shape, 2), strides, 2 * self.offset, self.dtype.to_real(), self.is_view, self.device)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last in memory."""
        steps = zip(self.shape, self.strides, strict=True)
        return 1 + sum((size - 1) * stride for size, stride in steps) if math.prod(self.shape) else 0

    @property
    def axes_by_stride(self) -> list[int]:
        """The axes from outermost to innermost. Of two with the same stride, one of length 1 lies inside."""
        return sorted(range(len(self.shape)), key=lambda x: (-sampled(self.strides[x]), is_one(self.shape[x])))

    @property
    def order(self) -> tuple[int, ...] | None:
        """The axes from outermost to innermost, or None if the memory has gaps or repeats."""
        order = tuple(sorted(range(len(self.shape)), key=lambda axis: -sampled(self.strides[axis])))
        steps = zip(self.shape, self.strides, dense_strides(self.shape, order), strict=True)
        is_dense = all(is_one(size) or same(ours, dense) for size, ours, dense in steps)
        return order if is_dense or any(same(size, 0) for size in self.shape) else None


class ResultSpec(NamedTuple):
    """The shape and type that a rule's result must have."""

    shape: Shape
    dtype: DType

    @staticmethod
    def of(layout: Layout) -> "ResultSpec":
        return ResultSpec(layout.real.shape, our_dtype(layout.dtype))


_SEQUENCES, _RECORDS = (list, tuple), (Layout, ResultSpec)


def map_nested(function: Callable[[Any], Any], value: Any) -> Any:
    """Apply a function to each item of an operator's arguments or results, which nest in lists, tuples and dicts."""
    if type(value) is dict:
        return {name: map_nested(function, item) for name, item in value.items()}
    if isinstance(value, _SEQUENCES) and not isinstance(value, _RECORDS):
        items = [map_nested(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return function(value)


def items_of(kind: Any, value: Any) -> list[Any]:
    """Return the nested items that are of a class."""
    found, pending = [], [value]
    while pending:
        if type(item := pending.pop()) is dict:
            pending += reversed(item.values())
        elif isinstance(item, _SEQUENCES) and not isinstance(item, _RECORDS):
            pending += reversed(item)
        elif isinstance(item, kind):
            found.append(item)
    return found


def _key(value: Any) -> Any:
    if type(value) is int:
        return value
    if isinstance(value, _SEQUENCES):
        return value if isinstance(value, Layout) else tuple(map(_key, value))
    if isinstance(value, torch.Tensor):
        return Layout.of(value)
    return None if isinstance(value, torch.Generator) else (type(value), value)


def _on_meta(value: Any) -> Any:
    if isinstance(value, torch.Tensor | Layout):
        layout = value if isinstance(value, Layout) else Layout.of(value)
        memory = torch.empty(layout.offset + layout.span, dtype=layout.dtype, device=_META)
        return memory.as_strided(layout.shape, layout.strides, layout.offset)
    return _META if isinstance(value, torch.device) else None if isinstance(value, torch.Generator) else value


def result_device(args: Sequence[Any], kwargs: Mapping[str, Any]) -> torch.device:
    """Return the device that a call names, or else that of its first operand that is not on the CPU."""
    found = items_of((torch.device, torch.Tensor), (args, kwargs))
    if named := [x for x in found if isinstance(x, torch.device)]:
        require_supported_device(device := named[0])
        if device.type == "cpu":
            return CPU
        return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device
    return next((x.device for x in found if x.device != CPU), CPU)


def result_layouts(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Return the operator's results, with a `Layout` for each tensor. Bad arguments raise PyTorch's own error."""
    return meta_layouts(op, args, kwargs, result_device(args, kwargs))


def meta_layouts(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any], device: torch.device) -> Any:
    """Implement `result_layouts`. A `Layout` may stand for any tensor, and no size may be known only at run time."""

    def infer() -> tuple[Any]:
        positional, named = map_nested(_on_meta, (list(args), dict(kwargs)))
        if takes_keyword(op, "device"):
            named["device"] = _META
        first = positional[0].untyped_storage() if positional and isinstance(positional[0], torch.Tensor) else None

        def describe(result: Any) -> Any:
            if not isinstance(result, torch.Tensor):
                return result
            shares = result.untyped_storage() is first and not (result.is_conj() or result.is_neg())
            # On the meta device, a move to another device looks like a view.
            is_view = shares and op.is_view and args[0].device == device
            return Layout.of(result, is_view)._replace(device=device)

        return (map_nested(describe, op(*positional, **named)),)

    key = op, _key(args), _key(tuple(kwargs.items())), torch.get_default_dtype(), device
    return _known.get_or_make(key, infer)[0]
