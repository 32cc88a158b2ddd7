"""Moves matmuls and convolutions out of a loop, where the products of all steps become one large product.

Products that read no loop state, such as input projections, are hoisted before the loop. Those that feed no loop state,
such as weight gradients, sink after it. Element-wise work stays in the loop, where its operands are in cache.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache, partial

from gradkiln._dtypes import arithmetic_type
from gradkiln.graph.node import Node, ancestors, attributed_to
from gradkiln.graph.recurrence import Final, Loop, Stacked, carried, final, stacked
from gradkiln.ops import elementwise as ew
from gradkiln.ops.concatenation import Concatenate, concatenate
from gradkiln.ops.constants import fill, filled_with, iota
from gradkiln.ops.convolution import Convolution, ConvolutionDataGradient, ConvolutionWeightGradient
from gradkiln.ops.indexing import Gather, Scatter
from gradkiln.ops.matmul import Matmul, matmul
from gradkiln.ops.ragged import PackedRows
from gradkiln.ops.reduction import Reduce, reduce
from gradkiln.ops.scan import At, RowAxes, Running, at_step, steps_per_element, trip_count, zero_where_not_run
from gradkiln.ops.views import Embed, Expand, Flip, Permute, Reshape, Slice, expand, permute, reshape, swap_axes
from gradkiln.sizes.dims import typical

# These operators can be applied to all steps at once, on *stacks*: arrays with a leading axis of steps.
_UNWEIGHTED = ew.Pointwise | Reshape | Expand | Permute | Flip | Reduce | Slice | Embed | Concatenate | Gather
# These operators can be stacked only if their second operand, the weights, is loop-invariant.
_WEIGHTED = Matmul | Convolution | ConvolutionDataGradient
# These operators only move elements, so they commute with the sum over steps.
_LINEAR = Reshape | Expand | Permute | Flip | Embed | Concatenate
# Hoisting trades memory for speed. A product stays in the loop, as in inference on long sequences, if its stack would
# exceed both this size and this multiple of the loop's inputs and results.
_MAX_SMALL_STACK_BYTES, _MAX_STACK_GROWTH = 64 << 20, 2


def _can_stack(loop: Loop, node: Node) -> bool:
    has_fixed_weights = isinstance(node.op, _WEIGHTED) and len(node.inputs) == 2 and node.inputs[1] not in loop
    return (has_fixed_weights or isinstance(node.op, _UNWEIGHTED)) and loop.scopes.innermost(node) is loop.step


def stateless_part(loop: Loop, body: Iterable[Node]) -> set[Node]:
    """Return the nodes that can be computed for all steps before the loop."""
    found = {loop.step}
    for node in body:
        if _is_input(loop, node) or (_can_stack(loop, node) and all(x in found or x not in loop for x in node.inputs)):
            found.add(node)
    return found


def _is_input(loop: Loop, node: Node) -> bool:
    return isinstance(node.op, At) and node.inputs[1] is loop.step and node.inputs[0] not in loop


def _running_rows(loop: Loop, batch: int, rows: int | None) -> PackedRows:
    """Order the (step, row) pairs of a ragged loop, with the running ones first."""
    return PackedRows(ew.less(iota((loop.count, batch), 0), steps_per_element(loop.step, (batch,), rows)))


def hoist(loop: Loop) -> list[Node]:
    return _Hoister(loop).run()


class _Hoister:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._states = loop, loop.live_states()
        self._body = body = loop.body([*self._states.values(), *(result.inputs[0] for result in loop.results)])
        self._rows, self._stateless = RowAxes(loop.step, body), stateless_part(loop, body)
        self._stacks: dict[Node, Node] = {}
        self._packed_rows = cache(partial(_running_rows, loop))
        products = (node for node in body if node in self._stateless and isinstance(node.op, _WEIGHTED))
        kept = sum(x.typical_nbytes for x in [*loop.results, *(x.inputs[0] for x in body if _is_input(loop, x))])
        max_bytes = max(_MAX_SMALL_STACK_BYTES, _MAX_STACK_GROWTH * kept)
        self._hoisted = {x for x in products if typical(loop.count * x.nbytes) <= max_bytes}
        self._feeds_states = set(ancestors(self._states.values(), lambda x: x in loop and x not in self._hoisted))
        # The products that feed no loop state, and the nodes computed from them.
        self._sunk: set[Node] = set()
        for node in body:
            is_product = node.op.flops(node) or _summed_axes(node)
            if node not in self._feeds_states and (is_product or self._sunk.intersection(node.inputs)):
                self._sunk.add(node)

    def run(self) -> list[Node]:
        loop = self._loop
        self._compute_stacks(loop.body(self._hoisted))
        inputs = {node: at_step(self._stacks[node], loop.step, self._rows.axes.get(node)) for node in self._hoisted}
        results = []
        for result in loop.results:
            rebuild = self._stack if isinstance(result.op, Stacked) else self._total
            with attributed_to(result.origin):
                results.append(result if isinstance(result.op, Final) else rebuild(result.inputs[0]))
        return loop.rebuilt(lambda node, original: inputs.get(original, node), self._states, results)

    def _stack(self, value: Node) -> Node:
        loop = self._loop
        self._compute_stacks(ancestors([value], lambda x: x in loop and x not in self._stacks and self._sinks(x)))
        if value not in loop:
            return expand(value, (loop.count, *value.shape))
        return self._stacks.get(value) or self._stacks.setdefault(value, stacked(value, loop.end))

    def _sinks(self, node: Node) -> bool:
        """Return whether the node's stack is better computed from its operands' stacks than saved by the loop."""
        if node is self._loop.step or _is_input(self._loop, node):
            return True
        if not _can_stack(self._loop, node):
            return False
        if isinstance(node.op, _LINEAR | Running | ew.Widen) or node in self._sunk:
            return True
        return node in self._stateless and (node.op.is_view or node not in self._feeds_states)

    def _compute_stacks(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            with attributed_to(node.origin):
                self._stacks[node] = self._stacks.get(node) or self._stack_from_operands(node)

    def _stack_from_operands(self, node: Node) -> Node:
        loop, rows = self._loop, self._rows.axes.get(node)
        if node is loop.step:
            return iota((loop.count,), 0)
        if _is_input(loop, node):
            return node.inputs[0]
        if not isinstance(node.op, _WEIGHTED):
            return _unweighted_stack(node, list(map(self._stack, node.inputs)))
        stack = self._stack(node.inputs[0])
        if loop.step.inputs and isinstance(node.op, Matmul) and len(node.shape) == 2 and not rows:
            return self._packed_rows(node.shape[0], rows).matmul(stack, node.inputs[1])
        return _weighted_stack(node, stack)

    def _total(self, value: Node) -> Node:
        loop, op = self._loop, value.op
        if value not in loop:
            return ew.mul(value, ew.cast(trip_count(loop.step), value.dtype))
        with attributed_to(value.origin):
            if value in self._sunk and _summed_axes(value):
                return self._total_of_products(value)
            is_sum = isinstance(op, Reduce) and op.kind == "sum"
            distributes = op in (ew.add, ew.sub, ew.neg) or isinstance(op, Slice | ew.Cast)
            commutes = isinstance(op, _LINEAR) or is_sum or (distributes and value in self._sunk)
            if commutes and all(x.dtype.kind == "f" for x in value.inputs):
                return value.with_inputs(list(map(self._total, value.inputs)))
            return self._accumulate(*self._unmasked(value))

    def _unmasked(self, value: Node) -> tuple[Node, int | None]:
        """Return a value whose sum over its running rows equals the sum of `value`, and its axis of rows."""
        if isinstance(value.op, Running) and filled_with(value.inputs[2]) == 0 and value.inputs[1] in self._rows.axes:
            return value.inputs[1], self._rows.axes[value.inputs[1]]
        return value, None

    def _total_of_products(self, node: Node) -> Node:
        step = self._loop.step
        if step.inputs and isinstance(node.op, Matmul) and len(node.shape) == 2:
            (left, left_rows), (right, right_rows) = map(self._unmasked, node.inputs)
            if (left_rows, right_rows) in ((1, 0), (None, None)):  # Rows, if any, are the contracted axis.
                packed = self._packed_rows(right.shape[0], right_rows)
                return packed.weight_gradient(swap_axes(self._stack(left)), self._stack(right))
        return _sum_over_steps(node, [zero_where_not_run(self._stack(x), step, None) for x in node.inputs])

    def _accumulate(self, value: Node, rows: int | None) -> Node:
        loop, wide = self._loop, arithmetic_type(value.dtype)
        if isinstance(value.op, Concatenate) and all(self._rows.axes.get(x) == rows for x in value.inputs):
            return concatenate([self._accumulate(x, rows) for x in value.inputs], value.op.axis)
        if value in self._stateless and value not in self._feeds_states:
            terms = ew.widened(zero_where_not_run(self._stack(value), loop.step, rows))
            return ew.cast(reshape(reduce("sum", terms, [0]), value.shape), value.dtype)
        state = carried(fill(0, value.shape, wide), loop.step, rows)
        self._states[state] = ew.add(state, ew.widened(value))
        return ew.cast(final(state, loop.end), value.dtype)


def _unweighted_stack(node: Node, stacks: Sequence[Node]) -> Node:
    """Apply an operator without weights to the stacks of its operands, shifting its axes by one."""
    op = node.op
    if isinstance(op, Permute):
        op = Permute((0, *(axis + 1 for axis in op.axes)))
    elif isinstance(op, Flip | Reduce):
        op = replace(op, axes=tuple(axis + 1 for axis in op.axes))
    elif isinstance(op, Slice | Embed):
        op = replace(op, starts=(0, *op.starts), steps=(1, *op.steps))
    elif isinstance(op, Concatenate | Gather):
        op = replace(op, axis=op.axis + 1)
    return Node(op, stacks, (stacks[0].shape[0], *node.shape), node.dtype)


def _weighted_stack(node: Node, stack: Node) -> Node:
    op, weights = node.op, node.inputs[1]
    if not isinstance(op, Convolution | ConvolutionDataGradient):
        return matmul(stack, weights)
    images = _merge_steps_into(stack, 0)
    result = Node(replace(op, batch=images.shape[0]), [images, weights], (images.shape[0], *node.shape[1:]), node.dtype)
    return reshape(result, (stack.shape[0], *node.shape))


def _summed_axes(node: Node) -> tuple[int, int] | None:
    """Return the contracted axis of each operand, if the node sums along one axis of each of two operands."""
    if type(node.op) is Matmul:
        left, right = (len(x.shape) for x in node.inputs)
        return (left - 1, right - 2) if left == right else None
    if isinstance(node.op, Scatter) and node.op.kind == "sum":
        return node.op.axis, node.op.axis
    return (0, 0) if isinstance(node.op, ConvolutionWeightGradient) else None


def _sum_over_steps(node: Node, stacks: Sequence[Node]) -> Node:
    """Return the sum of a contraction over all steps, as one longer contraction."""
    operands, op = list(map(_merge_steps_into, stacks, _summed_axes(node) or ())), node.op
    if isinstance(op, ConvolutionWeightGradient):
        op = replace(op, batch=operands[0].shape[0])
    return Node(op, operands, node.shape, node.dtype)


def _merge_steps_into(stack: Node, axis: int) -> Node:
    """Merge the leading axis of steps into `axis` of the stacked values."""
    count, *shape = stack.shape
    shape[axis] *= count
    return reshape(permute(stack, (*range(1, axis + 1), 0, *range(axis + 1, len(stack.shape)))), shape)
