"""Finds where a function combines samples other than in a reduction, so that sharding would change its results.

It follows the samples through the trace, at one size of the global batch. Each node gets an *owner array*, which
broadcasts to the node's shape and holds the number of the sample that each element depends on, or -1 for none. Where
the analysis cannot tell, it assumes no mixing, so it refuses only what is certain to mix samples. The exception is a
host call, which may do anything with the samples that it is given.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias, cast

import numpy as np

from gradkiln._dtypes import Array, Shape
from gradkiln.graph.interpreter import evaluate
from gradkiln.graph.node import AlongAxes, AlongAxis, Node, ancestors
from gradkiln.graph.recurrence import Carried, Final, Stacked, states_of
from gradkiln.ops.attention import Attention
from gradkiln.ops.concatenation import Concatenate
from gradkiln.ops.constants import Constant, Fill, Iota, SizeValue
from gradkiln.ops.convolution import Convolution
from gradkiln.ops.elementwise import Pointwise
from gradkiln.ops.gates import Gate, Gates
from gradkiln.ops.host_call import HostCall
from gradkiln.ops.indexing import Gather, Scatter
from gradkiln.ops.matmul import Matmul
from gradkiln.ops.normalization import BatchNorm, Mean, Variance
from gradkiln.ops.pooling import Pooling
from gradkiln.ops.reduction import Reduction
from gradkiln.ops.scan import At
from gradkiln.ops.views import Embed, Expand, Flip, Identity, Permute, Reshape, Slice

# A node whose owner array would be larger is not followed, which bounds the time and memory of the analysis.
_MAX_ELEMENTS = 1 << 22
_NO_OWNER = -1
_PAIRED = "an operation combines different samples, as after indexing, flip or roll along the batch"
_INDEXED = "an index that is data picks or writes samples along the batch"


@dataclass
class _MixingError(Exception):
    """The node mixes samples. The error propagates to its readers, and matters only if it reaches a result."""

    reason: str


class _UnknownError(Exception):
    """The node depends on samples in a way that the analysis does not follow."""


# None is for a node that depends on no single sample, such as a weight or a mean over the batch.
_State: TypeAlias = Array | _MixingError | _UnknownError | None


def follow_samples(batch: Mapping[Node, int], rows: int, roots: Sequence[Node]) -> dict[Node, _State]:
    """Return the state of each node that the roots need. `batch` gives the batch axis of each split input."""
    states = dict[Node, _State]()
    for node in ancestors(roots):
        if node in batch:
            states[node] = np.arange(rows, dtype=np.int32).reshape(_along(batch[node], len(node.shape)))
        else:
            states[node] = _follow(node, states, rows)
    return states


def sample_axes(state: _State) -> set[int]:
    """Return the axes along which a node is known to hold different samples."""
    return {axis for axis, size in enumerate(state.shape) if size > 1} if isinstance(state, np.ndarray) else set()


def may_pick_samples(states: Mapping[Node, _State], gather: Node) -> bool:
    """Tell whether a gather may index along the batch. That includes a constant indexed by the samples."""
    values, index = (states[operand] for operand in gather.inputs)
    if isinstance(values, np.ndarray):
        return values.shape[cast(Gather, gather.op).axis] > 1
    return values is not None or index is not None


def find_mixing(states: Mapping[Node, _State], rows: int, results: Sequence[Node], roots: Sequence[Node]) -> str | None:
    """Return the reason why shards would compute other values of the `roots`, or None if none is found.

    The `results` are among the roots. The shards' results are concatenated, so they must keep the samples in order.
    """
    for node in roots:
        if isinstance(state := states[node], _MixingError):
            return state.reason
    for node in results:
        if isinstance(owners := states[node], np.ndarray):
            in_order = np.array_equal(owners.ravel(), np.arange(rows).repeat(owners.size // rows))
            if not in_order or sum(size > 1 for size in owners.shape) > 1:
                return f"a result of shape {node.shape} does not hold all samples in their order"
    return None


def _along(axis: int, rank: int) -> Shape:
    return tuple(-1 if number == axis else 1 for number in range(rank))


def _follow(node: Node, states: Mapping[Node, _State], rows: int) -> _State:
    given = [states[operand] for operand in node.inputs]
    if mixed := next((state for state in given if isinstance(state, _MixingError)), None):
        return mixed
    if not node.size or all(state is None for state in given):
        return None
    try:
        owners = _owners(node, states, rows)
    except (_MixingError, _UnknownError) as error:
        return error.with_traceback(None)
    return None if owners is None else _compact(owners)


def _known(state: _State) -> Array | None:
    if isinstance(state, Exception):
        raise _UnknownError
    return state


def _owners(node: Node, states: Mapping[Node, _State], rows: int) -> Array | None:
    op, first = node.op, states[node.inputs[0]]
    if isinstance(op, HostCall):
        raise _MixingError(f"{op.name} runs in Python, where it may combine different samples")
    if isinstance(op, Identity | Expand | Carried | Gate):
        return _known(first)
    if isinstance(op, Final):
        return _known(states[states_of(node.inputs[1])[node.inputs[0]]])
    if isinstance(op, Attention):
        return _attended(*(_known(states[operand]) for operand in node.inputs[2:5]))
    if isinstance(op, Pointwise | BatchNorm):
        # An operand that is not followed is assumed to have the samples where the others have them.
        given = [states[operand] for operand in node.inputs]
        known = [state for state in given if isinstance(state, np.ndarray)]
        if not known or (any(isinstance(x, Exception) for x in given) and min(x.min() for x in known) == _NO_OWNER):
            raise _UnknownError
        return _merged(known)
    if isinstance(op, Reshape | Permute | Flip | Slice | Embed | At | Stacked):
        owners = _known(first)
        return None if owners is None else _rearranged(node, owners)
    if isinstance(op, Reduction | Mean | Variance):
        owners = _known(first)
        return None if owners is None else _reduced(owners, op.axes, rows)
    operands = [_known(states[operand]) for operand in node.inputs]
    if isinstance(op, Concatenate):
        return _concatenated(node, operands, op.axis)
    if isinstance(op, Gather | Scatter):
        return _indexed(node, operands, op.axis)
    if isinstance(op, AlongAxis | AlongAxes | Matmul | Convolution | Pooling | Gates):
        return _merged([_mapped(node, number, owners) for number, owners in enumerate(operands) if owners is not None])
    raise _UnknownError


def _compact(owners: Array) -> Array:
    """Give length 1 to each axis along which the owner does not change."""
    for axis in range(owners.ndim):
        if owners.shape[axis] > 1 and (owners == (first := owners.take([0], axis))).all():
            owners = first
    return owners


def _spread(owners: Array, shape: Shape, axes: Iterable[int]) -> Array:
    """Give these axes their full length."""
    axes = set(axes)
    wanted = [size if axis in axes else owners.shape[axis] for axis, size in enumerate(shape)]
    return np.broadcast_to(owners, _within_limit(wanted))


def _within_limit(shape: Sequence[int]) -> Sequence[int]:
    if math.prod(shape) > _MAX_ELEMENTS:
        raise _UnknownError
    return shape


def _collapsed(owners: Array, axes: Sequence[int], reason: str) -> Array:
    """Return the owners after combining elements along these axes. Raise if two samples would be combined."""
    highest = owners.max(tuple(axes), keepdims=True)
    if ((owners != highest) & (owners != _NO_OWNER)).any():
        raise _MixingError(reason)
    return highest


def _merged(operands: Sequence[Array]) -> Array:
    """Return the owners of an elementwise combination of the operands."""
    if len({axis for owners in operands for axis, size in enumerate(owners.shape) if size > 1}) > 1:
        # The first two rows show whether the batch axes differ, without building the array of all pairs.
        corners = [owners[(slice(2),) * owners.ndim] for owners in operands]
        _collapsed(np.stack(np.broadcast_arrays(*corners)), [0], "a tensor pairs each sample with the others")
    _within_limit(np.broadcast_shapes(*(owners.shape for owners in operands)))
    return _collapsed(np.stack(np.broadcast_arrays(*operands)), [0], _PAIRED)[0]


def _rearranged(node: Node, owners: Array) -> Array:
    op, old = node.op, node.inputs[0].shape
    if isinstance(op, Permute | Flip):
        return op.reference(node, [owners])
    if isinstance(op, Stacked):
        return owners[None]
    if isinstance(op, At):
        return _collapsed(owners, [0], "a scan or a recurrent layer steps along the batch")[0]
    if isinstance(op, Slice | Embed):
        small = node.shape if isinstance(op, Slice) else old
        ranges = zip(op.starts, op.steps, small, owners.shape, strict=True)
        part = tuple(slice(a, a + n * step, step) if size > 1 else slice(None) for a, step, n, size in ranges)
        if isinstance(op, Slice):
            return owners[part]
        if any(size == 1 < length for size, length in zip(old, node.shape, strict=True)) and owners.size == 1:
            raise _UnknownError  # This is the gradient of a single sample's slice.
        shape = [new if size > 1 else 1 for new, size in zip(node.shape, owners.shape, strict=True)]
        padded = np.full(shape, _NO_OWNER)
        padded[part] = owners
        return padded
    return _reshaped(owners, old, node.shape)


def _reshaped(owners: Array, old: Shape, new: Shape) -> Array:
    """Reshape an owner array. A new axis gets its full length only if it overlaps an old one whose owners vary."""
    old_strides, new_strides = ([math.prod(shape[n + 1 :]) for n in range(len(shape))] for shape in (old, new))
    changing = [(old_strides[axis], old_strides[axis] * old[axis]) for axis, n in enumerate(owners.shape) if n > 1]
    sizes = [
        size if any(low % (stride * size) and stride % high for low, high in changing) else 1
        for size, stride in zip(new, new_strides, strict=True)
    ]
    positions = np.indices(_within_limit(sizes), sparse=True)
    flat = sum((position * stride for position, stride in zip(positions, new_strides, strict=True)), np.zeros((), int))
    return np.asarray(owners[tuple(flat // stride % n for stride, n in zip(old_strides, owners.shape, strict=True))])


def _reduced(owners: Array, axes: Sequence[int], rows: int) -> Array | None:
    """Return the owners of a reduction, or None if each result covers all samples, which makes it an all-reduce."""
    reason = "a reduction takes in only some of the samples"
    terms = math.prod(owners.shape[axis] for axis in axes)
    columns = np.sort(np.moveaxis(owners, axes, range(len(axes))).reshape(terms, -1), 0)
    samples = (np.diff(columns, axis=0, prepend=_NO_OWNER) > 0).sum(0)
    return None if (samples == rows).all() else _collapsed(owners, axes, reason)


def _concatenated(node: Node, operands: Sequence[Array | None], axis: int) -> Array:
    unowned = np.full((1,) * len(node.shape), _NO_OWNER, np.int32)
    parts = [unowned if owners is None else owners for owners in operands]
    if all(owners.shape[axis] == 1 for owners in parts):
        try:
            return _merged(parts)
        except _MixingError:
            pass  # Different samples are put side by side, as when a batch is rebuilt from its rows.
    long = {axis, *(number for owners in parts for number, size in enumerate(owners.shape) if size > 1)}
    _within_limit([node.shape[number] for number in long])
    return np.concatenate(
        [_spread(x, operand.shape, long) for x, operand in zip(parts, node.inputs, strict=True)], axis
    )


def _mapped(node: Node, number: int, owners: Array) -> Array:
    """Map an operand's owners to the axes of the result. The operator mixes elements along all axes that it drops."""
    places = [node.op.preserved_axis(node, number, axis) for axis in range(owners.ndim)]
    lost = [axis for axis, place in enumerate(places) if place is None]
    owners = _collapsed(owners, lost, f"{node.op.name} runs along the batch")
    sizes = dict(zip(places, owners.shape, strict=True))
    if any(sizes.get(axis, 1) not in (1, size) for axis, size in enumerate(node.shape)):
        raise _UnknownError
    return owners.reshape([sizes.get(axis, 1) for axis in range(len(node.shape))])


