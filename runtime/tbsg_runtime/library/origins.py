"""The frame that a picture was taken from, if the library has it.

An encoder tells one scene from another, but hardly one second of a scene from the next. The pixels can.
"""

from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.features import SUFFIXES as FEATURE_SUFFIXES
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.stills import best_frame
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.likeness import Cosines

LEAST_COSINE, DOUBT = 0.75, 0.07  # A frame's row is at least so like a crop of it, and so near to the best row.
LEAST_LIKENESS = 0.8  # A thing that moves fast has moved between two of the frames that are compared.
MOST_VIDEOS, MOST_S, MOST_PIXELS = 4, 40.0, 6e8  # that are decoded for one search
LEAD_S = 2.0  # what a seek costs, from the key frame before
REACH = 0.7  # of a step, on either side of a row


class Origin(NamedTuple):
    likeness: float
    at_s: float
    id: str

    @property
    def score(self) -> float:
        return min(1.0, (self.likeness - LEAST_LIKENESS) / (1 - LEAST_LIKENESS))


def origin(still: Image.Image, catalogue: Catalogue, cosines: Cosines) -> Origin | None:
    """It is looked for near the likeliest rows, in the videos that are within reach."""

    @cache
    def opened(id: str) -> Frames | None:
        if (path := Path(catalogue.entries[id].video)).suffix.lower() not in FEATURE_SUFFIXES and is_there(path):
            with suppress(TbsgError):
                return Frames(path)
        return None

    floor = max(LEAST_COSINE, max(map(np.nanmax, cosines.values())) - DOUBT)
    likely = sorted((-each[row], id, row) for id, each in cosines.items() for row in np.flatnonzero(each >= floor))
    spans: dict[str, list[tuple[float, float]]] = {}
    for _, id, row in likely:
        if id not in spans and len(spans) == MOST_VIDEOS:
            continue
        if not opened(id):  # Its rows match better than the rest, and nothing can show that it is not the one.
            break
        time = catalogue.entries[id].footage.time
        start_s, end_s = (max(0.0, time.to_seconds(float(row + way))) for way in (-REACH, REACH))
        wider = spans | {id: _joined([*spans.get(id, ()), (start_s, end_s)])}
        lengths = [(end - start, x) for id, each in wider.items() for start, end in each if (x := opened(id))]
        pixels = sum((length_s + LEAD_S) * frames.rate * frames.pixels for length_s, frames in lengths)
        if sum(length_s for length_s, _ in lengths) > MOST_S or pixels > MOST_PIXELS:
            break
        spans = wider
    found = []
    for id, each in spans.items():
        with suppress(TbsgError):
            if frames := opened(id):
                found.append(Origin(*best_frame(still, frames, each), id))
    return max((each for each in found if each.likeness >= LEAST_LIKENESS), default=None)


def _joined(spans: list[tuple[float, float]]) -> list[tuple[float, float]]:
    """Decoding on costs less than a seek, across a short gap."""
    joined: list[tuple[float, float]] = []
    for start_s, end_s in sorted(spans):
        if joined and start_s <= joined[-1][1] + LEAD_S:
            start_s, end_s = joined[-1][0], max(end_s, joined.pop()[1])
        joined.append((start_s, end_s))
    return joined
