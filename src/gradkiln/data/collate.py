"""Collates samples into a batch, which has the structure of one sample with an array in place of each value."""

import dataclasses
from collections import OrderedDict, namedtuple
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from gradkiln._dtypes import Array, int64
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln._text import listed
from gradkiln.tensors.host import as_array

WEIGHTS_NAME = "sample_weights"
_RAGGED_ADVICE = (
    "\nFor sequences, pass pad_to_multiple=1, and a pad_value for each part to pad if it is not the first. "
    "For images, resize them in a transform."
)


class SampleParts(NamedTuple):
    """Samples split into their parts. `kind` is their type, and each of `values` holds one part of every sample."""

    kind: type
    keys: Sequence[Any]
    values: list[Any]


def fields(sample: Any) -> Mapping[Any, Any] | None:
    """Return the parts of a mapping, dataclass, tuple or list, by name or position, and None for anything else."""
    if isinstance(sample, Mapping):
        return sample
    if isinstance(sample, tuple | list):
        return dict(zip(getattr(sample, "_fields", range(len(sample))), sample, strict=True))
    if dataclasses.is_dataclass(sample):
        return {field.name: getattr(sample, field.name) for field in dataclasses.fields(sample)}
    return None


def is_one_array(value: Any) -> bool:
    """Return whether a plain list or tuple holds numbers in the shape of an array, not parts of different kinds."""
    try:
        return not hasattr(value, "_fields") and as_array(value) is not None
    except DTypeError:
        return False


def columns_of(samples: Sequence[Any], rows: Array, path: str = "") -> SampleParts:
    """Split samples into parts. For errors, `rows` has their numbers and `path` their index in a nested sample."""
    if all(type(sample) is tuple and len(sample) == len(samples[0]) for sample in samples):  # Fast path for tuples.
        return SampleParts(tuple, range(len(samples[0])), list(zip(*samples, strict=True)))
    found = [fields(sample) or {} for sample in samples]
    for own, row in zip(found, rows, strict=True):
        if own.keys() != found[0].keys():
            if isinstance(samples[0], tuple | list):
                problem = f"the same number of parts: sample {rows[0]}{path} has {len(found[0])}"
                raise ShapeError(f"the samples do not all have {problem}, but sample {row} has {len(own)}.")
            first, other = (listed(map(repr, keys)) or "none" for keys in (found[0], own))
            raise ShapeError(f"sample {rows[0]}{path} has the keys {first}, but sample {row} has {other}.")
    return SampleParts(type(samples[0]), list(found[0]), [[own[key] for own in found] for key in found[0]])


def collate(columns: SampleParts, rows: Array, multiple: int | None, pad_value: Any, weights: Array | None) -> Any:
    """Return the batch: its parts, then the lengths of those that are padded to a `multiple`, then any `weights`."""
    parts = _joined(columns, rows, multiple or 1, pad_value if multiple else None, "")
    if weights is not None:
        _add(parts, WEIGHTS_NAME, weights)
    return _built(columns.kind, parts)


def without_rows(batch: Any) -> Any:
    if isinstance(batch, np.ndarray | list):  # A list holds the samples' strings.
        return batch[:0]
    return _built(type(batch), {key: without_rows(part) for key, part in (fields(batch) or {}).items()})


def _joined(columns: SampleParts, rows: Array, multiple: int, pad_value: Any, path: str) -> dict[Any, Any]:
    parts, lengths = dict[Any, Any](), {}
    is_positional = issubclass(columns.kind, tuple | list)
    for key, column, fill in zip(columns.keys, columns.values, _fills(columns, pad_value), strict=True):
        place = f"{path}[{key!r}]" if path or key != 0 else ""
        if _has_parts(column[0], tuples_are_arrays=(is_positional and not path) or np.isscalar(fill)):
            inner = columns_of(column, rows, place)
            parts[key] = _built(inner.kind, _joined(inner, rows, multiple, fill, place or "[0]"))
        elif fill is None:
            parts[key] = _stacked(column, rows, place)
        else:
            parts[key], lengths[f"{key}_lengths"] = _padded(column, rows, multiple, fill, key, place)
    for name, values in lengths.items():
        _add(parts, name, values)
    return parts


def _has_parts(value: Any, tuples_are_arrays: bool) -> bool:
    if isinstance(value, list) or (tuples_are_arrays and isinstance(value, tuple)):
        return not is_one_array(value)
    return fields(value) is not None


def _add(parts: dict[Any, Any], name: str, values: Array) -> None:
    if name in parts:
        raise ArgumentError(f"the Loader adds {name!r} to a batch, but the samples already have a part of that name.")
    parts[name] = values


