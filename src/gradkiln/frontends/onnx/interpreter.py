"""Runs an ONNX graph on traced tensors, and folds what is constant while tracing, such as shape arithmetic."""

from collections import ChainMap
from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from onnx import TypeProto, helper

from gradkiln._dtypes import Array, DType, boolean, float32
from gradkiln._errors import Error, UsageError, current_layer
from gradkiln.frontends.onnx.parameters.gradient_flow import GradientFlow
from gradkiln.frontends.onnx.parsed_graph import ParsedGraph, ParsedNode, defaults_of, parse_node
from gradkiln.frontends.onnx.patterns import recognise
from gradkiln.frontends.onnx.proto.data_types import code_of
from gradkiln.frontends.onnx.proto.inliner import body_of, instantiate, opsets_of
from gradkiln.frontends.onnx.proto.reader import InvalidModel
from gradkiln.frontends.onnx.registry import OPERATORS, SURROGATES, Implementation, NotConstant, OpCall, as_exact_tensor
from gradkiln.frontends.onnx.size_arithmetic import Scalar, is_plain, resolved
from gradkiln.frontends.onnx.size_folding import SizeFolder, integer_array, is_short
from gradkiln.frontends.onnx.straight_through import CASTS, SAME_ON_FLOATS, data_slots, shadow_name, with_gradient_of
from gradkiln.graph.concrete import concrete_copies
from gradkiln.graph.graph import Input
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import ancestors
from gradkiln.graph.recurrence import Scopes
from gradkiln.jit.layers import call_layer
from gradkiln.ops.elementwise import cast
from gradkiln.sizes.dims import is_dynamic, same_shape
from gradkiln.sizes.symbolic import Symbolic
from gradkiln.tensors.context import Trace, active, compiling, recording
from gradkiln.tensors.tensor import Tensor, apply

# While a model is traced, a tensor is a run-time value and an array is a compile-time constant. A shape that has
# run-time sizes is a tensor.
TensorOrArray: TypeAlias = Tensor | Array
Scope: TypeAlias = MutableMapping[str, TensorOrArray]
Operands: TypeAlias = Sequence[TensorOrArray | None]

# Implementations check only what a valid file can contain, so an invalid node may raise any of these.
_INVALID_NODE_ERRORS = ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, InvalidModel
# For each operator that takes its whole output shape as an input, the position of that input.
SHAPE_INPUTS = {"Reshape": 1, "Resize": 3, "AffineGrid": 1, "MaxUnpool": 2}


