"""A table's columns as a row of numbers for each sample."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from gradkiln._dtypes import Array, float32, float64
from gradkiln._errors import FileError
from gradkiln._text import counted
from gradkiln.data.tables.numbers import MISSING, number, plain_numbers
from gradkiln.data.tables.text import Chunk, Table, cleaned

_LARGEST = float(np.finfo(float32).max)


@dataclass
class Feature:
    """A column of numbers, in which `fill` stands for a missing one; or of text, with a 0 or 1 for each category."""

    name: str
    categories: list[str] | None = None
    fill: float = 0.0

    @property
    def width(self) -> int:
        return 1 if self.categories is None else len(self.categories)


def numbers_in(table: Table, chunk: Chunk, column: int, mark: str) -> Array:
    """NaN where one is missing."""
    cells = chunk.columns[column]

    def refuse(row: int, problem: str) -> FileError:
        place = f"{table.path}, line {chunk.lines[row]}"
        return FileError(f"{place}: {cleaned(cells[row])!r} in the column {table.names[column]!r} is {problem}.")

    if (values := plain_numbers(cells, mark)) is None:
        found = [np.nan if cell.lower() in MISSING else number(cell, mark) for cell in map(cleaned, cells)]
        if None in found:
            raise refuse(found.index(None), "not a number")
        values = np.array(found, float64)
    if (too_large := np.abs(values) > _LARGEST).any():
        raise refuse(int(too_large.argmax()), "too large for float32")
    return values


def extremes(values: Array) -> Array:
    """The least and the greatest, without NaN if there are others."""
    return np.array([np.fmin.reduce(values), np.fmax.reduce(values)])


def remark_on_rounding(name: str, values: Array) -> list[str]:
    """For numbers, such as times in seconds, that differ by little compared with their size."""
    low, high = extremes(values)
    step = float(np.spacing(float32.type(max(-low, high))))
    remark = f"float32 rounds the numbers of {name!r} to steps of {step:g}; subtract {low:.15g} from them to keep more"
    return [remark] * bool(0 < high - low < 100 * step)


class Encoder:
    """Counts what it meets on the way: each column's sum, and the cells that it has no number or category for."""

    def __init__(self, table: Table, features: Sequence[Feature], mark: str) -> None:
        self._table, self._mark = table, mark
        self._columns = {table.column(feature.name): feature for feature in features}
        self._sums, self._known, self._unknown = dict.fromkeys(self._columns, 0.0), Counter[int](), Counter[int]()
        self._extremes = {column: np.full(2, np.nan) for column in self._columns}

    def encode(self, chunk: Chunk) -> Array:
        """Missing numbers are NaN."""
        parts = []
        for column, feature in self._columns.items():
            if feature.categories is None:
                parts.append(numbers_in(self._table, chunk, column, self._mark)[:, None])
                known = int((~np.isnan(parts[-1])).sum())
                self._sums[column] += np.nansum(parts[-1])
                self._extremes[column] = extremes(np.append(self._extremes[column], parts[-1]))
            else:
                places = {category: place for place, category in enumerate(feature.categories)}
                found = np.array([places.get(cleaned(cell), -1) for cell in chunk.columns[column]])
                parts.append(found[:, None] == np.arange(len(places)))
                known = int((found >= 0).sum())
            self._known[column] += known
            self._unknown[column] += len(chunk.lines) - known
        return np.concatenate(parts, 1, dtype=float32)

    def fill_with_means(self) -> None:
        for column, feature in self._columns.items():
            feature.fill = float(self._sums[column]) / max(self._known[column], 1)

    def remarks(self) -> Iterator[str]:
        for column, feature in self._columns.items():
            yield from remark_on_rounding(feature.name, self._extremes[column])
            if (count := self._unknown[column]) and feature.categories is None:
                yield f"filled {counted(count, 'empty cell')} of {feature.name!r} with the mean, {feature.fill:g}"
            elif count:
                yield f"{counted(count, 'cell')} of {feature.name!r} had none of its categories, and got zeros"


def filled(features: Iterable[Feature], x: Array) -> Array:
    if not (missing := np.isnan(x)).any():
        return x
    return np.where(missing, np.array([f.fill for f in features for _ in range(f.width)], float32), x)
