"""Annotations that people type: Charades-STA text, and a table with the columns video, start, end and query."""

import re
import reprlib
import unicodedata
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from tbsg.data.findings import Findings
from tbsg.data.plain_text import numbered_lines
from tbsg.data.query import Query, make_query, spelt_one_way
from tbsg.data.table import VIDEO_NAMES, Table
from tbsg.data.times import PLAIN, decimal_marks, seconds
from tbsg_runtime.base.errors import FileFault, TbsgError, naming
from tbsg_runtime.io.ids import KEEP_AS_TEXT

COLUMNS = {
    "video": (*VIDEO_NAMES, "id"),
    "start": ("start", "start time", "begin", "from"),
    "end": ("end", "end time", "stop", "to"),
    "query": ("query", "sentence", "caption", "description", "text"),
    "verdict": ("verdict",),
}


def read_charades(path: Path, text: str, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    lines = [(where, *line.partition("##")) for where, line in numbered_lines(path, text)]
    marks = decimal_marks(cell for _, head, _, _ in lines for cell in head.split()[-2:] if not cell.isdigit())
    for where, head, mark, sentence in lines:
        with findings.about("annotations"), naming(where, "Charades-STA text"):
            if not mark or len(parts := head.strip().rsplit(maxsplit=2)) != 3:
                raise FileFault("expected 'VIDEO START END##sentence'")
            span = [seconds(cell, marks) for cell in parts[1:]]
            yield make_query(next(ids), parts[0], sentence, [span], None, where)


def read_table(table: Table, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    """Rows with the same video and sentence are one query."""
    same: dict[tuple[str, str], list[Query]] = defaultdict(list)
    for row in spelt_one_way(list(_rows(table, findings))):
        same[row.video, unicodedata.normalize("NFC", row.text)].append(row)
    for rows in same.values():
        with findings.about("annotations"):
            yield _merged(rows, next(ids))


def _merged(rows: list[Query], qid: int) -> Query:
    right = {span: row.where for row in rows for span in row.spans}
    wrong = {span: row.where for row in rows for span in row.wrong}
    for row in rows:
        if (
            clash := next(iter(right.values()), None)
            if row.absent
            else next(filter(None, map(right.get, row.wrong)), None)
        ):
            raise TbsgError(f"{row.where} calls wrong what {clash} calls right. Delete one.")
    return replace(rows[0], qid=qid, spans=tuple(right), wrong=tuple(wrong), absent=any(row.absent for row in rows))


def _rows(table: Table, findings: Findings) -> Iterator[Query]:
    marks = table.decimal_marks("start", "end")
    long_times = [cell for cell in table.column("start", "end") if cell.count(":") == 2]
    if len(long_times) > 1 and all(cell.endswith(":00") for cell in long_times):
        findings.note(
            f"Every h:mm:ss time in {table.path} is a whole minute, such as {long_times[-1]}, and is read so. "
            "A spreadsheet turns a typed 1:23 into 01:23:00. If it has done that, type 0:01:23 or 83.",
            warn=True,
        )
    for where, row in table.rows:
        with findings.about("annotations"), naming(where, "a table of annotations"):
            cells = table.named(row)
            if re.fullmatch(r"\d([.,]\d+)?E\+\d+", cells["video"]):
                raise FileFault(f"a spreadsheet has made the number {cells['video']} of a video's id. {KEEP_AS_TEXT}")
            if PLAIN.fullmatch(cells["query"]):
                raise FileFault(f"the query is the number {cells['query']}. Put quotes around a time with a comma")
            if (verdict := cells.get("verdict", "").lower() or "right") not in ("right", "wrong"):
                raise FileFault(f"the verdict is {reprlib.repr(verdict)}, and must be right, wrong or empty")
            times = cells["start"], cells["end"]
            spans = [[seconds(cell, marks) for cell in times]] if any(times) or verdict == "right" else []
            right, wrong = (spans, []) if verdict == "right" else ([], spans)
            yield make_query(0, cells["video"], cells["query"], right, None, where, wrong)
