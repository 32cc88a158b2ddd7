"""Which calls compile, and what a function with run-time sizes promises."""

import copy
import json
import math
import random

import numpy as np
import pytest
import torch
from oracle import agree, cross_entropy, normal, seeds

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.jit.shape_history import ShapeHistory
from gradkiln.runtime import program
from gradkiln.runtime.run_sizes import HEADROOM


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(30, 16), nn.Embedding(256, 16)
        self.layer, self.head = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), nn.Linear(16, 3)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(gk.arange(ids.shape[1]))
        return self.head(self.layer(x, src_key_padding_mask=ids == 0)[:, 0])


def texts(rows, length):
    rng = np.random.default_rng([rows, length])
    ids = rng.integers(1, 30, (rows, length)) * (np.arange(length) < rng.integers(1, length + 1, (rows, 1)))
    return ids, rng.integers(0, 3, rows)


def trainer_of(model, **options):
    return gk.Trainer(model, cross_entropy, optim.AdamW(model.parameters(), 0.01), **options)


def same_bits(a, b):
    for (name, x), y in zip(a.state_dict().items(), b.state_dict().values(), strict=True):
        assert np.array_equal(x, y), name


@pytest.mark.parametrize("seed", seeds(30))
def test_three_patterns_cover_shapes_in_any_order(seed):
    rng, history, made = random.Random(seed), ShapeHistory(None), 0
    sizes = [rng.choice([1, 8]), 8, 8]
    for _ in range(30):
        axis = rng.randrange(3)
        sizes[axis] = rng.choice([8, 9, 32, *[1] * (axis == 0)])
        batch, height, width = sizes
        pattern, is_new = history.pattern_for("call", ((batch, 3, height, width), (batch, height, width), (batch,)))
        if is_new:
            history.add("call", pattern)
            made += 1
    assert made <= 3


def test_a_transformer_compiles_three_times_and_resumes_to_the_bit(tmp_path):
    batches = [texts(*size) for size in [(4, 16), (1, 16), (3, 40), (32, 256), (4, 16), (1, 8), (5, 16), (7, 101)]]
    model = Text()
    others, trainer = [copy.deepcopy(model) for _ in range(2)], trainer_of(model)
    gk.manual_seed(1)
    for number, batch in enumerate(batches):
        trainer.step(*batch)
        if number == 4:
            trainer.save(tmp_path / "middle")
    assert trainer.compilations == 3

    resumed = trainer_of(others[0])
    resumed.load(tmp_path / "middle")
    for batch in batches[5:]:
        resumed.step(*batch)
    same_bits(model, others[0])
    assert resumed.compilations == 2

    threaded = trainer_of(others[1], device=gk.Device("cpu", 5))
    gk.manual_seed(1)
    threaded.plan(*texts(9, 200))  # A dry run must not change which programs the steps get.
    for batch in batches:
        threaded.step(*batch)
    same_bits(model, others[1])


@pytest.mark.parametrize(("dynamic", "expected"), [(None, [1, 2, 2, 2]), (True, [1, 1, 1, 1]), (False, [1, 2, 3, 3])])
def test_the_option(dynamic, expected):
    function, counts = gk.compile(lambda x: x.mean(0), dynamic=dynamic), []
    for rows in (3, 5, 1, 3):
        agree(function(x := normal(rows, 4)), x.mean(0))
        counts.append(function.compilations)
    assert counts == expected
    assert copy.deepcopy(function)._strategy.options.history.dynamic is dynamic


def test_bad_options():
    with pytest.raises(gk.Error, match="dynamic must be None, True or False, but is 'yes'"):
        gk.compile(gk.neg, dynamic="yes")
    with pytest.raises(gk.Error, match="cannot be combined with dynamic=True"):
        gk.compile(gk.matmul, algorithms=gk.dnn.Policy(), dynamic=True)


@pytest.mark.parametrize("kind", ["ours", "pytorch", "list"])
def test_the_last_batch_of_an_epoch_compiles_nothing(kind):
    x, y = normal(21, 5), np.arange(21) % 3
    batches = gk.data.Loader((x, y), 8)
    if kind == "pytorch":
        batches = torch.utils.data.DataLoader(list(zip(x, y, strict=True)), 8)
    trainer = trainer_of(nn.Linear(5, 3))
    looping = trainer_of(copy.deepcopy(trainer.model))
    trainer.fit(list(batches) if kind == "list" else batches, 2, progress=False)
    for batch in [*batches] * 2:
        looping.step(*batch)
    assert (trainer.compilations, looping.compilations) == (1, 2)
    same_bits(trainer.model, looping.model)


