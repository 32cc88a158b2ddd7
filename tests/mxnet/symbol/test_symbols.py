"""Building symbols, inferring their shapes and types, and their JSON."""

import json
import pickle
import random
import re
import time

import numpy as np
import pytest
from paths import ROOT

import gradkiln as gk
import gradkiln.mxnet as mx
from gradkiln.frontends.mxnet.attribute_parser import parse_attributes
from gradkiln.frontends.mxnet.registry import OP_REGISTRY
from gradkiln.mxnet import symbol as S

MODELS = ROOT / "tests/golden/mxnet-models"


@pytest.fixture(autouse=True)
def names_from_zero():
    with mx.name.NameManager():
        yield


def dense(x=None, units=10, name="fc", **options):
    return S.FullyConnected(S.var("data") if x is None else x, num_hidden=units, name=name, **options)


def unrolled(steps):
    """Five nodes for each step."""
    xs, h = S.split(S.var("data"), num_outputs=steps, squeeze_axis=True), S.zeros((0, 4))
    w, u, outputs = S.var("w"), S.var("u"), []
    for x in xs:
        h = S.tanh(
            S.FullyConnected(x, w, num_hidden=4, no_bias=True) + S.FullyConnected(h, u, num_hidden=4, no_bias=True)
        )
        outputs.append(h.expand_dims(1))
    return S.concat(*outputs, dim=1)


# Building


def test_automatic_names_and_omitted_inputs():
    x = S.Convolution(S.var("data"), kernel=(3, 3), num_filter=2, no_bias=True)
    x = S.SoftmaxOutput(S.flatten(S.BatchNorm(x, beta=S.var("shift")) * 2 + x), name="softmax")
    assert x.list_arguments() == ["data", "convolution0_weight", "batchnorm0_gamma", "shift", "softmax_label"]
    assert x.list_auxiliary_states() == ["batchnorm0_moving_mean", "batchnorm0_moving_var"]
    assert x.get_internals().list_outputs()[-5:-2] == ["_mulscalar0_output", "_plus0_output", "flatten0_output"]
    assert x.get_children().list_outputs() == ["flatten0_output", "softmax_label"]
    assert (x.name, S.var("a").get_children(), repr(x)) == ("softmax", None, "<Symbol softmax>")
    assert S.contrib.MultiBoxPrior(x).name == "multiboxprior0"
    with mx.name.Prefix("net_"):
        assert dense(name=None).list_arguments() == ["data", "net_fullyconnected0_weight", "net_fullyconnected0_bias"]


def test_groups_are_indexed_and_iterated():
    parts = S.split(S.var("x"), num_outputs=3, name="s")
    assert [part.list_outputs() for part in parts] == [["s_output0"], ["s_output1"], ["s_output2"]]
    group = S.Group([parts[1:], S.var("y")])
    assert (len(group), group.name, group[-1].name, group["s_output2"].name) == (3, None, "y", "s")
    for index, complaint in [(3, "3 outputs"), ("s_output7", "s_output2"), ((0, 1), "by number or name")]:
        with pytest.raises(gk.Error, match=complaint):
            group[index]


def test_arithmetic_and_methods():
    a, b, x, y = S.var("a"), S.var("b"), np.array([[1, 2], [3, 4.0]]), np.array([[4, 2], [2, 1.0]])

    def formulas(a, b):
        sums = [1 - a, a / b, 2 / a - b, a**2, 2**b, a**b, -a % 3, abs(-a), np.float32(2) * a]
        return [*sums, a > b, a == b, a <= 2, a != 3, a.reshape((4, 1)), a.clip(2, 3), a.transpose().sum(axis=0)]

    got = S.Group([*formulas(a, b), S.maximum(2, a), a.astype("int32")]).eval(a=mx.nd.array(x), b=mx.nd.array(y))
    for ours, expected in zip(got, [*formulas(x, y), np.maximum(2, x), x], strict=True):
        np.testing.assert_allclose(ours.asnumpy(), expected, rtol=1e-5)
    assert got[-1].dtype is np.int32


