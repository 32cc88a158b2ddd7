"""The benchmark's models, and a published one, against PyTorch."""

import copy

import numpy as np
import pytest
import torch
from oracle import OURS, THEIRS, THOROUGHNESS, agree, cross_entropy, error_of, normal, same_bits, sample

import gradkiln as gk
from benchmarks.ports import PORTS
from benchmarks.workloads import WORKLOADS
from gradkiln import optim

# Smaller batches and images than the benchmark's keep the usual run short.
SHAPES = {
    "mlp": (128, 784),
    "convnet": (37, 1, 28, 28),
    "resnet18": (6, 3, 64, 64),
    "mobilenet": (6, 3, 64, 64),
    "lstm": (7, 13),
    "gru": (32, 100, 40),
    "transformer": (3, 70),
}


# So many layers hold a block of each kind, and end in so many channels.
FIRST_LAYERS = {"resnet18": (10, 128), "mobilenet": (6, 24)}


def shortened(api, name, model):
    """The usual run leaves out a deep model's later blocks, which take long to compile."""
    if THOROUGHNESS > 1 or name not in FIRST_LAYERS:
        return model
    (count, channels), layers = FIRST_LAYERS[name], list(model)
    return api.nn.Sequential(*layers[:count], *layers[-3:-1], api.nn.Linear(channels, layers[-1].out_features))


def set_up(name):
    workload = WORKLOADS[name]
    shape = workload.shape if THOROUGHNESS > 1 else SHAPES[name]
    theirs = shortened(THEIRS, name, workload.build())
    ours = shortened(OURS, name, PORTS[name](shape[1:], workload.classes))
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs, *batch_for(workload, shape)


def batch_for(workload, shape, seed=0):
    rng = np.random.default_rng(seed)
    if workload.tokens:
        return rng.integers(workload.classes, size=shape), rng.integers(workload.classes, size=shape).ravel()
    return normal(*shape, seed=seed), rng.integers(workload.classes, size=shape[0])


def history_in_pytorch(model, x, y):
    """Outputs and gradients of the first step, and the state after three."""
    optimizer, history = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), {}
    for step in range(3):
        optimizer.zero_grad()
        logits = model(torch.tensor(x, dtype=next(model.parameters()).dtype if x.dtype.kind == "f" else None))
        torch.nn.functional.cross_entropy(logits, torch.tensor(y)).backward()
        if step == 0:
            history = {"output": {"": logits}, "gradient": {n: p.grad.clone() for n, p in model.named_parameters()}}
        optimizer.step()
    return {**history, "state": model.state_dict()}


def our_history(model, x, y):
    def loss_fn(model, x, y):
        logits = model(x)
        return gk.nn.functional.cross_entropy(logits, y), logits

    trainer = gk.Trainer(model, loss_fn, optim.SGD(model.parameters(), 0.01, momentum=0.9))
    logits = trainer.forward(x, y)[1]
    trainer.backward()
    history = {"output": {"": logits}, "gradient": {name: p.grad for name, p in model.named_parameters()}}
    trainer.update()
    trainer.step(x, y)
    trainer.step(x, y)
    return {**history, "state": model.state_dict()}


@pytest.mark.parametrize("name", sample(SHAPES, 2))
def test_float32_agrees_with_pytorch(name):
    """In deep networks float32 PyTorch itself misses the tolerance against float64; we stay near its error.

    On either side, rounding moves a value across a ReLU's kink in about every other batch of a deep network, and that
    dwarfs all other error. A fault would show in every batch, so batches are tried until one is free of that.
    """
    ours, theirs, x, y = set_up(name)
    start, missed = ours.state_dict(), []
    for seed in range(8):
        x, y = batch_for(WORKLOADS[name], x.shape, seed)
        ours.load_state_dict(start)
        exact = history_in_pytorch(copy.deepcopy(theirs).double(), x, y)
        histories, errors = (our_history(ours, x, y), history_in_pytorch(copy.deepcopy(theirs), x, y)), {}
        for part, values in exact.items():
            assert list(histories[0][part]) == list(values)
            errors[part] = [max(error_of(h[part][key], values[key]) for key in values) for h in histories]
        too_large = [part for part, (our, their) in errors.items() if our > max(1e-4, 4 * their)]
        assert "output" not in too_large, errors  # which no kink changes
        if not too_large:
            return
        missed.append(errors)
    pytest.fail(str(missed))


@pytest.mark.parametrize("name", sample(SHAPES, 3))
def test_float64_agrees_with_pytorch_closely(name):
    """Here rounding cannot hide a fault, however deep the network."""
    ours, theirs, x, y = set_up(name)
    got, expected = our_history(ours.double(), x, y), history_in_pytorch(theirs.double(), x, y)
    for part, values in expected.items():
        for key, value in values.items():
            agree(got[part][key], value, 1e-7, f"{part} {key}")


@pytest.mark.parametrize("name", sample(SHAPES, 2))
def test_ten_steps_are_bit_identical_at_any_thread_count(name):
    model, _, x, y = set_up(name)
    states = []
    for threads in (1, 2, 5):
        twin = copy.deepcopy(model)
        rule = optim.AdamW(twin.parameters()) if name == "mlp" else optim.SGD(twin.parameters(), 0.01, momentum=0.9)
        trainer = gk.Trainer(twin, cross_entropy, rule, device=gk.Device("cpu", threads))
        for _ in range(10):
            trainer.step(x, y)
        states.append(twin.state_dict())
        same_bits(states[0], states[-1])
    assert all(np.isfinite(value).all() for value in states[0].values())


def published_resnet18(api):
    """With the names that torchvision and timm use."""
    n = api.nn

    class Block(n.Module):
        def __init__(self, inputs, outputs):
            super().__init__()
            stride = 1 if inputs == outputs else 2
            self.conv1, self.bn1 = n.Conv2d(inputs, outputs, 3, stride, 1, bias=False), n.BatchNorm2d(outputs)
            self.conv2, self.bn2 = n.Conv2d(outputs, outputs, 3, 1, 1, bias=False), n.BatchNorm2d(outputs)
            shortcut = [n.Conv2d(inputs, outputs, 1, 2, bias=False), n.BatchNorm2d(outputs)] if stride == 2 else []
            self.downsample = n.Sequential(*shortcut)

        def forward(self, x):
            out = self.bn2(self.conv2(api.F.relu(self.bn1(self.conv1(x)), inplace=True)))
            out += self.downsample(x)
            return api.F.relu(out, inplace=True)

    model = n.Sequential()
    layers = {"conv1": n.Conv2d(3, 64, 7, 2, 3, bias=False), "bn1": n.BatchNorm2d(64), "relu": n.ReLU()}
    layers["maxpool"] = n.MaxPool2d(3, 2, 1)
    for number, width in enumerate((64, 128, 256, 512), 1):
        layers[f"layer{number}"] = n.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    layers |= {"pool": n.AdaptiveAvgPool2d(1), "flatten": n.Flatten(), "fc": n.Linear(512, 1000)}
    for name, layer in layers.items():
        model.add_module(name, layer)
    return model.eval()


def test_timm_resnet18_gives_pytorchs_logits():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError
    from safetensors.numpy import load_file

    try:
        weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    except LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")
    ours, theirs = published_resnet18(OURS), published_resnet18(THEIRS)
    ours.load_state_dict(weights)
    theirs.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    for shape in ((2, 3, 224, 224), (1, 3, 97, 131)):
        agree(ours(normal(*shape)), theirs(torch.tensor(normal(*shape))))
