"""Schedules that come from the disk cache, and code that is freed."""

import copy
import gc
import weakref
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from oracle import OURS, agree, cross_entropy, gpu, normal, same_bits, small_batch, small_network

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.backends.cpu import code_loader
from gradkiln.compiler import fingerprint, pipeline, schedule_cache
from gradkiln.graph.graph import Graph, Input, Phase, input_node
from gradkiln.ops.elementwise import Elementwise, exp


@pytest.fixture
def compilations(monkeypatch, tmp_path):
    """One entry for each time that the passes run."""
    calls, run = [], pipeline._run_passes
    monkeypatch.setenv("GRADKILN_CACHE", str(tmp_path))
    monkeypatch.setattr(schedule_cache, "_MIN_NODES", 0)
    monkeypatch.setattr(pipeline, "_run_passes", lambda *arguments: calls.append(1) or run(*arguments))
    return calls


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_stored_schedule_gives_the_same_plan_weights_and_errors(compilations, on_gpu):
    def loss_fn(model, x, y):
        return model(x, lengths=np.array([3, 1, 2]))[0].sum(0).mul(np.arange(5) + 1).tanh().gather(1, y).sum()

    model, x, y, results = nn.GRU(4, 5), normal(3, 3, 4), np.array([[0], [4], [2]]), []
    for _ in range(2):
        twin = copy.deepcopy(model)
        trainer = gk.Trainer(twin, loss_fn, optim.SGD(twin.parameters(), 0.1), device=gpu() if on_gpu else "cpu")
        trainer.step(x, y)
        with pytest.raises(IndexError, match="5"):
            trainer.step(x, y + 1)
        results.append((trainer.plan(x, y), twin.state_dict()))
    assert len(compilations) == 1 and results[0][0] == results[1][0]
    same_bits(results[0][1], results[1][1])


def test_a_stored_schedule_keeps_its_run_time_sizes(compilations):
    model, results = nn.Sequential(nn.Conv1d(3, 20, 3, 2), nn.BatchNorm1d(20)), []
    for twin in (model, copy.deepcopy(model)):
        trainer = gk.Trainer(twin, lambda m, x: m(x).exp().mean(), optim.SGD(twin.parameters(), 0.1), dynamic=True)
        for batch, length in ((2, 9), (1, 300), (5, 5)):
            trainer.step(x := normal(batch, 3, length))
        results.append((trainer.plan(x), twin.state_dict()))
    assert len(compilations) == 1 and results[0][0] == results[1][0]
    same_bits(results[0][1], results[1][1])


def test_a_step_in_parts_is_stored(compilations):
    model, gradients = small_network(OURS), []
    for twin in (model, copy.deepcopy(model)):
        trainer = gk.Trainer(twin, cross_entropy, optim.SGD(twin.parameters()))
        trainer.forward(*small_batch(0))
        trainer.backward()
        gradients.append({name: p.grad.numpy() for name, p in twin.named_parameters()})
    assert len(compilations) == 1
    same_bits(*gradients)


def test_graphs_that_differ_in_anything_are_told_apart(compilations):
    x, table = normal(4, 4), normal(4, 4, seed=1)
    functions = [
        *(lambda x, n=n: (x * n).atan2(-x.abs()) for n in (0.0, -0.0, 2.0)),
        *(lambda x, t=t: x + gk.tensor(t).exp() for t in (table, table.T, table + np.eye(4, dtype="f"))),
        *(lambda x, axis=axis: x.cumsum(axis) for axis in (0, 1)),
        lambda x: x - x.T,
        lambda x: x.T - x,
        gk.sin,
        gk.cos,
    ]
    for function in functions * 2:
        agree(gk.compile(function)(x), function(gk.tensor(x)))
    assert len(compilations) == len(functions)


def test_frozen_inputs_are_part_of_the_fingerprint():
    state = input_node((3,), gk.float32, Input("parameter"))
    graph = Graph([Phase([exp(state)])])
    numbers = {node: number for number, node in enumerate(graph.nodes())}
    graphs = graph, replace(graph, frozen=frozenset([state]))
    assert len({fingerprint.fingerprint(each, numbers, "cpu") for each in graphs}) == 2


def test_element_wise_operators_can_be_told_by_their_names():
    labels = Counter(x.label for x in gc.get_objects() if type(x) is Elementwise)
    assert len(labels) > 30 and labels.most_common(1)[0][1] == 1


def test_a_users_own_function_is_compiled_anew(compilations):
    class Double(gk.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x * 2), staticmethod(lambda ctx, dy: dy * 2)

    for _ in range(2):
        agree(gk.compile(Double.apply)(nn.Parameter(gk.ones(3))), np.full(3, 2.0))
    assert len(compilations) == 2


def test_code_lives_as_long_as_a_program_uses_it():
    x = normal(5)
    first, second = (gk.compile(lambda x: x * 0.31415) for _ in range(2))
    first(x), second(x)
    library = weakref.ref(code_loader._latest.newest()[1])
    del first
    code_loader._latest.pop(id(library()))
    gc.collect()
    agree(second(x), x * 0.31415)
    del second
    gc.collect()
    assert library() is None
    agree(gk.compile(lambda x: x * 0.31415)(x), x * 0.31415)


def test_nothing_is_stored_for_code_that_has_changed_since_it_was_loaded(monkeypatch):
    assert fingerprint._compiler_digest.__wrapped__() is not None
    monkeypatch.setattr(fingerprint, "LOADED_AT", 0)
    assert fingerprint._compiler_digest.__wrapped__() is None
