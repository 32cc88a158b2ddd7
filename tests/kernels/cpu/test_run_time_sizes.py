"""Kernels with run-time sizes against PyTorch, at sizes near and far from the typical ones."""

import numpy as np
import pytest
from cases import FAMILIES
from oracle import OURS, normal, sample, seeds
from resized import compare_at_sizes, compare_image_layer

import gradkiln as gk
from tests.ops.test_deformable import formula

COUNTS = {"convolution": 20, "convolution_1d_3d": 6, "transposed_convolution": 6}
CASES = [(family, seed) for family, count in COUNTS.items() for seed in seeds(count)]


@pytest.mark.parametrize(("family", "seed"), sample(CASES, 16))
def test_convolutions(family, seed):
    assert compare_image_layer(*FAMILIES[family](seed), seed).compilations == 1


@pytest.mark.parametrize("seed", sample(seeds(12), 12))
def test_products_whose_sizes_all_vary(seed):
    rng = np.random.default_rng(seed)
    sizes = [tuple(map(int, rng.choice([1, 2, 5, 16, 31, 64, 97, 700], 3))) for _ in range(6)]
    turned = seed % 2, seed // 2 % 2

    def product(api, a, b):
        return ((a.T if turned[0] else a) @ (b.T if turned[1] else b)).mul(0.01).tanh()

    axes = [dict(enumerate((n + 1, n) if turned[n] else (n, n + 1))) for n in (0, 1)]
    assert compare_at_sizes(product, [normal(1, 1)] * 2, axes, sizes).compilations == 1


def test_a_convolution_picks_its_algorithm_by_size():
    arrays, sizes = [normal(1, 96, 1, 1), normal(80, 96, 3, 3)], [(4, 14, 14), (1, 1, 1), (2, 3, 2), (9, 33, 40)]
    compiled = compare_at_sizes(lambda api, x, w: api.F.conv2d(x, w, padding=1), arrays, [{0: 0, 2: 1, 3: 2}], sizes)
    ((specialization,),) = compiled._function._by_signature.values()
    packs = [number for number, x in enumerate(specialization.program._schedule.kernel_launches) if x.name == "pack"]
    tasks = [specialization.program.sizes((*size, 1 << 24)).tasks[packs] for size in sizes]
    # The smallest image skips a transform of the weights that the largest runs.
    assert compiled.compilations == 1 and (tasks[1] < tasks[3]).any()


@pytest.mark.parametrize("seed", sample(seeds(3), 3))
def test_deformable_convolution(seed):
    def layer(api, x, offset, weight):
        convolve = api.F.deform_conv2d if api is OURS else formula
        return convolve(x, offset, weight, None, (1, 1), [(1, 1), (1, 1)], (1, 1), None)

    channels, sizes = (3, 16, 21)[seed % 3], [(2, 9, 11), (1, 1, 1), (3, 20, 5)]
    arrays = [normal(*shape, dtype=np.float64) for shape in ((1, channels, 1, 1), (1, 18, 1, 1), (5, channels, 3, 3))]
    assert compare_at_sizes(layer, arrays, [{0: 0, 2: 1, 3: 2}] * 2, sizes).compilations == 1


@pytest.mark.parametrize("is_causal", sample([True, False], 2))
def test_attention(is_causal):
    def attention(api, q, k, v):
        return api.F.scaled_dot_product_attention(q, k, v, is_causal=is_causal)

    sizes = [(2, 64, 64), (1, 1, 1), (3, 8, 150), (1, 97, 17), (2, 33, 73), (1, 130, 130)]
    axes = [{0: 0, 2: 1}, {0: 0, 2: 2}, {0: 0, 2: 2}]
    assert compare_at_sizes(attention, [normal(1, 2, 1, 24)] * 3, axes, sizes).compilations == 1


def test_offsets_that_are_equal_only_at_the_traced_sizes_stay_apart():
    # Where an axis has 14 positions, rows 0 and 14 of a transposed square are at the same position along it.
    compiled = gk.compile(lambda x: x.permute(0, 3, 1, 2), dynamic=True)
    for x in (normal(4, 20, 14, 15), normal(3, 20, 70, 40)):
        assert np.array_equal(compiled(x).numpy(), x.transpose(0, 3, 1, 2))
