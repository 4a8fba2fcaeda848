"""The sheets of an Excel workbook, with each cell as the text that was typed into it."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from tbsg_runtime.base.errors import FileFault, naming, parsing
from tbsg_runtime.base.limits import MAX_WORKBOOK_BYTES, MAX_WORKBOOK_CELLS, check_count

ZIP, OLD_OFFICE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
SAVE_AS = "Save it as .xlsx with no password, or as 'CSV UTF-8'"
Rows = list[tuple[int, list[str]]]  # those that are not empty, each after its number


class NoValue(str):
    """A cell that cannot be used. The text says why, and it matters only in a column that is read."""


def is_workbook(data: bytes) -> bool:
    return data.startswith((ZIP, OLD_OFFICE))


def read_sheets(path: Path, data: bytes) -> dict[str, Rows]:
    """The sheets that are not hidden, by name."""
    import openpyxl

    with naming(path, "a workbook"), warnings.catch_warnings(action="ignore"):  # of charts and the like, left unread
        _check_archive(data)
        with parsing():  # It gives either the formulas or what they last came to.
            books = [openpyxl.load_workbook(io.BytesIO(data), True, data_only=each) for each in (True, False)]
        sheets: dict[str, Rows] = {}
        cells = 0
        for values, formulas in zip(*(book.worksheets for book in books), strict=True):
            if values.sheet_state != "visible":
                continue
            sheets[values.title] = []
            for number, row, typed in zip(count(1), _rows(values), _rows(formulas), strict=False):
                check_count(cells := cells + 1 + len(row), MAX_WORKBOOK_CELLS, "cells or more")
                if any(texts := list(map(_text, row, typed))):
                    sheets[values.title].append((number, texts))
        return sheets


def _check_archive(data: bytes) -> None:
    if data.startswith(OLD_OFFICE):
        raise FileFault(f"it is in the old .xls format, or has a password. {SAVE_AS}")
    with parsing(), zipfile.ZipFile(io.BytesIO(data)) as archive:
        members = archive.infolist()
    if not any(member.filename.endswith("workbook.xml") for member in members):
        raise FileFault(f"it is a zip archive of another kind, such as .ods or .numbers. {SAVE_AS}")
    check_count(sum(member.file_size for member in members), MAX_WORKBOOK_BYTES, "bytes unpacked")


def _rows(sheet: Any) -> Iterator[Any]:
    sheet.reset_dimensions()  # Some writers state a wrong size.
    with parsing():
        yield from sheet.iter_rows()


def _text(cell: Any, typed: Any) -> str:
    value = cell.value
    if value is None:
        is_unworked = typed.data_type == "f" and cell.data_type == "n"
        return NoValue("a formula with no stored result. Open the workbook and save it again") if is_unworked else ""
    if cell.data_type == "e":
        return NoValue(f"the error {value}")
    if isinstance(value, str | bool):
        return str(value).strip()
    with parsing():
        shown = cell.number_format or ""
    if isinstance(value, int | float):
        return _number(value, shown)
    if isinstance(value, datetime.time):
        value = datetime.datetime.combine(datetime.date.min, value) - datetime.datetime.min
    elif isinstance(value, datetime.datetime) and value.year == 1900:  # a time past 24:00
        value -= datetime.datetime(1899, 12, 31)
    if isinstance(value, datetime.timedelta):
        return _clock(value.total_seconds(), shown)
    return NoValue(
        f"the date {value:%Y-%m-%d}. If it was not typed as one, format the column as text and type it again"
    )


def _number(value: float, shown: str) -> str:
    if abs(value) >= 1e15:  # A spreadsheet has dropped the digits past these.
        return re.sub(r"\.?0*E", "E", f"{min(value, 1e308):.14E}")
    if value == round(value):  # The format 00000 shows 607 as 00607.
        return str(round(value)).zfill(len(shown) if set(shown) == {"0"} else 0)
    text = f"{value:.15g}"
    return text + "0" * bool(re.fullmatch(r"\d+\.\d{3}", text))  # Stored as a number, 1.234 cannot mean thousands.


def _clock(total_s: float, shown: str) -> str:
    """A typed 1:23 is stored as 1 h 23 min, and shown with no seconds. From 24:00 on it gains them: 25:10:00."""
    minutes, seconds = divmod(round(total_s, 3), 60)
    hours, minutes = divmod(int(minutes), 60)
    has_seconds = "s" in re.sub(r'\[\$.*?]|".*?"', "", shown.lower())
    if not seconds and (hours >= 24 or not has_seconds):
        return f"{hours}:{minutes:02}"
    return f"{hours}:{minutes:02}:{seconds:06.3f}".removesuffix(".000")
