"""Traces `tensor.data = new`, which in PyTorch leaves the tensor's memory and shares that of `new`.

A program's state has one place in memory, so the assignment is recorded as a copy. What could tell the two apart is
either put right or refused.
"""

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gradkiln._errors import UsageError
from gradkiln.frontends.torch.gradients import Tracing
from gradkiln.frontends.torch.layouts import items_of
from gradkiln.frontends.torch.strided import strided_view
from gradkiln.frontends.torch.traced_tensor import TracedTensor, TracedValue
from gradkiln.tensors.context import gradient_mode
from gradkiln.tensors.tensor import Tensor
from gradkiln.tensors.torch_tensor import TorchTensor, shared

_SHARED = (
    "after `a.data = b` the two tensors share their memory, which a compiled step cannot repeat.\n"
    "Write `a.data.copy_(b)` or `a.data = b.clone()`."
)


@dataclass
class _Assignment:
    """The latest assignment to a tensor, with the versions that both sides had after it."""

    target: torch.Tensor
    new: torch.Tensor
    source: Tensor
    versions: tuple[object, object]


class DataAssignments:
    def __init__(self, tracer: Tracing) -> None:
        self._tracer = tracer
        # The views of real tensors, which stay in the old memory when `.data` is assigned.
        self._views_of_state: list[weakref.ref[TracedTensor]] = []
        self._latest: dict[int, _Assignment] = {}
        # For each real tensor that has been assigned to, the copy that stands for its first memory.
        self._first_memory: dict[int, Tensor | None] = {}

    def note_views(self, views: Iterable[TracedTensor]) -> None:
        self._views_of_state += (weakref.ref(x) for x in views if isinstance(x._value.root.tensor, TorchTensor))

    def note_reads(self, args: Any) -> None:
        """Refuse to read the source of an assignment once its target has been written."""
        if not self._latest:
            return
        for root in (x._value.root.tensor for x in items_of(TracedTensor, args)):
            for done in self._latest.values():
                if done.source is root and self._versions(done.target, root)[0] != done.versions[0]:
                    raise UsageError(_SHARED)

    def assign(self, tensor: torch.Tensor, new: torch.Tensor) -> None:
        tracer = self._tracer
        if new.shape != tensor.shape or new.dtype != tensor.dtype:
            if not isinstance(tensor, TracedTensor) or tensor.requires_grad:
                raise UsageError("assigning to .data cannot change a weight's shape or type inside a compiled step.")
            detached = new.detach()
            with tracer.suspended():
                return tensor.become(tracer.value_of(detached))
        with tracer.suspended():
            if self._is_own_memory(tensor, new):
                return
            self._require_unwritten(self._latest.pop(id(tensor), None))
            if any(
                self._root(done.new) is self._root(new) and _overlap(tracer, done.new, new)
                for done in self._latest.values()
            ):
                raise UsageError(_SHARED)
            if not isinstance(tensor, TracedTensor):
                self._first_memory.setdefault(id(tensor), self._separate_views(tensor))
        # A traced tensor leaves its old memory, which its views keep. A real one has no other memory to move to.
        with torch.enable_grad():
            copy = tensor.clone() if isinstance(tensor, TracedTensor) else tensor
        with torch.no_grad():
            copy.copy_(new)
        with tracer.suspended():
            if copy is not tensor:
                tensor.become(tracer.value_of(copy))
            source = self._root(new)
            self._latest[id(tensor)] = _Assignment(tensor, new, source, self._versions(tensor, source))

    def _root(self, tensor: torch.Tensor) -> Tensor:
        return self._tracer.value_of(tensor).root.tensor

    def _is_own_memory(self, tensor: torch.Tensor, new: torch.Tensor) -> bool:
        """Recognise `x.data = x.data.clamp_(0, 1)`, which changes nothing."""
        ours, theirs = self._tracer.value_of(tensor), self._tracer.value_of(new)
        return ours.root.tensor is theirs.root.tensor and ours.layout[:3] == theirs.layout[:3]

    def _versions(self, target: torch.Tensor, source: Tensor) -> tuple[object, object]:
        return self._root(target)._version_in(self._tracer.trace), source._version_in(self._tracer.trace)

    def _require_unwritten(self, done: _Assignment | None) -> None:
        """Refuse a write to either side that the code could have seen through the other."""
        if done is None:
            return
        of_target, of_source = self._versions(done.target, done.source)
        is_still_there = self._root(done.new) is done.source
        is_visible = _outlives_call(done.source)
        if is_still_there and (of_source != done.versions[1] or (is_visible and of_target != done.versions[0])):
            raise UsageError(_SHARED)

    def _separate_views(self, tensor: torch.Tensor) -> Tensor | None:
        """Move the views of a real tensor to a copy of it, so that they keep their values when it is overwritten."""
        root = self._tracer.value_of(tensor).root
        alive = (reference() for reference in self._views_of_state)
        if not (views := [x for x in alive if x is not None and x._value.root.tensor is root.tensor]):
            return None
        with gradient_mode(True):
            copy = TracedValue(root.tensor.clone(), root.layout)
            for view in views:
                layout, moved = view._value.layout, strided_view(copy, view._value.layout)
                view.become(TracedValue(moved if view.requires_grad else moved.detach(), layout, copy))
        return copy.tensor

    def finish(self) -> None:
        """Check the assignments that still hold when the traced function returns."""
        for done in self._latest.values():
            self._require_unwritten(done)
            if isinstance(done.target, TracedTensor) or self._root(done.new) is self._first_memory[id(done.target)]:
                continue
            if _outlives_call(self._root(done.new)):
                raise UsageError(_SHARED)
            self._tracer.trace.observer.guards.expect("a tensor's memory", partial(_leave_memory, done.target))


def _overlap(tracer: Tracing, *tensors: torch.Tensor) -> bool:
    """Return whether views of one tensor span some of the same memory, as the parts of a flat vector do not."""
    layouts = [tracer.value_of(x).layout for x in tensors]
    return max(x.offset for x in layouts) < min(x.offset + x.span for x in layouts)


def _outlives_call(root: Tensor) -> bool:
    return isinstance(root, TorchTensor) or root._is_argument


def _leave_memory(tensor: torch.Tensor) -> bool:
    """Move a tensor before a run overwrites it, since the aliases that the caller holds must keep their values."""
    tensor.data = tensor.data.clone()
    shared(tensor)
    return True
