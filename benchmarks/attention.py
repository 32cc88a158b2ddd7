"""Attention alone, forward and backward: its share of a large matmul's rate, and its time beside PyTorch's kernel.

python benchmarks/attention.py [shares] [pytorch]
"""

import statistics
import sys
import time
from collections.abc import Callable

import numpy as np
import torch

import gradkiln as gk
from gradkiln.nn import functional as F

HEADS, DEPTH, ROUNDS = 8, 64, 5
# The shares are taken on a batch of about this many tokens, of this many features over all heads.
TOKENS, FEATURES = 1024, 768
DEPTHS, LENGTHS = (32, 64, 128), (64, 77, 128, 197, 512, 1024)
CASES = ("Plain", "Dropout", "Dropout, run-time length", "Dropout, padding mask", "Dropout, causal mask")


def normal(*shape: int) -> gk.Tensor:
    return gk.tensor(np.random.default_rng(0).standard_normal(shape, np.float32))


def attention_step(dropout: float, dynamic: bool = False):
    """Heads are adjacent in memory, as the projections of a transformer leave them."""

    def gradients(q, k, v, upstream, mask=None):
        result = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), mask, dropout)
        return gk.autograd.grad(result.transpose(1, 2), (q, k, v), upstream)

    return gk.compile(gradients, dynamic=None if dynamic else False)


def matmul_meter() -> Callable[[], float]:
    """Return a function that measures the FLOP/s of a large matmul, without the packing of its weights."""
    matmul, operands = gk.compile(lambda a, b: a @ b), (normal(2 * TOKENS, FEATURES), normal(FEATURES, FEATURES))
    return lambda: next(x.flops / x.seconds for x in matmul.profile(*operands).kernels if x.flops)


def share_rows(depth: int, matmul_rate: Callable[[], float]):
    """Count six products over the pairs that the mask shows. Time every kernel but the last, which copies results."""
    resizable = attention_step(0.1, dynamic=True)
    for batch, length in (2, 100), (8, 136):  # The batch and the length now vary.
        resizable(*(normal(batch, length, FEATURES // depth, depth) for _ in range(4)))
    for length in LENGTHS:
        batch, plain, dropping = TOKENS // length, attention_step(0), attention_step(0.1)
        operands = [normal(batch, length, FEATURES // depth, depth) for _ in range(4)]
        padding = np.arange(length) < np.linspace(length // 2, length, batch)[:, None, None, None]
        masks = [np.broadcast_to(x, (batch, 1, length, length)).copy() for x in (padding, np.tri(length, dtype=bool))]
        cells, before = [], matmul_rate()
        for step, *mask in (plain,), (dropping,), (resizable,), *((dropping, x) for x in masks):
            *kernels, _ = step.profile(*operands, *mask).kernels
            spent = sum(kernel.seconds for kernel in kernels)
            flops, after = 12 * batch * length**2 * FEATURES * (mask[0].mean() if mask else 1), matmul_rate()
            share, before = flops / spent / statistics.mean([before, after]), after
            cells.append(f"{share:.0%} / {share * 7 / 6:.0%}")
        yield f"| {depth} | {length} | {' | '.join(cells)} | {before / 1e9:.0f} |"


def print_shares() -> None:
    print("Each cell counts the six useful products, and then the recomputed one too.\n")
    print(f"| Head size | Length | {' | '.join(CASES)} | Matmul, GFLOP/s |\n{'|--:' * (len(CASES) + 3)}|")
    matmul_rate = matmul_meter()
    for depth in DEPTHS:
        for line in share_rows(depth, matmul_rate):
            print(line, flush=True)


def seconds(run: Callable[[], object]) -> float:
    time.sleep(0.1)  # the other side's threads stop spinning
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def row(length: int, causal: bool) -> str:
    arrays = np.random.default_rng(0).standard_normal((4, 1, HEADS, length, DEPTH), np.float32)
    tensors = [torch.tensor(array, requires_grad=True) for array in arrays]

    def gradients(library, q, k, v, upstream):
        result = library.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
        return library.autograd.grad(result, (q, k, v), upstream)

    compiled = gk.compile(lambda *xs: gradients(gk, *xs))
    sides = (lambda: compiled(*arrays), lambda: gradients(torch, *tensors))
    for ours, theirs in zip(*(side() for side in sides), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    ours, theirs = map(statistics.median, zip(*([seconds(side) for side in sides] for _ in range(ROUNDS)), strict=True))
    cells = (length, "yes" if causal else "no", f"{ours * 1e3:.0f}", f"{theirs * 1e3:.0f}", f"{theirs / ours:.2f}")
    return "| " + " | ".join(map(str, (*cells, f"{compiled.plan(*arrays).memory.total / 1e6:.1f}"))) + " |"


def print_beside_pytorch() -> None:
    torch.set_num_threads(gk.Device("cpu").threads)
    print("| Length | Causal | gradkiln, ms | PyTorch, ms | Speed-up | Planned memory, MB |\n|--:|---|--:|--:|--:|--:|")
    for causal in (False, True):
        for length in (256, 1024, 4096):
            print(row(length, causal), flush=True)


if __name__ == "__main__":
    tables = {"shares": print_shares, "pytorch": print_beside_pytorch}
    for name in sys.argv[1:] or tables:
        tables[name]()
        print()
