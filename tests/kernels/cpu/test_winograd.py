"""Winograd's three passes against the direct ones, on shapes whose blocks end unevenly."""

import numpy as np
import pytest
from oracle import agree, normal, sample

from gradkiln import dnn

CASES = [
    ("winograd4", (3, 150, 13, 22), 70, {"padding": 1}),
    ("winograd2", (2, 38, 9, 30), 10, {"padding": (2, 0), "groups": 2}),
    ("winograd4", (1, 3, 3, 3), 1, {}),
    ("winograd4", (5, 19, 41, 37), 21, {"padding": 3, "dtype": np.float64}),
    ("winograd4", (1, 200, 5, 6), 140, {"padding": 1}),
]


@pytest.mark.parametrize(("algorithm", "shape", "outputs", "options"), sample(CASES, 5))
def test_agrees_with_the_direct_algorithm(algorithm, shape, outputs, options):
    dtype = options.get("dtype", np.float32)
    x, weight = normal(*shape, dtype=dtype), normal(outputs, shape[1] // options.get("groups", 1), 3, 3, dtype=dtype)
    layer = dnn.Convolution(x.shape, weight.shape, **options)
    dy = layer.forward(x, weight, algorithms="direct").numpy() + 1
    for one_pass, operands in (
        (layer.forward, (x, weight)),
        (layer.data_gradient, (weight, dy)),
        (layer.weight_gradient, (x, dy)),
    ):
        agree(one_pass(*operands, algorithms=algorithm), one_pass(*operands, algorithms="direct").numpy())
