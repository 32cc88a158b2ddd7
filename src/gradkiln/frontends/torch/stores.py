"""Repeats, after every run, the assignments by which traced code keeps tensors or run-time sizes.

A forward hook that collects activations does that, and so does `self.h = h`. The trace's assignments are undone, and
their tensors become extra results of the program. If the code also read the tensor that it replaced, the program
reads, in each call, whichever tensor is there by then.
"""

from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from operator import is_
from typing import Any

import torch

from gradkiln._errors import DTypeError
from gradkiln.frontends.torch import leaks, trees
from gradkiln.frontends.torch.state import TorchState
from gradkiln.frontends.torch.traced_tensor import TracedTensor
from gradkiln.jit import pytree
from gradkiln.jit.guards.conditions import MISSING, Guards
from gradkiln.jit.guards.holders import Entries, Holder, Items, holders_in
from gradkiln.jit.guards.memos import MEMOIZED
from gradkiln.jit.guards.namespaces import instance_dict
from gradkiln.jit.guards.objects import ObjectTable
from gradkiln.runtime.storage import Storage
from gradkiln.tensors.context import Trace
from gradkiln.tensors.torch_storage import rebind, storage_over
from gradkiln.tensors.torch_tensor import form_of

# The effect of these methods depends on what a container holds, although they return nothing of it.
_REARRANGING_METHODS = frozenset(["appendleft", "clear", "insert"])
# These keys stand for the end of a list or deque, and for all its items.
_END, _ALL = object(), object()


@dataclass(frozen=True, eq=False)
class Place:
    """An attribute, a variable, an item, or the end of a sequence."""

    holder: Holder
    key: Any

    @property
    def label(self) -> str:
        return self.holder.label.replace("{}", str(self.key))

    def get(self) -> Any:
        if isinstance(self.holder, Entries):
            return self.holder.get(self.key)
        items = self.holder.owner
        return items[self.key] if type(self.key) is int and self.key < len(items) else MISSING

    def put(self, value: Any) -> None:
        if isinstance(self.holder, Entries):
            self.holder.put(self.key, value)
        elif self.key is _END:
            self.holder.owner.extend(value)
        elif self.key is _ALL:
            self.holder.replace(value)
        else:
            self.holder.owner[self.key] = value


@dataclass(frozen=True, eq=False)
class Store:
    place: Place
    old: Any
    new: Any


def undo_stores(trace: Trace) -> list[Store]:
    """Undo and return the assignments of traced tensors to older objects, and the moves of those they replace."""
    objects = trace.observer.builder.objects
    changes = {store: list(leaks.tensors_under([store.new, store.place.key], objects)) for store in _changes(objects)}
    stores: list[Store] = []
    replaced: set[int] = set()
    while found := [
        store
        for store, tensors in changes.items()
        if any(isinstance(tensor, leaks.TRACED) or id(tensor) in replaced for tensor in tensors)
    ]:
        for store in found:
            del changes[store]
            replaced.update(map(id, _tensors_in(store.old, trees.is_batch)[1]))
        stores += found
    for store in stores:
        if isinstance(store.place.holder, Items):
            store.place.holder.restore()
        else:
            store.place.put(store.old)
    return stores


def _changes(objects: ObjectTable) -> Iterator[Store]:
    for holder in holders_in(objects):
        if isinstance(holder, Entries):
            yield from (Store(Place(holder, key), old, new) for key, old, new in holder.changes())
        elif holder.has_changed():
            yield from _changes_of_items(holder, objects)


def _changes_of_items(holder: Items, objects: ObjectTable) -> list[Store]:
    before, now = holder.before, list(holder.owner)
    if not isinstance(holder.owner, set) and (appended := _appended(holder, now)):
        return [Store(Place(holder, _END), MISSING, appended)]
    if len(now) == len(before) and isinstance(holder.owner, list):
        pairs = enumerate(zip(before, now, strict=True))
        stores = [Store(Place(holder, index), old, new) for index, (old, new) in pairs if new is not old]
        if all(any(True for _ in leaks.tensors_under([store.new], objects)) for store in stores):
            return stores
    return [Store(Place(holder, _ALL), MISSING, now)]


