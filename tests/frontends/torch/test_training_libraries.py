"""transformers and Lightning keep working around a model that runs on gradkiln."""

import copy

import pytest
import torch
from oracle import agree
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch_architectures import hub
from torch_roads import same_state, sgd, trains_alike

import gradkiln as gk
from gradkiln.frontends.torch.graph_program import GraphProgram

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("error:(gradkiln has no|a graph runs)")]


@pytest.fixture
def backward_passes(monkeypatch):
    torch.compiler.reset()
    calls, backward = [], GraphProgram.backward
    monkeypatch.setattr(GraphProgram, "backward", lambda *arguments: calls.append(1) or backward(*arguments))
    return calls


def test_under_the_trainer_of_transformers(backward_passes, tmp_path):
    transformers = pytest.importorskip("transformers")
    model, _, batch = hub("distilbert", "SequenceClassification", n_layers=1)
    twin, samples = copy.deepcopy(model), [{name: x[row % 3] for name, x in batch.items()} for row in range(8)]
    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "num_train_epochs": 1}
    options |= {"optim": "sgd", "learning_rate": 0.1, "report_to": [], "use_cpu": True, "disable_tqdm": True}
    model.compile(backend="gradkiln")  # Unlike a wrapper, this keeps the signature that the trainer inspects.
    for each in (twin, model):
        transformers.Trainer(each, transformers.TrainingArguments(tmp_path, **options), train_dataset=samples).train()
    assert len(backward_passes) >= 4
    same_state(model, twin)


def test_under_lightning(backward_passes, tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.GELU(), torch.nn.Linear(6, 3))

        def training_step(self, batch, number):
            return F.cross_entropy(self.net(batch[0]), batch[1])

        def configure_optimizers(self):
            return sgd(self)

    model, loader = Task(), DataLoader(TensorDataset(torch.randn(12, 4), torch.randint(3, (12,))), 4)
    twin, options = copy.deepcopy(model), {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    for each in (twin, torch.compile(model, backend="gradkiln")):
        lightning.Trainer(max_epochs=1, default_root_dir=tmp_path, gradient_clip_val=0.1, **options).fit(each, loader)
    assert len(backward_passes) >= 3
    same_state(model, twin)


def test_a_trained_model_saves_generates_and_returns_its_own_types(tmp_path):
    model, loss_fn, batch = hub("gpt2", "CausalLM", n_layer=1)
    model, twin = trains_alike("trainer", model, loss_fn, batch)
    model.save_pretrained(tmp_path)
    loaded, prompt = type(model).from_pretrained(tmp_path), batch["input_ids"][:1]
    same_state(loaded, model, 0)
    assert model.eval().generate(prompt, max_new_tokens=4).equal(twin.eval().generate(prompt, max_new_tokens=4))

    got, expected = gk.compile(model)(prompt, output_hidden_states=True), model(prompt, output_hidden_states=True)
    assert (type(got), list(got), type(got.past_key_values)) == (
        type(expected),
        list(expected),
        type(expected.past_key_values),
    )
    agree(got.hidden_states[-1], expected.hidden_states[-1])
    following = [model(prompt[:, :1], past_key_values=x.past_key_values).logits for x in (got, expected)]
    agree(*following)
