"""The backend of `torch.compile(model, backend="gradkiln")`. PyTorch finds it through the package's entry point.

Dynamo captures graphs and guards them. Each graph runs as one node of PyTorch's autograd, so the loop, the optimizer
and whatever Dynamo cannot capture stay PyTorch's.
"""

import warnings
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from gradkiln._errors import ArgumentError, DeviceError, DTypeError, MissingPackageError, UsageError
from gradkiln._lru import LruCache
from gradkiln.frontends.torch import dynamo_axes
from gradkiln.frontends.torch.dynamo_graph import DynamoGraph
from gradkiln.frontends.torch.function import global_modes
from gradkiln.frontends.torch.graph_cache import GraphCache, Request
from gradkiln.frontends.torch.graph_program import AliasedResult, GraphProgram, Known, Symbols
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.jit.cache import MAX_PROGRAMS
from gradkiln.runtime.device import as_device
from gradkiln.tensors.torch_memory import require_supported
from gradkiln.tensors.torch_storage import card_of

# The programs of each function and device. They are freed with the function's last graph.
_caches = weakref.WeakValueDictionary[Hashable, GraphCache]()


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
    device = as_device((options or {}).get("device") or card or "cpu")
    cache = _caches.setdefault((dynamo_axes.function_being_compiled(), device), GraphCache(device))
    if not cache.is_empty:
        dynamo_axes.restart_with_all_axes(graph)
    return _CompiledGraph(graph, cache).__call__


@dataclass(eq=False)
class _Call:
    """What the calls with one set of shapes and strides have in common."""

    cache: GraphCache
    request: Request
    program: GraphProgram
    symbols: Symbols

    def is_current(self, args: Sequence[Any]) -> bool:
        return self.program.starts_from(self.request.variants.differentiated) and self.program.fits(args)


class _CompiledGraph:
    def __init__(self, module: torch.fx.GraphModule, cache: GraphCache) -> None:
        self._module, self._graph, self._cache = module, DynamoGraph(module), cache
        cache.add(self._graph)
        self._calls = LruCache[Hashable, _Call](MAX_PROGRAMS)
        self._frees_axes = dynamo_axes.frees_axes_at_once()
        # Dynamo passes a Python float that has varied as a tensor, of which the graph only takes the item().
        inputs = enumerate(node for node in module.graph.nodes if node.op == "placeholder")
        self._numbers = {n for n, node in inputs if node.users and all(x.target == "item" for x in node.users)}

    def __call__(self, *given: Any) -> Any:
        known: list[Any] = [Known(x.item()) if n in self._numbers and _is_number(x) else x for n, x in enumerate(given)]
        key, args = (torch.is_grad_enabled(), global_modes(), *map(_key, known)), [known[n] for n in self._graph.inputs]
        if (call := self._calls.get(key)) is None or not call.is_current(args):
            if (call := self._prepare(given, args)) is None:
                return self._module(*given)
            self._calls.put(key, call)
        program, symbols, dense = call.program, call.symbols, list(map(_densified, args))
        if program.mutated and _writes_reach_aliases(args, program):
            _warn_of_fallback("it writes to an input that shares its memory with another.")
            return self._module(*given)
        # The backward pass may need the value that an input had before the graph changed it.
        inputs = [x.clone() if n in program.mutated and program.differentiable else x for n, x in enumerate(dense)]
        if program.differentiable:
            outputs = _Step.apply(call, *inputs)
        else:
            outputs = program.forward(inputs, program.draw_feeds(), symbols)[0]
        for position, number in program.mutated.items():
            target = args[position]
            with torch.set_grad_enabled(
                outputs[number].requires_grad and not (target.is_leaf and target.requires_grad)
            ):
                target.copy_(outputs[number])
        results = [
            _taken(x, (args if x.of_input else outputs)[x.number]) if isinstance(x, AliasedResult) else x
            for x in program.results(symbols)
        ]
        torch._C._set_grad_enabled(program.leaves_grad_enabled)
        return tuple(results)

    def _prepare(self, given: Sequence[Any], args: Sequence[Any]) -> _Call | None:
        """Find or compile the program for these arguments. Return None if the graph must run in PyTorch."""
        cache, graph, modes = self._cache, self._graph, global_modes()
        variants = cache.variants(graph, (torch.is_grad_enabled(), modes, *map(_key_without_sizes, args)))
        if variants.is_refused:
            return None
        tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        try:
            for x in tensors.values():
                require_supported(x)
                if card_of(x.device) not in (None, cache.device):
                    raise DeviceError(f"one of its inputs is on {x.device}, and not on {cache.device}.")
            shapes, weights = graph.shapes_of(given), [x.shape for x in args if isinstance(x, torch.nn.Parameter)]
            is_marked = self._frees_axes or any(getattr(x, "_dynamo_dynamic_indices", ()) for x in tensors.values())
            first = None if is_marked else cache.first_shapes(tuple(weights), shapes)
            request = Request(graph, variants, modes[1], shapes, {n: Layout.of(x) for n, x in tensors.items()}, first)
            return _Call(cache, request, *cache.program_for(request, args))
        except (UsageError, DTypeError, DeviceError) as error:
            _warn_of_fallback(error.args[0].partition("\n")[0])
            variants.is_refused = True
            return None


