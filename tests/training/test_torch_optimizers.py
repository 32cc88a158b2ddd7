"""PyTorch's optimizers do in a trainer what they do in PyTorch. Its own records of them supply the options."""

import copy
import warnings
from functools import partial

import oracle
import pytest
import torch
from oracle import agree
from torch import nn, optim
from torch.testing._internal.common_optimizers import optim_db
from torch_roads import eager_step, same_state

import gradkiln as gk

# SparseAdam takes only sparse gradients, and has a test of its own.
RECORDS = [
    pytest.param(record.optim_cls, given.kwargs, id=f"{record.name}, {given.desc}")
    for record in optim_db
    if not record.only_supports_sparse_grads
    for given in record.optim_inputs_func(device="cpu")
]


class Branches(nn.Module):
    def __init__(self, dtype=None):
        super().__init__()
        self.used, self.sometimes = nn.Linear(3, 2, bias=False, dtype=dtype), nn.Linear(3, 2, bias=False, dtype=dtype)

    def forward(self, x, both):
        return self.used(x) + (self.sometimes(x) if both else 0)


def loss_fn(model, x, both=True):
    return (model(x, both) - 1).abs().square().mean()


def step_in_pytorch(model, optimizer, *batch):
    def closure():
        optimizer.zero_grad()
        loss = loss_fn(model, *batch)
        loss.backward()
        return loss

    return optimizer.step(closure).detach()


def same_optimizers(ours, theirs, tolerance=1e-3):
    states = (each.state_dict()["state"] for each in (ours, theirs))
    torch.testing.assert_close(*states, atol=tolerance / 10, rtol=tolerance)


@pytest.mark.parametrize(("kind", "options"), oracle.sample(RECORDS, 19))
def test_pytorchs_records_agree_and_survive_a_checkpoint(tmp_path, kind, options):
    def trainer_of(model):
        return gk.Trainer(model, loss_fn, kind(model.parameters(), **copy.deepcopy(options)))

    # L-BFGS magnifies rounding, since it divides by differences of gradients.
    dtype = torch.float64 if kind is optim.LBFGS else None
    model, x = Branches(dtype), torch.randn(5, 3, dtype=dtype)
    twin, trainer = copy.deepcopy(model), trainer_of(model)
    reference = kind(twin.parameters(), **copy.deepcopy(options))
    for both in (False, True, False, True):
        agree(trainer.step(x, both), step_in_pytorch(twin, reference, x, both), 1e-3)
    same_state(model, twin, 1e-3)
    if kind is not optim.LBFGS:  # Its history is made of differences, which near a minimum are only rounding.
        same_optimizers(trainer.optimizer, reference, 2e-2 if kind.__name__ == "Muon" else 1e-3)
    trainer.save(tmp_path / "file")
    loaded = trainer_of(Branches(dtype))
    loaded.load(tmp_path / "file")
    for each in (trainer, loaded):
        each.step(x + 1)
    same_state(loaded.model, model, 0)


def trains_alike(make, change=lambda optimizer, number: None, dtype=None, tolerance=1e-4):
    model, x = Branches(dtype), torch.randn(5, 3, dtype=dtype)
    twin = copy.deepcopy(model)
    trainer, reference = gk.Trainer(model, loss_fn, make(model.parameters())), make(twin.parameters())
    for number in range(4):
        for optimizer in (trainer.optimizer, reference):
            change(optimizer, number)
        trainer.step(x + number)
        eager_step(twin, loss_fn, reference, x + number)
    same_state(model, twin, tolerance)
    same_optimizers(trainer.optimizer, reference, 10 * tolerance)


def test_keys_that_pytorch_ignores_are_ignored():
    trains_alike(lambda parameters: optim.SGD([{"params": parameters, "l1": 1.0, "clip_norm": 0.01}], lr=0.1))


def test_options_can_switch_terms_on_and_off_and_leave_their_usual_range():
    def change(optimizer, number):
        optimizer.param_groups[0].update(momentum=(0, 0.9, 0, 0.5)[number], lr=(-0.01, 0.1, 0, 0.1)[number])

    trains_alike(partial(optim.SGD, dampening=0.5), change)


def test_a_momentum_buffer_that_is_removed_starts_again():
    def change(optimizer, number):
        for state in optimizer.state.values() if number == 2 else ():
            state["momentum_buffer"] = None

    trains_alike(partial(optim.SGD, lr=0.1, momentum=0.9, dampening=0.5), change)


def test_a_parameter_that_is_listed_twice_is_updated_twice():
    with warnings.catch_warnings(action="ignore"):
        trains_alike(lambda parameters: optim.SGD(2 * list(parameters), lr=0.01))


