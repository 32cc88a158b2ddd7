"""Interprets a graph into traced operators. What is known when tracing, such as arithmetic on shapes, is folded."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from onnx import TypeProto, helper

from gradkiln._dtypes import Array, DType
from gradkiln._errors import Error, UsageError, current_layer
from gradkiln.graph.graph import Input
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, ancestors
from gradkiln.graph.recurrence import Scopes
from gradkiln.onnx.files import Damaged
from gradkiln.onnx.functions import body_of, instantiate, opsets_of
from gradkiln.onnx.patterns import recognise
from gradkiln.onnx.registry import OPERATORS, Call, ValueNeeded, as_exact_tensor
from gradkiln.onnx.steps import Body, Step, defaults_of, steps_from
from gradkiln.ops.elementwise import cast
from gradkiln.tensors.layering import call_layer
from gradkiln.tensors.tensor import Tensor, apply
from gradkiln.tensors.trace import Trace, compiling, recording

# An array is known when tracing.
Value: TypeAlias = Tensor | Array
Values: TypeAlias = MutableMapping[str, Value]

# The inputs that give the whole shape of a result.
WHOLE_SHAPES = {"Reshape": 1, "Resize": 3, "AffineGrid": 1, "MaxUnpool": 2}


@dataclass
class Interpreter:
    # The module's mode, or None where the file alone decides.
    training: bool | None
    # For a module that has been converted to another float type: the file's type, and the module's.
    retyped: tuple[DType, DType] | None = None
    # For a file with a fixed batch size that is given another: those two sizes.
    rebatched: tuple[int, int] | None = None
    # Weights and what follows from them alone, whose first axis is not the batch even if it is as long.
    unbatched: Collection[str] = ()
    # The results whose written shape has been given that other size, each with its rank.
    adapted: dict[str, int] = field(default_factory=dict)
    _prefix: str = field(default_factory=current_layer.get)

    def run(self, body: Body, inputs: Sequence[Value], around: Values) -> list[Value]:
        values: Values = ChainMap({**body.constants, **dict(zip(body.inputs, inputs, strict=True))}, around)
        for step in body.steps:
            call_layer(".".join(filter(None, (self._prefix, step.name))), partial(self._step, step, values))
        return [values[name] for name in body.outputs]

    def _step(self, step: Step, values: Values) -> tuple[Tensor, ...]:
        operands = [self._typed(values[name]) if name else None for name in step.inputs]
        try:
            results = self._results(step, operands, values)
        except Error:
            raise
        except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError, AssertionError, Damaged) as error:
            # Implementations check what a valid file may hold. This is for the rest.
            given = ", ".join(f"{x.dtype}{list(x.shape)}" for x in operands if x is not None)
            raise UsageError(f"the model's {step.op_type} node cannot work on {given}: {error}") from error
        for number, name in enumerate(step.outputs):
            result = results[number] if number < len(results) else None
            if name and result is None:
                raise UsageError(f"output {number} of ONNX's {step.op_type} is not supported here.")
            if name and result is not None:
                values[name] = self._typed(result)
        return tuple(x for x in map(values.get, step.outputs) if isinstance(x, Tensor))

    def _typed(self, value: Value) -> Value:
        if self.retyped is None or value.dtype != self.retyped[0]:
            return value
        return value.to(self.retyped[1]) if isinstance(value, Tensor) else value.astype(self.retyped[1])

    def _results(self, step: Step, operands: list[Value | None], values: Values) -> Sequence[Value | None]:
        implementation = OPERATORS.get((step.domain, step.op_type))
        if implementation is None:
            return self._expanded(step, operands)
        slot = WHOLE_SHAPES.get(step.op_type, len(operands))
        if self.rebatched and slot < len(operands) and step.inputs[0] not in self.unbatched:
            shape = _with_batch(operands[0], operands[slot], *self.rebatched)
            if shape is not None:
                operands[slot], self.adapted[step.outputs[0]] = shape, shape.size
        folds = implementation.folds and not any(isinstance(x, Tensor) for x in operands)
        with recording(Trace(eager=True) if folds else None):
            tensors = [None if x is None else as_exact_tensor(x) for x in operands]
            arrays = {id(t): x for t, x in zip(tensors, operands, strict=True) if isinstance(x, np.ndarray)}

            def run(body: Body, inputs: Sequence[Value]) -> list[Value]:
                return self.run(body, [arrays.get(id(x), x) for x in inputs], values)

            known = partial(_known, step, arrays)
            call = Call(
                step.op_type, step.version, step.attributes, list(map(bool, step.outputs)), self.training, known, run
            )
            found = implementation.function(call, *tensors)
            results = [found] if isinstance(found, Tensor | np.ndarray | np.generic) else found
            return [None if x is None else _settled(x, arrays, folds) for x in results]

    def _expanded(self, step: Step, operands: Sequence[Value | None]) -> Sequence[Value | None]:
        schema = step.schema
        function = body_of(schema, step.node, list(map(_type_of, operands))) if schema else None
        if schema is None or function is None:
            raise UsageError(f"ONNX's {step.op_type} is not supported with these inputs and attributes.")
        nodes = instantiate(function, step.node, defaults_of(schema).values(), step.name)
        values: Values = {name: x for name, x in zip(step.inputs, operands, strict=True) if x is not None}
        for part in steps_from(nodes, opsets_of(function)):
            if not part.runnable:
                raise UsageError(f"ONNX's {step.op_type} is made of {part.op_type}, which is not supported.")
            self._step(part, values)
        return list(map(values.get, step.outputs))


def _settled(result: Any, arrays: dict[int, Array], folded: bool) -> Value:
    if not isinstance(result, Tensor):
        return np.asarray(result)
    if id(result) in arrays:
        return arrays[id(result)]
    if folded:
        return result._array()
    trace = compiling()
    better = trace and recognise(result._lift(trace))
    if not better:
        return result
    return apply(lambda x: cast(better, x.dtype), result, widen=False)


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _known(step: Step, arrays: dict[int, Array], operand: Value) -> Array:
    trace = compiling()
    if not isinstance(operand, Tensor) or id(operand) in arrays:
        return arrays.get(id(operand), operand)  # type: ignore[arg-type]
    if trace is None:
        return operand._array()
    node: Node = operand._lift(trace)
    sources = [x for x in ancestors([node]) if isinstance(x.op, Input)]
    if (sources and node.size) or Scopes().of(node):
        raise ValueNeeded(step.op_type, sources)
    return evaluate([node], {})[0] if node.size else np.zeros(node.shape, node.dtype)


def _with_batch(data: Value | None, shape: Value | None, fixed: int, batch: int) -> Array | None:
    """Exporters write a fixed batch size into such shapes. None if this one has none."""
    if not (isinstance(data, Tensor) and isinstance(shape, np.ndarray) and data.shape[:1] == (batch,)):
        return None
    return np.array([batch, *shape[1:]], shape.dtype) if shape.size and shape[0] == fixed else None
