"""Text files, and the lines, JSON and numbers in them."""

import json
import math
import reprlib
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tbsg_runtime.base.errors import FileFault, TbsgError, naming, parsing
from tbsg_runtime.base.limits import MAX_TEXT_BYTES

SAVE_AS_UTF8 = "Save the file as UTF-8; in a spreadsheet, choose 'CSV UTF-8'."


def read_text(path: Path, kind: str) -> str:
    """The text of a UTF-8 file, with every line ending as a newline."""
    return decoded(path, read_bytes(path, kind))


def read_bytes(path: Path, kind: str) -> bytes:
    with naming(path, kind), path.open("rb") as file:
        size = path.stat().st_size  # 0 for a pipe
        if size > MAX_TEXT_BYTES or len(data := file.read(size or MAX_TEXT_BYTES + 1)) > MAX_TEXT_BYTES:
            raise FileFault(f"it is larger than the limit of {MAX_TEXT_BYTES >> 20} MB for a text file")
    return data


def decoded(path: Path, data: bytes) -> str:
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line = len(error.object[: error.start + 1].splitlines())
        raise TbsgError(f"{path} line {line} is not UTF-8 text. {SAVE_AS_UTF8}") from error
    if "\0" in text:
        raise TbsgError(f"{path} has zero bytes in it, so it is not UTF-8 text. {SAVE_AS_UTF8}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def numbered_lines(path: Path, text: str) -> Iterator[tuple[str, str]]:
    """Each line that is not blank, after the words that say where it is."""
    for number, line in enumerate(text.split("\n"), 1):
        if (line := line.removeprefix("\ufeff")).strip():  # Files joined end to end keep their byte-order marks.
            yield f"{path} line {number}", line


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        ((key, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise FileFault(f"the key {key!r} comes twice in one object. Merge the two entries")
    return found


def parse_json(text: str) -> Any:
    with parsing():
        return json.loads(text, object_pairs_hook=_without_repeats)


def json_object(line: str) -> dict[str, Any]:
    try:
        row = parse_json(line)
    except FileFault as fault:
        if not isinstance(error := fault.__cause__, json.JSONDecodeError):
            raise
        raise FileFault(f"expected one JSON object to a line ({error.msg}, at character {error.pos + 1})") from error
    if not isinstance(row, dict):
        raise FileFault("expected one JSON object to a line")
    return row


def field(record: Any, key: str) -> Any:
    if not isinstance(record, Mapping) or key not in record:
        raise FileFault(f"'{key}' is missing")
    return record[key]


def number(value: Any) -> float:
    try:
        result = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise FileFault(f"{reprlib.repr(value)} is not a finite number")
    return result


def number_lists(value: Any, *names: str) -> list[list[float]]:
    """A list of lists, each with one number for each of `names`."""
    if not isinstance(value, list) or not all(isinstance(each, list) and len(each) == len(names) for each in value):
        raise FileFault(f"expected a list of [{', '.join(names)}], and found {reprlib.repr(value)}")
    return [[number(item) for item in each] for each in value]
