"""Gives Python the value of a traced tensor, where that does not depend on the batch."""

from functools import partial
from typing import Any

import numpy as np

from gradkiln._dtypes import Array
from gradkiln._errors import UsageError
from gradkiln.graph.graph import Input
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import Fill
from gradkiln.ops.random import Uniform
from gradkiln.ops.views import Identity, Reshape
from gradkiln.runtime.storage import Storage
from gradkiln.sizes.dims import is_one
from gradkiln.sizes.evaluation import with_numbers
from gradkiln.sizes.scope import has_symbols, pin_all
from gradkiln.tensors.context import active
from gradkiln.tensors.tensor import Tensor

_WAY_ON = 'or use torch.compile(model, backend="gradkiln"), which runs such code in PyTorch.'
BRANCH = (
    "Python reads the value of a tensor that is not known until the step runs, as in a branch on data.\n"
    f"Choose between values with torch.where, return the tensor and look at it outside, {_WAY_ON}"
)
SHAPE = (
    "the shape of a result depends on the values in a tensor, which are not known until the step runs.\n"
    f"Keep the shape and mask the unwanted elements, with torch.where or ignore_index, {_WAY_ON}"
)
_RANDOM = (
    "Python branches on a random number, as LayerDrop does, which would happen only once, while compiling.\n"
    f"Set that probability to 0, choose between values with torch.where, {_WAY_ON}"
)


class DataDependenceError(UsageError):
    """Python needs a value that only a run can compute."""


def is_constant(tensor: Tensor) -> bool:
    return not any(isinstance(x.op, Input) for x in ancestors([tensor._as_node(active())]))


def sizes_under(tensor: Tensor) -> list[Any]:
    """Return the run-time sizes that a tensor's shape or elements depend on."""
    found: list[Any] = []

    def note(number: Any) -> Any:
        found.append(number)
        return number

    if has_symbols():
        with_numbers(tuple((x.shape, x.op) for x in ancestors([tensor._as_node(active())])), note)
    return found


def concrete(tensor: Tensor, problem: str = BRANCH) -> Array:
    """Return the elements of a tensor that depends on constants and state alone. A guard checks those from state."""
    trace = active()
    node = tensor._as_node(trace)
    storages = {state: storage for storage, state in trace.states.items()}
    inputs = [x for x in ancestors([node]) if isinstance(x.op, Input)]
    if all(x in storages for x in inputs):
        pin_all(sizes_under(tensor))
    if inputs and all(x in storages for x in inputs) and trace.observer:
        compute = partial(_from_state, node, {x: storages[x] for x in inputs})
        value = compute()
        label = "the value of a buffer or parameter that Python reads"
        trace.observer.guards.expect(label, lambda: compute().tobytes() == value.tobytes())
        trace.observer.guards.pinned.update(storages[x] for x in inputs)
        return value
    if not inputs:
        return _from_state(node, {})
    if (draw := _compared_draw(node)) is None:
        raise DataDependenceError(problem)
    # A comparison with a draw is monotonic, so it is constant if it agrees at both ends of the draw's range.
    ends = (np.full(draw.shape, end, draw.dtype) for end in (0, 1 - np.finfo(draw.dtype).epsneg))
    low, high = (evaluate([node], {draw: end})[0] for end in ends)
    if low != high:
        raise DataDependenceError(_RANDOM)
    return low


def _from_state(node: Node, storages: dict[Node, Storage]) -> Array:
    return np.array(evaluate([node], {x: storage.array for x, storage in storages.items()})[0], order="C")


def _compared_draw(node: Node) -> Node | None:
    """Return the single uniform draw that `node` compares with a number, as in `rand([]) < p`, if that is all."""
    node = _unwrapped(node)
    if not is_one(node.size) or node.op not in (ew.less, ew.less_equal):
        return None
    others = [x for x in map(_unwrapped, node.inputs) if not isinstance(x.op, Fill)]
    return others[0] if len(others) == 1 and isinstance(others[0].op, Uniform) else None


def _unwrapped(node: Node) -> Node:
    while isinstance(node.op, Identity | Reshape):
        node = node.inputs[0]
    return node