def _warn_of_fallback(reason: str) -> None:
    warnings.warn(f"a graph runs in PyTorch, and not on gradkiln, because {reason}", RuntimeWarning, stacklevel=3)


def _is_number(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.dtype == torch.float64 and not x.shape


def _key(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):  # Unlike its value, the text of a float tells 0 from -0.
        return x if isinstance(x, int) else repr(x) if isinstance(x, float | Known) else id(x)
    return x.shape, x.layout == torch.strided and not x.is_nested and x.stride(), x.dtype, x.device, x.requires_grad


def _key_without_sizes(x: Any) -> Hashable:
    if not isinstance(x, torch.Tensor):
        return _key(x)
    kind: Any = torch.Tensor if type(x) is torch.nn.Parameter else type(x)
    return kind, x.layout, x.is_nested, x.ndim, x.dtype, x.device, x.requires_grad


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


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *args: Any) -> Any:
        program = call.program
        ctx.call, ctx.feeds = call, program.draw_feeds()
        outputs, saved = program.forward(args, ctx.feeds, call.symbols)
        # PyTorch frees saved tensors after the backward pass, and so frees the activations with this token.
        token = torch.empty(1)
        token.untyped_storage().saved = saved
        tensors = {n: x for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        ctx.others = [None if n in tensors else x for n, x in enumerate(args)]
        ctx.versions = {n: (weakref.ref(x), x._version) for n, x in tensors.items() if not x.is_inference()}
        # PyTorch refuses a backward pass if a saved tensor has changed, but does not check one saved as `.data`.
        checked = set(program.read_by_backward)
        # The caller is free to change an input that eager PyTorch would not have saved.
        tensors |= {n: tensors[n].clone() for n in program.read_only_to_recompute}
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
        (token, *tensors), args, call = ctx.saved_tensors, list(ctx.others), ctx.call
        program, symbols = call.program, call.symbols
        for position, tensor in zip(ctx.positions, tensors, strict=True):
            args[position] = tensor.detach().requires_grad_(ctx.needs_input_grad[1 + position])

        def conforming() -> list[Any]:
            # A hook on saved tensors may give them back with other strides.
            return [program.conforming(n, x, symbols) if isinstance(x, torch.Tensor) else x for n, x in enumerate(args)]

        used = frozenset(n for n, x in enumerate(upstreams) if x is not None and n in program.differentiable)
        call.request.variants.differentiated = used  # The next forward pass takes a program for exactly these.
        if program.can_run_from(used) and hasattr(token.untyped_storage(), "saved"):
            saved = token.untyped_storage().saved
        else:
            if any((x := reference()) is not None and x._version != was for reference, was in ctx.versions.values()):
                raise UsageError("a tensor that the gradients need has been changed in place since the forward pass.")
            if program.differentiated != used:
                program, symbols = call.cache.program_for(call.request, args)
            saved = program.forward(conforming(), ctx.feeds, symbols)[1]
        found = program.backward(conforming(), upstreams, saved, symbols)
        if program is not call.program:  # Later steps run this program alone, and need no blocks for a second pass.
            del saved
            program.arena.free_spares()
        return None, *map(found.get, range(len(args)))
