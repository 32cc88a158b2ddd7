"""`fit`, `save` and `load` for PyTorch's models."""

import copy
import json
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import pytest
import safetensors.torch
import torch
from oracle import agree, sample
from paths import FORMATS, SUPPORT
from torch import nn, optim
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from torch_architectures import hub
from torch_roads import eager_step, same_state, sgd
from torch_runs import RUNS, Jittered, Network, loss_fn, made, samples

import gradkiln as gk
from gradkiln.training import checkpoint

pytestmark = pytest.mark.filterwarnings("error:(gradkiln has no|Detected call of|The given NumPy)")


def interrupted(run, folder, *, after, method="step"):
    """Runs until Ctrl-C arrives in that call of the trainer's method."""
    calls, original = iter(range(1, 1000)), getattr(run.trainer, method)

    def counted(*batch, **keywords):
        if next(calls) == after:
            signal.raise_signal(signal.SIGINT)
        return original(*batch, **keywords)

    setattr(run.trainer, method, counted)
    with pytest.raises(KeyboardInterrupt):
        run.fit(folder)


def test_every_kind_of_run_resumes_inside_an_epoch_in_a_new_process(tmp_path):
    expected = {name: made(name).fit() for name in sample(RUNS, 4)}
    for name in expected:
        interrupted(made(name), tmp_path / name, after=5)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    job = subprocess.run(
        [sys.executable, SUPPORT / "torch_runs.py", tmp_path], capture_output=True, text=True, env=environment
    )
    assert job.returncode == 0, job.stderr
    for name, result in json.loads(job.stdout).items():
        assert result == expected.pop(name), name
    assert not expected


@pytest.mark.parametrize(("method", "after"), sample([("evaluate", 2), ("step", 3), ("on_epoch", 1)], 2))
def test_a_run_resumes_from_the_end_of_an_epoch(tmp_path, method, after):
    name = "AdamW on a DataLoader"
    expected, run = made(name).fit(), made(name)
    if method == "on_epoch":
        run.on_epoch = lambda metrics: sys.exit() if metrics["epoch"] == 2 else None
        with pytest.raises(SystemExit):
            run.fit(tmp_path)
    else:
        interrupted(run, tmp_path, after=after, method=method)
    assert made(name, seed=1).fit(tmp_path) == expected


@pytest.mark.parametrize("is_random", sample([False, True], 2))
def test_persistent_workers_resume_unless_they_draw(tmp_path, is_random):
    def persistent():
        run, data = made("AdamW on a DataLoader"), Jittered() if is_random else TensorDataset(*samples())
        loader = partial(DataLoader, data, 4, num_workers=1, persistent_workers=True)
        run.batches, run.validation = loader(shuffle=True), loader()
        return run

    interrupted(persistent(), tmp_path, after=5)
    if is_random:
        with pytest.raises(gk.Error, match="as persistent workers have"):
            persistent().fit(tmp_path)
    else:
        assert persistent().fit(tmp_path) == persistent().fit()


def test_a_stored_checkpoint_resumes(tmp_path):
    shutil.copy(FORMATS / "torch-fit-2" / "checkpoint.safetensors", tmp_path)
    expected = json.loads((FORMATS / "torch-fit-2" / "expected.json").read_text())
    result = made("AdamW on a DataLoader", seed=1).fit(tmp_path)
    assert result["rates"] == expected["rates"]
    # The gradient of a bias before batch norm is only rounding error, which AdamW scales up to whole steps.
    del expected["weights"]["body.0.bias"], expected["weights"]["body.1.running_mean"]
    for name, values in expected["weights"].items():
        agree(torch.tensor(result["weights"][name]), torch.tensor(values), 1e-3, name)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: setattr(run.trainer.model.body[3], "p", 0.5), r"model\.body\.3\.p is 0\.25"),
        (lambda run: run.trainer.model.head.bias.requires_grad_(False), "head.bias.requires_grad is True"),
        (lambda run: run.trainer.model.body.__setitem__(2, nn.ReLU()), "is a Tanh, and this one's is a ReLU"),
        (lambda run: run.batches.dataset.x.add_(1), "it had other data"),
        (lambda run: setattr(run, "other", lr_scheduler.StepLR(run.trainer.optimizer, 9)), "stepped by hand"),
    ],
)
def test_another_run_is_refused_and_nothing_changes(tmp_path, change, message):
    shutil.copy(FORMATS / "torch-fit-2" / "checkpoint.safetensors", tmp_path)
    change(run := made("AdamW on a DataLoader"))
    before, state = copy.deepcopy(run.trainer.model), torch.get_rng_state()
    with pytest.raises(gk.Error, match=message):
        run.fit(tmp_path)
    same_state(run.trainer.model, before, 0)
    assert not run.trainer.optimizer.state and torch.equal(torch.get_rng_state(), state)


