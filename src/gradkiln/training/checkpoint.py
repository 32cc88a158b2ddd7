"""Saves a trainer's state in a checkpoint, and restores it. docs/runs.md describes the format."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gradkiln._dtypes import Array
from gradkiln._errors import ArgumentError, DTypeError, Error, FileError, ShapeError, UsageError
from gradkiln._text import listed
from gradkiln.distributed.ranks import Ranks, collective
from gradkiln.distributed.sharding import SplitAxes
from gradkiln.jit.shape_history import ShapeHistory
from gradkiln.nn.module import Module
from gradkiln.optim.lr_scheduler.base import schedulers_of
from gradkiln.optim.optimizer import Optimizer
from gradkiln.tensors.generator import generator
from gradkiln.tensors.parameter import Parameter
from gradkiln.training import schedulers, weights
from gradkiln.training.array_files import NEWEST_VERSION, read_arrays, write_arrays as write_arrays
from gradkiln.training.encoding import data_only, decode, encode
from gradkiln.training.variables import OPTIMIZER_ROOT
from gradkiln.training.weights import exact_state as exact_state, model_part as model_part

# These prefixes cannot collide with the model's keys, since none of those starts with a dot.
_OPTIMIZER, _EXTRA, _PARAMETER, _GRADIENT = ".optimizer/", ".extra/", ".parameter/", ".grad/"
VALUES = ".values/"

# The schedulers that trainers step, by id. Unlike those that the user steps, they may be missing when a run is loaded.
stepped_by_trainers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

Stored = tuple[dict[str, Array], dict[str, Any]]  # The arrays and the notes of a file.


@dataclass(eq=False)
class TrainerState:
    """The parts of a trainer that checkpoints and `fit` work on.

    `model` and `optimizer` are the user's, of either library. `module` and `rule` are the same objects, or those that
    stand for PyTorch's in a step.
    """

    model: Any
    module: Module
    loss_fn: Callable[..., Any]
    optimizer: Any
    rule: Optimizer
    scheduler: Any
    ranks: Ranks | None
    split: SplitAxes
    # This takes in what PyTorch has changed since the last step.
    refresh: Callable[[], None]
    shapes: ShapeHistory
    # The paths of the variables that the latest `fit` changed, perhaps after its last checkpoint.
    changed_by_last_fit: set[str] = field(default_factory=set)
    # The folder of the latest `fit`, if that ran to its end.
    ended_run: Path | None = None

    @property
    def is_torch(self) -> bool:
        return self.model is not self.module


@dataclass
class ProcessState:
    """The Python variables of one rank: JSON, and the arrays that it refers to by number."""

    notes: dict[str, Any] = field(default_factory=dict)
    arrays: list[Array] = field(default_factory=list)


def load_weights(path: str | os.PathLike[str], model: Module) -> None:
    """Load the weights of a model from a file of weights or from a checkpoint."""
    arrays = model_part(read_arrays(path)[0])
    try:
        model.load_state_dict(arrays)
    except Error as error:
        raise FileError(f"{path} does not fit this model: {error.args[0]}") from None


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _numbered(prefix: str, arrays: Mapping[str, Array]) -> dict[int, Array]:
    return {int(number): array for number, array in _under(prefix, arrays).items()}


def _extra_prefix(name: str, module: Any) -> str:
    if not weights.is_module(module):
        raise DTypeError(f"extra holds modules, but {name!r} is a {type(module).__name__}.")
    if not isinstance(name, str) or "/" in name:
        raise ArgumentError(f"the name of an extra module must be a string without slashes, but is {name!r}.")
    return f"{_EXTRA}{name}/"


def own_objects(trainer: TrainerState) -> list[Any]:
    """Return the objects that every checkpoint holds, so that the search for variables can skip them."""
    optimizer = trainer.optimizer
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    parameters += [getattr(parameter, "_source", None) for parameter in parameters] if trainer.is_torch else []
    # The search itself recognises PyTorch's schedulers, which take long to find from their optimizer.
    known = [*schedulers_of(optimizer), *([] if trainer.scheduler is None else [trainer.scheduler])]
    return [*weights.tensors_of(trainer.model).values(), *parameters, optimizer, *schedulers.with_parts(known)]


def roots_of(trainer: TrainerState) -> dict[str, Any]:
    """Return the roots of the search for the variables that a step depends on."""
    everyone = schedulers.with_parts(all_schedulers(trainer))
    functions = [function for scheduler in everyone for function in schedulers.functions_of(scheduler)]
    roots = {"model": trainer.model, "loss_fn": trainer.loss_fn, "the schedulers' functions": functions}
    return roots | ({} if trainer.optimizer is trainer.rule else {OPTIMIZER_ROOT: trainer.optimizer})


def all_schedulers(trainer: TrainerState) -> list[Any]:
    found = schedulers.schedulers_on(trainer.optimizer)
    is_listed = trainer.scheduler is None or any(x is trainer.scheduler for x in schedulers.with_parts(found))
    return found if is_listed else [trainer.scheduler, *found]


def _other_schedulers(trainer: TrainerState) -> list[Any]:
    """Return the schedulers on the trainer's optimizer that the trainer does not step."""
    return [scheduler for scheduler in all_schedulers(trainer) if scheduler is not trainer.scheduler]


