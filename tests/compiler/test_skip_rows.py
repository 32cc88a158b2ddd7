"""Rows that cannot reach a result are skipped, and the results stay those of the full computation."""

import copy
import functools
import itertools
import math
import random

import numpy as np
import pytest
from oracle import agree, gpu, normal, same_bits, sample, seeds
from symbolic import compiled_agrees, trace_dynamic

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.compiler.masks import algebra
from gradkiln.compiler.passes import skip_rows
from gradkiln.compiler.passes.decompose import decompose
from gradkiln.compiler.passes.simplify import simplify
from gradkiln.graph.graph import Graph, Phase, input_node
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import ancestors
from gradkiln.nn import functional as F
from gradkiln.ops.attention import AttentionOptions, attention
from gradkiln.ops.constants import fill
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.ragged import RaggedMatmul
from gradkiln.tensors.tensor import apply

WIDTH, HEADS, LOWEST = 12, 2, float(np.finfo(np.float64).min)
FIXED, VARYING = "... .. .. .. ..", "bt. .. .. bt bt"
LENGTHS = np.array([9, 4, 7, 1, 6])
REAL = np.arange(9) < LENGTHS[:, None]
LABELS = np.where(REAL, np.arange(45).reshape(5, 9) % WIDTH, -100)


@pytest.fixture(autouse=True)
def small_programs_skip_too(monkeypatch):
    monkeypatch.setattr(skip_rows, "MIN_FLOPS", 1)


def written_out(q, k, v, mask, is_causal=False, dropout_p=0):
    scores = q @ k.mT / 3
    if is_causal:
        scores = scores.masked_fill(distances(scores[:, 0]) < 0, LOWEST)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.masked_fill(~mask, LOWEST)
    return F.dropout(scores.softmax(-1), dropout_p) @ v


def attend(x, weights, mask=None, attention=F.scaled_dot_product_attention, **options):
    q, k, v = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in (x @ weights).chunk(3, -1))
    if options.pop("trains_bias", False):
        mask = mask + distances(x) * weights[0, 0]
    return attention(q, k, v, mask, **options).transpose(1, 2).flatten(2)


def unit(x):
    """This makes NaN of a skipped row, so any leak shows."""
    return x / x.square().sum(-1, keepdim=True).sqrt()


def additive(mask):
    return (1 - mask.double()) * LOWEST


def distances(real):
    places = gk.arange(real.shape[1])
    return places[:, None] - places


MASKS = {
    "padding": lambda real: {"mask": real[:, None, None]},
    "additive": lambda real: {"mask": additive(real[:, None, None])},
    "causal": lambda real: {"is_causal": True},
    "both": lambda real: {"mask": real[:, None, None] & (distances(real) >= 0)},
    "window": lambda real: {"mask": real[:, None, None] & (distances(real).abs() <= 1)},
    "left": lambda real: {"mask": additive(real.flip(1)[:, None, None]), "is_causal": True},
    "soft": lambda real: {"mask": (1 - real[:, None, None].double()) * -2},
    "none": lambda real: {},
    "trained": lambda real: {"mask": additive(real[:, None, None]), "trains_bias": True},
}
MASKS |= {
    f"{name}, written out": lambda real, name=name: {"attention": written_out, **MASKS[name](real)} for name in MASKS
}
ENDS = {
    "labels": lambda y, real, labels: F.cross_entropy(y.flatten(0, 1), labels.flatten()),
    "shifted": lambda y, real, labels: F.cross_entropy(y[:, :-1].flatten(0, 1), labels[:, 1:].flatten()),
    "classes second": lambda y, real, labels: F.cross_entropy(y.transpose(1, 2), labels, label_smoothing=0.1),
    "first": lambda y, real, labels: y[:, 0].tanh(),
    "last": lambda y, real, labels: y[gk.arange(y.shape[0]), real.sum(1) - 1],
    "mean": lambda y, real, labels: (y * real[..., None]).sum(1) / real.sum(1, keepdim=True),
    "filled": lambda y, real, labels: y.masked_fill(~real[..., None], -5).amax(1),
    "zeroed": lambda y, real, labels: y * real[..., None].double(),
    "all": lambda y, real, labels: y,
}


