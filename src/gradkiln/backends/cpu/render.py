"""Renders a kernel as LLVM IR text, which is far faster than building it through llvmlite's IR builder."""

import itertools
import re
import struct
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from operator import itemgetter
from typing import NamedTuple

import numpy as np

from gradkiln._dtypes import DType, boolean, float32, int16, int32, int64, is_half, uint32, uint64
from gradkiln.backends.backend import in_memory
from gradkiln.backends.cpu.placement import FunctionBody
from gradkiln.loops import kernel as ir
from gradkiln.loops.builder import CACHE_LINE
from gradkiln.loops.index import Atom, Index
from gradkiln.loops.values import Value
from gradkiln.sizes.dims import is_dynamic, known_divisor, upper_bound
from gradkiln.sizes.size import constant_term

ENTRY = "@kernel"
_SIZES = "%sizes"

# "no-builtins" keeps loops from becoming calls to memset; the widths keep LLVM from halving AVX-512 vectors.
_ATTRIBUTES = 'noinline nounwind "no-builtins" "min-legal-vector-width"="512" "prefer-vector-width"="512"'
_INTRINSICS = {"abs": "fabs", "sqrt": "sqrt", "floor": "floor", "round": "roundeven", "muladd": "fmuladd"}
_INDEX_INSTRUCTIONS = {"div": "udiv", "mod": "urem"}
# Lanes that are on average fewer than this many elements apart are loaded as one range. Wider gaps waste too much.
_MAX_GAP = 4
_COMPOUND = ir.For, ir.If, ir.Outlined


class _Term(NamedTuple):
    """A term of an index. `depth` is that of the scope which defines its atom, `name`."""

    lanes: int
    depth: int
    name: str
    scale: int


@cache
def _type(dtype: DType, lanes: int = 1) -> str:
    scalar = "i1" if dtype == boolean else {"f4": "float", "f8": "double"}.get(dtype.str[1:], f"i{8 * dtype.itemsize}")
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


@cache
def _suffix(dtype: DType, lanes: int) -> str:
    scalar = f"{'f' if dtype.kind == 'f' and not is_half(dtype) else 'i'}{8 * dtype.itemsize}"
    return scalar if lanes == 1 else f"v{lanes}{scalar}"


def _literal(number: float, dtype: DType, lanes: int = 1) -> str:
    text = _scalar_literal(number, repr(number), dtype)
    return text if lanes == 1 else f"splat ({_type(dtype)} {text})"


@lru_cache(maxsize=1024)
def _scalar_literal(number: float, spelling: str, dtype: DType) -> str:
    """`spelling` keeps the cache from taking -0.0 for 0.0."""
    if is_half(dtype):
        with np.errstate(over="ignore"):
            text = str(np.float32(number).astype(dtype).view(int16))
    elif dtype.kind == "f":
        with np.errstate(over="ignore"):
            text = "0x" + struct.pack(">d", float(dtype.type(number))).hex()
    elif dtype == boolean:
        text = "true" if number else "false"
    else:
        half = 1 << (8 * dtype.itemsize - 1)
        text = str((int(number) + half) % (2 * half) - half)
    return text


def _offset(number: int, lanes: int) -> str:
    return str(number) if lanes == 1 else f"splat (i64 {number})"


def _numbers(numbers: Sequence[int], element: str) -> str:
    return ", ".join(f"{element} {number}" for number in numbers)


def _are_close(steps: Sequence[int]) -> bool:
    return not is_dynamic(*steps) and 0 < max(steps) - min(steps) < _MAX_GAP * len(steps)


def _start_if_contiguous(offset: Index) -> Index | None:
    if offset.lanes == 1:
        return offset
    strided = offset.strided()
    return strided[0] if strided and strided[1] == 1 else None


def _call(result: str, function: str, arguments: Sequence[tuple[str, str]]) -> str:
    """Return the call of an intrinsic, which LLVM declares by itself."""
    return f"call {result} @llvm.{function}({', '.join([f'{kind} {name}' for kind, name in arguments])})"