def test_composition_copies():
    top = S.relu(dense(S.var("inner"), name="fc2"), name="top")
    both = top(inner=dense(), name="joined")
    assert both.list_arguments() == ["data", "fc_weight", "fc_bias", "fc2_weight", "fc2_bias"]
    assert (both.name, top.name, top.list_arguments()[0], top(S.var("z")).list_arguments()[0]) == (
        "joined",
        "top",
        "inner",
        "z",
    )


def test_annotations():
    with mx.AttrScope(ctx_group="a", __mood__="calm"), mx.AttrScope(ctx_group="b"):
        net = dense(S.var("data", lr_mult=2, shape=(1, 3)), wd_mult=0)
    net._set_attr(force_mirroring="True")
    assert [net.attr(key) for key in ("ctx_group", "__ctx_group__", "num_hidden", "other")] == ["b", "b", "10", None]
    found = S.load_json(net.tojson()).attr_dict()
    assert (found["data"]["lr_mult"], found["fc_weight"]["__mood__"], found["fc"]["wd_mult"]) == ("2", "calm", "0")
    assert S.var("later").list_attr() == {}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("(3,3)", (3, 3)),
        ("[3, 3]", (3, 3)),
        ("(3L, 3L)", (3, 3)),
        ("(3,)", (3,)),
        (" 3", (3,)),
        ("()", ()),
        (np.arange(2), (0, 1)),
    ],
)
def test_spellings_of_a_tuple(text, value):
    assert parse_attributes(OP_REGISTRY["tile"], {"reps": text}).reps == value


@pytest.mark.parametrize(
    "text", ["(3,,3)", "(3.5,)", "(3, 3]", "", "(,)", "1_0", "9" * 30, "__import__('os')", "((1,),)"]
)
def test_what_is_not_a_tuple(text):
    with pytest.raises(gk.Error, match="reps="):
        parse_attributes(OP_REGISTRY["tile"], {"reps": text})


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda x: S.Activation(x, act_type="swoosh"), "swoosh.*relu"),
        (lambda x: dense(x, units=None, colour=1), "no attribute 'colour'.*needs the attribute 'num_hidden'"),
        (lambda x: dense(x, no_bias=True, bias=x), "takes data, weight, but got bias"),
        (lambda x: S.relu(x, x), "got 2 inputs"),
        (lambda x: S.relu(x, data=x), "twice"),
        (lambda x: S.relu(S.Group([x, x])), "one output"),
        (lambda x: S.relu(np.ones(3)), "takes symbols"),
        (lambda x: dense(x, weight=mx.nd.ones((2, 2))), "takes symbols"),
        (lambda x: S.concat([x, x]), "separate symbols"),
        (lambda x: x + np.ones(3), "ndarray"),
        (bool, "neither true nor false"),
        (lambda x: S.Swoosh(x), "no mx.sym.Swoosh"),
        (lambda x: S.var("w", stype="csr"), "sparse arrays are not"),
        (lambda x: x.infer_shape(y=(1,)), "no argument named y"),
        (lambda x: x.infer_shape(x=3), "tuple of sizes"),
        (lambda x: (x + S.var("x")).simple_bind(mx.cpu(), x=(1,)), "more than one variable is called x"),
        (lambda x: dense(x).simple_bind(mx.cpu()), "infer the shape of x, fc_weight"),
        (lambda x: S.broadcast_add(x, S.zeros((0, 2))).simple_bind(mx.cpu(), x=(3, 2)), "_zeros0"),
        (lambda x: S.contrib.BilinearResize2D(x, scale_height=np.inf).infer_shape(x=(1, 1, 2, 2)), "BilinearResize2D"),
        (lambda x: S.var("w", attr={"__dtype__": "(-3,2)"}).infer_type(), "declares the type"),
        (lambda x: mx.gluon, "gradkiln.nn"),
        (lambda x: mx.io.NDArrayIter, "DataBatch"),
    ],
)
def test_mistakes(mistake, complaint):
    with pytest.raises(mx.base.MXNetError, match=complaint):
        mistake(S.var("x"))


