"""Gradients inside a compiled function, as in `torch.autograd`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from gradkiln._dtypes import Array, float32
from gradkiln._errors import ArgumentError, DTypeError, ShapeError, UsageError
from gradkiln._porting import explain_missing_names as _explain_missing_names
from gradkiln.compiler.autodiff import gradients
from gradkiln.graph.node import Node, Operator
from gradkiln.graph.recurrence import Scopes
from gradkiln.ops.batch_split import split_as
from gradkiln.ops.constants import fill
from gradkiln.ops.elementwise import cast
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import Identity, before_overwriting, detach, reshape
from gradkiln.sizes.dims import is_one
from gradkiln.tensors.context import Trace, compiling, gradient_mode, gradients_enabled, recording
from gradkiln.tensors.operands import compute_requires_grad
from gradkiln.tensors.tensor import Tensor, as_tensor

_explain_missing_names(__name__)

__all__ = ["Function", "grad"]


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | Iterator) else [value]


def _as_gradient(trace: Trace, given: Any, of: Node, what: str, may_broadcast: bool = False) -> Node:
    """Check a user's gradient against the node `of`. With `may_broadcast`, broadcast axes are first summed away."""
    node = as_tensor(given)._as_node(trace)
    padded = (1,) * (len(node.shape) - len(of.shape)) + of.shape
    same_rank = len(padded) == len(node.shape)
    if may_broadcast and same_rank and all(is_one(a) or a in (b, 1) for a, b in zip(padded, node.shape, strict=True)):
        node = reshape(reduce("sum", node, [axis for axis, size in enumerate(padded) if is_one(size)]), of.shape)
    if node.shape != of.shape:
        raise ShapeError(f"{what} has shape {node.shape}, but must match a tensor of shape {of.shape}.")
    return cast(node, of.dtype)


def _to_tensor(trace: Trace, node: Node, has_grad_fn: bool) -> Tensor:
    tensor = Tensor._from_node(trace, node)
    tensor._has_grad_fn = has_grad_fn and tensor.is_floating_point()
    return tensor


def grad(
    outputs: Tensor | Sequence[Tensor],
    inputs: Tensor | Sequence[Tensor],
    grad_outputs: Any = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool = False,
) -> tuple[Tensor | None, ...]:
    """Return the gradients of `outputs` with respect to `inputs`, in a compiled function or a trainer's loss function.

    With `create_graph` they can be differentiated again. `retain_graph` has no effect: a trace always keeps its graph.
    """
    outputs, inputs = _as_list(outputs), _as_list(inputs)
    if not only_inputs:
        raise ArgumentError("grad never adds to .grad, so only_inputs must be True.")
    if (trace := compiling()) is None:
        raise UsageError("tensors keep no history outside a compiled function. Call grad in gk.compile or a Trainer.")
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (*outputs, *inputs)):
        raise DTypeError("grad takes float tensors as its outputs and inputs.")
    results = [output._as_node(trace) for output in outputs]
    given = [None] * len(results) if grad_outputs is None else _as_list(grad_outputs)
    if len(given) != len(results):
        raise ArgumentError(f"there are {len(results)} outputs, but {len(given)} grad_outputs.")
    upstreams = []
    for result, upstream in zip(results, given, strict=True):
        if upstream is None and result.size != 1:
            raise ShapeError(f"an output of shape {result.shape} needs grad_outputs. Give one, or sum the output.")
        one = fill(1, result.shape, result.dtype)
        upstreams.append((result, one if upstream is None else _as_gradient(trace, upstream, result, "grad_outputs")))

    targets = [before_overwriting(x._as_node(trace) if x._storage is None else trace.read(x._storage)) for x in inputs]
    if trace.loops and not all(trace.loops[-1] in Scopes().of(target) for target in targets):
        raise UsageError("inside the cell of a scan, grad takes only inputs that come from the cell's state or input.")
    with split_as(None):  # with several devices, the gradient of a broadcast sums over its own shard only
        found = gradients(upstreams, targets, differentiable=create_graph, hooks=trace.gradient_hooks)
    if None in found and not allow_unused:
        raise UsageError(f"the outputs do not depend on input {found.index(None)}. Pass allow_unused=True to get None.")
    return tuple(
        None if node is None else _to_tensor(trace, cast(node if create_graph else detach(node), x.dtype), create_graph)
        for node, x in zip(found, inputs, strict=True)
    )


class FunctionCtx:
    """Carries `saved_tensors`, and any other attributes, from a `Function`'s `forward` to its `backward`."""

    def __init__(self, needs_input_grad: tuple[bool, ...]) -> None:
        self.needs_input_grad = needs_input_grad
        self.saved_tensors: tuple[Any, ...] = ()
        self._non_differentiable: tuple[Tensor, ...] = ()

    def mark_non_differentiable(self, *outputs: Tensor) -> None:
        """Declare that no gradient flows back through these outputs."""
        self._non_differentiable = outputs

    def save_for_backward(self, *tensors: Tensor | None) -> None:
        """Keep tensors for `backward`, which reads them as `saved_tensors`."""
        self.saved_tensors = tensors


