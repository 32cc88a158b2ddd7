"""Renders a kernel as C. A GPU's vectors serve only for loads and stores, so each lane gets its own variable."""

import re
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from gradkiln._dtypes import DType, boolean, float64, int64
from gradkiln.backends.backend import in_memory
from gradkiln.backends.gpu.c_expressions import CExpressions
from gradkiln.backends.gpu.dialects import ENTRY, RECIPROCAL_BITS, Dialect
from gradkiln.backends.gpu.index_types import NARROW_TYPEDEFS, IndexTypes
from gradkiln.loops import kernel as ir
from gradkiln.loops.builder import MAX_ACCESS_BYTES
from gradkiln.loops.index import Atom, Index, ceil_div
from gradkiln.loops.values import Value
from gradkiln.sizes.dims import is_dynamic, known_divisor, upper_bound
from gradkiln.sizes.size import constant_term

_LANE_NAMES = "xyzw"
_SIZES = "sizes"
_WAIT_FOR_LOCAL, _WAIT_FOR_ALL = "WAIT_FOR_LOCAL;", "WAIT_FOR_ALL;"
_SPACES = {"argument": "GLOBAL", "local": "LOCAL"}

Lane = tuple[Value, int]


def render(kernel: ir.KernelIR, dialect: Dialect, expressions: CExpressions, poisoned: bool = False) -> str:
    """Return one function, to follow the dialect's prelude. Each array must be aligned to 16 bytes.

    If `poisoned`, it first fills its local memory with NaN, so that a read of unwritten memory shows in the result.
    """
    return _CRenderer(kernel, dialect, expressions).function(poisoned)


def _plus(name: str, constant: int) -> str:
    return f"({name} {'-' if constant < 0 else '+'} {abs(constant)})" if constant else name


def _lane(value: Value, number: int) -> Lane:
    return value, number if value.lanes > 1 else 0


def _operands(value: Value, number: int) -> list[Lane]:
    """Return the lanes that one lane of a value is computed from."""
    if value.op == "shuffle":
        side, picked = divmod(value.detail[number], value.args[0].lanes)
        return [(value.args[side], picked)]
    return [(value.args[number], 0)] if value.op == "build_vector" else [_lane(arg, number) for arg in value.args]


def _vector_lanes(buffer: ir.Buffer, offset: Index) -> int:
    """Return how many lanes one access can move. They must be contiguous, and aligned as a whole."""
    strided = offset.strided()
    if strided is None or strided[1] != 1 or buffer.space not in _SPACES:
        return 1
    numbers = (offset.lanes, strided[0].constant, *strided[0].terms.values())
    widths = (n for n in (4, 2, 1) if n * buffer.dtype.itemsize <= MAX_ACCESS_BYTES)
    return next(n for n in widths if not any(number % n for number in numbers))