FUNCTIONS = {
    "len": (lambda x: x.view(len(x), -1).sum() / len(x), 1),
    "a root": (lambda x: x / math.sqrt(x.shape[0]) * x.shape[0] ** -1.5, 1),
    "a branch": (lambda x: x - x.mean() if x.shape[0] > 4 else x, 2),
    "a branch on 1": (lambda x: x.squeeze().sum(0), 2),
    "a slice that may be cut": (lambda x: x[:4].sum(0), 2),
    "a slice that may be empty": (lambda x: x[2:].sum(0), 3),
    "a loop": (lambda x: sum(row * number for number, row in enumerate(x)), 6),
    "a set": (lambda x: x * 2 if len(x) in {2, 9} else x, 6),
    "a table from NumPy": (lambda x: x + np.cos(np.arange(len(x)))[:, None], 6),
    "the exact type of a size": (lambda x: x * (type(len(x)) is int), 6),
    "the exact type of a variable": (lambda x: x * all(type(size) is int for size in x.shape), 6),
    "the exact type of a tensor": (lambda x: x * (type(x) is int), 1),
    "a comparison in NumPy": (lambda x: x * float(~(np.int64(4) < len(x))), 2),
    "a root that may be complex": (lambda x: x * abs((len(x) - 3) ** 0.5) if len(x) != 3 else x, 5),
    "code that refuses sizes": (lambda x: x * int.__add__(len(x), 1), 6),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_python_that_uses_a_size_is_guarded(name):
    function, most = FUNCTIONS[name]
    compiled = gk.compile(function, dynamic=True)
    for rows in (3, 9, 1, 2, 5, 4, 9, 3):
        agree(compiled(x := normal(rows, 2)), function(gk.tensor(x)))
    assert compiled.compilations <= most
    assert len.__module__ == "builtins" and math.sqrt.__module__ == "math"


def test_empty_axes_get_programs_of_their_own():
    function = gk.compile(lambda x: (x.sum(0), x.exp()), dynamic=True)
    for shape in ((3, 2), (0, 2), (2, 0), (5, 4)):
        for result, expected in zip(function(x := normal(*shape)), (x.sum(0), np.exp(x)), strict=True):
            agree(result, expected)
    assert function.compilations == 3


def test_sizes_come_back_as_numbers():
    kept = []
    function = gk.compile(lambda x: (kept.append(x.shape[0]), x.shape, x.numel() / 4)[1:], dynamic=True)
    assert function(np.ones((3, 2))) == ((3, 2), 1.5) and function(np.ones((5, 4))) == ((5, 4), 5.0)
    assert type(function(np.ones((7, 2)))[0][0]) is int
    # What the trace kept is the traced call's size, wherever it is used later.
    (size,) = kept
    assert (size, size + 1, f"{size:02}", {3: "found"}[size], list(range(size))) == (3, 4, "03", "found", [0, 1, 2])
    assert gk.compile(lambda x: x.sum() * gk.ones(size) / size, dynamic=True)(np.ones(6)).tolist() == [2, 2, 2]


def test_a_trace_that_starts_again_has_its_effects_once():
    calls = {"count": 0}

    def function(x):
        calls["count"] += 1
        return x * calls["count"] * int(len(x))  # noqa: RUF046

    compiled = gk.compile(function, dynamic=True)
    assert [compiled(np.ones(n))[0].item() for n in (2, 3, 2)] == [2, 6, 6]


class Remembering(nn.Module):
    def __init__(self, rule):
        super().__init__()
        self.rule, self.rows = rule, 1

    def forward(self, x):
        previous, self.rows = self.rows, self.rule(self.rows, len(x))
        return x.sum() / math.sqrt(previous), self.rows


@pytest.mark.parametrize("rule", [lambda old, new: new, lambda old, new: new if old < new else old])
def test_a_size_that_a_module_keeps(rule):
    module, twin = Remembering(rule), Remembering(rule)
    function, counts = gk.compile(module.forward), []
    for rows in (3, 5, 5, 5, 5, 9, 2, 2, 7):
        (result, kept), expected = function(np.ones(rows)), twin.forward(np.ones(rows))
        assert (result.item(), kept) == pytest.approx(expected)
        assert type(module.rows) is int and module.rows == twin.rows
        counts.append(function.compilations)
    assert counts[2] == counts[4]


def test_stored_sizes_become_plain_numbers():
    log = []
    gk.compile(lambda x: log.append({"shape": x.shape, "half": [len(x) / 2]}), dynamic=True)(np.ones((3, 2)))
    assert json.dumps(log) == '[{"shape": [3, 2], "half": [1.5]}]'


def test_a_size_in_a_closure_keeps_its_value_in_later_traces():
    kept = []
    gk.compile(lambda x: kept.append((lambda size: lambda: size)(len(x))), dynamic=True)(np.ones(4))
    function = gk.compile(lambda x: (x.sum(), kept[0]() < len(x), math.sqrt(kept[0]()), kept[0]()), dynamic=True)
    assert [function(np.ones(rows))[1:] for rows in (3, 9)] == [(False, 2, 4), (True, 2, 4)]


def test_a_size_that_a_pass_needs_repeats_no_assignment(monkeypatch):
    def compile_graph(graph, *others):
        if graph.scope:
            graph.scope.pin(graph.phases[0].outputs[0].size)
        return original(graph, *others)

    def function(x):
        calls["count"] += 1
        return x * calls["count"]

    original, calls = program.compile_graph, {"count": 0}
    monkeypatch.setattr(program, "compile_graph", compile_graph)
    assert gk.compile(function, dynamic=True)(np.ones(2)).tolist() == [1, 1]


def test_a_checkpoint_knows_that_the_batch_varies():
    unbroken, resumed = ShapeHistory(None), ShapeHistory(None)
    unbroken.varying_batches.add("call")
    unbroken.add("call", unbroken.pattern_for("call", ((4, 9, 5),))[0])
    resumed.prepare_load(json.loads(json.dumps(unbroken.state())))()
    assert resumed.pattern_for("call", ((4, 7, 5),)) == unbroken.pattern_for("call", ((4, 7, 5),))


@pytest.mark.parametrize("kind", ["iterator", "array"])
def test_what_cannot_be_undone_never_happens_twice(kind):
    numbers, count = iter(range(1, 9)), np.zeros(1)

    def function(x):
        if kind == "array":
            count[:] += 1
        return x * (next(numbers) if kind == "iterator" else count[0].item()) * float(len(x))

    compiled = gk.compile(function)
    assert [compiled(np.ones(n))[0].item() for n in (2, 3, 5)] == [2, 6, 15]
    with pytest.raises(gk.Error, match=r"(?s)already changed.*dynamic=False"):
        gk.compile(function, dynamic=True)(np.ones(2))


def test_errors_show_the_sizes_of_the_call():
    function = gk.compile(lambda x, index: x[index] + x[:1], dynamic=True)
    function(normal(5, 2), np.array([4, 0, 1]))
    for call in (function, lambda *arguments: function.submit(*arguments).result()):
        with pytest.raises(gk.Error, match="index 7 is out of range for a dimension of size 6"):
            call(normal(6, 2), np.array([7, 0, 1]))
    with pytest.raises(gk.Error, match=r"cannot broadcast the shapes \(4, 3\) and \(5, 3\)"):
        gk.compile(gk.add, dynamic=True)(normal(4, 3), normal(5, 3))


def test_frequent_compiling_names_the_line():
    function = gk.compile(lambda x: x * float(len(x)))
    with pytest.warns(RuntimeWarning, match=r"needs a size as a plain number at test_dynamic_axes.py:\d+"):
        for rows in range(1, 9):
            function(np.ones(rows))


def test_memory_follows_the_largest_batch():
    model = nn.Sequential(nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 3))
    trainer, exact, largest = trainer_of(model, dynamic=True), trainer_of(model, dynamic=False), 0
    for rows in (300, 1000, 1100, 1400, 7):
        batch, largest = (normal(rows, 64), np.zeros(rows, int)), max(largest, rows)
        planned = trainer.plan(*batch)
        trainer.step(*batch)
        assert planned.memory.arena <= trainer._arena.memory.size <= planned.memory.arena * 1.01
        assert planned.flops == exact.plan(*batch).flops
    needed = exact.plan(normal(largest, 64), np.zeros(largest, int)).memory.arena
    assert trainer._arena.memory.size <= 1.15 * HEADROOM * needed
    assert trainer.compilations == 1
    assert all(kernel.seconds >= 0 for kernel in trainer.profile(*batch).kernels)


def test_accumulation_over_batches_of_different_sizes():
    model = nn.Linear(5, 3)
    twin = copy.deepcopy(model)
    for each, dynamic in ((model, True), (twin, False)):
        trainer = gk.Trainer(each, cross_entropy, optim.SGD(each.parameters(), 0.1), dynamic=dynamic)
        for rows in (2, 40, 1):
            trainer.forward(normal(rows, 5), np.arange(rows) % 3)
            trainer.plan(normal(900, 5), np.zeros(900, int))
            trainer.backward()
        trainer.update()
    agree(model.weight, twin.weight, 1e-6)
