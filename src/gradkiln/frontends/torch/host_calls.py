"""Runs an operator that gradkiln lacks in PyTorch, in the middle of a program, and likewise its gradient."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch

from gradkiln._dtypes import Array, DType, arithmetic_type, float32, float64, int32, int64, is_float
from gradkiln._errors import UsageError
from gradkiln.autograd import Function
from gradkiln.frontends.torch import autocast
from gradkiln.frontends.torch.layouts import ResultSpec
from gradkiln.graph.node import Node
from gradkiln.ops.bits import reinterpret
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import cast
from gradkiln.ops.host_call import host_call
from gradkiln.ops.indexing import out_of_range
from gradkiln.ops.views import reshape, take_range
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.ranges import counted
from gradkiln.tensors.context import active
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import array_of, torch_view

# A pure function of PyTorch tensors. Complex ones come and go as pairs of real numbers.
HostFunction: TypeAlias = Callable[[list[torch.Tensor]], list[torch.Tensor]]


def run_on_host(name: str, function: HostFunction, operands: Sequence[Tensor], results: Sequence[ResultSpec]) -> Any:
    """Record a call of `function`, and return its results."""
    return _HostCall.apply(name, function, results, *operands)


class _HostCall(Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        (ctx.name, ctx.function, results, *ctx.operands), trace = args, active()
        ctx.save_for_backward(*ctx.operands)
        ctx.wanted = [number for number, x in enumerate(ctx.operands) if x.requires_grad]
        # A node has one value, so the results are packed into a vector. That ends in a zero.
        dtypes = {arithmetic_type(result.dtype) for result in results}
        dtype = dtypes.pop() if len(dtypes) == 1 else int64
        size = sum(math.prod(result.shape) for result in results)
        run = partial(_run, ctx.name, ctx.function, results, dtype)
        lengths = [fill(n, (), int64) for result in results for n in result.shape if is_dynamic(n)]
        packed = host_call(ctx.name, run, [*lengths, *(x._as_node(trace) for x in ctx.operands)], (size + 1,), dtype)
        # Checking the zero makes the call precede all writes to state, so an error in it leaves the model unchanged.
        trace.checks.append(out_of_range(cast(take_range(packed, 0, counted(size, 1)), int64), 0, 1, AssertionError))
        tensors, start = [], 0
        for result in results:
            part = take_range(packed, 0, counted(start, math.prod(result.shape)))
            tensors.append(Tensor._from_node(trace, reshape(_unpacked(part, result.dtype), result.shape)))
            start += part.size
        return tensors

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        operands = ctx.saved_tensors
        for number in ctx.wanted:
            operands[number]._has_grad_fn = True  # A second derivative needs the gradient's own gradient.
        function = partial(_gradients, ctx.function, len(operands), ctx.wanted)
        results = [ResultSpec(operands[number].shape, operands[number].dtype) for number in ctx.wanted]
        for gradient in grad_outputs:
            gradient._has_grad_fn = gradient.is_floating_point()
        found = run_on_host(f"{ctx.name} gradient", function, [*operands, *grad_outputs], results) if results else ()
        by_number = dict(zip(ctx.wanted, found, strict=True))
        return None, None, None, *map(by_number.get, range(len(operands)))


def _gradients(
    function: HostFunction, count: int, wanted: list[int], tensors: list[torch.Tensor]
) -> list[torch.Tensor]:
    """Run the function again under PyTorch's autograd. The tensors after the first `count` are upstream gradients."""
    operands, is_nested = tensors[:count], any(x.requires_grad for x in tensors)
    with torch.enable_grad():
        for number in wanted:
            operands[number].requires_grad_()
        pairs = [(y, dy) for y, dy in zip(function(operands), tensors[count:], strict=True) if y.requires_grad]
        targets = [operands[number] for number in wanted]
        if not pairs:
            return list(map(torch.zeros_like, targets))
        outputs, upstreams = zip(*pairs, strict=True)
        return list(torch.autograd.grad(outputs, targets, upstreams, create_graph=is_nested, materialize_grads=True))


def _run(name: str, function: HostFunction, results: Sequence[ResultSpec], dtype: DType, arrays: list[Array]) -> Array:
    """The arrays are the value of each run-time size in the shapes of the results, and then the operands."""
    remaining = iter(arrays)
    shapes = [tuple(int(next(remaining)) if is_dynamic(n) else n for n in result.shape) for result in results]
    with torch.inference_mode(False), autocast.set_to(autocast.OFF), torch.no_grad():
        # The copies are row-major and writable, and the operator is free to keep them.
        found = [array_of(x.to_dense()) for x in function([torch_view(np.array(x, order="C")) for x in remaining])]
    if [x.shape for x in found] != shapes:
        raise UsageError(
            f"the shape of what {name} returns depends on the values that it is given, so it cannot be compiled.\n"
            'Use torch.compile(model, backend="gradkiln"), which runs such code in PyTorch.'
        )
    parts = [_packed(x.astype(arithmetic_type(result.dtype)), dtype) for x, result in zip(found, results, strict=True)]
    return np.concatenate([*(part.reshape(-1) for part in parts), np.zeros(1, dtype)])


def _packed(array: Array, dtype: DType) -> Array:
    """Convert a result to the vector's type. A vector of integers holds the bits of floats."""
    if is_float(array.dtype) and not is_float(dtype):
        array = array.view(int32 if array.dtype == float32 else int64)
    return array.astype(dtype, copy=False)


def _unpacked(part: Node, dtype: DType) -> Node:
    if is_float(dtype) and not is_float(part.dtype):
        part = reinterpret(part, float64) if dtype == float64 else reinterpret(cast(part, int32), float32)
    return cast(part, dtype)
