"""The built-in synthetic sample. It is made from a seed and shows that the tools work, nothing about real videos.

Each video has three events such as "a person holds the cup". Every event is in the scene graph. Events with some
objects also leave a mark on the feature rows; those with the others leave none, so only the graph can place them.
"""

import zlib
from functools import lru_cache

import numpy as np

from tbsg.data.annotations import Query
from tbsg.data.dataset import Dataset, Video
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.scene.graph import SceneGraph

VERBS = {"holds": "holding", "opens": "opening", "wipes": "wiping"}
VISIBLE_OBJECTS = ("door", "laptop", "box")
GRAPH_ONLY_OBJECTS = ("cup", "book", "bag")
OBJECTS = VISIBLE_OBJECTS + GRAPH_ONLY_OBJECTS
LABELS = ("person", "table", "near", *OBJECTS, *VERBS.values())
SPEC = RowSpec(backbone="synthetic", widths=(64,), time=TimeBase(step_s=1.0, offset_s=0.5))
VISUAL_WIDTH, FRAMES_PER_SECOND, EVENTS = 16, 4, 3
Event = tuple[str, str, float, float]


def sample(videos: int = 200, seed: int = 0) -> Dataset:
    @lru_cache(maxsize=videos)
    def make(name: str) -> tuple[np.ndarray, SceneGraph, list[Event]]:
        return _video(np.random.default_rng([seed, int(name.removeprefix("sample"))]))

    queries, entries = list[Query](), {}
    for name in (f"sample{index}" for index in range(videos)):
        rows, _, events = make(name)
        entries[name] = Video(len(rows), float(len(rows)), zlib.crc32(rows.data))
        for verb, thing, start, end in events:
            sentence = f"a person {verb} the {thing}."
            queries.append(Query(len(queries), name, sentence, ((start, end),), float(len(rows)), name))
    return Dataset(queries, entries, SPEC, lambda name: make(name)[0], lambda name: make(name)[1], LABELS)


def _video(rng: np.random.Generator) -> tuple[np.ndarray, SceneGraph, list[Event]]:
    world = np.random.default_rng(1234)  # what each thing looks like is the same in every video
    marks = world.standard_normal((len(LABELS), SPEC.width))
    looks = world.standard_normal((len(LABELS), VISUAL_WIDTH))
    seconds = int(rng.integers(24, 41))
    row_times = SPEC.time.centres_s(seconds)
    frame_times = (np.arange(seconds * FRAMES_PER_SECOND) + 0.5) / FRAMES_PER_SECOND
    rows = 2 * rng.standard_normal(SPEC.width) + rng.standard_normal((seconds, SPEC.width))

    events = []
    triplets = [(frame, LABELS.index("near"), LABELS.index("table")) for frame in range(len(frame_times))]
    for thing in rng.choice(OBJECTS, EVENTS, replace=False).tolist():
        verb, length = str(rng.choice(list(VERBS))), rng.uniform(4, 10)
        start = rng.uniform(0, seconds - length)
        events.append((verb, thing, round(start, 1), round(start + length, 1)))
        predicate, target = LABELS.index(VERBS[verb]), LABELS.index(thing)
        if thing in VISIBLE_OBJECTS:
            rows[(row_times >= start) & (row_times < start + length)] += marks[target] + marks[predicate] / 2
        detected = (frame_times >= start) & (frame_times < start + length) & (rng.random(len(frame_times)) < 0.85)
        triplets += [(frame, predicate, target) for frame in np.flatnonzero(detected).tolist()]

    frame, predicates, targets = np.array(triplets).T
    frames = len(frame_times)
    label = np.concatenate([np.zeros(frames, int), targets])  # one person in each frame, then the things
    graph = SceneGraph(
        frame_times_s=frame_times,
        labels=LABELS,
        object_frame=np.concatenate([np.arange(frames), frame]),
        object_label=label,
        object_score=rng.uniform(0.7, 1, len(label)),
        object_visual=looks[label] + rng.standard_normal((len(label), VISUAL_WIDTH)),
        relation_subject=frame,
        relation_predicate=predicates,
        relation_object=frames + np.arange(len(frame)),
        relation_score=rng.uniform(0.7, 1, len(frame)),
        source="synthetic",
        object_threshold=0.7,
        relation_threshold=0.7,
    )
    return rows.astype(np.float32), graph, events
