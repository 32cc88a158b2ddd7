"""`Loader`: batches in an order that depends on a seed and the epoch alone."""

from __future__ import annotations

import inspect
import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, float32, float64
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln.data.collating import collate, padded
from gradkiln.data.dataset import Dataset
from gradkiln.runtime.group import shard_sizes
from gradkiln.tensors.generator import generator
from gradkiln.tensors.host import as_array, is_array
from gradkiln.tensors.watch import beside_traces

Batch = tuple[Array, ...]


class Loader:
    """Gives an epoch of batches each time that it is iterated. A batch is a tuple of NumPy arrays.

    `dataset` is a `Dataset`, a tuple of equally long arrays or lists, or anything with `len` whose items are samples or
    tuples. `transform` maps the first part of each sample, and is given a NumPy generator if it has a parameter `rng`.
    With `probabilities`, an epoch draws its samples in proportion to them, with replacement.

    `pad_to_multiple` pads the first part of each sample along its first axis, with `pad_value`; a tuple of values pads
    each part whose value is not None. The lengths of each padded part follow in the batch, and then `sample_weights`.

    `workers` threads load ahead. With `comm`, an mpi4py communicator, each rank gets its own rows of every batch.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int = 1,
        *,
        shuffle: bool = False,
        seed: int | None = None,
        drop_last: bool = False,
        transform: Callable[..., Any] | None = None,
        sample_weights: Any = None,
        probabilities: Any = None,
        pad_to_multiple: int | None = None,
        pad_value: float | Sequence[float | None] = 0,
        workers: int = 1,
        comm: Any = None,
    ) -> None:
        least = {"batch_size": 1, "seed": 0, "pad_to_multiple": 1, "workers": 0}
        for name, value in zip(least, (batch_size, seed, pad_to_multiple, workers), strict=True):
            is_unset = value is None and name in ("seed", "pad_to_multiple")
            if not (is_unset or (isinstance(value, int | np.integer) and value >= least[name])):
                raise ArgumentError(f"{name} must be a whole number from {least[name]} up, but is {value!r}.")
        if transform is not None and not callable(transform):
            raise DTypeError(f"transform must be a function of a sample, but is a {type(transform).__name__}.")
        if pad_to_multiple is None and not (isinstance(pad_value, int | float) and pad_value == 0):
            raise ArgumentError("pad_value needs pad_to_multiple. With 1, sequences are padded to the longest.")
        if comm is not None and not (hasattr(comm, "rank") and hasattr(comm, "size")):
            raise DTypeError(f"comm must be an mpi4py communicator, but is a {type(comm).__name__}.")
        self._dataset, self._count = _with_length(dataset)
        self._size, self._shuffle, self._seed, self._drop_last = int(batch_size), shuffle, seed, drop_last
        self._transform, self._wants_rng = transform, _has_parameter(transform, "rng")
        self._weights = _per_sample("sample_weights", sample_weights, self._count)
        self._probabilities = _per_sample("probabilities", probabilities, self._count)
        self._multiple, self._pad_values = pad_to_multiple, pad_value
        self._workers, self._comm, self._epoch = workers, comm, 0
        # A last batch of fewer samples joins the one before it.
        self._fewest = 1

    def __len__(self) -> int:
        return len(self._sizes())

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return self._batches(self._epoch)

    def _sizes(self) -> list[int]:
        whole, rest = divmod(self._count, self._size)
        if self._drop_last or not rest:
            return [self._size] * whole
        return (
            [self._size] * (whole - 1) + [self._size + rest]
            if whole and rest < self._fewest
            else [self._size] * whole + [rest]
        )

    def _own_seed(self) -> int:
        # Not before it is needed, since making a trainer gives all ranks the first one's.
        self._seed = generator.seed if self._seed is None else self._seed
        return int(self._seed)

    def _batches(self, epoch: int, skipped: int = 0) -> Iterator[Batch]:
        rng, order = np.random.default_rng([self._own_seed(), epoch]), np.arange(self._count)
        if self._probabilities is not None:
            order = rng.choice(self._count, self._count, p=self._probabilities / self._probabilities.sum())
        elif self._shuffle:
            order = rng.permutation(self._count)
        stops = [0, *itertools.accumulate(self._sizes())]
        jobs = ((order, self._own_places(*span), epoch) for span in list(itertools.pairwise(stops))[skipped:])
        # The first batch is likely to be traced, which tells draws from a global generator only if nothing else runs.
        yield from itertools.starmap(self._load, itertools.islice(jobs, 1 if self._workers else None))
        pool, ahead = ThreadPoolExecutor(self._workers or 1, "gradkiln-loader"), deque[Future[Batch]]()
        try:
            for job in jobs:
                ahead.append(pool.submit(self._load_in_background, *job))
                if len(ahead) > 2 * self._workers:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _own_places(self, start: int, stop: int) -> range:
        rank, size = (0, 1) if self._comm is None else (self._comm.rank, self._comm.size)
        sizes = shard_sizes(stop - start, size)
        return range(start + sum(sizes[:rank]), start + sum(sizes[: rank + 1]))

    def _load_in_background(self, order: Array, places: range, epoch: int) -> Batch:
        with beside_traces():
            return self._load(order, places, epoch)

    def _load(self, order: Array, places: range, epoch: int) -> Batch:
        if not places:  # a rank without rows still needs the shapes
            return tuple(part[:0] for part in self._load(order, range(1), epoch))
        rows = order[places.start : places.stop]
        parts = self._parts(rows)
        if transform := self._transform:
            rngs = (np.random.default_rng([self._own_seed(), epoch, place]) for place in places)
            parts[0] = [transform(x, rng=next(rngs)) if self._wants_rng else transform(x) for x in parts[0]]
        batch = padded(parts, rows, self._multiple, self._pad_values) if self._multiple else collate(parts, rows)
        return (*batch, *([] if self._weights is None else [self._weights[rows].astype(float32)]))

    def _parts(self, rows: Array) -> list[Any]:
        """For each part of a sample, an array or a list over the rows."""
        dataset = self._dataset
        if type(dataset) is Dataset:  # a subclass may have items of its own
            return list(dataset.take(rows))
        if isinstance(dataset, tuple):
            return [part[rows] if is_array(part) else [part[row] for row in rows.tolist()] for part in dataset]
        samples = [x if isinstance(x, tuple) else (x,) for x in map(dataset.__getitem__, rows.tolist())]
        if len(set(map(len, samples))) > 1:
            raise ShapeError("the samples of this dataset do not all have the same number of parts.")
        return list(zip(*samples, strict=True))


def _with_length(dataset: Any) -> tuple[Any, int]:
    parts = dataset if isinstance(dataset, tuple) else (dataset,)
    if not parts or not all(
        hasattr(x, "__len__") and hasattr(x, "__getitem__") and not isinstance(x, str | dict) for x in parts
    ):
        raise DTypeError(
            "a Loader needs a Dataset, a tuple of arrays, or something with len() and items, but got "
            f"{type(dataset).__name__}.\ndata.load reads files. Trainer.fit takes any iterable of batches."
        )
    if len(lengths := {len(part) for part in parts}) > 1:
        raise ShapeError(
            f"the arrays of a dataset must be equally long, but have {[len(part) for part in parts]} rows."
        )
    if isinstance(dataset, tuple) or is_array(dataset):
        dataset = tuple(
            part if isinstance(part, np.ndarray) or not is_array(part) else as_array(part) for part in parts
        )
    return dataset, lengths.pop()


def _has_parameter(function: Callable[..., Any] | None, name: str) -> bool:
    try:
        return function is not None and name in inspect.signature(function).parameters
    except (TypeError, ValueError):
        return False


def _per_sample(name: str, given: Any, count: int) -> Array | None:
    if given is None:
        return None
    numbers = as_array(given).astype(float64)
    if numbers.shape != (count,):
        raise ShapeError(f"{name} needs a number for each of the {count:,} samples, but has shape {numbers.shape}.")
    if not (np.isfinite(numbers).all() and (numbers >= 0).all() and numbers.any()):
        raise ArgumentError(f"{name} must be finite, not negative, and not all zero.")
    return numbers