def _saved_schedule(scheduler: Any, values: list[Array]) -> dict[str, Any]:
    saved = {"kind": schedulers.kind_of(scheduler), "state": encode(data_only(scheduler.state_dict()), values)}
    return saved | ({"parts": schedulers.kinds_of_parts(scheduler)} if schedulers.is_torch_scheduler(scheduler) else {})


def saved_optimizer(trainer: TrainerState) -> Stored:
    """Return the arrays and the notes for the optimizer's state and options."""
    optimizer, values = trainer.optimizer, list[Array]()
    trainer.refresh()
    if optimizer is trainer.rule:
        saved = optimizer.state_dict()
        slots, notes = saved["state"], {"param_groups": saved["param_groups"]}
    else:
        from gradkiln.training import torch_optimizer_state

        if (counts := getattr(trainer.rule, "row_counts", None)) and counts.are_waiting:
            raise UsageError("SparseAdam's waiting gradients cannot be saved. Call update() or zero_grad() first.")
        slots, notes = torch_optimizer_state.saved_form(optimizer, values)
    arrays = {f"{_OPTIMIZER}{n}/{name}": np.asarray(x) for n, own in slots.items() for name, x in own.items()}
    arrays |= {f"{VALUES}optimizer/{number}": array for number, array in enumerate(values)}
    names = {parameter: name for name, parameter in trainer.module.named_parameters()}
    notes["names"] = [names.get(parameter) for parameter in trainer.rule._parameters()]
    return arrays, {"kind": schedulers.kind_of(optimizer), **notes}


def snapshot(trainer: TrainerState, extra: Mapping[str, Any], processes: Sequence[ProcessState]) -> Stored:
    """Return the arrays and the notes of a checkpoint. `processes` has the variables of each rank.

    The arrays may be views of PyTorch's tensors, so write them before the next step.
    """
    arrays, optimizer_notes = saved_optimizer(trainer)
    arrays = exact_state(trainer.model, ties_once=True) | arrays
    for number, parameter in enumerate(trainer.rule._parameters()):
        if optimizer_notes["names"][number] is None:
            arrays[f"{_PARAMETER}{number}"] = np.array(parameter._storage.array, order="C")
        if parameter._grad is not None:
            arrays[f"{_GRADIENT}{number}"] = np.array(parameter._grad._array(), order="C")
    for name, module in extra.items():
        prefix = _extra_prefix(name, module)
        arrays.update({prefix + key: array for key, array in exact_state(module, ties_once=True).items()})
    values: list[Array] = []
    notes = {
        "version": NEWEST_VERSION,
        "optimizer": optimizer_notes,
        "scheduler": trainer.scheduler and _saved_schedule(trainer.scheduler, values),
        "other_schedulers": [
            {**_saved_schedule(other, values), "by_hand": id(other) not in stepped_by_trainers}
            for other in _other_schedulers(trainer)
        ],
        "random": {"seed": generator.seed, "calls": generator.calls},
        "processes": [process.notes for process in processes],
    }
    for owner, each in [("schedulers", values), *enumerate(process.arrays for process in processes)]:
        arrays.update({f"{VALUES}{owner}/{number}": array for number, array in enumerate(each)})
    return arrays, notes


