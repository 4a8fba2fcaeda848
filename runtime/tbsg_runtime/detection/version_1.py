"""The graphs that a model of version 1 was trained on, and so must be given for a new video.

Each thing is related to one person, by Action Genome's predicates: from their boxes, and from CLIP on the two together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache

import numpy as np
from PIL import Image

from tbsg_runtime.core.encoder import CLIP
from tbsg_runtime.detection.boxes import Detection, area, iou, shared_area
from tbsg_runtime.detection.detector import Detector, best_boxes
from tbsg_runtime.detection.settings import DetectorSettings
from tbsg_runtime.detection.tracks import around, link, smoothed
from tbsg_runtime.detection.watch import OBJECT_THRESHOLD, Watcher
from tbsg_runtime.encoders.image import ImageEncoder
from tbsg_runtime.scene.action_genome import PREDICATES, SPATIAL
from tbsg_runtime.scene.builder import GraphBuilder
from tbsg_runtime.scene.graph import SceneGraph

LEAST_CHANCE, RELATION_THRESHOLD = 0.3, 0.55
LINK_IOU = 0.2
MOST_PAIRS = 6  # a frame's objects that are paired with the person
CLIP_SCALE = 100.0
# Which of Action Genome's contacts make sense for a thing. Any other word can be held, carried or touched.
ANYTHING = ("holding", "carrying", "touching")
PLAUSIBLE = {
    **dict.fromkeys(("bed", "sofa/couch"), ("sitting on", "lying on", "leaning on", "touching")),
    "chair": ("sitting on", "standing on", "leaning on", "touching"),
    "floor": ("standing on", "sitting on", "lying on", "wiping"),
    **dict.fromkeys(("table", "shelf", "door", "doorway", "window", "mirror"), ("touching", "leaning on", "wiping")),
    **dict.fromkeys(("closet/cabinet", "refrigerator", "television", "light"), ("touching",)),
    **dict.fromkeys(("blanket", "towel"), (*ANYTHING, "covered by")),
    **dict.fromkeys(("clothes", "shoe"), (*ANYTHING, "wearing")),
    **dict.fromkeys(("food", "sandwich", "medicine"), (*ANYTHING, "eating")),
    "cup/glass/bottle": (*ANYTHING, "drinking from"),
    "bag": (*ANYTHING, "have it on the back"),
    "paper/notebook": (*ANYTHING, "writing on"),
    "doorknob": ("holding", "twisting", "touching"),
}


def where(person: np.ndarray, thing: np.ndarray) -> str:
    """Where the thing is, seen from the camera. Depth is only guessed, from which box holds the other."""
    shared, height = shared_area(person, thing), (thing[1] + thing[3]) / 2
    if height < person[1]:
        return "above"
    if shared > 0.7 * area(thing) and area(thing) < area(person):
        return "in front of"
    if height > person[3] - 0.3 * (person[3] - person[1]) and min(person[2], thing[2]) > max(person[0], thing[0]):
        return "beneath"
    return "behind" if shared > 0.5 * area(person) else "on the side of"


@dataclass(frozen=True)
class Paired(Detection):
    union: np.ndarray = field(default_factory=lambda: np.zeros(CLIP.width, np.float16))  # CLIP's, of it with the person
    chances: dict[str, float] = field(default_factory=dict)  # of each predicate


def _main_person(detections: Sequence[Detection]) -> int | None:
    people = [index for index, each in enumerate(detections) if each.label == "person"]
    return max(people, key=lambda index: detections[index].score, default=None)


class PairWatcher(Watcher[list[Paired]]):
    """`look` and `embed` are CLIP's."""

    def __init__(
        self,
        detector: Detector,
        settings: DetectorSettings,
        look: ImageEncoder,
        embed: Callable[[list[str]], np.ndarray],
    ) -> None:
        super().__init__(detector, settings)
        self._look = look
        self._phrases = cache(lambda thing, ways: embed([f"a person {way} a {thing.split('/')[0]}." for way in ways]))

    def see(self, picture: np.ndarray, thumbnail: Image.Image) -> list[Paired]:
        found = [Paired(**vars(each)) for each in best_boxes(self.detector(picture), self.names, "features")]
        if (index := _main_person(found)) is None:
            return found
        person, image = found[index].box, Image.fromarray(picture)

        def both(box: np.ndarray) -> np.ndarray:
            corners = np.concatenate([np.minimum(person[:2], box[:2]), np.maximum(person[2:], box[2:])]) * len(picture)
            return np.asarray(image.resize((CLIP.side, CLIP.side), Image.Resampling.BICUBIC, tuple(corners.tolist())))

        things = [i for i, each in enumerate(found) if each.label != "person" and each.score >= OBJECT_THRESHOLD / 2]
        for i, union in zip(things, self._look([both(found[i].box) for i in things[:MOST_PAIRS]]), strict=False):
            found[i] = replace(found[i], union=union.astype(np.float16), chances=self._relate(person, found[i], union))
        return found

    def _shares(self, union: np.ndarray, thing: str, ways: tuple[str, ...]) -> list[float]:
        weights = np.exp(CLIP_SCALE * (self._phrases(thing, ways) @ union - 1).astype(float))
        return (weights / weights.sum()).tolist()

    def _relate(self, person: np.ndarray, thing: Detection, union: np.ndarray) -> dict[str, float]:
        looking, away = self._shares(union, thing.label, ("looking at", "turned away from"))
        chances = dict.fromkeys(PREDICATES, 0.0) | {where(person, thing.box): 1.0}
        chances |= {"looking at": looking, "not looking at": away}
        if shared_area(person, thing.box) <= 0:
            return chances | {"not contacting": 1.0}
        ways = PLAUSIBLE.get(thing.label, ANYTHING)
        *touches, apart = self._shares(union, thing.label, (*ways, "standing far from"))
        # Contact is likelier than any one kind of it, so the likeliest kind takes the chance of them all.
        return chances | {ways[int(np.argmax(touches))]: 1 - apart, "not contacting": apart}

    def graph(self, frames: Sequence[list[Paired]], cuts_s: Sequence[float]) -> SceneGraph:
        widths = {"object_box": 4, "object_visual": int(self.detector.signature.outputs["features"].shape[-1])}
        widths |= {"object_union": CLIP.width, "relation_visual": CLIP.width}
        builder = GraphBuilder((*self.settings.words, *PREDICATES), widths)
        for frame, found in enumerate(_steadied(frames)):
            rows = [
                builder.add_object(frame, x.label, x.score, box=x.box, visual=x.visual, union=x.union) for x in found
            ]
            if (person := _main_person(found)) is None:
                continue
            for thing, row in zip(found, rows, strict=True):
                for predicate, chance in thing.chances.items():
                    if chance >= LEAST_CHANCE:
                        subject, target = (row, rows[person]) if predicate in SPATIAL else (rows[person], row)
                        builder.add_relation(subject, predicate, target, min(chance, 1.0), visual=thing.union)
        return self._built(builder, len(frames), relation_threshold=RELATION_THRESHOLD)


def _steadied(frames: Sequence[list[Paired]]) -> list[list[Paired]]:
    """Scores and chances, averaged along each track."""
    steadied: list[list[Paired]] = [[] for _ in frames]
    for track in link(frames, lambda _, last, __, found: float(iou(last.box, found.box)) - LINK_IOU):
        track = smoothed(track, len(frames))
        for frame, thing in track.items():
            near = [(track[at].chances, x) for at, x in around(frame, len(frames)) if at in track and track[at].chances]
            chances = {key: sum(x * each[key] for each, x in near) / sum(x for _, x in near) for key in thing.chances}
            steadied[frame].append(replace(thing, chances=chances))
    return steadied
