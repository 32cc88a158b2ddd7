"""Packed sequences whose lengths are not known until the step runs.

The shapes of such a sequence's `data` and `batch_sizes` depend on the batch, so no traced tensor can stand for them.
The objects here keep the padded batch and its lengths instead. They answer what the recurrent layers and
`pad_packed_sequence` ask of them, and raise for anything else.
"""

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from gradkiln._errors import ShapeError
from gradkiln.frontends.torch.concrete import DataDependenceError, concrete
from gradkiln.frontends.torch.gradients import Tracing
from gradkiln.frontends.torch.layouts import items_of, map_nested
from gradkiln.frontends.torch.rules.recurrent import BAD_LENGTHS, KINDS, run_layers
from gradkiln.frontends.torch.symints.nodes import from_symbolic
from gradkiln.frontends.torch.symints.numbers import for_user
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.nn import functional as F
from gradkiln.sizes.dims import as_dim
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import require, where
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import CPU, torch_dtype

_NO_SHAPE = (
    "the shapes in a packed sequence depend on its lengths, which are not known until the step runs.\n"
    "Pass it only to recurrent layers and to pad_packed_sequence, and do everything else on the padded batch."
)
_RECURRENT = {getattr(torch, name): kind for name, kind in KINDS.items()}
# The layers check their initial state against `int(batch_sizes[0])`, which would pin the batch. So that check gets the
# traced call's plain numbers on both sides, and `_Data` repeats it on the run-time sizes.
_EXPECTED_SIZES = (torch.nn.RNNBase.get_expected_hidden_size.__code__, torch.nn.LSTM.get_expected_cell_size.__code__)
_STATE_CHECK = torch.nn.RNNBase.check_hidden_size.__code__


def size_of(tracer: Tracing, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Stand in for `Tensor.size`."""
    size, caller = torch.Tensor.size(tensor, *args, **kwargs), sys._getframe(2)
    outer = caller.f_back if caller.f_code is _STATE_CHECK else None
    if outer is not None and type(outer.f_locals.get("batch_sizes")) is _BatchSizes and len(size) > 1:
        return torch.Size([size[0], traced_value(from_symbolic(size[1])), *size[2:]])
    return size


def _refuse(*arguments: Any) -> NoReturn:
    raise DataDependenceError(_NO_SHAPE)


class _Unshaped:
    """A part of a packed sequence. `padded` is (steps, batch, ...)."""

    def __init__(self, tracer: Tracing, padded: Tensor, lengths: Tensor, device: torch.device = CPU) -> None:
        self._tracer, self._padded, self._lengths, self.device = tracer, padded, lengths, device

    @classmethod
    def __torch_function__(cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if [type(x) for x in args[:2]] == [_Data, _BatchSizes] and args[0]._lengths is args[1]._lengths:
            if function is torch._pad_packed_sequence:
                return args[0]._pad(*args[2:])
            if function in _RECURRENT:
                return args[0]._through_layers(_RECURRENT[function], *args[2:])
        _refuse()

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        _refuse()

    # `__reduce_ex__` is called on what a compiled function returns.
    __reduce_ex__ = __len__ = __iter__ = __getitem__ = __neg__ = __matmul__ = __pow__ = __truediv__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __eq__ = __ne__ = _refuse
    __hash__ = object.__hash__


class _Data(_Unshaped):
    @property
    def dtype(self) -> torch.dtype:
        return torch_dtype(self._padded.dtype)

    def dim(self) -> int:
        return self._padded.ndim - 1

    def size(self, dim: int = 0) -> int:
        return for_user(self._padded.shape[1:][dim]) if dim % self.dim() else _refuse()

    def _through_layers(self, kind: str, *operands: Any) -> tuple[Any, ...]:
        tracer = self._tracer
        with tracer.suspended():
            ours = map_nested(lambda x: tracer.value_of(x).tensor if isinstance(x, torch.Tensor) else x, operands)
            if any(part.shape[1] != len(self._lengths) for part in items_of(Tensor, ours[0])):
                raise ShapeError(f"the initial state must have a row for each of the {len(self._lengths)} sequences.")
            y, *finals = run_layers(kind, self._padded, self._lengths, *ours)
            return _Data(tracer, y, self._lengths, self.device), *(_traced(x, self.device) for x in finals)

    def _pad(self, batch_first: bool, value: float, total_length: Any) -> tuple[torch.Tensor, torch.Tensor]:
        steps = total_length.assumed() if type(total_length) is _Longest else as_dim(from_symbolic(total_length))
        x = self._padded
        with self._tracer.suspended():
            x = x if steps == len(x) else F.pad(x, [0, 0] * (x.ndim - 1) + [0, steps - len(x)])
            y = where(_present(x, self._lengths), x, x.new_full((), value))
            padded, lengths = _traced(y, self.device), _traced(self._lengths, CPU)
        return padded.transpose(0, 1) if batch_first else padded, lengths


class _BatchSizes(_Unshaped):
    def __getitem__(self, step: Any) -> Any:
        if type(step) is not int or step:
            _refuse()
        rows = len(self._lengths)  # No sequence is empty.
        return traced_value(rows) if sys._getframe(1).f_code in _EXPECTED_SIZES else for_user(rows)

    def size(self, dim: int = -1) -> Any:
        return _Longest(self._tracer, self._padded, self._lengths) if dim == 0 else _refuse()


class _Longest(_Unshaped):
    """The greatest length. What Python learns about it is checked when the step runs."""

    def __index__(self) -> int:
        return int(self.assumed())

    def assumed(self) -> int:
        message = (
            "the result of pad_packed_sequence was compiled with the {} steps of the padded input, "
            "but no sequence in this batch is that long.\nPass total_length, or pad each batch only to its longest."
        )
        with self._tracer.suspended():
            require(self._lengths[0] == len(self._padded), message, len(self._padded))
        return len(self._padded)

    def __gt__(self, total_length: int) -> bool:  # type: ignore[override]
        with self._tracer.suspended():
            steps = from_symbolic(total_length)
            require(self._lengths <= steps, "a packed sequence is longer than total_length, {}.", steps)
        return False


def _present(padded: Tensor, lengths: Tensor) -> Tensor:
    return (arange(len(padded)).unsqueeze(1) < lengths).view(*padded.shape[:2], *[1] * (padded.ndim - 2))


def _traced(tensor: Tensor, device: torch.device) -> TracedTensor:
    return TracedTensor(TracedValue.dense(tensor.clone(), device))


def pack(tracer: Tracing, input: torch.Tensor, lengths: torch.Tensor, batch_first: bool) -> Any:
    """Stand in for `torch._pack_padded_sequence`."""
    with tracer.suspended():
        x, counts = tracer.value_of(input).tensor, tracer.value_of(lengths).tensor.clone()
        try:
            concrete(counts)
        except DataDependenceError:
            x = x.transpose(0, 1) if batch_first else x
            if counts.shape != x.shape[1:2] or not x.numel():
                message = f"packing needs elements and a length for each of {x.shape[1]} sequences, not {counts.shape}."
                raise ShapeError(message) from None
            is_valid = (counts[0] <= len(x)) & (counts >= F.pad(counts, [0, 1], value=1)[1:]).all()
            require(is_valid, BAD_LENGTHS, len(x))
            x = where(_present(x, counts), x, x.new_zeros(()))  # Packing never reads the padding, which may be NaN.
            return _Data(tracer, x, counts, input.device), _BatchSizes(tracer, x, counts)
    return torch._pack_padded_sequence(input, lengths, batch_first)