def _appended(holder: Items, now: list[Any]) -> list[Any]:
    """Return the items that have been appended, if nothing else has changed. A full deque drops its first ones."""
    before = holder.before
    is_full = isinstance(holder.owner, deque) and len(now) == holder.owner.maxlen
    for dropped in range(len(before) + 1 if is_full else 1):
        if len(now) > (kept := len(before) - dropped) and all(map(is_, before[dropped:], now)):
            return now[kept:]
    return []


class KeptTensors:
    """The tensors that one trace keeps in older objects. Creating this undoes their assignments."""

    def __init__(self, trace: Trace, state: TorchState) -> None:
        self._trace, self._state, self._stores = trace, state, undo_stores(trace)
        self._objects: ObjectTable = trace.observer.builder.objects
        self._guards: Guards = trace.observer.guards
        # The classes of the objects that are rebuilt after each run.
        self._rebuilt: set[type] = set()

    def encode_result(self, result: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
        return self._encode(result, convert, "the result")

    def encode_stores(self, convert: Callable[[torch.Tensor], Any]) -> list[tuple[pytree.Static, Any]]:
        """Return each place with the tree of its new value, and add the guards under which that can be repeated."""
        replaced = {id(x) for store in self._stores for x in _tensors_in(store.old, trees.is_batch)[1]}

        def convert_or_refer(tensor: torch.Tensor) -> Any:
            is_result = isinstance(tensor, TracedTensor) or (id(tensor) in replaced and not tensor.requires_grad)
            return convert(tensor) if is_result else trees.static(tensor)

        encoded = []
        for store in self._stores:
            place = store.place
            self._require_values([place.key], f"a key of {place.holder.label}")
            tree = self._encode(store.new, convert_or_refer, place.label)
            self._guard_arrangement(place)
            encoded.append((trees.static(_without_snapshot(place)), tree))
        if self._stores:  # The backward pass, which is traced later, may read the old tensors too.
            self._trace.observer.before_checks.append(self._follow_places)
        return encoded

    def check_native_objects(self) -> None:
        """Deal with the tensors that are kept where no assignment can be undone or repeated."""
        for owner, label, tensors in leaks.in_native_objects(self._objects):
            label = f"the cache of {label}" if type(owner) is MEMOIZED else label
            if not leaks.give_values(self._trace, tensors, label):
                raise leaks.error(label)

    def _encode(self, value: Any, convert: Callable[[torch.Tensor], Any], label: str) -> Any:
        def may_copy(part: Any) -> bool:
            if is_new := not self._objects.knows(part):
                self._rebuilt.add(type(part))
            return is_new

        def convert_array(array: Any) -> Any:
            if isinstance(array, torch.Tensor):
                return convert(array)
            return trees.static(array) if self._objects.knows(array) else trees.copied(array)

        tree = trees.encode(value, convert_array, may_copy, copies_all=True)
        for part in trees.statics_in(tree):
            self._require_values([part], f"a {type(part).__name__} in {label}")
        return tree

    def _require_values(self, values: list[Any], label: str) -> None:
        tensors = leaks.traced_under(values, self._objects)
        if tensors and not leaks.give_values(self._trace, tensors, label):
            raise leaks.error(label)

    def _guard_arrangement(self, place: Place) -> None:
        """Guard the other items of a container, if the assignment depends on them."""
        holder, guards = place.holder, self._guards
        if not self._objects.knows(holder.owner):
            return
        tracked = self._objects.track(holder.owner, holder.label)
        is_rearranged = any(path and path[0].key in _REARRANGING_METHODS for path, _ in tracked.followed)
        if tracked.container is None:
            return
        if isinstance(holder, Entries):
            if is_rearranged:
                guards.expect_contents(holder.label, dict.keys(holder.owner), tuple(holder.before))
        elif place.key is _ALL or (is_rearranged and isinstance(holder.owner, deque)):
            tracked.container.guard_all(guards)
        elif is_rearranged or place.key is not _END:
            tracked.container.guard_length(guards)

    def _follow_places(self) -> None:
        """Let the program stay valid when a place holds the value of an earlier call in place of its old one."""
        trace, state, guards = self._trace, self._state, self._guards
        held = [(holder.owner, holder.old_values()) for holder in holders_in(self._objects)]
        held += [(x.value, list(x.value)) for x in self._objects if issubclass(type(x.value), tuple)]
        references = Counter(id(value) for _, values in held for value in values)
        contents = {id(owner): values for owner, values in held}
        changed = {id(store.place.holder.owner) for store in self._stores}
        for store in self._stores:
            own = _references_within(store.old, contents, references)
            # An object that is also known under another name must stay what that name refers to.
            shared = frozenset(key for key, count in own.items() if references[key] > count or key in changed)
            may_copy = partial(_is_taken_apart, frozenset(self._rebuilt), shared)
            take_apart = partial(_tensors_in, may_copy=may_copy, shared=shared)
            form, tensors = take_apart(store.old)
            if len({*map(id, tensors)}) < len(tensors):
                continue
            read = [x for x in tensors if x in state]
            if not (tensors or may_copy(store.old)) or not all(map(self._may_rebind, read)):
                continue
            assumed = [(form_of(x), _make_private(trace, state, x) if x in state else None) for x in tensors]
            if (id(store.old) not in shared and guards.forget(store.old)) or read:
                holds = partial(_follow, _without_snapshot(store.place), take_apart, form, assumed)
                guards.expect("a tensor that the function keeps", holds)

    def _may_rebind(self, tensor: torch.Tensor) -> bool:
        storage = self._state.add(tensor)._storage
        return not (tensor.requires_grad or storage in self._trace.writes or storage in self._guards.pinned)


def _references_within(root: Any, contents: dict[int, list[Any]], references: Counter[int]) -> Counter[int]:
    """Count, by id, the references from a place to its value, and from the objects that only that value leads to."""
    own, pending = Counter[int](), [root]
    while pending:
        value = pending.pop()
        own[id(value)] += 1
        if own[id(value)] == references[id(value)] and not isinstance(value, torch.Tensor):
            pending += [*contents.get(id(value), ()), *contents.get(id(instance_dict(value)), ())]
    return own


def _without_snapshot(place: Place) -> Place:
    """Return a place that does not keep its holder's old values alive."""
    return Place(replace(place.holder, before=type(place.holder.before)()), place.key)  # type: ignore[arg-type]


def _is_taken_apart(kinds: frozenset[type], shared: frozenset[int], value: Any) -> bool:
    return id(value) not in shared and (trees.is_batch(value) or type(value) in kinds)


def _tensors_in(
    value: Any, may_copy: Callable[[Any], bool], shared: frozenset[int] = frozenset()
) -> tuple[Any, list[torch.Tensor]]:
    """Return what a value is like apart from its tensors, and those tensors. The ids in `shared` count as constants."""
    tensors: list[torch.Tensor] = []

    def convert(array: Any) -> Any:
        if not isinstance(array, torch.Tensor) or id(array) in shared:
            return trees.static(array)
        tensors.append(array)
        return trees.static(torch.Tensor)

    try:
        structure, leaves = pytree.flatten(trees.encode(value, convert, may_copy))
    except DTypeError:  # The value refers to itself, and so is taken as a whole.
        return trees.static(value), []
    return (structure, [(type(leaf), leaf) for leaf in leaves]), tensors


def _make_private(trace: Trace, state: TorchState, source: torch.Tensor) -> Storage:
    """Give the program a storage of its own for a tensor, since other programs must not follow this one's place."""
    shared, private = state.remove(source)._storage, storage_over(source, "buffer")
    if shared in trace.states:
        trace.states[private] = trace.states.pop(shared)
    return private


def _follow(
    place: Place, take_apart: Callable[[Any], Any], form: Any, assumed: list[tuple[Any, Storage | None]]
) -> bool:
    """Return whether a place holds a value like its old one, and bind the program's storages to the new tensors."""
    now, tensors = take_apart(place.get())
    if now != form or len(tensors) != len(assumed):
        return False
    for tensor, (tensor_form, storage) in zip(tensors, assumed, strict=True):
        if storage is not None:
            if form_of(tensor) != tensor_form or tensor.requires_grad:
                return False
            rebind(storage, tensor)
    return True
