"""Merges rendered kernels that differ only in integer constants into one, which reads those from its size table."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

# These match the constant that ends a scalar instruction of index arithmetic, in the form that `render.py` writes.
_CHEAP = (
    r"(?:mul nsw|add nsw|icmp \w+) i64 %\w+,|getelementptr \w+, ptr %\w+, i64|call i64 @llvm\.sm\w+\.i64\(i64 %\w+, i64"
)
_CONSTANT = r"( = (?:{}) )(-?\d+)(?=\)?\n)"
# Dividing by a variable is slow, so a divisor may vary only before the first branch, where it is used once in a task.
_IN_ENTRY, _IN_LOOPS = (re.compile(_CONSTANT.format(x)) for x in (rf"{_CHEAP}|u(?:div|rem) i(?:32|64) %\w+,", _CHEAP))
_MAX_VARIABLES = 12  # More would not fit in the registers.


class Merged(NamedTuple):
    """A kernel's source, and the size table with which it does the work of each of the original sources."""

    source: str
    tables: dict[str, list[int]]


def merge_similar(sources: Iterable[str]) -> Iterator[Merged]:
    """Merge what can be merged of some distinct kernels, none of which has a size table yet."""
    families: dict[tuple[str, ...], dict[str, list[int]]] = defaultdict(dict)
    for source in sources:
        if source.count("define ") == 1:  # An outlined function would not see the table.
            texts, constants = _split(source)
            families[texts][source] = constants
    for texts, members in families.items():
        columns = list(zip(*members.values(), strict=True))
        varying = list(dict.fromkeys(column for column in columns if len(set(column)) > 1))
        if 0 < len(varying) <= _MAX_VARIABLES:
            tables = dict(zip(members, map(list, zip(*varying, strict=True)), strict=True))
            yield Merged(_joined(texts, columns, varying), tables)


def _split(source: str) -> tuple[tuple[str, ...], list[int]]:
    """Return the constants that may become variables, and the texts before, between and after them."""
    entry, branch, rest = source.partition("\nbr ")
    *first, last = _IN_ENTRY.split(entry + branch)
    pieces = first + _IN_LOOPS.split(last + rest)
    texts = [text + instruction for text, instruction in zip(pieces[:-1:3], pieces[1::3], strict=True)]
    return (*texts, pieces[-1]), list(map(int, pieces[2::3]))


def _joined(texts: tuple[str, ...], columns: list[tuple[int, ...]], varying: list[tuple[int, ...]]) -> str:
    pieces = []
    for text, column in zip(texts, columns, strict=False):
        suffix = ".i32" if " i32 %" in text.rpartition("\n")[2] else ""
        pieces += [text, f"%n{varying.index(column)}{suffix}" if column in varying else str(column[0])]
    source = "".join([*pieces, texts[-1]])
    arguments = source.count(".at = getelementptr ptr, ptr %args")
    loads = [f"%sizes.at = getelementptr ptr, ptr %args, i64 {arguments}", "%sizes = load ptr, ptr %sizes.at"]
    for slot in range(len(varying)):
        loads += [f"%at{slot} = getelementptr i64, ptr %sizes, i64 {slot}", f"%n{slot} = load i64, ptr %at{slot}"]
        loads.append(f"%n{slot}.i32 = trunc i64 %n{slot} to i32")
    return source.replace("entry:", "\n".join(["entry:", *loads]), 1)
