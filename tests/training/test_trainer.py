"""The trainer, whole and in parts; optimizers and schedules."""

import gc
import re
import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from oracle import (
    OURS,
    THEIRS,
    agree,
    agree_in_state,
    cross_entropy,
    normal,
    same_bits,
    small_batch,
    small_network,
    torch_step,
    twins,
)

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.backends.cpu.backend import CpuBackend
from gradkiln.nn import functional as F


def dense(api):
    return api.nn.Sequential(api.nn.Flatten(), api.nn.Linear(126, 33), api.nn.Tanh(), api.nn.Linear(33, 5))


def trainer_for(model, **options):
    return gk.Trainer(model, cross_entropy, optim.SGD(model.parameters(), 0.1, momentum=0.9), **options)


OPTIMIZERS = [
    ("SGD", {"lr": 0.1}),
    ("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.01}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "maximize": True, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "betas": (0.0, 0.5), "amsgrad": True}),
    ("AdamW", {}),
    ("AdamW", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3, "maximize": True}),
    ("RMSprop", {}),
    ("RMSprop", {"alpha": 0.8, "eps": 1e-3, "momentum": 0.7, "centered": True, "weight_decay": 0.1, "maximize": True}),
]


@pytest.mark.parametrize("in_parts", [False, True])
@pytest.mark.parametrize(("kind", "options"), OPTIMIZERS)
def test_optimizers_agree_with_pytorch(kind, options, in_parts):
    ours, theirs = twins(lambda api: dense(api).double())

    def make(api, model):
        groups = [{"params": model[1].parameters()}, {"params": model[3].parameters(), "lr": 0.03}]
        return getattr(api.optim, kind)(groups, **options)

    trainer, their_optimizer = gk.Trainer(ours, cross_entropy, make(OURS, ours)), make(THEIRS, theirs)
    for seed in range(5):
        x, y = small_batch(seed)
        loss = (trainer.forward if in_parts else trainer.step)(x, y)
        if in_parts:
            trainer.backward()
            trainer.update()
        agree(loss, torch_step(theirs, their_optimizer, x.astype(np.float64), y), 1e-10)
    agree_in_state(ours, theirs, 1e-10)
    for number, slots in their_optimizer.state_dict()["state"].items():
        for name, value in slots.items():
            agree(trainer.optimizer.state_dict()["state"][number][name], value, 1e-10)


def _clipped_globally(gradients, weights):
    norm = np.sqrt(sum(np.square(g).sum() for g in gradients))
    return [g * 0.1 / norm for g in gradients]


@pytest.mark.parametrize(
    ("options", "prepare"),
    [
        ({"grad_scale": 3.0, "clip_value": 0.02}, lambda gs, ws: [np.clip(3 * g, -0.02, 0.02) for g in gs]),
        ({"clip_value": (-0.01, 0.03)}, lambda gs, ws: [np.clip(g, -0.01, 0.03) for g in gs]),
        ({"clip_norm": 0.5}, lambda gs, ws: [g * min(1, 0.5 / np.linalg.norm(g)) for g in gs]),
        ({"clip_global_norm": 0.1}, _clipped_globally),
        ({"clip_global_norm": 1e6}, lambda gs, ws: gs),
        ({"clip_global_norm": 0.1, "custom_global_norm": 0.0}, _clipped_globally),
        ({"clip_global_norm": 2.0, "custom_global_norm": 8.0}, lambda gs, ws: [g / 4 for g in gs]),
        ({"l1": 0.2}, lambda gs, ws: [g + 0.2 * np.sign(w) for g, w in zip(gs, ws, strict=True)]),
    ],
)
def test_gradient_preparation(options, prepare):
    (ours, theirs), batch = twins(dense), small_batch()
    torch_step(theirs, torch.optim.SGD(theirs.parameters(), 0), *batch)
    weights, gradients = zip(*((p.detach().numpy(), p.grad.numpy()) for p in theirs.parameters()), strict=True)
    gk.Trainer(ours, cross_entropy, optim.SGD(ours.parameters(), 1.0, **options)).step(*batch)
    for parameter, weight, gradient in zip(ours.parameters(), weights, prepare(gradients, weights), strict=True):
        agree(parameter, weight - gradient, 1e-6)


