"""ONNX Runtime gives our outputs from the files that `gk.onnx.save` writes, at sizes other than the example's."""

import numpy as np
import pytest
import torch
from onnx_export import Function, interpreted
from oracle import OURS, THOROUGHNESS, agree, normal
from records import RECORDS

import gradkiln as gk
from benchmarks.ports import PORTS
from gradkiln import nn
from gradkiln.frontends.mxnet.operators.layers.recurrent import rnn as mxnet_rnn
from gradkiln.frontends.onnx.proto import writer
from gradkiln.nn import functional as F
from gradkiln.nn.utils import parametrize
from tests.mxnet.test_golden import MODELS, matches, read_case

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|records)")
LENGTH = {"input": {0: "batch", 1: "length"}}


def sampled(cases, every):
    return list(cases)[:: 1 if THOROUGHNESS > 1 else every]


@pytest.mark.parametrize("dtype", ["half", "float", "double"])
def test_extremes_keep_nan(dtype, export):
    def extremes(x):
        x = getattr(x, dtype)()
        return x.amax(1), x.amin((1, 2)), x.argmax(2), x.argmin(1)

    x = normal(3, 4, 5)
    x[0, 1, 2:4], x[1, 0, 0], x[2, 0, :2] = np.nan, np.nan, [np.inf, -np.inf]
    for found, expected in zip(export(Function(extremes), x)(x), extremes(torch.tensor(x)), strict=True):
        np.testing.assert_array_equal(found, expected)


def with_batch(arrays, size):
    return [np.resize(x, (size, *x.shape[1:])) if x.shape[:1] == arrays[0].shape[:1] != () else x for x in arrays]


def batch_axes(names, arrays):
    return {name: [0] for name, x in zip(names, arrays, strict=True) if x.shape[:1] == arrays[0].shape[:1] != ()}


def agrees_at_other_batches(export, model, arrays):
    """Unless the function needs its batch size, which a clear error must then say."""
    names = [f"x{number}" for number in range(len(arrays))]
    try:
        saved = export(model, *arrays, input_names=names, dynamic_axes=batch_axes(names, arrays))
    except gk.Error as error:
        assert "dynamic_axes={}" in str(error)
        return export(model, *arrays, dynamic_axes={})
    for size in (1, 11):
        try:
            expected = interpreted(model, *with_batch(arrays, size))
        except gk.Error:
            continue
        for got, wanted in zip(saved(*with_batch(arrays, size)), expected, strict=True):
            assert got.shape == wanted.shape
            agree(got, wanted)
    return saved


# ONNX leaves it to the runtime.
RANKING_NAN = ("tensors: argmax of NaN", "windows: max indices of NaN and -inf")


@pytest.mark.parametrize("name", sampled((name for name in RECORDS if name not in RANKING_NAN), 12))
def test_records(export, name):
    record = RECORDS[name]
    model = Function(lambda *xs: record.function(OURS, *xs))
    arrays = [x.astype(np.float32) if x.dtype == np.float64 else x for x in record.arrays]
    arrays = arrays or [normal(2)]
    if not record.arrays:
        model = Function(lambda _: record.function(OURS))
    agrees_at_other_batches(export, model, arrays).agrees(model, *arrays)


@pytest.mark.parametrize("name", sampled(MODELS, 11))
def test_mxnet_models(export, name):
    prefix, case = read_case(name)
    model = gk.mxnet.load(prefix, 0)
    arrays = [case["in"][name] for name in model.input_names]
    if not arrays:
        pytest.skip("the model has no input")
    outputs = agrees_at_other_batches(export, model, arrays)(*arrays)
    for got, expected in zip(outputs, interpreted(model, *arrays), strict=True):
        matches(got, expected, name)


WORKLOADS = {
    "convnet": (1, 28, 28),
    "mlp": (784,),
    "resnet18": (3, 32, 32),
    "lstm": (5,),
    "mobilenet": (3, 32, 32),
    "transformer": (7,),
    "deform": (3, 9, 9),
}


