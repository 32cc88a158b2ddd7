"""Special functions over their whole ranges, element by element, which PyTorch's own records do not reach."""

import mpmath
import numpy as np
import pytest
from oracle import gradients_of, sample

import gradkiln as gk
from gradkiln.ops.special import bessel, error, gamma
from gradkiln.tensors.tensor import apply

SIZES = np.concatenate([np.geomspace(1e-30, 0.1, 8), np.linspace(0.13, 12.1, 24), np.geomspace(13.3, 25.2, 4)])
SIGNED = np.concatenate([-SIZES, SIZES])
WIDE = np.concatenate([SIZES, [81.5, 300.25, 1e6 + 0.5]])
CHANCES = np.concatenate([np.geomspace(1e-30, 0.45, 20), 1 - np.geomspace(1e-7, 0.45, 10)])

FUNCTIONS = {
    "erfc": (error.erfc, mpmath.erfc, SIGNED),
    "erfcx": (error.erfcx, lambda x: mpmath.erfc(x) * mpmath.exp(x * x), np.append(WIDE, -SIZES[:20])),
    "erfinv": (error.erfinv, mpmath.erfinv, np.append(CHANCES, -CHANCES)),
    "ndtri": (error.ndtri, lambda p: mpmath.erfinv(2 * p - 1) * mpmath.sqrt(2), CHANCES),
    "log_ndtr": (error.log_ndtr, lambda x: mpmath.log(mpmath.ncdf(x)), np.append(-WIDE, SIZES[:32])),
    "lgamma": (gamma.lgamma, lambda x: mpmath.log(abs(mpmath.gamma(x))), np.append(-WIDE, WIDE)),
    "digamma": (gamma.digamma, mpmath.digamma, np.append(-SIZES, WIDE)),
    "trigamma": (gamma.Polygamma(1), lambda x: mpmath.psi(1, x), np.append(-SIZES[7:], WIDE[7:])),
    "zeta": (lambda q: gamma.zeta(3.5, q), lambda q: mpmath.zeta(3.5, q), WIDE[7:]),
    "igamma": (
        lambda x: gamma.IncompleteGamma(False)(0.25, x),
        lambda x: mpmath.gammainc(0.25, 0, x, regularized=True),
        SIZES,
    ),
    "igammac": (
        lambda x: gamma.IncompleteGamma(True)(250, x),
        lambda x: mpmath.gammainc(250, x, regularized=True),
        200 + 8 * SIZES,
    ),
    "i0": (bessel.BesselI(0), lambda x: mpmath.besseli(0, x), SIGNED),
    "i1e": (bessel.BesselI(1, is_scaled=True), lambda x: mpmath.besseli(1, x) * mpmath.exp(x), -WIDE),
    "k0": (bessel.BesselK(0), lambda x: mpmath.besselk(0, x), SIZES[::3]),
    "k1e": (bessel.BesselK(1, is_scaled=True), lambda x: mpmath.besselk(1, x) * mpmath.exp(x), WIDE[::3]),
    "j0": (bessel.BesselJ(0), lambda x: mpmath.besselj(0, x), WIDE),
    "j1": (bessel.BesselJ(1), lambda x: mpmath.besselj(1, x), SIGNED),
    "y0": (bessel.BesselY(0), lambda x: mpmath.bessely(0, x), WIDE),
    "y1": (bessel.BesselY(1), lambda x: mpmath.bessely(1, x), WIDE),
    "airy_ai": (bessel.AiryAi(), mpmath.airyai, SIGNED),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_element_has_nearly_all_its_digits(name):
    function, exact, points = FUNCTIONS[name]
    points = points.astype(np.float32)
    with mpmath.workdps(60):
        expected = np.array([float(exact(mpmath.mpf(float(x)))) for x in points])

    def both(x):
        return apply(function, x), apply(function, x.double())

    narrow, wide = (gk.compile(both) if name in sample(FUNCTIONS, 5) else both)(gk.tensor(points))
    np.testing.assert_allclose(narrow, expected, rtol=2e-7, atol=1e-37)
    np.testing.assert_allclose(wide, expected, rtol=1e-12)


@pytest.mark.parametrize("name", ["k0", "k1e", "j0", "j1", "y0", "y1"])
def test_the_slopes_of_bessel_functions(name):
    function, exact, _ = FUNCTIONS[name]
    points = [0.3, 1.9, 7.25]
    _, slopes = gradients_of(lambda api, x: apply(function, x), [np.array(points)], np.ones(3))
    np.testing.assert_allclose(slopes[0], [float(mpmath.diff(exact, point)) for point in points], rtol=1e-10)
