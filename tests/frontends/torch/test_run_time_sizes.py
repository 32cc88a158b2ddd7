"""PyTorch code on run-time sizes. The usual run interprets the traces, and a thorough one compiles them."""

import contextlib
import copy
import functools
import math

import numpy as np
import pytest
import torch
from oracle import THOROUGHNESS, agree, sample
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch_architectures import TRANSFORMERS, VOCABULARY
from torch_records import in_numpy, judge_sizes, modules, operators
from torch_roads import same_state, stepper

import gradkiln as gk

pytestmark = pytest.mark.filterwarnings("error:gradkiln has no")


@pytest.fixture(autouse=True)
def interpreted():
    with in_numpy() if THOROUGHNESS == 1 else contextlib.nullcontext():
        yield


def compilations_to_train(model, loss_fn, batches):
    twin = copy.deepcopy(model)
    trainer = gk.Trainer(model, loss_fn, torch.optim.SGD(model.parameters(), lr=0.03))
    eager = stepper("eager", twin, loss_fn, torch.optim.SGD(twin.parameters(), lr=0.03))
    for batch in batches:
        agree(trainer.step(*batch), eager(*batch), 1e-4, "the loss")
    same_state(model, twin)
    return trainer.compilations


@pytest.mark.libraries
@pytest.mark.parametrize("name", sample(["llama with LoRA", "distilbert", "gpt2"], 3))
def test_a_transformer_takes_three_compilations(name):
    def batch(rows, length):
        mask = (torch.arange(length) < torch.randint(2, length + 1, (rows, 1))).long()
        tokens = torch.randint(3, VOCABULARY, (rows, length))
        return [
            {
                "input_ids": tokens,
                "attention_mask": mask,
                "labels": tokens[:, 0] % 2 if name == "distilbert" else tokens + 0,
            }
        ]

    model, loss_fn, _ = TRANSFORMERS[name]()
    shapes = [(4, 8), (1, 8), (1, 11), (32, 9), (2, 40)]
    assert compilations_to_train(model, loss_fn, [batch(*shape) for shape in shapes]) == 3


def classified(model, x, y, *others):
    return F.cross_entropy(model(x, *others), y)


@pytest.mark.parametrize("memory_format", [torch.contiguous_format, torch.channels_last])
def test_a_convolutional_network_takes_three_compilations(memory_format):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, 2, 1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(4, 4, 3, 1, 1, groups=4), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1)),
        *(nn.Flatten(), nn.Linear(4, 3)),
    )
    shapes = [(2, 8, 8), (1, 8, 8), (1, 4, 4), (3, 7, 12), (2, 13, 5)]
    images = [torch.randn(rows, 3, *sizes).contiguous(memory_format=memory_format) for rows, *sizes in shapes]
    assert compilations_to_train(model, classified, [(x, torch.randint(3, x.shape[:1])) for x in images]) == 3


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layers, self.head = kind(3, 4, 2, batch_first=True, bidirectional=True), nn.Linear(8, 3)

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.head(self.layers(x)[0][:, -1])
        packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return self.head(rnn.pad_packed_sequence(self.layers(packed)[0], batch_first=True)[0].mean(1))


@pytest.mark.parametrize(("kind", "is_packed"), [(nn.LSTM, False), (nn.GRU, True), (nn.LSTM, True)][: 1 + THOROUGHNESS])
def test_a_recurrent_network_takes_three_compilations(kind, is_packed):
    def batch(rows, steps):
        lengths = torch.randint(1, steps + 1, (rows,)).index_fill(0, torch.tensor(rows // 2), steps)
        return torch.randn(rows, steps, 3), torch.randint(3, (rows,)), *[lengths] * is_packed

    shapes = [(3, 4), (2, 4), (1, 6), (4, 1), (5, 7)]
    assert compilations_to_train(Recurrent(kind), classified, [batch(*shape) for shape in shapes]) == 3


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.total, self.longest, self.seen = function, 0, 0, {}

    def forward(self, x):
        return self.function(self, x)


def compilations_to_run(function, shapes=((3, 5), (4, 2), (1, 6), (2, 1), (1, 1), (6, 6)), make=torch.randn):
    """Compare results, their types and the module's attributes with PyTorch's, call by call."""
    model, twin = Function(function), Function(function)
    compiled = gk.compile(model, dynamic=True)
    for shape in shapes:
        results = []
        for each, module in ((compiled, model), (twin, twin)):
            torch.manual_seed(0)
            results.append([each(x := make(shape)), x, module.total, module.longest, module.seen])
        for got, expected in zip(*map(torch.utils._pytree.tree_leaves, results), strict=True):
            assert type(got) is type(expected), shape
            if isinstance(expected, torch.Tensor):
                assert got.dtype == expected.dtype
                agree(got, expected, what=str(shape))
            else:
                assert got == expected, shape
    assert not torch.compiler.is_compiling() and torch.is_grad_enabled()
    return compiled.compilations


def shifted(self, x):
    y = x.new_zeros(len(x), x.size(1) + 1)
    y[:, 1:] = x
    y[:, 0] = x.shape[1]
    return y


def kept(self, x):
    self.seen["shape"] = x.shape
    return x + 1


ENCODER = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), 1).requires_grad_(False)


