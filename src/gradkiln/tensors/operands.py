"""The rules for the operands of a tensor operation: how they become nodes, and which types they promote to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np

from gradkiln._dtypes import Array, DType, arithmetic_type, float64, is_float, is_half
from gradkiln.graph.node import Node
from gradkiln.ops.concatenation import concatenate
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import cast, converted
from gradkiln.ops.views import reshape
from gradkiln.runtime.storage import between_steps
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.scope import current
from gradkiln.sizes.symbolic import traced_value
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.context import Trace, compiling, gradients_enabled, recording
from gradkiln.tensors.host import as_array, type_for
from gradkiln.tensors.indexing import broadcast_into

TensorLike: TypeAlias = TensorBase | Array | Sequence[Any] | float


def as_nodes(trace: Trace, operands: Sequence[Any]) -> list[Any]:
    """Turn tensors and arrays into nodes, and keep numbers and None. Float arrays take the tensors' float type."""
    floats = [x._dtype for x in operands if isinstance(x, TensorBase) and is_float(x._dtype) and not x._weak_type]
    float_type = float64 if all_weak(operands) else max(floats, key=lambda t: t.itemsize, default=trace.float_type)

    def as_node(x: Any) -> Any:
        if isinstance(x, TensorBase):
            return cast(x._as_node(trace), arithmetic_type(float_type)) if x._weak_type else x._as_node(trace)
        if x is None or isinstance(x, int | float | np.generic):
            return as_array(x).item() if isinstance(x, np.generic) else current(x)
        if not trace.eager and holds_sizes(x):
            return from_sizes(x, None, float_type)
        array = as_array(x)
        return trace.array(array, type_for(array, float_type))

    return list(map(as_node, operands))


def holds_sizes(data: Any) -> bool:
    """Return whether `data` is a run-time size, or nested lists of numbers with one among them."""
    return any(map(holds_sizes, data)) if isinstance(data, list | tuple) else is_dynamic(data)


def from_sizes(data: Any, dtype: DType | None, float_type: DType) -> Node:
    """Convert what `holds_sizes`. Without `dtype`, floats get `float_type`."""

    def traced(part: Any) -> Any:
        return list(map(traced, part)) if isinstance(part, list | tuple) else traced_value(part)

    def numbers(part: Any) -> list[Any]:
        if isinstance(part, list | tuple):
            return [number for item in part for number in numbers(item)]
        return [current(part)] if is_dynamic(part) else as_array(part).ravel().tolist()

    like = as_array(traced(data))
    dtype = type_for(like, float_type) if dtype is None else dtype
    return reshape(concatenate([fill(number, (1,), dtype) for number in numbers(data)], 0), like.shape)


def all_weak(operands: Sequence[Any]) -> bool:
    """Return whether the operands are numbers and at least one tensor that stands for a Python float."""
    others = [x for x in operands if not (x is None or isinstance(x, int | float))]
    return bool(others) and all(isinstance(x, TensorBase) and x._weak_type for x in others)


def half_result_type(operands: Sequence[Any], nodes: Sequence[Any]) -> DType | None:
    """Return the half-precision type that the operands promote to, if they do."""
    pairs = zip(operands, nodes, strict=False)
    floats = [n for x, n in pairs if isinstance(n, Node) and is_float(n.dtype) and not getattr(x, "_weak_type", False)]
    deciding = {node.dtype for node in floats if node.shape} or {node.dtype for node in floats}
    return next(iter(deciding)) if len(deciding) == 1 and all(map(is_half, deciding)) else None


def compute_requires_grad(operands: Sequence[Any]) -> bool:
    """Return whether a result of these operands would require gradients in PyTorch."""
    wanted = any(isinstance(x, TensorBase) and x._needs_gradient for x in operands)
    return wanted and gradients_enabled.get() and compiling() is not None


def copy_into(target: TensorBase, source: TensorLike) -> None:
    """Overwrite `target` with `source`, broadcast and converted."""
    with recording() as trace:
        value = as_nodes(trace, (target, source))[1]
        target._assign(trace, broadcast_into(converted(value, target._dtype), target._shape))
        *_, base = target._sharing_gradient()
        if (base._view.made_in if base._view else base._trace) is trace:
            base._has_grad_fn |= is_float(target._dtype) and compute_requires_grad([source])
        if trace.eager:
            with between_steps(trace.states, trace.writes):
                trace.evaluate([])
