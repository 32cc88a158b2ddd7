"""Shows the resident memory of a process over many steps, and over many models that are built, run and dropped.

python benchmarks/leaks.py [steps] [models] [shapes] [--device DEVICE] [--share 0.1]

`models` are alike. Each of `shapes` has sizes of its own, and so needs new machine code. The garbage collector is left
to itself. Each case has a process of its own and an empty cache. It needs Linux.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

import gradkiln as gk
from gradkiln import nn, optim
from gradkiln.nn import functional as F

COUNTS = {"steps": 100_000, "models": 1000, "shapes": 1000}
READINGS = 10


def resident_megabytes() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def trainer_for(hidden: int, device: str) -> gk.Trainer:
    layers = nn.Linear(64, hidden), nn.BatchNorm1d(hidden), nn.ReLU(), nn.Dropout(0.1), nn.Linear(hidden, 10)
    model = nn.Sequential(*layers).to(device)
    optimizer = optim.AdamW(model.parameters())
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, COUNTS["steps"])
    return gk.Trainer(model, lambda model, x, y: F.cross_entropy(model(x), y), optimizer, scheduler=scheduler)


def work_of(case: str, device: str) -> Callable[[int], object]:
    rng = np.random.default_rng(0)

    def step(trainer: gk.Trainer) -> float:
        return trainer.step(rng.standard_normal((32, 64), np.float32), rng.integers(10, size=32)).item()

    def build_and_drop(number: int) -> None:
        trainer = trainer_for(1024 if case == "models" else 16 + 389 * number % 1009, device)
        for _ in range(3):
            step(trainer)
        trainer.model.eval()(np.zeros((32, 64), np.float32)).numpy()

    if case != "steps":
        return build_and_drop
    trainer = trainer_for(128, device)
    return lambda number: step(trainer)


def measure(case: str, count: int, device: str) -> None:
    work = work_of(case, device)
    print(f"{case}, MB after each {count // READINGS:,} of {count:,}:", end="")
    for number in range(count):
        work(number)
        if (number + 1) % (count // READINGS) == 0:
            print(f" {resident_megabytes():.1f}", end="", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(COUNTS))
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--share", type=float, default=1, help="of the usual counts")
    options = parser.parse_args()
    if not set(options.cases) <= set(COUNTS):
        parser.error(f"the cases are {', '.join(COUNTS)}")
    if len(options.cases) > 1:
        for case in options.cases:
            flags = ["--device", options.device, "--share", str(options.share)]
            subprocess.run([sys.executable, __file__, case, *flags], check=True)
        return
    (case,) = options.cases
    with tempfile.TemporaryDirectory() as os.environ["GRADKILN_CACHE"]:
        measure(case, max(round(COUNTS[case] * options.share), READINGS), options.device)


if __name__ == "__main__":
    main()
