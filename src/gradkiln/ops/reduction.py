"""Reductions. All keep their reduced axes, with length 1."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, float64, highest, int64, lowest
from gradkiln._errors import ShapeError
from gradkiln.graph.node import Node, Operator, Reader
from gradkiln.loops import values
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position, lanes_of
from gradkiln.loops.values import Value
from gradkiln.ops import elementwise as ew
from gradkiln.ops.batch_split import refuse_across_batch, split_as, splitting
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.views import detach, expand
from gradkiln.sizes.dims import is_one, typical, varies_widely

Kind: TypeAlias = Literal["sum", "prod", "max", "min"]

# Rounding errors grow with the length of a sequential sum, so a longer fold accumulates in float64.
_MAX_FLOAT32_FOLD = 256


def kept_shape(shape: Shape, axes: Iterable[int]) -> Shape:
    reduced = set(axes)
    return tuple(1 if axis in reduced else size for axis, size in enumerate(shape))


def count(x: Node, axes: Iterable[int]) -> int:
    return math.prod(x.shape[axis] for axis in axes)


@dataclass(frozen=True)
class Reduction(Operator):
    kind: Kind
    axes: tuple[int, ...]

    is_materialized = True

    @property
    def name(self) -> str:
        return self.kind

    def reads(self, node: Node, operand: int) -> float:
        return typical(count(node.inputs[0], self.axes))

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return None if axis in self.axes else axis

    def identity(self, dtype: DType) -> float:
        return {"sum": 0, "prod": 1, "max": lowest(dtype), "min": highest(dtype)}[self.kind]

    def combine(self, total: Value, value: Value) -> Value:
        if self.kind in ("sum", "prod"):
            return total + value if self.kind == "sum" else total * value
        return values.maximum(total, value) if self.kind == "max" else values.minimum(total, value)

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        if self.kind != "sum":
            return getattr(np, self.kind)(arrays[0], axis=self.axes, keepdims=True)
        # NumPy adds in pairs only along a contiguous axis; elsewhere a float32 sum drifts.
        return arrays[0].sum(self.axes, float64 if node.dtype.kind == "f" else node.dtype, keepdims=True)


class Reduce(Reduction):
    """A reduction that runs in the loop nest of its kernel."""

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x = node.inputs[0]
        if self.kind == "sum":
            return [expand(dy, x.shape)]
        if self.kind == "prod":
            return [ew.mul(dy, _product_of_the_others(x, self.axes))]
        ties = ew.cast(ew.equal(x, node), x.dtype)
        return [ew.mul(ties, ew.div(dy, reduce("sum", ties, self.axes)))]


class Fold(Reduction):
    """A short reduction, computed by a loop inside each element's body, so that it fuses like element-wise work."""

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        extents = [node.inputs[0].shape[axis] for axis in self.axes]
        is_short = typical(length := math.prod(extents)) <= _MAX_FLOAT32_FOLD and not varies_widely(length)
        dtype = node.dtype if node.dtype.kind != "f" or is_short else float64

        def step(inner: Position, carried: Sequence[Value]) -> Sequence[Value]:
            moved = dict(zip(self.axes, inner, strict=True))
            term = operands[0](tuple(moved.get(axis, index) for axis, index in enumerate(at)))
            return [self.combine(carried[0], term.astype(dtype))]

        start = values.literal(self.identity(dtype), dtype, lanes_of(at))
        return k.fold(extents, [start], step, unroll=False)[0].astype(node.dtype)


def reduce(kind: Kind, x: Node, axes: Iterable[int]) -> Node:
    axes = list(axes)
    if (how := splitting.get()) and how.spans(x.shape, axes):
        return how.all_reduce(kind, x, axes)
    long_axes = tuple(sorted(axis for axis in axes if not is_one(x.shape[axis])))
    if kind == "prod" and count(x, long_axes) == 0:
        return fill(1, kept_shape(x.shape, long_axes), x.dtype)
    if kind != "sum" and count(x, long_axes) == 0:
        raise ShapeError(f"{kind} needs at least one element, but reduces an empty dimension of {x.shape}.")
    return Node(Reduce(kind, long_axes), [x], kept_shape(x.shape, long_axes), x.dtype) if long_axes else x


def _product_of_the_others(x: Node, axes: Sequence[int]) -> Node:
    """Return a product's gradient without dividing by zero. Zeros remain operands, for the second derivative."""
    zero = ew.equal(x, 0)
    safe, zeros, is_zero = ew.where(zero, 1, x), ew.where(zero, x, 0), ew.cast(zero, x.dtype)
    other_zeros, their_sum = (ew.sub(reduce("sum", part, axes), part) for part in (is_zero, zeros))
    factor = ew.where(ew.equal(other_zeros, 0), 1, ew.where(ew.equal(other_zeros, 1), their_sum, 0))
    return ew.mul(ew.div(reduce("prod", safe, axes), safe), factor)


def count_of_terms(x: Node, axes: Sequence[int]) -> Node | int:
    """Return `count` for use as a divisor. Shards add up their counts, since their other axes may differ in length."""
    if (how := splitting.get()) and how.spans(x.shape, axes):
        with split_as(None):
            own = fill(count(x, axes), (), int64)
        return ew.cast(how.all_reduce("sum", own, []), x.dtype)
    return count(x, axes)


def mean(x: Node, axes: Sequence[int]) -> Node:
    return ew.div(reduce("sum", x, axes), count_of_terms(x, axes))


def first_extreme(kind: Kind, x: Node, axis: int) -> Node:
    """Return the index of the first maximum or minimum. NaN counts as the extreme, as in PyTorch."""
    refuse_across_batch(f"the search for the position of a {kind}imum", x.shape, [axis])
    hit = ew.equal(x, reduce(kind, x, [axis]))
    if x.dtype.kind == "f":
        hit = ew.bitwise_or(hit, ew.not_equal(x, x))
    return reduce("min", ew.where(hit, iota(x.shape, axis), x.shape[axis]), [axis])


def logsumexp(x: Node, axes: Sequence[int]) -> Node:
    if count(x, axes) == 0:
        return ew.log(reduce("sum", x, axes))
    top = detach(reduce("max", x, axes))
    shift = ew.where(ew.equal(ew.absolute(top), math.inf), 0, top)
    return ew.add(ew.log(reduce("sum", ew.exp(ew.sub(x, shift)), axes)), shift)