@dataclass(frozen=True, eq=False)
class _FunctionCall(Operator):
    """One call of a `Function`.

    Its node sits between the inputs and all outputs, so autodiff reaches it after every output, and `backward` runs
    once with all of their gradients.
    """

    function: type[Function]
    context: FunctionCtx
    trace: Trace
    loops: list[Node]  # the scans that enclose the call
    positions: list[int]  # the indices of the arguments that are float tensors
    outputs: list[Node] = field(default_factory=list)
    upstreams: dict[int, Node] = field(default_factory=dict)  # each output's gradient, by the output's number

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        return float32.type(0)  # the node only orders autodiff, so nothing reads its value

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        with gradient_mode(True), recording(self.trace), self.trace.inside(self.loops):
            known_checks = len(self.trace.checks)
            found = self._run_backward(node)
        if self.loops and len(self.trace.checks) > known_checks:
            raise UsageError(
                f"inside the cell of a scan, {self.function.__name__}.backward cannot use an operation that checks its "
                "data, such as indexing by a tensor. Do that in forward, and save the result."
            )
        return found

    def _run_backward(self, node: Node) -> Sequence[Node | None]:
        upstreams = [self.upstreams.pop(n, fill(0, y.shape, y.dtype)) for n, y in enumerate(self.outputs)]
        given = _as_list(self.function.backward(self.context, *(Tensor._from_node(self.trace, x) for x in upstreams)))
        name, count = self.function.__name__, len(self.context.needs_input_grad)
        if len(given) < count or any(extra is not None for extra in given[count:]):
            raise UsageError(f"{name}.backward must return {count} gradients, one per argument, but gave {len(given)}.")
        convert = partial(_as_gradient, self.trace, may_broadcast=True)
        return [
            None if given[n] is None else convert(given[n], x, f"gradient {n} of {name}.backward")
            for n, x in zip(self.positions, node.inputs, strict=True)
        ]


@dataclass(frozen=True)
class _FunctionOutput(Identity):
    """One output of a `Function`. Its gradient rule hands the incoming gradient to the `_FunctionCall`."""

    number: int

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        call = node.inputs[1]
        assert isinstance(call.op, _FunctionCall)
        call.op.upstreams[self.number] = dy
        return [None, fill(0, call.shape, call.dtype)]


class Function:
    """A function with a custom gradient. A subclass writes static `forward` and `backward`; users call `apply`."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Any:
        """Return a tensor or a tuple of tensors. `ctx.save_for_backward(...)` keeps tensors for `backward`."""
        raise UsageError("a Function needs a forward method.")

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Any:
        """Return a gradient, or None, for each argument of `forward`, given the gradient of each output."""
        raise UsageError("this Function has no backward method, so it cannot be differentiated.")

    @classmethod
    def apply(cls, *args: Any) -> Any:
        """Run `forward` on the arguments, and record `backward` as its gradient."""
        trace = compiling()
        context = FunctionCtx(tuple(bool(trace) and isinstance(x, Tensor) and x.is_floating_point() for x in args))
        positions = [number for number, needed in enumerate(context.needs_input_grad) if needed]
        inputs = [args[number]._as_node(trace) for number in positions]
        with gradient_mode(False):
            has_setup = hasattr(cls, "setup_context")  # then, as in PyTorch, `forward` takes no context
            result = cls.forward(*args) if has_setup else cls.forward(context, *args)
            if has_setup:
                cls.setup_context(context, args, result)  # type: ignore[attr-defined]
        if trace is None or not gradients_enabled.get():
            return result

        op = _FunctionCall(cls, context, trace, trace.loops, positions)
        call = Node(op, inputs, (), float32)
        outputs = list(map(as_tensor, _as_list(result)))
        for number, output in enumerate(outputs):
            value = detach(output._as_node(trace))
            op.outputs.append(Node(_FunctionOutput(number), [value, call], output.shape, output.dtype))
        # A saved output refers to its `_FunctionOutput` node, so that a second derivative goes through `backward` too.
        # Each saved tensor is a new object, which later in-place changes to the original do not reach.
        nodes = {id(output): node for output, node in zip(outputs, op.outputs, strict=True)}
        # A saved input refers to its own node, unless `forward` has changed it in place.
        given = zip(positions, inputs, strict=True)
        nodes |= {id(args[n]): node for n, node in given if args[n]._as_node(trace) is node}
        context.saved_tensors = tuple(
            x if x is None else Tensor._from_node(trace, nodes.get(id(x)) or x._as_node(trace))
            for x in context.saved_tensors
        )
        marked = set(map(id, context._non_differentiable))
        tensors = tuple(
            _to_tensor(trace, detach(node), False)
            if id(output) in marked
            else _to_tensor(trace, node, compute_requires_grad(args))
            for output, node in zip(outputs, op.outputs, strict=True)
        )
        return tensors if isinstance(result, list | tuple) else tensors[0]
