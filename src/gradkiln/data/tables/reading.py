"""A table as a dataset, and further tables in the form that it had."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln._dtypes import Array, float32, int64
from gradkiln._errors import ArgumentError, FileError
from gradkiln._text import counted, listed
from gradkiln.data.dataset import Dataset
from gradkiln.data.rows import kept
from gradkiln.data.tables.features import Encoder, Feature, filled, numbers_in, remark_on_rounding
from gradkiln.data.tables.numbers import MISSING, number
from gradkiln.data.tables.survey import Findings, decimal_mark, survey
from gradkiln.data.tables.text import Chunk, Table, cleaned

_MOST_CATEGORIES = 256
_MOST_CLASSES = 100_000
# With more different whole numbers than this, labels are classes only if they count up from 0 or 1.
_FEW_CLASSES = 20
_IDENTIFIER = re.compile(r"(?i:(.*[-_ .])?id|index|row|#|unnamed: 0)|.*[a-z](Id|ID)")


def dataset(
    path: Path, label: str | None, task: str | None, ignore: Sequence[str], decimal: str | None, encoding: str | None
) -> Dataset:
    table = Table(path, [label] if label else [], encoding)
    if not label:
        raise ArgumentError(
            f"{path} needs a label: the name of the column to predict. It has {listed(map(repr, table.names))}."
        )
    target, ignored = table.column(label), set(map(table.column, ignore))
    if target in ignored:
        raise ArgumentError(f"the column {label!r} is the label, so it cannot be ignored.")
    wanted = {column: _MOST_CATEGORIES for column in range(len(table.names)) if column not in ignored}
    findings, count = survey(table, wanted | {target: _MOST_CLASSES})
    of_label, remarks = findings.pop(target), list[str]()
    chosen = {column: x for column, found in findings.items() if (x := _feature(table, column, found, count, remarks))}
    if not chosen:
        raise FileError("\n".join([f"{path} has no column to learn {label!r} from.", *remarks]))
    numeric = [findings[column] for column, feature in chosen.items() if feature.categories is None]
    mark = decimal or decimal_mark(table, numeric + [of_label] * (of_label.numbers > of_label.texts))
    classes = _classes(table, target, of_label, task, mark, remarks)

    features, labels, lines = list(chosen.values()), [], []
    encoder = Encoder(table, features, mark)

    def pieces() -> Iterator[Array]:
        for chunk in table.chunks():
            labels.append(_labels(table, chunk, target, classes, mark))
            lines.append(np.array(chunk.lines))
            yield encoder.encode(chunk)

    samples = kept(pieces(), (count, sum(feature.width for feature in features)), float32)
    encoder.fill_with_means()
    y = np.concatenate(labels)
    if (unlabelled := np.isnan(y)).any():
        line = np.concatenate(lines)[unlabelled][0]
        remarks.append(f"left out {counted(int(unlabelled.sum()), 'row')} without a label, the first on line {line}")
    remarks += remark_on_rounding(table.names[target], y)
    y = np.nan_to_num(y)[:, None].astype(float32) if classes is None else np.nan_to_num(y).astype(int64)
    reading = {"kind": "table", "label": table.names[target], "decimal": mark, "features": list(map(asdict, features))}
    names = None if classes is None else list(dict.fromkeys(classes.values()))
    whole = Dataset(samples, y, names, reading, [*remarks, *encoder.remarks()])
    return whole._mapped(partial(filled, features))._part(np.flatnonzero(~unlabelled))


def _feature(table: Table, column: int, found: Findings, rows: int, remarks: list[str]) -> Feature | None:
    name = table.names[column]
    if not found.numbers and not found.texts:
        remarks += [f"left out the column {name!r}, which is empty"] * bool(name)
    elif not name:
        remarks.append(f"left out column {column + 1}, which has no name")
    elif _IDENTIFIER.fullmatch(name) and (found.values is None or len(found.values) == rows):
        remarks.append(f"left out the column {name!r}, which names its rows")
    elif not found.first_text:
        return Feature(name)
    elif found.numbers > found.texts:
        line, cell = found.first_text
        raise FileError(
            f"{table.path}, line {line}: the column {name!r} holds numbers, but also {cell!r}. "
            "Mend or empty such cells, or ignore the column."
        )
    elif found.values is None or len(found.values) > max(rows / 2, 2):
        remarks.append(
            f"left out the column {name!r}, whose text, such as {found.first_text[1][:40]!r}, seldom repeats"
        )
    else:
        remarks.append(f"read the column {name!r} as {len(found.values)} categories")
        remarks += _look_alikes(name, found.values)
        return Feature(name, sorted(found.values))
    return None


def _look_alikes(name: str, cells: Iterable[str]) -> list[str]:
    """A remark on two spellings that are likely to mean one thing, though `a` and `A` need not."""
    spellings: dict[str, str] = {}
    for cell in sorted(cells):
        key = " ".join(unicodedata.normalize("NFKC", cell).casefold().split()).rstrip(".")
        if (first := spellings.setdefault(key, cell)) != cell:
            return [f"{first!r} and {cell!r} in the column {name!r} look alike, but are kept apart"]
    return []


def _classes(
    table: Table, column: int, found: Findings, task: str | None, mark: str, remarks: list[str]
) -> dict[str, str] | None:
    """For each spelling of a label, its class, in the order of the classes. None for regression."""
    name, is_text = table.names[column], found.texts >= found.numbers
    if not found.numbers and not found.texts:
        raise FileError(f"{table.path}: the column {name!r} is empty.")
    # Among words, "None" or "NA" is as likely to be a class as a gap.
    cells = Counter({x: n for x, n in (found.values or {}).items() if x and (is_text or x.lower() not in MISSING)})
    values = {cell: number(cell, mark) for cell in cells}
    numbers = {value for value in values.values() if value is not None}
    if task is None and not is_text:
        repeat, whole = cells.total() >= 2 * len(numbers) > 0, all(value.is_integer() for value in numbers)
        counts_up = bool(numbers) and min(numbers) in (0, 1) and max(numbers) - min(numbers) == len(numbers) - 1
        task = "classification" if repeat and whole and (len(numbers) <= _FEW_CLASSES or counts_up) else "regression"
        remarks.append(f"took the numbers of {name!r} for {task}; the option task can say otherwise")
        if found.first_text:
            line, cell = found.first_text
            raise FileError(f"{table.path}, line {line}: the column {name!r} holds numbers, but also {cell!r}.")
    if task == "regression":
        return None
    if found.values is None or (task is None and len(cells) == cells.total() > 2):
        raise FileError(f"{table.path}: the values of {name!r} hardly repeat, so they seem to be no classes.")
    # Longer numbers, such as codes, would be rounded into one class.
    if None in values.values() or any(abs(value) >= 1e15 for value in numbers):
        remarks += _look_alikes(name, cells)
        remarks += [f"took {x!r} in the column {name!r} for a class, not a gap" for x in cells if x.lower() in MISSING]
        return {cell: cell for cell in sorted(cells)}
    return {cell: f"{values[cell]:.15g}" for cell in sorted(cells, key=lambda cell: values[cell] or 0)}


def _labels(table: Table, chunk: Chunk, column: int, classes: Mapping[str, str] | None, mark: str) -> Array:
    """NaN where one is missing."""
    if classes is None:
        return numbers_in(table, chunk, column, mark)
    numbers = {name: place for place, name in enumerate(dict.fromkeys(classes.values()))}
    return np.array([numbers[classes[x]] if x in classes else np.nan for x in map(cleaned, chunk.columns[column])])


def samples_like(
    reading: Mapping[str, Any], path: Path, decimal: str | None, encoding: str | None, remarks: list[str]
) -> Iterator[tuple[Sequence[int], Array]]:
    """Runs of line numbers with their samples. The columns may be in any order, and others are passed over."""
    features = [Feature(**feature) for feature in reading["features"]]
    table = Table(path, [feature.name for feature in features], encoding)
    findings, _ = survey(table, {table.column(x.name): 0 for x in features if x.categories is None})
    usual = reading["decimal"]
    encoder = Encoder(table, features, decimal or decimal_mark(table, list(findings.values()), usual))
    for chunk in table.chunks():
        yield chunk.lines, filled(features, encoder.encode(chunk))
    remarks += encoder.remarks()
