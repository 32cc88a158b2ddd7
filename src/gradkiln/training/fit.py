"""The loop of `Trainer.fit`."""

import json
import math
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from gradkiln._dtypes import Array
from gradkiln._errors import ArgumentError, DivergenceError, DTypeError, FileError, UsageError
from gradkiln._text import listed
from gradkiln.data.loader import Loader
from gradkiln.distributed.ranks import collective
from gradkiln.distributed.sharding import SplitAxes
from gradkiln.nn.modes import preserving_modes
from gradkiln.tensors.generator import generator
from gradkiln.tensors.host import is_array, is_from_torch
from gradkiln.training import checkpoint, progress, rng_state, weights
from gradkiln.training.interrupts import DeferredInterrupt
from gradkiln.training.metrics import MetricSums, count_samples
from gradkiln.training.resume import ResumableRun, batches_of
from gradkiln.training.run_folder import BEST, CHECKPOINT, RunFolder
from gradkiln.training.unused_strings import drop_unused_strings

_VERSION = 2
# Checkpoints inside an epoch take at most this share of the time.
_MAX_WRITING_SHARE = 0.05
# After each batch, each rank sends `samples * _FLAGS`, plus _STOP to make all ranks stop or _DUE to checkpoint.
_STOP, _DUE, _FLAGS = 1, 2, 4


class Trainable(Protocol):
    """What `Fit` needs of a trainer."""

    _state: checkpoint.TrainerState

    def step(self, /, *batch: Any, **keywords: Any) -> Any: ...

    def evaluate(self, /, *batch: Any, **keywords: Any) -> Any: ...


@dataclass
class _Position:
    """The progress of a run. `tally` sums the current epoch's metrics. The field names are keys in checkpoints."""

    history: list[dict[str, Any]] = field(default_factory=list)
    tally: MetricSums = field(default_factory=MetricSums)
    data_seed: int | None = None
    stopped_early: bool = False


class _Stopped(Exception):
    """A rank has received Ctrl-C or SIGTERM."""


def _usual_advice() -> str:
    return "Try a smaller learning rate. GRADKILN_DEBUG=nan names the layer in which it begins."


