"""`gk.scan` against the same cells in a plain PyTorch loop."""

import random

import numpy as np
import pytest
import torch
from oracle import OURS, THEIRS, THOROUGHNESS, agree, compare, gradients_of, normal, same_bits, sample, seeds

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.graph.interpreter import evaluate
from gradkiln.jit import cache
from gradkiln.nn import functional as F


def scan(api, cell, states, xs, lengths=None, reverse=False):
    """States, inputs and outputs are tuples."""
    if api is OURS:
        return gk.scan(cell, states, xs, lengths=lengths, reverse=reverse)

    def masked(time, values, others=None):
        if lengths is None:
            return tuple(values)
        running = torch.as_tensor(time < np.asarray(lengths))
        others = others or [torch.zeros_like(value) for value in values]
        return tuple(
            torch.where(running.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(values, others, strict=True)
        )

    emitted = {}
    for time in range(len(xs[0]))[:: -1 if reverse else 1]:
        new, ys = cell(states, masked(time, [x[time] for x in xs]))
        states, emitted[time] = masked(time, new, states), masked(time, ys)
    return states, tuple(map(torch.stack, zip(*(emitted[time] for time in sorted(emitted)), strict=True)))


def everything(api, results):
    return api.lib.cat([x.reshape(-1) for group in results for x in group])


CELLS = {}


def cell(*weights, states=1):
    """Registers a cell on (batch, I) inputs and (batch, H) states. A weight's shape is a formula in B, I and H."""
    return lambda function: CELLS.setdefault(function.__name__, (function, weights, states))


@cell("H,I", "H,H", "H,")
def elman(api, x, h, w, u, b):
    h = (api.F.linear(x, w, b) + api.F.linear(h, u)).tanh()
    return (h,), (h,)


@cell("4*H,I", "4*H,H", "4*H,", states=2)
def lstm(api, x, h, c, w, u, b):
    i, f, g, o = (api.F.linear(x, w) + api.F.linear(h, u, b)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * c.tanh()
    return (h, c), (h,)


@cell("I+H,4*H", "4*H,", states=2)
def lstm_on_joined_operands(api, x, h, c, w, b):
    i, f, g, o = (api.lib.cat([x, h], 1) @ w + b).view(len(x), 4, -1).unbind(1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return (o.sigmoid() * c.tanh(), c), (c,)


@cell("4*H,I", "4*H,H", "4*H,", "H,", states=2)
def normalised_lstm(api, x, h, c, w, u, gain, cell_gain):
    norm = lambda v, gain: api.F.layer_norm(v, v.shape[1:], gain, eps=0.1)  # noqa: E731
    i, f, g, o = (norm(api.F.linear(x, w), gain) + norm(api.F.linear(h, u), None)).chunk(4, 1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    h = o.sigmoid() * norm(c, cell_gain).tanh()
    return (h, c), (h,)


@cell("3*H,I", "3*H,H", "3*H,")
def gru(api, x, h, w, u, b):
    (xr, xz, xn), (hr, hz, hn) = api.F.linear(x, w).chunk(3, 1), api.F.linear(h, u, b).chunk(3, 1)
    z = (xz + hz).sigmoid()
    h = (1 - z) * (xn + (xr + hr).sigmoid() * hn).tanh() + z * h
    return (h,), ()


@cell("I,H", "H,H", "H,H", "H,H")
def gru_from_separate_layers(api, x, h, w, uz, ur, un):
    z, r = (x @ w + h @ uz).sigmoid(), (h @ ur).sigmoid()
    h = z * h + (1 - z) * (x @ w + (r * h) @ un).tanh()
    return (h,), (h, z)


@cell("I,H", "H,H", "H,5", "5,")
def with_a_head(api, x, h, w, u, head, bias):
    h = (x.tanh() @ w + h @ u).tanh()
    return (h,), ((h @ head + bias).log_softmax(1), h.sum(1))


@cell("I,H", "B,3,H", "H,H")
def attending(api, x, h, w, memory, u):
    weights = (memory @ h.unsqueeze(2)).softmax(1)
    h = (x @ w + (weights.transpose(1, 2) @ memory).squeeze(1) @ u).tanh()
    return (h,), (weights,)


@cell("I,H", "H,H", "B,H")
def mixing_rows(api, x, h, w, u, offsets):
    h = (x @ w + (h - h.mean(0)) @ u + offsets).tanh()
    return (h,), (h,)


@cell("I,H", "B,H", states=3)
def passing_states_on(api, x, a, b, c, w, constant):
    return (b, x @ w + a, constant * 2), (c, x, constant)


@cell("I,H", "H,H", states=2)
def linear_and_summing(api, x, h, total, w, u):
    return (h @ u + x @ w, total + h), ()


@cell("I,H", "7,H")
def looking_up(api, x, h, w, table):
    h = (x @ w + api.F.embedding(h.argmax(1) % 7, table) + api.F.embedding(x.argmax(1) % 7, table)).tanh()
    return (h,), (h,)


@cell("2,1,3", "1,2,3", "I,H")
def convolving(api, x, h, first, second, w):
    wide = api.F.conv1d((x @ w).unsqueeze(1), first, padding=1) + api.F.conv1d(h.unsqueeze(1), first, padding=1)
    h = api.F.conv1d(wide.tanh(), second, padding=1).squeeze(1)
    return (h,), (wide,)


@cell("I,H", "H,H")
def nested(api, x, h, w, u):
    inner = lambda s, v: (((s[0] @ u + v[0] * h).tanh(),), s)  # noqa: E731
    (last,), (seen,) = scan(api, inner, (h,), (api.lib.stack([x @ w, -h, h]),))
    return (last,), (seen.sum(0),)


def operands(name, steps, batch, width, dtype=np.float64):
    _, weights, states = CELLS[name]
    sizes = {"B": batch, "I": width // 2 + 2, "H": width}
    shapes = [(steps, batch, sizes["I"]), *[(batch, width)] * states, *(eval(shape, sizes) for shape in weights)]
    return [normal(*shape, seed=n, dtype=dtype) * (1 if n <= states else width**-0.5) for n, shape in enumerate(shapes)]


def running(name, lengths, reverse):
    function, _, count = CELLS[name]

    def run(api, xs, *rest):
        step = lambda states, x: function(api, *x, *states, *rest[count:])  # noqa: E731
        return everything(api, scan(api, step, rest[:count], (xs,), lengths, reverse))

    return run


SETTINGS = {
    "dense": (4, 3, 16, None, False),
    "ragged": (5, 9, 19, [3, 0, 2, 4, 4, 1, 3, 2, 3], False),
    "ragged in reverse": (3, 3, 8, [2, 3, 0], True),
    "one row": (4, 1, 5, [3], True),
}


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (name, setting)
        for a, name in enumerate(CELLS)
        for b, setting in enumerate(SETTINGS)
        if THOROUGHNESS > 1 or name == "lstm" or (a + b) % 2
    ],
)
def test_values_and_gradients(name, setting):
    *sizes, lengths, reverse = SETTINGS[setting]
    compare(running(name, lengths, reverse), *operands(name, *sizes), tolerance=1e-10)


def random_case(seed):
    rng = random.Random(seed)
    steps, batch, width = rng.choice([1, 2, 5]), rng.choice([1, 2, 4, 13]), rng.choice([1, 4, 16, 21])
    lengths = rng.choice([None, *[[rng.randint(0, steps) for _ in range(batch)]] * 2])
    reverse, count, mixes = rng.random() < 0.5, rng.randint(1, 3), rng.random() < 0.25

    def function(api, xs, w, u, wide, bias, field, *states):
        def step(states, x):
            rng, values = random.Random(seed), [*x, *states]

            def gates(a, b):
                first, second, third = rng.sample((a @ wide + b.repeat(1, 3)).chunk(3, 1), 3)
                return first.sigmoid() * second + rng.choice([third, b])

            choices = [
                lambda a, b: a + b,
                lambda a, b: a * b.sigmoid(),
                lambda a, b: a @ w + b,
                lambda a, b: api.F.linear(a, u, bias).tanh(),
                lambda a, b: a @ w + a @ u,
                lambda a, b: (api.lib.cat([a, b, field], 1) @ wide.T).tanh(),
                lambda a, b: a * field + bias,
                lambda a, b: a.softmax(1) + b.mean(1, True),
                lambda a, b: api.lib.cat([a[:, 1:], b[:, :1]], 1),
                lambda a, b: a.cumsum(1).tanh() + b.flip(1),
                lambda a, b: (a.unsqueeze(2) * b.unsqueeze(1) * w).sum(1).tanh(),
                lambda a, b: a.detach() * b.tanh(),
                lambda a, b: (w @ a.T).T,
                gates,
                *[lambda a, b: a - b.mean(0), lambda a, b: (a @ b.T).softmax(1) @ b] * mixes,
            ]
            for _ in range(rng.randint(2, 9)):
                values.append(rng.choice(choices)(rng.choice(values[-3:]), rng.choice(values)))
            new = (values[-1].tanh(), *rng.choices(values, k=count - 1))
            return new, tuple(rng.choices(values, k=rng.randint(0, 2)))

        # Each operand is used outside too, so that each has a gradient.
        outside = [x.sum() for x in (xs, w, u, wide, bias, field, *states)]
        return everything(api, [*scan(api, step, states, (xs,), lengths, reverse), outside])

    square, rows = (width, width), (batch, width)
    shapes = [(steps, *rows), square, square, (width, 3 * width), (width,), rows, *[rows] * count]
    return function, [normal(*shape, seed=n, dtype=np.float64) * width**-0.5 for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", seeds(6))
def test_random_cells(seed):
    function, arrays = random_case(seed)
    compare(function, *arrays, tolerance=1e-9)


def with_penalty(function):
    def penalised(api, *tensors):
        slopes = api.lib.autograd.grad(function(api, *tensors).sin().sum(), tensors, create_graph=True)
        return everything(api, [slopes])

    return penalised


@pytest.mark.parametrize(("name", "setting"), [("lstm", "ragged"), ("nested", "dense"), ("gru", "ragged in reverse")])
def test_gradients_of_gradients(name, setting):
    *sizes, lengths, reverse = SETTINGS[setting]
    compare(with_penalty(running(name, lengths, reverse)), *operands(name, *sizes), tolerance=1e-9, eager=False)


@pytest.mark.parametrize("seed", seeds(2))
def test_gradients_of_gradients_of_random_cells(seed):
    function, arrays = random_case(1000 + seed)
    compare(with_penalty(function), *arrays, tolerance=1e-8, eager=False)


@pytest.mark.parametrize("name", ["lstm", "nested", "normalised_lstm"])
def test_the_interpreter_runs_loops_and_their_gradients(name, monkeypatch):
    graphs = []
    monkeypatch.setattr(cache, "Program", lambda graph, inputs, *_: graphs.append((graph, inputs)))
    function, arrays = with_penalty(running(name, [3, 0, 2], True)), operands(name, 3, 3, 4)
    gk.compile(lambda *xs: function(OURS, *xs))._function.prepare("call", tuple(map(gk.tensor, arrays)), {})
    ((graph, inputs),) = graphs
    (got,) = evaluate(graph.phases[0].outputs, dict(zip(inputs, arrays, strict=True)))
    agree(got, function(THEIRS, *(torch.tensor(array, requires_grad=True) for array in arrays)), 1e-10)


@pytest.mark.parametrize("name", sample(["lstm", "normalised_lstm", "mixing_rows", "with_a_head"], 2))
def test_more_padding_changes_nothing(name):
    lengths, (xs, *rest) = [3, 0, 2, 1], operands(name, 3, 4, 6)
    padded = np.where((np.arange(7)[:, None] < lengths)[..., None], np.pad(xs, [(0, 4), (0, 0), (0, 0)]), np.nan)
    function, _, count = CELLS[name]

    def total(api, xs, *rest):
        step = lambda states, x: function(api, *x, *states, *rest[count:])  # noqa: E731
        return sum(x.sin().sum() for group in scan(api, step, rest[:count], (xs,), lengths, True) for x in group)

    (short, short_gradients), (long, long_gradients) = (gradients_of(total, [x, *rest], 1.0) for x in (xs, padded))
    agree(long, short, 1e-12)
    agree(long_gradients.pop(0), np.pad(short_gradients.pop(0), [(0, 4), (0, 0), (0, 0)]), 1e-12)
    for number, gradient in short_gradients.items():
        agree(long_gradients[number], gradient, 1e-12)


@pytest.mark.parametrize(("steps", "batch", "width"), [(70, 61, 24), (3, 7, 333), (1100, 3, 5)])
def test_sizes_that_take_several_blocks(steps, batch, width):
    lengths = np.random.default_rng(0).integers(steps + 1, size=batch)
    compare(running("lstm", lengths, False), *operands("lstm", steps, batch, width, np.float32), eager=False)


def trainer_for(name, steps, batch=5, width=32, **options):
    function, _, count = CELLS[name]
    xs, *rest = operands(name, steps, batch, width, np.float32)

    def loss_fn(model, xs, lengths=None):
        step = lambda states, x: function(OURS, x, *states, *model)  # noqa: E731
        return everything(OURS, gk.scan(step, tuple(rest[:count]), xs, lengths=lengths)).square().mean()

    model = nn.ParameterList(map(nn.Parameter, rest[count:]))
    return gk.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.1), **options), xs


def kernels_in_loops(trainer, *batch):
    """For each loop, the names of its kernels."""
    loops, inside = [], False
    for command in trainer._step.prepare("step", batch, {}).program._schedule.commands:
        if hasattr(command, "ends"):
            inside = not command.ends
            loops += [[]] * inside
        elif inside:
            loops[-1].append(command)
    return loops


@pytest.mark.parametrize("lengths", [None, np.arange(5)])
@pytest.mark.parametrize(("name", "gates"), [("elman", 1), ("lstm", 4), ("lstm_on_joined_operands", 4), ("gru", 3)])
def test_a_step_is_one_kernel_that_holds_only_the_recurrent_product(name, gates, lengths):
    trainer, xs = trainer_for(name, 6)
    (forward,), (backward,) = kernels_in_loops(trainer, xs, lengths)
    assert forward.flops == backward.flops == 2 * 6 * 5 * 32 * gates * 32
    assert "tanh" in forward.name


def test_code_does_not_grow_with_the_length():
    def code_size(steps):
        trainer, xs = trainer_for("normalised_lstm", steps)
        launches = trainer._step.prepare("step", (xs,), {}).program._schedule.launches
        return sum(len(launch.source) for launch in launches)

    assert code_size(50_000) < 1.5 * code_size(500)


def test_lengths_are_data_and_results_do_not_depend_on_threads():
    states = []
    for threads in (1, 2, 5):
        trainer, xs = trainer_for("lstm", 9, 40, 150, device=gk.Device("cpu", threads))
        for seed in range(3):
            trainer.step(xs, lengths=np.random.default_rng(seed).integers(10, size=40).tolist())
        trainer.step(xs, lengths=[0] * 40)
        assert trainer._step._whole._traces == 1
        states.append(trainer.model.state_dict())
    same_bits(*states[:2])
    same_bits(*states[1:])


def test_a_profile_times_the_kernels_of_a_loop():
    trainer, xs = trainer_for("gru", 6)
    profile = trainer.profile(xs, np.arange(5) + 1)
    assert [kernel.name for kernel in profile.kernels] == [k.name for k in trainer.plan(xs, np.arange(5)).kernels]
    assert all(kernel.seconds > 0 for kernel in profile.kernels)


@pytest.mark.parametrize("length", [-1, 7, 2**40])
def test_a_bad_length_is_named_and_changes_no_weight(length):
    trainer, xs = trainer_for("elman", 6)
    before = trainer.model.state_dict()
    with pytest.raises(
        gk.Error, match=rf"between 0 and the 6 steps of the input, but one is {length}\b(?s:.*)test_scan"
    ):
        trainer.step(xs, np.array([1, 2, length, 0, 6]))
    same_bits(before, trainer.model.state_dict())


def test_a_bad_index_in_a_cell_is_named_unless_it_is_padding():
    table = normal(4, 3)

    def total(tokens, lengths):
        return gk.scan(lambda s, x: (s + F.embedding(x, table), None), gk.zeros(2, 3), tokens, lengths=lengths)[0]

    function, tokens = gk.compile(total), np.array([[0, 1], [2, 9], [-7, 3]])
    agree(function(tokens, np.array([2, 1])), np.stack([table[0] + table[2], table[1]]))
    with pytest.raises(gk.Error, match=r"\b9\b"):
        function(tokens, np.array([2, 3]))


def test_draws_differ_between_steps_and_the_gradient_sees_the_same():
    def dropped(x):
        ys = gk.scan(lambda s, v: (s, F.dropout(v, 0.5) @ gk.eye(64)), None, x)[1]
        return ys, gk.autograd.grad(ys.sum(), x)[0]

    function, x = gk.compile(dropped), np.ones((8, 5, 64))
    ys, slopes = map(np.asarray, function(x))
    assert len({y.tobytes() for y in ys}) == 8 and 0.4 < (ys == 0).mean() < 0.6
    agree(slopes, ys)
    assert not np.array_equal(function(x)[0], ys)


def test_attention_in_a_cell_drops_other_weights_in_each_step():
    def attend(x):
        return gk.scan(lambda s, _: (s, F.scaled_dot_product_attention(x, x, x, dropout_p=0.5)), None, gk.arange(4))[1]

    assert len({y.tobytes() for y in gk.compile(attend)(normal(1, 2, 9, 4)).numpy()}) == 4


def test_a_custom_gradient_and_autograd_inside_a_cell():
    class Halving(gk.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = x.cos() / 2
            return x.sin()

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.slope

    def function(api, xs, h):
        def step(states, x):
            v = states[0] + x[0]
            if api is OURS:
                v = Halving.apply(v) + gk.autograd.grad(v.square().sum(), v, create_graph=True)[0]
            else:
                v = (v.sin() + v.sin().detach()) / 2 + 2 * v
            return (v,), (v,)

        return everything(api, scan(api, step, (h,), (xs,), [3, 1]))

    compare(function, normal(3, 2, 5), normal(2, 5), eager=False)


@pytest.mark.parametrize("compiled", [False, True])
def test_nested_containers_other_types_and_empty_sizes(compiled):
    def count(xs, start):
        def step(state, x):
            new = {"seen": state["seen"] | x[1], "sum": state["sum"] + x[0], "none": None, "empty": state["empty"]}
            return new, [new["sum"].long(), None, x[0].half()]

        return gk.scan(step, {"sum": start, "seen": False, "none": None, "empty": gk.zeros(0, 2)}, (xs, xs > 2))

    function = gk.compile(count) if compiled else count
    state, (sums, nothing, halves) = function(gk.tensor([1.0, 3.0, 2.0]), 0.5)
    assert (state["sum"].item(), state["seen"].item(), state["none"], state["empty"].shape) == (6.5, True, None, (0, 2))
    assert (sums.tolist(), nothing, halves.tolist(), halves.dtype) == ([1, 4, 6], None, [1, 3, 2], gk.float16)
    state, (sums, *_) = function(gk.zeros(0), 0.5)
    assert (state["sum"].item(), sums.shape) == (0.5, (0,))


def test_half_precision_states():
    def function(api, xs, h, u):
        step = lambda states, x: ((h := (x[0] + states[0] @ u.half()).tanh(),), (h,))  # noqa: E731
        return everything(api, scan(api, step, (h.half(),), (xs.half(),), [4, 0, 2])).float()

    compare(function, normal(4, 3, 20), normal(3, 20), normal(20, 20) / 5, tolerance=1e-2)


def changes_an_outer_tensor(x):
    total = gk.zeros(2, 3)
    return gk.scan(lambda s, v: (s, total.add_(v)), None, x)


def leaks_a_tensor(x):
    seen = []
    gk.scan(lambda s, v: (seen.append(v * 2), None), None, x)
    return seen[0] + 1


def differentiates_an_outer_tensor(x):
    return gk.scan(lambda s, v: (s * v, gk.autograd.grad(s.sum(), x)), x[0], x)


NORM = nn.BatchNorm1d(3)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: gk.scan(lambda s, v: s, x[0], x), r"must return \(state, y\), but this one returns a Tensor"),
        (lambda x: gk.scan(lambda s, v: (s[0], v), x[0], x), r"float32\[2, 3\], but returns float32\[3\]"),
        (lambda x: gk.scan(lambda s, v: (s.double(), v), x[0], x), r"but returns float64\[2, 3\]"),
        (lambda x: gk.scan(lambda s, v: (s, v), None, (x, x[1:])), "same number of steps"),
        (lambda x: gk.scan(lambda s, v: (s, v), x, None), "needs a tensor there"),
        (lambda x: gk.scan(lambda s, v: (s, v), None, x, lengths=[1]), "each of 2 sequences"),
        (lambda x: gk.scan(lambda s, v: (s, v), None, x, lengths=[1.0, 2.0]), "lengths must be integers"),
        (lambda x: gk.scan(lambda s, v: (s, v), x, x, lengths=[1, 2]), "each state of a cell needs the batch of 2"),
        (lambda x: gk.scan(lambda s, v: (s, v.T), None, x, lengths=[1, 2]), "each output of a cell needs the batch"),
        (lambda x: gk.scan(lambda s, v: (s, NORM(v)), None, x), "running mean, cannot be changed inside the cell"),
        (changes_an_outer_tensor, "from outside cannot be changed in place"),
        (leaks_a_tensor, "has no value outside it"),
        (differentiates_an_outer_tensor, "only inputs that come from the cell"),
    ],
)
def test_errors(function, message):
    with pytest.raises(gk.Error, match=message + r"(?s:.*)test_scan\.py"):
        gk.compile(function)(normal(4, 2, 3))


