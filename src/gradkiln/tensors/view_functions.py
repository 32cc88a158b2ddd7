"""The functions that read and write each kind of view. They are not closures, so that a view can be pickled."""

from collections.abc import Callable, Sequence

import numpy as np

from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew, views
from gradkiln.ops.constants import iota
from gradkiln.ops.indexing import scatter, spread_index, take
from gradkiln.sizes.dims import same as same_size
from gradkiln.sizes.ranges import whole


def same(x: Node) -> Node:
    return x


def replaced(x: Node, new: Node) -> Node:
    return new


def detached(read: Callable[[Node], Node], x: Node) -> Node:
    return views.detach(read(x))


def reshaped_back(x: Node, new: Node) -> Node:
    return views.reshape(new, x.shape)


def permuted_back(axes: Sequence[int], x: Node, new: Node) -> Node:
    return views.permute(new, np.argsort(axes).tolist())


def swapped_back(first: int, second: int, x: Node, new: Node) -> Node:
    return views.swap_axes(new, first, second)


def _window_positions(count: int, size: int, step: int) -> Node:
    return ew.add(ew.mul(iota((count, size), 0), step), iota((count, size), 1))


def windows(axis: int, size: int, step: int, x: Node) -> Node:
    """Replace `axis` by two: one that counts windows, and one that runs through each."""
    count = (x.shape[axis] - size) // step + 1
    if not same_size(step, size):
        return take(x, _window_positions(count, size, step), axis)
    return views.reshape(
        views.take_range(x, axis, whole(count * size)), (*x.shape[:axis], count, size, *x.shape[axis + 1 :])
    )


def windows_back(axis: int, size: int, step: int, x: Node, new: Node) -> Node:
    index = spread_index(x, _window_positions(new.shape[axis], size, step), axis)
    return scatter(x, index, views.reshape(new, index.shape), axis, add=False)
