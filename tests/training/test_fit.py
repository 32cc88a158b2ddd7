"""`Trainer.fit`, and runs that are broken off."""

import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from oracle import normal, same_bits, sample
from safetensors.numpy import load_file

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.data import Loader
from gradkiln.nn import functional as F

X = normal(40, 5)
Y = X[:, :3].argmax(1)
VALIDATION = [(X[:8] + 0.5, Y[:8]), (X[8:11], Y[8:11])]


def loss_fn(model, x, y):
    logits = model(x)
    return {"loss": F.cross_entropy(logits, y), "accuracy": (logits.argmax(1) == y).sum(), "logits": logits}


def make_trainer(seed=0, hidden=8, device=None):
    gk.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, hidden), nn.BatchNorm1d(hidden), nn.Dropout(0.2), nn.Linear(hidden, 3))
    optimizer = optim.AdamW(model.parameters(), 0.05)
    return gk.Trainer(model, loss_fn, optimizer, scheduler=optim.lr_scheduler.StepLR(optimizer, 2, 0.9), device=device)


def shuffled(**options):
    return Loader((X, Y), 16, shuffle=True, transform=lambda x, rng: x + rng.normal(0, 0.1), **options)


def fit(out, seed=0, batches=None, **options):
    options = {"epochs": 3, "validation": VALIDATION, "checkpoint_every": 0, "progress": False} | options
    return make_trainer(seed).fit(shuffled() if batches is None else batches, out=out, **options)


def outcome(folder):
    lines = [
        json.loads(line) | {"samples_per_second": 0} for line in (folder / "metrics.jsonl").read_text().splitlines()
    ]
    files = {path.name: path.read_bytes() for path in folder.iterdir()}
    return lines, sorted(files), files["model.safetensors"], files["best.safetensors"], files["curves.svg"]


def test_it_takes_the_steps_that_a_loop_would(capsys):
    batches = [(X[:30], Y[:30]), {"x": X[30:], "y": Y[30:]}]
    trainer = make_trainer()
    trainer.model.eval()
    history = trainer.fit(batches, 2, validation=VALIDATION)
    assert not trainer.model.training and "epoch 2/2: loss" in capsys.readouterr().out
    twin = make_trainer()
    for line in history:
        losses = [twin.step(X[span], Y[span])["loss"].item() for span in (slice(30), slice(30, None))]
        assert line["loss"] == pytest.approx(np.average(losses, weights=[30, 10]))
    same_bits(trainer.model.state_dict(), twin.model.state_dict())
    x, y = map(np.concatenate, zip(*VALIDATION, strict=True))
    assert history[-1]["val_accuracy"] == (twin.model.eval()(x).numpy().argmax(1) == y).mean()
    assert list(history[0]) == ["epoch", "loss", "accuracy", "val_loss", "val_accuracy", "samples_per_second"]


@pytest.mark.parametrize("out", [None, "run"])
def test_the_best_weights_are_kept(out, tmp_path):
    trainer, seen = make_trainer(), []

    def on_epoch(line):
        seen.append(trainer.model.state_dict())
        return np.int64(line["epoch"]) == 4

    wrong = [(X, (Y + 1) % 3)]
    history = trainer.fit(
        shuffled(), 9, validation=wrong, out=out and tmp_path / out, load_best=True, on_epoch=on_epoch
    )
    best = np.argmin([line["val_loss"] for line in history])
    assert len(history) == 4 and best < 3
    same_bits(trainer.model.state_dict(), seen[best])


class Killed(BaseException):
    pass


@pytest.mark.parametrize("error", sample([Killed, OSError(errno.ENOSPC, "No space left on device")], 2))
def test_a_run_that_fails_at_any_write_resumes_to_the_same_end(error, tmp_path, monkeypatch):
    fit(tmp_path / "whole", epochs=2)
    expected, replace = outcome(tmp_path / "whole"), Path.replace
    for failing in itertools.count():
        writes, out = itertools.count(), tmp_path / str(failing)

        def fail_once(source, target, writes=writes, failing=failing):
            if next(writes) == failing:
                raise error
            return replace(source, target)

        monkeypatch.setattr(Path, "replace", fail_once)
        try:
            fit(out, epochs=2)
            break
        except (Killed, gk.Error) as caught:
            assert error is Killed or "No space left on device.\nOnce that is fixed" in caught.args[0]
        # The seed of a new process decides nothing, once there is a checkpoint.
        fit(out, seed=failing, epochs=2, resume=True)
        assert outcome(out) == expected
    assert failing >= 15


@pytest.mark.parametrize("place", range(5))
def test_ctrl_c_waits_for_the_step_and_loses_nothing(place, tmp_path):
    calls = itertools.count()

    class Batches(list):
        def __iter__(self):
            for batch in super().__iter__():
                if next(calls) == place + 5:
                    signal.raise_signal(signal.SIGINT)
                yield batch

    options = {"batches": Batches(shuffled(seed=0)), "validation": Batches(VALIDATION), "checkpoint_every": 1000}
    with pytest.raises(KeyboardInterrupt):
        fit(tmp_path / "broken", **options)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert load_file(tmp_path / "broken/checkpoint.safetensors")[".optimizer/0/step"] == 3 + min(place + 1, 3)
    fit(tmp_path / "broken", resume=True, **options)
    fit(tmp_path / "whole", **options)
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")


def test_nan_stops_the_run_and_leaves_the_last_good_checkpoint(tmp_path):
    with pytest.raises(FloatingPointError, match=r"loss became nan in batch 2 of epoch 1.*checkpoint.safetensors is"):
        fit(tmp_path, batches=[(X, Y), (X * np.nan, Y)], checkpoint_every=60)
    trainer = make_trainer()
    trainer.load(tmp_path / "checkpoint.safetensors")
    assert all(np.isfinite(array).all() for array in trainer.model.state_dict().values())


