"""The `detector` graph source: the paper's Section III-D, with OWL-ViT and tracks in place of STTran."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbsg_runtime.detection import camera
from tbsg_runtime.detection.boxes import Detection, centre, iou, size
from tbsg_runtime.detection.detector import OWL, best_boxes
from tbsg_runtime.detection.relations import PREDICATES, relations
from tbsg_runtime.detection.tracks import link, smoothed
from tbsg_runtime.detection.watch import Watcher
from tbsg_runtime.scene.builder import GraphBuilder
from tbsg_runtime.scene.graph import SceneGraph

REACH = 1.5  # how far a thing is looked for from where it was, in its own sizes
MOST_GROWTH = 2.0  # of its width or height from one frame to the next


class Sight(NamedTuple):
    detections: list[Detection]
    grey: np.ndarray


def likeness(shifts: np.ndarray, before: int, last: Detection, frame: int, detection: Detection) -> float:
    """A box that overlaps the last comes before one that is only near it, whether or not it went with the picture."""
    carried = last.box + np.tile(np.nan_to_num(shifts[before:frame]).sum(0), 2)
    sizes = np.maximum([size(last.box), size(detection.box)], 1e-6)
    if (sizes.max(0) > MOST_GROWTH * sizes.min(0)).any():
        return 0.0
    away = np.linalg.norm((centre(carried) - centre(detection.box)) / sizes.max(0)) / REACH
    return float(max(iou(carried, detection.box), iou(last.box, detection.box)) + 0.1 * max(0, 1 - away))


class TrackWatcher(Watcher[Sight]):
    def see(self, picture: np.ndarray, thumbnail: Image.Image) -> Sight:
        grey = thumbnail.convert("L").resize((camera.SIDE, camera.SIDE), Image.Resampling.BOX)
        return Sight(best_boxes(self.detector(picture), self.names), np.asarray(grey))

    def graph(self, frames: Sequence[Sight], cuts_s: Sequence[float]) -> SceneGraph:
        """No track crosses a cut."""
        builder = GraphBuilder((*self.settings.words, *PREDICATES), {"object_box": 4, "object_visual": OWL.width + 2})
        starts = np.searchsorted(self.time.centres_s(len(frames)), cuts_s).tolist()
        for first, last in pairwise(sorted({0, *starts, len(frames)})):
            self._add_shot(builder, first, frames[first:last])
        return self._built(builder, len(frames))

    def _add_shot(self, builder: GraphBuilder, first: int, frames: Sequence[Sight]) -> None:
        shifts = np.array([camera.shift(a.grey, b.grey) for a, b in pairwise(frames)]).reshape(-1, 2)
        tracks = link([each.detections for each in frames], partial(likeness, shifts))
        rows = {
            (index, frame): builder.add_object(first + frame, each.label, each.score, box=each.box, visual=each.visual)
            for index, track in enumerate(tracks)
            for frame, each in smoothed(track, len(frames)).items()
        }
        for frame, subject, predicate, target, score in relations(tracks, shifts, self.settings.fps):
            builder.add_relation(rows[subject, frame], predicate, rows[target, frame], score)
