"""The backend of `torch.compile(model, backend="gradkiln")`. PyTorch finds it through the package's entry point.

Dynamo captures graphs and guards them. Each graph runs as one node of PyTorch's autograd, so the loop, the optimizer
and whatever Dynamo cannot capture stay PyTorch's.
"""

import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gradkiln._errors import ArgumentError, DeviceError, DTypeError, MissingPackageError, UsageError
from gradkiln._lru import LruCache
from gradkiln.frontends.torch import autocast
from gradkiln.frontends.torch.function import global_modes
from gradkiln.frontends.torch.graph_program import AliasedResult, GraphProgram, Known
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.jit.cache import MAX_PROGRAMS
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device, as_device
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.tensors.torch_memory import require_supported
from gradkiln.tensors.torch_storage import card_of

# Graphs run one after another and keep their activations elsewhere, so all on one device share an arena.
_arenas: dict[Device, Arena] = defaultdict(Arena)


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    """Return a function that runs the graph. `options` may name a `device`. The default is that of the inputs."""
    if mode is not None or (options or {}).keys() - {"device"}:
        given = f"mode={mode!r}" if mode else f"options={options!r}"
        raise ArgumentError(f'the backend "gradkiln" has no modes, and only the option "device", but got {given}.')
    cards = (card_of(x.device) for x in example_inputs if isinstance(x, torch.Tensor))
    try:
        card = next(filter(None, cards), None)
    except (DeviceError, MissingPackageError) as error:
        _warn_of_fallback(error.args[0])
        return graph.forward
    return _CompiledGraph(graph, as_device((options or {}).get("device") or card or "cpu")).__call__


@dataclass(eq=False)
class _Signature:
    """A graph's programs for one set of shapes. They differ in which outputs the backward pass starts from."""

    compile: Callable[[Sequence[Any], frozenset[int] | None], GraphProgram]
    programs: dict[frozenset[int], GraphProgram]
    # The program that fitted the latest backward pass, which the next forward pass uses.
    latest: GraphProgram


