"""Programs that keep their activations outside the arena, so that forward and backward passes can interleave."""

from dataclasses import replace

import numpy as np
import pytest
from gpus import altered
from oracle import agree, gpu, normal, sample

import gradkiln as gk
from gradkiln import nn
from gradkiln._dtypes import float32
from gradkiln._errors import DivergenceError, UsageError
from gradkiln.compiler import pipeline, schedule_cache
from gradkiln.compiler.autodiff import gradients
from gradkiln.graph.graph import Graph, Input, Phase, input_node
from gradkiln.jit.trace import trace_call
from gradkiln.nn import functional as F
from gradkiln.ops import elementwise as ew
from gradkiln.ops.host_call import host_call
from gradkiln.ops.matmul import matmul
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.program import Program
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import Trace

CPU = gk.Device("cpu")


@pytest.fixture(params=["cpu", "gpu"])
def device(request):
    return CPU if request.param == "cpu" else gpu()


def slot(shape, order=None):
    return input_node(shape, float32, Input("tensor"), order)


def wrapped(node, values):
    return Storage.wrap(Storage(node.shape, node.dtype, node.order).write(values).array, node.order, exposed=True)


class Model:
    """A function's graph in two phases, in which every tensor is a slot."""

    def __init__(self, function, shape):
        trace, x = Trace(), gk.zeros(shape)
        outputs = list(trace_call(trace, lambda: function(x)).outputs.values())
        self.upstreams = [slot(output.shape) for output in outputs]
        self.initial = {node: storage.array for storage, node in trace.states.items()}
        self.x, self.feeds = trace.states[x._storage], list(trace.feeds)
        targets = [node for storage, node in trace.states.items() if storage.role != "buffer"]
        found = gradients(list(zip(outputs, self.upstreams, strict=True)), targets)
        backward = {slot(x.shape, x.order): dx for x, dx in zip(targets, found, strict=True) if dx is not None}
        forward = {trace.states[storage]: value for storage, value in trace.writes.items()}
        self.graph = Graph([Phase(outputs, forward), Phase(writes=backward)], trace.checks)

    def program(self, device, arena, *, saves=True, derived=None):
        return Program(replace(self.graph, saves=saves), self.feeds, {}, device, arena, derived_arena=derived)


class Pass:
    """One forward pass, with its own data, random keys and buffers. It binds only the slots that a phase uses."""

    def __init__(self, model, program, seed):
        self.model, self.program, self.saved = model, program, program.new_saved() if program._saves else None
        values = model.initial | {model.x: normal(*model.x.shape, seed=seed)}
        self.storages = {node: wrapped(node, array) for node, array in values.items()}
        outputs = self.run([seed + n for n in range(len(model.feeds))], 0)
        written = [self.storages[node] for node in model.graph.phases[0].writes]
        self.results = [storage.array.copy() for storage in outputs + written]
        for storage in outputs + written:  # The backward pass must not depend on these.
            storage.array[...] = 77

    def run(self, values, phase):
        with self.program.bound({node: self.storages[node] for node in self.program.slots(phase)}):
            return self.program.run(values, phase, self.saved)

    def backward(self, seed):
        slots = self.model.graph.phases[1].writes
        self.storages |= {node: wrapped(node, normal(*node.shape, seed=seed)) for node in self.model.upstreams}
        self.storages |= {node: wrapped(node, np.nan) for node in slots}
        self.run((), 1)
        return [self.storages[node].memory for node in slots]


def all_agree(got, expected):
    for a, b in zip(got, expected, strict=True):
        assert np.isfinite(a).all()
        agree(a, b, 1e-6)


def dense():
    return nn.Sequential(nn.Linear(12, 160), nn.Tanh(), nn.Dropout(), nn.Linear(160, 130), nn.Sigmoid()), (130, 12)


def convolution():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers), (2, 3, 8, 8)


def lstm():
    return nn.LSTM(4, 6, num_layers=2, dropout=0.3), (5, 3, 4)


def ragged():
    cell = nn.GRUCell(4, 6)
    return lambda x: gk.scan(lambda h, x: (cell(x, h),) * 2, gk.zeros(3, 6), x, lengths=np.array([2, 5, 3])), (5, 3, 4)


def attention():
    layer = nn.MultiheadAttention(8, 2, batch_first=True)
    return lambda x: F.layer_norm(layer(x, x, x, need_weights=False, is_causal=False)[0] + x, (8,)), (2, 5, 8)