@dataclass
class Interpreter:
    """Runs a model's graph once. The fields hold the settings of that run."""

    # The module's training flag, or None if the file alone decides.
    training: bool | None
    # The file's float type and the module's, if the module has been converted to another one.
    retyped: tuple[DType, DType] | None = None
    # The file's fixed batch size and the actual one, if they may differ.
    rebatched: tuple[int, int] | None = None
    # The weights and the tensors computed from them alone. Their first axis is never the batch.
    unbatched: Collection[str] = ()
    flow: GradientFlow = field(default_factory=GradientFlow)
    # This is None if all the inputs have fixed shapes.
    sizes: SizeFolder | None = None
    # The rank of each node output whose stored shape was changed to the actual batch size.
    adapted: dict[str, int] = field(default_factory=dict)
    _prefix: str = field(default_factory=current_layer.get)

    def run(self, graph: ParsedGraph, inputs: Sequence[TensorOrArray], outer: Scope) -> list[TensorOrArray]:
        values: Scope = ChainMap({**graph.constants, **dict(zip(graph.inputs, inputs, strict=True))}, outer)
        for node in graph.nodes:
            layer = ".".join(filter(None, (self._prefix, node.name)))
            # Each node runs as a layer, so that an executor can replace its results to observe or detach them.
            results = call_layer(layer, partial(self._run_node, node, values))
            values.update(zip(_traced_outputs(node, values), results, strict=True))
        return [values[name] for name in graph.outputs]

    def _run_node(self, node: ParsedNode, values: Scope) -> tuple[Tensor, ...]:
        operands = [self._retype(values[name]) if name else None for name in node.inputs]
        if node.outputs[0] in self.flow.detached_subtrahends and isinstance(operands[1], Tensor):
            operands[1] = operands[1].detach()
        try:
            results = list(self._call_operator(node, operands, values))
            self._pass_straight_through(node, operands, results, values)
        except Error:
            raise
        except _INVALID_NODE_ERRORS as error:
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in operands if x is not None)
            raise UsageError(f"the model's {node.op_type} node failed on the inputs {given}: {error}") from error
        for number, name in enumerate(node.outputs):
            result = results[number] if number < len(results) else None
            if name and result is None:
                raise UsageError(f"output {number} of ONNX's {node.op_type} is not supported with these settings.")
            if name and result is not None:
                values[name] = self._retype(result)
        return tuple(as_exact_tensor(values[name]) for name in _traced_outputs(node, values))

    def _pass_straight_through(
        self, node: ParsedNode, operands: Operands, results: list[TensorOrArray | None], values: Scope
    ) -> None:
        """Give float results the gradient of the node's surrogate, and give integer results a shadow."""
        if not compiling() or node.domain or not isinstance(results[0], Tensor) or results[0].dtype == boolean:
            return
        for number, surrogate in enumerate(self._surrogates(node, operands, values)):
            exact = results[number]
            if isinstance(exact, Tensor) and isinstance(surrogate, Tensor) and surrogate.is_floating_point():
                if exact.is_floating_point():
                    results[number] = with_gradient_of(exact, surrogate)
                else:
                    values[shadow_name(node.outputs[number])] = with_gradient_of(exact, surrogate)

    def _surrogates(self, node: ParsedNode, operands: Operands, values: Scope) -> Operands:
        """Return the node's results computed without rounding, or nothing if it needs no surrogate."""
        shadows = {n: values[shadow_name(name)] for n, name in enumerate(node.inputs) if shadow_name(name) in values}
        floats = [shadows.get(slot, x) for slot, x in enumerate(operands)]
        if node.outputs[0] in self.flow.straight_through or (node.op_type in CASTS and 0 in shadows):
            return floats[:1]
        if node.op_type in SURROGATES and (shadows or node.op_type.endswith("QuantizeLinear")):
            return self._call_operator(node, floats, values, SURROGATES[node.op_type])
        if shadows and node.op_type in SAME_ON_FLOATS and shadows.keys() & (slots := data_slots(node)):
            converted = [_as_float32(floats[n]) if n in slots else x for n, x in enumerate(operands)]
            return self._call_operator(node, converted, values)
        return ()

    def _retype(self, value: TensorOrArray) -> TensorOrArray:
        if self.retyped is None or value.dtype != self.retyped[0]:
            return value
        return value.to(self.retyped[1]) if isinstance(value, Tensor) else value.astype(self.retyped[1])

    def _call_operator(
        self, node: ParsedNode, operands: Operands, values: Scope, surrogate: Implementation | None = None
    ) -> Operands:
        implementation = surrogate or OPERATORS.get((node.domain, node.op_type))
        if implementation is None:
            return self._run_function_body(node, operands)
        operands, slot = list(operands), SHAPE_INPUTS.get(node.op_type)
        if self.rebatched and slot is not None and slot < len(operands) and node.inputs[0] not in self.unbatched:
            shape = self._rebatched_shape(operands[0], operands[slot], *self.rebatched)
            if shape is not None:
                operands[slot] = integer_array(shape, (len(shape),))
                self.adapted[node.outputs[0]] = len(shape)
        folds = implementation.folds and not any(isinstance(x, Tensor) for x in operands)
        with recording(Trace(eager=True) if folds else None):
            tensors = [None if x is None else as_exact_tensor(x) for x in operands]
            constants = {id(t): x for t, x in zip(tensors, operands, strict=True) if isinstance(x, np.ndarray)}

            def run(graph: ParsedGraph, inputs: Sequence[TensorOrArray]) -> list[TensorOrArray]:
                return self.run(graph, [constants.get(id(x), x) for x in inputs], values)

            known = partial(_constant_value, node, constants)

            def numbers(operand: TensorOrArray) -> list[Any]:
                elements = None if id(operand) in constants else self._elements(operand)
                return known(operand).ravel().tolist() if elements is None else list(map(resolved, elements))

            wanted = [bool(name) for name in node.outputs]
            call = OpCall(node.op_type, node.version, node.attributes, wanted, self.training, numbers, known, run)
            found = implementation.function(call, *tensors)
            results = [found] if isinstance(found, Tensor | np.ndarray | np.generic) else found
            finished = [None if x is None else _finish_result(x, constants, folds) for x in results]
            return list(map(self._constant_if_plain, finished)) if implementation.folds else finished

    def _elements(self, value: TensorOrArray | None) -> list[Scalar] | None:
        """Return the elements of a tensor that is computed from shapes alone, and None for any other value."""
        if self.sizes is None or not isinstance(value, Tensor) or not is_short(value.shape):
            return None
        return self.sizes.elements(value._as_node(active()))

    def _constant_if_plain(self, value: TensorOrArray | None) -> TensorOrArray | None:
        """Turn a tensor that holds only the fixed parts of shapes into the constant that it is for fixed shapes."""
        elements = self._elements(value)
        if value is None or elements is None or not all(map(is_plain, elements)):
            return value
        return np.array(elements, value.dtype).reshape(value.shape)

    def _rebatched_shape(
        self, data: TensorOrArray | None, shape: TensorOrArray | None, fixed: int, batch: int
    ) -> list[int] | None:
        """Return `shape` with the exported batch size replaced by the actual one, or None if it holds none."""
        if not (isinstance(data, Tensor) and same_shape(data.shape[:1], (batch,))):
            return None
        elements = shape.ravel().tolist() if isinstance(shape, np.ndarray) else self._elements(shape)
        is_fixed = elements and is_plain(elements[0]) and elements[0] == fixed
        return [batch, *map(resolved, elements[1:])] if elements and is_fixed else None

    def _run_function_body(self, node: ParsedNode, operands: Operands) -> Operands:
        schema = node.schema
        # Most bodies depend only on types and ranks. For the others, run-time sizes are pinned.
        bodies = (body_of(schema, node.proto, [_type_of(x, pin) for x in operands]) for pin in (False, True) if schema)
        function = next(filter(None, bodies), None)
        if schema is None or function is None:
            raise UsageError(f"ONNX's {node.op_type} is not supported with these inputs and attributes.")
        protos = instantiate(function, node.proto, defaults_of(schema).values(), node.name)
        values: Scope = {name: x for name, x in zip(node.inputs, operands, strict=True) if x is not None}
        for part in [parse_node(proto, opsets_of(function)) for proto in protos]:
            if not part.runnable:
                raise UsageError(f"ONNX's {node.op_type} expands to {part.op_type}, which is not supported.")
            self._run_node(part, values)
        return list(map(values.get, node.outputs))


