"""A few steps of each of the benchmark's models on a GPU backend, against the CPU."""

import copy

import numpy as np
import pytest
from gpus import gpu_like
from oracle import THOROUGHNESS, agree, cross_entropy

import gradkiln as gk
from benchmarks.ports import PORTS
from benchmarks.workloads import WORKLOADS
from gradkiln import optim
from tests.test_workloads import batch_for, shortened

SHAPES = {
    "mlp": (19, 784),
    "convnet": (5, 1, 28, 28),
    "resnet18": (3, 3, 33, 33),
    "mobilenet": (3, 3, 33, 33),
    "lstm": (3, 7),
    "gru": (5, 9, 40),
    "transformer": (2, 19),
    "deform": (2, 3, 9, 10),
}
# In float32, rounding moves some value across a ReLU's kink in these, and that dwarfs what a fault might do.
DEEP = ("resnet18", "mobilenet")


@pytest.mark.parametrize("variant", range(1 if THOROUGHNESS == 1 else 3))
@pytest.mark.parametrize("name", ["convnet", "lstm"] if THOROUGHNESS == 1 else SHAPES)
def test_three_steps_give_the_cpus_state(name, variant):
    workload, shape = WORKLOADS[name], SHAPES[name]
    model = shortened(gk, name, PORTS[name](shape[1:], workload.classes))
    if name == "gru":
        model.lengths = gk.tensor([7, 2, 5, 1, 7])
    model = model.double() if name in DEEP else model
    results = []
    for device in ("cpu", gpu_like(list(SHAPES).index(name) + variant)):
        twin = copy.deepcopy(model)
        trainer = gk.Trainer(twin, cross_entropy, optim.SGD(twin.parameters(), 0.001, momentum=0.9), device=device)
        losses = [trainer.step(*batch_for(workload, shape, seed)) for seed in range(3)]
        momenta = {n: trainer.optimizer.state[p]["momentum_buffer"] for n, p in twin.named_parameters()}
        results.append([{"losses": np.array([loss.item() for loss in losses])}, twin.state_dict(), momenta])
    for expected, got in zip(*results, strict=True):
        for key, value in expected.items():
            agree(got[key], value, 1e-6 if name in DEEP else 1e-4, key)