def _attended(*operands: Array | None) -> Array | None:
    """Return attention's owners from those of its queries, keys and values: (batch, heads, positions, features)."""
    known = [(number, owners) for number, owners in enumerate(operands) if owners is not None]
    parts = [_collapsed(x, [2, 3] if number else [3], "attention runs along the batch") for number, x in known]
    if any(owners.shape[1] > 1 for owners in parts) and len({owners.shape[1] for owners in parts}) > 1:
        raise _UnknownError  # Several query heads share one key head.
    return _merged(parts) if parts else None


def _indexed(node: Node, operands: Sequence[Array | None], axis: int) -> Array | None:
    """Return the owners of a gather or scatter. A sample may pick its own elements, as in `x[arange(len(x)), y]`."""
    values, index = operands
    known = [owners for owners in operands if owners is not None]
    if isinstance(node.op, Gather) and (values is None or values.shape[axis] == 1):
        return _merged(known)
    if isinstance(node.op, Scatter) and all(owners.shape[axis] == 1 for owners in known):
        return _merged(known)
    places = _index_with_zeros_for_data(node.inputs[1])
    if isinstance(node.op, Gather):
        assert values is not None
        picked = np.take_along_axis(values, places.clip(0, values.shape[axis] - 1), axis)
        if picked.max() == picked.min() and index is None:
            raise _MixingError(_INDEXED)
        return _collapsed(np.stack(np.broadcast_arrays(picked, picked if index is None else index)), [0], _INDEXED)[0]
    if places.shape[axis] == 1:
        raise _MixingError(_INDEXED)
    raise _UnknownError


def _index_with_zeros_for_data(index: Node) -> Array:
    """Return the part of an index that does not depend on data."""

    def is_arithmetic(node: Node) -> bool:
        rearranges = isinstance(node.op, Reshape | Permute | Expand | Slice | Flip | Identity | Concatenate)
        return node.dtype.kind != "f" and (
            rearranges or isinstance(node.op, Pointwise | Iota | Fill | SizeValue | Constant)
        )

    while isinstance(index.op, Expand):
        index = index.inputs[0]
    computed = set(ancestors([index], is_arithmetic))
    data = {index, *(operand for node in computed for operand in node.inputs)} - computed
    for node in computed | data:
        _within_limit(node.shape)
    (places,) = evaluate([index], {node: np.zeros(node.shape, node.dtype) for node in data})
    return _compact(places)
