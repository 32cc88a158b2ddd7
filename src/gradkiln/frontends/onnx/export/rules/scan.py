"""Rules that lower `gk.scan` to Scan. With lengths, Scan runs every step and finished rows keep their state."""

from gradkiln._dtypes import boolean, int64
from gradkiln.frontends.onnx.export.ir import OnnxNode, OnnxValue, Subgraph, arange, emit, literal
from gradkiln.frontends.onnx.export.rules.common import ValueMap, is_a, op_of, reshaped, rule, shaped
from gradkiln.frontends.onnx.export.rules.elementwise import emit_where
from gradkiln.graph import recurrence
from gradkiln.graph.node import Node
from gradkiln.ops.scan import At


def _body(loop: OnnxNode) -> Subgraph:
    assert loop.body is not None
    return loop.body


def _add_scan_input(loop: OnnxNode, stack: OnnxValue, like: Node) -> OnnxValue:
    """Add `stack` as a scan input, and return the body input that receives its slice at each step."""
    loop.inputs.append(stack)
    _body(loop).inputs.append(OnnxValue(like.dtype, like.shape, body=loop.body))
    return _body(loop).inputs[-1]


def _add_output(loop: OnnxNode, value: OnnxValue, like: Node) -> OnnxValue:
    _body(loop).outputs.append(value)
    return loop.result(like.dtype)


@rule(recurrence.LoopStep)
def _step(lowered: ValueMap, node: Node) -> OnnxValue:
    loop = lowered.loops[node] = OnnxNode("Scan", [], body=Subgraph())
    # Scan has no step counter, so a Range becomes a scan input, unless the step is used only to slice the inputs.
    sliced = [user for user in lowered.users[node] if is_a(user, At) and _is_scanned(lowered, user)]
    counted = [
        x
        for x in lowered.users[node]
        if x not in sliced and not (is_a(x, recurrence.Carried) or is_a(x, recurrence.End))
    ]
    if sliced and not counted and not node.inputs:
        return OnnxValue(int64, (), body=loop.body)
    return _add_scan_input(loop, arange(op_of(node).count), node)


def _is_scanned(lowered: ValueMap, at: Node) -> bool:
    """Return whether `at` reads the current step of a tensor from outside the loop, which Scan can slice itself."""
    stack, step = at.inputs
    return isinstance(step.op, recurrence.LoopStep) and step not in lowered.scopes.of(stack)


@rule(At)
def _at(lowered: ValueMap, node: Node) -> OnnxValue:
    stack, step = node.inputs
    if _is_scanned(lowered, node):
        return _add_scan_input(lowered.loops[step], lowered[stack], node)
    return emit("Gather", lowered[stack], lowered[step], axis=0)


@rule(recurrence.Carried)
def _carried(lowered: ValueMap, node: Node) -> OnnxValue:
    return OnnxValue(node.dtype, node.shape, body=lowered.loops[node.inputs[1]].body)


def _states(end: Node) -> list[Node]:
    return list(recurrence.states_of(end))


def _running(lowered: ValueMap, step: Node, state: Node) -> OnnxValue:
    """Return whether the sequences are still within their lengths, in a shape that broadcasts to the state."""
    lengths, rows = lowered[step.inputs[0]], op_of(state).rows
    if rows is None:
        lengths = shaped(emit("ReduceMax", lengths, keepdims=0), ())
    else:
        lengths = reshaped(lengths, (*step.inputs[0].shape, *[1] * (len(state.shape) - rows - 1)))
    return OnnxNode("Less", [lowered[step], lengths]).result(boolean, lengths.shape)


@rule(recurrence.End)
def _end(lowered: ValueMap, node: Node) -> OnnxValue:
    step, states = node.inputs[0], _states(node)
    loop, reverse = lowered.loops[step], op_of(step).reverse
    loop.attributes = {"states": len(states), "reverse": reverse}
    loop.inputs[:0] = [lowered[state.inputs[0]] for state in states]
    _body(loop).inputs[:0] = [lowered[state] for state in states]
    for state, following in zip(states, node.inputs[len(states) + 1 :], strict=True):
        value = lowered[following]
        if step.inputs:  # the loop has lengths
            value = emit_where(_running(lowered, step, state), value, lowered[state])
        _add_output(loop, value, state)
    return OnnxValue(int64, ())


@rule(recurrence.Final)
def _final(lowered: ValueMap, node: Node) -> OnnxValue:
    state, end = node.inputs
    return lowered.loops[end.inputs[0]].outputs[_states(end).index(state)]


@rule(recurrence.Stacked, recurrence.Total)
def _stacked(lowered: ValueMap, node: Node) -> OnnxValue:
    value, end = node.inputs
    stack = _add_output(lowered.loops[end.inputs[0]], lowered[value], value)
    return stack if is_a(node, recurrence.Stacked) else emit("ReduceSum", stack, literal([0]), keepdims=0)
