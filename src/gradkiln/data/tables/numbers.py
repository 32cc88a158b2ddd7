"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from gradkiln._dtypes import Array, float64

MARKS = (".", ",")
MISSING = frozenset(["", "na", "n/a", "#n/a", "nan", "null", "none", "?", "-", "\u2013", "\u2014"])

# The minus sign, and the full-width forms of East Asian keyboards.
_ASCII_FORMS = {0x2212: ord("-")} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_CURRENCY = r"(?:[$€£¥₹]|USD|EUR|GBP|CHF)"
_AFFIXES = re.compile(rf"'?(\()?([-+]?)\s*{_CURRENCY}?\s*([-+]?)(.*?)\s*(?:(%)|{_CURRENCY})?(-?)(?(1)\))")
_DIGITS = {
    mark: re.compile(
        rf"(?:[1-9][0-9]{{0,2}}(?P<gap>[{other}'\u2019\s])(?:[0-9]{{2,3}}(?P=gap))*[0-9]{{3}}|[0-9]+|(?=[{mark}][0-9]))"
        rf"(?:[{mark}][0-9]*)?(?:[eE][-+]?[0-9]+)?"
    )
    for mark, other in (".,", ",.")
}
_PLAIN = {mark: re.compile(rf"[-+0-9eE {mark}]*") for mark in MARKS}


@lru_cache(maxsize=4096)
def number(cell: str, mark: str) -> float | None:
    """With this decimal mark. None if it is no number."""
    parts = _AFFIXES.fullmatch(cell.translate(_ASCII_FORMS))
    if parts is None or not _DIGITS[mark].fullmatch(parts[4]):
        return None
    bracket, *signs = parts.group(1, 2, 3, 6)
    if sum(map(bool, [bracket, *signs])) > 1:
        return None
    value = float(re.sub(rf"[^-+0-9eE{mark}]", "", parts[4]).replace(",", "."))
    return (-value if bracket or "-" in signs else value) / (100 if parts[5] else 1)


def plain_numbers(cells: Sequence[str], mark: str) -> Array | None:
    """The quick way, if every cell is written as a program would write it."""
    if not _PLAIN[mark].fullmatch("".join(cells)):
        return None
    try:
        return np.array(cells if mark == "." else [cell.replace(",", ".") for cell in cells], float64)
    except ValueError:
        return None
