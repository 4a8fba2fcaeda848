"""Search one version of a library: shortlist windows by their vectors, run the query graph on each, and rank."""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import repeat
from typing import NamedTuple

import numpy as np

from tbsg_runtime.base.threads import spread
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core import ranking
from tbsg_runtime.core.encoded import EncodedVideo, Moment
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.shortlist import Size, shortlist
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.results.occurrences import is_new

READINGS = 3  # spans to ask for, for each occurrence wanted
MOMENTS_PER_WINDOW = 10  # of a model that ranks each window alone, before those of the same occurrence are dropped
RIVAL_MARGIN = 0.2  # of a promise: the training-free model seldom prefers a window that is further behind
STRETCHES_AT_ONCE = 80  # bounds the memory that a long shortlist takes
CONTEXT_S = 10.0  # A moment is judged by this much on either side, or by half its length if that is more.
BEYOND_S = 4.0  # how far a moment may reach past the rows that match best


class Request(NamedTuple):
    query: str
    top_k: int = 10
    min_score: float = 0.0
    shortlist: int | None = None  # windows to localise in
    among: frozenset[str] | None = None  # the ids of the only videos to search

    @property
    def places(self) -> int:
        """How many different ones the shortlist must hold."""
        return max(self.top_k, 8)

    def size(self, total: int, by_rows_alone: bool) -> Size:
        """The more windows there are, the closer together the best of them score: 24 up to 1,000, and 30 at 10,000.

        Where only the rows' match counts, the shortlist can tell how many are close.
        """
        digits = math.log10(max(total, 1000))
        most = self.shortlist or max(2 * self.top_k, 6 + round(6 * digits))
        if by_rows_alone and not self.shortlist:
            return Size(round(most * digits / 2), self.places, RIVAL_MARGIN * digits / 3)
        return Size(most, most)


def stored_videos(pipeline: Retriever, catalogue: Catalogue, stretches: Sequence[range]) -> list[EncodedVideo]:
    """Each stretch is a run of one video's rows in the catalogue."""
    tensors, videos = iter(catalogue.tensors([row for stretch in stretches for row in stretch], pipeline.cores)), []
    for stretch in stretches:
        footage, windows = catalogue.footage(stretch.start), catalogue.windows[stretch.start : stretch.stop]
        clock = (footage.duration_s, footage.time, footage.cuts_s)
        videos.append(EncodedVideo(*clock, windows, [{**next(tensors)} for _ in stretch], pipeline))
    return videos


def search(pipeline: Retriever, catalogue: Catalogue, request: Request, clock: Stopwatch) -> list[Hit]:
    """The windows that one hit spans count as one, so the shortlist grows if long hits have crowded others out."""
    embedding = pipeline.embed([request.query])
    clock.lap("text")
    allowed = catalogue.rows_of(request.among)
    if not len(allowed):
        return []
    size, probes = request.size(len(allowed), pipeline.spec.takes_any_time), pipeline.probe(embedding[0])
    rows, found, spare = set[int](), dict[range, list[Moment]](), 0
    while True:
        listed = shortlist(catalogue, probes, size.longer(spare), allowed, pipeline.cores)
        rows.update(_foreseen(catalogue, listed, request.top_k))
        clock.lap("shortlist")
        best = _settled(pipeline, catalogue, rows, found, embedding, request, clock)
        spanned = [_spanned(catalogue, *hit) for hit in best] if pipeline.spec.spans else []
        repeats = sum(max(0, len(listed.keys() & set(each)) - 1) for each in spanned)
        earlier, spare = spare, sum(len(each) - 1 for each in spanned)
        if len(listed) - repeats >= request.places or spare <= earlier or len(listed) == len(allowed):
            return [Hit(catalogue.entries[catalogue.ids[stretch.start]].video, *moment) for stretch, moment in best]


def _settled(
    pipeline: Retriever,
    catalogue: Catalogue,
    rows: set[int],
    found: dict[range, list[Moment]],
    embedding: np.ndarray,
    request: Request,
    clock: Stopwatch,
) -> list[tuple[range, Moment]]:
    """A model that decodes spans is given more of a video until each hit lies well inside what it has seen.

    That adds to `rows`, and each stretch's moments are kept in `found`.
    """
    while True:
        stretches = _joined(catalogue, rows) if pipeline.spec.spans else [range(row, row + 1) for row in sorted(rows)]
        new = [stretch for stretch in stretches if stretch not in found]
        for first in range(0, len(new), STRETCHES_AT_ONCE):
            found |= _localise(pipeline, catalogue, new[first : first + STRETCHES_AT_ONCE], embedding, request, clock)
        best = _best(catalogue, {stretch: found[stretch] for stretch in stretches}, request)
        clock.lap("decoding")
        wanted = {row for hit in best for row in _context(catalogue, *hit)} if pipeline.spec.spans else set()
        if wanted <= rows:
            return best
        rows |= wanted


