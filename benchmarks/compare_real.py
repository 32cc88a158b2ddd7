"""Times unchanged PyTorch models on gradkiln and on PyTorch at its best. docs/performance.md has the method.

python benchmarks/compare_real.py [NAME ...]

Without names, it takes the models of real_models.py. Those of other_models.py must be named.
"""

import argparse
import os
import sys
import tempfile
from collections.abc import Callable

from command_line import parser_of_names
from compare import Contender, markdown_table, megabytes
from sides import resident_bytes

# "compile" is Inductor, and "backend" is `torch.compile` with gradkiln as its backend.
OURS, THEIRS = ("trainer", "backend"), ("eager", "nhwc", "compile")
LABELS = {"trainer": "gk.Trainer", "backend": 'backend="gradkiln"', "compile": "torch.compile"}


def all_models() -> dict[str, Callable[[], tuple]]:
    from other_models import OTHER_MODELS
    from real_models import MODELS

    return MODELS | OTHER_MODELS


def contender(name: str, mode: str, threads: int, folder: str) -> tuple[Callable[[], float], Callable[[], dict]]:
    os.environ.update(GRADKILN_THREADS=str(threads), GRADKILN_CACHE=f"{folder}/{mode}")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{folder}/inductor"  # PyTorch sets its lasting one in the parent process.
    import torch

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    model, batch = all_models()[name]()
    if mode in ("nhwc", "compile") and "x" in batch:
        model.to(memory_format=torch.channels_last)
        batch["x"] = batch["x"].contiguous(memory_format=torch.channels_last)
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    # No contender can go below the libraries, the weights and the two averages that AdamW is yet to make.
    facts = {"floor": resident_bytes("VmRSS") + 2 * sum(p.nbytes for p in trained)}
    if mode == "trainer":
        import gradkiln as gk

        trainer = gk.Trainer(model, lambda model, **batch: model(**batch), optimizer)
        return lambda: trainer.step(**batch).item(), lambda: facts | {"flops": trainer.plan(**batch).flops}
    if mode in ("compile", "backend"):
        model = torch.compile(model, backend="gradkiln" if mode == "backend" else "inductor")

    def step() -> float:
        optimizer.zero_grad()
        loss = model(**batch)
        loss.backward()
        optimizer.step()
        return loss.item()

    return step, lambda: facts


def measure(name: str, modes: list[str], options: argparse.Namespace) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        sides = {mode: Contender(contender, name, mode, options.threads, folder) for mode in modes}
        for _ in range(options.rounds):
            for side in sides.values():
                side.take_turn(0)
        facts = {mode: side.finish() for mode, side in sides.items()}
    best = min((mode for mode in modes if mode in THEIRS), key=lambda mode: sides[mode].median)
    floor, peak = min(facts[mode]["floor"] for mode in modes), facts[best]["peak"]

    def cells(cell: Callable[[str], str], *among: str) -> str:
        return " / ".join(cell(mode) if mode in sides else "-" for mode in among)

    return {
        **{
            f"{LABELS.get(x, f'PyTorch {x}')}, ms": cells(lambda x: f"{sides[x].median * 1e3:.0f}", x)
            for x in OURS + THEIRS
        },
        **{
            f"**{LABELS[mode]} over PyTorch's best**": cells(
                lambda x: f"**{sides[best].median / sides[x].median:.2f}**", mode
            )
            for mode in OURS
        },
        "gk.Trainer, GFLOP/s": cells(lambda x: f"{facts[x]['flops'] / sides[x].median / 1e9:.0f}", "trainer"),
        "First step: trainer / backend / torch.compile, s": cells(
            lambda x: f"{sides[x].first_step:.0f}", *OURS, "compile"
        ),
        "Peak memory: trainer / backend / PyTorch, MB": cells(lambda x: megabytes(facts[x]["peak"]), *OURS, best),
        "Floor of libraries, weights and optimizer state, MB": megabytes(floor),
        "Share of PyTorch's peak: floor / trainer / backend": f"{floor / peak:.0%} / "
        + cells(lambda x: f"{facts[x]['peak'] / peak:.0%}", *OURS),
        "The same above the floor: trainer / backend": cells(
            lambda x: f"{(facts[x]['peak'] - floor) / (peak - floor):.0%}", *OURS
        ),
    }


def main() -> None:
    from real_models import MODELS

    from gradkiln import Device

    parser = parser_of_names(__doc__, all_models())
    parser.set_defaults(names=list(MODELS))
    parser.add_argument("--modes", nargs="+", choices=OURS + THEIRS, default=OURS + THEIRS)
    parser.add_argument("--threads", type=int, default=Device("cpu").threads)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if not {"eager", "compile"}.intersection(options.modes):
        parser.error("--modes needs eager or compile, to compare with.")
    rows = {}
    for name in options.names:
        print(f"timing {name}", file=sys.stderr)
        has_images = "x" in all_models()[name]()[1]
        rows[name] = measure(name, [mode for mode in options.modes if mode != "nhwc" or has_images], options)
    print(f"{Device('cpu').model}, {options.threads} threads, median of {options.rounds} alternating rounds\n")
    print(markdown_table(rows))


if __name__ == "__main__":
    main()
