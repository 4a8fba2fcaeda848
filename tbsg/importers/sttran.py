"""One video's STTran output to a scene graph."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit, softmax

from tbsg.importers.inputs import frame_size, numbers
from tbsg_runtime.base.errors import FileFault
from tbsg_runtime.base.limits import MAX_GRAPH_BYTES, check_count
from tbsg_runtime.scene.action_genome import ATTENTION, CONTACT, LABELS, OBJECTS, SPATIAL
from tbsg_runtime.scene.graph import SceneGraph

THRESHOLD = 0.7  # the paper's
LEAST_KEPT = 0.5  # so that Table XI can lower the threshold


def _probabilities(values: np.ndarray) -> np.ndarray:
    """STTran has applied the sigmoid already; a fork that has not gives values outside 0 to 1."""
    return values if ((values >= 0) & (values <= 1)).all() else expit(values)


def _rows(entry: Mapping[str, Any], key: str, count: int, width: int = 0) -> np.ndarray:
    """One for each box, or for each pair."""
    if len(array := numbers(entry, key, width)) != count:
        raise FileFault(f"{key} has {len(array):,} rows, and {count:,} were expected")
    return array


def convert(
    entry: Mapping[str, Any], frame_times_s: np.ndarray, size: tuple[float, float] | None, leaks: bool
) -> SceneGraph:
    boxes, pairs = numbers(entry, "boxes", 5), numbers(entry, "pair_idx", 2).astype(int)
    of_boxes, of_pairs = (partial(_rows, entry, count=len(each)) for each in (boxes, pairs))
    labels = of_boxes("pred_labels", width=1)[:, 0].astype(int)
    if not ((pairs >= 0) & (pairs < len(boxes))).all():
        raise FileFault(f"pair_idx must name rows of the {len(boxes):,} boxes")
    if not ((labels >= 1) & (labels <= len(OBJECTS))).all():
        raise FileFault(f"pred_labels must run from 1 (person) to {len(OBJECTS)}")
    if boxes[:, 0].max(initial=0) >= len(frame_times_s):
        raise FileFault(f"it has {int(boxes[:, 0].max()) + 1} frames, and the frame list has {len(frame_times_s)}")
    if "frame_size" not in entry and size is None:
        raise FileFault("it has no frame_size to scale its boxes by. Pass --videos DIR, or save it as the docs show")
    person, thing = pairs.T

    attention = of_pairs("attention_distribution", width=len(ATTENTION)).astype(float)
    is_normalised = (attention >= 0).all() and np.allclose(attention.sum(axis=1), 1, atol=1e-2)
    chances = np.concatenate(
        [
            attention if is_normalised else softmax(attention, axis=1),  # STTran leaves these as logits.
            _probabilities(of_pairs("spatial_distribution", width=len(SPATIAL))),
            _probabilities(of_pairs("contacting_distribution", width=len(CONTACT))),
        ],
        axis=1,
    )
    pair, predicate = np.nonzero(chances >= LEAST_KEPT)
    is_spatial = (predicate >= len(ATTENTION)) & (predicate < len(ATTENTION) + len(SPATIAL))

    features: dict[str, Any] = {"object_visual": of_boxes("features")} if "features" in entry else {}
    if "union_feat" in entry:
        if (union := of_pairs("union_feat")).ndim < 2:
            raise FileFault("union_feat must have a row of features for each pair")
        check_count(len(boxes) * union.shape[1] * 4, MAX_GRAPH_BYTES, "bytes of union features")
        features["object_union"] = np.zeros((len(boxes), union.shape[1]), np.float32)
        features["object_union"][thing] = union.mean(axis=tuple(range(2, union.ndim)), dtype=np.float32)
    if "relation_features" in entry:
        features["relation_visual"] = of_pairs("relation_features")[pair]
    return SceneGraph(
        frame_times_s=frame_times_s,
        labels=LABELS,
        object_frame=boxes[:, 0].round().astype(int),
        object_label=labels - 1,
        object_score=of_boxes("pred_scores") if "pred_scores" in entry else np.ones(len(labels)),  # PredCLS has none
        object_box=boxes[:, 1:] / frame_size({"frame_size": size, **entry}, "frame_size"),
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
