"""Finds CUDA devices, or says what is missing."""

from functools import cache

from gradkiln._errors import MissingPackageError
from gradkiln.backends.gpu.found import Found


@cache
def find() -> list[Found]:
    """In the driver's order, so that `cuda:1` is the card that PyTorch calls so. Raises if none can be used."""
    try:
        from cuda.bindings import driver, nvrtc  # noqa: F401
    except ImportError:
        raise MissingPackageError("A CUDA device", "cuda-bindings", extra="cuda") from None
    from gradkiln.backends.cuda.cards import cards

    return cards()
