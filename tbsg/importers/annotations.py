"""Action Genome's own annotations to scene graphs. Their frames lie inside the actions, so they always leak."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tbsg.data.plain_text import field
from tbsg.importers.inputs import frame_size, numbers
from tbsg_runtime.base.errors import FileFault
from tbsg_runtime.scene.action_genome import BY_LETTERS, LABELS, SPATIAL, letters
from tbsg_runtime.scene.builder import GraphBuilder
from tbsg_runtime.scene.graph import SceneGraph

GROUPS = ("attention_relationship", "spatial_relationship", "contacting_relationship")


def _label(name: object) -> str:
    if not isinstance(name, str) or letters(name) not in BY_LETTERS:
        raise FileFault(f"'{name}' is not one of Action Genome's classes")
    return BY_LETTERS[letters(name)]


def _listed(value: object, what: str) -> Sequence[Any]:
    if not isinstance(value, list | tuple | None):
        raise FileFault(f"{what} must be a list")
    return value or ()


def convert(frames: Sequence[tuple[Any, Any]], times_s: np.ndarray) -> SceneGraph:
    """`frames` holds each frame's entry in the object pickle and in the person pickle, in time order."""
    builder = GraphBuilder(LABELS, {"object_box": 4})
    for frame, (objects, people) in enumerate(frames):
        size = frame_size(people, "bbox_size")
        boxes = numbers(people, "bbox", 4)  # x1, y1, x2, y2
        # These are a detector's boxes. Where it missed the person, the annotated relations still hold.
        person = builder.add_object(frame, "person", 1.0, box=boxes[0] / size if len(boxes) else np.zeros(4))
        for entry in _listed(objects, "a frame's objects"):
            if not isinstance(visible := field(entry, "visible"), int | None):
                raise FileFault("visible must be true or false")
            if not visible or field(entry, "bbox") is None:
                continue
            if len(box := numbers(entry, "bbox", 4).astype(float)) != 1:
                raise FileFault("an object's bbox must be x, y, width and height")
            x, y, width, height = box[0]
            thing = builder.add_object(
                frame, _label(field(entry, "class")), 1.0, box=np.array([x, y, x + width, y + height]) / size
            )
            for predicate in (_label(name) for group in GROUPS for name in _listed(field(entry, group), group)):
                subject, target = (thing, person) if predicate in SPATIAL else (person, thing)
                builder.add_relation(subject, predicate, target, 1.0)
    return builder.build(times_s, source="action-genome", leaks_answers=True)
