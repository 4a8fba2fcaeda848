"""What the detector is asked to do. Its graphs record this, so that a model can have more of the same made."""

from typing import Literal

from pydantic import Field

from tbsg_runtime.base.errors import parsing
from tbsg_runtime.core.spec import GraphSpec
from tbsg_runtime.io.storage import Frozen

SOURCE = "detector"
MOVERS = (
    *("person", "dog", "cat", "bird", "horse", "cow", "sheep", "fish", "monkey", "bear", "elephant", "mouse/rat"),
    *("car", "truck", "bus", "motorcycle", "bicycle", "train", "boat", "airplane", "stroller", "robot", "ball"),
)
STILL_THINGS = (
    *("tree", "plant", "flower", "building", "fence", "bench", "sign", "flag", "umbrella", "tent"),
    *("chair", "sofa/couch", "bed", "table/desk", "shelf", "cabinet", "door", "window", "mirror", "lamp", "picture"),
    *("pillow", "blanket", "towel", "refrigerator", "stove", "sink", "toilet", "clock", "broom", "box", "basket"),
    *("television/monitor", "laptop", "keyboard", "phone", "camera", "microphone", "book", "bag", "suitcase"),
    *("cup/glass", "bottle", "bowl", "plate", "pan/pot", "knife", "spoon", "food", "fruit", "vegetable", "cake"),
    *("racket", "skateboard", "guitar", "drum", "piano", "hat", "shoe", "traffic light"),
)


class DetectorSettings(Frozen):
    words: tuple[str, ...] = Field(min_length=1)  # "cup/glass" is one class with two names
    fps: float = Field(1.0, gt=0, le=60)
    version: Literal[1, 2] = 1  # of the graphs' features and relations. The first did not say so.

    @property
    def text(self) -> str:
        """As a graph records it."""
        return self.model_dump_json(exclude={"version"} if self.version == 1 else None)

    @classmethod
    def of(cls, graphs: GraphSpec | None) -> "DetectorSettings | None":
        """None unless the detector made these graphs."""
        if not (graphs and graphs.source == SOURCE and graphs.settings):
            return None
        with parsing():
            return cls.model_validate_json(graphs.settings)


DEFAULT = DetectorSettings(words=MOVERS + STILL_THINGS, version=2)
