"""Seeded synthetic inputs with the sizes that the paper reports (Table XIV), at any model's widths and rates."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tbsg_runtime.core.arrays import ranges
from tbsg_runtime.core.spec import ModelSpec, RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.scene.graph import SceneGraph

PAPER_ROWS = RowSpec(backbone="i3d", widths=(2048,), time=TimeBase(step_s=1 / 6, offset_s=1 / 12))
PAPER_FEATURES = {"object_box": 4, "object_visual": 2048, "object_union": 1024, "relation_visual": 1936}
PAPER_LONGEST_VIDEO_S = 194.0
PAPER_DURATION_S = 30.0
FRAMES_PER_ROW = 4
OBJECT_CLASSES, PREDICATES = 36, 26
LABELS = ("person", *(f"object {i}" for i in range(1, OBJECT_CLASSES)), *(f"relation {i}" for i in range(PREDICATES)))


@dataclass(frozen=True)
class Video:
    rows: np.ndarray
    graph: SceneGraph | None  # None if the model takes no graph, or derives its own

    @property
    def nbytes(self) -> int:
        return self.rows.nbytes + sum(array.nbytes for array in (self.graph.columns if self.graph else {}).values())


def is_paper_sized(spec: ModelSpec) -> bool:
    """Whether a model's job is at least as large as the one that the paper timed."""
    features = spec.graph.features if spec.graph else {}
    return (
        spec.rows.width >= PAPER_ROWS.width
        and spec.rows.time.step_s <= PAPER_ROWS.time.step_s * 1.01
        and all(features.get(name, 0) >= width for name, width in PAPER_FEATURES.items())
    )


def noise(rng: np.random.Generator, rows: int, width: int, dtype: type) -> np.ndarray:
    """Rows of non-negative noise, as after a ReLU. They are cut from one pool, which is far quicker than drawing."""
    pool: np.ndarray = np.abs(rng.standard_normal(width + 65536, np.float32)).astype(dtype)
    return np.lib.stride_tricks.sliding_window_view(pool, width)[rng.integers(65536, size=rows)]


def video(spec: ModelSpec, duration_s: float, seed: int) -> Video:
    rng = np.random.default_rng(seed)
    count = max(1, round(duration_s / spec.rows.time.step_s))
    rows = noise(rng, count, spec.rows.width, np.float32)
    if spec.graph is None or spec.derives_graph:
        return Video(rows, None)
    objects = np.minimum(1 + rng.negative_binomial(9, 0.565, count), 22)
    relations = np.minimum(1 + rng.negative_binomial(5, 0.507, count), 27)
    if count >= 20:
        busiest = rng.integers(count)
        objects[busiest], relations[busiest] = 22, 27
    return Video(rows, scene_graph(rng, spec, objects, relations))


def scene_graph(rng: np.random.Generator, spec: ModelSpec, objects: np.ndarray, relations: np.ndarray) -> SceneGraph:
    """A graph whose clip i has `objects[i]` classes and `relations[i]` triplets, each in some of its four frames.

    Every relation starts from the person. About two in three are with an object that stays through the clip.
    """
    assert spec.graph
    clips, slots = len(objects), np.arange(FRAMES_PER_ROW)
    object_clip, object_rank = np.repeat(np.arange(clips), objects), ranges(np.zeros(clips, int), objects)
    classes = 1 + rng.permuted(np.tile(np.arange(OBJECT_CLASSES - 1), (clips, 1)), axis=1)
    object_label = np.where(object_rank == 0, 0, classes[object_clip, object_rank - 1])
    frames_seen = np.where(object_rank < 2, FRAMES_PER_ROW, rng.choice([1, 2], len(object_rank), p=[0.65, 0.35]))
    seen = rng.permuted(slots < frames_seen[:, None], axis=1)  # [object nodes, frames]

    relations = relations * (objects > 0)
    relation_clip, relation_rank = np.repeat(np.arange(clips), relations), ranges(np.zeros(clips, int), relations)
    person, size = (np.cumsum(objects) - objects)[relation_clip], objects[relation_clip]
    other = np.where(rng.random(len(size)) < 0.37, 1, rng.integers(1, np.maximum(size, 2)))
    target = person + np.minimum(np.where(relation_rank < PREDICATES, other, 0), size - 1)
    predicate = OBJECT_CLASSES + (relation_rank + rng.integers(PREDICATES, size=clips)[relation_clip]) % PREDICATES

    node, slot = np.nonzero(seen)
    order = np.argsort(object_clip[node] * FRAMES_PER_ROW + slot, kind="stable")
    node, slot = node[order], slot[order]
    row_of = np.zeros(seen.shape, int)
    row_of[node, slot] = np.arange(len(node))
    relation, relation_slot = np.nonzero(seen[target])
    order = np.argsort(relation_clip[relation] * FRAMES_PER_ROW + relation_slot, kind="stable")
    relation, relation_slot = relation[order], relation_slot[order]

    features: dict[str, Any] = {
        name: rng.random((len(node), 4))
        if name == "object_box"
        else noise(rng, len(node if name.startswith("object") else relation), width, np.float16)
        for name, width in spec.graph.features.items()
    }
    return SceneGraph(
        frame_times_s=spec.rows.time.to_seconds((np.arange(clips * FRAMES_PER_ROW) + 0.5) / FRAMES_PER_ROW - 0.5),
        labels=LABELS,
        object_frame=object_clip[node] * FRAMES_PER_ROW + slot,
        object_label=object_label[node],
        object_score=rng.uniform(0.7, 1, len(node)),
        relation_subject=row_of[person[relation], relation_slot],
        relation_predicate=predicate[relation],
        relation_object=row_of[target[relation], relation_slot],
        relation_score=rng.uniform(0.7, 1, len(relation)),
        source=spec.graph.source,
        settings=spec.graph.settings,
        object_threshold=0.7,
        relation_threshold=0.7,
        **features,
    )


def sentences(seed: int) -> Iterator[str]:
    """Sentences of Charades-STA's usual length, about 9 tokens. None repeats until 9,600 have been drawn."""
    parts = (
        ("a person", "person", "the person", "someone", "a man", "a woman"),
        ("opens", "closes", "holds", "takes", "puts down", "looks at", "washes", "throws", "picks up", "moves"),
        ("a", "the"),
        ("door", "cup", "book", "laptop", "towel", "box", "sandwich", "pillow", "bag", "phone"),
        ("", " slowly", " again", " in the kitchen", " on the table", " by the window", " and smiles", " at home"),
    )
    every = ["{} {} {} {}{}.".format(*words) for words in product(*parts)]
    rng = np.random.default_rng(seed)
    while True:
        yield from (every[i] for i in rng.permutation(len(every)))
