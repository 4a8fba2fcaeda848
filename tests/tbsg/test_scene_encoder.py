import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from tbsg.evaluation.corruption import corrupt_relations
from tbsg.model.scene import edge_attention, normalised_adjacency
from tbsg_export import parity
from tbsg_runtime.bench import workload
from tbsg_runtime.scene.constructor import Layout, construct
from tests.helpers import tiny, untrained


def test_eq_10_worked_by_hand():
    objects = torch.tensor([[[2.0, 0, 0, 0], [0, 2, 0, 0], [1, 1, 1, 1]]])
    relations = torch.tensor([[[1.0, 0, 0, 0], [0, 3, 0, 0]]])
    edges = torch.tensor([[[1.0, 1], [0, 1], [0, 0]]])
    weight = torch.tensor([[[1.0, 2 + math.log(3)]]])
    # The first object's logits are 2 / sqrt(4) + 1 and 0 + 2 + ln 3, so its weights are 1/4 and 3/4.
    # The second has one edge, and the third none.
    expected = [[0.25, 2.25, 0, 0], [0, 3, 0, 0], [0, 0, 0, 0]]
    np.testing.assert_allclose(edge_attention(objects, relations, edges, weight)[0], expected, atol=1e-6)


def test_eq_13_worked_by_hand():
    # Objects 0 and 1 share a relation of weight 3, and object 2 has none. With self-loops the degrees are 4, 4, 1, 7.
    found = normalised_adjacency(torch.tensor([[[1.0], [1], [0]]]), torch.tensor([[[3.0]]]))[0]
    link = 3 / math.sqrt(28)
    expected = [[1 / 4, 0, 0, link], [0, 1 / 4, 0, link], [0, 0, 1, 0], [link, link, 0, 1 / 7]]
    np.testing.assert_allclose(found, expected, atol=1e-6)


def encode(model, graph, rows, layout=None):
    clips = construct(graph, model.spec.rows.time.centres_s(rows), model.spec.graph, layout)
    labels = np.random.default_rng(0).standard_normal((len(graph.labels), 64)).astype(np.float32) / 8
    inputs = {**clips.blocks, **graph.features, "labels": labels, "clip_index": clips.clip_index}
    inputs = {name: torch.from_numpy(array) for name, array in inputs.items()}
    model.scene.clips_per_block = clips.layout.clips
    with torch.no_grad():
        return model.scene(inputs), inputs


@torch.no_grad()
def one_clip_by_the_equations(scene, inputs, clip):
    """Eq. 7 to 13 for one clip of the padded layout, with no masks, blocks or batches."""

    def nodes(kind, module):
        found = []
        for slot in range(int((inputs[f"{kind}_clip"][clip] > 0).sum())):
            rows = inputs[f"{kind}_rows"][clip, slot][inputs[f"{kind}_weights"][clip, slot] > 0]
            node = module.label(inputs["labels"][inputs[f"{kind}_label"][clip, slot]])
            for name, project in module.parts.items():
                values = inputs[name][rows].float()
                node = node + project((module.box(values).relu() if name == "object_box" else values).mean(0))
            found.append(node)
        return torch.stack(found) if found else torch.zeros(0, scene.width)

    start = nodes("object", scene.objects), nodes("relation", scene.relations)
    count = len(start[0])
    weight = torch.exp(scene.sensitivity * inputs["relation_span"][clip])
    ends = inputs["relation_ends"][clip, : len(start[1])]
    kinds = ends.split(1, 1) if scene.directed else [ends]
    edges = [[[j for j, pair in enumerate(kind) if i + 1 in pair] for i in range(count)] for kind in kinds]

    def attend(objects, relations):
        for layer in scene.attention:
            h_r, messages = layer.relations(relations), torch.zeros(count, len(edges), scene.width)
            for k, h_o in enumerate(layer.objects(objects).split(scene.width, 1)):
                for i, own in enumerate(edges[k]):
                    logits = h_r[own] @ h_o[i] / math.sqrt(scene.width) + weight[own]
                    messages[i, k] = logits.softmax(0) @ h_r[own]
            objects = layer.norm(objects + (layer.roles(messages.flatten(1)) if scene.directed else messages[:, 0]))
        return objects, relations

    def convolve(objects, relations):
        h = torch.cat([objects, relations])
        adjacency = torch.zeros(len(edges), len(h), len(h))
        adjacency[0] = torch.eye(len(h))
        for k, kind in enumerate(edges):
            for i, own in enumerate(kind):
                for j in own:
                    adjacency[k, i, count + j] = adjacency[k, count + j, i] = weight[j]
        inverse_root = torch.diag(adjacency.sum((0, 2)) ** -0.5)
        for layer in scene.gcn:
            weights = layer.weight.split(scene.width)
            h = sum(inverse_root @ a @ inverse_root @ h @ w for a, w in zip(adjacency, weights, strict=True)).relu()
        return h[:count], h[count:]

    end = {
        "attention-first": lambda: convolve(*attend(*start)),
        "gcn-first": lambda: attend(*convolve(*start)),
        "parallel": lambda: [a + b for a, b in zip(attend(*start), convolve(*start), strict=True)],
    }[scene.order]()
    return torch.cat([each.sum(0) / max(1, len(each)) for each in end])