def encoder(masks, end):
    def function(x, weights, square, real, labels):
        for mask in masks:
            x = x + unit(attend(F.layer_norm(x, WIDTH), weights, **MASKS[mask](real)) @ square + 0.1)
            x = x + unit(F.gelu(x @ square.T) @ square)
        return ENDS[end](x @ square, real, labels)

    return function


def random_program(seed):
    def function(x, weights, square, real, labels):
        rng, values = random.Random(seed), [x @ square]
        masks = rng.sample(list(MASKS), 2)
        steps = [
            lambda a, b: unit(a @ square),
            lambda a, b: (a.flatten(0, 1) @ square.T).reshape(a.shape) + square[0],
            lambda a, b: (a.transpose(0, 1) @ square).transpose(0, 1),
            lambda a, b: (square @ a.flatten(0, 1).T).T.reshape(a.shape),
            lambda a, b: attend(a, weights, **MASKS[rng.choice(masks)](real)),
            lambda a, b: attend(a, weights, **MASKS[masks[0]](real), dropout_p=0.25) + b,
            lambda a, b: a * b.tanh() * square[1],
            lambda a, b: F.layer_norm(a + b, WIDTH, square[2], square[3]),
            lambda a, b: F.dropout(a, 0.3).softmax(-1) / (b.square() + 1),
            lambda a, b: gk.cat([-a[..., 6:], b[..., :6]], -1),
            lambda a, b: gk.cat([a[:, :1], b[:, :-1]], 1),
            lambda a, b: gk.where(real[..., None], a, b),
            lambda a, b: a * (labels > 3)[..., None] + b[:, :1],
            lambda a, b: rng.choice([a.flip(1), a.cumsum(1), a.cumsum(2), a - a.mean(0), a.sort(-1)[0]]),
        ]
        for _ in range(rng.randint(3, 9)):
            values.append(rng.choice(steps)(values[-1], rng.choice(values)))
        return ENDS[rng.choice(list(ENDS))](values[-1] @ square, real, labels)

    return function


def arrays(real=REAL, labels=LABELS):
    shapes = (*real.shape, WIDTH), (WIDTH, 3 * WIDTH), (WIDTH, WIDTH)
    return [*(normal(*shape, dtype=np.float64) / 2 for shape in shapes), real, labels]


def skipping(traced):
    """The same trace, after the pass."""
    changed = copy.copy(traced)
    changed.results = skip_rows.skip_rows(simplify(decompose(Graph([Phase(traced.results)])))).phases[0].outputs
    return changed


def counts_of(traced, given):
    """How many rows each matmul takes, in order."""
    probe = skipping(traced)
    matmuls = [x for x in ancestors(probe.results) if isinstance(x.op, Matmul) and len(x.inputs[1].shape) == 2]
    probe.results = [x.inputs[2] for x in matmuls if isinstance(x.op, RaggedMatmul)]
    counts = iter(probe.run(given))
    return [int(next(counts)) if isinstance(x.op, RaggedMatmul) else "all" for x in matmuls]


def agrees_in_full(traced, given):
    for got, expected in zip(skipping(traced).run(given), traced.run(given), strict=True):
        agree(np.where(np.isnan(expected), expected, got), expected, 1e-9)  # NaN in a skipped row does not spread.


