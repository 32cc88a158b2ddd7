"""Scaling samples, and dealing them out in batches."""

from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, float32, float64

_PIECE = 1 << 22


@dataclass(frozen=True)
class Standardization:
    """`(x - mean) / std`: for each feature of a vector, for each channel of an image, and otherwise over all."""

    mean: Array
    std: Array

    @staticmethod
    def fit(x: Array) -> "Standardization":
        axes = tuple(axis for axis in range(x.ndim) if axis != 1 or x.ndim == 3)
        mean = x.mean(axes, float64, keepdims=True)
        # In pieces, so that the data is never held whole in float64.
        squares = sum(
            np.square(piece - mean).sum(axes, keepdims=True) for piece in np.array_split(x, x.size // _PIECE + 1)
        )
        std = np.sqrt(squares / (x.size / mean.size))
        return Standardization(mean[0], np.where(std > 1e-12 * np.abs(mean), std, 1)[0])

    def __call__(self, x: Array) -> Array:
        # Types that float32 cannot hold exactly are centred before they are rounded.
        exact = np.result_type(x.dtype, float32)
        return ((x - self.mean.astype(exact)) / self.std.astype(exact)).astype(float32, copy=False)


def batch_sizes(samples: int, size: int, *, least: int = 1) -> list[int]:
    """A last batch of fewer than `least` samples joins the one before it."""
    whole, rest = divmod(samples, size)
    if whole and 0 < rest < least:
        return [size] * (whole - 1) + [size + rest]
    return [size] * whole + [rest] * (rest > 0)


def batches(sizes: list[int], shuffle: np.random.Generator | None = None) -> list[Array]:
    """The numbers of each batch's samples."""
    rows = np.arange(sum(sizes)) if shuffle is None else shuffle.permutation(sum(sizes))
    return np.split(rows, np.cumsum(sizes)[:-1])
