"""Reads the data of `gradkiln train`, and brings it into the form that the model takes."""

from argparse import Namespace
from collections.abc import Callable
from functools import partial

import numpy as np

from gradkiln._errors import ArgumentError, DTypeError, FileError
from gradkiln.cli import runs
from gradkiln.cli.models import BUILT_IN
from gradkiln.cli.pretrained import Pretrained
from gradkiln.cli.runs import Run
from gradkiln.data import sources
from gradkiln.data.dataset import Dataset
from gradkiln.data.scaling import Standardization
from gradkiln.data.sources import is_image_folder


def prepared_data(
    options: Namespace, source: Pretrained | None, say: Callable[..., None]
) -> tuple[Dataset, Dataset, Run]:
    training, validation = _read(options, source)
    say(*training.remarks)
    kind, stored_shape, names = runs.kind_of(options.model), training.shape, training.classes
    if names is not None and len(names) < 2:
        raise FileError(f"{options.data} has no label but {names[0]}, so there is nothing to learn.")
    # Decoded images have their channels first already.
    turns = training._reading["kind"] != "images" and (
        kind in BUILT_IN or (source and not source.accepts(stored_shape))
    )
    shown = training._mapped(runs.as_images) if turns else training

    dtype = training[0][0].dtype
    indices = source is not None and source.takes_integers
    if indices and dtype.kind == "f":
        raise DTypeError(f"{options.model} takes integers, but the samples of {options.data} are {dtype}.")
    scaling = shown._standardization() if options.normalize == "standard" and not indices else None
    # A user's model may want integers as they are, as indices.
    keeps_type = indices or (kind == runs.FUNCTION and dtype.kind == "i" and dtype.itemsize >= 4 and not scaling)
    labels = training._labels
    targets = None if names else Standardization.fit(labels.__getitem__, training._rows, labels.shape[1:])
    if source and targets:
        source.for_regression()
    run = Run(
        model=kind,
        stored_shape=stored_shape,
        input_shape=shown.shape,
        classes=len(names) if names else labels.shape[1],
        scaling=scaling,
        index_type=dtype.name if keeps_type else None,
        class_names=names,
        targets=targets,
        reading=training._reading,
        gives="probabilities" if source and source.gives_probabilities else "logits",
    )
    return training._mapped(run.prepared, targets), validation._mapped(run.prepared, targets), run


def _read(options: Namespace, source: Pretrained | None) -> tuple[Dataset, Dataset]:
    size, channels = (
        options.image_size and tuple(np.resize(options.image_size, max(len(options.image_size), 2)).tolist()),
        None,
    )
    if size is not None and len(size) != 2:
        raise ArgumentError("--image-size takes one number, or a height and a width.")
    if source and is_image_folder(options.data):
        channels, own_size = source.image_form()
        size = size or own_size
    load = partial(sources.load, options.data, val_fraction=options.val_fraction, task=options.task)
    return load(
        label=options.label,
        ignore=options.ignore or (),
        decimal=options.decimal,
        encoding=options.encoding,
        image_size=size,
        channels=channels,
        progress=not options.quiet,
    )
