"""Gradients inside a trace, gradients of gradients, and functions with gradients of their own."""

import warnings

import numpy as np
import pytest
import torch
from oracle import OURS, THEIRS, agree, agree_in_state, compare, normal, sample, small_batch, small_network, twins
from records import RECORDS

import gradkiln as gk
from gradkiln import optim

X = normal(4, 6)


def test_saliency():
    def saliency(api, model, x):
        x.requires_grad_()
        return api.lib.autograd.grad(model(x).amax(1).sum(), x)[0]

    (ours, theirs), x = twins(lambda api: small_network(api).eval()), small_batch()[0]
    agree(gk.compile(lambda x: saliency(OURS, ours, x))(x), saliency(THEIRS, theirs, torch.tensor(x)))


def test_training_with_a_gradient_penalty():
    def loss_fn(api, model, x):
        x = x.detach().requires_grad_()
        y = model(x)
        (slope,) = api.lib.autograd.grad(y, x, api.lib.ones_like(y), retain_graph=True, create_graph=True)
        return y.mean() + (slope.flatten(1).norm(2, dim=1) - 1).square().mean()

    ours, theirs = twins(small_network)
    trainer = gk.Trainer(ours, lambda model, x: loss_fn(OURS, model, x), optim.SGD(ours.parameters(), 0.05))
    their_optimizer = torch.optim.SGD(theirs.parameters(), 0.05)
    for seed in range(3):
        x = small_batch(seed)[0]
        their_optimizer.zero_grad()
        loss = loss_fn(THEIRS, theirs, torch.tensor(x))
        loss.backward()
        their_optimizer.step()
        agree(trainer.step(x), loss)
    agree_in_state(ours, theirs)


def second_order(function):
    def slope(api, x, *others):
        return api.lib.autograd.grad(function(api, x, *others).sin().sum(), x, create_graph=True)[0]

    return slope


def _in_float64(record):
    return [array.astype(np.float64) if array.dtype.kind == "f" else array for array in record.arrays]


def _pytorch_differentiates_twice(record):
    tensors = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in _in_float64(record)]
    try:
        second_order(record.function)(THEIRS, *tensors).sum().backward()
    except RuntimeError:
        return False
    return True


with warnings.catch_warnings(action="ignore"):
    TWICE = [name for name, record in RECORDS.items() if record.smooth and _pytorch_differentiates_twice(record)]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", sample(TWICE, 31))
def test_second_derivatives(name):
    compare(second_order(RECORDS[name].function), *_in_float64(RECORDS[name]), eager=False, tolerance=1e-6)


def test_attention_can_be_differentiated_twice():
    def attention(api, q, k, v):
        if api is OURS:
            return api.F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return (q @ k.mT / 2).masked_fill(torch.ones(5, 5, dtype=torch.bool).triu(1), -np.inf).softmax(-1) @ v

    compare(second_order(attention), *(normal(2, 5, 4, seed=seed) for seed in range(3)), eager=False)


def test_gradients_of_views_copies_intermediates_and_several_outputs():
    def slopes(api, x):
        view, twin, hidden = x.t(), x.clone(), x.tanh()
        outputs = [(view * view).sum() + (twin * 3).sum(), hidden * x]
        found = api.lib.autograd.grad(outputs, [x, view, twin, hidden], [None, x], create_graph=True)
        return api.lib.cat([slope.flatten() for slope in found])

    compare(slopes, X, eager=False)
    compare(lambda api, x: x * api.lib.autograd.grad(x.exp().sum(), x)[0], X, eager=False)  # no graph, so a constant


def test_requires_grad_is_pytorchs_inside_a_trace():
    def flags(api, layer, x):
        y, filled = layer(x), x * 0
        filled[0, :2] = y[0]
        with api.lib.no_grad():
            quiet = layer(x)
        tensors = [x, y, layer.weight.t(), y.detach(), y.argmax(), quiet, filled, x.clone().requires_grad_() * 2]
        return [tensor.requires_grad for tensor in tensors]

    ours, theirs = twins(lambda api: api.nn.Linear(6, 2))
    assert gk.compile(lambda x: flags(OURS, ours, x))(X) == flags(THEIRS, theirs, torch.tensor(X))


def test_an_untracked_change_keeps_the_gradient():
    def slope(x):
        hidden = x * 2
        total = (hidden + hidden).sum()
        hidden.detach().clamp_(-1, 1)
        return gk.autograd.grad(total, hidden)[0]

    agree(gk.compile(slope)(X), np.full(X.shape, 2.0))


def test_a_function_with_setup_context_a_broadcast_gradient_and_a_marked_output():
    def function(api, x, bias):
        class Shifted(api.lib.autograd.Function):
            forward = staticmethod(lambda x, bias: (x + bias, x * 2))
            setup_context = staticmethod(lambda ctx, inputs, output: ctx.mark_non_differentiable(output[1]))
            backward = staticmethod(lambda ctx, first, second: (first + second, first))

        return api.lib.mul(*Shifted.apply(x, bias))

    compare(function, X, X[0])


def test_grad_errors():
    assert gk.compile(lambda a, b: gk.autograd.grad(a.sum(), [b], allow_unused=True))(X, X) == (None,)
    for call, message in [
        (lambda: gk.autograd.grad(gk.ones(()), gk.ones(())), "outside a compiled function"),
        (lambda: gk.compile(lambda a, b: gk.autograd.grad(a.sum(), [a, b]))(X, X), "do not depend on input 1"),
        (lambda: gk.compile(lambda a: gk.autograd.grad(a * 2, a))(X), "needs grad_outputs"),
        (lambda: gk.compile(lambda a: gk.autograd.grad(a * 2, a, a[0]))(X), r"has shape \(6,\)"),
    ]:
        with pytest.raises(gk.Error, match=message):
            call()


def custom(api):
    class Clipped(api.lib.autograd.Function):
        """Two results, and a gradient that is not linear in theirs."""

        @staticmethod
        def forward(ctx, x, limit, y):
            product = x * y
            ctx.save_for_backward(x, product)
            ctx.limit = limit
            return product, x.round()

        @staticmethod
        def backward(ctx, first, second):
            x, product = ctx.saved_tensors
            return (first * product + second).clamp(-ctx.limit, ctx.limit), None, (first * x).sum(0)

    return Clipped.apply


@pytest.mark.parametrize("use", [lambda a, b: a * b, lambda a, b: a, lambda a, b: b])
def test_a_function_with_its_own_gradient(use):
    compare(lambda api, x, y: use(*custom(api)(x * 2, 0.7, y)), X, X[0])


def test_an_own_gradient_can_be_differentiated_again():
    compare(second_order(lambda api, x, y: custom(api)(x, 5.0, y)[0]), X, X[0], eager=False)


@pytest.mark.parametrize(
    ("gradient", "message"), [(lambda dy: (dy, dy), "must return 1"), (lambda dy: dy[0], "has shape")]
)
def test_a_wrong_own_gradient_is_named(gradient, message):
    class Wrong(gk.autograd.Function):
        forward, backward = staticmethod(lambda ctx, x: x), staticmethod(lambda ctx, dy: gradient(dy))

    with pytest.raises(gk.Error, match=f"Wrong.backward {message}"):
        gk.compile(lambda x: gk.autograd.grad(Wrong.apply(x).sum(), x))(X)
