"""Annotations in JSON: Moment-DETR's rows, and the documents of ActivityNet Captions, UniMD and SnAG."""

import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tbsg.data.findings import Findings
from tbsg.data.plain_text import json_object, number, numbered_lines, parse_json
from tbsg.data.query import Query, make_query
from tbsg_runtime.base.errors import TbsgError, reading

ROW_KEYS = ("vid", "query", "relevant_windows")
VIDEO_KEYS = ("timestamps", "sentences", "annotations")
Videos = dict[str, Any]


def read_json(path: Path, text: str, split: str | None, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    lines = numbered_lines(path, text)
    with reading(path, "JSON"):
        try:
            document = parse_json(text)
        except ValueError as error:
            first_line = next(numbered_lines(path, text))[1]
            many = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and "}" in first_line
            if not (many or path.suffix.lower() == ".jsonl" or '"vid"' in first_line):
                raise
            document = None
    if isinstance(document, dict) and not any(key in document for key in ROW_KEYS):
        yield from _videos(path, _choose(path, _splits(path, document), split), ids, findings)
        return
    check_no_split(path, split)
    if isinstance(document, list):
        lines = ((f"{path} entry {count}", json.dumps(row)) for count, row in enumerate(document, 1))
    elif isinstance(document, dict):
        lines = iter([(next(lines)[0], text)])
    for where, line in lines:
        with findings.about("annotations"), reading(where, "Moment-DETR jsonl"):
            row, count = json_object(line), next(ids)
            video, sentence, spans = (row[key] for key in ROW_KEYS)
            yield make_query(row.get("qid", count), video, sentence, spans, row.get("duration"), where)


def check_no_split(path: Path, split: str | None) -> None:
    if split is not None:
        raise TbsgError(f"{path} has no named splits. Leave out ':{split}'.")


def _holds_videos(value: Any) -> bool:
    entries = value.values() if isinstance(value, dict) else ()
    return any(isinstance(entry, dict) and any(key in entry for key in VIDEO_KEYS) for entry in entries)


def _splits(path: Path, document: dict[str, Any]) -> dict[str, Videos]:
    """SnAG keeps each split under its name, and UniMD marks each video with a `subset`. Others have one, unnamed."""
    if _holds_videos(document):
        groups = {"": document}
    elif _holds_videos(document.get("database")):
        groups = {"": document["database"]}
    elif not (groups := {name: videos for name, videos in document.items() if _holds_videos(videos)}):
        raise TbsgError(
            f"{path} is JSON, but holds no annotations in a known layout. Expected videos with 'timestamps' and "
            "'sentences' (ActivityNet) or 'annotations' (UniMD, SnAG), or rows with 'vid' (Moment-DETR)."
        )
    splits: dict[str, Videos] = defaultdict(dict)
    for name, videos in groups.items():
        for video, entry in videos.items():
            subset = entry.get("subset") if isinstance(entry, dict) else None
            splits[name or str(subset or "")][video] = entry
    return splits


def _choose(path: Path, splits: dict[str, Videos], split: str | None) -> Videos:
    if list(splits) == [""]:
        check_no_split(path, split)
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split is None or split not in splits:
        names = ", ".join(f"'{name}' ({len(videos)} videos)" for name, videos in splits.items())
        raise TbsgError(f"{path} holds the splits {names}. Name one, as in {path}:{next(filter(None, splits))}")
    return splits[split]


def _videos(path: Path, videos: Videos, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    for video, entry in videos.items():
        where = f"{path} video {video}"
        with findings.about("annotations"), reading(where, "annotations"):
            if not isinstance(entry, dict):
                raise ValueError("expected an object with the video's sentences and moments")
            duration_s = entry.get("duration")
            if duration_s is None and entry.get("num_frames") and entry.get("fps"):
                duration_s = number(number(entry["num_frames"]) / number(entry["fps"]))
            for span, sentence in _moments(entry):
                yield make_query(next(ids), video, sentence, [span], duration_s, where)


def _moments(entry: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each span with its sentence."""
    if "timestamps" in entry or "sentences" in entry:
        spans, sentences = entry["timestamps"], entry["sentences"]
        if not isinstance(spans, list) or not isinstance(sentences, list) or len(spans) != len(sentences):
            raise ValueError("its timestamps and sentences must be lists of the same length")
        return list(zip(spans, sentences, strict=True))
    moments = entry["annotations"]
    if not isinstance(moments, list) or not all(isinstance(each, dict) for each in moments):
        raise ValueError("its annotations must be a list of objects, each with a 'segment' and a 'sentence' or 'label'")
    return [(each["segment"], each.get("sentence", each.get("label"))) for each in moments]
