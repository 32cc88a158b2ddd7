"""The first pass over a table: what each column holds, and which mark its numbers have."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from gradkiln._errors import FileError
from gradkiln.data.tables.numbers import MARKS, MISSING, number, plain_numbers
from gradkiln.data.tables.text import Table, cleaned

# A line, and the text of a cell on it.
Example = tuple[int, str]


@dataclass
class Findings:
    """Of one column. `values` is None once it has more than `most_values` different ones."""

    most_values: int
    values: Counter[str] | None = field(default_factory=Counter)
    numbers: int = 0
    texts: int = 0
    first_text: Example | None = None
    # The first number that can have only this decimal mark, or under "" the first that means another with each.
    marks: dict[str, Example] = field(default_factory=dict)

    def add(self, lines: Sequence[int], cells: Sequence[str]) -> None:
        if self.values is not None:
            for cell, count in Counter(cells).items():
                self.values[cleaned(cell)] += count
            self.values = self.values if len(self.values) <= self.most_values else None
        known = next((mark for mark in MARKS if mark in self.marks), None)
        if (known or "." not in "".join(cells)) and plain_numbers(cells, known or ".") is not None:
            self.numbers += len(cells)
            return
        for line, cell in zip(lines, map(cleaned, cells), strict=True):
            if cell.lower() in MISSING:
                continue
            by_point, by_comma = (number(cell, mark) for mark in MARKS)
            if by_point is None and by_comma is None:
                self.texts, self.first_text = self.texts + 1, self.first_text or (line, cell)
                continue
            self.numbers += 1
            if by_point != by_comma:
                self.marks.setdefault("." if by_comma is None else "," if by_point is None else "", (line, cell))


def survey(table: Table, most_values: dict[int, int]) -> tuple[dict[int, Findings], int]:
    """Of the columns that `most_values` has, and the number of rows."""
    findings, rows = {column: Findings(most) for column, most in most_values.items()}, 0
    for chunk in table.chunks():
        rows += len(chunk.lines)
        for column, found in findings.items():
            found.add(chunk.lines, chunk.columns[column])
    if not rows:
        raise FileError(f"{table.path} has column names, but no rows below them.")
    return findings, rows


def decimal_mark(table: Table, numeric: Sequence[Findings], usual: str | None = None) -> str:
    """`usual` decides where the numbers themselves do not."""
    seen = {mark: min(found) for mark in (*MARKS, "") if (found := [x.marks[mark] for x in numeric if mark in x.marks])}
    if "." in seen and "," in seen:
        (line, cell), (other_line, other) = seen["."], seen[","]
        raise FileError(
            f"{table.path} has a decimal point in {cell!r} on line {line}, but a decimal comma in {other!r} on line "
            f"{other_line}. Keep to one."
        )
    if mark := next((mark for mark in MARKS if mark in seen), None):
        return mark
    doubtful = [x.marks[""] for x in numeric if "" in x.marks]
    if not doubtful or (table.delimiter == "," and not any("," in cell for _, cell in doubtful)):
        return "."
    if usual is None:
        line, cell = min(doubtful)
        raise FileError(
            f"{table.path}, line {line}: {cell!r} may be {number(cell, '.'):g} or {number(cell, ','):g}. "
            'Say which with the option decimal: "." or ",".'
        )
    return usual
