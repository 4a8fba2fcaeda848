import json

import numpy as np
import pytest
import safetensors.numpy

from tbsg import SceneGraph, TbsgError
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.scene import clip_source


def columns(**changes):
    """Listed out of frame order: a cup in frame 1, then a person in each of frames 0 and 1."""
    return {
        "frame_times_s": [0.0, 0.5],
        "labels": ["person", "cup", "holding"],
        "object_frame": [1, 0, 1],
        "object_label": [1, 0, 0],
        "object_score": [0.5, 0.75, 1.0],
        "object_visual": [[1, 1], [2, 2], [3, 3]],
        "relation_subject": [2],
        "relation_predicate": [2],
        "relation_object": [0],
        "relation_score": [0.25],
    } | changes


def test_detections_in_any_order_survive_a_round_trip(tmp_path):
    SceneGraph(**columns(source="mine", object_threshold=0.4)).save(tmp_path / "graph.safetensors")
    graph = SceneGraph.load(tmp_path / "graph.safetensors")
    assert (graph.source, graph.object_threshold, graph.labels) == ("mine", 0.4, ("person", "cup", "holding"))
    assert graph.object_frame.tolist() == [0, 1, 1]
    assert graph.object_visual[:, 0].tolist() == [2, 1, 3]
    ends = [graph.relation_subject[0], graph.relation_object[0]]
    assert graph.object_label[ends].tolist() == [0, 1] and graph.object_score[ends].tolist() == [1.0, 0.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame_times_s": [0.5, 0.5]}, "rising"),
        ({"object_label": [1, 0, 3]}, "object_label must be from 0 to 2"),
        ({"object_frame": [1.0, 0.0, 1.0]}, "integers"),
        ({"object_score": [0.5, 0.7, 3.2]}, "sigmoid"),
        ({"relation_subject": [1]}, "same frame"),
        ({"object_visual": [[1, 1], [2, np.nan], [3, 3]]}, "NaN.* row 1"),
        ({"object_visual": [[1, 1], [2, 2], [-1e6, 3]]}, "too large for float16 in row 2"),
        ({"object_visual": [[1, 1]]}, r"shape \[3, width\]"),
        ({"object_box": [[0, 0, 640, 480]] * 3}, "fractions"),
        ({"labels": ["person", "cup", "cup"]}, "listed once"),
    ],
)
def test_bad_columns_are_named(change, message):
    with pytest.raises(TbsgError, match=message):
        SceneGraph(**columns(**change))


def test_damaged_and_newer_files_are_refused(tmp_path):
    path = tmp_path / "graph.safetensors"
    SceneGraph(**columns()).save(path)
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(TbsgError, match="cannot be read as a scene graph"):
        SceneGraph.load(path)
    safetensors.numpy.save_file({}, path, {"tbsg": json.dumps({"format_version": 2})})
    with pytest.raises(TbsgError, match="format version 2"):
        SceneGraph.load(path)


def test_the_clip_source_finds_a_phrase_where_it_stands_out_from_the_room():
    rng, asked = np.random.default_rng(0), []
    phrases = clip_source.Phrases.embed(lambda texts: asked.extend(texts) or rng.standard_normal((len(texts), 512)))
    door, room = (
        phrases.embeddings[asked.index(f"person {what}.")] for what in ("opening the door", "lying on the bed")
    )
    rows = 3 * room + 0.02 * rng.standard_normal((30, 512))
    rows[10:16] += door
    graph = clip_source.derive(rows, RowSpec(backbone="clip", widths=(512,), time=TimeBase(step_s=1)), phrases)
    names = np.array(graph.labels)
    triplets = zip(names[graph.relation_predicate], names[graph.object_label[graph.relation_object]], strict=True)
    opening = np.array([triplet == ("opening", "door") for triplet in triplets])
    assert graph.relation_frame[opening].tolist() == [10, 11, 12, 13, 14, 15]
    assert graph.relation_score[opening].min() > graph.relation_score[~opening].max()