@pytest.mark.parametrize("name", sampled(WORKLOADS, 3))
def test_workloads(export, name):
    shape, model = WORKLOADS[name], PORTS[name](WORKLOADS[name], 10)

    def batch(size):
        return (
            np.random.default_rng(size).integers(10, size=(size, *shape))
            if name in ("lstm", "transformer")
            else normal(size, *shape)
        )

    saved = export(model, batch(1))
    saved.agrees(model, batch(1))
    saved.agrees(model, batch(5))
    assert not {"Expand", "Scan", "Cast"} & set(saved.operators)


def test_a_workload_that_holds_its_batch_size(export):
    model, x = PORTS["gru"]((4, 4), 10), normal(32, 4, 4)
    model.lengths = gk.arange(32) % 5
    with pytest.raises(gk.Error, match=r'(?s)cannot be dynamic.*layer "gru".*dynamic_axes=\{\}'):
        export(model, x)
    export(model, x, dynamic_axes={}).agrees(model, x)


def test_a_file_reads_like_its_model(export):
    layers = [
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU6(),
        nn.AvgPool2d(2),
        nn.LeakyReLU(),
        nn.AdaptiveAvgPool2d(1),
    ]
    model = nn.Sequential(*layers, nn.Flatten(), nn.Linear(4, 5), nn.LayerNorm(5), nn.Dropout(), nn.Softmax(1))
    model(normal(4, 3, 8, 8))
    saved = export(model, normal(1, 3, 8, 8))
    assert [node.name for node in saved.proto.graph.node] == [
        *("0/Conv", "1/BatchNormalization", "2/Clip", "3/AveragePool", "4/LeakyRelu", "5/GlobalAveragePool"),
        *("7/Flatten", "7/Gemm", "8/LayerNormalization", "10/Softmax"),
    ]
    assert (saved.inputs, saved.outputs) == ({"input": ["batch", 3, 8, 8]}, {"output": ["batch", 5]})
    assert (saved.proto.opset_import[0].version, saved.proto.ir_version) == (18, 8)
    for name, array in model.state_dict().items():
        assert name.endswith("tracked") or np.array_equal(saved.weights[name], array)
    saved.agrees(model, normal(3, 3, 8, 8))


def test_the_model_and_the_random_state_are_left_alone(export):
    model = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout().eval(), Function(lambda x: x + gk.rand(x.shape)))
    before, modes = model.state_dict(), [module.training for module in model.modules()]
    gk.manual_seed(0)
    expected = gk.rand(3).numpy()
    gk.manual_seed(0)
    (draws,) = export(model, normal(2, 3))(np.zeros((1000, 3), np.float32))
    assert np.array_equal(gk.rand(3).numpy(), expected)
    assert [module.training for module in model.modules()] == modes
    assert all(np.array_equal(array, before[name]) for name, array in model.state_dict().items())
    assert 0 <= draws.min() < 0.1 < 0.45 < draws.mean() < 0.55 < 0.9 < draws.max() <= 1


@pytest.mark.parametrize(
    ("layer", "operator"),
    [
        (lambda: nn.LSTM(3, 4, 2, bidirectional=True), "LSTM"),
        (lambda: nn.GRU(3, 4, reverse=True, bias=False), "GRU"),
        (lambda: nn.GRU(3, 4, reset_gate="before", last_step_only=True), "GRU"),
        (lambda: nn.RNN(3, 4, nonlinearity="relu"), "RNN"),
        (lambda: nn.LSTM(3, 4, proj_size=2, peepholes="diagonal", bidirectional=True), "Scan"),
    ],
)
def test_recurrent_layers_with_lengths(export, layer, operator):
    model = Function(lambda self, x, lengths: self.layer(x, lengths=lengths), layer=layer())
    axes = {"x": {0: "steps", 1: "batch"}, "lengths": {0: "batch"}}
    saved = export(model, normal(5, 1, 3), np.array([4]), input_names=["x", "lengths"], dynamic_axes=axes)
    assert operator in saved.operators
    saved.agrees(model, normal(9, 4, 3), np.array([3, 0, 8, 1]))
    saved.agrees(model, normal(1, 1, 3), np.array([1]))


