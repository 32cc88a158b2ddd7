"""Counter-based random numbers: a hash of a key and of each element's row-major position.

So a draw does not depend on layout, threads or device, and a kernel can recompute it rather than store it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, DType, Shape, float64, int32, uint32
from gradkiln.graph.node import AxisMap, Node, Operator, Reader
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position, ravel
from gradkiln.loops.values import Value, index_value
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill
from gradkiln.sizes.dims import is_dynamic

# A draw has as many random bits as the significand of its type.
_FLOAT32_BITS, _FLOAT64_BITS = 24, 53
# A draw of more elements than this also hashes the upper half of each position.
_MAX_SHORT_DRAW = 2**32


def _fold(x: Any) -> Any:
    """Mix the upper half of a uint32 into the lower. This is its own inverse, and distributes over xor."""
    return x ^ (x >> 16)


def _multiply(x: Any) -> Any:
    x = x * 0x7FEB352D
    return (x ^ (x >> 15)) * 0x846CA68B


def _scramble(x: Any) -> Any:
    """Hash a uint32 bijectively, so that each input bit affects each output bit (the "lowbias32" constants)."""
    return _fold(_multiply(_fold(x)))


def _is_long(size: int) -> bool:
    return not is_dynamic(size) and size > _MAX_SHORT_DRAW


def draw(position: Any, key: Any, size: int, dtype: DType) -> Any:
    """Return the uniform number for an int64 position and key. It works on NumPy arrays and on kernel values."""
    bits = _scramble(position.astype(uint32) + key.astype(uint32)) ^ (key >> 32).astype(uint32)
    if _is_long(size):
        bits = bits + _scramble((position >> 32).astype(uint32))
    fraction = (_scramble(bits) >> (32 - _FLOAT32_BITS)).astype(int32).astype(dtype) * 2.0**-_FLOAT32_BITS
    if dtype != float64:
        return fraction
    # A second hash fills the rest of the significand, so a float64 draw is a float32 draw with more digits.
    more = _scramble(_scramble(bits ^ key.astype(uint32)) + position.astype(uint32))
    return fraction + (more >> (32 + _FLOAT32_BITS - _FLOAT64_BITS)).astype(int32).astype(dtype) * 2.0**-_FLOAT64_BITS


def draw_is_at_least(p: Value, first: Value, offset: Value, key: Value, size: int) -> Value:
    """Return `draw(first + offset, ...) >= p` for `0 <= p < 1`, in fewer instructions if only `offset` varies."""
    if p.dtype == float64 or _is_long(size):
        return draw(first + offset, key, size, p.dtype) >= p
    # The fold that ends the first scramble cancels the one that begins the second.
    bits = _multiply(_fold((first.astype(uint32) + key.astype(uint32)) + offset.astype(uint32)))
    bits = _multiply(bits ^ _fold((key >> 32).astype(uint32)))
    ceiling = -(p * -(2.0**_FLOAT32_BITS)).unary("floor")
    threshold = ceiling.astype(int32).astype(uint32) << (32 - _FLOAT32_BITS)
    # The last fold changes only the lower half, which decides only where the upper half equals the threshold's.
    return bits ^ (threshold >> 16) >= threshold


@dataclass(frozen=True)
class Uniform(Operator):
    """Draws multiples of 2**-24 in [0, 1), or of 2**-53 in float64."""

    uses_position = True
    inherits_layout = False
    cost = 20

    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        result, piece = np.empty(node.size, node.dtype), 1 << 15  # Pieces keep NumPy's temporaries in cache.
        for start in range(0, node.size, piece):
            positions = np.arange(start, min(start + piece, node.size))
            result[start : start + piece] = draw(positions, arrays[0], node.size, node.dtype)
        return result.reshape(node.shape)

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        return draw(index_value(ravel(at, node.shape)), operands[0](()), node.size, node.dtype)

    def axis_map(self, node: Node, operand: int) -> AxisMap | None:
        return ()


def uniform(key: Node, shape: Shape, dtype: DType) -> Node:
    size: Any = math.prod(shape)
    # The compiler only repeats attention's draw, and can record no guard.
    if is_dynamic(size) and size.scope.is_tracing and size > _MAX_SHORT_DRAW:
        shape = tuple(map(int, shape))  # Kernels for run-time sizes hash only 32 bits of a position.
    return Node(Uniform(), [key], shape, dtype)


def key_of_step(key: Node, step: Node) -> Node:
    """Derive the key for one step of a loop. The odd factor changes both halves of the key."""
    return ew.mul(ew.add(key, step), 0x2545F4914F6CDD1D)


def normal(first: Node, second: Node) -> Node:
    """Turn two uniform draws into a normal one, by the Box-Muller transform."""
    radius = ew.sqrt(ew.mul(ew.log(ew.sub(1, first)), -2))
    # The sine has the same distribution on -π/2..π/2 as on a whole period, and there it needs no range reduction.
    angle = ew.mul(ew.sub(second, 0.5 - 2.0 ** -(_FLOAT32_BITS + 1)), math.pi)
    square, series = ew.mul(angle, angle), fill(0, (), angle.dtype)
    for power in range(13, 0, -2):  # Higher powers are negligible in float32.
        series = ew.add(ew.mul(series, square), (-1) ** (power // 2) / math.factorial(power))
    return ew.mul(radius, ew.mul(angle, series))