def random_program(seed):
    """Several scans, some nested, that share inputs and weights with work outside them."""
    steps, batch, width = (random.Random(seed + n).choice([1, 2, 4, 16]) for n in (0.1, 0.2, 0.3))

    def function(api, x, w, u, bias, first):
        rng, lib = random.Random(seed), api.lib
        sequences, weights, starts, results = [x], [w, u, w.T, w.tanh()], [first, bias.expand(batch, width)], []

        def some_lengths(most):
            return rng.choice([None, *[[rng.randint(0, most) for _ in range(batch)]] * 2])

        def cell_for(seed, w, u, context, inner_lengths):
            def inner(a, b):
                step = lambda s, v: (((s[0] @ u + v[0] @ w * a).tanh(),), (s[0] @ w,))  # noqa: E731
                (last,), (seen,) = scan(api, step, (b,), (context[:1].repeat(2, 1, 1),), inner_lengths, seed > 0.5)
                return last + seen.mean(0)

            choices = [
                lambda a, b: a @ w + b @ u + bias,
                lambda a, b: lib.cat([a, b], 1) @ lib.cat([w, u]),
                lambda a, b: lib.einsum("tb,tbh->bh", lib.einsum("tbh,bh->tb", context, a).softmax(0), context),
                lambda a, b: api.F.scaled_dot_product_attention(a[:, None], *[context.transpose(0, 1)] * 2)[:, 0] + b,
                lambda a, b: api.F.linear(lib.stack([a, b]), w, bias).tanh().sum(0),
                lambda a, b: (w @ a.T + bias[:, None]).T,
                lambda a, b: api.F.layer_norm(a, (width,), bias, bias, 0.1),
                lambda a, b: (a @ bias)[:, None] * b,
                lambda a, b: w[a.argmax(1)] + b,
                *[inner] * 2,
            ]

            def step(states, xs):
                rng, values = random.Random(seed), [*xs, *states]
                for _ in range(rng.randint(1, 4)):
                    values.append(rng.choice(choices)(rng.choice(values[-3:]), rng.choice(values)))
                return (values[-1].tanh(), rng.choice(values)), (rng.choice(values),)

            return step

        for _ in range(rng.randint(1, 3)):
            step = cell_for(rng.random(), *rng.choices(weights, k=2), rng.choice(sequences), some_lengths(2))
            inputs = tuple(rng.choices(sequences, k=2))
            states, (ys,) = scan(
                api, step, tuple(rng.choices(starts, k=2)), inputs, some_lengths(steps), rng.random() < 0.5
            )
            results += rng.sample([*states, ys, ys[-1], ys @ w, inputs[0].flatten(0, 1).sin()], 2)
            sequences.append(ys.tanh())
            starts.append(states[0])
        return everything(api, [results, [each.sin().sum() for each in (x, w, u, bias, first)]])

    shapes = [(steps, batch, width), (width, width), (width, width), (width,), (batch, width)]
    return function, [normal(*shape, seed=n, dtype=np.float64) * 0.4 for n, shape in enumerate(shapes)]


