"""The result shapes that rules ask for, where sizes are known only at run time. Other rules work out their own.

A function here takes the operator's positional arguments, with a `Layout` for each tensor.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

from gradkiln.frontends.torch.layouts import Layout
from gradkiln.ops.promotion import common_shape
from gradkiln.sizes.dims import is_dynamic

# A float product with a size is exact if the factor has no more significant bits than this allows.
_MAX_EXACT_NUMERATOR = 2**20


def _arange(*bounds: Any) -> Sequence[int]:
    start, end, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if all(isinstance(x, int) or (not is_dynamic(x) and x.is_integer()) for x in (start, end, step)):
        start, end, step = (x if isinstance(x, int) else int(x) for x in (start, end, step))
        return [-((start - end) // step)]
    return [math.ceil((end - start) / step)]


def _normal(mean: Any, std: Any, *size: Any) -> Sequence[int]:
    return size[0] if size else common_shape("normal", [x.shape for x in (mean, std) if isinstance(x, Layout)])


def _scaled(size: int, factor: float) -> int:
    ratio = Fraction(factor)
    is_exact = ratio.numerator <= _MAX_EXACT_NUMERATOR
    return size * ratio.numerator // ratio.denominator if is_exact else math.floor(size * factor)


def _resized(x: Layout, size: Sequence[int] | None, *options: Any) -> Sequence[int]:
    return [*x.shape[:2], *(size or map(_scaled, x.shape[2:], options[-1]))]


_BY_NAMES: dict[str, Callable[..., Sequence[int]]] = {
    "zeros ones empty full rand randn": lambda size, *others: size,
    "new_zeros new_ones new_empty new_full": lambda x, size, *others: size,
    "zeros_like ones_like empty_like full_like rand_like randn_like randint_like": lambda x, *others: x.shape,
    "fill zero bernoulli uniform normal_functional": lambda x, *others: x.shape,
    "scalar_tensor": lambda value: (),
    "randint": lambda *operands: operands[-1],
    "arange": _arange,
    "normal": _normal,
    "upsample_nearest1d.vec upsample_nearest2d.vec upsample_nearest3d.vec": _resized,
    "_upsample_nearest_exact1d.vec _upsample_nearest_exact2d.vec _upsample_nearest_exact3d.vec": _resized,
    "upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec": _resized,
    "_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec": _resized,
}
# The keys are as in the table of rules.
SHAPES = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
