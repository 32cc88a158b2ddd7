"""A PyTorch model that is on a CUDA card trains there, in place.

Without a card, tests/backends/cuda/test_cuda.py runs these tests on the stand-in driver.
"""

import copy
import os

import pytest
import torch
from oracle import agree
from torch import nn
from torch.nn import functional as F
from torch_roads import ROADS, same_state, stepper

import gradkiln as gk
from gradkiln._errors import DeviceError
from gradkiln.jit.cache import TraceCache

IS_REAL = torch.cuda.is_available()
CARD = torch.device("cuda:0" if IS_REAL else "cpu")
on_real_card = pytest.mark.skipif(not IS_REAL, reason="the stand-in has no CUDA build of PyTorch")
pytestmark = [
    pytest.mark.skipif(not (IS_REAL or "FAKE_CARDS" in os.environ), reason="PyTorch has no CUDA card"),
    pytest.mark.filterwarnings("error:(gradkiln has no kernel for aten|a graph runs)"),
]
OPTIMIZERS = {
    "SGD": lambda x: torch.optim.SGD(x, 0.1, momentum=0.9),
    "AdamW": lambda x: torch.optim.AdamW(x, 0.01, eps=1e-3),
    "fused AdamW": lambda x: torch.optim.AdamW(x, 0.01, eps=1e-3, fused=True),
    "Adagrad, which runs in PyTorch": lambda x: torch.optim.Adagrad(x, 0.01, eps=1e-3),
}


@pytest.fixture(autouse=True)
def in_float32():
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture
def host_traffic(monkeypatch):
    """Lists the sizes of the transfers between the host and the card that are larger than a step's scalars."""
    sizes, backend = [], gk.Device("cuda")._backend
    for name, place in (("upload", 1), ("download", 0)):

        def counting(*arguments, place=place, real=getattr(backend, name)):  # noqa: B008
            sizes.extend([arguments[place].nbytes] * (arguments[place].nbytes > 200))
            real(*arguments)

        monkeypatch.setattr(backend, name, counting)
    return sizes


def networks():
    model = nn.Sequential(nn.Linear(7, 9, bias=False), nn.BatchNorm1d(9), nn.Tanh(), nn.Linear(9, 3)).to(CARD)
    return model, copy.deepcopy(model)


def new_batch():
    return torch.randn(6, 7, device=CARD), torch.randint(3, (6,), device=CARD)