@pytest.mark.parametrize("seed", seeds(3))
def test_random_programs(seed):
    function, arrays = random_program(seed)
    compare(function, *arrays, tolerance=1e-8, eager=False)


@pytest.mark.parametrize("lengths", [None, [3, 1]])
def test_a_state_that_only_an_inner_loop_reads_passes_its_gradient_on(lengths):
    def function(api, xs, w):
        def outer(context, words):
            inner = lambda s, word: ((((s[0] + context[0]) @ w + word[0] @ w).tanh(),), ())  # noqa: E731
            last, _ = scan(api, inner, (api.lib.zeros(2, 5),), words, lengths)
            return last, last

        return scan(api, outer, (api.lib.zeros(2, 5),), (xs,))[1][0]

    compare(function, normal(4, 3, 2, 5), normal(5, 5) / 2, eager=False)


def test_work_beside_a_ragged_product_is_done_for_all_rows():
    layer, x = nn.RNN(64, 64), normal(200, 4, 64)
    function = gk.compile(
        lambda x, lengths: (layer(x, lengths=lengths)[0], x.flatten(0, 1).tanh(), x.flatten(0, 1).sum(0))
    )
    _, squashed, total = function(x, np.array([5, 0, 9, 1]))
    agree(squashed, np.tanh(x).reshape(800, 64))
    agree(total, x.sum((0, 1)))


def test_a_cell_that_mixes_rows_stops_at_the_longest():
    def total(api, xs, w):
        step = lambda s, x: ((h := s[0].mean(0) + x[0] @ w / (x[0] @ w).square().sum().sqrt(),), (h,))  # noqa: E731
        return scan(api, step, (gk.zeros(2, 4),), (xs,), [3, 2])[1][0].sum()

    xs, w = normal(5, 2, 4), normal(4, 4)
    agree(*(gradients_of(total, [x, w], 1.0)[1][1] for x in (xs, xs[:3])), 1e-6)


def test_finished_rows_are_not_checked():
    def last(tokens):
        def step(previous, token):
            F.embedding(previous, np.ones((7, 4)))
            return token, None

        return gk.scan(step, gk.tensor([0, 0]), tokens, lengths=[3, 1], reverse=True)[0]

    assert gk.compile(last)(np.array([[1, 2], [3, -100], [4, -100]])).tolist() == [1, 2]


def test_long_inference_needs_little_more_memory_than_its_input():
    x = np.empty((10_000, 32, 16), np.float32)
    assert gk.compile(nn.LSTM(16, 256, last_step_only=True)).plan(x).memory.arena < 1.2 * x.nbytes
