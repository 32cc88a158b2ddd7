"""Products that are large enough to have several K blocks, several strips in a task, and prefetching."""

import numpy as np
import pytest
from oracle import compare, normal, sample
from resized import compare_at_sizes

from gradkiln.compiler.passes import skip_rows

ROWS, DEPTH, HIDDEN = 701, 333, 200


@pytest.mark.parametrize("rows_in_use", sample([530, 0, 1, 96, ROWS], 5))
def test_skipped_rows_and_terms(rows_in_use, monkeypatch):
    def two_layers(api, x, first, second, in_use):
        hidden = (x @ first.T * 0.05).tanh()
        return api.lib.where(in_use[:, None], hidden @ second * 0.05, 0)

    monkeypatch.setattr(skip_rows, "MIN_FLOPS", 1)
    in_use = np.random.default_rng(0).permutation(ROWS) < rows_in_use
    arrays = normal(ROWS, DEPTH), normal(HIDDEN, DEPTH, seed=1), normal(HIDDEN, 352, seed=2), in_use
    compare(two_layers, *arrays, eager=False)


@pytest.mark.parametrize("groups", sample([2, 1], 2))
def test_a_pointwise_convolution_with_a_prologue_and_sums(groups):
    def layer(api, x, weight):
        y = api.F.conv2d(x.permute(0, 3, 1, 2).relu(), weight, groups=groups)
        return y - y.mean((0, 2, 3), keepdim=True)

    compare(layer, normal(5, 13, 17, 72), normal(150, 72 // groups, 1, 1, seed=1), eager=False)


STRIDED = [((2, 2), (0, 0), 1), ((3, 1), (0, 0), 2), ((2, 2), (0, 1), 1), ((1, 2), (0, 0), 1), ((2, 2), (2, 2), 3)]


@pytest.mark.parametrize(("stride", "padding", "groups"), sample(STRIDED, 5))
def test_strided_pointwise_convolutions(stride, padding, groups):
    def layer(api, x, weight):
        return api.F.conv2d(x.permute(0, 3, 1, 2), weight, None, stride, padding, 1, groups)

    arrays = normal(3, 8, 7, 24), normal(18, 24 // groups, 1, 1, seed=1)
    compare(layer, *arrays, eager=False)
    if groups > 1:
        compare_at_sizes(layer, arrays, [{0: 0, 1: 1, 2: 2}], [(3, 8, 7), (1, 1, 1), (2, 31, 2), (9, 4, 40)])
