"""Predicts the real models' speed-ups on many cores from a run on one thread. docs/performance.md has the method.

python benchmarks/cores.py [NAME ...]
"""

import math
import re
import statistics
import sys
import time
from collections import defaultdict
from typing import Any
from unittest import mock

from command_line import parser_of_names
from compare import markdown_table

import gradkiln as gk
from gradkiln.backends.cpu.backend import CpuBackend

CORES = (2, 16, 64)
# These are assumptions. A launch moves a few cache lines in turn, and then each worker adds to one counter.
LAUNCH_SECONDS, LAUNCH_SECONDS_PER_CORE = 1e-6, 0.1e-6
FIRST_STEPS, TIMED_STEPS, WORST_KERNELS = 2, 3, 5


def python_seconds(trainer: gk.Trainer, batch: dict[str, Any]) -> float:
    """The time of a step outside the native call, during which all other cores idle."""
    native, times, run = [], [], CpuBackend.run

    def timed_run(*arguments: Any) -> bool:
        start = time.perf_counter()
        completed = run(*arguments)
        native.append(time.perf_counter() - start)
        return completed

    for _ in range(FIRST_STEPS):
        trainer.step(**batch)
    with mock.patch.object(CpuBackend, "run", timed_run):
        for _ in range(TIMED_STEPS):
            native.clear()
            start = time.perf_counter()
            trainer.step(**batch)
            times.append(time.perf_counter() - start - sum(native))
    return statistics.median(times)


def seconds_on(cores: int, kernel: Any, bytes_per_second: float = math.inf) -> float:
    """A kernel's time if its tasks are equally long, and run in waves of one for each core."""
    if kernel.tasks <= 1:
        return kernel.seconds
    computing = kernel.seconds * math.ceil(kernel.tasks / cores) / kernel.tasks
    moving = min((kernel.bytes_read + kernel.bytes_written) / bytes_per_second, kernel.seconds)
    return max(computing, moving) + LAUNCH_SECONDS + LAUNCH_SECONDS_PER_CORE * cores


def worst_kernels(kernels: list[Any], cores: int) -> list[str]:
    """The kernels that lose most beside a perfect speed-up. Those of like layers are added up."""
    groups = defaultdict(list)
    for kernel in kernels:
        layer = re.sub(r"\.\d+", ".*", kernel.layer) + " (backward)" * kernel.backward
        groups[layer, kernel.name, kernel.tasks].append(seconds_on(cores, kernel) - kernel.seconds / cores)
    worst = sorted(groups.items(), key=lambda item: -sum(item[1]))[:WORST_KERNELS]
    return [
        f"  {sum(lost) * 1e3:6.2f} ms in {len(lost):3} launches of {tasks:4} tasks: {name} in {layer}"
        for (layer, name, tasks), lost in worst
    ]


def measure(name: str, bandwidth: float) -> tuple[dict[str, str], list[str]]:
    import torch
    from real_models import MODELS

    torch.manual_seed(0)
    model, batch = MODELS[name]()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, fused=True)
    trainer = gk.Trainer(model, lambda model, **batch: model(**batch), optimizer, device=gk.Device("cpu", 1))
    python, kernels = python_seconds(trainer, batch), list(trainer.profile(**batch).kernels)
    whole = python + sum(kernel.seconds for kernel in kernels)

    def speed_ups(per_core: float) -> str:
        times = (python + sum(seconds_on(cores, x, per_core * cores) for x in kernels) for cores in CORES)
        return " / ".join(f"{whole / seconds:.1f}" for seconds in times)

    row = {
        "One thread, ms": f"{whole * 1e3:.0f}",
        "Python, ms": f"{python * 1e3:.1f}",
        "Kernels of one task, ms": f"{sum(x.seconds for x in kernels if x.tasks == 1) * 1e3:.1f}",
        "Launches of several tasks": str(sum(x.tasks > 1 for x in kernels)),
        f"**Speed-up on {' / '.join(map(str, CORES))} cores**": f"**{speed_ups(math.inf)}**",
        f"The same at {bandwidth:g} GB/s for each core": speed_ups(bandwidth * 1e9),
    }
    return row, [f"\n{name} loses most on {CORES[-1]} cores:", *worst_kernels(kernels, CORES[-1])]


def main() -> None:
    from real_models import MODELS

    parser = parser_of_names(__doc__, MODELS)
    parser.add_argument("--bandwidth", type=float, default=6, help="the memory's GB/s for each core")
    options = parser.parse_args()
    rows, notes = {}, []
    for name in options.names:
        print(f"profiling {name}", file=sys.stderr)
        rows[name], worst = measure(name, options.bandwidth)
        notes += worst
    print(f"Predicted from one thread of {gk.Device('cpu').model}\n", markdown_table(rows), *notes, sep="\n")


if __name__ == "__main__":
    main()
