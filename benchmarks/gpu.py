"""Checks a GPU, times it beside PyTorch, and writes one report. It goes on past a failure.

python benchmarks/gpu.py [NAME ...] [--device DEVICE] [--report FILE]

docs/devices.md has the method.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gpu_sides
import numpy as np
from compare import FIRST_LOSS_TOLERANCE, LATER_LOSS_TOLERANCE, markdown_table, megabytes

import gradkiln as gk

ROOT = Path(__file__).parent.parent
OURS = {"gradkiln": "gradkiln", "backend": 'backend="gradkiln"'}
THEIRS = {"eager": "PyTorch eager", "graph": "PyTorch in a CUDA graph", "compile": "torch.compile"}
# They are prepared in this order. Inductor comes last, since it is the one that may run out of time.
MODES = ["gradkiln", "eager", "backend", "graph", "tf32", "compile"]
PACKAGES = ["torch", "transformers", "timm", "peft", "cuda-bindings", "pyopencl", "llvmlite", "numpy"]
NEEDS = {
    "deform": ["torchvision"],
    "smollm_lora": ["peft"],
    "distilbert": ["transformers"],
    "distilgpt2": ["transformers"],
}
OTHER_TESTS = ["tests/distributed/test_several_devices.py", "tests/distributed/test_torch_models.py"]
# The contenders of the largest model take about this much of the host's memory, and of the GPU's.
HOST_BYTES, GPU_BYTES = 6e9, 5.5e9


def installed(name: str) -> bool:
    usual = ["timm"] if name in gpu_sides.MODELS else []
    return all(map(importlib.util.find_spec, NEEDS.get(name, usual)))


def describe(device: gk.Device) -> Iterator[str]:
    cpu, versions = gk.Device("cpu"), {x.name.replace("_", "-"): x.version for x in importlib.metadata.distributions()}
    yield f"# gradkiln {gk.__version__} on {device.model}\n"
    yield f"- {device}: {device._backend.description}"
    yield f"- PyTorch runs on: {gpu_sides.pytorch_device(device)}"
    yield f"- Host: {cpu.model}, {cpu.threads} cores, {platform.platform()}, Python {platform.python_version()}"
    yield "- " + ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)


def run_tests(device: gk.Device, options: argparse.Namespace) -> tuple[str, bool]:
    files = [*sorted((ROOT / "tests").rglob("test_gpu_*.py")), *OTHER_TESTS]
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-n", str(options.processes), *files]
    environment = os.environ | {"TEST_DEVICE": device.name, "TEST_THOROUGHNESS": "2" if options.tests == "all" else "1"}
    done = subprocess.run(
        command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    return f"\n## Tests\n\n```\n{done.stdout}```", done.returncode == 0


def measure(names: list[str], options: argparse.Namespace, folder: str) -> dict[str, dict[str, Any]]:
    """Prepares these models at the same time, and then times one after the other."""
    context, deadline, workers = multiprocessing.get_context("spawn"), time.time() + options.patience, {}
    modes = [mode for mode in MODES if mode in options.modes]
    for name in names:
        pipe, theirs = context.Pipe()
        arguments = (theirs, name, options.device, modes, deadline, folder)
        workers[name] = pipe, context.Process(target=gpu_sides.serve, args=arguments)
        workers[name][1].start()
        theirs.close()
    found, ready = {}, set()
    for name, (pipe, process) in workers.items():
        with contextlib.suppress(EOFError):
            if pipe.poll(max(deadline - time.time(), 0) + 15):
                pipe.recv()
                ready.add(name)
            else:
                process.kill()
    for name, (pipe, _) in workers.items():
        with contextlib.suppress(EOFError, BrokenPipeError):
            if name in ready:
                pipe.send(None)
                found[name] = pipe.recv()
    for name, (_, process) in workers.items():
        process.kill()
        process.join()
        if name not in found:
            log = Path(folder, f"{name}.log")
            ending = log.read_text(errors="replace")[-3000:] if log.exists() else ""
            found[name] = {"errors": {"gradkiln": f"Its process ended with {process.exitcode}.\n{ending}"}}
    return found


def loss_errors(found: dict[str, Any], mode: str) -> Any:
    losses = found.get("losses", {})
    if mode not in losses or "eager" not in losses or found["has_dropout"]:
        return None
    return np.abs(np.subtract(losses[mode], losses["eager"])) / np.maximum(1, np.abs(losses["eager"]))


def column(found: dict[str, Any]) -> dict[str, str]:
    seconds, first, errors = found.get("seconds", {}), found.get("first", {}), loss_errors(found, "gradkiln")
    ours, best = seconds.get("gradkiln"), min((seconds[mode] for mode in THEIRS if mode in seconds), default=None)
    labels = OURS | THEIRS | {"tf32": "PyTorch with TF32, in a CUDA graph"}
    return {
        **{f"{label}, ms": f"{seconds[x] * 1e3:.2f}" if x in seconds else "-" for x, label in labels.items()},
        "Speed-up over eager": f"{seconds['eager'] / ours:.2f}" if ours and "eager" in seconds else "-",
        "**Over PyTorch's best in float32**": f"**{best / ours:.2f}**" if ours and best else "-",
        "TFLOP/s": f"{found['flops'] / ours / 1e12:.1f}" if ours and "flops" in found else "-",
        "Kernels": str(found.get("kernels", "-")),
        "Loss error, step 1 / worst of 3": "-" if errors is None else f"{errors[0]:.0e} / {errors.max():.0e}",
        "First step, ours / torch.compile, s": " / ".join(
            f"{first[x]:.0f}" if x in first else "-" for x in ("gradkiln", "compile")
        ),
        "Memory, ours / eager, MB": " / ".join(
            megabytes(found[x]) if x in found else "-" for x in ("bytes", "their_bytes")
        ),
    }


def faults_of(name: str, found: dict[str, Any]) -> Iterator[str]:
    for mode in OURS:
        errors = loss_errors(found, mode)
        if mode in found["errors"]:
            yield f"{name} failed on {OURS[mode]}."
        elif errors is not None and not (errors[0] <= FIRST_LOSS_TOLERANCE and errors.max() <= LATER_LOSS_TOLERANCE):
            yield f"{name}: the losses disagree: {found['losses'][mode]} against {found['losses']['eager']}."


def speed_report(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    yield "\n## Speed"
    for group in (gpu_sides.WORKLOADS, gpu_sides.MODELS):
        if columns := {name: column(found) for name, found in results.items() if name in group}:
            yield "\n" + markdown_table(columns)
    for name, found in results.items():
        if "slowest" in found:
            yield "\n".join([f"\n### {name}: the slowest kernels\n\n```", *found["slowest"], "```"])
        for mode, error in found["errors"].items():
            yield f"\n### {name}: no figure for {mode}\n\n```\n{error}```"


def main() -> int:
    known = [*gpu_sides.WORKLOADS, *gpu_sides.MODELS]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(known)}; default: all that load")
    parser.add_argument("--device", default="gpu", help="default: the best GPU")
    parser.add_argument("--report", type=Path, default="gpu-report.md", help="default: %(default)s")
    parser.add_argument("--tests", choices=["all", "sample", "none"], default="all", help="sample: those that CI runs")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--processes", type=int, help="default: as many as the cores and the memory allow")
    parser.add_argument("--patience", type=float, default=240, help="seconds to prepare a model (default: %(default)s)")
    options = parser.parse_args()
    if unknown := set(options.names) - set(known):
        parser.error(f"there is no model {min(unknown)}; choose from {', '.join(known)}.")
    try:
        device, cpu = gk.Device(options.device), gk.Device("cpu")
    except gk.Error as error:
        sys.exit(error.args[0])
    if device.type == "cpu":
        parser.error("the CPU is tested by pytest, and timed by compare.py.")
    room = min(cpu.threads, cpu.memory // HOST_BYTES, device.memory // GPU_BYTES)
    options.device, options.processes = device.name, options.processes or max(int(room), 1)
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(cpu.threads // options.processes, 2)))

    with options.report.open("w", encoding="utf-8", buffering=1) as report, tempfile.TemporaryDirectory() as folder:
        print(*describe(device), sep="\n", file=report)
        faults, results, names = [], {}, options.names or list(filter(installed, known))
        if options.tests != "none":
            print(f"Testing {device}, which is {device.model}.", flush=True)
            output, has_passed = run_tests(device, options)
            print(output, file=report)
            faults += [] if has_passed else ["Tests failed."]
        for start in range(0, len(names), options.processes):
            print("Timing", ", ".join(group := names[start : start + options.processes]), flush=True)
            results |= measure(group, options, folder)
        print(*speed_report(results), sep="\n", file=report)
        faults += [fault for name, found in results.items() for fault in faults_of(name, found)]
        print("\n## Verdict\n", *faults or ["No fault was found."], sep="\n", file=report)
    print(*faults, f"The report is {options.report}.", sep="\n")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
