"""Operators, loops and optimizers on a GPU backend, under the limits of several kinds of device."""

import copy
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from cases import FAMILIES
from gpus import altered, gpu_like
from oracle import (
    OURS,
    THOROUGHNESS,
    agree,
    agree_in_state,
    compare,
    cross_entropy,
    gpu,
    normal,
    sample,
    seeds,
    small_batch,
    small_network,
)
from paths import SUPPORT
from records import RECORDS

import gradkiln as gk
from gradkiln import nn, optim
from tests.jit import test_scan as loops

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:(torch|records)")


@pytest.mark.parametrize("name", sample(RECORDS, 30))
def test_records_agree_with_pytorch(name):
    compare(RECORDS[name].function, *RECORDS[name].arrays, device=gpu_like(list(RECORDS).index(name)), eager=False)


@pytest.mark.parametrize(("family", "seed"), [(family, seed) for family in FAMILIES for seed in sample(seeds(2), 2)])
def test_random_shapes_agree_with_pytorch(family, seed):
    function, arrays = FAMILIES[family](seed)
    compare(function, *arrays, device=gpu_like(seed), eager=False)


@pytest.mark.parametrize("name", sample(loops.CELLS, 5))
def test_ragged_loops(name):
    number = list(loops.CELLS).index(name)
    *sizes, lengths, reverse = loops.SETTINGS[("ragged", "ragged in reverse")[number % 2]]
    arrays = loops.operands(name, *sizes, np.float32)
    compare(loops.running(name, lengths, reverse), *arrays, device=gpu_like(number), eager=False)


def test_branches_after_a_barrier_in_a_step_that_may_be_skipped(monkeypatch):
    monkeypatch.delenv("POCL_EXTRA_BUILD_FLAGS", raising=False)
    *sizes, lengths, reverse = loops.SETTINGS["ragged"]
    arrays = loops.operands("mixing_rows", *sizes)
    compare(loops.running("mixing_rows", lengths, reverse), *arrays, device=altered(), tolerance=1e-10, eager=False)


LARGE = {
    "a product with split terms": (lambda api, a, b: (a @ b).tanh(), normal(9, 3001) / 50, normal(3001, 20)),
    "a product of large tiles": (lambda api, a, b: a @ b, normal(260, 70), normal(70, 392)),
    "a sum over many work groups": (lambda api, x: x.square().mean(), normal(300_007)),
    "sums down columns": (lambda api, x: x.sum(0) * x.amax(0), normal(4099, 36)),
    "a long softmax": (lambda api, x: x.softmax(1), normal(3, 20_011)),
    "a long sort": (lambda api, x: x.sort(1).values, normal(2, 2500)),
    "a long running sum": (lambda api, x: x.cumsum(1), normal(3, 5003)),
    "rows that are picked many times": (
        lambda api, x, i: api.F.embedding(i, x),
        normal(7, 12),
        np.arange(700) ** 2 % 7,
    ),
}


@pytest.mark.parametrize("variant", range(1 if THOROUGHNESS == 1 else 3))
@pytest.mark.parametrize("name", LARGE)
def test_work_that_takes_many_work_groups(name, variant):
    compare(*LARGE[name], device=gpu_like(variant), eager=False)


def trained(model, rule, device, steps=3):
    model = copy.deepcopy(model)
    trainer = gk.Trainer(model, cross_entropy, rule(model.parameters()), device=device)
    for seed in range(steps):
        trainer.step(*small_batch(seed))
    return model


RULES = [name for name in optim.__all__ if name not in ("Optimizer", "lr_scheduler")]


@pytest.mark.parametrize("name", sample(RULES, 3))
def test_optimizers(name):
    model = nn.Sequential(nn.Flatten(), nn.Linear(126, 5))

    def rule(parameters):
        return getattr(optim, name)(parameters, lr=0.01, clip_global_norm=0.5)

    agree_in_state(trained(model, rule, gpu_like(RULES.index(name))), trained(model, rule, "cpu"))


def test_no_kernel_has_more_arrays_than_the_device_allows():
    arrays = [normal(5, seed=seed) for seed in range(8 * 15)]
    got = gk.compile(lambda xs: gk.cat([sum(xs[n::8]) for n in range(8)]), device=gpu_like(2))(arrays)
    agree(got, np.concatenate([sum(arrays[n::8]) for n in range(8)]))


def test_an_arena_is_cut_into_buffers_that_the_device_allows():
    model, rule = small_network(OURS), lambda parameters: optim.SGD(parameters, 0.1)
    device = altered(largest_buffer=10_500)
    plan = gk.Trainer(model, cross_entropy, rule(model.parameters()), device=device).plan(*small_batch())
    assert plan.memory.arena > 15_000
    agree_in_state(trained(model, rule, device), trained(model, rule, "cpu"))
    with pytest.raises(MemoryError, match="in one piece"):
        gk.compile(gk.exp, device=device)(normal(3000))


def test_draws_are_the_cpus():
    def draws(device):
        gk.manual_seed(3)
        function = gk.compile(lambda x: gk.stack([nn.functional.dropout(x), gk.randn(x.shape)]), device=device)
        return np.stack([function(normal(37, 5)).numpy() for _ in range(2)])

    agree(draws(gpu()), draws("cpu"), 1e-6)


@pytest.mark.skipif(not shutil.which("oclgrind"), reason="Oclgrind is not installed")
@pytest.mark.parametrize("sizes", sample(["dynamic", "fixed"], 2))
def test_a_simulator_finds_no_race_and_no_bad_access(sizes):
    """PoCL runs a work group's threads one after another, so a missing barrier can go unnoticed there."""
    script = SUPPORT / "simulated_steps.py"
    done = subprocess.run(
        ["oclgrind", "--data-races", "--uniform-writes", sys.executable, script, sizes], capture_output=True, text=True
    )
    # Its compiler counts the warnings that it does not show.
    complaints = re.sub(r"\d+ warnings? generated.\n", "", done.stderr)
    assert (done.returncode, done.stdout.strip(), complaints) == (0, "agreed", "")
