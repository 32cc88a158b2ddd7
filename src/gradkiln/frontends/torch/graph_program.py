"""Compiles a graph from Dynamo into a program with a forward and a backward phase."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from gradkiln._dtypes import Shape
from gradkiln._errors import UsageError
from gradkiln.compiler.autodiff import gradients
from gradkiln.frontends.torch.dynamo_graph import Template
from gradkiln.frontends.torch.keys import global_keys
from gradkiln.frontends.torch.layouts import Layout, map_nested
from gradkiln.frontends.torch.sizes.arrangements import Arrangement
from gradkiln.frontends.torch.symints.nodes import from_symbolic
from gradkiln.frontends.torch.symints.numbers import for_user
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.frontends.torch.tracer import Tracer
from gradkiln.graph.graph import Graph, Input, Phase, input_node
from gradkiln.graph.node import Node, ancestors
from gradkiln.jit.trace import trace_call, tracing_sizes
from gradkiln.ops.views import Permute, permute
from gradkiln.runtime.arena import Arena
from gradkiln.runtime.device import Device
from gradkiln.runtime.program import Program
from gradkiln.runtime.run_sizes import FIXED, RunSizes
from gradkiln.runtime.saved_values import SavedValues
from gradkiln.runtime.storage import Storage, view_of
from gradkiln.sizes.dims import is_dynamic
from gradkiln.sizes.scope import pin_all
from gradkiln.sizes.shapes import SymbolicShapes
from gradkiln.tensors.context import Trace, recording
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_memory import our_dtype, real_form, torch_view, with_type
from gradkiln.tensors.torch_storage import CardStorage, card_of, to_torch

_FORWARD, _BACKWARD = 0, 1
# The value of each of a program's run-time sizes.
Symbols: TypeAlias = tuple[int, ...]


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
        self.is_dynamic = is_dynamic(*layout.shape)
        self._latest: tuple[int, Storage] | None = None

    def storage(self, tensor: torch.Tensor, sizes: RunSizes) -> Storage:
        """Return a storage that does not own the tensor's memory, so that keeping it for the next call is free."""
        address, node, device = tensor.data_ptr(), self.node, self.layout.device
        shape = sizes.shape(node) if self.is_dynamic else node.shape
        if card_of(device):  # That storage owns the tensor, and so is not kept.
            return CardStorage(shape, node.dtype, node.order, "tensor", device).move_to(real_form(tensor))
        if self._latest is None or self._latest[0] != address or self._latest[1].shape != shape:
            layout = {"version": 3, "typestr": "|u1", "shape": (sizes.nbytes(node),), "data": (address, False)}
            array = (
                view_of(np.asarray(SimpleNamespace(__array_interface__=layout)), 0, shape, node.dtype, node.order)
                if all(shape)
                else np.zeros(shape, node.dtype)
            )
            self._latest = address, Storage.wrap(array, node.order, exposed=True)
        return self._latest[1]

    def conforming(self, tensor: torch.Tensor, sizes: RunSizes) -> torch.Tensor:
        """Return a tensor, or a copy of it, in this layout."""
        layout = _at(self.layout, sizes)
        fits = tensor.layout == torch.strided and _same_strides(layout, tensor.stride())
        return (
            tensor if fits and not (tensor.is_conj() or tensor.is_neg()) else self.empty(sizes).copy_(tensor.to_dense())
        )

    def empty(self, sizes: RunSizes) -> torch.Tensor:
        layout = _at(self.layout, sizes)
        return torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=layout.device)


def _at(layout: Layout, sizes: RunSizes) -> Layout:
    return layout.with_numbers(sizes.of) if sizes is not FIXED and is_dynamic(*layout.numbers) else layout


def _same_strides(layout: Layout, strides: Sequence[int]) -> bool:
    steps = zip(layout.shape, layout.strides, strides, strict=True)
    return layout.strides == strides or all(size == 1 or ours == theirs for size, ours, theirs in steps)


def _with_sizes(layout: Layout, shape: Shape) -> Layout:
    """Return the layout in which to trace an input whose shape is taken to be `shape`."""
    if layout.dtype.is_complex:
        pin_all(shape)  # PyTorch itself computes with complex numbers, in host calls.
    if not is_dynamic(*shape):
        return layout
    return layout._replace(shape=shape, strides=Arrangement.of(layout.shape, layout.strides, shape).strides(shape))


def _dense(layout: Layout) -> Layout:
    """Return the layout in which the program gives or takes a tensor: PyTorch's own, unless that has gaps."""
    return (
        layout._replace(offset=0, is_view=False)
        if layout.order is not None
        else Layout.dense(layout.shape, layout.dtype, layout.device)
    )


