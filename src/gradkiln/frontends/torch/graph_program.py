"""Compiles a graph from Dynamo into a program with a forward and a backward phase."""

import ctypes
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from gradkiln._errors import UsageError
from gradkiln.compiler.autodiff import gradients
from gradkiln.frontends.torch.keys import global_keys
from gradkiln.frontends.torch.layouts import Layout
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.frontends.torch.tracer import Tracer
from gradkiln.graph.graph import Graph, Input, Phase, input_node
from gradkiln.jit.trace import trace_call
from gradkiln.ops.views import Permute, permute
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.program import Program
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import Storage, view_of
from gradkiln.tensors.context import Trace, recording
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import our_dtype, real_form, torch_view, with_type
from gradkiln.tensors.torch_storage import CardStorage, card_of, to_torch

_FORWARD, _BACKWARD = 0, 1


class Known(NamedTuple):
    """A tensor argument that only carries a Python number, and so is compiled in."""

    value: float


class AliasedResult(NamedTuple):
    """A result that aliases an input of the graph or an output of the program, and so is made again in PyTorch."""

    of_input: bool
    number: int
    # Its offset counts from that tensor's. It is None if the result is that tensor itself.
    layout: Layout | None
    requires_grad: bool


class _BoundInput:
    """An input node that is bound, for one run, to a dense tensor with a known layout."""

    def __init__(self, layout: Layout) -> None:
        real = layout.real
        order = None if real.order == tuple(range(len(real.shape))) else real.order
        self.layout, self.node = layout, input_node(real.shape, our_dtype(real.dtype), Input("tensor"), order)
        self._latest: tuple[int, Storage] | None = None

    def storage(self, tensor: torch.Tensor) -> Storage:
        """Return a storage that does not own the tensor's memory, so that keeping it for the next call is free."""
        address, node, device = tensor.data_ptr(), self.node, self.layout.device
        if card_of(device):  # That storage owns the tensor, and so is not kept.
            return CardStorage(node.shape, node.dtype, node.order, "tensor", device).move_to(real_form(tensor))
        if self._latest is None or self._latest[0] != address:
            memory = np.asarray((ctypes.c_uint8 * node.nbytes).from_address(address)) if node.size else None
            array = (
                np.zeros(node.shape, node.dtype)
                if memory is None
                else view_of(memory, 0, node.shape, node.dtype, node.order)
            )
            self._latest = address, Storage.wrap(array, node.order, exposed=True)
        return self._latest[1]

    def empty(self) -> torch.Tensor:
        layout = self.layout
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)


def _dense(layout: Layout) -> Layout:
    """Return the layout in which the program gives or takes a tensor: PyTorch's own, unless that has gaps."""
    return (
        layout._replace(offset=0, is_view=False)
        if layout.order is not None
        else Layout.dense(layout.shape, layout.dtype, layout.device)
    )