@pytest.mark.parametrize(
    ("masks", "end", "counts"),
    [
        (["padding"] * 3, "labels", {27}),
        (["additive"] * 2, "mean", {27}),
        (["padding"] * 2, "zeroed", {27}),
        (["padding"] * 2, "filled", {27}),
        (["causal"] * 2, "classes second", {27}),
        (["both"] * 2, "shifted", {22}),
        (["padding"] * 2, "first", {5, 27}),
        (["both"] * 2, "last", {5, 27}),
        (["causal"] * 2, "first", {5}),
        (["window"] * 3, "first", {5, 27}),
        (["window", "padding"] * 5, "first", {5, 27}),
        (["padding, written out"] * 2, "first", {5, 27}),
        (["trained"] * 2, "labels", {27}),
        (["none"] * 2, "first", {5, "all"}),
        (["soft"] * 2, "labels", {27, "all"}),
        (["padding"] * 2, "all", {"all"}),
    ],
)
@pytest.mark.parametrize("axes", sample([VARYING, FIXED], 2))
def test_products_take_only_the_rows_that_count(masks, end, counts, axes):
    traced = trace_dynamic(encoder(masks, end), arrays(), axes)
    assert set(counts_of(traced, arrays())) == counts
    agrees_in_full(traced, arrays())


def test_layers_share_their_orders_of_rows():
    def orders(depth):
        results = skipping(trace_dynamic(encoder(["window", "both"] * depth, "first"), arrays(), FIXED)).results
        return len({x.inputs[2] for x in ancestors(results) if isinstance(x.op, RaggedMatmul)})

    assert orders(2) == orders(5) <= 6


def test_layers_may_differ_in_their_numbers_of_heads():
    def function(x, weights, square, real, labels):
        for heads in (2, 3):
            slopes = gk.arange(heads)[:, None, None].double()
            bias = gk.where(real[:, None, None], slopes * distances(real), LOWEST)
            q, k, v = (part.unflatten(-1, (heads, -1)).transpose(1, 2) for part in (x @ weights).chunk(3, -1))
            x = F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).flatten(2)
        return x[:, 0]

    traced = trace_dynamic(function, arrays(), FIXED)
    assert set(counts_of(traced, arrays())) == {27}
    agrees_in_full(traced, arrays())


def test_replaced_scores_count_if_the_others_are_lower_still():
    """Imported models replace future scores by -1e9, and add less to padding. Left padding then sees the future."""

    def imported(*operands):
        settings = AttentionOptions(1.0, causal=False, drops=False, replaces=True)
        return attention([*operands[:4], fill(0, (), gk.int64), fill(0, (), gk.float64), operands[4]], settings)

    def replacing(q, k, v, real):
        future = (distances(real) < 0).expand(5, HEADS, 9, 9)
        return apply(imported, q, k, v, gk.where(real[:, None, None], future.double() * -1e9, LOWEST), future)

    def function(x, weights, square, real, labels):
        return attend(x, weights, real.flip(1), replacing)[:, 0]

    traced = trace_dynamic(function, arrays(), FIXED)
    for got, expected in zip(skipping(traced).run(arrays()), traced.run(arrays()), strict=True):
        agree(got, expected, 1e-9)


@pytest.mark.parametrize("resets", [False, True])
def test_an_unrolled_loop_gets_no_masks_for_single_steps(resets, monkeypatch):
    monkeypatch.setattr(skip_rows, "MIN_SHARE", 0.1)

    def function(x, weights, square, real, labels):
        state = x[:, 0]
        for step in range(x.shape[1]):
            goes_on = real[:, step, None]
            new = ((state * goes_on if resets else state) @ square + x[:, step]).tanh()
            state = new if resets else gk.where(goes_on, new, state)
        return state + ENDS["labels"](x @ weights, real, labels)

    traced = trace_dynamic(function, arrays(), FIXED)
    assert len({x.inputs[2] for x in ancestors(skipping(traced).results) if isinstance(x.op, RaggedMatmul)}) == 1
    agrees_in_full(traced, arrays())


def test_a_term_has_a_bounded_length():
    masks = [algebra.mask_of(algebra.Literal.of(input_node((3,), gk.bool))) for _ in range(50)]
    (term,) = functools.reduce(algebra.intersection, masks)
    assert 1 < len(term) < 10


