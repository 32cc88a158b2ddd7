"""The result shapes that rules ask for, where sizes are known only at run time. Other rules work out their own.

A function here takes the operator's positional arguments, with a `Layout` for each tensor.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradkiln.frontends.torch.layouts import Layout
from gradkiln.ops.promotion import common_shape


def _arange(*bounds: Any) -> Sequence[int]:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return [math.ceil((end - start) / step)]


def _normal(mean: Any, std: Any, *size: Any) -> Sequence[int]:
    return size[0] if size else common_shape("normal", [x.shape for x in (mean, std) if isinstance(x, Layout)])


def _resized(x: Layout, size: Sequence[int] | None, *options: Any) -> Sequence[int]:
    return [
        *x.shape[:2],
        *(size or (math.floor(n * factor) for n, factor in zip(x.shape[2:], options[-1], strict=True))),
    ]


_BY_NAMES: dict[str, Callable[..., Sequence[int]]] = {
    "zeros ones empty full rand randn": lambda size, *others: size,
    "new_zeros new_ones new_empty new_full": lambda x, size, *others: size,
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like": lambda x, *others: x.shape,
    "fill zero bernoulli uniform normal_functional": lambda x, *others: x.shape,
    "scalar_tensor": lambda value: (),
    "randint": lambda *operands: operands[-1],
    "arange": _arange,
    "multi_margin_loss": lambda x, target, *options: () if options[-1] else target.shape,
    "normal": _normal,
    "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": _resized,
    "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec": _resized,
    "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec": _resized,
    "_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec": _resized,
}
# The keys are as in the table of rules.
SHAPES = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
