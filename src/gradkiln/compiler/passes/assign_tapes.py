"""Assigns each of a loop's states and stacked results a tape: a buffer with slots for the steps (see ops/tapes.py).

Step `t` reads a state from slot `t` and writes it to slot `t + 1`; a reverse loop does the opposite. So the two ends of
a row's sequence are in slot 0 and in the slot whose index is the row's length.
"""

from collections import Counter
from typing import NamedTuple

from gradkiln._dtypes import int64
from gradkiln.graph.node import Node, attributed_to, substitute
from gradkiln.graph.recurrence import Final, Loop, step_operator, with_steps_outermost
from gradkiln.ops import elementwise as ew
from gradkiln.ops.constants import fill, iota
from gradkiln.ops.indexing import gather
from gradkiln.ops.ordering import argsort
from gradkiln.ops.reduction import reduce
from gradkiln.ops.scan import RowAxes, is_running, steps_per_element, trip_count
from gradkiln.ops.tapes import FinishedTape, Get, Put, Repeat, Tape
from gradkiln.ops.views import copy, reshape, take_range
from gradkiln.sizes.ranges import counted


def assign_tapes(loop: Loop) -> list[Node]:
    return _TapeAssigner(loop).run()


class _Location(NamedTuple):
    """A tape, the slot that step 0 uses, and the state that the tape carries, if any."""

    tape: Node
    shift: int
    state: Node | None = None


class _TapeAssigner:
    def __init__(self, loop: Loop) -> None:
        self._loop, self._step, self._body = loop, loop.step, loop.body()
        self._reverse, self._rows = loop.reverse, RowAxes(loop.step, self._body).axes
        self._saved = dict.fromkeys(x.inputs[0] for x in loop.results if not isinstance(x.op, Final))
        self._uses = Counter([*(x for node in self._body for x in node.inputs), *loop.states.values()])
        # `_locations` says where each value is stored and read. `_copies` lists any further places it is written to.
        self._locations: dict[Node, _Location] = {}
        self._copies: dict[_Location, Node] = {}
        self._gets: dict[Node, Node] = {}
        self._puts: list[Node] = []

    def run(self) -> list[Node]:
        loop, step = self._loop, self._step
        for state, value in loop.states.items():
            self._carry(state, value)
        for value in self._saved:
            if value not in self._locations:
                self._locations[value] = location = _Location(self._tape(value, loop.count), 0)
                if value not in loop or value is step:
                    self._copies[location] = value

        def rule(node: Node, original: Node) -> Node:
            return self._put(self._locations[original], node) if original in self._locations else node

        copied = substitute(self._copies.values(), self._body, rule, {step: step, **self._gets})
        for location, value in zip(self._copies, copied, strict=True):
            self._put(location, value)
        end = Node(Repeat(), [step, copy(trip_count(step)), *_running_rows(step), *self._puts], (), int64)
        tapes = {x: Node(FinishedTape(), [x, end], x.shape, x.dtype) for x, *_ in self._locations.values()}
        return [self._result(result, tapes[self._locations[result.inputs[0]].tape]) for result in loop.results]

    def _tape(self, value: Node, slots: int) -> Node:
        enclosing = sorted(self._loop.scopes.of(self._loop.end), key=lambda step: step.serial)
        order = with_steps_outermost(value.layout)
        return Node(Tape(order), enclosing, (slots, *value.shape), value.dtype, order)

    def _lengths(self, state: Node) -> Node:
        return steps_per_element(self._step, state.shape, self._rows.get(state))

    def _carry(self, state: Node, value: Node) -> None:
        loop, rows = self._loop, self._rows.get(state)
        computed_here = value in loop and value is not self._step and value not in loop.states
        on_state_tape = computed_here and value not in self._locations and self._rows.get(value) == rows
        if state in self._saved or (on_state_tape and value in self._saved):
            slots = loop.count + 1
        else:
            # Unsaved state is double-buffered, unless it is updated element by element in place, like a running sum.
            in_place = on_state_tape and isinstance(value.op, ew.Pointwise) and state in value.inputs
            slots = 1 if in_place and self._uses[state] == 1 else 2
        tape, start = self._tape(value, slots), self._lengths(state) if self._reverse else fill(0, (), int64)
        self._puts.append(Node(Put(0, None), [tape, start, state.inputs[0]], state.shape, state.dtype))
        self._locations[state] = _Location(tape, int(self._reverse), state)
        self._gets[state] = Node(Get(int(self._reverse), rows), [tape, self._step], state.shape, state.dtype)
        leaving = _Location(tape, int(not self._reverse), state)
        if on_state_tape:
            self._locations[value] = leaving
        else:
            self._copies[leaving] = value

    def _put(self, location: _Location, value: Node) -> Node:
        tape, shift, state = location
        rows = self._rows.get(state) if state else None
        with attributed_to(value.origin if value in self._loop else self._loop.end.origin):
            if state and rows is not None and (self._reverse or tape.shape[0] != self._loop.count + 1):
                # A kernel may also compute rows that are not running. They must keep their initial or final state.
                kept = state.inputs[0] if self._reverse else self._gets[state]
                value = ew.where(is_running(self._step, state.shape, rows), value, kept)
            self._puts.append(Node(Put(shift, rows), [tape, self._step, value], value.shape, value.dtype))
        return self._puts[-1]

    def _result(self, result: Node, tape: Node) -> Node:
        value, count, slots = result.inputs[0], self._loop.count, tape.shape[0]
        if not isinstance(result.op, Final):
            shift = self._locations[value].shift
            return take_range(tape, 0, counted(shift, count))
        if self._reverse or slots == 1 or not self._step.inputs:
            slot = 0 if self._reverse else count % slots
            return reshape(take_range(tape, 0, counted(slot, 1)), value.shape)
        # Each row ends in the slot given by its length, modulo 2 if the tape is double-buffered.
        slots_of_rows = self._lengths(value) if slots == count + 1 else ew.bitwise_and(self._lengths(value), 1)
        return reshape(gather(tape, reshape(slots_of_rows, (1, *value.shape)), 0), value.shape)


def _running_rows(step: Node) -> list[Node]:
    if not step.inputs:
        return []
    (lengths,), count = step.inputs, step_operator(step).count
    running = ew.cast(ew.less(iota((count, lengths.size), 0), lengths), int64)
    return [argsort(lengths, 0, lengths.size, descending=True), copy(reshape(reduce("sum", running, [1]), (count,)))]
