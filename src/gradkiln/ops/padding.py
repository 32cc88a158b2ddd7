"""Padding, with a value or with the array's own elements. A negative amount crops."""

from collections.abc import Mapping, Sequence

from gradkiln._dtypes import Shape, boolean
from gradkiln._errors import ShapeError
from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill
from gradkiln.ops.indexing import take
from gradkiln.ops.tables import Table
from gradkiln.ops.views import embed, take_ranges
from gradkiln.sizes.dims import larger, same_shape
from gradkiln.sizes.ranges import between, length_of

# The modes that repeat the array's elements.
MODES = ("reflect", "replicate", "circular", "symmetric")


def _kept(x: Node, axis: int, before: int, after: int) -> range:
    """Return the positions that remain after cropping."""
    start, stop = larger(-before, 0), x.shape[axis] - larger(-after, 0)
    if start > stop:
        raise ShapeError(f"pad cannot crop dim {axis} of {x.shape} by {start} and {larger(-after, 0)}.")
    return between(start, stop)


def surrounded(x: Node, shape: Shape, starts: Sequence[int], value: Node | None) -> Node:
    """Place `x` at `starts` in an array of `value`, or of zeros if that is None."""
    place = shape, starts, [1] * len(shape)
    if value is None:
        return embed(x, *place)
    return ew.where(embed(fill(True, x.shape, boolean), *place), embed(x, *place), value)


def pad_constant(x: Node, amounts: Mapping[int, tuple[int, int]], value: Node | None) -> Node:
    """Pad with `value`, or with zeros if it is None. `amounts` maps axes to the padding before and after."""
    pairs = [amounts.get(axis, (0, 0)) for axis in range(len(x.shape))]
    shape = tuple(size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True))
    kept = take_ranges(x, [_kept(x, axis, *pair) for axis, pair in enumerate(pairs)])
    return surrounded(kept, shape, [larger(before, 0) for before, _ in pairs], value)


def _sources(x: Node, axis: int, before: int, after: int, mode: str) -> Table:
    """Return the source position of each element of the padded axis."""
    size, kept, added = x.shape[axis], _kept(x, axis, before, after), larger(larger(before, after), 0)
    # As in PyTorch, circular padding reads only what cropping leaves, while the other modes read the whole axis.
    seen = length_of(kept) if mode == "circular" else size
    limit = added if mode == "replicate" and seen else larger(seen - (mode == "reflect"), 0)
    if added > limit:
        raise ShapeError(f"{mode} padding can add at most {limit} to dim {axis} of {x.shape}, but got {added}.")
    places = Table.arange(before + size + after) - before
    if mode == "replicate":
        return places.at_least(0).at_most(size - 1)
    if mode == "circular":
        return (places < kept.start).select(places + seen, (places >= kept.stop).select(places - seen, places))
    repeats_edge = int(mode == "symmetric")
    mirrored = (places < 0).select(-repeats_edge - places, places)
    return (places >= size).select(2 * (size - 1) + repeats_edge - places, mirrored)


def pad_repeating(x: Node, amounts: Mapping[int, tuple[int, int]], mode: str) -> Node:
    sources = {axis: _sources(x, axis, *pair, mode) for axis, pair in amounts.items() if not same_shape(pair, (0, 0))}
    for axis, positions in sources.items():
        x = take(x, positions.node(), axis)
    return x
