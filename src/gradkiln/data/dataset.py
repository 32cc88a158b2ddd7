"""Labelled samples, wherever they lie."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, Shape
from gradkiln._errors import DTypeError
from gradkiln.data.rows import Rows
from gradkiln.data.scaling import Standardization


class Dataset:
    """Samples with their labels. `data.load` makes one. `dataset[i]` is a pair, and `take` gives several at once."""

    def __init__(
        self,
        samples: Rows,
        labels: Array,
        classes: Sequence[str] | None,
        reading: Mapping[str, Any],
        remarks: Sequence[str] = (),
    ) -> None:
        self._samples, self._labels, self._classes, self._remarks = samples, labels, classes, remarks
        # All that it takes to read further files in the same way, as JSON.
        self._reading = reading
        self._rows = np.arange(len(labels))
        self._steps: tuple[Callable[[Array], Array], ...] = ()

    @property
    def classes(self) -> list[str] | None:
        """The name of each class, by its number. None for regression, whose labels are (samples, targets) floats."""
        return None if self._classes is None else list(self._classes)

    @property
    def shape(self) -> Shape:
        """Of one sample."""
        return self._x(np.zeros(1, int)).shape[1:]

    @property
    def remarks(self) -> list[str]:
        """What reading has decided, left out or filled in."""
        return list(self._remarks)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, number: int) -> tuple[Array, Array]:
        x, y = self.take([number])
        return x[0], y[0]

    def __repr__(self) -> str:
        task = "for regression" if self._classes is None else f"in {len(self._classes):,} classes"
        return f"<Dataset of {len(self):,} samples of shape {self.shape}, {task}>"

    def take(self, rows: Sequence[int] | Array) -> tuple[Array, Array]:
        """The samples of these numbers in one array, and their labels in another."""
        numbers = np.asarray(rows)
        if numbers.ndim != 1 or (numbers.size and numbers.dtype.kind not in "iu"):
            raise DTypeError(
                "samples are chosen by whole numbers, as in dataset[3] or dataset.take(range(3)). "
                "For a mask, pass numpy.flatnonzero(mask)."
            )
        stored = self._rows[numbers.astype(int)]
        return self._x(stored), self._labels[stored]

    def mean_and_std(self) -> tuple[Array, Array]:
        """For each feature of a vector or channel of an image. A deviation of 0 is given as 1."""
        scaling = self._standardization()
        return scaling.mean, scaling.std

    def _standardization(self) -> Standardization:
        return Standardization.fit(self._x, self._rows, self.shape)

    def _x(self, stored: Array) -> Array:
        x = self._samples[stored]
        for step in self._steps:
            x = step(x)
        return x

    def _part(self, rows: Array) -> Dataset:
        part = copy.copy(self)
        part._rows = self._rows[rows]
        return part

    def _mapped(self, samples: Callable[[Array], Array], labels: Callable[[Array], Array] | None = None) -> Dataset:
        mapped = copy.copy(self)
        mapped._steps, mapped._labels = (*self._steps, samples), labels(self._labels) if labels else self._labels
        return mapped
