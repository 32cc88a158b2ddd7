"""From what the user names to checked training and validation samples."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from gradkiln._errors import ArgumentError, DTypeError, FileError
from gradkiln.data import arrays, images
from gradkiln.data.dataset import Dataset
from gradkiln.data.tables import reading as tables
from gradkiln.data.tables.numbers import MARKS
from gradkiln.data.tables.text import is_table

TASKS = ("classification", "regression")
_USUAL_VALIDATION_SHARE = 0.2
_LARGEST_IMAGE_SIDE = 16384
_KINDS = (
    "a folder with a subfolder of images for each class, a CSV or TSV file, an .npz file, a folder of IDX or .npy files"
)


def load(
    source: str | os.PathLike[str],
    *,
    val_fraction: float | None = None,
    task: str | None = None,
    label: str | None = None,
    ignore: str | Sequence[str] = (),
    decimal: str | None = None,
    encoding: str | None = None,
    image_size: int | tuple[int, int] | None = None,
    channels: int | None = None,
    progress: bool = True,
) -> tuple[Dataset, Dataset]:
    """The training and the validation samples of a folder of images, a table, a file of arrays, or `"digits"`.

    Validation samples are the source's own, or else a fifth of it; `val_fraction` holds out that share in any case.
    `task` is "classification" or "regression". A table needs `label`, the column to predict, and takes columns to
    `ignore`, a `decimal` mark and an `encoding`. Images take an `image_size` and 1 or 3 `channels`.
    """
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(f"load needs a path, but got a {type(source).__name__}. A Loader takes arrays as they are.")
    for name, value, choices in (("task", task, TASKS), ("decimal", decimal, MARKS), ("channels", channels, (1, 3))):
        if value is not None and value not in choices:
            raise ArgumentError(f"{name} must be {' or '.join(map(repr, choices))}, but is {value!r}.")
    ignored = list(ignore) if isinstance(ignore, Iterable) and not isinstance(ignore, str) else [ignore]
    for column in ignored + [label] * (label is not None):
        if not isinstance(column, str):
            raise DTypeError(f"label and ignore take the names of columns, but got {column!r}.")
    if val_fraction is not None and not (isinstance(val_fraction, int | float) and 0 <= val_fraction < 1):
        raise ArgumentError(f"val_fraction must be a number from 0 to below 1, but is {val_fraction!r}.")
    path, size = Path(source).expanduser(), _height_and_width(image_size)
    if source != "digits" and not path.exists():
        raise FileError(f'there is no file or folder {source}. Data is {_KINDS}, or "digits".')

    def refuse_options(kind: str, **options: object) -> None:
        if given := [name for name, value in options.items() if value]:
            raise ArgumentError(f"the option {given[0]} is for {kind}, and {source} is not that.")

    if source != "digits" and path.is_file() and path.suffix.lower() != ".npz" and (label or is_table(path)):
        refuse_options("a folder of images", image_size=size, channels=channels)
        found = [tables.dataset(path, label, task, ignored, decimal, encoding)]
    else:
        refuse_options("a table", label=label, ignore=ignored, decimal=decimal, encoding=encoding)
        if parts := _arrays(source, path):
            refuse_options("a folder of images", image_size=size, channels=channels)
            found = arrays.datasets(parts, task == "regression")
        elif task == "regression":
            raise ArgumentError(f"the folders of {source} are classes, so the task cannot be regression.")
        else:
            found = images.datasets(path, size, channels, progress)
    if len(found) > 1 and val_fraction is None:
        return found[0], found[1]
    return _hold_out(found[0], _USUAL_VALIDATION_SHARE if val_fraction is None else val_fraction)


def is_image_folder(source: str) -> bool:
    path = Path(source).expanduser()
    return source != "digits" and path.is_dir() and not arrays.lie_in(path)


def _arrays(source: object, path: Path) -> list[arrays.Part]:
    if source == "digits":
        return arrays.digits()
    if path.is_dir():
        return arrays.in_folder(path)
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise FileError(f"{path} is a workbook. Save the table as CSV.")
    if path.suffix.lower() != ".npz":
        raise FileError(f"{path} is of no kind that can be read. Data is {_KINDS}.")
    return arrays.in_npz(path)


def _height_and_width(size: int | tuple[int, int] | None) -> tuple[int, int] | None:
    if size is None:
        return None
    pair = tuple(size) if isinstance(size, Sequence) else (size, size)
    if len(pair) != 2 or not all(isinstance(side, int) and 0 < side <= _LARGEST_IMAGE_SIDE for side in pair):
        raise ArgumentError(
            f"image_size must be one or two whole numbers up to {_LARGEST_IMAGE_SIDE}, but is {size!r}."
        )
    return pair[0], pair[1]


def _hold_out(samples: Dataset, share: float) -> tuple[Dataset, Dataset]:
    """The same split for every seed, so that runs can be compared."""
    if share == 0:
        return samples, samples._part(np.arange(0))
    count = max(round(len(samples) * share), 1)
    if count >= len(samples):
        raise ArgumentError(f"holding out {count} of {len(samples)} samples for validation leaves none to train on.")
    rows = np.random.RandomState(0).permutation(len(samples))  # NumPy never changes this generator's stream
    return samples._part(rows[count:]), samples._part(rows[:count])