def encoded(self, x):
    return ENCODER(x[..., None] * torch.arange(4), nn.Transformer.generate_square_subsequent_mask(x.size(1)))


STAY_FREE = {
    "a causal mask": encoded,
    "arithmetic": lambda self, x: (x.shape[1] * x + len(x) / 2 - x.numel() ** 0.5, x / math.sqrt(x.size(-1))),
    "returned sizes": lambda self, x: (x.shape, len(x), {"half": x.size(1) / 2}, x.numel() // 2),
    "checks of type": lambda self, x: (
        x * isinstance(len(x), int) * isinstance(len(x) / 2, float) * isinstance(len(x) > 0, bool)
    ),
    "rounding": lambda self, x: F.pad(x, (0, math.ceil(x.size(1) / 4) * 4 - x.size(1) + 1)),
    "extremes": lambda self, x: x[:, : torch.sym_min(x.size(1), 3)].sum(1),
    "tensors of sizes": lambda self, x: (torch.tensor(x.shape), torch.tensor(len(x) / 4), x.new_tensor([1, len(x)])),
    "new tensors": lambda self, x: torch.arange(2, len(x) + 2)[:, None] * torch.full(x.shape, x.size(1)),
    "views": lambda self, x: (
        x[:, :, None].expand(-1, -1, 4).reshape(len(x), -1, 2).permute(2, 1, 0).flatten(1).unbind()
    ),
    "writes to slices": shifted,
    "broadcasting": lambda self, x: torch.broadcast_tensors(x[:, :1], x[0]),
    "a decomposition": lambda self, x: (x.sigmoid().logit(), torch.xlogy(x, x.abs()[:1]), F.normalize(x)),
    "einsum": lambda self, x: torch.einsum("bi,bj->bij", x, x),
    "vmap": lambda self, x: torch.vmap(lambda row: row * row.size(0))(x),
    "a cell": lambda self, x: torch.gru_cell(*[x.mean(1, True)] * 2, *[x.new_ones(3, 1)] * 2),
    "kept sizes": kept,
}


@pytest.mark.parametrize("name", STAY_FREE)
def test_one_program_serves_every_shape(name):
    assert compilations_to_run(STAY_FREE[name]) == 1


def counted(self, x):
    self.total += len(x)
    return x * self.total


def grown(self, x):
    if x.size(1) > self.longest:
        self.longest, self.table = x.size(1), torch.arange(x.size(1)) * x.size(1)
    return x + self.table[: x.size(1)]


def counted_before_a_pin(self, x):
    self.total += 1
    self.seen[self.total] = 1
    with torch.no_grad():
        return x.unsafe_chunk(1)[0].kron(x)


def caught(self, x):
    try:
        return x.view(2, -1) + torch.ones(2, 4)
    except RuntimeError:
        return x


def written_copy(copy_of, self, x):
    y = x + 0
    copy_of(y.t()).add_(1)
    return y


def written_slice(self, x):
    y = x.new_zeros(2, 6)
    y[:, : x.size(1)].reshape(-1).add_(1)
    return y


@functools.cache
def table_for(length):
    return length * 2


NEED_GUARDS = {
    "a dict": lambda self, x: x * {1: 10, 4: 20}.get(len(x), 30),
    "a set": lambda self, x: x * (x.shape in {(4, 2), (1, 1)}),
    "text": lambda self, x: (f"{len(x):03}", str(x.shape), "%d" % x.size(1), x + 1),  # noqa: UP031
    "a cache": lambda self, x: x * table_for(x.size(1)),
    "NumPy": lambda self, x: x * torch.from_numpy(np.arange(x.size(1))) * float(np.log1p(len(x))),
    "loops": lambda self, x: [row * n for n in range(x.size(1)) for row in x],
    "a branch": lambda self, x: x + 1 if x.size(1) % 2 or len(x) > 4 else x - 1,
    "squeeze": lambda self, x: x.squeeze(),
    "contiguity": lambda self, x: x * x.t().is_contiguous(),
    "a value": lambda self, x: x * torch.arange(len(x)).sum().item(),
    "parts": lambda self, x: (*x.split(2, 1), *x.chunk(3)),
    "strides": lambda self, x: x.as_strided((len(x),), (1,)),
    "an attribute": lambda self, x: (setattr(self, "longest", len(x)), x + 1),
    "a counter": counted,
    "a growing table": grown,
    "a change before a pin in native code": counted_before_a_pin,
    "an error that is caught": caught,
    "a write to contiguous()": functools.partial(written_copy, torch.Tensor.contiguous),
    "a write to flatten()": functools.partial(written_copy, torch.Tensor.flatten),
}


@pytest.mark.parametrize("name", NEED_GUARDS)
def test_code_that_needs_a_size_gets_that_of_its_call(name):
    assert compilations_to_run(NEED_GUARDS[name]) > 1


def test_a_slice_that_takes_a_whole_axis_is_reshaped_without_a_copy():
    assert compilations_to_run(written_slice, [(3, 4), (3, 5), (3, 6)]) == 2


def test_an_abandoned_trace_leaves_dynamo_on():
    compilations_to_run(lambda self, x: x * torch.compiler.is_compiling() * 0 * len(x), [(2, 3)])
    graphs = []
    torch.compile(lambda x: x + 1, backend=lambda graph, inputs: graphs.append(graph) or graph)(torch.ones(1))
    assert graphs


@torch.library.custom_op("run_time_sizes::stretched", mutates_args=())
def stretched(x: torch.Tensor, rows: int, scale: float) -> torch.Tensor:
    return x.sum(0).expand(rows, -1) * scale


stretched.register_fake(lambda x, rows, scale: x.new_empty(rows, x.size(1)))


@pytest.mark.parametrize(
    ("function", "compilations"),
    [
        (lambda self, x: stretched(x, 2 * len(x) + 1, 0.5), 1),
        (lambda self, x: torch.fft.rfft(x).real, 3),
    ],
)
def test_a_host_call_gets_the_sizes_of_its_call(function, compilations):
    with pytest.warns(RuntimeWarning, match="has no kernel"):
        assert compilations_to_run(function, [(3, 5), (4, 2), (1, 6), (3, 5)]) == compilations


ARGUMENTS = {
    "sliced": lambda shape: torch.randn(shape[0], shape[1] + 1)[:, 1:],
    "transposed": lambda shape: torch.randn(shape[::-1]).t(),
    "stepped": lambda shape: torch.randn(shape[0], 2 * shape[1])[:, ::2],
    "expanded": lambda shape: torch.randn(shape[1]).expand(shape),
}


def test_a_packed_sequence_refuses_a_state_for_another_batch():
    layer = nn.GRU(3, 4)

    def function(self, x):
        packed = rnn.pack_padded_sequence(x["data"], x["lengths"])
        return layer(packed, x["state"])[1]

    compiled, batch = gk.compile(Function(function), dynamic=True), {"data": torch.ones(5, 2, 3)}
    batch |= {"lengths": torch.tensor([5, 2]), "state": torch.ones(1, 2, 4)}
    agree(compiled(batch), function(None, batch))
    with pytest.raises(RuntimeError, match="Expected hidden size"):
        compiled(batch | {"state": torch.ones(1, 3, 4)})


@pytest.mark.parametrize("name", ARGUMENTS)
def test_an_argument_keeps_its_program_and_its_aliasing_at_any_size(name):
    assert compilations_to_run(lambda self, x: x.reshape(-1) * 2, make=ARGUMENTS[name]) == 1
    compilations_to_run(lambda self, x: x.contiguous().add_(1), make=ARGUMENTS[name])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("suite", "name"),
    [*(("operators", x) for x in sample(operators(), 40)), *(("modules", x) for x in sample(modules(), 30))],
)
def test_a_record_agrees_with_pytorch_at_other_sizes(suite, name):
    with in_numpy():
        assert judge_sizes(suite, name, limit=2)