# Inference


def test_shapes_flow_both_ways():
    assert dense().infer_shape((5, 4)) == ([(5, 4), (10, 4), (10,)], [(5, 10)], [])
    assert dense().infer_shape(data=(5, 0), fc_weight=(10, 4))[0][0] == (5, 4)
    assert dense(S.var("data", shape=(5, 4))).infer_shape(data=(2, 3))[1] == [(2, 10)]
    assert (S.relu(S.var("a")) + S.var("b")).infer_shape(a=(2, 0), b=(0, 3))[0] == [(2, 3), (2, 3)]
    assert (dense() + S.var("b")).infer_shape(data=(0, 4), b=(7, 0))[0][0] == (7, 4)
    assert S.concat(S.var("a"), S.zeros((0, 2)), dim=1).infer_shape(a=(3, 4))[1] == [(3, 6)]
    joined = S.concat(S.var("a"), S.var("b"), dim=1) + S.var("c")
    assert joined.infer_shape(a=(2, 5), b=(2, 0), c=(2, 15))[0][1] == (2, 10)
    assert joined.infer_shape_partial(a=(2, 0), b=(2, 0), c=(2, 16))[0][:2] == [(2, 0), (2, 0)]


def test_an_unknown_size_is_inferred_only_where_a_layer_leaves_no_choice():
    a, b = S.var("a"), S.var("b")

    def partial(net, **shapes):
        return net.infer_shape_partial(**shapes)[:2]

    assert partial(S.dot(a, b), a=(2, 0), b=(240, 5)) == ([(2, 240), (240, 5)], [(2, 5)])
    assert partial(S.reshape(a, shape=(6, 2)), a=(0, 4)) == ([(3, 4)], [(6, 2)])
    assert partial(S.reshape(a, shape=(0, 4, -1, 0)), a=(2, 2, 0, 0))[1] == [(2, 4, 0, 0)]
    assert partial(S.broadcast_add(a, b), a=(3, 2), b=(0, 2)) == ([(3, 2), (0, 2)], [(3, 2)])
    assert partial(S.slice(a, begin=(1,), end=(5,)), a=(0, 3))[1] == [(0, 3)]
    assert partial(S.slice(a, begin=(0,), end=(1000,)), a=(0, 3))[1] == [(0, 3)]
    assert partial(S.slice_axis(a, axis=0, begin=1, end=500), a=(0, 3))[1] == [(499, 3)]
    assert partial(S.tile(a, reps=(3, 1)) + b, a=(0, 2), b=(12, 2))[0][0] == (4, 2)
    halved = S.Pooling(a, kernel=(2,), stride=(2,), pool_type="max") + b
    assert partial(halved, a=(0, 3, 0), b=(2, 3, 4))[0][0] == (2, 3, 0)


def test_too_little_is_known():
    net = dense() + dense(S.var("state"), name="other")
    with pytest.warns(UserWarning, match="state, other_weight"):
        assert net.infer_shape(data=(5, 4)) == (None, None, None)
    arguments, outputs, _ = net.infer_shape_partial(data=(0, 4))
    assert (arguments[:4], outputs) == ([(0, 4), (10, 4), (10,), ()], [(0, 10)])
    convolution = S.Convolution(S.var("data"), kernel=(3, 3), num_filter=8, stride=(2, 2))
    assert convolution.infer_shape_partial(data=(0, 3, 9, 0))[1] == [(0, 8, 4, 0)]
    with pytest.warns(UserWarning, match="type of data"):
        assert dense().infer_type() == (None, None, None)


