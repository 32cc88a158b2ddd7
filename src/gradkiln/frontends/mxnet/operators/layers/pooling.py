"""Max, average, sum and Lp pooling, in both of MXNet's versions."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Literal, TypeAlias

from gradkiln._dtypes import Shape
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln.frontends.mxnet.operators.checks import Layout, is_channels_last, per_axis, require_rank
from gradkiln.frontends.mxnet.registry import Attributes, Ints, operator
from gradkiln.graph.node import Node
from gradkiln.nn import functional as F
from gradkiln.ops import elementwise as ew
from gradkiln.ops.adaptive_pooling import adaptive_max_pool
from gradkiln.ops.normalization import pth_root
from gradkiln.ops.pooling import average_pool, max_pool
from gradkiln.ops.reduction import reduce
from gradkiln.ops.window import Window, require_geometry, slide
from gradkiln.tensors.host import finfo
from gradkiln.tensors.shapes import require_float
from gradkiln.tensors.tensor import Tensor, apply

_Windows: TypeAlias = tuple[Window, ...]


def _window(name: str, convention: str, size: int, kernel: int, stride: int, pad: int) -> Window:
    if convention == "same":
        require_geometry(name, kernel, stride, 1, pad)
        return Window(size, kernel, stride, 1, 0, -(-size // stride))
    window = slide(name, size, kernel, stride, 1, pad)
    # Unlike PyTorch's ceil mode, "full" keeps a last window that starts past the end of the input.
    return replace(window, outputs=1 - (kernel - size - 2 * pad) // stride) if convention == "full" else window


def _windows(name: str, data: Shape, kernel: Ints, stride: Ints, pad: Ints, convention: str) -> _Windows:
    if not kernel:
        raise ArgumentError(f"{name} needs a kernel unless global_pool is true.")
    require_rank(f"{name} with kernel={kernel}", data, len(kernel) + 2, len(kernel) + 2)
    stride, pad = per_axis(name, "stride", stride, kernel, 1), per_axis(name, "pad", pad, kernel, 0)
    return tuple(_window(name, convention, *axis) for axis in zip(data[2:], kernel, stride, pad, strict=True))


def _maxima(x: Tensor, windows: _Windows) -> Tensor:
    result = apply(lambda x: max_pool(x, windows), x)
    some_empty = any(w.kernel <= w.before or (w.outputs - 1) * w.stride - w.before >= w.size for w in windows)
    return result.clamp(min=finfo(x.dtype).min) if some_empty and x.is_floating_point() else result


def _sums(x: Node, windows: _Windows, divisor: int = 1) -> Node:
    return average_pool(require_float("Pooling", x), windows, True, divisor)


def _norms(x: Tensor, add_up: Callable[[Node], Node], p: int) -> Tensor:
    def function(x: Node) -> Node:
        total = add_up(ew.power(x, p))
        if p == 1 or p % 2 == 0:
            return pth_root(total, p)
        return ew.mul(ew.sign(total), pth_root(ew.absolute(total), p))  # odd powers can add up to less than zero

    return apply(function, x)


def _pooled_globally(x: Tensor, pool_type: str, p: int | None) -> Tensor:
    axes = list(range(2, x.ndim))
    if 0 in x.shape[2:]:
        raise ShapeError(f"Pooling needs at least one position in each channel, but got {x.shape}.")
    if pool_type == "max":
        return apply(lambda x: adaptive_max_pool(x, [1] * len(axes)), x)
    if pool_type == "lp":
        assert p is not None
        return _norms(x, lambda x: reduce("sum", require_float("Pooling", x), axes), p)
    return (x.mean if pool_type == "avg" else x.sum)(axes, keepdim=True)


def _validate(a: Attributes) -> str | None:
    if a.pool_type == "lp" and (a.p_value is None or a.p_value < 1):
        return f'with pool_type="lp" needs a p_value of at least 1, but got {a.p_value}'
    if a.pooling_convention == "same" and not a.global_pool and (len(a.kernel) > 1 or any(a.pad)):
        return f'allows the convention "same" only in 1-D without pad, but has kernel={a.kernel} and pad={a.pad}'
    return None


@operator("Pooling", hints=("cudnn_off",), validate=_validate)
def pooling(
    data: Tensor,
    *,
    kernel: Ints = (),
    pool_type: Literal["max", "avg", "sum", "lp"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full", "same"] = "valid",
    stride: Ints = (),
    pad: Ints = (),
    p_value: int | None = None,
    count_include_pad: bool | None = None,
    layout: Layout | None = None,
) -> Tensor:
    """Pool windows. The first of equal maxima gets the gradient.

    A window that covers only padding gives the lowest finite number in max pooling, and 0 in the other types.
    """
    require_rank("Pooling", data.shape, 3, 5)
    last = is_channels_last("Pooling", layout, data.shape)
    x = data.movedim(-1, 1) if last else data
    if global_pool:
        result = _pooled_globally(x, pool_type, p_value)
        return result.movedim(1, -1) if last else result
    windows = _windows("Pooling", x.shape, kernel, stride, pad, pooling_convention)
    if pool_type == "max":
        result = _maxima(x, windows)
    elif pool_type == "lp":
        assert p_value is not None
        result = _norms(x, lambda x: _sums(x, windows), p_value)
    elif pool_type == "sum":
        result = apply(lambda x: _sums(x, windows), x)
    else:
        count_padding = count_include_pad is not False
        result = apply(lambda x: average_pool(require_float("Pooling", x), windows, count_padding, None), x)
    return result.movedim(1, -1) if last else result


@operator("Pooling_v1")
def pooling_v1(
    data: Tensor,
    *,
    kernel: Ints = (),
    pool_type: Literal["max", "avg", "sum"] = "max",
    global_pool: bool = False,
    pooling_convention: Literal["valid", "full"] = "valid",
    stride: Ints = (),
    pad: Ints = (),
) -> Tensor:
    """Pool windows. Unlike `Pooling`, it pads with zeros for max pooling, and divides averages by the kernel size.

    The first of equal maxima gets the gradient, whereas MXNet gives it to each.
    """
    require_rank("Pooling_v1", data.shape, 4, 5)
    if global_pool:
        return pooling(data, pool_type=pool_type, global_pool=True)
    windows = _windows("Pooling_v1", data.shape, kernel, stride, pad, pooling_convention)
    if pool_type != "max":
        return apply(lambda x: _sums(x, windows, math.prod(kernel) if pool_type == "avg" else 1), data)
    padded = F.pad(data, [window.before for window in reversed(windows) for _ in range(2)])
    return pooling(padded, kernel=kernel, pooling_convention=pooling_convention, stride=stride)


@operator("_contrib_AdaptiveAvgPooling2D")
def adaptive_average_pooling(data: Tensor, *, output_size: Ints = ()) -> Tensor:
    """Average over windows that are chosen to give this height and width, which default to 1."""
    require_rank("_contrib_AdaptiveAvgPooling2D", data.shape, 4, 4)
    return F.adaptive_avg_pool2d(data, output_size * 2 if len(output_size) == 1 else output_size or 1)
