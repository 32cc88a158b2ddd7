"""What tests/distributed/test_ranks.py runs under mpiexec: `rank_programs.py FUNCTION`."""

import sys
from pathlib import Path

import numpy as np
import pytest
from mpi4py import MPI
from splitting import assert_close, awkward_columns, batch_of, classified, reductions, snapshot, trainer_of

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.distributed import ranks
from gradkiln.nn import functional as F

COMM = MPI.COMM_WORLD
RANK = COMM.rank


def own(arrays, first_rows):
    return [array[first_rows:] if RANK else array[:first_rows] for array in map(np.asarray, arrays)]


def assert_identical(trainer):
    first, second = COMM.allgather(snapshot(trainer))
    assert first == second


def agree():
    ranks.BUCKET_BYTES = 100  # so that gradients share buckets, and span them
    one = trainer_of()
    # The second rank starts from other weights, and has two devices.
    both = trainer_of(seed=RANK, comm=COMM, device=["cpu", "cpu:1"][: 1 + RANK])
    for seed, first_rows in enumerate([4, 4, 7]):  # at last, the second rank has no rows
        batch = batch_of(7, seed)
        loss, correct, logits = one.step(*batch)
        assert_close(both.step(*own(batch, first_rows)), [loss, correct, *own([logits], first_rows)])
    for trainer, part in ((one, batch), (both, own(batch, 4))):
        futures = [trainer.submit(*part) for _ in range(2)]
        trainer.forward(*part)
        assert all(future.done() for future in futures)
        trainer.backward()
        trainer.update()
    assert_close(both.model.state_dict(), one.model.state_dict())
    assert_identical(both)

    before = snapshot(both)
    x, y = own(batch, 4)
    with pytest.raises(IndexError, match="label 5" if RANK else "on rank 1: .*label 5"):
        both.step(x, np.full_like(y, 5) if RANK else y)
    with pytest.raises(IndexError, match="label 5"):
        both.submit(x, np.full_like(y, 5) if RANK else y).result()
    with pytest.raises(gk.Error, match="no single size"):
        both.step(x, y[: len(y) - RANK])
    with pytest.raises(gk.Error, match="is in another call"):
        (both.evaluate if RANK else both.step)(x, y)
    with pytest.raises(gk.Error, match="cannot read"):
        both.load("absent")
    assert snapshot(both) == before

    both.save(f"saved-by-{RANK}")
    assert [path.name for path in Path().glob("saved*")] == ["saved-by-0"]
    both.step(x, y)
    both.load(f"saved-by-{RANK}")
    assert snapshot(both) == before

    with pytest.raises(gk.Error, match=r"rank 1 has 2\.weight .* where rank 0 has 3\.weight"):
        trainer_of(classified, *[nn.ReLU()] * (1 - RANK), comm=COMM)
    with pytest.raises(TypeError, match="comm must be an mpi4py communicator"):
        trainer_of(comm="world")
    normed = trainer_of(classified, nn.BatchNorm1d(8), nn.Dropout(0.5), comm=COMM)
    same = batch_of(4)
    first, second = COMM.allgather(normed.step(*same)[2].numpy())
    assert (first != second).any() and normed.model[1].num_batches_tracked.item() == 1
    assert_identical(normed)
    special_values()
    unequal_lengths()
    plain_batch_size()
    print("agreed")


def special_values():
    """NaN, infinities and zeros of either sign, on either rank, give one device's results and the same bits on both."""

    def loss_fn(model, x):
        return (model.weight * x[:, :1]).sum(), *reductions(x)

    x, model = awkward_columns(), nn.Linear(1, 1)
    one, both = (gk.Trainer(model, loss_fn, optim.SGD(model.parameters()), comm=comm) for comm in (None, COMM))
    ours = both.evaluate(*own([x], 2))
    assert_close(ours, one.evaluate(x))
    first, second = COMM.allgather([np.where(np.isnan(a), 1, a).tobytes() for a in map(np.asarray, ours)])
    assert first == second and np.isnan(ours[1].numpy()[:16]).all()

    def extremes(model, x):
        return model(x).amax() - model(x).amin()

    # A NaN on one rank reaches the clipped gradient on both, as it does on one device.
    one, both = trainer_of(extremes), trainer_of(extremes, comm=COMM)
    x = batch_of(4)[0]
    for x[3, 0] in (1.0, np.nan):
        assert_close([both.step(*own([x], 2))], [one.step(x)])
        assert_close(both.model.state_dict(), one.model.state_dict())


def unequal_lengths():
    """Each rank pads its sequences to a length of its own. A mean still takes every element once."""

    def loss_fn(model, x):
        y = model(x)
        return y.square().mean(), F.mse_loss(y, x[..., :3]), y.var(), y.flatten().mean()

    one, both = trainer_of(loss_fn), trainer_of(loss_fn, comm=COMM)
    for shapes in ([(2, 5), (3, 2)], [(4, 3), (1, 7)], [(3, 9), (0, 4)], [(1, 1), (5, 6)], [(0, 2), (1, 3)]):
        parts = [np.random.default_rng(rank).normal(size=(*shape, 6)) for rank, shape in enumerate(shapes)]
        assert_close(both.step(parts[RANK]), one.step(np.concatenate([part.reshape(-1, 6) for part in parts])))
    assert_close(both.model.state_dict(), one.model.state_dict())
    assert both.compilations <= 3


def plain_batch_size():
    """A batch that must stay whole can do so only if one rank has all of it."""

    def loss_fn(model, x):
        return model(x).view(int(x.shape[0]), 3).square().mean()

    one, both, x = trainer_of(loss_fn), trainer_of(loss_fn, comm=COMM), batch_of(2)[0]
    assert_close([both.step(*own([x], 0))], [one.step(x)])
    with pytest.raises(gk.Error, match="ties it to a constant size"):
        both.step(*own([x], 1))
    assert_close(both.model.state_dict(), one.model.state_dict())


def crash():
    trainer_of(comm=COMM)
    if RANK:
        raise OSError("the disk has gone")
    COMM.Barrier()


def crash_early():
    if RANK:
        raise OSError("the data is missing")
    trainer_of(comm=COMM)


def leave():
    trainer = trainer_of(comm=COMM)
    if not RANK:
        trainer.step(*batch_of(4))


globals()[sys.argv[1]]()
