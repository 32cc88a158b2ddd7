"""The rules for layers, at edges that PyTorch's own records leave out."""

import copy

import pytest
import torch
from oracle import agree, sample
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch_records import Case, compare_in_numpy
from torch_roads import eager_step, same_state, sgd, trains_alike

import gradkiln as gk
from gradkiln.frontends.torch.definitions import DEFINITIONS
from gradkiln.jit import cache

aten = torch.ops.aten
torch.manual_seed(0)


def normal(*shape, dtype=torch.float32):
    return torch.randn(shape).to(dtype).requires_grad_()


def given(*values):
    return torch.tensor(values, dtype=torch.float32, requires_grad=True)


IMAGE, ROWS, HEADS, GAINS = normal(2, 4, 7, 6), normal(5, 3), normal(2, 4, 5, 3), normal(4)
HIDDEN = torch.zeros(5, 5).index_fill(0, torch.tensor([1]), -torch.inf)
CORNERS = given([[[-1, -1], [1, 1], [1, 0.3], [0, -1]]]).repeat(2, 1, 1, 1).detach().requires_grad_()
WORDS, OFFSETS = torch.tensor([4, 1, 4, 0, 1, 4, 3]), torch.tensor([0, 3, 3, 7])
RUNNING = torch.randn(4), torch.rand(4) + 0.5
SAVED = IMAGE.detach().mean([0, 2, 3]), (IMAGE.detach().var([0, 2, 3], False) + 1e-5).rsqrt()
DENSE = normal(18, 6), normal(18), normal(6, 6), normal(6)
BLOCK = *(normal(6) for _ in range(4)), normal(8, 6), normal(8), normal(6, 8), normal(6)
TOKENS, PADDING = torch.randn(2, 5, 6), torch.arange(5) >= torch.tensor([[5], [3]])


def without_gradients(function):
    return lambda *args: function(*(x.detach() if isinstance(x, torch.Tensor) else x for x in args))


def attention_backward(dy, q, k, v):
    saved = aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, 0.0, True)
    return aten._scaled_dot_product_flash_attention_for_cpu_backward(dy, q, k, v, *saved, 0.0, True)


