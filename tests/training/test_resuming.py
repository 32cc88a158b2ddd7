"""Everything that decides the rest of a run is in its checkpoint, or resuming is refused.

Each case is a program: a function that sets everything up afresh, as a new process would.
"""

import copy
import json
import random
import shutil
import subprocess
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch
from oracle import normal, same_bits, sample
from paths import FORMATS

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.data import Loader
from gradkiln.nn import functional as F
from gradkiln.optim import lr_scheduler
from gradkiln.training import checkpoint
from gradkiln.training.run_folder import RunFolder
from tests.distributed.test_ranks import mpiexec

X = normal(24, 5)
Y = X[:, :3].argmax(1)
SAMPLES = FORMATS
PROGRAMS = {}
strength = 0.0


def program(change):
    PROGRAMS[change.__name__] = change
    return change


def plain_loss(model, x, y):
    return F.cross_entropy(model(x), y)


def set_up(change=None, seed=0):
    gk.manual_seed(seed), np.random.seed(seed), random.seed(seed), torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 4), nn.Dropout(0.2), nn.Linear(4, 3))
    run = SimpleNamespace(model=model, optimizer=optim.SGD(model.parameters(), 0.1), loss_fn=plain_loss, scheduler=None)
    run.batches, run.validation, run.on_epoch = Loader((X, Y), 8, shuffle=True), [(X[:8], (Y[:8] + 1) % 3)], None
    run.outcome = lambda: None
    if change:
        change(run)
    run.trainer = gk.Trainer(model, run.loss_fn, run.optimizer, scheduler=run.scheduler)
    return run


def fit(run, out, epochs=4, every=0):
    options = {"validation": run.validation, "on_epoch": run.on_epoch, "checkpoint_every": every, "progress": False}
    history = run.trainer.fit(run.batches, epochs, out=out, resume=bool(out), **options)
    weights = {name: x.tolist() for name, x in checkpoint.exact_state(run.model).items()}
    rates = [group["lr"] for group in run.optimizer.param_groups]
    return [line | {"samples_per_second": 0} for line in history], weights, rates, run.outcome()


@program
def plateau(run):
    scheduler = lr_scheduler.ReduceLROnPlateau(run.optimizer, patience=2, threshold=0.5)
    run.on_epoch = lambda line: scheduler.step(line["val_loss"])


class Wandering:
    def __init__(self, optimizer):
        self.optimizer, self.factor = optimizer, np.ones(1)

    def __call__(self, step):
        self.factor *= 0.99
        return self.factor.item()


@program
def several_schedulers(run):
    calls = 0

    def counting(step):
        nonlocal calls
        calls += 1
        return 1 - 1 / (calls + 9)

    parts = [lr_scheduler.MultiplicativeLR(run.optimizer, f) for f in (Wandering(run.optimizer), counting)]
    run.scheduler = lr_scheduler.ChainedScheduler(parts)
    by_hand = [lr_scheduler.StepLR(run.optimizer, 3), lr_scheduler.MultiStepLR(run.optimizer, [2, 4], 0.5)]
    run.on_epoch = lambda line: [scheduler.step() for scheduler in by_hand]


@program
def options_modes_and_attributes(run):
    def on_epoch(line):
        if line["epoch"] == 1:
            run.optimizer.param_groups[0]["momentum"], run.model[1].p = 0.5, 0.6
            run.model[0].requires_grad_(False)
        if line["epoch"] == 2:
            run.model[1].eval()

    run.on_epoch = on_epoch


@program
def thawed_layers(run):
    run.optimizer = optim.SGD(run.model[2].parameters(), 0.1)

    def on_epoch(line):
        if line["epoch"] == 1:
            run.optimizer.add_param_group({"params": run.model[0].parameters(), "lr": 0.3})

    run.on_epoch = on_epoch


@program
def tensors_outside_the_state_dict(run):
    run.model.register_buffer("seen", gk.rand(()), persistent=False)
    count, average, temperature = gk.zeros(()), copy.deepcopy(run.model[2]), nn.Parameter(gk.rand(()) + 1)
    run.optimizer.add_param_group({"params": [temperature]})

    def loss_fn(model, x, y):
        if model.training:
            model.seen.add_(1), count.add_(1)
            average.weight.detach().mul_(0.5).add_(model[2].weight.detach())
        return F.cross_entropy(model(x) * temperature * model.seen / (count + 1), y)

    run.loss_fn, run.outcome = loss_fn, lambda: (average.weight.tolist(), average.bias.tolist(), temperature.item())


