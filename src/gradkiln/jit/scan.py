"""`gk.scan`: checks its arguments, and flattens its nested states, inputs and outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from gradkiln._dtypes import int64
from gradkiln._errors import ArgumentError, DTypeError, RangeError, ShapeError, user_place
from gradkiln.graph.node import Node
from gradkiln.jit import pytree
from gradkiln.jit.layers import replaceable
from gradkiln.jit.scan_loops import record_loop, run_step_by_step
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import cast
from gradkiln.ops.indexing import as_indices, out_of_range
from gradkiln.tensors.context import active, compiling
from gradkiln.tensors.functions import stack
from gradkiln.tensors.tensor import Tensor, apply, as_tensor


class _Tree:
    """Tensors nested in tuples, lists and dicts. None may stand for any of them."""

    def __init__(self, value: Any) -> None:
        self.structure, leaves = pytree.flatten(value)
        self.present = [leaf is not None for leaf in leaves]
        self.tensors = [_strongly_typed(as_tensor(leaf)) for leaf in leaves if leaf is not None]

    def with_tensors(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        return pytree.unflatten(self.structure, (next(remaining) if present else None for present in self.present))

    def __str__(self) -> str:
        return str(self.with_tensors([f"{x.dtype}{list(x.shape)}" for x in self.tensors])).replace("'", "")  # type: ignore[misc]

    def matches(self, other: "_Tree") -> bool:
        """Tell whether both have the same nesting, shapes and types. A list matches a tuple."""
        ours, theirs = (
            (_nesting(tree.structure), tree.present, [(x.shape, x.dtype) for x in tree.tensors])
            for tree in (self, other)
        )
        return ours == theirs


def _strongly_typed(x: Tensor) -> Tensor:
    """Give a weak scalar the trace's float type, since a state needs a fixed type before its first use."""
    return apply(lambda node: cast(node, active().float_type), x) if x._weak_type else x


def _in_order_of(like: Any, value: Any) -> Any:
    """Return `value` with the keys of each dict in the order that they have in `like`."""
    if isinstance(like, dict) and isinstance(value, dict) and like.keys() == value.keys():
        return {key: _in_order_of(like[key], value[key]) for key in like}
    if isinstance(like, tuple | list) and isinstance(value, tuple | list) and len(like) == len(value):
        return tuple(map(_in_order_of, like, value))
    return value


def _nesting(structure: Any) -> Any:
    """Return a pytree structure without its container types."""
    return structure and (structure[1], tuple(map(_nesting, structure[2])))


def checked_lengths(lengths: Any, steps: int, batch: int) -> Tensor:
    """Return the lengths as int64. A length outside `0..steps` stops the run before it writes any state."""
    place = user_place()

    def make_error(length: int) -> Exception:
        return RangeError(
            f"a length must lie between 0 and the {steps} steps of the input, but one is {length}.", place
        )

    def check(given: Node) -> Node:
        if given.shape != (batch,):
            raise ShapeError(f"lengths needs one number for each of {batch} sequences, but has shape {given.shape}.")
        if not batch:
            return fill(0, given.shape, int64)
        active().checks.append(out_of_range(as_indices("lengths", given), 0, steps + 1, make_error))
        return cast(given, int64)

    listed = isinstance(lengths, list | tuple) and any(isinstance(length, Tensor) for length in lengths)
    return apply(check, stack(lengths) if listed else as_tensor(lengths))


def _common_size(what: str, tensors: Sequence[Tensor], axis: int, meaning: str) -> int:
    size, *others = (x.shape[axis] if x.ndim > axis else None for x in tensors)
    if size is None or any(other != size for other in others):
        raise ShapeError(f"{what} must have {meaning}, but the shapes are {[x.shape for x in tensors]}.")
    return size


@replaceable
def scan(
    cell: Callable[[Any, Any], tuple[Any, Any]], state: Any, xs: Any, *, lengths: Any = None, reverse: bool = False
) -> tuple[Any, Any]:
    """Loop over axis 0 of `xs` with `cell(state, x) -> (state, y)`, and return the last state and the stacked `y`.

    States, inputs and outputs are tensors, or tuples, lists and dicts of them. With `reverse` the loop runs from the
    last step to the first, and each `y` stays at the step of its `x`.

    With `lengths`, the batch is axis 0 of each state and axis 1 of `xs`. Row `b` takes part in steps below
    `lengths[b]` only: in the others it keeps its state and emits zeros.
    """
    if not callable(cell):
        raise DTypeError(f"scan needs a function or a module as its cell, but got a {type(cell).__name__}.")
    if not isinstance(reverse, bool):
        raise DTypeError(f"reverse must be True or False, but is {reverse!r}.")
    states, inputs = _Tree(state), _Tree(xs)
    if not inputs.tensors:
        raise ArgumentError("scan counts its steps along xs, so it needs a tensor there, such as gk.arange(steps).")
    if isinstance(xs, list) and not all(x.ndim for x in inputs.tensors):
        raise ShapeError(
            "scan reads a list in xs as several inputs, each with the steps along axis 0. Use gk.tensor(xs)."
        )
    steps = _common_size("each tensor in xs", inputs.tensors, 0, "the same number of steps along axis 0")
    if lengths is not None:
        batch = _common_size("with lengths, each tensor in xs", inputs.tensors, 1, "the same batch along axis 1")
        lengths = checked_lengths(lengths, steps, batch)
        _require_rows("state", states, batch)
    outputs = _Tree(None)

    def step(old: Sequence[Tensor], x: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        nonlocal outputs
        result = cell(states.with_tensors(old), inputs.with_tensors(x))
        if not isinstance(result, tuple | list) or len(result) != 2:
            found = f"{len(result)} values" if isinstance(result, tuple | list) else f"a {type(result).__name__}"
            raise DTypeError(f"a cell must return (state, y), but this one returns {found}. Either may be None.")
        new, outputs = _Tree(_in_order_of(state, result[0])), _Tree(result[1])
        if not new.matches(states):
            raise ShapeError(f"a cell must return a state like the one it is given, {states}, but returns {new}.")
        if lengths is not None:
            _require_rows("output", outputs, batch)
        return new.tensors, outputs.tensors

    run = record_loop if compiling() and steps else run_step_by_step
    finals, ys = run(step, states.tensors, inputs.tensors, lengths, reverse)
    return states.with_tensors(finals), outputs.with_tensors(ys)


def _require_rows(what: str, tree: _Tree, batch: int) -> None:
    if any(x.shape[:1] != (batch,) for x in tree.tensors):
        raise ShapeError(f"with lengths, each {what} of a cell needs the batch of {batch} as axis 0, but got {tree}.")
