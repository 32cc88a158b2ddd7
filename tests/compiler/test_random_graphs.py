"""Fusion, ordering and memory planning: random graphs against the interpreter."""

import itertools
import random

import numpy as np
import pytest
from oracle import agree, cross_entropy, normal, sample, seeds

import gradkiln as gk
from benchmarks.workloads import WORKLOADS
from gradkiln import nn, optim
from gradkiln.cli.models import BUILT_IN
from gradkiln.compiler.passes import plan_memory
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node
from gradkiln.jit import cache
from gradkiln.nn import functional as F


class RandomNetwork(nn.Module):
    """Up to twenty operations on whatever earlier values fit, some of which also write to a buffer."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.channels = seed, (3, 8, 17, 32)[seed % 4]
        self.shape = (2, self.channels, *[(6, 6), (8, 17), (17, 17), (1, 3)][seed // 4 % 4])
        self.convs = nn.ModuleList(
            nn.Conv2d(self.channels, self.channels, kernel, padding=kernel // 2, groups=groups)
            for kernel, groups in ((3, 1), (1, 1), (3, self.channels))
        )
        self.norm, self.dense = nn.BatchNorm2d(self.channels), nn.Linear(self.shape[3], self.shape[3])
        self.field = nn.Parameter(gk.randn(self.shape))
        self.register_buffer("memory", gk.randn(self.shape))

    def forward(self, x):
        rng, values = random.Random(self.seed), [x, self.field, self.memory.clone()]

        def remember(a, b):
            self.memory = (self.memory * 0.5 + a).detach()
            return self.memory * b

        def turned(a, b):
            order = rng.sample(range(4), 4)
            return (a.permute(order) * b.permute(order)).tanh().permute(np.argsort(order).tolist())

        def dims():
            return rng.sample(range(4), rng.randint(1, 3))

        steps = [
            lambda a, b: a + b,
            lambda a, b: a * b.tanh(),
            lambda a, b: gk.where(a > 0.1, a, b * 0.5),
            lambda a, b: (a - b).relu(),
            lambda a, b: a - b.mean(dims(), True),
            lambda a, b: a.sigmoid() * b.amax(dims(), True),
            lambda a, b: a.softmax(rng.randrange(4)),
            lambda a, b: rng.choice(self.convs)(a),
            lambda a, b: rng.choice(self.convs)(a) + b,
            lambda a, b: self.norm(a),
            lambda a, b: self.dense(a),
            lambda a, b: F.max_pool2d(a, 3, 1, 1) - F.avg_pool2d(b, 3, 1, 1),
            lambda a, b: a.transpose(rng.randrange(4), rng.randrange(4)).reshape(self.shape) + b,
            lambda a, b: gk.cat([a[..., 1:], b[..., :1]], 3),
            lambda a, b: F.dropout(a, 0.25),
            lambda a, b: F.layer_norm(a + b, self.shape[rng.randint(1, 3) :]),
            lambda a, b: F.gelu(a).cumsum(rng.randrange(4)).tanh() + b.flip(rng.randrange(4)),
            lambda a, b: F.scaled_dot_product_attention(a, b, b, dropout_p=0.2, is_causal=rng.random() < 0.5),
            lambda a, b: a.scatter_add(3, self.field.argsort(3) // 2, b),
            lambda a, b: F.pad(F.interpolate(a, scale_factor=2, mode="bilinear"), (0, 1, 1, 0))[..., 1::2, 2::2],
            turned,
            remember,
        ]
        for _ in range(rng.randint(5, 20)):
            values.append(rng.choice(steps)(rng.choice(values[-3:]), rng.choice(values)))
        return (values[-1] * self.field).mean() + rng.choice(values).mean(), rng.choice(values)


@pytest.fixture
def recorded(monkeypatch):
    """Each graph as it was traced, with its inputs and its state."""
    records, program = [], cache.Program
    monkeypatch.setattr(cache, "Program", lambda *arguments: records.append(arguments[:3]) or program(*arguments))
    return records


@pytest.mark.parametrize("seed", sample(seeds(20), 3))
def test_random_steps_agree_with_the_interpreter(seed, recorded):
    # In float64, so that rounding flips no comparison.
    model, in_parts = RandomNetwork(seed).double(), seed % 3 == 0
    trainer = gk.Trainer(model, lambda model, x: model(x), optim.SGD(model.parameters(), 0.1, momentum=0.5))
    x = normal(*model.shape, seed=seed, dtype=np.float64)
    programs = trainer._step._forwards if in_parts else trainer._step._whole
    call = programs.prepare("step", (x,), {}, trainer.optimizer._signature())
    graph, inputs, states = recorded[-1]
    given = dict(zip(inputs, call.inputs(), strict=True)) | {n: storage.array.copy() for n, storage in states.items()}
    given |= {slot: np.zeros(slot.shape) for slot in call.specialization.gradient_slots.values()}
    expected = dict(zip(graph.roots, evaluate(graph.roots, given, in_float64=True), strict=True))

    results = trainer.forward(x) if in_parts else trainer.step(x)
    if in_parts:
        trainer.backward()
    for result, node in zip(results, graph.phases[0].outputs, strict=True):
        agree(result, expected[node], 1e-9)
    held = states | {slot: parameter.grad._storage for parameter, slot in call.specialization.gradient_slots.items()}
    for state, value in itertools.chain(*(phase.writes.items() for phase in graph.phases)):
        agree(held[state].array, expected[value], 1e-9)


def test_equal_layers_share_code():
    function, x = (
        gk.compile(nn.Sequential(*(nn.Sequential(nn.Linear(8, 8), nn.ReLU()) for _ in range(20)))),
        normal(3, 8),
    )
    launches = function._function.prepare("call", (x,), {}).program._schedule.launches
    assert len(launches) >= 20 and len({launch.source for launch in launches}) <= 3


def test_a_long_chain_needs_no_deep_recursion():
    def chain(x):
        for _ in range(1500):
            x = x * 0.999 + 0.001
        return x

    agree(gk.compile(chain)(np.zeros(3)), np.full(3, 1 - 0.999**1500))


@pytest.mark.parametrize("seed", seeds(20))
def test_buffers_that_live_together_never_overlap(seed, monkeypatch):
    monkeypatch.setattr(plan_memory, "_MAX_BEST_FIT", (100, 20, 1)[seed % 3])
    rng = random.Random(seed)
    lives = {
        Node(None, (), (), gk.uint8): plan_memory.Lifetime(
            first, first + rng.choice([0, 1, 3, 20]), rng.randint(1, 5000)
        )
        for first in rng.choices(range(30), k=60)
    }
    offsets, size = plan_memory.place(lives)
    assert size >= plan_memory.peak_of_live_bytes(list(lives.values()))
    for (a, first), (b, second) in itertools.combinations(lives.items(), 2):
        assert offsets[a] % 64 == 0 and offsets[a] + first.nbytes <= size
        if first.first <= second.last and second.first <= first.last:
            assert offsets[a] + first.nbytes <= offsets[b] or offsets[b] + second.nbytes <= offsets[a]


@pytest.mark.parametrize(("name", "gflop"), [("mlp", 0.41), ("convnet", 3.2), ("resnet18", 170), ("mobilenet", 14.6)])
def test_plans_of_the_workloads(name, gflop):
    workload = WORKLOADS[name]
    model = BUILT_IN[name](workload.shape[1:], workload.classes)
    trainer = gk.Trainer(model, cross_entropy, optim.SGD(model.parameters(), 0.01, momentum=0.9))
    plan = trainer.plan(np.empty(workload.shape, np.float32), np.zeros(workload.shape[0], np.int64))
    assert plan.flops == pytest.approx(gflop * 1e9, rel=0.02)
    assert plan.memory.arena <= 1.1 * plan._live_bytes


@pytest.mark.parametrize("turned", [False, True])
def test_a_result_overwrites_its_operand_through_a_reshape_alone(turned):
    def function(x):
        y = (x @ x.mT).flatten(0, 1)
        return (y.flip(0) if turned else y).exp()

    x, compiled = normal(4, 96, 2), gk.compile(function)
    agree(compiled(x), function(gk.tensor(x)))
    assert sum(tensor.nbytes == 4 * 96 * 96 * 4 for tensor in compiled.plan(x).tensors) == 1 + turned
