"""Algorithms that every device has, because they are composed of other operators, which get algorithms of their own."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass

from gradkiln.graph.node import Node, Operator, Order, Reader
from gradkiln.kernels.algorithms import Attribute, KernelAlgorithm
from gradkiln.loops.builder import Builder
from gradkiln.loops.index import Position
from gradkiln.loops.values import Value, all_of, index_value, select
from gradkiln.ops import elementwise as ew
from gradkiln.ops.convolution import Convolution, ConvolutionPass, ConvolutionWeightGradient
from gradkiln.ops.deformable import DeformableConvolution, DeformablePass, DeformableWeightGradient
from gradkiln.ops.matmul import matmul
from gradkiln.ops.reduction import Fold, kept_shape
from gradkiln.ops.views import copy, expand, permute, reshape, swap_axes
from gradkiln.ops.window import Window


@dataclass(frozen=True)
class Taps(Operator):
    """The im2col view (groups, batch, *positions, *kernel, channels): the element under each tap, or zero.

    The operand has the same axes. Its positions are the convolution's inputs, or its outputs if `backward`.
    """

    windows: tuple[Window, ...]
    backward: bool

    is_view = True

    def body(self, k: Builder, node: Node, at: Position, operands: Sequence[Reader]) -> Value:
        rank, sources, hits = len(self.windows), [], []
        for window, position, tap in zip(self.windows, at[2:], at[2 + rank :], strict=False):
            shift = tap * window.dilation - window.before
            sources.append((position - shift) // window.stride if self.backward else position * window.stride + shift)
            if self.backward and window.stride > 1:
                hits.append(index_value((position - shift) % window.stride).equals(0))
        value = k.padded(operands[0], (*at[:2], *sources, *at[2 + rank :]), node.inputs[0].shape, 0)
        return select(all_of(hits), value, 0)

    def order(self, node: Node) -> Order | None:
        return None


def by_group(image: Node, groups: int) -> Node:
    """View (batch, channels, *sizes) as (groups, batch, *sizes, channels of a group)."""
    batch, channels, *sizes = image.shape
    split = reshape(image, (batch, groups, channels // groups, *sizes))
    return permute(split, (1, 0, *range(3, len(split.shape)), 2))


def from_groups(rows: Node, shape: Sequence[int]) -> Node:
    """Undo `by_group`, giving an image of `shape`."""
    rank = len(shape)
    split = reshape(rows, (rows.shape[0], shape[0], *shape[2:], rows.shape[-1]))
    return reshape(permute(split, (1, 0, rank, *range(2, rank))), shape)


def weights_by_group(weight: Node, groups: int, *, backward: bool = False) -> Node:
    """View (out, in, *kernel) as (groups, *kernel, in, out), or if `backward` as (groups, *kernel, out, in)."""
    split = reshape(weight, (groups, weight.shape[0] // groups, *weight.shape[1:]))
    return permute(split, (0, *range(3, len(split.shape)), *((1, 2) if backward else (2, 1))))


def weight_from_groups(sums: Node, shape: Sequence[int]) -> Node:
    rank = len(shape)
    split = reshape(sums, (sums.shape[0], *shape[2:], shape[1], sums.shape[-1]))
    return reshape(permute(split, (0, rank, rank - 1, *range(1, rank - 1))), shape)


def sum_along(x: Node, axes: Sequence[int]) -> Node:
    """Sum over `axes` by a serial loop inside each result element, which needs no memory for partial sums."""
    return Node(Fold("sum", tuple(axes)), [x], kept_shape(x.shape, axes), x.dtype)


def tap_view(op: ConvolutionPass, rows: Node, *, backward: bool) -> Node:
    positions = (window.size if backward else window.outputs for window in op.windows)
    shape = (*rows.shape[:2], *positions, *op.kernel, rows.shape[-1])
    return Node(Taps(op.windows, backward), [rows], shape, rows.dtype)


def _columns(op: ConvolutionPass, image: Node, *, backward: bool = False) -> Node:
    """Return the im2col matrix, of shape (groups, positions, taps * channels)."""
    rows = by_group(image, op.groups)
    *outer, channels = rows.shape
    repeated = expand(reshape(rows, (*outer, *(1 for _ in op.kernel), channels)), (*outer, *op.kernel, channels))
    return reshape(tap_view(op, repeated, backward=backward), (op.groups, -1, math.prod(op.kernel) * channels))


def _matrices(x: Node) -> Node:
    return reshape(x, (x.shape[0], -1, x.shape[-1]))


def _product(a: Node, b: Node) -> Node:
    """Multiply stacks of matrices. A stack of one becomes a plain matmul, which has the most algorithms."""
    if a.shape[0] != 1:
        return matmul(a, b)
    return reshape(matmul(reshape(a, a.shape[1:]), reshape(b, b.shape[1:])), (1, a.shape[1], b.shape[2]))


def _im2col(node: Node, frozen: Container[Node]) -> Node:
    op, (image, other) = node.op, node.inputs
    assert isinstance(op, ConvolutionPass)
    if isinstance(op, ConvolutionWeightGradient):
        sums = _product(swap_axes(copy(_columns(op, image))), _matrices(by_group(other, op.groups)))
        return weight_from_groups(sums, node.shape)
    weights = _matrices(weights_by_group(other, op.groups))
    if isinstance(op, Convolution):
        return from_groups(_product(copy(_columns(op, image)), weights), node.shape)
    rows = by_group(image, op.groups)
    shares = reshape(_product(_matrices(rows), swap_axes(weights)), (*rows.shape[:-1], *op.kernel, other.shape[1]))
    kernel_axes = range(len(rows.shape) - 1, len(shares.shape) - 1)
    return from_groups(sum_along(tap_view(op, shares, backward=True), kernel_axes), node.shape)


def _naive_product(a: Node, b: Node) -> Node:
    terms = ew.mul(reshape(a, (*a.shape, 1)), reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])))
    return reshape(sum_along(terms, [len(a.shape) - 1]), a.shape[:-1] + b.shape[-1:])


def _naive_convolution(node: Node, frozen: Container[Node]) -> Node:
    op, (image, other) = node.op, node.inputs
    assert isinstance(op, ConvolutionPass)
    if isinstance(op, ConvolutionWeightGradient):
        sums = _naive_product(swap_axes(_columns(op, image)), _matrices(by_group(other, op.groups)))
        return weight_from_groups(sums, node.shape)
    backward = not isinstance(op, Convolution)
    weights = _matrices(weights_by_group(other, op.groups, backward=backward))
    return from_groups(_naive_product(_columns(op, image, backward=backward), weights), node.shape)


def _deformable_matmul(node: Node, frozen: Container[Node]) -> Node:
    op = node.op
    assert isinstance(op, DeformablePass)
    if not isinstance(op, DeformableConvolution | DeformableWeightGradient):
        return op.plain(node.inputs)
    return op.from_columns(op.rows_by_group(copy(op.samples(node.inputs).values())), node.inputs)


_NAIVE = Attribute.REPRODUCIBLE | Attribute.NAIVE
# These algorithms contain a matmul, whose own algorithm depends on the number of rows.
_WITH_PRODUCT = Attribute.REPRODUCIBLE | Attribute.ACCURACY_DEPEND_ON_BATCH

NAIVE_MATMUL = KernelAlgorithm("naive", lambda node, frozen: _naive_product(*node.inputs), attributes=_NAIVE)
NAIVE_CONVOLUTION = KernelAlgorithm("naive", _naive_convolution, attributes=_NAIVE)
IM2COL = KernelAlgorithm("im2col", _im2col, attributes=_WITH_PRODUCT)
DEFORMABLE_MATMUL = KernelAlgorithm("matmul", _deformable_matmul, attributes=_WITH_PRODUCT)
