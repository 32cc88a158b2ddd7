"""Times a step with run-time sizes beside a program that is compiled for exactly each size.

python benchmarks/dynamic.py [NAME ...]
"""

import copy
import os
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from command_line import parser_of_names
from compare import markdown_table

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.cli.models import BUILT_IN
from gradkiln.nn import functional as F

CLASSES, VOCABULARY, WIDTH = 10, 2000, 384
_rng = np.random.default_rng(0)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(256, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 6, 4 * WIDTH, activation="gelu", batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, CLASSES)

    def forward(self, ids: gk.Tensor) -> gk.Tensor:
        x = self.tokens(ids) + self.positions(gk.arange(ids.shape[1]))
        return self.head(self.encoder(x, src_key_padding_mask=ids == 0).mean(1))


class Recurrent(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm, self.head = nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, CLASSES)

    def forward(self, x: gk.Tensor) -> gk.Tensor:
        return self.head(self.lstm(x)[0][:, -1])


def images(batch: int, height: int, width: int) -> Any:
    return _rng.standard_normal((batch, 3, height, width), np.float32)


TEXT_SIZES = [(8, 64), (7, 100), (1, 8), (1, 77), (3, 19), (32, 8), (5, 129), (16, 61), (32, 256)]
IMAGE_SIZES = [(8, 96, 96), (7, 128, 112), (1, 48, 48), (1, 224, 224), (3, 75, 141), (32, 32, 32), (12, 200, 200)]
# Each model, its input for given sizes, and the sizes. The first two are the ones that the trainer meets first.
MODELS: dict[str, tuple[Callable[[], Any], Callable[..., Any], list[Any]]] = {
    "transformer": (Transformer, lambda *shape: _rng.integers(1, VOCABULARY, shape), TEXT_SIZES),
    "lstm": (Recurrent, lambda *shape: _rng.standard_normal((*shape, 128), np.float32), TEXT_SIZES),
    "resnet18": (lambda: BUILT_IN["resnet18"]((3, 224, 224), CLASSES), images, IMAGE_SIZES),
    "mobilenet": (lambda: BUILT_IN["mobilenet"]((3, 224, 224), CLASSES), images, IMAGE_SIZES),
    "mlp": (
        lambda: BUILT_IN["mlp"]((784,), CLASSES),
        lambda batch: _rng.standard_normal((batch, 784), np.float32),
        [(128,), (100,), (1,), (17,), (129,), (2048,)],
    ),
}


def trainer_of(model: Any, dynamic: bool | None) -> gk.Trainer:
    optimizer = optim.AdamW(model.parameters(), lr=1e-4)
    return gk.Trainer(model, lambda model, x, y: F.cross_entropy(model(x), y), optimizer, dynamic=dynamic)


def ratio_of_times(trainers: list[gk.Trainer], batch: Any, seconds: float) -> tuple[float, float]:
    """Return the second trainer's time for a step, and the median ratio of the first one's to it, taken in turn."""

    def timed(trainer: gk.Trainer) -> float:
        start = time.perf_counter()
        trainer.step(*batch)
        return time.perf_counter() - start

    pairs, end = [], time.perf_counter() + seconds
    while len(pairs) < 5 or time.perf_counter() < end:
        pairs.append(list(map(timed, trainers)))
    return statistics.median(exact for _, exact in pairs), statistics.median(a / b for a, b in pairs)


def measure(name: str, seconds: float) -> dict[str, dict[str, str]]:
    build, inputs, sizes = MODELS[name]
    model = build()
    varying, exact = trainer_of(model, None), trainer_of(copy.deepcopy(model), False)
    columns, largest, first_steps = {}, 0, []
    for number, size in enumerate(sizes):
        batch = inputs(*size), _rng.integers(0, CLASSES, size[0])
        start = time.perf_counter()
        varying.step(*batch)
        first_steps.append(time.perf_counter() - start)
        largest = max(largest, exact.plan(*batch).memory.arena)
        if number:
            exact.step(*batch)
            step, ratio = ratio_of_times([varying, exact], batch, seconds)
            columns[" x ".join(map(str, size))] = {
                f"{name}: exact size, ms": f"{step * 1e3:.1f}",
                "**Run-time sizes over exact**": f"**{ratio:.2f}**",
                "Arena over the largest exact one so far": f"{varying.plan(*batch).memory.arena / largest:.2f}",
            }
    assert varying.compilations == 2
    print(f"{name}: the first step takes {first_steps[0]:.1f} s, and that with run-time sizes {first_steps[1]:.1f} s")
    return columns


def main() -> None:
    parser = parser_of_names(__doc__, MODELS)
    parser.add_argument("--seconds", type=float, default=2, help="how long to time each size")
    options = parser.parse_args()
    warnings.filterwarnings("ignore", ".*has been compiled")  # The exact sizes are compiled on purpose.
    with tempfile.TemporaryDirectory() as os.environ["GRADKILN_CACHE"]:
        for name in options.names:
            print(markdown_table(measure(name, options.seconds)), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
