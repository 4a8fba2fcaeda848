"""One video's STTran output to a scene graph."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from tbsg.action_genome import ATTENTION, CONTACT, LABELS, OBJECTS, SPATIAL
from tbsg_runtime.base.limits import MAX_GRAPH_BYTES, MAX_GRAPH_NODES, check_count
from tbsg_runtime.scene.graph import SceneGraph

THRESHOLD = 0.7  # the paper's
LEAST_KEPT = 0.5  # so that Table XI can lower the threshold


def _probabilities(values: np.ndarray) -> np.ndarray:
    """STTran has applied the sigmoid already; a fork that has not gives values outside 0 to 1."""
    return values if ((values >= 0) & (values <= 1)).all() else expit(values)


def column(entry: Mapping[str, Any], key: str) -> np.ndarray:
    value = entry[key]
    array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    # A tensor can repeat one stored number to any shape, so the size of its file says nothing.
    check_count(len(array) if array.ndim else 0, MAX_GRAPH_NODES, f"rows of {key}")
    check_count(array.nbytes, MAX_GRAPH_BYTES, f"bytes of {key}")
    return array


def convert(
    entry: Mapping[str, Any], frame_times_s: np.ndarray, size: tuple[float, float] | None, leaks: bool
) -> SceneGraph:
    array = partial(column, entry)
    boxes, labels = array("boxes").reshape(-1, 5), array("pred_labels").astype(int)
    if not ((labels >= 1) & (labels <= len(OBJECTS))).all():
        raise ValueError(f"pred_labels must run from 1 (person) to {len(OBJECTS)}")
    if boxes[:, 0].max(initial=0) >= len(frame_times_s):
        raise ValueError(f"it has {int(boxes[:, 0].max()) + 1} frames, and the frame list has {len(frame_times_s)}")
    if "frame_size" not in entry and size is None:
        raise ValueError("it has no frame_size to scale its boxes by. Pass --videos DIR, or save it as the docs show")
    person, thing = array("pair_idx").astype(int).reshape(-1, 2).T

    attention = array("attention_distribution").reshape(-1, len(ATTENTION))
    is_normalised = (attention >= 0).all() and np.allclose(attention.sum(axis=1), 1, atol=1e-2)
    chances = np.concatenate(
        [
            attention if is_normalised else softmax(attention, axis=1),  # STTran leaves these as logits.
            _probabilities(array("spatial_distribution").reshape(-1, len(SPATIAL))),
            _probabilities(array("contacting_distribution").reshape(-1, len(CONTACT))),
        ],
        axis=1,
    )
    pair, predicate = np.nonzero(chances >= LEAST_KEPT)
    is_spatial = (predicate >= len(ATTENTION)) & (predicate < len(ATTENTION) + len(SPATIAL))

    features: dict[str, Any] = {"object_visual": array("features")} if "features" in entry else {}
    if "union_feat" in entry:
        union = array("union_feat")
        features["object_union"] = np.zeros((len(boxes), union.shape[1]), np.float32)
        features["object_union"][thing] = union.mean(axis=tuple(range(2, union.ndim)), dtype=np.float32)
    if "relation_features" in entry:
        features["relation_visual"] = array("relation_features")[pair]
    return SceneGraph(
        frame_times_s=frame_times_s,
        labels=LABELS,
        object_frame=boxes[:, 0].round().astype(int),
        object_label=labels - 1,
        object_score=array("pred_scores") if "pred_scores" in entry else np.ones(len(labels)),  # PredCLS has none
        object_box=boxes[:, 1:] / np.tile(array("frame_size") if "frame_size" in entry else np.array(size), 2),
        relation_subject=np.where(is_spatial, thing[pair], person[pair]),
        relation_predicate=len(OBJECTS) + predicate,
        relation_object=np.where(is_spatial, person[pair], thing[pair]),
        relation_score=chances[pair, predicate],
        source="sttran",
        object_threshold=THRESHOLD,
        relation_threshold=THRESHOLD,
        leaks_answers=leaks,
        **features,
    )
