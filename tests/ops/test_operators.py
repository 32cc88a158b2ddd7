"""Every record of `records/`, against PyTorch, the interpreter and finite differences; then particular values."""

import math
import warnings

import numpy as np
import pytest
import torch
from oracle import OURS, THEIRS, agree, compare, gradients_of, normal, sample
from records import RECORDS

import gradkiln as gk
from gradkiln.nn import functional as F

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|records)")


@pytest.mark.parametrize("name", sample(reversed(RECORDS), 2))
def test_agrees_with_pytorch(name):
    compare(RECORDS[name].function, *RECORDS[name].arrays)


@pytest.mark.parametrize("name", sample(RECORDS, 7))
def test_float64_agrees_with_the_interpreter_and_finite_differences(name):
    record = RECORDS[name]
    arrays = [array.astype(np.float64) if array.dtype.kind == "f" else array for array in record.arrays]

    def interpreted(arrays):
        return record.function(OURS, *map(gk.tensor, arrays)).numpy()

    expected = interpreted(arrays)
    tolerance = 1e-11 if expected.dtype == np.float64 else 1e-5
    if not (record.smooth and expected.dtype == np.float64 and any(array.dtype.kind == "f" for array in arrays)):
        agree(gk.compile(lambda *xs: record.function(OURS, *xs))(*map(gk.tensor, arrays)), expected, tolerance)
        return
    upstream = normal(*expected.shape, seed=98, dtype=np.float64)
    got, gradients = gradients_of(record.function, arrays, upstream)
    agree(got, expected, tolerance)
    for number, gradient in gradients.items():
        step = normal(*arrays[number].shape, seed=97, dtype=np.float64) * 1e-7
        ahead, behind = (
            interpreted([*arrays[:number], arrays[number] + s, *arrays[number + 1 :]]) for s in (step, -step)
        )
        slope = 0 if gradient is None else (gradient.numpy() * step).sum() / 1e-7
        agree(slope, ((ahead - behind) * upstream).sum() / 2e-7, 1e-4, f"gradient {number}")


def _with_empty_batch(record):
    """The record's arrays without any rows, if PyTorch can take that."""
    rows = record.arrays[0].shape[:1]
    arrays = [array[:0] if rows and array.shape[:1] == rows else array for array in record.arrays]
    try:
        result = record.function(THEIRS, *(torch.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays))
        if result.requires_grad:
            result.sum().backward()
    except (RuntimeError, IndexError, ValueError, AssertionError, ZeroDivisionError):
        return None
    return arrays if rows else None


with warnings.catch_warnings(action="ignore"):
    EMPTIED = {name: arrays for name, record in RECORDS.items() if (arrays := _with_empty_batch(record))}


@pytest.mark.parametrize("name", EMPTIED)
def test_an_empty_batch_agrees_with_pytorch(name):
    compare(RECORDS[name].function, *EMPTIED[name])


FUNCTIONS = [
    "exp",
    "exp2",
    "expm1",
    "log",
    "log2",
    "log10",
    "log1p",
    "sin",
    "cos",
    "tan",
    "asin",
    "acos",
    "atan",
    "sinh",
    "cosh",
    "tanh",
    "asinh",
    "acosh",
    "atanh",
    "erf",
]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_within_a_few_roundings_over_their_whole_range(name, dtype):
    info = np.finfo(dtype)
    top = info.max / 4
    x = np.concatenate([np.geomspace(info.tiny * 1e9, top, 20001), np.linspace(0, 7, 20001), np.linspace(0, 720, 999)])
    x = np.concatenate([x, -x]).astype(dtype)
    got = gk.compile(getattr(gk, name))(gk.tensor(x)).numpy()
    with np.errstate(all="ignore"):
        exact = np.vectorize(math.erf)(x) if name == "erf" else getattr(np, name)(x.astype(np.longdouble))
        roundings = 4 if dtype == np.float32 else 32
        np.testing.assert_allclose(got, exact.astype(dtype), rtol=roundings * info.eps, atol=4 * info.tiny)


@pytest.mark.parametrize(("name", "options"), [("gelu", {}), ("gelu", {"approximate": "tanh"}), ("silu", {})])
def test_smooth_activations_and_their_slopes_are_within_a_few_roundings(name, options):
    x = np.concatenate([np.linspace(0, 15, 30001), np.geomspace(1e-30, 1e38, 999), [np.nan]])
    x = np.concatenate([x, -x]).astype(np.float32)
    exact = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = getattr(torch.nn.functional, name)(exact, **options)
    expected.sum().backward()
    y, slopes = gradients_of(lambda api, x: getattr(F, name)(x, **options), [x], np.ones_like(x))
    scale, eps = np.abs(x) + 1e-37, np.finfo(np.float32).eps
    np.testing.assert_allclose(y.numpy() / scale, expected.detach().numpy() / scale, rtol=0, atol=2 * eps)
    # Where a sigmoid is near 1, the slope multiplies its rounding error by x.
    roundings = 2 if (name, options) == ("gelu", {}) else 32
    np.testing.assert_allclose(slopes[0].numpy(), exact.grad.numpy(), rtol=0, atol=roundings * eps)


