"""Whole models: from PyTorch's exporter or a hub, through training, and out again to ONNX Runtime."""

import math
import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from oracle import THOROUGHNESS, agree, normal
from torch import nn as tn

import gradkiln as gk
from benchmarks.workloads import Residual, conv_bn, mobilenet, pooled_head, resnet18
from gradkiln import optim


def exported(model, path, *examples, opset=19, **options):
    names = [f"in{number}" for number in range(len(examples))]
    options = {
        "dynamic_axes": {name: {0: "batch"} for name in names},
        "do_constant_folding": False,
        "autograd_inlining": False,
    } | options
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tensors = tuple(map(torch.tensor, examples))
        torch.onnx.export(model, tensors, path, input_names=names, opset_version=opset, dynamo=False, **options)
    return gk.onnx.load(path)


def gradients_agree(ours, theirs, *inputs, tolerance=1e-4):
    expected = theirs(*map(torch.tensor, inputs))
    upstream = normal(*expected.shape, seed=7, dtype=inputs[0].dtype if inputs[0].dtype.kind == "f" else np.float32)
    expected.backward(torch.tensor(upstream))

    def loss_fn(model, upstream, *inputs):
        (y,) = model(*inputs)
        return (y * upstream).sum(), y

    trainer = gk.Trainer(ours, loss_fn, optim.SGD(ours.parameters(), 1e-4))
    agree(trainer.forward(upstream, *inputs)[1], expected, tolerance)
    trainer.backward()
    assert set(dict(ours.named_parameters())) == set(dict(theirs.named_parameters()))
    for name, parameter in theirs.named_parameters():
        agree(ours.get_parameter(name).grad, parameter.grad, tolerance, name)
    return trainer


def small_resnet():
    body = [*conv_bn(8, 12, 3, 2), tn.ReLU(), *conv_bn(12, 12, 3)]
    stem = [*conv_bn(3, 8, 7, 2), tn.ReLU(), tn.MaxPool2d(3, 2, 1)]
    return tn.Sequential(*stem, Residual(body, conv_bn(8, 12, 1, 2)), tn.ReLU(), *pooled_head(12, 5))


def small_mobilenet():
    body = [*conv_bn(8, 24, 1), tn.ReLU6(), *conv_bn(24, 24, 3, 1, 24), tn.Hardswish(), *conv_bn(24, 8, 1)]
    return tn.Sequential(*conv_bn(3, 8, 3, 2), tn.ReLU6(), Residual(body), *pooled_head(8, 5))


