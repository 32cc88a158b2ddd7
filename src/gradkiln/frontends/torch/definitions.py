"""Our own definitions of operators in terms of PyTorch's others, for those that need strides or real memory."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from gradkiln.frontends.torch.layouts import Layout
from gradkiln.frontends.torch.symints.nodes import to_symbolic
from gradkiln.ops.promotion import common_shape
from gradkiln.sizes.dims import same_shape

aten = torch.ops.aten


def _as_strided_scatter(
    x: torch.Tensor, source: torch.Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> torch.Tensor:
    """Lay a copy of `x` out in new memory as it lies in its own, and write through the strides there."""
    is_expanded = any(step == 0 and length > 1 for length, step in zip(x.shape, x.stride(), strict=True))
    whole = Layout.dense(x.shape, x.dtype, x.device) if is_expanded else Layout.of(x)
    part = Layout(tuple(size), tuple(stride), whole.offset if storage_offset is None else storage_offset, x.dtype)
    memory = x.new_zeros(max(layout.offset + layout.span for layout in (whole, part)))
    result = memory.as_strided(whole.shape, whole.strides, whole.offset).copy_(x)
    memory.as_strided(part.shape, part.strides, part.offset).copy_(source)
    return result.clone()


def _tensor_split(x: torch.Tensor, places: torch.Tensor, dim: int = 0) -> Any:
    """Read the places one by one, which works if they are known. PyTorch's definition reads their memory."""
    return x.tensor_split([int(place) for place in places] if places.ndim else int(places), dim)


def _broadcast_tensors(tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    shape = common_shape("broadcast_tensors", [Layout.of(x).shape for x in tensors])
    return [x if same_shape(Layout.of(x).shape, shape) else x.expand([*map(to_symbolic, shape)]) for x in tensors]


def _with_bias(gates: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return gates if bias is None else gates + bias


# PyTorch's cells call the next two on a card. Their last result is read only by its own backward pass.


def _lstm_gates(x: torch.Tensor, h: torch.Tensor, c: torch.Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    write, forget, candidate, read = (_with_bias(x, x_bias) + _with_bias(h, h_bias)).chunk(4, 1)
    c = forget.sigmoid() * c + write.sigmoid() * candidate.tanh()
    return read.sigmoid() * c.tanh(), c, c.new_zeros(0)


def _gru_gates(x: torch.Tensor, h: torch.Tensor, state: torch.Tensor, x_bias: Any = None, h_bias: Any = None) -> Any:
    (x_reset, x_keep, x_new), (h_reset, h_keep, h_new) = (
        _with_bias(*p).chunk(3, 1) for p in ((x, x_bias), (h, h_bias))
    )
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new), state.new_zeros(0)


DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten._thnn_fused_gru_cell.default: _gru_gates,
    aten._thnn_fused_lstm_cell.default: _lstm_gates,
    aten.as_strided_scatter.default: _as_strided_scatter,
    aten.polygamma_.default: lambda x, n: x.copy_(x.polygamma(n)),  # Its functional form takes n first.
    aten.tensor_split.tensor_indices_or_sections: _tensor_split,
}
# PyTorch's own definitions of these would make constants of run-time sizes, or guard that they are not 1.
DYNAMIC_DEFINITIONS: dict[Any, Callable[..., Any]] = {
    aten.broadcast_tensors.default: _broadcast_tensors,
    aten.unsafe_chunk.default: lambda x, chunks, dim=0: x.unsafe_split(-(-x.shape[dim] // chunks), dim),
}
