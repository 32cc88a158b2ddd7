"""Attention and the transformer layers."""

import numpy as np
import pytest
import torch
from oracle import OURS, THEIRS, agree, compare, normal, seeds, twins

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F


def attention_case(seed):
    rng = np.random.default_rng(seed)
    queries, keys = (int(n) for n in rng.choice([1, 5, 17, 64, 70, 150], 2))
    depth, width = (int(n) for n in rng.choice([1, 8, 20, 64], 2))
    batch = [(2, 3), (3,), (), (2, 1, 2)][rng.integers(4)]
    dtype, kind = np.float64 if seed % 5 == 4 else np.float32, seed % 4
    arrays = [
        normal(*batch, *s, seed=n, dtype=dtype) for n, s in enumerate([(queries, depth), (keys, depth), (keys, width)])
    ]
    mask = normal(*[(queries, keys), (*batch, 1, keys)][rng.integers(2)], seed=seed, dtype=dtype)
    arrays += [[], [], [mask > -0.5], [mask]][kind]
    options = {"is_causal": kind == 1, "scale": 0.7 if seed % 3 == 0 else None}
    return lambda api, *xs: api.F.scaled_dot_product_attention(*xs, **options), arrays


@pytest.mark.parametrize("seed", seeds(8))
def test_random_shapes_and_masks(seed):
    function, arrays = attention_case(seed)
    compare(function, *arrays)


@pytest.mark.parametrize("causal", [False, True])
def test_a_few_queries_against_many_keys(causal):
    mask = [] if causal else [np.arange(5)[:, None] * 20 > np.arange(70)]  # the first query sees no key

    def attention(api, *operands):
        return api.F.scaled_dot_product_attention(*operands, is_causal=causal)

    compare(attention, normal(2, 3, 5, 20), normal(2, 3, 70, 20), normal(2, 3, 70, 9), *mask)


def test_grouped_queries_and_large_scores():
    def grouped(api, q, k, v):
        return api.F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    compare(grouped, normal(2, 6, 90, 8) * 30, normal(2, 2, 90, 8), normal(2, 2, 90, 8, seed=1))


@pytest.mark.parametrize("value", [-1e9, np.finfo(np.float32).min])
def test_a_query_masked_by_a_huge_finite_value_attends_evenly(value):
    mask = np.zeros((8, 8), np.float32)
    mask[2], mask[:, 5] = value, value

    def attention(api, q, k, v):
        if api is OURS:
            return F.scaled_dot_product_attention(q, k, v, mask)
        return (q @ k.mT / 2 + torch.tensor(mask)).softmax(-1) @ v

    compare(attention, *(normal(2, 8, 4, seed=seed) for seed in range(3)))


def test_a_bias_beside_the_causal_hint_counts():
    bias = np.where(np.tri(6), normal(6, 6), -np.inf).astype(np.float32)
    agree_as_modules(
        lambda api: api.nn.MultiheadAttention(8, 2),
        lambda api, m, x, bias: m(x, x, x, attn_mask=bias, is_causal=True),
        normal(6, 2, 8),
        bias,
    )


def test_dropout_drops_the_same_weights_in_all_three_passes():
    """With the identity as values, the result shows which weights were kept."""
    q, k, upstream = normal(2, 70, 8), normal(2, 90, 8, seed=1), normal(2, 70, 90)
    model = nn.ParameterList([q, k, np.tile(np.eye(90), (2, 1, 1))])

    def loss_fn(model):
        y = F.scaled_dot_product_attention(*model, dropout_p=0.3)
        return (y * upstream).sum(), y

    trainer = gk.Trainer(model, loss_fn, optim.SGD(model.parameters()))
    y = trainer.forward()[1].numpy()
    trainer.backward()
    theirs = [torch.tensor(parameter.numpy(), requires_grad=True) for parameter in model]
    expected = ((theirs[0] @ theirs[1].mT / 8**0.5).softmax(-1) * torch.tensor(y != 0) / 0.7) @ theirs[2]
    expected.backward(torch.tensor(upstream))
    assert abs((y == 0).mean() - 0.3) < 0.02
    agree(y, expected)
    for ours, their in zip(model, theirs, strict=True):
        agree(ours.grad, their.grad)


def _plan(length, masked=False, **options):
    layer = nn.MultiheadAttention(64, 4, dropout=0.1, batch_first=True)

    def loss_fn(layer, x, padding):
        mask = gk.ones(length, length, dtype=gk.bool).triu(1) if masked else None
        return layer(x, x, x, padding, attn_mask=mask, **options)[0].square().mean()

    trainer = gk.Trainer(layer, loss_fn, optim.SGD(layer.parameters()), device=gk.Device("cpu", 2))
    return trainer.plan(np.empty((2, length, 64), np.float32), np.empty((2, length), bool))


