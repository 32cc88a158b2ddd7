"""Makes a host call of any operator, ATen's or a library's, from its schema."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch

from gradkiln._dtypes import float64, int64
from gradkiln.frontends.torch import schemas
from gradkiln.frontends.torch.host_calls import run_on_host
from gradkiln.frontends.torch.layouts import Layout, ResultSpec, items_of, map_nested, result_device, result_layouts
from gradkiln.frontends.torch.symints.nodes import from_symbolic
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.sizes.symbolic import Symbolic
from gradkiln.tensors.context import active
from gradkiln.tensors.creation import full
from gradkiln.tensors.tensor import Tensor, apply

# PyTorch has no class for the error that an operator lacks a meta kernel, so it is known by these words.
_NO_SHAPE_RULE = ("fake impl", "meta kernel", "Meta kernel", "'Meta' backend", "with Meta tensors")


def name_of(op: Any) -> str:
    return f"{op.namespace}.{op.overloadpacket.__name__}"


def lower_to_host(
    op: Any, args: Any, kwargs: Any, layouts: Any, value_of: Callable[[torch.Tensor], TracedValue]
) -> Any:
    args, kwargs = map_nested(from_symbolic, (args, kwargs))
    written = items_of(torch.Tensor, schemas.written_arguments(op, args, kwargs))
    template = map_nested(lambda x: Layout.of(x) if isinstance(x, torch.Tensor) else x, (args, kwargs))
    operands = [
        value_of(x).tensor if isinstance(x, torch.Tensor) else _as_operand(x)
        for x in items_of((torch.Tensor, Symbolic), (args, kwargs))
    ]
    # The gradient runs the operator again, so any that may draw gets a seed that makes both runs agree.
    if is_seeded := torch.Tag.nondeterministic_seeded in op.tags or op.namespace != "aten":
        operands.append(apply(active().random_key))
    results = [ResultSpec.of(x) for x in (*items_of(Layout, layouts), *map(Layout.of, written))]
    found = iter(run_on_host(name_of(op), partial(_call_in_torch, op, template, is_seeded), operands, results))
    returned = map_nested(lambda x: TracedTensor(TracedValue(next(found), x)) if isinstance(x, Layout) else x, layouts)
    for target in written:
        value_of(target).tensor.copy_(next(found))
    return schemas.with_written_returned(op, args, kwargs, returned)


def _as_operand(number: Any) -> Tensor:
    return full((), number, dtype=int64 if isinstance(number, int) else float64)


def fixed_layouts(op: Any, args: Any, kwargs: Any) -> Any:
    """Return the layouts of an operator's results. If it has no meta kernel, they come from a call on zeros."""
    try:
        layouts = result_layouts(op, args, kwargs)
    except (RuntimeError, NotImplementedError) as error:
        if not any(words in str(error) for words in _NO_SHAPE_RULE):
            raise
        args, kwargs = map_nested(_zeros_like, (args, kwargs))
        with _seeded(result_device(args, kwargs), 0):
            layouts = map_nested(lambda x: Layout.of(x) if isinstance(x, torch.Tensor) else x, op(*args, **kwargs))
    return map_nested(lambda x: x._replace(is_view=False) if isinstance(x, Layout) else x, layouts)


def _zeros_like(x: Any) -> Any:
    return torch.zeros(x.shape, dtype=x.dtype, device=x.device) if isinstance(x, torch.Tensor) else x


def _call_in_torch(op: Any, template: Any, is_seeded: bool, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Call the operator on real tensors. Return its results, and then the operands that it has written."""
    remaining = iter(tensors)

    def filled(x: Any) -> Any:
        if isinstance(x, Symbolic):
            return next(remaining).item()
        if not isinstance(x, Layout):
            return None if isinstance(x, torch.Generator) else x
        tensor = torch.view_as_complex(next(remaining)) if x.dtype.is_complex else next(remaining)
        return tensor.to(x.device, copy=bool(schemas.written_by(op)))

    args, kwargs = map_nested(filled, template)
    with _seeded(result_device(args, kwargs), int(tensors[-1])) if is_seeded else nullcontext():
        returned = op(*args, **kwargs)
    results = items_of(torch.Tensor, (returned, schemas.written_arguments(op, args, kwargs)))
    return [(torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).cpu() for x in results]


@contextmanager
def _seeded(device: torch.device, seed: int) -> Iterator[None]:
    """Seed the generators of the CPU and of `device` inside the block, and put them back afterwards."""
    cards = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=cards):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[n] for n in cards)):
            generator.manual_seed(seed)
        yield
