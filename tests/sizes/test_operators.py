"""Operators and layers on run-time sizes: they pin nothing, guard only what they must, and give the exact results."""

import copy
import itertools
import math
import re
from functools import partial

import numpy as np
import pytest
import torch
from oracle import OURS, THEIRS, THOROUGHNESS, agree, cross_entropy, normal, sample
from records import RECORDS
from symbolic import agree_at_other_sizes, compiled_agrees, trace_dynamic

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F
from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.symbolic import text_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|records)")


def _layer(make, call=lambda layer, *xs: layer(*xs)):
    layer = make()
    return lambda *xs: call(layer, *xs)


def _image(function):
    return function, "b.hw", normal(1, 4, 9, 10)


def _sequence(function):
    return function, "bt.", normal(1, 5, 4)


def _resize(size_of=None, **options):
    return _image(lambda x: F.interpolate(x, size_of and size_of(*x.shape[2:]), **options))


def _attend(layer, x, padding, mask):
    return layer(x, x, x, padding, attn_mask=mask)[0]


def _decode(layer, x, memory, padding):
    mask = nn.Transformer.generate_square_subsequent_mask(x.shape[1])
    return layer(x, memory, mask, memory_key_padding_mask=padding, tgt_is_causal=True)


def _with_lengths(layer, x):
    return layer(x, lengths=gk.arange(x.shape[0]) % (x.shape[1] + 1))[0]


def _attending_cell(state, x):
    return state + F.scaled_dot_product_attention(x, x, x), None


