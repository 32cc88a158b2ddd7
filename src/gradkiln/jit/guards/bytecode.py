"""Finds the sources in a function's bytecode: the chains of attributes and items that it reads.

This is a small abstract interpreter. It models the few instructions that build or consume a source. At any other
instruction, and wherever control flow merges, all sources on its stack count as used in full. So an instruction that a
new version of Python adds makes the guards stricter, never weaker.
"""

from __future__ import annotations

import dis
import re
from collections.abc import Hashable
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import lru_cache
from types import CodeType
from typing import Any, Literal, NamedTuple


class SourceUse(IntEnum):
    """How the code uses the value that a source leads to."""

    VALUE = auto()  # The code may read the whole value, or pass it on.
    ARGUMENT = auto()  # The value is the argument of a call.
    OPERAND = auto()  # The value is the operand of an operator or of `str`.
    IDENTITY = auto()  # The code only compares the value with None, or stores something in it.
    LENGTH = auto()
    UPDATE = auto()  # The value is the target of an augmented assignment, as in `calls += 1`.


class Wildcard(Enum):
    ANY = auto()


# This stands for a key that is computed in a way that the analysis does not follow.
ANY = Wildcard.ANY


@dataclass(frozen=True)
class Prefixed:
    """A computed string of which only the start is known, as in `f"conv{number}"`."""

    start: str


@dataclass(frozen=True)
class Text:
    """A string that is joined from constants and the text of variables, as in `f"conv{number}"` or `str(kind)`."""

    parts: tuple[str | Source, ...]


class Accessor(NamedTuple):
    """One link of a source. A "probe" is `getattr` or `hasattr`, a "member" is `key in x`, and "get" is `x.get(key)`.

    A "direct" accessor is `object.__getattribute__`, which passes over the class's own method of that name. The key is
    a constant, `ANY`, `Prefixed`, `Text`, or the source of a variable that holds the key.
    """

    kind: Literal["attribute", "probe", "direct", "item", "member", "get"]
    key: Hashable


Accessors = tuple[Accessor, ...]


class Source(NamedTuple):
    """An access path: a root, the accessors that are applied to it, and the use of the result.

    The root "variable" is a local or free variable, and "globals" is the result of `globals()`. The root "import" has
    the name, level and from-list of an import statement as its `name`. The root "super" is the result of `super()`,
    and its `name` is the variable that holds the object.
    """

    root: Literal["global", "variable", "globals", "import", "super", "constant", "unknown"]
    name: Any = None
    accessors: Accessors = ()
    use: SourceUse = SourceUse.VALUE

    def then(self, accessor: Accessor) -> Source:
        root = _UNKNOWN if self.root == "constant" else self
        return root._replace(accessors=(*root.accessors, accessor))


@dataclass(frozen=True)
class Accesses:
    """What one code object reads and writes."""

    sources: tuple[Source, ...]
    # The local, free and global variables that it assigns or deletes.
    assigned_variables: frozenset[str]
    assigned_attributes: frozenset[str]
    # The sources that it only returns. Its variables still have the same values when the call ends.
    returned: frozenset[Source]
    # The name and the arguments of each call of an attribute whose arguments are all constants or variables.
    plain_calls: tuple[tuple[Hashable, tuple[Source, ...]], ...]
    # The result of each call of `getattr` or `hasattr`, by the offset of its instruction.
    probes: dict[int, Source]


