"""Finds the arguments that hold the batch, and cuts them into shards."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from gradkiln._dtypes import Array, Shape
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln.jit import pytree
from gradkiln.jit.signatures import user_attributes, with_array_lengths
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.host import as_array, is_array
from gradkiln.tensors.tensor import Tensor

Arguments: TypeAlias = tuple[tuple[Any, ...], dict[str, Any]]
SplitLike: TypeAlias = int | Mapping[Any, int | None]


def _is_integer(value: object) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


class SplitAxes:
    """The parsed option `split`. The first `skipped` parameters of `function`, such as the model, are not counted."""

    def __init__(self, given: SplitLike, function: Callable[..., Any], skipped: int = 0) -> None:
        self._axes: dict[int | str, int | None] = {}
        self._default, self._names = 0, []
        if _is_integer(given):
            self._default = int(given)  # type: ignore[arg-type]
            return
        if not isinstance(given, Mapping):
            raise DTypeError(f"split must be an axis, or a dict from arguments to axes or None, but is {given!r}.")
        try:
            parameters = inspect.signature(getattr(function, "forward", function)).parameters.values()
        except (TypeError, ValueError):
            parameters = inspect.signature(lambda *args, **kwargs: None).parameters.values()
        kinds = {p.kind for p in parameters}
        self._names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD][skipped:]
        known = self._names + [p.name for p in parameters if p.kind == p.KEYWORD_ONLY]
        for key, axis in given.items():
            if not (axis is None or _is_integer(axis)):
                raise DTypeError(f"split must give an axis or None for {key!r}, but gives {axis!r}.")
            if isinstance(key, str):
                exists = key in known or inspect.Parameter.VAR_KEYWORD in kinds
            else:
                takes_any_number = inspect.Parameter.VAR_POSITIONAL in kinds
                exists = _is_integer(key) and key >= 0 and (key < len(self._names) or takes_any_number)
            if not exists:
                raise ArgumentError(f"split names the argument {key!r}, but the arguments are ({', '.join(known)}).")
            if self._name(key) in self._axes:
                raise ArgumentError(f"split names the argument {self._name(key)!r} twice.")
            self._axes[self._name(key)] = axis

    def _name(self, key: int | str) -> int | str:
        return key if isinstance(key, str) or key >= len(self._names) else self._names[key]

    def axis(self, key: int | str) -> int | None:
        return self._axes.get(self._name(key), self._default)


def _can_split(leaf: Any) -> bool:
    if isinstance(leaf, Tensor):
        storage = leaf._root._storage
        return storage is None or storage.role not in ("parameter", "buffer")
    return is_array(leaf)


class Batch:
    """A call's arguments. `axes` gives the batch axis of each of their leaves, or None for a leaf that is not split."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], split: SplitAxes) -> None:
        kwargs = with_array_lengths(kwargs)
        self._structure, self._leaves = pytree.flatten((args, kwargs))
        self._arrays: dict[int, Array] = {}
        axes: list[int | None] = []
        sizes: dict[int, str] = {}
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for key, argument in named:
            for leaf in pytree.flatten(argument)[1]:
                axis = split.axis(key)
                array = None if axis is None or not _can_split(leaf) else as_array(leaf)
                if axis is None or array is None or not array.ndim:
                    axes.append(None)
                    continue
                if not -array.ndim <= axis < array.ndim:
                    raise ShapeError(
                        f"argument {key!r} cannot be split on axis {axis}, as its shape is {array.shape}.\n"
                        f"Name its axis in split={{{key!r}: ...}}."
                    )
                self._arrays[len(axes)] = array
                axes.append(axis % array.ndim)
                sizes.setdefault(array.shape[axis], f"argument {key!r} of shape {array.shape} on axis {axis}")
        if len(sizes) > 1:
            raise ShapeError(
                f"the batch has no single size: it would split {' and '.join(list(sizes.values())[:2])}.\n"
                "Pass split={argument: axis} for another axis, or split={argument: None} to give each device all of it."
            )
        self.axes, self.rows = tuple(axes), next(iter(sizes), 0)
        self._arguments: dict[int, Arguments] = {0: (args, kwargs)}

    def arguments_of(self, rows: int) -> Arguments:
        """Return the arguments with this many rows, or as they were given for 0. Other ranks' rows read as zeros."""
        if rows not in self._arguments:
            leaves = list(self._leaves)
            for number, array in self._arrays.items():
                if rows != self.rows:
                    array = np.broadcast_to(np.zeros((), array.dtype), self._shape_with(number, rows))
                # A tensor keeps its float type and attributes, unlike an array.
                if isinstance(self._leaves[number], Tensor):
                    leaves[number] = Tensor._from_storage(Storage.wrap(array))
                    vars(leaves[number]).update(user_attributes(self._leaves[number]))
                else:
                    leaves[number] = array
            self._arguments[rows] = pytree.unflatten(self._structure, iter(leaves))
        return self._arguments[rows]

    def rows_of(self, number: int, start: int, rows: int) -> Array:
        """Return a shard of the leaf with this number. If the batch is empty, the shard is filled with zeros."""
        array, axis = self._arrays[number], self.axes[number] or 0
        if not self.rows:
            return np.zeros(self._shape_with(number, rows), array.dtype)
        return array[(slice(None),) * axis + (slice(start, start + rows),)]

    def _shape_with(self, number: int, rows: int) -> Shape:
        return tuple(rows if axis == self.axes[number] else n for axis, n in enumerate(self._arrays[number].shape))