def _traced_outputs(node: ParsedNode, values: Scope) -> list[str]:
    return [name for name in node.outputs if isinstance(values.get(name), Tensor)]


def _as_float32(value: TensorOrArray | None) -> TensorOrArray | None:
    return value.to(float32) if isinstance(value, Tensor) else None if value is None else value.astype(float32)


def _finish_result(result: Any, constants: dict[int, Array], folded: bool) -> TensorOrArray:
    """Return a constant result as an array, and replace a recognised pattern by its fused operator."""
    if not isinstance(result, Tensor):
        return np.asarray(result)
    if id(result) in constants:
        return constants[id(result)]
    if folded:
        return result._array()
    trace = compiling()
    fused = trace and recognise(result._as_node(trace))
    return apply(lambda x: cast(fused, x.dtype), result, widen=False) if fused else result


def _type_of(value: TensorOrArray | None, pin: bool) -> TypeProto:
    if value is None:
        return TypeProto()
    shape = [None if is_dynamic(size) and not pin else int(size) for size in value.shape]
    return helper.make_tensor_type_proto(code_of(value.dtype), shape)


def _constant_value(node: ParsedNode, constants: dict[int, Array], operand: TensorOrArray) -> Array:
    """Evaluate an operand while tracing. Raise NotConstant if it depends on an input or on a loop's step."""
    trace = compiling()
    if not isinstance(operand, Tensor) or id(operand) in constants:
        return constants.get(id(operand), operand)  # type: ignore[arg-type]
    if trace is None:
        return operand._array()
    traced = operand._as_node(trace)
    sources = [x for x in ancestors([traced]) if isinstance(x.op, Input)]
    if (sources and traced.size) or Scopes().of(traced):
        raise NotConstant(node.op_type, sources)
    if not traced.size:
        return np.zeros(traced.shape, traced.dtype)
    if any(x.uses_sizes for x in ancestors([traced])):
        traced = concrete_copies([traced], Symbolic.needed)[traced]
    return evaluate([traced], {})[0]