@dataclass(kw_only=True)
class Fit:
    trainer: Trainable
    batches: Iterable[Any]
    epochs: int
    validation: Iterable[Any] | None
    folder: RunFolder | None
    maximize: str | None
    load_best: bool = False
    on_epoch: Callable[[dict[str, Any]], Any] | None = None
    checkpoint_every: float
    shows_progress: bool
    # This returns advice for the user when the run has diverged.
    advice: Callable[[], str] = _usual_advice

    def __post_init__(self) -> None:
        if not isinstance(self.epochs, int) or self.epochs < 1:
            raise ArgumentError(f"epochs must be a whole number from 1 up, but is {self.epochs!r}.")
        if not (isinstance(self.checkpoint_every, int | float) and self.checkpoint_every >= 0):
            raise ArgumentError(f"checkpoint_every must be a number of seconds, but is {self.checkpoint_every!r}.")
        if self.on_epoch is not None and not callable(self.on_epoch):
            raise DTypeError(f"on_epoch must be a function of an epoch's metrics, but is {self.on_epoch!r}.")
        _require_batches("batches", self.batches, self.epochs)
        if self.validation is not None:
            _require_batches("validation", self.validation, self.epochs)
        self._state, self._position, self._interrupt = self.trainer._state, _Position(), DeferredInterrupt()
        self._ranks = self._state.ranks
        self.shows_progress &= not (self._ranks and self._ranks.rank)
        self._best: dict[str, Array] = {}
        # Without a folder, the best weights of a PyTorch model wait in this file, since they may fill the memory.
        self._best_file: Path | None = None
        # Whether each array that has been checked was finite at first. A model may hold infinities, as in a mask.
        self._was_finite: dict[str, bool] = {}
        self._run: ResumableRun | None = None

    def run(self) -> list[dict[str, Any]]:
        with ExitStack() as cleanup:
            if self.load_best and self._state.is_torch and not self.folder:
                self._best_file = Path(cleanup.enter_context(tempfile.TemporaryDirectory()), BEST)
            self._train_and_validate()
            if self.load_best:
                self._load_best()
        return self._position.history

    def _load_best(self) -> None:
        if self._best_file:
            self._best = checkpoint.read_arrays(self._best_file)[0]
        weights.prepare_load(self._state.model, self.folder.best_weights() if self.folder else self._best)()

    def _train_and_validate(self) -> None:
        with _in_mode(self._state.model, training=True):
            self._begin()
            self._state.ended_run = None
            try:
                self._run_epochs()
            finally:
                if self._run:
                    self._run.tracker.note_changes()
                    self._state.changed_by_last_fit = self._run.tracker.changed
        if self.folder and not self._position.tally.batches:
            self._state.ended_run = self.folder.path.resolve()

    def _begin(self) -> None:
        for kind, batches in (("call", self.batches), ("evaluate", self.validation)):
            if _ends_unevenly(batches, self._state.split):
                self._state.shapes.varying_batches.add(kind)
        if self.folder:
            # A caller that sets `folder.settings`, as the command line does, identifies the data there.
            data = {} if self.folder.settings else {"batches": self.batches, "validation": self.validation}
            self._run = ResumableRun(self._state, self.trainer, self.batches, data, self.on_epoch)
        if self.folder and self.folder.stored:
            self._resume(self.folder)
        else:
            self._position.data_seed = self.batches._own_seed() if isinstance(self.batches, Loader) else None
            if self.folder and self.folder.resumes:
                self._print(f"{self.folder.path} has no checkpoint to go on from, so a new run starts")

    def _run_epochs(self) -> None:
        position = self._position
        # A checkpoint follows the first step, so that the run's settings are known whenever it is interrupted, and so
        # that the folder never holds other files without a checkpoint.
        self._due_at = time.monotonic() + (self.checkpoint_every if self.folder and self.folder.has_checkpoint else 0)
        with self._interrupt:
            try:
                while len(position.history) < self.epochs and not position.stopped_early:
                    self._epoch()
            except _Stopped:
                self._write_checkpoint()
                self._print(f"stopped. {self.folder.resume_option} goes on from here." if self.folder else "stopped.")
                if self._interrupt.signal is None:  # Another rank received the signal.
                    raise KeyboardInterrupt from None
            except UsageError:
                # A rank that received the signal before its run began has exited at once, which is not an error.
                if not self._ranks or self._interrupt.signal is None:
                    raise

    def _print(self, text: str) -> None:
        if self.shows_progress:
            print(text, flush=True)

    # An epoch

    def _epoch(self) -> None:
        position, start = self._position, time.monotonic() - self._position.tally.seconds
        self._note_infinities()
        self._train(len(position.history) + 1)
        arrays = weights.exact_state(self._state.model)
        self._require_finite(arrays)
        speed = round(position.tally.samples / max(position.tally.seconds, 1e-9), 1)
        metrics = {
            "epoch": len(position.history) + 1,
            **position.tally.means(),
            **self._validate(),
            "samples_per_second": speed,
        }
        is_best = all(self._score(metrics) < self._score(earlier) for earlier in [*position.history, None])
        position.history, position.tally = [*position.history, metrics], MetricSums()
        is_best |= len(position.history) == 1
        if self._state.is_torch:  # Validation may have replaced a tensor that `arrays` views.
            arrays = weights.exact_state(self._state.model)
        if self.folder:
            self.folder.write_epoch(arrays, position.history, is_best)
        elif is_best and self._best_file:
            checkpoint.write_arrays(self._best_file, arrays, {})
        elif is_best and self.load_best:
            self._best = arrays
        left = (time.monotonic() - start) * (self.epochs - len(position.history))
        self._print(progress.summary(metrics, self.epochs, left, is_best and self.validation is not None))
        answer = None if self.on_epoch is None else self.on_epoch(dict(metrics))
        position.stopped_early = answer is True or answer is np.True_
        self._write_checkpoint()

    def _train(self, epoch: int) -> None:
        tally, last = self._position.tally, time.perf_counter()
        bar = progress.Bar(f"epoch {epoch}/{self.epochs}", self.batches, tally, self.shows_progress)
        with closing(bar):
            for batch in self._run.batches(epoch, tally.batches) if self._run else batches_of(self.batches, epoch):
                result, samples, flags = self._call(self.trainer.step, batch)
                if self._run:
                    self._run.after_step()
                if not math.isfinite(loss := tally.add(result, samples)):
                    raise self._diverged(f"the loss became {loss} in batch {tally.batches}")
                tally.seconds += time.perf_counter() - last
                bar.update()
                if flags & _STOP:
                    raise _Stopped
                if flags & _DUE:
                    self._write_checkpoint()
                last = time.perf_counter()
        if not tally.batches:
            raise ArgumentError(f"there are no batches in epoch {epoch}.")

    def _validate(self) -> dict[str, float | None]:
        if self.validation is None:
            return {}
        tally, draws = MetricSums(), generator.calls
        bar = progress.Bar("validating", self.validation, tally, self.shows_progress)
        torch_state = rng_state.torch_state() if self._state.is_torch else None
        with closing(bar), _in_mode(self._state.model, training=False):
            try:
                for batch in batches_of(self.validation, 1):
                    result, samples, flags = self._call(self.trainer.evaluate, batch)
                    tally.add(result, samples)
                    bar.update()
                    if flags & _STOP:
                        raise _Stopped
            finally:
                # Validation's steps must not change training's random numbers.
                if torch_state is not None and generator.calls != draws:
                    rng_state.set_torch_state(torch_state)
                generator.calls = draws
        return tally.means("val_")

    def _call(self, method: Callable[..., Any], batch: Any) -> tuple[Any, int, int]:
        """Call `method` on a batch. Return its result, the number of samples on all ranks, and all ranks' flags."""
        filtered = partial(drop_unused_strings, self._state.loss_fn)
        arguments = _arguments_of(batch)
        if isinstance(batch, Mapping):
            result = method(**{key: filtered(key, value) for key, value in arguments})
        else:
            result = method(*(filtered(key, value) for key, value in arguments))
        samples = count_samples(arguments, self._state.split)
        flags = _STOP * (self._interrupt.signal is not None) + _DUE * (time.monotonic() >= self._due_at)
        if not self._ranks:
            return result, samples, flags
        with collective(self._ranks, "fit") as vote:
            vote.own = samples * _FLAGS + flags
        return result, sum(x // _FLAGS for x in vote.of_all), int(np.bitwise_or.reduce(vote.of_all)) % _FLAGS

    def _score(self, metrics: Mapping[str, Any] | None) -> tuple[float, float]:
        """Return an epoch's sort key, which is lowest for the best epoch. The loss breaks ties."""
        if metrics is None:
            return math.inf, math.inf
        if self.maximize is not None and self.maximize not in metrics:
            raise ArgumentError(f"there is no metric {self.maximize!r} to maximize. There are {listed(metrics)}.")
        first, loss = metrics[self.maximize] if self.maximize else 0, metrics.get("val_loss", metrics["loss"])
        return math.inf if first is None else -first, math.inf if loss is None else loss

    def _best_by(self) -> str:
        return self.maximize or ("loss" if self.validation is None else "val_loss")

    # Checkpoints

    def _diverged(self, what: str) -> DivergenceError:
        folder = self.folder
        kept = f" {folder.path / CHECKPOINT} is the last good state." if folder and folder.has_checkpoint else ""
        return DivergenceError(f"{what} of epoch {len(self._position.history) + 1}.{kept}\n{self.advice()}")

    def _frozen_names(self) -> set[str]:
        """Return the names of a PyTorch model's frozen parameters, which are often too large to read each time."""
        named = self._state.model.named_parameters(remove_duplicate=False) if self._state.is_torch else ()
        return {name for name, parameter in named if not parameter.requires_grad}

    def _note_infinities(self) -> None:
        if self._state.is_torch or not self._was_finite:
            arrays = weights.exact_state(self._state.model)
            for name in arrays.keys() - self._frozen_names() - self._was_finite.keys():
                self._was_finite[name] = _is_finite(arrays[name])

    def _require_finite(self, arrays: Mapping[str, Array]) -> None:
        frozen, is_torch = self._frozen_names(), self._state.is_torch
        for name in sorted(arrays, key=lambda name: (name.startswith("."), name)):
            was_finite = self._was_finite.get(name, name.startswith(".") or not is_torch)
            if was_finite and name not in frozen and not _is_finite(arrays[name]):
                raise self._diverged(f"{name} stopped being finite by batch {self._position.tally.batches}")

    def _settings(self, folder: RunFolder) -> dict[str, Any]:
        batches = self.batches
        own = {"samples": batches._count, "batch size": batches._size} if isinstance(batches, Loader) else {}
        return json.loads(json.dumps(folder.settings or own))

    def _write_checkpoint(self) -> None:
        start = time.monotonic()
        if self.folder and self._run:
            variables = partial(self._run.snapshot, within_epoch=bool(self._position.tally.batches))
            arrays, notes = checkpoint.snapshot(self._state, {}, checkpoint.gather_processes(self._state, variables))
            self._require_finite({name: x for name, x in arrays.items() if not name.startswith(checkpoint.VALUES)})
            own = {"version": _VERSION, "settings": self._settings(self.folder), "epochs": self.epochs}
            own |= {"best_by": self._best_by(), "preferences": self.folder.preferences}
            self.folder.write_checkpoint(arrays, {**notes, "fit": {**own, **asdict(self._position)}})
        pause = self.checkpoint_every and max(self.checkpoint_every, (time.monotonic() - start) / _MAX_WRITING_SHARE)
        self._due_at = time.monotonic() + pause

    def _resume(self, folder: RunFolder) -> None:
        assert folder.stored is not None and self._run is not None
        path = folder.path / CHECKPOINT
        stored = fit_metadata(folder)
        try:
            position = _Position(
                list(stored["history"]), MetricSums(**stored["tally"]), stored["data_seed"], stored["stopped_early"]
            )
        except (KeyError, TypeError) as error:
            raise FileError(f"{path} is damaged: its description is incomplete ({error!r}).") from None
        for name, value in self._settings(folder).items():
            if (was := stored["settings"].get(name, value)) != value:
                was = "left out" if was is None else was
                raise FileError(f"{path} belongs to another run: its {name} is {was}, and this one's is {value}.")
        # Weights that were best by one metric cannot be compared with later weights by another metric.
        if position.history and (was := stored.get("best_by", self._best_by())) != self._best_by():
            raise FileError(f"{path} belongs to another run: it keeps the best {was}, and this one {self._best_by()}.")
        # An epoch's weights are written before its checkpoint, and may have replaced the best earlier ones.
        is_ahead = len(position.history) == self.epochs and folder.epoch_of_weights() > self.epochs
        if is_ahead or len(position.history) + bool(position.tally.batches) > self.epochs:
            raise ArgumentError(f"{path} is already past the end of epoch {self.epochs}.")
        restore = checkpoint.prepare_restore(self._state, path, folder.stored, {}, strict=True)
        if isinstance(self.batches, Loader) and position.data_seed is not None:
            # A Loader that was given no seed uses the global one.
            if (seed := self.batches._seed) not in (None, generator.seed, position.data_seed):
                raise FileError(
                    f"{path} belongs to another run: its Loader's seed is {position.data_seed}, not {seed}."
                )
            self.batches._seed = position.data_seed
        self._run.resume(
            path, folder.stored, restore, within_epoch=bool(position.tally.batches), epochs=len(position.history)
        )
        self._position, folder.stored = position, None
        if len(position.history) == self.epochs or position.stopped_early:
            self._print(f"the run in {folder.path} has already ended, after epoch {len(position.history)}")
        else:
            self._print(f"resuming epoch {len(position.history) + 1} after batch {position.tally.batches}")


def fit_metadata(folder: RunFolder) -> dict[str, Any]:
    """Return the checkpoint's description of its run, which includes `settings` and `epochs`."""
    assert folder.stored is not None
    stored, path = folder.stored[1].get("fit"), folder.path / CHECKPOINT
    if not (isinstance(stored, dict) and isinstance(stored.get("version"), int)):
        raise FileError(f"{path} does not say where in the data it was written, so no run can be resumed from it.")
    if stored["version"] > _VERSION:
        raise FileError(f"{path} describes its run in version {stored['version']}, which needs a newer gradkiln.")
    if not (isinstance(stored.get("settings"), dict) and isinstance(stored.get("epochs"), int)):
        raise FileError(f"{path} is damaged: its description is incomplete.")
    return stored


def _require_batches(name: str, batches: Any, epochs: int) -> None:
    is_pair_of_arrays = isinstance(batches, tuple) and bool(batches) and all(map(is_array, batches))
    is_dataset = not isinstance(batches, Iterable) and hasattr(batches, "__getitem__")
    if is_pair_of_arrays or is_dataset or is_array(batches):
        raise DTypeError(f"{name} must give batches, but this gives samples. Pass gk.data.Loader({name}, batch_size).")
    if not isinstance(batches, Iterable) or isinstance(batches, str | Mapping):
        raise DTypeError(
            f"{name} must be an iterable of batches, such as a list or a Loader, but is a {type(batches).__name__}."
        )
    if isinstance(batches, Iterator) and epochs > 1:
        raise DTypeError(
            f"{name} is an iterator, which is used up after one epoch. Pass a list, a Loader or another re-iterable."
        )


def _ends_unevenly(batches: Any, split: SplitAxes) -> bool:
    """Return whether an epoch's last batch is known to differ in size from its first, without loading any."""
    if isinstance(batches, Loader):
        return len(set(batches._sizes())) > 1
    if isinstance(batches, list | tuple) and batches:
        first, last = (count_samples(_arguments_of(batch), split) for batch in (batches[0], batches[-1]))
        return first != last
    sampler: Any = getattr(batches, "batch_sampler", None) if is_from_torch(batches, "utils.data.DataLoader") else None
    if not is_from_torch(sampler, "utils.data.BatchSampler") or not isinstance(sampler.sampler, Sized):
        return False
    return not sampler.drop_last and len(sampler.sampler) % sampler.batch_size not in (0, len(sampler.sampler))


def _arguments_of(batch: Any) -> list[tuple[Any, Any]]:
    """Return each argument of a step with its keyword or position."""
    if isinstance(batch, Mapping):
        return list(batch.items())
    return list(enumerate(batch if isinstance(batch, tuple | list) else [batch]))


def _is_finite(array: Array) -> bool:
    return bool(np.isfinite(array).all())


@contextmanager
def _in_mode(model: Any, *, training: bool) -> Iterator[None]:
    """Switch the model's mode inside the block. A model that is already training keeps the modes of its layers."""
    was_training = model.training
    with preserving_modes(model.modules()):
        if not training:
            model.eval()
        elif not was_training:
            model.train()
        try:
            yield
        finally:
            # A PyTorch layer's `train` may do more than set a flag, such as merging an adapter into its weight.
            if was_training != training and weights.is_torch_module(model):
                model.train(was_training)