class _CRenderer:
    def __init__(self, kernel: ir.KernelIR, dialect: Dialect, expressions: CExpressions) -> None:
        self._kernel, self._dialect, self._expressions, self._type = kernel, dialect, expressions, expressions.type
        self._declarations: list[str] = []
        self._lines: list[str] = []
        self._count, self._depth = 0, 1
        self._buffers = {buffer: f"a{number}" for number, buffer in enumerate(kernel.arguments)}
        self._buffers[kernel.size_table], self._index_types = _SIZES, IndexTypes()
        # Tables of one type are joined into one array, since a device may allow only eight constant arrays.
        self._tables: dict[str, list[int]] = {}
        self._table_starts: dict[tuple[str, tuple[int, ...]], int] = {}
        self._written: set[ir.Buffer] = set()
        self._pins_loads = False
        self._registers: dict[ir.Register, list[str]] = {}
        # This names the values that dominate the current point. Leaving a block removes those that it added.
        self._known: dict[Hashable, str] = {kernel.task: "task", kernel.thread: "thread"}

    def function(self, poisoned: bool) -> str:
        self._statements(self._kernel.body)
        for magnitude in self._index_types.magnitudes:
            self._kernel.slot_of(magnitude)
        parameters, opening = [], ["const i32 task = TASK, thread = THREAD;"]
        opening += [NARROW_TYPEDEFS] if self._kernel.numbers else []
        opening += [f"TABLE {kind} table_{kind}[] = {{{', '.join(map(str, x))}}};" for kind, x in self._tables.items()]
        # Compilers move accesses through a restrict pointer across barriers, as if no other thread wrote there.
        shared = self._written if any(line.endswith(_WAIT_FOR_ALL) for line in self._lines) else set()
        # They also delay the loads from any array that they can prove unchanged, which defeats prefetching.
        ordered = self._kernel.arguments if self._pins_loads else shared
        for buffer in self._kernel.arguments + [self._kernel.size_table] * bool(self._kernel.numbers):
            name, element = self._buffers[buffer], self._type(in_memory(buffer.dtype))
            pointer = f"GLOBAL {'' if buffer in self._written else 'const '}{element}*"
            parameters.append(f"{pointer} {'' if buffer in ordered else 'restrict '}{name}")
            if self._dialect.passes_offsets:
                parameters.append(f"u64 {name}_offset")
                opening.append(f"{name} += {name}_offset / {buffer.dtype.itemsize};")
        if self._kernel.local_bytes:
            vectors = ceil_div(self._kernel.local_bytes, MAX_ACCESS_BYTES)
            opening.append(f"SHARED f32x4 shared[{vectors}];")
            if poisoned:
                words = f"for (i32 n = thread; n < {4 * vectors}; n += {self._kernel.threads})"
                opening += [f"{words} ((LOCAL i32*)shared)[n] = -1;", _WAIT_FOR_LOCAL]
        head = f"{self._dialect.head.format(threads=self._kernel.threads)} {ENTRY}({', '.join(parameters)}) {{"
        return "\n".join([head, *(f"  {line}" for line in opening + self._declarations), *self._lines, "}"])

    def _name(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    def _effect(self, kind: str, expression: str) -> str:
        name = self._name("v")
        self._line(f"const {kind} {name} = {expression};")
        return name

    def _pure(self, dtype: DType, expression: str) -> str:
        return self._named(self._type(dtype), expression)

    def _named(self, kind: str, expression: str) -> str:
        key = (kind, expression)
        if key not in self._known:
            self._known[key] = self._effect(*key)
        return self._known[key]

    def _table_entry(self, number: float) -> str:
        return f"{_SIZES}[{self._kernel.slot_of(number)}]"

    def _number(self, number: int) -> str:
        """Name an integer. A run-time size leaves its constant parts in the code, where the compiler can use them."""
        if not is_dynamic(number):
            return str(number)
        constant = constant_term(number)
        rest = number - constant
        kind = self._index_types.holding(number, -number, rest, -rest)
        scale = known_divisor(rest) * (1 if upper_bound(rest) > 0 else -1)
        name = self._named(kind, self._table_entry(rest // scale))
        name = name if scale == 1 else self._named(kind, f"{name} * {scale}")
        return _plus(name, constant)

    def _index(self, index: Index, lane: int = 0) -> str:
        """Return a name, a number, or their sum, which lets neighbouring accesses share an address register."""
        constant = index.constant + sum(scale * lane for atom, scale in index.terms.items() if atom.kind == "lane")
        scales = {atom: scale for atom, scale in index.terms.items() if atom.kind != "lane"}
        kind = self._index_types.of_sum(Index(constant, scales) if is_dynamic(constant) else index)
        cast, terms = "" if kind == "i32" else f"({kind})", []
        for atom, scale in scales.items():
            name = cast + self._atom(atom, lane if atom.lanes > 1 else 0)
            terms.append(name if scale == 1 else f"{name} * {self._number(scale)}")
        if is_dynamic(constant):
            terms.append(cast + self._number(constant - constant_term(constant)))
            constant = constant_term(constant)
        if not terms:
            return f"({constant})" if constant < 0 else str(constant)
        total = " + ".join(terms)
        return _plus(total if re.fullmatch(r"\w+", total) else self._named(kind, total), constant)

    def _atom(self, atom: Atom, lane: int) -> str:
        if atom.kind == "variable":
            return self._known[atom]
        kind = self._index_types.holding(-atom.low, atom.high)
        if atom.kind == "value":
            return self._named(kind, f"({kind}){self._value(atom.operand, lane)}")
        operand, bound = self._index(atom.operand, lane), self._number(atom.bound)
        if atom.kind in ("min", "max"):
            return self._named(kind, f"{operand} {'<' if atom.kind == 'min' else '>'} {bound} ? {operand} : {bound}")
        signed = self._index_types.holding(atom.operand.high, atom.bound)
        if signed == "i64" or not is_dynamic(atom.bound):
            return self._named(kind, f"(u{signed[1:]}){operand} {'/' if atom.kind == 'div' else '%'} {bound}")
        # A GPU has no integer divider, so the host supplies the divisor's reciprocal, rounded up. The entry is negated,
        # so that it is not taken for a large index.
        reciprocal = self._named("u64", f"-{self._table_entry(-(2**RECIPROCAL_BITS) // atom.bound)}")
        choice = f"sizeof({signed}) == 4 ? QUOTIENT({operand}, {reciprocal}) : (u64){operand} / {bound}"
        quotient = self._named(signed, choice)
        return quotient if atom.kind == "div" else self._named(kind, f"{operand} - {quotient} * {bound}")

    def _value(self, value: Value, lane: int = 0) -> str:
        pending = [_lane(value, lane)]
        while pending:  # This does not recurse, since a fused chain can be deeper than Python's stack.
            top = pending[-1]
            missing = [] if top in self._known else [x for x in _operands(*top) if x not in self._known]
            if missing:
                pending += reversed(missing)
            elif pending.pop() not in self._known:
                self._known[top] = self._operation(*top)
        return self._known[_lane(value, lane)]

    def _operation(self, value: Value, lane: int) -> str:
        if value.op == "literal":
            return self._expressions.literal(value.detail, value.dtype)
        if value.op == "index":
            return self._pure(int64, self._index(value.detail, lane))
        if value.op == "formula":
            bits = self._table_entry(value.detail)
            return self._pure(float64, self._expressions.operation("bitcast", [bits], int64, float64))
        operands = [self._known[operand] for operand in _operands(value, lane)]
        if value.op in ("shuffle", "build_vector", "splat"):
            return operands[0]
        expression = self._expressions.operation(value.op, operands, value.args[-1].dtype, value.dtype)
        return self._pure(value.dtype, expression)

    def _element(self, buffer: ir.Buffer, offset: Index, lane: int) -> str:
        kind = self._type(in_memory(buffer.dtype))
        if buffer.space == "table":
            joined = self._tables.setdefault(kind, [])
            start = self._table_starts.setdefault((kind, buffer.contents), len(joined))
            if start == len(joined):
                joined += buffer.contents
            return f"table_{kind}[{self._index(offset + start, lane)}]"
        if buffer not in self._buffers:
            name = self._buffers[buffer] = self._name(buffer.space)
            start = buffer.byte_offset // MAX_ACCESS_BYTES
            self._declarations.append(f"LOCAL {kind}* {name} = (LOCAL {kind}*)(shared + {start});")
        return f"{self._buffers[buffer]}[{self._index(offset, lane)}]"

    def _places(self, buffer: ir.Buffer, offset: Index, width: int) -> Iterator[tuple[range, str, str]]:
        """Yield the lanes of each access, its C type, and its lvalue."""
        kind = self._type(in_memory(buffer.dtype)) + (f"x{width}" if width > 1 else "")
        for first in range(0, offset.lanes, width):
            lanes, place = range(first, first + width), self._element(buffer, offset, first)
            yield lanes, kind, f"*({_SPACES[buffer.space]} {kind}*)&{place}" if width > 1 else place

    def _load(self, load: ir.Load) -> None:
        width = 1 if load.mask is not None else _vector_lanes(load.buffer, load.offset)
        for lanes, kind, place in self._places(load.buffer, load.offset, width):
            if load.mask is not None:
                place = f"{self._value(load.mask, lanes[0])} ? {place} : 0"
            name = self._effect(kind, place)
            for lane, part in zip(lanes, _LANE_NAMES, strict=False):
                element = name if width == 1 else f"{name}.{part}"
                is_bool = load.buffer.dtype == boolean
                self._known[load.result, lane] = self._pure(boolean, f"{element} != 0") if is_bool else element

    def _store(self, store: ir.Store) -> None:
        self._written.add(store.buffer)
        width = 1 if store.mask is not None else _vector_lanes(store.buffer, store.offset)
        for lanes, kind, place in self._places(store.buffer, store.offset, width):
            parts = [self._value(store.value, lane) for lane in lanes]
            if store.mask is not None:
                self._line(f"if ({self._value(store.mask, lanes[0])}) {place} = {parts[0]};")
            elif len(parts) == 1:
                self._line(f"{place} = {parts[0]};")
            else:
                filled = " ".join(f"t.{name} = {part};" for name, part in zip(_LANE_NAMES, parts, strict=False))
                self._line(f"{{ {kind} t; {filled} {place} = t; }}")

    def _slots(self, register: ir.Register) -> list[str]:
        if register not in self._registers:
            self._registers[register] = [self._name("r") for _ in range(register.lanes)]
            self._declarations.append(f"{self._type(register.dtype)} {', '.join(self._registers[register])};")
        return self._registers[register]

    def _statements(self, statements: Sequence[ir.Statement]) -> None:
        for s in statements:
            match s:
                case ir.Load():
                    self._load(s)
                case ir.Store():
                    self._store(s)
                case ir.Read():
                    for lane, slot in enumerate(self._slots(s.register)):
                        self._known[s.result, lane] = self._effect(self._type(s.register.dtype), slot)
                case ir.Assign():
                    for lane, slot in enumerate(self._slots(s.register)):
                        self._line(f"{slot} = {self._value(s.value, lane)};")
                case ir.For():
                    self._loop(s)
                case ir.If():
                    self._if(s)
                case ir.Barrier():
                    self._pins_loads |= s.pins_loads
                    self._line(_WAIT_FOR_ALL if s.all_memory else _WAIT_FOR_LOCAL)
                case _:
                    raise AssertionError(f"a GPU has no {type(s).__name__}")

    @contextmanager
    def _block(self, head: str) -> Iterator[None]:
        size = len(self._known)
        self._line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")
        while len(self._known) > size:
            self._known.popitem()

    def _if(self, branch: ir.If) -> None:
        lanes = dict.fromkeys(self._value(branch.condition, lane) for lane in range(branch.condition.lanes))
        with self._block(f"if ({' | '.join(lanes)})"):
            start = len(self._lines)
            self._statements(branch.body)
            # Without this barrier, PoCL makes all threads branch like the first until the end of the block.
            if any(line.endswith((_WAIT_FOR_LOCAL, _WAIT_FOR_ALL)) for line in self._lines[start:]):
                self._line(_WAIT_FOR_LOCAL)

    def _may_unroll(self, loop: ir.For) -> bool:
        count = loop.stop - loop.start
        if not count.terms and not is_dynamic(count.constant):
            return True
        # A second loop takes the steps that are left over, so nested loops would multiply the code at each level.
        return self._dialect.unrolls_run_time_loops and not any(isinstance(each, ir.For) for each in loop.body)

    def _loop(self, loop: ir.For) -> None:
        start, stop, counter = self._index(loop.start), self._index(loop.stop), self._name("n")
        kind = self._index_types.holding(-loop.start.low, loop.start.high, loop.stop.high)
        if loop.unroll:
            self._line(f"#pragma unroll {loop.unroll if self._may_unroll(loop) else 1}")
        with self._block(f"for ({kind} {counter} = {start}; {counter} < {stop}; ++{counter})"):
            self._known[loop.variable] = counter
            self._statements(loop.body)
