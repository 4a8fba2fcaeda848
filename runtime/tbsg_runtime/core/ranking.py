"""The query graph's output for each window, to one ranked list for each video. `find` and libraries both use it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tbsg_runtime.core import decoding
from tbsg_runtime.core.decoding import END, START
from tbsg_runtime.core.encoded import EncodedVideo, Moment
from tbsg_runtime.core.spec import ModelSpec
from tbsg_runtime.core.windows import Window

if TYPE_CHECKING:
    from tbsg_runtime.core.spans.decode import Found

Outputs = Sequence[np.ndarray]  # one video's: [queries, candidates, columns] for each window
Answers = list[list[Moment]]  # one video's: for each query, best first


def rank(spec: ModelSpec, videos: Sequence[EncodedVideo], outputs: Sequence[Outputs], top_k: int) -> list[Answers]:
    if spec.spans:
        return [[_best(spec, found, top_k) for found in spans(*each)] for each in zip(videos, outputs, strict=True)]
    ranked = rank_windows(spec, videos, outputs, top_k)
    columns = np.stack([ranked.start, ranked.end, decoding.confidence(ranked, spec.confidence)])
    windows = iter(columns.reshape(3, -1, len(outputs[0][0]), columns.shape[2]).swapaxes(0, 1))
    return [_merge(spec, video, [next(windows) for _ in video.windows], top_k) for video in videos]


def spans(video: EncodedVideo, outputs: Outputs) -> Iterator["Found"]:
    """For each query. The windows' rows are joined first, so a moment can lie across any number of them."""
    from tbsg_runtime.core.spans.decode import Borders, decode  # Numba takes a third of a second to load.

    first = video.windows[0].first + video.windows[0].owned.start
    rows = video.windows[-1].last + (not video.reaches_end)
    borders = Borders.of(rows, video.time, video.duration_s, video.cuts_s).between(first, first + len(video.looks))
    for query in range(len(outputs[0])):
        owned = [each[query, window.owned] for window, each in zip(video.windows, outputs, strict=True)]
        yield decode(np.concatenate(owned), video.looks, borders)


def _best(spec: ModelSpec, found: "Found", top_k: int) -> list[Moment]:
    assert spec.confidence
    scores = found.share * decoding.chance(found.evidence, spec.confidence)
    best = np.argsort(-scores, kind="stable")[:top_k]
    return _moments(found.start[best], found.end[best], scores[best])


def _moments(start: np.ndarray, end: np.ndarray, score: np.ndarray) -> list[Moment]:
    return [Moment(*each) for each in zip(start.tolist(), end.tolist(), score.tolist(), strict=True) if each[2] > 0]


def rank_windows(
    spec: ModelSpec, videos: Sequence[EncodedVideo], outputs: Sequence[Outputs], top_k: int
) -> decoding.Ranked:
    """Every window at once, as if its queries were more queries. Zeros pad them to one length, and are never picked."""
    parts = [
        _in_seconds(candidates, window, video)
        for video, each in zip(videos, outputs, strict=True)
        for window, candidates in zip(video.windows, each, strict=True)
    ]
    if len(parts) == 1:
        return decoding.rank(parts[0], spec.decoding, top_k)
    queries, _, columns = parts[0].shape
    padded = np.zeros((len(parts), queries, max(part.shape[1] for part in parts), columns), np.float32)
    for target, part in zip(padded, parts, strict=True):
        target[:, : part.shape[1]] = part
    return decoding.rank(padded.reshape(-1, *padded.shape[2:]), spec.decoding, top_k)


def _in_seconds(candidates: np.ndarray, window: Window, video: EncodedVideo) -> np.ndarray:
    """Changed in place."""
    for column in (START, END):  # NumPy is slow over an inner axis of two.
        seconds = video.time.to_seconds(candidates[..., column] + window.first)
        candidates[..., column] = np.minimum(np.maximum(seconds, 0), video.duration_s)
    return candidates


def _merge(spec: ModelSpec, video: EncodedVideo, windows: list[np.ndarray], top_k: int) -> Answers:
    """Each of `windows` has starts, ends and scores: [3, queries, k]"""
    if video.windows[0].first or not video.reaches_end or len(windows) > 1:
        for window, (start, end, score) in zip(video.windows, windows, strict=True):
            score *= window.weight(video.time.to_rows((start + end) / 2))
    start, end, score = np.concatenate(windows, axis=2)
    if len(windows) > 1:
        picks, score = decoding.soft_nms(score, start, end, top_k, spec.decoding.sigma)
        start, end = (np.take_along_axis(column, picks, axis=1) for column in (start, end))
    return list(map(_moments, start, np.minimum(end.astype(float), video.duration_s), score))