def test_a_conflict_names_the_operator_and_both_values():
    with pytest.raises(gk.Error, match=r'FullyConnected "fc".*\(10, 3\).*\(10, 4\)'):
        dense().infer_shape(data=(5, 4), fc_weight=(10, 3))
    with pytest.raises(gk.Error, match=r'elemwise_add "_plus0".*\(3,\).*\(2,\)'):
        (S.var("a") + S.var("b")).infer_shape(a=(2,), b=(3,))
    with pytest.raises(gk.Error, match=r'dot "dot0".*\(2, 3\).*\(4, 5\)'):
        S.dot(S.var("a"), S.var("b")).infer_shape(a=(2, 3), b=(4, 5))
    with pytest.raises(gk.Error, match=r'FullyConnected "fc".*float64.*float16'):
        dense().infer_type(data="float16", fc_weight="float64")


def test_types():
    half, single, double = np.float16, np.float32, np.float64
    net = S.BatchNorm(dense(S.cast(S.var("data"), dtype=half)))
    assert net.infer_type(data=single) == ([single, half, half, single, single], [half], [single, single])
    assert net.infer_type_partial()[0][:2] == [None, half]
    assert dense().infer_type(fc_weight=double)[0] == [double] * 3
    table = S.Embedding(S.var("ids", dtype="int32"), input_dim=5, output_dim=2)
    assert table.infer_type() == ([np.int32, single], [single], [])
    for is_int, result in ((True, np.int32), (False, double)):
        assert S._mul_scalar(S.var("data"), scalar=0.5, is_int=is_int).infer_type(data=np.int32)[1] == [result]


def test_ten_thousand_nodes_take_linear_time():
    def seconds(steps):
        start = time.process_time()
        net = pickle.loads(pickle.dumps(unrolled(steps)))
        assert net.infer_shape(data=(3, steps, 2))[1] == [(3, steps, 4)]
        assert net(data=S.var("x")).infer_type(x="float32")[1] == [np.float32]
        return time.process_time() - start

    assert seconds(2000) < 30 * max(seconds(200), 0.05)


def test_a_long_chain_of_views_runs():
    x = S.var("x")
    for _ in range(1200):
        x = x.transpose()
    assert x.eval(x=mx.nd.array([[1, 2]]))[0].asnumpy().tolist() == [[1, 2]]


# Files


def edited(change):
    document = json.loads(S.relu(dense(), name="act").tojson())
    change(document)
    return json.dumps(document)


def test_one_error_lists_all_that_is_lacking_and_the_graph_can_be_cut_above_it(tmp_path):
    def spoil(document):
        document["nodes"] += [
            {"op": "Swoosh", "name": "s", "inputs": [[4, 0]]},
            {"op": "Activation", "name": "a", "attrs": {"act_type": "zing"}, "inputs": [[5, 1]]},
            {"op": "relu", "name": "r", "attrs": {"leak": "1"}, "inputs": [[6, 0]]},
        ]
        document["heads"] = [[7, 0]]

    net = S.load_json(edited(spoil))
    weights = {"fc_weight": np.ones((10, 2), np.float32), "fc_bias": np.ones(10, np.float32)}
    mx.model.save_checkpoint(tmp_path / "m", 0, net, weights, {})
    for use in (net.infer_shape, lambda: net.simple_bind(mx.cpu()), lambda: gk.mxnet.load(tmp_path / "m", 0)):
        with pytest.raises(gk.Error, match=r"(?s)Swoosh.*zing.*leak"):
            use()
    assert net.get_internals()["act_output"].infer_shape(data=(1, 2))[1] == [(1, 10)]
    assert gk.mxnet.load(tmp_path / "m", 0, outputs="act")(np.ones((1, 2)))[0].tolist() == [[3] * 10]


def many_outputs(document):
    attributes = ({"num_outputs": str(99_999 - n)} for n in range(2000))
    document["nodes"] += [{"op": "split", "name": "s", "attrs": each, "inputs": [[0, 0]]} for each in attributes]


