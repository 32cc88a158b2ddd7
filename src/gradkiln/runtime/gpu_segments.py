"""Unrolls a schedule's loops, and cuts its launches into the segments that a GPU records once and replays.

A stage of fixed length is one segment, unless it calls the host. A loop of run-time length is cut into segments of a
few standard lengths, so that runs of any length are put together from the same recordings.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from gradkiln._errors import UsageError
from gradkiln.compiler.schedule import HostLaunch, Jump, Launch, Schedule
from gradkiln.graph.node import Node
from gradkiln.runtime.run_sizes import RunSizes
from gradkiln.sizes.dims import is_dynamic, lower_bound

# Each launch of a run is recorded. The limit bounds the memory and time that recording takes.
_MAX_LAUNCHES = 500_000
# These are the steps in a segment of a loop. Each length is a multiple of the next, and adds a copy of the launches.
_SEGMENT_STEPS = (64, 8, 1)


class CallSite(NamedTuple):
    """One execution of launch `number`. `steps` maps the counter of each enclosing loop to its value."""

    number: int
    launch: Launch
    steps: dict[Node, int]


@dataclass(eq=False)
class Segment:
    """Kernel launches that are recorded together, and the host call that follows them, if any."""

    sites: list[CallSite] = field(default_factory=list)
    # For each state and saved value, this lists the indices in `sites` of those that take it.
    users: dict[Node, list[int]] = field(default_factory=dict)
    host_call: HostLaunch | None = None
    host_call_number: int = -1


@dataclass(eq=False)
class _Loop:
    jump: Jump
    body: list[CallSite | _Loop]

    @cached_property
    def has_fixed_body(self) -> bool:
        return all(map(_is_fixed, self.body))

    def in_order(self, values: range) -> range:
        return values[::-1] if self.jump.reverse else values


def _is_fixed(item: CallSite | _Loop) -> bool:
    """Return whether an item is the same list of launches in every run."""
    return isinstance(item, CallSite) or (item.has_fixed_body and not is_dynamic(item.jump.max_steps))


def _parsed(commands: Iterator[Launch | Jump], numbers: Iterator[int]) -> list[CallSite | _Loop]:
    """Return the commands up to the end of the enclosing loop, as a tree."""
    items: list[CallSite | _Loop] = []
    for command in commands:
        if isinstance(command, Launch):
            items.append(CallSite(next(numbers), command, {}))
        elif command.ends:
            break
        else:
            items.append(_Loop(command, _parsed(commands, numbers)))
    return items


def _unrolled(items: Sequence[CallSite | _Loop], steps: dict[Node, int]) -> Iterator[CallSite]:
    for item in items:
        if isinstance(item, CallSite):
            yield CallSite(item.number, item.launch, steps)
        else:
            yield from _unrolled_steps(item, range(item.jump.max_steps), steps)


def _unrolled_steps(loop: _Loop, values: range, steps: dict[Node, int]) -> Iterator[CallSite]:
    for value in loop.in_order(values):
        yield from _unrolled(loop.body, steps | {loop.jump.arguments[0]: value})


def _standard_ranges(count: int) -> list[range]:
    """Cover `range(count)` with ranges of the standard lengths, each of which starts at a multiple of its length."""
    ranges, start = [], 0
    for length in _SEGMENT_STEPS:
        stop = count // length * length
        ranges += [range(first, first + length) for first in range(start, stop, length)]
        start = stop
    return ranges


def require_few_launches(commands: Sequence[Launch | Jump], sizes: RunSizes | None = None) -> None:
    """Raise if a run with these sizes launches too many kernels. Without `sizes`, raise if every run does."""
    count, repeats, value_of = 0, [1], sizes.of if sizes else lower_bound
    for command in commands:
        if isinstance(command, Launch):
            count += repeats[-1]
        else:
            repeats = repeats[:-1] if command.ends else [*repeats, repeats[-1] * value_of(command.max_steps)]
    if count > _MAX_LAUNCHES:
        raise UsageError(
            f"a program on a GPU can launch at most {_MAX_LAUNCHES:,} kernels, but this one needs {count:,}.\n"
            "Each step of a scan or a recurrent layer counts. Cut the sequence into chunks, or run it on the CPU."
        )


class Segmenter:
    """Gives each run its segments. Runs that have launches in common get the same `Segment` objects for them."""

    def __init__(self, schedule: Schedule, planned: Container[Node]) -> None:
        """`planned` has the nodes that are in an arena, and so do not move between runs."""
        self._planned, self._launches = planned, 0
        self._stages: dict[int, list[CallSite | _Loop]] = defaultdict(list)
        for item in _parsed(iter(schedule.commands), itertools.count()):
            self._stages[item.launch.stage if isinstance(item, CallSite) else item.jump.stage].append(item)
        self._known: dict[Hashable, list[Segment]] = {}

    @property
    def is_full(self) -> bool:
        """Whether the segments hold more launches than any lengths of single loops need. Nested loops can do that."""
        return self._launches > len(_SEGMENT_STEPS) * _MAX_LAUNCHES

    def segments(self, stage: int, sizes: RunSizes) -> list[Segment]:
        return list(self._cut(self._stages[stage], stage, {}, sizes))

    def _cut(
        self, items: Sequence[CallSite | _Loop], owner: Hashable, steps: dict[Node, int], sizes: RunSizes
    ) -> Iterator[Segment]:
        """Yield the segments of a stage, or of one step of a loop. `owner` is that stage or loop."""
        for place, (is_fixed, run) in enumerate(itertools.groupby(items, _is_fixed)):
            if is_fixed:
                yield from self._shared((owner, place, *steps.values()), _unrolled(list(run), steps))
                continue
            for loop in run:
                assert isinstance(loop, _Loop)
                yield from self._cut_loop(loop, steps, sizes)

    def _cut_loop(self, loop: _Loop, steps: dict[Node, int], sizes: RunSizes) -> Iterator[Segment]:
        count = sizes.of(loop.jump.max_steps)
        if loop.has_fixed_body:
            for values in _standard_ranges(count)[:: -1 if loop.jump.reverse else 1]:
                yield from self._shared((loop, values, *steps.values()), _unrolled_steps(loop, values, steps))
        else:
            for value in loop.in_order(range(count)):
                yield from self._cut(loop.body, loop, steps | {loop.jump.arguments[0]: value}, sizes)

    def _shared(self, key: Hashable, sites: Iterator[CallSite]) -> list[Segment]:
        """Return the sites as segments that are cut at the host calls, or the segments that were made under `key`."""
        if key not in self._known:
            segments = [Segment()]
            for site in sites:
                segment = segments[-1]
                if isinstance(site.launch, HostLaunch):
                    segment.host_call, segment.host_call_number = site.launch, site.number
                    segments.append(Segment())
                    continue
                for node in site.launch.arguments:
                    if node not in self._planned:
                        segment.users.setdefault(node, []).append(len(segment.sites))
                segment.sites.append(site)
            self._known[key] = segments
            self._launches += sum(len(segment.sites) for segment in segments)
        return self._known[key]
