"""Search by picture. A moment is a stretch of rows that look about as like the picture as the best of them does."""

import io
import math
from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.threads import spread
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.encoders.image import centre_square
from tbsg_runtime.io.video.clock import ROUNDING_S
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.likeness import Cosines, estimates, mean_row
from tbsg_runtime.library.origins import Origin, origin
from tbsg_runtime.library.records import Entry
from tbsg_runtime.library.search import Request
from tbsg_runtime.results.hits import Hit

# Pictures that have nothing in common have a cosine of about 0.5, and a frame has about 0.9 with a crop of it.
HALF_SCORE, SCORE_SPREAD = 0.8, 0.05
MARGIN = 0.05  # of a cosine: how far a stretch's rows may fall below its best
ORIGIN_MARGIN = 0.03  # the same, where the picture's own frame has been found
LEAST_MARGIN, MARGIN_SHARE = 0.01, 0.6  # Nor further than this, and this share of what the best lacks of 1.
LAPSE_S = 2.0  # They may fall further for so long, within a shot.
LEAST_FOR_ORIGIN, CENTRING = 0.6, 0.6  # a cosine, and a share of the mean row
POOR_QUALITY, MENDING = 25, 0.6
WINDOWS_PER_HIT, WIDENINGS = 3, 4


class Look(NamedTuple):
    """What to look for."""

    unit: np.ndarray  # in the encoder's space
    still: Image.Image | None = None
    apart_from: tuple[str, float, float] | None = None  # a video's id, and a span of it

    @classmethod
    def of_picture(cls, retriever: Retriever, still: Image.Image) -> "Look":
        """To an encoder, poor pictures look alike. So this one is moved away from a poorer copy of itself."""
        encoder, file = retriever.image_encoder, io.BytesIO()
        still.resize((-(-3 * still.width // 4), -(-3 * still.height // 4))).save(file, "JPEG", quality=POOR_QUALITY)
        squares = [as_a_frame(each, encoder.encoder) for each in (still, Image.open(file))]
        own, poorer = np.concatenate(spread(lambda square: encoder([square]), squares, retriever.cores))
        return cls(unit_rows(own + MENDING * (own - poorer)), still)

    @classmethod
    def of_moment(cls, retriever: Retriever, catalogue: Catalogue, entry: Entry, start: float, end: float) -> "Look":
        """The mean of its rows. It needs neither the video nor an image encoder."""
        footage, columns = entry.footage, retriever.spec.rows.shared_columns
        if not columns:
            raise TbsgError(f"This model takes {retriever.spec.rows.backbone} rows, which no image encoder made.")
        if not footage.row_count:
            raise TbsgError(f"{entry.video} was indexed by a release that kept no rows. Index its folder again.")
        if not 0 <= start < (end := min(end, footage.duration_s)):
            raise TbsgError(f"A moment must end after it starts, and {entry.name} lasts {footage.duration_s:.1f} s.")
        first, last = (max(0, math.ceil(footage.time.to_rows(at_s - ROUNDING_S))) for at_s in (start, end))
        first = min(first if first < last else max(0, round(footage.time.to_rows(start))), footage.row_count - 1)
        (rows,) = catalogue.archive.rows([(footage, first, min(max(last, first + 1), footage.row_count))])
        return cls(unit_rows(unit_rows(rows[:, columns]).mean(axis=0, keepdims=True))[0], None, (entry.id, start, end))


def as_a_frame(picture: Image.Image, encoder: Encoder) -> np.ndarray:
    if encoder.view == "centre":
        return centre_square(picture, encoder.side)
    return np.asarray(picture.resize((encoder.side, encoder.side), Image.Resampling.BICUBIC))


def score(cosine: float) -> float:
    return 1 / (1 + math.exp((HALF_SCORE - cosine) / SCORE_SPREAD))


def search(retriever: Retriever, catalogue: Catalogue, look: Look, request: Request) -> list[Hit]:
    """The request's sentence is not used. The shortlist grows if long stretches have crowded others out."""
    if not len(allowed := catalogue.rows_of(request.among)):
        return []
    size = request.shortlist or WINDOWS_PER_HIT * request.places

    def shortlisted(unit: np.ndarray) -> tuple[Cosines, np.ndarray, np.ndarray]:
        peaks = estimates(retriever, catalogue, unit)[allowed] if size < len(allowed) else np.zeros(len(allowed))
        (cosines := Cosines(catalogue, unit)).read(
            allowed[(order := np.argsort(-peaks, kind="stable"))[:size]].tolist()
        )
        return cosines, peaks, order

    (cosines, peaks, order), found = shortlisted(look.unit), None
    if not cosines:
        raise TbsgError("This library was indexed by a release that kept no rows. Index its folders again.")
    if look.still and max(map(np.nanmax, cosines.values())) >= LEAST_FOR_ORIGIN:
        # Dull rows are a little like everything, and would use up what can be decoded.
        leads = shortlisted(unit_rows(look.unit - CENTRING * mean_row(retriever, catalogue)).astype(np.float32))[0]
        found = origin(look.still, catalogue, leads, retriever.cores)
    for _ in range(WIDENINGS):
        hits = _hits(catalogue, cosines, look, found, request)
        least = hits[-1].score if len(hits) == request.top_k else request.min_score
        if request.shortlist or size >= len(order) or score(peaks[order[size]]) < least:
            break
        cosines.read(allowed[order[: (size := 3 * size)]].tolist())
    return hits


def _hits(catalogue: Catalogue, cosines: Cosines, look: Look, found: Origin | None, request: Request) -> list[Hit]:
    videos = cache(lambda id: _Stretches(catalogue.entries[id], cosines))
    hits: list[Hit] = []
    if look.apart_from:
        videos(look.apart_from[0]).leave_out(*look.apart_from[1:])
    if found:
        best = max(found.score, *(score(np.nanmax(each)) for each in cosines.values()))
        hits.append(videos(found.id).hit(videos(found.id).around_time(found.at_s), best, found.at_s))
    for id, row, cosine in _best_first(cosines):
        if len(hits) >= request.top_k or score(cosine) < request.min_score:
            break
        if span := videos(id).around_peak(row):
            hits.append(videos(id).hit(span, score(cosine), catalogue.entries[id].footage.time.to_seconds(float(row))))
    return [hit for hit in hits if hit.score >= request.min_score]


def _best_first(cosines: Cosines) -> Iterator[tuple[str, int, float]]:
    ids = sorted(cosines)
    rows = [np.flatnonzero(~np.isnan(cosines[id])) for id in ids]
    values = np.concatenate([cosines[id][each] for id, each in zip(ids, rows, strict=True)])
    owners, places = np.repeat(np.arange(len(ids)), list(map(len, rows))), np.concatenate(rows)
    return ((ids[owners[at]], int(places[at]), float(values[at])) for at in np.argsort(-values, kind="stable"))


class _Stretches:
    """Of one video. No row is in two."""

    def __init__(self, entry: Entry, cosines: Cosines) -> None:
        self._id, self._cosines, self._own, self._time = entry.id, cosines, cosines[entry.id], entry.footage.time
        self._video = entry.video
        self._borders_s = [0.0, *(entry.footage.cuts_s or ()), entry.footage.duration_s]
        self._centres_s = self._time.centres_s(len(self._own))
        self._shots = np.searchsorted(self._borders_s[1:-1], self._centres_s + ROUNDING_S, "right")
        self._taken, self._left_out = np.zeros((2, len(self._own)), bool)

    def hit(self, span: tuple[float, float], score: float, at_s: float) -> Hit:
        hit = Hit(self._video, *span, score)
        hit.at = min(max(at_s, hit.start), hit.end)
        return hit

    def leave_out(self, start_s: float, end_s: float) -> None:
        reach_s = self._time.step_s / 2 * (end_s - start_s < self._time.step_s)
        self._left_out = (start_s - reach_s <= self._centres_s) & (self._centres_s < end_s + reach_s)
        self._taken |= self._left_out

    def around_peak(self, row: int) -> tuple[float, float] | None:
        """None for a row that is only the slope of an earlier stretch."""
        if self._taken[row]:
            return None
        (first, joins_before), (last, joins_after) = (self._reach(row, way, MARGIN) for way in (-1, 1))
        span = self._take(first, last)
        return None if joins_before or joins_after else span

    def around_time(self, at_s: float) -> tuple[float, float]:
        shot = min(bisect_right(self._borders_s, at_s + ROUNDING_S), len(self._borders_s) - 1) - 1
        if not len(rows := np.flatnonzero(self._shots == shot)):  # It came and went between two rows.
            return self._borders_s[shot], self._borders_s[shot + 1]
        row = int(rows[np.abs(self._centres_s[rows] - at_s).argmin()])
        self._cosines.read_between(self._id, row, row)
        return self._take(*(self._reach(row, way, ORIGIN_MARGIN)[0] for way in (-1, 1)))

    def _reach(self, peak: int, way: int, margin: float) -> tuple[int, bool]:
        """The furthest row of a stretch on one side, and whether it runs into another there."""
        row = last = peak
        floor = self._own[peak] - min(margin, LEAST_MARGIN + MARGIN_SHARE * (1 - self._own[peak]))
        while 0 <= (row := row + way) < len(self._own):
            lapse_s, in_shot = (abs(row - last) - 1) * self._time.step_s, self._shots[row] == self._shots[last]
            if lapse_s > LAPSE_S * in_shot:
                break
            if self._taken[row]:
                is_own_peak = self._left_out[row] and abs(row - peak) * self._time.step_s > LAPSE_S
                return last, bool(in_shot and not is_own_peak)
            if np.isnan(self._own[row]):
                self._cosines.read_between(self._id, *sorted((row, 2 * row - peak)))
            if self._own[row] >= floor:
                last = row
        return last, False

    def _take(self, first: int, last: int) -> tuple[float, float]:
        """What a row shows may begin just after the row before it, and last until the next, or until a cut."""
        self._taken[first : last + 1] = True
        start_s = max(self._borders_s[self._shots[first]], self._centres_s[first] - self._time.step_s)
        end_s = min(self._borders_s[self._shots[last] + 1], self._centres_s[last] + self._time.step_s)
        return float(max(0.0, min(start_s, end_s - 2 * ROUNDING_S))), float(end_s)
