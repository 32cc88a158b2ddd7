"""Times the training steps of workloads.py on gradkiln and on PyTorch at its best. docs/performance.md has the method.

python benchmarks/compare.py [NAME ...]
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import sides

ROUNDS = 5
NEEDS_TORCHVISION = "deform needs torchvision: docs/performance.md says how to install it."
# Later steps drift apart by rounding, the faster the deeper the network.
FIRST_LOSS_TOLERANCE, LATER_LOSS_TOLERANCE = 1e-4, 2e-2


class Contender:
    def __init__(self, side: Callable[..., Any], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=sides.serve, args=(theirs, side, arguments))
        self._process.start()
        theirs.close()
        self.first_step, self.losses = self._pipe.recv()
        self.times: list[float] = []

    def take_turn(self, seconds: float) -> None:
        time.sleep(0.3)  # the last contender's threads stop spinning
        self._pipe.send(seconds)
        self.times.append(self._pipe.recv())

    def finish(self) -> dict[str, int]:
        self._pipe.send(None)
        facts = self._pipe.recv()
        self._process.join()
        return facts

    @property
    def median(self) -> float:
        return statistics.median(self.times)


def save_start(workload: Any, folder: str) -> None:
    """The weights and batch that `workloads.torch_step` starts from."""
    import torch

    torch.manual_seed(0)
    model, (x, y) = workload.build(), workload.batch()
    np.savez(f"{folder}/weights.npz", **{name: value.numpy() for name, value in model.state_dict().items()})
    np.savez(f"{folder}/batch.npz", x=x.numpy(), y=y.numpy())


def megabytes(*counts: int) -> str:
    return " / ".join(f"{count / 1e6:.0f}" for count in counts)


def measure(name: str, workload: Any, options: argparse.Namespace, folder: str) -> tuple[dict[str, str], list[str]]:
    """A row of the table, and what is wrong, if anything."""
    from gradkiln import Device
    from gradkiln.runtime.roofline import flops_per_second

    save_start(workload, folder)
    arguments = (name, workload.optimizer, workload.classes, options.threads, folder)
    cold = Contender(sides.gradkiln, *arguments)
    cold_facts, ours, peers = cold.finish(), Contender(sides.gradkiln, *arguments), {}
    for mode in options.modes:
        try:
            peers[mode] = Contender(sides.pytorch, name, mode, options.threads, folder)
        except EOFError:
            sys.exit(f"PyTorch failed in mode {mode}. torch.compile needs a C++ compiler; --modes can leave it out.")
    limits = []
    for _ in range(ROUNDS):
        for contender in (ours, *peers.values()):
            contender.take_turn(options.seconds)
        limits.append(flops_per_second(Device("cpu", options.threads)))
    facts, peer_facts = ours.finish(), {mode: peer.finish() for mode, peer in peers.items()}
    best = min(peers, key=lambda mode: peers[mode].median)

    faults = []
    errors = np.abs(np.subtract(ours.losses, peers[best].losses)) / np.maximum(1, np.abs(peers[best].losses))
    if not (errors[0] <= FIRST_LOSS_TOLERANCE and errors.max() <= LATER_LOSS_TOLERANCE):
        faults.append(f"{name}: the losses disagree: {ours.losses} against {peers[best].losses}")
    if any(abs(f["held"] - f["planned"]) > 0.1 * f["held"] + 32e6 for f in (facts, cold_facts)):
        faults.append(f"{name}: the plan is not within 10% and 32 MB of what the step holds")
    if facts["arena"] > 1.1 * facts["live"]:
        faults.append(f"{name}: the arena is not within 10% of the live bytes")

    ratios = sorted(theirs / mine for theirs, mine in zip(peers[best].times, ours.times, strict=True))
    row = {
        "gradkiln, ms": f"{ours.median * 1e3:.2f}",
        **{f"PyTorch {mode}, ms": f"{peer.median * 1e3:.2f}" for mode, peer in peers.items()},
        "**Speed-up over PyTorch's best**": f"**{peers[best].median / ours.median:.2f}**",
        "Its range over the rounds": f"{ratios[0]:.2f}-{ratios[-1]:.2f}",
        "FMA limit, GFLOP/s": f"{max(limits) / 1e9:.0f}",
        "Share of the FMA limit": f"{facts['flops'] / ours.median / max(limits):.0%}",
        "Loss error, step 1 / worst of 3": f"{errors[0]:.0e} / {errors.max():.0e}",
        "First step, cold / warm cache, s": f"{cold.first_step:.1f} / {ours.first_step:.1f}",
        **({"First step of torch.compile, s": f"{peers['compile'].first_step:.1f}"} if "compile" in peers else {}),
        "Peak memory, ours / PyTorch, MB": megabytes(max(facts["peak"], cold_facts["peak"]), peer_facts[best]["peak"]),
        "Planned / held cold / held warm, MB": megabytes(facts["planned"], cold_facts["held"], facts["held"]),
        "Arena over peak of live bytes": f"{facts['arena'] / facts['live']:.3f}",
    }
    return row, faults


def markdown_table(rows: dict[str, dict[str, str]]) -> str:
    """A Markdown table with a column for each of `rows`."""
    table = [["", *rows], ["---", *["--:"] * len(rows)]]
    table += [[label, *(row[label] for row in rows.values())] for label in next(iter(rows.values()))]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = (" | ".join([label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])]) for label, *cells in table)
    return "\n".join(f"| {line} |" for line in lines)


def main() -> int:
    from workloads import WORKLOADS

    from gradkiln import Device

    ported = [name for name in WORKLOADS if name != "deform" or importlib.util.find_spec("torchvision")]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", default=ported, help=f"any of {', '.join(ported)}")
    parser.add_argument(
        "--modes", nargs="+", choices=["eager", "nhwc", "compile"], default=["eager", "nhwc", "compile"]
    )
    parser.add_argument("--threads", type=int, default=Device("cpu").threads)
    parser.add_argument("--seconds", type=float, default=1.0, help="length of each turn")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ported):
        parser.error(f"cannot run {', '.join(sorted(unknown))}; choose from {', '.join(ported)}. {NEEDS_TORCHVISION}")

    rows, faults = {}, []
    for name in options.names:
        print(f"timing {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            rows[name], found = measure(name, WORKLOADS[name], options, folder)
        faults += found

    print(f"{Device('cpu').model}, {options.threads} threads, median of {ROUNDS} alternating rounds\n")
    print(markdown_table(rows))
    if "deform" not in ported:
        print(f"\n{NEEDS_TORCHVISION}")
    print(*faults, sep="\n", file=sys.stderr)
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
