"""Finds the table in a text file, and reads its cells."""

import csv
import gzip
import itertools
import json
import re
import unicodedata
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from gradkiln._errors import ArgumentError, FileError
from gradkiln._text import listed

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
_DELIMITERS = ",;\t|"
# The header is looked for among so many rows.
_SURVEYED_ROWS = 100
_CHUNK_CELLS = 1 << 18
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum:?", re.IGNORECASE)


def is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(SUFFIXES)


def cleaned(cell: str) -> str:
    return cell.strip() if cell.isascii() else unicodedata.normalize("NFC", cell).replace("\u200b", "").strip()


def _key(name: str) -> str:
    return " ".join(cleaned(name).casefold().replace("_", " ").split())


class Chunk(NamedTuple):
    """Some rows: the line on which each ends, and the cells column by column."""

    lines: Sequence[int]
    columns: Sequence[Sequence[str]]


class Table:
    """The header is the first row that has the `wanted` names, and is as wide as the rows below it."""

    def __init__(self, path: Path, wanted: Sequence[str], encoding: str | None) -> None:
        self.path, self._encoding = path, encoding
        candidates = []
        for delimiter in _DELIMITERS:
            rows = list(itertools.islice(self._rows(delimiter, strict=False), _SURVEYED_ROWS))
            for number, (line, row) in enumerate(rows):
                hits = len(set(map(_key, wanted)).intersection(map(_key, row)))
                widths = Counter(len(below) for _, below in rows[number + 1 :]).most_common(1)
                fits = len(row) > 1 and bool(widths) and widths[0][0] >= len(row)
                named = sum(map(bool, map(cleaned, row)))
                candidates.append(((hits, named > 1, fits, -line, named), delimiter, line, row))
        if not candidates:
            raise FileError(f"{path} is empty.")
        _, self.delimiter, self._header_line, header = max(candidates, key=lambda candidate: candidate[0])
        self.names = list(map(cleaned, header))
        if doubled := [name for name, count in Counter(self.names).items() if name and count > 1]:
            raise FileError(f"{path} has several columns named {doubled[0]!r}. Give each a name of its own.")

    def column(self, name: str) -> int:
        """Case, spaces and underscores count only if they have to."""
        alike = [number for number, own in enumerate(self.names) if _key(own) == _key(name)]
        if cleaned(name) in self.names or len(alike) == 1:
            return self.names.index(cleaned(name)) if cleaned(name) in self.names else alike[0]
        raise FileError(
            f"{self.path} has no column {name!r}. A table needs a row of column names, and that on line "
            f"{self._header_line} has {listed(map(repr, self.names))}."
        )

    def chunks(self) -> Iterator[Chunk]:
        rows = (self._checked(*row) for row in self._rows(self.delimiter, strict=True) if self._is_data(*row))
        while chunk := list(itertools.islice(rows, _CHUNK_CELLS // len(self.names) + 1)):
            lines, cells = zip(*chunk, strict=True)
            yield Chunk(lines, list(zip(*cells, strict=True)))

    def _is_data(self, line: int, row: list[str]) -> bool:
        """Files that were joined repeat their header."""
        first = cleaned(row[0].lstrip("\ufeff"))
        is_header = first == self.names[0] and list(map(cleaned, row[1:])) == self.names[1:]
        return (
            line > self._header_line
            and not is_header
            and not (len(row) == 1 < len(self.names) and first.startswith("#"))
        )

    def _checked(self, line: int, row: list[str]) -> tuple[int, list[str]]:
        width = len(self.names)
        if len(row) != width and (any(row[width:]) or any(self.names[len(row) :])):
            advice = " A cell that holds a comma needs quotes." * (len(row) > width and self.delimiter == ",")
            start = self.delimiter.join(row)[:40]
            raise FileError(
                f"{self.path}, line {line}: there are {width} columns, but {len(row)} cells in {start!r}.{advice}"
            )
        if _TOTAL.fullmatch(row[0].strip()):
            raise FileError(
                f"{self.path}, line {line}: {row[0]!r} looks like a row of totals, which is no sample. Remove it.\n"
                "If it is a sample, put another column first."
            )
        return line, row if len(row) == width else (row + [""] * width)[:width]

    def _rows(self, delimiter: str, *, strict: bool) -> Iterator[tuple[int, list[str]]]:
        with self._opened() as file:
            reader, line = csv.reader(file, delimiter=delimiter, skipinitialspace=True, strict=strict), 0
            try:
                for row in reader:
                    line = reader.line_num
                    if any(map(str.strip, row)):
                        yield line, row
            except csv.Error as error:
                if strict:
                    raise FileError(
                        f"{self.path}, line {line + 1}: a quote is out of place or never closed ({error})."
                    ) from None

    @contextmanager
    def _opened(self) -> Iterator[IO[str]]:
        encoding = self._encoding
        try:
            with self.path.open("rb") as file:
                opener = gzip.open if file.read(2) == b"\x1f\x8b" else open
            with opener(self.path, "rb") as file:
                start = file.read(4)
            if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
                raise FileError(f"{self.path} is a workbook or an archive, not text. Save the table as CSV.")
            encoding = encoding or json.detect_encoding(start)  # by the byte-order mark, and else UTF-8
            with opener(self.path, "rt", encoding=encoding, newline="") as text:
                yield text
        except UnicodeError:
            raise FileError(
                f'{self.path} is not text in {encoding}. Save it as "CSV UTF-8", or name its encoding, such as cp1252.'
            ) from None
        except LookupError:
            raise ArgumentError(f"there is no encoding {encoding!r}.") from None
        except (OSError, EOFError, zlib.error) as error:
            raise FileError(f"cannot read {self.path}: {error}") from None
