"""The first training step from an empty cache, for many distinct kernels and for repeated layers.

python benchmarks/startup.py [densenet] [depth]
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from command_line import parser_of_names
from scaling import batch_of, encoder, in_new_processes, seconds, trainer_of

import gradkiln as gk
from gradkiln import Tensor, nn

GROWTH = 32


def _unit(inputs: int, outputs: int, kernel: int) -> nn.Module:
    return nn.Sequential(
        nn.BatchNorm2d(inputs), nn.ReLU(), nn.Conv2d(inputs, outputs, kernel, 1, kernel // 2, bias=False)
    )


class DenseBlock(nn.Module):
    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(_unit(width + GROWTH * number, 4 * GROWTH, 1), _unit(4 * GROWTH, GROWTH, 3))
            for number in range(count)
        )

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for layer in self.layers:
            features.append(layer(gk.cat(features, 1)))
        return gk.cat(features, 1)


def densenet121() -> nn.Module:
    """No two of its 58 layers have the same shapes."""
    layers, width = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for count in (6, 12, 24):
        layers.append(DenseBlock(width, count))
        width = (width + GROWTH * count) // 2
        layers += [_unit(2 * width, width, 1), nn.AvgPool2d(2)]
    head = [nn.BatchNorm2d(1024), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1024, 1000)]
    return nn.Sequential(*layers, DenseBlock(width, 16), *head)


def _processor_seconds() -> float:
    """Those of this process, and of the helper processes that have ended."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _cold(build: Callable[[], nn.Module], batch: tuple[Any, ...]) -> list[str]:
    with tempfile.TemporaryDirectory() as os.environ["GRADKILN_CACHE"]:
        trainer, start = trainer_of(build()), _processor_seconds()
        first, used = seconds(trainer.step, *batch), _processor_seconds() - start
        step = statistics.median(seconds(trainer.step, *batch) for _ in range(3))
        return [f"{first:.1f}", f"{used:.1f}", f"{step * 1e3:.0f}", str(len(trainer.plan(*batch).kernels))]


PARTS = {
    "densenet": {"DenseNet-121": (densenet121, ("resnet18", 8))},
    "depth": {f"Transformer, {depth} layers": (partial(encoder, depth), ("transformer", 4)) for depth in (4, 12, 40)},
}


def main() -> None:
    parser = parser_of_names(__doc__, PARTS, "part")
    parts = parser.parse_args().names
    print(
        "| Model | First step, s | Its processor time, s | Later steps, ms | Kernel launches |\n|---|--:|--:|--:|--:|"
    )
    for part in parts:
        for label, (build, batch) in PARTS[part].items():
            (cells,) = in_new_processes(1, _cold, build, batch_of(*batch))
            print(f"| {' | '.join([label, *cells])} |", flush=True)


if __name__ == "__main__":
    main()