def loss_fn(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


@pytest.mark.parametrize("rule", OPTIMIZERS)
def test_our_steps_and_pytorchs_take_turns_on_the_same_memory(rule, host_traffic):
    model, twin = networks()
    addresses, optimizer = [x.data_ptr() for x in model.parameters()], OPTIMIZERS[rule](model.parameters())
    steps = [stepper(road, model, loss_fn, optimizer) for road in ("trainer", "eager")]
    reference = stepper("eager", twin, loss_fn, OPTIMIZERS[rule](twin.parameters()))
    for turn in (0, 0, 1, 0, 1, 0):
        batch = new_batch()
        loss = steps[turn](batch)
        assert loss.device == CARD
        agree(loss, reference(batch))
    same_state(model, twin)
    assert [x.data_ptr() for x in model.parameters()] == addresses and host_traffic == []


def test_the_backend_of_torch_compile_takes_the_card_of_its_inputs(host_traffic):
    models = networks()
    steps = [
        stepper(road, x, loss_fn, OPTIMIZERS["SGD"](x.parameters()))
        for road, x in zip(("backend", "eager"), models, strict=True)
    ]
    for batch in [new_batch() for _ in range(3)]:
        agree(*(step(batch) for step in steps))
    same_state(*models)
    assert host_traffic == []


def test_gradients_are_pytorchs_tensors_and_our_optimizers_work(host_traffic):
    model, twin = networks()
    trainer = gk.Trainer(model, loss_fn, gk.optim.SGD(model.parameters(), 0.1, momentum=0.9))
    optimizer = OPTIMIZERS["SGD"](twin.parameters())
    for _ in range(2):
        optimizer.zero_grad()
        for batch in (new_batch(), new_batch()):
            trainer.forward(batch)
            trainer.backward()
            loss_fn(twin, batch).backward()
        agree(*(nn.utils.clip_grad_norm_(x.parameters(), 0.5) for x in (model, twin)))
        trainer.update()
        optimizer.step()
    same_state(model, twin)
    assert host_traffic == []


def test_a_profile_and_a_bad_label_change_nothing_and_a_checkpoint_resumes(tmp_path):
    models, batch = networks(), new_batch()
    first, second = (gk.Trainer(x, loss_fn, OPTIMIZERS["AdamW"](x.parameters())) for x in models)
    first.step(batch)
    first.save(tmp_path / "run")
    assert all(kernel.seconds > 0 for kernel in first.profile(batch).kernels)
    with pytest.raises(IndexError, match="5"):
        first.step((batch[0], torch.full_like(batch[1], 5)))
    second.load(tmp_path / "run")
    for _ in range(2):
        assert torch.equal(first.step(batch), second.step(batch))
    assert all(map(torch.equal, *(x.state_dict().values() for x in models)))


def test_views_with_gaps_or_off_their_alignment_are_read_and_written():
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.arange(9.0, device=CARD)[1:].view(2, 4))
            self.register_buffer("total", torch.zeros(9, device=CARD)[1::2])

        def forward(self, x):
            self.total += x.mul_(2).sum(0)
            return (x @ self.weight.T).square().mean()

    results = []
    for road in ("trainer", "eager"):
        layer, parent = Layer(), torch.linspace(-1, 1, 40, device=CARD).view(5, 8)
        step = stepper(road, layer, lambda layer, x: layer(x), torch.optim.SGD(layer.parameters(), 0.01))
        losses = [step(parent[:, start::2]) for start in (0, 1)] + [step(parent.view(-1)[1:21].view(5, 4))]
        results.append([torch.stack(losses), parent, layer.weight, layer.total])
    for got, expected in zip(*results, strict=True):
        agree(got, expected)


def test_overlapping_arguments_are_refused_if_one_is_written():
    class Layer(nn.Module):
        def forward(self, x, y):
            return x.add_(1) * y

    memory = torch.ones(12, device=CARD)
    with pytest.raises(gk.Error, match="shares its memory"):
        gk.compile(Layer())(memory[:8], memory[4:])


def test_inference_sees_new_weights_without_a_new_trace(monkeypatch):
    traces, specialize = [], TraceCache._specialize
    monkeypatch.setattr(TraceCache, "_specialize", lambda *arguments: traces.append(1) or specialize(*arguments))
    model, x = networks()[0].eval(), new_batch()[0]
    compiled, results = gk.compile(model), []
    for change in (lambda w: None, lambda w: w.data.mul_(2), lambda w: setattr(w, "data", w.data + 1)):
        change(model[0].weight)
        results.append((compiled(x), model(x)))
    for got, expected in results:
        agree(got, expected)
    assert len(traces) == 1


def test_a_model_on_the_card_cannot_run_elsewhere():
    with pytest.raises(DeviceError, match="is on cuda:0, but the program is to run on cpu"):
        gk.compile(networks()[0], device="cpu")(new_batch()[0])


@on_real_card
def test_a_model_that_is_moved_is_followed_and_batches_may_stay_on_the_host():
    model, twin = (x.cpu() for x in networks())
    steps = [
        stepper(road, x, loss_fn, OPTIMIZERS["AdamW"](x.parameters()))
        for road, x in (("trainer", model), ("eager", twin))
    ]
    for device in ("cpu", CARD, CARD, "cpu"):
        batch = [x.cpu() for x in new_batch()]
        loss = steps[0](batch) if model.to(device) else None
        assert loss.device == torch.device(device)
        agree(loss, steps[1](batch))
    same_state(model, twin)


