"""The `state_dict` of a PyTorch module as the arrays of a file. Importing this module imports PyTorch."""

import copy
import json
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from gradkiln._dtypes import Array
from gradkiln._errors import ArgumentError, ShapeError
from gradkiln._text import listed
from gradkiln.tensors.torch_memory import array_of, real_form, torch_view
from gradkiln.training.encoding import NotDataError, decode, encode

# An entry that is not a tensor is stored as JSON text under this prefix, and its arrays under that name and a number.
_OBJECT = ".object/"
_EXTRA_STATE = "_extra_state"


def arrays_of(module: torch.nn.Module, *, ties_once: bool) -> dict[str, Array]:
    state, arrays = module.state_dict(keep_vars=True), dict[str, Array]()
    tied = _first_names(state) if ties_once else {}
    for name, value in state.items():
        if not isinstance(value, torch.Tensor):
            arrays |= _encoded(name, value)
        elif tied.get(name, name) == name:
            arrays[name] = array_of(value)
    return arrays


def _first_names(state: Mapping[str, Any]) -> dict[str, str]:
    """Return, for each key of a parameter or buffer, the first key under which that tensor appears."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(value), name) for name, value in state.items() if _is_weight(name, value)}


def _is_weight(name: str, value: Any) -> bool:
    return isinstance(value, torch.Tensor) and name.rpartition(".")[2] != _EXTRA_STATE


def _encoded(name: str, value: Any) -> dict[str, Array]:
    parts: list[Array] = []
    try:
        text = json.dumps(encode(value, parts))
    except NotDataError as error:
        raise ArgumentError(f"{name} in the model's state_dict cannot be saved: {error.args[0]}") from None
    arrays = {f"{_OBJECT}{name}/{number}": part for number, part in enumerate(parts)}
    return {**arrays, _OBJECT + name: np.frombuffer(text.encode(), np.uint8)}


def _decoded(name: str, arrays: Mapping[str, Array]) -> Any:
    prefix = f"{_OBJECT}{name}/"
    parts = {int(key.removeprefix(prefix)): array for key, array in arrays.items() if key.startswith(prefix)}
    return decode(json.loads(arrays[_OBJECT + name].tobytes()), parts)


def prepare_load(module: torch.nn.Module, arrays: Mapping[str, Array]) -> Callable[[], object]:
    state = module.state_dict(keep_vars=True)
    first, missing = _first_names(state), []
    if unexpected := [name for name in arrays if not name.startswith(".") and name not in state]:
        raise ArgumentError(f"it has {_some(unexpected)}, which this {type(module).__name__} lacks.")
    # `state` is refilled, and not rebuilt, since it carries the versions of the layers.
    for name, own in list(state.items()):
        array = arrays.get(name, arrays.get(first.get(name, name)))
        if array is not None:
            state[name] = _tensor(name, array, own)
        elif _OBJECT + name in arrays and not _is_weight(name, own):
            state[name] = _decoded(name, arrays)
        else:
            missing.append(name)
    if missing:
        raise ArgumentError(f"it lacks {_some(missing)}, which this {type(module).__name__} has.")
    _try_extra_states(module, state)
    return partial(module.load_state_dict, state)


def _some(names: list[str]) -> str:
    return listed(names) if len(names) < 4 else f"{names[0]} and {len(names) - 1} more"


def _tensor(name: str, array: Array, own: Any) -> torch.Tensor:
    if _is_weight(name, own) and array.shape != (needed := tuple(real_form(own).shape)):
        raise ShapeError(f"its {name} has shape {array.shape}, but this model's has {needed}.")
    tensor = torch_view(array, own.dtype if isinstance(own, torch.Tensor) else None)
    return tensor if _is_weight(name, own) else tensor.clone()


def _try_extra_states(module: torch.nn.Module, state: Mapping[str, Any]) -> None:
    """Let each layer see its saved extra state and then its own again, so that a refusal comes before any write."""
    for path, layer in module.named_modules():
        if (name := f"{path}.{_EXTRA_STATE}".lstrip(".")) not in state:
            continue
        own = copy.deepcopy(layer.get_extra_state())
        try:
            layer.set_extra_state(copy.deepcopy(state[name]))
        except Exception as error:
            raise ArgumentError(f"{type(layer).__name__} refuses its {name}: {error!r}.") from error
        finally:
            layer.set_extra_state(own)
