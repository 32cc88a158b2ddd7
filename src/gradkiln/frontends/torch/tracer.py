"""Intercepts what PyTorch code does with tensors, and records it in a trace."""

import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from gradkiln import _debug
from gradkiln._errors import UsageError, current_layer, user_frame
from gradkiln._system import ForkSafeLock
from gradkiln.frontends.torch import autocast, causal_hint, concrete, function_calls, gradients, packing
from gradkiln.frontends.torch.data_assignment import DataAssignments
from gradkiln.frontends.torch.dispatch import Dispatcher
from gradkiln.frontends.torch.keys import global_keys
from gradkiln.frontends.torch.layouts import items_of, map_nested
from gradkiln.frontends.torch.modes import has_custom_saving, modes_for_tracing, script_guard
from gradkiln.frontends.torch.sizes.calls import pin_sizes
from gradkiln.frontends.torch.state import TorchState
from gradkiln.frontends.torch.symints.nodes import SYMBOLIC_TYPES
from gradkiln.frontends.torch.symints.numbers import for_user
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.sizes.scope import has_symbols
from gradkiln.tensors.context import Trace, gradient_mode, recording
from gradkiln.tensors.torch_memory import torch_view

_Keys, _functorch = torch._C.DispatchKey, torch._C._functorch
# Below autograd, composite operators such as `linear` and `scaled_dot_product_attention` arrive whole.
_AUTOGRAD = torch._C.DispatchKeySet(_Keys.AutogradFunctionality).add(_Keys.AutogradOther).add(_Keys.ADInplaceOrView)
_MODULE_CALL = torch.nn.Module._call_impl.__code__

# A trace changes globals of PyTorch, so only one thread at a time has one.
_one_at_a_time = ForkSafeLock()


