"""A split batch whose sizes vary gives one device's results, with as few programs."""

import numpy as np
import pytest
from splitting import assert_close, batch_of, classified, snapshot, trainer_of

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error:the batch cannot be split")

TWO = ["cpu", "cpu:1"]


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def test_a_transformer_takes_at_most_three_programs_on_each_device():
    def loss_fn(model, x):
        y = model(x)
        return F.mse_loss(y, x.flip(1)), y

    def trainer(**options):
        gk.manual_seed(0)
        model = nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
        return gk.Trainer(model, loss_fn, optim.SGD(model.parameters(), lr=0.1), **options)

    one, two = trainer(dynamic=True), trainer(device=TWO)
    for rows, length in [(4, 6), (5, 3), (1, 9), (2, 1), (9, 20), (4, 6)]:
        assert_close(two.step(x := normal(rows, length, 8)), one.step(x))
    assert_close(two.model.state_dict(), one.model.state_dict())
    assert two.compilations == 4


def test_a_reduction_over_the_batch_may_keep_an_axis_that_varies():
    def loss_fn(model, x):
        y = model(x)
        return (y - y.mean(0)).square().sum() / len(x) + y.amax(0).mean(), y.sum(0), y.transpose(0, 1), x.numel()

    one, two = trainer_of(loss_fn, dynamic=True), trainer_of(loss_fn, device=TWO, dynamic=True)
    for rows, length in [(3, 4), (1, 2), (6, 9), (2, 1)]:
        x = normal(rows, length, 6)
        (*ours, elements), (*theirs, _) = two.submit(x).result(), one.step(x)
        assert_close(ours, theirs)
        assert (type(elements), elements) == (int, x.size)
    assert_close(two.model.state_dict(), one.model.state_dict())
    before, x = snapshot(two), normal(7, 5, 6)
    assert two.plan(x).flops == one.plan(x).flops == sum(kernel.flops for kernel in two.profile(x).kernels)
    assert snapshot(two) == before and two.compilations == 4  # Each device has one more program for the profile.


def test_a_ragged_loop_compiles_for_a_shard_of_one_row():
    cell, x, lengths = nn.GRU(2, 2, batch_first=True), normal(2, 3, 2), np.array([3, 1])
    assert_close(
        [gk.compile(lambda x, n: cell(x, lengths=n)[0], device=TWO)(x, lengths)], [cell(x, lengths=lengths)[0]]
    )


def test_the_smaller_last_batch_of_an_epoch_compiles_nothing():
    trainer = trainer_of(lambda model, x, y: classified(model, x, y)[0], device=TWO)
    trainer.fit(gk.data.Loader(batch_of(9), batch_size=4), progress=False)
    assert trainer.compilations == 2


@pytest.mark.parametrize(("dynamic", "compilations"), [(False, 6), (None, 4), (True, 2)])
def test_the_option_dynamic_holds(dynamic, compilations):
    mean = gk.compile(lambda x: x.sum(1) / x.shape[1], device=TWO, split=1, dynamic=dynamic)
    for rows in (2, 5, 7, 2):
        assert_close([mean(x := normal(3, rows))], [x.mean(1)])
    assert mean.compilations == compilations


def test_python_branches_on_the_size_of_the_whole_batch():
    def pick(x):
        return x.amax() if len(x) == 3 else x.sum() if len(x) > 4 else x.squeeze().mean()

    split = gk.compile(pick, device=TWO, dynamic=True)
    for rows in (4, 3, 2, 5, 1, 6, 3):
        assert_close([split(x := normal(rows, 2))], [pick(gk.tensor(x))])


def test_samples_that_meet_are_refused_although_the_first_batch_has_only_one():
    with pytest.raises(gk.Error, match="combines different samples"):
        gk.compile(lambda x: x + x.flip(0), device=TWO, dynamic=True)(normal(1, 2))


def test_samples_that_meet_are_found_although_the_traced_length_is_one():
    def mixed(x):
        return x[:, 1::2].reshape(x.shape[1] // 2, len(x)).sum(0)

    split = gk.compile(mixed, device=TWO, dynamic=True)
    with pytest.warns(RuntimeWarning, match="the batch cannot be split"):
        for length in (2, 6):
            assert_close([split(x := normal(4, length))], [mixed(x)])


def test_a_custom_gradient_divides_by_the_whole_batch():
    class Scaled(gk.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, dy):
            return dy / len(dy)

    one, two = (trainer_of(lambda model, x: Scaled.apply(model(x)).sum(), device=device) for device in ("cpu", TWO))
    for trainer in (one, two):
        trainer.forward(normal(3, 6))
        trainer.backward()
    assert_close(*([p.grad for p in trainer.model.parameters()] for trainer in (two, one)))


def test_batch_norm_needs_two_values_in_each_shard_at_every_size():
    norm = gk.compile(nn.BatchNorm1d(2), device=TWO, dynamic=True)
    for rows in (3, 4, 3):
        if rows == 4:
            assert norm(normal(rows, 2)).shape == (4, 2)
        else:
            with pytest.raises(gk.Error, match="a shard of the batch has one"):
                norm(normal(rows, 2))


def test_a_run_of_varying_batches_resumes_bit_for_bit(tmp_path):
    unbroken, resumed = (trainer_of(classified, nn.Dropout(0.2), device=TWO) for _ in range(2))
    for rows in (6, 40):
        unbroken.step(*batch_of(rows))
    unbroken.save(tmp_path / "run")

    def finish(trainer):
        for rows in (33, 6, 1):
            trainer.step(*batch_of(rows))
        return snapshot(trainer)

    expected = finish(unbroken)
    resumed.load(tmp_path / "run")
    assert finish(resumed) == expected and resumed.compilations == 4
