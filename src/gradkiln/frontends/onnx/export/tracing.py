"""Traces a model for export, and leaves the model as it was."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkiln._dtypes import DType, Shape
from gradkiln._errors import ArgumentError, DTypeError
from gradkiln.frontends.onnx.export.ir import OnnxValue
from gradkiln.frontends.onnx.export.onnx_ops import NeedsPlainTrace
from gradkiln.frontends.onnx.export.splice import Splicer
from gradkiln.frontends.onnx.export.symbolic import SYMBOLIC_FUNCTIONS
from gradkiln.frontends.onnx.onnx_module import OnnxModule
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node
from gradkiln.jit import pytree
from gradkiln.jit.guards.observer import Observer
from gradkiln.jit.lower import lower
from gradkiln.jit.reachable import Reachable
from gradkiln.jit.trace import placeholder, trace_call
from gradkiln.nn.module import Module
from gradkiln.nn.utils.parametrize import ParametrizationList
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.scope import SizeScope
from gradkiln.tensors.context import Trace, active
from gradkiln.tensors.host import as_array, is_array, type_for
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor, as_tensor


@dataclass
class Traced:
    inputs: list[Node]
    outputs: list[Node]
    # The model's own name for each output, if it has one.
    labels: list[str | None]
    # The storage behind each node that reads a parameter, a buffer or a captured tensor.
    states: dict[Node, Storage]


class Tracer:
    """Traces a model at any shapes. The arrays among the examples are inputs, and the rest is passed as it is."""

    def __init__(self, model: Module, examples: Sequence[Any]) -> None:
        self._model, self._splicer = model, Splicer(self._name_of)
        self._uses_onnx_ops = True
        self._structure, self._leaves = pytree.flatten((tuple(examples), {}))
        self._positions = [position for position, leaf in enumerate(self._leaves) if is_array(leaf)]
        if not self._positions:
            raise ArgumentError("save needs an example of each input, as an array or a tensor, after the path.")
        self._float_type = Reachable(model).float_type
        given = [self._leaves[position] for position in self._positions]
        self.shapes: list[Shape] = [as_array(x).shape for x in given]
        self.dtypes: list[DType] = [
            x.dtype if isinstance(x, Tensor) else type_for(as_array(x), self._float_type) for x in given
        ]
        self._folded: dict[int, Tensor] = {}
        named = [*model._state().items(), *model.named_buffers()]
        self._named = {tensor._storage: (name, tensor.dtype) for name, tensor in reversed(named)}
        self.buffer_names = {name for name, tensor in named if not isinstance(tensor, Parameter)}
        self._initializers: dict[Storage, OnnxValue] = {}

    def _name_of(self, tensor: Tensor) -> str:
        return self._named.get(tensor._storage, ("", None))[0]

    def initializer(self, storage: Storage) -> OnnxValue:
        """Return a storage's initializer. Its type is that in `state_dict`, not that of its float32 master copy."""
        if storage not in self._initializers:
            name, dtype = self._named.get(storage, ("", storage.dtype))
            array = storage.array.astype(dtype, copy=False)
            self._initializers[storage] = OnnxValue(dtype, storage.shape, array=array, name=name)
        return self._initializers[storage]

    def trace(self, shapes: Sequence[Shape], scope: SizeScope | None = None) -> Traced:
        """Trace the model. If the shapes have run-time sizes, `scope` has their symbols."""
        try:
            return self._trace(shapes, scope)
        except NeedsPlainTrace:
            self._uses_onnx_ops = False
            return self._trace(shapes, scope)

    def _trace(self, shapes: Sequence[Shape], scope: SizeScope | None) -> Traced:
        trace, leaves = Trace(float_type=self._float_type), list(self._leaves)
        trace.around_layer = self._around_layer
        trace.replacements = dict(SYMBOLIC_FUNCTIONS) if self._uses_onnx_ops else {}
        for position, shape, dtype in zip(self._positions, shapes, self.dtypes, strict=True):
            leaves[position] = placeholder(trace, shape, dtype)
        traced = trace_call(trace, self._call, self._structure, leaves, Observer(self._model), undo=True, scope=scope)
        if not traced.outputs:
            raise DTypeError("the model returns no tensor, so there is nothing to export.")
        inputs, outputs = list(traced.inputs.values()), list(traced.outputs.values())
        _, states = lower(trace, outputs, traced.extension)
        return Traced(inputs, outputs, [label for label, _ in traced.result], states)

    def _call(self, *args: Any) -> list[tuple[str | None, Tensor]]:
        return [(label, as_tensor(leaf)) for label, leaf in _labelled(self._model(*args), None)]

    def _around_layer(self, name: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        module = getattr(function, "__self__", None)
        if isinstance(module, ParametrizationList):
            if id(module) not in self._folded:
                self._folded[id(module)] = self._fold_parametrization(name, module)
            return self._folded[id(module)]
        result = function(*args, **kwargs)
        # A subclass with its own forward is not spliced, since it may compute more than the file's nodes.
        if self._uses_onnx_ops and isinstance(module, OnnxModule) and type(module).forward is OnnxModule.forward:
            return self._splicer.replace_results(result, module, args, kwargs)
        return result

    def _fold_parametrization(self, name: str, chain: ParametrizationList) -> Tensor:
        """Compute a parametrized weight, and give it the name that it would have without the parametrization."""
        trace = Trace(float_type=active().float_type)
        (node,) = trace_call(trace, chain.forward).outputs.values()
        given = {node: storage.array for storage, node in trace.states.items()}
        given |= {node: np.asarray(fetch()) for node, fetch in trace.feeds.items()}
        storage = Storage.wrap(np.array(evaluate([node], given)[0], order="C"))
        owner, _, weight = name.rpartition("parametrizations.")
        self._named[storage] = (owner + weight, storage.dtype)
        return Tensor._from_storage(storage)


def _labelled(result: Any, label: str | None) -> Iterator[tuple[str | None, Any]]:
    """Yield each leaf except None with its label, which is its key if it is directly in a dict or a named tuple."""
    if isinstance(result, dict):
        for key, item in result.items():
            yield from _labelled(item, str(key))
    elif isinstance(result, tuple | list):
        for field, item in zip(getattr(result, "_fields", [None] * len(result)), result, strict=True):
            yield from _labelled(item, field)
    elif is_array(result) or isinstance(result, int | float | np.generic):
        yield label, result
    elif result is not None:
        raise DTypeError(f"an exported model can return only tensors, but this one returns a {type(result).__name__}.")
