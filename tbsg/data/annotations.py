"""Read annotation files of any format. The rest of the toolkit takes what it needs about annotations from here."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from tbsg.data.annotation_json import check_no_split, read_json
from tbsg.data.annotation_text import COLUMNS, read_charades, read_table
from tbsg.data.clipping import clean
from tbsg.data.durations import read_durations
from tbsg.data.findings import Findings
from tbsg.data.plain_text import numbered_lines, read_text
from tbsg.data.query import Query, sentences
from tbsg.data.table import find_table
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.ids import plain_id, split_extension

__all__ = ["Query", "clean", "numbered_lines", "read_annotations", "read_durations", "read_text", "sentences"]


def read_annotations(paths: Sequence[Path], findings: Findings | None = None) -> list[Query]:
    """A path may end in `:SPLIT`. Queries with no id of their own are numbered by their place among all."""
    findings = findings or Findings()
    queries: list[Query] = []
    for path in paths:
        with findings.about("annotations"):
            faults = findings.counts.total()
            found = list(_read(*_file_and_split(path), itertools.count(len(queries)), findings))
            if not found and findings.counts.total() == faults:
                raise TbsgError(f"{path} holds no annotations.")
            queries += found
    return _spelt_one_way(queries)


def _file_and_split(path: Path) -> tuple[Path, str | None]:
    name, colon, split = path.name.rpartition(":")
    if colon and name and not path.exists():
        return path.parent / name, split
    return path, None


def _read(path: Path, split: str | None, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    """The format is told from the content. The file's name only chooses the message for content that fits none."""
    text, suffix = read_text(path, "annotations"), path.suffix.lower()
    if not any(numbered_lines(path, text)):
        return iter(())
    if re.match(r'\s*(\[\s*)?\{\s*["}]', text):
        return read_json(path, text, split, ids, findings)
    check_no_split(path, split)
    if table := find_table(path, text, COLUMNS):
        return read_table(table, ids, findings)
    if "##" not in text and (suffix in (".json", ".jsonl") or text.lstrip().startswith("{")):
        return read_json(path, text, split, ids, findings)
    if "##" not in text and suffix in (".csv", ".tsv"):
        raise TbsgError(f"{path} needs a header row with the columns video, start, end and query, times in seconds.")
    return read_charades(path, text, ids, findings)


def _spelt_one_way(queries: list[Query]) -> list[Query]:
    """`holiday` and `holiday.mp4` are one video, which must not fall on both sides of a validation split."""
    spellings = defaultdict(list)
    for video in dict.fromkeys(query.video for query in queries):
        spellings[plain_id(video)].append(video)
    first = {
        other: videos[0]
        for videos in spellings.values()
        for other in videos[1:]
        if len({split_extension(video)[1] for video in videos} - {""}) <= 1
    }
    return [replace(query, video=first[query.video]) if query.video in first else query for query in queries]