def checked():
    """The check of the index moves most of the forward pass, with its loops, to the stage of checks."""
    gru, table = nn.GRU(4, 3, bidirectional=True), nn.Embedding(6, 6)
    return lambda x: table((y := gru(x)[0]).argmax(2)) * y * gk.tensor(normal(2, 6)).exp(), (5, 2, 4)


def nested():
    def outer(state, xs):
        return (gk.scan(lambda h, x: ((h * x).sin(),) * 2, state, xs)[0],) * 2

    return lambda x: gk.scan(outer, gk.ones(4), x), (2, 3, 4)


@pytest.mark.parametrize("build", sample([dense, convolution, ragged, lstm, nested, attention, checked], 2))
def test_interleaved_passes_match_the_plain_program(device, build):
    model, arena, derived = Model(*build()), Arena(), Arena()
    plain, program = model.program(device, Arena(), saves=False), model.program(device, arena, derived=derived)

    def expected(forward_seed, backward_seed):
        return Pass(model, plain, forward_seed).backward(backward_seed)

    passes = [Pass(model, program, seed) for seed in range(3)]
    for seed, each in enumerate(passes):
        all_agree(each.results, Pass(model, plain, seed).results)
    # This program moves both arenas, and fills the second with its own constants.
    large = Model(lambda x: (x * normal(300, 300)).exp().cumsum(0).sin(), (300, 300))
    other = Pass(large, large.program(device, arena, derived=derived), 0)
    all_agree(passes[0].backward(5), expected(0, 5))
    other.backward(0)
    del passes[1]  # Its backward pass never comes, and the next forward pass takes its memory.
    passes.append(Pass(model, program, 3))
    for number, forward_seed, backward_seed in ((1, 2, 6), (0, 0, 7), (2, 3, 8), (0, 0, 5)):
        all_agree(passes[number].backward(backward_seed), expected(forward_seed, backward_seed))


def test_a_schedule_from_the_disk_cache_saves_too(monkeypatch):
    monkeypatch.setattr(schedule_cache, "_MIN_NODES", 0)
    model = Model(*lstm())
    expected = Pass(model, model.program(CPU, Arena(), saves=False), 0).backward(1)
    assert model.program(CPU, Arena())._schedule.saved.nbytes
    monkeypatch.setattr(pipeline, "_run_passes", None)
    program = model.program(CPU, Arena())
    first, _ = (Pass(model, program, seed) for seed in range(2))
    all_agree(first.backward(1), expected)


def test_saved_values_are_split_to_suit_a_gpu():
    model = Model(lambda x: x.cumsum(0).sin().cumsum(1).sin().cumsum(0).sin(), (32, 32))
    program = model.program(altered(largest_buffer=5000), Arena())
    first, _ = (Pass(model, program, seed) for seed in range(2))
    assert len(first.saved.buffers) > 1
    for a, b in zip(first.backward(1), Pass(model, model.program(CPU, Arena()), 0).backward(1), strict=True):
        agree(a, b)


def test_large_inputs_and_outputs_are_copied_only_if_the_backward_pass_reads_them():
    kept, passed, dy, dx = *(input_node((200, 200), float32) for _ in range(2)), slot((200, 200)), slot((200, 200))
    y = ew.relu(matmul(kept, passed))
    graph = Graph([Phase([y, ew.neg(y)]), Phase(writes={dx: ew.mul(ew.mul(dy, y), kept)})], saves=True)
    program = Program(graph, [kept, passed], {}, CPU, Arena())
    saved, arrays = program.new_saved(), [normal(200, 200, seed=seed) for seed in range(3)]
    expected = arrays[2] * np.maximum(arrays[0] @ arrays[1], 0) * arrays[0]
    outputs = program.run(arrays[:2], 0, saved)
    assert program._executable._zero_copy_inputs == {passed} and not any(x.array.flags.owndata for x in outputs)
    for array in (*arrays[:2], *(output.array for output in outputs)):
        array[...] = np.nan
    with program.bound({dy: wrapped(dy, arrays[2]), dx: (result := wrapped(dx, np.nan))}):
        program.run((), 1, saved)
    agree(result.array, expected)


