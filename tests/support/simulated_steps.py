"""Run under Oclgrind: steps that use every kind of GPU schedule, with the limits of a large GPU.

With the argument "dynamic", the steps have run-time sizes.
"""

import copy
import sys
from dataclasses import replace

import numpy as np

import gradkiln as gk
from gradkiln import nn
from gradkiln.nn import functional as F


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            nn.Conv2d(3, 8, 3, 1, 1),
            nn.BatchNorm2d(8),
            nn.Tanh(),
            nn.Conv2d(8, 8, 3, 2, 1),
            nn.Conv2d(8, 8, 3, 1, 1, groups=8),
        )
        self.embed, self.gru = nn.Embedding(5, 8), nn.GRU(8, 12, batch_first=True)
        self.block, self.out = nn.TransformerEncoderLayer(12, 2, 70, 0.0, "gelu", batch_first=True), nn.Linear(12, 5)

    def forward(self, images, tokens, lengths):
        x = self.images(images).flatten(2).transpose(1, 2) + self.embed(tokens)
        return self.out(self.block(self.gru(x, lengths=lengths)[0]).cumsum(1)).flatten(0, 1)


def loss_fn(model, images, tokens, lengths):
    return F.cross_entropy(model(images, tokens, lengths), tokens.flatten())


simulator = next(device for device in gk.devices() if "Oclgrind" in device.model)
assert simulator.kind == "software" and gk.Device("auto") != simulator
real = simulator._backend
limits = replace(real.description.limits, units=40)
simulator._backend = type(real)(replace(real.description, limits=limits), real._device)

rng, model, states = np.random.default_rng(0), Everything(), []
dynamic = sys.argv[1] == "dynamic"
# Each batch has its image size, its number of tokens and its lengths.
settings = [((5, 6), 9, [4, 8]), ((1, 3), 2, [2])] if dynamic else [((7, 9), 20, [4, 19, 11])]
batches = [
    (rng.standard_normal((len(lengths), 3, *size)), rng.integers(5, size=(len(lengths), tokens)), np.array(lengths))
    for size, tokens, lengths in settings
]
for device in ("cpu", simulator):
    twin = copy.deepcopy(model)
    rule = gk.optim.SGD(twin.parameters(), 0.1, clip_global_norm=1.0)
    trainer = gk.Trainer(twin, loss_fn, rule, device=device, dynamic=dynamic)
    for batch in batches:
        trainer.step(*batch)
    assert trainer.compilations == 1
    states.append(twin.state_dict())
for name, value in states[0].items():
    np.testing.assert_allclose(states[1][name], value, atol=1e-4, err_msg=name)
print("agreed")
