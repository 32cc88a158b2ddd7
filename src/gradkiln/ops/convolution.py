"""Convolution over any number of spatial axes, and its two gradients. Each one's gradients are the other two."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from gradkiln._dtypes import Array, Shape
from gradkiln._errors import ShapeError
from gradkiln.graph.node import Node, Order
from gradkiln.ops.matmul import Contraction, require_same_float
from gradkiln.ops.padding import pad_constant
from gradkiln.ops.window import Padding, Window, axis_names, channels_last, outputs_last, slide, slide_back, taps_inside
from gradkiln.sizes.dims import is_dynamic


@dataclass(frozen=True)
class ConvolutionPass(Contraction):
    """Relates x (batch, in, *sizes), weight (out, in / groups, *kernel) and y (batch, out, *outputs)."""

    windows: tuple[Window, ...]
    groups: int
    batch: int
    in_channels: int
    out_channels: int

    @property
    def kernel(self) -> tuple[int, ...]:
        return tuple(window.kernel for window in self.windows)

    def flops(self, node: Node) -> int:
        positions = self.batch * math.prod(window.outputs * window.kernel for window in self.windows)
        return 2 * positions * self.out_channels * self.in_channels // self.groups

    def preserved_axis(self, node: Node, operand: int, axis: int) -> int | None:
        return 0 if operand == axis == 0 and not isinstance(self, ConvolutionWeightGradient) else None

    def order(self, node: Node) -> Order | None:
        return channels_last(len(node.shape))

    def _pass(self, kind: type["ConvolutionPass"], a: Node, b: Node, shape: Sequence[int]) -> Node:
        op = kind(self.windows, self.groups, self.batch, self.in_channels, self.out_channels)
        return Node(op, [a, b], shape, a.dtype)

    def forward(self, x: Node, weight: Node) -> Node:
        shape = (self.batch, self.out_channels, *(window.outputs for window in self.windows))
        return self._pass(Convolution, x, weight, shape)

    def data_gradient(self, dy: Node, weight: Node) -> Node:
        shape = (self.batch, self.in_channels, *(window.size for window in self.windows))
        return self._pass(ConvolutionDataGradient, dy, weight, shape)

    def weight_gradient(self, x: Node, dy: Node) -> Node:
        shape = (self.out_channels, self.in_channels // self.groups, *self.kernel)
        return self._pass(ConvolutionWeightGradient, x, dy, shape)

    def _by_group(self, array: Array, axis: int) -> Array:
        shape = array.shape
        return array.reshape(*shape[:axis], self.groups, shape[axis] // self.groups, *shape[axis + 1 :])


class Convolution(ConvolutionPass):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        x, weight = self._by_group(arrays[0], 1), self._by_group(arrays[1], 0)
        y = self._by_group(np.zeros(node.shape, x.dtype), 1)
        for tap, outputs, inputs in taps_inside(self.windows):
            y[outputs] += np.einsum("ngi...,goi->ngo...", x[inputs], weight[tap], optimize=True)
        return y.reshape(node.shape)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, weight = node.inputs
        return [self.data_gradient(dy, weight), self.weight_gradient(x, dy)]


class ConvolutionDataGradient(ConvolutionPass):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        dy, weight = self._by_group(arrays[0], 1), self._by_group(arrays[1], 0)
        dx = self._by_group(np.zeros(node.shape, dy.dtype), 1)
        for tap, outputs, inputs in taps_inside(self.windows):
            dx[inputs] += np.einsum("ngo...,goi->ngi...", dy[outputs], weight[tap], optimize=True)
        return dx.reshape(node.shape)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        upstream, weight = node.inputs
        return [self.forward(dy, weight), self.weight_gradient(dy, upstream)]


class ConvolutionWeightGradient(ConvolutionPass):
    def reference(self, node: Node, arrays: Sequence[Array]) -> Array:
        x, dy = self._by_group(arrays[0], 1), self._by_group(arrays[1], 1)
        dw = self._by_group(np.zeros(node.shape, x.dtype), 0)
        spatial = "uvwxyz"[: len(self.windows)]
        for tap, outputs, inputs in taps_inside(self.windows):
            dw[tap] = np.einsum(f"ngo{spatial},ngi{spatial}->goi", dy[outputs], x[inputs], optimize=True)
        return dw.reshape(node.shape)

    def gradient(self, node: Node, dy: Node) -> Sequence[Node | None]:
        x, upstream = node.inputs
        return [self.data_gradient(upstream, dy), self.forward(x, dy)]

    def order(self, node: Node) -> Order | None:
        return outputs_last(len(node.shape))


def check_operands(name: str, x: Node, weight: Node, groups: int, *, transposed: bool) -> None:
    rank, axes = len(x.shape), axis_names(len(x.shape) - 2)
    first, second = ("in", "out") if transposed else ("out", "in")
    reading = f"({first}, {second}{' / groups' if groups > 1 else ''}, {axes})"
    if len(weight.shape) != rank:
        raise ShapeError(f"{name} needs a weight of shape {reading}, but got {weight.shape}.")
    if groups < 1 or weight.shape[0] % groups:
        raise ShapeError(f"{name} cannot split {weight.shape[0]} {first}put channels into {groups} groups.")
    expected = weight.shape[0] if transposed else weight.shape[1] * groups
    if x.shape[1] != expected:
        lines = [
            f"{name} expects {expected} input channels, but the input has {x.shape[1]}.",
            f"  input   {x.shape}  read as (batch, channels, {axes})",
            f"  weight  {weight.shape}  read as {reading}",
        ]
        if x.shape[-1] == expected:
            lines.append(f"The input looks channels-last. If so, pass x.permute{(0, rank - 1, *range(1, rank - 1))}.")
        raise ShapeError("\n".join(lines))
    require_same_float(name, input=x, weight=weight)


def filter_geometry(weight: Node, strides: Sequence[int], dilations: Sequence[int]) -> list[Shape]:
    """Return the kernel sizes, strides and dilations as constants, since kernels have code for each tap."""
    return [tuple(map(int, numbers)) for numbers in (weight.shape[2:], strides, dilations)]


def convolution(
    x: Node, weight: Node, strides: Sequence[int], paddings: Sequence[Padding], dilations: Sequence[int], groups: int
) -> Node:
    name = f"conv{len(strides)}d"
    check_operands(name, x, weight, groups, transposed=False)
    axes = zip(x.shape[2:], *filter_geometry(weight, strides, dilations), paddings, strict=True)
    windows = tuple(slide(name, *axis) for axis in axes)
    if any(is_dynamic(w.before, w.after) for w in windows):
        # Kernels are built around a fixed padding, but strided "same" padding depends on the size.
        x = pad_constant(x, {axis: (w.before, w.after) for axis, w in enumerate(windows, 2)}, None)
        windows = tuple(replace(w, size=w.before + w.size + w.after, before=0, after=0) for w in windows)
    return ConvolutionPass(windows, groups, x.shape[0], x.shape[1], weight.shape[0]).forward(x, weight)


def transposed_convolution(
    x: Node,
    weight: Node,
    strides: Sequence[int],
    paddings: Sequence[Padding],
    dilations: Sequence[int],
    groups: int,
    extras: Sequence[int],
) -> Node:
    """Build a transposed convolution: the data gradient of a convolution with this weight, with `x` as its dy."""
    name = f"conv_transpose{len(strides)}d"
    check_operands(name, x, weight, groups, transposed=True)
    fixed_paddings = (int(padding) if is_dynamic(padding) else padding for padding in paddings)  # type: ignore[arg-type]
    axes = zip(x.shape[2:], *filter_geometry(weight, strides, dilations), fixed_paddings, extras, strict=True)
    windows = tuple(slide_back(name, *axis) for axis in axes)
    return ConvolutionPass(windows, groups, x.shape[0], weight.shape[1] * groups, x.shape[1]).data_gradient(x, weight)
