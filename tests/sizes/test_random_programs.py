"""Random training steps with run-time sizes, against the same steps traced at each exact size."""

import copy
import random

import numpy as np
import pytest
from oracle import agree, normal, sample, seeds

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.graph.interpreter import evaluate
from gradkiln.jit import cache
from gradkiln.nn import functional as F


class Network(nn.Module):
    """Random operations on images of (batch, channels, height, width), each of which keeps that shape."""

    def __init__(self, seed):
        super().__init__()
        self.seed, self.channels = seed, (3, 8, 17, 32)[seed % 4]
        width = self.channels
        settings = (
            (3, 1, 1, 1),
            (1, 1, 1, 1),
            (3, 1, width, 1),
            (3, 2, 1, 1),
            (1, 2, 1, 1),
            (3, 2, width, 1),
            (3, 1, 1, 2),
        )
        self.convs = nn.ModuleList(nn.Conv2d(width, width, k, s, k // 2 * d, d, g) for k, s, g, d in settings)
        self.up, self.norm = nn.ConvTranspose2d(width, width, 2, 2), nn.BatchNorm2d(width)
        self.dense, self.rnn = nn.Linear(width, width), nn.GRU(width, width, batch_first=True)
        self.gain = nn.Parameter(gk.randn(width, 1, 1))

    def forward(self, x):
        rng, (batch, channels, height, width) = random.Random(self.seed), x.shape
        values = [x, x * self.gain]

        def dims():
            return rng.sample(range(4), rng.randint(1, 3))

        def convolved(a, b):
            conv = rng.choice(self.convs)
            return conv(a) + b if conv.stride[0] == 1 else self.up(conv(a))[..., :height, :width]

        def turned(a, b):
            order = rng.sample(range(4), 4)
            return (a.permute(order) * b.permute(order)).tanh().permute(np.argsort(order).tolist())

        def on_tokens(layer, a):
            return layer(a.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)

        def attended(a, b):
            q, k = (t.transpose(1, 3).transpose(1, 2) for t in (a, b))
            y = F.scaled_dot_product_attention(q, k, k, dropout_p=0.2, is_causal=rng.random() < 0.5)
            return y.permute(0, 3, 1, 2)

        def recurrent(a, b):
            rows = a.permute(0, 2, 3, 1).flatten(0, 1)
            lengths = gk.arange(len(rows)) % (width + 1) if rng.random() < 0.5 else None
            return self.rnn(rows, lengths=lengths)[0].view(batch, height, width, channels).permute(0, 3, 1, 2)

        steps = [
            lambda a, b: a * b.tanh(),
            lambda a, b: gk.where(a > 0.1, a, b * 0.5),
            lambda a, b: a - b.mean(dims(), True),
            lambda a, b: a.sigmoid() * b.amax(dims(), True),
            lambda a, b: a.softmax(rng.randrange(4)) * width / height**0.5,
            lambda a, b: self.norm(gk.cat([a, b]))[batch:],
            lambda a, b: on_tokens(self.dense, a),
            lambda a, b: (a @ b.mT).tanh() @ b / height,
            lambda a, b: F.max_pool2d(a, 3, 1, 1) - F.avg_pool2d(b, 3, 1, 1),
            lambda a, b: a.transpose(rng.randrange(4), rng.randrange(4)).reshape(x.shape) + b,
            lambda a, b: gk.cat([a, b], 3)[..., 1::2],
            lambda a, b: F.dropout(a, 0.25),
            lambda a, b: F.layer_norm(a + b, x.shape[rng.randint(1, 3) :]),
            lambda a, b: F.gelu(a).cumsum(rng.randrange(4)).tanh() + b.flip(rng.randrange(4)),
            lambda a, b: a.scatter_add(axis := rng.randrange(4), x.argsort(axis) // 2, b),
            lambda a, b: F.pad(a, (2, 1, 0, 3))[..., 3:, :-3] + a[..., -1:, :],
            lambda a, b: a * (gk.arange(height)[:, None] >= gk.arange(width)),
            *(convolved, convolved, convolved, turned, attended, recurrent),
        ]
        for _ in range(rng.randint(3, 6)):
            values.append(rng.choice(steps)(rng.choice(values[-2:]), rng.choice(values)))
        return (values[-1] * values[1]).mean() + rng.choice(values).sum() / x.numel(), rng.choice(values)


def interpreted_step(model, x, monkeypatch):
    """Take a step of the exact size in the interpreter, which needs no compilation, and return its results."""
    recorded = []

    class Interpreted:
        def __init__(self, graph, inputs, states, *rest):
            recorded.extend([graph, inputs, states])

    with monkeypatch.context() as patch:
        patch.setattr(cache, "Program", Interpreted)
        trainer = gk.Trainer(model, lambda model, x: model(x), optim.SGD(model.parameters(), 0.1), dynamic=False)
        call = trainer._step.prepare("step", (x,), {})
    graph, inputs, states = recorded
    given = dict(zip(inputs, call.inputs(), strict=True)) | {node: storage.array for node, storage in states.items()}
    values = dict(zip(graph.roots, map(np.array, evaluate(graph.roots, given)), strict=True))
    for state, value in graph.phases[0].writes.items():
        states[state].write(values[value])
    return [values[node] for node in graph.phases[0].outputs]


@pytest.mark.parametrize("seed", sample(seeds(6), 2))
def test_random_steps_agree_with_their_exact_sizes(seed, monkeypatch):
    monkeypatch.setenv("GRADKILN_DEBUG", "poison,strict_sizes")
    rng = random.Random(seed)
    # In float64, so that rounding flips no comparison.
    gk.manual_seed(seed)
    model = Network(seed).double()
    trainer = gk.Trainer(model, lambda model, x: model(x), optim.SGD(model.parameters(), 0.1), dynamic=True)
    sizes = [(3, 9, 20), (1, 1, 1), *([rng.choice([1, 2, 5, 16, 17, 35]) for _ in range(3)] for _ in range(4))]
    for number, (batch, height, width) in enumerate(sizes):
        x, exact = (
            normal(min(batch, 6), model.channels, height, width, seed=number, dtype=np.float64),
            copy.deepcopy(model),
        )
        gk.manual_seed(number)
        expected = interpreted_step(exact, x, monkeypatch)
        gk.manual_seed(number)
        for result, value in zip(trainer.step(x), expected, strict=True):
            agree(result, value, 1e-8, x.shape)
        for (name, ours), theirs in zip(model.state_dict().items(), exact.state_dict().values(), strict=True):
            agree(ours, theirs, 1e-8, (name, x.shape))
    assert trainer.compilations == 1
