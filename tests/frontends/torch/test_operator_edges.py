"""What PyTorch's own records leave out: ties, zeros, infinities and NaN, writes through views, and bad arguments."""

from functools import partial
from math import inf, nan

import pytest
import torch
from oracle import sample, seeds
from torch_records import Case, compare, compare_in_numpy

import gradkiln as gk

ROWS = torch.tensor(
    [
        [0, 0, 0, 0],
        [1, 1, -2, 1],
        [0, 2, 0, -2],
        [3, 0, 3, -1],
        [-inf, 1, -inf, -inf],
        [inf, 2, inf, 0],
        [1, nan, 2, nan],
    ]
)
FINITE, NUMBERS = ROWS[:4], ROWS[:6]
PLACES, MASK = torch.tensor([0, 0, 2, 0]), torch.tensor([True, False, True, True])


def assigned(x, key, values):
    y = x.clone()
    y[key] = values
    return y


def changed_through(view):
    def change(x):
        y = x.clone()
        view(y).mul_(3)
        return y

    return change


def scattered(reduce, include_self):
    return lambda x, index: x.flip(1).scatter_reduce(1, index.expand_as(x), x, reduce, include_self=include_self)


CALLS = {
    "median": (lambda x: (x.median(1), x.nanmedian(1), x.median(), x.nanmedian()), ROWS),
    "mode": (lambda x: x.mode(1), NUMBERS),
    "cummax": (lambda x: (x.cummax(1), x.cummin(1)), ROWS),
    "clamp at a number": (
        lambda x: (x.clamp(0, 2), x.clamp(min=1), x.clamp_max(0), x.clamp(2, 1)),
        ROWS.nan_to_num(1, 5, -5),
    ),
    "clamp at a tensor": (
        lambda x: (x.clamp(x.flip(1), x.roll(1, 1)), x.clamp_max(x.flip(1)), x.clamp(x, x)),
        ROWS.nan_to_num(1, 5, -5),
    ),
    "fmax": (lambda x: (x.fmax(x.flip(1)), x.fmin(x.roll(1, 1))), ROWS),
    "logcumsumexp": (lambda x: x.logcumsumexp(1), torch.tensor([[1, -inf, -inf, 2], [900, -900, 900, 0]])),
    "logaddexp": (lambda x: torch.logaddexp(x, x.flip(1)), NUMBERS),
    "xlogy": (lambda x: torch.xlogy(x, x.flip(1).abs()), FINITE),
    "hypot": (lambda x: torch.hypot(x * 1e30, x.flip(1)), FINITE[1:]),
    "copysign": (lambda x: torch.copysign(x, -x.flip(1)), FINITE),
    "logit": (lambda x: (x / 2).logit(0.1), NUMBERS),
    "sinc": (torch.sinc, FINITE),
    "frexp": (lambda x: (x * 1e-30).frexp(), NUMBERS),
    "std and norms": (lambda x: (x.std(1), x.norm(0, 1), x.norm(0.5, 1), x.norm(2, 1), x.norm(inf, 1)), FINITE),
    "isin of many": (lambda x: torch.isin(x, x[3:].repeat(3, 1)), ROWS),
    "searchsorted": (lambda x: torch.searchsorted(x.sort(1).values, x, right=True), ROWS),
    **{
        f"scatter_reduce {reduce} {include_self}": (scattered(reduce, include_self), x, PLACES)
        for reduce, x in {"prod": FINITE, "mean": FINITE, "amax": ROWS, "amin": ROWS.double()}.items()
        for include_self in (True, False)
    },
    "repeated scatter": (lambda x, index: x.scatter(1, index.expand_as(x), x * 2), FINITE, PLACES),
    "repeated index_copy": (lambda x, index: x.index_copy(1, index, x * 2), FINITE, PLACES),
    "repeated assignment": (lambda x, index: assigned(x, (slice(None), index), x * 2), FINITE, PLACES),
    "rows through a mask": (lambda x, mask: assigned(x, mask, x[:3] * 2), FINITE, MASK),
    "a mask beside indices": (lambda x, mask, index: x[mask, index[:3]], FINITE, MASK, PLACES),
    "sums through a mask": (lambda x, mask: x.index_put([mask], x[1], accumulate=True), FINITE, MASK),
    "a write to a diagonal": (changed_through(lambda x: x.diagonal(1)), FINITE),
    "a write to windows": (changed_through(lambda x: x.unfold(1, 1, 2)), FINITE),
    "polynomials": (
        lambda x: (
            torch.special.legendre_polynomial_p(x / 3, 5),
            torch.special.hermite_polynomial_h(x, 4),
            torch.special.hermite_polynomial_he(x, 3),
            torch.special.laguerre_polynomial_l(x, 6),
        ),
        FINITE,
    ),
    "polygamma in place": (lambda x: (x + 2.5).polygamma_(2), FINITE),
}


