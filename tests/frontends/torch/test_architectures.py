"""Published architectures, as their libraries build them, train as they do in PyTorch."""

import copy

import pytest
import torch
from oracle import THOROUGHNESS, agree, error_of
from torch.utils._pytree import tree_map_only
from torch_architectures import TRANSFORMERS, WITH_TORCHVISION
from torch_roads import ROADS, stepper

from gradkiln.jit.cache import TraceCache

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("error:(gradkiln has no kernel for aten|a graph runs)")]

ARCHITECTURES = TRANSFORMERS | WITH_TORCHVISION
USUAL = [("distilbert", "backend"), ("llama with LoRA", "trainer"), ("whisper", "trainer"), ("timm nfnet", "trainer")]


def trained(road, model, loss_fn, batch):
    step = stepper(road, model, loss_fn, torch.optim.SGD(model.parameters(), lr=0.03))
    losses = torch.stack([step(batch) for _ in range(3)])
    return {"the losses": losses, **model.state_dict()}


@pytest.mark.parametrize(
    ("name", "road"), USUAL if THOROUGHNESS == 1 else [(x, y) for x in ARCHITECTURES for y in ROADS]
)
def test_three_steps_agree_in_loss_and_every_weight(name, road, monkeypatch):
    if name in WITH_TORCHVISION:
        pytest.importorskip("timm" if name.startswith("timm") else "torchvision")
    traces, specialize = [], TraceCache._specialize
    monkeypatch.setattr(TraceCache, "_specialize", lambda *arguments: traces.append(1) or specialize(*arguments))
    model, loss_fn, batch = ARCHITECTURES[name]()
    start, twin, wide = copy.deepcopy(model.state_dict()), copy.deepcopy(model), copy.deepcopy(model)
    model_in_float64 = copy.deepcopy(model).double()
    got, expected = trained(road, model, loss_fn, batch), trained("eager", twin, loss_fn, batch)
    assert len(traces) <= 2
    if max(error_of(got[key], x) for key, x in expected.items() if x.is_floating_point()) > 1e-4:
        # In a deep network float32 PyTorch is itself further than that from the exact result.
        in_float64 = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, batch)
        exact = trained("eager", wide.double(), loss_fn, in_float64)
        bound = 4 * max(error_of(x, exact[key]) for key, x in expected.items() if x.is_floating_point())
        if max(error_of(got[key], x) for key, x in exact.items() if x.is_floating_point()) > bound:
            # Rounding has put a value on the other side of a kink, which in float64 does not happen.
            again = trained(road, model_in_float64, loss_fn, in_float64)
            for key, x in exact.items():
                agree(again[key], x, 1e-9, key)
                agree(got[key], x, 1e-3, key)
        return
    for key, x in expected.items():
        agree(got[key], x, what=key)
        # Weights move little, so their changes are compared too.
        if key in start and x.is_floating_point() and x.numel():
            change = (x - start[key]).abs().max()
            assert (got[key] - x).abs().max() <= 0.02 * change + 1e-6 * max(1, x.abs().max()), key