_UNKNOWN = Source("unknown")
_SLICE = Source("constant", ANY)
_GETATTRIBUTE = Accessor("attribute", "__getattribute__")
_WITHOUT_EFFECT = {"CACHE", "EXTENDED_ARG", "KW_NAMES", "NOP", "NOT_TAKEN", "PRECALL", "PUSH_NULL", "RESUME"}
# Instructions that replace their operands by one result.
_OPERATORS = ("BINARY_", "BUILD_", "COMPARE_OP", "CONVERT_VALUE", "FORMAT_", "UNARY_")
# Since Python 3.13 one instruction can name two variables, as in STORE_FAST_LOAD_FAST.
_VARIABLE_ACCESS = re.compile(r"(LOAD|STORE|DELETE)_(?:FROM_DICT_OR_|CLASS)?(FAST|DEREF|CLOSURE|GLOBAL|NAME)")
# This table says how each of these builtins uses its first argument.
_FIRST_ARGUMENTS = {"len": SourceUse.LENGTH, "isinstance": SourceUse.IDENTITY}
_FIRST_ARGUMENTS |= dict.fromkeys(["str", "repr"], SourceUse.OPERAND)
_FORMAT_FIELD = re.compile(r"\{\w*(?:\[[^]]*\])*\.([\w.]+)")


@lru_cache(maxsize=4096)
def accesses_of(code: CodeType) -> Accesses:
    """Return the accesses of this code alone. Nested functions are analysed when they run."""
    interpreter = _AbstractInterpreter(code.co_varnames[0] if code.co_argcount else None)
    for instruction in dis.get_instructions(code):
        interpreter.run(instruction)
    # After a handled exception, the code goes on although it had reached a `return`.
    returned = frozenset(() if code.co_exceptiontable else interpreter.returned.keys() - interpreter.sources.keys())
    sources = tuple(interpreter.sources | interpreter.returned)
    assigned = frozenset(interpreter.variables), frozenset(interpreter.attributes)
    return Accesses(sources, *assigned, returned, tuple(interpreter.plain_calls), interpreter.probes)


def format_fields(text: str) -> list[Accessors]:
    """Return the attributes that `text.format` would read, as in `"{0.scale}".format(config)`."""
    return [tuple(Accessor("attribute", name) for name in field.split(".")) for field in _FORMAT_FIELD.findall(text)]


