"""Start-up, overhead, threads and growth. docs/performance.md has the method.

python benchmarks/scaling.py [import] [overhead] [threads] [processes] [growth]
"""

import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import numpy as np
from command_line import parser_of_names
from ports import PORTS
from timing import in_turn

import gradkiln as gk
from gradkiln import nn

# The batch's shape and the number of classes, as in workloads.py, which needs PyTorch.
BATCHES = {
    "resnet18": ((16, 3, 224, 224), 1000),
    "mobilenet": ((16, 3, 160, 160), 1000),
    "lstm": ((32, 64), 96),
    "transformer": ((16, 128), 2048),
}
Rows = Iterator[tuple[str, str]]


def trainer_of(model: nn.Module, threads: int | None = None) -> gk.Trainer:
    def loss(model: nn.Module, x: gk.Tensor, y: gk.Tensor) -> gk.Tensor:
        return nn.functional.cross_entropy(model(x), y)

    return gk.Trainer(
        model, loss, gk.optim.AdamW(model.parameters(), 1e-4), device=gk.Device("cpu", threads), dynamic=False
    )


def model_of(name: str) -> nn.Module:
    shape, classes = BATCHES[name]
    return PORTS[name](shape[1:], classes)


def batch_of(name: str, *sizes: int) -> tuple[Any, Any]:
    """`sizes` replace the first of the usual ones."""
    (shape, classes), rng = BATCHES[name], np.random.default_rng(0)
    shape = (*sizes, *shape[len(sizes) :])
    if len(shape) == 2:
        return rng.integers(classes, size=shape), rng.integers(classes, size=shape).ravel()
    return rng.standard_normal(shape, np.float32), rng.integers(classes, size=shape[0])


def seconds(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def median_ratio(a: list[float], b: list[float]) -> float:
    return statistics.median(np.divide(a, b))


def in_new_processes(count: int, function: Callable[..., Any], *arguments: Any) -> list[Any]:
    with ProcessPoolExecutor(count, multiprocessing.get_context("spawn")) as pool:
        return [future.result() for future in [pool.submit(function, *arguments) for _ in range(count)]]


def importing() -> Rows:
    script = "from time import monotonic as t; a = t(); import numpy; b = t(); import gradkiln; print(t() - a, b - a)"
    with tempfile.TemporaryDirectory() as folder:
        # An installed package has its bytecode, so the first run writes that.
        environment = {**os.environ, "PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        printed = [subprocess.check_output([sys.executable, "-c", script], env=environment) for _ in range(16)]
    whole, numpys = np.median([list(map(float, line.split())) for line in printed[1:]], axis=0)
    yield "`import gradkiln`, and NumPy's part of that", f"{whole:.2f} s, {numpys:.2f} s"


def overhead() -> Rows:
    trainer = trainer_of(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3)))
    step = partial(trainer.step, np.ones((8, 4), np.float32), np.zeros(8, np.int64))
    step()
    yield "A whole step of a 4-8-3 network", f"{statistics.median(in_turn([step], seconds=0.2)[0]) * 1e6:.0f} µs"


def threads() -> Rows:
    for name in ("resnet18", "transformer"):
        steps = [partial(trainer_of(model_of(name), count).step, *batch_of(name)) for count in (1, 2)]
        yield f"Two threads over one, {name}", f"{median_ratio(*in_turn(steps, pause=0)):.2f}"


def _train_together(name: str, barrier: Any) -> float:
    step = partial(trainer_of(model_of(name)).step, *batch_of(name))
    step()
    barrier.wait()
    return sum(seconds(step) for _ in range(8))


def processes() -> Rows:
    def slowest(name: str, count: int) -> float:
        with multiprocessing.Manager() as manager:
            return max(in_new_processes(count, _train_together, name, manager.Barrier(count)))

    for name in ("resnet18", "transformer", "lstm"):
        ratios = [slowest(name, 2) / slowest(name, 1) for _ in range(3)]
        yield f"Time of two processes over one, {name}", f"{statistics.median(ratios):.2f}"


def _cold(build: Callable[[], nn.Module], *batches: tuple[Any, ...]) -> list[tuple[float, float, int]]:
    """For each batch in turn, from an empty cache: the seconds of compiling and of a step, and the planned bytes."""
    with tempfile.TemporaryDirectory() as os.environ["GRADKILN_CACHE"]:
        trainer, figures = trainer_of(build()), []
        for batch in batches:
            first, *later = (seconds(trainer.step, *batch) for _ in range(6))
            step = statistics.median(later)
            figures.append((first - step, step, trainer.plan(*batch).memory.total))
        return figures


def encoder(depth: int) -> nn.Module:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0.0, batch_first=True, norm_first=True) for _ in range(depth))
    return nn.Sequential(nn.Embedding(2048, 256), *layers, nn.Linear(256, 2048), nn.Flatten(0, 1))


def growth() -> Rows:
    pairs = {
        "batch, resnet18": [(partial(model_of, "resnet18"), batch_of("resnet18", size)) for size in (4, 40)],
        "batch, transformer": [(partial(model_of, "transformer"), batch_of("transformer", size)) for size in (8, 80)],
        "length, lstm": [(partial(model_of, "lstm"), batch_of("lstm", 32, size)) for size in (64, 640)],
        "depth, transformer": [(partial(encoder, depth), batch_of("transformer", 4)) for depth in (4, 40)],
    }
    for label, sides in pairs.items():
        small, large = (in_new_processes(1, _cold, *side)[0][0] for side in sides)
        yield f"Ten times the {label}: compiling, step, memory", ", ".join(f"{x:.1f}" for x in np.divide(large, small))


PARTS = {"import": importing} | {part.__name__: part for part in (overhead, threads, processes, growth)}


def main() -> None:
    parser = parser_of_names(__doc__, PARTS, "part")
    parts = parser.parse_args().names
    print("| What | Measured |\n|---|--:|")
    for part in parts:
        for label, figure in PARTS[part]():
            print(f"| {label} | {figure} |", flush=True)


if __name__ == "__main__":
    main()
