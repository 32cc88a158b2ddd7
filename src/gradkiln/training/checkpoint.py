"""Weights and checkpoints as safetensors files. docs/runs.md describes the format."""

import json
import os
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from gradkiln._dtypes import Array, arithmetic_type
from gradkiln._errors import ArgumentError, DTypeError, Error, FileError
from gradkiln._files import replace_file
from gradkiln.nn.module import Module
from gradkiln.optim.lr_scheduler import LRScheduler
from gradkiln.optim.optimizer import Optimizer
from gradkiln.tensors.generator import generator

FORMAT_VERSION = 1
# A module's keys may hold any character, but none starts with a dot.
_OPTIMIZER, _EXTRA = ".optimizer/", ".extra/"


def write_arrays(path: str | os.PathLike[str], arrays: Mapping[str, Array], notes: Mapping[str, Any]) -> None:
    """The file is replaced in one step, so a crash or a full disk leaves the old one whole."""
    try:
        notes = json.loads(json.dumps({**notes, "version": FORMAT_VERSION}, default=_plain_number))
    except TypeError as error:
        raise ArgumentError(f"the options of the optimizer or scheduler cannot be saved: {error}") from None
    description = json.dumps({**notes, "crc32": _checksum(arrays, notes)})
    replace_file(Path(path), [safetensors.numpy.save(dict(arrays), {"gradkiln": description})])


def _checksum(arrays: Mapping[str, Array], notes: Mapping[str, Any]) -> int:
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    checksum = zlib.crc32(json.dumps([notes, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        checksum = zlib.crc32(arrays[name].ravel().view(np.uint8).data, checksum)
    return checksum


def _plain_number(value: object) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    raise TypeError(f"a {type(value).__name__} is not a number, string, list or dict.")


def read_arrays(path: str | os.PathLike[str]) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays, and our notes if it is our file."""
    if Path(path).is_dir():
        raise FileError(f"{path} is a folder. Name a .safetensors file in it.")
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            notes = json.loads((file.metadata() or {}).get("gradkiln", "{}"))
        newer = notes.get("version", 0) > FORMAT_VERSION
    except (OSError, ValueError, TypeError, AttributeError, safetensors.SafetensorError) as error:
        raise FileError(f"cannot read {path} as a safetensors file: {error}") from None
    if newer:
        raise FileError(f"{path} has format version {notes['version']}, which needs a newer gradkiln.")
    if "crc32" in notes and notes.pop("crc32") != _checksum(arrays, notes):
        raise FileError(f"{path} is damaged: its contents do not match their checksum.")
    return arrays, notes


def load_weights(path: str | os.PathLike[str], model: Module) -> None:
    """From a file of weights or a checkpoint."""
    weights = model_part(read_arrays(path)[0])
    try:
        model.load_state_dict(weights)
    except Error as error:
        raise FileError(f"{path} does not fit this model: {error.args[0]}") from None


def model_part(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name: array for name, array in arrays.items() if not name.startswith(".")}


def _under(prefix: str, arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}


def _extra_prefix(name: str, module: Module) -> str:
    if not isinstance(module, Module):
        raise DTypeError(f"extra holds modules, but {name!r} is a {type(module).__name__}.")
    if not isinstance(name, str) or "/" in name:
        raise ArgumentError(f"the name of an extra module must be a string without slashes, but is {name!r}.")
    return f"{_EXTRA}{name}/"


def exact_state(module: Module) -> dict[str, Array]:
    """Like `state_dict`, but with float32 for half precision, so that the parameters' masters are kept."""
    storages = {name: tensor._storage for name, tensor in module._state().items() if tensor._storage is not None}
    return {name: np.array(x.array, arithmetic_type(x.dtype), order="C") for name, x in storages.items()}


def snapshot(
    model: Module, optimizer: Optimizer, scheduler: LRScheduler | None, extra: Mapping[str, Module]
) -> tuple[dict[str, Array], dict[str, Any]]:
    """The arrays and the notes of a checkpoint."""
    arrays, optimizer_state = exact_state(model), optimizer.state_dict()
    for number, slots in optimizer_state["state"].items():
        arrays.update({f"{_OPTIMIZER}{number}/{name}": array for name, array in slots.items()})
    for name, module in extra.items():
        prefix = _extra_prefix(name, module)
        arrays.update({prefix + key: array for key, array in exact_state(module).items()})
    notes = {
        "optimizer": {"kind": type(optimizer).__name__, "param_groups": optimizer_state["param_groups"]},
        "scheduler": scheduler and {"kind": type(scheduler).__name__, "state": scheduler.state_dict()},
        "random": {"seed": generator.seed, "calls": generator.calls},
    }
    return arrays, notes


def restore(
    path: str | os.PathLike[str],
    arrays: Mapping[str, Array],
    notes: Mapping[str, Any],
    model: Module,
    optimizer: Optimizer,
    scheduler: LRScheduler | None,
    extra: Mapping[str, Module],
) -> None:
    """From what `read_arrays` has read at `path`."""
    if "optimizer" not in notes:
        raise FileError(
            f"{path} holds weights only. Load it with model.load_state_dict(safetensors.numpy.load_file(...))."
        )
    extras = {_extra_prefix(name, module): module for name, module in extra.items()}
    try:
        for part, ours in (("optimizer", optimizer), ("scheduler", scheduler)):
            saved_kind, our_kind = notes[part] and notes[part]["kind"], ours and type(ours).__name__
            if saved_kind != our_kind:
                raise ArgumentError(f"its {part} is {saved_kind}, but this trainer's is {our_kind}.")
        state: dict[int, dict[str, Array]] = {}
        for key, array in _under(_OPTIMIZER, arrays).items():
            number, name = key.split("/")
            state.setdefault(int(number), {})[name] = array
        groups = [
            {name: tuple(value) if isinstance(value, list) else value for name, value in group.items()}
            for group in notes["optimizer"]["param_groups"]
        ]
        writes = [
            model._prepare_load(model_part(arrays), strict=True)[1],
            optimizer._prepare_load({"state": state, "param_groups": groups}),
            *(m._prepare_load(_under(prefix, arrays), strict=True)[1] for prefix, m in extras.items()),
        ]
        seed, calls = int(notes["random"]["seed"]), int(notes["random"]["calls"])
        if scheduler is not None:  # last, since it writes as soon as it has checked
            scheduler.load_state_dict(dict(notes["scheduler"]["state"]))
    except Error as error:
        raise FileError(f"{path} does not fit this trainer: {error.args[0]}") from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise FileError(f"{path} is damaged: its description is incomplete ({error!r}).") from None
    for write in writes:
        write()
    generator.seed, generator.calls = seed, calls
