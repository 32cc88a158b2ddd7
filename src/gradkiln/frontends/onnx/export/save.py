"""Implements `gk.onnx.save`."""

import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeAlias

from onnx import ModelProto

from gradkiln._errors import DTypeError, UsageError, user_frame
from gradkiln.frontends.onnx.export import io_specs, splice
from gradkiln.frontends.onnx.export.branches import BranchSearch
from gradkiln.frontends.onnx.export.dispatch import Dispatch
from gradkiln.frontends.onnx.export.dynamic_batch import original_model
from gradkiln.frontends.onnx.export.io_specs import FIXED_SIZES_HINT, DynamicAxes, ValueSpec
from gradkiln.frontends.onnx.export.model_builder import ModelBuilder
from gradkiln.frontends.onnx.export.tracing import Traced, Tracer
from gradkiln.frontends.onnx.onnx_module import OnnxModule
from gradkiln.frontends.onnx.parameters.selection import record_parameters
from gradkiln.frontends.onnx.proto.graphs import rename, rename_value_infos
from gradkiln.frontends.onnx.proto.writer import write_model
from gradkiln.graph.node import ancestors
from gradkiln.nn.modes import preserving_modes
from gradkiln.nn.module import Module
from gradkiln.tensors.context import refuse_inside_trace

# The `input_names` and `output_names` that the user gave, if any.
Names: TypeAlias = tuple[Sequence[str] | None, Sequence[str] | None]


def save(
    model: Module,
    path: str | os.PathLike[str],
    *examples: Any,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: DynamicAxes | None = None,
) -> None:
    """Write what `model(*examples)` computes in evaluation mode as an ONNX file.

    Axis 0 of every input is dynamic, and the inputs of a loaded ONNX model keep their names and dynamic axes.
    `dynamic_axes` replaces that, as in PyTorch: `{"tokens": {0: "batch", 1: "length"}}`, or `{}` for fixed sizes.
    A model straight from `gk.onnx.load` needs no examples. The file fails at any size at which it would be wrong.
    """
    refuse_inside_trace("gk.onnx.save")
    if not isinstance(model, Module):
        raise DTypeError(f"save takes a gradkiln.nn.Module, but got a {type(model).__module__}.{type(model).__name__}.")
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"save takes the model, a path and then examples, but the path is a {type(path).__name__}.")
    with preserving_modes(model.modules()):
        model.eval()
        if isinstance(model, OnnxModule) and type(model).forward is OnnxModule.forward and dynamic_axes is None:
            proto = _from_original_nodes(model, examples, (input_names, output_names))
        else:
            proto = _from_traces(model, examples, (input_names, output_names), dynamic_axes)
    write_model(proto, Path(path))


def _from_original_nodes(network: OnnxModule, examples: Sequence[Any], names: Names) -> ModelProto:
    if examples:  # the examples are not needed, but they must fit the model
        tracer = Tracer(network, examples)
        tracer.trace(tracer.shapes)
    proto, _ = original_model(network)
    inputs = [ValueSpec.declared(x) for x in splice.runtime_inputs(proto.graph)]
    outputs = [ValueSpec.declared(x) for x in proto.graph.output]
    specs = io_specs.renamed("input", inputs, names[0]) + io_specs.renamed("output", outputs, names[1])
    if changes := {old.name: new.name for old, new in zip(inputs + outputs, specs, strict=True) if old != new}:
        io_specs.apply_dynamic_axes(specs, [], None)  # this only checks that the names are unique
        # Other tensors that already have one of the new names are renamed too.
        changes = {name: f"{name}/inner" for name in changes.values()} | changes
        rename(proto.graph.node, lambda name: changes.get(name, name))
        rename_value_infos(proto.graph, lambda name: changes.get(name, name))
    return proto


def _default_specs(model: Module, example: Traced) -> tuple[list[ValueSpec], list[ValueSpec]]:
    declared = splice.declarations(ancestors(example.outputs))

    def own(attribute: str, count: int) -> Sequence[str]:
        """Return the model's own input or output names, which a model from MXNet has."""
        names = getattr(model, attribute, ())
        return names if isinstance(names, tuple) and len(names) == count else [""] * count

    inputs = []
    for node, name in zip(example.inputs, own("input_names", len(example.inputs)), strict=True):
        spec = ValueSpec(name, {0: None} if node.shape else {})
        if node in declared:
            has_same_rank = len(declared[node].type.tensor_type.shape.dim) == len(node.shape)
            spec = ValueSpec.declared(declared[node]) if has_same_rank else ValueSpec(declared[node].name, spec.axes)
        inputs.append(spec)
    labelled = zip(example.outputs, example.labels, own("output_names", len(example.outputs)), strict=True)
    outputs = [ValueSpec(label or (declared[y].name if y in declared else name), {}) for y, label, name in labelled]
    inputs = io_specs.with_default_names("input", inputs)
    return inputs, io_specs.with_default_names("output", outputs, inputs)


def _from_traces(model: Module, examples: Sequence[Any], names: Names, dynamic_axes: DynamicAxes | None) -> ModelProto:
    tracer = Tracer(model, examples)
    example = tracer.trace(tracer.shapes)
    inputs, outputs = _default_specs(model, example)
    inputs, outputs = io_specs.renamed("input", inputs, names[0]), io_specs.renamed("output", outputs, names[1])
    ranks = [len(node.shape) for node in (*example.inputs, *example.outputs)]
    io_specs.apply_dynamic_axes([*inputs, *outputs], ranks, dynamic_axes)
    search = BranchSearch(tracer, inputs, io_specs.named_sizes(inputs, tracer.shapes))
    if search.branches[0].lowered.labels != example.labels:
        raise UsageError(f"the number or the names of the model's outputs depend on the sizes.\n{FIXED_SIZES_HINT}")
    dispatch = Dispatch(search.branches, inputs, outputs, search.allows_empty)
    builder = ModelBuilder(dispatch.inputs, dispatch.outputs)
    # A graph is named after the module's class, except that a loaded model's graph is always named "Network".
    proto = builder.model("Network" if type(model) is OnnxModule else type(model).__name__)
    record_parameters(proto, {written for name, written in builder.weight_names if name not in tracer.buffer_names})
    dispatch.record(proto)
    if search.refusals:
        message = f"the ONNX file will fail at some sizes that the model takes, such as {search.refusals[0]}."
        warnings.warn(message, RuntimeWarning, stacklevel=user_frame()[1] + 1)
    return proto