def _joined(catalogue: Catalogue, rows: Iterable[int]) -> list[range]:
    stretches: list[range] = []
    for row in sorted(rows):
        goes_on = stretches and stretches[-1].stop == row and catalogue.ids[row - 1] == catalogue.ids[row]
        stretches.append(range(stretches.pop().start if goes_on else row, row + 1))
    return stretches


def _localise(
    pipeline: Retriever,
    catalogue: Catalogue,
    stretches: list[range],
    embedding: np.ndarray,
    request: Request,
    clock: Stopwatch,
) -> dict[range, list[Moment]]:
    videos = stored_videos(pipeline, catalogue, stretches)
    clock.lap("read")
    windows, tensors = [x for video in videos for x in video.windows], [x for video in videos for x in video.tensors]
    candidates = iter(pipeline.candidates(replace(videos[0], windows=windows, tensors=tensors), embedding))
    outputs = [[next(candidates) for _ in stretch] for stretch in stretches]
    clock.lap("localiser")
    if pipeline.spec.spans:
        count, pairs = READINGS * request.top_k, list(zip(videos, outputs, strict=True))
        answers = spread(lambda x: ranking.rank(pipeline.spec, [x[0]], [x[1]], count)[0], pairs, pipeline.cores)
    else:
        answers = ranking.rank(pipeline.spec, videos, outputs, MOMENTS_PER_WINDOW)
    clock.lap("decoding")
    return {stretch: moments for stretch, (moments,) in zip(stretches, answers, strict=True)}


def _foreseen(catalogue: Catalogue, listed: dict[int, slice | None], top_k: int) -> Iterator[int]:
    """With the neighbours that a moment may run into. The likeliest get their context too, which saves a round."""
    for place, (row, part) in enumerate(listed.items()):
        yield row
        if part:
            first, reach_s = catalogue.windows[row].first, BEYOND_S + CONTEXT_S * (place < top_k)
            reach = reach_s / catalogue.footage(row).step_s
            yield from _touched(catalogue, range(row, row + 1), first + part.start - reach, first + part.stop + reach)


def _spanned(catalogue: Catalogue, stretch: range, moment: Moment) -> list[int]:
    low, high = map(catalogue.footage(stretch.start).time.to_rows, moment[:2])
    return [row for row in stretch if catalogue.windows[row].owns_from < high and catalogue.windows[row].owns_to > low]


def _context(catalogue: Catalogue, stretch: range, moment: Moment) -> range:
    time, reach_s = catalogue.footage(stretch.start).time, max(CONTEXT_S, (moment.end - moment.start) / 2)
    return _touched(catalogue, stretch, time.to_rows(moment.start - reach_s), time.to_rows(moment.end + reach_s))


def _touched(catalogue: Catalogue, stretch: range, low: float, high: float) -> range:
    """A stretch, with the windows of its video that answer for the feature rows from `low` to `high`."""
    own = catalogue.rows[catalogue.ids[stretch.start]]
    first, last = stretch.start, stretch.stop
    while first > own.start and catalogue.windows[first].owns_from > low:
        first -= 1
    while last < own.stop and catalogue.windows[last - 1].owns_to < high:
        last += 1
    return range(first, last)


def _best(catalogue: Catalogue, found: dict[range, list[Moment]], request: Request) -> list[tuple[range, Moment]]:
    kept: dict[str, list[Moment]] = defaultdict(list)
    best: list[tuple[range, Moment]] = []
    each = (zip(repeat(stretch), moments) for stretch, moments in found.items())
    for stretch, moment in heapq.merge(*each, key=lambda pair: (-pair[1].score, catalogue.ids[pair[0].start])):
        if len(best) == request.top_k or moment.score < request.min_score:
            break
        if is_new(moment, earlier := kept[catalogue.ids[stretch.start]]):
            earlier.append(moment)
            best.append((stretch, moment))
    return best
