"""What people are shown of a video's moments: each occurrence once, and the score over time."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.base.console import log, table
from tbsg_runtime.base.limits import MAX_TOP_K
from tbsg_runtime.core.pipeline import EncodedVideo, Moment, Pipeline, Queries, check_request

SAME_OCCURRENCE = 0.3  # the share of the shorter moment that two may have in common
READINGS = 8  # moments to ask for, for each occurrence wanted
TIMELINE_POINTS = 1000


def is_new(moment: Moment, kept: Sequence[Moment]) -> bool:
    return all(
        min(moment.end, other.end) - max(moment.start, other.start)
        <= SAME_OCCURRENCE * min(moment.end - moment.start, other.end - other.start)
        for other in kept
    )


def distinct(moments: Sequence[Moment], top_k: int) -> list[Moment]:
    """The best moment of each occurrence."""
    kept: list[Moment] = []
    for moment in moments:
        if len(kept) < top_k and is_new(moment, kept):
            kept.append(moment)
    return kept


def occurrences(
    pipeline: Pipeline, video: EncodedVideo, queries: Queries, top_k: int, min_score: float
) -> list[list[Moment]]:
    check_request(top_k, min_score)
    return [
        distinct(each, top_k)
        for each in pipeline.find_many(video, queries, min(MAX_TOP_K, READINGS * top_k), min_score)
    ]


def as_json(video: str, queries: Sequence[str], found: Sequence[Sequence[Moment]]) -> list[dict[str, Any]]:
    """Each query's moments in one video, as one list, best first."""
    pairs = [(query, moment) for query, moments in zip(queries, found, strict=True) for moment in moments]
    pairs.sort(key=lambda pair: -pair[1].score)
    return [{"video": video, "query": query, **moment._asdict()} for query, moment in pairs]


def render(found: Sequence[dict[str, Any]], column: str) -> str:
    """A table whose first column is the query or the video. If speech matched anywhere, it says what did."""

    def label(text: str) -> str:
        return text.removeprefix(f"{Path.cwd()}{os.sep}") if column == "video" else text

    rows = [[label(row[column]), f"{row['start']:.1f}", f"{row['end']:.1f}", f"{row['score']:.2f}"] for row in found]
    header = [column, "start s", "end s", "score"]
    if any("at" in row for row in found):
        return table([*header, "likest at s"], [[*x, f"{row['at']:.1f}"] for x, row in zip(rows, found, strict=True)])
    if any(row["words"] for row in found):
        header += ["matched", "words"]
        rows = [[*cells, row["matched"], row["words"]] for cells, row in zip(rows, found, strict=True)]
    return table(header, rows, texts=len(header) - 4) if rows else "Nothing matches."


def note_no_match(query: str, min_score: float) -> None:
    log.info("Nothing matches '%s' with a score of %g or more. --min-score 0 gives the best guess.", query, min_score)


def timeline(pipeline: Pipeline, video: EncodedVideo, query: str) -> np.ndarray:
    """At evenly spaced times, the best score of any moment that covers it."""
    scores = np.zeros(TIMELINE_POINTS)
    for start, end, score in pipeline.find(
        video, query, MAX_TOP_K if pipeline.spec.spans else min(MAX_TOP_K, 25 * len(video.windows))
    ):
        covered = scores[
            int(start / video.duration_s * len(scores)) : int(np.ceil(end / video.duration_s * len(scores)))
        ]
        np.maximum(covered, score, out=covered)
    return scores
