"""The fusions, each shown by counting kernels."""

from functools import partial

import numpy as np
import pytest
import torch
from oracle import OURS, agree, compare, cross_entropy, normal, twins

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F

IMAGES, ROWS = normal(2, 8, 9, 9), normal(40, 50)


def kernels(function, *arguments):
    return [kernel.name for kernel in gk.compile(function).plan(*arguments).kernels]


def pooled(x):
    """A reader of any layout, so that no kernel is spent on turning the result to row-major."""
    return x.permute(0, 2, 3, 1)


@pytest.mark.parametrize("activation", [F.relu, F.gelu, F.hardswish, F.elu])
@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: nn.Conv2d(8, 20, 3), IMAGES),
        (lambda: nn.Conv2d(8, 8, 3, groups=8), IMAGES),
        (lambda: nn.ConvTranspose2d(8, 20, 3, 2), IMAGES),
        (lambda: nn.Linear(50, 70), ROWS),
        (lambda: nn.BatchNorm1d(50).eval(), ROWS),
        (lambda: nn.InstanceNorm1d(40, affine=True), ROWS),
        (lambda: lambda x: x * x + 1, ROWS),
    ],
)
def test_a_layer_and_its_activation_are_one_kernel(build, x, activation):
    layer = build()
    assert len(kernels(lambda x: pooled(activation(layer(x))) if x.ndim == 4 else activation(layer(x)), x)) == 1


def test_an_activation_adds_no_kernel_to_a_training_batch_norm():
    norm = nn.BatchNorm2d(8)
    assert len(kernels(lambda x: norm(x).relu(), IMAGES)) == len(kernels(norm, IMAGES))


def test_multiply_then_add_is_one_operation():
    assert kernels(lambda a, b, c: a * b + c, ROWS, ROWS, ROWS) == ["multiply_add"]


def test_arithmetic_then_layer_norm_or_softmax_is_one_kernel():
    norm = nn.LayerNorm(50)
    assert len(kernels(lambda a, b: norm(a + 2 * b), ROWS, ROWS)) == 1
    assert len(kernels(lambda x: (x * 0.5).softmax(1) + x, ROWS)) == 1


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda n: n.Sequential(n.Conv2d(8, 20, 3), n.BatchNorm2d(20)), IMAGES),
        (lambda n: n.Sequential(n.Conv2d(8, 8, 3, groups=8, bias=False), n.BatchNorm2d(8)), IMAGES),
        (lambda n: n.Sequential(n.Linear(50, 70), n.BatchNorm1d(70)), ROWS),
    ],
)
def test_batch_norm_folds_into_the_weights_for_inference(build, x):
    ours, theirs = twins(lambda api: build(api.nn).eval())
    function = gk.compile(lambda x: pooled(ours(x)) if x.ndim == 4 else ours(x))
    (kernel,) = function.plan(x).kernels
    assert kernel.name.partition("+")[2] == "add"  # nothing but the folded bias is left
    for _ in range(2):  # the folded weights follow the layers' own
        theirs.load_state_dict({name: torch.rand(value.shape) + 0.1 for name, value in theirs.state_dict().items()})
        ours.load_state_dict(theirs.state_dict())
        expected = theirs(torch.tensor(x))
        agree(function(x), pooled(expected) if x.ndim == 4 else expected)


def test_a_residual_joins_the_convolution_too():
    conv, norm = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8).eval()
    assert kernels(lambda x: pooled((norm(conv(x)) + x).relu()), IMAGES) == ["convolution+relu"]


def training_kernels(outputs):
    model = nn.Sequential(nn.Conv2d(3, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, outputs, 3), nn.Flatten())
    trainer = gk.Trainer(model, cross_entropy, optim.SGD(model.parameters(), 0.1, momentum=0.9))
    return [kernel.name for kernel in trainer.plan(normal(4, 3, 6, 6), np.arange(4)).kernels]


def test_training_fuses_statistics_and_updates_into_the_contractions():
    names = training_kernels(256)
    assert {"convolution+add+sum", "convolution_data_gradient+where+sum"} <= set(names)
    assert "convolution_weight_gradient+multiply_add" in names
    # With AVX2's narrow tiles, a wider layer stages its input so often that storing the activation is cheaper.
    assert "relu" not in training_kernels(32)


def test_batch_norm_of_a_concatenation_takes_its_statistics_from_the_parts():
    def block(api, x, weight):
        y = api.F.conv2d(x, weight, padding=1)
        return api.F.batch_norm(api.lib.cat([x, y], 1), None, None, training=True)

    compare(block, IMAGES, normal(5, 8, 3, 3), eager=False)
    assert "convolution+sum" in kernels(partial(block, OURS), IMAGES, normal(5, 8, 3, 3))


@pytest.mark.parametrize(
    ("axis", "lengths", "order"),
    [
        (1, [64, 32, 16, 48, *[16] * 7], (0, 2, 3, 1)),
        (1, [6, 3, 9, 3], (0, 1, 2, 3)),
        (0, [2, 4, 2, 6], (0, 2, 3, 1)),
        (3, [20, 4, 8, 12], (0, 1, 2, 3)),
    ],
)
def test_many_stored_parts_are_read_as_their_concatenation(axis, lengths, order):
    shapes = [[length if x == axis else size for x, size in enumerate((2, 16, 3, 19))] for length in lengths]
    parts = [normal(*(shape[x] for x in order)) + number for number, shape in enumerate(shapes)]
    back, weight = tuple(np.argsort(order).tolist()), normal(5, sum(lengths) if axis == 1 else 16, 3, 3) / 10

    def readers(lib, weight, *parts):
        whole = lib.cat([part.permute(back) for part in parts], axis)
        return whole.sum((0, 2, 3)), whole.permute(order) * 2, lib.nn.functional.conv2d(whole, weight, padding=1)

    found = gk.compile(lambda *arrays: readers(gk, *arrays))(weight, *parts)
    for ours, theirs in zip(found, readers(torch, *map(torch.from_numpy, (weight, *parts))), strict=True):
        agree(ours, theirs)


def test_code_does_not_grow_with_the_parts_of_a_concatenation():
    def branches(count):
        function = gk.compile(lambda *parts: gk.cat(parts, 1).exp())
        parts = [normal(8, 32) for _ in range(count)]
        (launch,) = function._function.prepare("call", tuple(parts), {}).program._schedule.launches
        return launch.source.count("br i1")

    assert branches(4) == branches(12)
