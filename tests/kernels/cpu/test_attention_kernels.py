"""The CPU's attention kernels: the keys that they skip, how they divide long sequences, and their dropout."""

import numpy as np
import pytest
import torch
from oracle import OURS, agree, compare, normal, sample
from resized import compare_at_sizes

import gradkiln as gk
from gradkiln.nn import functional as F

LENGTH = 300
LOWEST = np.finfo(np.float32).min
QUERY, KEY = np.indices((LENGTH, LENGTH))
DOCUMENT = np.searchsorted([70, 75, 200], np.arange(LENGTH), "right")
MASKS = {
    "causal": KEY <= QUERY,
    "right padding": KEY < 131,
    "left padding": (KEY >= 150) & (KEY <= QUERY),  # the first queries see nothing
    "window": abs(QUERY - KEY) < 20,
    "documents": (DOCUMENT[QUERY] == DOCUMENT[KEY]) & (KEY <= QUERY),
    "window and first keys": (abs(QUERY - KEY) < 20) | (KEY < 3),
    "few queries": (QUERY == 0) | (QUERY == 211),
    "later queries see earlier keys": abs(LENGTH - QUERY - KEY) < 30,
    "nothing": KEY < 0,
}


def _attention(api, q, k, v, mask=None, **options):
    if api is OURS:
        return F.scaled_dot_product_attention(q, k, v, mask, **options)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return api.F.scaled_dot_product_attention(q, k, v, mask, **options)


def _with_gradients(q, k, v, upstream, mask, wanted=slice(3), **options):
    y = F.scaled_dot_product_attention(q, k, v, mask, **options)
    return y, *gk.autograd.grad(y, (q, k, v)[wanted], upstream)


def _expected(q, k, v, upstream, mask):
    tensors = [torch.tensor(x, requires_grad=True) for x in (q, k, v)]
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        y = torch.nn.functional.scaled_dot_product_attention(*tensors, torch.tensor(mask))
    return y, *torch.autograd.grad(y, tensors, torch.tensor(upstream))


@pytest.fixture(scope="module")
def program():
    return gk.compile(_with_gradients)


def _operands():
    return [normal(2, 2, LENGTH, 16, seed=seed) for seed in range(4)]


@pytest.mark.parametrize("name", MASKS)
def test_one_program_follows_any_mask(program, name):
    seen = np.stack([MASKS[name], MASKS["window"]])[:, None]
    for visible, hidden in (0, -np.inf), (0, LOWEST), (0, -30), (normal(LENGTH, LENGTH), -np.inf):
        arguments = *_operands(), np.where(seen, visible, hidden).astype(np.float32)
        for ours, expected in zip(program(*arguments), _expected(*arguments), strict=True):
            agree(ours, expected)
    assert program.compilations == 1


@pytest.mark.parametrize("hidden", [-np.inf, LOWEST])
def test_hidden_keys_are_not_read(program, hidden):
    """Even a weight of zero would pass their NaN on."""
    q, k, v, upstream = _operands()
    k[:, :, :96] = v[:, :, :96] = k[:, :, 208:] = v[:, :, 208:] = np.nan
    mask = np.where((KEY >= 100) & (KEY < 200), 0, hidden).astype(np.float32)
    assert all(np.isfinite(x.numpy()).all() for x in program(q, k, v, upstream, np.tile(mask, (2, 1, 1, 1))))


def test_a_large_score_outweighs_a_finite_mask(program):
    q, k, v, upstream = _operands()
    q[..., 0], k[:, :, 250, 0] = 1e5, 1e6
    mask = np.tile(np.where(KEY < 100, 0, -1e9).astype(np.float32), (2, 1, 1, 1))
    agree(program(q, k, v, upstream, mask)[0], np.broadcast_to(v[:, :, 250:251], v.shape))


def test_a_causal_query_attends_to_its_lowest_keys_if_it_has_no_others():
    padding = np.where(np.arange(40) < 20, LOWEST, 0).astype(np.float32)

    def attention(api, *operands):
        if api is OURS:
            return _attention(api, *operands, padding, is_causal=True)
        return _attention(api, *operands, torch.tensor(np.where(np.tri(40), padding, -np.inf), dtype=torch.float32))

    compare(attention, *(normal(2, 40, 8, seed=seed) for seed in range(3)), eager=False)


@pytest.mark.parametrize("wanted", sample([slice(3), slice(1), slice(1, 3)], 3))
def test_several_tasks_and_blocks_share_a_long_head(wanted):
    """Heads this wide make short blocks, of which each task of the gradient takes several."""
    q, upstream = normal(1, 1, 70, 520), normal(1, 1, 70, 520, seed=1)
    k, v = normal(1, 1, 530, 520, seed=2), normal(1, 1, 530, 520, seed=3)
    q, upstream = (np.tile(x, (1, 1, 2, 1)) for x in (q, upstream))
    mask = abs(np.arange(140)[:, None] * 4 - np.arange(530)) < 150
    y, *gradients = _expected(q, k, v, upstream, mask)
    got = gk.compile(lambda *xs: _with_gradients(*xs, wanted=wanted))(q, k, v, upstream, mask)
    for ours, expected in zip(got, [y, *gradients[wanted]], strict=True):
        agree(ours, expected)


def test_run_time_lengths_with_a_mask():
    def attention(api, q, k, v):
        distance = api.lib.arange(q.shape[1])[:, None] - api.lib.arange(k.shape[1])
        return _attention(api, q, k, v, distance.abs() < 40)

    axes, sizes = [{1: 0}, {1: 1}, {1: 1}], [(200, 600), (1, 1), (77, 33), (33, 1100)]
    assert compare_at_sizes(attention, [normal(2, 1, 20)] * 3, axes, sizes).compilations == 1


def test_layers_share_the_ranges_and_each_has_one_gradient_kernel():
    def layers(x, upstream, mask):
        y = F.scaled_dot_product_attention(x, x, x, mask)
        return gk.autograd.grad(F.scaled_dot_product_attention(y, y, y, mask), x, upstream)

    names = [kernel.name for kernel in gk.compile(layers).plan(*_operands()[:2], MASKS["causal"]).kernels]
    assert names.count("attention_gradient") == 2 and sum("min" in name.split("+") for name in names) == 1


def test_dropout_keeps_the_weights_whose_uniform_draws_are_at_least_p():
    def attention(q, identity, p):
        y, weights = F.attention.attend(q, q, identity, None, p, False, with_weights=True)
        return y, weights

    compiled, q = gk.compile(attention), normal(40, 90, 4) / 4
    for p in 0.1, 2.0**-24, 0.5 + 2.0**-17, 0, 1:
        y, weights = compiled(q, np.eye(90, dtype=np.float32), gk.tensor(np.float32(p)))
        np.testing.assert_array_equal(y.numpy() == 0, weights.numpy() == 0)
        agree(y, weights)
