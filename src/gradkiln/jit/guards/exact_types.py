"""Pins the sizes that meet a test like `type(n) is int`. Unlike `isinstance`, that can tell one from a plain number."""

import dis
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from gradkiln.sizes.scope import Retrace, pin_all, symbols_of_trace
from gradkiln.sizes.symbolic import Symbolic

_NUMBER_TYPES = frozenset(["int", "float"])
_SOURCES_OF_SIZES = frozenset(["shape", "size", "len", "numel"])


def may_test_types(code: CodeType) -> bool:
    return "type" in code.co_names and not _NUMBER_TYPES.isdisjoint(code.co_names)


def pin_tested_sizes(frame: FrameType) -> None:
    """Pin the sizes that a frame's tests of exact types may see. Call this when it starts and when it returns."""
    if not (symbols := symbols_of_trace()):
        return
    names, variables = _names_in_tests(frame.f_code), frame.f_locals
    values = [item for name in names & variables.keys() for item in _items(variables[name])]
    reads_shapes = not _SOURCES_OF_SIZES.isdisjoint(names - variables.keys())
    with suppress(Retrace):  # A profiling hook must not raise. The scope raises it again when the trace ends.
        pin_all(symbols if reads_shapes else [x for x in values if issubclass(type(x), Symbolic)])


def _items(value: Any) -> Any:
    return value if type(value) in (tuple, list) else [value]


@lru_cache(maxsize=1024)
def _names_in_tests(code: CodeType) -> frozenset[str]:
    """Return the variables and attributes on the lines that name both `type` and a type of number."""
    lines: dict[int | None, set[str]] = defaultdict(set)
    for instruction in dis.get_instructions(code):
        if "LOAD_" in instruction.opname and instruction.opname != "LOAD_CONST" and instruction.positions:
            # Since Python 3.13 one instruction may load two variables.
            lines[instruction.positions.lineno].update(x for x in _items(instruction.argval) if type(x) is str)
    return frozenset().union(*(names for names in lines.values() if "type" in names and names & _NUMBER_TYPES))
