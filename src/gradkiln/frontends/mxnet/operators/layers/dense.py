"""Dense layers and embeddings."""

import math
from typing import Literal

import numpy as np

from gradkiln._dtypes import Shape
from gradkiln.frontends.mxnet.operators.checks import require_positive, require_rank, require_shapes, with_bias
from gradkiln.frontends.mxnet.registry import Attributes, operator
from gradkiln.nn import functional as F
from gradkiln.ops.indexing import take
from gradkiln.tensors.tensor import Tensor, apply


def _features(data: Shape, flatten: bool) -> int:
    require_rank("FullyConnected", data, 1)
    return math.prod(data[1:]) if flatten else data[-1]


def _dense_shapes(attributes: Attributes, data: Shape) -> dict[str, Shape]:
    weight = attributes.num_hidden, _features(data, attributes.flatten)
    return {"weight": weight} if attributes.no_bias else {"weight": weight, "bias": (attributes.num_hidden,)}


@operator("FullyConnected", inputs=with_bias("data", "weight"), shapes=_dense_shapes, weights=("weight", "bias"))
def fully_connected(
    data: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    num_hidden: int,
    no_bias: bool = False,
    flatten: bool = True,
) -> Tensor:
    """Return `data @ weight.T + bias`, over all axes but the first or, without `flatten`, over the last."""
    features = _features(data.shape, flatten)
    require_positive("FullyConnected", num_hidden=num_hidden)
    require_shapes("FullyConnected", weight=(weight, (num_hidden, features)), bias=(bias, (num_hidden,)))
    return F.linear(data.reshape(data.shape[0], features) if flatten else data, weight, None if no_bias else bias)


@operator(
    "Embedding",
    shapes=lambda attributes, _: {"weight": (attributes.input_dim, attributes.output_dim)},
    types=lambda attributes, _: {"weight": np.dtype(attributes.dtype)},
    weights=("weight",),
)
def embedding(
    data: Tensor,
    weight: Tensor,
    *,
    input_dim: int,
    output_dim: int,
    dtype: Literal["float16", "float32", "float64", "int8", "int32", "int64", "uint8"] = "float32",
    sparse_grad: bool = False,
) -> Tensor:
    """Return the rows of `weight` that `data` indexes. `dtype` is the type inferred for an untyped weight.

    As MXNet documents, an index outside the table reads the nearest row, but is an error with `sparse_grad`. The
    gradient is always dense.
    """
    require_positive("Embedding", input_dim=input_dim, output_dim=output_dim)
    require_shapes("Embedding", weight=(weight, (input_dim, output_dim)))
    if sparse_grad:
        return F.embedding(data.long(), weight)
    return apply(lambda table, rows: take(table, rows, 0), weight, data.long())  # `take` clamps each index
