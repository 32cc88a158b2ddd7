"""Gives a trace the strides of its arguments, and guards as much of them as its results depend on.

Strides decide whether `reshape` and `contiguous` copy, and so what a later write reaches. Only `as_strided` can tell
more of them, so slices of any parent at any offset otherwise share a program.
"""

import threading
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from gradkiln._errors import DTypeError, UsageError
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.frontends.torch.sizes.arrangements import Arrangement
from gradkiln.frontends.torch.strided import StrideReads
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.jit.guards.conditions import Guards
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.scope import pin_all
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_storage import argument_storage, to_torch

_call = threading.local()


class TorchArgument(Tensor):
    """A PyTorch tensor that is fed to a program. If the function writes to it, PyTorch stores the new value."""

    _source: torch.Tensor

    @classmethod
    def of(cls, source: torch.Tensor) -> "TorchArgument":
        argument = cls._from_storage(argument_storage(source))
        if type(source) is not torch.Tensor:
            raise DTypeError(
                f"an argument is a {type(source).__name__}, but the compiled function would see a plain tensor, "
                "without that class's behaviour.\nIf that is all it needs, pass x.as_subclass(torch.Tensor)."
            )
        argument._source = source
        return argument

    def copy_(self, src: Any) -> Any:
        source = self._source
        with torch.no_grad():
            source.copy_(to_torch(src, source.dtype, source.device))
        return self


class _Given(NamedTuple):
    """What an argument is like apart from its shape, type and elements."""

    # This is None for an array that is not PyTorch's.
    strides: tuple[int, ...] | None = None
    offset: int = 0
    # The number of an earlier argument that is the same object, if there is one.
    same_as: int | None = None
    attributes: tuple[str, ...] = ()
    shape: tuple[int, ...] = ()

    def placed(self, dense: Layout) -> Layout:
        if self.strides is None or len(self.strides) != len(dense.shape):
            return dense
        if is_dynamic(*dense.shape):
            return dense._replace(strides=Arrangement.of(self.shape, self.strides, dense.shape).strides(dense.shape))
        return dense._replace(strides=self.strides, offset=self.offset)


def announce(arrays: Sequence[object]) -> None:
    """Describe to traces and guards the arrays of the call that this thread is about to prepare."""
    first: dict[int, int] = {}
    _call.given = [
        _Given(
            x.stride(),
            x.storage_offset(),
            None if first.setdefault(id(x), n) == n else first[id(x)],
            (*vars(x),),
            x.shape,
        )
        if isinstance(x, torch.Tensor)
        else _Given()
        for n, x in enumerate(arrays)
    ]


def _announced(number: int) -> _Given:
    return _call.given[number] if number < len(_call.given) else _Given()


def _pattern(layout: Layout) -> Hashable:
    """Return the axes from innermost to outermost, each with whether it follows the one before it without a gap.

    If elements may share memory, the strides themselves say which do.
    """
    axes = sorted((axis for axis, size in enumerate(layout.shape) if size > 1), key=layout.strides.__getitem__)
    ends = [1, *(layout.shape[axis] * layout.strides[axis] for axis in axes)]
    if any(layout.strides[axis] < end for axis, end in zip(axes, ends, strict=False)):
        return layout.strides
    return tuple((axis, layout.strides[axis] == end) for axis, end in zip(axes, ends, strict=False))


def _fits(dense: Layout, number: int, traced: _Given, reads_strides: bool, reads_offset: bool) -> bool:
    now = _announced(number)
    if (now.same_as, now.attributes) != (traced.same_as, traced.attributes):
        return False
    if reads_offset and now.offset != traced.offset:
        return False
    if now.strides == traced.strides:
        return True
    return not reads_strides and _pattern(now.placed(dense)) == _pattern(traced.placed(dense))


def _fits_arrangement(arrangement: Arrangement | None, number: int, traced: _Given) -> bool:
    """Check an argument with run-time sizes. `arrangement` is None if it was not PyTorch's, and so was row-major."""
    now = _announced(number)
    if (now.same_as, now.attributes) != (traced.same_as, traced.attributes):
        return False
    if arrangement is None or now.strides is None:
        return arrangement is None and now.strides is None
    return arrangement.fits(now.shape, now.strides)


class Arguments:
    """The tensor arguments of one trace, in the order in which they were announced."""

    def __init__(self) -> None:
        self._given: list[tuple[TracedTensor, TracedValue, Layout, _Given]] = []

    def add(self, tensor: Tensor, dtype: torch.dtype | None, device: torch.device) -> TracedTensor:
        if dtype:
            pin_all(tensor.shape)  # PyTorch itself computes with complex numbers, in host calls.
        dense = Layout.dense(tensor.shape[:-1], dtype, device) if dtype else TracedValue.dense(tensor, device).layout
        given = _announced(len(self._given))
        if given.same_as is not None and self._given[given.same_as][2] == dense:
            traced = self._given[given.same_as][0]
        else:
            traced = TracedTensor(TracedValue(tensor, given.placed(dense)))
            traced._left_behind = given.attributes
        self._given.append((traced, traced._value, dense, given))
        return traced

    def require_same_shapes(self) -> None:
        if any(tensor._value is not value for tensor, value, *_ in self._given):
            raise UsageError(
                "the function changes the shape or the .data of an argument, which the caller would not see.\n"
                "Write `x = x.unsqueeze(0)` for `x.unsqueeze_(0)`, or work on x.clone()."
            )

    def guard(self, guards: Guards, reads: StrideReads) -> None:
        for number, (_, value, dense, given) in enumerate(self._given):
            if is_dynamic(*dense.shape):
                arrangement = None if given.strides is None else Arrangement.of(given.shape, given.strides, dense.shape)
                fits = partial(_fits_arrangement, arrangement, number, given)
            else:
                fits = partial(_fits, dense, number, given, value in reads.strides, value in reads.offsets)
            guards.expect("the memory layout or the identity of an argument", fits)
