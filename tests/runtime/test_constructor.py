"""The compiled constructor against a plain loop that follows the design's wording."""

from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbsg_runtime.core.spec import GraphRules, GraphSpec
from tbsg_runtime.scene.chunks import chunks
from tbsg_runtime.scene.constructor import Layout, construct
from tests.helpers import random_graph


def spec_for(t_max_s=None, **rules):
    return GraphSpec(source="custom", features={}, rules=GraphRules(**rules), t_max_s=t_max_s)


def oracle(graph, centre_s, spec):
    """{class: detections} and {triplet: (detections, span)} for one clip."""
    rules, times = spec.rules, graph.frame_times_s
    frames = sorted(sorted(range(len(times)), key=lambda f: (abs(times[f] - centre_s), f))[: rules.frames_per_clip])

    def good(row):
        return graph.object_score[row] >= np.float32(graph.object_threshold)

    def keep(found, scores, cap):
        best = {
            key: [max(rows, key=lambda r: (scores[r], -r)) for rows in each.values()] for key, each in found.items()
        }
        ranked = sorted(best, key=lambda key: (-len(best[key]), -max(scores[best[key]]), key))
        return {key: best[key] for key in ranked[:cap]}

    objects, relations = defaultdict(lambda: defaultdict(list)), defaultdict(lambda: defaultdict(list))
    for frame in frames:
        for row in range(len(graph.object_frame)):
            if graph.object_frame[row] == frame and good(row):
                objects[graph.object_label[row]][frame].append(row)
    objects = keep(objects, graph.object_score, rules.max_objects)
    for frame in frames:
        for row, (subject, target) in enumerate(zip(graph.relation_subject, graph.relation_object, strict=True)):
            triplet = (graph.object_label[subject], graph.relation_predicate[row], graph.object_label[target])
            confident = (
                graph.relation_score[row] >= np.float32(graph.relation_threshold) and good(subject) and good(target)
            )
            if graph.object_frame[subject] == frame and confident and triplet[0] in objects and triplet[2] in objects:
                relations[triplet][frame].append(row)
    relations = keep(relations, graph.relation_score, rules.max_relations)
    t_max_s = spec.t_max_s or 0.25 * len(frames)
    return objects, {key: (rows, pytest.approx(0.25 * len(rows) / t_max_s)) for key, rows in relations.items()}


def unpack(clips, clip):
    block, place = divmod(clips.clip_index[clip], clips.layout.clips)
    arrays = {name: array[block] for name, array in clips.blocks.items()}

    def detections(kind, slot):
        weights = arrays[f"{kind}_weights"][slot]
        assert weights[weights > 0] == pytest.approx(1 / (weights > 0).sum())
        return arrays[f"{kind}_rows"][slot][weights > 0].tolist()

    labels = arrays["object_label"]
    objects = {labels[slot]: detections("object", slot) for slot in np.flatnonzero(arrays["object_clip"] == place + 1)}
    relations = {}
    for slot in np.flatnonzero(arrays["relation_clip"] == place + 1):
        subject, target = arrays["relation_ends"][slot] - 1
        assert arrays["object_clip"][subject] == arrays["object_clip"][target] == place + 1
        triplet = (labels[subject], arrays["relation_label"][slot], labels[target])
        relations[triplet] = (detections("relation", slot), arrays["relation_span"][slot])
    return objects, relations


@given(
    seed=st.integers(0, 10**6),
    frames=st.integers(2, 40),
    step_s=st.sampled_from([0.125, 0.25, 1.0, 2.5]),
    width=st.integers(1, 8),
    caps=st.sampled_from([(25, 30), (3, 4), (1, 1), (5, 2), (40, 64)]),
    t_max_s=st.sampled_from([None, 194.0]),
    padded=st.booleans(),
)
def test_equals_the_plain_loop(seed, frames, step_s, width, caps, t_max_s, padded):
    graph = random_graph(np.random.default_rng(seed), frames)
    spec = spec_for(t_max_s, frames_per_clip=width, max_objects=caps[0], max_relations=caps[1])
    centres_s = np.arange(0, frames * 0.25 + 1, step_s)
    clips = construct(graph, centres_s, spec, Layout.padded(spec.rules) if padded else None)
    assert [unpack(clips, clip) for clip in range(len(centres_s))] == [oracle(graph, at, spec) for at in centres_s]
    for kind in ("object", "relation"):
        padding = clips.blocks[f"{kind}_clip"] == 0
        assert not any(array[padding].any() for name, array in clips.blocks.items() if name.startswith(kind))


