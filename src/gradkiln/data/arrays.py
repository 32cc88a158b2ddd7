"""Datasets whose samples are stored as arrays: in .npz, .npy or IDX files, and the built-in digits."""

from pathlib import Path

import numpy as np

from gradkiln._dtypes import Array, float32, int64
from gradkiln._errors import FileError
from gradkiln.data import npz
from gradkiln.data.dataset import Dataset
from gradkiln.data.idx import find_idx, read_idx
from gradkiln.data.rows import Rows, in_pieces

READING = {"kind": "arrays"}
_DIGITS = Path(__file__).parent / "digits" / "digits.csv.gz"
_MOST_CLASSES = 1_000_000

# Where samples and their labels come from, and the two.
Part = tuple[str, Rows, Rows]


def digits() -> list[Part]:
    table = np.loadtxt(_DIGITS, np.uint8, delimiter=",")
    return [("digits", table[:, :64].reshape(-1, 1, 8, 8), table[:, 64])]


def lie_in(folder: Path) -> bool:
    return bool(find_idx(folder, "train", "images") or _npy_pairs(folder))


def _npy_pairs(folder: Path) -> list[tuple[str, str]]:
    return _pairs(folder, {x.stem.lower(): x.name for x in sorted(folder.iterdir()) if x.suffix.lower() == ".npy"})


def in_folder(folder: Path) -> list[Part]:
    """The training part and perhaps a validation part, of IDX or .npy files. Empty if there are none."""
    if training := _idx_part(folder, "train"):
        return [training, *filter(None, [_idx_part(folder, "t10k|test")])]
    pairs = _npy_pairs(folder)
    return [(f"{folder} ({x} and {y})", npz.read_npy(folder / x), npz.read_npy(folder / y)) for x, y in pairs]


def _idx_part(folder: Path, part: str) -> Part | None:
    images, labels = find_idx(folder, part, "images"), find_idx(folder, part, "labels")
    if images is None or labels is None:
        if images or labels:
            raise FileError(f"{images or labels} has no file of {'labels' if images else 'images'} beside it.")
        return None
    return f"{images} with {labels.name}", read_idx(images), read_idx(labels)


def in_npz(path: Path) -> list[Part]:
    names = npz.array_names(path)
    if not (pairs := _pairs(path, names)):
        raise FileError(f"{path} needs arrays named x and y, but has {', '.join(names.values()) or 'none'}.")
    return [(f"{path} ({x} and {y})", npz.read_member(path, x), npz.read_member(path, y)) for x, y in pairs]


def _pairs(path: Path, names: dict[str, str]) -> list[tuple[str, str]]:
    pairs = []
    for suffixes in (("", "_train"), ("_val", "_valid", "_validation", "_test")):
        suffix = next((suffix for suffix in suffixes if {f"x{suffix}", f"y{suffix}"} & names.keys()), None)
        if suffix is None:
            break
        x, y = names.get(f"x{suffix}"), names.get(f"y{suffix}")
        if not (x and y):
            raise FileError(f"{path} has {x or y}, but no {'y' if x else 'x'}{suffix}.")
        pairs.append((x, y))
    return pairs


def datasets(parts: list[Part], regression: bool) -> list[Dataset]:
    samples = [checked_samples(source, x) for source, x, _ in parts]
    labels = [_checked_labels(source, x, y, regression) for source, x, y in parts]
    for kind, shapes in (("samples", [x.shape[1:] for x in samples]), ("labels", [y.shape[1:] for y in labels])):
        if shapes[-1] != shapes[0]:
            raise FileError(f"{parts[-1][0]} has {kind} of shape {shapes[-1]}, but those for training are {shapes[0]}.")
    classes = None if regression else list(map(str, range(max(int(y.max()) for y in labels) + 1)))
    return [Dataset(x, y, classes, READING) for x, y in zip(samples, labels, strict=True)]


def checked_samples(source: str, x: Rows) -> Rows:
    if x.dtype.kind not in "biuf":
        raise FileError(f"{source}: samples must be numbers, but are {x.dtype}.")
    if not x.shape or 0 in x.shape:
        raise FileError(f"{source}: there are no samples in an array of shape {x.shape}.")
    for rows in in_pieces(np.arange(x.shape[0]), x.shape[1:]) if x.dtype.kind == "f" else ():
        if not (finite := np.isfinite(x[rows]).reshape(len(rows), -1).all(1)).all():
            raise FileError(f"{source}: sample {rows[finite.argmin()]} holds NaN or infinity.")
    return x[np.arange(x.shape[0])][:, None] if len(x.shape) == 1 else x


def _checked_labels(source: str, x: Rows, stored: Rows, regression: bool) -> Array:
    def refuse(problem: str) -> FileError:
        return FileError(f"{source}: {problem}")

    if stored.dtype.kind not in "biuf":
        raise refuse(f"labels must be numbers, but are {stored.dtype}.")
    if stored.shape[:1] != x.shape[:1]:
        raise refuse(f"there are {stored.shape[0] if stored.shape else 'no'} labels for samples of shape {x.shape}.")
    y = stored[np.arange(x.shape[0])]
    if regression:
        with np.errstate(over="ignore"):
            y = y.reshape(len(y), -1).astype(float32)
        if not y.size or not (finite := np.isfinite(y).all(1)).all():
            raise refuse(f"the label of sample {finite.argmin() if y.size else 0} is not a finite number.")
        return y
    y, other_task = y[:, 0] if y.shape[1:] == (1,) else y, "\nTo predict numbers, set the task to regression."
    if y.ndim != 1:
        raise refuse(f"the labels must be one class number for each sample, but have shape {y.shape}.{other_task}")
    if not (valid := (y >= 0) & (y < _MOST_CLASSES) & (y == np.floor(y))).all():
        label = f"sample {valid.argmin()} has the label {y[valid.argmin()]}"
        raise refuse(f"{label}, but classes are numbered 0, 1, 2, ...{other_task}")
    return y.astype(int64)