class Tracer:
    """Traces PyTorch code into `trace`. `layers` names modules by id, and `reported` has the host calls warned of."""

    def __init__(self, trace: Trace, layers: Mapping[int, str], reported: set[str]) -> None:
        self.trace, self.state = trace, TorchState(trace.device)
        # Whether a backward pass that is being recorded will itself be differentiated.
        self.creates_graph = False
        self._layers, self._reported, self._dispatcher = layers, reported, Dispatcher(self)
        self.stride_reads, self.copies = self._dispatcher.stride_reads, self._dispatcher.copies
        self.assignments = DataAssignments(self)
        self._hooked: set[int] = set()
        self._scripted: set[int] = set()
        trace.generator = global_keys

    @contextmanager
    def tracing(self, *, grad: bool) -> Iterator[None]:
        """Run the user's code in this block. With `grad`, gradients are enabled in it."""
        with ExitStack() as stack:
            with recording():  # Nothing here needs guards.
                stack.enter_context(_one_at_a_time.lock)
                stack.enter_context(function_calls.diverted(self))
                stack.enter_context(
                    modes_for_tracing(grad=grad, on_card=getattr(self.trace.device, "type", "") == "cuda")
                )
                stack.enter_context(_FunctionMode(self))
                stack.enter_context(self.intercepting())
            yield

    @contextmanager
    def intercepting(self) -> Iterator[None]:
        with torch._C._ExcludeDispatchKeyGuard(_AUTOGRAD), _DispatchMode(self):
            yield

    @contextmanager
    def suspended(self) -> Iterator[None]:
        """Run gradkiln's own code in this block: it sees real tensors as they are, and records under their layer."""
        with recording(), torch._C.DisableTorchFunction(), torch.utils._python_dispatch._disable_current_modes():
            token = current_layer.set(self._layer())
            try:
                with gradient_mode(torch.is_grad_enabled()):
                    yield
            finally:
                current_layer.reset(token)

    def _layer(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            if frame.f_code is _MODULE_CALL:
                self._guard_if_scripted(module := frame.f_locals["self"])
                if (name := self._layers.get(id(module))) is not None:
                    return name
            frame = frame.f_back
        return current_layer.get()

    def _guard_if_scripted(self, module: torch.nn.Module) -> None:
        if isinstance(module, torch.jit.ScriptModule) and self.trace.observer and id(module) not in self._scripted:
            self._scripted.add(id(module))
            for part in module.modules():
                self.trace.observer.guards.expect("an attribute of a scripted module", script_guard(part))

    def dispatch(self, op: Any, args: Any, kwargs: Any) -> Any:
        with self.suspended():
            if op.namespace == "profiler":  # These only label a stretch of time, and take no tensor.
                return op(*args, **kwargs)
            self.assignments.note_reads(args)
            if self.trace.observer and torch.is_grad_enabled() and has_custom_saving():
                raise UsageError(_SAVING)
            with autocast.inside(op, args, kwargs):
                result = self._dispatcher(op, args, kwargs)
            if op.is_view:
                self.assignments.note_views(items_of(TracedTensor, result))
            return result

    def value_of(self, tensor: torch.Tensor) -> TracedValue:
        """Return what a PyTorch tensor stands for. A real one becomes a part of the program's state."""
        if isinstance(tensor, TracedTensor):
            if tensor.requires_grad and not tensor._value.tensor.requires_grad:
                tensor._value.tensor.requires_grad_()  # As after `torch.zeros(3, requires_grad=True)`.
            return tensor._value
        if tensor.grad_fn is not None and torch.is_grad_enabled():
            raise UsageError(
                "a tensor was computed outside the compiled function from others that require gradients, which "
                "would get none.\nCompute it inside the function, or use its detach()."
            )
        value = self.state.value_of(tensor)
        if tensor.requires_grad and id(tensor) not in self._hooked:
            self._hooked.add(id(tensor))
            gradients.add_parameter_hooks(self, tensor, value)
        return value

    def report_host_call(self, called: str, lacking: str) -> None:
        if called not in self._reported:
            self._reported.add(called)
            part = "" if called == lacking else f", which {called} calls"
            warnings.warn(
                f"gradkiln has no kernel for {lacking}{part}, so that operator runs in PyTorch. "
                "The results are the same, but the step is slower.",
                RuntimeWarning,
                stacklevel=user_frame()[1] + 1,
            )


class _DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Dynamo does not run under a mode anyway, and importing it takes a second.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(op, torch._ops.HigherOrderOperator):
            _refuse(f"The higher-order operator {op.name()}", _CONTROL_FLOW)
        return self._tracer.dispatch(op, args, kwargs or {})


class _FunctionMode(TorchFunctionMode):
    """Handles the functions of tensors that call no operator."""

    def __init__(self, tracer: Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or {}
        if (transform := _functorch.peek_interpreter_stack()) and transform.key() != _functorch.TransformType.Vmap:
            _refuse("Differentiation by torch.func", "Use torch.autograd.grad, with create_graph=True.")
        # Python can read the shape or type of a real tensor without any operator seeing it.
        if args and _is_real(args[0]) and args[0] not in tracer.state:
            with tracer.suspended():
                tracer.state.add(args[0])
        if handler := _HANDLERS.get(function):
            function = partial(handler, tracer)
        if not has_symbols():
            return function(*args, **kwargs)
        try:
            return for_user(function(*args, **kwargs))
        except Exception:
            # Parts of PyTorch take only plain sizes. The caller might catch the error, and go on in another way.
            if not _debug.enabled("strict_sizes"):
                with tracer.suspended():
                    pin_sizes(map_nested(_unwrapped, (args, kwargs)))
            raise


def _unwrapped(value: Any) -> Any:
    while isinstance(value, torch.Tensor) and _functorch.is_functorch_wrapped_tensor(value):
        value = _functorch.get_unwrapped(value)
    return value


def _is_real(value: Any) -> bool:
    """Return whether a value is a tensor with memory. Under `torch.vmap`, a plain tensor may wrap a traced one."""
    is_plain = isinstance(value, torch.Tensor) and type(value) is not TracedTensor
    return is_plain and not _functorch.is_functorch_wrapped_tensor(value)


def _on_values(function: Callable[..., Any], tracer: Tracer, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    with tracer.suspended():
        result = function(torch_view(concrete.concrete(tracer.value_of(tensor).tensor), tensor.dtype), *args, **kwargs)
    if hasattr(result, "flags"):
        result.flags.writeable = False  # It is a copy, so a write would not reach the tensor.
    return result


def _set_requires_grad(tracer: Tracer, tensor: torch.Tensor, requires_grad: bool = True) -> torch.Tensor:
    with tracer.suspended():
        if not isinstance(tensor, TracedTensor):
            return tensor.requires_grad_(requires_grad)
        torch.Tensor.requires_grad_(tensor, requires_grad)
        tensor._value.tensor.requires_grad_(requires_grad)
    return tensor


def _from_items(make: Callable[..., Any], tracer: Tracer, *args: Any, **kwargs: Any) -> Any:
    """Handle `torch.tensor([a, b])`, which would read the memory of the tensors in the list, or the sizes' values."""
    if not (args and not isinstance(args[-1], torch.Tensor) and items_of((torch.Tensor, *SYMBOLIC_TYPES), args[-1])):
        return make(*args, **kwargs)
    requires_grad = kwargs.pop("requires_grad", False)

    def stacked(data: Any) -> torch.Tensor:
        if isinstance(data, list | tuple):
            return torch.stack(list(map(stacked, data)))
        if isinstance(data, torch.Tensor):
            return data.detach().reshape(()).to(kwargs.get("dtype") or data.dtype)
        if isinstance(data, SYMBOLIC_TYPES):
            return (args[0].new_full if args[:-1] else torch.full)((), data, **kwargs)
        return make(*args[:-1], data, **kwargs)

    result = stacked(args[-1]).to(kwargs.get("dtype") or (args[0].dtype if args[:-1] else None))
    return _set_requires_grad(tracer, result) if requires_grad else result


def _refuse(what: str, advice: str, *arguments: Any, **keywords: Any) -> NoReturn:
    raise UsageError(f"{what} cannot be used inside a compiled function.\n{advice}")


def _printed(tracer: Tracer, tensor: torch.Tensor, **options: Any) -> str:
    return f"tensor(traced, size={tuple(tensor.shape)}, dtype={tensor.dtype})"


_Tensor = torch.Tensor
_BACKWARD = "Return the loss, and the trainer differentiates it. For other gradients, use torch.autograd.grad."
_CONTROL_FLOW = 'Write it with torch.where or a Python loop, or use torch.compile(model, backend="gradkiln").'
_SAVING = (
    "saved_tensors_hooks may change what the backward pass reads, but a compiled step keeps its activations itself.\n"
    "Remove the hooks, or call that part of the model in plain PyTorch."
)
_ADDRESS = "A traced tensor has no memory. Wrap native code in torch.library.custom_op, which then runs as a host call."
_HANDLERS: dict[Any, Callable[..., Any]] = {
    **{method: partial(_on_values, method) for method in (_Tensor.tolist, _Tensor.numpy, _Tensor.__array__)},
    **{make: partial(_from_items, make) for make in (torch.tensor, torch.as_tensor, _Tensor.new_tensor)},
    _Tensor.__bool__: causal_hint.truth_of,
    _Tensor.__repr__: _printed,
    _Tensor.__deepcopy__: lambda tracer, tensor, memo: tensor.detach().clone(),
    _Tensor.data.__get__: lambda tracer, tensor: tensor.detach(),
    _Tensor.data.__set__: lambda tracer, tensor, new: tracer.assignments.assign(tensor, new),
    _Tensor.requires_grad_: _set_requires_grad,
    _Tensor.register_hook: gradients.register_hook,
    torch.autograd.grad: gradients.grad,
    torch._pack_padded_sequence: packing.pack,
    _Tensor.size: packing.size_of,
    _Tensor.backward: partial(_refuse, "backward()", _BACKWARD),
    torch.autograd.backward: partial(_refuse, "backward()", _BACKWARD),
    _Tensor.retain_grad: partial(_refuse, "retain_grad()", _BACKWARD),
    _Tensor.grad.__get__: partial(_refuse, "A tensor's .grad", _BACKWARD),
    _Tensor.grad.__set__: partial(_refuse, "A tensor's .grad", _BACKWARD),
    _Tensor.data_ptr: partial(_refuse, "data_ptr()", _ADDRESS),
    _Tensor.__dlpack__: partial(_refuse, "DLPack", _ADDRESS),
}
if hasattr(torch.ops.aten, "shallow_copy_data_"):  # Newer versions of Dynamo spell `x.data = y` like this.
    _HANDLERS[torch.ops.aten.shallow_copy_data_] = _HANDLERS[_Tensor.data.__set__]