def test_a_run_is_not_overwritten_or_resumed_by_another(tmp_path):
    fit(tmp_path, epochs=2)
    before = outcome(tmp_path)
    for attempt, message in [
        (lambda: fit(tmp_path), "already holds a run"),
        (lambda: fit(tmp_path, resume=True, epochs=1), "past the end of epoch 1"),
        (lambda: fit(tmp_path, resume=True, batches=Loader((X, Y), 8)), "its batch size is 16, and this one's is 8"),
        (lambda: fit(tmp_path, resume=True, maximize="val_accuracy"), "best val_loss, and this one val_accuracy"),
        (lambda: fit(tmp_path, resume=True, validation=None), "best val_loss, and this one loss"),
        (lambda: make_trainer().load(tmp_path), "is a folder"),
        (lambda: make_trainer().save(tmp_path / "b", extra={"step": 3}), "extra holds modules"),
        (lambda: make_trainer(hidden=9).fit([X], 3, validation=[X], out=tmp_path, resume=True), "does not fit this"),
        (lambda: fit(tmp_path / "a", on_epoch=lambda _: fit(tmp_path / "a", resume=True)), "another run is writing"),
    ]:
        with pytest.raises(gk.Error, match=message):
            attempt()
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
        assert outcome(tmp_path) == before
    assert len(fit(tmp_path, resume=True, epochs=4)) == 4
    os.remove(tmp_path / "checkpoint.safetensors")
    with pytest.raises(gk.Error, match=r"no checkpoint\.safetensors to resume from"):
        fit(tmp_path, resume=True)
    assert len(fit(tmp_path, overwrite=True, epochs=1)) == len(outcome(tmp_path)[0]) == 1


def test_the_curves_show_each_metric_and_its_name_stays_text(tmp_path):
    model, name = nn.Linear(5, 1), "<b>&\x00"
    trainer = gk.Trainer(
        model, lambda m, x: {"l": m(x).square().mean(), name: m(x).mean()}, optim.SGD(model.parameters())
    )
    trainer.fit([X], 3, validation=[X], out=tmp_path, maximize=name)
    drawing = ElementTree.parse(tmp_path / "curves.svg")
    assert [len(line.get("points").split()) for line in drawing.findall(".//{*}polyline")] == [3] * 4
    assert {"loss", "<b>&\\x00"} < {text.text for text in drawing.findall(".//{*}text")}


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (iter([(X, Y)]), {"epochs": 2}, "used up after one epoch"),
        ((X, Y), {}, "this gives samples"),
        ([], {}, "no batches in epoch 1"),
        ([(X, Y)], {"epochs": 0}, "epochs must be"),
        ([(X, Y)], {"resume": True}, "need out"),
        ([(X, Y)], {"maximize": "f1"}, "no metric 'f1'"),
        ([(X, Y)], {"on_epoch": 3}, "on_epoch must be"),
    ],
)
def test_mistakes(batches, options, message):
    with pytest.raises(gk.Error, match=message):
        make_trainer().fit(batches, **options)


@pytest.mark.parametrize("name", ["loss", "epoch", "val_loss"])
def test_a_metric_cannot_mix_with_those_of_fit(name):
    model = nn.Linear(5, 1)
    trainer = gk.Trainer(model, lambda m, x: {"total": m(x).sum(), name: m(x).mean()}, optim.SGD(model.parameters()))
    with pytest.raises(gk.Error, match=f"returns '{name}' after its loss"):
        trainer.fit([X])


def test_samples_are_counted_along_the_split_axis():
    model, batches = nn.Linear(5, 1), [np.ones((7, rows, 5)) for rows in (3, 1)]

    def by_time(model, x):
        return {"loss": model(x).mean(), "positive": (x[0, :, 0] > 0).sum(), "rows": x[0, :, 0].sum()}

    (line,) = gk.Trainer(model, by_time, optim.SGD(model.parameters()), split=1).fit(batches, progress=False)
    assert (line["positive"], line["rows"]) == (1, 2.5)


class Root(nn.Module):
    def forward(self, x):
        return x.sqrt()


class Growing(nn.Module):
    def forward(self, x):
        return gk.scan(lambda state, _: ((state * 1e20) - state, state), x, gk.zeros(4))[0]


@pytest.mark.parametrize(
    ("layer", "x", "message"),
    [
        (Root(), X, 'NaN first appeared in layer "1", in the operator sqrt'),
        (Root(), X * 0, 'from infinity in the backward pass of layer "1"'),
        (Growing(), X, 'NaN first appeared in layer "1".* It came from infinity in layer "1", in the operator mul'),
        (nn.ReLU(), X * np.nan, r'an argument of shape \(40, 5\), which layer "0" reads'),
    ],
)
@pytest.mark.parametrize("device", ["cpu", ["cpu", "cpu:1"]], ids=["one", "two"])
def test_the_debug_mode_names_the_first_layer_and_changes_nothing(layer, x, message, device, monkeypatch):
    monkeypatch.setenv("GRADKILN_DEBUG", "nan")
    model = nn.Sequential(nn.Linear(5, 4, bias=False), layer, nn.Linear(4, 3))
    trainer, before = gk.Trainer(model, loss_fn, optim.SGD(model.parameters()), device=device), model.state_dict()
    with pytest.raises(FloatingPointError, match=message.replace("40", "(40|20)")):
        trainer.step(x, Y)
    same_bits(model.state_dict(), before)