class _AbstractInterpreter:
    """Collects sources. `_stack` mirrors the top of Python's value stack, without the NULL before a call."""

    def __init__(self, first_parameter: str | None) -> None:
        self._super = Source("super", first_parameter) if first_parameter else _UNKNOWN
        self.sources: dict[Source, None] = {}
        self.returned: dict[Source, None] = {}
        self.plain_calls: list[tuple[Hashable, tuple[Source, ...]]] = []
        self.probes: dict[int, Source] = {}
        self.variables: set[str] = set()
        self.attributes: set[str] = set()
        self._stack: list[Source] = []

    def run(self, instruction: dis.Instruction) -> None:
        name, argument = instruction.opname, instruction.argval
        if instruction.is_jump_target:
            self._flush()
        if name in _WITHOUT_EFFECT:
            return
        if accesses := _VARIABLE_ACCESS.findall(name):
            self._variables(name, accesses, argument if isinstance(argument, tuple) else (argument,))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            self._constant(argument)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            self._stack.append(self._pop().then(Accessor("attribute", argument)))
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and instruction.argrepr == "[]"):
            key = self._key(self._pop())
            self._stack.append(self._pop().then(Accessor("item", key)))
        elif name == "BINARY_OP" and instruction.argrepr.endswith("="):
            self._consume(SourceUse.VALUE, SourceUse.UPDATE)
            self._stack.append(_UNKNOWN)
        elif name == "CONTAINS_OP":
            container = self._pop()
            self._emit(container.then(Accessor("member", self._key(self._pop()))))
            self._stack.append(_UNKNOWN)
        elif name == "IS_OP":
            self._consume(SourceUse.IDENTITY, SourceUse.IDENTITY)
            self._stack.append(_UNKNOWN)
        elif name.startswith(_OPERATORS):
            self._operator(instruction)
        elif name in ("CALL", "CALL_KW"):
            self._call([self._pop() for _ in range(argument + (name == "CALL_KW"))][::-1], instruction.offset)
        elif name == "COPY" and argument <= len(self._stack):
            self._stack.append(self._stack[-argument])
        elif name == "SWAP" and argument <= len(self._stack):
            self._stack[-1], self._stack[-argument] = self._stack[-argument], self._stack[-1]
        elif name == "RETURN_VALUE" and self._stack and self._stack[-1].accessors:
            self.returned[self._pop()] = None
            self._flush()
        elif name == "LOAD_SUPER_ATTR":
            instance, kind, function = self._pop(), self._pop(), self._pop()
            self._emit(function, SourceUse.IDENTITY)
            self._stack.append(self._super_of(kind, instance).then(Accessor("attribute", argument)))
        elif name == "IMPORT_NAME":
            from_list, level = self._pop().name, self._pop().name
            self._emit(Source("import", (argument, level or 0, tuple(from_list or ()))))
            self._flush()
        else:
            self._other(name, argument)

    def _operator(self, instruction: dis.Instruction) -> None:
        count, result = 1 - dis.stack_effect(instruction.opcode, instruction.arg), _UNKNOWN
        makes_text = instruction.opname == "BUILD_STRING" or instruction.argrepr in ("+", "%")
        first = self._stack[-count] if makes_text and 0 < count <= len(self._stack) else _UNKNOWN
        if first.root == "constant" and isinstance(first.name, str):
            result = Source("constant", Prefixed(first.name.partition("%")[0]))
        is_formatting = instruction.opname in ("FORMAT_VALUE", "FORMAT_SIMPLE") and not instruction.arg
        if (is_formatting or instruction.opname == "BUILD_STRING") and 0 < count <= len(self._stack):
            result = _text_of(self._stack[-count:]) or result
        elif instruction.opname == "BUILD_SLICE":
            result = _SLICE
        self._consume(*[SourceUse.OPERAND] * count)
        self._stack.append(result)

    def _other(self, name: str, argument: Any) -> None:
        if name in ("STORE_ATTR", "DELETE_ATTR"):
            self.attributes.add(argument)
            self._consume(SourceUse.IDENTITY)
        elif name == "STORE_SUBSCR":
            # What a store to a slice does depends on the items that are there.
            is_slice = any(key == _SLICE or type(key.name) is slice for key in self._stack[-1:])
            self._consume(SourceUse.VALUE, SourceUse.VALUE if is_slice else SourceUse.IDENTITY)
        elif name.endswith("_NONE") and name.startswith("POP_JUMP"):
            self._consume(SourceUse.IDENTITY)
        elif name == "MATCH_CLASS":  # A positional pattern reads an attribute that `__match_args__` names.
            keywords = self._pop()
            for attribute in keywords.name if keywords.root == "constant" and not argument else (ANY,):
                self._emit(_UNKNOWN.then(Accessor("attribute", attribute)))
        self._flush()
        if name == "IMPORT_FROM":
            self._stack.append(_UNKNOWN.then(Accessor("attribute", argument)))

    def _variables(self, name: str, accesses: list[tuple[str, str]], variables: tuple[str, ...]) -> None:
        if "FROM_DICT" in name:
            self._flush()
        for (verb, scope), variable in zip(accesses, variables, strict=True):
            if verb == "LOAD":
                source = Source("global" if scope in ("GLOBAL", "NAME") else "variable", variable)
                if scope == "CLOSURE":  # The nested function reports how it uses the value.
                    self._emit(source, SourceUse.IDENTITY)
                self._stack.append(_UNKNOWN if scope == "CLOSURE" else source)
            else:
                self.variables.add(variable)
                self._consume(*[SourceUse.VALUE] * (verb == "STORE"))

    def _constant(self, value: Any) -> None:
        self._stack.append(Source("constant", value))
        for accessors in format_fields(value) if isinstance(value, str) else ():
            self._emit(Source("unknown", None, accessors))

    def _call(self, arguments: list[Source], offset: int) -> None:
        function, result = self._pop(), _UNKNOWN
        builtin = function.name if function.root == "global" and not function.accessors else None
        count = len(arguments)
        if builtin in ("getattr", "hasattr") and count in (2, 3):
            result = self.probes[offset] = arguments.pop(0).then(Accessor("probe", self._key(arguments.pop(0))))
        elif builtin == "super" and count in (0, 2):
            result, arguments = self._super_of(*arguments) if arguments else self._super, []
        elif function.root == "super" and function.accessors == (_GETATTRIBUTE,) and count == 1:
            self.sources[function] = None
            result = Source("variable", function.name).then(Accessor("direct", self._key(arguments.pop())))
        elif function == Source("global", "object", (_GETATTRIBUTE,)) and count == 2:
            self._emit(arguments[0])
            result = arguments.pop(0).then(Accessor("direct", self._key(arguments.pop(0))))
        elif builtin == "vars" and count == 1:
            result = arguments.pop().then(Accessor("attribute", "__dict__"))
        elif builtin == "globals" and count == 0:
            result = Source("globals")
        elif function.accessors[-1:] == (Accessor("attribute", "get"),) and count in (1, 2):
            owner = function._replace(accessors=function.accessors[:-1])
            result = owner.then(Accessor("get", self._key(arguments.pop(0))))
        elif builtin in _FIRST_ARGUMENTS and count:
            result = (_text_of(arguments) if builtin == "str" and count == 1 else None) or result
            self._emit(arguments.pop(0), _FIRST_ARGUMENTS[builtin])
        else:
            self._emit(function)
            if function.accessors and all(x.root == "constant" or _is_plain(x) for x in arguments):
                self.plain_calls.append((function.accessors[-1].key, tuple(arguments)))
        if builtin is not None:
            self._emit(function, SourceUse.IDENTITY)
        for argument in arguments:
            self._emit(argument, SourceUse.ARGUMENT)
        self._stack.append(result)

    def _super_of(self, kind: Source, instance: Source) -> Source:
        self._emit(kind)
        if kind == Source("variable", "__class__") and instance == Source("variable", self._super.name):
            return self._super
        self._emit(instance)
        return Source("super", instance.name) if instance == Source("variable", instance.name) else _UNKNOWN

    def _key(self, source: Source) -> Hashable:
        self._emit(source)
        if source.root == "constant":
            return source.name
        return source if _is_plain(source) else ANY

    def _pop(self) -> Source:
        return self._stack.pop() if self._stack else _UNKNOWN

    def _consume(self, *uses: SourceUse) -> None:
        for use in uses:
            self._emit(self._pop(), use)

    def _flush(self) -> None:
        self._consume(*[SourceUse.VALUE] * len(self._stack))

    def _emit(self, source: Source, use: SourceUse = SourceUse.VALUE) -> None:
        if source.root != "constant" and source != _UNKNOWN:
            self.sources[source._replace(use=use)] = None
        if source.accessors[-1:] == (_GETATTRIBUTE,):
            # Its call is not followed, as when the name is chosen by a branch, so it may read any attribute.
            is_own = source.root == "super" and len(source.accessors) == 1
            self._emit((Source("variable", source.name) if is_own else _UNKNOWN).then(Accessor("direct", ANY)))


def _is_plain(source: Source) -> bool:
    """Return whether a source is a variable, or a chain of its attributes and of items with constant keys."""
    links = (kind == "attribute" or (kind == "item" and type(key) in (int, str)) for kind, key in source.accessors)
    return source.root in ("global", "variable") and all(links)


def _text_of(pieces: list[Source]) -> Source | None:
    parts: list[str | Source] = []
    for piece in pieces:
        if piece.root == "constant" and isinstance(piece.name, str | Text):
            parts += piece.name.parts if isinstance(piece.name, Text) else [piece.name]
        elif _is_plain(piece):
            parts.append(piece)
        else:
            return None
    return Source("constant", Text(tuple(parts)))
