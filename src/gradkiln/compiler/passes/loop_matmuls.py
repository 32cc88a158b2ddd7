"""Restructures the matmuls in a loop, so that each can take the element-wise work after it as its epilogue."""

import itertools
from collections import Counter, defaultdict
from functools import reduce

from gradkiln.compiler.passes.hoist import stateless_part
from gradkiln.graph.node import Node
from gradkiln.graph.recurrence import Carried, Final, Loop, carried, final
from gradkiln.ops import elementwise as ew
from gradkiln.ops.concatenation import MAX_PARTS, concatenate, parts_of
from gradkiln.ops.constants import fill, filled_with
from gradkiln.ops.gates import gates
from gradkiln.ops.matmul import Matmul, matmul
from gradkiln.ops.views import Slice, take_range
from gradkiln.sizes.ranges import between

# *Gates* are products of one matrix with several weights, as in an LSTM. One kernel holds all their accumulators.
_MAX_MERGED_GATES = 6


def _is_dense_layer(loop: Loop, node: Node) -> bool:
    """Return whether the node multiplies a matrix of this loop by loop-invariant weights."""
    is_product = type(node.op) is Matmul and len(node.shape) == 2
    return is_product and loop.scopes.innermost(node) is loop.step and node.inputs[1] not in loop


def split_operands(loop: Loop) -> list[Node]:
    """Split `cat([x, h]) @ w` into two matmuls, so that the one that reads `x` can be hoisted out of the loop."""
    stateless = stateless_part(loop, loop.body())

    def rule(node: Node, original: Node) -> Node:
        if not _is_dense_layer(loop, original):
            return node
        hoistable = [part in stateless or part not in loop for part in parts_of(original.inputs[0], 1).values()]
        products = []
        labelled = zip(hoistable, parts_of(node.inputs[0], 1).items(), strict=True)
        for _, run in itertools.groupby(labelled, lambda pair: pair[0]):
            ranges, parts = zip(*(item for _, item in run), strict=True)
            weights = take_range(node.inputs[1], 0, between(ranges[0].start, ranges[-1].stop))
            products.append(matmul(concatenate(parts, 1), weights))
        return reduce(ew.add, products)

    return loop.rebuilt(rule, loop.states, loop.results)


def _columns_taken(node: Node) -> range | None:
    found = node.op.single_axis_range(node) if isinstance(node.op, Slice) and len(node.shape) == 2 else None
    return found[1] if found and found[0] == 1 and isinstance(found[1], range) else None


def split_gates(loop: Loop) -> list[Node]:
    """Split a matmul that is used only in ranges of columns, as after `chunk`, into one matmul for each range."""
    body = loop.body()
    stateless, roots = stateless_part(loop, body), set(loop.roots)
    # Find the column ranges that each node's users need, looking through element-wise work. None means all columns.
    needed: dict[Node, set[range | None]] = defaultdict(set, {root: {None} for root in roots})
    for node in reversed(body):
        taken, used = _columns_taken(node), needed[node]
        for operand in node.inputs:
            if taken is not None:
                shifted = {taken[run.start : run.stop] for run in used if run is not None}
                needed[operand] |= {taken} if None in used else shifted
            else:
                needed[operand] |= used if isinstance(node.op, ew.Pointwise) else {None}

    split: dict[Node, dict[range, Node]] = {}

    def columns(original: Node, copy: Node, run: range) -> Node:
        return split[original][run] if original in split else take_range(copy, 1, run)

    def rule(node: Node, original: Node) -> Node:
        taken, used = _columns_taken(node), sorted(filter(None, needed[original]), key=lambda run: run.start)
        follows_split = any(operand in split for operand in original.inputs)
        if None in needed[original]:
            return columns(original.inputs[0], node.inputs[0], taken) if taken and follows_split else node
        if _is_dense_layer(loop, original) and original not in stateless:
            if len(used) <= MAX_PARTS and all(a.stop <= b.start for a, b in itertools.pairwise(used)):
                split[original] = {run: matmul(node.inputs[0], take_range(node.inputs[1], 1, run)) for run in used}
        elif taken and follows_split:
            split[original] = {run: split[original.inputs[0]][taken[run.start : run.stop]] for run in used}
        elif follows_split:
            operands = list(zip(original.inputs, node.inputs, strict=True))
            split[original] = {
                run: Node(node.op, [columns(*x, run) for x in operands], (node.shape[0], len(run)), node.dtype)
                for run in used
            }
        return node

    return loop.rebuilt(rule, loop.states, loop.results)


def rotate_loop(loop: Loop) -> list[Node]:
    """Move a matmul that ends a step, as in a gradient's `state = a @ w + b`, to the start of the next step.

    The loop then carries `a` and `b`, and the matmul can fuse with the element-wise work that follows it.
    """
    body = loop.body()
    inside = set(body)
    uses = Counter([*(x for node in body for x in node.inputs if x in inside), *loop.states.values()])
    uses.update(result.inputs[0] for result in loop.results)
    saved = {result.inputs[0] for result in loop.results if not isinstance(result.op, Final)}
    states, on_entry, on_exit = {}, {}, {}

    def can_defer(term: Node) -> bool:
        parts = parts_of(term.inputs[0], 1).values() if uses[term] == 1 and _is_dense_layer(loop, term) else [None]
        return all(part is not None and part in loop and not isinstance(part.op, Carried) for part in parts)

    for state, value in loop.states.items():
        assert isinstance(state.op, Carried)
        terms, pending = [], [value]
        while pending:
            term = pending.pop()
            if term.op is ew.add and uses[term] == 1:
                pending += term.inputs
            else:
                terms.append(term)
        products = [term for term in terms if can_defer(term)]
        parts = [part for product in products for part in parts_of(product.inputs[0], 1).values()]
        if not 0 < len(parts) <= MAX_PARTS or state in saved:
            states[state] = value
            continue
        weights = concatenate([product.inputs[1] for product in products], 0)
        new_states = {carried(fill(0, part.shape, part.dtype), loop.step, state.op.rows): part for part in parts}
        on_entry[state] = matmul(concatenate(list(new_states), 1), weights)
        on_exit[state] = matmul(concatenate([final(part, loop.end) for part in new_states], 1), weights)
        rest = [term for term in terms if term not in products]
        if rest or filled_with(state.inputs[0]) != 0:
            remainder = carried(state.inputs[0], loop.step, state.op.rows)
            new_states[remainder] = reduce(ew.add, rest or [fill(0, state.shape, state.dtype)])
            on_entry[state] = ew.add(on_entry[state], remainder)
            on_exit[state] = ew.add(on_exit[state], final(remainder, loop.end))
        states.update(new_states)

    results = [on_exit.get(result.inputs[0], result) for result in loop.results]
    return loop.rebuilt(lambda node, original: on_entry.get(original, node), states, results)


def merge_gates(loop: Loop) -> list[Node]:
    """Merge the matmuls of one matrix with weights of equal shape into one `Gates` operator."""
    siblings = defaultdict(list)
    for node in loop.body():
        if _is_dense_layer(loop, node):
            siblings[node.inputs[0], node.shape].append(node)
    merged: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        if _is_dense_layer(loop, original) and original not in merged:
            group = [x for x in siblings[original.inputs[0], node.shape] if x not in merged][:_MAX_MERGED_GATES]
            parts = list(parts_of(node.inputs[0], 1).values())
            merged.update(zip(group, gates(parts, [x.inputs[1] for x in group]), strict=True))
        return merged.get(original, node)

    return loop.rebuilt(rule, loop.states, loop.results)
