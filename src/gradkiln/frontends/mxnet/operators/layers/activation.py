"""Activations and dropout."""

from collections.abc import Callable
from typing import Literal

from gradkiln._dtypes import Shape, arithmetic_type
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.mxnet.operators.checks import data_axis
from gradkiln.frontends.mxnet.registry import Attributes, Ints, operator
from gradkiln.nn import functional as F
from gradkiln.nn.functional.arguments import require_fraction
from gradkiln.tensors.creation import rand
from gradkiln.tensors.functions import where
from gradkiln.tensors.tensor import Tensor

_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "sigmoid": F.sigmoid,
    "tanh": F.tanh,
    "softrelu": F.softplus,
    "softsign": F.softsign,
    "log_sigmoid": F.logsigmoid,
    "mish": F.mish,
}


@operator("Activation", same_shape=True)
def activation(
    data: Tensor, *, act_type: Literal["relu", "sigmoid", "tanh", "softrelu", "softsign", "log_sigmoid", "mish"]
) -> Tensor:
    """Apply the activation `act_type`. `softrelu` is `log(1 + exp(data))`."""
    return _ACTIVATIONS[act_type](data)


def _slope_shape(attributes: Attributes, data: Shape) -> dict[str, Shape]:
    return {"gamma": data[1:2] or data} if attributes.act_type == "prelu" else {}


def _learned_slopes(data: Tensor, gamma: Tensor) -> Tensor:
    """Return `gamma` shaped to broadcast over the batch and channel axes of `data`."""
    leading = data.shape[:2]
    shape = (1,) * (len(leading) - gamma.ndim) + gamma.shape
    if len(shape) > len(leading) or any(size != 1 and size != full for size, full in zip(shape, leading, strict=True)):
        raise ShapeError(f"LeakyReLU has a gamma of shape {gamma.shape}, which does not fit channels of {data.shape}.")
    return gamma.reshape(shape + (1,) * (data.ndim - len(shape)))


@operator(
    "LeakyReLU",
    inputs=lambda attributes: ("data", "gamma") if attributes.act_type == "prelu" else ("data",),
    shapes=_slope_shape,
    weights=("gamma",),
)
def leaky_relu(
    data: Tensor,
    gamma: Tensor | None = None,
    *,
    act_type: Literal["leaky", "prelu", "rrelu", "elu", "selu", "gelu"] = "leaky",
    slope: float = 0.25,
    lower_bound: float = 0.125,
    upper_bound: float = 0.334,
    training: bool = False,
) -> Tensor:
    """Apply a rectifier. `prelu` has a slope per channel or one for all, and `rrelu` draws slopes while training."""
    if act_type == "prelu":
        if gamma is None:
            raise ArgumentError('LeakyReLU with act_type="prelu" needs the input gamma.')
        return where(data > 0, data, data * _learned_slopes(data, gamma))
    if act_type == "rrelu" and training:
        slopes = rand(data.shape, dtype=arithmetic_type(data.dtype)) * (upper_bound - lower_bound) + lower_bound
        return where(data > 0, data, (data * slopes).to(data.dtype))
    if act_type in ("leaky", "rrelu"):
        return F.leaky_relu(data, slope if act_type == "leaky" else (lower_bound + upper_bound) / 2)
    return F.elu(data, slope) if act_type == "elu" else F.selu(data) if act_type == "selu" else F.gelu(data)


@operator("Dropout", same_shape=True, hints=("cudnn_off",))
def dropout(
    data: Tensor,
    *,
    p: float = 0.5,
    mode: Literal["training", "always"] = "training",
    axes: Ints = (),
    training: bool = False,
) -> Tensor:
    """Zero random elements, with one draw for all elements along `axes`. The draws differ from MXNet's."""
    require_fraction("the p of Dropout", p)
    shared = {data_axis("Dropout", axis, data.shape) for axis in axes}
    if p == 0 or not (training or mode == "always"):
        return data.clone()
    if not shared:
        return F.dropout(data, p)
    return data * F.dropout(data.new_ones([1 if axis in shared else size for axis, size in enumerate(data.shape)]), p)
