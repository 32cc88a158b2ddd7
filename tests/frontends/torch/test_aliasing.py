"""Code whose results depend on the strides of its arguments, or on which tensors share memory."""

import copy
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from oracle import agree
from torch import nn
from torch_roads import ROADS, trains_alike

import gradkiln as gk


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def compiled(road, function):
    torch.compiler.reset()
    return gk.compile(Calls(function)) if road == "trainer" else torch.compile(function, backend="gradkiln")


def write_across_a_break(x):
    row = x[1]
    torch._dynamo.graph_break()
    return row.add_(1) * 2


# Each takes a tensor of shape (3, 4) from one of shape (6, 8).
PARTS = (
    lambda x: x.view(-1)[:12].view(3, 4),
    lambda x: x.view(-1)[:12].view(4, 3).t(),
    lambda x: x[:3, :4],
    lambda x: x.view(-1)[1:13].view(3, 4),
)
USES = {
    "literal strides": lambda x: x.as_strided((2, 2), (1, 1)) * 2,
    "an offset": lambda x: x.as_strided((2,), (1,), 2) * 2,
    "its own strides": lambda x: x.as_strided((2, 3), x.stride()).add_(1) * 2,
    "strides of a result": lambda x: (x * 2).as_strided((5,), (2,)),
    "a write through reshape": lambda x: x.reshape(-1).add_(1) * 2,
    "a write through contiguous": lambda x: x.contiguous().add_(1) + x,
    "a write across a graph break": write_across_a_break,
}


@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("name", USES)
def test_the_layout_of_an_argument_counts(road, name):
    function = compiled(road, USES[name])
    for part in (*PARTS, PARTS[0]):
        ours, theirs = torch.arange(48.0).view(6, 8), torch.arange(48.0).view(6, 8)
        agree(function(part(ours)), USES[name](part(theirs)))
        agree(ours, theirs)


def test_memory_between_the_elements_of_an_argument_is_refused():
    with pytest.raises(gk.Error, match="outside the tensor"):
        compiled("trainer", lambda x: x.as_strided((6,), (1,)))(torch.ones(6, 8)[:3, :4])


def test_slices_of_any_parent_share_a_trace(capsys):
    function = compiled("trainer", lambda x: print("traced") or x.reshape(-1) * 2)
    for start in range(4):
        x = torch.randn(8, 5 + start)[start : start + 3, :4]
        agree(function(x), x.reshape(-1) * 2)
    assert capsys.readouterr().out.count("traced") == 1


def swaps_data(model, x):
    old, row = model.weight.data, model.weight[0]
    model.weight.data = old * 2
    y = x @ model.weight.detach() + row
    model.weight.data = old
    return (y * model(x)).mean()


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0]


class SumGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, total):
        ctx.total = total
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        ctx.total.add_(gradient.sum(0))
        return gradient, None


def lists_tensors(model, x):
    rows = torch.tensor([[x[0, 0], 2, x[1, :1]]]) + x.new_tensor((1.5, x.argmax(), model(x)[0, 0]))
    return (model(x) * rows).mean()


LOSSES = {
    "data is swapped": swaps_data,
    "a function saves what it has changed": lambda model, x: DoubleInPlace.apply(model(x)).sin().mean(),
    "a backward pass writes": lambda model, x: SumGradients.apply(model(x), model.total).sin().mean(),
    "a tensor is made from a list of tensors": lists_tensors,
}


@pytest.mark.filterwarnings("ignore:a graph runs in PyTorch", "ignore:Converting a tensor with requires_grad")
@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("name", LOSSES)
def test_old_and_new_values_are_told_apart(road, name):
    model = nn.Linear(3, 3)
    model.register_buffer("total", torch.zeros(3))
    trains_alike(road, model, LOSSES[name], torch.randn(4, 3))


def test_saved_tensors_may_come_back_with_other_strides():
    x, weight = torch.randn(3, 4).t(), torch.randn(3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda x: x):
        loss = compiled("backend", lambda x, weight: (x * weight).sum())(x, weight)
    agree(torch.autograd.grad(loss, weight)[0], x.sum(0))


