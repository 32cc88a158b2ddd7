"""`Loader`, which yields batches in an order that depends only on a seed and the epoch."""

from __future__ import annotations

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np

from gradkiln._dtypes import Array, float32, float64
from gradkiln._errors import ArgumentError, DTypeError, ShapeError
from gradkiln._threads import parallel_map
from gradkiln.data import seeding
from gradkiln.data.collate import SampleParts, collate, columns_of, fields, is_one_array, without_rows
from gradkiln.data.dataset import Dataset
from gradkiln.data.transforms import TransformAdapter, hidden_transforms_checked
from gradkiln.distributed.device_group import shard_sizes
from gradkiln.jit.guards.rng import concurrent_draws
from gradkiln.tensors.generator import generator
from gradkiln.tensors.host import as_array, is_array

# A tuple or a dict, as the samples are.
Batch = Any


class _BatchJob(NamedTuple):
    """A batch to load: the samples at the positions `places` of the epoch's `order`."""

    epoch: int
    order: Array
    places: range


class Loader:
    """Yields an epoch of batches each time that it is iterated. A batch is a tuple or a dict of NumPy arrays.

    `dataset` is a `Dataset`, a tuple or dict of equally long arrays or lists, or anything with `len` whose items are
    samples, tuples or dicts. `transform` maps the first part of each sample, or a whole dict, and is given a NumPy
    generator if it has a parameter `rng`. With `probabilities`, an epoch draws its samples in proportion to them, with
    replacement.

    `pad_to_multiple` pads the first part of each sample along its first axis, with `pad_value`: with 1, to the
    longest in the batch. A tuple or dict of values pads each part whose value is not None. The lengths of each padded
    part follow in the batch, and then `sample_weights`.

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
        pad_value: float | Sequence[Any] | Mapping[Any, Any] = 0,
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
        self._keys = list(dataset) if _is_dict_of_columns(dataset) else None
        # Whether the dataset is one array, whose items are whole samples.
        self._is_one_array = is_array(dataset) and not self._keys
        self._dataset, self._count = _with_length(tuple(dataset.values()) if self._keys else dataset)
        self._size, self._shuffle, self._seed, self._drop_last = int(batch_size), shuffle, seed, drop_last
        self._transform = transform
        self._weights = _per_sample("sample_weights", sample_weights, self._count)
        self._probabilities = _per_sample("probabilities", probabilities, self._count)
        self._multiple, self._pad_values = pad_to_multiple, pad_value
        self._workers, self._comm, self._epoch = workers, comm, 0
        self._lookahead = 2 * workers  # Each worker has a batch in progress, and another queued so that it never idles.
        # A last batch with fewer samples than this is merged into the one before it.
        self._min_batch_size = 1
        # Whether loading draws from a global generator of Python, NumPy or PyTorch. None until a batch has shown it.
        self._draws: bool | None = None
        # gradkiln's generator needs no seeding, as checkpoints store it, but draws from it must happen in order.
        self._draws_from_gradkiln = False

    def __len__(self) -> int:
        return len(self._sizes())

    def __iter__(self) -> Iterator[Batch]:
        self._epoch += 1
        return self._batches(self._epoch)

    def _sizes(self) -> list[int]:
        whole, rest = divmod(self._count, self._size)
        if self._drop_last or not rest:
            return [self._size] * whole
        if whole and rest < self._min_batch_size:
            return [self._size] * (whole - 1) + [self._size + rest]
        return [self._size] * whole + [rest]

    def _own_seed(self) -> int:
        # The default seed is read on first use, because creating a trainer gives every rank the seed of rank 0.
        self._seed = generator.seed if self._seed is None else self._seed
        return int(self._seed)

    def _batches(self, epoch: int, skipped: int = 0) -> Iterator[Batch]:
        rng, order = np.random.default_rng([self._own_seed(), epoch]), np.arange(self._count)
        if self._probabilities is not None:
            order = rng.choice(self._count, self._count, p=self._probabilities / self._probabilities.sum())
        elif self._shuffle:
            order = rng.permutation(self._count)
        stops = [0, *itertools.accumulate(self._sizes())]
        jobs = deque(_BatchJob(epoch, order, self._rank_places(*span)) for span in itertools.pairwise(stops[skipped:]))
        # The first batch loads without workers: it is likely to be traced, and workers hide random draws from a trace.
        count = 1
        while jobs:
            for _ in range(min(count, len(jobs))):
                yield self._load_here(jobs.popleft())
            if self._workers and not (self._draws or self._draws_from_gradkiln):
                yield from self._load_ahead(jobs)
                # If jobs remain, a global generator changed. Any batch in flight may have drawn, so all are reloaded.
                # The draw may instead be the training loop's, and would recur, so the workers back off exponentially.
                count = max(self._lookahead + 1, 2 * count)

    def _rank_places(self, start: int, stop: int) -> range:
        rank, size = (0, 1) if self._comm is None else (self._comm.rank, self._comm.size)
        sizes = shard_sizes(stop - start, size)
        return range(start + sum(sizes[:rank]), start + sum(sizes[: rank + 1]))

    def _runs_user_code(self) -> bool:
        parts = self._dataset if isinstance(self._dataset, tuple) else (self._dataset,)
        return self._transform is not None or not all(type(x) in (Dataset, np.ndarray, np.memmap, list) for x in parts)

    def _load_here(self, job: _BatchJob) -> Batch:
        """Load a batch in the caller's thread, where the global generators can be seeded and restored."""
        if not self._runs_user_code():
            return self._load(job)
        calls = generator.calls
        # Seeding costs time for each sample, so it is skipped once a batch has loaded without a random draw.
        is_seeded = self._draws is not False
        while True:
            seeder = seeding.Seeder(bool(self._draws))
            with concurrent_draws(), seeding.preserved_states() as changed:
                batch = self._load(job, seeder if is_seeded else None)
            if seeder.is_complete if is_seeded else not changed:
                break
            is_seeded, generator.calls = True, calls  # A draw may have been unseeded, so the batch is loaded again.
        self._draws = seeder.has_drawn
        self._draws_from_gradkiln |= generator.calls != calls
        return batch

    def _load_ahead(self, jobs: deque[_BatchJob]) -> Iterator[Batch]:
        """Yield batches from the workers, and take their jobs off the queue.

        If a global generator changes while a batch loads, the batch may have drawn from it unseeded. Then its job stays
        in the queue, and the workers are stopped.
        """
        is_watched, idle, running, is_stopped = self._runs_user_code(), threading.Condition(), 0, False

        def load(job: _BatchJob) -> tuple[Batch, set[str]]:
            nonlocal running
            if not is_watched:
                return self._load(job), set()
            with idle:
                if is_stopped:
                    return None, set()
                running += 1
            try:
                with concurrent_draws():
                    before = seeding.states()
                    return self._load(job), seeding.changed_since(before)
            finally:
                with idle:
                    running -= 1
                    idle.notify_all()

        with closing(parallel_map(load, list(jobs), self._workers, ahead=self._lookahead)) as results:
            for batch, suspects in results:
                if suspects:
                    with idle:
                        is_stopped = True
                        idle.wait_for(lambda: not running)
                    return
                jobs.popleft()
                yield batch

    def _load(self, job: _BatchJob, seeder: seeding.Seeder | None = None) -> Batch:
        if not job.places:  # A rank without rows still needs the shapes.
            return without_rows(self._load(job._replace(places=range(1)), seeder))
        rows, seed = job.order[job.places.start : job.places.stop], self._own_seed()

        def for_each(stage: str, function: Callable[[Any, list[int]], Any], items: Any) -> list[Any]:
            pairs = zip(items, ([seed, job.epoch, place] for place in job.places), strict=True)
            return [seeder.call((stage, *key), function, x, key) if seeder else function(x, key) for x, key in pairs]

        def items_of(dataset: Any) -> list[Any]:
            return for_each("item", lambda row, _: dataset[row], rows.tolist())

        columns, is_whole = self._columns(rows, items_of)
        if self._transform is not None:
            is_plain = type(self._dataset) is Dataset
            transform = TransformAdapter(self._transform, is_plain and self._dataset._reading["kind"] == "images")
            # Indexing an array of numbers has copied its rows already.
            is_shared = not isinstance(first := columns.values[0], np.ndarray) or first.dtype == object
            with hidden_transforms_checked():
                columns.values[0] = for_each("transform", lambda x, key: transform(x, is_shared, key), first)
        if is_whole and _has_named_parts(columns.values[0][0]):
            columns = columns_of(columns.values[0], rows)
        weights = None if self._weights is None else self._weights[rows].astype(float32)
        return collate(columns, rows, self._multiple, self._pad_values, weights)

    def _columns(self, rows: Array, items_of: Callable[[Any], list[Any]]) -> tuple[SampleParts, bool]:
        """Return the samples' parts, and whether the first part, which a transform gets, is the whole sample."""
        dataset = self._dataset
        if type(dataset) is Dataset:  # A subclass may override __getitem__.
            return SampleParts(tuple, range(2), list(dataset.take(rows))), False
        if isinstance(dataset, tuple):
            parts = [part[rows] if is_array(part) else items_of(part) for part in dataset]
            if self._keys is None:
                return SampleParts(tuple, range(len(parts)), parts), self._is_one_array
            samples = [dict(zip(self._keys, sample, strict=True)) for sample in zip(*parts, strict=True)]
        else:
            samples = items_of(dataset)
        if isinstance(samples[0], tuple) or (isinstance(samples[0], list) and not is_one_array(samples[0])):
            return columns_of(samples, rows), False
        return SampleParts(tuple, range(1), [samples]), True