VARIANTS = [
    (),
    ("graph.order=gcn-first",),
    ("graph.order=parallel",),
    ("graph.attention_layers=0",),
    ("graph.gcn_layers=0",),
    ("graph.attention_layers=0", "graph.gcn_layers=0"),
    ("graph.attention_layers=3", "graph.gcn_layers=1"),
    ("graph.t_max=clip",),
    ("graph.span=none",),
    ("graph.span=binary",),
    ("graph.span=random",),
    ("graph.frames_per_clip=8",),
    ("graph.max_objects=3",),
    ("graph.max_relations=2",),
    ("graph.directed=true",),
]


@pytest.mark.parametrize("settings", VARIANTS, ids=" ".join)
def test_each_variant_follows_the_equations_and_differs_from_the_default(settings):
    model = untrained(tiny("paper", *settings)).model
    graph = parity.case(model.spec, 14, seed=5, objects=6, relations=5).graph
    packed, _ = encode(model, graph, 14)
    padded, inputs = encode(model, graph, 14, Layout.padded(model.spec.graph.rules))
    expected = torch.stack([one_clip_by_the_equations(model.scene, inputs, clip) for clip in range(14)])
    torch.testing.assert_close(packed, expected, atol=1e-5, rtol=1e-4)
    torch.testing.assert_close(padded, expected, atol=1e-5, rtol=1e-4)
    default, _ = encode(untrained(tiny("paper")).model, graph, 14)
    assert torch.allclose(packed, default, atol=1e-5) == (settings == ())


@pytest.mark.parametrize("without", ["graph.attention_layers=0", "graph.gcn_layers=0"])
@pytest.mark.parametrize("preset", ["paper", "fast"])
def test_turning_relations_round_changes_each_half_of_fast_and_nothing_in_paper(preset, without):
    model = untrained(tiny(preset, without)).model
    graph = parity.case(model.spec, 6, seed=5, objects=4, relations=3).graph
    turned = replace(graph, relation_subject=graph.relation_object, relation_object=graph.relation_subject)
    assert torch.allclose(encode(model, graph, 6)[0], encode(model, turned, 6)[0], atol=1e-5) == (preset == "paper")


def test_an_empty_clip_gives_zeros():
    model = untrained(tiny("paper")).model
    graph = workload.scene_graph(np.random.default_rng(0), model.spec, np.array([3, 0, 3]), np.array([2, 0, 0]))
    assert encode(model, graph, 3)[0].reshape(3, 2, -1).any(-1).tolist() == [
        [True, True],
        [False, False],
        [True, False],
    ]


@pytest.mark.parametrize("share", [0.0, 0.5, 1.0])
def test_corruption_swaps_that_share_of_relations_for_other_predicates(share):
    spec = untrained(tiny("paper")).model.spec
    graph = parity.case(spec, 100, 1, 6, 6).graph
    clean = construct(graph, spec.rows.time.centres_s(100), spec.graph)
    noisy = corrupt_relations(clean, share, np.random.default_rng(0)).blocks
    real = clean.blocks["relation_clip"] > 0
    assert (noisy["relation_label"] != clean.blocks["relation_label"])[real].mean() == pytest.approx(share, abs=0.06)
    best = np.take_along_axis(noisy["relation_rows"], noisy["relation_weights"].argmax(-1)[..., None], -1)[..., 0]
    np.testing.assert_array_equal(graph.relation_predicate[best[real]], noisy["relation_label"][real])
    for name in ("relation_ends", "relation_span", "object_label"):
        np.testing.assert_array_equal(noisy[name], clean.blocks[name])