def test_a_hook_that_the_run_added_must_be_there_on_resuming(tmp_path):
    def doubling(layer, inputs, output):
        return 2 * output

    def hooked():
        run = made("a subclass on a list")
        run.on_epoch = lambda metrics: metrics["epoch"] == 1 and run.trainer.model.head.register_forward_hook(doubling)
        return run

    interrupted(hooked(), tmp_path, after=4)
    with pytest.raises(gk.Error, match=r"hook.*Make the same change"):
        hooked().fit(tmp_path)


def test_fit_gives_what_a_loop_in_pytorch_gives():
    model = nn.Linear(4, 4).eval()
    twin, loader, expected = copy.deepcopy(model), DataLoader(Jittered(), 5, shuffle=True), []
    reference = sgd(twin)
    torch.manual_seed(0)
    for _ in range(2):
        step = partial(eager_step, twin, lambda *batch: loss_fn(*batch)["loss"], reference)
        loss = sum(step(x, y) * len(x) for x, y in loader) / 12
        expected.append([loss.item(), sum(loss_fn(twin, *batch)["accuracy"] for batch in loader).item() / 12])
    torch.manual_seed(0)
    history = gk.Trainer(model, loss_fn, sgd(model)).fit(loader, 2, validation=loader, progress=False)
    agree(torch.tensor([[line["loss"], line["val_accuracy"]] for line in history]), torch.tensor(expected))
    same_state(model, twin)
    assert not model.training


@pytest.mark.libraries
def test_tokenizer_batches_model_outputs_and_streams():
    transformers = pytest.importorskip("transformers")
    from transformers.modeling_outputs import SequenceClassifierOutput

    class Stream(IterableDataset):
        def __iter__(self):
            return ((x, y, f"file {n}") for n, (x, y) in enumerate(zip(*samples(), strict=True)))

    def output(model, x, y, names=None):
        return SequenceClassifierOutput(loss=F.cross_entropy(model(x), y), logits=model(x))

    def history(function, batches):
        torch.manual_seed(0)
        model = nn.Linear(4, 4)
        optimizer = sgd(model)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 1, 4)
        (line,) = gk.Trainer(model, function, optimizer, scheduler=scheduler).fit(batches)
        return {**line, "samples_per_second": None}

    pairs = list(zip(*(each.split(8) for each in samples()), strict=True))
    encodings = [transformers.BatchEncoding({"x": x, "y": y}) for x, y in pairs]
    expected = history(lambda model, x, y: F.cross_entropy(model(x), y), pairs)
    assert history(output, encodings) == pytest.approx(expected)
    assert history(lambda model, batch: output(model, **batch), [[x] for x in encodings]) == pytest.approx(expected)
    assert history(output, DataLoader(Stream(), 8)) == pytest.approx(expected)


@pytest.mark.libraries
def test_a_librarys_configuration_is_restored_if_the_run_changed_it_and_else_compared(tmp_path):
    def fit(epochs, cap, **options):
        torch.manual_seed(0)
        model, loss_fn, batch = hub("gemma2", "CausalLM", final_logit_softcapping=cap, num_hidden_layers=1)

        def on_epoch(metrics):
            model.config.pad_token_id += 1

        gk.Trainer(model, loss_fn, sgd(model)).fit([[batch]], epochs, out=tmp_path, on_epoch=on_epoch, **options)
        return model.config.pad_token_id

    first = fit(1, 30.0)
    with pytest.raises(gk.Error, match=r"config\.final_logit_softcapping"):
        fit(2, 0.5, resume=True)
    assert fit(2, 30.0, resume=True) == first + 1


class Scaled(nn.Module):
    """Its extra state is a tensor or a dict."""

    def __init__(self, as_tensor):
        super().__init__()
        self.as_tensor, self._seen = as_tensor, []

    def forward(self, x):
        return x

    def get_extra_state(self):
        return torch.tensor(self._seen) if self.as_tensor else {"seen": self._seen, "last": torch.tensor(self._seen)}

    def set_extra_state(self, state):
        self._seen = state.tolist() if self.as_tensor else state["seen"]


@pytest.mark.parametrize(("has_folder", "as_tensor"), sample([(True, True), (True, False), (False, False)], 2))
def test_the_best_weights_come_back_and_the_files_load_in_pytorch(tmp_path, has_folder, as_tensor):
    def network():
        return nn.Sequential(Network(), Scaled(as_tensor)).bfloat16()

    model, states, (x, y) = network(), [], samples()
    optimizer = optim.SGD(model.parameters(), lr=0.1)

    def on_epoch(metrics):
        states.append(copy.deepcopy(model.state_dict()))
        model[1]._seen.append(metrics["epoch"])
        model[0].head.bias.data[0] += 50 * (metrics["epoch"] == 2) - 0.01

    def first_is_worst(model, x, y):
        return loss_fn(model, x, y)["loss"] + 100 * (model[0].body[1].num_batches_tracked == 1)

    trainer, out = gk.Trainer(model, first_is_worst, optimizer), tmp_path if has_folder else None
    trainer.fit([(x.bfloat16(), y)], 3, out=out, on_epoch=on_epoch, load_best=True, progress=False)
    torch.testing.assert_close(model.state_dict(), states[1], rtol=0, atol=0)
    assert model[0].head.weight is model[0].body[0].weight
    if has_folder:
        fresh, stored = network(), safetensors.torch.load_file(tmp_path / "model.safetensors")
        fresh.load_state_dict(stored, strict=as_tensor)
        torch.testing.assert_close(fresh[0].state_dict(), {k[2:]: v for k, v in states[2].items() if k[0] == "0"})
        assert stored["0.head.weight"].dtype == torch.bfloat16
        assert fresh[1]._seen == ([1, 2] if as_tensor else [])


