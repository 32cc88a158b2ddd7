"""Constants, shapes, optional values, branches and loops."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, float32, int64
from gradkiln._errors import ShapeError
from gradkiln.frontends.onnx.registry import NotConstant, OpCall, as_exact_tensor, operator
from gradkiln.frontends.onnx.size_folding import integer_array
from gradkiln.jit.scan import scan
from gradkiln.sizes.dims import is_dynamic
from gradkiln.tensors.context import active
from gradkiln.tensors.creation import arange
from gradkiln.tensors.functions import stack
from gradkiln.tensors.tensor import Tensor

# A loop of up to this many steps is always unrolled, so that its steps can fuse.
_MAX_SHORT_LOOP = 4
# Unrolling stops here, since a loop that runs on its condition alone might never end.
_MAX_UNROLLED_STEPS = 10_000


@operator("Constant")
def constant(call: OpCall) -> Array:
    ((kind, value),) = call.attributes.items()
    if "string" in kind:
        raise call.unsupported("strings")
    return np.asarray(value, float32 if "float" in kind else int64 if "int" in kind else None)


@operator("Identity", "OptionalGetElement")
def identity(call: OpCall, x: Tensor) -> Tensor:
    return x


@operator("Shape", folds=False)
def shape(call: OpCall, x: Tensor) -> Tensor | Array:
    sizes = x.shape[call.get("start") : call.get("end")]
    return integer_array(sizes, (len(sizes),))


@operator("Size", folds=False)
def size(call: OpCall, x: Tensor) -> Tensor | Array:
    return integer_array([math.prod(x.shape)], ())


def _scalar(call: OpCall, operand: Tensor | Array) -> Any:
    if len(numbers := call.numbers(operand)) != 1:
        raise ShapeError(f"{call.op_type} needs one number as a condition or a count, but got shape {operand.shape}.")
    return numbers[0]


@operator("If", folds=False)
def branch(call: OpCall, condition: Tensor) -> Sequence[Tensor | Array]:
    return call.run(call["then_branch" if _scalar(call, condition) else "else_branch"], [])


@operator("Scan", folds=False)
def scan_(call: OpCall, *operands: Tensor) -> Sequence[Tensor]:
    if call.version >= 9:
        return _scan(call, operands)
    # In opset 8 every operand has a leading batch axis, and the body sees one row at a time.
    lengths, *batched = operands
    if lengths is not None:
        raise call.unsupported("sequence_lens")
    return list(scan(lambda _, row: (None, _scan(call, row)), None, batched)[1])


def _scan(call: OpCall, operands: Sequence[Tensor]) -> list[Tensor]:
    count = len(operands) - call["num_scan_inputs"]  # the number of states, which come first
    zeros = [0] * (len(operands) + len(call["body"].outputs))

    def per_tensor(*names: str) -> Sequence[int]:
        return next((call[name] for name in names if name in call.attributes), zeros)

    def cell(states: Sequence[Tensor], xs: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        results = list(map(as_exact_tensor, call.run(call["body"], [*states, *xs])))
        return results[:count], results[count:]

    options = zip(per_tensor("scan_input_axes"), per_tensor("scan_input_directions", "directions"), strict=False)
    xs = [_flip_if(x.movedim(axis, 0), flip) for x, (axis, flip) in zip(operands[count:], options, strict=False)]
    states, ys = scan(cell, list(operands[:count]), tuple(xs))
    options = zip(per_tensor("scan_output_axes"), per_tensor("scan_output_directions"), strict=False)
    return [*states, *(_flip_if(y, flip).movedim(0, axis) for y, (axis, flip) in zip(ys, options, strict=False))]


def _flip_if(x: Tensor, backwards: int) -> Tensor:
    return x.flip(0) if backwards else x


@operator("Loop", folds=False)
def loop(call: OpCall, limit: Tensor | None, condition: Tensor | None, *initial: Tensor) -> Sequence[Tensor | Array]:
    steps = None if limit is None else max(math.trunc(_scalar(call, limit)), 0)
    if condition is not None and not _scalar(call, condition):
        steps = 0
    if steps is not None and (is_dynamic(steps) or not 0 < steps <= _MAX_SHORT_LOOP):
        checks = len(active().checks)
        try:
            return _as_scan(call, steps, condition is not None, initial)
        except (NotConstant, ShapeError, _StopsEarly):
            # The body's shapes or its condition change from step to step, so the loop has to be unrolled.
            del active().checks[checks:]  # drop the run-time checks that the abandoned scan added
    return _unrolled(call, steps, condition is not None, initial)


class _StopsEarly(Exception):
    """The loop's condition becomes false before its trip count is reached."""


def _as_scan(call: OpCall, steps: int, conditional: bool, initial: Sequence[Tensor]) -> list[Tensor]:
    def cell(states: Sequence[Tensor], step: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        keep_going, *results = call.run(call["body"], [step, np.array(True), *states])
        if conditional and steps and not _scalar(call, keep_going):
            raise _StopsEarly
        tensors = list(map(as_exact_tensor, results))
        return tensors[: len(initial)], tensors[len(initial) :]

    states, ys = scan(cell, list(initial), arange(steps))
    return [*states, *ys]


def _unrolled(call: OpCall, steps: int | None, conditional: bool, initial: Sequence[Tensor]) -> list[Tensor | Array]:
    states: Sequence[Tensor | Array] = initial
    emitted = []
    for step in itertools.count() if steps is None else range(steps):
        if step == _MAX_UNROLLED_STEPS:
            raise call.unsupported(f"more than {step:,} steps, unless its trip count and its shapes are fixed")
        keep_going, *results = call.run(call["body"], [np.array(step, int64), np.array(True), *states])
        states = results[: len(initial)]
        emitted.append(list(map(as_exact_tensor, results[len(initial) :])))
        if conditional and step + 1 != steps and not _scalar(call, keep_going):
            break
    return [*states, *map(stack, zip(*emitted, strict=True))]


@operator("OptionalHasElement")
def has_element(call: OpCall, x: Tensor | None = None) -> Array:
    return np.array(x is not None)