def test_the_negative_tail_of_gelu_keeps_three_digits():
    x = np.linspace(-4.5, -1, 999, dtype=np.float32)
    expected = torch.nn.functional.gelu(torch.tensor(x, dtype=torch.float64))
    np.testing.assert_allclose(gk.compile(F.gelu)(x).numpy(), expected.numpy(), rtol=5e-4)


@pytest.mark.parametrize("name", [*FUNCTIONS, "sqrt", "relu", "sigmoid", "abs", "floor", "ceil", "round", "trunc"])
def test_special_values(name):
    x = np.float32([0, -0.0, np.inf, -np.inf, np.nan, -1, 1, 200, -200])
    agree(gk.compile(getattr(gk, name))(x), getattr(torch, name)(torch.tensor(x)))


def test_nan_passes_through_relu6_max_and_pooling():
    x = np.float32([[[1, np.nan], [7, 2]]])
    for result in gk.compile(lambda x: (F.relu6(x)[0, 0, 1], x.max(), F.max_pool2d(x, 2)))(x):
        assert np.isnan(result.item())


def test_a_long_float32_sum_does_not_drift():
    x = np.full((2_000_000, 2), 0.1, np.float32)
    whole, columns = gk.compile(lambda x: (x.sum(), x.sum(0)))(x)
    agree(whole, 400_000.0)
    agree(columns, [200_000.0] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_atan2_finds_the_quadrant_of_zeros_and_infinities(dtype):
    x = np.array([0.0, -0.0, 2, -3, np.inf, -np.inf, np.nan], dtype)
    y = x[:, None]
    for function in (gk.atan2, gk.compile(gk.atan2)):
        got = function(gk.tensor(y, dtype=dtype), gk.tensor(x, dtype=dtype)).numpy()
        np.testing.assert_allclose(got, np.arctan2(y, x), rtol=32 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("mode", "expected"), [("trunc", [10, 30, -60, 2]), ("floor", [9, 29, -60, 2])])
def test_division_by_a_tenth_rounds_as_in_pytorch(mode, expected):
    def divided(x):
        return x.div(0.1, rounding_mode=mode)

    for function in (divided, gk.compile(divided)):
        assert function(gk.tensor([1, 3, -6, 0.25])).tolist() == expected


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", ["fmod", "remainder", "floor_divide"])
def test_whole_division_of_floats_is_numpys_for_any_quotient(name, dtype):
    x = np.array([0, 1, -1, 0.1, -0.7, 3, 1e20, -1e30, np.inf, -np.inf, np.nan], dtype)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x[:, None], x)

    def divided(a, b):
        return getattr(a, name)(b)

    # A huge whole quotient is rounded, and NumPy rounds it twice.
    tolerance = 2 * np.finfo(dtype).eps if name == "floor_divide" else 0
    for function in (divided, gk.compile(divided)):
        got = function(gk.tensor(x[:, None]), gk.tensor(x)).numpy()
        np.testing.assert_allclose(got, expected, rtol=tolerance)


def test_a_bound_that_is_nan_clamps_to_nan():
    def clamped(x, bound):
        return gk.stack([x.clamp(min=bound), x.clamp(max=bound), x.clamp(0, float("nan"))])

    for function in (clamped, gk.compile(clamped)):
        got = function(gk.tensor([1.0, 1.0]), gk.tensor([2, np.nan])).numpy()
        np.testing.assert_array_equal(got, [[2, np.nan], [1, np.nan], [np.nan, np.nan]])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_fmod_is_exact_beside_multiples_of_the_divisor(dtype):
    rng = np.random.default_rng(0)
    b = (rng.standard_normal(20_000) * 2.0 ** rng.integers(-40, 40, 20_000)).astype(dtype)
    # In order, so that whole vectors take the way for short quotients.
    multiples = (np.floor(2 ** np.linspace(0, 30, b.size)) * b).astype(dtype)
    a = np.stack([np.nextafter(multiples, dtype(0)), multiples, -np.nextafter(multiples, 2 * multiples)])
    got = gk.compile(lambda a, b: a.fmod(b))(gk.tensor(a), gk.tensor(b))
    np.testing.assert_array_equal(got.numpy(), np.fmod(a, b), strict=True)
