"""Values and gradients against PyTorch, on random awkward shapes."""

import pytest
from cases import FAMILIES
from oracle import compare, sample, seeds

COUNTS = {
    "convolution": 50,
    "convolution_1d_3d": 15,
    "transposed_convolution": 20,
    "narrow_convolution": 30,
    "wide_pooling": 24,
    "rearrangement": 24,
    "matmul": 24,
    "pooling": 36,
    "pooling_1d_3d": 20,
    "reduction": 30,
    "batch_norm": 12,
}


@pytest.mark.parametrize(
    ("family", "seed"), [(family, seed) for family in FAMILIES for seed in sample(seeds(COUNTS[family]), 7)]
)
def test_agrees_with_pytorch(family, seed):
    function, arrays = FAMILIES[family](seed)
    compare(function, *arrays)