class _CompiledGraph:
    def __init__(self, graph: torch.fx.GraphModule, device: Device) -> None:
        self._graph, self._device = graph, device
        self._signatures = LruCache[Hashable, Any](MAX_PROGRAMS)
        self._reported: set[str] = set()
        # Dynamo passes a Python float that has varied as a tensor, of which the graph only takes the item().
        inputs = enumerate(node for node in graph.graph.nodes if node.op == "placeholder")
        self._numbers = {n for n, node in inputs if node.users and all(x.target == "item" for x in node.users)}

    def __call__(self, *given: Any) -> Any:
        args = [Known(x.item()) if n in self._numbers and _is_number(x) else x for n, x in enumerate(given)]
        key = (torch.is_grad_enabled(), global_modes(), *map(_key, args))
        if (signature := self._signatures.get(key)) is None or (signature and not signature.latest.fits(args)):
            self._signatures.put(key, signature := self._specialize(args))
        if signature and signature.latest.mutated and _writes_reach_aliases(args, signature.latest):
            _warn_of_fallback("it writes to an input that shares its memory with another.")
            return self._graph(*given)
        if not signature:
            return self._graph(*given)
        program, dense = signature.latest, list(map(_densified, args))
        # The backward pass may need the value that an input had before the graph changed it.
        inputs = [x.clone() if n in program.mutated and program.differentiable else x for n, x in enumerate(dense)]
        if program.differentiable:
            outputs = _Step.apply(signature, *inputs)
        else:
            outputs = program.forward(inputs, program.draw_feeds())[0]
        for position, number in program.mutated.items():
            target = args[position]
            with torch.set_grad_enabled(
                outputs[number].requires_grad and not (target.is_leaf and target.requires_grad)
            ):
                target.copy_(outputs[number])
        results = [
            _taken(x, (args if x.of_input else outputs)[x.number]) if isinstance(x, AliasedResult) else x
            for x in program.results
        ]
        torch._C._set_grad_enabled(program.leaves_grad_enabled)
        return tuple(results)

    def _specialize(self, args: Sequence[Any]) -> Any:
        """Return the `_Signature` for these arguments, or False if the graph must run in PyTorch."""
        try:
            for x in args:
                if isinstance(x, torch.Tensor):
                    require_supported(x)
                    if card_of(x.device) not in (None, self._device):
                        raise DeviceError(f"one of its inputs is on {x.device}, and not on {self._device}.")
            layouts = {n: Layout.of(x) for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
            compile = partial(self._compile, global_modes(), layouts)
            program = compile(list(map(_densified, args)), None)
        except (UsageError, DTypeError, DeviceError) as error:
            _warn_of_fallback(error.args[0].partition("\n")[0])
            return False
        return _Signature(compile, {program.differentiated: program}, program)

    def _compile(
        self, modes: Any, layouts: dict[int, Layout], args: Sequence[Any], differentiated: frozenset[int] | None
    ) -> GraphProgram:
        # A backward pass may ask for another program, under other modes than those of the forward pass.
        with (
            autocast.set_to(modes[1]),
            torch.set_grad_enabled(differentiated is not None or torch.is_grad_enabled()),
        ):
            arena = _arenas[self._device]
            return GraphProgram(self._graph, args, layouts, differentiated, self._device, arena, self._reported)


def _warn_of_fallback(reason: str) -> None:
    warnings.warn(f"a graph runs in PyTorch, and not on gradkiln, because {reason}", RuntimeWarning, stacklevel=3)


def _is_number(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype == torch.float64 and not x.shape


def _key(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return x if isinstance(x, int | float | Known) else id(x)
    return x.shape, x.layout == torch.strided and not x.is_nested and x.stride(), x.dtype, x.device, x.requires_grad


def _densified(x: Any) -> Any:
    if not isinstance(x, torch.Tensor):
        return x
    x = x.resolve_conj().resolve_neg() if x.is_conj() or x.is_neg() else x
    return x if x.is_contiguous() or Layout.of(x).order is not None else x.contiguous()


def _writes_reach_aliases(args: Sequence[Any], program: GraphProgram) -> bool:
    memories = [x.untyped_storage().data_ptr() if isinstance(x, torch.Tensor) else None for x in args]
    return any(memories.count(memories[position]) > 1 for position in program.mutated)


def _taken(view: AliasedResult, base: torch.Tensor) -> torch.Tensor:
    if view.layout is not None:
        base = base.as_strided(view.layout.shape, view.layout.strides, base.storage_offset() + view.layout.offset)
    return base.detach() if base.requires_grad and not view.requires_grad else base


@dataclass(eq=False)
class _Pending:
    program: GraphProgram
    saved: SavedValues | None


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, signature: _Signature, *args: Any) -> Any:
        program = signature.latest
        ctx.signature, ctx.feeds = signature, program.draw_feeds()
        outputs, saved = program.forward(args, ctx.feeds)
        # PyTorch frees saved tensors after the backward pass, and so frees the activations with this token.
        token = torch.empty(1)
        token.untyped_storage().pending = _Pending(program, saved)
        tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        ctx.others = [None if n in tensors else x for n, x in enumerate(args)]
        ctx.versions = {n: (weakref.ref(x), x._version) for n, x in tensors.items() if not x.is_inference()}
        # PyTorch refuses a backward pass if a saved tensor has changed, but does not check one saved as `.data`.
        checked = set(program.read_by_backward)
        ctx.positions = list(tensors)
        ctx.save_for_backward(token, *(x if n in checked else x.data for n, x in tensors.items()))
        ctx.mark_non_differentiable(*(x for n, x in enumerate(outputs) if n not in program.differentiable))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable
    def backward(ctx: Any, *upstreams: Any) -> Any:
        if torch.is_grad_enabled():
            raise UsageError(
                'create_graph=True asks for gradients of gradients, which the backend "gradkiln" does not give.\n'
                "Call the model uncompiled for this term, or use gk.Trainer, which compiles torch.autograd.grad."
            )
        (token, *tensors), args, signature = ctx.saved_tensors, list(ctx.others), ctx.signature
        for position, tensor in zip(ctx.positions, tensors, strict=True):
            # A hook on saved tensors may give them back with other strides.
            tensor = signature.latest.conforming(position, tensor).detach()
            args[position] = tensor.requires_grad_(ctx.needs_input_grad[1 + position])
        pending = getattr(token.untyped_storage(), "pending", None)
        used = frozenset(n for n, x in enumerate(upstreams) if x is not None and n in signature.latest.differentiable)
        if pending is None or pending.program.differentiated != used:
            # Zeros in place of the missing gradients would cost time, could make NaN, and would not leave .grad None.
            if any((x := reference()) is not None and x._version != was for reference, was in ctx.versions.values()):
                raise UsageError("a tensor that the gradients need has been changed in place since the forward pass.")
            if used not in signature.programs:
                signature.programs[used] = signature.compile(args, used)
            program = signature.latest = signature.programs[used]
            pending = _Pending(program, program.forward(args, ctx.feeds)[1])
        found = pending.program.backward(args, upstreams, pending.saved)
        return None, *map(found.get, range(len(args)))
