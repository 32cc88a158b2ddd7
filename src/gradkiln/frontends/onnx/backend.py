"""Implements `onnx.backend.base`, ONNX's standard interface for runtimes."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, defs, helper
from onnx.backend import base

from gradkiln._dtypes import Array
from gradkiln._errors import ArgumentError, Error, FileError
from gradkiln.frontends.onnx.onnx_module import OnnxModule
from gradkiln.frontends.onnx.parsed_model import parse_model, reporting_file
from gradkiln.frontends.onnx.proto.data_types import code_of
from gradkiln.runtime.device import Device, as_device


class PreparedModel(base.BackendRep):
    def __init__(self, network: OnnxModule) -> None:
        self._network = network

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Array, ...]:
        """Run the model on one array, or a list or dict of arrays. The results can also be indexed by name."""
        _refuse_options(kwargs)
        if isinstance(inputs, Mapping):
            results = self._network(**inputs)
        else:
            results = self._network(*(inputs if isinstance(inputs, list | tuple) else [inputs]))
        return base.namedtupledict("Outputs", self._network.output_names)(*(x.numpy() for x in results))


class Backend(base.Backend):
    """An ONNX backend. It compiles a model when it is run, and again for other input values that decide shapes."""

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Return whether the device and every operator and type in the model are supported."""
        _refuse_options(kwargs)
        try:
            with reporting_file("this model"):
                parse_model(copy.deepcopy(model), None)
        except FileError:
            return False
        return cls.supports_device(device)

    @classmethod
    def prepare(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        """Return the model, ready to `run`. The file decides whether dropout and batch norm are in training mode."""
        # ONNX's test runner also passes its tolerances to this method.
        _refuse_options({name: value for name, value in kwargs.items() if name not in ("rtol", "atol")})
        target = _device(device)
        with reporting_file("this model"):
            network = OnnxModule(parse_model(copy.deepcopy(model), None))
        network._file_decides_mode = True
        network.to(target)
        network._compile_for(target)  # `to` moves only weights, and a model may have none
        return PreparedModel(network)

    @classmethod
    def run_node(
        cls,
        node: NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Array, ...]:
        """Run one node in opset `opset_version`, by default the newest. `outputs_info` declares the outputs."""
        names = list(filter(None, node.input))
        arrays = inputs if isinstance(inputs, Mapping) else dict(zip(names, inputs, strict=False))
        declared = [_declare(name, np.asarray(x).dtype, np.shape(x)) for name, x in arrays.items()]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        if outputs_info is not None:
            outputs = [_declare(x.name, *info) for x, info in zip(outputs, outputs_info, strict=True)]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", defs.onnx_opset_version()))
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, outputs), opset_imports=[opset])
        return cls.prepare(model, device, **kwargs).run(arrays)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Return whether the device is available. It may have an ONNX name, such as "CUDA:1", or a `gk.Device` name."""
        try:
            _device(device)
        except Error:
            return False
        return True


def _device(name: str) -> Device:
    is_onnx_name = isinstance(name, str) and name.partition(":")[0] in ("CPU", "CUDA")
    return as_device(name.lower() if is_onnx_name else name)


def _declare(name: str, dtype: np.dtype, shape: Sequence[int]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, code_of(np.dtype(dtype)), shape)


def _refuse_options(options: Mapping[str, Any]) -> None:
    if options:
        raise ArgumentError(f"this backend has no option {next(iter(options))!r}.")
