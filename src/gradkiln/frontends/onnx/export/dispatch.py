"""Joins a file's branches with If, and makes the file fail at the sizes for which it has none."""

import json
from collections.abc import Sequence
from typing import Any

from onnx import ModelProto

from gradkiln._dtypes import boolean, float32, int64, is_half
from gradkiln.frontends.onnx.export.branches import Attempt
from gradkiln.frontends.onnx.export.io_specs import ValueSpec
from gradkiln.frontends.onnx.export.ir import (
    AliasNode,
    OnnxNode,
    OnnxValue,
    Subgraph,
    converted,
    emit,
    literal,
    sort_nodes,
    widened,
)
from gradkiln.frontends.onnx.export.model_builder import Port
from gradkiln.frontends.onnx.export.regions import Condition, by_symbol, hull, merged
from gradkiln.frontends.onnx.export.size_arithmetic import SizeArithmetic, axis_size, combined
from gradkiln.sizes.dims import is_dynamic, same

_METADATA_KEY, _METADATA_VERSION = "gradkiln.sizes", 1


class Dispatch:
    """The whole graph of a file. With `allows_empty`, the branches are also right where a dynamic axis is 0."""

    def __init__(
        self, branches: Sequence[Attempt], inputs: Sequence[ValueSpec], outputs: Sequence[ValueSpec], allows_empty: bool
    ) -> None:
        self._branches, first = branches, branches[0]
        self._hull = hull([branch.region for branch in branches])
        self.inputs = []
        for spec, x in zip(inputs, first.lowered.inputs, strict=True):
            dims = [spec.axes.get(axis, size) for axis, size in enumerate(x.shape or ())]
            self.inputs.append(Port(spec.name, dims, OnnxValue(x.dtype)))
        # Each requirement is a vector of one bool, under the text that states it.
        self._requirements: dict[str, OnnxValue] = {}
        self._sizes = self._read_axes(list(first.axes))
        if not allows_empty:
            self._require_a_branch()
        values = self._single_branch() if len(branches) == 1 else self._selected(branches, self._checked())
        self.outputs = list(map(Port, (spec.name for spec in outputs), self._output_dims(outputs), values))

    def record(self, model: ModelProto) -> None:
        """State in the model's metadata which sizes it accepts, and where each branch is taken."""
        if self._requirements:
            branches = [_text(x.region.conditions_within(self._hull)) for x in self._branches]
            record = {"version": _METADATA_VERSION, "requires": list(self._requirements)}
            record |= {"branches": branches} if len(branches) > 1 else {}
            model.metadata_props.add(key=_METADATA_KEY, value=json.dumps(record))

    def _read_axes(self, axes: Sequence[str]) -> SizeArithmetic:
        """Read the size of each dynamic axis, and require it to be the same wherever its name occurs."""
        sizes: dict[str, OnnxValue] = {}
        for port in self.inputs:
            for position, axis in ((n, dim) for n, dim in enumerate(port.dims) if isinstance(dim, str)):
                size = axis_size(port.value, position)
                if sizes.setdefault(axis, size) is not size:
                    is_equal = emit("Equal", size, sizes[axis], dtype=boolean)
                    self._requirements[f"{port.name}.shape[{position}] == {axis}"] = is_equal
        return SizeArithmetic(by_symbol({axis: sizes[axis] for axis in axes}))

    def _require_a_branch(self) -> None:
        self._requirements |= {x.text: self._all_hold([x]) for x in self._hull.all_conditions()}
        options = [region.conditions_within(self._hull) for region in merged([x.region for x in self._branches])]
        if all(options):
            self._requirements[" or ".join(map(_text, options))] = combined("Or", map(self._all_hold, options))

    def _all_hold(self, conditions: Sequence[Condition]) -> OnnxValue:
        tests = [self._sizes.comparison(x.left, x.relation, x.right) for x in conditions]
        return combined("And", tests or [literal([True], boolean)])

    def _checked(self) -> OnnxValue:
        """Return the scalar 1, computed by nodes that fail unless the requirements hold.

        ONNX has no assertion, but every runtime refuses to reshape one element into two, and names the node.
        """
        if not self._requirements:
            return literal(1)
        ones = []
        for text, holds in self._requirements.items():
            shape = emit("Where", holds, literal([1]), literal([2]), dtype=int64)
            ones.append(OnnxNode("Reshape", [literal([1]), shape], name=f"requires {text}").result(int64))
        return emit("ReduceProd", emit("Concat", *ones, axis=0) if len(ones) > 1 else ones[0], keepdims=0)

    def _single_branch(self) -> list[OnnxValue]:
        """Multiply the inputs by the checks' result, so that the checks run first and no optimiser drops them."""
        lowered = self._branches[0].lowered
        given = [port.value for port in self.inputs]
        if not self._requirements:
            lowered.connect(given)
            return lowered.outputs
        one = self._checked()
        is_checked = [any(isinstance(dim, str) for dim in port.dims) for port in self.inputs]
        lowered.connect([_times(x, one) if checked else x for x, checked in zip(given, is_checked, strict=True)])
        dependent = {one.producer}
        for node in sort_nodes(lowered.outputs):
            if any(x.producer in dependent for x in node.dependencies):
                dependent.add(node)
        return [y if y.producer in dependent else _times(y, one) for y in lowered.outputs]

    def _selected(self, branches: Sequence[Attempt], one: OnnxValue, home: Subgraph | None = None) -> list[OnnxValue]:
        """Return the outputs of an If that takes the first branch, or else one of the others. It lies in `home`."""
        first, *others = branches
        then, otherwise = self._as_subgraph(first), self._as_subgraph(others[0]) if len(others) == 1 else Subgraph()
        if len(others) > 1:
            otherwise.outputs = self._selected(others, one, otherwise)
        holds = emit("And", self._all_hold(first.region.conditions_within(self._hull)), converted(one, boolean))
        node = OnnxNode("If", [AliasNode("", [holds], home=home).result(boolean)], branches=(then, otherwise))
        return [node.result(y.dtype) for y in first.lowered.outputs]

    def _as_subgraph(self, branch: Attempt) -> Subgraph:
        branch.lowered.connect([port.value for port in self.inputs], in_subgraph=True)
        return branch.lowered.subgraph

    def _output_dims(self, outputs: Sequence[ValueSpec]) -> list[list[Any]]:
        """Declare each axis as a number or an input's axis if it is that in all branches, and else by a new name."""
        declared, names = [], dict[tuple[Any, ...], str]()
        for number, spec in enumerate(outputs):
            shapes = [branch.lowered.outputs[number].shape or () for branch in self._branches]
            if len(set(map(len, shapes))) > 1:  # ONNX requires a rank even so, and gets that of the first branch
                declared.append([spec.axes.get(axis) for axis in range(len(shapes[0]))])
                continue
            dims: list[Any] = []
            for axis, sizes in enumerate(zip(*shapes, strict=True)):
                if not is_dynamic(*sizes) and len(set(sizes)) == 1:
                    dims.append(sizes[0])
                else:
                    name = spec.axes.get(axis) or self._input_axis(sizes)
                    dims.append(name or names.setdefault(sizes, f"{spec.name}_axis_{axis}"))
            declared.append(dims)
        return declared

    def _input_axis(self, sizes: Sequence[int]) -> str | None:
        """Return the dynamic axis that has the given size in each branch, if there is one."""
        pairs = list(zip(self._branches, sizes, strict=True))
        return next((axis for axis in self._hull.bounds if all(same(x.axes[axis], size) for x, size in pairs)), None)


def _text(conditions: Sequence[Condition]) -> str:
    return " and ".join(condition.text for condition in conditions)


def _times(x: OnnxValue, one: OnnxValue) -> OnnxValue:
    """Return `x * one`, computed in a type for which runtimes have a kernel."""
    wide = converted(x, float32) if is_half(x.dtype) else widened(x)
    wide = converted(wide, int64) if wide.dtype.kind == "u" else wide
    return converted(emit("Mul", wide, converted(one, wide.dtype)), x.dtype)
