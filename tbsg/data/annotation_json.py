"""Annotations in JSON: Moment-DETR's rows, and the documents of ActivityNet Captions, TACoS, UniMD and SnAG."""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tbsg.data.findings import Findings
from tbsg.data.plain_text import field, json_object, number, number_lists, numbered_lines, parse_json
from tbsg.data.query import LAYOUTS, Query, make_query
from tbsg.data.table import check_no_part
from tbsg_runtime.base.errors import FileFault, TbsgError, naming

ROW_KEYS = ("vid", "query", "relevant_windows")
VIDEO_KEYS = ("timestamps", "sentences", "annotations")
DURATION_KEYS = ("duration", "video_duration")
Videos = dict[str, Any]


def read_json(path: Path, text: str, split: str | None, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    lines = numbered_lines(path, text)
    with naming(path, "JSON"):
        try:
            document = parse_json(text)
        except FileFault as fault:
            error = fault.__cause__
            first_line = next(numbered_lines(path, text))[1]
            many = isinstance(error, json.JSONDecodeError) and error.msg == "Extra data" and "}" in first_line
            if not (many or path.suffix.lower() == ".jsonl" or '"vid"' in first_line):
                raise
            document = None
    if isinstance(document, dict) and not any(key in document for key in ROW_KEYS):
        yield from _videos(path, _choose(path, _splits(path, document), split), ids, findings)
        return
    check_no_part(path, split)
    if isinstance(document, list):
        lines = ((f"{path} entry {count}", json.dumps(row)) for count, row in enumerate(document, 1))
    elif isinstance(document, dict):
        lines = iter([(next(lines)[0], text)])
    if not any(f'"{key}"' in text for key in ("vid", "relevant_windows")) and document != []:
        raise _unknown(path)
    for where, line in lines:
        with findings.about("annotations"), naming(where, "Moment-DETR jsonl"):
            row, count = json_object(line), next(ids)
            wrong = row.get("irrelevant_windows")
            video, sentence = field(row, "vid"), field(row, "query")
            spans = row.get("relevant_windows", []) if wrong else field(row, "relevant_windows")
            query = make_query(row.get("qid", count), video, sentence, spans, row.get("duration"), where, wrong)
            yield replace(query, absent=row.get("relevant_windows") == [])


def _unknown(path: Path) -> TbsgError:
    return TbsgError(f"{path} is JSON, but holds no annotations in a known layout. {LAYOUTS}")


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
        raise _unknown(path)
    splits: dict[str, Videos] = defaultdict(dict)
    for name, videos in groups.items():
        for video, entry in videos.items():
            subset = entry.get("subset") if isinstance(entry, dict) else None
            splits[name or str(subset or "")][video] = entry
    return splits


def _choose(path: Path, splits: dict[str, Videos], split: str | None) -> Videos:
    if list(splits) == [""]:
        check_no_part(path, split)
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if split is None or split not in splits:
        names = ", ".join(f"'{name}' ({len(videos)} videos)" for name, videos in splits.items())
        raise TbsgError(f"{path} holds the splits {names}. Name one, as in {path}:{next(filter(None, splits))}")
    return splits[split]


def _videos(path: Path, videos: Videos, ids: Iterator[int], findings: Findings) -> Iterator[Query]:
    if in_frames := _counts_frames(videos):
        findings.note(f"{path} gives its moments in frames, as TACoS does. Each video's fps makes them seconds.")
    for video, entry in videos.items():
        where = f"{path} video {video}"
        with findings.about("annotations"), naming(where, "annotations"):
            if not isinstance(entry, dict):
                raise FileFault("expected an object with the video's sentences and moments")
            duration_s = _duration_s(entry)
            for span, sentence in _moments(entry):
                spans = (
                    [[time / _rate(entry) for time in number_lists([span], "start", "end")[0]]] if in_frames else [span]
                )
                yield make_query(next(ids), video, sentence, spans, duration_s, where)


def _rate(entry: dict[str, Any]) -> float:
    if (rate := number(field(entry, "fps"))) <= 0:
        raise FileFault(f"its fps is {rate:g}")
    return rate


def _duration_s(entry: dict[str, Any]) -> float | None:
    for key in DURATION_KEYS:
        if entry.get(key) is not None:
            return number(entry[key])
    return number(entry["num_frames"]) / _rate(entry) if entry.get("num_frames") and entry.get("fps") else None


def _counts_frames(videos: Videos) -> bool:
    """TACoS has ActivityNet's keys, with whole numbers, an fps and no duration. Copies that add one overrun it."""
    is_whole, overruns = [], []
    for entry in videos.values():
        with suppress(FileFault):  # It is reported when its turn comes.
            spans = number_lists(field(entry, "timestamps"), "start", "end")
            if "fps" in entry or "num_frames" in entry:
                is_stated, duration_s = any(key in entry for key in DURATION_KEYS), _duration_s(entry)
                is_whole += [not is_stated and start.is_integer() and end.is_integer() for start, end in spans]
                overruns += [duration_s is not None and end > 2 * duration_s for _, end in spans]
    return bool(is_whole) and (all(is_whole) or sum(overruns) > len(overruns) / 2)


def _moments(entry: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each span with its sentence."""
    if "timestamps" in entry or "sentences" in entry:
        spans, sentences = field(entry, "timestamps"), field(entry, "sentences")
        if not isinstance(spans, list) or not isinstance(sentences, list) or len(spans) != len(sentences):
            raise FileFault("its timestamps and sentences must be lists of the same length")
        return list(zip(spans, sentences, strict=True))
    moments = field(entry, "annotations")
    if not isinstance(moments, list) or not all(isinstance(each, dict) for each in moments):
        raise FileFault("its annotations must be a list of objects, each with a 'segment' and a 'sentence' or 'label'")
    return [(field(each, "segment"), each.get("sentence", each.get("label"))) for each in moments]