def _backward_operands(phases: Sequence[Phase]) -> set[Node]:
    """Return the nodes that the backward pass names itself, or through views."""
    roots = (root for phase in phases for root in phase.roots)
    return {x for node in ancestors(roots, lambda node: node.origin.backward or node.op.is_view) for x in node.inputs}


class GraphProgram:
    """A template's program for some shapes, which end with the template's integers.

    `layouts` has, by position, the layout of each tensor as the graph was given it, which decides what aliases it.

    The program's *outputs* are the tensors from which `results` and the new values of `mutated` inputs are taken.
    Its backward phase takes the gradients of the outputs in `differentiated`. None asks for a guess.
    """

    def __init__(
        self,
        template: Template,
        args: Sequence[Any],
        shapes: SymbolicShapes,
        layouts: dict[int, Layout],
        differentiated: frozenset[int] | None,
        device: Device,
        arena: Arena,
        reported: set[str],
    ) -> None:
        self.shapes, self.arena, scope = shapes, arena, shapes.scope if shapes.scope.symbols else None
        # A result is an `AliasedResult`, or a number. `mutated` maps the position of an input to the number of an
        # output.
        self._results: list[Any] = []
        self.mutated: dict[int, int] = {}
        self._outputs: list[TracedValue] = []
        tracer = Tracer(trace := Trace(device=device), {}, reported)
        with tracing_sizes(scope) if scope else nullcontext():
            self._given = {n: _with_sizes(layout, shapes.shapes[n]) for n, layout in layouts.items()}
            phases, checks = self._trace(tracer, template, args, differentiated)
        states = {node: storage for storage, node in trace.states.items()}
        self._feeds, self._draws, self._outputs = list(trace.feeds.values()), trace.draws > 0, []
        whole = Graph(phases, checks, saves=bool(self._gradients), scope=scope)
        self._program = Program(whole, list(trace.feeds), states, device, arena, derived_arena=Arena())
        self.read_by_backward = [
            n for n, x in self._slots.items() if self._gradients and self._program.reads(x.node, _BACKWARD)
        ]
        # Kernels also recompute forward values from inputs. Autograd would have saved the value, and not those inputs.
        direct = _backward_operands(phases[_BACKWARD:])
        self.read_only_to_recompute = {n for n in self.read_by_backward if self._slots[n].node not in direct}
        self._dynamic_inputs = [n for n, slot in self._slots.items() if slot.is_dynamic]

    def _trace(
        self, tracer: Tracer, template: Template, args: Sequence[Any], differentiated: frozenset[int] | None
    ) -> tuple[list[Phase], list[Any]]:
        """Return the program's phases and checks."""
        trace, layouts = tracer.trace, self._given
        self._slots = {n: _BoundInput(_dense(layout)) for n, layout in layouts.items()}
        inputs = {n: TracedValue(Tensor._from_node(trace, slot.node), layouts[n]) for n, slot in self._slots.items()}
        trace_call(trace, partial(self._trace_forward, tracer, template, args, inputs, torch.is_grad_enabled()))
        self._state, checks = tracer.state, list(trace.checks)
        if any(tensor.requires_grad for tensor in self._state.tensors()):
            raise UsageError("the graph holds a parameter that is not one of its inputs.")
        nodes = [value.tensor._as_node(trace) for value in self._outputs]
        self.differentiable = frozenset(n for n, value in enumerate(self._outputs) if value.tensor.requires_grad)
        self._layouts = [_dense(value.layout) for value in self._outputs]
        # A model that returns a loss beside other things is usually differentiated through that loss alone.
        scalars = frozenset(n for n in self.differentiable if not self._layouts[n].shape)
        guess = scalars or self.differentiable
        self.differentiated = guess if differentiated is None else differentiated & self.differentiable
        self._upstreams = {n: _BoundInput(self._layouts[n]) for n in sorted(self.differentiated)}
        wanted = [n for n in self._slots if args[n].requires_grad] if self._upstreams else []
        with recording(trace):
            after_forward = [value.tensor._as_node(trace) for value in inputs.values()]
            found = self._differentiate(trace, nodes, [self._slots[n].node for n in wanted])
            if any(x.tensor._as_node(trace) is not was for x, was in zip(inputs.values(), after_forward, strict=True)):
                raise UsageError("the backward pass changes a tensor in place.")
        # The offset of each input that `as_strided` addresses from the start of its storage.
        self._offsets = {n: x.layout.offset for n, x in inputs.items() if x in tracer.stride_reads.offsets}
        self._exact_strides = {n for n, x in inputs.items() if x in tracer.stride_reads.strides}
        reached = {n: gradient for n, gradient in zip(wanted, found, strict=True) if gradient is not None}
        self._gradients = {n: _BoundInput(self._slots[n].layout) for n in reached}
        # A program's outputs are row-major, so their axes are put in the order that they have in PyTorch's memory.
        outputs = [permute(node, _order(layout)) for node, layout in zip(nodes, self._layouts, strict=True)]
        phases = [Phase(outputs, {trace.states[storage]: value for storage, value in trace.writes.items()})]
        phases += [Phase(writes={self._gradients[n].node: x for n, x in reached.items()})] if reached else []
        return phases, checks

    def _differentiate(self, trace: Trace, outputs: Sequence[Node], targets: list[Node]) -> list[Node | None]:
        """Return the targets' gradients, and note the outputs that another output's gradient passes through."""
        seeds = [(outputs[n], slot.node) for n, slot in self._upstreams.items()]
        hooks, counts, passed = dict(trace.gradient_hooks), Counter(node for node, _ in seeds), set[int]()

        def note(number: int, gradient: Node) -> Node:
            if gradient is not self._upstreams[number].node:
                passed.add(number)
            return gradient

        for number in self._upstreams:
            if counts[outputs[number]] == 1:
                hooks.setdefault(outputs[number], partial(note, number))
        found, self._passed_through = gradients(seeds, targets, hooks=hooks), passed
        return found

    def can_run_from(self, used: frozenset[int]) -> bool:
        """Return whether the backward phase is exact with zeros for the gradients of all outputs but these.

        Zeros that start a path of their own could make NaN, and would not leave `.grad` None.
        """
        return used <= self.differentiated and self.differentiated - used <= self._passed_through

    def _trace_forward(
        self, tracer: Tracer, template: Template, args: Sequence[Any], inputs: dict[int, TracedValue], grad: bool
    ) -> None:
        trace = tracer.trace
        for number, value in inputs.items():
            value.tensor._has_grad_fn = args[number].requires_grad
        traced = [TracedTensor(inputs[n]) if n in inputs else x for n, x in enumerate(args)]
        with tracer.tracing(grad=grad):
            given = [torch.tensor(x.value, dtype=torch.float64) if isinstance(x, Known) else x for x in traced]
            results = template(given, for_user(self.shapes.shapes[-1]))
            # A graph that ends inside `with torch.no_grad()` leaves that mode on.
            self.leaves_grad_enabled = torch.is_grad_enabled()
        if any(traced[n]._value is not value for n, value in inputs.items()):
            raise UsageError("the graph changes the shape of one of its inputs.")
        values = [tracer.value_of(x) if isinstance(x, torch.Tensor) else map_nested(from_symbolic, x) for x in results]
        input_numbers = {id(value): n for n, value in inputs.items()}
        uses = Counter(id(value.root) for value in values if isinstance(value, TracedValue))
        with tracer.suspended():  # The caller may write to a result or an input.
            tracer.copies.guard(x.root for x in (*values, *inputs.values()) if isinstance(x, TracedValue))
        for result in values:
            if isinstance(value := result, TracedValue):
                root = value.root
                is_input, is_shared = id(root) in input_numbers, uses[id(root)] > 1 and root.layout.order is not None
                base = root if (is_input or is_shared) and root.layout.dtype == value.layout.dtype else value
                of_input = id(base) in input_numbers
                number = input_numbers[id(base)] if of_input else self._output_number(base)
                if of_input and base is not value and base.layout.order is None:  # The view is made from its strides.
                    pin_all(base.layout.numbers)
                    tracer.stride_reads.strides.add(base)
                layout = value.layout._replace(offset=value.layout.offset - base.layout.offset)
                result = AliasedResult(of_input, number, None if base is value else layout, value.tensor.requires_grad)
            self._results.append(result)
        for number, value in inputs.items():
            if value.tensor._as_node(trace) is not self._slots[number].node:
                self.mutated[number] = self._output_number(value)

    def _output_number(self, value: TracedValue) -> int:
        if not any(value is known for known in self._outputs):
            self._outputs.append(value)
        return next(n for n, known in enumerate(self._outputs) if known is value)

    def describe_sizes(self) -> str:
        shapes = self.shapes
        return str(replace(shapes, shapes=[shape for shape in shapes.shapes[:-1] if is_dynamic(*shape)]))

    def takes(self, layouts: dict[int, Layout], symbols: Symbols) -> bool:
        """Return whether inputs with these strides alias their views as the traced ones do."""
        sizes = self._program.sizes(symbols)
        if any(layouts[number].offset != offset for number, offset in self._offsets.items()):
            return False
        for number, given in layouts.items():
            if (traced := _at(self._given[number], sizes).strides) != given.strides:
                arrangement = None if number in self._exact_strides else Arrangement.visible(given.shape, traced)
                if arrangement is None or arrangement != Arrangement.visible(given.shape, given.strides):
                    return False
        return True

    def starts_from(self, differentiated: frozenset[int] | None) -> bool:
        """Return whether the backward phase is the one asked for.

        The numbers may come from a program with more outputs, since strides and sizes decide which results are views.
        """
        return differentiated is None or differentiated & self.differentiable == self.differentiated

    def holds(self) -> bool:
        return self._state.holds()

    def fits(self, args: Sequence[Any]) -> bool:
        """Check what may differ between two calls with the same shapes and strides."""
        return self.holds() and all(args[n].storage_offset() == x for n, x in self._offsets.items())

    def results(self, symbols: Symbols) -> list[Any]:
        if not symbols:
            return self._results
        sizes = self._program.sizes(symbols)
        return [
            x._replace(layout=x.layout and _at(x.layout, sizes))
            if isinstance(x, AliasedResult)
            else map_nested(sizes.of, x)
            for x in self._results
        ]

    def conforming(self, position: int, tensor: torch.Tensor, symbols: Symbols) -> torch.Tensor:
        """Return an input, or a copy of it, in the layout in which the program reads it."""
        return self._slots[position].conforming(tensor, self._program.sizes(symbols))

    def draw_feeds(self) -> list[Any]:
        """Return the program's other inputs for one forward pass, which are its random keys."""
        return global_keys.begin_call(lambda: [fetch() for fetch in self._feeds], True)[0] if self._draws else []

    def _bound(self, sizes: RunSizes, *tensors: tuple[dict[int, _BoundInput], Any]) -> AbstractContextManager[None]:
        slots = {x.node: x.storage(given[n], sizes) for slots, given in tensors for n, x in slots.items()}
        return self._program.bound(slots)

    def forward(
        self, args: Sequence[Any], feeds: list[Any], symbols: Symbols
    ) -> tuple[list[torch.Tensor], SavedValues | None]:
        """Return the outputs, and the values that the backward pass needs. The tensors among `args` are dense."""
        args, sizes = list(args), self._program.sizes(symbols)
        for number in self._dynamic_inputs:  # Where a size is 1, an input with a gap may be dense in another order.
            args[number] = self._slots[number].conforming(args[number], sizes)
        with self.arena.call_lock, self._bound(sizes, (self._slots, args)):
            saved = self._program.new_saved() if self._gradients else None
            outputs = self._program.run(feeds, _FORWARD, saved=saved, symbols=symbols)
        for tensor in self._state.tensors():
            tensor.publish()
        return [_output(x, layout, sizes) for x, layout in zip(outputs, self._layouts, strict=True)], saved

    def backward(
        self, args: Sequence[Any], upstreams: Sequence[Any], saved: SavedValues | None, symbols: Symbols
    ) -> dict[int, torch.Tensor]:
        """Return the gradient of each input that has one, by position."""
        sizes = self._program.sizes(symbols)
        given = {
            n: slot.empty(sizes).zero_() if upstreams[n] is None else slot.conforming(upstreams[n], sizes)
            for n, slot in self._upstreams.items()
        }
        found = {n: slot.empty(sizes) for n, slot in self._gradients.items()}
        read = {n: self._slots[n] for n in self.read_by_backward}
        if found:
            bound = self._bound(sizes, (read, args), (self._upstreams, given), (self._gradients, found))
            with self.arena.call_lock, bound:
                self._program.run((), _BACKWARD, saved=saved)
        return found


def _order(layout: Layout) -> tuple[int, ...]:
    order = layout.real.order
    assert order is not None
    return order


def _output(storage: Storage, layout: Layout, sizes: RunSizes) -> torch.Tensor:
    if not storage.nbytes:  # Code makes an empty tensor in order to resize it, which needs memory of PyTorch's own.
        return torch.empty(_at(layout, sizes).shape, dtype=layout.dtype, device=layout.device)
    inverse = Permute(_order(layout)).inverse
    if not card_of(layout.device):
        return torch_view(storage.array.transpose(inverse), layout.dtype)
    return with_type(to_torch(Tensor._from_storage(storage), None, layout.device).permute(inverse).data, layout.dtype)
