"""Joining samples into the arrays of a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.tensors.host import as_array


def collate(parts: Sequence[Any], rows: Array) -> list[Array]:
    """Each part is an array or a list over the samples, whose numbers are `rows`."""
    return [_stacked(part, rows) for part in parts]


def _stacked(part: Any, rows: Array) -> Array:
    if isinstance(part, np.ndarray) and part.dtype != object:
        return np.asarray(part)
    arrays = list(map(as_array, part))
    _require_alike(arrays, rows, 0, "\nFor sequences, pass pad_to_multiple. For images, resize them in a transform.")
    return np.stack(arrays)


def _require_alike(arrays: Sequence[Array], rows: Array, first_axis: int, advice: str = "") -> None:
    for array, row in zip(arrays, rows, strict=True):
        if array.shape[first_axis:] != arrays[0].shape[first_axis:]:
            raise ShapeError(f"sample {rows[0]} has shape {arrays[0].shape}, but sample {row} {array.shape}.{advice}")


def padded(parts: Sequence[Any], rows: Array, multiple: int, values: float | Sequence[float | None]) -> list[Array]:
    """The parts, and then the lengths of those that have a value to be padded with."""
    fills = list(values) if isinstance(values, Sequence) else [values, *[None] * (len(parts) - 1)]
    if len(fills) != len(parts):
        raise ArgumentError(f"pad_value has {len(fills)} values, but a sample has {len(parts)} parts.")
    batch, lengths = [], []
    for number, (part, fill) in enumerate(zip(parts, fills, strict=True)):
        if fill is None:
            batch.append(_stacked(part, rows))
            continue
        arrays = list(map(as_array, part))
        if any(array.ndim == 0 for array in arrays):
            raise ShapeError(f"part {number} of a sample is a single number, which cannot be padded.")
        # An empty list says nothing of its elements.
        full = [(array, row) for array, row in zip(arrays, rows, strict=True) if len(array)] or [(arrays[0], rows[0])]
        models, numbers = zip(*full, strict=True)
        _require_alike(models, np.array(numbers), 1)
        dtype = np.result_type(*{array.dtype for array in models})
        if dtype.kind != "f" and np.array(fill).astype(dtype) != fill:
            raise ArgumentError(f"part {number} holds {dtype}, so it cannot be padded with {fill}.")
        lengths.append(np.array(list(map(len, arrays)), int64))
        longest = max(-(-int(lengths[-1].max()) // multiple), 1) * multiple
        batch.append(np.full((len(arrays), longest, *models[0].shape[1:]), fill, dtype))
        for home, array in zip(batch[-1], arrays, strict=True):
            home[: len(array)] = array if len(array) else fill
    return batch + lengths
