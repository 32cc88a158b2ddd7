"""Finds the storage that holds a concrete tensor's elements, without reading them."""

import numpy as np

from gradkiln._dtypes import Array
from gradkiln.graph.interpreter import evaluate
from gradkiln.runtime.storage import Storage
from gradkiln.runtime.strides import order_of
from gradkiln.tensors.base import TensorBase
from gradkiln.tensors.context import Trace, recording


def storage_of(tensor: TensorBase) -> Storage | None:
    """Return the storage of exactly these elements, or None if they are not dense or are stored in another type."""
    root = tensor._root._storage
    if root is None or root.dtype != tensor._dtype or root.dtype != tensor._root._dtype:
        return None
    if root.exposed and root.order is None and not root.memory.flags.c_contiguous:
        return None  # The storage stands for a strided array of the user's.
    if tensor._storage is root:
        return root
    if root.is_borrowed:
        return None
    with recording(Trace(eager=True)) as trace:
        node = tensor._as_node(trace)
        array = evaluate([node], {leaf: storage.memory for storage, leaf in trace.states.items()})[0]
    order, dense = order_of(array)
    return root.view(array, order) if dense and np.may_share_memory(array, root.memory) else None


def value_of(tensor: TensorBase) -> Array | Storage:
    """Return a value for `Storage.assign`: a storage if the tensor is on a GPU, which avoids a copy to the host."""
    return (storage_of(tensor) if tensor._gpu else None) or tensor._array()
