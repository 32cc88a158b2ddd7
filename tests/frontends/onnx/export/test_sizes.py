"""An exported file is right at every size that it accepts, and fails at all others."""

import math
import warnings

import numpy as np
import pytest
from onnx_export import Function, interpreted
from onnxruntime.capi import onnxruntime_pybind11_state as runtime
from oracle import THOROUGHNESS, agree, normal

import gradkiln as gk
from gradkiln import nn
from gradkiln.frontends.onnx.export.branches import MAX_BRANCHES
from gradkiln.nn import functional as F

LENGTH = {"input": {0: "batch", 1: "length"}}
RUNTIME_ERRORS = runtime.Fail, runtime.InvalidArgument, runtime.RuntimeException


def refuses(saved, requirement, *arrays):
    """ONNX Runtime and our own loader both fail, and name the requirement."""
    with pytest.raises(RUNTIME_ERRORS) as failure:
        saved(*arrays)
    assert f"requires {requirement}" in str(failure.value)
    with pytest.raises(gk.Error) as failure:
        interpreted(gk.onnx.load(saved.path), *arrays)
    assert f"requires {requirement}" in str(failure.value)
    assert requirement in saved.sizes["requires"]


def pooled(function, *settings, **options):
    return lambda x: function(x[:, None], *settings, **options)[:, 0]


def resized(**options):
    return lambda x: F.interpolate(x[:, None], **options)[:, 0]


