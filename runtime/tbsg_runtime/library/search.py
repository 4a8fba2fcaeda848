"""Search one version of a library: shortlist windows by their vectors, run the query graph on each, and rank."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tbsg_runtime.core import decoding
from tbsg_runtime.core.pipeline import EncodedVideo, Moment, Pipeline, Stopwatch
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.shortlist import nearest
from tbsg_runtime.results.occurrences import is_new

MOMENTS_PER_WINDOW = 10  # before those of the same occurrence are dropped
WINDOWS_AT_ONCE = 40  # bounds the memory of a batch


class Hit(NamedTuple):
    video: str  # the file's path
    start: float  # seconds
    end: float
    score: float

    def as_json(self, query: str) -> dict[str, object]:
        return {"video": self.video, "query": query, "start": self.start, "end": self.end, "score": self.score}


class Request(NamedTuple):
    query: str
    top_k: int = 10
    min_score: float = 0.0
    shortlist: int | None = None  # windows to localise in

    def windows(self, among: int) -> int:
        """The more windows there are, the closer together the best of them score: 24 up to 1,000, and 30 at 10,000."""
        return self.shortlist or max(2 * self.top_k, 6 + round(6 * math.log10(max(among, 1000))))


def stored_video(pipeline: Pipeline, catalogue: Catalogue, rows: Sequence[int]) -> list[EncodedVideo]:
    """Each row, as a video of that one window."""
    return [
        EncodedVideo(catalogue.footage(row).duration_s, [catalogue.windows[row]], [{**tensors}], pipeline, None)
        for row, tensors in zip(rows, catalogue.tensors(rows), strict=True)
    ]


def search(pipeline: Pipeline, catalogue: Catalogue, requests: Sequence[Request], clock: Stopwatch) -> list[list[Hit]]:
    """A request's answer does not depend on the others in its batch."""
    # One at a time: packed with others, a sentence is summed in another order, which INT8 rounding magnifies.
    embedded = {query: pipeline.embed([query]) for query in {request.query for request in requests}}
    embeddings = [embedded[request.query] for request in requests]
    clock.lap("text")
    if not catalogue.ids or not requests:
        return [[] for _ in requests]
    askers: dict[int, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        probes = [probe for _, probe in sorted(pipeline.probe(embeddings[index][0]).items())]
        for row in nearest(catalogue.vectors, probes, request.windows(len(catalogue.ids))):
            askers[row].append(index)
    clock.lap("shortlist")

    found: list[list[tuple[str, Moment]]] = [[] for _ in requests]
    wanted = sorted(askers)
    for first in range(0, len(wanted), WINDOWS_AT_ONCE):
        part = wanted[first : first + WINDOWS_AT_ONCE]
        videos = dict(zip(part, stored_video(pipeline, catalogue, part), strict=True))
        clock.lap("read")
        pairs = [(row, index) for row in part for index in askers[row]]
        candidates = [pipeline.candidates(videos[row], embeddings[index])[0] for row, index in pairs]
        clock.lap("localiser")
        for (row, index), moments in zip(
            pairs, _decode(pipeline, [videos[row] for row, _ in pairs], candidates), strict=True
        ):
            found[index] += [(catalogue.ids[row], moment) for moment in moments]
        clock.lap("decoding")
    hits = [_best(catalogue, each, request) for each, request in zip(found, requests, strict=True)]
    clock.lap("decoding")
    return hits


def _decode(pipeline: Pipeline, videos: list[EncodedVideo], candidates: list[np.ndarray]) -> list[list[Moment]]:
    """All the windows together, as if each were one more query. Zeros pad them to one length, and are never picked."""
    spec = pipeline.spec
    longest = max(spec.decoding.candidates, *(each.shape[1] for each in candidates))
    padded = np.zeros((len(candidates), longest, candidates[0].shape[2]), np.float32)
    for target, video, each in zip(padded, videos, candidates, strict=True):
        target[: each.shape[1]] = pipeline.in_seconds(each, video.windows[0], video.duration_s)[0]
    ranked = decoding.rank(padded, spec.decoding, MOMENTS_PER_WINDOW)
    scores, centres = (
        decoding.confidence(ranked, spec.confidence),
        spec.rows.time.to_rows((ranked.start + ranked.end) / 2),
    )
    ends = np.minimum(ranked.end, np.array([[video.duration_s] for video in videos]))
    return [
        list(map(Moment, start, end, (score * video.windows[0].weight(centre)).tolist()))
        for video, start, end, score, centre in zip(
            videos, ranked.start.tolist(), ends.tolist(), scores, centres, strict=True
        )
    ]


def _best(catalogue: Catalogue, found: list[tuple[str, Moment]], request: Request) -> list[Hit]:
    kept: dict[str, list[Moment]] = defaultdict(list)
    hits: list[Hit] = []
    for video, moment in sorted(found, key=lambda each: (-each[1].score, each[0])):
        if len(hits) == request.top_k or moment.score <= 0 or moment.score < request.min_score:
            break
        if is_new(moment, kept[video]):
            kept[video].append(moment)
            hits.append(Hit(catalogue.entries[video].video, *moment))
    return hits
