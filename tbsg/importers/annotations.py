"""Action Genome's own annotations to scene graphs. Their frames lie inside the actions, so they always leak."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tbsg.action_genome import BY_LETTERS, LABELS, SPATIAL, letters
from tbsg_runtime.scene.builder import GraphBuilder
from tbsg_runtime.scene.graph import SceneGraph

GROUPS = ("attention_relationship", "spatial_relationship", "contacting_relationship")


def _label(name: str) -> str:
    if letters(name) not in BY_LETTERS:
        raise ValueError(f"'{name}' is not one of Action Genome's classes")
    return BY_LETTERS[letters(name)]


def convert(frames: Sequence[tuple[Sequence[Mapping[str, Any]], Mapping[str, Any]]], times_s: np.ndarray) -> SceneGraph:
    """`frames` holds each frame's entry in the object pickle and in the person pickle, in time order."""
    builder = GraphBuilder(LABELS, {"object_box": 4})
    for frame, (objects, people) in enumerate(frames):
        size = np.tile(people["bbox_size"], 2)
        boxes = np.reshape(people["bbox"], (-1, 4))  # x1, y1, x2, y2
        # These are a detector's boxes. Where it missed the person, the annotated relations still hold.
        person = builder.add_object(frame, "person", 1.0, box=boxes[0] / size if len(boxes) else np.zeros(4))
        for entry in objects:
            if not entry["visible"] or entry["bbox"] is None:
                continue
            x, y, width, height = entry["bbox"]
            thing = builder.add_object(
                frame, _label(entry["class"]), 1.0, box=np.array([x, y, x + width, y + height]) / size
            )
            for predicate in (_label(name) for group in GROUPS for name in entry[group] or ()):
                subject, target = (thing, person) if predicate in SPATIAL else (person, thing)
                builder.add_relation(subject, predicate, target, 1.0)
    return builder.build(times_s, source="action-genome", leaks_answers=True)
