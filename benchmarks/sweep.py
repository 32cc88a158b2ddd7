"""Looks for cliffs: times random layers, forward with backward, beside PyTorch. docs/performance.md has the method.

python benchmarks/sweep.py [--seed N] [--count N] [--only FAMILY_OR_NUMBER ...] [--profile]
"""

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from sweep_cases import Case, cases
from timing import in_turn

import gradkiln as gk

LOWEST, MEAN = 0.8, 1.3
ROUNDS, SECONDS, PAUSE = 3, 0.02, 0.02
# Of the largest magnitude. Both sides round in float32.
TOLERANCE = 1e-3


def layer_of(api: Any, case: Case) -> Any:
    if hasattr(api.nn, case.layer):
        return getattr(api.nn, case.layer)(*case.arguments, **case.options)
    function = api.matmul if case.layer == "matmul" else getattr(api.nn.functional, case.layer)
    return lambda *inputs: function(*inputs, **case.options)


def passes_of(api: Any, case: Case, layer: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The forward pass, and one that also gives every gradient. Channels-last arrays come and go as they lie."""
    parameters = list(layer.parameters()) if isinstance(layer, api.nn.Module) else []

    def forward(*inputs: Any) -> Any:
        result = layer(*(x.movedim(-1, 1) if case.channels_last else x for x in inputs))
        result = result[0] if isinstance(result, tuple) else result
        return result.movedim(1, -1) if case.channels_last else result

    def both(upstream: Any, *inputs: Any) -> Any:
        result = forward(*(x.requires_grad_() for x in inputs))
        return result, *api.autograd.grad(result, [*inputs, *parameters], upstream)

    return forward, both


def expected(case: Case, layer: Any, inputs: list[Any]) -> list[Any]:
    """From row-major arrays: on a single channels-last image, PyTorch's instance norm has wrong gradients."""
    passes = passes_of(torch, replace(case, channels_last=False), layer)[1]
    if not case.channels_last:
        return passes(*inputs)
    result, gradient, *others = passes(*(x.movedim(-1, 1).contiguous() for x in inputs))
    return [result.movedim(1, -1), gradient.movedim(1, -1), *others]


def measure(case: Case, profile: bool) -> tuple[float, float, float]:
    """Our seconds, PyTorch's over ours, and the largest difference of the results."""
    torch.manual_seed(0)
    theirs, ours = layer_of(torch, case), layer_of(gk, case)
    if isinstance(theirs, torch.nn.Module):
        ours.load_state_dict({name: value.numpy() for name, value in theirs.state_dict().items()})
        if case.channels_last:
            theirs.to(memory_format=torch.channels_last if len(case.shapes[0]) == 4 else torch.channels_last_3d)
    inputs = [torch.randn(shape) for shape in case.shapes]
    inputs = [x.movedim(1, -1).contiguous() if case.channels_last else x for x in inputs]
    forward, their_passes = passes_of(torch, case, theirs)
    inputs.insert(0, torch.randn(forward(*inputs).shape))
    arrays, our_passes = [x.numpy().copy() for x in inputs], gk.compile(passes_of(gk, case, ours)[1])

    pairs = zip(our_passes(*arrays), (x.detach().numpy() for x in expected(case, theirs, inputs)), strict=True)
    error = max(np.abs(a.numpy() - b).max() / max(np.abs(b).max(), 1) for a, b in pairs)
    mine, peer = in_turn([lambda: our_passes(*arrays), lambda: their_passes(*inputs)], ROUNDS, SECONDS, PAUSE)
    if profile:
        print(our_passes.profile(*arrays))
    return statistics.median(mine), statistics.median(np.divide(peer, mine)), error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--count", type=int, default=208)
    parser.add_argument("--only", nargs="+", metavar="FAMILY_OR_NUMBER")
    parser.add_argument("--profile", action="store_true", help="print each case's kernels")
    options = parser.parse_args()
    torch.set_num_threads(gk.Device("cpu").threads)
    torch.set_flush_denormal(True)

    ratios, faults = defaultdict(list), []
    for number, case in enumerate(cases(options.seed, options.count)):
        if options.only and not {str(number), case.family} & set(options.only):
            continue
        seconds, ratio, error = measure(case, options.profile)
        print(f"{number:3} {ratio:6.2f} {seconds * 1e3:8.3f} ms  {case}", flush=True)
        ratios[case.family].append(ratio)
        faults += [f"case {number} differs from PyTorch by {error:.0e}"] * (not error <= TOLERANCE)
    ratios["all"] = [ratio for family in ratios.values() for ratio in family]

    print(f"\n| Layers | Cases | Geometric mean | Lowest | Below {LOWEST} |\n|---|--:|--:|--:|--:|")
    for family, found in ratios.items():
        below = sum(ratio < LOWEST for ratio in found)
        print(f"| {family} | {len(found)} | {statistics.geometric_mean(found):.2f} | {min(found):.2f} | {below} |")
    print(*faults, sep="\n", file=sys.stderr)
    return bool(faults) or min(ratios["all"]) < LOWEST or statistics.geometric_mean(ratios["all"]) < MEAN


if __name__ == "__main__":
    sys.exit(main())