def test_memory_grows_linearly_with_length_and_causal_blocks_are_skipped():
    short, long, full = _plan(2048, is_causal=True), _plan(16384, is_causal=True), _plan(16384)
    assert long.memory.arena < 8.2 * short.memory.arena and full.memory.arena < 1.1 * long.memory.arena
    assert _plan(16384, masked=True).memory.arena < 1.1 * long.memory.arena
    # Were the later blocks of values read, even with a weight of zero, their NaN would reach the first queries.
    values = normal(512, 8)
    values[256:] = np.nan
    y = gk.compile(lambda q, v: F.scaled_dot_product_attention(q, q, v, is_causal=True))(normal(512, 8), values)
    assert np.isfinite(y.numpy()[:128]).all()


def agree_as_modules(build, call, *arrays):
    """`call(api, module, *tensors)` gives tensors. Their values, and the gradients of all parameters."""
    ours, theirs = twins(build)
    for parameter in theirs.parameters():  # biases start at zero, which would hide them
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours.load_state_dict(theirs.state_dict())
    assert list(ours.state_dict()) == list(theirs.state_dict())

    def loss_fn(module, api, *xs):
        results = [y for y in call(api, module, *xs) if y is not None]
        return sum((y * api.lib.tensor(normal(*y.shape))).sum() for y in results), results

    trainer = gk.Trainer(ours, lambda module, *xs: loss_fn(module, OURS, *xs), optim.SGD(ours.parameters()))
    got, (loss, expected) = trainer.forward(*arrays)[1], loss_fn(theirs, THEIRS, *map(torch.tensor, arrays))
    trainer.backward()
    loss.backward()
    for pair in zip(
        [*got, *(p.grad for p in ours.parameters())], [*expected, *(p.grad for p in theirs.parameters())], strict=True
    ):
        agree(*pair)


@pytest.mark.filterwarnings("ignore:Support for mismatched")
@pytest.mark.parametrize("seed", seeds(8))
def test_multi_head_attention_with_its_options(seed):
    rng = np.random.default_rng(seed)
    options = {name: bool(rng.integers(2)) for name in ("bias", "add_bias_kv", "add_zero_attn", "batch_first")}
    kdim, vdim = (5, 7) if seed % 3 == 0 else (12, 12)
    batch = () if seed % 4 == 3 else (2,)

    def sequence(length, width):
        return normal(*(batch + (length,) if options["batch_first"] else (length,) + batch), width, seed=seed)

    padding = np.arange(9) >= np.array([9, 6])[:, None] if batch else np.arange(9) >= 7
    mask = normal(*[(6, 9), (3 * np.prod(batch, dtype=int), 6, 9)][rng.integers(2)], seed=seed)
    mask[..., 0] = -1
    flags = {name: bool(rng.integers(2)) for name in ("need_weights", "average_attn_weights")}
    agree_as_modules(
        lambda api: api.nn.MultiheadAttention(12, 3, kdim=kdim, vdim=vdim, **options),
        lambda api, m, q, k, v, padding, mask: m(q, k, v, padding if seed % 5 else None, attn_mask=mask, **flags),
        *(sequence(6, 12), sequence(9, kdim), sequence(9, vdim), padding, mask > 0.5 if seed % 2 else mask),
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "options", [{}, {"batch_first": True, "norm_first": True, "activation": "gelu", "bias": False}]
)
def test_a_whole_transformer(options):
    def call(api, model, source, target, padding):
        causal = api.nn.Transformer.generate_square_subsequent_mask(5)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding}
        return [model(source, target, tgt_mask=causal, tgt_is_causal=bool(options), **masks)]

    shapes = [(2, 7, 16), (2, 5, 16)] if options else [(7, 2, 16), (5, 2, 16)]
    padding = np.arange(7) >= np.array([[7], [4]])
    agree_as_modules(
        lambda api: api.nn.Transformer(16, 4, 2, 1, 24, 0.0, **options), call, *(normal(*s) for s in shapes), padding
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, x: m(x, x, x[:2]), "keys as long as values"),
        (lambda m, x: m(x, x, x, attn_mask=np.zeros((3, 2))), r"attn_mask must have shape \(3, 3\)"),
        (lambda m, x: m(x, x, x, np.zeros((2, 3), int)), "must be bool or float"),
        (lambda m, x: F.scaled_dot_product_attention(x, x[..., :4], x), "attention needs query"),
        (lambda m, x: F.scaled_dot_product_attention(x, x, x, np.ones((5, 5))), "does not fit attention scores"),
        (lambda m, x: nn.MultiheadAttention(8, 3), "3 heads cannot share"),
    ],
)
def test_errors(call, message):
    with pytest.raises(gk.Error, match=message):
        call(nn.MultiheadAttention(8, 2), normal(3, 2, 8))
