"""`gk.compile`."""

from collections.abc import Callable
from typing import Any

from gradkiln._errors import DTypeError
from gradkiln.distributed.device_group import DeviceLike
from gradkiln.distributed.sharding import SplitAxes, SplitLike
from gradkiln.distributed.strategy import choose_strategy
from gradkiln.jit.compiled import Compiled
from gradkiln.runtime.selection.policy import PolicyLike
from gradkiln.tensors.host import is_from_torch


def compile(
    fn: Callable[..., Any],
    *,
    device: DeviceLike | None = None,
    split: SplitLike = 0,
    algorithms: PolicyLike | None = None,
    dynamic: bool | None = None,
) -> Compiled:
    """Make a function or module run as one native program, which is compiled when a signature is first seen.

    Calls return new tensors, nested as `fn` returns them. Without a `device`, the function runs on the device of its
    parameters or arguments. With a list of devices, each array argument is split along the axis `split`. A dict gives
    the axis for each argument by name or position, or None to leave it whole. `algorithms` is a `gk.dnn.Policy`, or an
    algorithm to pin.

    An axis becomes a run-time size once it is seen to vary, so that one program serves all its lengths. With
    `dynamic=True` it is one from the first call, and with False each shape gets a program of its own.

    A PyTorch module, or a method of one, is compiled for inference. It takes and returns what it does in PyTorch.
    """
    if not callable(fn):
        raise DTypeError(f"compile needs a function or a module, but got a {type(fn).__name__}.")
    strategy = choose_strategy(fn, device, SplitAxes(split, fn), algorithms, dynamic)
    if is_from_torch(getattr(fn, "__self__", fn), "nn.Module"):
        from gradkiln.frontends.torch.strategy import TorchStrategy

        strategy = TorchStrategy(strategy)
    return Compiled(fn, strategy)