@pytest.mark.parametrize("name", CALLS)
def test_values_and_gradients_are_pytorchs(name):
    function, x, *others = CALLS[name]
    make = partial(Case, function, (x.clone().requires_grad_(), *others), {})
    assert (compare if name in sample(CALLS, 6) else compare_in_numpy)(make) == ("agrees", "")


def test_as_strided_scatter_has_its_true_gradient():
    def gradient(x):
        y = torch.as_strided_scatter(x, torch.zeros(2), (2,), (2,), 1)
        return torch.autograd.grad(y, x, torch.arange(1.0, 5))

    case = Case(torch.enable_grad()(gradient), (torch.ones(4, requires_grad=True),), {})
    assert gk.compile(case)({})[0].tolist() == [1, 0, 3, 0]


@pytest.mark.parametrize(
    "function", [torch.sign, torch.bernoulli, lambda x: torch.normal(x, 1.0), lambda x: x.clone().zero_()]
)
def test_a_constant_result_gives_a_gradient_of_zero_rather_than_none(function):
    layer = torch.nn.Linear(2, 1)
    torch.nn.init.constant_(layer.weight, 0.5)
    optimizer = torch.optim.SGD(layer.parameters(), lr=0.5, weight_decay=1)
    gk.Trainer(layer, lambda layer: function(layer.weight).sum() + layer.bias.sum(), optimizer).step()
    assert layer.weight.tolist() == [[0.25, 0.25]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x, mask: assigned(x, mask, x[:2]), "must pick 2 elements"),
        (lambda x, mask: x.masked_scatter(mask, x[0]), "fewer values"),
        (lambda x, mask: x.index_fill(0, mask * 4, 1), "index 4 is out of range"),
        (lambda x, mask: x.repeat_interleave(mask.long(), 0, output_size=4), "output_size"),
        (lambda x, mask: x.masked_select(mask), "depends on the values"),
    ],
)
def test_bad_data_raises(function, message):
    case = Case(function, (FINITE, MASK), {})
    with pytest.raises(gk.Error, match=message):
        gk.compile(case)(case.batch)


@pytest.mark.filterwarnings("error:gradkiln has no kernel")
def test_integers_are_convolved_and_averaged_exactly():
    class Windows(torch.nn.Module):
        def forward(self, x, weight):
            small = torch.conv1d(x[0].to(torch.int8), weight[:, :, 0].to(torch.int8).repeat(1, 2, 1)[:, :4])
            averages = torch.nn.functional.avg_pool2d(x // 16, 3, 2, 1, True, False)
            return torch.conv2d(x, weight, weight[:, 0, 0, 0], padding=1), small, averages

    x, weight = torch.randint(-(2**62), 2**62, (1, 2, 4, 5)), torch.randint(-(2**62), 2**62, (3, 2, 2, 3))
    assert all(map(torch.equal, gk.compile(Windows())(x, weight), Windows()(x, weight)))


@pytest.mark.parametrize("seed", seeds(8))
def test_bytes_are_resized_to_the_bit(seed):
    torch.manual_seed(seed)
    x, size = torch.randint(256, (2, 3, *torch.randint(1, 30, (2,))), dtype=torch.uint8), torch.randint(2, 30, (2,))
    options = {"scale_factor": 1.1 + torch.rand(()).item()} if seed % 5 == 0 else {"size": size.tolist()}
    options |= {"mode": ("bilinear", "bicubic")[seed % 2], "antialias": seed % 4 > 1, "align_corners": seed % 3 == 0}
    assert compare_in_numpy(partial(Case, torch.nn.functional.interpolate, (x,), options)) == ("agrees", "")
