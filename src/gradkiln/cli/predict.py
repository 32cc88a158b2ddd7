"""`gradkiln predict`."""

import csv
import io
import itertools
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from gradkiln._dtypes import Array, float64
from gradkiln._errors import FileError
from gradkiln._files import replace_file
from gradkiln._text import printable
from gradkiln.cli import options as parse, runs
from gradkiln.cli.runs import Run
from gradkiln.cli.trained import trained_model
from gradkiln.data import unlabelled
from gradkiln.data.tables.numbers import plain_numbers
from gradkiln.tensors.compiled import compile


def add_arguments(add: parse.AddArgument) -> None:
    add("folder", type=Path, metavar="DIR", help="the folder of a run")
    add("input", metavar="INPUT", help="an image or a folder of them, a CSV or TSV file, or an .npz, .npy or IDX file")
    add("--out", type=Path, metavar="FILE", help="default: standard output")
    add("--overwrite", action="store_true", help="replace FILE if it exists")
    add("--probabilities", action="store_true", help="add a column for each class")
    parse.add_run_arguments(add)
    parse.add_table_arguments(add)
    add("--batch-size", type=parse.count, default=64, metavar="N", help="default: 64")
    add("--device", default="cpu", metavar="NAME", help="default: cpu")


def predict(options: Namespace) -> None:
    if options.out:
        runs.require_writable(options.out, options.overwrite, options.folder, Path(options.input))
    run, model = trained_model(options.folder, options.model, options.best)
    if options.probabilities and run.class_names is None:
        raise FileError(f"{options.folder} is a run of regression, which has no probabilities.")
    remarks: list[str] = []
    key, samples = unlabelled.samples(
        options.input, run.reading, run.stored_shape, options.decimal, options.encoding, remarks
    )
    network = compile(lambda x: runs.first_output(model(x)), device=options.device)

    def rows() -> Iterator[Iterable[Sequence[object]]]:
        for keys, outputs in _outputs(lambda x: network(run.prepared(x)).numpy(), samples, options.batch_size):
            yield (
                [name, *cells] for name, cells in zip(keys, _cells(run, outputs, options.probabilities), strict=True)
            )

    batches = rows()
    first = next(batches)  # before the header, so that bad input writes nothing
    texts = map(_as_csv, itertools.chain([[[key, *_headings(run, options.probabilities)]], first], batches))
    if options.out:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        replace_file(options.out, (text.encode() for text in texts))
    else:
        sys.stdout.writelines(texts)
    for remark in remarks:
        print(printable(remark), file=sys.stderr)


def _outputs(
    network: Callable[[Array], Array], samples: Iterable[unlabelled.Run], size: int
) -> Iterator[unlabelled.Run]:
    """Every batch is filled up to the size of the first, so that one program serves all."""
    compiled = 0
    for keys, x in samples:
        compiled = compiled or min(size, len(x))
        for start in range(0, len(x), compiled):
            batch = x[start : start + compiled]
            yield keys[start : start + compiled], network(batch[np.arange(compiled) % len(batch)])[: len(batch)]


def _headings(run: Run, probabilities: bool) -> list[str]:
    if run.class_names is None:
        return ["prediction"] if run.classes == 1 else [f"prediction_{number}" for number in range(run.classes)]
    return ["prediction", "probability", *(f"probability_{name}" for name in run.class_names if probabilities)]


def _cells(run: Run, outputs: Array, probabilities: bool) -> Iterator[list[str]]:
    outputs = outputs.reshape(len(outputs), -1).astype(float64)
    if run.class_names is None:
        assert run.targets is not None
        yield from ([f"{x:.8g}" for x in row] for row in outputs * run.targets.std + run.targets.mean)
        return
    with np.errstate(invalid="ignore"):
        shares = outputs if run.gives == "probabilities" else np.exp(outputs - outputs.max(1, keepdims=True))
        shares /= shares.sum(1, keepdims=True)
    # A user's model may have more outputs than the data has classes.
    names = [*run.class_names, *map(str, range(run.classes, outputs.shape[1]))]
    for row in shares:
        name = "" if np.isnan(row).any() else names[row.argmax()]
        yield [name, *(f"{x:.6g}" for x in (row.max(), *row[: run.classes * probabilities]))]


def _as_csv(rows: Iterable[Sequence[object]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(value: object) -> str:
    """A spreadsheet would take a cell that starts like a formula for one."""
    cell = printable(str(value))
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) and plain_numbers([cell], ".") is None else cell
