"""Convolutions whose weights are in PyTorch's layout, (out, in, height, width), and large enough to be transposed."""

import numpy as np
import pytest
from oracle import compare, normal, sample

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F


@pytest.mark.parametrize(
    ("kernel", "stride", "groups"), sample([(1, 2, 1), (1, 1, 1), (3, 2, 1), (3, 1, 1), (3, 1, 2), (5, 3, 1)], 2)
)
def test_values_and_gradients(kernel, stride, groups):
    x, weight = normal(2, 74, 7, 9), normal(70, 74 // groups, kernel, kernel)
    compare(lambda api, x, w: api.F.conv2d(x, w, None, stride, kernel // 2, 1, groups), x, weight, eager=False)


def test_the_update_of_a_pointwise_weight_is_fused():
    model = nn.Conv2d(256, 512, 1, 2, bias=False)
    model.weight = nn.Parameter(normal(512, 256, 1, 1))
    trainer = gk.Trainer(model, lambda model, x: F.relu(model(x)).sum(), optim.SGD(model.parameters(), 0.1))
    names = [kernel.name for kernel in trainer.plan(np.ones((2, 256, 5, 5), np.float32)).kernels]
    assert "convolution_weight_gradient+multiply_add" in names
