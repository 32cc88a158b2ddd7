"""Reorders the weights of narrow groups by rotation, which is how the depthwise kernels mix a group's channels.

Where a vector holds several groups of `width` channels, a group's matrix is applied one wrapped diagonal at a time.
Diagonal r pairs source channel s with result channel (s + r) % width, so its products only need their lanes rotated.
The source is the convolution's input or, for both gradients, its upstream gradient.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from gradkiln.graph.node import Node, Operator, Reader
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import ZERO, Position
from gradkiln.loops.values import Value, shuffle


def rotated(vector: Value, width: int, steps: int) -> Value:
    """Move each lane `steps` places on within its group."""
    if steps % width == 0:
        return vector
    return shuffle(vector, vector, [lane // width * width + (lane - steps) % width for lane in range(vector.lanes)])


@dataclass(frozen=True)
class ToDiagonals(Operator):
    """Reorders a weight of (out, width, *kernel) as (1, *kernel, diagonals, source channels)."""

    backward: bool

    is_materialized, inherits_layout = True, False

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        (_, *tap, diagonal, source), width = at, node.shape[-2]
        result = (source % width + diagonal) % width
        channels = (source, result) if self.backward else (source // width * width + result, source % width)
        return operands[0]((*channels, *tap))


@dataclass(frozen=True)
class FromDiagonals(Operator):
    """Undoes a backward `ToDiagonals`."""

    inherits_layout = False

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        (output, within, *tap), width = at, node.shape[1]
        return operands[0]((ZERO, *tap, (within + output % width * (width - 1)) % width, output))
