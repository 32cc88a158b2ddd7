"""Stores the state of a PyTorch optimizer as data, and restores it. Importing this module imports PyTorch."""

import copy
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from gradkiln._dtypes import Array
from gradkiln._errors import ArgumentError
from gradkiln.tensors.torch_memory import array_of, torch_view
from gradkiln.training.encoding import NotDataError, data_only, decode, encode
from gradkiln.training.trial import try_loading

# The tensors of the state, by the number of their parameter and by name.
SlotArrays = dict[int, dict[str, Array]]


def saved_form(optimizer: torch.optim.Optimizer, values: list[Array]) -> tuple[SlotArrays, dict[str, Any]]:
    """Return views of the state's tensors, and notes with all else. The arrays in those are appended to `values`."""
    saved, slots = dict(optimizer.state_dict()), SlotArrays()
    groups, state = saved.pop("param_groups"), dict(saved.pop("state"))
    for number, own in state.items():
        if isinstance(number, int) and isinstance(own, dict):
            slots[number] = {name: array_of(value) for name, value in own.items() if _is_plain(name, value)}
            state[number] = {name: None if name in slots[number] else value for name, value in own.items()}
    try:
        rest = encode({**saved, "state": state, "param_groups": data_only(groups)}, values)
    except NotDataError as error:
        raise ArgumentError(f"the state of {type(optimizer).__name__} cannot be saved: {error.args[0]}") from None
    return slots, {"param_groups": [{"params": group["params"]} for group in groups], "state_dict": rest}


def _is_plain(name: Any, value: Any) -> bool:
    is_real = type(value) is torch.Tensor and value.layout == torch.strided and not value.is_complex()
    return is_real and isinstance(name, str)


def prepare_load(
    optimizer: torch.optim.Optimizer,
    added: Sequence[list[torch.Tensor]],
    slots: SlotArrays,
    notes: Mapping[str, Any],
    values: Mapping[int, Array],
) -> Callable[[], None]:
    """Check a saved state, and return the function that loads it. `added` has the parameters of further groups."""
    saved = decode(notes["state_dict"], values)
    for number, own in slots.items():
        saved["state"][number].update({name: torch_view(array) for name, array in own.items()})
    groups = [*optimizer.param_groups, *({**optimizer.defaults, "params": parameters} for parameters in added)]
    theirs, ours = ([len(group["params"]) for group in each] for each in (saved["param_groups"], groups))
    if theirs != ours:
        raise ArgumentError(f"the saved optimizer has groups of {theirs} parameters, but this one has {ours}.")
    # An option that is not data, such as a function, was not saved.
    saved["param_groups"] = [{**own, **new} for own, new in zip(groups, saved["param_groups"], strict=True)]
    if _has_own_format(optimizer):
        wrapped = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
        try_loading(partial(_load, optimizer, groups, saved), [optimizer, *wrapped], type(optimizer).__name__)
        return partial(_load, optimizer, groups, saved)
    return partial(_assign, optimizer, groups, saved)


def _has_own_format(optimizer: torch.optim.Optimizer) -> bool:
    names = ("state_dict", "load_state_dict")
    is_overridden = any(getattr(type(optimizer), name) is not getattr(torch.optim.Optimizer, name) for name in names)
    hooks = (getattr(optimizer, f"_optimizer_{name}_{when}_hooks", None) for name in names for when in ("pre", "post"))
    return is_overridden or any(hooks)


def _load(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], saved: dict[str, Any]) -> None:
    optimizer.param_groups = list(groups)
    optimizer.load_state_dict({**saved, "state": copy.deepcopy(saved["state"])})


def _assign(optimizer: torch.optim.Optimizer, groups: list[dict[str, Any]], saved: dict[str, Any]) -> None:
    """Load without `load_state_dict`, which converts every tensor to its parameter's type and so may round it."""
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    parameters = dict(zip(numbers, (x for group in groups for x in group["params"]), strict=True))
    state = defaultdict[Any, Any](dict)
    for key, own in saved["state"].items():
        if key in parameters and isinstance(own, dict):
            own = {name: _beside(parameters[key], value) for name, value in own.items()}
        state[parameters.get(key, key)] = own
    for own, new in zip(groups, saved["param_groups"], strict=True):
        own.update(new, params=own["params"])
    # Both are changed in place, since an optimizer that wraps another shares them with it.
    optimizer.param_groups[:] = groups
    optimizer.state.clear()
    optimizer.state.update(state)


def _beside(parameter: torch.Tensor, value: Any) -> Any:
    """Return a copy of a saved tensor. One that has the parameter's shape also gets its layout, as a new one would."""
    if not isinstance(value, torch.Tensor):
        return value
    if value.shape != parameter.shape:
        return value.to(parameter.device if value.ndim else value.device, copy=True)
    return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
