"""What PyTorch code does inside a step means what it means in PyTorch, by both roads, or raises."""

import copy
import warnings

import pytest
import torch
from oracle import agree, sample
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch_roads import ROADS, same_state, sgd, stepper, trains_alike

import gradkiln as gk

both_roads = pytest.mark.parametrize("road", ROADS)
pytestmark = pytest.mark.filterwarnings("error:(gradkiln has no|a graph runs|.* has been compiled)")


class Between(nn.Module):
    """Two linear layers around `function(self, h)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.first, self.second, self.function = nn.Linear(5, 6), nn.Linear(6, 3), function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.second(self.function(self, self.first(x)))


def plain():
    return Between(lambda self, h: h.tanh())


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def batch():
    return torch.randn(7, 5), torch.randn(7, 3)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, dy):
        return -ctx.factor * dy, None


class RoundThrough(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round(), x > 0

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(inputs[0])
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, dy, _):
        return dy * (ctx.saved_tensors[0].abs() < 1) if ctx.needs_input_grad[0] else None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.mul_(2)

    @staticmethod
    def backward(ctx, dy):
        return dy * 5


reverse = Reverse.apply


def writes_through_views(self, h):
    out = torch.zeros(7, 6)
    out[:, ::2] = h[:, :3]
    out.t()[1].add_(h[:, 4])
    out.diagonal().mul_(3)
    h.reshape(-1)[3] = 2.0  # a view
    h.t().reshape(-1)[4] = 9.0  # a copy
    return out + h


def adds_to_a_detached_tensor(self, h):
    base = h.detach().clone()
    base += h.sin()
    with torch.no_grad():
        scale = h.abs().mean()
    return base * scale + h.data


def changes_shapes_in_place(self, h):
    h = h.clone()
    h.unsqueeze_(0).transpose_(1, 2)
    out = torch.empty(0)
    torch.cumsum(h.detach(), 1, out=out)
    return (h + out)[0].t()


def hooks_a_tensor(self, h):
    early = h.sin()
    h.register_hook(lambda dh: dh.clamp(-0.01, 0.01))
    return early + h


def reads_constants(self, h):
    steps = torch.linspace(0, 1, 4)
    picked = torch.tensor([True, False, True, True, False, True])
    if steps[-1] > 0.5 and steps.tolist()[0] == 0:
        h = h * steps[1].item()
    return torch.cat([h[:, picked], h[:, ~picked]], 1)


def assigns_through_a_mask(self, h):
    h = h.clone()
    h[h < 0] = 0.25
    return h.masked_scatter(h > 0.5, h.flip(0))


def never_drops_a_layer(self, h):
    return h if torch.rand([]) < 0.0 else h.tanh()


def labels_a_part_for_the_profiler(self, h):
    with torch.profiler.record_function("sine"):
        return h.sin()


HABITS = {
    "a function with its own backward": lambda self, h: reverse(h, 0.5),
    "setup_context": lambda self, h: RoundThrough.apply(h)[0],
    "mark_dirty": lambda self, h: DoubleInPlace.apply(h),
    "checkpoint": lambda self, h: checkpoint(torch.sin, h, use_reentrant=False),
    "reentrant checkpoint": lambda self, h: checkpoint(torch.sin, h, use_reentrant=True),
    "an activation in place": lambda self, h: F.relu(h, inplace=True) + h,
    "overlapping views": lambda self, h: F.pad(h, (1, 1)).unfold(1, 3, 1).prod(2),
    "a float64 part": lambda self, h: h.double().exp().float(),
    "vmap": lambda self, h: torch.vmap(lambda row: row.dot(row) * row.softmax(0))(h),
    "a distribution": lambda self, h: torch.distributions.Normal(h, h.sigmoid() + 1).log_prob(h.tanh()),
    "einsum": lambda self, h: torch.einsum("ij,kj,kl->il", h, h, h) / 20,
    **{
        f.__name__: f
        for f in (
            writes_through_views,
            adds_to_a_detached_tensor,
            changes_shapes_in_place,
            hooks_a_tensor,
            reads_constants,
            assigns_through_a_mask,
            never_drops_a_layer,
            labels_a_part_for_the_profiler,
        )
    },
}


@both_roads
@pytest.mark.parametrize("name", sample(HABITS, 2))
def test_habits(road, name):
    trains_alike(road, Between(HABITS[name]), mse, *batch())


@both_roads
def test_tied_and_frozen_weights(road):
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.Linear(5, 5), nn.Linear(5, 3))
    model[2].weight = model[0].weight
    model[3].weight.requires_grad_(False)
    frozen = model[3].weight.clone()
    trains_alike(road, model, mse, *batch(), optimizer=lambda m: torch.optim.AdamW(m.parameters(), weight_decay=1))
    assert model[2].weight is model[0].weight
    assert torch.equal(model[3].weight, frozen)


REPARAMETRIZATIONS = {
    "weight_norm": nn.utils.parametrizations.weight_norm,
    "spectral_norm": nn.utils.parametrizations.spectral_norm,
    "weight_norm by a hook": nn.utils.weight_norm,
    "spectral_norm by a hook": nn.utils.spectral_norm,
}


@both_roads
@pytest.mark.parametrize("name", REPARAMETRIZATIONS)
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_reparametrizations(road, name):
    def build():
        torch.manual_seed(1)
        model = plain()
        REPARAMETRIZATIONS[name](model.first)
        return model

    model, twin = trains_alike(road, build(), mse, *batch(), twin=build(), steps=9)
    agree(model.first.weight, twin.first.weight)


@both_roads
def test_module_and_parameter_hooks(road):
    def build():
        torch.manual_seed(1)
        model = plain()
        model.first.register_forward_pre_hook(lambda module, args: (args[0] * 2,))
        model.first.register_forward_hook(lambda module, args, y: y + 1)
        model.second.register_full_backward_hook(lambda module, dxs, dys: (dxs[0] * 3,))
        model.second.weight.register_hook(lambda dw: dw.tril())
        return model

    trains_alike(road, build(), mse, *batch(), twin=build())


@both_roads
@pytest.mark.parametrize("momentum", [0.1, None])
def test_batch_norm_keeps_its_statistics(road, momentum):
    model = Between(lambda self, h: self.norm(h), norm=nn.BatchNorm1d(6, momentum=momentum))
    trains_alike(road, model, mse, *batch())
    assert model.norm.num_batches_tracked == 3


@both_roads
def test_tensors_that_the_model_keeps_carry_over(road):
    def remember(self, h):
        self.average = 0.5 * self.average + h.detach().mean(0)
        self.state = (self.state[1], h.detach())
        return h + self.average + self.state[0]

    model = Between(remember, average=nn.Buffer(torch.ones(6)), state=(torch.zeros(7, 6), torch.ones(7, 6)))
    first = model.average
    model, twin = trains_alike(road, model, mse, *batch(), steps=9)
    agree(model.state[1], twin.state[1])
    assert first.tolist() == [1] * 6


def test_a_hook_that_collects_activations_gets_those_of_each_step():
    model, by_name, in_order = plain(), {}, []
    model.first.register_forward_hook(lambda module, args, y: by_name.update(first=y.detach()))
    model.second.register_forward_hook(lambda module, args, y: in_order.append(y))
    trainer = gk.Trainer(model, mse, sgd(model))
    for step in range(20):
        x, y = batch()
        with torch.no_grad():
            hidden = F.linear(x, model.first.weight, model.first.bias)
        loss = trainer.step(x, y)
        agree(by_name["first"], hidden)
        agree(F.mse_loss(in_order[-1], y), loss)
        assert len(in_order) == step + 1
        if step % 3:
            by_name.clear()


def test_a_gradient_penalty():
    def loss_fn(model, x, y):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return mse(model, x, y) + slope.square().mean()

    trains_alike("trainer", plain(), loss_fn, *batch())


@both_roads
def test_autocast(road):
    def loss_fn(model, x, y):
        with torch.autocast("cpu", torch.bfloat16):
            result = model(x)
        assert result.dtype == torch.bfloat16
        return F.mse_loss(result.float(), y)

    trains_alike(road, plain(), loss_fn, *batch(), tolerance=1e-2)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(kind):
    model = kind(5, 3, num_layers=2, bidirectional=True, batch_first=True)
    trains_alike("trainer", model, lambda model, x: model(x)[0].square().mean(), torch.randn(4, 9, 5))


@torch.library.custom_op("tests::cube", mutates_args=())
def cube(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


cube.register_fake(torch.empty_like)
cube.register_autograd(
    lambda ctx, dy: 3 * ctx.saved_tensors[0] ** 2 * dy,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def filters_frequencies(self, h):
    spectrum = torch.zeros(7, 4, dtype=torch.cfloat)
    spectrum[:, :2] = torch.fft.rfft(h)[:, :2] * self.gain
    return torch.fft.irfft(spectrum)


LACKING = {
    "cube": lambda self, h: cube(h),
    "linalg_inv": lambda self, h: h @ torch.linalg.inv(h.T @ h + torch.eye(6)),
    "fft_rfft": filters_frequencies,
}


@both_roads
@pytest.mark.parametrize("name", LACKING)
def test_an_operator_that_we_lack_runs_in_pytorch_and_is_reported_once(road, name):
    model = Between(LACKING[name], gain=nn.Parameter(torch.randn(2, dtype=torch.cfloat)))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trains_alike(road, model, mse, *batch())
    assert sum("no kernel" in str(x.message) and name in str(x.message) for x in caught) == 1


def test_an_error_in_a_host_call_changes_nothing():
    model = Between(lambda self, h: self.norm(h) @ torch.linalg.cholesky(-h.T @ h), norm=nn.BatchNorm1d(6))
    before = copy.deepcopy(model)
    with pytest.warns(RuntimeWarning, match="cholesky"), pytest.raises(torch.linalg.LinAlgError):
        gk.Trainer(model, mse, sgd(model)).step(*batch())
    same_state(model, before, 0)


def test_a_distribution_validates_its_arguments_in_every_step():
    def loss_fn(model, x, scale):
        return -torch.distributions.Normal(model(x), scale, validate_args=True).log_prob(torch.zeros(7, 3)).mean()

    model, x = plain(), batch()[0]
    trains_alike("trainer", model, loss_fn, x, torch.ones(3))
    with pytest.raises(ValueError, match="fails one of PyTorch's checks"):
        gk.Trainer(model, loss_fn, sgd(model)).step(x, -torch.ones(3))


UNCAPTURED = {
    "a branch": (lambda self, h: h if h.sum() > 0 else -h, "torch.where"),
    "item": (lambda self, h: h / h.max().item(), "torch.where"),
    "NumPy": (lambda self, h: h * h.detach().numpy().max(), "torch.where"),
    "a mask": (lambda self, h: h + h[h > 0].mean(), "shape of a result"),
    "nonzero": (lambda self, h: h + len(h.nonzero()), "shape of a result"),
    "LayerDrop": (lambda self, h: h if torch.rand([]) < 0.5 else -h, "random number"),
}


@pytest.mark.parametrize("name", UNCAPTURED)
def test_what_cannot_be_captured_raises_at_the_line_and_names_the_way_on(name):
    function, words = UNCAPTURED[name]
    model = Between(function)
    with pytest.raises(gk.Error, match=words) as raised:
        gk.Trainer(model, mse, sgd(model)).step(*batch())
    assert f"test_habits.py:{function.__code__.co_firstlineno}" in str(raised.value)
    assert 'backend="gradkiln"' in str(raised.value)
    assert not torch.compiler.is_compiling()
    if name != "LayerDrop":
        trains_alike("backend", model, mse, *batch())


TRANSFORMS = {
    "torch.func": lambda self, h: torch.func.grad(lambda x: x.sin().sum())(h),
    "cond": lambda self, h: torch.cond(h.sum() > 0, lambda x: x.sin(), lambda x: x.cos(), (h,)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_that_we_lack_raises_or_runs_in_pytorch(name):
    def loss_fn(model, x, y):
        with torch.autocast("cpu", enabled=False):
            return mse(model, x, y)

    model = Between(TRANSFORMS[name])
    with pytest.raises(gk.Error, match=name):
        gk.Trainer(model, loss_fn, sgd(model)).step(*batch())
    with pytest.warns(RuntimeWarning, match="a graph runs in PyTorch"):
        trains_alike("backend", model, loss_fn, *batch())
    assert torch.autocast_increment_nesting() - 1 == torch.autocast_decrement_nesting() == 0


def test_a_gradient_that_would_be_lost_is_refused():
    encoder, model = nn.Linear(5, 5), plain()
    x, y = batch()
    with pytest.raises(gk.Error, match="would get none"):
        gk.Trainer(model, mse, sgd(model)).step(encoder(x), y)
    outside = encoder(x)
    with pytest.raises(gk.Error, match="would get none"):
        gk.Trainer(model, lambda model, y: mse(model, outside, y), sgd(model)).step(y)


def test_weights_that_share_memory_are_refused():
    model = plain()
    model.second.bias.data = model.first.bias.data[:3]
    with pytest.raises(gk.Error, match="shares its memory"):
        gk.Trainer(model, mse, sgd(model)).step(*batch())


@both_roads
def test_manual_seed_repeats_a_run(road):
    model = Between(lambda self, h: F.dropout(h, 0.5) + torch.randn_like(h))
    step, data = stepper(road, model, mse, torch.optim.SGD(model.parameters(), lr=0)), batch()

    def losses(seed):
        torch.manual_seed(seed)
        return [step(*data).item() for _ in range(3)]

    first = losses(1)
    assert len({*first, *losses(2)}) == 6
    assert losses(1) == first
