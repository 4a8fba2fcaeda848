"""The triplets of a scene graph as people are shown them: in words, with their spans and their boxes."""

from collections import defaultdict
from typing import Any

import numpy as np

from tbsg_runtime.core.spec import CLIP_SOURCE
from tbsg_runtime.scene.graph import SceneGraph

MOST_TRIPLETS = 8


def boxed_triplets(
    graph: SceneGraph, start_s: float, end_s: float, most: int | None = MOST_TRIPLETS
) -> list[dict[str, Any]]:
    """The triplets seen between two times, longest-lasting first, as JSON.

    Each has its unbroken `spans`, and `boxes` for every frame, as fractions of the picture, if the graph has any.
    A graph that was derived from the rows has no triplets: they are only the phrases nearest to each frame.
    """
    if graph.source == CLIP_SOURCE:
        return []
    times, half_s = graph.frame_times_s, (graph.frame_interval_s or 0) / 2
    subjects, targets, frames = graph.relation_subject, graph.relation_object, graph.relation_frame
    kept = (graph.relation_score >= graph.relation_threshold) & (times[frames] >= start_s) & (times[frames] <= end_s)
    for ends in (subjects, targets):
        kept &= graph.object_score[ends] >= graph.object_threshold
    found: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for row in np.flatnonzero(kept).tolist():
        labels = graph.object_label[subjects[row]], graph.relation_predicate[row], graph.object_label[targets[row]]
        found[tuple(graph.labels[label] for label in labels)].append(row)

    def spans(seen: np.ndarray) -> list[tuple[float, float]]:
        runs = np.split(seen, np.flatnonzero(np.diff(seen) > 1) + 1)
        return [(max(start_s, times[run[0]] - half_s), min(end_s, times[run[-1]] + half_s)) for run in runs]

    def boxes(row: int) -> dict[str, Any]:
        at_s, pair = float(times[frames[row]]), graph.object_box[[subjects[row], targets[row]]]
        subject, target = pair.astype(float).clip(0, 1).round(3).tolist()
        return {"time": at_s, "start": at_s - half_s, "end": at_s + half_s, "subject": subject, "object": target}

    seen = {names: np.unique(frames[rows]) for names, rows in found.items()}
    return [
        {
            "words": " · ".join(names),
            **dict(zip(("subject", "predicate", "object"), names, strict=True)),
            "spans": spans(seen[names]),
            "boxes": [] if graph.object_box is None else list(map(boxes, found[names])),
        }
        for names in sorted(seen, key=lambda names: -len(seen[names]))[:most]
    ]
