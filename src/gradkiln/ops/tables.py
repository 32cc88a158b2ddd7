"""Tables of positions and weights that depend on sizes alone, such as the pixels that a resized image reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, float64, int64
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import constant, fill, iota
from gradkiln.ops.promotion import number_type
from gradkiln.ops.reduction import reduce
from gradkiln.ops.remainder import div_rem
from gradkiln.ops.transcendental import floor
from gradkiln.ops.views import permute, reshape


def _operator(function: Callable[..., Node], *, swap: bool = False) -> Callable[[Table, TableLike], Table]:
    return lambda a, b: Table.apply(function, b, a) if swap else Table.apply(function, a, b)


class Table:
    """An array of int64, float64 or bool with NumPy's operators.

    For fixed shapes it becomes a constant. For run-time sizes the program computes it.
    """

    def __init__(self, node: Node) -> None:
        self._node = node

    @staticmethod
    def of(value: TableLike) -> Table:
        if isinstance(value, Table):
            return value
        if isinstance(value, np.ndarray):
            return Table(constant(value))
        return Table(fill(value, (), float64 if isinstance(value, float) else number_type(value)))

    @staticmethod
    def arange(size: int) -> Table:
        return Table(iota((size,), 0))

    @staticmethod
    def apply(function: Callable[..., Node], *operands: TableLike) -> Table:
        return Table(function(*(Table.of(x)._node for x in operands)))

    @property
    def shape(self) -> Shape:
        return self._node.shape

    def array(self) -> Array | None:
        """Return the elements, or None if they depend on run-time sizes."""
        return None if any(x.uses_sizes for x in ancestors([self._node])) else evaluate([self._node], {})[0]

    def node(self, dtype: DType = int64) -> Node:
        array = self.array()
        return ew.cast(self._node, dtype) if array is None else constant(array.astype(dtype))

    __add__ = __radd__ = _operator(ew.add)
    __mul__ = __rmul__ = _operator(ew.mul)
    __sub__, __rsub__ = _operator(ew.sub), _operator(ew.sub, swap=True)
    __lt__, __gt__ = _operator(ew.less), _operator(ew.less, swap=True)
    __le__, __ge__ = _operator(ew.less_equal), _operator(ew.less_equal, swap=True)
    __and__, equals = _operator(ew.bitwise_and), _operator(ew.equal)
    at_least, at_most = _operator(ew.maximum), _operator(ew.minimum)

    def __truediv__(self, divisor: TableLike) -> Table:
        return Table.apply(ew.div, self.astype(float64), divisor)

    def __floordiv__(self, divisor: TableLike) -> Table:
        """Divide integers that are not negative."""
        return Table.apply(lambda a, b: div_rem(a, b, down=False)[0], self, divisor)

    def __abs__(self) -> Table:
        return Table(ew.absolute(self._node))

    def floor(self) -> Table:
        return Table(floor(self._node))

    def astype(self, dtype: DType) -> Table:
        return Table(ew.cast(self._node, dtype))

    def select(self, chosen: TableLike, otherwise: TableLike) -> Table:
        return Table.apply(ew.where, self, chosen, otherwise)

    def row_sums(self) -> Table:
        """Sum over the last axis."""
        return Table(reduce("sum", self._node, [len(self.shape) - 1])).reshape(self.shape[:-1])

    def reshape(self, shape: Sequence[int]) -> Table:
        return Table(reshape(self._node, shape))

    def permute(self, axes: Sequence[int]) -> Table:
        return Table(permute(self._node, axes))

    def unsqueezed(self, axes: int = 1) -> Table:
        """Append axes of length 1."""
        return self.reshape(self.shape + (1,) * axes)


TableLike: TypeAlias = Table | Array | float


def flat_positions(sizes: Sequence[int], positions: Sequence[Table]) -> Table:
    """Return the row-major index of every combination of one position from each axis."""
    flat = Table.of(0)
    for size, along in zip(sizes, positions, strict=True):
        flat = (flat * size).unsqueezed(len(along.shape)) + along
    return flat
