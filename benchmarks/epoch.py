"""Times one epoch of DistilBERT on texts of varying length, from cold caches and with all compilation.

python benchmarks/epoch.py

The texts are from the Unix `fortune` collection (Debian's package `fortunes`), as edited by Amy A. Lewis and others.
It downloads distilbert/distilbert-base-uncased (270 MB, Apache 2.0).
"""

import argparse
import itertools
import os
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from compare import Contender, markdown_table, megabytes

NAME, TOPICS = "distilbert/distilbert-base-uncased", ("computers", "food", "law", "sports")
BATCH, MAX_LENGTH = 8, 128
# A contender takes its turn in at least three parts of this many steps.
STEPS_IN_A_PART = 4
LABELS = {
    "trainer": "gk.Trainer",
    "backend": 'backend="gradkiln"',
    "eager": "Eager PyTorch",
    "compile": "torch.compile",
}


def contender(mode: str, options: argparse.Namespace, folder: str) -> tuple[Callable[[], float], Callable[[], dict]]:
    os.environ.update(GRADKILN_CACHE=f"{folder}/{mode}", TORCHINDUCTOR_CACHE_DIR=f"{folder}/inductor")
    import torch
    import transformers

    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(NAME, num_labels=len(TOPICS)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    files = [(options.folder / topic).read_text(encoding="utf-8").split("\n%\n")[:-1] for topic in TOPICS]
    # The last batch is short, as in most epochs.
    pairs = random.Random(0).sample([(x, n) for n, texts in enumerate(files) for x in texts], options.steps * BATCH - 3)

    def collate(pairs: list[tuple[str, int]]) -> dict:
        texts, labels = zip(*pairs, strict=True)
        batch = tokenizer(list(texts), padding=True, truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        return {**batch, "labels": torch.tensor(labels)}

    def pytorch_step(**batch: torch.Tensor) -> torch.Tensor:
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        return loss

    step, batches = pytorch_step, iter(torch.utils.data.DataLoader(pairs, BATCH, collate_fn=collate))
    if mode == "trainer":
        import gradkiln as gk

        step = gk.Trainer(model, lambda model, **batch: model(**batch).loss, optimizer).step
    elif mode != "eager":
        model = torch.compile(model, backend="gradkiln" if mode == "backend" else "inductor")
    facts: dict = {"times": [], "losses": [], "shapes": set()}

    def part() -> float:
        for batch in itertools.islice(batches, STEPS_IN_A_PART):
            start = time.perf_counter()
            facts["losses"].append(step(**batch).item())
            facts["times"].append(time.perf_counter() - start)
            facts["shapes"].add(batch["input_ids"].shape)
        return 0

    return part, lambda: facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default="/usr/share/games/fortunes")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--modes", nargs="+", choices=list(LABELS), default=list(LABELS))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sides = {mode: Contender(contender, mode, options, folder) for mode in options.modes}
        for _ in range(options.steps // (3 * STEPS_IN_A_PART)):
            for side in sides.values():
                side.take_turn(0)
        facts = {mode: side.finish() for mode, side in sides.items()}
    totals = {mode: list(itertools.accumulate(each["times"])) for mode, each in facts.items()}
    best = [min(each) for each in zip(*(totals[x] for x in ("eager", "compile") if x in totals), strict=True)]

    def ahead_from(mode: str) -> str:
        behind = [step for step, pair in enumerate(zip(totals[mode], best, strict=False), 1) if pair[0] >= pair[1]]
        is_ahead = best and mode in ("trainer", "backend") and len(best) not in behind
        return str(max(behind, default=0) + 1) if is_ahead else "-"

    columns = {
        LABELS[mode]: {
            "**The epoch, s**": f"**{totals[mode][-1]:.0f}**",
            "Its three slowest steps, s": " / ".join(f"{x:.0f}" for x in sorted(each["times"])[:-4:-1]),
            "Ahead of PyTorch's best from step": ahead_from(mode),
            "Mean loss of the last 20 steps": f"{sum(each['losses'][-20:]) / len(each['losses'][-20:]):.2f}",
            "Peak memory, MB": megabytes(each["peak"]),
        }
        for mode, each in facts.items()
    }
    first = next(iter(facts.values()))
    print(f"{len(first['times'])} steps, {len(first['shapes'])} shapes\n\n{markdown_table(columns)}")


if __name__ == "__main__":
    main()
