"""`gk.onnx.load`, and the module that it returns."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto

from gradkiln._dtypes import DType
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln._text import listed
from gradkiln.frontends.onnx.inputs import batch_mismatch, bind_arguments, check_input, convert_arguments
from gradkiln.frontends.onnx.interpreter import Interpreter, TensorOrArray
from gradkiln.frontends.onnx.migration import version_switch
from gradkiln.frontends.onnx.model_info import LoadArguments, ModelInfo, NodeInfo
from gradkiln.frontends.onnx.parameters.selection import RULES_VERSION, record_parameters
from gradkiln.frontends.onnx.parsed_model import ParsedModel, parse_model, reporting_file
from gradkiln.frontends.onnx.proto.reader import read_model
from gradkiln.frontends.onnx.registry import NotConstant, as_exact_tensor
from gradkiln.frontends.onnx.serializer import to_proto
from gradkiln.frontends.onnx.size_folding import SizeFolder
from gradkiln.nn.module import Module
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.context import active, compiling
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor

# An input that decides a shape is a number or a short list, so programs are never specialised on longer ones.
_MAX_SPECIALISED_SIZE = 64


def load(
    path: str | os.PathLike[str],
    *,
    outputs: str | Sequence[str] | None = None,
    extra_parameters: Sequence[str] = (),
    weight_rules: int = RULES_VERSION,
) -> OnnxModule:
    """Load an ONNX file as a module in evaluation mode, whose weights are parameters with the file's names.

    The module takes the inputs in the order of its `input_names` or by name, and returns a tuple. `outputs` cuts the
    graph at the tensors or nodes of those names. `extra_parameters` names constants that should be trained as well.
    `weight_rules` is the version of the rules that select the parameters. `load_state_dict` switches it if necessary.
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"load needs the path of an ONNX file, but got a {type(path).__name__}.")
    if weight_rules not in range(1, RULES_VERSION + 1):
        raise ArgumentError(f"weight_rules is a version from 1 to {RULES_VERSION}, but got {weight_rules!r}.")
    file = Path(path)
    cut = [outputs] if isinstance(outputs, str) else outputs
    with reporting_file(file):
        parsed = parse_model(read_model(file), file, cut)
        extra = [extra_parameters] if isinstance(extra_parameters, str) else extra_parameters
        network = OnnxModule(parsed, extra, weight_rules).eval()
        modified = file.stat().st_mtime_ns
        network._model.load_arguments = LoadArguments(file.absolute(), modified, cut, extra, weight_rules)
        return network


def _under_other_rules(source: LoadArguments) -> OnnxModule | None:
    """Reload under the other `weight_rules` version. Return None if the file changed or the arguments no longer fit."""
    if not source.path.is_file() or source.path.stat().st_mtime_ns != source.modified:
        return None
    version = 1 if source.weight_rules == RULES_VERSION else RULES_VERSION
    try:
        return load(source.path, outputs=source.outputs, extra_parameters=source.extra_parameters, weight_rules=version)
    except ArgumentError:
        return None