@pytest.mark.parametrize(
    ("mode", "gates", "options", "operator"),
    [
        ("rnn_tanh", 1, {}, "RNN"),
        ("gru", 3, {}, "GRU"),
        ("lstm", 4, {}, "LSTM"),
        ("lstm", 4, {"lstm_state_clip_min": -0.1, "lstm_state_clip_max": 0.2}, "Scan"),
    ],
)
def test_mxnet_recurrent_layers(export, mode, gates, options, operator):
    model = Function(lambda *inputs: mxnet_rnn(*inputs, state_size=4, num_layers=1, mode=mode, **options))
    inputs = normal(5, 2, 3), normal(gates * 4 * (3 + 4 + 2)), *[normal(1, 2, 4)] * (2 if mode == "lstm" else 1)
    saved = export(model, *inputs, dynamic_axes={})
    assert operator in saved.operators
    saved.agrees(model, *inputs)


def test_a_recurrent_state_as_nested_inputs(export):
    model, axes = nn.LSTM(3, 4), {name: {1: "batch"} for name in "xhc"}
    saved = export(model, normal(5, 2, 3), (normal(1, 2, 4),) * 2, input_names=list("xhc"), dynamic_axes=axes)
    saved.agrees(Function(lambda x, h, c: model(x, (h, c))), normal(5, 3, 3), normal(1, 3, 4), normal(1, 3, 4, seed=1))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("mixes_rows", [False, True])
def test_a_custom_cell_with_a_loop_inside(export, reverse, mixes_rows):
    def forward(self, x, lengths):
        def cell(state, x):
            total, _ = gk.scan(lambda total, column: (total * 0.5 + column, None), x[:, 0], x.T)
            new = (self.mix(state) + x + total[:, None]).tanh()
            return new - new.mean(0) * 0.5 if mixes_rows else new, {"twice": new * 2, "same": x}

        return gk.scan(cell, gk.zeros(x.shape[0], 3), x.transpose(0, 1), lengths=lengths, reverse=reverse)

    model, axes = Function(forward, mix=nn.Linear(3, 3)), {"input_0": [0, 1], "input_1": [0]}
    saved = export(model, normal(2, 4, 3), np.array([4, 2]), dynamic_axes=axes)
    assert list(saved.outputs) == ["output_0", "twice", "same"]
    saved.agrees(model, normal(3, 6, 3), np.array([5, 0, 2]))
    saved.agrees(model, normal(1, 2, 3), np.array([1]))


def test_a_transformer_with_a_dynamic_length(export):
    def forward(self, tokens):
        x = self.words(tokens) + self.places[: tokens.shape[1]]
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        x = self.block(x, mask, src_key_padding_mask=tokens == 0)
        return x[:, -1], x.mean(1), x.var(1, correction=0), x.argmax(-1)

    block = nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True)
    model = Function(forward, words=nn.Embedding(9, 8), places=nn.Parameter(normal(12, 8)), block=block)
    saved = export(model, np.ones((1, 12), np.int64), dynamic_axes=LENGTH)
    assert saved.outputs["output_3"] == ["batch", "length"]
    assert {"LayerNormalization", "Softmax", "ArgMax"} <= set(saved.operators)
    assert not {"Expand", "GatherElements"} & set(saved.operators)
    for shape in [(1, 1), (4, 7), (2, 12)]:
        saved.agrees(model, np.random.default_rng(0).integers(9, size=shape))


def test_images_of_any_size(export):
    def forward(self, x):
        y = F.max_pool2d(self.down(F.pad(x, (1, 1, 1, 1), "reflect")), 3, 2, ceil_mode=True)
        y = self.norm(self.up(F.avg_pool2d(y, 3, 1, 1, count_include_pad=False)))
        y = F.interpolate(F.interpolate(y, scale_factor=2), x.shape[2:], mode="bilinear")
        return y + x, F.conv2d(x, self.down.weight, stride=2, padding="same").flatten(2).mean(2)

    model = Function(forward, down=nn.Conv2d(2, 4, 3, 2), up=nn.ConvTranspose2d(4, 2, 3, 2), norm=nn.GroupNorm(1, 2))
    saved = export(model, normal(1, 2, 16, 16), dynamic_axes={"input": {0: "batch", 2: "height", 3: "width"}})
    for shape in [(1, 2, 21, 40), (3, 2, 14, 11)]:
        saved.agrees(model, normal(*shape))