def test_options_and_groups_can_change_between_steps():
    ours, theirs = twins(dense)
    optimizers = [api.optim.SGD(model[3].parameters(), 0.1) for api, model in ((OURS, ours), (THEIRS, theirs))]
    trainer = gk.Trainer(ours, cross_entropy, optimizers[0])
    changes = [
        lambda optimizer, model: None,
        lambda optimizer, model: optimizer.param_groups[0].update(momentum=0.5),
        lambda optimizer, model: optimizer.param_groups[0].update(momentum=0.9, weight_decay=0.1),
        lambda optimizer, model: optimizer.add_param_group({"params": model[1].weight, "lr": 0.5}),
    ]
    for change in changes:
        for optimizer, model in zip(optimizers, (ours, theirs), strict=True):
            change(optimizer, model)
        trainer.step(*small_batch())
        theirs.zero_grad()
        torch_step(theirs, optimizers[1], *small_batch())
        agree_in_state(ours, theirs)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("CosineAnnealingLR", (4, 0.01)),
        ("StepLR", (3, 0.5)),
        ("ExponentialLR", (0.8,)),
        ("LambdaLR", (lambda n: 1 / (n + 2),)),
    ],
)
def test_the_trainer_steps_schedules_as_pytorch_would(name, arguments):
    ours, theirs = twins(dense)
    our_schedule, their_schedule = (
        getattr(api.optim.lr_scheduler, name)(api.optim.SGD(model.parameters(), 0.1), *arguments)
        for api, model in ((OURS, ours), (THEIRS, theirs))
    )
    trainer = gk.Trainer(ours, cross_entropy, our_schedule.optimizer, scheduler=our_schedule)
    for seed in range(11):
        trainer.step(*small_batch(seed))
        torch_step(theirs, their_schedule.optimizer, *small_batch(seed))
        their_schedule.step()
        assert our_schedule.get_last_lr() == pytest.approx(their_schedule.get_last_lr())
    agree_in_state(ours, theirs)


def test_backward_adds_to_grad_and_update_consumes_it():
    ours, theirs = twins(small_network)
    trainer, their_optimizer = trainer_for(ours), torch.optim.SGD(theirs.parameters(), 0.1, momentum=0.9)
    for seed, size in enumerate((6, 4, 6)):
        x, y = small_batch(seed, size)
        trainer.forward(x, y)
        trainer.backward()
        torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y)).backward()
    for our, their in zip(ours.parameters(), theirs.parameters(), strict=True):
        agree(our.grad, their.grad)

    for api, model in ((OURS, ours), (THEIRS, theirs)):
        model[0].weight.grad *= 0.5
        model[0].bias.grad = None
        model[5].weight.grad = api.lib.tensor(normal(5, 90))
        model[5].bias.grad.numpy()[0] = 7
    kept, values = ours[0].weight.grad, ours[0].weight.grad.numpy().copy()
    trainer.update()
    their_optimizer.step()
    agree_in_state(ours, theirs)
    assert all(parameter.grad is None for parameter in ours.parameters())
    trainer.forward(x, y)
    trainer.backward()
    agree(kept, values, 0)


def test_step_includes_gradients_that_are_waiting():
    models = twins(dense)[0], dense(OURS)
    models[1].load_state_dict(models[0].state_dict())
    whole, parts = map(trainer_for, models)
    for trainer, batches in ((whole, [0]), (parts, [0, 1])):
        for seed in batches:
            trainer.forward(*small_batch(seed))
            trainer.backward()
    whole.step(*small_batch(1))
    parts.update()
    same_bits(models[0].state_dict(), models[1].state_dict())


def test_parts_out_of_order_raise():
    trainer, batch = trainer_for(small_network(OURS)), small_batch()
    with pytest.raises(gk.Error, match="no parameter has a gradient"):
        trainer.update()
    for between, message in [
        (lambda: trainer.backward(), "needs a new forward"),
        (lambda: trainer.evaluate(*batch), "has used the memory"),
        (lambda: trainer.model[5].weight.mul_(2), "has changed since"),
    ]:
        trainer.forward(*batch)
        between()
        with pytest.raises(gk.Error, match=message):
            trainer.backward()


def test_backward_uses_a_buffer_as_forward_saw_it():
    model = nn.Module()
    model.weight = nn.Parameter(gk.ones(20))
    model.register_buffer("gain", gk.full((20,), 3.0))

    def loss_fn(model):
        loss = (model.weight * model.gain).sum()
        model.gain *= 2
        return loss

    trainer = gk.Trainer(model, loss_fn, optim.SGD(model.parameters()))
    trainer.forward()
    trainer.backward()
    assert (model.weight.grad.tolist(), model.gain.tolist()) == ([3] * 20, [6] * 20)