@program
def annealed_loss(run):
    global strength
    strength, settings, weights = 0.0, {"smoothing": 0.0}, np.ones(3, np.float32)

    def on_epoch(line):
        global strength
        if line["epoch"] == 1:
            strength, settings["smoothing"], weights[0] = 0.1, 0.2, 3

    def loss_fn(model, x, y):
        logits = model(x) * weights
        return F.cross_entropy(logits, y, label_smoothing=settings["smoothing"]) + strength * logits.square().mean()

    run.on_epoch, run.loss_fn = on_epoch, loss_fn


@program
def early_stopping_in_a_closure(run):
    best, losses, best_weights = None, [], None

    def on_epoch(line):
        nonlocal best, best_weights
        losses.append(line["val_loss"])
        if best is None:
            best, best_weights = np.float32(line["val_loss"]), run.model.state_dict()
        return len(losses) == 3

    run.on_epoch, run.outcome = on_epoch, lambda: (best, losses, best_weights["0.bias"].tolist())


@dataclass
class Patience:
    left: int = 3

    def __call__(self, line):
        self.left -= 1
        self.__dict__.setdefault("first", line["loss"])
        return self.left == 0


@program
def early_stopping_in_an_object(run):
    run.on_epoch = patience = Patience()
    run.outcome = lambda: patience.first


class Countdown:
    """Its state is in an iterator, which only its own methods can save."""

    def __init__(self):
        self.load_state_dict({"left": 3})

    def __call__(self, line):
        return next(self.left) == 1

    def state_dict(self):
        return {"left": self.left.__length_hint__()}

    def load_state_dict(self, state):
        self.left = iter(range(state["left"], 0, -1))


@program
def a_callback_with_a_state_dict(run):
    run.on_epoch = Countdown()


class Noisy:
    def __init__(self):
        self.rng, self.epochs = np.random.default_rng(random.randrange(99)), 0

    def __iter__(self):
        self.epochs += 1
        for rows in np.random.permutation(24).reshape(3, 8):
            noise = self.rng.normal() + random.random() + gk.rand(()).item()
            yield X[rows] + noise / self.epochs, Y[rows]


@program
def iterables_that_draw(run):
    run.batches, run.validation = Noisy(), Noisy()


@program
def a_shuffling_pytorch_loader(run):
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))
    run.batches = torch.utils.data.DataLoader(dataset, 8, shuffle=True)


@program
def a_transform_that_draws(run):
    run.batches = Loader((X, Y), 8, shuffle=True, transform=lambda x: x + np.random.rand(), workers=0)


@program
def a_list_that_is_shuffled(run):
    x = X.copy()
    batches = run.batches = [(x[n : n + 8], Y[n : n + 8]) for n in (0, 8, 16)]
    run.on_epoch, run.outcome = lambda line: batches.append(batches.pop(random.randrange(2))), x.tolist


@program
def half_precision(run):
    run.model.bfloat16()


@program
def double_precision(run):
    run.model.double()


@pytest.mark.parametrize("name", sample(PROGRAMS, 2))
def test_a_run_ends_the_same_from_any_checkpoint(name, tmp_path, monkeypatch):
    write, copies = RunFolder.write_checkpoint, []

    def keep_a_copy(folder, *state):
        write(folder, *state)
        copies.append(shutil.copytree(folder.path, tmp_path / str(len(copies))))

    monkeypatch.setattr(RunFolder, "write_checkpoint", keep_a_copy)
    expected = fit(set_up(PROGRAMS[name]), tmp_path / "whole")
    monkeypatch.undo()
    # These are inside the first epoch, at the end of the second, and inside the third.
    for folder in (copies[1], copies[7], copies[8]):
        assert fit(set_up(PROGRAMS[name], seed=1), folder, every=60) == expected


@pytest.mark.parametrize("name", ["plateau", "options_modes_and_attributes", "iterables_that_draw"])
def test_a_run_can_be_lengthened_again_and_again(name, tmp_path):
    expected = fit(set_up(PROGRAMS[name]), None, 5)
    run = set_up(PROGRAMS[name])
    fit(run, tmp_path, 1), fit(run, tmp_path, 3)
    assert fit(set_up(PROGRAMS[name], seed=1), tmp_path, 5) == expected


def test_the_objects_of_a_broken_run_go_back_to_the_checkpoint(tmp_path, monkeypatch):
    expected, run = fit(set_up(early_stopping_in_an_object), None), set_up(early_stopping_in_an_object)
    write = RunFolder.write_checkpoint
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(RunFolder, "write_checkpoint", lambda *a: write(*a) if run.on_epoch.left == 3 else 1 / 0)
        fit(run, tmp_path)
    assert fit(run, tmp_path) == expected


