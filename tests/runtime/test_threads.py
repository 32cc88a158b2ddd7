"""Calls from several Python threads."""

import copy
import gc
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
from oracle import agree, gpu, normal, same_bits

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.backends.cpu import thread_pool
from gradkiln.compiler.gc_pause import gc_paused
from gradkiln.distributed.invocation import DataParallelCall
from gradkiln.runtime import queues, storage
from gradkiln.runtime.cpu_executable import CpuExecutable
from gradkiln.runtime.program import Program
from gradkiln.tensors.generator import generator

X = normal(8, 6)
PATIENCE = 60


@pytest.fixture(autouse=True)
def switching_often():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def together(*tasks):
    """Their results. Each has a thread, and all start at once."""
    start = threading.Barrier(len(tasks), timeout=PATIENCE)
    with ThreadPoolExecutor(len(tasks)) as threads:
        futures = [threads.submit(lambda task=task: (start.wait(), task())[1]) for task in tasks]
        return [future.result() for future in futures]


def repeated(times, call, *arguments):
    return lambda: [call(*arguments) for _ in range(times)]


def while_tracing(other):
    """Runs `other` from start to end in a second thread, in the middle of a trace. Gives its result."""
    with ThreadPoolExecutor(1) as thread:
        futures = []
        # Through a library's object, so that the trace does not take what `other` names for its own.
        pause = threading.Thread(target=lambda: futures.append(thread.submit(other).result(PATIENCE)))

        def function(x):
            with gk.no_grad():
                y = x + 1
                pause.start()
                pause.join()
            return y * 2

        thread.submit(int).result()
        agree(gk.compile(function)(X), (X + 1) * 2)
    return futures[0]


def trainer_for(model, **options):
    optimizer = optim.Adam(model.parameters(), 0.01)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    return gk.Trainer(model, lambda model, x: model(x).square().mean(), optimizer, scheduler=scheduler, **options)


def test_one_module_serves_several_threads():
    layer = nn.Linear(100, 200)
    inputs = [normal(50 + seed % 3, 100, seed=seed) for seed in range(60)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(layer, inputs))
    for x, result in zip(inputs, results, strict=True):
        agree(result, x @ layer.weight.numpy().T + layer.bias.numpy())


def test_steps_of_one_trainer_from_several_threads_equal_as_many_in_a_row():
    first = nn.Sequential(nn.Linear(6, 5), nn.Dropout(0.3))
    second = copy.deepcopy(first)
    gk.manual_seed(1)
    repeated(200, trainer_for(first).step, X)()
    gk.manual_seed(1)
    together(*[repeated(50, trainer_for(second).step, X)] * 4)
    same_bits(first.state_dict(), second.state_dict())


def test_several_models_are_traced_and_compiled_at_once():
    all_inside = threading.Barrier(3, timeout=PATIENCE)

    def trained(model, wait):
        def loss_fn(model, x):
            y = model(x)
            wait()
            return y.square().mean()

        repeated(3, gk.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.1)).step, X)()
        return model.state_dict()

    models = [nn.Linear(6, width) for width in (11, 12, 13)]
    twins = copy.deepcopy(models)
    states = together(*(lambda model=model: trained(model, all_inside.wait) for model in models))
    for state, twin in zip(states, twins, strict=True):
        same_bits(state, trained(twin, int))
    assert gc.isenabled()


def test_a_trace_is_not_seen_from_another_thread():
    def eager():
        weight = nn.Linear(6, 2).weight
        return (gk.tensor(X) * 3).numpy(), gk.compile(lambda: gk.autograd.grad(weight.sum(), weight)[0])()

    tripled, gradient = while_tracing(eager)
    agree(tripled, X * 3)
    agree(gradient, np.ones((2, 6)))


def test_no_grad_holds_in_its_own_thread_only():
    weight, inside = nn.Parameter(gk.ones(2)), threading.Barrier(2, timeout=PATIENCE)

    def tracked(mode):
        def function():
            with mode():
                inside.wait()
                y = weight * 2
                inside.wait()
            return y.requires_grad

        return gk.compile(function)

    assert together(tracked(gk.no_grad), tracked(gk.enable_grad)) == [False, True]


def test_another_threads_draws_from_global_generators_are_not_blamed_on_a_trace():
    assert while_tracing(lambda: np.random.rand() + random.random()) < 2


@pytest.mark.parametrize("function", [lambda x: x * np.random.rand(), lambda x, draw=random.random: x * draw()])
def test_a_traces_own_draws_are_refused_beside_other_threads(function):
    with pytest.raises(gk.Error, match="only once, while compiling"):
        together(lambda: gk.compile(function)(X))


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", gk.zeros(()))

    def forward(self):
        self.count = self.count + 1
        time.sleep(0.02)  # the other threads start their traces
        return self.count


def test_functions_that_share_a_module_trace_and_write_it_in_turn():
    module = Counting()
    functions = [gk.compile(module, device=gk.Device(f"cpu:{number}", 1)) for number in range(3)]
    counts = together(*(repeated(200, function) for function in functions))
    assert sorted(count.item() for each in counts for count in each) == list(range(1, 601))


@pytest.mark.parametrize("on_gpu", [False, True])
def test_a_call_sees_all_of_another_threads_step_or_none_of_it(on_gpu):
    model = nn.Linear(64, 64).to(gpu() if on_gpu else "cpu")
    model.load_state_dict({"weight": np.zeros((64, 64)), "bias": np.zeros(64)})
    trainer = gk.Trainer(model, lambda model: model.bias.sum() - model.weight.sum(), optim.SGD(model.parameters(), 1))
    # Each weight rises by 1 in a step and each bias falls by 1, so with these rows they cancel.
    predict, rows = gk.compile(model, device=gk.Device("cpu", 1)), np.eye(64)
    trainer.step(), predict(rows)
    _, results = together(repeated(300, trainer.step), repeated(300, predict, rows))
    assert not any(result.numpy().any() for result in results)


