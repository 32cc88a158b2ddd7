"""A batch that is split over devices gives what the whole gives on one."""

import gc
import threading
import weakref

import numpy as np
import pytest
import torch
from oracle import gpu
from splitting import assert_close, awkward_columns, batch_of, classified, reductions, snapshot, trainer_of

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.distributed.device_group import as_group
from gradkiln.nn import functional as F
from gradkiln.runtime.program import Program

pytestmark = pytest.mark.filterwarnings("error:the batch cannot be split")

TWO = ["cpu", "cpu:1"]


@pytest.mark.parametrize("devices", [TWO, [*TWO, "cpu:2"], "GPUs"], ids=str)
def test_steps_give_the_single_device_weights(devices):
    devices = [gpu(0), gpu(1)] if devices == "GPUs" else devices
    if len({gk.Device(str(device)).type for device in devices}) > 1:
        pytest.skip("the GPU under test is the only one of its type")
    one, several = trainer_of(), trainer_of(device=devices)
    for seed, rows in enumerate([7, 7, 1, 7]):
        batch = batch_of(rows, seed)
        assert_close(several.step(*batch), one.step(*batch))
    assert_close(several.model.state_dict(), one.model.state_dict())
    assert_close(several.evaluate(*batch), one.evaluate(*batch))
    assert all(parameter.grad is None for parameter in several.model.parameters())


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        for name, dtype in {"average": gk.float32, "highest": gk.float32, "positive": gk.int64}.items():
            self.register_buffer(name, gk.zeros((), dtype=dtype))

    def forward(self, x):
        self.average = 0.5 * self.average + 0.5 * x.mean()
        self.highest = gk.maximum(self.highest, x.amax())
        self.positive += (x > 0).sum()
        return x


def test_buffers_take_reductions_over_the_whole_batch():
    tally = Tally()
    run = gk.compile(tally, device=TWO)
    for _ in range(2):
        run(np.float32([1, -2, 3, 4, 14]))
    assert tally.state_dict() == {"average": 3, "highest": 14, "positive": 8}


def test_a_step_in_parts_accumulates_and_a_checkpoint_moves_between_device_lists(tmp_path):
    one, two = trainer_of(), trainer_of(device=TWO)
    for trainer in (one, two):
        for seed in (0, 1):
            trainer.forward(*batch_of(7, seed))
            trainer.backward()
    assert_close(*([p.grad for p in trainer.model.parameters()] for trainer in (two, one)))
    one.update()
    two.update()
    two.save(tmp_path / "run")
    loaded = trainer_of(seed=1, device=TWO)
    loaded.load(tmp_path / "run")
    assert_close(loaded.step(*batch_of(7)), one.step(*batch_of(7)))
    assert_close(loaded.model.state_dict(), one.model.state_dict())

    two.forward(*batch_of(7))
    two.evaluate(*batch_of(7))
    with pytest.raises(gk.Error, match="has used the memory"):
        two.backward()
    two.forward(*batch_of(7))
    two.model.load_state_dict(one.model.state_dict())
    with pytest.raises(gk.Error, match="has changed since"):
        two.backward()


def home_made(model, x, y):
    out, counted = model(x), (y >= 0).float()
    masked = (out.square().sum(1) * counted).sum() / counted.sum()
    centred = (out - out.mean(0)).abs().view(-1).sum() / len(x)
    return masked + centred + out.std() + out.amax() + F.mse_loss(out, x[:, :3], reduction="sum"), out.t(), len(x)


def test_sums_over_the_batch_take_in_all_shards_wherever_they_stand():
    # Shards of 2 and 1: a single sample has no reduction of its own.
    one, two, batch = trainer_of(home_made), trainer_of(home_made, device=TWO), batch_of(3)
    (*ours, rows), (*theirs, _) = two.step(*batch), one.step(*batch)
    assert_close(ours, theirs)
    assert_close(two.model.state_dict(), one.model.state_dict())
    assert rows == 3


