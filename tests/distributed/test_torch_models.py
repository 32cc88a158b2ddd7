"""PyTorch's models on a GPU, on several devices and under MPI give what PyTorch gives on the whole batch."""

import copy
from functools import partial

import pytest
import torch
from oracle import agree, gpu, sample
from paths import SUPPORT
from torch import nn, optim
from torch.nn import functional as F
from torch_roads import eager_step, same_state, sgd

import gradkiln as gk

from .test_ranks import mpiexec

pytestmark = pytest.mark.filterwarnings("error:gradkiln has no", "error:the batch cannot be split")

TWO = ["cpu", "cpu:1"]


def normalized(norm=nn.SyncBatchNorm):
    return nn.Sequential(nn.Linear(4, 6, bias=False), norm(6), nn.Tanh(), nn.Linear(6, 3))


def classify(model, x, y):
    return F.cross_entropy(model(x), y)


def batch(rows=7):
    return torch.randn(rows, 4), torch.randint(3, (rows,))


CASES = [
    pytest.param("a GPU", partial(optim.AdamW, lr=0.01), id="a GPU, compiled"),
    pytest.param("a GPU", optim.Adagrad, id="a GPU, in PyTorch"),
    pytest.param("two devices", optim.Adagrad, id="two devices, in PyTorch"),
    pytest.param("two devices", partial(optim.AdamW, lr=0.01), id="two devices, compiled"),
]


@pytest.mark.parametrize(("where", "make"), sample(CASES, 2))
def test_pytorch_sees_every_step_and_we_see_its_changes(where, make):
    model = normalized()
    model[3].bias.requires_grad_(False)
    twin = copy.deepcopy(model)
    optimizer, reference = make(model.parameters()), make(twin.parameters())
    trainer = gk.Trainer(model, classify, optimizer, device=gpu() if where == "a GPU" else TWO)
    for road in ("step", "step", "PyTorch", "step", "in parts", "step"):
        data = batch()
        expected = eager_step(twin, classify, reference, *data)
        if road == "in parts":
            loss = trainer.forward(*data)
            trainer.backward()
            agree(model[0].weight.grad, twin[0].weight.grad)
            trainer.update()
        else:
            loss = trainer.step(*data) if road == "step" else eager_step(model, classify, optimizer, *data)
        agree(loss, expected)
        same_state(model, twin)
        for each in (model, twin):
            each[3].bias.data[0] += 0.5
    torch.testing.assert_close(optimizer.state_dict()["state"], reference.state_dict()["state"], atol=1e-4, rtol=1e-3)
    agree(trainer.evaluate(*data), classify(twin, *data))


def test_plain_batch_norm_has_statistics_for_each_shard():
    model, (x, y) = normalized(nn.BatchNorm1d), batch()
    twins = [copy.deepcopy(model) for _ in TWO]
    shards = zip(twins, x.split(4), y.split(4), strict=True)
    expected = sum(classify(twin, x, y) * len(x) / 7 for twin, x, y in shards)
    agree(gk.Trainer(model, classify, sgd(model), device=TWO).step(x, y), expected)
    agree(model[1].running_var, (4 * twins[0][1].running_var + 3 * twins[1][1].running_var) / 7)
    assert model[1].num_batches_tracked == 1


def test_pytorch_code_sees_the_size_of_the_whole_batch():
    def loss_fn(model, x, y):
        picked = model(x).log_softmax(1)[range(len(x)), y]
        return -picked.sum() / (float(x.size(0)) if len(x) == 5 else 1), picked * torch.ones(len(x)), len(x)

    model = nn.Linear(4, 3)
    twin, trainer = copy.deepcopy(model), gk.Trainer(model, loss_fn, sgd(model), device=TWO)
    reference = sgd(twin)
    for rows in (5, 3):
        data = batch(rows)
        loss, picked, counted = trainer.step(*data)
        agree(picked, loss_fn(twin, *data)[1])
        agree(loss, eager_step(twin, lambda *arguments: loss_fn(*arguments)[0], reference, *data))
        assert counted == rows
    same_state(model, twin)


def test_two_ranks_train_and_resume(tmp_path):
    job = mpiexec(SUPPORT / "torch_rank_program.py", tmp_path)
    assert (job.returncode, job.stdout.count("agreed")) == (0, 2), job.stderr


@pytest.mark.libraries
def test_a_split_batch_of_a_language_model_with_ignored_labels():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=11, use_cache=False, **sizes))
    twin, tokens = copy.deepcopy(model), torch.randint(11, (5, 6))
    mask = (torch.arange(6) < torch.tensor([[6], [5], [6], [2], [3]])).long()
    data = transformers.BatchEncoding(
        {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask == 1, -100)}
    )
    result = gk.Trainer(model, lambda model, data: model(**data), sgd(model), device=TWO).step(data)
    agree(result.logits, twin(**data).logits)
    agree(result.loss, eager_step(twin, lambda model: model(**data).loss, sgd(twin)))
    same_state(model, twin)
