"""Products inside real training steps: their share of the FMA limit, and what a fused activation costs.

python benchmarks/products.py

The models are a few layers of transformers' own, under AdamW. No row is padding, so no product skips any.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator

import torch
import transformers
from torch import nn

import gradkiln as gk

ROUNDS = 3
KINDS = ("Forward", "Data gradient", "Weight gradient")
MIN_FLOPS = 1e8  # Smaller products, such as a classifier's, are no measure of the arithmetic.
ACTIVATIONS = {"none": nn.Identity(), "GELU": nn.GELU(), "GELU by tanh": nn.GELU("tanh"), "SiLU": nn.SiLU()}


def backbone(kind: str, **options) -> nn.Module:
    return transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **options))


def text(batch: int, length: int) -> dict:
    return {"input_ids": torch.randint(1000, (batch, length))}


def images(batch: int) -> dict:
    return {"pixel_values": torch.randn(batch, 3, 224, 224)}


VIT_TINY = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
LLAMA = {"hidden_size": 576, "num_attention_heads": 9, "num_key_value_heads": 3, "intermediate_size": 1536}
# `products` tells the gradients apart by their sizes, so the number of rows is no multiple of a layer's width.
MODELS = {
    "distilbert": lambda: (backbone("distilbert", n_layers=1, vocab_size=1000), text(8, 125)),
    "gpt2": lambda: (backbone("gpt2", n_layer=1, use_cache=False), text(4, 125)),
    "llama": lambda: (backbone("llama", num_hidden_layers=2, vocab_size=1000, use_cache=False, **LLAMA), text(2, 250)),
    "vit_tiny": lambda: (backbone("vit", num_hidden_layers=2, **VIT_TINY), images(16)),
    "resnet, 1 x 1": lambda: (backbone("resnet", depths=[2, 2, 2, 2]), images(8)),
}


def products(model: nn.Module, profile) -> Iterator[tuple[str, float, float]]:
    """Yield each product's kind, its seconds at the FMA limit, and those that it took with its packing."""
    layers, packing = dict(model.named_modules()), defaultdict(float)
    for kernel in profile.kernels:
        weight = getattr(layers.get(kernel.layer), "weight", None)
        if kernel.name == "pack":
            packing[kernel.layer] += kernel.seconds
        elif weight is not None and kernel.flops >= MIN_FLOPS and weight.shape[2:].numel() == 1:
            # A dense layer's weight gradient writes the weight and its moments, or else partial sums of that size.
            writes_weight = weight.ndim == 2 and kernel.bytes_written % weight.nbytes == 0
            kind = KINDS[1 + (writes_weight or "weight_gradient" in kernel.name) if kernel.backward else 0]
            yield kind, kernel.compute_share * kernel.seconds, kernel.seconds + packing.pop(kernel.layer, 0)


def profiles(model: nn.Module, loss_fn, batch: dict) -> list:
    trainer = gk.Trainer(model.train(), loss_fn, torch.optim.AdamW(model.parameters(), lr=1e-5))
    trainer.step(**batch)
    return [trainer.profile(**batch) for _ in range(ROUNDS)]


def shares(name: str) -> list[float]:
    model, batch = MODELS[name]()
    rounds = profiles(model, lambda model, **batch: model(**batch).last_hidden_state.square().mean(), batch)

    def share(profile, kind: str) -> float:
        found = (times for its_kind, *times in products(model, profile) if its_kind == kind)
        at_limit, taken = zip(*found, strict=True)
        return sum(at_limit) / sum(taken)

    return [statistics.median(share(profile, kind) for profile in rounds) for kind in KINDS]


class FeedForward(nn.Module):
    def __init__(self, width: int, activation: nn.Module):
        super().__init__()
        self.norm, self.activation = nn.LayerNorm(width), activation
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(self.activation(self.up(self.norm(x))))


def activation_costs(rows: int, width: int) -> dict[str, list[float]]:
    """Return the time that each activation adds to a block, forward and backward, over that of one product.

    The compiler may fuse it before or after a product, and may compute it again in the backward pass. All of that
    counts. The blocks are in one step, so they meet the same noise. The first and last only feed and read the others.
    """
    names = [*ACTIVATIONS] * 2
    model = nn.Sequential(*(FeedForward(width, ACTIVATIONS[name]) for name in ("none", *names, "none")))
    rounds = profiles(model, lambda model, x: model(x).square().mean(), {"x": torch.randn(rows, width)})

    def seconds(profile, name: str, backward: bool) -> float:
        blocks = [number for number, its_name in enumerate(names, 1) if its_name == name]
        layers = {f"{block}.{part}" for block in blocks for part in ("up", "activation", "down")}
        return sum(x.seconds for x in profile.kernels if x.layer in layers and x.backward == backward)

    def cost(name: str, backward: bool) -> float:
        ratio = statistics.median(seconds(x, name, backward) / seconds(x, "none", backward) for x in rounds)
        return (ratio - 1) * (4 if backward else 2)  # A block has this many products of equal size.

    return {name: [cost(name, False), cost(name, True)] for name in list(ACTIVATIONS)[1:]}


def print_row(label: str, *cells: str) -> None:
    print("| " + " | ".join([label, *cells]) + " |", flush=True)


def main() -> None:
    torch.manual_seed(0)
    print(f"{gk.Device('cpu').model}, {gk.Device('cpu').threads} threads\n")
    print_row("Share of the FMA limit", *KINDS)
    print_row("---", *["--:"] * len(KINDS))
    for name in MODELS:
        print_row(name, *(f"{share:.0%}" for share in shares(name)))
    print()
    print_row("Cost in products, forward / backward", *list(ACTIVATIONS)[1:])
    print_row("---", *["--:"] * (len(ACTIVATIONS) - 1))
    for rows, width in ((3152, 192), (500, 512)):
        costs = activation_costs(rows, width).values()
        print_row(f"{rows} rows, K of {width}", *(f"{forward:.0%} / {backward:.0%}" for forward, backward in costs))


if __name__ == "__main__":
    main()
