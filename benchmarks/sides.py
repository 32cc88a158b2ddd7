"""The contenders. Each runs in a process of its own, so that its memory and its threads are its own."""

import gc
import os
import resource
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

CHECKED_STEPS = 3


def resident_bytes(field: str) -> int:
    """`VmRSS` for now or `VmHWM` for the peak. Without /proc, both give the peak."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return next(int(line.split()[1]) * 1024 for line in status.read_text().splitlines() if line.startswith(field))


def pytorch(name: str, mode: str, threads: int, folder: str) -> tuple[Callable[[], float], Callable[[], dict]]:
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"
    import torch
    from workloads import WORKLOADS, torch_step

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    return torch_step(WORKLOADS[name], mode), dict


def gradkiln(
    name: str, optimizer: str, classes: int, threads: int, folder: str
) -> tuple[Callable[[], float], Callable[[], dict]]:
    """Starts from the weights and batch in `folder`. The first process on a folder finds its kernel cache empty."""
    os.environ.update(GRADKILN_CACHE=f"{folder}/kernels", GRADKILN_THREADS=str(threads))
    from ports import PORTS

    import gradkiln as gk

    batch = dict(np.load(f"{folder}/batch.npz"))
    gk.compile(gk.exp)(np.ones(1))  # loads the compiler, which is not the step's memory
    before = resident_bytes("VmRSS")
    model = PORTS[name](batch["x"].shape[1:], classes)
    model.load_state_dict(np.load(f"{folder}/weights.npz"))
    if optimizer == "sgd":
        rule = gk.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    else:
        rule = gk.optim.AdamW(model.parameters(), 0.001)
    trainer = gk.Trainer(model, lambda model, x, y: gk.nn.functional.cross_entropy(model(x), y), rule)

    def facts() -> dict[str, int]:
        gc.collect()
        held, plan = resident_bytes("VmRSS") - before, trainer.plan(**batch)
        return {
            "held": held,
            "planned": plan.memory.total,
            "arena": plan.memory.arena,
            "live": plan._live_bytes,
            "flops": plan.flops,
        }

    return lambda: trainer.step(**batch).item(), facts


def serve(parent: Connection, side: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    """Reports the first steps. Then answers each number of seconds with a median step time, and None with its facts."""
    step, facts = side(*arguments)
    start = time.perf_counter()
    losses = [step()]
    first = time.perf_counter() - start
    parent.send((first, losses + [step() for _ in range(CHECKED_STEPS - 1)]))
    while (seconds := parent.recv()) is not None:
        times: list[float] = []
        while sum(times) < seconds or len(times) < 3:
            start = time.perf_counter()
            step()
            times.append(time.perf_counter() - start)
        parent.send(statistics.median(times))
    parent.send({**facts(), "peak": resident_bytes("VmHWM")})
