"""The frame that a picture was taken from, if the library has it.

An encoder tells one scene from another, but hardly one second of a scene from the next. The pixels can.
"""

from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.threads import ahead
from tbsg_runtime.io.features import SUFFIXES as FEATURE_SUFFIXES
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.stills import best_frame
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.likeness import Cosines

DOUBT = 0.12  # of a cosine: how far a frame's row may fall behind the best, for a crop of it
LEAST_LIKENESS = 0.85  # A thing that moves fast has moved between two of the frames that are compared.
SURE = 0.98
MOST_VIDEOS, MOST_S, MOST_PIXELS = 12, 60.0, 6e8  # that are decoded for one search
LEAD_S = 2.0  # what a seek costs, from the key frame before
REACH = 0.7  # of a step, on either side of a row


class Origin(NamedTuple):
    likeness: float
    at_s: float
    id: str

    @property
    def score(self) -> float:
        return min(1.0, (self.likeness - LEAST_LIKENESS) / (1 - LEAST_LIKENESS))


class Place(NamedTuple):
    id: str
    frames: Frames
    spans: list[tuple[float, float]]

    @property
    def seconds(self) -> float:
        return sum(end_s - start_s for start_s, end_s in self.spans)

    @property
    def pixels(self) -> float:
        return (self.seconds + LEAD_S * len(self.spans)) * self.frames.rate * self.frames.pixels


def origin(still: Image.Image, catalogue: Catalogue, cosines: Cosines, threads: int) -> Origin | None:
    """It is looked for near the likeliest rows, one video after another, until there is no doubt."""

    def look(place: Place) -> Origin:
        with suppress(TbsgError):
            return Origin(*best_frame(still, place.frames, place.spans), place.id)
        return Origin(0.0, 0.0, place.id)

    best, places = Origin(0.0, 0.0, ""), _places(catalogue, cosines)
    for found in chain(map(look, places[:1]), ahead(look, places[1:], threads)):
        if (best := max(best, found)).likeness >= SURE:
            break
    return best if best.likeness >= LEAST_LIKENESS else None


def _places(catalogue: Catalogue, cosines: Cosines) -> list[Place]:
    """As many as can be afforded, likeliest first."""
    floor = max(map(np.nanmax, cosines.values()), default=0) - DOUBT
    likely = sorted((-each[row], id, row) for id, each in cosines.items() for row in np.flatnonzero(each >= floor))
    places: dict[str, Place] = {}
    for _, id, row in likely:
        entry = catalogue.entries[id]
        if id not in places and len(places) == MOST_VIDEOS:
            continue
        if not (frames := places[id].frames if id in places else _opened(Path(entry.video))):
            break  # Its rows match better than the rest, and nothing can show that it is not the one.
        start_s, end_s = (max(0.0, entry.footage.time.to_seconds(float(row + way))) for way in (-REACH, REACH))
        place = Place(id, frames, _joined([*(places[id].spans if id in places else ()), (start_s, end_s)]))
        wider = places | {id: place}
        if sum(each.pixels for each in wider.values()) > MOST_PIXELS or sum(x.seconds for x in wider.values()) > MOST_S:
            break
        places = wider
    return list(places.values())


def _opened(path: Path) -> Frames | None:
    if path.suffix.lower() not in FEATURE_SUFFIXES and is_there(path):
        with suppress(TbsgError):
            return Frames(path)
    return None


def _joined(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Decoding on costs less than a seek, across a short gap."""
    joined: list[tuple[float, float]] = []
    for start_s, end_s in sorted(spans):
        if joined and start_s <= joined[-1][1] + LEAD_S:
            start_s, end_s = joined[-1][0], max(end_s, joined.pop()[1])
        joined.append((start_s, end_s))
    return joined
