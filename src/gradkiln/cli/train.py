"""`gradkiln train`."""

import itertools
import json
import math
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from gradkiln import nn, optim
from gradkiln._dtypes import Array, float32
from gradkiln._errors import ArgumentError, DTypeError, FileError, UsageError
from gradkiln.cli import runs
from gradkiln.cli.job import Job
from gradkiln.cli.models import BUILT_IN
from gradkiln.cli.pretrained import Pretrained
from gradkiln.cli.runs import METRICS, WEIGHTS
from gradkiln.cli.user_model import build_from_file
from gradkiln.data import sources
from gradkiln.data.batches import Standardization, batch_sizes, batches
from gradkiln.data.sources import Samples
from gradkiln.nn import functional as F
from gradkiln.tensors.functions import manual_seed
from gradkiln.tensors.tensor import Tensor
from gradkiln.training import checkpoint
from gradkiln.training.trainer import Trainer


def train(options: Namespace) -> None:
    with Job() as job:
        _train(options, job)


def _train(options: Namespace, job: Job) -> None:
    devices, out = job.devices(options.device, options.threads), job.on_first_rank(partial(_output_folder, options))
    options.quiet |= job.rank > 0
    training, validation = sources.load(options.data, options.val_fraction)
    kind, stored_shape = runs.kind_of(options.model), training.x.shape[1:]
    source, weights = _pretrained(kind, options)
    if options.model in BUILT_IN or (source and not source.accepts(stored_shape)):
        training, validation = _as_images(training), _as_images(validation)
    shape, classes = training.x.shape[1:], int(max(training.y.max(), validation.y.max())) + 1
    if classes < 2:
        raise FileError(f"{options.data} has no label but 0, so there is nothing to learn.")

    manual_seed(options.seed)
    build = BUILT_IN.get(options.model)
    model = (source.classifier if source else build or partial(build_from_file, options.model))(shape, classes)
    if weights:
        model.load_state_dict(checkpoint.model_part(checkpoint.read_arrays(weights)[0]))
    # Batch norm cannot train on one sample, so no shard may be left with that few.
    shards = job.size * len(devices) if any(True for _ in model.buffers()) else 1
    optimizer, sizes = _optimizer(model, options), batch_sizes(len(training), options.batch_size, least=2 * shards)
    cosine = options.schedule == "cosine"
    scheduler = optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs * len(sizes)) if cosine else None
    trainer = Trainer(model, _loss, optimizer, scheduler=scheduler, device=devices, comm=job.comm)

    indices = source is not None and source.takes_integers
    if indices and training.x.dtype.kind == "f":
        raise DTypeError(f"{options.model} takes integers, but the samples of {options.data} are {training.x.dtype}.")
    scaling = Standardization.fit(training.x) if options.normalize == "standard" and not indices else None
    # A user's model may want integers as they are, as indices.
    keep = indices or (kind == runs.FUNCTION and training.x.dtype.kind == "i" and training.x.dtype.itemsize >= 4)
    prepare: Callable[[Array], Array] = scaling or (lambda x: x if keep else x.astype(float32))
    index_type = training.x.dtype.name if keep and not scaling else None
    notes = runs.Run(kind, stored_shape, shape, classes, scaling, index_type).notes()

    def say(text: str) -> None:
        if not options.quiet:
            print(text, flush=True)

    for remark in source.remarks if source else ():
        say(remark)
    model.train()
    job.require_same(f"{len(training):,} training and {len(validation):,} validation samples in batches of {sizes[0]}")
    first = training.take(job.own(np.arange(sizes[0])))
    plan = trainer.plan(prepare(first.x), first.y) if job.rank == 0 else None
    say(f"{len(training):,} training and {len(validation):,} validation samples of shape {shape}, {classes} classes")
    parameters = sum(parameter.numel() for parameter in model.parameters())
    if plan:
        say(f"{parameters:,} parameters, {plan.memory.total / 1e6:,.0f} MB planned, {job.describe(devices)}")

    def write(line: dict[str, float]) -> None:
        checkpoint.write_arrays(out / WEIGHTS, checkpoint.exact_state(model), notes)
        if source:
            source.save(model, shape, out)
        with (out / METRICS).open("w" if line["epoch"] == 1 else "a") as file:
            print(json.dumps(line), file=file)

    job.on_first_rank(partial(out.mkdir, parents=True, exist_ok=True))
    for epoch in range(1, options.epochs + 1):
        start = time.perf_counter()
        loss = _train_epoch(trainer, training, sizes, prepare, epoch, options, job)
        speed = len(training) / (time.perf_counter() - start)
        if not all(parameter.isfinite().all() for parameter in model.parameters()):
            raise _diverged("the weights stopped being finite", epoch)
        accuracy = _accuracy(trainer, validation, prepare, options.batch_size, job)
        line = {"epoch": epoch, "loss": loss, "val_accuracy": accuracy, "samples_per_second": round(speed, 1)}
        job.on_first_rank(partial(write, line))
        say(f"epoch {epoch}/{options.epochs}: loss {loss:.4f}, val accuracy {accuracy:.2%}, {speed:,.0f} samples/s")
    say(f"wrote {out / WEIGHTS} and {out / METRICS}")


