"""Tables as spreadsheets save them and as people type them."""

import csv
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tbsg.data.times import decimal_marks
from tbsg.data.workbook import NoValue, read_sheets
from tbsg_runtime.base.errors import FileFault, TbsgError

SEPARATORS = ",;\t|"
TITLE_ROWS = 20  # the most rows above the header, not counting empty ones
VIDEO_NAMES = ("vid", "video", "video id", "video name", "file", "file name", "filename")
OPTIONAL = ("verdict",)
Columns = Mapping[str, Sequence[str]]  # the names that each column may have, the best first


@dataclass(frozen=True)
class Table:
    path: Path
    separator: str
    header: list[str]
    positions: dict[str, int]
    rows: list[tuple[str, list[str]]]  # each after the words that say where it is

    def named(self, row: list[str]) -> dict[str, str]:
        if any(row[len(self.header) :]) or any(
            position >= len(row) for name, position in self.positions.items() if name not in OPTIONAL
        ):
            remedy = f". Put quotes around a cell that has {self.separator!r} in it" * (len(row) > len(self.header))
            raise FileFault(f"it has {len(row)} cells and the header has {len(self.header)}{remedy}")
        cells = {name: row[position] for name, position in self.positions.items() if position < len(row)}
        for name, cell in cells.items():
            if isinstance(cell, NoValue):
                raise FileFault(f"its {name} is {cell}")
        return cells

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
            if positions := _positions(header, columns, f"{path} line {index + 1}"):
                return Table(path, separator, header, positions, list(_rows(path, lines, index, separator)))
    return None


def find_sheet(path: Path, data: bytes, columns: Columns, name: str | None) -> Table | None:
    """The one sheet of a workbook that has such a header. Of several, such as two splits, one must be named."""
    tables = {}
    for title, rows in read_sheets(path, data).items():
        for index, (number, cells) in enumerate(rows[: TITLE_ROWS + 1]):
            header = list(map(_heading, cells))
            if positions := _positions(header, columns, f"{path} sheet '{title}' row {number}"):
                below = [
                    (f"{path} sheet '{title}' row {number}", (row + [""] * len(header))[: len(header)])
                    for number, row in rows[index + 1 :]
                    if row != cells and any(row[place] for place in positions.values() if place < len(row))
                ]
                tables[title] = Table(path, "\t", header, positions, below)
                break
    if name is None and len(filled := [table for table in tables.values() if table.rows]) < 2:
        return next(iter(filled or tables.values()), None)
    if tables and name not in tables:
        titles = ", ".join(f"'{title}' ({len(table.rows)} rows)" for title, table in tables.items())
        raise TbsgError(f"{path} has these columns in the sheets {titles}. Name one, as in {path}:{next(iter(tables))}")
    return tables.get(name or "")


def file_and_part(path: Path) -> tuple[Path, str | None]:
    """A path may end in `:SPLIT` or `:SHEET`."""
    name, colon, part = path.name.rpartition(":")
    if colon and name and not path.exists():
        return path.parent / name, part
    return path, None


def check_no_part(path: Path, part: str | None) -> None:
    if part is not None:
        raise TbsgError(f"{path} has no named splits. Leave out ':{part}'.")


def _positions(header: list[str], columns: Columns, where: str) -> dict[str, int] | None:
    found = {key: name for key, names in columns.items() if (name := next((n for n in names if n in header), None))}
    if not all(key in found or key in OPTIONAL for key in columns):
        return None
    if twice := [name for name in found.values() if header.count(name) > 1]:
        raise TbsgError(f"{where} has two '{twice[0]}' columns. Rename or delete one.")
    return {key: header.index(name) for key, name in found.items()}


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