@on_real_card
def test_the_code_sees_and_chooses_devices_as_in_pytorch():
    class Layer(nn.Linear):
        def forward(self, x):
            y = super().forward(x.to("cuda")) + torch.arange(3, device=self.weight.device)
            y = y * torch.tensor([1.0, 2, 3], device=y.device) * torch.tensor(0.5)
            return y, y.cpu(), y.new_ones(2), x.type_as(y), x + 1, y.is_cuda, x.is_cuda

    layer, x = Layer(7, 3, device=CARD), torch.randn(4, 7)
    *got, flag, other_flag = gk.compile(layer)(x)
    assert (flag, other_flag) == (True, False)
    for ours, theirs in zip(got, layer(x), strict=False):
        assert ours.device == theirs.device
        agree(ours, theirs)


@on_real_card
def test_steps_keep_their_place_on_pytorchs_streams():
    model, twin = networks()
    steps = [
        stepper(road, x, loss_fn, OPTIMIZERS["SGD"](x.parameters()))
        for road, x in zip(("trainer", "eager"), (model, twin), strict=True)
    ]
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            x, y = new_batch()
            torch.cuda._sleep(50_000_000)  # A step that did not wait for this stream would miss the next write.
            x.mul_(3)
            agree(*(step((x, y)) for step in steps))
        torch.cuda.current_stream().wait_stream(stream)
    same_state(model, twin)


@on_real_card
@pytest.mark.parametrize("road", ROADS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_pytorchs_types(road, dtype):
    def under_autocast(model, batch):
        with torch.autocast("cuda", dtype):
            logits = model(batch[0])
            assert (logits.dtype, logits.softmax(1).dtype, torch.einsum("ij,kj", batch[0], batch[0]).dtype) == (
                dtype,
                torch.float32,
                dtype,
            )
            loss = F.cross_entropy(logits, batch[1])
            assert loss.dtype == F.interpolate(logits[None], 5).dtype == torch.float32
            assert F.conv1d(logits[None], batch[0][None], padding="same").dtype == dtype
            return loss

    models, batch = networks(), new_batch()
    steps = [
        stepper(r, x, under_autocast, OPTIMIZERS["SGD"](x.parameters()))
        for r, x in zip((road, "eager"), models, strict=True)
    ]
    for _ in range(3):
        agree(*(step(batch) for step in steps), 3e-2)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.cell = nn.LSTM(7, 5, 2, batch_first=True), nn.GRUCell(5, 3)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return self.cell(self.lstm(x[:, None].expand(-1, 4, -1))[0][:, -1])


@on_real_card
@pytest.mark.parametrize(
    "make",
    [
        Recurrent,
        lambda: nn.Sequential(
            nn.Unflatten(1, (1, 7)), nn.Conv1d(1, 3, 3), nn.InstanceNorm1d(3), nn.RMSNorm(5), nn.Flatten()
        ),
        lambda: nn.TransformerEncoderLayer(7, 1, 9, dropout=0),
    ],
)
def test_layers_that_pytorch_gives_to_cudnn_or_to_fused_kernels(make):
    model = make().to(CARD)
    twin, batch = copy.deepcopy(model), new_batch()
    steps = [
        stepper(road, x, loss_fn, OPTIMIZERS["SGD"](x.parameters()))
        for road, x in (("trainer", model), ("eager", twin))
    ]
    for _ in range(3):
        agree(*(step(batch) for step in steps))
    same_state(model, twin)


@on_real_card
def test_an_operator_that_exists_only_for_cuda_runs_on_the_card():
    @torch.library.custom_op("gradkiln_tests::on_card", mutates_args=(), device_types="cuda")
    def doubled(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    doubled.register_autograd(lambda context, gradient: doubled(gradient))
    models, batch = networks(), new_batch()
    steps = [
        stepper(road, x, lambda m, b: F.cross_entropy(doubled(m(b[0])), b[1]), OPTIMIZERS["SGD"](x.parameters()))
        for road, x in zip(("trainer", "eager"), models, strict=True)
    ]
    with pytest.warns(RuntimeWarning, match="on_card"):
        agree(*(step(batch) for step in steps))
    same_state(*models)