def gather_processes(trainer: TrainerState, make: Callable[[], ProcessState]) -> list[ProcessState]:
    """Call `make` on every rank, and return all the results, each with the shapes that its rank has met."""
    with collective(ranks := trainer.ranks, "save"):
        own = make()
        own.notes["shapes"] = trainer.shapes.state()
    return list(ranks.calls.comm.allgather(own)) if ranks else [own]


def own_process(
    ranks: Ranks | None, arrays: Mapping[str, Array], notes: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[int, Array], bool]:
    """Return this rank's stored variables, their arrays, and whether the number of ranks is unchanged.

    If that number has changed, every rank gets the variables of the first.
    """
    processes = notes.get("processes") or [{}]
    same_ranks = len(processes) == (ranks.size if ranks else 1)
    rank = ranks.rank if ranks and same_ranks else 0
    return dict(processes[rank]), _numbered(f"{VALUES}{rank}/", arrays), same_ranks


@contextmanager
def reading(
    ranks: Ranks | None, path: str | os.PathLike[str], problem: str = "does not fit this trainer"
) -> Iterator[None]:
    """Name the file in any error of the block. If one rank has an error, all raise it."""
    with collective(ranks, "load"):
        try:
            yield
        except FileError:
            raise
        except Error as error:
            raise FileError(f"{path} {problem}: {error.args[0]}") from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise FileError(f"{path} is damaged: its description is incomplete ({error!r}).") from None


def prepare_restore(
    trainer: TrainerState, path: str | os.PathLike[str], stored: Stored, extra: Mapping[str, Any], *, strict: bool
) -> Callable[[], None]:
    """Check `stored`, the contents of `path`, and return the function that writes it into the trainer.

    With `strict`, the optimizer may have no scheduler that the checkpoint lacks.
    """
    arrays, notes = stored
    if "optimizer" not in notes:
        library = "torch" if trainer.is_torch else "numpy"
        raise FileError(
            f"{path} holds weights only. Load it with model.load_state_dict(safetensors.{library}.load_file(...))."
        )
    extras = {_extra_prefix(name, module): module for name, module in extra.items()}
    with reading(trainer.ranks, path), trainer.module._in_saved_form(arrays, strict=True) as switch:
        for part, ours in (("optimizer", trainer.optimizer), ("scheduler", trainer.scheduler)):
            saved_kind, our_kind = notes[part] and notes[part]["kind"], ours and schedulers.kind_of(ours)
            if saved_kind != our_kind:
                raise ArgumentError(f"its {part} is {saved_kind}, but this trainer's is {our_kind}.")
        writes = [
            switch,
            weights.prepare_load(trainer.model, arrays),
            *(weights.prepare_load(module, _under(prefix, arrays)) for prefix, module in extras.items()),
            _prepare_parameters(trainer, arrays, notes["optimizer"]),
            *_prepare_schedulers(trainer, arrays, notes, strict),
            trainer.shapes.prepare_load(own_process(trainer.ranks, *stored)[0].get("shapes", {})),
        ]
        seed, calls = int(notes["random"]["seed"]), int(notes["random"]["calls"])

    def write_all() -> None:
        for write in writes:
            write()
        generator.seed, generator.calls = seed, calls

    return write_all


def prepare_optimizer(
    trainer: TrainerState, arrays: Mapping[str, Array], notes: Mapping[str, Any]
) -> tuple[list[Parameter], Callable[[], None]]:
    """Check what `saved_optimizer` made. Return the parameters that it is for, and the function that loads it."""
    optimizer, by_name = trainer.rule, dict(trainer.module.named_parameters())
    if trainer.is_torch:  # `trainer.refresh` would also drop used gradients, and a refused load changes nothing.
        followers: Any = optimizer._parameters() if optimizer is trainer.optimizer else [optimizer]
        for follower in followers:
            follower.refresh()
    slots: dict[int, dict[str, Array]] = {}
    for key, array in _under(_OPTIMIZER, arrays).items():
        owner, slot = key.split("/", 1)
        slots.setdefault(int(owner), {})[slot] = array
    # The names are used to recreate the groups that the run added as it unfroze layers. Version 1 does not store them.
    names, further = notes.get("names", ()), notes["param_groups"][len(optimizer.param_groups) :]
    can_add = names and all(names[number] in by_name for group in further for number in group["params"])
    added: list[Any] = [[by_name[names[number]] for number in group["params"]] for group in further] if can_add else []
    parameters = [*optimizer._parameters(), *(parameter for group in added for parameter in group)]
    if optimizer is trainer.optimizer:
        write = _prepare_own_optimizer(optimizer, added, slots, notes)
    else:
        from gradkiln.training import torch_optimizer_state

        sources = [[parameter._source for parameter in group] for group in added]
        values = _numbered(f"{VALUES}optimizer/", arrays)
        write = torch_optimizer_state.prepare_load(trainer.optimizer, sources, slots, notes, values)
    for number, (name, parameter) in enumerate(zip(names, parameters, strict=False)):
        if name is not None and by_name.get(name) is not parameter:
            raise ArgumentError(f"its optimizer has {name} as parameter {number}, but this one has another there.")
    return parameters, write