@pytest.mark.parametrize("seed", sample(seeds(150), 9))
def test_random_programs_agree_with_the_full_computation(seed, monkeypatch):
    monkeypatch.setattr(skip_rows, "MIN_SHARE", (0, 0.01, 0.2)[seed % 3])
    rng = np.random.default_rng(seed)
    traced = trace_dynamic(random_program(seed), arrays(), (FIXED, VARYING)[seed % 2])
    for real in (REAL, (rng.random(REAL.shape) < 0.5) | (np.arange(9) == seed % 9)):
        agrees_in_full(traced, arrays(real, np.where(rng.random(REAL.shape) < 0.3, -100, LABELS)))


@pytest.mark.parametrize(("seed", "on_gpu"), [(x, y) for x in sample(seeds(6), 6) for y in sample([False, True], 2)])
def test_compiled_at_run_time_sizes(seed, on_gpu):
    function = random_program(seed) if seed else encoder(["both"], "labels")
    compiled_agrees(trace_dynamic(function, arrays()), function, arrays(), device=gpu() if on_gpu else "cpu")


@pytest.mark.parametrize("on_gpu", sample([False, True], 2))
def test_padding_is_never_multiplied(on_gpu):
    gk.manual_seed(0)
    start, rng = nn.Sequential(nn.Linear(70, 133), nn.GELU(), nn.Linear(133, 5)), np.random.default_rng(0)
    labels = np.where(np.arange(101) < np.array([[101], [0], [37]]), rng.integers(5, size=(3, 101)), -100)
    x, kept = normal(3, 101, 70), labels >= 0

    def trained(x, labels, device):
        model = copy.deepcopy(start)

        def loss_fn(model, x, labels):
            return F.cross_entropy(model(x).flatten(0, -2), labels.flatten())

        gk.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.5), device=device).step(x, labels)
        return model.state_dict()

    padded = np.where(kept[..., None], x, np.nan)
    got, expected = trained(padded, labels, gpu() if on_gpu else "cpu"), trained(x[kept], labels[kept], "cpu")
    for name, value in expected.items():
        agree(got[name], value, 1e-5, name)
    if not on_gpu:
        same_bits(got, trained(padded, labels, gk.Device("cpu", 5)))


@pytest.mark.parametrize("reduce", [lambda x: x.amax(-1), lambda x: x.softmax(-1)[..., 0]])
def test_scores_can_outweigh_a_mask(reduce):
    def function(x, square, real):
        return reduce(x @ (x @ square).mT * 1e10 + (1 - real[:, None].double()) * -1e9)

    given = [arrays()[0], arrays()[2], REAL]
    agrees_in_full(trace_dynamic(function, given), given)


def test_a_division_of_zero_by_zero_stays_nan():
    def function(x, weights, real):
        return x @ weights * real[..., None] / real[..., None]

    given = [*arrays()[:2], REAL.astype(np.float64)]
    assert np.isnan(skipping(trace_dynamic(function, given)).run(given)[0]).any(-1).tolist() == (~REAL).tolist()


@pytest.mark.parametrize("seed", seeds(40))
def test_a_mask_keeps_its_positions_through_reshapes_and_permutations(seed):
    rng = random.Random(seed)
    flags = input_node((4, 1, 6, 1), gk.bool)
    values = np.random.default_rng(seed).random(flags.shape) < 0.5
    mask, expected = algebra.mask_of(algebra.Literal.of(flags)), np.broadcast_to(values, (4, 2, 6, 2))
    for _ in range(3):
        factors = rng.sample([2, 2, 2, 2, 2, 3], 6) if seed % 2 else [2, 2, 2, 2, 3, 2]
        cuts = [0, *sorted(rng.choices(range(7), k=3)), 6]
        shape = tuple(math.prod(factors[a:b]) for a, b in itertools.pairwise(cuts))
        order = rng.sample(range(4), 4)
        mask = algebra.moved(algebra.reshaped(mask, expected.shape, shape), {old: new for new, old in enumerate(order)})
        expected = expected.reshape(shape).transpose(order)
        (got,) = evaluate([algebra.as_flags(mask, expected.shape)], {flags: values})
        assert mask == algebra.EVERYWHERE or (got == expected).all()
