"""The names of a file's inputs and outputs, and which of their axes are dynamic."""

import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnx

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, DTypeError, RangeError, ShapeError

DynamicAxes: TypeAlias = Mapping[str, Mapping[int, str] | Sequence[int]]
# The name of each dynamic axis of a tensor, or None where a name should be generated.
Axes: TypeAlias = dict[int, str | None]

FIXED_SIZES_HINT = "To export with the examples' sizes fixed, pass dynamic_axes={}. Or list only the axes that vary."


@dataclass
class ValueSpec:
    """The name and the dynamic axes of a graph input or output."""

    name: str
    axes: Axes

    @staticmethod
    def declared(info: onnx.ValueInfoProto) -> "ValueSpec":
        dims = enumerate(info.type.tensor_type.shape.dim)
        return ValueSpec(info.name, {axis: dim.dim_param or None for axis, dim in dims if dim.dim_value <= 0})


def with_default_names(kind: str, specs: Sequence[ValueSpec], taken: Sequence[ValueSpec] = ()) -> list[ValueSpec]:
    """Replace each empty or taken name by `kind` if there is only one spec, and otherwise by `kind` and a number."""
    used, named = {"", *(spec.name for spec in taken)}, []
    for number, spec in enumerate(specs):
        name = spec.name if spec.name not in used else kind if len(specs) == 1 else f"{kind}_{number}"
        while name in used:
            name += "_"
        used.add(name)
        named.append(ValueSpec(name, spec.axes))
    return named


def renamed(kind: str, specs: Sequence[ValueSpec], names: Sequence[str] | None) -> list[ValueSpec]:
    if names is None:
        return list(specs)
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) and name for name in names):
        raise DTypeError(f"{kind}_names must be a list of names, but is {names!r}.")
    if len(names) != len(specs):
        raise ArgumentError(f"{kind}_names has {len(names)} names, but the model has {len(specs)} {kind}s.")
    return [ValueSpec(name, spec.axes) for name, spec in zip(names, specs, strict=True)]


def apply_dynamic_axes(specs: Sequence[ValueSpec], ranks: Sequence[int], dynamic_axes: DynamicAxes | None) -> None:
    """Check that the names are unique and, if `dynamic_axes` is given, replace every spec's axes by it."""
    names = [spec.name for spec in specs]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise ArgumentError(f"each input and output needs a name of its own, but {repeated[0]!r} is used twice.")
    if dynamic_axes is None:
        return
    if not isinstance(dynamic_axes, Mapping):
        raise DTypeError(f'dynamic_axes must be a dict such as {{"{names[0]}": {{0: "batch"}}}}, not {dynamic_axes!r}.')
    if unknown := [name for name in dynamic_axes if name not in names]:
        raise ArgumentError(f"dynamic_axes names {unknown[0]!r}, but the inputs and outputs are {', '.join(names)}.")
    for spec, rank in zip(specs, ranks, strict=True):
        spec.axes = _axes(spec.name, rank, dynamic_axes.get(spec.name, ()))


def _axes(name: str, rank: int, given: Any) -> Axes:
    try:
        labels = given if isinstance(given, Mapping) else dict.fromkeys(given)
        axes = {operator.index(axis): label for axis, label in labels.items()}
        if not all(label is None or (isinstance(label, str) and label) for label in axes.values()):
            raise TypeError
    except TypeError:
        expected = "a list of axes or a dict from axes to names"
        raise DTypeError(f"dynamic_axes[{name!r}] must be {expected}, but is {given!r}.") from None
    if wrong := [axis for axis in axes if not -rank <= axis < rank]:
        raise RangeError(f"dynamic_axes names axis {wrong[0]} of {name!r}, which has {rank} axes.")
    return {axis % rank: label for axis, label in axes.items()}


def named_sizes(inputs: Sequence[ValueSpec], shapes: Sequence[Shape]) -> dict[str, int]:
    """Return the example size of each dynamic axis. Unnamed axes of equal position and size get one shared name."""
    sizes: dict[str, int] = {}
    labels: dict[tuple[int, int], str] = {}
    places = [(spec, axis, shape[axis]) for spec, shape in zip(inputs, shapes, strict=True) for axis in spec.axes]
    for spec, axis, size in sorted(places, key=lambda place: place[0].axes[place[1]] is None):
        fresh = "batch" if axis == 0 and "batch" not in sizes else f"{spec.name}_axis_{axis}"
        label = spec.axes[axis] or labels.get((axis, size), fresh)
        spec.axes[axis] = labels[axis, size] = label
        if sizes.setdefault(label, size) != size:
            raise ShapeError(f"the axis {label!r} has size {sizes[label]} in one place, but {size} in {spec.name!r}.")
    return sizes


def shapes_at(inputs: Sequence[ValueSpec], shapes: Sequence[Shape], sizes: Mapping[str, int]) -> list[Shape]:
    return [
        tuple(sizes.get(spec.axes.get(axis) or "", size) for axis, size in enumerate(shape))
        for spec, shape in zip(inputs, shapes, strict=True)
    ]
