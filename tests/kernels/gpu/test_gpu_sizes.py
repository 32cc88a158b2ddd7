"""Run-time sizes on a GPU backend, against the CPU."""

import copy

import numpy as np
import pytest
from gpus import altered, gpu_like
from oracle import THOROUGHNESS, agree, agree_in_state, normal, sample, seeds
from symbolic import compiled_agrees, trace_dynamic

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F
from gradkiln.runtime import gpu_executable, gpu_size_table
from tests.sizes.test_dynamic_axes import Text, texts
from tests.sizes.test_operators import UNGUARDED
from tests.sizes.test_random_programs import Network

LARGE, MEDIUM, SMALL = range(3)
thorough = pytest.mark.skipif(THOROUGHNESS == 1, reason="PoCL compiles it slowly, so only the thorough run has it")


@pytest.fixture(autouse=True)
def strict(monkeypatch):
    monkeypatch.setenv("GRADKILN_DEBUG", "poison,strict_sizes")


@pytest.fixture
def widened(monkeypatch):
    """The launches that have been given 64-bit indices."""
    launches, load = [], gpu_executable.load_widened
    monkeypatch.setattr(gpu_executable, "load_widened", lambda gpu, new: (launches.extend(new), load(gpu, new))[1])
    return launches


class Ragged(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 3, batch_first=True)

    def forward(self, x, lengths):
        return self.lstm(x, lengths=lengths)[0].sum(1)


def convolutional():
    return nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.Tanh(), nn.MaxPool2d(3, 1, 1)),
        *(nn.Conv2d(8, 8, 3, 1, 1, groups=8), nn.Conv2d(8, 3, 3, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()),
    )


def images(rows, *sizes):
    return normal(rows, 3, *sizes), np.arange(rows) % 3


def sequences(rows, length):
    return normal(rows, length, 4), length - np.arange(rows) % length, np.arange(rows) % 3


MODELS = {
    "ragged": (Ragged, sequences, [(4, 6), (3, 9), (1, 1), (19, 75), (2, 8)]),
    "transformer": (Text, texts, [(4, 16), (3, 16), (1, 1), (5, 131), (32, 9)]),
    "convolutional": (convolutional, images, [(4, 16, 16), (3, 16, 16), (1, 33, 21), (9, 1, 1), (2, 7, 40)]),
}


def train_beside_the_cpu(model, loss_fn, batches, device, dynamic, tolerance=1e-4):
    twin = copy.deepcopy(model)
    ours = gk.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.02), device=device, dynamic=dynamic)
    cpu = gk.Trainer(twin, loss_fn, optim.SGD(twin.parameters(), 0.02), device="cpu", dynamic=True)
    for number, batch in enumerate(batches):
        losses = []
        for trainer in (ours, cpu):
            gk.manual_seed(number)
            losses.append(trainer.step(*batch).item())
        agree(*losses, tolerance, batch[0].shape)
        agree_in_state(model, twin, tolerance)
    return ours.compilations


@thorough
@pytest.mark.parametrize("name", MODELS)
def test_training_on_batches_of_varying_shape(name, widened):
    make, batch, sizes = MODELS[name]

    def loss_fn(model, *arrays):
        return F.cross_entropy(model(*arrays[:-1]), arrays[-1])

    device = gpu_like(list(MODELS).index(name))
    assert train_beside_the_cpu(make(), loss_fn, [batch(*x) for x in sizes], device, None) <= 3
    assert not widened


@thorough
@pytest.mark.parametrize("seed", seeds(6))
def test_random_steps(seed, widened):
    gk.manual_seed(seed)
    model, rng = Network(seed).double(), np.random.default_rng(seed)
    sizes = [(3, 9, 20), (1, 1, 1), *rng.choice([1, 2, 5, 16, 17], (3, 3)).tolist()]
    batches = [[normal(min(rows, 4), model.channels, *rest, dtype=np.float64)] for rows, *rest in sizes]
    assert train_beside_the_cpu(model, lambda m, x: m(x)[0], batches, gpu_like(seed), True, 1e-8) == 1
    assert not widened


@thorough
@pytest.mark.parametrize("name", UNGUARDED)
def test_operators_agree_with_the_interpreter(name, widened):
    function, axes, *arrays = UNGUARDED[name]
    device = gpu_like(list(UNGUARDED).index(name))
    compiled_agrees(trace_dynamic(function, arrays, axes), function, arrays, device=device)
    assert not widened


