"""The device strategy for PyTorch code, which wraps another and converts what goes in and out."""

from collections.abc import Callable, Iterable
from copy import copy
from typing import Any

from gradkiln.frontends.torch.function import TorchFunction, TorchInvocation
from gradkiln.jit.function import CompiledFunction
from gradkiln.jit.strategy import DeviceStrategy


class TorchStrategy(DeviceStrategy):
    """Compiles a PyTorch module, or a method of one, for inference."""

    def __init__(self, inner: DeviceStrategy) -> None:
        self._inner, self.options, self.arena = inner, inner.options, inner.arena

    def __reduce__(self) -> tuple[Any, ...]:
        return TorchStrategy, (copy(self._inner),)

    def compile(self, fn: Callable[..., Any], name: str, roots: Iterable[Any], strict_policy: bool) -> CompiledFunction:
        function = TorchFunction(fn, getattr(fn, "__self__", fn))
        return CompiledTorchFunction(function, self._inner.compile(function.trace, name, function.roots, strict_policy))


class CompiledTorchFunction:
    def __init__(self, function: TorchFunction, inner: CompiledFunction) -> None:
        self._function, self._inner = function, inner

    def prepare(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> TorchInvocation:
        return TorchInvocation(self._inner.prepare(method, *self._function.encode(args, kwargs, lambda x: False)))
