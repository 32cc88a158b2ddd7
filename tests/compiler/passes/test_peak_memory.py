"""What a training step does not keep in its arena."""

import numpy as np
import pytest
import torch
from oracle import agree, agree_in_state, cross_entropy, normal, torch_step, twins

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.compiler.passes import recompute


def trainer_for(model, loss_fn=cross_entropy):
    return gk.Trainer(model, loss_fn, optim.AdamW(model.parameters()))


@pytest.mark.parametrize("activation", [nn.GELU, nn.SiLU, lambda: nn.Sequential(nn.GELU(), nn.Dropout())])
def test_a_layer_with_an_activation_keeps_one_array(activation):
    x, depth = normal(8192, 64), 10
    model = nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(64, 64), activation())))
    assert trainer_for(model).plan(x, np.zeros(8192, int))._live_bytes < (depth + 5) * x.nbytes


@pytest.mark.parametrize("in_parts", [False, True])
def test_recomputed_activations_give_the_same_steps(in_parts, monkeypatch):
    def build(api):
        layers = api.nn.Linear(9, 20), api.nn.BatchNorm1d(20), api.nn.SiLU(), api.nn.Linear(20, 20), api.nn.GELU()
        return api.nn.Sequential(*layers, api.nn.LayerNorm(20), api.nn.Linear(20, 3))

    monkeypatch.setattr(recompute, "_MIN_BYTES", 400)
    monkeypatch.setenv("GRADKILN_CACHE_SIZE", "0")  # A cached schedule does not know of that bound.
    (ours, theirs), x, y = twins(build), normal(12, 9), np.arange(12) % 3
    trainer = gk.Trainer(ours, cross_entropy, optim.SGD(ours.parameters(), 0.5))
    for _ in range(2):
        if in_parts:
            trainer.forward(x, y)
            trainer.backward()
            trainer.update()
        else:
            trainer.step(x, y)
        torch_step(theirs, torch.optim.SGD(theirs.parameters(), 0.5), x, y)
    agree_in_state(ours, theirs)


def test_nothing_is_recomputed_from_state_that_the_forward_phase_overwrites():
    model, x = nn.Linear(64, 64), normal(4096, 64)
    shift = gk.tensor(normal(64, seed=1))

    def loss_fn(model, x):
        loss = (model((x + shift).tanh()) * x).mean()
        shift.add_(1)
        return loss

    expected = x.T @ np.tanh(x + shift.numpy()) / x.size
    trainer = trainer_for(model, loss_fn)
    trainer.forward(x)
    trainer.backward()
    agree(model.weight.grad * 100, expected * 100)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_gradient_of_a_long_table_is_never_stored(dynamic):
    model = nn.Embedding(9000, 40, padding_idx=3)
    table = model.weight.numpy().copy()
    trainer = gk.Trainer(
        model, lambda model, ids, w: (model(ids) * w).sum(), optim.SGD(model.parameters(), 1), dynamic=dynamic
    )
    for ids in (np.array([[0, 8999, 3], [7, 0, 0]]), np.array([[5, 5, 5], [5, 3, 8998]])[: 2 - dynamic]):
        weights = normal(*ids.shape, 40)
        assert trainer.plan(ids, weights).memory.arena < table.nbytes / 4
        trainer.step(ids, weights)
        np.subtract.at(table, ids[ids != 3], weights[ids != 3])
    agree(model.weight, table, 1e-6)
