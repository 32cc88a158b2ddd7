"""Padding of sequences, as in `torch.nn.utils.rnn`. There are no packed sequences: layers take `lengths=`."""

from collections.abc import Iterable
from functools import reduce
from typing import NoReturn

from gradkiln._errors import ArgumentError, ShapeError, UsageError
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.padding import surrounded
from gradkiln.sizes.dims import larger
from gradkiln.tensors.functions import stack
from gradkiln.tensors.tensor import Tensor, TensorLike, apply, as_tensor

__all__ = ["pad_sequence"]

_PACKING_NAMES = ("PackedSequence", "pack_padded_sequence", "pack_sequence", "pad_packed_sequence", "unpack_sequence")
_USE_LENGTHS = (
    "Pass the padded batch and its lengths: `output, state = layer(padded, lengths=lengths)`. "
    "The batch need not be sorted, and the output is padded with zeros."
)


def pad_sequence(
    sequences: Iterable[TensorLike], batch_first: bool = False, padding_value: float = 0.0, padding_side: str = "right"
) -> Tensor:
    """Pad sequences of shape (length, ...) and stack them as (longest, batch, ...), or as (batch, longest, ...).

    A recurrent layer's `lengths=` expects the padding on the right.
    """
    if padding_side not in ("left", "right"):
        raise ArgumentError(f'padding_side must be "left" or "right", but is {padding_side!r}.')
    tensors = list(map(as_tensor, sequences))
    if not tensors:
        raise ArgumentError("pad_sequence needs at least one sequence.")
    if any(not x.ndim or x.shape[1:] != tensors[0].shape[1:] for x in tensors):
        raise ShapeError(f"sequences may differ only along axis 0, but the shapes are {[x.shape for x in tensors]}.")
    longest = reduce(larger, (x.shape[0] for x in tensors))

    def padded(x: Node, value: ew.Operand) -> Node:
        starts = [longest - x.shape[0] if padding_side == "left" else 0] + [0] * (len(x.shape) - 1)
        return surrounded(x, (longest, *x.shape[1:]), starts, ew.converted(value, x.dtype))

    return stack([apply(padded, x, padding_value, widen=False) for x in tensors], 0 if batch_first else 1)


def refuse_packed(input: object) -> None:
    if any(kind.__name__ == "PackedSequence" for kind in type(input).__mro__):
        raise UsageError(f"recurrent layers take lengths= instead of a PackedSequence.\n{_USE_LENGTHS}")


def __getattr__(name: str) -> NoReturn:
    if name in _PACKING_NAMES:
        # This is not an AttributeError, because `from ... import` would replace that message with its own.
        raise UsageError(f"there is no {name}, since recurrent layers take lengths= instead.\n{_USE_LENGTHS}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
