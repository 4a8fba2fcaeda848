"""Tables as spreadsheets save them and as people type them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tbsg.data.times import decimal_marks
from tbsg_runtime.base.errors import TbsgError

SEPARATORS = ",;\t|"
TITLE_ROWS = 20  # the most rows above the header, not counting empty ones
VIDEO_NAMES = ("vid", "video", "video id", "video name", "file", "file name", "filename")
Columns = Mapping[str, Sequence[str]]  # the names that each column may have, the best first


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    header: list[str]
    positions: dict[str, int]
    rows: list[tuple[str, list[str]]]  # each after the words that say where it is

    def named(self, row: list[str]) -> dict[str, str]:
        if any(row[len(self.header) :]) or len(row) <= max(self.positions.values()):
            remedy = f". Put quotes around a cell that has {self.separator!r} in it" * (len(row) > len(self.header))
            raise ValueError(f"it has {len(row)} cells and the header has {len(self.header)}{remedy}")
        return {name: row[position] for name, position in self.positions.items()}

    def column(self, *names: str) -> list[str]:
        """The cells of these columns."""
        positions = [self.positions[name] for name in names]
        return [row[position] for _, row in self.rows for position in positions if position < len(row)]

    def decimal_marks(self, *names: str) -> set[str]:
        """Spreadsheets separate with semicolons where the comma is the decimal mark."""
        return decimal_marks(self.column(*names)) or {"," if self.separator == ";" else "."}


def find_table(path: Path, text: str, columns: Columns) -> Table | None:
    """The rows under the first header that has all of `columns`, or None if there is no such header."""
    lines = text.split("\n")
    filled = (index for index, line in enumerate(lines) if line.strip(f'{SEPARATORS} "'))
    for index in islice(filled, TITLE_ROWS + 1):
        if len(lines[index]) > csv.field_size_limit():
            continue
        for separator in SEPARATORS:
            header = [_heading(cell) for cell in next(_reader([lines[index]], separator))]
            found = {key: next((name for name in names if name in header), None) for key, names in columns.items()}
            if all(found.values()):
                if twice := [name for name in found.values() if header.count(str(name)) > 1]:
                    raise TbsgError(f"{path} line {index + 1} has two '{twice[0]}' columns. Rename or delete one.")
                positions = {key: header.index(str(name)) for key, name in found.items()}
                return Table(path, separator, header, positions, list(_rows(path, lines, index, separator)))
    return None


def _reader(lines: Sequence[str], separator: str, strict: bool = False) -> Iterator[list[str]]:
    return csv.reader((f"{line}\n" for line in lines), delimiter=separator, skipinitialspace=True, strict=strict)


def _heading(cell: str) -> str:
    """'Start_time (s)' is 'start time'. Any other unit stays, so that such a column is not taken for seconds."""
    words = " ".join(re.sub(r"[\W_]", " ", cell.lower()).split())
    return re.sub(r"( in)? (s|secs?|seconds|(h+ )?mm? ss)$", "", words)


def _rows(path: Path, lines: list[str], header: int, separator: str) -> Iterator[tuple[str, list[str]]]:
    reader = _reader(lines[header + 1 :], separator)
    first = header + 1  # the index of the row's first line
    try:
        for row in reader:
            count = 1 + sum(cell.count("\n") for cell in row)
            if count > 1:  # A stray quote would swallow the rows below it. Only there is the reading strict.
                next(_reader(lines[first : first + count], separator, strict=True))
            cells = [_cell(cell) for cell in row]
            if any(cells) and lines[first].removeprefix("\ufeff") != lines[header]:  # which joined files repeat
                yield f"{path} line {first + 1}", cells
            first += count
    except csv.Error as error:
        raise TbsgError(
            f"{path} line {first + 1} has a quote that is not closed, or a cell that is too long ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from error


def _cell(cell: str) -> str:
    """="00607" is how exports keep a spreadsheet from making a number of an id."""
    cell = cell.strip()
    return cell[2:-1] if cell.startswith('="') and cell.endswith('"') else cell