def test_pooling_images_that_may_shrink_to_one_pixel(export):
    def forward(x):
        ceiled = F.avg_pool2d(x, 3, 2, 1, ceil_mode=True), F.max_pool2d(x, 2, 2, 1, ceil_mode=True)
        return *ceiled, F.adaptive_max_pool2d(x, 1), F.adaptive_avg_pool2d(F.max_pool2d(x, 9, 9, 4), 1)

    model = Function(forward)
    saved = export(model, normal(1, 2, 9, 9), dynamic_axes={"input": [0, 2, 3]})
    for shape in [(2, 2, 6, 11), (1, 2, 31, 4)]:
        saved.agrees(model, normal(*shape))


SIZE_RULES = {
    "clamped slices": lambda x: (x[:, :8].flatten(), x[:, -3:] * 2, x[:, 1:-1:2], x[:, :100]),
    "halves": lambda x: (x[:, : x.shape[1] // 2], x[:, (x.shape[1] + 1) // 2 :]),
    "scales": lambda x: (
        x / x.shape[1] ** 0.5,
        x.sum() * (1 / x.numel()),
        x * (1 / (x.shape[1] + 1)),
        gk.tensor(x.numel()),
    ),
    "joined": lambda x: (
        gk.cat([x, x.T.reshape(x.shape), gk.ones(len(x), 2)], 1).cumsum(1) + gk.arange(2 * x.shape[1] + 2)
    ),
    "unbiased": lambda x: (x.var(), x.std(1)),
    "spaced": lambda x: x + gk.linspace(0, 1, len(x))[:, None],
    "rolled": lambda x: x.roll(1, 1) + gk.arange(x.shape[1]),
    "padded to a multiple": lambda x: F.pad(x, (0, -x.shape[1] % 4)).unflatten(1, (-1, 4)),
    "sorted": lambda x: (x.sort(1), x.topk(1, 0)),
}


@pytest.mark.parametrize("name", SIZE_RULES)
def test_numbers_that_follow_the_sizes(export, name):
    model = Function(lambda x: SIZE_RULES[name](x))
    saved = export(model, normal(2, 10), dynamic_axes=LENGTH)
    for shape in [(1, 4), (5, 131), (3, 2000)]:
        saved.agrees(model, normal(*shape))


def test_a_gradient_inside_the_model(export):
    def forward(self, x):
        x = x.clone().requires_grad_()
        return gk.autograd.grad(self.norm(x).tanh().sum(), x)

    model = Function(forward, norm=nn.LayerNorm(3))
    export(model, normal(2, 3)).agrees(model, normal(4, 3))


class LowRank(nn.Module):
    def __init__(self, rows, columns):
        super().__init__()
        self.up, self.down = nn.Parameter(normal(rows, 2)), nn.Parameter(normal(2, columns))

    def forward(self, weight):
        return weight + self.up @ self.down


def test_parametrized_weights_are_merged(export):
    model = nn.Sequential(parametrize.register_parametrization(nn.Linear(3, 4), "weight", LowRank(4, 3)))
    saved = export(model, normal(2, 3))
    assert (saved.operators, set(saved.weights)) == (["Gemm"], {"0.weight", "0.bias"})
    saved.agrees(model, normal(5, 3))


def test_half_precision(export):
    model, x = nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4)).half(), normal(5, 3).astype(np.float16)
    saved = export(model, normal(2, 3))
    assert saved.weights["0.weight"].dtype == np.float16
    agree(saved(x)[0], interpreted(model, x)[0], 5e-3)