def test_logs_and_unchanged_variables_of_a_callback_are_left_alone(tmp_path):
    def epochs_seen(last):
        run, seen = set_up(), []
        run.on_epoch = lambda line: seen.append(line["epoch"]) or 1 / (last - line["epoch"])
        with pytest.raises(ZeroDivisionError):
            fit(run, tmp_path)
        return seen

    assert (epochs_seen(2), epochs_seen(4)) == ([1, 2], [2, 3, 4])


def setting(**values):
    return lambda run: vars(run).update(values)


def changed(x):
    x = x.copy()
    x[13, 2] += 1
    return x


class Computed:
    def __init__(self, shift):
        self.shift = shift

    def __len__(self):
        return 24

    def __getitem__(self, row):
        return X[row] + self.shift, Y[row]


class Unrepeatable:
    def __iter__(self):
        yield X[:8] + np.random.default_rng().normal(), Y[:8]


def swapped_layer(run):
    run.on_epoch = lambda line: run.model.add_module("1", nn.Tanh())


def scaled_loss(scale):
    return setting(loss_fn=lambda model, x, y: plain_loss(model, x, y) * scale)


def shifted(shift):
    return setting(batches=Loader((X, Y), 8, transform=lambda x: x + shift + np.random.rand(), workers=0))


def pytorch_loader(size):
    return setting(batches=torch.utils.data.DataLoader(Computed(0), size))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        (None, setting(batches=Loader((changed(X), Y), 8, shuffle=True)), "other data"),
        (None, setting(batches=Loader((X, Y), 8)), "shuffle=True.* is now .*shuffle=False"),
        (None, setting(batches=Loader((X, Y), 8, shuffle=True, seed=5)), "seed is 0, not 5"),
        (None, setting(batches=[(X, Y)]), "other data"),
        (None, setting(validation=[(X[:8], Y[:8])]), "other data. validation"),
        (setting(batches=[(X, Y)]), setting(batches=[(changed(X), Y)]), "other data"),
        (setting(batches=Loader(Computed(0), 8)), setting(batches=Loader(Computed(1), 8)), "other data"),
        (shifted(0), shifted(1), "the data set or the transform has changed"),
        (pytorch_loader(8), pytorch_loader(9), "batches of epoch 1 are not those"),
        (setting(batches=Unrepeatable()), setting(batches=Unrepeatable()), "batches of epoch 1 are not those"),
        (None, lambda run: setattr(run.model[1], "p", 0.5), "model.1.p is 0.2, and this one's is 0.5"),
        (None, lambda run: run.model[0].requires_grad_(False), "requires_grad is True"),
        (double_precision, None, "dtype is 'float64'"),
        (scaled_loss(1), scaled_loss(2), "loss_fn.scale is 1"),
        (swapped_layer, swapped_layer, "changed model.1 to a Tanh"),
        (plateau, None, "ReduceLROnPlateau there, and none here"),
        (None, plateau, "none there, and ReduceLROnPlateau here"),
        (None, lambda run: setattr(run, "optimizer", optim.Adam(run.model.parameters())), "optimizer is SGD"),
        (None, lambda run: run.optimizer.param_groups[0]["params"].reverse(), "parameter 0"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(first, second, message, tmp_path):
    fit(set_up(first), tmp_path, 1)
    run, stored = set_up(second, seed=1), (tmp_path / "checkpoint.safetensors").read_bytes()
    weights, drawn = run.model.state_dict(), (random.getstate(), torch.get_rng_state().tolist())
    with pytest.raises(gk.Error, match=message):
        fit(run, tmp_path)
    same_bits(run.model.state_dict(), weights)
    assert drawn == (random.getstate(), torch.get_rng_state().tolist())
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == stored


def test_a_transform_that_never_repeats_is_not_refused(tmp_path):
    noisy = setting(batches=Loader((X, Y), 8, transform=lambda x: x + np.random.default_rng().normal()))
    fit(set_up(noisy), tmp_path, 1)
    assert len(fit(set_up(noisy), tmp_path, 2)[0]) == 2


def test_a_program_may_thaw_layers_between_two_calls_of_fit(tmp_path):
    run = set_up(lambda run: run.model[0].requires_grad_(False))
    frozen = fit(run, tmp_path, 1)[1]["0.bias"]
    run.model.requires_grad_()
    assert fit(run, tmp_path, 2)[1]["0.bias"] != frozen


@pytest.mark.parametrize(
    "name", ["plateau", "several_schedulers", "options_modes_and_attributes", "thawed_layers", "annealed_loss"]
)
def test_a_loaded_trainer_goes_on_as_the_saved_one(name, tmp_path):
    def train(run, epochs):
        for epoch in epochs:
            run.trainer.step(X[:8] + np.random.rand(), Y[:8])
            run.on_epoch({"epoch": epoch, "val_loss": 1.0})
        return run.model[0].weight.tolist(), run.optimizer.param_groups[0]["lr"]

    first = set_up(PROGRAMS[name])
    train(first, [1, 2])
    first.trainer.save(tmp_path / "saved")
    expected = train(first, [3, 4, 5])
    second = set_up(PROGRAMS[name], seed=1)
    second.trainer.load(tmp_path / "saved")
    assert train(second, [3, 4, 5]) == expected


def test_waiting_gradients_and_outside_tensors_are_saved(tmp_path):
    first, second = (set_up(tensors_outside_the_state_dict, seed) for seed in (0, 1))
    first.trainer.forward(X[:8], Y[:8]), first.trainer.backward()
    first.trainer.save(tmp_path / "saved")
    first.trainer.step(X[:8], Y[:8])
    second.trainer.load(tmp_path / "saved")
    second.trainer.step(X[:8], Y[:8])
    same_bits(second.model.state_dict(), first.model.state_dict())
    assert second.outcome()[::2] == first.outcome()[::2]


def test_loading_leaves_what_the_program_has_set_up(tmp_path):
    first, second = set_up(lambda run: run.model[0].requires_grad_(False)), set_up()
    first.model.eval()
    first.trainer.save(tmp_path / "saved")
    second.trainer.load(tmp_path / "saved")
    assert second.model[1].training and second.model[0].weight.requires_grad


@pytest.mark.parametrize(("version", "change"), [(1, None), (2, plateau)])
def test_stored_runs_resume(version, change, tmp_path):
    """Each was broken off inside its second epoch. `expected.json` has the losses and rates of the unbroken run."""

    def fixed(run):
        run.scheduler = lr_scheduler.OneCycleLR(run.optimizer, 0.5, 12) if change is None else change(run)
        run.batches, run.validation = Loader(stored["data"], 8, shuffle=True), [stored["data"]]

    folder = shutil.copytree(SAMPLES / f"fit-{version}", tmp_path / "run")
    stored = json.loads((folder / "expected.json").read_text())
    stored["data"] = np.array(stored["x"], np.float32), np.array(stored["y"])
    history, _, rates, _ = fit(set_up(fixed, seed=1), folder)
    assert [line["loss"] for line in history] + rates == pytest.approx(stored["losses"] + stored["rates"], 1e-5)


ON_RANKS = """
import numpy as np, gradkiln as gk
from mpi4py import MPI
from gradkiln import nn, optim
comm = MPI.COMM_WORLD

class Shard:
    def __iter__(self):
        for _ in range(2):
            yield np.random.rand(3, 2)

def fit(seed, epochs, out):
    gk.manual_seed(seed), np.random.seed(seed + comm.rank)
    model = nn.Linear(2, 1)
    optimizer = optim.SGD(model.parameters(), 0.1)
    plateau = optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.99)
    trainer = gk.Trainer(model, lambda m, x: m(x).square().mean(), optimizer, comm=comm)
    trainer.fit(Shard(), epochs, out=out, resume=True, on_epoch=lambda line: plateau.step(line["loss"]), progress=False)
    return model.weight.tolist()

fit(0, 2, "broken")
assert fit(7, 4, "broken") == fit(0, 4, "whole")
"""


def test_each_rank_gets_its_own_variables_back(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    job = mpiexec("-c", ON_RANKS)
    assert job.returncode == 0, job.stderr


def test_weights_of_any_float_type_load_in_a_new_process(tmp_path):
    names = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2", "float64"]
    for name in names:
        weight = torch.tensor([[1.5, -2, 0.25]]).to(getattr(torch, name))
        safetensors.torch.save_file({"weight": weight}, tmp_path / name)
    script = f"""
from gradkiln import nn
from gradkiln.training.checkpoint import load_weights
for name in {names}:
    model = nn.Linear(3, 1, bias=False)
    load_weights(name, model)
    print(model.weight.tolist())
"""
    run = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert run.stdout == "[[1.5, -2.0, 0.25]]\n" * len(names), run.stderr


def test_weights_whose_names_do_not_fit_get_the_likely_cause(tmp_path):
    model = set_up().model
    checkpoint.write_arrays(tmp_path / "w", {f"module.{k}": np.array(v) for k, v in model.state_dict().items()}, {})
    with pytest.raises(gk.Error, match=r"(?s)w does not fit this model.*4 of its 4 are missing.*DataParallel"):
        checkpoint.load_weights(tmp_path / "w", model)
