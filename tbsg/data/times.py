"""Times as people type them: 83.5, 83,5, 1:23.5 or 0:01:23.5."""

import re
import reprlib
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

from tbsg.data.plain_text import number
from tbsg_runtime.base.errors import FileFault

UNIT = re.compile(r"(?<=\d)\s*(s|secs?|seconds?)$", re.IGNORECASE)
PLAIN = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
CLOCK = re.compile(r"(?:(\d{1,4}):(?=[0-5]?\d:))?(\d{1,4}):([0-5]\d(?:[.,]\d+)?)")
EITHER = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")  # a fraction, or thousands
GROUPED = re.compile(r"[1-9]\d{0,2}([,. '])\d{3}(?:\1\d{3})*(?:(?!\1)[.,]\d+)?")


def _bare(cell: str) -> str:
    """Without a unit, and with full-width digits and no-break spaces made plain."""
    return UNIT.sub("", unicodedata.normalize("NFKC", cell))


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """The marks that are seen to begin a fraction. A cell such as 1,234 shows nothing."""
    bare = map(_bare, cells)
    return {found[1] for cell in bare if not EITHER.fullmatch(cell) and (found := re.search(r"([.,])\d+$", cell))}


def seconds(cell: str, marks: set[str]) -> float:
    """`marks` are the decimal marks of the file that the cell is from. They settle what 1,234 and 1.234 mean."""
    text = _bare(cell)
    if (either := EITHER.fullmatch(text)) and either[1] not in (marks or {"."}):
        whole, fraction = text.split(either[1])
        raise FileFault(
            f"{cell!r} could be {whole}{fraction} seconds or a little over {whole}. Write {whole}{fraction} or {text}0"
        )
    if clock := CLOCK.fullmatch(text):  # In decimals, so that 1:23.1 is the same float as 83.1.
        return float(3600 * int(clock[1] or 0) + 60 * int(clock[2]) + Decimal(clock[3].replace(",", ".")))
    if not either and (grouped := GROUPED.fullmatch(text)):
        text = text.replace(grouped[1], "")
    if not PLAIN.fullmatch(text):
        cause = " A spreadsheet made it a time of day: format the column as text." * bool(re.search("[AP]M$", cell))
        raise FileFault(
            f"{reprlib.repr(cell)} is not a finite number of seconds, or a time such as 1:23.5 or 1:02:03.{cause}"
        )
    return number(text.replace(",", "."))