def test_an_optimizer_may_keep_a_gradient_without_copying_it():
    class Delayed(optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                state = self.state[parameter]
                parameter.grad, state["last"] = state.get("last"), parameter.grad.detach()
            super().step()

    trains_alike(partial(Delayed, lr=0.1))


def test_an_optimizer_with_a_format_of_its_own_loads_through_it_or_not_at_all(tmp_path):
    class Tagged(optim.Adam):
        tag = "first"

        def state_dict(self):
            return {**super().state_dict(), "tag": self.tag}

        def load_state_dict(self, state):
            super().load_state_dict(state)
            if state["tag"] != self.tag:
                raise ValueError("another tag")

    x, models = torch.randn(5, 3), (Branches(), Branches())
    saved, loaded = (gk.Trainer(model, loss_fn, Tagged(model.parameters())) for model in models)
    saved.step(x)
    saved.save(tmp_path / "file")
    loaded.optimizer.tag = "second"
    with pytest.raises(gk.Error, match="Tagged refuses its state"):
        loaded.load(tmp_path / "file")
    assert not loaded.optimizer.state
    del loaded.optimizer.tag
    loaded.load(tmp_path / "file")
    saved.step(x), loaded.step(x)
    same_state(*models, 0)


def test_state_has_pytorchs_types_when_the_default_is_float64():
    torch.set_default_dtype(torch.float64)
    try:
        trains_alike(partial(optim.Adam, lr=0.1), tolerance=1e-10)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.filterwarnings("ignore:gradkiln has no kernel")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.complex64, 1e-4), (torch.bfloat16, 5e-2)], ids=str)
@pytest.mark.parametrize("kind", [partial(optim.AdamW, amsgrad=True), optim.Adamax], ids=["compiled", "in PyTorch"])
def test_complex_and_bfloat16_parameters_train_and_are_saved(tmp_path, kind, dtype, tolerance):
    trains_alike(partial(kind, lr=0.1), dtype=dtype, tolerance=tolerance)
    models, x = (Branches(dtype), Branches(dtype)), torch.randn(5, 3, dtype=dtype)
    saved, loaded = (gk.Trainer(model, loss_fn, kind(model.parameters(), lr=0.1)) for model in models)
    saved.step(x)
    saved.forward(x)
    saved.backward()
    saved.save(tmp_path / "file")
    loaded.load(tmp_path / "file")
    saved.step(x), loaded.step(x)
    same_state(*models, 0)


@pytest.mark.parametrize("device", ["cpu", ["cpu", "cpu:1"]], ids=["one device", "two devices"])
def test_sparse_adam_updates_the_rows_that_were_looked_up_even_without_a_gradient(device):
    def hinge(table, first, second, weights):
        return ((table(first) * table(second)).sum(1) * weights).mean()

    def pairs(weight):
        return torch.tensor([0, 1, 2, 2]), torch.randint(3, 9, (4,)), torch.tensor([1, weight, 1, 1.0])

    table = nn.Embedding(9, 3, padding_idx=0, sparse=True)
    twin = copy.deepcopy(table)
    optimizer, reference = (optim.SparseAdam(each.parameters(), lr=0.1) for each in (table, twin))
    trainer = gk.Trainer(table, hinge, optimizer, device=device)
    for data in map(pairs, (1, 0, 1)):
        agree(trainer.step(*data), eager_step(twin, hinge, reference, *data))
    reference.zero_grad()
    for data in map(pairs, (0, 0)):
        trainer.forward(*data)
        trainer.backward()
        hinge(twin, *data).backward()
    trainer.update()
    reference.step()
    same_state(table, twin)
    same_optimizers(optimizer, reference)
    with pytest.raises(gk.Error, match="SparseAdam takes only tables"):
        gk.Trainer(table, lambda table: table.weight.sum(), optimizer).step()


def test_mixed_up_arguments_say_what_to_do():
    model, ours, x = Branches(), gk.nn.Linear(3, 2), torch.randn(5, 3)
    with pytest.raises(gk.Error, match=r"(?s)is PyTorch's.*Make it with gradkiln\.optim"):
        gk.Trainer(ours, loss_fn, optim.SGD(model.parameters()))
    with pytest.raises(gk.Error, match=r"Pass model\.parameters"):
        gk.Trainer(model, loss_fn, gk.optim.SGD(ours.parameters()))
    with pytest.raises(gk.Error, match=r"(?s)none of which belongs to this model.*Make the optimizer from"):
        gk.Trainer(copy.deepcopy(model), loss_fn, optim.SGD(model.parameters())).step(x)
    with pytest.raises(gk.Error, match="Call the model once"):
        gk.Trainer(lazy := nn.LazyLinear(2), loss_fn, optim.SGD(lazy.parameters()))
    model.to("meta")
    with pytest.raises(gk.Error, match=r"(?s)on the device meta.*Keep the model"):
        gk.Trainer(model, loss_fn, optim.SGD(model.parameters()))
