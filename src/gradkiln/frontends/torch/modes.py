"""PyTorch's global modes: those that a trace sets and restores, and those that a program depends on."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from gradkiln.frontends.torch import autocast

_functorch, _autograd = torch._C._functorch, torch._C._autograd


@contextmanager
def modes_for_tracing(*, grad: bool, on_card: bool) -> Iterator[None]:
    """Set the modes for a trace. A graph from Dynamo enters modes by plain calls, so an error would leave them on."""
    with ExitStack() as stack:
        # Libraries ask `torch.compiler.is_compiling()` before they look at a tensor's values to take a short cut.
        if hasattr(torch.compiler, "_compile_session_context"):
            stack.enter_context(torch.compiler._compile_session_context())
        else:  # GPU machines often come with an older PyTorch, on which benchmarks/gpu.py must run too.
            stack.callback(setattr, torch.compiler, "_is_compiling_flag", torch.compiler._is_compiling_flag)
            torch.compiler._is_compiling_flag = True
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.set_grad_enabled(grad))
        stack.enter_context(torch.jit.optimized_execution(False))  # TorchScript must not fuse operators.
        if "torch._dynamo" in sys.modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(autocast.set_to(autocast.state()))
        if on_card:  # Without cuDNN, PyTorch calls the operators that it does on the CPU, and moves no weights.
            stack.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
            torch._C._set_cudnn_enabled(False)
        stack.callback(_leave_autocast_blocks, _autocast_depth())
        stack.callback(_functorch.pop_dynamic_layer_stack_and_undo_to_depth, _functorch.get_dynamic_layer_stack_depth())
        if _autograd._saved_tensors_hooks_is_enabled():
            stack.callback(_autograd._saved_tensors_hooks_enable)
        yield


def has_custom_saving() -> bool:
    """Return whether hooks on saved tensors are set, other than PyTorch's own, which give back the same values."""
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    return bool(hooks) and getattr(hooks[0], "__module__", "") not in ("torch.utils.checkpoint", "torch.autograd.graph")


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def _leave_autocast_blocks(depth: int) -> None:
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()


def script_guard(module: torch.jit.ScriptModule) -> Callable[[], bool]:
    """Return a check of a scripted module's attributes, which TorchScript reads where no observer sees it."""
    native = module._c
    names = list(torch._C.ConcreteModuleType.from_jit_type(native._type()).get_attributes())

    def read() -> list[Any]:
        return [_comparable(native.getattr(name)) for name in names]

    before = read()
    return lambda: read() == before


def _comparable(value: Any) -> Any:
    if isinstance(value, list | tuple | dict):
        return list(map(_comparable, value.items() if isinstance(value, dict) else value))
    return value._cdata if isinstance(value, torch.Tensor) else value