class GraphProgram:
    """A graph's program for one signature. The tensors among `args` are dense.

    `layouts` has, by position, the layout of each tensor as the graph was given it, which decides what aliases it.

    The program's *outputs* are the tensors from which `results` and the new values of `mutated` inputs are taken.
    Its backward phase takes the gradients of the outputs in `differentiated`. None asks for a guess.
    """

    def __init__(
        self,
        graph: Callable[..., Any],
        args: Sequence[Any],
        layouts: dict[int, Layout],
        differentiated: frozenset[int] | None,
        device: Device,
        arena: Arena,
        reported: set[str],
    ) -> None:
        trace = Trace(device=device)
        tracer = Tracer(trace, {}, reported)
        self._slots = {n: _BoundInput(_dense(Layout.of(x))) for n, x in enumerate(args) if isinstance(x, torch.Tensor)}
        # A result is an `AliasedResult`, or a constant. `mutated` maps the position of an input to the number of an
        # output.
        self.results: list[Any] = []
        self.mutated: dict[int, int] = {}
        self._outputs: list[TracedValue] = []
        inputs = {n: TracedValue(Tensor._from_node(trace, slot.node), layouts[n]) for n, slot in self._slots.items()}
        trace_call(trace, partial(self._trace_forward, tracer, graph, args, inputs, torch.is_grad_enabled()))
        self._state, checks = tracer.state, list(trace.checks)
        if any(tensor.requires_grad for tensor in self._state.tensors()):
            raise UsageError("the graph holds a parameter that is not one of its inputs.")
        nodes = [value.tensor._as_node(trace) for value in self._outputs]
        self.differentiable = frozenset(n for n, value in enumerate(self._outputs) if value.tensor.requires_grad)
        self._layouts = [_dense(value.layout) for value in self._outputs]
        # A model that returns a loss beside other things is usually differentiated through that loss alone.
        scalars = frozenset(n for n in self.differentiable if not self._layouts[n].shape)
        self.differentiated = (scalars or self.differentiable) if differentiated is None else differentiated
        self._upstreams = {n: _BoundInput(self._layouts[n]) for n in sorted(self.differentiated)}
        wanted = [n for n in self._slots if args[n].requires_grad] if self._upstreams else []
        with recording(trace):
            after_forward = [value.tensor._as_node(trace) for value in inputs.values()]
            seeds = [(nodes[n], slot.node) for n, slot in self._upstreams.items()]
            found = gradients(seeds, [self._slots[n].node for n in wanted], hooks=trace.gradient_hooks)
            if any(x.tensor._as_node(trace) is not was for x, was in zip(inputs.values(), after_forward, strict=True)):
                raise UsageError("the backward pass changes a tensor in place.")
        # The offset of each input that `as_strided` addresses from the start of its storage.
        self._offsets = {n: x.layout.offset for n, x in inputs.items() if x in tracer.stride_reads.offsets}
        reached = {n: gradient for n, gradient in zip(wanted, found, strict=True) if gradient is not None}
        self._gradients = {n: _BoundInput(self._slots[n].layout) for n in reached}
        # A program's outputs are row-major, so their axes are put in the order that they have in PyTorch's memory.
        outputs = [permute(node, _order(layout)) for node, layout in zip(nodes, self._layouts, strict=True)]
        phases = [Phase(outputs, {trace.states[storage]: value for storage, value in trace.writes.items()})]
        phases += [Phase(writes={self._gradients[n].node: x for n, x in reached.items()})] if reached else []
        states = {node: storage for storage, node in trace.states.items()}
        self._feeds, self._draws, self._outputs = list(trace.feeds.values()), trace.draws > 0, []
        whole = Graph(phases, checks, saves=bool(reached))
        self._program = Program(whole, list(trace.feeds), states, device, arena, derived_arena=Arena())
        self._arena = arena
        self.read_by_backward = [
            n for n, x in self._slots.items() if reached and self._program.reads(x.node, _BACKWARD)
        ]

    def _trace_forward(
        self, tracer: Tracer, graph: Callable[..., Any], args: Sequence[Any], inputs: dict[int, TracedValue], grad: bool
    ) -> None:
        trace = tracer.trace
        for number, value in inputs.items():
            value.tensor._has_grad_fn = args[number].requires_grad
        traced = [TracedTensor(inputs[n]) if n in inputs else x for n, x in enumerate(args)]
        with tracer.tracing(grad=grad):
            results = graph(
                *(torch.tensor(x.value, dtype=torch.float64) if isinstance(x, Known) else x for x in traced)
            )
            # A graph that ends inside `with torch.no_grad()` leaves that mode on.
            self.leaves_grad_enabled = torch.is_grad_enabled()
        if any(traced[n]._value is not value for n, value in inputs.items()):
            raise UsageError("the graph changes the shape of one of its inputs.")
        values = [tracer.value_of(x) if isinstance(x, torch.Tensor) else x for x in results]
        input_numbers = {id(value): n for n, value in inputs.items()}
        uses = Counter(id(value.root) for value in values if isinstance(value, TracedValue))
        for result in values:
            if isinstance(value := result, TracedValue):
                root = value.root
                is_input, is_shared = id(root) in input_numbers, uses[id(root)] > 1 and root.layout.order is not None
                base = root if (is_input or is_shared) and root.layout.dtype == value.layout.dtype else value
                of_input = id(base) in input_numbers
                number = input_numbers[id(base)] if of_input else self._output_number(base)
                layout = value.layout._replace(offset=value.layout.offset - base.layout.offset)
                result = AliasedResult(of_input, number, None if base is value else layout, value.tensor.requires_grad)
            self.results.append(result)
        for number, value in inputs.items():
            if value.tensor._as_node(trace) is not self._slots[number].node:
                self.mutated[number] = self._output_number(value)

    def _output_number(self, value: TracedValue) -> int:
        if not any(value is known for known in self._outputs):
            self._outputs.append(value)
        return next(n for n, known in enumerate(self._outputs) if known is value)

    def fits(self, args: Sequence[Any]) -> bool:
        return self._state.holds() and all(args[n].storage_offset() == x for n, x in self._offsets.items())

    def conforming(self, position: int, tensor: torch.Tensor) -> torch.Tensor:
        """Return an input, or a copy of it, in the layout in which the program reads it."""
        return _conforming(tensor, self._slots[position])

    def draw_feeds(self) -> list[Any]:
        """Return the program's other inputs for one forward pass, which are its random keys."""
        return global_keys.begin_call(lambda: [fetch() for fetch in self._feeds], True)[0] if self._draws else []

    def _bound(self, *tensors: tuple[dict[int, _BoundInput], Any]) -> AbstractContextManager[None]:
        return self._program.bound({x.node: x.storage(given[n]) for slots, given in tensors for n, x in slots.items()})

    def forward(self, args: Sequence[Any], feeds: list[Any]) -> tuple[list[torch.Tensor], SavedValues | None]:
        """Return the outputs, and the values that the backward pass needs."""
        with self._arena.call_lock, self._bound((self._slots, args)):
            saved = self._program.new_saved() if self._gradients else None
            outputs = self._program.run(feeds, _FORWARD, saved=saved)
        for tensor in self._state.tensors():
            tensor.publish()
        return list(map(_output, outputs, self._layouts)), saved

    def backward(
        self, args: Sequence[Any], upstreams: Sequence[Any], saved: SavedValues | None
    ) -> dict[int, torch.Tensor]:
        """Return the gradient of each input that has one, by position."""
        given = {n: _conforming(upstreams[n], slot) for n, slot in self._upstreams.items()}
        found = {n: slot.empty() for n, slot in self._gradients.items()}
        read = {n: self._slots[n] for n in self.read_by_backward}
        if found:
            with self._arena.call_lock, self._bound((read, args), (self._upstreams, given), (self._gradients, found)):
                self._program.run((), _BACKWARD, saved=saved)
        return found


def _order(layout: Layout) -> tuple[int, ...]:
    order = layout.real.order
    assert order is not None
    return order


def _output(storage: Storage, layout: Layout) -> torch.Tensor:
    if not storage.nbytes:  # Code makes an empty tensor in order to resize it, which needs memory of PyTorch's own.
        return torch.empty(layout.shape, dtype=layout.dtype, device=layout.device)
    inverse = Permute(_order(layout)).inverse
    if not card_of(layout.device):
        return torch_view(storage.array.transpose(inverse), layout.dtype)
    return with_type(to_torch(Tensor._from_storage(storage), None, layout.device).permute(inverse).data, layout.dtype)


def _conforming(tensor: torch.Tensor, slot: _BoundInput) -> torch.Tensor:
    fits = tensor.layout == torch.strided and tensor.stride() == slot.layout.strides
    return tensor if fits and not (tensor.is_conj() or tensor.is_neg()) else slot.empty().copy_(tensor.to_dense())
