"""Attention's three passes on a GPU backend, with the tiles that large and small devices get."""

import itertools

import numpy as np
import pytest
from cuda_kernels import record_kernels, usage_of
from gpus import LIKENESSES, gpu_like
from oracle import OURS, THOROUGHNESS, Record, agree, compare, gradients_of, normal, seeds

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.kernels.gpu.attention_tiling import AttentionSizes, choose_tiling
from gradkiln.nn import functional as F

LARGE, SMALL = 0, 2


@pytest.fixture(autouse=True)
def optimised(monkeypatch):
    """Without its optimiser, PoCL takes five times as long over kernels that keep so many values across barriers."""
    monkeypatch.delenv("POCL_EXTRA_BUILD_FLAGS", raising=False)


def operands(queries, keys, depth, width, dtype=np.float32):
    shapes = (queries, depth), (keys, depth), (keys, width)
    return [normal(2, 2, *shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def attention(**options):
    return lambda api, *xs: api.F.scaled_dot_product_attention(*xs, **options)


@pytest.mark.parametrize("seed", seeds(1))
def test_random_shapes_and_masks(seed):
    rng = np.random.default_rng(seed)
    queries, keys = (int(n) for n in rng.choice([1, 5, 17, 64, 70, 150], 2))
    depth, width = (int(n) for n in rng.choice([1, 7, 20, 33, 64, 128, 200], 2))
    dtype = np.float64 if seed % 5 == 0 else np.float32
    arrays = operands(queries, keys, depth, width, dtype)
    mask = normal(*[(queries, keys), (2, 1, 1, keys)][rng.integers(2)], seed=seed, dtype=dtype)
    arrays += [[], [], [mask > -0.5], [mask]][seed % 4]
    function = attention(is_causal=seed % 4 == 0, scale=0.3 if seed % 2 else None)
    tolerance = 1e-11 if dtype == np.float64 else 1e-4
    compare(function, *arrays, device=gpu_like(SMALL + seed), eager=False, tolerance=tolerance)


def test_positions_that_lie_past_the_end_for_every_thread_add_nothing():
    """Their weights are constants, which must still fill all their lanes of local memory."""
    compare(attention(is_causal=True), *operands(19, 19, 32, 32), device=gpu_like(LARGE), eager=False)


@pytest.mark.skipif(THOROUGHNESS == 1, reason="PoCL takes most of a minute over it, so only the thorough run has it")
def test_dropout_and_masked_rows_are_as_on_the_cpu():
    mask = normal(37, 70)
    mask[3], mask[20], mask[5, :66] = -np.inf, -1e9, -np.inf
    arrays, upstream = operands(37, 70, 36, 7), normal(2, 2, 37, 7)

    def run(device):
        gk.manual_seed(1)
        y, gradients = gradients_of(lambda _, *xs: attention(dropout_p=0.3)(OURS, *xs, mask), arrays, upstream, device)
        return [x.numpy() for x in (y, *gradients.values())]

    got = run(gpu_like(LARGE))
    for ours, expected in zip(got, run("cpu"), strict=True):
        agree(ours, expected)
    assert not got[0][:, :, 3].any() and not got[1][:, :, 3].any()


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": np.tri(130, dtype=bool)}], ids=["flag", "mask"])
def test_causally_masked_blocks_are_never_read(options):
    q, k, v = operands(130, 130, 4, 4)
    v[:, :, 128:] = np.nan  # even a weight of zero would pass it on
    y = gk.compile(lambda *xs: attention(**options)(OURS, *xs), device=gpu_like(LARGE))(q, k, v).numpy()
    assert np.isfinite(y[:, :, :128]).all() and np.isnan(y[:, :, 128:]).all()


@pytest.mark.skipif(THOROUGHNESS == 1, reason="PoCL is slow over the gradients, so only the thorough run has it")
def test_blocks_that_a_mask_hides_are_never_read():
    (q, k, v), upstream = operands(70, 300, 4, 4), normal(2, 2, 70, 4)
    mask = abs(np.arange(70)[:, None] // 3 + 165 - np.arange(300)) < 30
    mask[5] = False
    expected = gradients_of(attention(), [q, k, v, mask], upstream)
    v[:, :, :128] = v[:, :, 256:] = np.nan
    y, gradients = gradients_of(attention(), [q, k, v, mask], upstream, gpu_like(LARGE))
    for ours, theirs in zip((y, *gradients.values()), (expected[0], *expected[1].values()), strict=True):
        agree(ours, theirs)


def test_memory_grows_linearly_with_length():
    layer = nn.MultiheadAttention(64, 4, dropout=0.1, batch_first=True)

    def loss_fn(layer, x):
        return layer(x, x, x, need_weights=False)[0].square().mean()

    trainer = gk.Trainer(layer, loss_fn, optim.SGD(layer.parameters()), device=gpu_like(SMALL))
    short, long = (trainer.plan(np.empty((2, n, 64), np.float32)).memory.arena for n in (2048, 16384))
    assert long < 8.5 * short


def test_a_head_that_is_too_wide_takes_plain_operators():
    assert choose_tiling(AttentionSizes(4, 3, 5, (2,), (600,), 4), LIKENESSES["data centre"]) is None
    arrays = operands(3, 5, 2, 600)
    got = gk.compile(F.scaled_dot_product_attention, device=gpu_like(LARGE))(*arrays)
    agree(got, F.scaled_dot_product_attention(*arrays))


@pytest.mark.parametrize("limits", LIKENESSES.values(), ids=LIKENESSES)
def test_usual_heads_are_streamed_on_any_device(limits):
    for held, streamed, width, itemsize in itertools.product((1, 9, 4096), (1, 4096), (1, 24, 64, 128), (4, 8)):
        for compared, summed in (1, 1), (2, 1), (2, 2):
            tiling = choose_tiling(
                AttentionSizes(8, held, streamed, (width,) * compared, (width,) * summed, itemsize), limits
            )
            assert tiling is not None and tiling.threads <= limits.max_threads


@pytest.mark.parametrize("width", [32, 64, 128] if THOROUGHNESS > 1 else [32])
def test_no_registers_spill(width):
    pytest.importorskip("cuda.bindings.nvrtc")
    from gradkiln.backends.cuda.compiler import Compiler

    record = Record(attention(is_causal=True, dropout_p=0.1), *[normal(16, 257, width)] * 3)
    passes = [text for text in record_kernels(record, 80) if "WAIT_FOR_LOCAL" in text and "#pragma unroll 8" in text]
    usages = [usage_of(text, Compiler(80)) for text in passes]
    assert [(usage.spilled_bytes, usage.stack_bytes) for usage in usages] == [(0, 0)] * 3