def test_a_layer_used_many_times_and_an_unused_one():
    def build(api):
        shared = api.nn.Linear(40, 40)
        model = api.nn.Sequential(*[shared, api.nn.Tanh()] * 5)
        model[1].unused = api.nn.Linear(2, 2)
        return model

    ours, theirs = twins(build)
    trainer = gk.Trainer(ours, cross_entropy, optim.SGD(ours.parameters(), 0.5, weight_decay=0.1))
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.5, weight_decay=0.1)
    for seed in range(3):
        trainer.step(normal(9, 40, seed=seed), np.arange(9))
        torch_step(theirs, their_optimizer, normal(9, 40, seed=seed), np.arange(9))
    agree_in_state(ours, theirs)


@pytest.mark.parametrize("wrap", [lambda loss, n: (loss, n), lambda loss, n: {"loss": loss, 1: n}])
def test_step_returns_what_the_loss_function_does(wrap):
    model, (x, y) = dense(OURS), small_batch()

    def loss_fn(model, x, *, labels):
        return wrap(F.cross_entropy(model(x), labels), labels.sum())

    trainer = gk.Trainer(model, loss_fn, optim.SGD(model.parameters()))
    for run in (trainer.evaluate, trainer.forward, trainer.step):
        result = run(x, labels=y)
        assert type(result) is type(wrap(0, 0)) and result[1].item() == y.sum()


def test_plan_counts_without_running():
    model, batch = small_network(OURS), small_batch()
    trainer, before = gk.Trainer(model, cross_entropy, optim.AdamW(model.parameters())), model.state_dict()
    plan = trainer.plan(*batch)
    memory, weights = plan.memory, sum(4 * parameter.numel() for parameter in model.parameters())
    assert (memory.parameters, memory.buffers, memory.optimizer) == (weights, 88, 2 * weights + 6 * 8)
    assert memory.total == 3 * weights + 88 + 48 + memory.gradients + memory.derived + memory.arena
    assert plan.flops == 2 * (2 * 6 * 10 * 42 * 27) + 3 * (2 * 6 * 90 * 5)
    assert {"0", "1", "3", "5"} <= {line.split()[0] for line in str(plan).splitlines()}
    assert trainer._arena.memory.size == 0
    same_bits(model.state_dict(), before)
    trainer.step(*batch)
    assert trainer._arena.memory.size == memory.arena


def test_profile_times_every_kernel_and_changes_nothing():
    results = []
    for profiled in (False, True):
        gk.manual_seed(1)
        trainer = trainer_for(nn.Sequential(small_network(OURS), nn.Dropout()))
        if profiled:
            profile = trainer.profile(*small_batch())
            assert [k.name for k in profile.kernels] == [k.name for k in trainer.plan(*small_batch()).kernels]
            assert all(kernel.seconds > 0 for kernel in profile.kernels) and "0.5 (backward)" in str(profile)
        trainer.step(*small_batch())
        results.append(trainer.model.state_dict())
    same_bits(*results)


def test_programs_of_one_trainer_share_an_arena():
    trainer, sizes = trainer_for(small_network(OURS)), (4, 300, 4, 20)
    losses = [trainer.forward(*small_batch(0, size)).item() for size in sizes]
    assert losses[0] == losses[2]  # also after the arena has moved
    for size in sizes:
        trainer.step(*small_batch(0, size))
    assert trainer._arena.memory.size < 1.2 * trainer.plan(*small_batch(0, 300)).memory.arena


def test_a_step_is_one_native_call_that_allocates_nothing(monkeypatch):
    trainer, batch = trainer_for(small_network(OURS)), small_batch(0, 2000)
    trainer.step(*batch)
    calls, run = [], CpuBackend.run
    monkeypatch.setattr(CpuBackend, "run", lambda *arguments: calls.append(1) or run(*arguments))
    tracemalloc.start()
    trainer.step(*batch)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(calls) == 1 and peak < 10_000  # the loss, and Python's own small objects
    sources = [launch.source for launch in trainer._step.prepare("step", batch, {}).program._schedule.launches]
    text = "\n".join(sources)
    external = set(re.findall(r"@([\w.]+)\(", text)) - set(re.findall(r"define .*@([\w.]+)\(", text))
    assert external and all(name.startswith("llvm.") for name in external)  # no kernel can call an allocator


def test_dropping_a_trainer_frees_its_arena_at_once():
    trainer = trainer_for(small_network(OURS))
    trainer.step(*small_batch())
    memory = weakref.ref(trainer._arena.memory)
    gc.disable()
    try:
        del trainer
        assert memory() is None
    finally:
        gc.enable()