def test_host_calls_read_and_write_saved_values(device):
    x, dy, dx, array = input_node((4, 5), float32), slot((4, 5)), slot((4, 5)), normal(4, 5)
    y = host_call("forward", lambda a: np.sort(a[0]), [x], x.shape, float32)
    backward = host_call("backward", lambda a: a[0] * a[1] + a[2], [dy, y, x], x.shape, float32)
    program = Program(Graph([Phase([y]), Phase(writes={dx: backward})], saves=True), [x], {}, device, Arena())
    program.run([array], 0, saved := program.new_saved())
    program.run([-array])
    with program.bound({dy: wrapped(dy, 2), dx: (result := wrapped(dx, np.nan))}):
        program.run((), 1, saved)
    agree(result.memory, 2 * np.sort(array) + array)
    assert [kernel.name for kernel in program.profile([array]).kernels] == ["forward", "copy"]


def test_each_phase_needs_only_its_own_slots_and_uploads_only_those_that_it_reads(device, monkeypatch):
    x, bias, count, dy, dx, empty = *(slot((4, 4)) for _ in range(5)), slot((0,))
    # Nothing here is marked as part of a backward pass, and only the backward pass reads the old `count`.
    forward = Phase([ew.add(matmul(x, x), bias)], {count: x})
    backward = Phase(writes={dx: ew.add(matmul(ew.neg(dy), x), count), empty: empty})
    program = Program(Graph([forward, backward], saves=True), [], {}, device, Arena())
    assert (set(program.slots(0)), set(program.slots(1))) == ({x, bias, count}, {x, dy, dx, empty})
    assert [node for node in (x, bias, count, dy, dx) if program.reads(node, 1)] == [x, dy]
    storages = {node: wrapped(node, n) for n, node in enumerate([empty, x, bias, count, dy, dx])}
    saved, uploads = program.new_saved(), []
    with program.bound({node: storages[node] for node in program.slots(0)}):
        program.run((), 0, saved)
    if device.type != "cpu":
        upload = device._backend.upload
        monkeypatch.setattr(device._backend, "upload", lambda to, array: (uploads.append(array), upload(to, array)))
    with program.bound({node: storages[node] for node in program.slots(1)}):
        program.run((), 1, saved)
    agree(storages[dx].memory, np.full((4, 4), -4.0 * 4 + 3), 0)
    assert not any(np.shares_memory(array, storages[dx].memory) for array in uploads)


def test_wrong_saved_values_and_missing_slots_are_refused():
    model = Model(*dense())
    first, second = (Pass(model, model.program(CPU, Arena()), 0) for _ in range(2))
    for saved in (None, first.program.new_saved(), second.saved):
        first.saved = saved
        with pytest.raises(UsageError, match="phase 1 needs the values"):
            first.backward(0)
    with pytest.raises(UsageError, match="a slot that is not bound"):
        second.program.run((), 1, second.saved)


def test_steps_reuse_their_memory(device):
    models, arena = [Model(lambda x: x.cumsum(0).sin(), (rows, 200)) for rows in (100, 150)], Arena()
    programs = [model.program(device, arena) for model in models]

    def step():
        passes = [Pass(model, program, 0) for model, program in zip(models, programs, strict=True) for _ in range(2)]
        return [each.saved.buffers[0].base.obj if device.type == "cpu" else each.saved.buffers[0] for each in passes]

    blocks = step()  # Holding the raw blocks keeps their identities apart, but does not keep them from the pool.
    assert len(set(map(id, blocks))) == 4 and all(set(map(id, step())) == set(map(id, blocks)) for _ in range(12))


def test_the_search_for_nan_uses_the_data_of_the_right_forward_pass(monkeypatch):
    monkeypatch.setenv("GRADKILN_DEBUG", "nan")
    x, dy, dx = (slot((3, 3)) for _ in range(3))
    y = matmul(x, x)
    program = Program(Graph([Phase([y]), Phase(writes={dx: ew.div(dy, y)})], saves=True), [], {}, CPU, Arena())
    pending = [program.new_saved() for _ in range(2)]
    for value, saved in enumerate(pending):
        with program.bound({x: wrapped(x, value)}):
            program.run((), 0, saved)
    with program.bound({dy: wrapped(dy, 0), dx: wrapped(dx, 0)}):
        program.run((), 1, pending[1])
        with pytest.raises(DivergenceError, match=r"NaN first appeared .* div"):
            program.run((), 1, pending[0])
