"""Special functions. PyTorch's aliases of them, such as `special.gammaln`, arrive under the names here."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from gradkiln._errors import ArgumentError
from gradkiln.frontends.torch.layouts import ResultSpec
from gradkiln.frontends.torch.registry import rule
from gradkiln.frontends.torch.rules.operands import in_result_type
from gradkiln.graph.node import Node
from gradkiln.ops.special import bessel, elementary, error, gamma
from gradkiln.ops.special.polynomials import Chebyshev, Orthogonal
from gradkiln.tensors.tensor import Tensor, apply

# The recurrence of a polynomial is unrolled, so one of a higher degree is left to PyTorch.
_MAX_DEGREE = 100

_DIFFERENTIABLE: dict[str, Callable[..., Node]] = {
    "digamma": gamma.digamma,
    "erfc": error.erfc,
    "erfinv": error.erfinv,
    "hypot": elementary.hypot,
    "i0": bessel.BesselI(0),
    "lgamma": gamma.lgamma,
    "logaddexp": elementary.logaddexp,
    "logaddexp2": elementary.logaddexp2,
    "sinc": elementary.sinc,
    "special_entr": elementary.entr,
    "special_erfcx": error.erfcx,
    "special_i0e": bessel.BesselI(0, is_scaled=True),
    "special_i1": bessel.BesselI(1),
    "special_i1e": bessel.BesselI(1, is_scaled=True),
    "special_log_ndtr": error.log_ndtr,
    "special_ndtri": error.ndtri,
    "special_xlog1py": elementary.Xlogy(offset=1),
    "xlogy": elementary.xlogy,
    "igamma": gamma.IncompleteGamma(is_upper=False),
    "igammac": gamma.IncompleteGamma(is_upper=True),
    "special_zeta": gamma.zeta,
}
# PyTorch treats the results of these as constants.
_NOT_DIFFERENTIABLE: dict[str, Callable[..., Node]] = {
    "special_airy_ai": bessel.AiryAi(),
    "special_spherical_bessel_j0": bessel.spherical_j0,
}
_BESSEL = _DIFFERENTIABLE if torch.__version__ >= "2.15" else _NOT_DIFFERENTIABLE
for _order in (0, 1):
    _BESSEL[f"special_bessel_j{_order}"] = bessel.BesselJ(_order)
    _BESSEL[f"special_bessel_y{_order}"] = bessel.BesselY(_order)
    _BESSEL[f"special_modified_bessel_i{_order}"] = bessel.BesselI(_order)
    _BESSEL[f"special_modified_bessel_k{_order}"] = bessel.BesselK(_order)
    _NOT_DIFFERENTIABLE[f"special_scaled_modified_bessel_k{_order}"] = bessel.BesselK(_order, is_scaled=True)
for _kind in "tuvw":
    _NOT_DIFFERENTIABLE[f"special_chebyshev_polynomial_{_kind}"] = Chebyshev(_kind, is_shifted=False)
    _NOT_DIFFERENTIABLE[f"special_shifted_chebyshev_polynomial_{_kind}"] = Chebyshev(_kind, is_shifted=True)


def _constant(function: Callable[..., Node], *operands: Any) -> Tensor:
    return apply(function, *operands).detach()


def _polynomial(family: str, x: Any, degree: Any, *, result: ResultSpec) -> Any:
    if isinstance(degree, Tensor) or not abs(degree) <= _MAX_DEGREE:
        return NotImplemented
    return in_result_type(partial(_constant, Orthogonal(family, int(degree))))(x, result=result)


for _name, _function in _DIFFERENTIABLE.items():
    rule(_name)(in_result_type(partial(apply, _function)))
for _name, _function in _NOT_DIFFERENTIABLE.items():
    rule(_name)(in_result_type(partial(_constant, _function)))
for _family, _letters in (("hermite", "h"), ("hermite", "he"), ("laguerre", "l"), ("legendre", "p")):
    rule(f"special_{_family}_polynomial_{_letters}")(partial(_polynomial, f"{_family}_{_letters}"))


@rule("polygamma")
def _polygamma(n: int, x: Tensor, *, result: ResultSpec) -> Tensor:
    if n < 0:
        raise ArgumentError(f"polygamma needs an order of at least 0, but got {n}.")
    return apply(gamma.Polygamma(n), x.to(result.dtype))


@rule("logit")
def _logit(x: Tensor, eps: float | None, *, result: ResultSpec) -> Tensor:
    return x.to(result.dtype).logit(eps)
