"""Lets an operator that is traced for one shard of a split batch take the other shards into account."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol

from gradkiln._dtypes import Array, Shape
from gradkiln._errors import SplitError
from gradkiln.graph.node import Node


class Splitting(Protocol):
    """The hooks that `fill` and `reduce` call while a batch is split. `distributed/` implements them."""

    def number(self, value: float) -> float:
        """Return a float that is computed from run-time sizes, in terms of the whole batch's size."""

    def integer(self, value: int, node: Node) -> None:
        """Record an integer that is computed from run-time sizes. It may be an index, so it counts the shard's rows."""

    def array(self, array: Array) -> Node | None:
        """Return the shard's part of a constant that was made as long as the batch, or None for any other."""

    def require_above_one(self, size: int, message: str) -> None:
        """Raise a `ShapeError` in each call in which this size is 1 in a shard."""

    def spans(self, shape: Shape, axes: Sequence[int]) -> bool:
        """Return whether one of these axes is the batch axis."""

    def all_reduce(self, kind: str, x: Node, axes: Sequence[int]) -> Node:
        """Reduce over these axes and over all shards."""


splitting: ContextVar[Splitting | None] = ContextVar("splitting", default=None)


@contextmanager
def split_as(how: Splitting | None) -> Iterator[None]:
    token = splitting.set(how)
    try:
        yield
    finally:
        splitting.reset(token)


def cannot_split(what: str) -> SplitError:
    return SplitError(
        f"{what}, so the batch cannot be split over devices or ranks.\n"
        "Samples may be combined only by sums, means, maxima, minima and losses, and by what is computed from those."
    )


def refuse_across_batch(what: str, shape: Shape, axes: Sequence[int]) -> None:
    if (how := splitting.get()) and how.spans(shape, axes):
        raise cannot_split(f"{what} runs along the batch")