def test_the_backend_refuses_a_gradient_that_would_lack_its_history():
    x = torch.randn(3, requires_grad=True)
    loss = compiled("backend", lambda x: x.sin().sum())(x)
    with pytest.raises(gk.Error, match="create_graph"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_a_tensor_that_is_given_twice_is_one_object():
    function, x = compiled("trainer", lambda a, b: a * 2 if a is b else b * 3), torch.randn(3)
    for other, factor in ((x, 2), (x.clone(), 3), (x, 2)):
        agree(function(x, other), x * factor)


def test_an_attribute_of_an_argument_is_not_taken_for_missing():
    function, x = compiled("trainer", lambda x: x * getattr(x, "scale", 1)), torch.randn(3)
    agree(function(x), x)
    x.scale = 2
    with pytest.raises(gk.Error, match="attribute scale"):
        function(x)


def test_a_write_to_an_argument_is_one_that_pytorch_knows_of():
    weight, x = torch.ones(3, requires_grad=True), torch.ones(3)
    product = (weight * x).sum()
    compiled("trainer", lambda x: x.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()
    z = torch.tensor([1 + 2j, 3 - 1j])
    compiled("trainer", lambda z: z.copy_(torch.view_as_complex(torch.view_as_real(z.clone()) + 1)).real)(z.conj())
    assert z.tolist() == [2 + 1j, 4 - 2j]


def test_a_subclass_is_refused_as_an_argument():
    class Doubling(torch.Tensor):
        pass

    with pytest.raises(TypeError, match=r"(?s)is a Doubling.*as_subclass"):
        compiled("trainer", torch.exp)(torch.ones(2).as_subclass(Doubling))


def test_each_call_returns_its_own_arrays_and_objects():
    known = np.zeros(2)
    function = compiled("trainer", lambda x: (x + 1, np.arange(3), SimpleNamespace(tags={"a"}), known))
    _, array, notes, _ = function(torch.ones(1))
    array += 5
    notes.tags.add("b")
    _, array, notes, same = function(torch.ones(1))
    assert (array.tolist(), notes.tags) == ([0, 1, 2], {"a"}) and same is known


def trainer_that(change):
    def loss_fn(model, x):
        with torch.no_grad():
            change(model, x)
        return model(x).square().mean()

    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    return model, loss_fn


def assigns(target, new):
    target.data = new
    return new


def swaps(model, x):
    first, second = model[0].weight, model[1].weight
    first.data, second.data = second.data, first.data


@pytest.mark.parametrize(
    "change",
    [
        swaps,
        lambda model, x: assigns(model[0].weight, model[0].weight.data.clamp(-0.2, 0.2)),
        lambda model, x: assigns(model[0].weight, model[0].weight.data.clamp_(-0.2, 0.2)),
        lambda model, x: (assigns(model[0].weight, model[0].weight * 2), model[0].weight.sub_(0.1)),
    ],
)
def test_assigning_data_leaves_earlier_aliases_their_values(change):
    model, loss_fn = trainer_that(change)
    twin, x = copy.deepcopy(model), torch.randn(4, 3)
    aliases = [each[0].weight.data for each in (model, twin)]
    trains_alike("trainer", model, loss_fn, x, twin=twin)
    if change is not swaps:
        agree(*aliases)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, x: assigns(model[0].weight, model[1].weight.data),
        lambda model, x: assigns(model[0].bias, x[0]),
        lambda model, x: assigns(model[0].bias, assigns(model[1].bias, x.sum(0))),
        lambda model, x: assigns(model[0].bias, x.sum(0)).add_(1),
        lambda model, x: x.add_((assigns(model[0].bias, x.sum(0)), model[0].bias.mul_(2))[0]),
    ],
)
def test_sharing_memory_through_data_is_refused_where_it_shows(change):
    model, loss_fn = trainer_that(change)
    with pytest.raises(gk.Error, match="share their memory"):
        gk.Trainer(model, loss_fn, torch.optim.SGD(model.parameters())).step(torch.randn(4, 3))


def test_hooks_that_may_change_saved_tensors_are_refused():
    model, loss_fn = trainer_that(lambda model, x: None)
    trainer, x = gk.Trainer(model, loss_fn, torch.optim.SGD(model.parameters())), torch.randn(4, 3)
    with torch.autograd.graph.save_on_cpu():
        trainer.step(x)
    with torch.autograd.graph.saved_tensors_hooks(torch.round, torch.clone), pytest.raises(gk.Error, match="hooks may"):
        trainer.step(x)