def _built(kind: type, parts: dict[Any, Any]) -> Any:
    """Build a container that a compiled function accepts: a dict for a mapping, or a named tuple for a dataclass."""
    if issubclass(kind, Mapping):
        return OrderedDict(parts) if kind is OrderedDict else parts
    if getattr(kind, "_fields", None) == tuple(parts):
        return kind(*parts.values())
    if hasattr(kind, "_fields") or dataclasses.is_dataclass(kind):
        return _named_tuple(kind.__name__, tuple(parts))(*parts.values())
    return tuple(parts.values())


@cache
def _named_tuple(name: str, field_names: tuple[str, ...]) -> Any:
    """Return one type for all batches, since a compiled function is traced again for each new type."""
    return namedtuple(name, field_names, rename=True)


def _fills(columns: SampleParts, pad_value: Any) -> list[Any]:
    """Return the value to pad each part with, or None for a part that is not padded."""
    keys = list(columns.keys)
    if pad_value is None:
        return [None] * len(keys)
    if isinstance(pad_value, Mapping):
        if unknown := [key for key in pad_value if key not in keys]:
            raise ArgumentError(f"pad_value names {unknown[0]!r}, but a sample has {listed(map(repr, keys))}.")
        return [pad_value.get(key) for key in keys]
    if isinstance(pad_value, Sequence):
        if len(pad_value) != len(keys):
            raise ArgumentError(f"pad_value has {len(pad_value)} values, but a sample has {len(keys)} parts.")
        return list(pad_value)
    # One value pads the first part of a tuple. Named parts come in any order, so there it pads the first sequence.
    is_sequence = [issubclass(columns.kind, tuple | list) or _holds_sequence(column[0]) for column in columns.values]
    first = is_sequence.index(True) if any(is_sequence) else 0
    return [pad_value if number == first else None for number in range(len(keys))]


def _holds_sequence(value: Any) -> bool:
    if _has_parts(value, tuples_are_arrays=True):
        return any(map(_holds_sequence, (fields(value) or {}).values()))
    return np.ndim(value) > 0


def _arrays(column: Any, rows: Array, place: str) -> list[Array]:
    arrays = []
    for value, row in zip(column, rows.tolist(), strict=True):
        try:
            arrays.append(as_array(value))
        except DTypeError as error:
            problem = "it is None." if value is None else error.args[0]
            raise DTypeError(f"sample {row}{place} cannot be put into a batch: {problem}") from None
    return arrays


def _stacked(column: Any, rows: Array, place: str) -> Array | list[str | bytes]:
    if isinstance(column, np.ndarray) and column.dtype != object:
        return np.asarray(column)
    if isinstance(column[0], str | bytes) and all(isinstance(value, str | bytes) for value in column):
        return list(column)
    arrays = _arrays(column, rows, place)
    _require_alike(arrays, rows, 0, place, _RAGGED_ADVICE)
    return np.stack(arrays)


def _require_alike(arrays: Sequence[Array], rows: Array, first_axis: int, place: str, advice: str = "") -> None:
    for number, array in enumerate(arrays):
        if array.shape[first_axis:] != arrays[0].shape[first_axis:]:
            first, other = f"sample {rows[0]}{place}", f"sample {rows[number]}{place}"
            raise ShapeError(f"{first} has shape {arrays[0].shape}, but {other} has {array.shape}.{advice}")


def _padded(column: Any, rows: Array, multiple: int, fill: Any, key: Any, place: str) -> tuple[Array, Array]:
    """Return the padded sequences and their lengths."""
    if fields(fill) is not None:
        raise ArgumentError(f"part {key!r} of a sample is one array, so its pad_value must be a number, not {fill}.")
    arrays = _arrays(column, rows, place)
    if any(array.ndim == 0 for array in arrays):
        raise ShapeError(f"part {key!r} of a sample is a single number, which cannot be padded.")
    # An empty list says nothing about the type or shape of its elements.
    full = [(array, row) for array, row in zip(arrays, rows, strict=True) if len(array)] or [(arrays[0], rows[0])]
    nonempty, numbers = zip(*full, strict=True)
    _require_alike(nonempty, np.array(numbers), 1, place)
    dtype = np.result_type(*{array.dtype for array in nonempty})
    if dtype.kind != "f" and np.array(fill).astype(dtype) != fill:
        raise ArgumentError(f"part {key!r} holds {dtype}, so it cannot be padded with {fill}.")
    lengths = np.array(list(map(len, arrays)), int64)
    longest = max(-(-int(lengths.max()) // multiple), 1) * multiple
    batch = np.full((len(arrays), longest, *nonempty[0].shape[1:]), fill, dtype)
    for slot, array in zip(batch, arrays, strict=True):
        slot[: len(array)] = array if len(array) else fill
    return batch, lengths
