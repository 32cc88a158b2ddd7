"""Distances between vectors. At a distance of zero the gradient is zero."""

import math

from gradkiln.graph.node import Node
from gradkiln.ops import elementwise as ew
from gradkiln.ops.matmul import matmul
from gradkiln.ops.normalization import pth_root, vector_norm
from gradkiln.ops.reduction import reduce
from gradkiln.ops.views import overwrite, reshape, swap_axes
from gradkiln.sizes.dims import larger

# These say when `cdist` finds Euclidean distances by a matrix product. ATen numbers them in this order.
COMPUTE_MODES = ("use_mm_for_euclid_dist_if_necessary", "use_mm_for_euclid_dist", "donot_use_mm_for_euclid_dist")
_MAX_DIRECT_ROWS = 25


def distance(a: Node, b: Node, p: float) -> Node:
    """Return the `p`-norm of `a - b` along the last axis, with the gradient of PyTorch's `cdist` and `pdist`."""
    difference = ew.sub(a, b)
    axes, shape = [len(difference.shape) - 1], difference.shape[:-1]
    if not difference.size:
        return reshape(reduce("sum", difference, axes), shape)  # A maximum of nothing would be an error.
    norm = vector_norm(difference, p, axes)
    if math.isinf(p):  # Each of several equal maxima gets the whole gradient.
        sizes = ew.absolute(difference)
        norm = overwrite(reduce("sum", ew.where(ew.equal(sizes, norm), sizes, 0), axes), norm)
    return reshape(norm, shape)


def all_distances(a: Node, b: Node, p: float, compute_mode: str) -> Node:
    """Return the distance from each row of `a` to each row of `b`."""
    if_large, always, _ = COMPUTE_MODES
    rows = larger(a.shape[-2], b.shape[-2])
    if p == 2 and (compute_mode == always or (compute_mode == if_large and rows > _MAX_DIRECT_ROWS)):
        left, right = (reduce("sum", ew.mul(x, x), [len(x.shape) - 1]) for x in (a, b))
        squares = ew.sub(ew.add(left, swap_axes(right)), ew.mul(matmul(a, swap_axes(b)), 2))
        return pth_root(ew.relu(squares), 2)
    return distance(reshape(a, (*a.shape[:-1], 1, a.shape[-1])), reshape(b, (*b.shape[:-2], 1, *b.shape[-2:])), p)