class Tagger(tn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = tn.LSTM(5, 7, 2, batch_first=True, bidirectional=True), tn.Linear(14, 3)

    def forward(self, x):
        return self.out(self.lstm(x)[0])


def deformed(x, weight, offset, mask):
    """A 3 x 3 deformable convolution with a padding of 1, from grid_sample."""
    height, width = x.shape[2:]
    rows, columns = torch.meshgrid(torch.arange(height), torch.arange(width), indexing="ij")
    total = 0
    for tap in range(9):
        y, z = rows + tap // 3 - 1 + offset[:, 2 * tap], columns + tap % 3 - 1 + offset[:, 2 * tap + 1]
        grid = torch.stack([2 * z / (width - 1) - 1, 2 * y / (height - 1) - 1], -1)
        samples = tn.functional.grid_sample(x, grid, align_corners=True) * mask[:, tap, None]
        total = total + torch.einsum("nchw,oc->nohw", samples, weight.flatten(2)[..., tap])
    return total


class AsDeformConv(torch.autograd.Function):
    forward = staticmethod(lambda context, *operands: deformed(*operands))

    @staticmethod
    def symbolic(graph, x, weight, offset, mask):
        bias = graph.op("Constant", value_t=torch.zeros(weight.type().sizes()[0]))
        return graph.op("DeformConv", x, weight, offset, bias, mask, pads_i=[1] * 4)


class Deformable(tn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.field = tn.Conv2d(3, 6, 3, padding=1), tn.Conv2d(6, 27, 3, padding=1)
        self.weight, self.head = tn.Parameter(torch.randn(5, 6, 3, 3) / 7), tn.Sequential(*pooled_head(5, 4))

    def forward(self, x):
        x = self.stem(x).tanh()
        offset, mask = self.field(x).split([18, 9], 1)
        run = AsDeformConv.apply if torch.onnx.is_in_onnx_export() else deformed
        return self.head(run(x, self.weight, offset, mask.sigmoid()).tanh())


NETWORKS = {
    "resnet": (small_resnet, (3, 29, 22)),
    "mobilenet": (small_mobilenet, (3, 13, 10)),
    "lstm": (Tagger, (6, 5)),
    "deformable": (Deformable, (3, 7, 6)),
}
if THOROUGHNESS > 1:
    NETWORKS |= {"resnet18": (resnet18, (3, 64, 64)), "mobilenet_v2": (mobilenet, (3, 64, 64))}


@pytest.mark.parametrize("name", NETWORKS)
def test_a_pytorch_network_trains_as_in_pytorch_and_exports_again(name, tmp_path):
    build, shape = NETWORKS[name]
    theirs = build().eval()
    ours = exported(theirs, tmp_path / "model.onnx", normal(2, *shape))
    # In float32, rounding flips some ReLU of a deep network, which changes its gradients by a percent.
    deep = sum(1 for _ in theirs.parameters()) > 50
    x = normal(3, *shape, dtype=np.float64 if deep else np.float32)
    if deep:
        ours.double(), theirs.double()
    gradients_agree(ours.train(), theirs.train(), x).update()
    for key, buffer in theirs.named_buffers():
        if "running" in key:
            agree(ours.state_dict()[key], buffer, what=key)

    gk.onnx.save(ours.float(), tmp_path / "tuned.onnx")
    before, after = (onnx.load(tmp_path / file).graph for file in ("model.onnx", "tuned.onnx"))
    assert (list(after.input), list(after.output)) == (list(before.input), list(before.output))
    x = normal(5, *shape)
    outputs = [
        onnxruntime.InferenceSession(tmp_path / f).run(None, {"in0": x})[0] for f in ("model.onnx", "tuned.onnx")
    ]
    agree(ours.eval()(x)[0], outputs[1])
    assert not np.array_equal(*outputs)


class SpelledOut(tn.Module):
    """A transformer block as older code writes it."""

    def __init__(self, masking, gelu):
        super().__init__()
        self.norm, self.qkv, self.masking, self.gelu = tn.LayerNorm(8), tn.Linear(8, 24), masking, gelu

    def forward(self, x, present):
        q, k, v = self.qkv(self.norm(x)).reshape(x.shape[0], -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        return self.gelu(self.masking(q, k.transpose(2, 3), present[:, None, None]).softmax(-1) @ v)


def by_tanh(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def nearly_gelu(x):
    return 0.5 * x * (1 + torch.erf(x / 1.4))


SPELLINGS = {
    "added": (lambda q, k, m: q @ k / 2 + (1 - m) * -1e4 * m.amax(-1, True), tn.functional.gelu, "gelu"),
    "filled": (lambda q, k, m: ((q * 0.5) @ k).masked_fill(m == 0, -1e9), by_tanh, "gelu_by_tanh"),
    "causal": (lambda q, k, m: q @ k * 0.5 + torch.full((5, 5), -math.inf).triu(1) + 0 * m, nearly_gelu, "erf"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_spelled_out_layers_reach_the_tuned_operators(spelling, tmp_path):
    masking, gelu, expected = SPELLINGS[spelling]
    theirs, inputs = SpelledOut(masking, gelu), (normal(3, 5, 8), np.float32([[1, 1, 1, 0, 0], [0] * 5, [1] * 5]))
    ours = exported(theirs, tmp_path / "model.onnx", *inputs, opset=14)
    assert not {"LayerNormalization", "Gelu", "Attention"} & {node.op_type for node in ours.nodes}
    listing = str(gk.trace(ours, inputs={f"in{n}": gk.Spec(x.shape) for n, x in enumerate(inputs)}))
    assert all(f"= {name}(" in listing for name in ("variance", "attention", expected))
    assert "= softmax(" not in listing
    gradients_agree(ours, theirs, *inputs)


@pytest.fixture
def minilm():
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except LocalEntryNotFoundError:
        pytest.skip("huggingface.co cannot be reached")


def test_minilm_agrees_with_onnx_runtime(minilm):
    network = gk.onnx.load(minilm)
    assert sum(parameter.numel() for parameter in network.parameters()) == 22_565_376
    model, session = gk.compile(network), onnxruntime.InferenceSession(minilm)
    for batch, length in [(1, 7), (3, 75), (1, 1), (16, 128), (2, 512)][: 3 * THOROUGHNESS]:
        rng = np.random.default_rng(length)
        ids = rng.integers(1000, 30000, (batch, length))
        mask = (np.arange(length) <= rng.integers(length, size=(batch, 1))).astype(np.int64)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}
        agree(model(**inputs)[0], session.run(None, inputs)[0])
    assert model.compilations == 2
    names = "+".join(kernel.name for kernel in model.plan(**inputs).kernels).split("+")
    assert names.count("attention_forward") == 6


def test_the_example_fine_tunes_minilm_and_exports_it(minilm, tmp_path):
    from examples import finetune_onnx

    accuracy, difference = finetune_onnx.main(tmp_path / "parcels.onnx")
    assert accuracy > 0.9
    assert difference < 1e-4
