"""Depthwise convolution on images of several blocks, and its two gradients in one kernel."""

import numpy as np
import pytest
from oracle import compare, cross_entropy, normal, sample

import gradkiln as gk
from gradkiln import nn, optim

CASES = [
    ((2, 37, 45, 71), {"kernel": 3, "stride": 2, "padding": 1}),
    ((3, 20, 37, 35), {"kernel": 7, "padding": 3}),
    ((1, 5, 40, 50), {"kernel": 3, "dilation": 18, "padding": 18}),
    ((2, 33, 23, 90), {"kernel": 2, "stride": 3}),
    ((5, 48, 31, 29), {"kernel": 5, "stride": 2, "dilation": 3, "padding": 9}),
]


@pytest.mark.parametrize(("shape", "options"), sample(CASES, 2))
def test_blocks_with_fused_work_on_both_sides(shape, options):
    settings = {name: value for name, value in options.items() if name != "kernel"}

    def layer(api, x, w):
        return api.F.conv2d(x.tanh() + 1, w, groups=shape[1], **settings).sigmoid()

    compare(layer, normal(*shape), normal(shape[1], 1, options["kernel"], options["kernel"]), eager=False)


def test_both_gradients_are_one_kernel():
    model = nn.Sequential(nn.Conv2d(3, 20, 1), nn.ReLU6(), nn.Conv2d(20, 20, 3, 2, groups=20), nn.Flatten())
    trainer = gk.Trainer(model, cross_entropy, optim.SGD(model.parameters(), 0.1))
    names = [kernel.name for kernel in trainer.plan(normal(4, 3, 9, 9), np.arange(4)).kernels]
    assert "convolution_data_gradient+convolution_weight_gradient+where+sum" in names


@pytest.mark.parametrize(
    ("groups", "width", "kernel", "stride"), sample([(5, 4, 3, 2), (3, 8, 3, 1), (9, 2, (1, 5), 3), (2, 2, 1, 1)], 4)
)
def test_narrow_groups(groups, width, kernel, stride):
    x, weight = normal(2, groups * width, 9, 12), normal(groups * width, width, *np.broadcast_to(kernel, 2))
    compare(lambda api, x, w: api.F.conv2d(x, w, None, stride, 1, 1, groups), x, weight, eager=False)


@pytest.mark.parametrize(("dilation", "unread"), [(1, 11), (3, 1)])
def test_nan_in_a_pixel_that_no_window_reads_stays_out_of_the_gradient(dilation, unread):
    def gradient(x, weight):
        weight = weight.detach().requires_grad_()
        return gk.autograd.grad(nn.functional.conv2d(x, weight, None, 2, 0, dilation, 20).sum(), [weight])[0]

    x, weight, compiled = normal(2, 20, 12, 12), normal(20, 1, 3, 3), gk.compile(gradient)
    expected = compiled(x, weight).numpy()
    x[:, :, unread], x[..., unread] = np.nan, np.inf
    np.testing.assert_array_equal(compiled(x, weight).numpy(), expected)
