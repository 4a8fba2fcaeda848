"""The `detector` graph source: the paper's Section III-D with OWL-ViT and CLIP in place of STTran."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from tbsg.action_genome import PREDICATES, SPATIAL
from tbsg.extraction import owl
from tbsg.extraction.relations import Relations
from tbsg.extraction.settings import DetectorSettings
from tbsg.extraction.tracks import Detection, smooth
from tbsg.retriever import DETECTOR_SOURCE
from tbsg_runtime.core.encoder import CLIP
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.encoders.image import ImageEncoder
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.scene.builder import GraphBuilder
from tbsg_runtime.scene.graph import SceneGraph

OBJECT_THRESHOLD, RELATION_THRESHOLD = 0.1, 0.55
MOST_PAIRS = 6  # a frame's objects that are paired with the person
LONGEST_SIDE = 960


class Detector:
    def __init__(
        self, settings: DetectorSettings, look: ImageEncoder, embed: Callable[[Sequence[str]], np.ndarray]
    ) -> None:
        self.settings, self._look, self._relate = settings, look, Relations(embed)
        self._detect = owl.Owl(settings.words)

    def __call__(self, path: Path) -> SceneGraph:
        def shrunk(image: Image.Image) -> Image.Image:
            image = image.copy()
            image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
            return image

        time = TimeBase(step_s=1 / self.settings.fps)
        frames = smooth([self._frame(image) for (image,) in Frames(path).batches(time, shrunk, 1, "Detecting in")])
        widths = {
            "object_box": 4,
            "object_visual": owl.WIDTH,
            "object_union": CLIP.width,
            "relation_visual": CLIP.width,
        }
        builder, unpaired = GraphBuilder((*self.settings.words, *PREDICATES), widths), np.zeros(CLIP.width, np.float16)
        for frame, detections in enumerate(frames):
            added = [
                builder.add_object(
                    frame, d.label, d.score, box=d.box, visual=d.visual, union=unpaired if d.union is None else d.union
                )
                for d in detections
            ]
            if (person := _main_person(detections)) is None:
                continue
            for detection, row in zip(detections, added, strict=True):
                for predicate, chance in detection.relations.items():
                    if chance >= 0.3:
                        subject, target = (row, added[person]) if predicate in SPATIAL else (added[person], row)
                        builder.add_relation(subject, predicate, target, min(chance, 1.0), visual=detection.union)
        return builder.build(
            time.centres_s(len(frames)),
            source=DETECTOR_SOURCE,
            settings=self.settings.model_dump_json(),
            object_threshold=OBJECT_THRESHOLD,
            relation_threshold=RELATION_THRESHOLD,
        )

    def _frame(self, image: Image.Image) -> list[Detection]:
        detections = self._detect(image)
        if (index := _main_person(detections)) is None:
            return detections
        person = detections[index].box
        paired = [
            i for i, each in enumerate(detections) if each.label != "person" and each.score >= OBJECT_THRESHOLD / 2
        ]

        def both(box: np.ndarray) -> np.ndarray:
            low, high = np.minimum(person[:2], box[:2]) * image.size, np.maximum(person[2:], box[2:]) * image.size
            return np.asarray(
                image.resize((CLIP.side, CLIP.side), Image.Resampling.BICUBIC, (*low.tolist(), *high.tolist()))
            )

        paired = paired[:MOST_PAIRS]
        for i, picture in zip(
            paired, self._look([both(detections[i].box) for i in paired]) if paired else [], strict=True
        ):
            relations = self._relate(person, detections[i].box, detections[i].label, picture)
            detections[i] = replace(detections[i], union=picture.astype(np.float16), relations=relations)
        return detections


def _main_person(detections: list[Detection]) -> int | None:
    """As in Action Genome, a frame's relations are all with one person."""
    people = [index for index, each in enumerate(detections) if each.label == "person"]
    return max(people, key=lambda index: detections[index].score, default=None)
