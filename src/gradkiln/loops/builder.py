"""Builds kernel IR. A Python `for` over one of the builder's generators emits a loop; a plain `for` unrolls."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

from gradkiln._dtypes import DType, int32, int64
from gradkiln.loops import kernel as ir
from gradkiln.loops.index import ZERO, Atom, Index, IndexLike, Position, as_index, ceil_div, lane, unravel
from gradkiln.loops.kernel import Buffer, Register
from gradkiln.loops.values import Value, all_of, index_value, literal, select, splat, within
from gradkiln.sizes.dims import is_dynamic, known_divisor, lower_bound, upper_bound

T = TypeVar("T")

CACHE_LINE = 64  # in bytes
# A GPU thread can load this many bytes at once, if they are aligned.
MAX_ACCESS_BYTES = 16
# `Builder.fold` unrolls at most this many steps, which bounds the size of the code.
MAX_UNROLLED_STEPS = 16


class Builder:
    def __init__(self) -> None:
        self.kernel = ir.KernelIR()
        self._block = self.kernel.body
        self._memos: list[dict[Hashable, Any]] = [{}]
        self._mask: Value | None = None
        self._on_access: Callable[[Buffer, Index], None] | None = None
        self._local_top = 0

    def argument(self, dtype: DType) -> Buffer:
        self.kernel.arguments.append(Buffer(dtype, "argument"))
        return self.kernel.arguments[-1]

    def one_of(self, arguments: Sequence[Buffer], which: Index) -> Buffer:
        """Return `arguments[which]`, for reading. Only CPUs, whose arguments are in a table, can do this."""
        number = self.look_up(list(map(self.kernel.arguments.index, arguments)), which)
        return Buffer(arguments[0].dtype, "argument", choices=tuple(arguments), chosen=number)

    def scratch(self, dtype: DType, count: int) -> Buffer:
        """Allocate uninitialised memory that is private to a task."""
        buffer = Buffer(dtype, "scratch", byte_offset=self.kernel.scratch_bytes)
        self.kernel.scratch_bytes += ceil_div(count * dtype.itemsize, CACHE_LINE) * CACHE_LINE
        return buffer

    def local(self, dtype: DType, count: int) -> Buffer:
        """Allocate uninitialised memory that the threads of a task share."""
        buffer = Buffer(dtype, "local", byte_offset=self._local_top)
        self._local_top += ceil_div(count * dtype.itemsize, MAX_ACCESS_BYTES) * MAX_ACCESS_BYTES
        self.kernel.local_bytes = max(self.kernel.local_bytes, self._local_top)
        return buffer

    def release_local(self) -> None:
        """Wait for all threads, then let later local buffers reuse the memory of the earlier ones."""
        if self._local_top:
            self.barrier()
        self._local_top = 0

    def look_up(self, numbers: Sequence[int], which: Index) -> Index:
        """Return `numbers[which]`: by arithmetic if the numbers are evenly spaced, else from a constant table."""
        step = numbers[1] - numbers[0] if len(numbers) > 1 else 0
        if all(number == numbers[0] + step * i for i, number in enumerate(numbers)):
            return which * step + numbers[0]
        if is_dynamic(*numbers):
            self.kernel.numbers += numbers
            entry = self.load(self.kernel.size_table, which + len(self.kernel.numbers) - len(numbers))
            return entry.as_index(min(map(lower_bound, numbers)), max(map(upper_bound, numbers)))
        table = Buffer(int32 if max(map(abs, numbers)) < 2**31 else int64, "table", contents=tuple(numbers))
        return self.load(table, which).as_index(min(numbers), max(numbers))

    def load(self, buffer: Buffer, offset: IndexLike) -> Value:
        offset = as_index(offset)
        if self._on_access and offset.lanes > 1:
            self._report_access(buffer, offset)
            return literal(0, buffer.dtype, offset.lanes)
        result = Value("result", (), buffer.dtype, offset.lanes)
        self._block.append(ir.Load(result, buffer, offset, self._mask if offset.lanes > 1 else None))
        return result

    def store(self, buffer: Buffer, offset: IndexLike, value: Value) -> None:
        assert value.dtype == buffer.dtype
        offset = as_index(offset)
        if self._on_access:
            self._report_access(buffer, offset)
        else:
            mask = self._mask if offset.lanes > 1 else None
            self._block.append(ir.Store(splat(value, offset.lanes), buffer, offset, mask))

    def store_past_caches(self, buffer: Buffer, offset: Index, value: Value) -> None:
        """Store into a buffer that starts on a cache line. Whole lines go straight to memory, and need no prefetch."""
        if self._on_access:
            return
        line, strided = CACHE_LINE // buffer.dtype.itemsize, offset.strided()
        is_aligned = strided is not None and strided[1] == 1 and strided[0] % line == ZERO
        if is_aligned and offset.lanes % line == 0 and self._mask is None:
            self._block.append(ir.Store(splat(value, offset.lanes), buffer, offset, non_temporal=True))
        else:
            self.store(buffer, offset, value)

    @contextmanager
    def dry_run(self, on_access: Callable[[Buffer, Index], None]) -> Iterator[None]:
        """Skip the vector loads and all stores inside this block. `on_access` is told where contiguous ones start."""
        self._on_access = on_access
        with self._inside(self._block):
            yield
        self._on_access = None

    def _report_access(self, buffer: Buffer, offset: Index) -> None:
        on_access, self._on_access = self._on_access, None  # What it emits itself is not skipped.
        if on_access and buffer.space == "argument" and (strided := offset.strided()) and strided[1] == 1:
            on_access(buffer, strided[0])
        self._on_access = on_access

    def prefetch_only(self) -> AbstractContextManager[None]:
        """Turn the vector loads and all stores inside this block into prefetches of their addresses."""
        return self.dry_run(self.prefetch)

    def prefetch(self, buffer: Buffer, offset: Index) -> None:
        """Fetch a cache line ahead of its use. This is only a hint, so the offset need not lie inside the buffer."""
        self.prefetch_address(self.address(buffer, offset))

    def address(self, buffer: Buffer, offset: Index) -> Value:
        """Return an element's address in bytes. Only CPUs have these, and only for `prefetch_address`."""
        return Value("address", (), int64, 1, (buffer, offset))

    def prefetch_address(self, address: Value) -> None:
        self._block.append(ir.Prefetch(address))

    def register(self, initial: Value) -> Register:
        register = Register(initial.dtype, initial.lanes)
        self.assign(register, initial)
        return register

    def read(self, register: Register) -> Value:
        result = Value("result", (), register.dtype, register.lanes)
        self._block.append(ir.Read(result, register))
        return result

    def assign(self, register: Register, value: Value) -> None:
        self._block.append(ir.Assign(register, splat(value, register.lanes)))

    def memoize(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return `make()`, or reuse the value that was made under this key in a block that dominates this one."""
        for memo in reversed(self._memos):
            if key in memo:
                return memo[key]
        made = self._memos[-1][key] = make()
        return made

    @contextmanager
    def _inside(self, body: list[ir.Statement]) -> Iterator[None]:
        outer, self._block = self._block, body
        self._memos.append({})
        yield
        self._memos.pop()
        self._block = outer

    def parallel(self, *counts: int) -> Position:
        """Split the kernel into a grid of tasks, and return this task's position in the grid."""
        self.kernel.tasks = math.prod(counts)
        if self.kernel.task is None:
            self.kernel.task = Atom("variable", 0, self.kernel.tasks - 1)
            return unravel(Index.of(self.kernel.task), counts)
        # This is one of several `alternatives`.
        return unravel(index_value(Index.of(self.kernel.task)).as_index(0, self.kernel.tasks - 1), counts)

    def alternatives(self, are_used: Sequence[int]) -> Iterator[int]:
        """Emit several kernels as one, each with its own tasks and scratch. In a run, one of `are_used` is 1."""
        kernel, tasks, scratch_bytes = self.kernel, 0, 0
        assert kernel.task is None and kernel.scratch_bytes == 0
        kernel.task = Atom("variable", 0, 2**31 - 1)
        for number, is_used in enumerate(are_used):
            kernel.scratch_bytes = 0
            with self.when(index_value(Index(is_used)).equals(1)):
                yield number
            tasks, scratch_bytes = tasks + is_used * kernel.tasks, scratch_bytes + is_used * kernel.scratch_bytes
        kernel.tasks, kernel.scratch_bytes = tasks, scratch_bytes

    def threads(self, count: int) -> Index:
        """Give each task `count` threads, and return this thread's index."""
        assert self.kernel.thread is None
        self.kernel.threads, self.kernel.thread = count, Atom("variable", 0, count - 1)
        return Index.of(self.kernel.thread)

    def barrier(self, *, all_memory: bool = False, pins_loads: bool = False) -> None:
        """Emit a barrier, which every thread of the task must reach."""
        self._block.append(ir.Barrier(all_memory, pins_loads))

    def serial(self, start: IndexLike, stop: IndexLike, *, unroll: int = 0) -> Iterator[Index]:
        """Emit a loop whose iterations run in order."""
        start, stop = as_index(start), as_index(stop)
        high = stop.high - 1
        if start.is_at_least(stop.high):
            return
        if stop - start == Index(1):
            with self._inside(self._block):
                yield start
            return
        loop = ir.For(Atom("variable", start.low, high), start, stop, [], unroll)
        self._block.append(loop)
        with self._inside(loop.body):
            yield Index.of(loop.variable)

    def grid(self, extents: Sequence[IndexLike]) -> Iterator[Position]:
        """Emit nested loops that start at zero. The first extent is the outermost."""
        if not extents:
            yield ()
            return
        for first in self.serial(0, extents[0]):
            for rest in self.grid(extents[1:]):
                yield (first, *rest)

    def vectors(self, count: IndexLike, width: int) -> Iterator[Index]:
        """Cover `0..count` with a loop over whole vectors, then one narrower vector for the rest.

        A rest that is known only at run time gets a whole vector, whose loads and stores are masked. See `active`.
        """
        blocks, rest = as_index(count) // width, as_index(count) % width
        for block in self.serial(0, blocks):
            yield block * width + lane(width)
        if rest.terms or is_dynamic(rest.constant):
            assert self._mask is None
            with self.when(index_value(rest) > 0):
                self._mask = index_value(lane(width)).astype(int32) < index_value(rest).astype(int32)
                yield blocks * width + lane(width)
                self._mask = None
        elif rest.constant:
            with self._inside(self._block):
                yield lane(rest.constant) + blocks * width

    def active(self, value: Value, fill: float) -> Value:
        """Return a vector with `fill` in the lanes that the last vector of `vectors` has masked."""
        return value if self._mask is None else select(self._mask, value, fill)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        branch = ir.If(condition, [])
        self._block.append(branch)
        with self._inside(branch.body):
            yield

    def serial_outlined(self, start: IndexLike, stop: IndexLike) -> Iterator[Index]:
        """Emit a loop in a function of its own, so that constants of the surrounding code do not occupy registers."""
        block = ir.Outlined([])
        self._block.append(block)
        with self._inside(block.body):
            yield from self.serial(start, stop)

    def proceed_if(self, condition: Value) -> None:
        """Make the rest of the current block conditional."""
        branch = ir.If(condition, [])
        self._block.append(branch)
        self._block = branch.body

    def block(self, number: Index, size: int, length: int) -> Iterator[tuple[Index, IndexLike]]:
        """Cut `size` into blocks of `length`, and yield one's start and length.

        A short last block has its own code, unless a size is known only at run time. Then the length is an index.
        """
        if is_dynamic(size, length):
            unit = known_divisor(size, length)  # It stays a factor, so that `vectors` can see that there is no rest.
            count = (size // unit - number * (length // unit)).at_most(length // unit) * unit
            yield (ZERO, size) if size == length else (number * length, count)
            return
        whole, rest = divmod(size, length)
        if not (whole and rest):
            yield number * length, min(size, length)
            return
        with self.when(index_value(number) < whole):
            yield number.at_most(whole - 1) * length, length
        with self.when(index_value(number) >= whole):
            yield Index(whole * length), rest

    def fold(
        self,
        extents: Sequence[int],
        initial: Sequence[Value],
        step: Callable[[Position, Sequence[Value]], Sequence[Value]],
        unroll: bool = True,
    ) -> Sequence[Value]:
        """Carry values through `step` at each position of a grid. `initial` must already have all their lanes."""
        if unroll and not is_dynamic(*extents) and math.prod(extents) <= MAX_UNROLLED_STEPS:
            carried = initial
            for point in itertools.product(*map(range, extents)):
                carried = step(tuple(map(Index, point)), carried)
            return carried
        registers = [self.register(value) for value in initial]
        # A short innermost axis is still unrolled, inside loops over the other axes.
        is_short = unroll and not is_dynamic(extents[-1]) and extents[-1] <= MAX_UNROLLED_STEPS // 2
        looped = len(extents) - is_short
        for outer in self.grid(extents[:looped]):
            carried = [self.read(register) for register in registers]
            for inner in itertools.product(*map(range, extents[looped:])):
                carried = step((*outer, *map(Index, inner)), carried)
            for register, value in zip(registers, carried, strict=True):
                self.assign(register, value)
        return [self.read(register) for register in registers]

    def padded(self, read: Callable[[Position], Value], position: Position, shape: Sequence[int], fill: float) -> Value:
        """Return `read(position)` inside `shape`, and `fill` outside it. No memory is read out of bounds."""
        pairs = list(zip(position, shape, strict=True))
        scalars_inside = all_of([within(index, size) for index, size in pairs if index.lanes == 1])
        lanes_inside = all_of([within(index, size) for index, size in pairs if index.lanes > 1])
        # Clamping a scalar costs less than a branch. Clamping lanes would turn a vector load into a gather.
        safe = tuple(index.clamp(size) if index.lanes == 1 else index for index, size in pairs)
        if lanes_inside.op == "literal" and lanes_inside.detail:
            return select(scalars_inside, read(safe), fill)

        outer_mask = self._mask
        mask = splat(lanes_inside, max(index.lanes for index in position))
        self._mask = mask if outer_mask is None else mask & outer_mask
        branch = ir.If(self._mask, [])
        with self._inside(branch.body):
            value = read(safe)
            result = Register(value.dtype, mask.lanes)
            self.assign(result, select(lanes_inside, select(scalars_inside, value, fill), fill))
        self._mask = outer_mask
        self.assign(result, literal(fill, value.dtype))
        self._block.append(branch)
        return self.read(result)