class OnnxModule(Module):
    """An ONNX model as a module. `gk.onnx.load` creates it."""

    # `Backend` sets this, so that the file decides whether dropout and batch norm are in training mode.
    _file_decides_mode = False

    def __init__(self, parsed: ParsedModel, extra: Sequence[str] = (), weight_rules: int = RULES_VERSION) -> None:
        super().__init__()
        reserved = {*dir(self), "_model", "_buffer_names", "parametrizations"}
        self._model = model = ModelInfo(parsed, extra, weight_rules, reserved)
        attributes = model.attributes
        self._buffer_names = tuple((attributes[name], True) for name, role in model.roles.items() if role == "buffer")
        for name, role in model.roles.items():
            array = parsed.arrays.pop(name)
            # `register_parameter` would reject these names, since they may contain dots.
            vars(self)[attributes[name]] = (
                Parameter._from_array(array, model.layouts[name])
                if role == "parameter"
                else Tensor._from_storage(Storage(array.shape, array.dtype, None, "buffer").write(array))
            )

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the inputs, in the order of the arguments."""
        return tuple(x.name for x in self._model.parsed.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs, in the order of the results."""
        return tuple(x.name for x in self._model.parsed.outputs)

    @property
    def nodes(self) -> tuple[NodeInfo, ...]:
        """The nodes in topological order."""
        return self._model.nodes

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if compiling():
            return super().__call__(*args, **kwargs)
        model = self._model
        given = bind_arguments(self.input_names, args, kwargs)
        while True:  # if an input's values turn out to decide a shape or a branch, specialise on it and retry
            try:
                arguments = convert_arguments(model.parsed.inputs, given, model.specialised, model.float_type)
                return super().__call__(*arguments)
            except _NeedsSpecialising as needed:
                model.specialised.update(needed.names)

    def _legacy_toggle(self, keys: Collection[str], prefix: str, strict: bool) -> Callable[[], None] | None:
        names = {key.removeprefix(prefix) for key in keys if key.startswith(prefix)}
        state, source = self._state().keys(), self._model.load_arguments
        has_mismatch = names - state or (strict and state - names)
        if source is None or not names or not has_mismatch:
            return None
        other = _under_other_rules(source)
        return None if other is None else version_switch(self, other, names, strict)

    def forward(self, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        return self._interpret(bind_arguments(self.input_names, args, kwargs))[0]

    def _interpret(self, given: Mapping[str, Any]) -> tuple[tuple[Tensor, ...], Interpreter]:
        parsed = self._model.parsed
        weights = {name: getattr(self, attribute) for name, attribute in self._model.attributes.items()}
        retyped = self._retyped(weights)
        inputs = [check_input(declared, given[declared.name], retyped) for declared in parsed.inputs]
        rebatched = batch_mismatch(parsed.inputs, inputs)
        stored = {**parsed.arrays, **weights}
        unbatched = parsed.graph.computed_from(stored) if rebatched else ()
        training = None if self._file_decides_mode else self.training
        sizes = SizeFolder() if any(is_dynamic(*x.shape) for x in inputs) else None
        interpreter = Interpreter(training, retyped, rebatched, unbatched, self._model.flow, sizes)
        try:
            results = interpreter.run(parsed.graph, inputs, stored)
        except NotConstant as needed:
            raise self._with_inputs_named(needed, given) from None
        except ShapeError as error:
            if rebatched and rebatched[0] != traced_value(rebatched[1]):
                batches = f"The model was exported for batches of {rebatched[0]}, but got a batch of {rebatched[1]}."
                error.args = (f"{error.args[0]}\n{batches} Export it with a dynamic batch axis.",)
            raise
        if rebatched:
            fixed, batch = rebatched
            for declared, result in zip(parsed.outputs, results, strict=True):
                if declared.shape and declared.shape[0] == fixed and result.shape[:1] != (batch,):
                    raise ShapeError(f"this model was exported for batches of {fixed}, but got a batch of {batch}.")
        return tuple(map(as_exact_tensor, results)), interpreter

    def _retyped(self, weights: Mapping[str, TensorOrArray]) -> tuple[DType, DType] | None:
        first, stored = next(iter(weights.values()), None), self._model.float_type
        return (stored, first.dtype) if first is not None and stored is not None and first.dtype != stored else None

    def _with_inputs_named(self, needed: NotConstant, given: Mapping[str, Any]) -> NotConstant:
        """If the needed value depends only on scalars and short vectors, return an error that names those inputs."""
        short = {
            x._as_node(active()): name
            for name, x in given.items()
            if isinstance(x, Tensor) and x.ndim <= 1 and x.numel() <= _MAX_SPECIALISED_SIZE
        }
        if needed.sources and all(source in short for source in needed.sources):
            return _NeedsSpecialising(needed, [short[source] for source in needed.sources])
        return needed

    def _as_proto(self) -> ModelProto:
        """Return the file's original nodes with the current weights."""
        model = self._model
        weights = {name: np.asarray(getattr(self, own), model.types[name]) for name, own in model.attributes.items()}
        proto = to_proto(model.parsed, weights)
        record_parameters(proto, set(model.parameters))
        return proto

    def extra_repr(self) -> str:
        return f"{listed(self.input_names)} -> {listed(self.output_names)}, {len(self.nodes)} nodes"


class _NeedsSpecialising(NotConstant):
    """A shape or a branch depends on the values of the model inputs in `names`."""

    def __init__(self, needed: NotConstant, names: Sequence[str]) -> None:
        advice = f"Inside a compiled function, pass {listed(names)} as Python integers, not as an array."
        self.args = (f"{needed.args[0].splitlines()[0]}\n{advice}",)
        self._place, self.sources = needed._place, needed.sources
        self.names = names
