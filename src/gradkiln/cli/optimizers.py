"""The optimizers that the command offers."""

from typing import Any

from gradkiln import nn, optim
from gradkiln._errors import ArgumentError

OPTIMIZERS = ("adamw", "adam", "sgd")


def make_optimizer(name: str, model: nn.Module, **numbers: float | None) -> optim.Optimizer:
    """A number that is None takes its default."""
    given: dict[str, Any] = {key: value for key, value in numbers.items() if value is not None}
    if name == "sgd":
        return optim.SGD(model.parameters(), **{"lr": 0.01, "momentum": 0.9, **given})
    if "momentum" in given:
        raise ArgumentError("--momentum works only with --optimizer sgd.")
    return (optim.AdamW if name == "adamw" else optim.Adam)(model.parameters(), **given)