def test_nan_and_infinities_on_any_shard_give_pytorchs_reductions():
    x = awkward_columns()
    for ours, theirs in zip(gk.compile(reductions, device=TWO)(x), reductions(torch.tensor(x)), strict=True):
        np.testing.assert_allclose(ours.numpy(), theirs.numpy(), rtol=1e-6)


def test_a_scan_can_follow_a_sum_over_the_batch():
    def loss_fn(model, x, y):
        out = model(x)
        return gk.scan(lambda h, v: ((h * v).tanh() + v, None), out[:, 0], (out - out.mean(0)).t())[0].square().mean()

    one, two, batch = trainer_of(loss_fn), trainer_of(loss_fn, device=TWO), batch_of(4)
    assert_close([two.step(*batch)], [one.step(*batch)])
    assert_close(two.model.state_dict(), one.model.state_dict())


def test_numpy_scalars_in_a_result_have_the_values_of_the_whole_batch():
    sizes = gk.compile(lambda x: (np.sqrt(len(x)), np.float32(len(x)), np.int64(len(x)), x.sum()), device=TWO)
    *found, _ = sizes(np.ones((9, 2), np.float32))
    assert [(type(x), x) for x in found] == [(np.float64, 3), (np.float32, 9), (np.int64, 9)]


def test_split_and_whole_tensors_keep_the_attributes_that_the_user_has_set():
    x, weight = gk.ones(3, 2), gk.ones(2)
    x.scale, weight.scale = 2, 3
    scaled = gk.compile(lambda x, weight: x * x.scale + weight * weight.scale, device=TWO, split={"weight": None})
    assert scaled(x, weight).tolist() == [[5, 5]] * 3


def test_split_names_other_axes_and_whole_arguments():
    cell, generator = nn.RNN(2, 3), np.random.default_rng(0)

    def run(xs, scale, *, lengths):
        return {"states": cell(xs, lengths=lengths)[0] * scale, "longest": lengths.max(), "nothing": None}

    arguments, lengths = (generator.normal(size=(4, 3, 2)), gk.tensor([1.0, 2, 3])), [2, 1, 4]
    ours = gk.compile(run, device=TWO, split={"xs": 1, 1: None})(*arguments, lengths=lengths)
    assert ours.pop("nothing") is None
    assert_close(ours, gk.compile(run)(*arguments, lengths=lengths))
    with pytest.raises(gk.Error, match=r"no single size.*\(4, 3, 2\).*\(3,\)"):
        gk.compile(run, device=TWO)(*arguments, lengths=lengths)


def test_batch_norm_uses_each_shard_and_averages_its_running_statistics_by_size():
    norm, x = nn.BatchNorm1d(2, momentum=1.0), np.random.default_rng(0).normal(size=(5, 2)).astype(np.float32)
    shards = x[:3], x[3:]
    result = gk.compile(norm, device=TWO)(x)
    assert_close([result], [np.concatenate([(s - s.mean(0)) / np.sqrt(s.var(0) + 1e-5) for s in shards])])
    variance = 0.6 * shards[0].var(0, ddof=1) + 0.4 * shards[1].var(0, ddof=1)
    assert_close([norm.running_mean, norm.running_var], [x.mean(0), variance])
    assert norm.num_batches_tracked.item() == 1


def test_draws_for_samples_differ_between_shards_and_calls_and_other_draws_do_not():
    draw = gk.compile(lambda x: (gk.rand_like(x), x + gk.rand(4)), device=TWO)
    (first, common), (second, _) = (map(np.asarray, draw(np.zeros((2, 4)))) for _ in range(2))
    assert len({*first.flat, *second.flat}) == 16
    assert (common[0] == common[1]).all()
    gk.manual_seed(0)
    assert (draw(np.zeros((2, 4)))[0].numpy() == first).all()