def _prepare_own_optimizer(
    optimizer: Optimizer, added: Sequence[list[Parameter]], slots: Mapping[int, Any], notes: Mapping[str, Any]
) -> Callable[[], None]:
    groups = [
        {name: tuple(value) if isinstance(value, list) else value for name, value in group.items()}
        for group in notes["param_groups"]
    ]
    count, new_groups = len(optimizer.param_groups), [{**optimizer.defaults, "params": each} for each in added]
    optimizer.param_groups += new_groups
    try:
        write_state = optimizer._prepare_load({"state": slots, "param_groups": groups})
    finally:
        del optimizer.param_groups[count:]

    def write() -> None:
        optimizer.param_groups += new_groups
        write_state()

    return write


def _prepare_parameters(
    trainer: TrainerState, arrays: Mapping[str, Array], notes: Mapping[str, Any]
) -> Callable[[], None]:
    """Prepare to load the optimizer, the gradients of its parameters, and those that are not in the model."""
    parameters, write_optimizer = prepare_optimizer(trainer, arrays, notes)
    outside, gradients = _numbered(_PARAMETER, arrays), _numbered(_GRADIENT, arrays)
    for index, array in (*outside.items(), *gradients.items()):
        if array.shape != parameters[index].shape:
            raise ShapeError(
                f"parameter {index} of its optimizer has shape {array.shape}, not {parameters[index].shape}."
            )

    def write() -> None:
        write_optimizer()
        for number, parameter in enumerate(parameters):
            if number in outside:
                parameter._storage.write(outside[number])
                if trainer.is_torch:
                    parameter.publish()  # type: ignore[attr-defined]
            parameter.grad = gradients.get(number)

    return write


def _prepare_schedulers(
    trainer: TrainerState, arrays: Mapping[str, Array], notes: Mapping[str, Any], strict: bool
) -> list[Callable[[], None]]:
    values = _numbered(f"{VALUES}schedulers/", arrays)

    def state_in(saved: Mapping[str, Any]) -> dict[str, Any]:
        return dict(saved["state"] if notes["version"] == 1 else decode(saved["state"], values))

    pairs = [(trainer.scheduler, notes["scheduler"])] if trainer.scheduler else []
    others, saved_others = _other_schedulers(trainer), notes.get("other_schedulers")
    saved_kinds, our_kinds = [saved["kind"] for saved in saved_others or ()], list(map(schedulers.kind_of, others))
    is_missing = False
    for saved in saved_others or ():
        if candidates := [other for other in others if schedulers.kind_of(other) == saved["kind"]]:
            pairs.append((match := schedulers.best_match(candidates, state_in(saved)), saved))
            others.remove(match)
        else:
            is_missing |= saved["by_hand"]
    is_surplus = any(id(other) not in stepped_by_trainers for other in others) and saved_others is not None
    if is_missing or (strict and is_surplus):
        raise ArgumentError(
            f"the schedulers that are stepped by hand are {listed(saved_kinds) or 'none'} there, and "
            f"{listed(our_kinds) or 'none'} here. Make the same schedulers on the optimizer first."
        )
    writes = list[Callable[[], None]]()
    for scheduler, saved in pairs:
        schedulers.require_loadable(scheduler, state := state_in(saved), saved.get("parts"))
        writes.append(partial(scheduler.load_state_dict, state))
    return writes
