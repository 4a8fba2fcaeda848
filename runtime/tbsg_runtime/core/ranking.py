"""The query graph's output for each window, to one ranked list for each video. `find` and libraries both use it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from tbsg_runtime.core import decoding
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
    return [_merge(spec, video, each, top_k) for video, each in zip(videos, outputs, strict=True)]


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


def rank_window(
    spec: ModelSpec, video: EncodedVideo, window: Window, candidates: np.ndarray, top_k: int
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's moments [queries, k, 3] as start, end and score; and the best one's evidence [queries, kinds]."""
    from tbsg_runtime.core import suppression

    rules, clock = spec.decoding, (video.time.step_s, video.time.to_seconds(window.first), float(video.duration_s))
    settings, weights = (rules.candidates, rules.consensus, rules.sigma), np.array(spec.confidence or (), float)
    return suppression.rank(np.ascontiguousarray(candidates, np.float32), clock, settings, int(top_k), weights)


def _merge(spec: ModelSpec, video: EncodedVideo, outputs: Outputs, top_k: int) -> Answers:
    parts = [rank_window(spec, video, *each, top_k)[0] for each in zip(video.windows, outputs, strict=True)]
    moments = parts[0]
    if video.windows[0].first or not video.reaches_end or len(parts) > 1:
        for window, part in zip(video.windows, parts, strict=True):
            part[..., 2] *= window.weight(video.time.to_rows(part[..., :2].mean(axis=2)))
    if len(parts) > 1:
        from tbsg_runtime.core.suppression import soft_nms

        moments = np.zeros((len(moments), top_k, 3))
        for out, (start, end, score) in zip(moments, np.concatenate(parts, 1).swapaxes(1, 2).copy(), strict=True):
            soft_nms(score.copy(), score, start, end, spec.decoding.sigma, out)
    return [[Moment(*each) for each in query if each[2] > 0] for query in moments.tolist()]