# Each takes (batch, length) and is exported at (2, 11).
ANY_SIZE = {
    "average pooling in ceil mode": pooled(F.avg_pool1d, 3, 2, 1, ceil_mode=True),
    "average pooling without the padding": pooled(F.avg_pool1d, 4, 3, 2, ceil_mode=True, count_include_pad=False),
    "max pooling in ceil mode": pooled(F.max_pool1d, 2, 3, 1, ceil_mode=True),
    "a branch on a limit": lambda x: x - x.mean(1, keepdim=True) if x.shape[1] > 20 else x,
    "a branch on size 1": lambda x: x * 2 if x.shape[1] == 1 else x.cumsum(1),
    "a branch on the example's size": lambda x: -x if x.shape[1] == 11 else x,
    "a branch on a distant size": lambda x: -x if x.shape[1] == 4097 else x,
    "a branch on a remainder": lambda x: x.flip(1) if x.shape[1] % 2 else x,
    "a branch on two axes": lambda x: x.T if len(x) > x.shape[1] else x,
    "a branch on a float": lambda x: x + 1 if math.sqrt(x.numel()) > 6.5 else x,
    "a constant in each branch": lambda x: gk.ones(2) if x.shape[1] > 4 else gk.zeros(3),
    "a distant bound": lambda x: x[:, :4096],
    "slices shorter than their bounds": lambda x: (x[:, 2:5], x[:, -4:]),
    "squeeze": lambda x: x.squeeze(),
    "roll": lambda x: (x.roll(3, 1), x.roll(-1, 1)),
    "negative quotients": lambda x: x * ((5 - x.shape[1]) // 3) + (len(x) - 9) % x.shape[1],
    "quotients of 1": lambda x: (1 // (gk.arange(x.shape[1]) * 2 - 3) * 5, 1 % (gk.arange(x.shape[1]) + 1)),
    "adaptive pooling": lambda x: (pooled(F.adaptive_avg_pool1d, 3)(x), pooled(F.adaptive_max_pool1d, 4)(x)),
    "nearest resizing": resized(scale_factor=1.3),
    "linear resizing": resized(scale_factor=1.1, mode="linear"),
    "resizing to a size": resized(size=7, mode="linear"),
}


@pytest.mark.parametrize("name", ANY_SIZE)
def test_files_that_take_every_size(export, name):
    model = Function(lambda x: ANY_SIZE[name](x))
    saved = export(model, normal(2, 11), dynamic_axes=LENGTH)
    for shape in [(1, 1), (4, 1), (1, 2), (4, 2), (4, 3), (1, 4), (4, 5), (4, 10), (1, 11), (4, 12), (1, 20), (4, 21)]:
        saved.agrees(model, normal(*shape))
    for shape in [(1, 4096), (2, 4097)]:  # Resize computes positions in float32, which is coarse this far out
        saved.agrees(model, normal(*shape), tolerance=2e-3)
    with pytest.raises(RUNTIME_ERRORS, match="requires length >= 1"):
        saved(normal(2, 0))


def test_branches_share_the_weights_and_load_again(export):
    def forward(self, x):
        y, _ = gk.scan(lambda state, x: (self.mix(state + x).tanh(), None), gk.zeros(len(x), 3), x.transpose(0, 1))
        return y if x.shape[1] < 3 else self.mix(y) if x.shape[1] < 6 else self.mix(x).sum(1)

    model = Function(forward, mix=nn.Linear(3, 3))
    saved = export(model, normal(1, 1, 3), dynamic_axes=LENGTH)
    assert saved.sizes == {
        "version": 1,
        "requires": ["batch >= 1", "length >= 1"],
        "branches": ["length >= 3 and length <= 5", "length <= 2", "length >= 6"],
    }
    assert [name for name, x in saved.weights.items() if x.shape == (3, 3)] == ["mix.weight"]
    assert saved.outputs == {"output": ["batch", 3]}
    loaded = gk.onnx.load(saved.path)
    assert {name for name, _ in loaded.named_parameters()} == {"mix.weight", "mix.bias"}
    for length in (1, 4, 9):
        saved.agrees(model, normal(2, length, 3))
        saved.agrees(loaded, normal(2, length, 3))
    refuses(saved, "batch >= 1", normal(0, 4, 3))


def test_a_table_limits_the_length(export):
    model = Function(lambda self, x: (x + self.places[: x.shape[1]], self.places * 2), places=nn.Parameter(normal(12)))
    saved = export(model, normal(1, 12), dynamic_axes=LENGTH)
    assert "If" not in saved.operators
    saved.agrees(model, normal(3, 1))
    refuses(saved, "length <= 12", normal(1, 13))
    with pytest.raises(RUNTIME_ERRORS, match="requires length <= 12"):
        saved.session.run(["output_1"], {"input": normal(1, 13)})


def test_a_compiled_program_of_a_loaded_file_keeps_its_limit(export):
    model = Function(lambda self, x: x + self.places[: x.shape[1]], places=nn.Parameter(normal(12)))
    compiled = gk.compile(gk.onnx.load(export(model, normal(1, 4), dynamic_axes=LENGTH).path), dynamic=True)
    for x in (normal(2, 5), normal(1, 12), normal(3, 1)):
        agree(compiled(x)[0].numpy(), interpreted(model, x)[0])
    assert compiled.compilations == 1
    with pytest.raises(gk.Error, match="requires length <= 12"):
        compiled(normal(2, 13))


def test_a_multiple_is_enforced(export):
    model = Function(lambda x: x + x[:, ::4].repeat_interleave(4, 1))
    saved = export(model, normal(2, 8), dynamic_axes=LENGTH)
    for length in (4, 8, 40):
        saved.agrees(model, normal(3, length))
    with pytest.raises(RUNTIME_ERRORS, match=r"requires .*length % 4 == 0"):
        saved(normal(1, 6))


def test_axes_of_one_name_must_be_equal(export):
    model = Function(lambda x, y: (x + y) / len(y))
    refuses(export(model, normal(2, 3), normal(2, 3)), "input_1.shape[0] == batch", normal(4, 3), normal(1, 3))


def test_axes_that_the_model_ties_together(export):
    model = Function(lambda x, y: (x + y) / len(y))
    saved = export(model, normal(2), normal(2), dynamic_axes={"input_0": {0: "a"}, "input_1": {0: "b"}})
    for a, b in [(7, 7), (1, 1), (4, 1), (1, 4)]:
        saved.agrees(model, normal(a), normal(b, seed=1))
    with pytest.raises(RUNTIME_ERRORS, match="requires b == a or"):
        saved(normal(2), normal(3))


def test_an_empty_batch(export):
    model = nn.Linear(3, 2)
    saved = export(model, normal(1, 3))
    assert (saved.operators, saved.sizes) == (["Gemm"], {})
    saved.agrees(model, normal(0, 3))
    for function in (lambda x: x.mean(0), lambda x: x if len(x) else gk.ones(1, 3), lambda x: x if len(x) else x.T):
        refuses(export(Function(function), normal(2, 3)), "batch >= 1", normal(0, 3))


def test_an_empty_example_gets_a_branch(export):
    model = Function(lambda x: x.sum(0) if len(x) else gk.ones(x.shape[1]))
    saved = export(model, normal(0, 3), dynamic_axes=LENGTH)
    for shape in [(0, 3), (0, 5), (1, 1), (4, 2)]:
        saved.agrees(model, normal(*shape))


@pytest.mark.parametrize("dtype", [np.bool_, np.uint8, np.int32, np.float16])
def test_inputs_of_any_type_pass_the_checks_unchanged(export, dtype):
    x = np.arange(6).reshape(2, 3).astype(dtype)
    (y,) = export(Function(lambda x: x.T), gk.tensor(x), dynamic_axes=LENGTH)(x)
    np.testing.assert_array_equal(y, x.T, strict=True)


@pytest.mark.parametrize(
    ("function", "reason", "limit"),
    [
        (lambda x: x if x.shape[1] < 9 else sum(x.T), r"length=9, since .* plain number at test_sizes.py:\d+", 8),
        (lambda x: x if x.shape[1] < 9 else x.long(), "length=9, since the model's outputs then differ", 8),
        (lambda x: x * sum(x.shape[1] > 9 * n for n in range(20)), "at most 8 branches", 9 * MAX_BRANCHES),
    ],
)
def test_sizes_that_get_no_branch_are_announced_and_refused(export, function, reason, limit):
    model = Function(function)
    with pytest.warns(RuntimeWarning, match=reason):
        saved = export(model, normal(2, 4), dynamic_axes={"input": {1: "length"}})
    saved.agrees(model, normal(2, limit))
    refuses(saved, f"length <= {limit}", normal(2, limit + 1))


@pytest.mark.parametrize(
    "function", [lambda x: sum(x[row] for row in range(len(x))), lambda x: x + np.sin(np.arange(len(x)))[:, None]]
)
@pytest.mark.parametrize("batch", [1, 2])
def test_a_size_that_python_needs_is_an_error(export, tmp_path, function, batch):
    model = Function(lambda self, x: self.inner(x), inner=Function(function))
    message = r"(?s)'batch' cannot be dynamic.*at test_sizes.py:\d+, in layer \"inner\".*gk.scan.*dynamic_axes=\{\}"
    with pytest.raises(gk.Error, match=message):
        export(model, normal(batch, 3))
    assert not list(tmp_path.iterdir())
    export(model, normal(batch, 3), dynamic_axes={}).agrees(model, normal(batch, 3, seed=1))


def random_step(rng):
    """Return a function from (batch, length) to an array of that rank."""
    a, b, flag = int(rng.integers(1, 7)), int(rng.integers(2, 5)), bool(rng.integers(2))
    weight = gk.tensor(normal(1, 1, b))
    steps = [
        lambda x: x[:, :a],
        lambda x: x[:, -a::b],
        lambda x: x[:, a:] if flag else x[: len(x) // 2 + 1],
        lambda x: x.roll(a if flag else -a, 1),
        lambda x: x.T,
        lambda x: x.flip(1).cumsum(1),
        lambda x: x - x.mean(int(flag), keepdim=True),
        lambda x: x.softmax(1) / x.shape[1] ** 0.5,
        lambda x: x + gk.arange(x.shape[1]) * ((a - len(x)) // b),
        lambda x: gk.cat([x, x[:, ::b] * 2], 1),
        lambda x: x.reshape(-1, b),
        lambda x: x + x[:, ::2].repeat_interleave(2, 1),
        lambda x: x.tanh() if x.shape[1] > 2 * a else x * 3,
        lambda x: x + 1 if x.shape[int(flag)] == a else x,
        lambda x: -x if x.numel() % b else x,
        lambda x: x.squeeze(0).sum(0).reshape(1, -1),
        lambda x: (x @ x.T).tril() / x.shape[1],
        lambda x: F.pad(x, (a, -x.shape[1] % b)),
        lambda x: F.pad(x, (1, b), "reflect" if flag else "replicate"),
        pooled(F.max_pool1d, b, a, b // 2 * int(rng.integers(2)), ceil_mode=flag),
        pooled(F.avg_pool1d, b, a, b // 2, ceil_mode=flag, count_include_pad=bool(rng.integers(2))),
        pooled(F.adaptive_avg_pool1d, a),
        pooled(F.conv1d, weight, stride=a, padding="same" if flag else 0),
        pooled(F.conv_transpose1d, weight, stride=a),
        resized(scale_factor=a / b + 0.5, mode="linear" if flag else "nearest"),
        resized(size=a, mode="linear" if flag else "nearest-exact"),
    ]
    return steps[rng.integers(len(steps))]


@pytest.mark.parametrize("seed", range(4 * THOROUGHNESS))
def test_random_models_are_right_or_fail(export, seed):
    rng, accepted, valid = np.random.default_rng(seed), 0, 0
    for _ in range(8):
        steps = [random_step(rng) for _ in range(rng.integers(1, 4))]
        model, example = nn.Sequential(*map(Function, steps)), normal(rng.integers(1, 4), rng.choice([1, 6, 12, 13]))
        try:
            interpreted(model, example)
        except gk.Error:
            continue
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "the ONNX file will fail")
                saved = export(model, example, dynamic_axes=LENGTH)
        except gk.Error as error:
            assert "dynamic_axes={}" in str(error)
            continue
        for shape in [(1, 1), (0, 3), (2, 0), *zip(rng.integers(1, 6, 12), rng.integers(1, 30, 12), strict=True)]:
            x = normal(*shape)
            try:
                (expected,) = interpreted(model, x)
            except gk.Error:
                expected = None
            valid += expected is not None and x.size > 0
            try:
                (found,) = saved(x)
            except RUNTIME_ERRORS as error:
                assert "requires" in str(error)
                continue
            assert expected is not None and found.shape == expected.shape
            agree(found, expected)
            accepted += 1
    assert accepted > 0.7 * valid > 0