@pytest.mark.parametrize("room", [1, 50])
def test_it_writes_into_given_arrays_only_if_they_have_room(room):
    graph, centres_s = random_graph(np.random.default_rng(3), 120), np.arange(30.0)
    expected = construct(graph, centres_s, spec_for()).blocks
    into = {name: np.full((room, *array.shape[1:]), 7, array.dtype) for name, array in expected.items()}
    for name, array in construct(graph, centres_s, spec_for(), into=into).blocks.items():
        np.testing.assert_array_equal(array, expected[name])
        assert np.shares_memory(array, into[name]) == (room == 50)


def test_a_crowd_of_detections_in_one_clip_equals_the_plain_loop():
    graph = random_graph(np.random.default_rng(4), 4, labels=300, most_objects=700, most_relations=1500)
    spec = spec_for(max_objects=128)
    assert unpack(construct(graph, np.array([0.5]), spec), 0) == oracle(graph, 0.5, spec)


def test_a_graph_with_no_detections_gives_empty_clips():
    graph = random_graph(np.random.default_rng(0), 9, most_objects=0)
    clips = construct(graph, np.arange(40) / 20, spec_for())
    assert [unpack(clips, clip) for clip in range(40)] == [({}, {})] * 40


def test_thresholds_in_the_rules_replace_the_graphs_own():
    graph = random_graph(np.random.default_rng(1), 12)
    clips = construct(graph, np.arange(3.0), spec_for(object_threshold=0.8, relation_threshold=0.6))
    for kind, least in (("object", 0.8), ("relation", 0.6)):
        used = clips.blocks[f"{kind}_rows"][clips.blocks[f"{kind}_weights"] > 0]
        assert getattr(graph, f"{kind}_score")[used].min() == pytest.approx(least)


def test_span_encodings_of_table_x():
    graph = random_graph(np.random.default_rng(2), 200, labels=2, most_relations=30)

    def spans(kind):
        blocks = construct(graph, np.arange(50.0), spec_for(span=kind)).blocks
        return blocks["relation_span"][blocks["relation_clip"] > 0]

    assert set(spans("duration")) == {0.25, 0.5, 0.75, 1.0}
    assert set(spans("none")) == {0} and set(spans("binary")) == {1}
    assert len(set(spans("random"))) == len(spans("duration")) and 0 < spans("random").max() <= 1
    assert abs(np.corrcoef(spans("random"), spans("duration"))[0, 1]) < 0.3


@given(seed=st.integers(0, 10**6), step_s=st.sampled_from([0.25, 1.0, 4.0]), blocks=st.integers(1, 5))
def test_chunks_fit_their_limits_and_gather_the_same_values(seed, step_s, blocks):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng, 120, labels=90)
    clips = construct(graph, np.arange(0, 30, step_s), spec_for())
    labels, limit = rng.random((90, 2)), {"blocks": blocks, "labels": 64, "objects": 128, "relations": 128}

    def gathered(inputs):
        found = {}
        for kind in ("object", "relation"):
            features = inputs[f"{kind}_visual"][inputs[f"{kind}_rows"]] * inputs[f"{kind}_weights"][..., None]
            words = inputs["labels"][inputs[f"{kind}_label"]]
            found[kind] = np.concatenate([features.sum(2), words], -1)[inputs[f"{kind}_clip"] > 0]
        return found

    pieces = list(chunks(clips, labels, graph.features, limit, lambda array, rows: array[rows]))
    for piece in pieces:
        assert len(piece["object_label"]) <= blocks and len(piece["labels"]) <= 64
        assert max(len(piece["object_visual"]), len(piece["relation_visual"])) <= 128
    assert sum(len(piece["clip_index"]) for piece in pieces) == len(clips.clip_index)
    for kind, whole in gathered({**clips.blocks, **graph.features, "labels": labels}).items():
        np.testing.assert_array_equal(np.concatenate([gathered(piece)[kind] for piece in pieces]), whole)
