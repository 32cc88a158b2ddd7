"""`Trainer`: forward, backward and update, compiled as one program or as separate calls."""

import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from gradkiln._errors import ArgumentError, DTypeError, UsageError
from gradkiln.distributed.device_group import DeviceLike
from gradkiln.distributed.ranks import collective, on_first_rank, ranks_of
from gradkiln.distributed.sharding import SplitAxes, SplitLike
from gradkiln.distributed.strategy import choose_strategy
from gradkiln.jit.function import CompiledFunction
from gradkiln.jit.training_step import PendingBackward, TrainingStep
from gradkiln.nn.module import Module
from gradkiln.optim.lr_scheduler import ReduceLROnPlateau
from gradkiln.optim.optimizer import Optimizer
from gradkiln.runtime.report import Plan, Profile
from gradkiln.runtime.selection.policy import PolicyLike
from gradkiln.tensors.context import refuse_inside_trace
from gradkiln.tensors.host import is_from_torch
from gradkiln.tensors.tensor import Tensor
from gradkiln.training import checkpoint
from gradkiln.training.broadcast import broadcast_state
from gradkiln.training.objective import ModuleObjective
from gradkiln.training.tracker import TORCH_GENERATOR, VariableTracker


class Trainer:
    """Trains the optimizer's parameters on `loss_fn(model, *batch)`.

    `loss_fn` returns the loss, or a tuple or dict that starts with it. Arguments and keywords of the methods go to
    `loss_fn`. The scheduler steps after every update. A program is compiled when a signature is first seen, and all
    programs share one arena. `algorithms` is a `gk.dnn.Policy`, or an algorithm to pin. The default `device` is the
    model's. An axis becomes a run-time size once it is seen to vary; `dynamic` is as for `gk.compile`.

    The model may be PyTorch's. Then `loss_fn` is PyTorch code, results are PyTorch's tensors, and the optimizer and
    scheduler are PyTorch's or gradkiln's. The model and the optimizer keep the trained values in their own tensors.

    With a list of devices, each array of a batch is split along the axis `split`. A dict gives the axis for each
    argument by name or position, or None to leave it whole. With `comm`, an mpi4py communicator, each rank passes its
    own rows of the batch and starts from the first rank's state.
    """

    def __init__(
        self,
        model: Any,
        loss_fn: Callable[..., Any],
        optimizer: Any,
        *,
        scheduler: Any = None,
        device: DeviceLike | None = None,
        split: SplitLike = 0,
        algorithms: PolicyLike | None = None,
        comm: Any = None,
        dynamic: bool | None = None,
    ) -> None:
        self._model, self._optimizer, self._scheduler = model, optimizer, scheduler
        if is_torch := is_from_torch(model, "nn.Module"):
            from gradkiln.training import torch_step

            model, optimizer = torch_step.adapt(model, optimizer)
        elif isinstance(model, Module) and is_from_torch(optimizer, "optim.Optimizer"):
            raise DTypeError(
                "the optimizer must be a gradkiln Optimizer, like the model, but is PyTorch's.\n"
                "Make it with gradkiln.optim, such as gk.optim.AdamW(model.parameters()), or pass the PyTorch model."
            )
        for name, value, kind in (("model", model, Module), ("optimizer", optimizer, Optimizer)):
            if not isinstance(value, kind):
                found = f"{type(value).__module__}.{type(value).__name__}"
                raise DTypeError(f"{name} must be a gradkiln {kind.__name__}, but is a {found}.")
        if not callable(loss_fn):
            raise DTypeError(f"loss_fn must be a function of the model and a batch, but is a {type(loss_fn).__name__}.")
        if scheduler is not None and getattr(scheduler, "optimizer", None) is not self.optimizer:
            raise ArgumentError("the scheduler belongs to another optimizer.")
        if isinstance(scheduler, ReduceLROnPlateau) or is_from_torch(scheduler, "optim.lr_scheduler.ReduceLROnPlateau"):
            raise ArgumentError(
                "ReduceLROnPlateau needs a metric, so a trainer cannot step it.\n"
                "Leave it out of the trainer, and call scheduler.step(metric) after each validation."
            )
        self._pending: PendingBackward | None = None
        self._ranks, axes = ranks_of(comm), SplitAxes(split, loss_fn, skipped=1)
        # The programs do not refer to the trainer, so that dropping it frees its arena at once.
        strategy = choose_strategy(model, device, axes, algorithms, dynamic, self._ranks)
        self._arena, self._options = strategy.arena, strategy.options
        self._step: TrainingStep | torch_step.TorchStep
        self._evaluation: CompiledFunction
        if is_torch:
            self._step = torch_step.TorchStep(strategy, model, loss_fn, optimizer)
            self._evaluation = self._step.evaluation
        else:
            objective = ModuleObjective(model, loss_fn, optimizer)
            self._step = strategy.compile_step(objective)
            self._evaluation = strategy.compile(objective.loss, objective.name, objective.roots, strict_policy=False)
        self._state = checkpoint.TrainerState(
            self._model,
            model,
            loss_fn,
            self._optimizer,
            optimizer,
            scheduler,
            self._ranks,
            axes,
            self._step.refresh,
            strategy.options.history,
        )
        if self._ranks:
            broadcast_state(self._ranks, self._state)
        if scheduler is not None:
            checkpoint.stepped_by_trainers[id(scheduler)] = scheduler
        self._tracker = VariableTracker(checkpoint.roots_of(self._state), partial(checkpoint.own_objects, self._state))
        if is_torch:  # The steps take their random keys from this generator, so every checkpoint needs it.
            self._tracker.changed.add(TORCH_GENERATOR)

    @property
    def model(self) -> Any:
        """The model that is trained."""
        return self._model

    @property
    def optimizer(self) -> Any:
        """The optimizer that updates the parameters."""
        return self._optimizer

    @property
    def scheduler(self) -> Any:
        """The learning-rate scheduler, or None."""
        return self._scheduler

    @property
    def compilations(self) -> int:
        """How many programs the trainer has compiled, or loaded from the disk cache."""
        return self._options.counter.compilations

    def _has_gradients(self) -> bool:
        self._step.refresh()
        for group in self._state.rule.param_groups:
            for parameter in group["params"]:
                if parameter._grad is not None:
                    return True
        return False

    def step(self, /, *batch: Any, **keywords: Any) -> Any:
        """Run forward, backward and update in one native call, and return the result of `loss_fn`.

        Gradients that are waiting in `.grad` are added in, and `.grad` is left as None.
        """
        refuse_inside_trace("A trainer")
        with self._arena.call_lock:
            if self._has_gradients():
                result = self.forward(*batch, **keywords)
                self.backward()
                self.update()
                return result
            result = self._step.prepare("step", batch, keywords).run()
            if self._scheduler is not None:
                self._scheduler.step()
            return result

    def submit(self, /, *batch: Any, **keywords: Any) -> Future[Any]:
        """Queue a `step` on a copy of the batch, and return a future of its result at once.

        The schedule and the random state advance immediately, unless the step fails. Later calls, and reads of the
        model's state, wait for the step.
        """
        refuse_inside_trace("A trainer")
        with self._arena.call_lock:
            if self._has_gradients():
                raise UsageError("gradients are waiting in .grad. Call update() or zero_grad() before submit().")
            self._arena.owner = None
            advance = None if self._scheduler is None else self._scheduler.step
            return self._step.prepare("step", batch, keywords).submit(advance)

    def forward(self, /, *batch: Any, **keywords: Any) -> Any:
        """Run `loss_fn` and return its result, keeping what `backward` needs."""
        refuse_inside_trace("A trainer")
        with self._arena.call_lock:
            self._pending = None
            self._step.refresh()
            result, pending = self._step.forward(batch, keywords)
            self._pending = self._arena.owner = pending
            return result

    def backward(self) -> None:
        """Add the gradients of the latest `forward` to each trained parameter's `.grad`."""
        refuse_inside_trace("A trainer")
        with self._arena.call_lock:
            with collective(self._ranks, "backward"):
                pending, self._pending = self._pending, None
                if pending is None:
                    raise UsageError("each backward() needs a new forward() before it.")
                if self._arena.owner is not pending:
                    raise UsageError(
                        "another call of this trainer has used the memory of forward(). Run forward() again."
                    )
                pending.require_unchanged()
            for parameter in pending.parameters:
                if parameter._grad is None:
                    parameter._grad = Tensor._from_storage(parameter._storage.like("gradient"))
            pending.run()

    def update(self) -> None:
        """Apply the optimizer to the parameters that have a `.grad`, and set that to None."""
        refuse_inside_trace("A trainer")
        with self._arena.call_lock:
            self._step.refresh()
            ready = [parameter for parameter in self._state.rule._parameters() if parameter._grad is not None]
            if not ready:
                raise UsageError("no parameter has a gradient. Call forward() and backward() before update().")
            self._step.update(ready)
            for parameter in ready:
                parameter.grad = None
            if self._scheduler is not None:
                self._scheduler.step()

    def evaluate(self, /, *batch: Any, **keywords: Any) -> Any:
        """Run `loss_fn` without gradients or update. The model stays in its mode, so call `model.eval()` first."""
        refuse_inside_trace("A trainer")
        with self._arena.call_lock:
            return self._evaluation.prepare("evaluate", batch, keywords).run()

    def plan(self, /, *batch: Any, **keywords: Any) -> Plan:
        """Return the memory, FLOPs and kernels of `step` on such a batch. Nothing is allocated or run."""
        refuse_inside_trace("A trainer")
        tensors = [*self._state.module.parameters(), *self._state.module.buffers()]
        held = [tensor._storage for tensor in tensors if tensor._storage is not None]
        with self._arena.call_lock:
            self._step.refresh()
            return self._step.prepare("plan", batch, keywords).plan(held)

    def profile(self, /, *batch: Any, **keywords: Any) -> Profile:
        """Return the time of each kernel of `step` on this batch. No state changes."""
        refuse_inside_trace("A trainer")
        with self._arena.call_lock:
            self._step.refresh()
            return self._step.prepare("profile", batch, keywords).profile()

    def fit(
        self,
        batches: Iterable[Any],
        epochs: int = 1,
        *,
        validation: Iterable[Any] | None = None,
        out: str | os.PathLike[str] | None = None,
        resume: bool = False,
        overwrite: bool = False,
        maximize: str | None = None,
        load_best: bool = False,
        on_epoch: Callable[[dict[str, Any]], Any] | None = None,
        checkpoint_every: float = 60,
        progress: bool = True,
    ) -> list[dict[str, Any]]:
        """Take a `step` on each batch of any re-iterable, `epochs` times over, and return each epoch's metrics.

        A batch is a tuple of arguments or a dict of keywords. `validation` is evaluated after each epoch. The folder
        `out` gets the last and the best weights, metrics, learning curves, and a checkpoint after each epoch and
        every `checkpoint_every` seconds. A run there is continued with `resume`, or replaced with `overwrite`.

        The best epoch has the lowest loss, or the highest value of the metric `maximize`. With `load_best` the model
        ends with its weights. `on_epoch` is given each epoch's metrics, and ends the run by returning True.
        """
        from gradkiln.training.fit import Fit  # The progress bar and the loaders are slow to import.
        from gradkiln.training.run_folder import RunFolder

        refuse_inside_trace("A trainer")
        if out is None and (resume or overwrite):
            raise ArgumentError("resume and overwrite need out, the folder of the run.")
        folder = None if out is None else RunFolder(Path(out), resume=resume, overwrite=overwrite, ranks=self._ranks)
        fit = Fit(
            trainer=self,
            batches=batches,
            epochs=epochs,
            validation=validation,
            folder=folder,
            maximize=maximize,
            load_best=load_best,
            on_epoch=on_epoch,
            checkpoint_every=checkpoint_every,
            shows_progress=bool(progress),
        )
        with folder or nullcontext():
            return fit.run()

    def save(self, path: str | os.PathLike[str], *, extra: Mapping[str, Any] | None = None) -> None:
        """Write everything that determines the next steps, and any `extra` modules, to a safetensors file.

        That is the weights, the optimizer and all its schedulers, waiting gradients, the random state, and whatever the
        model and `loss_fn` refer to that has changed since the trainer was made. Every rank calls it; the first writes.
        """

        def variables() -> checkpoint.ProcessState:
            state = checkpoint.ProcessState()
            entries, is_training = self._tracker.snapshot(state.arrays, resumable=False), self._model.training
            # Only modules in eval mode inside a training model save their mode. The caller sets the model's own.
            state.notes["variables"] = {
                path: entry
                for path, entry in entries.items()
                if entry.get("name") != "training" or (is_training and entry.get("value") is False)
            }
            return state

        with self._arena.call_lock:
            processes = checkpoint.gather_processes(self._state, variables)
            contents = partial(checkpoint.snapshot, self._state, extra or {}, processes)
            on_first_rank(self._ranks, "save", lambda: checkpoint.write_arrays(path, *contents()))

    def load(self, path: str | os.PathLike[str], *, extra: Mapping[str, Any] | None = None) -> None:
        """Read what `save` wrote. After an error nothing has changed. Every rank calls it, and the first reads."""
        with self._arena.call_lock:
            stored = on_first_rank(self._ranks, "load", partial(checkpoint.read_arrays, path))
            restore = checkpoint.prepare_restore(self._state, path, stored, extra or {}, strict=False)
            with checkpoint.reading(self._ranks, path):
                notes, arrays, _ = checkpoint.own_process(self._ranks, *stored)
                restore_variables = self._tracker.prepare(notes.get("variables", {}), arrays, resumable=False)
            restore()
            restore_variables()