def test_a_bad_label_on_any_shard_and_a_plan_or_profile_change_nothing():
    trainer, (x, y) = trainer_of(classified, nn.BatchNorm1d(8), nn.Dropout(0.5), device=TWO), batch_of(8)
    trainer.step(x, y)
    before = snapshot(trainer)
    for row in (0, 7):
        with pytest.raises(IndexError, match="label 5"):
            trainer.step(x, np.where(np.arange(8) == row, 5, y))
    plan, profile = trainer.plan(x, y), trainer.profile(x, y)
    assert snapshot(trainer) == before

    single = trainer_of(classified, nn.BatchNorm1d(8), nn.Dropout(0.5)).plan(x, y)
    assert plan.flops == single.flops == sum(kernel.flops for kernel in profile.kernels)
    assert (plan.memory.parameters, plan.memory.optimizer) == (single.memory.parameters, single.memory.optimizer)
    assert plan.memory.gradients == 3 * plan.memory.parameters  # one set for each device, and their sum
    assert profile.seconds > 0 and "(between devices)" in repr(plan)


def test_shards_run_at_the_same_time(monkeypatch):
    run, meeting = Program.run, threading.Barrier(2, timeout=20)

    def meet(program, *arguments):
        meeting.wait()
        return run(program, *arguments)

    monkeypatch.setattr(Program, "run", meet)
    assert gk.compile(lambda x: x + 1, device=TWO)(np.arange(2)).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x @ x.t()).sum(), "pairs each sample"),
        (lambda x: x @ x.t(), "more than one axis"),
        (lambda x: x.t() @ x, "no batch axis"),
        (lambda x: x[0], "no batch axis"),
        (lambda x: len(x) - (x > 0).sum(), "no batch axis"),
        (lambda x: x.softmax(0), "along the batch"),
        (lambda x: x.argmax(), "along the batch"),
        (lambda x: x.prod(), "along the batch"),
        (lambda x: x[:, x.long().sum()], "an index"),
        (lambda x: gk.scan(lambda s, v: (s + v.sum(), None), gk.zeros(()), x.t()), "cell of a scan"),
        (lambda x: x.add_(1), "in place"),
    ],
)
def test_what_cannot_be_split_is_refused(function, message):
    with pytest.raises(gk.Error, match=message):
        gk.compile(function, device=TWO)(gk.ones(5, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": []}, "empty"),
        ({"device": ["cpu", "cpu:0"]}, "twice"),
        ({"device": ["cpu", "abacus"]}, "no device 'abacus'"),
        ({"split": "x"}, "split must be"),
        ({"split": {"z": 0}}, r"'z', but the arguments are \(x, y\)"),
        ({"split": {2: 0}}, "argument 2"),
        ({"split": {"x": 0.5}}, "axis or None"),
        ({"split": {"x": 0, 0: 1}}, "'x' twice"),
        ({"device": TWO, "split": 1}, "argument 1 cannot be split on axis 1"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(gk.Error, match=message):
        trainer_of(**options).step(*batch_of(4))


def test_a_group_is_of_one_kind_and_shares_the_cores(monkeypatch):
    class Other(gk.Device):
        type = "opencl"

    with pytest.raises(gk.Error, match="of one kind"):
        as_group(["cpu", Other("cpu:1")])
    monkeypatch.setenv("GRADKILN_THREADS", "6")
    assert [device.threads for device in as_group([*TWO, gk.Device("cpu:2", 5)])] == [2, 2, 5]


def test_dropping_a_trainer_frees_its_arenas_at_once():
    model = nn.Linear(2, 1)
    trainer = gk.Trainer(model, lambda model, x: model(x).mean(), optim.SGD(model.parameters()), device=TWO)
    gc.disable()
    try:
        trainer.step(np.ones((2, 2)))
        arenas = [weakref.ref(x.arena) for x in trainer._step._shards._strategy.shard_options]
        del trainer
        assert [arena() for arena in arenas] == [None, None]
    finally:
        gc.enable()
