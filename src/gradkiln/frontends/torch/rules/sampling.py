"""Resizing, and sampling on a grid."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from gradkiln._dtypes import float64, uint8
from gradkiln.frontends.torch.concrete import concrete
from gradkiln.frontends.torch.layouts import ResultSpec
from gradkiln.frontends.torch.registry import rule
from gradkiln.nn import functional as F
from gradkiln.nn.functional.sampling import MODES, PADDING_MODES
from gradkiln.nn.functional.upsampling import resize
from gradkiln.tensors.creation import eye, tensor
from gradkiln.tensors.tensor import Tensor

_MAX_FRACTION_BITS = 22


def _resize(mode: str, antialias: bool, x: Tensor, size: Sequence[int], *options: Any) -> Any:
    blends = not mode.startswith("nearest")
    if blends and not x.is_floating_point() and (x.dtype != uint8 or x.ndim != 4):
        return NotImplemented
    align_corners, *factors = options if blends else (False, *options)
    factors = [factor if factor and factor > 0 else None for factor in factors]
    if x.is_floating_point() or not blends:
        return resize(x, tuple(size), factors, mode, align_corners, antialias)
    for length, factor in reversed(list(zip(size, factors, strict=True))):
        if length != (old := x.shape[-1]):
            impulses = eye(old, dtype=float64).view(old, 1, 1, old)
            x = _blend_bytes(x, resize(impulses, (1, length), [None, factor], mode, align_corners, antialias)[:, 0, 0])
        x = x.mT
    return x


def _blend_bytes(x: Tensor, weights: Tensor) -> Tensor:
    """Multiply as PyTorch resizes bytes: in fixed point, with as many bits as keep the weights within int16."""
    exact = concrete(weights)
    bits = next((n for n in range(_MAX_FRACTION_BITS) if exact.max() * 2 ** (n + 1) + 0.5 >= 2**15), _MAX_FRACTION_BITS)
    fixed = tensor(np.trunc(exact * 2**bits + np.copysign(0.5, exact)))
    return (x.to(float64) @ fixed / 2**bits + 0.5).floor().clamp(0, 255).to(uint8)


def _by_size_or_factors(lower: Callable[..., Any], x: Tensor, size: Any, *options: Any, result: ResultSpec) -> Any:
    *align_corners, factors = options
    return lower(x, result.shape[2:], *align_corners, *(factors or [None] * (x.ndim - 2)))


RESIZERS = {
    **{f"upsample_nearest{axes}d": partial(_resize, "nearest", False) for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d": partial(_resize, "nearest-exact", False) for axes in (1, 2, 3)},
    **{f"upsample_{mode}": partial(_resize, mode[:-2], False) for mode in ("linear1d", "bilinear2d", "trilinear3d")},
    "upsample_bicubic2d": partial(_resize, "bicubic", False),
    **{f"_upsample_{mode}2d_aa": partial(_resize, mode, True) for mode in ("bilinear", "bicubic", "lanczos")},
}

for _name, _lower in RESIZERS.items():
    rule(f"{_name}.default")(_lower)
    rule(f"{_name}.vec")(partial(_by_size_or_factors, _lower))


@rule("grid_sampler grid_sampler_2d grid_sampler_3d _grid_sampler_2d_cpu_fallback", uses_meta=False)
def grid_sampler(x: Tensor, grid: Tensor, mode: int, padding_mode: int, align_corners: bool) -> Tensor:
    return F.grid_sample(x, grid, MODES[mode], PADDING_MODES[padding_mode], align_corners)


rule("affine_grid_generator", uses_meta=False)(F.affine_grid)
