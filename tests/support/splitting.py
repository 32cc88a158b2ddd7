"""What the tests of several devices and of several ranks share. It imports no PyTorch, so that ranks start quickly."""

import numpy as np

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F

CLASS_WEIGHTS = np.array([0.5, 1.0, 3.0], np.float32)


def classified(model, x, y):
    logits = model(x)
    decay = 0.01 * model[0].weight.square().sum()
    return F.cross_entropy(logits, y, CLASS_WEIGHTS) + decay, (logits.argmax(1) == y).sum(), logits


def trainer_of(loss_fn=classified, *layers, seed=0, **options):
    gk.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 8), *layers, nn.Tanh(), nn.Linear(8, 3))
    optimizer = optim.SGD(model.parameters(), lr=0.3, momentum=0.9, clip_global_norm=0.4)
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    return gk.Trainer(model, loss_fn, optimizer, scheduler=scheduler, **options)


def batch_of(rows, seed=0):
    """With ignored labels: from seed 1 on, all of those in the second half."""
    generator = np.random.default_rng(seed)
    x, y = generator.normal(size=(rows, 6)), generator.integers(3, size=rows)
    y[slice(rows - rows // 2, None) if seed else slice(1, 2)] = -100
    return x, y


def assert_close(ours, theirs):
    if isinstance(ours, dict):
        ours, theirs = list(ours.values()), [theirs[name] for name in ours]
    for a, b in zip(ours, theirs, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.asarray(a), np.asarray(b), rtol=2e-5, atol=2e-6)


def awkward_columns():
    """Four rows, with each ordered pair of special values in the first and last of them."""
    special = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, -3.0, 2.0]
    return np.float32([[a, a, b, b] for a in special for b in special]).T


def reductions(x):
    """Of a gradkiln or a PyTorch tensor."""
    whole, flags = (x.nan_to_num(7, 100, -100) * 2**40).long(), x > 0
    floats = [x.amax(0), x.amin(0), x.double().amax(0), x.half().amin(0), x.max(), x.min(), x.logsumexp(0), x.sum(0)]
    return [*floats, x.norm(np.inf, 0), whole.amax(0), whole.amin(0), flags.any(0), flags.all(0), flags.sum(0)]


def snapshot(trainer):
    """All that a failed step must leave alone, the random state included."""
    from gradkiln.tensors.generator import generator

    slots = [slot for slots in trainer.optimizer.state_dict()["state"].values() for _, slot in sorted(slots.items())]
    arrays = [*trainer.model.state_dict().values(), *(slot for slot in slots if slot.any())]
    return [array.tobytes() for array in arrays], trainer.scheduler.get_last_lr(), generator.calls
