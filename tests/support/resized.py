"""Runs a function with run-time sizes at several shapes, against PyTorch's values and gradients."""

import itertools

import numpy as np
import torch
from oracle import OURS, THEIRS, agree, normal

import gradkiln as gk
from gradkiln.jit.shape_history import Pattern


def compare_at_sizes(function, arrays, axes, sizes, device="cpu"):
    """`axes` gives each array's run-time axes, as a dict from axis to symbol. The first of `sizes` is the typical."""

    def differentiated(upstream, *tensors):
        y = function(OURS, *(x.requires_grad_() for x in tensors))
        return y, gk.autograd.grad(y, tensors, upstream[: y.numel()].view(y.shape))

    def shapes_with(values):
        return [
            tuple(values[own[axis]] if axis in own else size for axis, size in enumerate(array.shape))
            for array, own in itertools.zip_longest(arrays, axes, fillvalue={})
        ]

    compiled, count = gk.compile(differentiated, device=device), len(sizes[0])
    shapes = ((-count - 1,), *shapes_with([-1 - number for number in range(count)]))
    compiled._strategy.options.history.add("call", Pattern(shapes, (*sizes[0], 1 << 20), shapes))
    for seed, values in enumerate(sizes):
        given = [normal(*shape, seed=seed, dtype=x.dtype) for shape, x in zip(shapes_with(values), arrays, strict=True)]
        theirs = [torch.tensor(array, requires_grad=True) for array in given]
        expected = function(THEIRS, *theirs)
        upstream = normal(expected.numel() + 1, seed=99, dtype=given[0].dtype)
        expected.backward(torch.tensor(upstream[:-1]).view(expected.shape))
        y, gradients = compiled(gk.tensor(upstream), *map(gk.tensor, given))
        for ours, value in zip((y, *gradients), (expected, *(x.grad for x in theirs)), strict=True):
            agree(ours, value, 1e-4, values)
    return compiled


def compare_image_layer(function, arrays, seed, device="cpu"):
    """Let the batch and the image size of the first array vary, from the least that the layer is known to take."""
    rng, least = np.random.default_rng(seed), arrays[0].shape[2:]
    growth = [0, 1, 2, 7, 15, 30] if len(least) < 3 else [0, 1, 5]
    sizes = [(int(rng.choice([1, 2, 5])), *(int(n + rng.choice(growth)) for n in least)) for _ in range(4)]
    axes = {axis: number for number, axis in enumerate([0, *range(2, arrays[0].ndim)])}
    return compare_at_sizes(function, arrays, [axes], [*sizes, (1, *least)], device)
