"""Activations as layers."""

from collections.abc import Callable
from typing import Any

from gradkiln.nn.functional import activation as F
from gradkiln.nn.layers.common import Settings, checked_sizes
from gradkiln.nn.module import Module
from gradkiln.runtime.device import Device
from gradkiln.tensors.creation import full
from gradkiln.tensors.parameter import Parameter
from gradkiln.tensors.tensor import Tensor, TensorLike


class _Activation(Settings):
    """Holds a function's settings as attributes of the same names."""

    _function: Callable[..., Tensor]

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self._settings = tuple(settings)
        for name, value in settings.items():
            setattr(self, name, value)

    def forward(self, input: TensorLike) -> Tensor:
        return type(self)._function(input, **{name: getattr(self, name) for name in self._settings})


class ReLU(_Activation):
    """`F.relu`"""

    _function = staticmethod(F.relu)

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class ReLU6(_Activation):
    """`F.relu6`"""

    _function = staticmethod(F.relu6)

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class Hardtanh(_Activation):
    """`F.hardtanh`"""

    _function = staticmethod(F.hardtanh)

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__(min_val=min_val, max_val=max_val, inplace=inplace)


class LeakyReLU(_Activation):
    """`F.leaky_relu`"""

    _function = staticmethod(F.leaky_relu)

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__(negative_slope=negative_slope, inplace=inplace)


class Threshold(_Activation):
    """`F.threshold`"""

    _function = staticmethod(F.threshold)

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__(threshold=threshold, value=value, inplace=inplace)


class ELU(_Activation):
    """`F.elu`"""

    _function = staticmethod(F.elu)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class CELU(_Activation):
    """`F.celu`"""

    _function = staticmethod(F.celu)

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__(alpha=alpha, inplace=inplace)


class SELU(_Activation):
    """`F.selu`"""

    _function = staticmethod(F.selu)

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class GELU(_Activation):
    """`F.gelu`"""

    _function = staticmethod(F.gelu)

    def __init__(self, approximate: str = "none") -> None:
        super().__init__(approximate=approximate)


class SiLU(_Activation):
    """`F.silu`"""

    _function = staticmethod(F.silu)

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class Mish(_Activation):
    """`F.mish`"""

    _function = staticmethod(F.mish)

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class GLU(_Activation):
    """`F.glu`"""

    _function = staticmethod(F.glu)

    def __init__(self, dim: int = -1) -> None:
        super().__init__(dim=dim)


class Sigmoid(_Activation):
    """`F.sigmoid`"""

    _function = staticmethod(F.sigmoid)

    def __init__(self) -> None:
        super().__init__()


class LogSigmoid(_Activation):
    """`F.logsigmoid`"""

    _function = staticmethod(F.logsigmoid)

    def __init__(self) -> None:
        super().__init__()


class Hardsigmoid(_Activation):
    """`F.hardsigmoid`"""

    _function = staticmethod(F.hardsigmoid)

    def __init__(self, inplace: bool = False, *, slope: float = 1 / 6, offset: float = 0.5) -> None:
        super().__init__(inplace=inplace, slope=slope, offset=offset)


class Hardswish(_Activation):
    """`F.hardswish`"""

    _function = staticmethod(F.hardswish)

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(inplace=inplace)


class Softplus(_Activation):
    """`F.softplus`"""

    _function = staticmethod(F.softplus)

    def __init__(self, beta: float = 1.0, threshold: float = 20.0, *, scale: float | None = None) -> None:
        super().__init__(beta=beta, threshold=threshold, scale=scale)


class Softsign(_Activation):
    """`F.softsign`"""

    _function = staticmethod(F.softsign)

    def __init__(self) -> None:
        super().__init__()


class Tanh(_Activation):
    """`F.tanh`"""

    _function = staticmethod(F.tanh)

    def __init__(self) -> None:
        super().__init__()


class Tanhshrink(_Activation):
    """`F.tanhshrink`"""

    _function = staticmethod(F.tanhshrink)

    def __init__(self) -> None:
        super().__init__()


class Hardshrink(_Activation):
    """`F.hardshrink`"""

    _function = staticmethod(F.hardshrink)

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(lambd=lambd)


class Softshrink(_Activation):
    """`F.softshrink`"""

    _function = staticmethod(F.softshrink)

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__(lambd=lambd)


class Softmax(_Activation):
    """`F.softmax`"""

    _function = staticmethod(F.softmax)

    def __init__(self, dim: int | None = None) -> None:
        super().__init__(dim=dim)


class LogSoftmax(_Activation):
    """`F.log_softmax`"""

    _function = staticmethod(F.log_softmax)

    def __init__(self, dim: int | None = None) -> None:
        super().__init__(dim=dim)


class PReLU(Module):
    """A leaky ReLU whose slope is trained: one for all, or one for each channel."""

    def __init__(
        self, num_parameters: int = 1, init: float = 0.25, *, device: Device | str | None = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, float(init)
        self.weight = Parameter(full(checked_sizes(self, num_parameters), self.init, dtype=dtype, device=device))

    def reset_parameters(self) -> None:
        """Set every slope to `init` again."""
        self.weight.fill_(self.init)

    def forward(self, input: TensorLike) -> Tensor:
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"