def interrupted(monkeypatch, owner, name, work, other):
    """The result of `work`. After its first call of that method, a second thread does `other`, or waits its turn."""
    plain, thread = getattr(owner, name), threading.Thread(target=other, daemon=True)

    def pausing(*arguments, **keywords):
        result = plain(*arguments, **keywords)
        if threading.current_thread() is threading.main_thread() and thread.ident is None:
            thread.start()
            while thread.is_alive() and not queues.run_lock._waiting:
                time.sleep(0.001)
        return result

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, pausing)
        result = work()
    thread.join(PATIENCE)
    assert not thread.is_alive()
    return result


def test_state_is_read_and_loaded_in_one_turn(monkeypatch):
    model, results = nn.Linear(6, 5), []
    trainer, before, expected = trainer_for(model), model.state_dict(), model(X)
    same_bits(interrupted(monkeypatch, gk.Tensor, "numpy", model.state_dict, lambda: trainer.step(X)), before)
    assert not np.array_equal(model.bias.numpy(), before["bias"])
    load = partial(model.load_state_dict, before)
    interrupted(monkeypatch, storage.Storage, "write", load, lambda: results.append(model(X)))
    agree(results[0], expected, 0)


def test_no_step_comes_between_the_programs_of_a_split_call(monkeypatch):
    model = nn.Linear(6, 5)
    trainer = trainer_for(model)
    # The second product comes after the shards' exchange.
    split = gk.compile(lambda x: model(x + model(x).mean()), device=["cpu", "cpu:1"])
    expected = split(X)
    agree(interrupted(monkeypatch, Program, "run", lambda: split(X), lambda: trainer.step(X)), expected, 0)
    assert not np.array_equal(split(X), expected)


def test_a_split_step_is_one_turn(monkeypatch):
    model, states = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5)), []
    step = partial(
        gk.Trainer(
            model, lambda model, x: model(x)[:, 0].mean(), gk.optim.SGD(model.parameters(), 1), device=["cpu", "cpu:1"]
        ).step,
        X,
    )
    interrupted(monkeypatch, DataParallelCall, "commit", step, lambda: states.append(model.state_dict()))
    same_bits(states[0], model.state_dict())


def test_programs_that_only_read_the_same_weights_run_side_by_side(monkeypatch):
    layer, both, run = nn.Linear(6, 5), threading.Barrier(2, timeout=PATIENCE), CpuExecutable.run
    monkeypatch.setattr(CpuExecutable, "run", lambda *arguments: (both.wait(), run(*arguments))[1])
    first, second = together(lambda: gk.compile(layer)(X), lambda: gk.compile(layer)(X))
    agree(first, second, 0)


def test_a_running_call_does_not_wait_for_a_step_that_waits_for_it(monkeypatch):
    model, feed, futures = nn.Linear(6, 5), CpuExecutable.prepare, []
    trainer = trainer_for(model)
    trainer.step(X)
    before = model(X)

    def submit_meanwhile(runner, values):
        monkeypatch.undo()
        futures.extend(together(lambda: trainer.submit(X)))
        queues.synchronize(model.weight._storage)
        feed(runner, values)

    monkeypatch.setattr(CpuExecutable, "prepare", submit_meanwhile)
    agree(model(X), before, 0)
    agree(futures[0].result(PATIENCE), before.square().mean())


def test_no_two_calls_get_the_same_draws():
    def draw(x):
        return gk.rand_like(x)

    submitting, x = gk.compile(draw), np.ones((4, 2))
    split = gk.compile(draw, device=["cpu", "cpu:1"])
    calls = [gk.compile(draw), gk.compile(draw), draw, split, lambda x: submitting.submit(x).result()]
    draws = together(*(repeated(100, call, x) for call in calls))
    assert len({each.numpy().tobytes() for results in draws for each in results}) == generator.calls == 500


def test_a_failed_call_gives_its_draws_back_only_if_they_are_the_latest():
    (_, first), (_, second) = (generator.begin_call(list, True) for _ in range(2))
    generator.undo_call(first)
    assert generator.calls == 2
    generator.undo_call(second)
    assert generator.calls == 1


def slowed(monkeypatch, owner, name):
    """Gives a list with an entry for each call."""
    calls, plain = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(time.sleep(0.05)) or plain(*arguments))
    return calls


def test_memory_and_workers_that_are_made_on_first_use_are_made_once(monkeypatch):
    blocks, pools = slowed(monkeypatch, storage, "allocate"), slowed(monkeypatch, thread_pool, "ThreadPool")
    zeros = storage.Storage((3,), gk.float32)
    together(*[lambda: (zeros.memory, thread_pool.pool_for(987, 1))] * 3)
    assert len(blocks) == len(pools) == 1


def test_compiling_in_two_threads_leaves_the_garbage_collector_on(monkeypatch):
    first, second, is_enabled = gc_paused(), gc_paused(), gc.isenabled
    first.__enter__()
    # The first ends just after the second has found the collector off.
    monkeypatch.setattr(gc, "isenabled", lambda: (is_enabled(), first.__exit__(None, None, None))[0])
    with second:
        monkeypatch.undo()
    assert gc.isenabled()