def test_validation_undoes_what_eval_does_besides_setting_flags():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.bias.data += self.training - mode
            return super().train(mode)

    model = Merging(4, 4)
    before = model.bias.detach().clone()
    gk.Trainer(model, loss_fn, optim.SGD([model.weight])).fit([samples()], validation=[samples()], progress=False)
    agree(model.bias, before)


@pytest.mark.parametrize("make", sample([optim.Adam, optim.NAdam, gk.optim.Adam], 2))
def test_a_loaded_trainer_continues_exactly(tmp_path, make):
    def trainer_of(seed):
        torch.manual_seed(seed)
        model, scale, other = Network(), torch.ones((), requires_grad=True), nn.BatchNorm1d(2)
        model.shift.zero_()
        optimizer = make([*model.parameters(), scale], lr=0.05)
        library = gk.optim.lr_scheduler if make is gk.optim.Adam else lr_scheduler
        by_hand = [library.StepLR(optimizer, 2, 0.5), library.StepLR(optimizer, 3, 0.9)]
        return gk.Trainer(model, lambda model, x, y: F.cross_entropy(scale * model(x), y), optimizer), by_hand, other

    def continued(trainer, by_hand):
        for _ in range(3):
            trainer.step(*samples())
            for scheduler in by_hand:
                scheduler.step()
        return trainer.model

    trainer, by_hand, other = trainer_of(0)
    continued(trainer, by_hand[:1])
    other(torch.randn(3, 2))
    trainer.forward(*samples())
    trainer.backward()
    trainer.save(tmp_path / "file", extra={"other": other})
    expected = continued(trainer, by_hand)
    trainer, by_hand, loaded = trainer_of(1)
    trainer.load(tmp_path / "file", extra={"other": loaded})
    same_state(continued(trainer, by_hand), expected, 0)
    same_state(loaded, other, 0)


def test_a_failed_load_changes_nothing(tmp_path):
    class Choosy(Scaled):
        def set_extra_state(self, state):
            super().set_extra_state(state)
            assert not self._seen

    def trainer_of(kind=Scaled, width=4, optimizer=optim.Adam, last=lr_scheduler.ConstantLR):
        model = nn.Sequential(nn.Linear(4, width), kind(as_tensor=False))
        optimizer = optimizer(model.parameters())
        scheduler = lr_scheduler.ChainedScheduler([lr_scheduler.LinearLR(optimizer), last(optimizer)])
        return gk.Trainer(model, loss_fn, optimizer, scheduler=scheduler)

    def everything(trainer):
        parts = (trainer.model, trainer.optimizer, trainer.scheduler)
        return repr([each.state_dict() for each in parts]), torch.get_rng_state().tolist()

    saved = trainer_of()
    saved.model[1]._seen.append(1)
    saved.step(*samples())
    saved.save(tmp_path / "file")
    for options, message in (
        ({"kind": Choosy}, "Choosy refuses"),
        ({"width": 5}, r"0\.weight has shape \(4, 4\)"),
        ({"optimizer": optim.AdamW}, "its optimizer is PyTorch's Adam, but"),
        ({"last": lr_scheduler.LinearLR}, "is made of"),
    ):
        before = everything(trainer := trainer_of(**options))
        with pytest.raises(gk.Error, match=message):
            trainer.load(tmp_path / "file")
        assert everything(trainer) == before
    saved.optimizer.state[saved.model[0].bias]["schedule"] = lambda: 0
    with pytest.raises(gk.Error, match="the state of Adam cannot be saved"):
        saved.save(tmp_path / "file")


def test_frozen_weights_are_stored_once_and_never_copied(tmp_path):
    def network():
        model = nn.ModuleDict({"head": nn.Linear(4, 4), "table": nn.Embedding(1 << 19, 4).requires_grad_(False)})
        model["tied"] = model["table"]
        return model

    def distil(model, x, y):
        return F.mse_loss(model["head"](x + model["table"](y)), teacher["table"](y))

    def fit(folder):
        trainer = gk.Trainer(model, distil, optim.Adam(model.parameters()))
        trainer.fit([samples()], 2, out=folder, progress=False)
        return trainer

    model, teacher = network(), network()
    fit(None)
    tracemalloc.start()
    fit(tmp_path)
    peak, size = tracemalloc.get_traced_memory()[1], model["table"].weight.nbytes
    tracemalloc.stop()
    assert peak < size / 2
    stored = checkpoint.read_arrays(tmp_path / "checkpoint.safetensors")[0]
    assert sum(array.nbytes == size for array in stored.values()) == 2
