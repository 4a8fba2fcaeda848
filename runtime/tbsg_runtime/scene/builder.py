"""Collect detections one at a time, and turn them into a scene graph's columns."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from tbsg_runtime.scene.graph import SceneGraph

_ALWAYS = (
    *("object_frame", "object_label", "object_score"),
    *("relation_subject", "relation_predicate", "relation_object", "relation_score"),
)


class GraphBuilder:
    def __init__(self, labels: Sequence[str], features: dict[str, int]) -> None:
        """`features` gives the width of each node feature that every node will come with."""
        self.labels, self.features = tuple(dict.fromkeys(labels)), features
        self._index = {label: index for index, label in enumerate(self.labels)}
        self._columns: dict[str, list[Any]] = defaultdict(list)

    def _add(self, kind: str, **values: Any) -> int:
        for name, value in values.items():
            self._columns[f"{kind}_{name}"].append(value)
        return len(self._columns[f"{kind}_score"]) - 1

    def add_object(self, frame: int, label: str, score: float, **features: Any) -> int:
        return self._add("object", frame=frame, label=self._index[label], score=score, **features)

    def add_relation(self, subject: int, predicate: str, target: int, score: float, **features: Any) -> None:
        self._add("relation", subject=subject, predicate=self._index[predicate], object=target, score=score, **features)

    def build(self, frame_times_s: np.ndarray, **about: Any) -> SceneGraph:
        columns: dict[str, Any] = {name: np.array(self._columns[name]) for name in _ALWAYS}
        columns |= {name: np.array(self._columns[name]).reshape(-1, width) for name, width in self.features.items()}
        return SceneGraph(frame_times_s=frame_times_s, labels=self.labels, **columns, **about)