def _ctc(x, targets):
    steps, batch, _ = x.shape
    counts = gk.full((batch,), targets.shape[1]).clamp(max=steps // 2)
    return F.ctc_loss(x.log_softmax(2), targets, gk.full((batch,), steps), counts)


def _unpool(x):
    values, indices = F.max_pool2d(x, 3, 1, 1, return_indices=True)
    return F.max_unpool2d(values, indices, 3, 1, 1, x.shape)


def _padded_to_fit(x):
    """What a U-Net does to odd sizes."""
    up = F.interpolate(F.max_pool2d(x, 2, ceil_mode=True), scale_factor=2)
    rows, columns = (a - b for a, b in zip(x.shape[2:], up.shape[2:], strict=True))
    return x + F.pad(up, [columns // 2, columns - columns // 2, rows // 2, rows - rows // 2])


class _Doubling(gk.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        return 2 * (x + y)

    @staticmethod
    def backward(ctx, dy):
        return 2 * dy, 2 * dy


WORDS, FLAGS, SAME = np.array([[1, 3, 2, 1, 3]]), normal(1, 5) > 0, {"padding": "same"}
# Each has a function, the axes that vary and the arrays to trace with. One program must serve every size.
UNGUARDED = {
    "linear": _sequence(nn.Linear(4, 3)),
    "embedding": (nn.Embedding(4, 3, padding_idx=1), "bt", WORDS),
    "embedding_bag": (nn.EmbeddingBag(4, 3, mode="max"), "bt", WORDS),
    "embedding_bag with offsets": (nn.EmbeddingBag(4, 3), "t b", WORDS[0], np.array([0])),
    "conv": _image(nn.Conv2d(4, 3, 3, 2, 1)),
    "conv same": _image(nn.Conv2d(4, 3, (2, 5), **SAME)),
    "conv same, strided": _image(nn.Conv2d(4, 3, (2, 5), (3, 2), **SAME)),
    "conv same, strided and replicated": _image(nn.Conv2d(4, 3, 3, 2, padding_mode="replicate", **SAME)),
    "transposed": _image(nn.ConvTranspose2d(4, 3, 3, 2, 1, 1)),
    "transposed same": _image(nn.ConvTranspose2d(4, 3, 3, 2, **SAME)),
    "transposed to a size": _image(
        _layer(lambda: nn.ConvTranspose2d(4, 3, 3, 2, 1), lambda up, x: up(F.max_pool2d(x, 1, 2), x.shape[2:]))
    ),
    "deformable": _image(_layer(lambda: nn.DeformConv2d(4, 3, 1), lambda conv, x: conv(x, x[:, :2]))),
    "batch_norm in evaluation": _image(nn.BatchNorm2d(4).eval()),
    "batch_norm": (nn.BatchNorm2d(4), "b.h.", normal(1, 4, 1, 2)),
    "instance_norm": (nn.InstanceNorm2d(4, track_running_stats=True), "b.h.", normal(1, 4, 1, 2)),
    "group_norm": _image(nn.GroupNorm(2, 4)),
    "layer_norm": _sequence(nn.LayerNorm(4)),
    "layer_norm of the image": _image(lambda x: F.layer_norm(x, x.shape[1:])),
    "local_response_norm": _image(nn.LocalResponseNorm(2)),
    "dropout": _image(lambda x: F.dropout2d(F.dropout(x))),
    "cross_entropy": (lambda x, y: F.cross_entropy(x.mT, y, label_smoothing=0.1), "bt. bt", normal(1, 5, 4), WORDS),
    "weighted losses": _sequence(lambda x: F.mse_loss(x, x.exp(), weight=x[..., :1].abs(), loss_weight=x[:1])),
    "kl_div": _sequence(lambda x: F.kl_div(x, x.exp(), reduction="batchmean")),
    "ctc_loss": (_ctc, "tb. bl", normal(7, 1, 4), WORDS[:, :3]),
    "attention": (F.scaled_dot_product_attention, "bt. bs. bs. bts", *[normal(1, 5, 4)] * 3, normal(1, 5, 5)),
    "multi-head attention": (
        _layer(lambda: nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True), _attend),
        "bt. bt tt",
        *(normal(1, 2, 4), FLAGS[:, :2], normal(2, 2)),
    ),
    "a mask for each head": _sequence(
        _layer(
            lambda: nn.MultiheadAttention(4, 1, batch_first=True), lambda layer, x: _attend(layer, x, None, x @ x.mT)
        )
    ),
    "decoder": (
        _layer(lambda: nn.TransformerDecoderLayer(4, 2, 6, batch_first=True), _decode),
        "bt. bs. bs",
        *(normal(1, 1, 4), normal(1, 5, 4), FLAGS),
    ),
    "lstm": _sequence(_layer(lambda: nn.LSTM(4, 3, 2, True, True, 0.5, True), lambda layer, x: layer(x)[1][0])),
    "gru with lengths": _sequence(_layer(lambda: nn.GRU(4, 3, batch_first=True, bidirectional=True), _with_lengths)),
    "scan that attends": _image(
        lambda x: gk.scan(_attending_cell, x[:, 0], x.transpose(0, 1), lengths=gk.full(x.shape[:1], 3))[0]
    ),
    "scan that mixes rows": _sequence(
        lambda x: gk.scan(lambda h, y: (h + y - y.mean(0), h), x[0], x, lengths=gk.arange(x.shape[1]) % 2)[1]
    ),
    "pad_sequence": (lambda *xs: nn.utils.rnn.pad_sequence(xs, True, 2, "left"), "s. t.", normal(3, 2), normal(3, 2)),
    "max pooling": _image(lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True)),
    "max pooling, same": _image(lambda x: F.max_pool2d(x, (5, 3), 2, "same", return_indices=True)[1]),
    "average pooling": _image(lambda x: F.avg_pool2d(x, 3, 2, 1, True, False) + F.avg_pool2d(x, 3, 2, 1, True)),
    "average pooling, same": _image(lambda x: F.avg_pool2d(x, 3, 2, "same") + F.lp_pool2d(x, 2, 3, 2, **SAME)),
    "pooling of the whole image": _image(lambda x: F.avg_pool2d(x, x.shape[2:]) + F.max_pool2d(x, x.shape[2:])),
    "adaptive average": _image(nn.AdaptiveAvgPool2d((3, 10))),
    "adaptive max": _image(lambda x: F.adaptive_max_pool2d(x, (3, 7)) + F.adaptive_max_pool2d(x, 1)),
    "adaptive indices": _image(lambda x: F.adaptive_max_pool2d(x, (x.shape[3], 2), True)[1]),
    "unpooling": _image(_unpool),
    "nearest by 2": _resize(scale_factor=2),
    "nearest by 3": _resize(scale_factor=(3, 1.5), mode="nearest-exact"),
    "nearest to a size": _resize(lambda h, w: (w, 120)),
    "linear by a factor": _resize(scale_factor=(1.25, 2), mode="bilinear"),
    "linear to a size": _resize(lambda h, w: (w, 5), mode="bilinear", align_corners=True),
    "cubic": _resize(lambda h, w: (9, h + w), mode="bicubic"),
    "antialiased": _resize(lambda h, w: (3, math.ceil(w / 2)), mode="bicubic", antialias=True),
    "padding to fit": _image(_padded_to_fit),
    "padding to a multiple": _image(lambda x: F.pad(x, (0, -x.shape[3] % 4, -x.shape[2] % 8, 0), value=1)),
    "replicate": _image(lambda x: F.pad(x, (2, 0, 1, x.shape[2]), "replicate")),
    "circular and symmetric": _image(lambda x: F.pad(x, (1, 1), "circular") + F.pad(x, (1, 1), "symmetric")),
    "blocks": _image(lambda x: F.fold(F.unfold(x, 3, padding=1, stride=2), x.shape[2:], 3, padding=1, stride=2)),
    "grids": _image(
        lambda x: F.grid_sample(
            x, F.affine_grid(x.mean((2, 3))[:, :2, None].repeat(1, 1, 3), x.shape, True), "bilinear", "reflection", True
        )
    ),
    "pixel_shuffle": _image(lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2)),
    "chunk and split": _sequence(lambda x: x.repeat(1, 3, 1).chunk(3, 1)[2] + x.repeat(2, 1, 1).split(x.shape[0])[1]),
    "positions from sizes": _sequence(lambda x: x[:, x.shape[1] - 1] + x.narrow(1, x.shape[1] // 2, 1)[:, -1]),
    "roll": _sequence(lambda x: x.roll((-3, x.shape[1] // 2), (0, 1)) + x.roll(1)),
    "repeat_interleave": _sequence(lambda x: x.repeat_interleave(x.shape[1], 0).repeat_interleave([2], 1)),
    "triangles": _sequence(lambda x: (x @ x.mT).tril(x.shape[0] - 2) + gk.eye(x.shape[1]).triu()),
    "diagonals": _sequence(lambda x: x.diagonal(0, 0, 1).sum(0).diag(-1).diag(-1)),
    "unfold": _sequence(lambda x: F.pad(x, (0, 0, 1, 1)).unfold(1, 3, 2).sum(1) + x.unfold(1, 1, 1).sum(1)),
    "einsum and stack": _sequence(lambda x: gk.einsum("btd,ctd,sb...->st", x, x, gk.stack([x, x]).sum((2, 3)))),
    "ranges": _sequence(lambda x: gk.linspace(0, x.shape[0], x.shape[1]) + gk.arange(0.0, x.shape[1] / 2, 0.5)),
    "sizes as numbers": _sequence(
        lambda x: (
            x.clamp(max=x.shape[1] / 4).abs() ** (1 / x.shape[1]) * gk.tensor(x.shape[0]) + gk.tensor(x.shape).sum()
        )
    ),
    "order": _sequence(lambda x: x.sort(1).values + x.median(1, True).values + x.topk(1, 0).values),
    "variance": _sequence(lambda x: x.var(0) + x.std(1, correction=1.5).mean(0)),
    "random": _sequence(lambda x: gk.randn_like(x)[gk.randperm(x.shape[0])] + gk.randint(x.shape[1], (1,))),
    "custom gradient": (_Doubling.apply, "bt. .t.", normal(1, 5, 4), normal(1, 5, 4)),
}

# These records need a size as a plain number. A convolution has code for each tap of its filter, which is an argument
# there, `unbind` makes a tensor for each slice, and the others slice a NumPy array.
PINNING = re.compile(r"conv|transposed|output padding|chunk unbind|yolo_loss without")


@pytest.mark.parametrize("name", UNGUARDED)
def test_one_trace_at_batch_one_serves_every_size(name):
    function, axes, *arrays = UNGUARDED[name]
    traced, letters = trace_dynamic(function, arrays, axes), sorted(set(axes) - set(". "))
    for values in itertools.product((1, 2, 7, 130), repeat=len(letters)):
        sizes = dict(zip(letters, values, strict=True))
        shapes = [tuple(map(sizes.get, names, x.shape)) for names, x in zip(axes.split(), arrays, strict=True)]
        assert traced.shapes.solve(shapes) is not None, str(traced.shapes)
    agree_at_other_sizes(traced, function, arrays, 2 * THOROUGHNESS)


@pytest.mark.parametrize("name", sample(UNGUARDED, 40))
def test_compiled_programs_agree_with_the_interpreter(name):
    function, axes, *arrays = UNGUARDED[name]
    compiled_agrees(trace_dynamic(function, arrays, axes), function, arrays)


@pytest.mark.parametrize("name", sample(RECORDS, 6))
def test_records_pin_nothing_and_hold_at_the_sizes_that_their_guards_admit(name, monkeypatch):
    function, arrays = partial(RECORDS[name].function, OURS), RECORDS[name].arrays
    if not PINNING.search(name):
        monkeypatch.setattr(SizeScope, "pin", lambda self, number: pytest.fail(f"{text_of(number)} is pinned"))
    agree_at_other_sizes(trace_dynamic(function, arrays), function, arrays)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_trace_picks_pytorchs_nearest_pixels(mode, dtype):
    def resize(api, x, like):
        return api.F.interpolate(x, like.shape, mode=mode)

    traced = trace_dynamic(partial(resize, OURS), [np.zeros((1, 1, 3, 4), dtype), np.zeros((5, 6), int)], "..hw HW")
    # At these sizes an output lies on a border between inputs, where PyTorch's two kernels round differently.
    for old, new in [((2, 14), (82, 46)), ((2, 14), (82, 47)), ((26, 6), (22, 74)), ((10, 62), (47, 141))]:
        arrays = [np.arange(math.prod(old), dtype=dtype).reshape(1, 1, *old), np.zeros(new, int)]
        agree(traced.run(arrays)[0], resize(THEIRS, *map(torch.tensor, arrays)), 0)


@pytest.mark.parametrize("size", [1, 2, 256, 257, 700])
def test_scans_by_doubling_serve_a_wide_range_of_lengths(size):
    def function(x):
        return x.cummax(0).indices + gk.searchsorted(x.sort().values, x) * x.cumprod(0).sign()

    traced, x = trace_dynamic(function, [normal(5 if size < 256 else size)], "t"), normal(size)
    assert traced.shapes.scope.symbols
    agree(traced.run([x])[0], function(gk.tensor(x)))


def test_sizes_as_axes_and_as_the_window_of_a_frozen_tensor():
    table = nn.Parameter(gk.tensor(normal(1, 2, 9)), requires_grad=False)

    def function(x):
        reach = x.shape[0]
        return F.max_pool1d(table, 2 * reach + 1, 1, reach), table.sum(x.shape[1] % 3)

    compiled = gk.compile(function, dynamic=True)
    for shape in [(3, 4), (1, 4), (2, 5)]:
        for pair in zip(compiled(normal(*shape)), function(normal(*shape)), strict=True):
            agree(*pair)
    assert compiled.compilations == 2


def test_a_failed_check_shows_the_sizes_of_its_call():
    loss = gk.compile(F.ctc_loss, dynamic=True)
    loss(normal(9, 2, 5), np.ones((2, 3), int), np.array([9, 8]), np.array([3, 1]))
    with pytest.raises(gk.Error, match="the 6 steps of log_probs, but one is 8"):
        loss(normal(6, 2, 5), np.ones((2, 3), int), np.array([6, 8]), np.array([3, 1]))
    assert loss.compilations == 1


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList([nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1)])
        self.up, self.head = nn.ConvTranspose2d(4, 4, 2, 2), nn.Conv2d(12, 5, 1)

    def forward(self, x):
        top = self.down[0](x).relu()
        middle = self.down[1](F.max_pool2d(top, 2))
        up = self.up(F.avg_pool2d(middle, 2))
        up = F.pad(up, [0, middle.shape[3] - up.shape[3], 0, middle.shape[2] - up.shape[2]])
        up = F.interpolate(gk.cat([up, middle], 1), top.shape[2:], mode="bilinear")
        return self.head(gk.cat([up, top], 1)).mean((2, 3))


class CausalTransformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(5, 8), nn.Parameter(gk.randn(64, 8))
        self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True), nn.Linear(8, 5)

    def forward(self, words):
        length = words.shape[1]
        mask = nn.Transformer.generate_square_subsequent_mask(length)
        return self.head(self.layer(self.words(words) + self.places[:length], mask, is_causal=True)[:, -1])


def _vgg():
    features = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.AdaptiveAvgPool2d(3), nn.Flatten(), nn.Linear(36, 5))


def _images(batch, height, width):
    return normal(batch, 3, height, width)


def _words(batch, length, _):
    return np.arange(batch * length).reshape(batch, length) % 5


@pytest.mark.parametrize(("make", "batch"), sample([(_vgg, _images), (UNet, _images), (CausalTransformer, _words)], 3))
def test_a_network_compiles_at_most_three_times(make, batch):
    model = make()
    trainer = gk.Trainer(model, cross_entropy, optim.SGD(model.parameters(), lr=0.1))
    for sizes in [(2, 8, 8), (1, 8, 8), (1, 12, 12), (3, 9, 14), (1, 4, 4), (5, 23, 6), (2, 16, 16)]:
        x, labels = batch(*sizes), np.arange(sizes[0])
        expected = cross_entropy(copy.deepcopy(model).forward, gk.tensor(x), labels)
        agree(trainer.step(x, labels), expected)
    assert trainer.compilations <= 3