EDGES = {
    "attention of a row that sees no key": (F.scaled_dot_product_attention, HEADS, HEADS, HEADS, HIDDEN),
    "flash attention with grouped and hidden keys": (
        lambda q, k, mask: aten._scaled_dot_product_flash_attention_for_cpu(q, k, k, attn_mask=mask),
        *(HEADS, normal(2, 2, 5, 3), HIDDEN),
    ),
    "flash attention backward": (without_gradients(attention_backward), *(normal(2, 4, 5, 3) for _ in range(4))),
    "spelled-out attention of such a row": (aten._scaled_dot_product_attention_math, HEADS, HEADS, HEADS, HIDDEN),
    "fused attention": (
        without_gradients(torch._native_multi_head_attention),
        *(TOKENS, TOKENS * 2, TOKENS * 3, 6, 2, *DENSE, PADDING, True, True, 1),
    ),
    **{
        f"fused encoder layer, norm_first={first}": (
            without_gradients(torch._transformer_encoder_layer_fwd),
            *(TOKENS, 6, 2, *DENSE, first, first, 1e-5, *BLOCK, PADDING, 1),
        )
        for first in (False, True)
    },
    "distances of equal rows": (lambda x: (torch.cdist(x, x), torch.cdist(x, x, 0.5), F.pdist(x[[0, 0, 1]])), ROWS),
    "distances with equal maxima": (lambda x: torch.cdist(x, x * 0, torch.inf), given([1, -1, 0], [2, 2, 2])),
    "distances by a product": (torch.cdist, torch.eye(30, 3).requires_grad_(), given([1, 0, 0], [0, 2, 2])),
    "cosine of a zero vector": (F.cosine_similarity, given([0, 0], [1e-9, 0], [1, 2]), normal(3, 2)),
    "normalising a zero vector": (F.normalize, given([0, 0], [1, 2])),
    "weight norm": (torch._weight_norm, ROWS, normal(5, 1)),
    "losses at their kinks": (
        lambda x, y: [f(x, y, reduction="none") for f in (F.l1_loss, F.smooth_l1_loss, F.huber_loss)],
        *(given(0, 1, -1, 2), given(0, 0, 0, 2)),
    ),
    "margins met exactly": (
        lambda x, y: (F.multi_margin_loss(x, y[:, 0]), F.multilabel_margin_loss(x, y)),
        *(given([1, 0, 2], [0, 1, 1]), torch.tensor([[0, -1, 2], [1, 1, -1]])),
    ),
    "the total weight of labels": (aten.nll_loss_forward, ROWS, torch.tensor([0, 2, 1, 1, 2]), torch.rand(3), 1, 1),
    **{
        f"a grid on the border, with {padding}": (F.grid_sample, IMAGE, CORNERS, "bilinear", padding, True)
        for padding in ("zeros", "border", "reflection")
    },
    **{
        f"{op.__name__} with scales": (op, IMAGE, [4, 10], *corners, 0.6, 1.7)
        for op, *corners in [
            (aten.upsample_nearest2d,),
            (aten._upsample_nearest_exact2d,),
            (aten.upsample_bilinear2d, False),
            (aten.upsample_bicubic2d, False),
            (aten._upsample_bilinear2d_aa, True),
            (aten._upsample_bicubic2d_aa, False),
            (aten._upsample_lanczos2d_aa, False),
        ]
    },
    "resizing backward": (aten.upsample_bilinear2d_backward, IMAGE, [7, 6], [2, 4, 3, 9], False),
    "grid sampling backward": (
        without_gradients(aten.grid_sampler_2d_backward),
        *(normal(2, 4, 3, 1), IMAGE, normal(2, 3, 1, 2), 0, 0, False, [True, True]),
    ),
    "fractional pooling without a batch": (
        aten.fractional_max_pool2d,
        normal(4, 7, 6),
        [2, 3],
        [4, 1],
        torch.rand(1, 4, 2),
    ),
    "batch norm of one value": (aten.native_batch_norm, normal(1, 4), GAINS, None, *RUNNING, True, 0.1, 0.1),
    "batch norm without writes": (
        aten._native_batch_norm_legit_functional,
        IMAGE,
        GAINS,
        None,
        *RUNNING,
        True,
        0.1,
        0.1,
    ),
    **{
        f"batch norm backward, training={training}": (
            aten.native_batch_norm_backward,
            *(normal(*IMAGE.shape), IMAGE, GAINS, *RUNNING, *SAVED, training, 1e-5, [True] * 3),
        )
        for training in (False, True)
    },
    "fused rms norm": (lambda *args: aten._fused_rms_norm(*args)[0], IMAGE, [6], normal(6), None),
    "a bag of equal maxima": (lambda *args: F.embedding_bag(*args, mode="max"), WORDS, given(*[[1, 2]] * 5), OFFSETS),
    "bags by frequency": (lambda *args: F.embedding_bag(*args, scale_grad_by_freq=True), WORDS, ROWS, OFFSETS),
    "a sum that ignores NaN": (lambda x, a: torch.addmm(x, a, a.T, beta=0), given(torch.nan), ROWS),
    "a convolution with time first": (torch.conv_tbc, normal(7, 2, 3), normal(2, 3, 4), GAINS, 1),
    "packed data": (lambda x: rnn.pack_padded_sequence(x, [2, 4, 1], True, False), normal(3, 5, 2)),
    "padding what was packed": (
        lambda x: rnn.pad_packed_sequence(rnn.pack_sequence([x[:3], x[3:]]), padding_value=7, total_length=4),
        ROWS,
    ),
    "an empty batch": (
        lambda x, w: F.interpolate(F.max_pool2d(F.group_norm(F.conv2d(x, w), 2), 2), scale_factor=2, mode="bilinear"),
        *(normal(0, 3, 5, 5), normal(4, 3, 2, 2)),
    ),
}


@pytest.mark.parametrize("name", EDGES)
def test_an_edge_agrees_with_pytorch(name):
    function, *args = EDGES[name]
    assert compare_in_numpy(lambda: Case(function, args, {})) == ("agrees", "")


class Mixed(nn.Module):
    """Float32 layers that autocast gives half-precision inputs."""

    def __init__(self, layer):
        super().__init__()
        self.first, self.layer = nn.Linear(4, 4), layer

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16):
            y = self.layer(self.first(x))
        return y[0] if isinstance(y, tuple) else y


class Contraction(nn.Linear):
    def forward(self, x):
        return torch.einsum("...i,oi->...o", x, self.weight) + torch.tensordot(x.float(), self.weight, 1)


