"""Read annotation files of any format. The rest of the toolkit takes what it needs about annotations from here."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from tbsg.data.annotation_json import read_json
from tbsg.data.annotation_text import COLUMNS, read_charades, read_table
from tbsg.data.clipping import clean
from tbsg.data.durations import read_durations
from tbsg.data.findings import Findings
from tbsg.data.plain_text import decoded, numbered_lines, read_bytes, read_text
from tbsg.data.query import LAYOUTS, Query, sentences, spelt_one_way
from tbsg.data.table import check_no_part, file_and_part, find_sheet, find_table
from tbsg.data.workbook import is_workbook
from tbsg_runtime.base.errors import TbsgError

__all__ = ["Query", "clean", "numbered_lines", "read_annotations", "read_durations", "read_text", "sentences"]

NEEDS_HEADER = "needs a header row with the columns video, start, end and query, times in seconds."


def read_annotations(paths: Sequence[Path], findings: Findings | None = None) -> list[Query]:
    """A path may end in `:SPLIT` or `:SHEET`. Queries with no id of their own are numbered by their place."""
    findings = findings or Findings()
    queries: list[Query] = []
    for path in paths:
        with findings.about("annotations"):
            faults = findings.counts.total()
            found = list(_read(*file_and_part(path), itertools.count(len(queries)), findings))
            if not found and findings.counts.total() == faults:
                raise TbsgError(f"{path} holds no annotations.")
            queries += found
    return spelt_one_way(queries)


def _read(path: Path, split: str | None, ids: Iterator[int], findings: Findings) -> Iterable[Query]:
    """The format is told from the content. The file's name only chooses the message for content that fits none."""
    if is_workbook(data := read_bytes(path, "annotations")):
        if table := find_sheet(path, data, COLUMNS, split):
            return read_table(table, ids, findings)
        raise TbsgError(f"{path} {NEEDS_HEADER} {LAYOUTS}")
    text, suffix = decoded(path, data), path.suffix.lower()
    if not any(numbered_lines(path, text)):
        return ()
    if re.match(r'\s*(\[\s*)?\{\s*["}]', text):
        return read_json(path, text, split, ids, findings)
    check_no_part(path, split)
    if table := find_table(path, text, COLUMNS):
        return read_table(table, ids, findings)
    if "##" in text:
        return read_charades(path, text, ids, findings)
    if suffix in (".json", ".jsonl") or text.lstrip().startswith("{"):
        return read_json(path, text, split, ids, findings)
    cause = NEEDS_HEADER if suffix in (".csv", ".tsv") else "holds no annotations in a known layout."
    raise TbsgError(f"{path} {cause} {LAYOUTS}")
