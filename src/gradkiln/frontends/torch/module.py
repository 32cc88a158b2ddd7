"""`TorchModule`, which shows a PyTorch module's weights and modes to the parts of gradkiln that take an `nn.Module`."""

from collections.abc import Iterator
from typing import Any

import torch

from gradkiln.frontends.torch.function import CardWeight
from gradkiln.nn.module import Module
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.torch_tensor import shared


class TorchModule(Module):
    def __init__(self, source: torch.nn.Module) -> None:
        self.source = source
        self._on_card = next(iter(CardWeight(source)), None)  # This gives MPI ranks their default device.

    @property
    def training(self) -> bool:  # type: ignore[override]
        return bool(self.source.training)

    def train(self, mode: bool = True) -> Any:
        self.source.train(mode)
        return self

    def modules(self) -> Iterator[Any]:
        return self.source.modules()

    def _named(self, kind: type, prefix: str, recurse: bool, remove_duplicate: bool) -> Iterator[tuple[str, Any]]:
        named = self.source.named_parameters if kind is Parameter else self.source.named_buffers
        return ((name, shared(tensor)) for name, tensor in named(prefix, recurse, remove_duplicate))