def _note_effects(statements: Sequence[ir.Statement], effects: dict[int, set[object]]) -> set[object]:
    """Return the buffers and registers that the statements change. Note those of each compound one under its id."""
    changed = set[object]()
    for s in statements:
        if isinstance(s, ir.Assign):
            changed.add(s.register)
        elif isinstance(s, ir.Store):
            changed.add(s.buffer)
        elif isinstance(s, ir.Prefetch):
            changed.add("the caches")
        elif isinstance(s, _COMPOUND):
            changed |= effects.setdefault(id(s), _note_effects(s.body, effects))
    return changed


def render(kernel: ir.KernelIR, *, cheap_masks: bool = False) -> str:
    """Return a module whose entry takes a pointer to the argument pointers, a task number and a worker's scratch.

    With `cheap_masks`, a vector whose width is not a power of two is accessed under a mask, where LLVM would split it.
    """
    return _LlvmRenderer(kernel, cheap_masks).module()


class _LlvmRenderer:
    def __init__(self, kernel: ir.KernelIR, cheap_masks: bool) -> None:
        self._kernel, self._cheap_masks = kernel, cheap_masks
        self._serials = itertools.count(1)
        self._body = FunctionBody(self._serials)
        self._label = "entry"
        self._globals: list[str] = []
        self._buffers = {buffer: f"%a{number}" for number, buffer in enumerate(kernel.arguments)}
        self._buffers[kernel.size_table] = _SIZES
        self._tables: dict[Hashable, str] = {}
        self._registers: dict[ir.Register, str] = {}
        # This names the values that dominate the current point. Leaving a block removes those that it added.
        self._known: dict[Hashable, str] = {kernel.task: "%task"}
        # Non-temporal stores are weakly ordered, so only a fence keeps another core from reading what they replace.
        self._needs_fence = False
        self._effects: dict[int, set[object]] = {}
        _note_effects(kernel.body, self._effects)

    def module(self) -> str:
        self._statements(self._kernel.body)
        body, self._body = self._body.lines + ["fence seq_cst"] * self._needs_fence, FunctionBody(self._serials)
        for buffer, name in self._buffers.items():
            if buffer.space == "scratch":
                offset = self._number(buffer.byte_offset)
                self._body.lines.append(f"{name} = getelementptr i8, ptr %scratch, i64 {offset}")
        arguments = [self._buffers[x] for x in self._kernel.arguments] + [_SIZES] * bool(self._kernel.numbers)
        fetch = []
        for number, name in enumerate(arguments):
            fetch += [f"{name}.at = getelementptr ptr, ptr %args, i64 {number}", f"{name} = load ptr, ptr {name}.at"]
        head = f"void {ENTRY}(ptr %args, i64 %task, ptr %scratch)"
        entry = self._function(head, fetch + self._with_numbers_loaded(self._body.lines + body))
        return "\n".join([*self._globals, entry])

    def _with_numbers_loaded(self, lines: list[str]) -> list[str]:
        """Return a function's lines, after the loads of the entries of the size table that they use."""
        used = re.findall(r"%n(\d+)", "\n".join(lines)) if self._kernel.numbers else []
        loads = []
        for slot in dict.fromkeys(used):
            loads += [f"%at{slot} = getelementptr i64, ptr {_SIZES}, i64 {slot}", f"%n{slot} = load i64, ptr %at{slot}"]
        return loads + lines

    def _number(self, number: int, lanes: int = 1) -> str:
        """Name an integer. A run-time size leaves its constant parts in the code, where LLVM can use them."""
        if not is_dynamic(number):
            return _offset(number, lanes)
        constant = constant_term(number)
        scale = known_divisor(number - constant) * (1 if upper_bound(number - constant) > 0 else -1)
        name = f"%n{self._kernel.slot_of((number - constant) // scale)}"
        name = name if scale == 1 else self._body.pure(f"mul nsw i64 {name}, {scale}")
        name = self._body.pure(f"add nsw i64 {name}, {constant}") if constant else name
        return name if lanes == 1 else self._broadcast(name, int64, lanes)

    def _name(self, prefix: str) -> str:
        return f"{prefix}{next(self._serials)}"

    def _broadcast(self, scalar: str, dtype: DType, lanes: int) -> str:
        vector = _type(dtype, lanes)
        first = self._body.pure(f"insertelement {vector} poison, {_type(dtype)} {scalar}, i32 0")
        return self._body.pure(f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")

    def _index(self, index: Index, lanes: int = 1) -> str:
        if not index.terms:
            return self._number(index.constant, lanes)
        if index.lanes < lanes:
            return self._broadcast(self._index(index), int64, lanes)
        kind, total = _type(int64, lanes), self._sum(self._terms(index))
        if index.constant:
            return self._body.pure(f"add nsw {kind} {total}, {self._number(index.constant, lanes)}")
        return total

    def _terms(self, index: Index) -> list[_Term]:
        """Order an index's terms from the outermost loop inwards, so that partial sums can leave the loops inside."""
        terms = []
        for atom, scale in index.terms.items():
            name = self._atom(atom)
            terms.append(_Term(atom.lanes, self._body.depth_of(name), name, scale))
        return sorted(terms, key=itemgetter(0, 1))

    def _sum(self, terms: Iterable[_Term]) -> str:
        total, width = "", 1
        for lanes, _, name, scale in terms:
            kind = _type(int64, lanes)
            if scale != 1:
                name = self._body.pure(f"mul nsw {kind} {name}, {self._number(scale, lanes)}")
            if total and width < lanes:
                total = self._broadcast(total, int64, lanes)
            total, width = self._body.pure(f"add nsw {kind} {total}, {name}") if total else name, lanes
        return total

    def _atom(self, atom: Atom) -> str:
        if atom.kind == "variable":
            return self._known[atom]
        if atom.kind == "lane":
            return f"<{_numbers(range(atom.lanes), 'i64')}>"
        if atom.kind == "value":
            return self._value(atom.operand)
        kind, operand = _type(int64, atom.lanes), self._index(atom.operand, atom.lanes)
        bound, is_constant = self._number(atom.bound, atom.lanes), not is_dynamic(atom.bound)
        if atom.kind in ("min", "max"):
            arguments = [(kind, operand), (kind, bound)]
            return self._body.pure(_call(kind, f"s{atom.kind}.{_suffix(int64, atom.lanes)}", arguments))
        instruction = _INDEX_INSTRUCTIONS[atom.kind]
        is_narrow = atom.operand.is_below(2**31) and upper_bound(atom.bound) < 2**31
        if not is_narrow or (is_constant and atom.bound.bit_count() == 1):
            return self._body.pure(f"{instruction} {kind} {operand}, {bound}", may_trap=not is_constant)
        # Dividing in 32 bits is a single multiplication, and has vector instructions.
        narrow = _type(int32, atom.lanes)
        operand = self._body.pure(f"trunc {kind} {operand} to {narrow}")
        bound = (
            _literal(atom.bound, int32, atom.lanes)
            if is_constant
            else self._body.pure(f"trunc {kind} {bound} to {narrow}")
        )
        result = self._body.pure(f"{instruction} {narrow} {operand}, {bound}", may_trap=not is_constant)
        return self._body.pure(f"zext {narrow} {result} to {kind}")

    def _value(self, value: Value, lanes: int = 0) -> str:
        lanes = lanes or value.lanes
        if value.op == "literal":
            return _literal(value.detail, value.dtype, lanes)
        pending = [value]
        while pending:  # This does not recurse, since a fused chain can be deeper than Python's stack.
            top = pending[-1]
            missing = [arg for arg in top.args if arg.op != "literal" and arg not in self._known]
            if missing and top not in self._known:
                pending += reversed(missing)
                continue
            if pending.pop() not in self._known:
                self._known[top] = self._operation(top)
        name = self._known[value]
        return name if value.lanes == lanes else self._broadcast(name, value.dtype, lanes)

    def _operation(self, value: Value) -> str:
        op, lanes = value.op, value.lanes
        if op == "index":
            return self._index(value.detail, lanes)
        if op == "address":
            return self._body.pure(f"ptrtoint ptr {self._address(*value.detail)} to i64")
        if op == "formula":
            return self._body.pure(f"bitcast i64 %n{self._kernel.slot_of(value.detail)} to double")
        if op == "shuffle":
            a, b = map(self._value, value.args)
            picked = self._shuffle(value.dtype, value.args[0].lanes, a, b, value.detail)
            return (
                picked if lanes > 1 else self._body.pure(f"extractelement <1 x {_type(value.dtype)}> {picked}, i32 0")
            )

        args = [self._value(arg, lanes) for arg in value.args]
        source = value.args[-1].dtype
        kind, is_float, signed = _type(source, lanes), source.kind == "f", source.kind == "i"
        if op == "splat":
            return args[0]
        if op == "cast":
            return self._cast(args[0], source, value.dtype, lanes)
        if op == "bitcast":
            return self._body.pure(f"bitcast {kind} {args[0]} to {_type(value.dtype, lanes)}")
        if op == "select":
            return self._body.pure(f"select {_type(boolean, lanes)} {args[0]}, {kind} {args[1]}, {kind} {args[2]}")
        if op in _INTRINSICS:
            intrinsic = f"{_INTRINSICS[op]}.{_suffix(source, lanes)}"
            return self._body.pure(_call(kind, intrinsic, [(kind, a) for a in args]))
        if op in ("lt", "le", "eq"):
            op = f"fcmp o{op}" if is_float else "icmp eq" if op == "eq" else f"icmp {'s' if signed else 'u'}{op}"
        elif op == "shr":
            op = "ashr" if signed else "lshr"
        elif is_float:
            op = f"f{op}"
        elif op == "div":
            op = "sdiv" if signed else "udiv"
        return self._body.pure(f"{op} {kind} {', '.join(args)}", may_trap=op in ("sdiv", "udiv"))

    def _cast(self, name: str, source: DType, target: DType, lanes: int) -> str:
        old, new = _type(source, lanes), _type(target, lanes)
        if old == new:
            return name
        grows = source == boolean or target.itemsize > source.itemsize
        if source.kind == "f" and target.kind != "f":
            # `freeze` makes an out-of-range result an arbitrary number rather than LLVM's poison.
            wide = int64 if target.itemsize == 8 or target == uint32 else int32
            whole = self._body.pure(
                f"{'fptoui' if target == uint64 else 'fptosi'} {old} {name} to {_type(wide, lanes)}"
            )
            return self._cast(self._body.pure(f"freeze {_type(wide, lanes)} {whole}"), wide, target, lanes)
        if source.kind == "f":
            instruction = "fptrunc" if target == float32 else "fpext"
        elif target.kind == "f":
            instruction = "sitofp" if source.kind == "i" else "uitofp"
        else:
            instruction = "trunc" if not grows else "sext" if source.kind == "i" else "zext"
        return self._body.pure(f"{instruction} {old} {name} to {new}")

    def _base(self, buffer: ir.Buffer) -> str:
        if buffer.space == "table":
            if (key := (buffer.dtype, buffer.contents)) not in self._tables:
                name, element = self._tables.setdefault(key, self._name("@table")), _type(buffer.dtype)
                contents = f"[{len(buffer.contents)} x {element}] [{_numbers(buffer.contents, element)}]"
                self._globals.append(f"{name} = private unnamed_addr constant {contents}")
            return self._tables[key]
        if buffer.chosen is not None:
            place = self._body.pure(f"getelementptr ptr, ptr %args, i64 {self._index(buffer.chosen)}")
            return self._body.load(f"load ptr, ptr {place}", buffer)
        if buffer not in self._buffers:
            self._buffers[buffer] = self._name("%s")
        return self._buffers[buffer]

    def _address(self, buffer: ir.Buffer, offset: Index) -> str:
        """Add the constant last, so that neighbouring accesses share a register and differ only in displacement."""
        element, fixed = _type(in_memory(buffer.dtype)), constant_term(offset.constant)
        key = buffer, offset.constant - fixed, *offset.terms.items()
        if (address := self._known.get(key)) is None:
            address = self._base(buffer)
            if is_dynamic(rest := offset.constant - fixed):
                address = self._body.pure(f"getelementptr {element}, ptr {address}, i64 {self._number(rest)}")
            # Each loop advances a pointer of its own. A vector of offsets comes last.
            for _, terms in itertools.groupby(self._terms(offset), lambda term: term.lanes > 1 or -term.depth):
                kind = _type(int64, (run := list(terms))[0].lanes)
                address = self._body.pure(f"getelementptr {element}, ptr {address}, {kind} {self._sum(run)}")
            self._known[key] = address
        if fixed:
            pointer = "ptr" if offset.lanes == 1 else f"<{offset.lanes} x ptr>"
            address = self._body.pure(f"getelementptr {element}, {pointer} {address}, i64 {fixed}")
        return address

    def _lane_addresses(self, buffer: ir.Buffer, offset: Index) -> list[str]:
        if parts := offset.lane_by_lane():
            return [self._address(buffer, parts[0] + step) for step in parts[1]]
        addresses = self._address(buffer, offset)
        return [
            self._body.pure(f"extractelement <{offset.lanes} x ptr> {addresses}, i32 {i}") for i in range(offset.lanes)
        ]

    def _load(self, load: ir.Load) -> None:
        dtype, lanes = in_memory(load.buffer.dtype), load.offset.lanes
        kind, mask = _type(dtype, lanes), None if load.mask is None else self._value(load.mask)
        if (start := _start_if_contiguous(load.offset)) is not None:
            loaded = self._load_contiguous(load.buffer, start, lanes, mask)
        elif (parts := load.offset.lane_by_lane()) and parts[1] == list(range(lanes)):
            loaded = self._load_contiguous(load.buffer, parts[0], lanes, mask)
        elif parts and _are_close(parts[1]):
            loaded = self._load_and_shuffle(load.buffer, *parts, mask)
        elif mask:
            address = (f"<{lanes} x ptr>", self._address(load.buffer, load.offset))
            arguments = [address, (_type(boolean, lanes), mask), (kind, "zeroinitializer")]
            loaded = self._body.load(
                _call(kind, f"masked.gather.{_suffix(dtype, lanes)}.v{lanes}p0", arguments), load.buffer
            )
        else:
            loaded = "poison"
            for lane, place in enumerate(self._lane_addresses(load.buffer, load.offset)):
                element = self._body.load(f"load {_type(dtype)}, ptr {place}, align {dtype.itemsize}", load.buffer)
                loaded = self._body.pure(f"insertelement {kind} {loaded}, {_type(dtype)} {element}, i32 {lane}")
        is_bool = load.buffer.dtype == boolean
        self._known[load.result] = self._body.pure(f"icmp ne {kind} {loaded}, zeroinitializer") if is_bool else loaded

    def _load_contiguous(self, buffer: ir.Buffer, start: Index, lanes: int, mask: str | None) -> str:
        dtype, address = in_memory(buffer.dtype), self._address(buffer, start)
        kind = _type(dtype, lanes)
        if mask is None and (whole := self._under_mask(lanes)):
            return self._shuffle(dtype, whole[0], self._load_contiguous(buffer, start, *whole), "poison", range(lanes))
        if mask is None:
            return self._body.load(f"load {kind}, ptr {address}, align {dtype.itemsize}", buffer)
        arguments = [("ptr", address), (_type(boolean, lanes), mask), (kind, "zeroinitializer")]
        return self._body.load(_call(kind, f"masked.load.{_suffix(dtype, lanes)}.p0", arguments), buffer)

    def _under_mask(self, lanes: int) -> tuple[int, str] | None:
        """Return the width and mask of a masked access to this many lanes, or None if a plain access is faster."""
        if not self._cheap_masks or lanes.bit_count() == 1:
            return None
        width = 1 << lanes.bit_length()
        return width, f"<{_numbers([int(lane < lanes) for lane in range(width)], 'i1')}>"

    def _load_and_shuffle(self, buffer: ir.Buffer, start: Index, steps: list[int], mask: str | None) -> str:
        """Load the whole range that the lanes span and shuffle it, which is several times faster than a gather."""
        lanes, places = len(steps), [step - min(steps) for step in steps]
        width = max(places) + 1
        if mask is not None:
            # An element is loaded if any unmasked lane reads it. The caller discards the masked lanes.
            takers = [[lane for lane in range(lanes) if places[lane] == place] for place in range(width)]
            rounds = itertools.zip_longest(*takers, fillvalue=lanes)
            mask, *more = (self._shuffle(boolean, lanes, mask, "zeroinitializer", picks) for picks in rounds)
            for other in more:
                mask = self._body.pure(f"or {_type(boolean, width)} {mask}, {other}")
        span = self._load_contiguous(buffer, start + min(steps), width, mask)
        return self._shuffle(in_memory(buffer.dtype), width, span, "poison", places)

    def _shuffle(self, dtype: DType, lanes: int, a: str, b: str, picks: Sequence[int]) -> str:
        kind = _type(dtype, lanes)
        return self._body.pure(f"shufflevector {kind} {a}, {kind} {b}, <{len(picks)} x i32> <{_numbers(picks, 'i32')}>")

    def _store(self, store: ir.Store) -> None:
        dtype, lanes, start = in_memory(store.buffer.dtype), store.offset.lanes, _start_if_contiguous(store.offset)
        kind, align, value = _type(dtype, lanes), f"align {dtype.itemsize}", self._value(store.value.astype(dtype))
        if store.mask is not None:
            address = self._address(store.buffer, store.offset if start is None else start)
            pointer, name = (
                ("ptr", "store.{}.p0") if start is not None else (f"<{lanes} x ptr>", f"scatter.{{}}.v{lanes}p0")
            )
            arguments = [(kind, value), (pointer, address), (_type(boolean, lanes), self._value(store.mask))]
            self._body.lines.append(_call("void", f"masked.{name.format(_suffix(dtype, lanes))}", arguments))
            return
        if start is not None:
            address = self._address(store.buffer, start)
            if whole := self._under_mask(lanes):
                width, mask = whole
                wide = self._shuffle(dtype, lanes, value, "poison", [min(lane, lanes) for lane in range(width)])
                arguments = [(_type(dtype, width), wide), ("ptr", address), (_type(boolean, width), mask)]
                self._body.lines.append(_call("void", f"masked.store.{_suffix(dtype, width)}.p0", arguments))
            elif store.non_temporal:
                self._needs_fence = True
                hint = f"align {CACHE_LINE}, !nontemporal !{{i32 1}}"
                self._body.lines.append(f"store {kind} {value}, ptr {address}, {hint}")
            else:
                self._body.lines.append(f"store {kind} {value}, ptr {address}, {align}")
            return
        for lane, address in enumerate(self._lane_addresses(store.buffer, store.offset)):
            element = self._body.pure(f"extractelement {kind} {value}, i32 {lane}")
            self._body.lines.append(f"store {_type(dtype)} {element}, ptr {address}, {align}")

    def _slot(self, register: ir.Register) -> str:
        if register not in self._registers:
            self._registers[register] = self._name("%r")
        return self._registers[register]

    def _statements(self, statements: Sequence[ir.Statement]) -> None:
        for s in statements:
            match s:
                case ir.Assign():
                    kind, value = _type(s.register.dtype, s.register.lanes), self._value(s.value)
                    self._body.lines.append(f"store {kind} {value}, ptr {self._slot(s.register)}")
                case ir.Read():
                    kind = _type(s.register.dtype, s.register.lanes)
                    self._known[s.result] = self._body.here(f"load {kind}, ptr {self._slot(s.register)}")
                case ir.Load():
                    self._load(s)
                case ir.Store():
                    self._store(s)
                case ir.Prefetch():  # The constants ask to prefetch data for reading, into the L2 cache.
                    pointer = self._body.pure(f"inttoptr i64 {self._value(s.address)} to ptr")
                    arguments = [("ptr", pointer), ("i32", "0"), ("i32", "2"), ("i32", "1")]
                    self._body.lines.append(_call("void", "prefetch.p0", arguments))
                case ir.For() if self._effects[id(s)]:  # A dry run may leave loops and branches that do nothing.
                    self._loop(s)
                case ir.If() if self._effects[id(s)]:
                    self._if(s)
                case ir.Outlined():
                    self._outlined(s)

    def _outlined(self, block: ir.Outlined) -> None:
        """Emit a block as a separate function. It is passed loop variables and loaded values, and recomputes others."""
        outer = self._body, self._label, self._registers, self._known
        passed = {x: name for x, name in self._known.items() if isinstance(x, Atom) or getattr(x, "op", "") == "result"}
        kinds = {name: _type(x.dtype, x.lanes) if isinstance(x, Value) else "i64" for x, name in passed.items()}
        self._body, self._label, self._registers, self._known = FunctionBody(self._serials), "entry", {}, passed
        self._statements(block.body)
        kinds |= dict.fromkeys(self._buffers.values(), "ptr noalias") | {"%args": "ptr"}
        body = self._with_numbers_loaded(self._body.lines)
        used = set(re.findall(r"%\w+", "\n".join(body)))
        parameters = ", ".join(f"{kind} {name}" for name, kind in kinds.items() if name in used)
        signature = f"{self._name('@part')}({parameters})"
        self._globals.append(self._function(f"internal void {signature}", body))
        self._body, self._label, self._registers, self._known = outer
        self._body.lines.append(f"call void {signature}")

    def _function(self, head: str, body: list[str]) -> str:
        slots = [f"{name} = alloca {_type(r.dtype, r.lanes)}" for r, name in self._registers.items()]
        return "\n".join([f"define {head} {_ATTRIBUTES} {{", "entry:", *slots, *body, "ret void", "}"])

    def _scoped(self, body: Sequence[ir.Statement], variables: Mapping[Atom, str]) -> None:
        size = len(self._known)
        self._known.update(variables.items())
        self._statements(body)
        while len(self._known) > size:
            self._known.popitem()

    def _loop(self, loop: ir.For) -> None:
        start, stop = self._index(loop.start), self._index(loop.stop)
        runs = "true" if (loop.stop - loop.start).is_at_least(1) else self._body.pure(f"icmp slt i64 {start}, {stop}")
        with self._branch(runs):
            top, end, counter, before = self._name("loop"), self._name("end"), self._name("%i"), self._label
            self._body.open_loop(counter, self._effects[id(loop)])
            self._label = top
            self._scoped(loop.body, {loop.variable: counter})
            following = self._body.here(f"add nsw i64 {counter}, 1")
            again = self._body.here(f"icmp ne i64 {following}, {stop}")
            phi = f"{counter} = phi i64 [{start}, %{before}], [{following}, %{self._label}]"
            inside, repeat = self._body.close(), f"br i1 {again}, label %{top}, label %{end}"
            self._body.lines += [f"br label %{top}", f"{top}:", phi, *inside, repeat, f"{end}:"]
            self._label = end

    def _if(self, branch: ir.If) -> None:
        condition, lanes = self._value(branch.condition), branch.condition.lanes
        if lanes > 1:
            condition = self._body.pure(
                _call("i1", f"vector.reduce.or.v{lanes}i1", [(_type(boolean, lanes), condition)])
            )
        with self._branch(condition):
            self._scoped(branch.body, {})

    @contextmanager
    def _branch(self, condition: str) -> Iterator[None]:
        if condition == "true":
            yield
            return
        then, end = self._name("then"), self._name("end")
        self._body.open_branch()
        self._label = then
        yield
        inside, test = self._body.close(), f"br i1 {condition}, label %{then}, label %{end}"
        self._body.lines += [test, f"{then}:", *inside, f"br label %{end}", f"{end}:"]
        self._label = end