def _has_named_parts(sample: Any) -> bool:
    return hasattr(sample, "_fields") if isinstance(sample, tuple | list) else fields(sample) is not None


def _is_dict_of_columns(dataset: Any) -> bool:
    return isinstance(dataset, Mapping) and len(dataset) > 0 and all(isinstance(key, str) for key in dataset)


def _with_length(dataset: Any) -> tuple[Any, int]:
    parts = dataset if isinstance(dataset, tuple) else (dataset,)
    if not parts or not all(
        hasattr(x, "__len__") and hasattr(x, "__getitem__") and not isinstance(x, str | dict) for x in parts
    ):
        raise DTypeError(
            "a Loader needs a Dataset, a tuple or dict of arrays, or something with len() and items, but got "
            f"{type(dataset).__name__}.\ndata.load reads files. Trainer.fit takes any iterable of batches."
        )
    if len(set(lengths := list(map(len, parts)))) > 1:
        raise ShapeError(f"the arrays of a dataset must be equally long, but have {lengths} rows.")
    if isinstance(dataset, tuple) or is_array(dataset):
        dataset = tuple(x if isinstance(x, np.ndarray) or not is_array(x) else as_array(x) for x in parts)
    return dataset, lengths.pop()


def _per_sample(name: str, given: Any, count: int) -> Array | None:
    if given is None:
        return None
    numbers = as_array(given).astype(float64)
    if numbers.shape != (count,):
        raise ShapeError(f"{name} needs a number for each of the {count:,} samples, but has shape {numbers.shape}.")
    if not ((numbers <= np.finfo(float32).max).all() and (numbers >= 0).all() and numbers.any()):
        raise ArgumentError(f"{name} must be finite in float32, not negative, and not all zero.")
    return numbers
