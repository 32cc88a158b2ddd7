"""Software prefetch that overlaps a GEMM's memory traffic with its multiply-adds.

A core can wait for only a few dozen cache lines at once, so a burst of prefetches stalls it as the loads would. They
must trickle out of the microkernel's loop instead. That loop knows nothing of layouts or fused work: a dry run of the
code that will later touch the memory lists its addresses in a queue, and the loop walks the queue at an even pace.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from gradkiln._dtypes import DType, int64
from gradkiln.kernels.fusion import FusedBody
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.loops.index import ZERO, Index, IndexLike, Position, as_index, ceil_div, lane
from gradkiln.loops.kernel import Buffer
from gradkiln.loops.values import Value, index_value, literal, maximum, minimum
from gradkiln.sizes.dims import typical

_ENTRY_LINES = 4  # An entry stands for this many adjacent cache lines, which makes the queue cheap to fill.
_CAPACITY = 1024  # Further entries are dropped. They would be more than a microkernel has time for.
_MIN_BYTES = 1 << 16  # A smaller array, such as a bias, is mostly in cache, and would only add code.
_FRACTION_BITS = 16  # The position in the queue is a fixed-point number.


class PrefetchQueue:
    def __init__(self, body: FusedBody, dtype: DType) -> None:
        self._k, self._body = body.k, body
        self._entry_length = _ENTRY_LINES * CACHE_LINE // dtype.itemsize
        self._entries = body.k.scratch(int64, _CAPACITY + 1)
        self._count = body.k.register(literal(0, int64))
        self._typical_count = 0

    def add(self, access: Callable[[Index, Index], object], runs: IndexLike, length: IndexLike) -> None:
        """List the memory that `access(run, position)` touches, for `runs` contiguous runs of `length` positions."""
        k, seen = self._k, set[tuple[Buffer, Index]]()
        runs, entries = as_index(runs), (as_index(length) + (self._entry_length - 1)) // self._entry_length

        def push(buffer: Buffer, offset: Index) -> None:
            owners = [
                node for node, its_buffer in self._body.buffers.items() if its_buffer in (buffer, *buffer.choices)
            ]
            if sum(owner.typical_nbytes for owner in owners) >= _MIN_BYTES and (buffer, offset) not in seen:
                seen.add((buffer, offset))
                count = k.read(self._count)
                k.store(self._entries, count.as_index(0, _CAPACITY), k.address(buffer, offset))
                k.assign(self._count, minimum(count + 1, literal(_CAPACITY, int64)))

        for run in k.serial(0, runs):
            for entry in k.serial(0, entries):
                with k.dry_run(push):
                    access(run, entry * self._entry_length + lane(2))
        self._typical_count += len(seen) * typical(runs.high) * typical(entries.high)

    def add_epilogue(self, position: Callable[[Index, Index], Position], runs: IndexLike, length: IndexLike) -> None:
        """List the memory that the epilogue touches at each `position(run, column)` of the anchor's result."""
        body, anchor, reductions = self._body, self._body.fusion.anchor, self._body.fusion.reductions
        assert anchor is not None
        body.given[anchor] = lambda at: literal(0, anchor.dtype, at[-1].lanes)

        def run_epilogue(run: Index, column: Index) -> None:
            at = position(run, column)
            body.store_members({x: body.member(x, at) for x in body.fusion.members if x not in reductions}, at)
            for reduction in reductions:
                body.term(reduction, at)

        self.add(run_epilogue, runs, length)

    def outlined_loop(self, count: Index, *inner: Index) -> Iterator[tuple[Index, Callable[[], None]]]:
        """Emit an outlined loop that empties the queue. Yield its variable, and a function that emits some prefetches.

        The loop's body must call that function once, inside loops of the lengths `inner`.
        """
        k, queued = self._k, self._k.read(self._count)
        k.assign(self._count, literal(0, int64))
        for _ in k.serial_outlined(0, 1):
            prefetch = self._paced(queued, (count, *inner)) if self._typical_count else lambda: None
            for number in k.serial(0, count):
                yield number, prefetch

    def _paced(self, count: Value, loops: Sequence[Index]) -> Callable[[], None]:
        k, calls = self._k, reduce(operator.mul, map(index_value, loops))
        needed = ceil_div(self._typical_count * _ENTRY_LINES, math.prod(max(typical(x.high), 1) for x in loops))
        lines = min(1 << (needed - 1).bit_length(), _ENTRY_LINES)
        parts = _ENTRY_LINES // lines
        with k.when(count.equals(0)):  # An unmapped address would cost a walk of the page tables in each call.
            k.store(self._entries, ZERO, k.address(self._entries, ZERO))
        # With few entries, a line is prefetched several times over. That costs less than a branch would.
        speed = ((count * parts) << _FRACTION_BITS).binary("div", maximum(calls, literal(1, int64)))
        speed, position = minimum(speed, literal(1 << _FRACTION_BITS, int64)), k.register(literal(0, int64))

        def prefetch() -> None:
            now = k.read(position)
            part = (now >> _FRACTION_BITS).as_index(0, _CAPACITY * parts - 1)
            address = k.load(self._entries, part // parts) + index_value(part % parts * (lines * CACHE_LINE))
            for line in range(lines):
                k.prefetch_address(address + line * CACHE_LINE)
            k.assign(position, now + speed)

        return prefetch
