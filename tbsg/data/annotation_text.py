"""Annotations that people type: Charades-STA text, and a CSV with the columns video, start, end and query."""

import re
from collections.abc import Iterator
from pathlib import Path

from tbsg.data.findings import Findings
from tbsg.data.plain_text import numbered_lines
from tbsg.data.query import Query, make_query
from tbsg.data.table import VIDEO_NAMES, Table
from tbsg.data.times import PLAIN, decimal_marks, seconds
from tbsg_runtime.base.errors import reading
from tbsg_runtime.io.ids import KEEP_AS_TEXT

COLUMNS = {
    "video": (*VIDEO_NAMES, "id"),
    "start": ("start", "start time", "begin", "from"),
    "end": ("end", "end time", "stop", "to"),
    "query": ("query", "sentence", "caption", "description", "text"),
}


def read_charades(path: Path, text: str, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    lines = [(where, *line.partition("##")) for where, line in numbered_lines(path, text)]
    marks = decimal_marks(cell for _, head, _, _ in lines for cell in head.split()[-2:] if not cell.isdigit())
    for where, head, mark, sentence in lines:
        with findings.about("annotations"), reading(where, "Charades-STA text"):
            if not mark or len(parts := head.strip().rsplit(maxsplit=2)) != 3:
                raise ValueError("expected 'VIDEO START END##sentence'")
            span = [seconds(cell, marks) for cell in parts[1:]]
            yield make_query(next(ids), parts[0], sentence, [span], None, where)


def read_table(table: Table, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    marks = table.decimal_marks("start", "end")
    long_times = [cell for cell in table.column("start", "end") if cell.count(":") == 2]
    if len(long_times) > 1 and all(cell.endswith(":00") for cell in long_times):
        findings.note(
            f"Every h:mm:ss time in {table.path} is a whole minute, such as {long_times[-1]}, and is read so. "
            "A spreadsheet turns a typed 1:23 into 01:23:00. If it has done that, type 0:01:23 or 83.",
            warn=True,
        )
    for where, row in table.rows:
        with findings.about("annotations"), reading(where, "a CSV of annotations"):
            cells = table.named(row)
            if re.fullmatch(r"\d([.,]\d+)?E\+\d+", cells["video"]):
                raise ValueError(f"a spreadsheet has made the number {cells['video']} of a video's id. {KEEP_AS_TEXT}")
            if PLAIN.fullmatch(cells["query"]):
                raise ValueError(f"the query is the number {cells['query']}. Put quotes around a time with a comma")
            span = [seconds(cells[name], marks) for name in ("start", "end")]
            yield make_query(next(ids), cells["video"], cells["query"], [span], None, where)
