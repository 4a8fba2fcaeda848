"""What people are shown of a video's moments: each occurrence once, the score over time, and the triplets."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.base.console import log, table
from tbsg_runtime.base.limits import MAX_TOP_K
from tbsg_runtime.core.pipeline import EncodedVideo, Moment, Pipeline, Queries, check_request
from tbsg_runtime.core.spec import CLIP_SOURCE
from tbsg_runtime.scene.graph import SceneGraph

SAME_OCCURRENCE = 0.3  # the share of the shorter moment that two may have in common
READINGS = 8  # moments to ask for, for each occurrence wanted
TIMELINE_POINTS = 1000
MOST_TRIPLETS = 8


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


def active_triplets(graph: SceneGraph, start_s: float, end_s: float) -> list[tuple[str, list[tuple[float, float]]]]:
    """The triplets seen between two times, longest-lasting first, each with its unbroken spans.

    A graph that was derived from the rows has none: its triplets are only the phrases nearest to each frame.
    """
    if graph.source == CLIP_SOURCE:
        return []
    times, half_s = graph.frame_times_s, (graph.frame_interval_s or 0) / 2
    kept = (graph.relation_score >= graph.relation_threshold) & (times[graph.relation_frame] >= start_s)
    kept &= times[graph.relation_frame] <= end_s
    for ends in (graph.relation_subject, graph.relation_object):
        kept &= graph.object_score[ends] >= graph.object_threshold
    frames: dict[str, set[int]] = {}
    for row in np.flatnonzero(kept):
        subject, target = graph.object_label[[graph.relation_subject[row], graph.relation_object[row]]]
        words = " · ".join(graph.labels[label] for label in (subject, graph.relation_predicate[row], target))
        frames.setdefault(words, set()).add(int(graph.relation_frame[row]))

    def spans(seen: np.ndarray) -> list[tuple[float, float]]:
        runs = np.split(seen, np.flatnonzero(np.diff(seen) > 1) + 1)
        return [(max(start_s, times[run[0]] - half_s), min(end_s, times[run[-1]] + half_s)) for run in runs]

    longest = sorted(frames, key=lambda words: -len(frames[words]))[:MOST_TRIPLETS]
    return [(words, spans(np.array(sorted(frames[words])))) for words in longest]
