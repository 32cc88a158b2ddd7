"""Decides from its trace whether a function's batch can be split."""

from collections.abc import Mapping, Sequence
from typing import Any

from gradkiln.distributed.batch_axes import holds_for_any_rows, used_as_values
from gradkiln.distributed.mixing import find_mixing, follow_samples, may_pick_samples, sample_axes
from gradkiln.distributed.shard import Shard
from gradkiln.graph.concrete import concrete_copies
from gradkiln.graph.node import Node, ancestors
from gradkiln.ops.batch_split import cannot_split
from gradkiln.ops.constants import Iota
from gradkiln.ops.indexing import Gather
from gradkiln.sizes.evaluation import compiled, source_for
from gradkiln.sizes.scope import SizeScope
from gradkiln.sizes.size import Size, substituted

# In a smaller batch some mixing does not show: a flip of one sample changes nothing, and two are each other's roll.
_MIN_FOLLOWED_ROWS = 4
# Another symbol may be doubled this often, which is enough for the strides of a convolutional network.
_MAX_DOUBLINGS = 6


def require_splittable(shard: Shard, outputs: Mapping[int, Node], writes: Sequence[Node]) -> None:
    """Raise if shards would give other results than the global batch. Pin the batch if its axis cannot be told."""
    assert shard.scope is not None
    traced, batch_axes, roots = shard.scope.traced, shard.scope.batch_axes, [*outputs.values(), *writes]
    batch = traced.batch
    assert batch is not None
    is_regular = holds_for_any_rows(roots, traced)
    if traced.is_batch_revealed and not is_regular:  # As after a loop over `range(len(x))`.
        pin_batch(traced)
    values = _telling_values(roots, traced)
    if is_regular and not traced.is_batch_revealed:
        values[batch] = max(values[batch], _MIN_FOLLOWED_ROWS)

    def value_of(number: Any) -> Any:
        return substituted(number, values) if type(number) is Size and number.scope is traced else number.value

    copies = concrete_copies([*roots, *shard.inputs], value_of)
    copied_roots = [copies[node] for node in roots]
    states = follow_samples({copies[node]: axis for node, axis in shard.inputs.items()}, values[batch], copied_roots)
    # After `x.view(32, -1)` on 32 rows, the samples lie along the first axis, but the second has the symbol.
    if any(not sample_axes(states.get(copy)) <= set(batch_axes(node.shape)) for node, copy in copies.items()):
        pin_batch(traced)

    local = shard.local_nodes(roots)
    for number, node in outputs.items():
        if len(axes := batch_axes(node.shape)) > 1:
            raise cannot_split(f"a result of shape {node.shape} has the batch along more than one axis")
        if not axes and node in local:
            raise cannot_split(f"result {number}, of shape {node.shape}, has no batch axis but differs between shards")
    if mixing := find_mixing(states, values[batch], copied_roots[: len(outputs)], copied_roots):
        raise cannot_split(mixing)

    def picks_samples(node: Node) -> bool:
        assert isinstance(node.op, Gather)
        return traced.has_batch(node.inputs[0].shape[node.op.axis]) or may_pick_samples(states, copies[node])

    used = used_as_values(roots, picks_samples)
    if any(isinstance(node.op, Iota) and traced.has_batch(node.shape[node.op.axis]) for node in used):
        raise cannot_split(
            "the function numbers its samples, as with arange(len(x)), and each shard would count from zero "
            "(pass the numbers as an argument)"
        )
    if not used.isdisjoint(shard.integers):
        raise cannot_split("the size of the batch is used in integer arithmetic with a tensor (use a float)")


def _telling_values(roots: Sequence[Node], traced: SizeScope) -> dict[str, int]:
    """Return values of the symbols that the guards admit, at which few axes have length 1. The batch keeps its own.

    Such an axis hides mixing that the same program does at other lengths, as in `x.reshape(x.shape[1], len(x))`.
    """
    values = {name: symbol.value for name, symbol in traced.symbols.items()}
    found: list[Any] = [size for node in ancestors(roots) for size in node.shape]
    sizes = {id(size): size for size in found if type(size) is Size and size.scope is traced}.values()
    if not any(size.value == 1 and not traced.has_batch(size) for size in sizes):
        return values
    evaluate = compiled(source_for(traced, sizes, [guard[:3] for guard in traced.guards.values()]))

    def ones_at(option: dict[str, int]) -> int:
        lengths = evaluate(*option.values())
        return len(sizes) + 1 if lengths is None else lengths.count(1)

    for name in (name for name in traced.symbols if name != traced.batch):
        options = (min(values[name] << n, traced.ranges[name][1]) for n in range(_MAX_DOUBLINGS + 1))
        values = min([values | {name: option} for option in options], key=ones_at)
    return values


def pin_batch(traced: SizeScope) -> None:
    """Abandon the trace. The next one has no symbol for the batch, which is then not split."""
    assert traced.batch is not None
    traced.pin(traced.symbols[traced.batch])