MIXED = [
    Contraction(4, 4),
    nn.ReflectionPad1d(1),
    nn.BatchNorm1d(4),
    nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    nn.GroupNorm(2, 4),
    nn.LayerNorm(4),
    nn.RMSNorm(4),
    nn.PReLU(4),
    nn.Conv1d(4, 3, 2, padding="same"),
    nn.ConvTranspose1d(4, 3, 2),
    nn.LSTM(4, 3),
    nn.LSTM(4, 3, proj_size=2),
    nn.GRU(4, 3),
    nn.RNN(4, 3),
    nn.Upsample(scale_factor=1.5, mode="linear"),
    nn.TransformerEncoderLayer(4, 2, 8, 0.0),
]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("layer", sample(MIXED, 2), ids=lambda layer: type(layer).__name__)
def test_layers_under_autocast_give_pytorchs_types(layer):
    model, x = Mixed(layer), torch.randn(3, 4, 4)
    twin = copy.deepcopy(model)
    got, expected = gk.compile(model)(x), twin(x)
    assert got.dtype == expected.dtype
    agree(got.float(), expected.float(), 3e-2)
    same_state(model, twin, 3e-2)


def test_a_transformer_takes_its_mask_from_the_batch(monkeypatch):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(6, 2, 8, 0.0, batch_first=True), 1)
    compiled = gk.compile(model)
    for mask in (nn.Transformer.generate_square_subsequent_mask(5), torch.randn(5, 5)):
        agree(compiled(TOKENS, mask), model(TOKENS, mask))
        monkeypatch.setattr(cache, "Program", None)  # The second mask must not need another program.


class Tagger(nn.Module):
    def __init__(self, layer, total_length=None):
        super().__init__()
        self.layer, self.total_length = layer, total_length

    def forward(self, x, lengths):
        y, state = self.layer(rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        y, lengths = rnn.pad_packed_sequence(y, True, 0.5, self.total_length)
        return (y.sin().sum([1, 2]) / lengths).mean() + state[0].cumsum(-2).square().mean()


def call(model, *batch):
    return model(*batch)


def test_packed_sequences_of_constant_lengths_train():
    trains_alike("trainer", Tagger(nn.GRU(6, 3)), lambda model, x: model(x, [2, 4]), TOKENS)


@pytest.mark.parametrize(
    ("layer", "total_length", "batches"),
    [
        (nn.LSTM(6, 3, bidirectional=True), None, [[2, 5], [5, 4]]),
        (nn.RNN(6, 3), 6, [[1, 3], [5, 2]]),
    ],
)
def test_packed_sequences_take_their_lengths_from_the_batch(layer, total_length, batches):
    model = Tagger(layer, total_length)
    twin = copy.deepcopy(model)
    trainer, optimizer = gk.Trainer(model, call, sgd(model)), sgd(twin)
    for lengths in map(torch.tensor, batches):
        x = TOKENS.masked_fill((torch.arange(5) >= lengths[:, None])[..., None], torch.nan)
        agree(trainer.step(x, lengths), eager_step(twin, call, optimizer, x, lengths))
    same_state(model, twin)
    with pytest.raises(gk.Error, match="lengths from 1 to the 5 steps"):
        trainer.step(TOKENS, torch.tensor([5, 0]))
    if total_length is None:
        with pytest.raises(gk.Error, match="Pass total_length"):
            trainer.step(TOKENS, torch.tensor([3, 4]))
    same_state(model, twin)


@pytest.mark.parametrize(
    "use",
    [lambda x: x.data.sum(), lambda x: F.relu(x.data), lambda x: x.data * 2, lambda x: x.batch_sizes[1], lambda x: x],
)
def test_other_uses_of_such_a_packed_sequence_are_explained(use):
    model = Case(lambda x, lengths: use(rnn.pack_padded_sequence(x, lengths, True)), (TOKENS, torch.tensor([4, 2])), {})
    with pytest.raises(gk.Error, match="depend on its lengths"):
        gk.compile(model)(model.batch)


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_gates_that_a_cell_calls_on_a_card(kind):
    cell, x, h, c = getattr(nn, f"{kind.upper()}Cell")(3, 4), torch.randn(2, 3), torch.randn(2, 4), torch.randn(2, 4)
    gates = DEFINITIONS[getattr(torch.ops.aten, f"_thnn_fused_{kind}_cell").default]
    got = gates(x @ cell.weight_ih.T, h @ cell.weight_hh.T, c if kind == "lstm" else h, cell.bias_ih, cell.bias_hh)
    assert torch.allclose(
        torch.stack(got[:-1]), torch.stack(cell(x, (h, c)) if kind == "lstm" else [cell(x, h)]), atol=1e-6
    )
