"""The `GRADKILN_DEBUG` switch."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


def enabled(stage: str) -> bool:
    """Whether the comma-separated `GRADKILN_DEBUG` names `stage`."""
    return stage in os.environ.get("GRADKILN_DEBUG", "").replace(" ", "").split(",")


@contextmanager
def enabling(stage: str) -> Iterator[None]:
    before = os.environ.get("GRADKILN_DEBUG", "")
    os.environ["GRADKILN_DEBUG"] = f"{before},{stage}"
    try:
        yield
    finally:
        os.environ["GRADKILN_DEBUG"] = before


def show(stage: str, text: Callable[[], str]) -> None:
    if enabled(stage):
        print(f"--- gradkiln {stage} ---\n{text()}", file=sys.stderr)