def _pretrained(kind: str, options: Namespace) -> tuple[Pretrained | None, Path | None]:
    """The model's file, if it has one, and the safetensors file that is still to be loaded into it."""
    path, weights = Path(options.model), options.weights
    # Imported here, so that other models neither wait for them to load nor need the onnx package.
    if kind == runs.MXNET:
        from gradkiln.cli.mxnet_model import Checkpoint

        is_own = weights is not None and weights.suffix == ".params"
        return Checkpoint(path, options.cut, weights if is_own else None), None if is_own else weights
    if kind == runs.ONNX:
        from gradkiln.cli.onnx_model import OnnxModel

        return OnnxModel(path, options.cut), weights
    if options.cut is not None:
        raise ArgumentError("--cut works only with an ONNX file or an MXNet symbol.")
    return None, weights


def _output_folder(options: Namespace) -> Path:
    if options.out is None:
        name = Path(options.model.partition(".py:")[0]).name.removesuffix(".json").removesuffix("-symbol")
        name = name.removesuffix(".onnx")
        return next(path for number in itertools.count(1) if not (path := Path("runs", f"{name}-{number}")).exists())
    if options.out.exists() and not options.out.is_dir():
        raise FileError(f"--out must be a folder, but {options.out} is a file.")
    if not options.overwrite and any((options.out / name).exists() for name in runs.FILES):
        raise FileError(f"{options.out} already holds a run. Choose another folder, or pass --overwrite.")
    return options.out


def _as_images(samples: Samples) -> Samples:
    return Samples(runs.as_images(samples.x), samples.y)


def _optimizer(model: nn.Module, options: Namespace) -> optim.Optimizer:
    given = {
        name: value for name in ("lr", "momentum", "weight_decay") if (value := getattr(options, name)) is not None
    }
    if options.optimizer == "sgd":
        return optim.SGD(model.parameters(), **{"lr": 0.01, "momentum": 0.9, **given})
    if "momentum" in given:
        raise ArgumentError("--momentum works only with --optimizer sgd.")
    return (optim.AdamW if options.optimizer == "adamw" else optim.Adam)(model.parameters(), **given)


def _diverged(what: str, epoch: int) -> UsageError:
    kept = f" The weights of epoch {epoch - 1} are kept." * (epoch > 1)
    return UsageError(f"{what} in epoch {epoch}. Try a smaller --lr.{kept}")


def _loss(model: nn.Module, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    logits = model(x)
    return F.cross_entropy(logits, y), (logits.argmax(1) == y).sum()


def _train_epoch(
    trainer: Trainer,
    samples: Samples,
    sizes: list[int],
    prepare: Callable[[Array], Array],
    epoch: int,
    options: Namespace,
    job: Job,
) -> float:
    """The mean loss of the samples, each as it was when the model met it."""
    trainer.model.train()
    total, seen = 0.0, 0
    with tqdm(
        total=len(samples),
        desc=f"epoch {epoch}/{options.epochs}",
        unit=" samples",
        leave=False,
        disable=options.quiet,
        mininterval=0.2 if sys.stderr.isatty() else 30,  # a log file needs few updates
    ) as bar:
        for rows in batches(sizes, np.random.default_rng([options.seed, epoch])):
            batch = samples.take(job.own(rows))
            loss = trainer.step(prepare(batch.x), batch.y)[0].item()
            if not math.isfinite(loss):
                raise _diverged(f"the loss became {loss}", epoch)
            total, seen = total + loss * len(rows), seen + len(rows)
            bar.set_postfix_str(f"loss {total / seen:.4f}", refresh=False)
            bar.update(len(rows))
    return total / seen


def _accuracy(
    trainer: Trainer, samples: Samples, prepare: Callable[[Array], Array], batch_size: int, job: Job
) -> float:
    trainer.model.eval()
    own = (samples.take(job.own(rows)) for rows in batches(batch_sizes(len(samples), batch_size)))
    return sum(trainer.evaluate(prepare(batch.x), batch.y)[1].item() for batch in own) / len(samples)
