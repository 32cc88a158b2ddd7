"""A function whose shards would give other results than the whole batch is refused, and no other."""

import numpy as np
import pytest
from splitting import assert_close

import gradkiln as gk
from gradkiln import nn
from gradkiln.distributed.mixing import _reshaped
from gradkiln.nn import functional as F

pytestmark = pytest.mark.filterwarnings("error:the batch cannot be split")

TWO = ["cpu", "cpu:1"]
X, Y = np.random.default_rng(0).normal(size=(6, 3, 4)).astype(np.float32), np.array([2, 0, 1, 1, 0, 2])


def written(x, y):
    flat = x[..., 0].clone()
    flat[gk.arange(len(x)), y] = 0
    return flat


def attention(batch_first):
    layer = nn.MultiheadAttention(4, 2, batch_first=batch_first)
    return lambda x, y: layer(x, x, x, need_weights=False)[0]


TIME_FIRST, BATCH_FIRST, ATTENTION = nn.GRU(4, 2), nn.GRU(4, 2, batch_first=True), attention(batch_first=True)
MIXING = {
    "mixup by roll": lambda x, y: (x + x.roll(1, 0)).square().mean(),
    "mixup by a permutation": lambda x, y: (x + x[gk.rand(len(x)).argsort()]).square().mean(),
    "flip": lambda x, y: x.flip(0),
    "sort": lambda x, y: x.sort(0)[0],
    "the worst samples": lambda x, y: x.sum((1, 2)).topk(2)[0].mean(),
    "the first sample": lambda x, y: x - x[0],
    "every other sample": lambda x, y: x[::2].mean(),
    "neighbours": lambda x, y: (x[1:] - x[:-1]).abs().mean(),
    "an index of samples": lambda x, y: x[y],
    "a doubled batch": lambda x, y: gk.cat([x, -x]),
    "flattened with the batch inside": lambda x, y: x.transpose(0, 1).flatten(),
    "a covariance": lambda x, y: x[:, 0] @ (x[:, 0].t() @ x[:, 0]),
    "class totals": lambda x, y: gk.zeros(3, 3, 4).index_add(0, y, x)[y],
    "the batch as time": lambda x, y: TIME_FIRST(x)[0],
    "the batch as positions": attention(batch_first=False),
    "the samples' numbers": lambda x, y: x * gk.arange(len(x))[:, None, None],
    "their numbers from NumPy": lambda x, y: x[:, 0, 0] * np.arange(len(x)),
    "weights that rise along the batch": lambda x, y: (x[:, 0, 0] * gk.linspace(0, 1, len(x))).mean(),
    "the batch's size in integers": lambda x, y: y + len(x),
    "the first half": lambda x, y: (x[:, 0, 0] * (gk.arange(len(x)) < 3)).sum(),
    "their numbers as labels": lambda x, y: F.cross_entropy(x.flatten(1), gk.arange(len(x))),
    "a table's first rows": lambda x, y: x[:, 0] + gk.tensor(X.reshape(-1, 4))[gk.arange(len(x))],
    "after attention": lambda x, y: ATTENTION(x, y).roll(1, 0),
    "after a recurrent layer": lambda x, y: BATCH_FIRST(x)[1].flip(1),
}
APART = {
    "own labels": lambda x, y: x[gk.arange(len(x)), y] * y[:, None],
    "own labels through NumPy": lambda x, y: x[np.arange(len(x)), y],
    "own labels in a loss": lambda x, y: -x[..., 0].log_softmax(1)[range(len(x)), y].mean(),
    "as many positions as samples": lambda x, y: x.view(-1, 6, 2) * gk.arange(6)[:, None],
    "ones from NumPy": lambda x, y: x[:, 0, 0] * np.ones(len(x), np.float32),
    "writing at own labels": written,
    "two views in one batch": lambda x, y: F.mse_loss(*gk.cat([x, -x]).tanh().chunk(2)),
    "own labels in a flat array": lambda x, y: x[..., 0].flatten()[np.arange(len(x)) * 3 + y],
    "a plain number": lambda x, y: x.sum() / int(x.shape[0]) + x.sum() / len(range(len(x))),
    "there and back": lambda x, y: x.flip(0).exp().flip(0) + x.transpose(0, 1).reshape(-1, 4).mean(),
    "a class token": lambda x, y: gk.cat([gk.ones(len(x), 1, 4), x], 1).roll(1, 1).softmax(1).view(-1, 2),
    "attention": ATTENTION,
    "a convolution": lambda x, y: F.conv1d(x, X[..., :2]),
    "an unused roll": lambda x, y: (x.roll(1, 0) + x, x)[1],
}

WHOLE = {
    "row by row": lambda x, y: gk.stack([row.sum(0) for row in x]),
    "by the rows' numbers": lambda x, y: gk.stack([x[n].sum(0) for n in range(len(x))]).mean(0),
    "a shape from a plain number": lambda x, y: x.view(int(x.shape[0]), -1).sum(1),
    "a shape from a constant": lambda x, y: x.view(6, -1) * 2,
    "a slice as long as the batch": lambda x, y: x[:, 0] + gk.tensor(X.reshape(-1, 4))[: len(x)],
    "a constant that differs between samples": lambda x, y: x[:, 0, 0] * np.arange(len(x)) ** 2,
    "an extra row": lambda x, y: gk.cat([x, gk.ones(1, 3, 4)]).mean(),
}


@pytest.mark.parametrize("name", MIXING)
def test_samples_that_meet_are_refused(name):
    with pytest.raises(gk.Error, match="the batch cannot be split"):
        gk.compile(MIXING[name], device=TWO)(X, Y)


@pytest.mark.parametrize("name", APART)
def test_samples_that_stay_apart_give_one_devices_result(name):
    assert_close([gk.compile(APART[name], device=TWO)(X, Y)], [APART[name](gk.tensor(X), gk.tensor(Y))])


@pytest.mark.parametrize("name", WHOLE)
def test_a_function_that_loses_the_batch_axis_runs_on_one_device(name):
    with pytest.warns(RuntimeWarning, match="runs on the first device alone"):
        assert_close([gk.compile(WHOLE[name], device=TWO)(X, Y)], [WHOLE[name](gk.tensor(X), gk.tensor(Y))])


def test_owners_go_through_reshapes_as_numpys_elements_do():
    rng = np.random.default_rng(0)
    for _ in range(300):
        factors = rng.choice([1, 2, 2, 3, 5], 5)
        old, new = ([int(part.prod()) for part in np.split(rng.permutation(factors), [a, a + 1])] for a in (1, 2))
        owners = rng.integers(9, size=[rng.choice([1, size]) for size in old])
        assert (_reshaped(owners, tuple(old), tuple(new)) == np.broadcast_to(owners, old).reshape(new)).all()
