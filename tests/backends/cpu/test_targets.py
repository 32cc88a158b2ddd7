"""The instruction sets other than this machine's own."""

import dataclasses
import re

import emulation
import numpy as np
import pytest
import torch
from cases import FAMILIES
from oracle import (
    agree_in_state,
    compare,
    cross_entropy,
    device_for,
    normal,
    sample,
    seeds,
    small_batch,
    small_network,
    torch_step,
    twins,
)
from resized import compare_at_sizes

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.backends.cpu import llvm
from gradkiln.backends.cpu.target import Target, host
from gradkiln.kernels.cpu.processor import AVX2, AVX512, NEON, PLAIN
from tests.jit.test_scan import operands, running
from tests.ops.test_attention import attention_case
from tests.ops.test_deformable import deformable_case

X86 = "x86_64-unknown-linux-gnu"
TARGETS = {
    "avx512": Target(X86, "skylake-avx512", "", AVX512),
    "avx2": Target(X86, "haswell", "", AVX2),
    "neon": emulation.ARM,
    "plain": Target(X86, "x86-64", "", PLAIN),
}


@pytest.fixture(params=TARGETS)
def device(request, tmp_path, monkeypatch):
    """The target's own instructions where this machine or QEMU can run them; else its schedules in this machine's."""
    wanted, ours = TARGETS[request.param], host()
    if wanted.processor == NEON and ours.processor != NEON:
        if not emulation.AVAILABLE:
            pytest.skip("needs qemu-user-static and binutils-aarch64-linux-gnu")
        device = gk.Device("cpu", 1)
        device._backend = emulation.EmulatedArm(tmp_path, monkeypatch)
        return device
    runs = wanted.triple == ours.triple and wanted.processor.vector_bytes <= ours.processor.vector_bytes
    return device_for(wanted if runs else dataclasses.replace(ours, processor=wanted.processor))


@pytest.mark.parametrize(
    ("family", "seed"), [(f, 100 + s) for f in FAMILIES for s in sample(seeds(4 if f == "convolution" else 1), 4)]
)
def test_random_shapes(device, family, seed):
    function, arrays = FAMILIES[family](seed)
    compare(function, *arrays, device=device, eager=False)


def test_element_wise_work(device):
    def mixture(api, x, index):
        picked = api.lib.cat([x, x.exp()], 1)[:, index]
        return (picked.abs() + 1) ** picked.tanh() + (picked.sigmoid() * 100).long() + picked.argmax(1, True)

    compare(mixture, normal(7, 21), np.arange(41, 0, -2), device=device, eager=False)


def test_run_time_sizes(device):
    def mixture(api, x, w):
        return (x.softmax(1).T * x.amax(1)).flip(0).cumsum(0) @ (x[:, :1] * w)

    sizes = [(20, 37), (1, 1), (3, 9)]
    assert compare_at_sizes(mixture, [normal(1, 1), normal(5)], [{0: 0, 1: 1}], sizes, device).compilations == 1


@pytest.mark.parametrize("seed", [1, 2])
def test_attention(device, seed):
    function, arrays = attention_case(seed)
    compare(function, *arrays, device=device, eager=False)


@pytest.mark.parametrize(("name", "lengths"), [("lstm", None), ("gru", [3, 0, 2, 3, 1, 3, 3, 2, 3, 3, 3])])
def test_loops(device, name, lengths):
    compare(running(name, lengths, False), *operands(name, 3, 11, 37, np.float32), device=device, eager=False)


def test_deformable_convolution(device):
    function, arrays = deformable_case(3, np.float32, groups=(2, 1), run=19, outputs=21)
    compare(function, *arrays, device=device, eager=False)


def test_half_precision_sorting_and_trigonometry(device):
    def mixture(api, x):
        return x.half().float().sin().cumsum(1) + x.bfloat16().float().erf() + x.sort(1).values.atan()

    compare(mixture, normal(7, 21), device=device, eager=False, tolerance=1e-2)


def test_training_with_the_guard_and_flushing(device):
    ours, theirs = twins(lambda api: small_network(api).eval())
    trainer = gk.Trainer(ours, cross_entropy, optim.AdamW(ours.parameters(), eps=1e-4), device=device)
    their_optimizer, (x, y) = torch.optim.AdamW(theirs.parameters(), eps=1e-4), small_batch()
    for _ in range(2):
        trainer.step(x, y)
        torch_step(theirs, their_optimizer, x, y)
        with pytest.raises(IndexError):
            trainer.step(x, y + 5)
    agree_in_state(ours, theirs)
    assert not gk.compile(lambda x: x * 2, device=device)(np.float32([1e-40])).item()


@pytest.mark.parametrize(
    ("name", "multiply_add", "spill", "tile"),
    [
        ("avx512", r"vfmadd\w+ps.*%zmm", r"mov[au]ps.*\(%rsp\)|ps\s+-?\d*\(%rsp\)", 24),
        ("avx2", r"vfmadd\w+ps.*%ymm", r"mov[au]ps.*\(%rsp\)|ps\s+-?\d*\(%rsp\)", 12),
        ("neon", r"fmla\s+v\d+\.4s", r"\bq\d+.*\[sp", 24),
        ("plain", r"mulps", r"mov[au]ps.*\(%rsp\)|ps\s+-?\d*\(%rsp\)", 8),
    ],
)
def test_inner_loops_are_full_tiles_of_vectors_without_spills(name, multiply_add, spill, tile):
    model = nn.Sequential(nn.Conv2d(3, 192, 1), nn.Conv2d(192, 192, 3, padding=1), nn.Flatten())
    trainer = gk.Trainer(model, cross_entropy, optim.SGD(model.parameters()), device=device_for(TARGETS[name]))
    launches = trainer._step.prepare("step", (normal(8, 3, 12, 12), np.arange(8)), {}).program._schedule.launches
    passes = [launch for launch in launches if launch.flops and launch.origin.layer == "1"]
    assert len(passes) == 3
    for launch in passes:
        blocks = re.split(r"^\.LBB\w+:", llvm.assembly(launch.source, TARGETS[name]), flags=re.MULTILINE)
        hottest = max(blocks, key=lambda block: len(re.findall(multiply_add, block)))
        loop = re.split(r"^\s+(?:j\w+|b\.\w+|cbn?z)\s", hottest, flags=re.MULTILINE)[0]
        assert len(re.findall(multiply_add, loop)) >= tile
        assert not re.search(spill, loop), loop