@pytest.mark.parametrize("norm", [lambda: nn.LayerNorm(4), lambda: nn.GroupNorm(2, 4)], ids=["layer", "group"])
def test_a_norm_of_half_precision_on_a_float32_input(export, norm):
    model = Function(lambda self, x: self.norm(x.float()), norm=norm().half())
    export(model, normal(2, 4)).agrees(model, normal(5, 4).astype(np.float16))


@pytest.fixture(scope="module")
def encoder_file(tmp_path_factory):
    """From PyTorch, in an opset older than ours."""

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.mix = torch.nn.Embedding(9, 6), torch.nn.Linear(6, 6)

        def forward(self, ids, mask):
            x = self.mix(self.words(ids)) * mask.unsqueeze(2)
            return x - x.mean(1, keepdim=True).softmax(2)

    path, ids = tmp_path_factory.mktemp("encoder") / "encoder.onnx", torch.ones(2, 3, dtype=torch.int64)
    names = {"input_names": ["ids", "mask"], "output_names": ["hidden"]}
    axes = {name: {0: "rows", 1: "length"} for name in ("ids", "mask", "hidden")}
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(Encoder(), (ids, ids), path, dynamo=False, opset_version=11, dynamic_axes=axes, **names)
    return path


def tokens(*shape):
    return np.random.default_rng(0).integers(9, size=shape), np.ones(shape, np.int64)


def test_a_loaded_model_keeps_its_own_nodes(export, encoder_file):
    model = gk.onnx.load(encoder_file)
    next(model.parameters()).mul_(2)
    saved = export(model, output_names=["states"])
    assert saved.inputs == {"ids": ["rows", "length"], "mask": ["rows", "length"]}
    assert (list(saved.outputs), saved.proto.opset_import[0].version) == (["states"], 11)
    saved.agrees(model, *tokens(3, 5))
    assert export(model, *tokens(2, 4), dynamic_axes={"ids": [0], "mask": [0]}).inputs["ids"] == ["batch", 4]


def test_a_loaded_model_under_a_new_head(export, encoder_file):
    def forward(self, ids, mask):
        hidden = self.body(ids, mask=mask)[0] + self.body(ids.flip(1), mask)[0]
        return self.head((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True) + hidden.mean(1))

    model = Function(forward, body=gk.onnx.load(encoder_file), head=nn.Linear(6, 2))
    saved = export(model, *tokens(1, 4))
    assert saved.inputs == {"ids": ["rows", "length"], "mask": ["rows", "length"]}
    assert set(model.state_dict()) <= set(saved.weights)
    for shape in [(1, 1), (3, 9)]:
        saved.agrees(model, *tokens(*shape))


def test_large_weights_lie_beside_the_file(export, monkeypatch, tmp_path):
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)
    model = nn.Sequential(nn.Linear(30, 31), nn.Linear(31, 32))
    export(model, normal(2, 30)).agrees(model, normal(3, 30))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.onnx", "model.onnx.data"]
    assert (tmp_path / "model.onnx").stat().st_size < 1500


@pytest.mark.parametrize(
    ("examples", "options", "message"),
    [
        ((), {}, "needs an example"),
        ((normal(2, 4),), {}, "expects 3 input features"),
        ((normal(2, 3),), {"input_names": "x"}, "must be a list"),
        ((normal(2, 3),), {"output_names": ["a", "b"]}, "has 2 names, but the model has 1"),
        ((normal(2, 3),), {"output_names": ["input"]}, "used twice"),
        ((normal(2, 3),), {"dynamic_axes": {"x": [0]}}, "the inputs and outputs are input, output"),
        ((normal(2, 3),), {"dynamic_axes": {"input": [2]}}, "which has 2 axes"),
        ((normal(2, 3),), {"dynamic_axes": {"input": 0}}, "a list of axes"),
        ((normal(2, 3),), {"dynamic_axes": {"input": {0: "n", 1: "n"}}}, "has size 2 in one place"),
        ((normal(2, 3),), {"dynamic_axes": {"input": {1: "features"}}}, "'features' cannot be dynamic"),
    ],
)
def test_mistakes(export, examples, options, message):
    with pytest.raises(gk.Error, match=message):
        export(nn.Linear(3, 2), *examples, **options)