def walks(x):
    return x.argsort(1), x.cumsum(1), x.sum(0), x.mean(), x.T @ x[:, -1:] / x.shape[0]


@pytest.mark.parametrize("variant", sample(range(3), 3))
def test_sizes_far_from_those_that_kernels_were_tuned_for(variant):
    ours, cpu = (gk.compile(walks, device=device, dynamic=True) for device in (gpu_like(variant), "cpu"))
    for shape in ((3, 5), (1, 1), (700, 3), (2, 2100), *[(1, 40_000)] * (THOROUGHNESS > 1), (3, 5)):
        for got, expected in zip(ours(x := normal(*shape)), cpu(x), strict=True):
            agree(got, expected, what=shape)
    assert ours.compilations == 1


def test_a_row_that_outgrows_its_team_is_summed_accurately():
    function = gk.compile(lambda x: x.sum(1), device=gpu_like(SMALL), dynamic=True)
    function(np.ones((300, 4), np.float32))
    agree(function(np.full((1, 1_000_003), 0.1, np.float32)), [100_000.3], 2e-5)
    assert function.compilations == 1


def test_indices_widen_when_a_run_needs_more_than_32_bits(widened):
    def function(rows, columns):
        table = rows[:, None] + columns
        return table.flatten()[table.numel() - gk.arange(1, 4)], table.flatten()[-1:] + gk.arange(table.numel())[-1:]

    compiled = gk.compile(function, device=gpu_like(MEDIUM), dynamic=True)
    for height, width, is_wide in ((5, 7, False), (46_000, 46_001, False), (66_000, 70_001, True), (4, 3, True)):
        picked, last = compiled(np.arange(height) * width, np.arange(width))
        assert picked.tolist() == [height * width - n for n in (1, 2, 3)] and last.item() == 2 * (height * width - 1)
        assert bool(widened) == is_wide
    assert compiled.compilations == 1


@thorough
def test_wide_kernels_give_the_same_bits(monkeypatch, widened):
    model, results = convolutional(), []
    for limit in (gpu_size_table.NARROW_LIMIT, 0):
        monkeypatch.setattr(gpu_size_table, "NARROW_LIMIT", limit)
        function = gk.compile(copy.deepcopy(model), device=gpu_like(LARGE), dynamic=True)
        results.append(function(images(3, 9, 14)[0]).numpy())
    assert widened and np.array_equal(*results)


def nested_loops(x):
    def over_row(total, row):
        total, _ = gk.scan(lambda state, item: (state * 0.9 + item, state), total, row, reverse=True)
        return total.tanh(), total

    return gk.scan(over_row, gk.zeros(()), x)[1]


def test_loops_of_any_length_share_their_recordings(monkeypatch):
    device, recorded = gpu_like(SMALL), []
    record = device._backend.record
    monkeypatch.setattr(device._backend, "record", lambda launches: (recorded.append(launches), record(launches))[1])
    ours, cpu = (gk.compile(nested_loops, device=where, dynamic=True) for where in (device, "cpu"))
    for shapes in ([(2, 3), (3, 75), (3, 7)], [(1, 1), (2, 73), (3, 5), (3, 64), (3, 75)]):
        recorded.clear()
        for shape in shapes:
            agree(ours(x := normal(*shape)), cpu(x))
    assert not recorded
    with pytest.raises(gk.Error, match="can launch at most 500,000 kernels"):
        ours(normal(800, 800))
    agree(ours(x := normal(2, 9)), cpu(x))
    assert ours.compilations == 1


def test_a_failed_check_shows_the_sizes_of_its_call():
    function = gk.compile(lambda x, index: x[index], device=gpu_like(SMALL), dynamic=True)
    function(normal(5), np.array([4, 0, 1]))
    with pytest.raises(gk.Error, match="index 7 is out of range for a dimension of size 6"):
        function(normal(6), np.array([7, 0]))


def test_headroom_does_not_make_an_array_too_large():
    function = gk.compile(gk.neg, device=altered(largest_buffer=10_240), dynamic=True)
    for length in (100, 2500):
        agree(function(x := normal(length)), -x)
    with pytest.raises(MemoryError, match="in one piece"):
        function(normal(2600))
    agree(function(x := normal(2560)), -x)


@thorough
def test_floats_of_sizes_reach_a_device_without_float64():
    function = gk.compile(lambda x: x / x.shape[0] ** 0.5, device=altered(has_float64=False), dynamic=True)
    for rows in (7, 1, 30):
        agree(function(x := normal(rows, 3)), x / rows**0.5)
    assert function.compilations == 1