DAMAGED = {
    "empty": lambda: "",
    "truncated": lambda: dense().tojson()[:-30],
    "deep": lambda: "[" * 200_000,
    "a list": lambda: "[]",
    "no heads": lambda: edited(lambda d: d.pop("heads")),
    "cycle": lambda: edited(lambda d: d["nodes"][4].update(inputs=[[4, 0]])),
    "forward": lambda: edited(lambda d: d["nodes"][3].update(inputs=[[4, 0], [1, 0], [2, 0]])),
    "negative": lambda: edited(lambda d: d.update(heads=[[-1, 0]])),
    "no such output": lambda: edited(lambda d: d.update(heads=[[4, 1]])),
    "too few inputs": lambda: edited(lambda d: d["nodes"][3]["inputs"].pop()),
    "a number for text": lambda: edited(lambda d: d["nodes"][3]["attrs"].update(num_hidden=10)),
    "version": lambda: edited(lambda d: d["attrs"].update(mxnet_version="new")),
    "huge output": lambda: edited(lambda d: (d["nodes"][4].update(op="Swoosh"), d.update(heads=[[4, 10**12]]))),
    "many outputs": lambda: edited(many_outputs),
}


@pytest.mark.parametrize("damage", DAMAGED)
def test_a_damaged_file_is_refused_by_name(damage, tmp_path):
    (tmp_path / "bad.json").write_text(DAMAGED[damage]())
    with pytest.raises(gk.Error, match=r"bad\.json is not"):
        S.load(tmp_path / "bad.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_by_a_windows_editor(encoding, tmp_path):
    (tmp_path / "m.json").write_text(dense(name="größe").tojson(), encoding, newline="\r\n")
    assert S.load(tmp_path / "m.json").name == "größe"


@pytest.mark.parametrize("name", ["legacy_0_8_untagged", "net_ocr_bilstm", "net_fpn", "slicing", "multibox_detection"])
def test_mutated_files_work_or_raise_our_errors(name):
    rng, text = random.Random(name), (MODELS / name / "model-symbol.json").read_text()
    with np.load(MODELS / name / "case.npz") as case:
        shapes = {key[3:]: case[key].shape for key in case if key.startswith("in/")}
    tokens = [found.span() for found in re.finditer(r'-?\d+|"[^"\n]*"|\[\]', text)]
    numbers = ["0", "-1", "1", "7", "-9", "99999999999", "1e99"]
    others = ["null", "[]", "{}", '""', '"None"', '"()"', '"(0, 0)"', '"-1"', '"nan"', '"(1,1,1,1,1)"', '"99999999999"']
    for _ in range(120):
        (start, end), other = rng.choice(tokens), rng.choice(tokens)
        new = rng.choice([text[slice(*other)], rng.choice(others if text[start] in '"[' else numbers)])
        try:
            net = S.load_json(text[:start] + new + text[end:])
            net.infer_type_partial()
            net.infer_shape_partial(**shapes)
        except gk.Error:
            pass


def test_the_manual_lists_exactly_the_operators():
    table = (ROOT / "docs/mxnet.md").read_text().partition("\n## Operators\n")[2].partition("\n|")[2]
    assert sorted(re.findall(r"`(\w+)`", table)) == sorted(OP_REGISTRY)
    assert all(getattr(S, name).__doc__ for name in dir(S))


def test_none_is_a_value_where_an_attribute_allows_it():
    symbol = S.load_json(S.sort(S.var("x"), axis=None).tojson())
    assert symbol.eval(x=mx.nd.array([[4, 1], [3, 2]]))[0].asnumpy().ravel().tolist() == [1, 2, 3, 4]


def test_made_arrays_are_saved_with_a_type_that_mxnet_reads():
    made = [mx.sym.zeros(2), mx.sym.ones(2), mx.sym.full(2, 7), mx.sym.eye(2), mx.sym.linspace(0, 1, 3)]
    for symbol in (*made, mx.sym.arange(3, dtype=None)):
        assert mx.sym.load_json(symbol.tojson()).attr("dtype") == "float32"
