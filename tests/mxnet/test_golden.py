"""Models and programs, against what MXNet 1.9.1 gave for them."""

import contextlib
import runpy
from pathlib import Path

import numpy as np
import pytest
from oracle import sample
from paths import GOLDEN
from symbolic import agree_at_other_sizes, trace_dynamic

import gradkiln as gk
import gradkiln.mxnet as mx
from gradkiln.mxnet.network import Network

MODELS = sorted(path.name for path in (GOLDEN / "mxnet-models").iterdir())


def matches(got, expected, what):
    got = np.asarray(got)
    assert got.shape == expected.shape, what
    if expected.dtype.kind != "f":
        assert np.array_equal(got, expected), what
        return
    finite = np.isfinite(expected)
    assert np.array_equal(got[~finite], expected[~finite], equal_nan=True), what
    error = np.abs(got[finite].astype(float) - expected[finite]).max(initial=0)
    assert error <= 1e-4 * np.abs(expected[finite]).max(initial=1), what


def read_case(name):
    """The checkpoint's prefix, and the arrays by the two parts of their keys."""
    parts = {kind: {} for kind in ("in", "eval", "train", "head", "grad", "aux")}
    with np.load(GOLDEN / "mxnet-models" / name / "case.npz") as arrays:
        for key in arrays:
            kind, _, rest = key.partition("/")
            parts[kind][rest] = arrays[key]
    return GOLDEN / "mxnet-models" / name / "model", parts


def all_match(outputs, expected, what):
    assert len(outputs) == len(expected)
    for number, output in enumerate(outputs):
        matches(output, expected[str(number)], f"{what} {number}")


@pytest.mark.parametrize("name", sample(MODELS, 9))
def test_a_model_through_simple_bind(name):
    prefix, case = read_case(name)
    symbol = mx.sym.load(f"{prefix}-symbol.json")
    weights = mx.model.load_params(prefix, 0) if Path(f"{prefix}-0000.params").exists() else ({}, {})
    given = {**case["in"], **weights[0]}
    executor = symbol.simple_bind(
        mx.cpu(),
        grad_req=dict.fromkeys(case["grad"], "write"),
        type_dict={key: x.dtype for key, x in given.items()},
        **{key: x.shape for key, x in given.items()},
    )
    executor.copy_params_from(*weights)
    all_match(executor.forward(is_train=False, **case["in"]), case["eval"], "eval")
    if case["train"]:
        all_match(executor.forward(is_train=True), case["train"], "train")
    if case["grad"]:
        executor.backward([mx.nd.array(case["head"][str(n)]) for n in range(len(case["head"]))] or None)
    for kind, arrays in (("grad", executor.grad_dict), ("aux", executor.aux_dict)):
        for key, expected in case[kind].items():
            matches(arrays[key], expected, f"{kind} {key}")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_saved_as_it_was_read_and_its_weights_shapes_follow_from_its_inputs(name):
    prefix, case = read_case(name)
    first = mx.sym.load(f"{prefix}-symbol.json")
    second = mx.sym.load_json(first.tojson())
    assert second.tojson() == first.tojson()
    arguments, outputs, _ = second.infer_shape(**{key: x.shape for key, x in case["in"].items()})
    assert outputs == [case["eval"][str(n)].shape for n in range(len(outputs))]
    shapes = dict(zip(second.list_arguments(), arguments, strict=True))
    assert {key: shapes[key] for key in case["grad"]} == {key: x.shape for key, x in case["grad"].items()}
    model = gk.mxnet.load(prefix, 0)
    assert {*model.input_names, *model.label_names} == set(case["in"])
    types = second.infer_type(**{key: x.dtype for key, x in case["in"].items()})[1]
    assert types == [case["eval"][str(n)].dtype.type for n in range(len(outputs))]


@pytest.mark.parametrize(
    "name",
    ["net_lenet", "legacy_0_8_untagged", "legacy_1_0_repeated_names", "gluon_lstm_tagger", "zeros_unknown_batch"],
)
def test_a_model_as_a_module(name):
    prefix, case = read_case(name)
    model = gk.mxnet.load(prefix, 0)
    all_match(model(*[case["in"][key] for key in model.input_names]), case["eval"], "eval")

    def loss(model, inputs, heads):
        return sum((y * heads.get(str(n), 1.0)).sum() for n, y in enumerate(model(**inputs)))

    trainer = gk.Trainer(model.train(), loss, gk.optim.SGD(model.parameters(), lr=0.1))
    trainer.forward(case["in"], case["head"])
    trainer.backward()
    for key, parameter in model.named_parameters():
        matches(np.zeros(parameter.shape) if parameter.grad is None else parameter.grad, case["grad"][key], key)
    assert {key for key, _ in model.named_buffers()} == set(case["aux"])
    for key, buffer in model.named_buffers():
        matches(buffer, case["aux"][key], key)


# For each input, a letter for each axis that varies and a dot for each that does not.
VARYING = {
    "gluon_lstm_tagger": "tb",
    "gluon_resnet_v1": "b.hw",
    "net_fpn": "b.hw",
    "multibox_prior": "b.hw",
    "pool_global_1d_3d": "b.hw b.n c..de",
    "zeros_unknown_batch": "b..",
}


@pytest.mark.parametrize("name", VARYING)
def test_a_module_keeps_its_batch_and_other_sizes_symbolic(name):
    prefix, case = read_case(name)
    model = gk.mxnet.load(prefix, 0)

    def function(*inputs):
        return gk.cat([y.flatten() for y in model(*inputs)])

    inputs = [case["in"][key] for key in model.input_names]
    traced = trace_dynamic(function, inputs, VARYING[name])
    assert len(traced.shapes.scope.symbols) == len(set(VARYING[name]) - set(". "))
    agree_at_other_sizes(traced, function, inputs, count=2)


def test_a_state_of_unknown_batch_follows_a_run_time_batch():
    data = mx.sym.var("data")
    model = Network(mx.sym.concat(data, mx.sym.ones((0, 2)), dim=1), {})
    compiled = gk.compile(model, dynamic=True)
    for batch in (3, 1, 240):
        assert compiled(np.zeros((batch, 2)))[0].tolist() == [[0, 0, 1, 1]] * batch
    assert compiled.compilations == 1


def test_run_time_sizes_that_must_be_equal_are_still_compared():
    compiled = gk.compile(Network(mx.sym.var("a") + mx.sym.var("b"), {}))
    for a, b in ((2, 2), (3, 3), (4, 1)):
        with pytest.raises(gk.Error, match="conflict") if a != b else contextlib.nullcontext():
            assert compiled(np.ones(a), np.ones(b))[0].tolist() == [2] * a


@pytest.mark.parametrize("path", sorted((GOLDEN / "mxnet-programs").glob("*.py")), ids=lambda path: path.stem)
def test_a_program(path):
    with mx.name.NameManager():
        results = runpy.run_path(str(path))["run"](mx)
    with np.load(path.with_suffix(".npz")) as expected:
        assert set(results) == set(expected)
        for key in expected:
            matches(results[key], expected[key], key)
