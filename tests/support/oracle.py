"""Runs the same code on gradkiln and on PyTorch, and compares."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.backends.cpu import target
from gradkiln.backends.cpu.backend import CpuBackend
from gradkiln.nn import functional as F

OURS = SimpleNamespace(lib=gk, nn=nn, F=F, optim=optim)
THEIRS = SimpleNamespace(lib=torch, nn=torch.nn, F=torch.nn.functional, optim=torch.optim)

# Property tests take this many times their usual number of seeds.
THOROUGHNESS = int(os.environ.get("TEST_THOROUGHNESS", "1"))


def seeds(count):
    return range(count * THOROUGHNESS)


def sample(items, every):
    """In the usual run, one in so many."""
    return list(items)[:: every if THOROUGHNESS == 1 else 1]


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(dtype)


def as_numpy(value):
    return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else np.asarray(value)


def error_of(got, expected):
    """The largest difference, as a share of the largest expected magnitude or of 1."""
    got, expected = as_numpy(got), as_numpy(expected)
    assert got.shape == expected.shape
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(got[~finite], expected[~finite])
    difference = np.abs(got[finite].astype(np.float64) - expected[finite])
    return difference.max(initial=0) / max(1, np.abs(expected[finite]).max(initial=0))


def agree(got, expected, tolerance=1e-4, what=""):
    if as_numpy(expected).dtype.kind == "f":
        assert error_of(got, expected) <= tolerance, what
    else:
        np.testing.assert_array_equal(as_numpy(got), as_numpy(expected), what, strict=True)


class Record:
    """`function(api, *tensors)` with its arrays. Where PyTorch lacks the operator, it spells out a formula for THEIRS.

    `smooth=False` says that the gradient is not the derivative at these arrays: they lie on kinks, or it is cut.
    """

    def __init__(self, function, *arrays, smooth=True):
        self.function, self.arrays, self.smooth = function, list(map(np.asarray, arrays)), smooth


def gradients_of(function, arrays, upstream, device="cpu"):
    """The compiled value, and the gradient of each float array by its number."""
    floats = {number: nn.Parameter(gk.tensor(array)) for number, array in enumerate(arrays) if array.dtype.kind == "f"}

    def loss_fn(model, upstream, data):
        y = function(OURS, *(floats[number] if number in floats else data[number] for number in range(len(arrays))))
        return (y * upstream).sum(), y

    model = nn.ParameterList(floats.values())
    trainer = gk.Trainer(model, loss_fn, optim.SGD(model.parameters()), device=device)
    _, got = trainer.forward(gk.tensor(upstream), {n: array for n, array in enumerate(arrays) if n not in floats})
    trainer.backward()
    return got, {number: parameter.grad for number, parameter in floats.items()}


def compare(function, *arrays, device="cpu", tolerance=1e-4, eager=True):
    """`function(api, *tensors)`: its value, compiled and at once, and its gradients under a random upstream one."""
    theirs = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]
    expected = function(THEIRS, *theirs)
    if eager:
        agree(function(OURS, *map(gk.tensor, arrays)), expected, tolerance, "outside a trace")
    if expected.requires_grad:
        upstream = normal(*expected.shape, seed=99, dtype=as_numpy(expected).dtype)
        expected.backward(torch.tensor(upstream))
        got, gradients = gradients_of(function, arrays, upstream, device)
        for number, gradient in gradients.items():
            if theirs[number].grad is None and gradient is not None and not expected.numel():
                theirs[number].grad = torch.zeros_like(theirs[number])  # PyTorch leaves some out for an empty result
            assert (gradient is None) == (theirs[number].grad is None), f"gradient {number}"
            if gradient is not None:
                agree(gradient, theirs[number].grad, tolerance, f"gradient {number}")
    else:
        got = gk.compile(lambda *xs: function(OURS, *xs), device=device)(*map(gk.tensor, arrays))
    assert got.dtype == as_numpy(expected).dtype
    agree(got, expected, tolerance, "compiled")


def twins(build):
    """`build(api)` on both sides, with PyTorch's weights."""
    theirs, ours = build(THEIRS), build(OURS)
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def agree_in_state(ours, theirs, tolerance=1e-4):
    state = ours.state_dict()
    assert list(state) == list(theirs.state_dict())
    for name, value in theirs.state_dict().items():
        agree(state[name], value, tolerance, name)


def same_bits(first, second):
    assert list(first) == list(second)
    for name in first:
        assert first[name].tobytes() == second[name].tobytes(), name


def cross_entropy(model, x, y):
    return F.cross_entropy(model(x), y)


def torch_step(model, optimizer, x, y):
    optimizer.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(torch.as_tensor(x)), torch.as_tensor(y))
    loss.backward()
    optimizer.step()
    return loss


def small_network(api):
    n = api.nn
    return n.Sequential(
        n.Conv2d(3, 10, 3, padding=1), n.BatchNorm2d(10), n.ReLU(), n.MaxPool2d(2), n.Flatten(), n.Linear(90, 5)
    )


def small_batch(seed=0, size=6):
    return normal(size, 3, 7, 6, seed=seed), np.random.default_rng(seed).integers(5, size=size)


def device_for(chosen: target.Target, threads=2):
    device = gk.Device("cpu", threads)
    device._backend = CpuBackend(chosen, 0, threads)
    return device


def run_python(code, **environment):
    """In a new process, where `oracle` is not imported, and so neither is PyTorch."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, env={**os.environ, **environment}, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def gpu(number=0):
    """What the GPU tests run on: the device that `TEST_DEVICE` names and then others of its type, or else PoCL."""
    if name := os.environ.get("TEST_DEVICE"):
        first = gk.Device(name)
        alike = [first, *(device for device in gk.devices() if device.type == first.type and device != first)]
        if number < len(alike):
            return alike[number]
    return pocl(number)


def pocl(number):
    try:
        return gk.devices(kind="software")[number]
    except (gk.Error, IndexError):
        pytest.skip("PoCL is not installed")
